"""Translation of operations into the nodes of a CUDA graph, or of the CPU device's equivalent."""

import asyncio
import contextlib
import functools
import itertools
import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from aiogpu.backends.interface import GraphBuilder
from aiogpu.base import pytorch
from aiogpu.base.errors import ArgumentError, CompileError
from aiogpu.base.functions import Function, check_returned, library_of
from aiogpu.base.libraries import imported
from aiogpu.device.device import Device
from aiogpu.device.function_streams import using_stream
from aiogpu.device.instances import Instance
from aiogpu.fusion.codegen import FusedUnit, row
from aiogpu.fusion.operations import Addresses, Operation, Slot, is_function, loaded_kernel_of, order
from aiogpu.fusion.series import Series, series_of
from aiogpu.graphs.compiled_graph import blaming
from aiogpu.local.function import set_up
from aiogpu.local.python_call import presented

_MOST_UNUSED = 64  # graphs that may wait for an idle device to be destroyed


async def wrap_fed_kernels(operations: Iterable[Operation], device: Device) -> None:
    """Compiles a wrapper that reads the port for each kernel that takes one as a scalar: node arguments are fixed."""
    await asyncio.gather(*(_wrap(operation, device) for operation in operations if operation.is_fed))


async def _wrap(operation: Operation, device: Device) -> None:
    assert operation.loaded_kernel is not None
    with blaming(operation):
        if operation.loaded_kernel.loaded.program.traits.has_mutable_globals:
            raise ArgumentError("a kernel with __device__ variables cannot take a port as a scalar; pass a pointer")
        if (prebuilt := operation.kernel.prebuilt) is not None:
            raise ArgumentError(f"{prebuilt.kind} cannot take a port as a scalar; pass a pointer")
        fused_unit, threads = FusedUnit([operation]), math.prod(operation.loaded_kernel.geometry.block)
        try:
            program = await fused_unit.compile(
                device, f"aiogpu::once<{fused_unit.size}, {threads}", [fused_unit.step(operation)]
            )
        except CompileError as error:
            raise CompileError(f"it cannot take a port as a scalar; pass a pointer:\n{error}") from None
        operation.wrapper = await fused_unit.install(device, program)


async def build(
    device: Device,
    operations: Sequence[Operation],
    fill: Callable[[GraphBuilder], object],
    *,
    is_job: bool = False,
    is_confined: bool = False,
) -> object:
    """Returns the executable of a graph whose nodes `fill` adds. With `is_job`, it runs in order with other jobs."""

    def build_now() -> object:
        # Beside a kernel that never ends, this would hold the driver's lock for good, and no data could be saved.
        if must_destroy or not (device.gpu.long_submissions() or device.persistent_launches):
            device.backend.destroy_unused_graphs()
        with contextlib.closing(device.backend.create_graph(is_confined=is_confined)) as builder:
            fill(builder)
            return builder.finish()

    instances: dict[Function, Instance] = {}
    for operation in filter(is_function, operations):
        work = operation.step and operation.step.spec.work
        if isinstance(work, Function):
            # The graph may share a function's state with direct calls only if it never runs beside one.
            shared = device.functions.of(work).all[0] if is_job and work.instances == 1 else None
            operation.instance = instances.setdefault(work, operation.instance or shared or Instance())
            await set_up(work, device, operation.instance)
    # A function step may load modules, and its graph keeps a memory pool, so dropped ones must not pile up.
    must_destroy = any(map(is_function, operations)) or device.backend.count_unused_graphs() >= _MOST_UNUSED
    if must_destroy or device.avoids_long_kernels:
        await device.wait_until_idle()
    return await device.offload(build_now)


def add(
    builder: GraphBuilder, device: Device, operations: Sequence[Operation], address: Addresses, after: list[object]
) -> list[object]:
    """Adds a node for each operation, downstream of the nodes `after`. Returns the nodes that have no successor."""
    order(operations)
    nodes: dict[Operation, object] = {}
    for operation in operations:
        with blaming(operation):
            nodes[operation] = _add(
                builder, device, operation, address, [nodes[each] for each in operation.follows] or after
            )
    followed = set().union(*(operation.follows for operation in operations))
    return [node for operation, node in nodes.items() if operation not in followed] or after


def series_for(operations: Sequence[Operation], device: Device) -> Series | None:
    """Returns a series for the operations if they are a chain of one-block kernels, or else None.

    For larger grids, a grid-wide barrier is no faster than a dependency between nodes.
    """
    if not operations or any(
        each.loaded_kernel is None or each.loaded_kernel.blocks != 1 or each.is_fed for each in operations
    ):
        return None
    order(operations)
    if not all(earlier in later.follows for earlier, later in itertools.pairwise(operations)):
        return None
    return series_of(device, {loaded_kernel_of(each): each.kernel for each in operations})


def add_series(
    builder: GraphBuilder, series: Series, operations: Sequence[Operation], address: Addresses, repeats: int
) -> None:
    loaded_kernels, arguments = list(map(loaded_kernel_of, operations)), [_packed(each, address) for each in operations]
    last: list[object] = []
    for launch in series.launches(loaded_kernels * repeats, arguments * repeats):
        last = [builder.launch(*launch, last)]


def _add(
    builder: GraphBuilder, device: Device, operation: Operation, address: Addresses, after: list[object]
) -> object:
    loaded_kernel, values = operation.loaded_kernel, operation.values
    if operation.step is None:
        return builder.copy(address(values[0]), address(values[1]), values[0].nbytes, after)
    if loaded_kernel is None:
        return _add_function(builder, device, operation, address, after)
    if not loaded_kernel.blocks:
        return builder.join(after)
    if operation.wrapper is not None:
        return builder.launch(operation.wrapper.entries.plain, loaded_kernel.geometry, row(operation, address), after)
    return builder.launch(loaded_kernel.entries.plain, loaded_kernel.geometry, _packed(operation, address), after)


def _packed(operation: Operation, address: Addresses) -> bytes:
    values = (address(value) if type(value) is Slot else value for value in operation.values)
    return loaded_kernel_of(operation).signature.pack(*values)


def _add_function(
    builder: GraphBuilder, device: Device, operation: Operation, address: Addresses, after: list[object]
) -> object:
    assert operation.step is not None
    work = operation.step.spec.work
    slots = [value.source for value in operation.values if type(value) is Slot]
    addresses = [address(value) for value in operation.values if type(value) is Slot]
    arrays = [
        device.backend.array(at, each.shape, each.dtype, None, None) for each, at in zip(slots, addresses, strict=True)
    ]
    body = work if operation.instance is None else operation.instance.bind(work)
    plain = [None if type(value) is Slot else value for value in operation.values]
    call = functools.partial(_call_step, operation, device.backend.is_gpu, body, plain)
    try:
        return builder.call(call, arrays, after, rehearse=isinstance(work, Function) and work.capture)
    except ArgumentError as error:
        raise ArgumentError(f"the function cannot be captured in a graph: {error}") from error.__cause__


def _call_step(
    operation: Operation, is_gpu: bool, body: Callable[..., Any], plain: list[Any], arrays: Sequence[Any]
) -> None:
    """Calls a step's function on `arrays` for its slots. `plain` has its other arguments."""
    assert operation.step is not None
    spec, given = operation.step.spec, iter(arrays)
    values = [
        presented(next(given), None, mode or 0, library_of(spec.work)) if type(value) is Slot else other
        for value, mode, other in zip(operation.values, operation.modes, plain, strict=True)
    ]
    with (
        pytorch.no_grad(),
        using_stream(imported("cupy").cuda.get_current_stream()) if is_gpu else contextlib.nullcontext(),
    ):
        check_returned(body(*values), "it")
