"""A few bytes of a GPU array, copied to the host at two moments, to tell whether it was written in between."""

import ctypes
from collections import deque
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import call, context_of, is_capturing
from aiogpu.backends.cuda.foreign import entered, stream_behind
from aiogpu.memory.foreign import GpuArray

_SIZE = 1024  # bytes; an array no larger is copied whole
_ROWS = 64
_HALF = _SIZE + 64  # a copy, and the word that says that it has arrived
_SLOTS_A_SLAB = 256
_PORTABLE_AND_MAPPED = 3
_LONGEST_PITCH = 2**31 - 1
_DEVICE, _HOST = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, cu.CUmemorytype.CU_MEMORYTYPE_HOST


class _Slot:
    """Pinned memory for the two copies. It is never freed, and is used again only once both have arrived."""

    def __init__(self, address: int) -> None:
        self.address = address
        self.bytes = memoryview((ctypes.c_char * (2 * _HALF)).from_address(address)).cast("B")
        self.words = self.bytes.cast("Q")
        self.sent = 0

    @property
    def is_still(self) -> bool:
        return self.words[_SIZE // 8] + self.words[(_HALF + _SIZE) // 8] == self.sent


_slots: deque[_Slot] = deque()


def _take_slot() -> _Slot:
    if not _slots or not _slots[0].is_still:
        _slots.rotate(-1)
    if not _slots or not _slots[0].is_still:
        address = int(call(cu.cuMemHostAlloc, 2 * _HALF * _SLOTS_A_SLAB, _PORTABLE_AND_MAPPED))
        _slots.extendleft(_Slot(address + 2 * _HALF * n) for n in range(_SLOTS_A_SLAB))
    slot = _slots.popleft()
    slot.words[_SIZE // 8] = slot.words[(_HALF + _SIZE) // 8] = slot.sent = 0
    return slot


class Sample:
    """Neither copy waits for anything, so that the loop can ask for them."""

    _slot: _Slot | None = None

    def __init__(self, array: GpuArray) -> None:
        self._context = context_of(array.ordinal)
        self._copy = copy = cu.CUDA_MEMCPY2D()
        start, pitch, width, rows = pattern(array)
        copy.srcMemoryType, copy.dstMemoryType = _DEVICE, _HOST
        copy.srcDevice, copy.srcPitch, copy.WidthInBytes, copy.dstPitch, copy.Height = start, pitch, width, width, rows
        self._nbytes = width * rows

    def __del__(self) -> None:
        if self._slot is not None:
            _slots.append(self._slot)

    def take(self, handle: int) -> bool:
        """The first copy, in a stream of the caller's. False if a graph is being captured there."""
        with entered(handle, self._context.ordinal) as stream:
            if is_capturing(stream):
                return False
            self._slot = _take_slot()
            self._send(0, stream_behind(stream, self._context))
        return True

    def take_again(self) -> None:
        with self._context:
            self._send(_HALF, self._context.samples)

    @property
    def is_complete(self) -> bool:
        assert self._slot is not None
        return self._slot.sent == 2 and self._slot.is_still

    @property
    def differs(self) -> bool:
        assert self._slot is not None
        both = self._slot.bytes
        return self.is_complete and bytes(both[: self._nbytes]) != bytes(both[_HALF : _HALF + self._nbytes])

    def _send(self, offset: int, stream: Any) -> None:
        assert self._slot is not None
        self._copy.dstHost = target = self._slot.address + offset
        call(cu.cuMemcpy2DAsync, self._copy, stream)
        self._slot.sent += 1
        call(cu.cuStreamWriteValue64, stream, target + _SIZE, 1, 0)


def pattern(array: GpuArray) -> tuple[int, int, int, int]:
    """The address, pitch, width and count of evenly spaced pieces of an array that is not empty.

    Those of a strided one lie along its diagonal, since the bytes between its elements are another array's.
    """
    itemsize, width = array.dtype.itemsize, _SIZE // _ROWS
    if array.strides is None:
        if array.nbytes <= _SIZE:
            return array.address, array.nbytes, array.nbytes, 1
        return array.address, min((array.nbytes - width) // (_ROWS - 1), _LONGEST_PITCH), width, _ROWS
    rows, width = min(max(array.shape), _ROWS), min(itemsize, width)
    pitch = sum((n - 1) // max(rows - 1, 1) * stride for n, stride in zip(array.shape, array.strides, strict=True))
    if not width <= abs(pitch) <= _LONGEST_PITCH:
        return array.address, width, width, 1
    return array.address + min(pitch, 0) * (rows - 1), abs(pitch), width, rows
