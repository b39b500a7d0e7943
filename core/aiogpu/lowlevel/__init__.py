"""What a server needs of a `Scheduler` beyond the public API. It may change between releases: see docs/lowlevel.md."""

from aiogpu.backends.interface import Binary, FixedLaunch, Image, SourceError, Toolchain, Unit
from aiogpu.base.cache import BoundedCache
from aiogpu.engine.failures import Cancelled
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.graphs.resident_start import ResidentState
from aiogpu.kernels.kernel import prebuilt_kernel
from aiogpu.kernels.prebuilt import Precompiled
from aiogpu.lowlevel.control import Control, stream_stats
from aiogpu.lowlevel.memory_reader import MemoryReader, Region
from aiogpu.lowlevel.monitor import Monitor
from aiogpu.lowlevel.residents import ResidentControl
from aiogpu.lowlevel.snapshot import Snapshot, restore_graph, restore_variables
from aiogpu.lowlevel.toolchains import open_toolchain, replace_toolchains
from aiogpu.spec.launch_spec import LaunchSpec, Step

__all__ = [
    "Binary",
    "BoundedCache",
    "Cancelled",
    "Control",
    "FixedLaunch",
    "Image",
    "LaunchSpec",
    "MemoryReader",
    "Monitor",
    "Precompiled",
    "Recipient",
    "Region",
    "ResidentControl",
    "ResidentState",
    "Snapshot",
    "SourceError",
    "Step",
    "Task",
    "TaskFactory",
    "Toolchain",
    "Unit",
    "open_toolchain",
    "prebuilt_kernel",
    "replace_toolchains",
    "restore_graph",
    "restore_variables",
    "stream_stats",
]
