"""The array arguments of a job other than `Data`: how each is ordered, reaches the device and comes back."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arguments import Out, check_dtype, with_padding
from aiogpu.errors import ArgumentError
from aiogpu.memory import borrowing, transfers
from aiogpu.memory.pages import Pages
from aiogpu.memory.pool import Block
from aiogpu.memory.scratch import SMALL, ZEROS
from aiogpu.ordering import READ, WRITE, Extent, Region

if TYPE_CHECKING:
    from aiogpu.streams.device import Device
    from aiogpu.tasks.task import Task


class Operand:
    """On the device it is in a stream's scratch, in a block of its own, or where it always was."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    mode = READ
    is_copied = True
    needs_block = False
    in_scratch = False
    twin: "Operand | None" = None  # another argument that is the same array, and whose copy this one shares
    block: Block | None = None
    offset = 0  # in scratch
    address = 0  # where it always was
    pages: Pages | None = None  # that the device must be able to reach
    is_late = False  # whether an earlier job has yet to write it
    writes_host = False
    was_changed: Callable[[], bool] | None = None  # by the caller, while it was borrowed
    _region: Region | None = None

    @property
    def holds_followers(self) -> bool:
        """Whether none may be sent before the job has ended. A write of theirs could be taken for the caller's."""
        return self.writes_host or self.was_changed is not None

    def extent(self) -> Extent | None:
        return None

    def borrow(self, task: "Task") -> None:
        """Orders the task after what it conflicts with."""

    def lies_as(self) -> object:
        """Equal for arrays that list the same bytes in the same order."""
        return self

    def root(self) -> "Operand":
        return self if self.twin is None else self.twin.root()

    def order(self, task: "Task", mode: int) -> None:
        extent = self.extent()
        if extent is not None and extent.start < extent.stop:
            self._regions = task.dispatcher.regions
            self._region = self._regions.record(task, extent, mode)

    @property
    def suits_scratch(self) -> bool:
        """Whether the loop can copy it in a moment."""
        return False

    def contents(self) -> bytes | memoryview:
        """For scratch."""
        raise NotImplementedError

    def take_back(self, scratch: memoryview) -> None:
        """From scratch, if the job may have written it."""

    async def fill(self, device: "Device", block: Block, task: "Task") -> None:
        """Its block, if it brings values."""

    async def collect(self, device: "Device", block: Block) -> None:
        """From its block, if the job may have written it."""

    def release(self) -> None:
        self.block = None
        if self._region is not None:
            self._regions.leave(self._region)
            self._region = None


class Result(Operand):
    mode = WRITE
    array: NDArray[Any]

    def __init__(self, out: Out) -> None:
        self.shape, self.dtype, self.nbytes = out

    @classmethod
    def in_scratch_at(cls, out: Out, offset: int) -> "Result":
        result = cls(out)
        result.in_scratch, result.offset = True, offset
        return result

    @property
    def suits_scratch(self) -> bool:
        return True

    def contents(self) -> memoryview:
        return ZEROS[: self.nbytes]

    def take_back(self, scratch: memoryview) -> None:
        self.array = np.ndarray(self.shape, self.dtype, scratch, self.offset).copy()

    async def collect(self, device: "Device", block: Block) -> None:
        self.array = device.dispatcher.pinned.result(Out(self.shape, self.dtype, self.nbytes))
        await transfers.download(device, block.address, self.array, block)


class HostArray(Operand):
    snapshot: bytes | None = None
    target: NDArray[Any] | None = None  # what results are written to
    tensor: Any = None  # the PyTorch tensor that it was given as
    label = "an array"
    _marked = False
    _extent: Extent | None = None

    def __init__(self, array: NDArray[Any], mode: int) -> None:
        self.array = array
        self.mode = mode
        self.shape, self.dtype, self.nbytes = array.shape, array.dtype, array.nbytes
        if self.dtype.hasobject or not self.nbytes:
            check_dtype(self.dtype)
        if mode != READ:
            self.target = borrowing.writable(array)
            self.writes_host = self.target is not None

    def extent(self) -> Extent:
        if self._extent is None:
            array = self.array
            address = array.ctypes.data
            if array.flags.c_contiguous:
                self._extent = Extent(address, address + self.nbytes)
            else:
                self._extent = Extent.of(address, self.shape, array.strides, array.itemsize)
        return self._extent

    def lies_as(self) -> object:
        return self.extent(), self.array.flags.c_contiguous or (self.shape, self.array.strides)

    def require_writable(self, what: str) -> None:
        if self.target is None:
            raise ArgumentError(f"{what} must be writable, got a read-only one")

    def borrow(self, task: "Task") -> None:
        regions = task.dispatcher.regions
        self.is_late = regions.any_written > 0 and regions.is_being_written(self.extent())
        if self.is_late or self.nbytes > SMALL:
            self._marked = borrowing.mark(self.array)
            self.was_changed = None if self.is_late else borrowing.watch(self.array)
        else:
            self.snapshot = _to_bytes(self.array)
        if self.writes_host or self.snapshot is None:
            self.order(task, self.mode if self.writes_host else READ)

    @property
    def suits_scratch(self) -> bool:
        return self.nbytes <= SMALL or self.array.flags.c_contiguous

    def contents(self) -> bytes | memoryview:
        if self.snapshot is None:
            if self.nbytes > SMALL and (self.mode == READ or self.target is not None):  # Nothing is compared later.
                return np.asarray(self.array).reshape(-1).view(np.uint8).data
            self.snapshot = _to_bytes(self.array)
        return self.snapshot

    def source(self) -> NDArray[Any]:
        """The values that the job is to see."""
        return np.asarray(self.array) if self.snapshot is None else np.ndarray(self.shape, self.dtype, self.snapshot)

    def take_back(self, scratch: memoryview) -> None:
        contents = scratch[self.offset : self.offset + self.nbytes]
        self.write_back(contents if self.snapshot is None else contents.tobytes())

    def write_back(self, contents: bytes | memoryview) -> None:
        """An input that merely lacks its `const` is left alone, since the caller may be using it again."""
        if contents != self.snapshot:
            if self.target is None:
                raise self._was_written()
            self.target[...] = np.ndarray(self.shape, self.dtype, contents)

    async def fill(self, device: "Device", block: Block, task: "Task") -> None:
        await transfers.upload(device, block.address, with_padding(self.source()), block, task)

    async def collect(self, device: "Device", block: Block) -> None:
        if self.target is not None and self.snapshot is None:
            return await transfers.download(device, block.address, self.target, block)
        fetched = with_padding(np.empty(self.shape, self.dtype))
        await transfers.download(device, block.address, fetched, block)
        if self.snapshot is not None:
            self.write_back(fetched.tobytes())
        elif not await device.dispatcher.helpers.run(_same_bytes, fetched, self.array):
            raise self._was_written()
        return None

    def _was_written(self) -> ArgumentError:
        return ArgumentError(f"the job wrote to {self.label}, which cannot be written back; pass a writable array")

    def release(self) -> None:
        if self._marked:
            self._marked = False
            borrowing.unmark(self.array)
        super().release()


class InPlace(HostArray):
    """Host memory that is not copied: a flag, a pinned array that a kernel polls, or what `uses` declares."""

    is_copied = False

    def __init__(self, array: NDArray[Any], mode: int, pages: Pages | None) -> None:
        super().__init__(array, mode)
        self.pages = pages
        self.address = array.ctypes.data

    def borrow(self, task: "Task") -> None:
        self.writes_host = self.mode != READ
        self.is_late = task.dispatcher.regions.is_being_written(self.extent())
        self.order(task, self.mode)
        if self.writes_host:
            self.is_late = self.is_late or not self.array.flags.writeable  # Earlier marks must be gone.
            borrowing.exempt(self.array)

    def release(self) -> None:
        if self.writes_host:
            self.writes_host = False
            borrowing.end_exemption(self.array)
        super().release()


def _to_bytes(array: NDArray[Any]) -> bytes:
    return with_padding(np.asarray(array)).tobytes()  # A subclass's own method may not give its memory.


def _same_bytes(fetched: NDArray[Any], original: NDArray[Any]) -> bool:
    return np.array_equal(fetched[..., None].view(np.uint8), np.asarray(original)[..., None].view(np.uint8))
