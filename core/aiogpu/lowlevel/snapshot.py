"""Saving a scheduler's data, graphs and variables, and restoring them in another process.

A kernel that never ends may be running meanwhile, so saving loads, frees and launches nothing.
"""

import asyncio
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.pages import Pages
from aiogpu.backends.interface import Queue
from aiogpu.base.arguments import SMALL, with_padding
from aiogpu.base.errors import DataLostError
from aiogpu.base.ordering import READ
from aiogpu.device.device import Device
from aiogpu.device.residency import Residency
from aiogpu.engine.task import Task
from aiogpu.graphs.engines import DeviceRange
from aiogpu.graphs.replayable import Replayable
from aiogpu.kernels.kernel import Kernel
from aiogpu.local.data import Data
from aiogpu.local.plan import KernelPlan
from aiogpu.scheduler import Scheduler, internals_of
from aiogpu.spec.graph import Graph

_CHUNK = 4 << 20

Region = NDArray[Any] | DeviceRange  # `nbytes` of memory on the host or on a device, which a `MemoryReader` can read
Variables = Mapping[str, Mapping[str, bytes]]  # of one device, by `module_key` and name


class Snapshot:
    """The state of a scheduler on which nothing is making progress, less what the `begun` tasks may have written.

    `running` are any other kernels that are still on a device, such as a resident's.
    """

    def __init__(self, scheduler: Scheduler, begun: Collection[Task], running: Iterable[Kernel] = ()) -> None:
        executor, self._replays = internals_of(scheduler)
        self._devices = scheduler.devices
        self._torn = {data.whole for task in begun for data in _written(task)}
        # An unfinished small copy may be writing the small data of any started task.
        if not all(device.small_copy_stream.done() for device in self._devices):
            started = (task for task in executor.task_graph.live if task.started)
            self._torn |= {data.whole for task in started for data in _written(task) if data.nbytes <= SMALL}
        self._running = {kernel.module_key for kernel in (*running, *(it for task in begun for it in _kernels(task)))}

    def data(self, data: Data) -> Region | None:
        """Returns the value of `data`, or None for zeros. Raises `DataLostError` if it may be half written."""
        return self._value(data.state)

    def graph(self, graph: Graph) -> tuple[int, Region | None] | None:
        """Returns the device and memory of a graph, or None if it was never replayed. Raises as `data` does."""
        replayable = self._replays.known.get(graph)
        if replayable is None or replayable.arena is None or replayable.device is None:
            return None
        return replayable.device.index, self._value(replayable.arena)

    async def variables(self) -> tuple[Sequence[Variables], set[str]]:
        """Returns each device's variables, and the `module_key` of each source whose variables are lost.

        They are lost if a kernel of the source is running, or if one holds an address.
        """
        saved = [await device.module_cache.save_variables() for device in self._devices]
        lost = {key for each in saved for key, values in each.items() if values is None or key in self._running}
        return [{key: values or {} for key, values in each.items() if key not in lost} for each in saved], lost

    def _value(self, state: Residency) -> Region | None:
        source = state.source() if state.host is None else None
        if state in self._torn or (source and source[1].arrival is not None and not source[1].arrival.has_ended):
            raise DataLostError("unfinished work may have written a part of it")
        if source is None:
            return state.host
        device, copy = source
        return DeviceRange(device, copy.block.address, state.nbytes, copy.block)


def _written(task: Task) -> list[Residency]:
    pairs = zip(task.arguments, task.modes, strict=False)
    return [argument for argument, mode in pairs if isinstance(argument, Residency) and mode != READ]


def _kernels(task: Task) -> Sequence[Kernel]:
    """The kernels of a task, or at least those that may be stateful."""
    if isinstance(task.plan, Replayable):
        return task.plan.kernels
    return [task.plan.kernel] if isinstance(task.plan, KernelPlan) else []


class MemoryReader:
    """A reader of regions, which works even beside a kernel that never ends. Make one with `attach`.

    Its streams and pinned memory are made beforehand and used for nothing else, so a copy has nothing to wait for.
    """

    def __init__(self) -> None:
        self._routes: dict[Device, tuple[Queue, Pages]] = {}

    @classmethod
    async def attach(cls, scheduler: Scheduler) -> Self:
        reader = cls()
        for device in scheduler.devices:
            await device.open()
            await device.offload(reader._add, device)
        return reader

    def _add(self, device: Device) -> None:
        self._routes[device] = queue, pages = device.backend.create_queue(), Pages.allocate(_CHUNK)
        device.undo.extend((queue.close, pages.unpin))
        pages.pin(device.backend)
        # A stream's first use can block.
        list(self.chunks(DeviceRange(device, device.small_copy_stream.staging.mirror, 64, None)))

    def chunks(self, region: Region) -> Iterator[memoryview]:
        """Yields a region's bytes in chunks, blocking for each. A chunk may overwrite the last."""
        if not isinstance(region, DeviceRange):
            raw = np.ascontiguousarray(with_padding(region)).reshape(-1).view(np.uint8).data
            yield from (raw[start : start + _CHUNK] for start in range(0, len(raw), _CHUNK))
            return
        queue, pages = self._routes[region.device]
        for start in range(0, region.nbytes, _CHUNK):
            size = min(_CHUNK, region.nbytes - start)
            queue.copy(pages.address, region.address + start, size)
            queue.synchronize()
            yield memoryview(pages)[:size]


def restore_variables(device: Device, variables: Variables) -> None:
    """Keeps saved variables for sources that are not loaded yet. Each source gets its values when it is loaded."""
    device.module_cache.restore_variables(variables)


async def restore_graph(scheduler: Scheduler, graph: Graph, device: int, memory: NDArray[np.uint8] | None) -> None:
    """Compiles a graph that has not been replayed yet, and gives it the saved memory of an equal graph."""
    executor, replays = internals_of(scheduler)
    replayable = replays.known[graph] = Replayable(executor.devices, graph)
    replayable.device = scheduler.devices[device]
    replayable.compiling = executor.spawn(replayable.compile(replayable.device))
    await replayable.compiling
    assert replayable.arena is not None
    replayable.arena.replace(None if memory is None else await asyncio.to_thread(memory.copy))
