"""Submission of a flow's tasks as jobs: in order, and in time slices so that many tasks do not block the loop."""

import asyncio
import functools
import itertools
import math
import operator
import sys
from collections import deque
from collections.abc import Awaitable, Callable, Generator, Iterator
from time import perf_counter as clock
from typing import Any, TypeVar

from aiogpu.base.errors import DependencyError
from aiogpu.base.ordering import READ
from aiogpu.base.pytorch import in_modes
from aiogpu.engine.internal_task import suppress_unretrieved
from aiogpu.engine.job import Job
from aiogpu.flow.epochs import Epochs
from aiogpu.flow.failure_tracker import FailureTracker, inputs_of
from aiogpu.flow.planner import Planner
from aiogpu.flow.runner import Runner
from aiogpu.flow.task import Task
from aiogpu.spec.launch_spec import LaunchSpec, Step

T = TypeVar("T")

WINDOW = 1024  # the most tasks that are planned together, or replayed as one graph
LONGEST_CHAIN = 60
_SLICE = 0.001
_SENT_ALONE = 30  # So many tasks that differ only in their numbers may be the start of a long chain.
_LONGEST_PAUSE, _LONGEST_LOAD = 1.0, 10.0  # The first load of a process also starts CUDA.

_is_plain, _step_fields = operator.attrgetter("is_plain"), operator.attrgetter("spec", "arguments")


class Sender:
    """The queue that submits tasks to the scheduler, one by one, as chains of kernels or as graph replays."""

    def __init__(self, runner: Runner, failure_tracker: FailureTracker) -> None:
        self.stream_wait: asyncio.Future[None] | None = None  # for the caller's stream; every job must follow it
        self.seconds = 0.0
        self.replays = 0
        self._runner, self._task_graph = runner, runner.executor.task_graph
        self.variables = runner.executor.variables
        self.is_sending = False
        self._compiles: list[asyncio.Task[bool]] = []  # compiles that planning waits for
        limit = runner.executor.max_pending or sys.maxsize
        self.room = limit if runner.is_local else -(-limit // 2)  # for pending jobs; a server has other clients too
        self._failure_tracker = failure_tracker
        self._epochs = Epochs(lambda: runner.least_memory // 2, failure_tracker.step_of)
        self._planner = Planner(runner)
        self._queue: deque[Iterator[None]] = deque()  # Each yields wherever it can pause.
        self._alone: dict[LaunchSpec, tuple[asyncio.Future[Any], int]] = {}  # the first job and a count
        # A pause in sending: until the job ends or the first deadline passes (the second while kernels are loading).
        self._pause: tuple[asyncio.Future[Any], float, float] | None = None
        self._is_due = self._is_closed = False

    def send(self, tasks: list[Task]) -> None:
        """Queues tasks to be submitted in the order given."""
        self._enqueue(self._in_order(tasks))

    def send_epoch(self, tasks: list[Task]) -> None:
        """Queues an epoch's tasks, to be replayed as graphs if they have come before, and otherwise planned."""
        self._enqueue(self._by_windows(tasks))

    def send_loop(self, tasks: list[Task], times: int) -> bool:
        """Replays the tasks `times` times as one graph, or returns False. Nothing else may be waiting to be sent."""
        return len(tasks) <= WINDOW and self._replay(tasks, times, will_repeat=True)

    def in_turn(self, begin: Callable[[], Awaitable[T]]) -> asyncio.Future[asyncio.Future[T]]:
        """Makes a call once all tasks so far have been sent, and before any later one is."""
        begun: asyncio.Future[asyncio.Future[T]] = asyncio.get_running_loop().create_future()

        def call() -> Iterator[None]:
            if not begun.cancelled():
                begun.set_result(outcome := _outcome_of(begin))
                suppress_unretrieved(outcome)  # Its caller may be cancelled before it gets that far.
            yield

        self._enqueue(call())
        return begun

    async def drain(self) -> None:
        while self._queue:
            await asyncio.sleep(_SLICE if self._is_paused() else 0)

    def drain_now(self) -> None:
        self._work(math.inf)

    def close(self) -> None:
        """Discards the tasks that have not been sent."""
        self._is_closed = True
        self.drain_now()
        self._epochs.clear()
        self._alone.clear()

    def _enqueue(self, sending: Iterator[None]) -> None:
        self._queue.append(sending)
        self._work(_SLICE)

    def _resume(self) -> None:
        self._is_due = False
        self._work(_SLICE)

    def _work(self, seconds: float) -> None:
        queue, start = self._queue, clock()
        was_sending, self.is_sending = self.is_sending, True
        try:
            while queue and (seconds == math.inf or (clock() - start < seconds and not self._is_paused())):
                if next(queue[0], queue) is queue:
                    queue.popleft()
        finally:
            self.is_sending = was_sending
        self.seconds += clock() - start
        if queue and not self._is_due:
            self._is_due = True
            if self._is_paused():
                asyncio.get_running_loop().call_later(_SLICE, self._resume)
            else:
                asyncio.get_running_loop().call_soon(self._resume)

    def _is_paused(self) -> bool:
        if self._task_graph.pending >= self.room:
            return True
        if self._compiles and not all(each.done() for each in self._compiles):
            return True
        if self._pause is not None:
            job, usual, latest = self._pause
            if job.done() or clock() > (latest if self._runner.is_loading else usual):
                self._pause = None
        return self._pause is not None

    def _in_order(self, tasks: list[Task]) -> Iterator[None]:
        done = 0
        while done < len(tasks) and not self._is_closed:
            if done:
                yield
            done += self._send_chain(tasks, done) or self._send_one(tasks[done], None)

    def _by_windows(self, tasks: list[Task]) -> Iterator[None]:
        for first in range(0, len(tasks), WINDOW):
            if first:
                yield
            window = tasks[first : first + WINDOW]
            if self._is_closed or self._replay(window, 1, will_repeat=False):
                continue
            done = 0  # A chain of short kernels leaves nothing to plan.
            while not self._is_closed and (count := self._send_chain(window, done)):
                done += count
                yield
            if not (yield from self._may_be_reordered(window[done:])):
                yield from self._in_order(window[done:])
                continue
            for task, device in self._planner.plan(window[done:]):
                yield
                if not self._is_closed:
                    self._send_one(task, device)
                    self._planner.watch(task)

    def _may_be_reordered(self, tasks: list[Task]) -> Generator[None, None, bool]:
        """Returns whether no kernel has `__device__` variables.

        Unknown kernels are compiled first, and sending pauses for that, except under `drain_now`.
        """
        kernels, is_stateful = {task.spec.kernel for task in tasks if task.spec.kernel}, self.variables.is_stateful
        if not self._is_closed and (unknown := [each for each in kernels if is_stateful(each) is None]):
            self._compiles = list(map(self.variables.compile, unknown))
            yield
            self._compiles = []
        return all(is_stateful(each) is False for each in kernels)

    def _send_chain(self, tasks: list[Task], first: int) -> int:
        """Submits tasks from index `first` on as one chain, if possible, and returns how many it took."""
        if first + 1 >= len(tasks) or self._failure_tracker.failures or self._stream_waits():
            return 0
        window = tasks[first : first + LONGEST_CHAIN]
        if (chain := self._runner.submit_chain(_steps(window))) is None:
            return 0
        job, count = chain
        self._failure_tracker.record(window[:count], 1, job)
        return count

    def _send_one(self, task: Task, device: int | None) -> int:
        self._failure_tracker.record([task], 1, job := _outcome_of(functools.partial(self._submit, task, device)))
        if task.is_plain and self._runner.is_local and not self._stream_waits():
            self._note_alone(task.spec, job)
        return 1

    def _note_alone(self, spec: LaunchSpec, job: asyncio.Future[Any]) -> None:
        """Counts a task that was sent outside a chain, and pauses sending after many with the same spec.

        A chain needs its kernels measured, so later tasks gain by waiting for that.
        """
        first, count = self._alone.get(spec, (job, 0))
        self._alone[spec] = first, count + 1
        if count == _SENT_ALONE:
            self._pause = first, clock() + _LONGEST_PAUSE, clock() + _LONGEST_LOAD

    def _submit(self, task: Task, device: int | None) -> Job:
        step, after = self._failure_tracker.step_of(task), self._stream_waits()
        # The scheduler lets readers run once a failure has been seen. In a flow, the data stays wrong.
        if self._failure_tracker.failures and (cause := self._failure_tracker.taint_of(inputs_of([task]))):
            error = DependencyError(f"{task!r} needed the output of a task that failed: {cause}")
            error.__cause__ = cause
            if not any(mode != READ and data.is_external for data, mode in task.accesses):
                raise error
            after.append(_failed(error))  # It fails as a job, so that the caller's own jobs on that data fail too.
        if not task.is_plain and task.error is not None:
            raise task.error
        if after:
            step = Step(step.spec.replace(after=[*after, *step.spec.after]), step.arguments)
        if device is not None:
            step = Step(step.spec.replace(device=device), step.arguments)
        if step.spec.kernel is not None:
            return self._runner.submit(*step)
        with in_modes(task.modes):
            return self._runner.submit(*step)

    def _replay(self, tasks: list[Task], times: int, *, will_repeat: bool) -> bool:
        graph = self._epochs.graph_for(tasks, will_repeat=will_repeat)
        if graph is None or (self._failure_tracker.failures and self._failure_tracker.taint_of(inputs_of(tasks))):
            return False
        given = {"device": tasks[0].spec.device, "after": self._stream_waits() or None}
        options: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        self._failure_tracker.record(
            tasks, times, _outcome_of(lambda: self._runner.scheduler.replay(graph, times=times, **options))
        )
        self.replays += 1
        return True

    def _stream_waits(self) -> list[asyncio.Future[Any]]:
        """Returns the wait for the caller's stream in a list, which is empty once that has succeeded."""
        wait = self.stream_wait
        if wait is not None and wait.done() and not wait.cancelled() and wait.exception() is None:
            self.stream_wait = None
        return [] if self.stream_wait is None else [self.stream_wait]


def _outcome_of(begin: Callable[[], Awaitable[T]]) -> asyncio.Future[T]:
    """Calls `begin` and returns a future, even if it raises, as the task may have been added long before."""
    try:
        return asyncio.ensure_future(begin())
    except Exception as error:
        return _failed(error)


def _failed(error: Exception) -> asyncio.Future[Any]:
    future: asyncio.Future[Any] = asyncio.get_running_loop().create_future()
    future.set_exception(error)
    future.exception()  # Whoever takes it reports it.
    return future


def _steps(tasks: list[Task]) -> Iterator[tuple[LaunchSpec, list[Any]]]:
    """Returns the steps of the leading plain tasks, as bare pairs: a `Step` for each would add 4% to a task's cost."""
    return map(_step_fields, itertools.takewhile(_is_plain, tasks))
