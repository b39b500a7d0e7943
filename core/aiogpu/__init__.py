"""An asyncio scheduler for CUDA kernels and CuPy functions. Importing it makes no CUDA call."""

from aiogpu.arguments import each, out, read, rw, write
from aiogpu.backends.discovery import device_count
from aiogpu.errors import (
    ArgumentError,
    BusyError,
    ClosedError,
    CompileError,
    DataLostError,
    DependencyError,
    DeviceFaultError,
    Error,
    JobTimeoutError,
    OutOfMemoryError,
    OverloadedError,
    SetupError,
)
from aiogpu.flow.flow import Flow
from aiogpu.flow.logical import Logical, reduce
from aiogpu.flow.task import FlowTask
from aiogpu.functions import Function, function
from aiogpu.graphs.buffers import Buffer
from aiogpu.graphs.graph import Graph, Port
from aiogpu.graphs.resident import Resident
from aiogpu.job import Job
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.signature import Parameter
from aiogpu.memory.allocator import Allocator
from aiogpu.memory.data import Data
from aiogpu.scheduler import Scheduler
from aiogpu.streams.device import Device
from aiogpu.streams.flags import Checkbits, Flag
from aiogpu.streams.stream import Stream, StreamState
from aiogpu.tracing import Trace

__all__ = [
    "Allocator",
    "ArgumentError",
    "Buffer",
    "BusyError",
    "Checkbits",
    "ClosedError",
    "CompileError",
    "Data",
    "DataLostError",
    "DependencyError",
    "Device",
    "DeviceFaultError",
    "Error",
    "Flag",
    "Flow",
    "FlowTask",
    "Function",
    "Graph",
    "Job",
    "JobTimeoutError",
    "Kernel",
    "Logical",
    "OutOfMemoryError",
    "OverloadedError",
    "Parameter",
    "Port",
    "Resident",
    "Scheduler",
    "SetupError",
    "Stream",
    "StreamState",
    "Trace",
    "device_count",
    "each",
    "function",
    "out",
    "read",
    "reduce",
    "rw",
    "write",
]
