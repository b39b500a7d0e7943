"""Inline launch: a short job that is awaited while nothing else is under way runs inside the `await`.

The two turns of the loop that it saves are much of such a job's time. The loop still gets a turn each millisecond,
and when that shows other jobs, inline launch is switched off so that they can be batched. An urgent job is launched
inline whatever else is under way.
"""

from collections.abc import Callable, Generator, Sequence
from time import perf_counter as clock
from time import sleep
from typing import Any

from aiogpu.base.arguments import SMALL, Out
from aiogpu.base.ordering import READ
from aiogpu.device import nvtx
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.operands import DeviceArray, resample
from aiogpu.device.stream import Stream, Submission
from aiogpu.engine.job import Job
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.kernels.loaded import LoadedKernel
from aiogpu.local.kernel import KernelTask
from aiogpu.local.plain_captured import PlainCapturedCall
from aiogpu.local.plain_eager import PlainEagerCall

_STREAK = 0.0005
_LONGEST = 3.5  # times `short_time`. To a longer job, the turns add less than a tenth.

_await = Job.__await__


class InlineJob(Job):
    """A job whose `await` first tries an inline launch."""

    __slots__ = ()

    def __await__(self) -> Generator[Any, None, Any]:
        task = self.task
        task.task_graph.reactor.on_lone_await(task)
        return _await(self) if task.error is None or type(self) is InlineJob else self.__await__()


class UrgentFactory(TaskFactory):
    """The factory of an urgent launch spec, whose jobs always try an inline launch."""

    def __init__(self, factory: TaskFactory) -> None:
        self._make, self.keep_for = factory.make, factory.keep_for

    def make(self, recipient: Recipient, arguments: Sequence[Any]) -> Task:
        if type(recipient) is Job:
            recipient.__class__ = InlineJob
        return self._make(recipient, arguments)


class InlineLaunch:
    """The fast path that launches a lone short kernel and spins until it completes, with no turn of the loop."""

    __slots__ = ("_flush", "_task_graph", "_until", "new_job")

    def __init__(self, devices: DeviceSet, flush: Callable[[float], None]) -> None:
        self.new_job: type[Job] = Job
        self._task_graph = devices.shared.task_graph
        self._flush = flush
        self._until = 0.0

    def review(self) -> None:
        """Resets the time limit at each turn. If tasks are ready, enables inline launch only if just one is live."""
        self._until = 0.0
        if ready := len(self._task_graph.ready):
            is_open = ready == 1 == len(self._task_graph.live)
            self.new_job = InlineJob if is_open else Job

    def has_time(self, now: float) -> bool:
        """Whether one more job may run before the loop gets its turn."""
        if not self._until:
            self._until = now + _STREAK
        return now <= self._until

    def run(self, task: Any) -> None:
        task_graph, start = self._task_graph, clock()
        ready = task_graph.ready
        if not self.has_time(start) or task_graph.pending_failures:
            return
        if not ready or ready[0] is not task:
            if not ready and task.submission is not None and len(task_graph.live) == 1:  # It was sent at `submit`.
                self._flush(_LONGEST * task.device.short_time)
            return
        if task.priority > 0:
            if len(ready) == 1 or ready[1].priority <= 0:  # Several urgent jobs are sooner done as a batch.
                self._run_urgent(task, start)
            return
        if len(task_graph.live) != 1 or len(ready) != 1:
            return
        if type(task) in (PlainCapturedCall, PlainEagerCall):
            self._flush(task.device.short_time)
            return
        if not isinstance(task, KernelTask) or task.error is not None:
            return
        device = task.device or task.choose_device()
        loaded_kernel = task.plan.loaded_kernels[device.index]
        if loaded_kernel is None or not device.driver_is_free:
            return
        if loaded_kernel.cost.seconds >= device.short_time and not _is_nearly_short(task, loaded_kernel, device):
            return
        if _is_simple(task, loaded_kernel):
            stream = next(device.computes.turns)
            if not stream.submissions and self._send(task, loaded_kernel, stream, start):
                return
        self._flush(device.short_time)

    def _run_urgent(self, task: Any, start: float) -> None:
        """As `run`, beside other work. An idle stream has no calls left on the device's thread to follow."""
        if isinstance(task, KernelTask) and task.error is None and all(each.ended for each in task.predecessors or ()):
            device = task.device or task.choose_device()
            loaded_kernel, pool = task.plan.loaded_kernels[device.index], device.lane(task.priority).computes
            is_short = loaded_kernel is not None and loaded_kernel.cost.seconds < device.short_time
            if is_short and not pool.waiters and device.may_call_urgently:
                assert loaded_kernel is not None
                stream = pool.choose(None, task.priority) if _is_simple(task, loaded_kernel) else None
                if stream is not None and not stream.submissions and self._send(task, loaded_kernel, stream, start):
                    return
        self._flush(0 if task.device is None else task.device.short_time)

    def _send(self, task: KernelTask, loaded_kernel: LoadedKernel, stream: Stream, start: float) -> bool:
        if (submission := send_inline(task, task.arguments, loaded_kernel, stream)) is None:
            return False
        self._task_graph.ready.popleft()
        complete_inline(task, submission, start)
        return True


def send_inline(
    task: KernelTask,
    values: list[Any],
    loaded_kernel: LoadedKernel,
    stream: Stream,
    around: Callable[[Any], Any] | None = None,
) -> Submission | None:
    """Launches a task in an idle stream, with `values` as its arguments unless it has operands.

    `around` decorates the launch. Returns None if nothing was sent. The usual path will then meet the same error, and
    handle it.
    """
    staging, queue, fence_value = stream.staging, stream.queue, stream.last_fence_value + 1
    try:
        given = [*values] if task.operands is None else task.place_operands(stream, staging.address)
        packed = task.pack_arguments(given, loaded_kernel.pointers, stream, staging.address)
        if packed is not None:
            launch = nvtx.Named(task.label, queue.launch) if stream.is_named else queue.launch
            if around is not None:
                launch = around(launch)
            launch(loaded_kernel.entries.plain, loaded_kernel.geometry, loaded_kernel.signature.pack(*packed))
    except Exception:
        packed = None
    if packed is None:
        staging.reset()
        return None
    stream.last_fence_value = fence_value
    submission = Submission(stream, fence_value, loaded_kernel.cost, True)
    stream.write_fence(submission)
    submission.expected = loaded_kernel.cost.seconds
    return submission


def complete_inline(task: KernelTask, submission: Submission, start: float) -> bool:
    """Spins until the task of `send_inline` has ended. Returns False if that takes so long that the poller must."""
    stream = submission.stream
    stream.commit(submission, (task,))  # The device needs a few microseconds, so this bookkeeping is free.
    counter, fence_value = stream.counter, submission.fence_value
    limit = start + submission.expected + stream.device.short_time
    while counter[0] < fence_value:
        if clock() > limit:
            submission.sent, submission.reads_mapped = start, stream.staging.used > 0
            submission.launches = submission.rows = 1
            stream.adopt(submission)
            return False
        if stream.shared.shares_the_gil:
            sleep(0)
    now = clock()
    stream.complete(submission, now, now - start)
    return True


def _is_simple(task: KernelTask, loaded_kernel: LoadedKernel) -> bool:
    """Whether the job needs nothing in its stream but the launch."""
    is_ready = task.unchecked is None and task.timeout is None and (task.operands is None or _is_at_hand(task))
    return is_ready and loaded_kernel.is_quiet and not loaded_kernel.cost.mirrored_runs


def _is_nearly_short(task: KernelTask, loaded_kernel: LoadedKernel, device: Device) -> bool:
    """Whether a kernel is under `_LONGEST` times `short_time` and has no small arrays, which would need a mirror."""
    has_arrays = task.operands is not None or any(type(each) in (bytes, Out) for each in task.arguments)
    return not has_arrays and loaded_kernel.cost.seconds < _LONGEST * device.short_time


def _is_at_hand(task: KernelTask) -> bool:
    """Whether each of the task's operands is a small staged array, or one that is on the device already."""
    for operand in task.operands or ():
        if operand.in_staging and operand.nbytes <= SMALL:
            continue
        if type(operand) is not DeviceArray or operand.is_copied:
            return False
        if operand.mode != READ and operand.was_changed is not None:
            if resample(task, [operand]) or operand.was_changed():
                return False
            operand.unwatch()
    return len(task.arguments) == task.plan.count
