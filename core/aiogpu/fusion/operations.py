"""Operations: steps whose kernels are loaded and whose arrays are slots, which have no addresses yet."""

import dataclasses
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.data import ArrayArgument
from aiogpu.arrays.interop import GpuArray
from aiogpu.arrays.pages import Pages
from aiogpu.base.arguments import Layout
from aiogpu.base.functions import identity
from aiogpu.base.ordering import READ, WRITE, History
from aiogpu.base.ranges import Ranges, Span
from aiogpu.device.flags import Mapped
from aiogpu.device.instances import Instance
from aiogpu.device.residency import Residency
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.loaded import LoadedKernel, LoadedProgram
from aiogpu.kernels.signature import Parameter
from aiogpu.spec.graph import Port
from aiogpu.spec.launch_spec import Step


@dataclasses.dataclass(eq=False)
class Slot(ArrayArgument):
    """An array that steps use. Each replay or resident gives it an address."""

    source: Port | Residency | GpuArray | NDArray[Any]
    pages: Pages | None = None  # if it is a flag or a pinned array, which steps use where it is
    mode: int = 0  # over all steps; until they are compiled, a guess
    flag: Mapped | None = None
    is_signalled: bool = False  # whether it is a flag that a step may write, which its `mode` does not show

    feeds_scalars = True

    def __post_init__(self) -> None:
        self.shape, self.dtype = self.source.shape, self.source.dtype
        self.start = self.source.start if isinstance(self.source, Residency) else 0
        self.nbytes = math.prod(self.shape) * self.dtype.itemsize

    def host_values(self) -> NDArray[Any] | None:
        return self.source if isinstance(self.source, np.ndarray) and self.pages is None else None

    @property
    def layout(self) -> Layout:
        return Layout(self.shape, self.dtype, self.nbytes)

    @property
    def address(self) -> int:
        """The address of a flag or a pinned array, that is, of a slot that has `pages`."""
        assert isinstance(self.source, np.ndarray)
        return int(self.source.ctypes.data)

    @property
    def subject(self) -> object:
        """The key under which steps' accesses conflict. Views of one pinned array share it, as they may overlap."""
        return id(self.source.base) if self.pages is not None and isinstance(self.source, np.ndarray) else self

    @property
    def initial(self) -> NDArray[Any] | None:
        return self.source if isinstance(self.source, np.ndarray) else getattr(self.source, "init", None)

    @property
    def is_constant(self) -> bool:
        return self.pages is None and not isinstance(self.source, Port)

    def is_port(self, *kinds: str) -> bool:
        return isinstance(self.source, Port) and self.source.kind in kinds


Addresses = Callable[[Slot], int]


@dataclasses.dataclass(eq=False)
class Operation:
    """A kernel launch, a function call or, with no `step`, a copy from `values[1]` to `values[0]`."""

    step: Step | None
    values: list[Any]  # slots, and arguments that are passed by value
    modes: list[int | None]  # None until it is known, where the author has not said
    loaded_kernel: LoadedKernel | None = None
    wrapper: LoadedProgram | None = None  # a generated kernel that reads the scalars which ports feed
    instance: Instance | None = None  # holds the state of the step's `Function`
    ended = False
    follows: set["Operation"] = dataclasses.field(default_factory=set)

    @property
    def label(self) -> str:
        return "a copy" if self.step is None else self.step.spec.label

    @property
    def kernel(self) -> Kernel:
        assert self.step is not None and self.step.spec.kernel is not None
        return self.step.spec.kernel

    @property
    def parameters(self) -> Sequence[Parameter]:
        return () if self.loaded_kernel is None else self.loaded_kernel.signature.parameters

    @property
    def is_fed(self) -> bool:
        return any(not each.is_pointer and type(self.values[each.position]) is Slot for each in self.parameters)

    def accesses(self) -> Iterator[tuple[Slot, int]]:
        return (
            (value, mode or READ) for value, mode in zip(self.values, self.modes, strict=True) if type(value) is Slot
        )

    def follow(self, earlier: "Operation", needs_output: int) -> None:
        self.follows.add(earlier)


def is_function(operation: Operation) -> bool:
    return operation.step is not None and operation.loaded_kernel is None


def loaded_kernel_of(operation: Operation) -> LoadedKernel:
    assert operation.loaded_kernel is not None
    return operation.loaded_kernel


def order(operations: Iterable[Operation]) -> None:
    """Sets each operation's `follows` to its predecessors: the earlier operations that it conflicts with."""
    histories: dict[object, History] = {}
    ranges: dict[Residency, Ranges] = {}
    for operation in operations:
        operation.follows.clear()
        accesses = [(slot.subject, mode) for slot, mode in operation.accesses()]
        for slot, _ in operation.accesses():
            if isinstance(data := slot.source, Residency) and slot not in histories:
                whole = ranges.setdefault(data.whole, Ranges(data.whole.nbytes))
                histories[slot] = Span(whole, data.start, data.start + data.nbytes)
        if operation.loaded_kernel is not None and operation.loaded_kernel.loaded.program.traits.has_mutable_globals:
            accesses.append((operation.kernel.module_key, WRITE))
        if operation.step is not None and operation.step.spec.request is None:  # Calls of one function may share state.
            accesses.append((id(identity(operation.step.spec.work)), WRITE))
        for subject, mode in accesses:
            histories.setdefault(subject, History()).record(operation, mode)
