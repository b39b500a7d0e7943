"""A Python function as a job on the host, in order with the others."""

import asyncio
import functools
from collections.abc import Mapping
from time import perf_counter as clock
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from aiogpu.base.ordering import READ
from aiogpu.base.state import STARTED
from aiogpu.base.workers import deliverable, notify
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.operands import DeviceArray, resample_inputs
from aiogpu.device.poller import timeout_error
from aiogpu.device.residency import Residency
from aiogpu.engine.operands import HostArray, Operand, Result
from aiogpu.local import function_work, host_data
from aiogpu.local.python_call import PythonCall


class HostTask(PythonCall):
    """A task that calls a Python function on a host thread, with NumPy arrays in place of its `Data`."""

    __slots__ = ("_arrays", "_elapsed", "_raised", "_timer", "begun")

    def __init__(
        self,
        devices: DeviceSet,
        recipient: Any,
        work: Any,
        arguments: list[Any],
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(devices, recipient, work, arguments, kwargs)
        self._elapsed: float | None = None
        self.begun: float | None = None
        self._timer: Any = None
        self._arrays: dict[object, NDArray[Any]] = {}  # for each of its `Data` and host operands
        self._raised: Exception | None = None

    @property
    def place(self) -> Literal["host"]:
        return "host"

    @property
    def elapsed(self) -> float | None:
        return self._elapsed

    def tie_to(self, argument: object) -> None:
        """Does nothing: a host job has no device, and gets a GPU array as it is."""

    def arrange(self) -> None:
        self.rearrange()
        self.instances = self.devices.host_functions.of(self.plan, self.priority).enter()
        self.instances.order(self)
        for device in self.devices.gpus:
            self.follow_the_caller(device)

    def rearrange(self) -> None:
        arrays = self._host_arrays()
        for operand in arrays:  # An array that is given twice has a snapshot only the first time.
            twins = (each for each in arrays if each is operand or each.layout_key() == operand.layout_key())
            operand.is_copied = any(each.snapshot is not None for each in twins)
        self.alias_copies()

    def _host_arrays(self) -> list[HostArray]:
        return [operand for operand in self.operands or () if type(operand) is HostArray]

    def has_instance(self) -> bool:
        assert self.instances is not None
        if self.instance is None and self.priority > 0:  # It may have inherited that since `submit`.
            self.instances.leave(None)
            self.instances = self.devices.host_functions.of(self.plan, self.priority).enter()
        return super().has_instance()

    def advance(self) -> None:
        if self.state is STARTED:  # Its thread has put it back in the ready queue.
            self.task_graph.end(self, self._finish())
        elif self.has_instance() and self.checks_written_arrays():
            assert self.instance is not None
            self.check_unchanged()
            self._arrays = {operand: _array_for(operand) for operand in self._host_operands()}
            self.state = STARTED
            if self.data() or any(type(operand) is DeviceArray for operand in self.operands or ()):
                self.task_graph.conclude(self, self.run)
            else:  # A coroutine would take four more turns of the loop.
                self.instance.worker.post(self._call_with, self._pairs(), then=self._resume)

    def _pairs(self) -> list[tuple[Any, int]]:
        return list(zip(self.arguments[: self.passed], self.modes, strict=False))

    async def run(self) -> Any:
        pairs, arrays = self._pairs(), self._arrays
        arrays |= await host_data.fetch(pairs, self)
        assert self.instance is not None
        # Shielded so that this can be cancelled: `asyncio.run` would otherwise wait for the function.
        await asyncio.shield(self.instance.worker.run(self._call_with, pairs))
        if self._raised is not None:
            return self._finish()
        if waiting := resample_inputs(self, has_run=True):
            await waiting()
        await host_data.store(pairs, arrays, self)
        return self._finish()

    def _finish(self) -> Any:
        """Reports what the function raised, or else writes back its arrays and returns its results."""
        if self._raised is not None:  # Even a `DeviceFaultError` is its own, and no fault of this scheduler's devices.
            self.task_graph.fail(self, self._raised)
        for operand in self._host_arrays():
            if operand.is_copied and operand.twin is None and operand.mode != READ and self.error is None:
                operand.write_back(self._arrays[operand].tobytes())
        return self.results()

    def forget(self) -> None:
        super().forget()
        self._arrays, self._raised = {}, None
        if self._timer is not None:
            self._timer.cancel()

    def _host_operands(self) -> list[Operand]:
        return [operand for operand in self.own_operands() if type(operand) in (HostArray, Result)]

    def _resume(self) -> None:
        self.task_graph.ready.append(self)  # A callback would be lost if the loop had ended meanwhile.
        notify(self.task_graph.reactor.loop, self.task_graph.reactor.turn_now)

    def _call_with(self, pairs: list[tuple[Any, int]]) -> None:
        try:
            values = [self._value(argument, mode, self._arrays) for argument, mode in pairs]
            function_work.run_to_its_end(functools.partial(self.call, values), None, uses_gpus=bool(self.devices.gpus))
        except BaseException as error:
            self._raised = deliverable(error)
        self._elapsed = 0.0 if self.begun is None else clock() - self.begun

    def _value(self, argument: Any, mode: int, arrays: dict[object, NDArray[Any]]) -> Any:
        if isinstance(argument, Residency):
            return self.present(arrays[argument], argument, mode)
        if type(argument) not in (HostArray, Result):
            return self.present_in_place(argument)
        array = arrays[argument.root()]
        if argument.twin is not None:
            array = np.ndarray(argument.shape, argument.dtype, array)
        return self.present(array, argument, mode)

    def begin(self) -> None:
        self.begun = clock()
        if self.timeout is not None:
            notify(self.task_graph.reactor.loop, self._start_timer, self.timeout)

    def _start_timer(self, timeout: float) -> None:
        if self._elapsed is None:
            error = timeout_error(self.label, timeout)
            self._timer = self.task_graph.reactor.loop.call_later(timeout, self._time_out, error)

    def _time_out(self, error: Exception) -> None:
        if self._elapsed is None:
            self.task_graph.fail(self, error)


def _array_for(operand: Any) -> NDArray[Any]:
    array: NDArray[Any]
    if type(operand) is Result:
        array = operand.array = np.zeros(operand.shape, operand.dtype)
    elif operand.is_copied:
        array = operand.source().copy()
    else:
        array = np.asarray(operand.array) if operand.target is None else operand.target
    return array
