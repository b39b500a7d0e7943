"""What a scheduler keeps of a graph between replays.

The graph's ports and constants lie in one `Data`, the arena, so they are ordered and evicted like any other.
"""

import asyncio
from collections import defaultdict
from typing import Any

from aiogpu.arrays.interop import GpuArray
from aiogpu.backends.interface import GraphBuilder
from aiogpu.base.arguments import ALIGNMENT, layout
from aiogpu.base.cache import BoundedCache
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ_WRITE, WRITE, History
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.residency import Residency
from aiogpu.device.staging import STAGING_SIZE
from aiogpu.fusion.operations import Slot, is_function
from aiogpu.fusion.series import Series
from aiogpu.graphs import nodes
from aiogpu.graphs.compiled_graph import CompiledGraph, initial_image, lay_out
from aiogpu.kernels.cost import Cost
from aiogpu.kernels.kernel import Kernel
from aiogpu.spec.graph import Graph

_UNROLLED_NODES = 256  # A node costs a fifth of a launch, so a small graph is repeated within a larger one.
FEW_CALLS = 7  # More could fill the launch queue, and block whoever makes them.
_KEPT_EXECUTABLES = 8


class Replayable:
    """The state that a scheduler keeps for a graph between replays: its compiled form, arena and executables."""

    def __init__(self, devices: DeviceSet, graph: Graph) -> None:
        self.compiled_graph = compiled_graph = CompiledGraph(devices, graph)
        self._devices = devices
        self.version = graph.version
        self.inputs, self.outputs = compiled_graph.ports_of("input"), compiled_graph.ports_of("output")
        self.outside = [slot for slot in compiled_graph.slots if isinstance(slot.source, Residency | GpuArray)]
        if any(slot.is_port("signal") for slot in compiled_graph.slots):
            raise ArgumentError("the graph uses the signals of a resident, so it cannot be replayed")
        if any(isinstance(slot.source, GpuArray) and slot.source.strides for slot in self.outside):
            raise ArgumentError("a GPU array in a graph that is replayed must be contiguous")
        self.pinned: list[tuple[Any, Slot]] = [
            (slot.source, slot) for slot in compiled_graph.slots if slot.pages is not None and slot.flag is None
        ]
        # The kernels that are not known to be stateless.
        self.kernels = list({step.spec.work: None for step in graph.steps if isinstance(step.spec.work, Kernel)})
        self.flags = [slot.flag for slot in compiled_graph.slots if slot.flag is not None]
        self.functions = [step.spec.work for step in graph.steps if not isinstance(step.spec.work, Kernel)]
        ports = *self.inputs.values(), *self.outputs.values()
        needed = sum(slot.nbytes + ALIGNMENT for slot in ports)
        self.ports_fit_staging = needed <= STAGING_SIZE and len(ports) < FEW_CALLS
        self.history = History()
        self.mode = READ_WRITE if compiled_graph.ports_of("buffer") else WRITE
        self.is_open_ended = any(slot.pages is not None for slot in compiled_graph.slots)
        self.costs: defaultdict[int, Cost] = defaultdict(Cost)  # by the magnitude of `times`
        self.device: Device | None = None
        self.compiling: asyncio.Task[None] | None = None
        self.arena: Residency | None = None
        self.offsets: dict[Slot, int] = {}
        self.unroll = 1
        self.prints = False
        self.series: Series | None = None
        # Keyed by the repeats, whether it is a series and is confined, and the addresses of the arena and other arrays.
        self.executables = BoundedCache[tuple[int, ...], object](_KEPT_EXECUTABLES)

    @property
    def is_pure(self) -> bool:
        """Whether a replay is known to read only the graph's inputs and constants, and to write only its outputs."""
        has_side_effects = self.outside or self.kernels or self.functions or self.prints or self.is_open_ended
        return self.mode == WRITE and not has_side_effects

    @property
    def has_failed(self) -> bool:
        return self.compiling is not None and self.compiling.done() and self.arena is None

    async def compile(self, device: Device) -> None:
        compiled_graph = self.compiled_graph
        (operations,) = compiled_graph.programs
        await compiled_graph.compile(device)
        await nodes.wrap_fed_kernels(operations, device)
        if not any(map(is_function, operations)):
            self.unroll = max(_UNROLLED_NODES // max(len(operations), 1), 1)
        if not self.is_open_ended:  # The host may count on seeing the writes of each kernel as it ends.
            self.series = nodes.series_for(operations, device)
        self.prints = any(each.loaded_kernel is not None and each.loaded_kernel.prints for each in operations)
        outside = set(self.outside)
        self.offsets, size = lay_out(
            slot for slot in compiled_graph.slots if slot not in outside and slot.pages is None
        )
        arena = Residency(self._devices, layout(size, "uint8"))
        arena.host = await device.reactor.helpers.run(initial_image, self.offsets, size)
        self.arena = arena

    async def build(self, device: Device, key: tuple[int, ...]) -> None:
        repeats, is_series, is_confined, arena, *outside = key
        addresses = {slot: arena + offset for slot, offset in self.offsets.items()}
        addresses |= zip(self.outside, outside, strict=True)
        (operations,) = self.compiled_graph.programs

        def address(slot: Slot) -> int:
            return addresses.get(slot) or slot.address

        def fill(builder: GraphBuilder) -> None:
            if is_series and self.series is not None:
                return nodes.add_series(builder, self.series, operations, address, repeats)
            last: list[object] = []
            for _ in range(repeats):
                last = nodes.add(builder, device, operations, address, last)
            return None

        self.executables[key] = await nodes.build(device, operations, fill, is_job=True, is_confined=bool(is_confined))
