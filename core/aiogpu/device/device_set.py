"""The devices of one scheduler."""

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiogpu.backends.interface import Backend
from aiogpu.device.allocator import Allocator
from aiogpu.device.captures import Captures
from aiogpu.device.device import Device, device_at
from aiogpu.device.driver import Hazard
from aiogpu.device.instances import HostFunctions
from aiogpu.device.pinned import PinnedMemory
from aiogpu.device.shared import Shared
from aiogpu.engine.task_graph import TaskGraph

_IDLE_BEFORE_FREEING = 2.0


class Settings(NamedTuple):
    """The checked options of a `Scheduler`."""

    compute_streams: int
    transfer_streams: int
    memory_limit: int | None
    pinned_limit: int
    max_pending: int | None
    batching: bool
    allocator: Allocator


class DeviceSet:
    """A scheduler's devices, with its pinned memory and the threads of its host functions."""

    def __init__(self, task_graph: TaskGraph, backends: Sequence[Backend], settings: Settings) -> None:
        shares_the_gil = not all(backend.is_gpu for backend in backends)
        self.shared = Shared(task_graph, batching=settings.batching, shares_the_gil=shares_the_gil)
        self.all: list[Device] = []
        self.pinned = PinnedMemory(self.all, settings.pinned_limit)
        for backend in backends:
            self.all.append(Device(self.shared, self.all, self.pinned, backend, settings.allocator, *settings[:3]))
        self.only = self.all[0] if len(self.all) == 1 else None
        self.roomiest = max(self.all, key=lambda device: device.memory.pool.limit)
        self.gpus = tuple({each.gpu: each for each in self.all if each.backend.is_gpu}.values())
        self.turns = itertools.count()  # the round-robin counter for choosing a device
        self.host_functions = HostFunctions()
        self.captures = Captures()

    def at(self, device: Any) -> Device | None:
        return None if device is None else device_at(self.all, device)

    def on(self, ordinal: int | None) -> Device:
        """Returns a device through which to call the driver about GPU `ordinal`, on that GPU if there is one."""
        return next((each for each in self.gpus if each.backend.ordinal == ordinal), (*self.gpus, *self.all)[0])

    async def trim(self) -> bool:
        """Frees the memory that has been idle for a while, and returns whether any is left."""
        self.captures.trim()
        for device in self.all:
            if not (device.avoids_long_kernels and device.gpu.long_kernels()):
                await device.memory.trim(_IDLE_BEFORE_FREEING)
        await self.pinned.trim(_IDLE_BEFORE_FREEING)
        return not self.pinned.is_empty or any(device.memory.pool.reserved for device in self.all)

    def close(self) -> None:
        """Waits for the threads and the devices, and frees everything. It blocks, and raises after a fault."""
        self.shared.compilers.stop()
        self.host_functions.close()
        for workers in (self.shared.copiers, self.shared.urgent_copiers, self.shared.reactor.helpers):
            workers.stop(wait=True)
        for device in self.all:
            device.drain()
        self.captures.close()
        with contextlib.ExitStack() as stack:
            for device in self.all:
                device.gpu.hazards.add(hazard := Hazard())
                stack.callback(device.gpu.hazards.discard, hazard)
            for device in self.all:
                device.close()
            self.pinned.close()
