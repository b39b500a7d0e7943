"""External streams (the caller's): recording events in them and making them wait, without harm to a capture."""

import time
from collections.abc import Iterable
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import Context, call, context_of, has_context, is_capturing, is_done
from aiogpu.backends.cuda.events import CudaMarker
from aiogpu.backends.interface import Marker
from aiogpu.base.errors import BusyError

LEGACY, PER_THREAD = cu.CUstream(1), cu.CUstream(2)
# These handles mean a stream of whichever context is current. CuPy and PyTorch mean the legacy one by 0.
_DEFAULT_STREAMS = {0: LEGACY, 1: LEGACY, 2: PER_THREAD}
_CAPTURE_POLL = 0.001


def enter(handle: int, ordinal: int) -> Any:
    """Returns the stream, and makes its context current until `cuCtxPopCurrent`. A `with` would cost as much again."""
    if handle in _DEFAULT_STREAMS:
        stream, context = _DEFAULT_STREAMS[handle], context_of(ordinal).handle
    else:
        context = call(cu.cuStreamGetCtx, stream := cu.CUstream(handle))
    call(cu.cuCtxPushCurrent, context)
    return stream


def stream_behind(stream: Any, context: Context) -> Any:
    """The stream for work that must follow a busy external stream.

    Work in the default stream would also wait for every function's stream, and make each of them wait in turn.
    """
    is_shared = stream is LEGACY and any(queue.is_busy() for queue in context.function_queues.copy())
    return context.blocking_stream if is_shared else stream


def mark_external(handle: int, ordinal: int) -> Marker | None:
    """Returns a marker after the work that is now in an external stream, or None if the stream is idle."""
    if handle in _DEFAULT_STREAMS and not has_context(ordinal):
        return None
    stream = enter(handle, ordinal)
    try:
        return mark_entered(stream, ordinal)
    finally:
        cu.cuCtxPopCurrent()


def mark_entered(stream: Any, ordinal: int) -> Marker | None:
    """As `mark_external`, with the stream's context current."""
    if is_capturing(stream):
        return _AfterCapture(int(stream), ordinal)
    return None if is_done(cu.cuStreamQuery, stream) else CudaMarker(stream_behind(stream, context_of(ordinal)))


def hold_external(handle: int, ordinal: int, markers: Iterable[CudaMarker]) -> None:
    """Makes an external stream wait for `markers`."""
    for marker in markers:
        stream = enter(handle, ordinal)
        try:
            if is_capturing(stream):
                raise BusyError("a stream cannot be made to wait for a job while a CUDA graph is being captured in it")
            call(cu.cuStreamWaitEvent, stream, marker.event[1], 0)
        finally:
            cu.cuCtxPopCurrent()


class _AfterCapture:
    """A marker that is recorded once its stream's capture has ended."""

    def __init__(self, handle: int, ordinal: int) -> None:
        self._stream = handle, ordinal
        self._marker: Marker | None = self

    def done(self) -> bool:
        if isinstance(self._marker, _AfterCapture):
            self._marker = mark_external(*self._stream)
        return self._marker is None or (not isinstance(self._marker, _AfterCapture) and self._marker.done())

    def wait(self) -> None:
        while not self.done():
            time.sleep(_CAPTURE_POLL)

    flush = wait
