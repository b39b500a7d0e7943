"""What a deferred flow does with the tasks between two flushes: it plans them, or replays them as a graph."""

import math
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

from aiogpu.arguments import Access
from aiogpu.flow.heft import heft
from aiogpu.flow.logical import FlowTask, predecessors
from aiogpu.graphs.graph import MOST_STEPS, Graph
from aiogpu.kernels.kernel import Kernel

_UNMEASURED = 50e-6
_LINK_LATENCY, _LINK_SPEED = 100e-6, 25e9
_KEPT_EPOCHS = 16
_KEPT_COSTS = 4096
_GRAPH_OPTIONS = frozenset({"threads", "grid", "block", "shared_mem", "cooperative", "name"})


class Costs(dict[Hashable, float]):
    """The seconds that tasks have taken on each device of one scheduler."""

    def observe(self, task: FlowTask) -> None:
        elapsed, device = getattr(task.job, "elapsed", None), getattr(task.job, "device", None)
        if elapsed is not None and isinstance(device, int):
            if len(self) > _KEPT_COSTS:
                self.clear()
            key = _kind(task), device
            self[key] = (self.get(key, elapsed) + elapsed) / 2

    def of(self, task: FlowTask, devices: int) -> list[float]:
        """A device that has yet to run it is taken to be like the others."""
        kind, asked = _kind(task), task.options.get("device")
        known = {device: self[kind, device] for device in range(devices) if (kind, device) in self}
        usual = sum(known.values()) / len(known) if known else _UNMEASURED
        allowed = range(devices) if asked in (None, "host") else [int(asked)]
        return [known.get(device, usual) if device in allowed else math.inf for device in range(devices)]


costs_by_scheduler: weakref.WeakKeyDictionary[Any, Costs] = weakref.WeakKeyDictionary()


def _kind(task: FlowTask) -> Hashable:
    """Functions that are made afresh for each task still share their code."""
    work = task.work.key if isinstance(task.work, Kernel) else getattr(task.work, "__code__", None) or task.name
    return (
        work,
        str(task.options.get("threads") or task.options.get("grid")),
        *(data.nbytes for data, _ in task.accesses),
    )


def plan(tasks: list[FlowTask], costs: Costs, devices: int) -> list[tuple[FlowTask, int | None]]:
    """In the order in which to submit them, each with its device if there is a choice."""
    follows = [
        {earlier: _LINK_LATENCY + sum(data.nbytes for data in needed) / _LINK_SPEED for earlier, needed in each.items()}
        for each in predecessors(tasks)
    ]
    order, placed, _ = heft([costs.of(task, devices) for task in tasks], follows)
    return [(tasks[index], placed[index] if devices > 1 else None) for index in order]


class Epochs:
    """Recognises an epoch that has come before."""

    def __init__(self, room: float) -> None:
        self._room = room  # A graph needs all its data on one device at once.
        self._graphs: dict[Hashable, Graph | None] = {}
        self._last: tuple[list[FlowTask], Graph] | None = None

    def graph_for(self, tasks: list[FlowTask], *, will_repeat: bool = False) -> tuple[Graph, Any] | None:
        """With the device that its tasks ask for. None the first time, and for tasks that no graph can hold."""
        if self._last is not None and self._last[0] == tasks:
            return self._last[1], tasks[0].options.get("device")
        if len(tasks) > MOST_STEPS or not all(task.is_plain for task in tasks):
            return None
        devices = {task.options.get("device") for task in tasks}
        if len(devices) > 1 or any(task.options.keys() - _GRAPH_OPTIONS - {"device"} for task in tasks):
            return None
        key = tuple(map(_identity, tasks))
        if key not in self._graphs and not will_repeat:
            self._remember(key, None)
            return None
        if sum(data.nbytes for data in {data for task in tasks for data, _ in task.accesses}) > self._room:
            return None
        graph = self._graphs.get(key) or _as_graph(tasks)
        self._remember(key, graph)
        self._last = tasks, graph
        return graph, devices.pop()

    def _remember(self, key: Hashable, graph: Graph | None) -> None:
        self._graphs.pop(key, None)
        self._graphs[key] = graph
        if len(self._graphs) > _KEPT_EPOCHS:
            del self._graphs[next(iter(self._graphs))]

    def clear(self) -> None:
        self._graphs.clear()
        self._last = None


def _identity(task: FlowTask) -> Hashable:
    """Numbers go by their spelling, since 0.0 equals -0.0."""
    numbers = [value for value in task.values if not hasattr(value, "nbytes") or hasattr(value, "item")]
    return task.work.key, tuple(task.accesses), repr((numbers, task.options))


def _as_graph(tasks: Sequence[FlowTask]) -> Graph:
    graph = Graph()
    for task in tasks:
        options = {name: value for name, value in task.options.items() if name in _GRAPH_OPTIONS}
        graph.add(task.work, *with_modes(task), **options)
    return graph


def with_modes(task: FlowTask) -> list[Any]:
    """The arguments of a plain task, wrapped wherever its kernel's text would give another mode."""
    modes = {id(data._value): 0 for data, _ in task.accesses}
    for data, mode in task.accesses:
        modes[id(data._value)] |= mode
    return [
        Access(value, modes[id(value)])
        if id(value) in modes and (modes[id(value)] > 1) != task.work.may_write(n)
        else value
        for n, value in enumerate(task.values)
    ]
