"""A Python function as a job on a device, on the thread and the stream of one of its instances."""

import functools
import weakref
from collections.abc import Callable
from time import perf_counter as clock
from typing import Any

from aiogpu.base.functions import Function
from aiogpu.base.ordering import READ
from aiogpu.base.workers import notify
from aiogpu.device.device import Device
from aiogpu.device.function_streams import FunctionStream
from aiogpu.device.instances import Instance
from aiogpu.device.pool import Block
from aiogpu.device.residency import Residency
from aiogpu.device.stream import Stream, Submission
from aiogpu.engine.operands import Operand
from aiogpu.kernels.cost import UNKNOWN
from aiogpu.local import function_work, placement
from aiogpu.local.prologue import LaunchPrologue
from aiogpu.local.python_call import PythonCall


class _View:
    """The owner of the array through which a function sees a block. The function may keep that array or return it."""

    def __init__(self, block: Block) -> None:
        self.block = block


class FunctionTask(PythonCall):
    """A task that calls a Python function on a device.

    Its device is chosen at `submit`, since it must follow the earlier calls of its function on that device.
    """

    __slots__ = ("_callers_streams",)
    _callers_streams: dict[int, object]

    def arrange(self) -> None:
        self.device = device = self.device or self.devices.only or placement.place(self.devices, self, self._calls_on)
        self._lay_out()
        self.instances = device.functions.of(self.plan).enter()
        self.take_turn()
        self._callers_streams = self.follow_the_caller(device)

    def rearrange(self) -> None:
        self._lay_out()

    def _lay_out(self) -> None:
        if self.operands:
            self.alias_copies()
            for operand in self.own_operands():
                operand.needs_block = operand.is_copied
        self.check_fit()

    def _calls_on(self, device: Device) -> int:
        return device.functions.of(self.plan).calls

    def take_turn(self) -> None:
        assert self.instances is not None
        self.instances.order(self)

    def advance(self) -> None:
        """Takes an instance and only then memory, so that the calls behind a stuck one hold no memory."""
        if not self.has_instance():
            return
        assert self.device is not None and self.instance is not None and self.instance.stream is not None
        device, stream = self.device, self.instance.stream
        is_light = stream.is_open and self.fits_staging() and not any(each.pages for each in self.operands or ())
        if self.memory is None and not is_light:
            self.prepare(device)
        elif self.fetch(device):
            self.submit_to(stream)

    async def _prepare(self, device: Device) -> None:
        assert self.instance is not None and self.instance.stream is not None
        await device.open_stream(self.instance.stream)
        await super()._prepare(device)

    def _stage(self, stream: Stream) -> bool:
        """Stages the task's arrays. Each also gets a block, which the function may keep. False if no block is free."""
        staged = [operand for operand in self.own_operands() if operand.needs_block]
        assert self.device is not None
        blocks = [self.device.memory.take_at_once(operand.nbytes) for operand in staged]
        if None in blocks:
            return False
        for operand, block in zip(staged, blocks, strict=True):
            operand.block, operand.needs_block, operand.in_staging = block, False, True
        self.place_operands(stream, stream.staging.address)
        return True

    def submit_to(self, stream: Stream) -> None:
        assert self.device is not None
        prologue = LaunchPrologue(self.device, stream)
        if not prologue.accept(self):
            return
        self.check_unchanged()
        if self.memory is None and not self._stage(stream):
            self.prepare(self.device)
        else:
            self._send(stream, prologue)

    def _send(self, stream: Stream, prologue: LaunchPrologue) -> None:
        blocks = [
            prologue.block_of(self, argument, mode) if isinstance(argument, Residency) else _block_of(argument)
            for argument, mode in zip(self.arguments, self.modes, strict=True)
        ]
        submission = prologue.begin(None, UNKNOWN, False, (self,))
        stream.commit(submission, (self,), launches=0)
        stream.last_call = submission.fence_value
        self.run_on_worker(submission, functools.partial(self._call_in, stream, list(self.arguments), blocks))

    def _work(self, submission: Submission, box: list[Callable[[], object]]) -> None:
        submission.stream.attempt(submission, box.pop(), ())  # What it holds is free by the time that its end is seen.
        function_work.end_call(submission)
        notify(self.task_graph.reactor.loop, self.task_graph.reactor.turn_now)

    def blocks_successors(self) -> bool:
        """Returns True, since a kernel in this stream would delay the next call."""
        return True

    def _call_in(self, stream: Stream, arguments: list[Any], blocks: list[Block | None]) -> None:
        pairs = zip(arguments, blocks, strict=True)
        staged = [(each, block.address) for each, block in pairs if block and getattr(each, "in_staging", False)]
        for operand, address in staged:
            stream.queue.copy(address, operand.address, operand.nbytes)
        views: list[weakref.ref[_View]] = []
        arrays = [self._view(*pair, views) for pair in zip(arguments[: self.passed], blocks, strict=False)]
        try:  # With a lambda, the traceback of an error would keep the blocks.
            function_work.run_in(stream, functools.partial(self._call_on, arguments, arrays))
        finally:
            arrays.clear()
            if stream.device.backend.is_gpu:
                self._guard_memory(views)
        for operand, address in staged:
            if operand.mode != READ:
                stream.queue.copy(operand.address, address, operand.nbytes)

    def _view(self, argument: Any, block: Block | None, views: list[weakref.ref[_View]]) -> Any:
        """Returns the array of an argument that has a block. It is made while the block is being filled."""
        if block is None or self.device is None:
            return None
        views.append(weakref.ref(view := _View(block)))
        return self.device.backend.array(block.address, argument.shape, argument.dtype, None, view)

    def _call_on(self, arguments: list[Any], arrays: list[Any]) -> None:
        self.call(
            [
                self.present_in_place(argument) if array is None else self.present(array, argument, mode)
                for array, argument, mode in zip(arrays, arguments, self.modes, strict=False)
            ]
        )

    def _guard_memory(self, views: list[weakref.ref[_View]]) -> None:
        """Delays the reuse of result and argument memory: the caller may drop an array that its streams still read."""
        device = self.device
        assert device is not None
        function_work.guard_results(self.returned, device, self._callers_streams)
        for view in filter(None, (reference() for reference in views)):
            function_work.guard(view, view.block, device, self._callers_streams, default_too=True)

    def begin(self) -> None:
        assert self.submission is not None
        self.submission.begun = clock()


async def set_up(function: Function, device: Device, instance: Instance) -> None:
    """Runs `setup` on the instance's thread, unless it has succeeded there."""
    reactor, streams = device.reactor, device.function_streams
    if function.setup is None or instance.is_state_settled:
        return
    await reactor.until(lambda: streams.acquire(instance, reactor.wake), eager=False)
    try:
        assert instance.stream is not None
        await device.open_stream(instance.stream)
        await device.offload_to(instance.worker, _set_up_now, function, instance, instance.stream)
    finally:
        streams.release(instance)


def _set_up_now(function: Function, instance: Instance, stream: FunctionStream) -> None:
    function_work.run_in(stream, lambda: instance.bind(function))
    stream.queue.mark().wait()  # Unlike a bare wait, a marker also follows the default stream.
    instance.is_state_settled = True


def _block_of(argument: object) -> Block | None:
    return argument.root().block if isinstance(argument, Operand) else None
