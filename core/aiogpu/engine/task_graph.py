"""The task graph, and what happens to the other tasks when one is sent, ends or fails."""

import asyncio
import bisect
import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Awaitable, Callable, Iterable, Iterator
from time import perf_counter as clock
from typing import Any

from aiogpu.base.errors import ClosedError, DependencyError, DeviceFaultError, Error
from aiogpu.base.ordering import Regions
from aiogpu.base.state import ENDED, SKIPPED, STARTED, WAITING
from aiogpu.base.workers import deliverable, release_frames
from aiogpu.engine.failures import Cancelled, Failure, failure_for, new_failure, source_of
from aiogpu.engine.join import Join, propagate_through_joins
from aiogpu.engine.reactor import Reactor
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.wait_queue import WaitList

_MOST_ADVANCED = 256  # ready tasks, after which those that wait for a stream get theirs
_BETWEEN_CLOCKS = 16  # ready tasks that advance before the time is first looked at
_MOST_FAILURES = 4  # that one task passes on. With no limit, a chain of bad jobs would take quadratic time.


class TaskGraph:
    """The tasks that have not ended, with the queue of those that are ready and the counts of jobs."""

    def __init__(self, reactor: Reactor) -> None:
        self.reactor = reactor
        self.regions = Regions()  # the histories of the caller's arrays
        self.live: dict[Task, None] = {}  # in order of submission
        self.ready: deque[Task] = deque()  # The urgent ones come first. Host threads append to it too.
        self.pending_failures: deque[tuple[Task, Exception]] = deque()  # to be failed before any ready task advances
        self.barrier: Task | None = None  # the latest
        self.gates: list[Task] = []  # which every new task must follow
        self.ordered: weakref.WeakSet[Task] = weakref.WeakSet()  # tasks with `after=`: even a seen failure fails them
        self.awaited_results: dict[object, Any] = {}  # by consumer: the task that waits for its pending arguments
        # By task: what may take its result first. If that returns True, it ends the task later, with another result.
        self.conversions: dict[Task, Callable[[object], bool]] = {}
        self.entered = 0
        self.submitted = self.done = self.failed = self.cancelled = 0
        self._wake = reactor.wake
        self._waiting_for: dict[asyncio.Future[Any], WaitList[Task]] = {}
        self._on_promotion: dict[Task | None, Callable[[], None]] = {}

    @property
    def pending(self) -> int:
        return self.submitted - self.done - self.failed - self.cancelled

    @property
    def endings(self) -> int:
        return self.entered - len(self.live)

    def enter(self, task: Task, wake: bool = True) -> None:
        """Adds a task whose predecessors are already set. Without `wake`, the caller must see that it advances."""
        task.number = self.entered = self.entered + 1
        self.live[task] = None
        self.submitted += task.jobs
        if self.gates:
            self._wait_for_gates(task)
        if not task.waiting:
            if task.priority > 0:
                self._make_ready(task)
            else:
                self.ready.append(task)
        if not self.reactor.awake and wake:
            self._wake()

    @property
    def is_idle(self) -> bool:
        """Whether no task is under way, and no array has a failure that a new one could inherit."""
        return not (self.live or self.regions.any_written or self.pending_failures)

    def enter_as_sent(self, task: Task) -> None:
        """Adds a task to an idle graph. It has been sent to a stream already, so it does not advance."""
        self.enter(task)
        self.ready.remove(task)

    def _make_ready(self, task: Task) -> None:
        if task.priority > 0 and self.ready and self.ready[-1].priority < task.priority:
            bisect.insort(self.ready, task, key=_urgency)
        else:
            self.ready.append(task)

    def _count_urgent(self) -> int:
        """The number of urgent tasks at the front of the ready queue."""
        return bisect.bisect_left(self.ready, 0, key=_urgency)

    def _wait_for_gates(self, task: Task) -> None:
        self.gates = [gate for gate in self.gates if not gate.ended]
        for gate in self.gates if task.obeys_barriers else ():
            task.follow(gate, False)

    def advance_ready(self, deadline: float) -> None:
        """Advances ready tasks until none is left, or for a while. Pending failures go first."""
        ready, pending_failures, count = self.ready, self.pending_failures, 0
        if ready and ready[0].priority > 0 and _BETWEEN_CLOCKS <= (index := self._count_urgent()) < len(ready):
            ready.appendleft(ready[index])  # Urgent tasks may take all the time of every turn.
            del ready[index + 1]
        while (ready or pending_failures) and count < _MOST_ADVANCED:
            count += 1
            if pending_failures:
                self.fail(*pending_failures.popleft())
                continue
            task = ready.popleft()
            if task.error is None:
                try:
                    task.advance()
                except Exception as error:
                    self.reject(task, error)
            elif not task.ended and not task.wait_for_predecessors():
                self.end(task, None)
            if not count % _BETWEEN_CLOCKS and clock() > deadline:
                break

    def suspend(self, task: Task, work: asyncio.Future[Any]) -> None:
        """Suspends a task until the end of work that others may share, such as a compile. It fails if that does."""
        if work not in self._waiting_for:
            self._waiting_for[work] = WaitList()
            work.add_done_callback(self._resume_after)
        self._waiting_for[work].add(task)

    def _resume_after(self, work: asyncio.Future[Any]) -> None:
        has_failed = work.cancelled() or work.exception() is not None
        for task in self._waiting_for.pop(work).waiting():
            self.resume(task)
            if has_failed:
                self.blame(task, work)

    def resume(self, task: Task) -> None:
        """Moves a task from its wait list to the ready queue, to advance again."""
        task.wait_list = None
        self._make_ready(task)
        self._wake()

    def promote(self, first: Task, priority: int) -> None:
        """Raises the priority of a task and of all that it waits for. What is in a stream stays there."""
        unvisited = [first]
        while unvisited:
            task = unvisited.pop()
            if task.priority >= priority or task.ended:
                continue
            becomes_urgent, task.priority = task.priority <= 0 < priority, priority
            if task in self._on_promotion:
                self._on_promotion[task]()
            if task.state < STARTED:
                task.batch_key = None
                unvisited += task.predecessors or ()
                if task.wait_list is not None or (becomes_urgent and self._leave_ready(task)):
                    self.resume(task)

    def _leave_ready(self, task: Task) -> bool:
        """Takes a task out of the ready queue, and returns whether it did. Behind many urgent ones, that is no gain."""
        if task.waiting or task.state is not WAITING or self._count_urgent() >= _MOST_ADVANCED:
            return False
        try:
            self.ready.remove(task)
        except ValueError:
            return False
        return True

    @contextlib.contextmanager
    def by_priority(self, task: Task | None, join_queue: Callable[[], None]) -> Iterator[None]:
        """Calls `join_queue`, and again whenever the task is promoted in the block, for a wait in a coroutine."""

        def rejoin() -> None:
            join_queue()
            self._wake()

        join_queue()
        self._on_promotion[task] = rejoin
        try:
            yield
        finally:
            self._on_promotion.pop(task, None)

    def release(self, task: Task) -> None:
        successors, task.successors = task.successors or (), None
        for successor in successors:
            successor.waiting -= 1
            if not successor.waiting:
                self._make_ready(successor)

    def end(self, task: Task, result: object) -> None:
        """Ends a task whose memory is no longer in use, and delivers its result. The caller must ensure a next turn."""
        for operand in task.operands or ():
            if operand.was_changed is not None and operand.was_changed():
                self.fail(task, operand.changed_error(task.label))
        if (
            self.conversions
            and (convert := self.conversions.pop(task, None))
            and task.error is None
            and convert(result)
        ):
            return
        task.state = ENDED if task.state >= STARTED else SKIPPED
        del self.live[task]
        if task.operands is not None or task.memory is not None:
            self._give_back(task)
            task.forget()
        if task.successors is not None:
            self.release(task)
        recipient = task.recipient
        # A history or a job can keep the task for long, so it must keep nothing large.
        task.arguments = ()
        task.recipient = task.predecessors = task.dependents = None
        if task.error is None:
            self.done += task.jobs
            if recipient is not None and not recipient.done():
                recipient.set_result(result)

    def complete(self, tasks: list[Any]) -> None:
        """Completes the tasks of a submission. Most hold only `Data` and have no result, and skip most of `end`."""
        live, others = self.live, 0
        for task in tasks:
            if task.batch_key is None or task.successors is not None:
                task.complete()
                others += 1
                continue
            del live[task]
            recipient = task.recipient
            task.state = ENDED
            task.arguments = ()
            task.recipient = task.dependents = None
            if recipient is not None and not recipient.done():
                recipient.set_result(None)
        self.done += len(tasks) - others

    def conclude(self, task: Task, action: Callable[[], Awaitable[Any]]) -> asyncio.Task[Any]:
        """Ends a task with the outcome of a coroutine function."""
        work = self.reactor.spawn(_call(action))
        work.add_done_callback(functools.partial(self._concluded, task))
        return work

    def _concluded(self, task: Task, work: asyncio.Task[Any]) -> None:
        self.blame(task, work)
        if not task.ended:
            self.end(task, None if task.error else work.result())
            self._wake()

    def join(self, tasks: Iterable[Task]) -> asyncio.Future[None]:
        """Returns a future for the end of some tasks, whatever their outcome."""
        self.reactor.check()
        self.add_join(tasks, False, future := self.reactor.loop.create_future())
        return future

    def add_join(self, tasks: Iterable[Task], needs_output: int, recipient: Recipient | None = None) -> Join:
        join = Join(self, recipient)
        for task in tasks:
            join.follow(task, needs_output)
        self.enter(join)
        return join

    async def progress(self) -> None:
        """Waits until a task has ended, or for a moment."""
        endings, until = self.endings, clock() + 0.005
        await self.reactor.until(lambda: self.endings != endings or clock() > until, eager=False)

    def reject(self, task: Task, error: Exception) -> None:
        """Fails a task that is in no wait list, and puts it in the ready queue so that it ends."""
        if isinstance(error, Error):  # The frame that caught it may hold the memory of a whole launch.
            error.__traceback__ = None
        self.resume(task)
        self._fail_in_work(task, error)

    def blame(self, task: Task, work: asyncio.Future[Any]) -> None:
        """Fails a task if work that was done for it has failed."""
        if work.cancelled():
            self.fail(task, ClosedError(f"the event loop ended before {task.label} did"))
        elif (error := work.exception()) is not None:
            release_frames(error)
            self._fail_in_work(task, deliverable(error))

    def _fail_in_work(self, task: Task, error: Exception) -> None:
        if isinstance(error, DeviceFaultError):
            self.reactor.fault = error
            self._wake()
        self.fail(task, error)

    def cancel(self, task: Task) -> None:
        task.give_up()
        if task.stop():
            self.fail(task, Cancelled())

    def fail_later(self, task: Task, error: Exception) -> None:
        """Fails a task in the next turn, so that dependents which are submitted meanwhile fail too."""
        self.pending_failures.append((task, error))
        self._wake()

    def fail(self, task: Task, error: Exception) -> None:
        """Reports a task's error now. The task ends later, when it is next dequeued or the device is done with it."""
        if task.ended:
            return
        if task.failures is None:
            self._pass_on(task, self._fail_first(task, error))
        # To cancel a job, or to see its own error, does not mend what an earlier one has left wrong.
        if (source := source_of(error)) is not None and task.failures and _is_new_failure(source, task.failures):
            task.failures.append(source)
            self._pass_on(task, source)

    def _pass_on(self, task: Task, failure: Failure) -> None:
        reached = propagate_through_joins(task.dependents or ())
        dependents = [each for each in reached if each.number <= failure.seen_at or each in self.ordered]
        if not task.obeys_barriers:  # A wait has no outputs, and fails merely because its job has.
            dependents = [each for each in dependents if each.error is None]
        if dependents:
            passed = failure.error()
            self.pending_failures.extend((dependent, passed) for dependent in dependents)
            self._wake()

    def _fail_first(self, task: Task, error: Exception) -> Failure:
        recipient = None if task.recipient is None or task.recipient.done() else task.recipient
        # A launched job can only have its await cancelled, and is then often skipped with its predecessor.
        is_cancelled = type(error) is Cancelled or (type(error) is DependencyError and recipient is not task.recipient)
        if is_cancelled or (recipient is not None and not getattr(recipient, "holds_errors", False)):
            (failure := new_failure(self, task, error)).see()
        else:
            failure = failure_for(self, task, error)
        task.error, task.failures, task.batch_key = error, [failure], None
        if type(error) is Cancelled:
            self.cancelled += task.jobs
        else:
            self.failed += task.jobs
        for operand in task.operands or ():
            operand.note_failure(task)
        if not task.is_active:
            self._give_back(task)
            task.withdraw()
            for predecessor in task.predecessors or ():
                predecessor.give_up()
            if task.wait_list is not None:
                self.resume(task)
        if recipient is not None and not recipient.done():
            recipient.set_exception(error)
        return failure

    def abort(self, error: Exception) -> None:
        """Ends every task at once. Submissions and threads hold the memory that they may still be using."""
        for task in list(self.live):
            task.dependents = task.successors = task.wait_list = None
            self.fail(task, type(error)(*error.args))
            self.end(task, None)
        self.ready.clear()
        self.pending_failures.clear()

    def _give_back(self, task: Task) -> None:
        for operand in task.operands or ():
            operand.release()
        task.operands, task.arguments = [], ()
        if task.memory is not None:
            task.memory.release_task(task)


def _urgency(task: Task) -> int:
    """The sort key of the ready queue. Tasks that are not urgent advance in order of arrival."""
    return -task.priority if task.priority > 0 else 0


async def _call(action: Callable[[], Awaitable[Any]]) -> Any:
    return await action()


def _is_new_failure(failure: Failure, known: list[Failure]) -> bool:
    has_room = len(known) < _MOST_FAILURES
    return has_room and not failure.is_seen and all(each.origin is not failure.origin for each in known)
