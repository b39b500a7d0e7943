"""A Python function as a job, on a device's stream."""

import contextvars
import functools
import inspect
import sys
from collections.abc import Callable
from time import perf_counter as clock
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu.errors import ArgumentError
from aiogpu.functions import Function, States, name_of
from aiogpu.memory.data import Data
from aiogpu.memory.device_operands import DeviceArray
from aiogpu.memory.operands import HostArray, Operand, Result
from aiogpu.memory.pool import Block
from aiogpu.ordering import READ, READ_WRITE
from aiogpu.streams.flight import UNKNOWN
from aiogpu.streams.foreign import follow_current_streams
from aiogpu.streams.stream import Stream
from aiogpu.tasks.call import Call
from aiogpu.tasks.departure import Departure

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher


class PythonCall(Call):
    __slots__ = ("context", "given", "returned")
    is_function = True

    def __init__(self, dispatcher: "Dispatcher", recipient: Any, work: Any, arguments: list[Any]) -> None:
        super().__init__(dispatcher, recipient, work, arguments)
        self.name = name_of(work)
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.operands = []
        self.given = len(arguments)
        self.returned: Any = None

    def take(self) -> None:
        self.modes = []
        for position, argument in enumerate(self.arguments):
            self.arguments[position], mode = self.try_capture(argument, READ_WRITE)
            self.modes.append(mode)

    def call(self, states: States, settle: Callable[[], object], values: list[Any]) -> None:
        """On its thread."""
        work, context = self.plan, self.context
        assert context is not None
        body = work.bind(states, settle) if isinstance(work, Function) else work
        self.begin()
        returned = context.run(body, *values)
        if inspect.iscoroutine(returned):
            returned.close()
            raise ArgumentError(f"{self.label} returned a coroutine; a job must be a plain function")
        outs = [value for value, argument in zip(values, self.arguments, strict=False) if type(argument) is Result]
        self.returned = None if any(returned is each for each in outs) else returned

    def begin(self) -> None:
        """Its timeout counts from now."""

    def results(self) -> Any:
        """What it returned, or its `out` arrays, or both in that order."""
        outs = [operand.array for operand in self.operands or () if type(operand) is Result]
        results = outs if outs and self.returned is None else [self.returned, *outs]
        return results[0] if len(results) == 1 else tuple(results)

    def forget(self) -> None:
        self.plan = self.context = self.returned = None


def presented(array: Any, argument: Any, mode: int) -> Any:
    """A tensor stays a tensor. What is only read is read-only, where the library can say so."""
    if isinstance(argument, HostArray) and argument.tensor is not None:
        torch = sys.modules["torch"]
        raw = torch.from_dlpack(array.view(f"i{array.itemsize}") if array.dtype.isbuiltin == 2 else array)
        return raw.view(getattr(torch, array.dtype.name))
    if mode == READ and isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


class FunctionTask(PythonCall):
    __slots__ = ()

    def arrange(self) -> None:
        self.alias(self.operands or ())
        for operand in self.own_operands():
            operand.needs_block = operand.is_copied
        self.check_fit()
        self.follow_the_caller()

    def follow_the_caller(self) -> None:
        """It may reach arrays that it was not given, and CuPy may hand it memory that the caller's work still reads."""
        for device in self.dispatcher.gpus if self.device is None else [self.device]:
            follow_current_streams(self, device)

    def advance(self) -> None:
        device, operands = self.device or self.choose_device(), self.operands or ()
        if any(operand.is_late for operand in operands) and self.outwait_producers():
            return
        is_light = device.is_open and self.fits_scratch() and not any(each.pages for each in operands)
        if not self.prepared and not is_light:
            self.prepare(device)
        elif self.fetch(device) and not self.chain(device, False):
            self.stand_in(device.computes, self.board)

    def preferred_stream(self) -> Stream | None:
        assert self.device is not None
        return super().preferred_stream() or self.device.last_function_stream

    def _stow(self, stream: Stream) -> bool:
        """Its arrays travel with it. Each still gets a block, which the function may keep. False if one is lacking."""
        stowed = [operand for operand in self.own_operands() if operand.needs_block]
        blocks = [stream.device.memory.take_at_once(operand.nbytes) for operand in stowed]
        if None in blocks:
            return False
        for operand, block in zip(stowed, blocks, strict=True):
            operand.block, operand.needs_block, operand.in_scratch = block, False, True
        self.place_operands(stream, stream.scratch.address)
        return True

    def board(self, stream: Stream) -> None:
        departure = Departure(stream)
        if not departure.accept(self):
            return
        if not self.prepared and not self._stow(stream):
            self.prepare(stream.device)
            return
        blocks = [
            departure.block_of(argument, mode) if type(argument) is Data else _block_of(argument)
            for argument, mode in zip(self.arguments, self.modes, strict=True)
        ]
        self.flight = flight = departure.board(None, UNKNOWN, False)
        self.started, stream.device.last_function_stream = True, stream
        flight.tasks.append(self)
        self.run_on_worker(flight, functools.partial(self._call_in, stream, list(self.arguments), blocks))

    def _call_in(self, stream: Stream, arguments: list[Any], blocks: list[Block | None]) -> None:
        device, values = stream.device, []
        pairs = zip(arguments, blocks, strict=True)
        stowed = [(each, block.address) for each, block in pairs if block and getattr(each, "in_scratch", False)]
        for operand, address in stowed:
            stream.queue.copy(address, operand.address, operand.nbytes)
        with stream.queue.current():
            for argument, mode, block in zip(arguments[: self.given], self.modes, blocks, strict=False):
                if block is not None:
                    array = device.backend.array(block.address, argument.shape, argument.dtype, None, block)
                    values.append(presented(array, argument, mode))
                else:
                    values.append(argument.array.owner if type(argument) is DeviceArray else argument)
            self.call(device.states, stream.queue.synchronize, values)
        for operand, address in stowed:
            if operand.mode != READ:
                stream.queue.copy(operand.address, address, operand.nbytes)

    def begin(self) -> None:
        assert self.flight is not None
        self.flight.begun = clock()


def _block_of(argument: object) -> Block | None:
    return argument.root().block if isinstance(argument, Operand) else None
