"""A loaded binary and its kernels."""

import ctypes
import functools
import itertools
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.addresses import mapped_words
from aiogpu.backends.cuda.driver import Context, call
from aiogpu.backends.interface import Binary

_ATTRIBUTE = cu.CUfunction_attribute
_MEMORY_TYPE = cu.CUpointer_attribute.CU_POINTER_ATTRIBUTE_MEMORY_TYPE
_HIGH = 1 << 40  # Below it, the driver reserves wide ranges that a counter may well reach.


class CudaFunction:
    """A kernel in a loaded CUDA module. Create it with its context current."""

    def __init__(self, context: Context, handle: Any, shared_memory: int, processors: int) -> None:
        self.handle = handle
        self._context = context
        self._processors = processors
        call(cu.cuFuncLoad, handle)  # Or the first launch would load it, and wait for every running kernel.
        self.max_threads: int = call(cu.cuFuncGetAttribute, _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK, handle)
        self.static_shared_memory: int = call(
            cu.cuFuncGetAttribute, _ATTRIBUTE.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, handle
        )
        dynamic = shared_memory - self.static_shared_memory
        call(cu.cuFuncSetAttribute, handle, _ATTRIBUTE.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)

    def resident_blocks(self, threads: int, shared_mem: int) -> int:
        occupancy = cu.cuOccupancyMaxActiveBlocksPerMultiprocessor
        return int(self._context.call(occupancy, self.handle, threads, shared_mem)) * self._processors

    def pointers_into(self, buffer: ctypes.Array[ctypes.c_char]) -> ctypes.Array[ctypes.c_size_t]:
        """Returns a pointer to each parameter in `buffer`, for the driver calls that take no packed buffer."""
        return (ctypes.c_size_t * len(self._offsets))(*(ctypes.addressof(buffer) + each for each in self._offsets))

    @functools.cached_property
    def _offsets(self) -> list[int]:
        """The offset of each parameter. The driver tells their number only by refusing the index after the last."""
        answers = (cu.cuFuncGetParamInfo(self.handle, index) for index in itertools.count())
        return [offset for _, offset, _ in itertools.takewhile(lambda answer: not answer[0], answers)]


class CudaModule:
    """A cubin, loaded in a GPU's context."""

    def __init__(self, context: Context, binary: Binary, shared_memory: int, processors: int) -> None:
        self._context = context
        self._shared_memory = shared_memory
        self._processors = processors
        self._handle = context.call(cu.cuModuleLoadData, binary.image)
        # The first look-up may load the module's data, which waits for every running kernel.
        self._address = functools.cache(functools.partial(context.call, cu.cuModuleGetGlobal, self._handle))
        for variable in binary.variables:
            if variable.is_written:
                self._address(variable.symbol.encode())

    def function(self, symbol: str) -> CudaFunction:
        with self._context:
            handle = call(cu.cuModuleGetFunction, self._handle, symbol.encode())
            return CudaFunction(self._context, handle, self._shared_memory, self._processors)

    def read(self, symbol: str, nbytes: int) -> bytes:
        buffer = ctypes.create_string_buffer(nbytes)
        self._copy(cu.cuMemcpyDtoHAsync, ctypes.addressof(buffer), self._address(symbol.encode()), nbytes)
        return buffer.raw

    def write(self, symbol: str, contents: bytes) -> None:
        buffer = ctypes.create_string_buffer(contents)
        self._copy(cu.cuMemcpyHtoDAsync, self._address(symbol.encode()), ctypes.addressof(buffer), len(contents))

    def has_address(self, contents: bytes) -> bool:
        with self._context:
            words = mapped_words(contents)
            return any(word >= _HIGH or not cu.cuPointerGetAttribute(_MEMORY_TYPE, word)[0] for word in words)

    def _copy(self, function: Any, target: object, source: object, nbytes: int) -> None:
        """Copies to or from pageable memory, and waits.

        Pinned memory would need an unpin, which waits for every running kernel.
        """
        with self._context:
            call(function, target, source, nbytes, self._context.allocations)
            call(cu.cuStreamSynchronize, self._context.allocations)

    def unload(self) -> None:
        self._context.call(cu.cuModuleUnload, self._handle)
