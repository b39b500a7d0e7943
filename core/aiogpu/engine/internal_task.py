"""The scheduler's own tasks, such as waits and barriers, which are ordered along with jobs."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, TypeVar

from aiogpu.base.errors import DependencyError
from aiogpu.base.fairness import give_turn
from aiogpu.base.state import SKIPPED, STARTED
from aiogpu.engine.job import Job, peek
from aiogpu.engine.task import BELOW_ALL, Task
from aiogpu.engine.task_graph import TaskGraph

T = TypeVar("T")

Waiting = Callable[[], Awaitable[None]]

_endings: weakref.WeakKeyDictionary[asyncio.Future[Any], asyncio.Event] = weakref.WeakKeyDictionary()


class InternalTask(Task):
    """A task that runs a coroutine function, if it has one, once its predecessors have ended."""

    __slots__ = ("running",)
    jobs = 0
    task_graph: TaskGraph

    def __init__(self, task_graph: TaskGraph, name: str, action: Callable[[], Awaitable[Any]] | None = None) -> None:
        super().__init__(task_graph, None, action)
        self.name = name
        self.operands = []
        self.running: asyncio.Task[Any] | None = None

    def enter(self) -> None:
        self.task_graph.enter(self)

    def new_job(self) -> Job:
        self.recipient = job = Job(loop=self.task_graph.reactor.loop)
        job.task = self
        return job

    def enter_as_job(self) -> Job:
        job = self.new_job()
        self.enter()
        return job

    def advance(self) -> None:
        if not self.wait_for_predecessors():
            action, self.plan, self.state = self.plan, None, STARTED
            if action is None:
                self.task_graph.end(self, None)
            else:
                self.running = self.task_graph.conclude(self, action)

    def forget(self) -> None:
        self.plan = self.running = None


class Wait(InternalTask):
    """An internal task that only waits. Barriers ignore it, and it raises the priority of no predecessor."""

    __slots__ = ()
    obeys_barriers = False

    def __init__(self, task_graph: TaskGraph, name: str, action: Callable[[], Awaitable[Any]] | None = None) -> None:
        super().__init__(task_graph, name, action)
        self.priority = BELOW_ALL

    def hold(self, task: Task) -> None:
        task.follow(self, True)
        self.enter()

    def give_up(self) -> None:
        self.plan = None
        if self.running is not None:
            self.running.cancel()


def barrier(task_graph: TaskGraph) -> Job:
    internal_task = InternalTask(task_graph, "a barrier")
    internal_task.priority = BELOW_ALL
    for task in reversed(task_graph.live):
        if task is task_graph.barrier:  # It stands for all that came before it.
            break
        if task.obeys_barriers:
            internal_task.follow(task, False)
    job = internal_task.enter_as_job()
    task_graph.barrier, task_graph.gates = internal_task, [internal_task]
    return job


def failed(task_graph: TaskGraph, name: str, error: Exception) -> Job:
    job = Job()
    job.task = task = InternalTask(task_graph, name)
    task.error, task.state = error, SKIPPED
    job.set_exception(error)
    return job


def after_future(future: asyncio.Future[Any]) -> Waiting:
    """Returns a coroutine function that waits for `future`, for `after=`.

    All jobs share one callback, since the time to remove one from a future grows with their number.
    """
    if (ended := _endings.get(future)) is None:
        ended = _endings[future] = asyncio.Event()
        if not future.done():  # Its loop may have closed.
            future.add_done_callback(lambda _: ended.set())

    async def outcome() -> None:
        if not future.done():
            await ended.wait()
        if future.cancelled():
            raise DependencyError("this job was to run after a future, which was cancelled")
        future.result()

    return outcome


def suppress_unretrieved(job: asyncio.Future[Any]) -> None:
    """Keeps asyncio from logging the job's error if nobody awaits it."""
    job.add_done_callback(lambda done: done.cancelled() or peek(done))


def awaited(job: asyncio.Future[T]) -> Coroutine[Any, Any, T]:
    """Wraps a submitted job in a coroutine, so that a call is ordered at once and can still go to `create_task`."""
    suppress_unretrieved(job)  # A task that is cancelled before its first step never reaches it.
    return _await(job)


async def _await(job: asyncio.Future[T]) -> T:
    if job.done():
        await give_turn()
    return await job
