"""Enforces the limit on run time, and knows which work has begun."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from time import perf_counter as clock
from typing import TYPE_CHECKING, NamedTuple

from aiogpu import Error, JobTimeoutError, Kernel
from aiogpu.backends.cpu.queue import CpuQueue
from aiogpu.protocol.bodies import Job
from aiogpu.streams.flight import NOT_YET, Flight
from aiogpu.streams.function_streams import FunctionStream
from aiogpu.tasks.kernel import KernelTask
from aiogpu.tasks.task import Task
from aiogpu_service import control
from aiogpu_service.worker.starts import StartMarks

if TYPE_CHECKING:
    from aiogpu_service.worker.worker import Worker

_INTERVAL = 0.1
_GRACE = 5  # seconds in which work may still end by itself after its caller's timeout
_DRIVER_TIME = 1


class TimedOut(NamedTuple):
    """Work that still runs, though its call has been answered."""

    call: int
    deadline: float
    kernels: Sequence[Kernel]


class _Timer(NamedTuple):
    """`progress` changes when a shared flight has gone on to another job."""

    progress: object
    since: float
    waves: int | None = None  # known once the limit has first passed


class Watchdog:
    """It asks for a handover when work must be stopped. Timeouts cannot do its job, since they prevent batching."""

    def __init__(self, worker: "Worker", marks: StartMarks) -> None:
        self.timed_out: dict[Task, TimedOut] = {}
        self._worker = worker
        self._marks = marks
        self._limit = worker.config.max_run_time
        self._timers: dict[Flight, _Timer] = {}
        self._has_asked = False
        for device in worker.scheduler.devices:
            for stream in device.computes.streams:
                stream.launches_a_flight = 1  # Else nothing would tell which of them have run.
        self._task = asyncio.create_task(self._watch())

    def follow(self, call: int, task: Task, jobs: Sequence[Job]) -> None:
        """For work that has begun, and whose caller is being told of a timeout."""
        kernels, grace = self._worker.catalog.kernels_of(jobs), min(_GRACE, self._limit - (task.timeout or self._limit))
        self._worker.modules.hold(kernels)
        self.timed_out[task] = TimedOut(call, clock() + grace, kernels)

    def stop(self) -> JobTimeoutError | None:
        """Asks for a handover. Returns the error for the guilty call, unless earlier work may have held that up."""
        if self._has_asked:
            return None
        self._has_asked = True
        self._worker.outlet.send(control.Overran(0))
        return JobTimeoutError(f"it ran past the server's limit of {self._limit:g} s, and is being stopped")

    def heads(self) -> Iterator[Flight]:
        """The first unfinished flight of each stream, unless that is certain to be waiting for other work."""
        for stream in self._worker.dispatcher.poller.streams:
            flight = next((each for each in stream.flights if not each.has_ended), None)
            if flight is not None and not self._marks.is_waiting(flight) and not _awaits_producer(flight):
                yield flight

    def is_overdue(self, task: Task) -> bool:
        return task in self.timed_out and clock() >= self.timed_out[task].deadline

    def has_time_left(self, flight: Flight) -> bool:
        timer = self._timers.get(flight)
        if timer is not None and timer.waves is not None and clock() - timer.since > self._limit * timer.waves:
            return False
        return not any(task.flight is flight and self.is_overdue(task) for task in self.timed_out)

    def begun(self) -> set[Task]:
        """The unfinished tasks that may have had an effect."""
        heads, begun = set(self.heads()), set()
        for task in self._worker.dispatcher.ledger.live:
            if not task.started:
                continue
            if (flight := task.flight) is None or flight.has_ended:
                has_begun = True
            elif isinstance(flight.stream, FunctionStream):
                has_begun = flight.begun != NOT_YET
            else:
                has_begun = flight in heads and flight.sent != NOT_YET
            if has_begun:
                begun.add(task)
        return begun

    async def _watch(self) -> None:
        worker = self._worker
        while worker.dispatcher.error is None:
            await asyncio.sleep(_INTERVAL)
            await self._time_flights()
            for task in [each for each in self.timed_out if each.ended]:
                worker.modules.release(self.timed_out.pop(task).kernels)
            if any(map(self.is_overdue, self.timed_out)):
                self.stop()
            worker.graphs.watch()
        worker.give_up(worker.dispatcher.error)

    async def _time_flights(self) -> None:
        now, earlier, self._timers = clock(), self._timers, {}
        for flight in self.heads():
            if flight.begun != NOT_YET:  # A function's is, during its setup.
                timer, progress = earlier.get(flight), _progress(flight)
                self._timers[flight] = timer if timer and timer.progress == progress else _Timer(progress, now)
        for flight, timer in sorted(self._timers.items(), key=lambda pair: (pair[1].since, pair[0].begun)):
            if now - timer.since > self._limit:
                self._timers[flight] = timer._replace(waves=timer.waves or await self._waves(flight))
                if not flight.has_ended and not self.has_time_left(flight) and (error := self.stop()):
                    tasks = [task for task in (*self._worker.tasks.values(), *self.timed_out) if task.flight is flight]
                    if len(tasks) == 1:  # Several are tried one at a time in the next worker.
                        tasks[0].timeout = None
                        self._worker.dispatcher.ledger.fail(tasks[0], error)

    async def _waves(self, flight: Flight) -> int:
        """How many of the jobs that share a GPU's launch must run one after another."""
        task, device = flight.tasks[0] if flight.rows > 1 and flight.tasks else None, flight.stream.device
        if isinstance(task, KernelTask) and not isinstance(flight.stream.queue, CpuQueue):
            launcher = task.plan.launchers[device.index]
            assert launcher is not None and launcher.entries.batched is not None
            x, y, z = launcher.geometry.block
            occupancy = launcher.entries.batched.resident_blocks, x * y * z, launcher.geometry.shared_mem
            asking = asyncio.shield(self._worker.dispatcher.helpers.run(*occupancy))
            with contextlib.suppress(TimeoutError, Error):
                at_once = max(await asyncio.wait_for(asking, _DRIVER_TIME), launcher.blocks)
                return -(-flight.rows * launcher.blocks // at_once)
        return 1


def _progress(flight: Flight) -> object:
    """The CPU device runs the rows of a launch in turn. A batched function begins again when its batch is halved."""
    queue = flight.stream.queue
    if flight.rows > 1 and isinstance(queue, CpuQueue) and queue.block_index is not None:
        return queue.block_index[2]
    return flight.begun


def _awaits_producer(flight: Flight) -> bool:
    producers = (each for task in flight.tasks for each in task.producers or () if not each.ended)
    return any(each.flight not in (None, flight) and not each.flight.has_ended for each in producers)
