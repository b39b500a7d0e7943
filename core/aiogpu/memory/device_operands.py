"""The arguments of a job that are on a device already: other libraries' arrays, and addresses in a resident."""

import math
from typing import TYPE_CHECKING

from aiogpu.errors import ArgumentError, ClosedError
from aiogpu.kernels.signature import Address
from aiogpu.memory import transfers
from aiogpu.memory.foreign import GpuArray
from aiogpu.memory.operands import Operand
from aiogpu.memory.pool import Block
from aiogpu.ordering import READ, Extent
from aiogpu.streams import foreign

if TYPE_CHECKING:
    from aiogpu.streams.device import Device
    from aiogpu.tasks.task import Task


class Signal(Operand):
    """An address that a resident gave out. The job may be waiting for the resident."""

    is_copied = False
    nbytes = 0

    def __init__(self, address: Address) -> None:
        self.address, self._owner = address, address.find_owner()
        if self._owner is None:
            raise ClosedError("the address is in a resident that has been torn down")

    def release(self) -> None:
        self._owner = None


class DeviceArray(Operand):
    is_copied = False

    def __init__(self, array: GpuArray, mode: int) -> None:
        if mode != READ and not array.is_writable:  # Unlike on the host, a write could not be noticed afterwards.
            raise ArgumentError("a job may write a GPU array that is read-only; wrap it in read(), or pass a copy")
        self.array = array
        self.mode = mode
        self.address, self.shape, self.dtype = array.address, array.shape, array.dtype
        self.nbytes = math.prod(array.shape) * array.dtype.itemsize

    def extent(self) -> Extent:
        if self.array.strides is None:
            return Extent(self.address, self.address + self.nbytes)
        return Extent.of(self.address, self.shape, self.array.strides, self.dtype.itemsize)

    def lies_as(self) -> object:
        return self.extent(), self.array.strides and (self.shape, self.array.strides)

    def borrow(self, task: "Task") -> None:
        self.order(task, self.mode)
        ordinal, streams = self.array.ordinal, self.array.streams
        others = (each.array for each in task.operands or () if type(each) is DeviceArray and each is not self)
        if all(other.ordinal != ordinal or other.streams.keys() != streams.keys() for other in others):
            foreign.follow_streams(task, task.dispatcher.device_on(ordinal), streams)

    def pack(self) -> None:
        """Has it copied, because a kernel cannot take it as it lies."""
        self.is_copied = self.is_late = True
        self.writes_host = self.mode != READ

    async def fill(self, device: "Device", block: Block, task: "Task") -> None:
        await transfers.repack(device, self.array, block, task, gather=True)

    async def collect(self, device: "Device", block: Block) -> None:
        await transfers.repack(device, self.array, block, None, gather=False)
