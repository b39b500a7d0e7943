"""Turns the tasks of a flow, and of the flows inside it, into jobs, and keeps account of how they end.

It uses only what a local and a remote scheduler have in common, but for one short cut.
"""

import asyncio
import math
from collections.abc import Awaitable, Iterator
from time import perf_counter as clock
from typing import Any

import numpy as np

from aiogpu.arguments import read, write
from aiogpu.errors import ArgumentError, DependencyError
from aiogpu.flow import epochs
from aiogpu.flow.logical import FlowTask, Logical
from aiogpu.job import Job
from aiogpu.ordering import READ, WRITE

_LONGEST_CHAIN = 60


class Track:
    def __init__(self, scheduler: Any, *, deferred: bool, room: float) -> None:
        self.scheduler = scheduler
        self.deferred = deferred
        self.pending: list[FlowTask] = []
        self.expected: list[FlowTask] = []  # the last epoch, in case it comes again
        self.is_holding = deferred  # whether tasks stay pending until a flush
        self.is_recording = False  # the body of a `repeat`
        self.gate: asyncio.Future[Any] | None = None  # that every job must follow
        self.log: list[tuple[list[FlowTask], int]] = []  # what has been sent, and how many times
        self.running: dict[asyncio.Future[Any], int] = {}  # with their places in the log
        self.sharded: set[Logical] = set()
        self.checks: dict[Logical, str] = {}  # words that a task sets if it went wrong, and what that means
        self.submission_time = 0.0
        self.replays = 0
        self._failures: list[tuple[int, BaseException]] = []  # with their places in the log
        self._reported: set[int] = set()
        self._costs = epochs.costs_by_scheduler.setdefault(scheduler, epochs.Costs())
        self._epochs = epochs.Epochs(room)
        self._submit_chain = getattr(scheduler, "_submit_chain", None)
        self._is_flush_due = False

    def add(self, task: FlowTask) -> FlowTask:
        """In an eager flow, plain tasks wait for the end of this turn of the loop, so that chains can be found."""
        if not task.is_contained and not self.is_recording:
            self.flush()
            self.send([task])
            return task
        pending = self.pending
        pending.append(task)
        if not self.is_holding:
            if not task.is_plain or len(pending) >= _LONGEST_CHAIN:
                self.flush()
            elif not self._is_flush_due:
                self._is_flush_due = True
                asyncio.get_running_loop().call_soon(self._flush_if_eager)
        return task

    @property
    def has_failed(self) -> bool:
        return any(place not in self._reported for place, _ in self._failures)

    def expect_nothing(self) -> None:
        self.expected = []

    def _flush_if_eager(self) -> None:
        self._is_flush_due = False
        if not self.is_holding:
            self.flush()

    def flush(self) -> None:
        if self.is_recording:
            raise ArgumentError(
                "the body of a repeat is only being recorded, so nothing in it can be awaited or flushed"
            )
        if not self.pending:
            return
        start, tasks, self.pending = clock(), self.pending, []
        if not self.deferred:
            self.send(tasks)
        elif not self.replay(tasks, 1, will_repeat=False):
            self._send_planned(tasks)
        if self.deferred:
            self.expected = tasks
        self.submission_time += clock() - start

    def replay(self, tasks: list[FlowTask], times: int, *, will_repeat: bool) -> bool:
        """Whether they could be sent as a graph."""
        found = self._epochs.graph_for(tasks, will_repeat=will_repeat)
        if found is None:
            return False
        graph, device = found
        options = {} if device is None else {"device": device}
        self.replays += 1
        self._begin(tasks, times, lambda: self.scheduler.replay(graph, times=times, **self._gated(options)))
        return True

    def _send_planned(self, tasks: list[FlowTask]) -> None:
        for task, device in epochs.plan(tasks, self._costs, len(self.scheduler.devices)):
            self._send_one(task, device)

    def send(self, tasks: list[FlowTask]) -> None:
        done = 0
        while done < len(tasks):
            chain = None
            if self._submit_chain is not None and self.gate is None and done + 1 < len(tasks):
                chain = self._submit_chain(_steps(tasks, done))
            if chain is None:
                self._send_one(tasks[done], None)
                done += 1
            else:
                job, count = chain
                self._follow(tasks[done : done + count], 1, job)
                done += count

    def _send_one(self, task: FlowTask, device: int | None) -> None:
        options = task.options
        if device is not None and options.get("device") is None and all(data._is_own for data, _ in task.accesses):
            options = {**options, "device": device}
        values = epochs.with_modes(task) if task.is_plain else task.values
        self._begin([task], 1, lambda: self.scheduler.submit(task.work, *values, **self._gated(options)))

    def _gated(self, options: dict[str, Any]) -> dict[str, Any]:
        if self.gate is not None and self.gate.done() and not self.gate.cancelled() and not self.gate.exception():
            self.gate = None
        if self.gate is None:
            return options
        after = options.get("after")
        return {**options, "after": [self.gate, *(after if isinstance(after, list | tuple | set) else [after])]}

    def _begin(self, tasks: list[FlowTask], times: int, submit: Any) -> None:
        """A job that is refused fails as any other, since its task may have been submitted long before."""
        try:
            job = submit()
        except Exception as error:
            job = asyncio.get_running_loop().create_future()
            job.set_exception(error)
        self._follow(tasks, times, job)

    def _follow(self, tasks: list[FlowTask], times: int, job: asyncio.Future[Any]) -> None:
        for task in tasks:
            task.job = job
        self.running[job] = len(self.log)
        job.add_done_callback(self._ended)
        self.log.append((tasks, times))

    def _ended(self, job: asyncio.Future[Any]) -> None:
        place = self.running.pop(job)
        tasks = self.log[place][0]
        error = DependencyError(f"{tasks[0]!r} was cancelled") if job.cancelled() else job.exception()
        if error is not None:
            self._failures.append((place, error))
        elif self.deferred and len(tasks) == 1:
            self._costs.observe(tasks[0])

    def transfer(self, name: str, data: Logical, mode: int, work: Awaitable[Any]) -> asyncio.Future[Any]:
        """Keeps account of a `get` or a `set` that has its place among the jobs."""
        job = asyncio.ensure_future(work)
        self._follow([FlowTask(self, None, [], {"name": name}, [(data, mode)], False)], 0, job)
        return job

    async def fetch(self, data: Logical, device: Any) -> Any:
        self.flush()
        value = data._value
        try:
            if device in ("host", None) and _is_data(value):
                array = await value.get()
            elif device in ("host", None):
                array = await (await self.scheduler.upload(value)).get()
            else:
                array = await self.scheduler.submit(lambda array: array.copy(), read(value), device=device)
        except DependencyError:
            await self.settle()
            raise self.first_cause() or DependencyError(f"{data!r} has no value") from None
        await self._run_checks()
        await asyncio.sleep(0)  # A job that failed just before has yet to call back.
        if self._failures and data in self.spoiled(writes_only=True):
            raise self._cause(self._failures)
        return array

    async def store(self, data: Logical, array: Any) -> None:
        self.flush()
        data._note(WRITE)
        if not _is_data(data._value):
            work = self.scheduler.submit(_assign, write(data._value), read(array))
        else:
            work = data._value.set(array)
        await asyncio.shield(self.transfer("a thaw", data, WRITE, work))

    async def settle(self, since: int = 0) -> None:
        """Waits for what was sent from that place in the log on."""
        if jobs := [job for job, place in self.running.items() if place >= since]:
            await asyncio.wait(jobs)
        await self._run_checks()

    async def hand_over(self, stream: Any) -> None:
        """As `settle`, but where it can, it has the stream wait in place of the caller."""
        if self.gate is not None:
            await self.gate
        if not (
            _is_local(self.scheduler) and not self.checks and await self.scheduler._hand_over(self.running, stream)
        ):
            await self.settle()
        await asyncio.sleep(0)

    def cancel(self, since: int) -> None:
        self.abandon()
        for job, place in list(self.running.items()):
            if place >= since and isinstance(job, Job):
                job.cancel()

    async def _run_checks(self) -> None:
        checks, self.checks = self.checks, {}
        words = await asyncio.gather(*(word._value.get() for word in checks), return_exceptions=True)
        for (word, meaning), value in zip(checks.items(), words, strict=True):
            if isinstance(value, np.ndarray) and value.any():
                users = (
                    n for n, (tasks, _) in enumerate(self.log) if any(word in dict(each.accesses) for each in tasks)
                )
                self._failures += [(place, ArgumentError(meaning)) for place in users]

    def first_cause(self, since: int = 0) -> BaseException | None:
        """Each failure is raised once, by the first fence or end that comes after it."""
        fresh = [failure for failure in self._failures if failure[0] >= since and failure[0] not in self._reported]
        self._reported.update(place for place, _ in fresh)
        return self._cause(fresh) if fresh else None

    def _cause(self, failures: list[tuple[int, BaseException]]) -> BaseException:
        return min(failures, key=lambda failure: (isinstance(failure[1], DependencyError), failure[0]))[1]

    def abandon(self) -> None:
        """Pending tasks will never run, which to their data is as if they had failed."""
        tasks, self.pending, self.is_recording = self.pending, [], False
        if tasks:
            self._reported.add(len(self.log))
            self._failures.append((len(self.log), DependencyError(f"{tasks[0]!r} never ran")))
            self.log.append((tasks, 0))

    def spoiled(self, *, writes_only: bool = False) -> set[Logical]:
        """The data that a failed task touched, and all that was computed from what such a task should have written."""
        failed = {place for place, _ in self._failures}
        wrong: set[Logical] = set()
        touched: set[Logical] = set()
        for place in range(min(failed, default=len(self.log)), len(self.log)):
            tasks, times = self.log[place]
            for _ in range(min(max(times, 1), len(tasks))):  # In a loop, it can spread backwards.
                count = len(wrong)
                for task in tasks:
                    if place in failed or any(data in wrong and mode & READ for data, mode in task.accesses):
                        wrong.update(data for data, mode in task.accesses if mode != READ)
                        touched.update(data for data, _ in task.accesses if place in failed)
                if len(wrong) == count:
                    break
        return wrong if writes_only else wrong | touched

    def close(self) -> None:
        self.expect_nothing()
        self._epochs.clear()
        for tasks, _ in self.log:
            for task in tasks:
                task.values, task.call = [], None


def room_of(scheduler: Any) -> float:
    """The most data that a graph of a flow may use."""
    limits = [device["memory"]["limit"] for device in scheduler.stats()["devices"]] if _is_local(scheduler) else []
    return min(limits, default=math.inf) / 2


def _is_data(value: object) -> bool:
    return hasattr(value, "free")


def _is_local(scheduler: Any) -> bool:
    return hasattr(scheduler, "_submit_chain")


def _steps(tasks: list[FlowTask], first: int) -> Iterator[tuple[Any, list[Any], dict[str, Any]]]:
    for index in range(first, len(tasks)):
        task = tasks[index]
        if not task.is_plain:
            return
        yield task.work, task.values, task.options


def _assign(target: Any, source: Any) -> None:
    target[...] = source
