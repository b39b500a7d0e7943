"""`Data`: an array that the scheduler moves between the host and the devices as jobs need it."""

import math
from collections.abc import Coroutine
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.data import BaseData, as_array
from aiogpu.arrays.interop import GpuArray
from aiogpu.arrays.pages import Pages
from aiogpu.base.arguments import SMALL, Layout, check_dtype, with_padding
from aiogpu.base.fairness import give_turn
from aiogpu.base.locks import is_locked, lock_for
from aiogpu.base.ordering import READ, WRITE
from aiogpu.base.state import STARTED
from aiogpu.device import dlpack_export, transfers
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.operands import DeviceArray, fill
from aiogpu.device.residency import Residency
from aiogpu.device.stream import Submission
from aiogpu.device.views import View
from aiogpu.engine.failures import raise_unseen
from aiogpu.engine.internal_task import InternalTask, awaited
from aiogpu.engine.job import Job
from aiogpu.engine.operands import HostArray
from aiogpu.local import placement


class Data(BaseData):
    """An array that the scheduler keeps on whichever device needs it.

    `Scheduler.upload` and `Scheduler.zeros` create one. Each call is ordered among the jobs when it is made.
    """

    __slots__ = ()
    state: Residency

    def get(self, out: NDArray[Any] | None = None) -> Coroutine[Any, Any, NDArray[Any]]:
        """Returns the value, in a new NumPy array or in `out`."""
        task, target = _Access(self.state, "Data.get"), None
        if out is not None:
            self._check_out(out)
            target = HostArray(out, WRITE)
            target.require_writable("out")
            task.operands = [target]
            target.borrow(task)
        for part in self.state.history.parts:  # The result of an urgent job is urgent too.
            task.priority = max(task.priority, part.writer.priority)
        task.plan = lambda: task.read(target)
        self.state.record(task, READ)
        return awaited(task.enter_as_job())

    def set(self, values: Any) -> Coroutine[Any, Any, None]:
        """Replaces the value with an array of the same shape and dtype, or with a list."""
        return awaited(store(self, as_array(values, self.dtype)))

    def free(self) -> None:
        """Frees the memory once the jobs submitted so far have finished with it. Dropping the `Data` does the same.

        A view only lets go of its array, which stays for as long as it has another user.
        """
        state = self.state
        state.free()
        if type(state) is View and not state.is_held:
            self.state = Residency(state.devices, Layout(self.shape, self.dtype, self.nbytes))
            self.state.free()

    def _view(self, start: int, layout: Layout) -> Self:
        return type(self)(View(self.state.whole, start, layout))

    def __dlpack_device__(self) -> tuple[int, int]:
        return dlpack_export.export_device(self.state).backend.dlpack_device

    def __dlpack__(self, *, stream: int | None = None, **options: Any) -> Any:
        """Shares its device memory. The consumer's stream is ordered after the jobs submitted so far."""
        _admit(self.state)
        self.state.owner.reactor.flush()
        for part in self.state.history.parts:
            raise_unseen(part.writer.failures)
        return dlpack_export.export(self.state, stream, options)


class _Access(InternalTask):
    """The task of one `Data.get` or `Data.set`. Its argument is the data, and its operand the caller's array, if any.

    If one copy does the work and a stream is free, the task sends that copy directly, which saves its coroutine and
    several turns of the loop.
    """

    __slots__ = ("_result",)

    def __init__(self, data: Residency, name: str) -> None:
        _admit(data)
        super().__init__(data.owner, name)
        self.arguments = [data]

    def set(self, array: NDArray[Any] | GpuArray) -> Job:
        data: Residency = self.arguments[0]
        source: HostArray | DeviceArray
        if isinstance(array, np.ndarray):
            source = HostArray(array, READ)
        else:
            source = DeviceArray(array, READ, data.devices.on(array.ordinal))
        self.device = placement.only_choice(data.devices, [data, source])
        self.operands, self.plan = [source], lambda: self._write(source)
        if isinstance(array, np.ndarray) and data.exported_on is None and (job := self._set_at_once(array)):
            return job
        source.borrow(self)
        if isinstance(source, DeviceArray):
            source.watch(self)
        data.record(self, WRITE)
        return self.enter_as_job()

    def _set_at_once(self, array: NDArray[Any]) -> Job | None:
        """Copies a small or medium array now, if no job is under way. It then needs no guard against a refill."""
        data: Residency = self.arguments[0]
        if not self.task_graph.is_idle or is_locked(data) or not array.flags.c_contiguous:
            return None
        if data.nbytes <= SMALL and data is data.whole:
            data.replace(np.array(with_padding(array)).view(data.dtype))
            submission = None
        elif not transfers.is_medium(data.nbytes) or Pages.under(array) or not (submission := self._start_copy()):
            return None
        job = self.new_job()
        data.record(self, WRITE)
        self.task_graph.enter_as_sent(self)
        if submission is None:
            self.state = STARTED
            self.task_graph.end(self, None)
        else:
            submission.stream.commit(submission, [self], launches=0, release=False)
        return job

    def advance(self) -> None:
        if all(each.ended for each in self.predecessors or ()) and (submission := self._start_copy()):
            submission.stream.commit(submission, [self], launches=0, release=False)
        else:
            super().advance()

    def _start_copy(self) -> Submission | None:
        (data,) = self.arguments
        device = (home := data.home) or self._place_blank(data)
        submission = None if device is None else self._send(data, device)
        if submission is not None and home is None:
            data.keep_only(device)
        return submission

    def _place_blank(self, data: Residency) -> Device | None:
        """Returns the only device, if this is the first `set` of medium data and that has got a block there."""
        device = data.devices.only
        is_set = any(type(each) is HostArray and each.mode == READ for each in self.operands or ())
        is_first = is_set and data is data.whole and transfers.is_medium(data.nbytes)
        return device if is_first and device is not None and device.is_open and data.place_blank(device) else None

    def _send(self, data: Residency, device: Device) -> Submission | None:
        self._result: Any = None
        array, keep = self.operands[0] if self.operands else None, data.copies[device]
        address = keep.block.address + data.start
        if array is None and data.nbytes <= SMALL:
            self._result = np.empty(data.shape, data.dtype)
            return transfers.start_small(device, address, self._result, keep, self.priority)
        if (
            array is None
            and transfers.is_medium(data.nbytes)
            and (block := device.pinned.take_pinned(data.nbytes, device))
        ):
            self._result = device.pinned.result_in(block, Layout(data.shape, data.dtype, data.nbytes))
            return transfers.start_pinned(device, address, self._result, keep, self.priority, upward=False)
        if type(array) is not HostArray:
            return None
        if array.mode == READ:
            data.whole.attracts_readers, source = True, array.source()
            if device.pinned.pages_of(source) is not None:
                return transfers.start_pinned(device, address, source, keep, self.priority, upward=True)
            array.check_unchanged(self.label)
            if submission := transfers.start_staged(device, address, source, keep, self.priority):
                array.end_read()
            return submission
        array.begin_write()
        self._result = array.array
        return transfers.start_pinned(device, address, array.array, keep, self.priority, upward=False)

    async def read(self, out: HostArray | None) -> NDArray[Any]:
        data: Residency = self.arguments[0]
        if out is None:
            array = data.devices.pinned.result(Layout(data.shape, data.dtype, data.nbytes))
        else:
            assert out.target is not None
            out.begin_write()
            array = out.target
        await data.read_into(array, self)
        return array if out is None else out.array

    async def _write(self, source: HostArray | DeviceArray) -> None:
        data: Residency = self.arguments[0]
        source.check_unchanged(self.label)
        whole: Residency = data.whole
        if not data.nbytes:
            return None
        if isinstance(source, HostArray) and data.nbytes <= SMALL and data.exported_on is None and data is whole:
            async with lock_for(data):
                return data.replace(np.array(source.source(), order="C"))
        device = self.device or data.exported_on or next(iter(data.holders() or data.copies), None)
        self.device = device = device or placement.in_turn(data.devices, self)
        await device.open()
        await device.memory.reserve(self, [whole], ())
        while isinstance(data, View):  # Until the lock is held, a writer of another view can take the array elsewhere.
            await whole.bring(device, self)
            async with lock_for(whole):
                if whole.is_on(device):
                    await fill(source, device, await data.block_to_fill(device), self)
                    return None
        async with lock_for(data):
            await fill(source, device, await data.copies[device].arrived(), self)
            data.keep_only(device)
        data.attracts_readers = True
        return None

    def complete(self) -> None:
        self.task_graph.end(self, self._result)

    def forget(self) -> None:
        super().forget()
        self._result = None


def _admit(data: Residency) -> None:
    data.owner.reactor.admit()
    data.check(data.owner)


def store(data: Data, array: NDArray[Any] | GpuArray) -> Job:
    """Implements `Data.set`, and returns its job."""
    task = _Access(data.state, "Data.set")
    data.state.check_value(array)
    return task.set(array)


def zeros(devices: DeviceSet, layout: Layout) -> Data:
    return Data(Residency(devices, layout))


def upload(devices: DeviceSet, values: Any) -> Coroutine[Any, Any, Data]:
    array = as_array(values)
    check_dtype(array.dtype)
    data = zeros(devices, Layout(array.shape, array.dtype, math.prod(array.shape) * array.dtype.itemsize))
    if isinstance(array, np.ndarray) and array.nbytes <= SMALL and not data.state.owner.regions.any_written:
        data.state.host = np.array(array, order="C")
        return _once(None, data)
    return _once(store(data, array), data)


async def _once(job: Job | None, data: Data) -> Data:
    await (give_turn() if job is None else job)
    return data
