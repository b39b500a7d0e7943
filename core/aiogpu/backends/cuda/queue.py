"""The queues of the CUDA backend, each of which is a CUDA stream."""

import contextlib
import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any, Self

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import ORDINARY, Context, StreamKind, call, context_of, is_capturing, is_done
from aiogpu.backends.cuda.events import CudaMarker, libc
from aiogpu.backends.cuda.external_streams import LEGACY, PER_THREAD, mark_entered
from aiogpu.backends.cuda.module import CudaFunction
from aiogpu.backends.interface import Geometry
from aiogpu.base.errors import ArgumentError
from aiogpu.base.libraries import imported, torch_stream

_PARAMETER_SPACE = 32 << 10
_BUFFER_POINTER, _BUFFER_SIZE, _END = 1, 2, 0  # CU_LAUNCH_PARAM_*

_launch, _write_value = cu.cuLaunchKernel, cu.cuStreamWriteValue64
_pointer = functools.lru_cache(maxsize=256)(cu.CUdeviceptr)


class CudaQueue:
    """A non-blocking stream: it is not ordered with the default stream."""

    def __init__(
        self, context: Context, siblings: set["CudaQueue"], kind: StreamKind = ORDINARY, *, is_new: bool = False
    ) -> None:
        self._context, self._kind = context, kind
        self._siblings = siblings
        self.stream = (context.create_stream if is_new else context.take_stream)(kind)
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

    def launch_each(self, function: Any, geometry: Geometry, rows: Sequence[bytes]) -> None:
        (gx, gy, gz), (bx, by, bz), shared_mem, _ = geometry
        buffer, handle, stream = self._buffer, function.handle, self.stream
        self._size.value = size = len(rows[0])
        extra = self._extra if size else 0
        for arguments in rows:
            buffer.raw = arguments
            if _launch(handle, gx, gy, gz, bx, by, bz, shared_mem, stream, 0, extra)[0]:
                self.launch(function, geometry, arguments)

    def _launch_cooperative(self, function: CudaFunction, geometry: Geometry) -> None:
        with self._context:
            pointers = function.pointers_into(self._buffer)
            shape = (*geometry.grid, *geometry.block, geometry.shared_mem)
            call(cu.cuLaunchCooperativeKernel, function.handle, *shape, self.stream, ctypes.addressof(pointers))

    def _call(self, function: Any, *arguments: object) -> None:
        """Queues work in the stream. As for a launch, the context is made current only if the driver refuses."""
        if function(*arguments)[0]:
            self._context.call(function, *arguments)

    def run(self, executable: Any) -> None:
        self._call(cu.cuGraphLaunch, executable.handle, self.stream)

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._call(cu.cuMemcpyAsync, target, source, nbytes, self.stream)

    def zero(self, address: int, nbytes: int) -> None:
        self._call(cu.cuMemsetD8Async, address, 0, nbytes, self.stream)

    def signal(self, address: int, value: int) -> None:
        if _write_value(self.stream, _pointer(address), value, 0)[0]:
            self._context.call(_write_value, self.stream, address, value, 0)

    def mark(self) -> CudaMarker:
        with self._context:
            return CudaMarker(self.stream)

    def wait_for(self, marker: Any) -> None:
        self._call(cu.cuStreamWaitEvent, self.stream, marker.event[1], 0)

    def synchronize(self) -> None:
        self._context.call(cu.cuStreamSynchronize, self.stream)
        libc.fflush(None)

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, int(self.stream)

    def is_busy(self) -> bool:
        """Whether the stream has unfinished work. It also raises the error of a kernel that has faulted."""
        return not is_done(cu.cuStreamQuery, self.stream)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return self._made_current()

    @contextlib.contextmanager
    def _made_current(self) -> Iterator[None]:
        """Makes this stream current in CuPy and PyTorch.

        The context selects the GPU, because leaving a `cupy.cuda.Device` block would select GPU 0, and create a context
        there.
        """
        self._context.adopt_thread()
        torch = imported("torch")
        with self._context, self._in_cupy:
            if torch is None or self._in_torch is None:
                yield
                return
            previous = torch.cuda.current_stream(self._context.ordinal)
            torch.cuda.set_stream(self._in_torch)  # `torch.cuda.stream` would ask for the devices several times.
            try:
                yield
            finally:
                torch.cuda.set_stream(previous)

    @functools.cached_property
    def _in_cupy(self) -> Any:
        import cupy

        return cupy.cuda.Stream.from_external(self)

    @functools.cached_property
    def _in_torch(self) -> Any:
        torch = imported("torch")
        if not torch.cuda.is_available():
            return None
        torch.cuda.init()
        return torch.cuda.ExternalStream(self.handle, self._context.ordinal)

    def close(self) -> None:
        """Keeps the stream for the next queue: CuPy and PyTorch cache memory by stream, and would strand it."""
        self._siblings.discard(self)
        self._context.spare_streams[self._kind].append(self.stream)


class FunctionQueue(CudaQueue):
    """A blocking stream, for a Python function.

    Numba and many extensions launch on the default stream, and only a blocking stream keeps such a launch in order with
    the function's other work. It also keeps the function from reusing memory that the caller's default stream reads.
    A green context has no blocking streams, so a function is never kept off the reserved SMs.
    """

    def __init__(self, context: Context, siblings: set[CudaQueue], level: int) -> None:
        self._in_use = threading.Lock()  # by the function, which may capture a graph here, or by a query
        self._thread: int | None = None  # that runs its functions, and keeps its context current
        super().__init__(context, siblings, StreamKind(True, level))
        context.function_queues.add(self)

    def is_busy(self) -> bool:
        if not self._in_use.acquire(blocking=False):
            return True
        try:
            return super().is_busy()
        finally:
            self._in_use.release()

    def signal(self, address: int, value: int) -> None:
        """Writes the value from the host if a function has left no work, which saves a round trip to the GPU."""
        is_idle = self._thread == threading.get_ident() and is_done(cu.cuStreamQuery, self.stream)
        if is_idle and not is_capturing(LEGACY) and is_done(cu.cuStreamQuery, LEGACY):
            ctypes.c_uint64.from_address(address).value = value
        else:
            super().signal(address, value)

    def current(self) -> Self:
        """Returns the context manager for the queue's own thread.

        The stream stays current afterwards, since switching would add a fifth to a short job.
        """
        return self

    def __enter__(self) -> None:
        """Waits for earlier work and makes the stream current.

        The wait is needed because the function may reach its arrays from any stream or GPU.
        """
        ordinal = self._context.ordinal
        call(cu.cuCtxSetCurrent, self._context.handle)
        call(cu.cuStreamSynchronize, self.stream)
        if (marker := mark_entered(LEGACY, ordinal)) is not None:
            marker.wait()
        self._in_cupy.use()
        torch = imported("torch")
        if torch is not None and self._in_torch is not None and torch_stream(ordinal) != self.handle:
            torch.cuda.set_stream(self._in_torch)
        self._in_use.acquire()

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            was_capturing = self._end_capture()
        finally:
            self._in_use.release()
        call(cu.cuCtxSetCurrent, self._context.handle)
        self._thread = threading.get_ident()
        call(cu.cuStreamSynchronize, PER_THREAD)  # Unlike the legacy default stream, it is not ordered with this one.
        if was_capturing and kind is None:
            raise ArgumentError("the function began to capture a CUDA graph in its stream, and did not end the capture")

    def _end_capture(self) -> bool:
        """Ends a capture that the function left open, and returns whether there was one.

        An open capture would swallow the fence write that signals the job's end.
        """
        if not is_capturing(self.stream):
            return False
        status, graph = cu.cuStreamEndCapture(self.stream)
        if not status:
            cu.cuGraphDestroy(graph)
        return True

    def close(self) -> None:
        self._context.function_queues.discard(self)
        super().close()


@contextlib.contextmanager
def private_stream(ordinal: int) -> Iterator[None]:
    """Makes array libraries on this thread use a stream that waits for no other."""
    with contextlib.closing(CudaQueue(context_of(ordinal), set())) as queue, queue.current():
        yield
