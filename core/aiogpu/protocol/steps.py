"""Conversion of steps and graphs to their wire form, for a client and for a server's app."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.data import BaseData, as_array
from aiogpu.arrays.interop import is_array
from aiogpu.base.arguments import Access
from aiogpu.base.errors import ArgumentError
from aiogpu.base.functions import Function
from aiogpu.base.ordering import READ, READ_WRITE, WRITE
from aiogpu.base.values import gather, show
from aiogpu.kernels.geometry import Request
from aiogpu.kernels.kernel import Kernel
from aiogpu.protocol import bodies
from aiogpu.protocol.arrays import Attachment, pack, spell
from aiogpu.protocol.bodies import Array
from aiogpu.protocol.values import pack_value
from aiogpu.spec.graph import SIGNALS, Graph, Port
from aiogpu.spec.launch_spec import Step

ACCESSES: dict[int, Any] = {READ: "read", WRITE: "write", READ_WRITE: "rw"}


def function_name(work: Any) -> str:
    if not isinstance(work, str | Function):
        raise ArgumentError(f"a server runs a Kernel, or one of its operator's functions by name, got {show(work)}")
    return work if isinstance(work, str) else work.name


def shape_of(request: Request | None) -> tuple[Any, ...]:
    """Returns the threads, grid, block, shared_mem and cooperative fields of a `bodies.Job`."""
    if request is None:
        return None, None, None, 0, False
    return *(size and (size[0] if size[1:] == (1, 1) else size) for size in request[:3]), *request[3:]


def to_argument(packed: Any) -> Any:
    """Returns the argument on the wire for a value that `pack_value` has made."""
    return packed if isinstance(packed, int | float | str | None) else Array(object=packed)


def refuse_value(value: Any) -> Any:
    raise ArgumentError(
        "a function on a server takes arrays, numbers, strings, bytes and None, "
        f"and lists, plain tuples and dictionaries of those, got {show(value)}"
    )


def on_host(values: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    if not isinstance(array := as_array(values, dtype), np.ndarray):
        raise ArgumentError("an array on a GPU of this machine cannot be sent; copy it to the host first")
    return array


@dataclasses.dataclass
class GraphEncoder:
    """The encoder of one graph. `kernels` has the id or the source of each, and large arrays go to `attachments`."""

    graph: Graph
    kernels: Mapping[Kernel, str | bodies.Source]
    encode_data: Callable[[BaseData], Array]
    attachments: list[Attachment] = dataclasses.field(default_factory=list)

    def encode(self, graph: Graph) -> tuple[Any, Any, Any, Any]:
        """Returns the fields of a `bodies.Steps`, for the graph or its handler."""
        steps = tuple(self._step(graph, step) for step in graph.steps)
        inputs, outputs, buffers = (
            {name: self._port(port) for name, port in graph.ports_of(kind).items()}
            for kind in ("input", "output", "buffer")
        )
        return steps, inputs, outputs, buffers

    def _step(self, graph: Graph, step: Step) -> bodies.Job:
        work = (
            (self.kernels[step.spec.work], None)
            if isinstance(step.spec.work, Kernel)
            else (None, function_name(step.spec.work))
        )
        job = bodies.Job(
            tuple(self._argument(graph, each, work[1] is None) for each in step.arguments),
            (),
            *work,
            *shape_of(step.spec.request),
        )
        job.name = step.spec.label
        return job

    def _port(self, port: Port) -> bodies.Port:
        return bodies.Port(
            port.shape, spell(port.dtype), None if port.init is None else pack(port.init, self.attachments)
        )

    def _argument(self, graph: Graph, argument: Any, is_kernel: bool) -> Any:
        if type(argument) is Access:
            if type(array := self._argument(graph, argument.target, is_kernel)) is Array and array.object is None:
                array.access = ACCESSES[argument.mode]
            return array
        if type(argument) is Port:
            if argument not in (*SIGNALS, graph.ports.get(argument.name), self.graph.ports.get(argument.name)):
                raise ArgumentError(f"{argument!r} belongs to another graph")
            return Array(port="$" * (argument.kind == "signal") + argument.name)
        if isinstance(argument, BaseData):
            return self.encode_data(argument)
        if isinstance(argument, np.void | complex | np.complexfloating):
            return pack(gather(argument), self.attachments)
        if is_array(argument):
            return pack(on_host(argument), self.attachments)
        if is_kernel and isinstance(argument, list | tuple):
            return pack_value([*argument], _refuse_nested)
        return to_argument(pack_value(argument, _refuse_nested, is_exact=not is_kernel))


def _refuse_nested(value: Any) -> Any:
    if is_array(value) or isinstance(value, BaseData | Port):
        raise ArgumentError(f"on a server, a step takes no array inside a container, got {show(value)}")
    return refuse_value(value)
