"""The task that joins others, so that many successors need not each follow them all."""

from collections.abc import Iterable, Iterator

from aiogpu.engine.task import BELOW_ALL, Owner, Recipient, Task


class Join(Task):
    """A task that does nothing, and ends when its predecessors have.

    It does not fail with them. Each failure goes straight to its dependents, as if they had followed the failed task.
    """

    __slots__ = ("has_failed_input",)
    jobs = 0
    obeys_barriers = False
    is_join = True

    def __init__(self, task_graph: Owner, recipient: Recipient | None) -> None:
        super().__init__(task_graph, recipient)
        self.priority = BELOW_ALL
        self.has_failed_input = False  # If so, a new dependent would not learn of that failure.

    def advance(self) -> None:
        if not self.wait_for_predecessors():
            self.task_graph.end(self, None)


def propagate_through_joins(dependents: Iterable[Task]) -> Iterator[Task]:
    """Yields the dependents of a failed task. A join among them is marked, and replaced by its own dependents."""
    for dependent in dependents:
        if type(dependent) is Join:
            dependent.has_failed_input = True
            yield from dependent.dependents or ()
        else:
            yield dependent
