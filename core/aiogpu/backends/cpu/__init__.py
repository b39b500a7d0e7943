"""A device for development that compiles CUDA C with a host compiler and runs it on host threads."""

from aiogpu.backends.cpu.backend import CpuBackend
from aiogpu.backends.cpu.toolchain import HostToolchain

__all__ = ["CpuBackend", "HostToolchain"]
