"""The compiled form of a graph: its steps, checked against their kernels on one device, with no addresses yet."""

import asyncio
import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.data import BaseData
from aiogpu.arrays.interop import adopt
from aiogpu.arrays.pages import Pages
from aiogpu.base.arguments import ALIGNMENT, Access, check_dtype
from aiogpu.base.errors import ArgumentError, CompileError
from aiogpu.base.ordering import READ, READ_WRITE, WRITE
from aiogpu.base.values import show
from aiogpu.base.workers import all_of
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.flags import Mapped
from aiogpu.device.residency import Residency
from aiogpu.fusion.operations import Operation, Slot
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.signature import Parameter
from aiogpu.spec.binder import fit
from aiogpu.spec.graph import Graph, Port
from aiogpu.spec.launch_spec import Step


class CompiledGraph:
    """The slots and operations of graphs that run together. Ports that have the same name share a slot."""

    def __init__(self, devices: DeviceSet, *graphs: Graph) -> None:
        self._devices = devices
        self.ports: dict[str, Slot] = {}
        self._others: dict[int, Slot] = {}
        self._known: set[Port] = set()
        for graph in graphs:
            if not isinstance(graph, Graph):
                raise ArgumentError(f"expected a Graph, got {show(graph)}")
            for port in graph.ports.values():
                self._declare(port)
        self._holds = [graph.copy() for graph in graphs]  # These keep alive `Data` that the caller may free.
        self.programs = [[each for step in graph.steps for each in self._operations(step)] for graph in graphs]

    @property
    def slots(self) -> list[Slot]:
        return [*self.ports.values(), *self._others.values()]

    def ports_of(self, kind: str) -> dict[str, Slot]:
        return {name: slot for name, slot in self.ports.items() if slot.is_port(kind)}

    async def compile(self, device: Device) -> None:
        operations = [operation for program in self.programs for operation in program]
        kernels = {each.kernel.key: each.kernel for each in operations if each.step and each.step.spec.request}
        await device.open()
        await all_of([device.module_cache.load(kernel) for kernel in kernels.values()])
        for slot in self.slots:
            if slot.pages is not None:
                await self._devices.pinned.pin(slot.pages, device)
        for number, operation in enumerate(operations):
            with blaming(operation):
                await self._check(operation, device)
            if number % 64 == 63:
                await asyncio.sleep(0)
        for slot in self.slots:  # With no await, since a replay may be submitted at any time.
            slot.mode = 0
        for operation in operations:
            for slot, mode in operation.accesses():
                slot.mode |= mode

    def _declare(self, port: Port) -> None:
        known = self.ports.setdefault(port.name, Slot(port)).source
        assert isinstance(known, Port)
        if port.name.startswith("#") and known is not port:  # Buffers with no name are never the same.
            self._others[id(port)] = Slot(port)
        elif (known.kind, known.shape, known.dtype) != (port.kind, port.shape, port.dtype):
            raise ArgumentError(f"the handler's {port!r} differs from the workload's {known!r}")
        elif port.init is not None:
            if known.init is not None and known is not port and known.init.tobytes() != port.init.tobytes():
                raise ArgumentError(f"the handler and the workload give {port!r} different values of init")
            self.ports[port.name].source = port
        self._known.add(port)

    def _operations(self, step: Step) -> Iterator[Operation]:
        """Yields the copies of constants that a step needs, and then the step's own operation."""
        operation = Operation(step, [], [])
        for position, argument in enumerate(step.arguments):
            argument, mode = argument if type(argument) is Access else (argument, None)
            with blaming(operation):
                slot = self._slot(argument)
            if slot is not None:
                may_write = step.spec.work.may_write(position) if isinstance(step.spec.work, Kernel) else False
                slot.mode |= mode or (READ_WRITE if may_write else READ)
                # CuPy has no read-only arrays, so a function gets a fresh copy, unless it has promised only to read.
                if step.spec.request is None and mode is None and slot.is_constant and slot.nbytes:
                    copy = Slot(Port("buffer", "a copy", *slot.layout))
                    yield Operation(None, [copy, slot], [WRITE, READ])
                    self._others[id(copy)], slot, mode = copy, copy, READ
            operation.values.append(slot or argument)
            operation.modes.append(mode)
        yield operation

    def _slot(self, argument: Any) -> Slot | None:
        if id(argument) in self._others:
            return self._others[id(argument)]
        if isinstance(argument, Port) and argument.kind != "signal":
            if argument not in self._known:
                raise ArgumentError(f"{argument!r} is a port of another graph")
            return self.ports[argument.name]
        flag = argument if isinstance(argument, Mapped) else None
        source: Any = argument if flag is None else flag.state.array
        if isinstance(source, BaseData):
            (source := source.state).check_owner(self._devices.shared.task_graph)
        elif not isinstance(source, Port | np.ndarray) and (source := adopt(source)) is None:
            return None
        check_dtype(source.dtype)
        pages = self._devices.pinned.pages_of(source) if isinstance(source, np.ndarray) else None
        if pages is None and isinstance(source, np.ndarray) and Pages.under(source) is not None:
            what = "a pinned array" if flag is None else repr(flag)
            raise ArgumentError(f"{what} belongs to another scheduler, or to this one before it was closed")
        if pages is not None and isinstance(source, np.ndarray) and not source.flags.c_contiguous:
            raise ArgumentError("a pinned array in a graph must be contiguous")
        return self._others.setdefault(id(argument), Slot(source, pages, flag=flag))

    async def _check(self, operation: Operation, device: Device) -> None:
        if operation.step is not None and operation.step.spec.request is not None:
            loaded = device.module_cache.find(operation.kernel) or await device.module_cache.load(operation.kernel)
            operation.loaded_kernel = loaded.loaded_kernel(operation.step.spec.request, device.backend.limits)
            operation.loaded_kernel.signature.check_count(len(operation.values))
        for parameter in operation.parameters:
            operation.values[parameter.position] = self._fit(parameter, operation.values[parameter.position])
            operation.modes[parameter.position] = operation.modes[parameter.position] or parameter.mode
        for position, value in enumerate(operation.values):
            if type(value) is Slot:
                is_port = isinstance(value.source, Port)
                mode = operation.modes[position] = operation.modes[position] or (READ_WRITE if is_port else READ)
                if value.flag is not None or value.is_port("signal"):  # Flags order no steps, as they order no jobs.
                    value.is_signalled |= mode != READ
                    operation.modes[position] = READ
                elif mode != READ and value.is_constant and not isinstance(value.source, Residency):
                    raise written_constant(position)

    def _fit(self, parameter: Parameter, value: Any) -> Any:
        if type(fitted := fit(parameter, value)) is np.ndarray:
            return self._others.setdefault(id(fitted), Slot(fitted))
        return fitted


def written_constant(position: int) -> ArgumentError:
    return ArgumentError(
        f"it may write argument {position}, which is a constant; make the pointer const, wrap the array in read(), "
        "or use a buffer of the graph"
    )


@contextlib.contextmanager
def blaming(operation: Operation) -> Iterator[None]:
    """Prefixes an argument or compile error with the name of the step."""
    try:
        yield
    except (ArgumentError, CompileError) as error:
        raise type(error)(f"step {operation.label}: {error}") from error.__cause__


def lay_out(slots: Iterable[Slot]) -> tuple[dict[Slot, int], int]:
    """Returns the slots' offsets in one allocation, and the allocation's size."""
    offsets, size = {}, 0
    for slot in slots:
        offsets[slot] = size
        size += slot.nbytes + -slot.nbytes % ALIGNMENT
    return offsets, max(size, ALIGNMENT)


def initial_image(offsets: dict[Slot, int], size: int) -> NDArray[Any] | None:
    """Returns the initial bytes of an allocation from `lay_out`, or None for all zeros. Blocks if it is large."""
    image = None
    for slot, offset in offsets.items():
        if (initial := slot.initial) is not None:
            image = np.zeros(size, np.uint8) if image is None else image
            np.ndarray(initial.shape, initial.dtype, image, offset)[...] = initial
    return image
