"""Streams of the caller's: marking them and making them wait, without harm to a capture in them."""

import contextlib
import time
from collections.abc import Iterable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import Context, call, context_of, has_context, is_capturing, is_done
from aiogpu.backends.cuda.events import CudaMarker
from aiogpu.backends.interface import Marker
from aiogpu.errors import BusyError

_DEFAULT_STREAMS = (0, 1, 2)  # These handles mean a stream of whichever context is current.
_LEGACY = 1  # What CuPy and PyTorch mean by 0. To cuda-python, that can mean the per-thread stream.
_CAPTURE_POLL = 0.001


@contextlib.contextmanager
def entered(handle: int, ordinal: int) -> Iterator[Any]:
    """Yields the stream, with its context current."""
    stream = cu.CUstream(handle or _LEGACY)
    context = context_of(ordinal).handle if handle in _DEFAULT_STREAMS else call(cu.cuStreamGetCtx, stream)
    call(cu.cuCtxPushCurrent, context)
    try:
        yield stream
    finally:
        cu.cuCtxPopCurrent()


def stream_behind(stream: Any, context: Context) -> Any:
    """Where to put work that must follow a busy stream of the caller's.

    Work in the default stream would also wait for every function's stream, and make each of them wait in turn.
    """
    is_shared = int(stream) == _LEGACY and any(queue.is_busy() for queue in context.function_queues.copy())
    return context.blocking_stream if is_shared else stream


def mark_foreign(handle: int, ordinal: int) -> Marker | None:
    """The end of what is now in a stream of the caller's, or None if it is idle."""
    if handle in _DEFAULT_STREAMS and not has_context(ordinal):
        return None
    with entered(handle, ordinal) as stream:
        if is_capturing(stream):
            return _AfterCapture(handle, ordinal)
        return None if is_done(cu.cuStreamQuery, stream) else CudaMarker(stream_behind(stream, context_of(ordinal)))


def hold_foreign(handle: int, ordinal: int, markers: Iterable[CudaMarker]) -> None:
    """Makes a stream of the caller's wait."""
    for marker in markers:
        with entered(handle, ordinal) as stream:
            if is_capturing(stream):
                raise BusyError("a stream cannot be made to wait for a job while a CUDA graph is being captured in it")
            call(cu.cuStreamWaitEvent, stream, marker.event[1], 0)


class _AfterCapture:
    """A marker that is recorded once its stream's capture has ended."""

    def __init__(self, handle: int, ordinal: int) -> None:
        self._stream = handle, ordinal
        self._marker: Marker | None = self

    def done(self) -> bool:
        if isinstance(self._marker, _AfterCapture):
            self._marker = mark_foreign(*self._stream)
        return self._marker is None or (not isinstance(self._marker, _AfterCapture) and self._marker.done())

    def wait(self) -> None:
        while not self.done():
            time.sleep(_CAPTURE_POLL)

    flush = wait
