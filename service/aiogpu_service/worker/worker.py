"""The worker's handling of requests, independent of how they and their replies travel."""

import asyncio
import socket
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec
from numpy.typing import NDArray

from aiogpu import DependencyError, Function, Kernel, Scheduler
from aiogpu.lowlevel import BoundedCache, Control, MemoryReader, Monitor
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment, to_layout, unpack
from aiogpu.protocol.bodies import DeviceInfo, GraphInfo, Job, KernelInfo
from aiogpu_service.transport.config import Config
from aiogpu_service.transport.control import Drain, Restore, Save, Serve, Unload, Warm
from aiogpu_service.worker.calls import Answer, Calls, ReplySink
from aiogpu_service.worker.catalog import Catalog, Store, to_kernel
from aiogpu_service.worker.handover import Handover
from aiogpu_service.worker.jobs import Jobs
from aiogpu_service.worker.modules import Modules
from aiogpu_service.worker.replays import Replays
from aiogpu_service.worker.resident_calls import ResidentCalls
from aiogpu_service.worker.residents import Residents
from aiogpu_service.worker.setups import Setups
from aiogpu_service.worker.stats_reporter import StatsReporter
from aiogpu_service.worker.watchdog import Watchdog

T = TypeVar("T")

_MOST_COMPILED = 32


class Worker:
    """The server of the front's requests, which runs them in order on one `Scheduler`."""

    def __init__(
        self,
        scheduler: Scheduler,
        monitor: Monitor,
        memory_reader: MemoryReader,
        functions: Mapping[str, Function],
        config: Config,
        reply_sink: ReplySink,
    ) -> None:
        self._scheduler = scheduler
        self._node = config.node or socket.gethostname()
        self._control = control = Control(scheduler)
        self._calls = calls = Calls(control, reply_sink, config.max_output, self._find_suspects)
        self._modules = modules = Modules(control, calls.send)
        self._catalog = catalog = Catalog(functions, modules.hold)
        self._residents = residents = Residents(scheduler, modules)
        self._resident_calls = ResidentCalls(calls, residents)
        self._watchdog = watchdog = Watchdog(
            control, monitor, calls, residents, has_tenants=config.tenant_memory_share > 0
        )
        self._jobs = jobs = Jobs(control, calls, catalog, watchdog, config.start_time)
        self._replays = replays = Replays(scheduler, catalog, modules, jobs)
        handover = Handover(
            control, monitor, memory_reader, calls, catalog, jobs, modules, replays, residents, watchdog
        )
        setups = Setups(control, monitor, jobs, watchdog, functions, config.start_time)
        self._compiled = BoundedCache[bytes, Kernel](_MOST_COMPILED)  # by source, for the `Define` that may follow
        self._held: deque[tuple[Any, Sequence[Attachment]]] = deque()  # a `Define` and the requests behind it
        self._handlers: dict[type, Callable[[Any, Sequence[Attachment]], object]] = {
            wire.Submit: jobs.submit,
            wire.Cancel: self._cancel,
            wire.Heard: lambda request, _: calls.failed.discard(request.call),
            wire.Compile: lambda request, _: calls.answer_repeatably(request.call, self._compile(request)),
            wire.Define: self._define,
            wire.Store: self._store,
            wire.Fetch: self._fetch,
            wire.Delete: self._delete,
            wire.Launch: self._launch,
            wire.Replay: replays.replay,
            wire.Drive: self._resident_calls.drive,
            wire.Barrier: lambda request, _: calls.acknowledge(request.call, scheduler.barrier()),
            wire.Stats: StatsReporter(control, calls, residents, self._node, monitor).answer,
            Serve: setups.serve,
            Warm: setups.warm,
            Unload: modules.unload,
            Drain: handover.drain,
            Save: handover.save,
            Restore: handover.restore,
        }

    def hello(self) -> wire.Hello:
        devices = [
            DeviceInfo(
                each.index, each.name, self._node, each.backend.kind, each.memory_total, each.backend.toolchain.arch
            )
            for each in self._scheduler.devices
        ]
        return wire.Hello(0, devices, sorted(self._catalog.functions), declared=self._catalog.declared())

    def receive(self, requests: list[Any], attachments: Sequence[Attachment]) -> None:
        if (fault := self._control.error) is not None:
            return self._calls.give_up(fault)
        for request in requests:
            try:
                if self._held:
                    self._held.append((request, attachments))
                else:
                    self._handlers[type(request)](request, attachments)
            except Exception as error:
                self._calls.fail(request.call, error, may_have_run=False)
        return self._control.flush()

    def _find_suspects(self) -> list[int]:
        jobs = [call for call, task in self._calls.tasks.items() if task.started]
        steps = [next(iter(served.steps)) for served in self._residents.all() if served.steps]
        return jobs + steps + [each.call for each in self._watchdog.timed_out.values()]

    async def _compile(self, request: wire.Compile) -> Answer:
        kernel = await to_kernel(request.source)
        is_stateful = None
        while is_stateful is None:  # Its source may have been unloaded meanwhile.
            info = KernelInfo.of("", kernel.label, await self._scheduler.compile(kernel))
            is_stateful = self._control.is_stateful(kernel)
        self._modules.review(kernel)
        self._compiled[msgspec.msgpack.encode(request.source)] = kernel
        if is_stateful:
            info.stateful, info.module = True, kernel.module_key
        return wire.Compiled(request.call, info)

    def _define(self, request: wire.Define, _: object) -> None:
        """Gives a kernel its id. If its source has yet to be read, later requests wait for that."""
        if request.kernel.id in self._catalog.kernels:
            return
        if (kernel := self._compiled.pop(msgspec.msgpack.encode(request.source), None)) is not None:
            self._catalog.define(request, kernel)
        else:
            self._held.append((request, ()))
            self._control.spawn(self._handle_held())

    async def _handle_held(self) -> None:
        while self._held:
            request, attachments = self._held[0]
            try:
                if type(request) is wire.Define:
                    await self._catalog.read_and_define(request)
                else:
                    self._handlers[type(request)](request, attachments)
            except Exception as error:
                self._calls.fail(request.call, error, may_have_run=False)
            self._held.popleft()

    def _cancel(self, request: wire.Cancel, _: object) -> None:
        if (task := self._calls.tasks.get(request.call)) is not None:
            self._control.cancel(task)
        elif self._calls.answers:  # A wait that came with its cancel has yet to begin.
            asyncio.get_running_loop().call_soon(self._resident_calls.cancel, request.call)

    def _store(self, request: wire.Store, attachments: Sequence[Attachment]) -> None:
        if request.start is not None:
            return self._jobs.store(request, attachments)
        array, identifier, known, stores = request.array, request.data, self._catalog.data, self._catalog.stores
        assert identifier is not None and array.shape is not None and array.dtype is not None
        stores.pop(identifier, None)
        try:
            if identifier not in known:
                known[identifier] = self._scheduler.zeros(*to_layout(array.shape, array.dtype)[:2])
            if array.bytes is None and array.attachment is None:
                return self._calls.reply(wire.Done(request.call))
            job = self._control.store(known[identifier], unpack(array, attachments))
        except Exception as error:
            stores[identifier] = Store(error, is_copy=not request.call)
            return self._calls.fail(request.call, error, may_have_run=True)
        stores[identifier] = store = Store(job.task, is_copy=not request.call)

        async def stored() -> None:
            await job
            if stores.get(identifier) is store:
                del stores[identifier]

        return self._calls.acknowledge(request.call, stored())

    def _fetch(self, request: wire.Fetch, _: object) -> None:
        async def fetched(getting: Awaitable[NDArray[Any]]) -> Answer:
            packed, attachments = await self._calls.pack([await self._explained(getting, [Job((request.source,))])])
            return wire.Done(request.call, tuple(packed)), attachments

        self._calls.answer(request.call, fetched(self._catalog.find_data(request.source).get()))

    def _launch(self, request: wire.Launch, attachments: Sequence[Attachment]) -> None:
        async def launched() -> Answer:
            return wire.Status(request.call, (await self._explained(starting, request.graph.all_steps)).info())

        if request.is_resident:
            starting = self._residents.start(request, attachments, self._catalog)
            self._calls.answer(request.call, launched())
        else:
            self._replays.add(request, attachments)
            self._calls.reply(wire.Status(request.call, GraphInfo(request.id or "", False, 0, {})))

    async def _explained(self, work: Awaitable[T], jobs: Iterable[Job]) -> T:
        try:
            return await work
        except DependencyError as error:
            raise self._catalog.explain(error, jobs) from None

    def _delete(self, request: wire.Delete, _: object) -> None:
        catalog = self._catalog
        catalog.data.pop(request.id, None)  # A graph may still hold it.
        catalog.stores.pop(request.id, None)
        if deleted := catalog.kernels.pop(request.id, None):
            del catalog.definitions[request.id]
            self._jobs.prepared.clear()
            self._modules.release([deleted[0]])
        self._replays.delete(request.id)
        self._calls.acknowledge(request.call, self._residents.delete(request.id))
