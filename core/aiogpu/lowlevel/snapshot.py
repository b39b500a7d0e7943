"""Saving a scheduler's data, graphs and variables, and restoring them in another process.

A kernel that never ends may be running meanwhile, so saving loads, frees and launches nothing.
"""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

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
from aiogpu.lowlevel.memory_reader import Region
from aiogpu.scheduler import Scheduler, internals_of
from aiogpu.spec.graph import Graph

Variables = Mapping[str, Mapping[str, bytes]]  # of one device, by `module_key` and name


class Snapshot:
    """The state of a scheduler on which nothing is making progress, less what the `begun` tasks may have written.

    `running` are any other kernels that are still on a device, such as a resident's.
    """

    def __init__(self, scheduler: Scheduler, begun: Collection[Task], running: Iterable[Kernel] = ()) -> None:
        executor, self._replays = internals_of(scheduler)
        self._devices = scheduler.devices
        self._torn = {data.whole for task in begun for data in _written(task)}
        self._unfilled: dict[int, Region | None] = {}  # by address, the values of blocks that have yet to be filled
        for stream in executor.devices.shared.busy_streams:
            for submission in stream.submissions:
                if not submission.has_ended:
                    self._unfilled |= {address: None for address, _ in submission.unfilled}
                    self._unfilled |= submission.initial_values or {}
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

        They are lost if a kernel of the source is running, if one holds an address, or if the driver is blocked.
        """
        saved = await asyncio.gather(*(device.module_cache.save_variables() for device in self._devices))
        lost = {key for each in saved for key, values in each.items() if values is None or key in self._running}
        return [{key: values or {} for key, values in each.items() if key not in lost} for each in saved], lost

    def _value(self, state: Residency) -> Region | None:
        if state in self._torn:
            raise DataLostError("unfinished work may have written a part of it")
        if state.host is not None or (source := state.source()) is None:
            return state.host
        device, block = source[0], source[1].block
        return self._unfilled.get(block.address, DeviceRange(device, block.address, state.nbytes, block))


def _written(task: Task) -> list[Residency]:
    pairs = zip(task.arguments, task.modes, strict=False)
    return [argument for argument, mode in pairs if isinstance(argument, Residency) and mode != READ]


def _kernels(task: Task) -> Sequence[Kernel]:
    """The kernels of a task, or at least those that may be stateful."""
    if isinstance(task.plan, Replayable):
        return task.plan.kernels
    return [task.plan.kernel] if isinstance(task.plan, KernelPlan) else []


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
