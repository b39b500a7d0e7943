"""A few bytes of a GPU array, copied to the host at two moments, to tell whether it was written in between."""

import ctypes
import functools
from collections import deque
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import call, context_of, is_capturing
from aiogpu.backends.cuda.external_streams import enter, stream_behind
from aiogpu.backends.interface import GpuArray

_SIZE = 1024  # bytes; an array no larger is copied whole
_ROWS = 64
_HALF = _SIZE + 64
_SLOTS_A_SLAB = 256
_PORTABLE_AND_MAPPED = 3
_LONGEST_PITCH = 2**31 - 1


class _Half:
    """Pinned memory for one copy, and for the word that says that it has arrived."""

    def __init__(self, address: int) -> None:
        self.address, self.word_address = address, cu.CUdeviceptr(address + _SIZE)
        self.bytes = memoryview((ctypes.c_char * _HALF).from_address(address)).cast("B")
        self.arrived = self.bytes[_SIZE : _SIZE + 8].cast("Q")
        self.sent = 0


_slots: deque[tuple[_Half, _Half]] = deque()  # They are never freed, and are used again once their copies have arrived.


def _take_slot() -> tuple[_Half, _Half]:
    if _slots:
        first, second = slot = _slots.popleft()
        if first.arrived[0] == first.sent and second.arrived[0] == second.sent:
            return slot
        _slots.append(slot)
    start = int(call(cu.cuMemHostAlloc, size := 2 * _HALF * _SLOTS_A_SLAB, _PORTABLE_AND_MAPPED))
    ctypes.memset(start, 0, size)
    _slots.extendleft((_Half(address), _Half(address + _HALF)) for address in range(start, start + size, 2 * _HALF))
    return _slots.popleft()


@functools.lru_cache(maxsize=256)
def _description(address: int, pitch: int, width: int, rows: int, target: int) -> Any:
    """The cached descriptor of a 2D copy to the host. Filling one in takes longer than the call that uses it."""
    copy = cu.CUDA_MEMCPY2D()
    copy.srcMemoryType, copy.srcDevice, copy.srcPitch = cu.CUmemorytype.CU_MEMORYTYPE_DEVICE, address, pitch
    copy.dstMemoryType, copy.dstHost, copy.dstPitch = cu.CUmemorytype.CU_MEMORYTYPE_HOST, target, width
    copy.WidthInBytes, copy.Height = width, rows
    return copy


class Sample:
    """Two copies of the same few bytes of a GPU array. Neither copy blocks the host, so the loop can start them."""

    _slot: tuple[_Half, ...] = ()
    _is_taken_again = False

    def __init__(self, array: GpuArray) -> None:
        self._context, self._pattern = context_of(array.ordinal), pattern(array)

    def __del__(self) -> None:
        if self._slot:
            (_slots.appendleft if self.is_complete else _slots.append)(self._slot)  # type: ignore[arg-type]

    def take(self, handle: int) -> bool:
        """Starts the first copy, in an external stream. Returns False if a graph is being captured there."""
        stream = enter(handle, self._context.ordinal)
        try:
            if not is_capturing(stream):
                self._slot = _take_slot()
                self._send(self._slot[0], stream_behind(stream, self._context))
        finally:
            cu.cuCtxPopCurrent()
        return bool(self._slot)

    def take_again(self) -> None:
        with self._context:
            self._send(self._slot[1], self._context.samples)
        self._is_taken_again = True

    def wait(self) -> None:
        """Blocks until both copies have arrived. The caller must first wait for the default stream."""
        for stream in (self._context.samples, self._context.blocking_stream):
            if not self.is_complete:
                self._context.call(cu.cuStreamSynchronize, stream)

    @property
    def is_complete(self) -> bool:
        first, second = self._slot
        return self._is_taken_again and first.arrived[0] == first.sent and second.arrived[0] == second.sent

    @property
    def differs(self) -> bool:
        (first, second), (*_, width, rows) = self._slot, self._pattern
        return self.is_complete and bytes(first.bytes[: width * rows]) != bytes(second.bytes[: width * rows])

    def _send(self, half: _Half, stream: Any) -> None:
        call(cu.cuMemcpy2DAsync, _description(*self._pattern, half.address), stream)
        half.sent += 1
        call(cu.cuStreamWriteValue64, stream, half.word_address, half.sent, 0)


def pattern(array: GpuArray) -> tuple[int, int, int, int]:
    """The address, pitch, width and count of evenly spaced pieces of an array that is not empty.

    The pieces of a strided array lie along its diagonal, since the bytes between its elements are another array's.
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
