"""Detection of repeated task sequences, so that they can be replayed as graphs."""

import functools
from collections.abc import Callable, Hashable

from aiogpu.base.cache import BoundedCache
from aiogpu.flow.task import IMMUTABLE, Task
from aiogpu.spec.graph import Graph
from aiogpu.spec.launch_spec import Step

_KEPT = 128


class Epochs:
    """An LRU cache of graphs, keyed by the sequence of tasks that each runs."""

    def __init__(self, room: Callable[[], int], step_of: Callable[[Task], Step]) -> None:
        self._find_room = room
        self._step_of = step_of
        self._graphs = BoundedCache[Hashable, Graph | None](_KEPT)
        self._by_first = BoundedCache[Task, tuple[list[Task], Graph]](_KEPT)  # for when the very same tasks come again

    @functools.cached_property
    def _room(self) -> int:
        """The most bytes of a graph, which needs all its data on one device at once."""
        return self._find_room()

    def graph_for(self, tasks: list[Task], *, will_repeat: bool) -> Graph | None:
        """Returns the tasks' graph. None if no graph can hold them, or if they are new and not `will_repeat`."""
        if (known := self._by_first.get(tasks[0])) is not None and known[0] == tasks:
            return known[1]
        if not _fit_a_graph(tasks):
            return None
        key = tuple(map(_identity, tasks))
        is_worth_it = will_repeat or key in self._graphs
        graph = self._graphs.get(key) or (self._build(tasks) if is_worth_it else None)
        self._graphs[key] = graph
        if graph is not None:
            self._by_first[tasks[0]] = tasks, graph
        return graph

    def _build(self, tasks: list[Task]) -> Graph | None:
        if sum(data.nbytes for data in {data for task in tasks for data, _ in task.accesses}) > self._room:
            return None
        graph = Graph()
        for task in tasks:
            graph.append(self._step_of(task))
        return graph

    def clear(self) -> None:
        self._graphs.clear()
        self._by_first.clear()


def _fit_a_graph(tasks: list[Task]) -> bool:
    device = tasks[0].spec.device
    return all(
        task.is_plain and not task.spec.priority and task.spec.timeout is None and task.spec.device == device
        for task in tasks
    )


def _identity(task: Task) -> Hashable:
    """Returns a task's cache key. Numbers are compared by `repr`, since 0.0 equals -0.0."""
    spec, numbers = task.spec, [value if isinstance(value, IMMUTABLE) else ... for value in task.arguments]
    return spec.work.key, spec.request, spec.name, spec.device, tuple(task.accesses), repr(numbers)
