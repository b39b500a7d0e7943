"""The CUDA backend.

It uses the driver's bare handles. The objects of cuda.core free what they hold when they are dropped, which can block
whichever thread drops them, and their launch is a fifth slower.
"""

import functools
import math
from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from aiogpu.backends.cuda.captured_call import CudaCapturer
from aiogpu.backends.cuda.driver import Context, StreamKind, call, context_of, count_gpus, is_done
from aiogpu.backends.cuda.graph import CudaGraphBuilder
from aiogpu.backends.cuda.green import GreenContext, green_context_of
from aiogpu.backends.cuda.module import CudaModule
from aiogpu.backends.cuda.nvrtc import Nvrtc
from aiogpu.backends.cuda.queue import CudaQueue, FunctionQueue
from aiogpu.backends.cuda.second_context import SecondContext
from aiogpu.backends.interface import Backend, Binary, Capturer, Dim3, GraphBuilder, Limits, Module, Queue, Toolchain
from aiogpu.base.errors import ArgumentError, Error
from aiogpu.base.libraries import current_streams, imported
from aiogpu.base.ordering import Extent

_PORTABLE_AND_MAPPED = 3
_DLPACK_CUDA = 2
_NEEDS = {
    "CAN_USE_HOST_POINTER_FOR_REGISTERED_MEM": "reach pinned memory at the host's addresses",
    "CAN_USE_64_BIT_STREAM_MEM_OPS": "write 64-bit counters from a stream",
    "MEMORY_POOLS_SUPPORTED": "allocate memory in stream order",
}


class CudaBackend:
    """The `Backend` of one NVIDIA GPU, in its primary context."""

    series_blocks = 256

    def __init__(self, ordinal: int) -> None:
        if ordinal >= (count := count_gpus()):
            raise ArgumentError(f"there is no cuda:{ordinal}: this process sees {count} GPU{'s' * (count != 1)}")
        self._device = call(cu.cuDeviceGet, ordinal)
        self.kind = "cuda"
        self.ordinal = ordinal
        self.name: str = call(cu.cuDeviceGetName, 256, self._device).partition(b"\0")[0].decode()
        self.memory_total: int = call(cu.cuDeviceTotalMem, self._device)
        self.limits = Limits(
            threads_per_block=self._attribute("MAX_THREADS_PER_BLOCK"),
            block=self._dimensions("MAX_BLOCK_DIM"),
            grid=self._dimensions("MAX_GRID_DIM"),
            shared_memory=self._attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"),
        )
        major, minor = self._attribute("COMPUTE_CAPABILITY_MAJOR"), self._attribute("COMPUTE_CAPABILITY_MINOR")
        self.capability = 10 * major + minor
        self.toolchain: Toolchain = Nvrtc(f"sm_{self.capability}")
        self.is_gpu, self.dlpack_device = True, (_DLPACK_CUDA, ordinal)
        self.short_time = 100e-6
        self.stalls, self.reserves_sms = True, False
        self.has_watchdog = bool(self._attribute("KERNEL_EXEC_TIMEOUT"))
        self._processors = self._attribute("MULTIPROCESSOR_COUNT")
        self._peers = {each for each in range(count) if each == ordinal or self._reaches(each)}
        self._queues: set[CudaQueue] = set()
        self._green: GreenContext | None = None
        self._second_context: SecondContext | None = None

    def _attribute(self, name: str) -> int:
        attribute = getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
        return int(call(cu.cuDeviceGetAttribute, attribute, self._device))

    def _dimensions(self, name: str) -> Dim3:
        return self._attribute(f"{name}_X"), self._attribute(f"{name}_Y"), self._attribute(f"{name}_Z")

    def _reaches(self, ordinal: int) -> bool:
        return bool(call(cu.cuDeviceCanAccessPeer, self._device, call(cu.cuDeviceGet, ordinal)))

    @functools.cached_property
    def _context(self) -> Context:
        return context_of(self.ordinal)

    def can_access(self, other: Backend) -> bool:
        return other.kind == self.kind and other.ordinal in self._peers

    def reserve_sms(self, count: int) -> None:
        self._green = green_context_of(self.ordinal, count)
        self._processors, self.reserves_sms = self._green.sm_count, True

    def open(self) -> None:
        if lacking := [need for attribute, need in _NEEDS.items() if not self._attribute(attribute)]:
            raise Error(f"aiogpu cannot use cuda:{self.ordinal}: on this system it cannot {' or '.join(lacking)}")
        self.check()

    def grant_access(self, other: Backend) -> None:
        if other.ordinal != self.ordinal:
            access = cu.CUmemAccessDesc()
            access.location.type, access.location.id = cu.CUmemLocationType.CU_MEM_LOCATION_TYPE_DEVICE, other.ordinal
            access.flags = cu.CUmemAccess_flags.CU_MEM_ACCESS_FLAGS_PROT_READWRITE
            call(cu.cuMemPoolSetAccess, call(cu.cuDeviceGetMemPool, self._device), [access], 1)

    def close(self) -> None:
        self._context.destroy_unused_graphs()
        if self._second_context is not None:
            self._second_context.close()
            self._second_context = None

    def check(self) -> None:
        is_done(cu.cuStreamQuery, self._context.allocations)
        for queue in self._queues.copy():
            queue.is_busy()

    def current_streams(self) -> dict[int, object]:
        return current_streams(self.ordinal)

    def create_queue(self, level: int = 0, *, is_confined: bool = False) -> Queue:
        return CudaQueue(self._context, self._queues, StreamKind(False, level, self._green if is_confined else None))

    def create_function_queue(self, level: int = 0) -> Queue:
        return FunctionQueue(self._context, self._queues, level)

    def create_capturer(self) -> Capturer:
        return CudaCapturer(self._context)

    def count_unused_graphs(self) -> int:
        return len(self._context.unused_graphs)

    def destroy_unused_graphs(self) -> None:
        self._context.destroy_unused_graphs()

    def create_graph(self, *, is_confined: bool = False) -> GraphBuilder:
        return CudaGraphBuilder(self._context, green=self._green if is_confined else None)

    def load(self, binary: Binary) -> Module:
        return CudaModule(self._context, binary, self.limits.shared_memory, self._processors)

    def allocate(self, nbytes: int) -> int:
        with self._context:
            address = call(cu.cuMemAllocAsync, nbytes, self._context.allocations)
            call(cu.cuStreamSynchronize, self._context.allocations)
        return int(address)

    def free(self, address: int) -> None:
        with self._context:  # Unlike `cuMemFree`, this does not wait for running kernels.
            call(cu.cuMemFreeAsync, address, self._context.allocations)
            call(cu.cuStreamSynchronize, self._context.allocations)

    def read_while_locked(self, address: int, nbytes: int) -> memoryview:
        self._second_context = self._second_context or SecondContext(self._device)
        return self._second_context.read(address, nbytes)

    def pin(self, address: int, nbytes: int) -> None:
        self._context.call(cu.cuMemHostRegister, address, nbytes, _PORTABLE_AND_MAPPED)

    def unpin(self, address: int) -> None:
        self._context.call(cu.cuMemHostUnregister, address)

    def array(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None, owner: object
    ) -> Any:
        import cupy

        start, stop = address, address + math.prod(shape) * dtype.itemsize
        if strides is not None:
            start, stop, _ = Extent.of(address, shape, strides, dtype.itemsize)
        memory = cupy.cuda.UnownedMemory(start, stop - start, owner, self.ordinal)
        with self._context:
            return cupy.ndarray(shape, dtype, cupy.cuda.MemoryPointer(memory, address - start), strides)

    def from_host(self, array: Any, library: str | None = None) -> Any:
        if library == "torch":
            return imported("torch").from_numpy(array).to(self.ordinal, non_blocking=True)
        import cupy

        # `cupy.asarray` takes longer to stage it than the driver does.
        source, copy = np.ascontiguousarray(array), cupy.empty(array.shape, array.dtype)
        copy.data.copy_from_host_async(source.ctypes.data, source.nbytes, cupy.cuda.get_current_stream())
        return copy
