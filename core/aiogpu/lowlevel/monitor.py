"""Which of a scheduler's work has begun, and for how long it has run."""

import asyncio
import contextlib
from collections.abc import Collection, Iterator
from time import perf_counter as clock
from typing import NamedTuple, Self

from aiogpu.backends.cpu.queue import CpuQueue
from aiogpu.base.errors import Error
from aiogpu.base.functions import Function
from aiogpu.device import nvtx
from aiogpu.device.function_streams import FunctionStream
from aiogpu.device.stream import NOT_YET, Submission
from aiogpu.engine.task import Task
from aiogpu.local.host import HostTask
from aiogpu.local.kernel import KernelTask
from aiogpu.local.plain_eager import PlainEagerCall
from aiogpu.local.python_call import PythonCall
from aiogpu.lowlevel.start_marks import StartMarks
from aiogpu.lowlevel.timeline import Timeline
from aiogpu.scheduler import Scheduler, internals_of

_DRIVER_TIME = 1


class _Timer(NamedTuple):
    """The start of a submission's run time. `progress` changes when a shared submission goes on to another job."""

    progress: object
    since: float
    waves: int | None = None  # known once the limit has first passed


class Running(NamedTuple):
    """Work that is under way."""

    stream: str | None  # None for a thread of the host
    name: str
    seconds: float
    jobs: int  # 0 for a copy


class Monitor:
    """The observer of running work, which times each job against a limit. Make one with `attach`.

    Job timeouts cannot do that, since they prevent batching.
    """

    def __init__(self, scheduler: Scheduler, limit: float) -> None:
        self._executor = internals_of(scheduler)[0]
        self.limit = limit
        self._marks = StartMarks()
        self._timers: dict[Submission, _Timer] = {}

    @classmethod
    async def attach(cls, scheduler: Scheduler, limit: float) -> Self:
        """Opens the devices, and makes their streams show which job is running. Call it before the first job."""
        monitor = cls(scheduler, limit)
        await asyncio.gather(*(device.open() for device in scheduler.devices))
        for device in scheduler.devices:
            device.avoids_long_kernels = True  # If a call blocks in the driver, a snapshot may fail.
            for stream in device.kernel_streams:
                stream.launches_per_submission = 1
            if device.backend.is_gpu:  # On the CPU device, no kernel can keep another from starting.
                await monitor._marks.attach(device)
        return monitor

    def limit_of(self, work: object) -> float:
        """The seconds that a job of this work may run for: a function's `max_run_time`, or else `limit`."""
        return work.max_run_time if isinstance(work, Function) and work.max_run_time is not None else self.limit

    async def find_overrun(self) -> list[Task] | None:
        """Returns the tasks of the oldest launch that has run past the limit, if any has.

        A `preprocess` or `postprocess` counts as a launch. Call it at short intervals, since work is timed from the
        first call that sees it.
        """
        now, earlier, self._timers = clock(), self._timers, {}
        for submission in self._heads():
            if submission.begun != NOT_YET:  # A function has not begun while its setup runs.
                timer, progress = earlier.get(submission), _progress(submission)
                self._timers[submission] = timer if timer and timer.progress == progress else _Timer(progress, now)
        by_age = sorted(self._timers.items(), key=lambda pair: (pair[1].since, pair[0].begun))
        for submission, timer in by_age:
            if now - timer.since > self._limit_of_launch(submission) and timer.waves is None:
                self._timers[submission] = timer._replace(waves=await self._waves(submission))
        for submission, _ in by_age:
            if not submission.has_ended and self._has_overrun(submission):
                return self._tasks_of(submission)
        steps = self._executor.processors.running()
        return next(([task] for task, since in steps if clock() - since > self.limit_of(task.plan)), None)

    def _tasks_of(self, submission: Submission) -> list[Task]:
        """The tasks of a launch. If it is a step of a job or a captured batch, the jobs that it may serve count too."""
        live = self._executor.task_graph.live
        tasks = [task for task in live if task.submission is submission]
        if any(task.jobs for task in tasks):
            return tasks
        functions = {task.plan for task in tasks if isinstance(task.plan, Function)}
        return tasks + [
            it for it in live if it.jobs and it.started and isinstance(it.plan, Function) and it.plan in functions
        ]

    def begun(self) -> set[Task]:
        """The unfinished tasks that may have had an effect."""
        heads = set(self._heads())

        def has_begun(submission: Submission | None) -> bool:
            if submission is None or submission.has_ended:
                return True
            if isinstance(submission.stream, FunctionStream):
                return submission.begun != NOT_YET
            return submission in heads and submission.sent != NOT_YET

        return {task for task in self._executor.task_graph.live if task.started and has_begun(task.submission)}

    def running(self) -> list[Running]:
        """Returns the launch, copy or function that each stream and each thread of the host is running now."""
        heads, now = [each for each in self._heads() if each.sent != NOT_YET], clock()
        live, steps = self._executor.task_graph.live, self._executor.processors.running()
        hosted = [(task, task.begun) for task in live if type(task) is HostTask and task.begun is not None]
        return [
            Running(
                head.stream.name,
                nvtx.caption(head.tasks),
                now - max(head.sent, head.stream.last_completion),
                sum(task.callers for task in head.tasks),
            )
            for head in heads
        ] + [Running(None, nvtx.caption([task]), now - since, 1) for task, since in hosted + steps]

    def timeline(self) -> Timeline:
        """Returns a context manager that records what each stream runs."""
        return Timeline(self._executor.devices)

    def in_setup(self) -> dict[Task, Function]:
        """The tasks that are running the setup of a function, each with that function."""
        return {task: task.plan for task in self._executor.task_graph.live if _is_in_setup(task)}

    def progress(self) -> object:
        """Returns a value that changes whenever work begins or ends."""
        counters = [(stream, stream.counter[0]) for stream in self._executor.devices.shared.busy_streams]
        return self._executor.task_graph.endings, counters, self.begun()

    def is_running(self, ignored: Collection[Task] = ()) -> bool:
        """Whether a kernel or a function is under way, and within the limit."""
        launches = {each for each in self._heads() if each.begun != NOT_YET and not each.is_copy}
        hosted = (task for task in self._executor.task_graph.live if type(task) is HostTask and task.begun is not None)
        launches -= {task.submission for task in ignored}
        return not all(map(self._has_overrun, launches)) or any(task not in ignored for task in hosted)

    def is_transferring(self, ignored: Collection[Task] = ()) -> bool:
        """Whether work is on its way to a device, or a result on its way back. The limit covers neither."""
        off_device = (task for task in self.begun() if task.submission is None or task.submission.has_ended)
        return any(task.obeys_barriers and task not in ignored for task in off_device) or any(
            each.is_copy or (each.begun == NOT_YET and not any(map(_is_in_setup, each.tasks))) for each in self._heads()
        )

    def _heads(self) -> Iterator[Submission]:
        """The first unfinished submission of each stream, unless that is certain to be waiting for other work."""
        for stream in self._executor.devices.shared.busy_streams:
            head = next((each for each in stream.submissions if not each.has_ended), None)
            if head is not None and not self._marks.is_waiting(head) and not _awaits_predecessor(head):
                yield head

    def _has_overrun(self, submission: Submission) -> bool:
        timer = self._timers.get(submission)
        if timer is None or timer.waves is None:
            return False
        return clock() - timer.since > self._limit_of_launch(submission) * timer.waves

    def _limit_of_launch(self, submission: Submission) -> float:
        return max((self.limit_of(task.plan) for task in submission.tasks), default=self.limit)

    async def _waves(self, submission: Submission) -> int:
        """How many of the jobs that share a GPU's launch must run one after another."""
        task = submission.tasks[0] if submission.rows > 1 and submission.tasks else None
        if isinstance(task, KernelTask) and (device := submission.stream.device).backend.is_gpu:
            loaded_kernel = task.plan.loaded_kernels[device.index]
            assert loaded_kernel is not None and loaded_kernel.entries.batched is not None
            x, y, z = loaded_kernel.geometry.block
            occupancy = loaded_kernel.entries.batched.resident_blocks, x * y * z, loaded_kernel.geometry.shared_mem
            asking = asyncio.shield(self._executor.helpers.run(*occupancy))
            with contextlib.suppress(TimeoutError, Error):
                at_once = max(await asyncio.wait_for(asking, _DRIVER_TIME), loaded_kernel.blocks)
                return -(-submission.rows * loaded_kernel.blocks // at_once)
        return 1


def _progress(submission: Submission) -> object:
    """Returns a value whose change restarts a submission's timer.

    The CPU device runs the rows of a launch in turn, and a batched function begins again when its batch is halved.
    """
    queue = submission.stream.queue
    if submission.rows > 1 and isinstance(queue, CpuQueue) and queue.block_index is not None:
        return queue.block_index[2]
    return submission.begun


def _awaits_predecessor(submission: Submission) -> bool:
    predecessors = (each for task in submission.tasks for each in task.predecessors or () if not each.ended)
    return any(each.submission not in (None, submission) and not each.submission.has_ended for each in predecessors)


def _is_in_setup(task: Task) -> bool:
    if not task.started or not isinstance(task, PythonCall | PlainEagerCall):
        return False
    has_setup = isinstance(task.plan, Function) and task.plan.setup is not None
    return has_setup and task.instance is not None and not task.instance.has_state
