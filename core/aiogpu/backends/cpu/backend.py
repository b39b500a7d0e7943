"""The CPU device. Its memory is the host's, so there is nothing to open or to pin."""

import ctypes
import mmap
import os
from typing import Any

import numpy as np

from aiogpu.backends.cpu import runtime
from aiogpu.backends.cpu.graph import CpuGraph
from aiogpu.backends.cpu.module import CpuModule
from aiogpu.backends.cpu.queue import CpuQueue
from aiogpu.backends.cpu.toolchain import HostToolchain
from aiogpu.backends.interface import Backend, Binary, Capturer, GraphBuilder, Limits, Module, Queue, Toolchain
from aiogpu.base.errors import OutOfMemoryError
from aiogpu.base.libraries import imported


class CpuBackend:
    """The `Backend` that runs kernels on host threads."""

    series_blocks = 0  # A barrier costs more than a launch.

    def __init__(self) -> None:
        self.kind = "cpu"
        self.ordinal = 0
        self.name = "CPU"
        self.memory_total = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE
        self.limits: Limits = runtime.LIMITS
        self.toolchain: Toolchain = HostToolchain()
        self.is_gpu, self.dlpack_device = False, (1, 0)
        self.short_time = 0.002
        self.stalls = False
        self.has_watchdog = self.reserves_sms = False
        self._mappings: dict[int, mmap.mmap] = {}

    def can_access(self, other: Backend) -> bool:
        return other.kind == self.kind

    def grant_access(self, other: Backend) -> None:
        """Does nothing: all memory is the host's."""

    def reserve_sms(self, count: int) -> None:
        """Does nothing: it has no SMs."""

    def open(self) -> None:
        runtime.check()

    def close(self) -> None:
        """Does nothing: queues, modules and memory are each released by their own call."""

    def check(self) -> None:
        runtime.check()

    def current_streams(self) -> dict[int, object]:
        return {}

    def from_host(self, array: Any, library: str | None = None) -> Any:
        return imported("torch").from_numpy(array) if library == "torch" else array

    def create_queue(self, level: int = 0, *, is_confined: bool = False) -> Queue:
        runtime.check()
        return CpuQueue()

    def create_function_queue(self, level: int = 0) -> Queue:
        return self.create_queue()

    def create_capturer(self) -> Capturer:
        raise NotImplementedError("the CPU device calls a captured function each time")

    def count_unused_graphs(self) -> int:
        return 0

    def destroy_unused_graphs(self) -> None:
        """Does nothing: an executable goes with its last reference."""

    def create_graph(self, *, is_confined: bool = False) -> GraphBuilder:
        return CpuGraph()

    def load(self, binary: Binary) -> Module:
        runtime.start(self.toolchain)
        runtime.check()
        return CpuModule(binary)

    def allocate(self, nbytes: int) -> int:
        runtime.check()
        if nbytes > self.memory_total:
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes: the machine has {self.memory_total:,}")
        try:
            # Pages of its own, so that a kernel that runs off the end does not corrupt the heap's bookkeeping.
            mapping = mmap.mmap(-1, max(nbytes, 1), mmap.MAP_PRIVATE)
        except OSError as error:
            raise OutOfMemoryError(f"cannot allocate {nbytes:,} bytes: {error.strerror}") from error
        address: int = np.frombuffer(mapping, np.uint8).ctypes.data
        self._mappings[address] = mapping
        return address

    def free(self, address: int) -> None:
        self._mappings.pop(address).close()

    def read_while_locked(self, address: int, nbytes: int) -> memoryview:
        return memoryview(ctypes.string_at(address, nbytes))

    def pin(self, address: int, nbytes: int) -> None:
        """Does nothing: kernels reach all host memory."""

    def unpin(self, address: int) -> None:
        """Does nothing: `pin` pins nothing."""

    def array(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None, owner: object
    ) -> Any:
        if 0 in shape:
            return np.empty(shape, dtype)  # Its address may be null, which NumPy refuses.
        return np.asarray(_Span(address, shape, dtype.itemsize, strides, owner)).view(dtype)


class _Span:
    """The base object of a NumPy view of device memory.

    Its items are raw bytes, because the array interface cannot express every dtype.
    """

    def __init__(
        self, address: int, shape: tuple[int, ...], itemsize: int, strides: tuple[int, ...] | None, owner: object
    ) -> None:
        self.owner = owner
        self.__array_interface__ = {
            "version": 3,
            "data": (address, False),
            "shape": shape,
            "strides": strides,
            "typestr": f"|V{itemsize}",
        }
