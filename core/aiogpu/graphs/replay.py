"""Replay of a graph as one job."""

import weakref
from time import perf_counter as clock
from typing import Any

from numpy import ndarray

from aiogpu.arrays.interop import GpuArray, adopt
from aiogpu.base.arguments import Out, integer, write
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ, READ_WRITE
from aiogpu.device.device import Device
from aiogpu.device.flags import FlagUse
from aiogpu.device.markers import LazyMarker
from aiogpu.device.operands import DeviceArray
from aiogpu.device.residency import Residency
from aiogpu.device.staged_copies import StagedCopies, can_stage
from aiogpu.device.stream import Stream, Submission
from aiogpu.engine.job import Job
from aiogpu.engine.job_arguments import REFERENCES, Pending, has_jobs, resolve
from aiogpu.engine.operands import InPlace, Result
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.variable_order import VariableOrder
from aiogpu.fusion.operations import Slot
from aiogpu.fusion.series import SHORTEST
from aiogpu.graphs.replayable import FEW_CALLS, Replayable
from aiogpu.kernels.cost import UNKNOWN
from aiogpu.local import kept, placement
from aiogpu.local.data import Data
from aiogpu.local.device_task import DeviceTask
from aiogpu.local.executor import LocalExecutor
from aiogpu.local.inline_launch import InlineJob
from aiogpu.local.launch_at_submit import idle_stream
from aiogpu.local.prologue import LaunchPrologue
from aiogpu.spec.graph import Graph, Port, take_replay_options


class ReplayTask(DeviceTask):
    """The task of one replay. Its arguments are the arrays outside the arena, the inputs, the outputs and the arena."""

    __slots__ = ("kept", "times")

    plan: Replayable
    times: int
    kept: dict[str, Data] | None  # its outputs, with `keep=True`

    @property
    def promised(self) -> Any:
        return None if self.kept is None else {**self.kept}

    @property
    def steps(self) -> int:
        return self.times * len(self.plan.compiled_graph.programs[0])

    def launch_at_submit(self, inputs: list[Any]) -> bool:
        """As `launch_kernel`, for a short graph that changes nothing but its outputs."""
        replayable, device, arena = self.plan, self.plan.device, self.plan.arena
        if device is None or arena is None or arena.home is not device or not replayable.is_pure or self.times > 1:
            return False
        cost = replayable.costs[self.times.bit_length()]
        if cost.seconds >= device.horizon or not replayable.ports_fit_staging or not self.task_graph.is_idle:
            return False
        if not all(type(each) is ndarray and can_stage(each) for each in inputs):
            return False
        self.arguments, self.modes = [arena], [READ_WRITE]
        if (schedule := self._schedule(device)) is None or (stream := idle_stream(device, self.priority)) is None:
            self.arguments, self.modes = [], []
            return False
        replayable.history.record(self, replayable.mode)
        submission, places = stream.begin(cost, cost.seconds, True, (self,)), replayable.offsets
        copies = StagedCopies(submission, self.devices.pinned, schedule)
        for slot, array in zip(replayable.inputs.values(), inputs, strict=True):
            copies.upload(array, arena.address + places[slot])
        stream.send(submission, stream.queue.run, schedule[0][0])
        outputs = replayable.outputs.values()
        self.operands = [copies.download(Out(*slot.layout), arena.address + places[slot]) for slot in outputs]
        copies.finish(self)
        self._note_steps(device)
        return True

    def bind_all(self, inputs: list[Any], variables: VariableOrder, *, keep: bool) -> None:
        replayable = self.plan
        if has_jobs(inputs):
            pairs = zip(replayable.inputs.values(), resolve(self, inputs), strict=True)
            inputs = [self._check_result(slot, each) for slot, each in pairs]
        for flag in replayable.flags:
            self.hold(FlagUse(flag))
        for slot in replayable.outside:
            argument: Any = slot.source
            if isinstance(argument, GpuArray):
                argument = DeviceArray(argument, READ, self.devices.on(argument.ordinal))
                self.hold(argument)
            else:  # The graph may use it after `free`.
                argument.record(self, slot.mode)
            self.tie_to(argument)
            self.arguments.append(argument)
            self.modes.append(slot.mode)
        for array, slot in replayable.pinned:
            self.hold(InPlace(array, slot.mode, slot.pages))
        outs: list[Any] = [Out(*slot.layout) for slot in replayable.outputs.values()]
        if keep:
            self.kept = {name: kept.fresh(self, slot.layout) for name, slot in replayable.outputs.items()}
            outs = [*map(write, self.kept.values())]
        for argument, mode in map(self._bind_port, (*inputs, *outs)):
            self.arguments.append(argument)
            self.modes.append(mode)
        replayable.history.record(self, replayable.mode)
        is_held = False
        if replayable.kernels:
            replayable.kernels = [each for each in replayable.kernels if variables.is_stateful(each) is not False]
            for kernel in replayable.kernels:
                is_held |= variables.record(self, kernel)
        if not self.has_pending:
            self.rearrange()
        if not is_held or self.device or self.devices.only:
            self.choose_device()
        for device in self.devices.all if self.device is None else [self.device]:
            for work in replayable.functions:  # Their direct calls use the same state.
                device.functions.of(work).order(self)

    def _check_result(self, slot: Slot, result: Any) -> Any:
        try:
            return result if type(result) is Pending else _checked(slot.source, result)
        except ArgumentError as error:  # The replay still takes its place among the others.
            self.task_graph.fail_later(self, error)
            return None

    def _bind_port(self, given: Any) -> tuple[Any, int]:
        argument, mode = self.bind_argument(given, READ)
        if type(argument) is DeviceArray and argument.array.strides:
            argument.pack()
        return argument, mode

    def bind_result(self, position: int, argument: Any) -> None:
        slot = [*self.plan.inputs.values()][position - len(self.plan.outside)]
        self.arguments[position], _ = self._bind_port(_checked(slot.source, argument))

    def rearrange(self) -> None:
        self.lay_out(self.operands or [])

    def choose_device(self) -> Device:
        """Returns the graph's device and starts the compile there. The first replay chooses it for all later ones."""
        replayable = self.plan
        self.device = replayable.device = device = (
            replayable.device or self.device or placement.place(self.devices, self)
        )
        replayable.compiling = replayable.compiling or self.task_graph.reactor.spawn(replayable.compile(device))
        return device

    def advance(self) -> None:
        replayable, operands, device = self.plan, self.operands or (), self.choose_device()
        assert replayable.compiling is not None
        if replayable.arena is None:
            return self.task_graph.suspend(self, replayable.compiling)
        if not self.arguments or self.arguments[-1] is not replayable.arena:
            self.arguments.append(replayable.arena)
            self.modes.append(READ_WRITE)
            self._note_steps(device)
        if any(operand.is_late for operand in operands) and self.wait_for_predecessors():
            return None
        if replayable.is_open_ended and self.waits_for_loads(device):
            return None
        is_built = self._schedule(device) is not None
        if is_built and not self.plan_stream_copies(device):
            return None
        if not is_built or (self.memory is None and any(each.needs_block for each in operands)):
            self.prepare(device)
        elif self.fetch(device) and not self.chain(device, False):
            self.enqueue(device.lane(self.priority).computes, self.submit_to)
        return None

    def _note_steps(self, device: Device) -> None:
        if self.plan.series is not None and self.steps >= SHORTEST:
            self.plan.series.note(device, self.steps)

    async def _prepare(self, device: Device) -> None:
        if self.plan.series is not None:
            await self.plan.series.wait(self.steps)
        await super()._prepare(device)
        for key in self._keys(device) or ():
            if key not in self.plan.executables and self.error is None:
                await self.plan.build(device, key)

    def _keys(self, device: Device) -> dict[tuple[int, ...], int] | None:
        """Returns the key and run count of each executable that the replay needs; None until its data is allocated."""
        replayable, addresses = self.plan, []
        for argument in (self.arguments[-1], *self.arguments[: len(replayable.outside)]):
            if not isinstance(argument, Residency):
                addresses.append(argument.address)
            elif argument.has_place(device):
                addresses.append(argument.copies[device].block.address + argument.start)
            else:
                return None
        whole, rest = divmod(self.times, replayable.unroll)
        is_series = replayable.series is not None and replayable.series.loaded is not None
        parts = (replayable.unroll, whole), (1, rest)
        is_confined = self.priority <= 0 and device.backend.reserves_sms
        return {(repeats, is_series, is_confined, *addresses): count for repeats, count in parts if count}

    def _schedule(self, device: Device) -> list[tuple[object, int]] | None:
        keys, executables = self._keys(device), self.plan.executables
        if keys is None or not all(key in executables for key in keys):
            return None
        return [(executables[key], count) for key, count in keys.items()]

    def submit_to(self, stream: Stream) -> None:
        replayable, device = self.plan, self.choose_device()
        prologue = LaunchPrologue(device, stream)
        if (schedule := self._schedule(device)) is None:  # Its data has been evicted meanwhile.
            return self.task_graph.resume(self)
        if not prologue.accept(self):
            return None
        *addresses, arena = prologue.resolve(self, stream.staging.address)[len(replayable.outside) :]
        ports = (*replayable.inputs.values(), *replayable.outputs.values())
        ends = [(arena + replayable.offsets[slot], at, slot.nbytes) for slot, at in zip(ports, addresses, strict=True)]
        uploads, downloads = ends[: len(replayable.inputs)], ends[len(replayable.inputs) :]

        submission: Submission

        def send() -> None:
            submission.begun = clock()
            for port, given, nbytes in uploads:
                stream.queue.copy(port, given, nbytes)
            for executable, count in schedule:
                for _ in range(count):
                    stream.queue.run(executable)
            for port, result, nbytes in downloads:
                stream.queue.copy(result, port, nbytes)
            prologue.copy_out()
            if submission.prints:
                submission.lazy_marker = LazyMarker()
                submission.lazy_marker.record(stream.queue)

        prologue.keeps.append(schedule)
        is_brief = len(ends) + sum(count for _, count in schedule) <= FEW_CALLS
        cost = replayable.costs[self.times.bit_length()] if is_brief and not replayable.is_open_ended else None
        submission = prologue.begin(cost, UNKNOWN if cost is None else cost.seconds, False, (self,))
        submission.rows, submission.open_ended, submission.prints = 1, replayable.is_open_ended, replayable.prints
        if submission.expected >= UNKNOWN:
            device.gpu.hazards.add(submission)
        if is_brief:
            stream.send(submission, send)
            stream.close(submission)
        stream.commit(submission, (self,), release=is_brief)
        if not is_brief:
            self.run_on_worker(submission, send)
        return None

    def results(self) -> dict[str, Any]:
        if self.kept is not None:
            return self.kept
        arrays = (operand.array for operand in self.operands or () if type(operand) is Result)
        return dict(zip(self.plan.outputs, arrays, strict=True))

    def forget_cost(self) -> None:
        self.plan.costs[self.times.bit_length()].forget()

    def forget(self) -> None:
        self.plan = self.kept = None  # type: ignore[assignment]


class Replays:
    """The graphs that one scheduler has replayed, each with its state, for as long as the graph lives."""

    def __init__(self, executor: LocalExecutor) -> None:
        self.known: weakref.WeakKeyDictionary[Graph, Replayable] = weakref.WeakKeyDictionary()
        self._executor = executor
        executor.make_replay = self.make

    def start(self, graph: Graph, times: Any, given: dict[str, Any]) -> Job:
        job = self._executor.inline_launch.new_job(loop=self._executor.loop)
        job.task = self.make(job, graph, times, given)
        return job

    def make(self, recipient: Recipient, graph: Graph, times: Any, given: dict[str, Any]) -> Task:
        executor, replayable = self._executor, self.known.get(graph) if isinstance(graph, Graph) else None
        if replayable is None or replayable.version != graph.version or replayable.has_failed:
            replayable = self.known[graph] = Replayable(executor.devices, graph)
        options = take_replay_options(replayable.inputs, given)
        inputs = [_checked(slot.source, given[name]) for name, slot in replayable.inputs.items()]
        device, resolved = executor.devices.at(options.device) or replayable.device, executor.resolve(options)
        if replayable.device not in (None, device):
            raise ArgumentError(f"the graph's buffers are on {replayable.device!r}; replay a copy() of it elsewhere")
        executor.check_room()
        task = ReplayTask(executor.devices, recipient, replayable, [])
        task.name, task.device, task.times = "a replay", device, integer("times", times, 1)
        task.modes, task.operands, task.kept = [], [], None
        try:
            resolved.apply(task)
            is_plain = not (options.after or options.timeout or options.keep)
            if is_plain and type(recipient) is InlineJob and task.launch_at_submit(inputs):
                return task
            task.bind_all(inputs, executor.variables, keep=options.keep)
        except Exception as error:
            executor.task_graph.fail_later(task, error)
        executor.task_graph.enter(task)
        return task


def _checked(port: Any, values: Any) -> Any:
    assert isinstance(port, Port)
    if isinstance(values, REFERENCES):  # Its result is checked.
        return values
    array = (
        values if isinstance(values, Data) else adopt(values) if not hasattr(values, "__array_interface__") else None
    )
    if not isinstance(array, Data | GpuArray):
        return port.check(values if array is None else array)
    if (array.shape, array.dtype) != (port.shape, port.dtype):
        raise port.refusal(f"an array of {array.dtype} with shape {array.shape}")
    return values
