"""Checks each request against the limits and the ids that exist, whichever way it came. A refusal changes nothing."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence, Sized
from time import monotonic
from typing import Any

from msgspec.structs import replace

from aiogpu import ArgumentError, ClosedError, OverloadedError
from aiogpu.base.values import show
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment, elements_of, spell, to_layout
from aiogpu.protocol.bodies import Array, Job, Port
from aiogpu.protocol.errors import NotFoundError, ProtocolError, TooLargeError
from aiogpu_service.dispatch.ids import new_id
from aiogpu_service.dispatch.job_checks import JobChecks
from aiogpu_service.dispatch.limits import at_most, below
from aiogpu_service.dispatch.objects import refuse_objects
from aiogpu_service.dispatch.placement import NO_WORKER
from aiogpu_service.dispatch.records import Call, Caller, DataRecord, GraphRecord, KernelRecord, Record, Variables, find
from aiogpu_service.dispatch.registry import Registry
from aiogpu_service.dispatch.sources import check_source
from aiogpu_service.dispatch.stored_data import StoredData, parts_of, replay_results
from aiogpu_service.dispatch.supervisor import Supervisor
from aiogpu_service.dispatch.tenant import Tenant
from aiogpu_service.dispatch.transfers import Transfers
from aiogpu_service.settings import Settings
from aiogpu_service.transport.arena import Arena

_MOST_ENDED_GRAPHS = 16  # residents that were lost or have expired, and still say so


class Admission:
    """The entry point of one tenant's requests, and the registry of its kernel, data and graph ids."""

    def __init__(self, settings: Settings, supervisor: Supervisor, arena: Arena, tenant: Tenant) -> None:
        self.tenant = tenant
        self.settings = settings
        self.supervisor = supervisor
        self.pending = supervisor.pending
        self.arena = arena
        self.kernels = Registry[KernelRecord]()
        self.stored = StoredData(settings, arena, supervisor.kept)
        self.data = self.stored.records
        self.graphs = Registry[GraphRecord]()
        self.transfers = Transfers(settings.stall_time)
        self.websocket_calls: dict[Caller, Sized] = {}  # the unanswered calls of each WebSocket
        self.meter = supervisor.meter
        self._job_ended = self.meter.job_ended if settings.metrics else None
        self._jobs = JobChecks(settings, supervisor, arena, self.kernels, self.stored)
        self._compiles = 0
        self._unfetched: set[str] = set()  # residents whose last `data_ready` has had no `result`
        self._variables: dict[str, Variables] = {}  # by module
        self._checks: dict[type, Callable[[Call, Any], None]] = {
            wire.Compile: self._check_compile,
            wire.Store: self.stored.check_store,
            wire.Fetch: self._check_fetch,
            wire.Replay: self._check_replay,
            wire.Launch: self._check_launch,
            wire.Drive: self._check_drive,
            wire.Delete: self._check_delete,
            wire.Barrier: lambda call, request: None,
            wire.Stats: self._check_stats,
            wire.Invalid: _refuse,
        }

    @property
    def hello(self) -> wire.Hello:
        """What the server offers, with this tenant's limits."""
        return replace(self.supervisor.hello, limits=self.settings.limits())

    @property
    def is_ready(self) -> bool:
        return self.supervisor.has_worker and not self.supervisor.is_closing

    @property
    def has_unfetched_iterations(self) -> bool:
        residents = (self.graphs[identifier] for identifier in self._unfetched)
        return any(not each.is_lost and each.expiry > monotonic() for each in residents)

    def accept(
        self,
        caller: Caller,
        request: Any,
        attachments: Sequence[Attachment],
        size: int,
        payer: "Admission | None" = None,
    ) -> Call:
        """Checks a request and submits it as a call. The caller may get the reply before this returns.

        With `payer`, the request is a step of one of these residents, which counts against that tenant's limits.
        """
        if self.supervisor.is_closing and not _starts_no_work(request):
            self.check_open()
        call = Call(self.tenant, caller, request, attachments, size)
        if type(request) is wire.Submit:
            kept = self._jobs.check(call, request.job)
            self.check_room(caller, 1, call.cost)
            call.finish = None if request.compiles else self._job_ended
            if request.job.keep:
                self.stored.check_kept(kept)
                self._keep(call, kept)
        elif payer is not None:
            self._check_drive(call, request, payer)
        else:
            if type(request) is not wire.Delete or not self._has(request.id):  # That makes room, and is not retried.
                self.check_room(caller, 1, size)
            self._checks[type(request)](call, request)
        self.supervisor.submit(call)
        return call

    def accept_jobs(self, callers: Sequence[Caller], jobs: Sequence[Job], size: int) -> list[Call]:
        """Checks and submits a batch of jobs: all of them, or none."""
        self.check_open()
        calls = [
            Call(self.tenant, who, wire.Submit(0, job), (), size // len(jobs))
            for who, job in zip(callers, jobs, strict=True)
        ]
        kept = [self._jobs.check(call, job) for call, job in zip(calls, jobs, strict=True)]
        self.check_room(callers[0], len(calls), sum(call.cost for call in calls))
        if any(kept):
            self.stored.check_kept([record for records in kept for record in records])
        for call, records in zip(calls, kept, strict=True):
            call.finish = self._job_ended
            if call.request.job.keep:
                self._keep(call, records)
            self.pending.add(call)
        for call in calls:  # All have been added, so that an immediate failure reaches the later ones.
            self.supervisor.dispatch(call)
        return calls

    def check_open(self) -> None:
        if self.supervisor.is_closing:
            raise ClosedError("the server is shutting down")
        if not self.supervisor.slots:
            raise ClosedError(NO_WORKER)

    def check_room(self, caller: Caller, calls: int, nbytes: int) -> None:
        """Raises unless the queue has room for that many more calls and bytes.

        The calls of the busiest other WebSocket do not count, so that one client cannot fill the queue for all.
        """
        limit = self.settings.max_pending
        if not self.supervisor.slots:
            raise ClosedError(NO_WORKER)
        if self.tenant.pending_calls + calls > limit:
            if calls > limit:
                raise TooLargeError(f"a batch of {calls:,} jobs is over the server's limit of {limit:,}")
            busiest = max((len(each) for who, each in self.websocket_calls.items() if who is not caller), default=0)
            if self.tenant.pending_calls - busiest + calls > limit:
                raise OverloadedError(f"{self.tenant.pending_calls:,} calls are pending; the limit is {limit:,}")
        self.make_room(nbytes)

    def make_room(self, nbytes: int) -> None:
        """Raises unless that many more bytes fit in `max_pending_bytes`. Stops stalled transfers if that makes room."""
        limit = self.settings.max_pending_bytes
        if (excess := self.tenant.pending_bytes + self.transfers.nbytes + nbytes - limit) > 0:
            at_most(nbytes, limit, "a request with its results")
            if not self.transfers.reclaim(excess):
                raise OverloadedError(f"pending calls and their replies hold too much: the limit is {limit:,} bytes")

    def _keep(self, call: Call, kept: Sequence[DataRecord]) -> None:
        if call.request.job.function is None:
            self.stored.promise(call, kept)
        else:
            self.stored.expect_kept(call)

    def _check_compile(self, call: Call, request: wire.Compile) -> None:
        self.tenant.check_kernels()
        refuse_objects(request.source.constants.values())
        check_source(request.source, self.settings.max_source)
        below(len(self.kernels) + self._compiles, self.settings.max_kernels, "kernels")
        self._compiles += 1
        call.finish = self._compiled

    def _compiled(self, call: Call, reply: Any) -> Any:
        self._compiles -= 1
        if type(reply) is wire.Compiled:
            info, variables = reply.kernel, None
            if info.stateful:
                variables = self._variables.setdefault(info.module, Variables(info.name, info.module))
                if call.request.afresh:
                    variables.renew(self.pending.latest)
            info.id = new_id()
            self.kernels[info.id] = record = KernelRecord(call.request.source, info, variables)
            if call.slot is not None:
                call.slot.define(record)
            call.caller.own(info.id)
        return reply

    def _check_stats(self, _: Call, request: wire.Stats) -> None:
        if request.in_full or request.watch or request.past:
            self.tenant.check_operator("see streams, residents and traces")

    def _check_fetch(self, call: Call, request: wire.Fetch) -> None:
        record = self.stored.find(request.data)
        nbytes = record.layout.nbytes
        if request.start is not None:
            call.parts = parts_of([(record, request.source, False)])
            nbytes = to_layout(request.shape, spell(record.layout.dtype)).nbytes
        self._expect(call, nbytes, "this data")
        call.needs = call.reads = (record,)

    def _expect(self, call: Call, nbytes: int, what: str) -> None:
        at_most(nbytes, self.settings.max_output, what)
        self.make_room(call.cost + nbytes)
        call.cost += nbytes

    def _check_launch(self, call: Call, request: wire.Launch) -> None:
        self.tenant.check_kernels()
        graph, settings, record = request.graph, self.settings, GraphRecord(new_id())
        needs: dict[Record, None] = {}
        writes: dict[Record, None] = {}
        for steps in (graph,) if graph.handler is None else (graph, graph.handler):
            for step in steps.steps:
                if step.keep or step.kwargs or step.arrays:
                    raise ArgumentError("a step of a graph takes no keep, no kwargs and no array inside an object")
                self._jobs.check(call, step)
                needs |= dict.fromkeys(call.needs)
                writes |= dict.fromkeys(call.writes)
                call.needs, call.writes, call.parts = (), (), None
            ports = (*steps.inputs.values(), *steps.outputs.values(), *steps.buffers.values())
            refuse_objects(port.init for port in ports)
            record.stored_bytes += _size(steps.inputs) + _size(steps.outputs) + _size(steps.buffers)
        record.output_bytes, record.has_buffers = _size(graph.outputs), bool(graph.buffers)
        at_most(record.output_bytes, settings.max_output, "the output of a graph")
        self.stored.check_room(record.stored_bytes, "a graph")
        self._check_graph_count(request.is_resident)
        call.needs, call.reads = tuple(needs), tuple(dict.fromkeys(call.reads))
        record.expiry = math.inf if request.is_resident else 0
        record.variables, record.on_loss = call.variables, functools.partial(self.meter.resident_lost, self.tenant.name)
        uses = [use for step in graph.all_steps for use in self._jobs.data_uses(step)]
        call.parts = parts_of((data, array, False) for data, array, _ in uses)
        if not request.is_resident:
            record.needs, record.reads, record.writes = call.needs, call.reads, tuple(writes)
            record.has_views, call.reads = call.parts is not None, ()
            record.uses = list({(it[0], elements_of(it[1]), it[1].access, it[2]): it for it in uses}.values())
            record.outputs = {name: to_layout(port.shape, port.dtype) for name, port in graph.outputs.items()}
        self.stored.nbytes += record.stored_bytes
        self.graphs[record.id] = call.makes = record
        request.id, call.finish = record.id, self._launched

    def _check_graph_count(self, is_resident: bool) -> None:
        now = monotonic()
        residents = [each for each in self.graphs.values() if each.expiry]
        gone = [each for each in residents if each.is_lost or each.expiry < now]
        if is_resident:
            below(len(residents) - len(gone), self.settings.max_graphs, "resident graphs")
        else:
            below(len(self.graphs) - len(residents), self.settings.max_kernels, "graphs to replay")
        for record in gone[:-_MOST_ENDED_GRAPHS]:
            self.delete(record.id)

    def _launched(self, call: Call, reply: Any) -> Any:
        record, request = call.makes, call.request
        assert isinstance(record, GraphRecord)
        record.makers = 0
        if not request.is_resident:
            record.backup = wire.Launch(0, request.graph, False, record.id), call.attachments
        elif request.graph.lifetime is not None:
            record.expiry = monotonic() + request.graph.lifetime
        (self.delete if type(reply) is wire.Failed else call.caller.own)(record.id)
        return reply

    def _check_replay(self, call: Call, request: wire.Replay) -> None:
        record = find(self.graphs, request.graph, "graph")
        self._jobs.check_timeout(request.timeout)
        call.finish, call.variables = self._replayed, record.variables
        self._expect(call, record.output_bytes if request.keep is None else 0, "the output of a graph")
        refuse_objects(request.inputs.values())
        uses = [
            (self.stored.find(it.data), it, False) for it in request.inputs.values() if type(it) is Array and it.data
        ]
        call.needs = *record.needs, *(data for data, _, _ in uses), record
        call.reads = *record.reads, *(data for data, _, _ in uses), record
        call.writes = (*record.writes, record) if record.has_buffers else record.writes
        if record.has_views or any(array.start is not None for _, array, _ in uses):
            call.parts = parts_of((*record.uses, *uses))
        if request.keep is not None:
            self.stored.check_kept(kept := replay_results(record.outputs, request.keep))
            self.stored.promise(call, kept)

    def _replayed(self, call: Call, reply: Any) -> Any:
        """A worker answers a replay as a job, with its run time, and with the names of its outputs as the result."""
        if self._job_ended is not None:
            self._job_ended(call, reply)
        if type(reply) is wire.Done:
            return wire.Iteration(0, call.request.times, True, dict(zip(reply.result, reply.outputs, strict=True)))
        return reply

    def _check_drive(self, call: Call, request: wire.Drive, payer: "Admission | None" = None) -> None:
        record = find(self.graphs, request.graph, "graph")
        if not record.expiry:
            raise ArgumentError("the graph is not resident")
        if self.settings.metrics and request.action in ("step", "data_ready"):
            call.finish = self.meter.step_ended
        if payer is None:
            self._expect(call, record.output_bytes, "the output of a graph")
        else:
            call.tenant, call.cost = payer.tenant, call.cost + record.output_bytes
            payer.check_room(call.caller, 1, call.cost)
        call.needs = (record,)
        if record.variables and request.action in ("step", "data_ready"):
            call.variables = record.variables
        refuse_objects(request.values.values())
        for value in request.values.values():
            if type(value) is Array:
                self._jobs.share(call, value)
        if request.action == "data_ready":
            self._unfetched.add(record.id)
        elif self._unfetched and request.action in ("result", "step"):
            self._unfetched.discard(record.id)

    def _check_delete(self, call: Call, request: wire.Delete) -> None:
        """Deletes the id. A resident is torn down before the reply; anything else is freed once no call needs it."""
        is_resident = request.id in self.graphs and self.graphs[request.id].expiry
        if not self.delete(request.id):
            raise NotFoundError(f"there is nothing with the id {show(request.id)}")
        if not is_resident:
            request.id = ""

    def delete_code(self) -> None:
        for identifier in (*self.graphs, *self.kernels):
            self.delete(identifier)

    def delete_all(self) -> None:
        self.delete_code()
        for identifier in list(self.data):
            self.delete(identifier)

    def _has(self, identifier: str) -> bool:
        return identifier in self.data or identifier in self.graphs or identifier in self.kernels

    def delete(self, identifier: str) -> bool:
        if (graph := self.graphs.pop(identifier, None)) is not None:
            self.stored.nbytes, graph.on_loss = self.stored.nbytes - graph.stored_bytes, None
            self._unfetched.discard(identifier)
        return bool(self.stored.delete(identifier) or graph or self.kernels.pop(identifier, None))


def _starts_no_work(request: Any) -> bool:
    """Whether the request only fetches or deletes, which a draining server still allows."""
    if type(request) is wire.Drive:
        return request.action in ("result_ready", "result", "status", "get")
    return type(request) in (wire.Fetch, wire.Delete)


def _size(ports: Mapping[str, Port]) -> int:
    return sum(to_layout(port.shape, port.dtype).nbytes for port in ports.values())


def _refuse(_: Call, request: wire.Invalid) -> None:
    raise ProtocolError(f"the message is not valid: {request.error}")
