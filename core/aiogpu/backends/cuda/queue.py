"""A CUDA stream, and events in it."""

import contextlib
import ctypes
import functools
from collections.abc import Iterable, Iterator
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import Context, call, context_of, has_context, is_done
from aiogpu.backends.cuda.module import CudaFunction
from aiogpu.backends.interface import Geometry
from aiogpu.libraries import imported

_PARAMETER_SPACE = 32 << 10
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*
_DEFAULT_STREAMS = (0, 1, 2)  # These handles mean a stream of whichever context is current.
_LEGACY_STREAM = 1  # What CuPy and PyTorch mean by 0. To cuda-python, that can mean the per-thread stream.

_launch, _write_value = cu.cuLaunchKernel, cu.cuStreamWriteValue64
_libc = ctypes.CDLL(None)  # The driver prints through C's buffered stdout.
_pointer = functools.lru_cache(maxsize=256)(cu.CUdeviceptr)


class CudaMarker:
    """Made with the stream's context current."""

    event: Any = None

    def __init__(self, stream: Any) -> None:
        self.event = _spare_event()
        call(cu.cuEventRecord, self.event[1], stream)

    def __del__(self) -> None:
        # Not destroyed: that would call the driver on whichever thread drops it, at any moment.
        if self.event is not None:
            self.event[0].append(self.event)

    def done(self) -> bool:
        return is_done(cu.cuEventQuery, self.event[1])

    def wait(self) -> None:
        call(cu.cuEventSynchronize, self.event[1])

    def flush(self) -> None:
        self.wait()
        _libc.fflush(None)


_spare_events: dict[int, list[Any]] = {}  # by context; each event comes with the list that it returns to


def _spare_event() -> Any:
    spare = _spare_events.setdefault(int(call(cu.cuCtxGetCurrent)), [])
    try:
        return spare.pop()
    except IndexError:
        return spare, call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)


def mark_foreign(handle: int, ordinal: int) -> CudaMarker | None:
    """The end of what is now in a stream of the caller's, or None if it is idle."""
    if handle in _DEFAULT_STREAMS and not has_context(ordinal):
        return None
    stream = cu.CUstream(handle or _LEGACY_STREAM)
    context = context_of(ordinal).handle if handle in _DEFAULT_STREAMS else call(cu.cuStreamGetCtx, stream)
    call(cu.cuCtxPushCurrent, context)
    try:
        return None if is_done(cu.cuStreamQuery, stream) else CudaMarker(stream)
    finally:
        cu.cuCtxPopCurrent()


def hold_foreign(handle: int, ordinal: int, markers: Iterable[CudaMarker]) -> None:
    """Makes a stream of the caller's wait."""
    for marker in markers:
        context_of(ordinal).call(cu.cuStreamWaitEvent, cu.CUstream(handle or _LEGACY_STREAM), marker.event[1], 0)


class CudaQueue:
    def __init__(self, context: Context, siblings: set["CudaQueue"]) -> None:
        self._context = context
        self._siblings = siblings
        self.stream = context.take_stream()
        self.handle: int | None = int(self.stream)
        # The driver copies the parameters during the call, so one buffer serves every launch.
        self._buffer = ctypes.create_string_buffer(_PARAMETER_SPACE)
        self._size = ctypes.c_size_t()
        self._options = (ctypes.c_size_t * 5)(
            _BUFFER_POINTER, ctypes.addressof(self._buffer), _BUFFER_SIZE, ctypes.addressof(self._size), _END
        )
        self._extra = ctypes.addressof(self._options)
        siblings.add(self)

    def launch(self, function: Any, geometry: Geometry, arguments: bytes) -> None:
        (gx, gy, gz), (bx, by, bz), shared_mem, cooperative = geometry
        self._buffer.raw = arguments
        if cooperative:
            return self._launch_cooperative(function, geometry)
        self._size.value = len(arguments)
        extra = self._extra if arguments else 0
        # A launch takes its context from the stream. Drivers that want a current one refuse it and change nothing.
        if _launch(function.handle, gx, gy, gz, bx, by, bz, shared_mem, self.stream, 0, extra)[0]:
            self._context.call(_launch, function.handle, gx, gy, gz, bx, by, bz, shared_mem, self.stream, 0, extra)
        return None

    def _launch_cooperative(self, function: CudaFunction, geometry: Geometry) -> None:
        with self._context:
            pointers = function.pointers_into(self._buffer)
            shape = (*geometry.grid, *geometry.block, geometry.shared_mem)
            call(cu.cuLaunchCooperativeKernel, function.handle, *shape, self.stream, ctypes.addressof(pointers))

    def run(self, executable: Any) -> None:
        self._context.call(cu.cuGraphLaunch, executable.handle, self.stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._context.call(cu.cuMemcpyAsync, target, source, nbytes, self.stream)

    def zero(self, address: int, nbytes: int) -> None:
        self._context.call(cu.cuMemsetD8Async, address, 0, nbytes, self.stream)

    def signal(self, address: int, value: int) -> None:
        if _write_value(self.stream, _pointer(address), value, 0)[0]:
            self._context.call(_write_value, self.stream, address, value, 0)

    def mark(self) -> CudaMarker:
        with self._context:
            return CudaMarker(self.stream)

    def wait_for(self, marker: Any) -> None:
        self._context.call(cu.cuStreamWaitEvent, self.stream, marker.event[1], 0)

    def synchronize(self) -> None:
        self._context.call(cu.cuStreamSynchronize, self.stream)
        _libc.fflush(None)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self.stream)

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        import cupy

        ordinal, torch = self._context.ordinal, imported("torch")
        with cupy.cuda.Device(ordinal), self._in_cupy:
            if torch is None or self._in_torch is None:
                try:
                    yield
                finally:
                    _outwait_late_torch(ordinal)
                return
            previous = torch.cuda.current_stream(ordinal)
            torch.cuda.set_stream(self._in_torch)  # `torch.cuda.stream` would ask for the devices several times.
            try:
                yield
            finally:
                torch.cuda.set_stream(previous)

    @functools.cached_property
    def _in_cupy(self) -> Any:
        return imported("cupy").cuda.Stream.from_external(self)

    @functools.cached_property
    def _in_torch(self) -> Any:
        torch = imported("torch")
        return torch.cuda.ExternalStream(self.handle, self._context.ordinal) if torch.cuda.is_available() else None

    def close(self) -> None:
        """The stream is kept for the next queue: CuPy and PyTorch cache memory by stream, and would strand it."""
        self._siblings.discard(self)
        self._context.spare_streams.append(self.stream)


def _outwait_late_torch(ordinal: int) -> None:
    """If a job has itself imported PyTorch, that knew nothing of the job's stream, and worked in its default one."""
    if (torch := imported("torch")) is not None and torch.cuda.is_initialized():
        torch.cuda.current_stream(ordinal).synchronize()
