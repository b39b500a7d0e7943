"""Operands on a device: other libraries' GPU arrays, addresses in a resident, and the copies to and from blocks."""

from collections.abc import Sequence
from time import perf_counter as clock
from typing import Any

import numpy as np

from aiogpu.arrays.interop import GpuArray, cuda_backend, extent_of, layout_key
from aiogpu.base.arguments import Layout, with_padding
from aiogpu.base.errors import ArgumentError, ClosedError
from aiogpu.base.ordering import READ, Extent
from aiogpu.device import stream_interop, transfers
from aiogpu.device.device import Device
from aiogpu.device.pool import Block
from aiogpu.engine.internal_task import Waiting
from aiogpu.engine.operands import HostArray, Operand, Result, same_bytes
from aiogpu.engine.task import Task
from aiogpu.kernels.signature import Address

_SAMPLE_TIME = 100e-6  # seconds within which a sample arrives, unless the copy engine is busy


class Signal(Operand):
    """An operand that is an address in a resident's memory. Its job may be waiting for that resident."""

    is_copied = False
    nbytes = 0

    def __init__(self, address: Address) -> None:
        self.address, self._owner = address, address.find_owner()
        if self._owner is None:
            raise ClosedError("the address is in a resident that has been torn down")

    def release(self) -> None:
        self._owner = None


class DeviceArray(Operand):
    """An array of CuPy's, PyTorch's or another library's on a GPU, which a job uses where it is.

    The caller may refill it before the job has read it, and nothing can prevent that. So `watch` takes a sample in the
    caller's stream, and `resample` another: after the job, or just before it if the job may write the array itself.
    """

    is_copied = False
    sample: Any = None
    has_pending_writer = is_resampled = False

    def __init__(self, array: GpuArray, mode: int, device: Device) -> None:
        """`device` is one through which the driver can be called about the array."""
        if mode != READ and not array.is_writable:  # Unlike on the host, a write could not be noticed afterwards.
            raise ArgumentError("a job may write a GPU array that is read-only; wrap it in read(), or pass a copy")
        self.array, self.device = array, device
        self.mode = mode
        self.address, self.shape, self.dtype = array.address, array.shape, array.dtype
        self.nbytes = array.nbytes

    def extent(self) -> Extent:
        return extent_of(self.array)

    def layout_key(self) -> object:
        return layout_key(self.array)

    def borrow(self, task: "Task") -> None:
        regions = self.device.task_graph.regions
        self.has_pending_writer = bool(regions.any_written) and regions.is_being_written(self.extent())
        self.order(task, self.mode)
        ordinal, streams = self.array.ordinal, self.array.streams
        others = (each.array for each in task.operands or () if type(each) is DeviceArray and each is not self)
        if all(other.ordinal != ordinal or other.streams.keys() != streams.keys() for other in others):
            stream_interop.follow_streams(task, self.device, streams)

    def watch(self, task: "Task") -> None:
        """Takes the first sample, after `borrow`.

        It does nothing if earlier work, of jobs or of `after=`, may still have to write the array.
        """
        barrier = self.device.task_graph.barrier
        if self.has_pending_writer or task.follows_hidden_writes or not self.nbytes or (barrier and not barrier.ended):
            return
        gpu = self.device.gpu
        if gpu.needs_gaps() and any(submission.open_ended for submission in gpu.long_submissions()):
            return  # A module load may be holding the driver's lock until a kernel ends that waits for this very loop.
        sample = cuda_backend().Sample(self.array)
        if sample.take(next(iter(self.array.streams))):
            self.sample, self.was_changed = sample, lambda: sample.differs and not self._may_change_for(task)

    def _may_change_for(self, task: "Task") -> bool:
        """Whether the job also writes the array through another argument, or exchanges signals with the host."""
        others = (each for each in task.operands or () if type(each) is DeviceArray and each is not self)
        is_aliased = any(each.mode != READ and each.extent().overlaps(self.extent()) for each in others)
        return is_aliased or (self.mode == READ and task.talks_to_the_host)

    def resample_and_check(self, borrower: str) -> None:
        """Takes the second sample, and raises if it differs. It blocks, so it is for a function's thread."""
        if (sample := self.sample) is not None:
            sample.take_again()
            sample.wait()
            self.check_unchanged(borrower)
            self.unwatch()

    def unwatch(self) -> None:
        self.sample = self.was_changed = None

    def release(self) -> None:
        self.unwatch()
        super().release()

    def pack(self) -> None:
        """Marks the array to be copied into a contiguous block, because a kernel cannot use it in place."""
        self.is_copied = self.is_late = True
        self.writes_host = self.mode != READ


async def fill(operand: Operand, device: Device, block: Block, task: Task) -> None:
    """Copies an operand's values, if it has any, into its block."""
    if isinstance(operand, DeviceArray):
        await transfers.repack(device, operand.array, block, task, gather=True)
        if waiting := resample(task, [operand]):
            await waiting()
    elif isinstance(operand, HostArray):
        await transfers.upload(device, block.address, with_padding(operand.source()), block, task)
        if operand.was_changed is not None and operand.was_changed():  # To raise would leave a `Data` half replaced.
            device.task_graph.fail(task, operand.changed_error(operand.borrower))
        operand.end_read()


async def collect(operand: Operand, device: Device, block: Block, task: Task) -> None:
    """Copies an operand that its job may have written out of its block."""
    if isinstance(operand, DeviceArray):
        await transfers.repack(device, operand.array, block, task, gather=False)
    elif isinstance(operand, Result):
        operand.array = device.pinned.result(Layout(operand.shape, operand.dtype, operand.nbytes))
        await transfers.download(device, block.address, operand.array, block, task)
    elif isinstance(operand, HostArray):
        await _collect_to_host(operand, device, block, task)


async def _collect_to_host(operand: HostArray, device: Device, block: Block, task: Task) -> None:
    if operand.target is not None and operand.snapshot is None:
        operand.begin_write()
        operand.check_before_write()
        await transfers.download(device, block.address, operand.target, block, task)
        return
    fetched = with_padding(np.empty(operand.shape, operand.dtype))
    await transfers.download(device, block.address, fetched, block, task)
    if operand.snapshot is not None:
        operand.write_back(fetched.tobytes())
    elif not await device.reactor.helpers.run(same_bytes, fetched, operand.array):
        raise operand.unwritable_error()


def resample_inputs(task: "Task", *, has_run: bool) -> Waiting | None:
    """Takes the second samples that are due now. Returns a way to wait for them, or None if they have all arrived."""
    arrays = [each for each in task.operands or () if type(each) is DeviceArray and (each.mode == READ) == has_run]
    return resample(task, arrays) if arrays else None


def resample(task: "Task", arrays: Sequence[DeviceArray]) -> Waiting | None:
    samples, until = [each.sample for each in arrays if each.sample is not None], 0.0
    for array in arrays:
        if array.sample is not None and not array.is_resampled:
            array.is_resampled, device = True, array.device
            device.call(device.attempt, array.sample.take_again)
            until = clock() + _SAMPLE_TIME if device.driver_is_free else 0.0

    def are_complete() -> bool:
        return all(sample.is_complete for sample in samples)

    while not are_complete():
        if clock() > until:
            return lambda: task.task_graph.reactor.until(are_complete)
    return None
