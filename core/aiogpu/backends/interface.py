"""The protocols that a backend implements. Memory is named by address, in one space that the host shares.

Any method may block and may be called from any thread, so the scheduler decides which thread calls it. Failures arrive
as `aiogpu.Error`s. After a fault, every call that touches the device raises `DeviceFaultError`.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from aiogpu.base.arguments import Layout
from aiogpu.base.errors import CompileError

Dim3 = tuple[int, int, int]

URGENT_LEVEL, TOP_LEVEL = 1, 2  # of queues. Ordinary work has level 0.


class FixedLaunch(msgspec.Struct, frozen=True):
    """The parts of a launch that a kernel's compiler has decided, and not its caller."""

    grid: Dim3 | None = None
    block: Dim3 | None = None
    shared_mem: int = 0
    cooperative: bool = False


class Image(msgspec.Struct, frozen=True):
    """Code that was compiled elsewhere: a cubin, PTX or a fatbin."""

    code: bytes
    ptx: str = ""  # from which a cubin was made, if that is known and complete
    launch: FixedLaunch = FixedLaunch()
    entry: str = ""  # the kernel's symbol, if its compiler has chosen that


class Unit(msgspec.Struct, frozen=True):
    """CUDA C++ to compile, and the C++ expressions whose meaning the caller wants back."""

    source: str
    headers: Mapping[str, str]
    options: tuple[str, ...]  # in NVRTC's spelling
    entries: tuple[str, ...]  # kernels, such as `ns::sum<float, 256>`
    variables: tuple[str, ...] = ()  # `__constant__` and `__device__` variables
    queries: tuple[str, ...] = ()  # types that resolve to `aiogpu::integers<unsigned long long...>`
    image: Image | None = None  # to inspect in place of a compile; the answers are then its entry's parameters


class SourceError(CompileError):
    """The compiler has read a unit and refused it, as it always will. Any other `CompileError` may be transient."""


class Traits(msgspec.Struct, frozen=True):
    """The facts about what compiled code may do. In doubt, a trait is true."""

    reads_grid_z: bool  # or anything else that tells it its place in a larger grid, such as clusters
    has_mutable_globals: bool
    synchronizes: bool  # barriers, shuffles, votes, or a thread exit that is not a return
    prints: bool
    reads_grid_size: bool = True
    uses_atomics: bool = True
    loads_non_coherently: bool = True  # as `__ldg` does, from anything but its own tables
    polls: bool = True  # It may watch memory change while it runs, or write for the host to watch.
    may_skip_barrier: bool = True  # Some threads of a block may miss a barrier or a warp operation that others reach.
    reads_position: bool = True  # its thread, lane or block, or the shape of the launch


class Variable(msgspec.Struct, frozen=True):
    """A variable in global memory: a `__device__` or `__managed__` one, or a function's `static`."""

    name: str  # the same in every compile of its source, as the symbol need not be
    symbol: str
    size: int
    is_written: bool  # by any code of the module; in doubt, true
    may_hold_address: bool = False  # of a kind that `Module.has_address` cannot recognise


class Binary(msgspec.Struct, frozen=True):
    """A compiled unit: the image to load, and what the compiler found out about it."""

    image: bytes
    symbols: dict[str, str]  # for each entry and variable of the unit
    answers: tuple[tuple[int, ...], ...]  # for each query
    traits: Traits
    variables: tuple[Variable, ...] = ()  # that the unit's entries can reach
    code_digest: bytes = b""  # of its machine code, without names


class Toolchain(Protocol):
    """A compiler for one kind of device. It needs no device."""

    arch: str  # such as "sm_90", or "cpu"

    @property
    def identity(self) -> str:
        """A string that changes whenever the same unit could give another binary."""

    def compile(self, unit: Unit) -> Binary: ...


class Limits(NamedTuple):
    """A device's limits on one launch."""

    threads_per_block: int
    block: Dim3
    grid: Dim3
    shared_memory: int  # static and dynamic together, for one block


class Geometry(NamedTuple):
    """The configuration of one launch. `shared_mem` is the bytes of dynamic shared memory for each block."""

    grid: Dim3
    block: Dim3
    shared_mem: int = 0
    cooperative: bool = False


class GpuArray(NamedTuple):
    """A description of another library's array in GPU memory. `owner` keeps that memory allocated."""

    owner: Any
    address: int
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    strides: tuple[int, ...] | None  # None if it is C-contiguous
    ordinal: int
    streams: dict[int, object]  # streams that may still be writing it, by handle, with their owners
    is_writable: bool = True

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Function(Protocol):
    """A loaded kernel, allowed all the dynamic shared memory that the device can give it."""

    @property
    def max_threads(self) -> int:
        """The largest block that its registers and `__launch_bounds__` allow."""

    @property
    def static_shared_memory(self) -> int: ...

    def resident_blocks(self, threads: int, shared_mem: int) -> int:
        """How many such blocks can run at once on the SMs that are not reserved, which bounds a cooperative grid."""


class Module(Protocol):
    """A binary that is loaded on a device, with its kernels and variables."""

    def function(self, symbol: str) -> Function: ...

    def read(self, symbol: str, nbytes: int) -> bytes:
        """Returns the first `nbytes` of a variable. This and `write` wait for no kernel, and are ordered with none."""

    def write(self, symbol: str, contents: bytes) -> None: ...

    def has_address(self, contents: bytes) -> bool:
        """Whether these bytes of a variable include a pointer to memory of this process."""

    def unload(self) -> None: ...


class Marker(Protocol):
    """A point in a queue that the host or another queue can wait for, such as a CUDA event."""

    def done(self) -> bool: ...

    def wait(self) -> None: ...

    def flush(self) -> None:
        """Waits as `wait` does, and flushes what earlier kernels printed."""


class Queue(Protocol):
    """A stream of the device: each call adds work that runs after all added before it, and returns at once."""

    @property
    def handle(self) -> int | None:
        """The `CUstream`, if it is one."""

    def launch(self, function: Function, geometry: Geometry, arguments: bytes) -> None:
        """Launches a kernel.

        `arguments` holds the parameters in order, each at its natural alignment, with no padding at the end.
        """

    def launch_each(self, function: Function, geometry: Geometry, rows: Sequence[bytes]) -> None:
        """Launches a kernel that is not cooperative with each of one or more `rows` of arguments, in order."""

    def run(self, executable: object) -> None:
        """Launches a graph that `GraphBuilder.finish` returned."""

    def copy(self, target: int, source: int, nbytes: int) -> None:
        """Copies memory. Each end is on this device, on another device of the same kind, or pinned."""

    def zero(self, address: int, nbytes: int) -> None: ...

    def signal(self, address: int, value: int) -> None:
        """Stores 64 bits in pinned memory, once all earlier writes are visible to the host."""

    def mark(self) -> Marker: ...

    def wait_for(self, marker: Marker) -> None: ...

    def synchronize(self) -> None:
        """Blocks until the queue is empty, and flushes what its kernels printed."""

    def current(self) -> AbstractContextManager[object]:
        """Makes array libraries on this thread put their work in this queue."""

    def close(self) -> None: ...


CallBody = Callable[[Sequence[Any]], Sequence[GpuArray]]  # from CuPy arrays to the contiguous arrays of its result


class CapturedCall(Protocol):
    """The graph of a function's call, which `Queue.run` launches. One call at a time may use it."""

    def set_addresses(self, addresses: Sequence[int]) -> None:
        """Gives the next launch each argument's source, each argument's target or 0, and each result's target."""

    def changed_arguments(self) -> list[int]:
        """The arguments whose values the last launch changed, once it has ended."""


class Capturer(Protocol):
    """The maker of `CapturedCall`s that share memory, and so must never run at the same time. It takes no driver call
    to create one.

    `state` is anything that leads to the arrays which the function holds.
    """

    nbytes: int  # of device memory that its graphs keep

    def warming_up(self) -> AbstractContextManager[object]:
        """Keeps what this thread's libraries prepare for a call, around that call and its capture."""

    def rehearse(self, work: Callable[[Sequence[Any]], object], arrays: Sequence[Any], state: object) -> object:
        """Calls `work` on copies of `arrays`, and undoes what it does to the arrays of `state`."""

    def capture(self, body: CallBody, layouts: Sequence[Layout], state: object, *, is_checked: bool) -> CapturedCall:
        """Captures a function that has just run. Unless `is_checked`, it also looks for work that escapes."""


class GraphBuilder(Protocol):
    """A builder of a device graph. Each call that takes `after` adds a node that depends on those nodes."""

    def launch(self, function: Function, geometry: Geometry, arguments: bytes, after: Sequence[Any]) -> object: ...

    def copy(self, target: int, source: int, nbytes: int, after: Sequence[Any]) -> object: ...

    def join(self, after: Sequence[Any]) -> object: ...

    def call(
        self, work: Callable[[Sequence[Any]], object], arrays: Sequence[Any], after: Sequence[Any], *, rehearse: bool
    ) -> object:
        """Adds what `work(arrays)` gives to an array library. Raises `ArgumentError` if that cannot be replayed.

        With `rehearse`, it is first called with no effect, so that it can compile and make its plans.
        """

    def condition(self) -> int:
        """Creates a handle for a kernel to pass to `cudaGraphSetConditional`, before the node that tests it."""

    def conditional(self, condition: int, after: Sequence[Any], *, repeats: bool) -> "GraphBuilder":
        """Adds an IF or a WHILE as the last node, and returns the builder of its body."""

    def finish(self) -> object:
        """Returns the executable graph. Call this and `close` only on the outermost builder."""

    def close(self) -> None: ...


class Backend(Protocol):
    """One device. The attributes and `can_access` work before `open`."""

    kind: str  # "cuda" or "cpu"
    ordinal: int
    name: str
    memory_total: int
    limits: Limits
    toolchain: Toolchain
    is_gpu: bool  # whether it has CUDA streams and memory of its own, and runs without the GIL
    dlpack_device: tuple[int, int]
    series_blocks: int  # the largest grid for which a barrier costs less than a launch
    short_time: float  # seconds within which a trivial kernel is seen to end
    stalls: bool  # whether a load or an unpin waits for running kernels, and other calls wait for it
    reserves_sms: bool  # whether confined work is kept off any SMs
    has_watchdog: bool  # whether the system ends a kernel that runs for seconds, as on a GPU with a display

    def can_access(self, other: "Backend") -> bool: ...

    def grant_access(self, other: "Backend") -> None:
        """Lets another device's copies reach this one's memory directly. Both devices must be open."""

    def reserve_sms(self, count: int) -> None:
        """Keeps confined queues and graphs off that many SMs, or raises `ArgumentError`. Call it before `open`."""

    def open(self) -> None: ...

    def close(self) -> None: ...

    def check(self) -> None:
        """Raises `DeviceFaultError` if a kernel has faulted."""

    def current_streams(self) -> dict[int, object]:
        """The streams in which this thread's array libraries put their work for the device, by handle."""

    def create_queue(self, level: int = 0, *, is_confined: bool = False) -> Queue:
        """Creates a queue. The blocks of one with a higher `level` are placed first, those of its graphs included."""

    def create_function_queue(self, level: int = 0) -> Queue:
        """Creates a queue that is also ordered with the default stream, on which a function's libraries may launch."""

    def create_capturer(self) -> Capturer:
        """Only a GPU has one."""

    def count_unused_graphs(self) -> int: ...

    def destroy_unused_graphs(self) -> None:
        """Destroys the executables that have been dropped. As a module load does, it may wait for every kernel."""

    def create_graph(self, *, is_confined: bool = False) -> GraphBuilder: ...

    def load(self, binary: Binary) -> Module: ...

    def allocate(self, nbytes: int) -> int:
        """Returns the address of memory, aligned to 256 bytes, that any queue may use at once."""

    def free(self, address: int) -> None:
        """Frees memory that no queue still uses. It also works after `close`."""

    def read_while_locked(self, address: int, nbytes: int) -> memoryview:
        """Returns a copy of allocated memory, even while a load or a free holds the driver's lock. It is slow."""

    def pin(self, address: int, nbytes: int) -> None:
        """Makes whole pages of host memory reachable, at the same address, from every device of this kind."""

    def unpin(self, address: int) -> None: ...

    def array(
        self, address: int, shape: tuple[int, ...], dtype: np.dtype[Any], strides: tuple[int, ...] | None, owner: object
    ) -> Any:
        """A CuPy or NumPy view of device memory, which keeps `owner` alive."""

    def from_host(self, array: Any, library: str | None = None) -> Any:
        """A NumPy array as a tensor for "torch", or else as the device has it. A copy goes in the current stream."""
