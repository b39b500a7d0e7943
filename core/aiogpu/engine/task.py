"""The base class of tasks, their states, and the protocols through which they reach what is around them."""

import asyncio
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Final, Literal, Protocol

from aiogpu.base.ordering import Regions
from aiogpu.base.state import CHAINABLE, ENDED, STARTED, WAITING, State
from aiogpu.engine.failures import Failure
from aiogpu.engine.reactor import Reactor
from aiogpu.engine.wait_queue import WaitList

BELOW_ALL: Final = -(2**63)  # the priority of a task that must raise that of no predecessor


class Recipient(Protocol):
    """The receiver of a task's outcome: a `Job`, or something lighter.

    An error counts as seen once it is set, unless the recipient has a true `holds_errors`, and calls `see_failure`.
    """

    def done(self) -> bool: ...

    def set_result(self, result: Any, /) -> None: ...

    def set_exception(self, error: Exception, /) -> None: ...


class Resource(Protocol):
    """What a task holds until it ends: an `Operand`."""

    nbytes: int
    was_changed: Callable[[], bool] | None

    @property
    def blocks_successors(self) -> bool: ...

    def changed_error(self, borrower: str) -> Exception: ...

    def note_failure(self, task: "Task") -> None: ...

    def release(self) -> None: ...


class Lender(Protocol):
    """The manager of the device memory that a task has reserved."""

    def release_task(self, task: "Task") -> None: ...


class Owner(Protocol):
    """The `TaskGraph`, as far as a task, its job and its operands need it."""

    reactor: Reactor
    regions: Regions
    ordered: "weakref.WeakSet[Task]"
    entered: int

    def promote(self, first: "Task", priority: int) -> None: ...

    def resume(self, task: "Task") -> None: ...

    def release(self, task: "Task") -> None: ...

    def end(self, task: "Task", result: object) -> None: ...

    def cancel(self, task: "Task") -> None: ...

    def fail_later(self, task: "Task", error: Exception) -> None: ...

    def join(self, tasks: Iterable["Task"]) -> asyncio.Future[None]: ...


class Task:
    """One piece of work, as a node in the task graph.

    A task that fails before it starts stays in the graph, empty, so that its successors still wait for its
    predecessors.
    """

    __slots__ = (
        "__weakref__",
        "arguments",
        "batch_key",
        "dependents",
        "device",
        "error",
        "failures",
        "follows_hidden_writes",
        "memory",
        "modes",
        "name",
        "number",
        "operands",
        "plan",
        "predecessors",
        "priority",
        "recipient",
        "state",
        "submission",
        "successors",
        "task_graph",
        "timeout",
        "wait_list",
        "waiting",
    )

    jobs = 1  # how many jobs it counts as, in limits and statistics
    obeys_barriers: ClassVar[bool] = True
    is_join: ClassVar[bool] = False
    number: int  # in order of submission
    part: "Task | None" = None  # a later task that does some of its work

    def __init__(
        self,
        task_graph: Owner,
        recipient: Recipient | None,
        plan: Any = None,
        arguments: Sequence[Any] = (),
        modes: Sequence[int] = (),
        device: Any = None,
        name: str | None = None,
        batch_key: object = None,
    ) -> None:
        self.task_graph = task_graph
        self.recipient = recipient
        self.state: State = WAITING
        self.plan = plan  # what to run; each kind of task has its own kind
        self.arguments = arguments
        self.modes = modes
        self.operands: Sequence[Resource] | None = None  # the arguments that are neither numbers nor `Data`
        self.batch_key = batch_key  # its plan, while it is plain and no option or predecessor sets it apart
        self.name = name
        self.priority = 0
        self.follows_hidden_writes = False  # whether `after=` names work that may write its arrays unseen
        self.timeout: float | None = None
        self.waiting = 0  # how many predecessors have yet to release it
        self.predecessors: list[Task] | None = None  # all its predecessors
        self.successors: list[Task] | None = None  # the tasks that wait for it
        self.dependents: list[Task] | None = None  # the tasks that fail if it does
        self.wait_list: WaitList[Any] | None = None
        self.error: Exception | None = None
        self.failures: list[Failure] | None = None  # its own, and then others that have made its outputs wrong
        # The executor sets these. The task graph does not know what a device is.
        self.device = device
        self.submission: Any = None
        self.memory: Lender | None = None

    @property
    def started(self) -> bool:
        return STARTED <= self.state <= ENDED

    @property
    def is_active(self) -> bool:
        """Whether a device or a thread may be using its memory."""
        return WAITING < self.state < ENDED

    @property
    def ended(self) -> bool:
        return self.state >= ENDED

    @property
    def label(self) -> str:
        return self.name or "job"

    @property
    def callers(self) -> int:
        """The number of jobs that a trace shows for this task."""
        return self.jobs

    @property
    def place(self) -> int | Literal["host"] | None:
        return None if self.device is None else int(self.device.index)

    @property
    def elapsed(self) -> float | None:
        return self.submission and self.submission.elapsed  # type: ignore[no-any-return]

    @property
    def promised(self) -> Any:
        """Its result if that is known before it runs, as kept `Data` that it is to write. Otherwise None."""
        return None

    @property
    def talks_to_the_host(self) -> bool:
        """Whether the caller may write its arrays on purpose while it runs."""
        return False

    def follow(self, earlier: "Task", needs_output: int) -> None:
        """Makes `earlier` a predecessor. If `needs_output`, this task fails when that one does.

        `needs_output` is `READ` for a data dependency, and True for an order that was asked for.
        """
        if earlier.failures:
            if needs_output:
                self.inherit(earlier.failures)
            if earlier.ended:
                return
        # A task that is already in the graph may be one that the join follows, which would make a cycle. An urgent
        # task must be sent at once, and a join would hold it on the host.
        if earlier.is_join and (hasattr(self, "number") or self.priority > 0):
            for member in expand_joins([earlier]):
                if member is not self and not member.ended:
                    self.follow(member, needs_output)
            return
        if self.predecessors is None:
            self.predecessors, self.batch_key = [earlier], None
        else:
            self.predecessors.append(earlier)
        if earlier.state < CHAINABLE:
            self.wait_for(earlier)
        if needs_output:
            if needs_output is True and earlier.jobs:
                self.task_graph.ordered.add(self)
            if earlier.dependents is None:
                earlier.dependents = [self]
            else:
                earlier.dependents.append(self)
        if earlier.priority < self.priority:
            self.task_graph.promote(earlier, self.priority)

    def inherit(self, failures: Sequence[Failure]) -> None:
        """Fails this task in the next turn if the caller had yet to see one of `failures` when it was submitted."""
        for failure in failures:
            if getattr(self, "number", self.task_graph.entered + 1) <= failure.seen_at:
                self.task_graph.fail_later(self, failure.error())

    def see_failure(self, *, with_dependents: bool = False) -> None:
        """Marks its failure as seen. `with_dependents` includes the jobs that it failed, as for a `map` or a flow."""
        if self.failures:
            own = self.failures[0]
            (own.origin.dependents if with_dependents else own).see()

    def wait_for(self, earlier: "Task") -> None:
        self.waiting += 1
        if earlier.successors is None:
            earlier.successors = [self]
        else:
            earlier.successors.append(self)

    def unfollow(self, earlier: "Task") -> None:
        """Undoes one `follow` that needed no output, of a task that has not started."""
        assert self.predecessors is not None and earlier.successors is not None
        self.predecessors.remove(earlier)
        earlier.successors.remove(self)
        self.waiting -= 1
        if not self.waiting:
            self.task_graph.resume(self)

    def wait_for_predecessors(self) -> bool:
        """Waits for the end of predecessors that released it when they were sent. False if none is left."""
        for predecessor in self.predecessors or ():
            if not predecessor.ended:
                self.wait_for(predecessor)
        return self.waiting > 0

    def release_successors(self) -> None:
        """Lets successors be sent behind a task that has started, unless it or an operand blocks them."""
        if self.state is STARTED and not self.blocks_successors():
            self.state = CHAINABLE
            if self.successors is not None:
                self.task_graph.release(self)

    def blocks_successors(self) -> bool:
        """Whether successors may be sent only after it has ended, as when it may yet time out."""
        return self.timeout is not None or any(operand.blocks_successors for operand in self.operands or ())

    def advance(self) -> None:
        """Called when no predecessor holds it back, and again whenever it returns to the ready queue."""
        raise NotImplementedError

    def complete(self) -> None:
        """Called when its submission has completed."""
        self.task_graph.end(self, None)

    def forget(self) -> None:
        """Called when it has ended. A history or a job can keep it for long, so it must keep nothing large."""

    def trust_the_caller(self) -> None:
        """Called when the caller's stream is about to wait for it, so that later writes in that stream are in order."""

    def withdraw(self) -> None:
        """Called when it has failed before it started."""

    def stop(self) -> bool:
        """Keeps it from starting, so that it can be failed with no effect. Returns False if it has started."""
        return not self.started

    def give_up(self) -> None:
        """Called when it is cancelled, or a successor has failed. A task that exists only to wait can stop."""

    def forget_cost(self) -> None:
        """Called when its submission took far longer than expected, and it may be the cause."""


def expand_joins(tasks: Sequence[Task]) -> Iterator[Task]:
    """Yields these tasks, with each join replaced by its predecessors."""
    unvisited = [*reversed(tasks)]
    while unvisited:
        if (task := unvisited.pop()).is_join:
            unvisited += reversed(task.predecessors or ())
        else:
            yield task
