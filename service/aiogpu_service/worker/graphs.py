"""The graphs of a worker: those that are resident, and those that are replayed."""

import asyncio
import contextlib
from collections.abc import Mapping, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any

from aiogpu import (
    ArgumentError,
    BusyError,
    ClosedError,
    DataLostError,
    DeviceFaultError,
    Error,
    Graph,
    Port,
    Resident,
)
from aiogpu.graphs.graph import SIGNALS
from aiogpu.kernels.values import show
from aiogpu.protocol import bodies
from aiogpu.protocol.arrays import INLINE, Attachment, pack, spell, to_layout, to_value
from aiogpu.protocol.bodies import Array, GraphInfo
from aiogpu.protocol.errors import NotFoundError, TornDownError
from aiogpu.protocol.messages import Done, Drive, Iteration, Launch, Message, Replay, Status
from aiogpu.workers import release_frames
from aiogpu_service.worker.runs import ReplayRun

if TYPE_CHECKING:
    from aiogpu_service.worker.worker import Answer, Worker

_SIGNALS = {f"${port.name}": port for port in SIGNALS}
_REPLAY_OPTIONS = ("device", "priority", "timeout", "name")


class _Served:
    def __init__(self, resident: Resident, ports: Mapping[str, Port], terms: bodies.Graph) -> None:
        self.resident = resident
        self.ports = ports
        self.asked = 0  # the last iteration that data_ready started
        self.steps: dict[int, None] = {}  # the calls that are in `step`, of which the first is running
        self.is_light = (
            terms.handler is None and sum(port.nbytes for port in ports.values() if port.kind != "buffer") <= INLINE
        )
        self._lease = terms.lease if terms.handler else None  # if it is launched anew at each
        self._progress: object = None
        self._since = 0.0

    @property
    def latest(self) -> int:
        return max(self.asked, self.resident.iterations)

    def has_reached(self, iteration: int) -> bool:
        self.resident.result_ready()  # That launches it again if need be, and notices a fault.
        return self.resident.iterations >= iteration

    def stuck_for(self) -> float:
        resident = self.resident
        progress = resident.iterations, self._lease and resident.stats()["launches"]
        is_busy = self.steps or not self.has_reached(self.asked) or (self._lease and resident.is_launched)
        if progress != self._progress or not is_busy:
            self._progress, self._since = progress, monotonic() + (self._lease or 0)
        return monotonic() - self._since


class Graphs:
    def __init__(self, worker: "Worker") -> None:
        self._worker = worker
        self._residents: dict[str, _Served] = {}
        self._replayed: dict[str, tuple[Graph, Sequence[bodies.Job], set[str]]] = {}  # with the data that it holds

    def suspects(self) -> list[int]:
        return [next(iter(served.steps)) for served in self._residents.values() if served.steps]

    def residents(self) -> list[dict[str, Any]]:
        launched = {name: each.resident for name, each in self._residents.items() if each.resident.is_launched}
        return [{"id": identifier, **resident.stats()} for identifier, resident in launched.items()]

    def watch(self) -> None:
        for served in self._residents.values():
            with contextlib.suppress(Error):  # A fault reaches the worker by way of the scheduler.
                if served.stuck_for() > self._worker.config.max_run_time:
                    self._worker.overran([*served.steps][:1])

    def launch(self, request: Launch, attachments: Sequence[Attachment]) -> None:
        terms, worker, identifier = request.graph, self._worker, request.id or ""
        graph = self._build(terms, attachments, {})
        if not request.is_resident:
            arrays = (each for step in terms.steps for each in step.args if type(each) is Array)
            self._replayed[identifier] = graph, terms.steps, {each.data for each in arrays if each.data is not None}
            return worker.reply(Status(request.call, GraphInfo(identifier, False, 0, {})))
        handler = None if terms.handler is None else self._build(terms.handler, attachments, graph.ports)
        resident = worker.scheduler.resident(
            graph, handler=handler, lifetime=terms.lifetime, lease=terms.lease, device=terms.device, engine=terms.engine
        )
        resident._starting = resident._start()  # It takes its place among the jobs now, and not in the next turn.

        async def launched() -> Message:
            ports = graph.ports if handler is None else handler.ports | graph.ports
            self._residents[identifier] = _Served(await resident, ports, terms)
            return _status(request.call, identifier, resident)

        return worker.answer(request.call, launched())

    def _build(self, described: bodies.Steps, attachments: Sequence[Attachment], shared: Mapping[str, Port]) -> Graph:
        graph, catalog = Graph(), self._worker.catalog
        for ports, declare in ((described.inputs, graph.input), (described.outputs, graph.output)):
            for name, port in ports.items():
                if port.init is not None:
                    raise ArgumentError(f"only a buffer takes init, and {show(name)} is not one")
                declare(name, *to_layout(port.shape, port.dtype)[:2])
        for name, port in described.buffers.items():
            init = to_value(port.init, attachments, port.dtype)
            graph.buffer(*to_layout(port.shape, port.dtype)[:2], init=init, name=name)
        known = _SIGNALS | dict(shared) | graph.ports
        for step in described.steps:
            if step.uses or step.device is not None or step.priority or step.timeout:
                raise ArgumentError("a step of a graph takes no uses, device, priority or timeout")
            work, parameters = catalog.work(step)
            values, _ = catalog.arguments(step.args, parameters, attachments, known)
            options = {name: getattr(step, name) for name in ("threads", "grid", "block", "shared_mem", "cooperative")}
            graph.add(work, *values, name=step.name, **options)
        return graph

    def _values(self, given: Mapping[str, Any], ports: Mapping[str, Port], attachments: Sequence[Attachment]) -> Any:
        return {
            name: to_value(value, attachments, spell(ports[name].dtype) if name in ports else None)
            for name, value in given.items()
        }

    def replay(self, request: Replay, attachments: Sequence[Attachment]) -> None:
        if request.graph not in self._replayed:
            raise ArgumentError("a resident graph cannot be replayed")
        (graph, steps, held), worker = self._replayed[request.graph], self._worker
        if worker.spoilage:
            worker.spoilage.check(steps, request.inputs.values())
        try:
            for identifier in held if worker.catalog.stores else ():
                worker.catalog.check_stored(identifier)
            task = worker.scheduler.replay(
                graph, times=request.times, **self._keywords(request, graph, attachments)
            )._task
        except Exception:
            worker.spoilage.add(request.call, steps)
            raise
        worker.tasks[request.call], task.recipient = task, ReplayRun(worker, request, steps, task)

    def _keywords(self, request: Replay, graph: Graph, attachments: Sequence[Attachment]) -> dict[str, Any]:
        given, find = request.inputs, self._worker.catalog.find_data
        if "times" in given:
            raise ArgumentError('a graph with an input called "times" cannot be replayed')
        data = {name: find(value.data) for name, value in given.items() if type(value) is Array and value.data}
        values = self._values({name: given[name] for name in given.keys() - data}, graph.ports, attachments)
        options = {name: getattr(request, name) for name in _REPLAY_OPTIONS if name not in graph.ports}
        return {**options, **data, **values}

    async def delete(self, identifier: str) -> None:
        self._replayed.pop(identifier, None)
        if (served := self._residents.pop(identifier, None)) is not None:
            try:
                await asyncio.wait_for(served.resident.tear_down(), self._worker.config.max_run_time)
            except TimeoutError:
                self._worker.overran([*served.steps][:1])

    def step_at_once(self, request: Drive, attachments: Sequence[Attachment]) -> bool:
        """A short step takes less time than a task would. False, with nothing done, if it is no such step."""
        served, worker = self._residents.get(request.graph), self._worker
        if request.action != "step" or not request.values or served is None or not served.is_light:
            return False
        resident = served.resident
        try:
            number = resident.data_ready(**self._values(request.values, served.ports, attachments))
        except Error:  # `drive` waits for its turn, or meets the same error.
            return False
        deadline = monotonic() + worker.scheduler.devices[0].short_time
        with contextlib.suppress(Error):
            while not resident.result_ready() and monotonic() < deadline:
                pass
        if resident.iterations >= number:
            outputs = {name: pack(array, []) for name, array in resident.outputs.items()}
            worker.reply(Iteration(request.call, number, True, outputs))
        else:
            served.steps[request.call] = None
            worker.answer(request.call, self.drive(request, attachments))
        return True

    async def drive(self, request: Drive, attachments: Sequence[Attachment]) -> "Answer":
        if (served := self._residents.get(request.graph)) is None:
            raise TornDownError("the graph is not resident")
        call, action, resident = request.call, request.action, served.resident
        values = self._values(request.values, served.ports, attachments) if action != "get" else {}
        try:
            if action == "step":
                is_begun, served.steps[call] = call in served.steps, None
                outputs = await (resident.result() if is_begun else resident.step(**values))
                return await self.outputs(call, resident.iterations, outputs)
            if action == "data_ready":
                if served.steps:
                    raise BusyError("a step is under way: wait for it, or use step")
                served.asked = resident.data_ready(**values)
                return Iteration(call, served.asked, False)
            if action == "status":
                return _status(call, request.graph, resident)
            if action in ("get", "set"):
                return await self._use_buffers(request, resident, values)
            return await self._result(request, served)
        except DeviceFaultError as fault:
            self._worker.give_up(fault)  # while this call is still among the suspects
            raise
        except ClosedError as error:
            raise TornDownError(*error.args) from None
        finally:
            served.steps.pop(call, None)

    async def _use_buffers(self, request: Drive, resident: Resident, values: Mapping[str, Any]) -> "Answer":
        buffers = resident.buffers
        if unknown := request.values.keys() - buffers.keys():
            raise NotFoundError(f"the graph has no buffer {show(min(unknown))}")
        if request.action == "get":
            contents = {name: await buffers[name].get() for name in request.values}
            return await self.outputs(request.call, resident.iterations, contents)
        for name, value in values.items():
            await buffers[name].set(value)
        return Done(request.call)

    async def _result(self, request: Drive, served: _Served) -> "Answer":
        resident, number = served.resident, request.iteration or served.latest or 1
        if request.iteration == 0:
            raise ArgumentError("iterations count from 1")
        if resident.iterations < number and not served.has_reached(number) and request.wait:
            try:
                async with self._worker.patience(request.call, request.wait):
                    await self._worker.dispatcher.poller.until(lambda: served.has_reached(number))
            except TimeoutError as error:  # Its frames are a cycle, and an idle worker collects none.
                release_frames(error)
        if request.action == "result_ready":
            return Iteration(
                request.call, number if request.iteration else min(number, served.latest), resident.iterations >= number
            )
        if number > served.latest:
            raise BusyError(f"iteration {number} has not been started")
        if request.iteration is None or number == served.latest:
            outputs = await resident.result()
            if request.iteration in (None, resident.iterations):
                return await self.outputs(request.call, resident.iterations, outputs)
        raise DataLostError(f"the outputs of iteration {number} have been overwritten by a later one")

    async def outputs(self, call: int, iteration: int, outputs: Mapping[str, Any]) -> "Answer":
        packed, attachments = await self._worker.pack([*outputs.values()])
        return Iteration(call, iteration, True, dict(zip(outputs, packed, strict=True))), attachments


def _status(call: int, identifier: str, resident: Resident) -> Status:
    return Status(call, GraphInfo(identifier, resident.is_launched, resident.iterations, resident.stats()))
