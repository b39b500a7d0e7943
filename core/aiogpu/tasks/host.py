"""A Python function as a job on the host, in order with the others."""

import asyncio
import heapq
from time import perf_counter as clock
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from aiogpu.errors import DeviceFaultError
from aiogpu.functions import States
from aiogpu.memory import transfers
from aiogpu.memory.data import Data
from aiogpu.memory.device_operands import DeviceArray
from aiogpu.memory.locks import lock_for
from aiogpu.memory.operands import HostArray, Operand, Result
from aiogpu.ordering import READ
from aiogpu.streams.poller import timeout_error
from aiogpu.tasks.function import PythonCall, presented
from aiogpu.workers import CORES, Workers, notify

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher

_THREADS = min(CORES + 16, 64)


class Host:
    """Tasks wait here for a thread, and not in the threads' own queue, so that priority and cancelling still work."""

    def __init__(self) -> None:
        self.workers = Workers("host", _THREADS)
        self.states = States()
        self._free = _THREADS
        self._waiting: list[tuple[int, int, HostTask]] = []

    def enter(self, task: "HostTask") -> None:
        task.line = place = (-task.priority, task.number, task)
        heapq.heappush(self._waiting, place)
        self._deal()

    def _deal(self) -> None:
        while self._free and self._waiting:
            place = heapq.heappop(self._waiting)
            task = place[2]
            if task.line is place:
                task.line, task.started = None, True
                self._free -= 1
                task.dispatcher.conclude(task, task.run).add_done_callback(self._leave)

    def _leave(self, _: object) -> None:
        self._free += 1
        self._deal()


class HostTask(PythonCall):
    __slots__ = ("_begun", "_elapsed", "_timer")

    def __init__(self, dispatcher: "Dispatcher", recipient: Any, work: Any, arguments: list[Any]) -> None:
        super().__init__(dispatcher, recipient, work, arguments)
        self._elapsed: float | None = None
        self._begun: float | None = None
        self._timer: Any = None

    @property
    def place(self) -> Literal["host"]:
        return "host"

    @property
    def elapsed(self) -> float | None:
        return self._elapsed

    def tie_to(self, argument: Data | DeviceArray) -> None:
        """A GPU array is handed over as it is."""

    def arrange(self) -> None:
        arrays = self._host_arrays()
        for operand in arrays:  # An array that is given twice has a snapshot only the first time.
            twins = (each for each in arrays if each is operand or each.lies_as() == operand.lies_as())
            operand.is_copied = any(each.snapshot is not None for each in twins)
            if operand.mode != READ:  # It works in place, so it may as well write through the caller's own tensor.
                operand.was_changed = None
        self.alias(self.operands or ())

    def _host_arrays(self) -> list[HostArray]:
        return [operand for operand in self.operands or () if type(operand) is HostArray]

    def advance(self) -> None:
        if not self.outwait_producers():
            self.dispatcher.host.enter(self)

    async def run(self) -> Any:
        pairs = list(zip(self.arguments[: self.given], self.modes, strict=False))
        written = {argument for argument, mode in pairs if type(argument) is Data and mode != READ}
        arrays: dict[object, NDArray[Any]] = {operand: _array_for(operand) for operand in self._host_operands()}
        for data in {argument for argument, _ in pairs if type(argument) is Data}:
            arrays[data] = await _take_home(data, data in written)
        values = [self._value(argument, mode, arrays) for argument, mode in pairs]
        host = self.dispatcher.host
        try:
            # Shielded so that this can be cancelled: `asyncio.run` would otherwise wait for the function.
            await asyncio.shield(host.workers.run(self.call, host.states, lambda: None, values))
        except DeviceFaultError as error:  # The function's own, and no fault of this scheduler's devices.
            self.dispatcher.ledger.fail(self, error)
            return None
        finally:
            self._elapsed = 0.0 if self._begun is None else clock() - self._begun
            if self._timer is not None:
                self._timer.cancel()
        for data in written:
            if (device := data._lent_on) is not None or data._host is None:
                device = device or data._holders()[0]
                block = data._copies[device].block
                await transfers.upload(device, block.address, arrays[data], block, self)
        for operand in self._host_arrays():
            if operand.is_copied and operand.twin is None and operand.mode != READ and self.error is None:
                operand.write_back(arrays[operand].tobytes())
        return self.results()

    def _host_operands(self) -> list[Operand]:
        return [operand for operand in self.own_operands() if type(operand) in (HostArray, Result)]

    @staticmethod
    def _value(argument: Any, mode: int, arrays: dict[object, NDArray[Any]]) -> Any:
        if type(argument) is DeviceArray:
            return argument.array.owner
        if type(argument) is Data:
            return presented(arrays[argument], argument, mode)
        if not isinstance(argument, Operand):
            return argument
        array = arrays[argument.root()]
        if argument.twin is not None:
            array = np.ndarray(argument.shape, argument.dtype, array)
        return presented(array, argument, mode)

    def begin(self) -> None:
        self._begun = clock()
        if self.timeout is not None:
            notify(self.dispatcher.loop, self._start_timer, self.timeout)

    def _start_timer(self, timeout: float) -> None:
        fail = self.dispatcher.ledger.fail
        self._timer = self.dispatcher.loop.call_later(timeout, fail, self, timeout_error(self.label, timeout))


def _array_for(operand: Any) -> NDArray[Any]:
    array: NDArray[Any]
    if type(operand) is Result:
        array = operand.array = np.zeros(operand.shape, operand.dtype)
    elif operand.is_copied:
        array = operand.source().copy()
    else:
        array = np.asarray(operand.array) if operand.target is None else operand.target
    return array


async def _take_home(data: Data, writes: bool) -> NDArray[Any]:
    async with lock_for(data):
        host = await data._fetch_home()
        if host is None:
            host = np.zeros(data.shape, data.dtype)
        if writes and data._lent_on is None:
            data._replace(host)
        return host
