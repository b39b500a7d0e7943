"""Runs kernels through the bare `Backend` protocol, in ways that are valid on every device."""

import contextlib
import functools
import importlib.util
import mmap
import os
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from aiogpu.backends.cpu import CpuBackend
from aiogpu.backends.interface import Backend, Dim3, Function, Geometry, Module, Queue, Toolchain
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.program import build

# Its patience is ten seconds on the CPU device, and about five on a GPU.
LATCH = """
__global__ void latch(const volatile unsigned long long* open) {
    for (const long long start = clock64(); !*open && clock64() - start < 10000000000;) __nanosleep(100000);
}
"""


def chosen_backend() -> Backend:
    if os.environ.get("AIOGPU_DEVICES", "").startswith("cuda"):
        from aiogpu.backends.cuda import CudaBackend

        return CudaBackend(0)
    return CpuBackend()


@functools.cache
def nvrtc() -> Toolchain | None:
    if not (importlib.util.find_spec("cuda") and importlib.util.find_spec("cuda.bindings")):
        return None
    from aiogpu.backends.cuda.nvrtc import Nvrtc

    return Nvrtc("sm_90")


def address(array: NDArray[Any]) -> int:
    return array.ctypes.data


def geometry(grid: int | Dim3 = 1, block: int | Dim3 = 1, shared_mem: int = 0, cooperative: bool = False) -> Geometry:
    grid, block = ((each, 1, 1) if isinstance(each, int) else each for each in (grid, block))
    return Geometry(grid, block, shared_mem, cooperative)


def pointers(*addresses: int) -> bytes:
    return np.array(addresses, np.uint64).tobytes()


class Rig(contextlib.ExitStack):
    """Owns all that it hands out. Each kernel that it loads must also compile with `witness`, to the same layout."""

    def __init__(self, backend: Backend, witness: Toolchain | None = None) -> None:
        super().__init__()
        self.backend = backend
        self._witness = witness
        self.queue = self.create_queue()

    def create_queue(self) -> Queue:
        return self.enter_context(contextlib.closing(self.backend.create_queue()))

    def pinned(self, values: ArrayLike, dtype: DTypeLike | None = None) -> NDArray[Any]:
        values = np.asarray(values, dtype)
        pages = np.frombuffer(mmap.mmap(-1, values.nbytes + -values.nbytes % mmap.PAGESIZE), np.uint8)
        self.backend.pin(address(pages), pages.nbytes)
        self.callback(lambda: self.backend.unpin(address(pages)))
        array = pages[: values.nbytes].view(values.dtype).reshape(values.shape)
        array[...] = values
        return array

    def allocate(self, nbytes: int) -> int:
        memory = self.backend.allocate(nbytes)
        self.callback(self.backend.free, memory)
        return memory

    def load(self, kernel: Kernel | str, *, batched: bool = False) -> Function:
        program = build(_as_kernel(kernel), self.backend.toolchain, batched=batched)
        if self._witness:
            twin = build(_as_kernel(kernel), self._witness, batched=batched)
            assert twin.signature.offsets == program.signature.offsets
            assert twin.has_batched_entry == program.has_batched_entry
        modules: dict[str, Module] = {}
        entries = program.load(self.backend, modules)
        for module in modules.values():
            self.callback(module.unload)
        function = entries.batched if batched else entries.plain
        assert function is not None
        return function

    def run(self, kernel: Kernel | str, *arguments: object, **shape: Any) -> None:
        """Arrays go to device memory, and come back into the same arrays."""
        function = self.load(kernel)
        signature = build(_as_kernel(kernel), self.backend.toolchain, batched=False).signature
        values, downloads = [], []
        for parameter, argument in zip(signature.parameters, arguments, strict=True):
            if isinstance(argument, np.ndarray):
                staging, memory = self.pinned(argument), self.allocate(argument.nbytes)
                self.queue.copy(memory, address(staging), argument.nbytes)
                downloads.append((argument, staging, memory))
                values.append(memory)
            else:
                values.append(parameter.convert(argument))
        self.queue.launch(function, geometry(**shape), signature.pack(*values))
        for array, staging, memory in downloads:
            self.queue.copy(address(staging), memory, array.nbytes)
            self.queue.synchronize()
            array[...] = staging
        self.queue.synchronize()

    @contextlib.contextmanager
    def holding(self, queue: Queue) -> Iterator[None]:
        """Keeps a queue busy. On a GPU, nothing may be loaded, pinned or freed meanwhile."""
        latch, is_open = self.load(LATCH), self.pinned([0], np.uint64)
        queue.launch(latch, geometry(), pointers(address(is_open)))
        try:
            yield
        finally:
            is_open[0] = 1
            queue.synchronize()


def _as_kernel(kernel: Kernel | str) -> Kernel:
    return Kernel(kernel) if isinstance(kernel, str) else kernel
