"""One stream of a device: its submissions in flight, and the counter that says which of them have completed."""

import asyncio
import contextlib
import enum
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter as clock
from typing import Any, Final

from aiogpu.backends.interface import Marker, Queue
from aiogpu.base.errors import ArgumentError
from aiogpu.base.state import CHAINABLE, STARTED
from aiogpu.base.workers import Workers, deliverable
from aiogpu.device.driver import DeviceDriver, Hazard
from aiogpu.device.markers import LazyMarker, after_marker
from aiogpu.device.staging import StagingBuffer
from aiogpu.engine.task import Task
from aiogpu.kernels.cost import UNKNOWN, Cost

NOT_YET: Final = math.inf
_MAX_DEPTH = 128  # driver calls in flight; near 1,000 the next one would block
_LAUNCHES_PER_SUBMISSION = 32
_STALL_TIME = 0.02
_COPY_TIME = 5e-6  # what a device copy of small arrays adds to a launch


class StreamState(enum.StrEnum):
    """The state of a stream: idle, or the kind of its oldest unfinished submission."""

    READY = "READY"
    WAIT_KERNEL = "WAIT_KERNEL"
    WAIT_COPY = "WAIT_COPY"


class Submission(Hazard):
    """One or more launches or copies in a stream, whose end is reported by one write of the stream's counter.

    It has ended once the counter reaches its `fence_value`. Short launches share a submission to save such writes.
    """

    __slots__ = (
        "begun",
        "callbacks",
        "cost",
        "depth",
        "elapsed",
        "error",
        "expected",
        "fence_value",
        "initial_values",
        "is_copy",
        "keeps",
        "launches",
        "lazy_marker",
        "open_ended",
        "prints",
        "reads_mapped",
        "rows",
        "sent",
        "short",
        "signalled",
        "stream",
        "tasks",
        "unfilled",
    )

    def __init__(self, stream: "Stream", fence_value: int, cost: Cost | None, short: bool) -> None:
        self.stream = stream
        self.fence_value = fence_value
        self.cost = cost  # None if its time says nothing about one kernel
        self.short = short
        self.tasks: list[Task] = []
        self.expected = 0.0
        self.launches = self.rows = self.depth = 0
        self.is_copy = self.open_ended = self.prints = self.reads_mapped = False
        self.lazy_marker: LazyMarker | None = None
        self.keeps: object = None  # memory that must not be used again before it completes
        self.unfilled: Sequence[tuple[int, int]] = ()  # the address and size of each new block that it must fill
        self.initial_values: dict[int, Any] | None = None  # of the blocks that it fills, by address; None for zeros
        self.callbacks: list[Callable[[], object]] | None = None
        self.elapsed: float | None = None  # set when it completes
        # The thread that calls the driver sets these.
        self.sent = NOT_YET  # It began no earlier than this,
        self.begun = NOT_YET  # and no later than this, unless other work was ahead of it.
        self.signalled = False
        self.error: Exception | None = None

    @property
    def has_ended(self) -> bool:
        return self.stream.counter[0] >= self.fence_value

    @property
    def is_running(self) -> bool:
        return not self.has_ended

    @property
    def may_block_driver(self) -> bool:
        return self.open_ended or (not self.signalled and self.expected >= UNKNOWN)

    def note_initial_value(self, address: int, value: Any = None) -> None:
        """Records a block's first value, which a snapshot needs if the device never gets as far as filling it."""
        if self.initial_values is None:
            self.initial_values = {}
        self.initial_values[address] = value

    def on_completion(self, callback: Callable[[], object]) -> None:
        if self.callbacks is None:
            self.callbacks = []
        self.callbacks.append(callback)

    async def wait_complete(self) -> None:
        if self.elapsed is None:
            completed = asyncio.Event()
            self.on_completion(completed.set)
            await completed.wait()
        if self.error is not None:
            raise self.error

    def call_back(self) -> None:
        callbacks, self.callbacks = self.callbacks or (), None
        for callback in callbacks:
            callback()


class Stream:
    """A device's stream. Each submission in it ends by writing its fence value to a counter in mapped memory.

    `state`, `elapsed`, `done` and `synchronize` are public.
    """

    READY, WAIT_KERNEL, WAIT_COPY = StreamState

    queue: Queue  # These three are there once the device is open.
    staging: StagingBuffer
    counter_address: int
    users = 0  # calls of a function that have the stream to themselves
    last_call = 0  # the fence value of the latest function call, whose thread waits for its end and wakes the loop
    is_named = False  # whether a profiler is to be told what its calls are for

    def __init__(self, device: DeviceDriver, name: str, level: int = 0) -> None:
        self.device, self.shared = device, device.shared
        self.name = name
        self.set_level(level)
        self.counter: Sequence[int] = (0,)
        self.submissions: deque[Submission] = deque()
        self.open_submission: Submission | None = None  # the last one, while short launches may still join it
        self.load = 0.0  # the seconds that its submissions are expected to take
        self.depth = 0
        self.seen_busy = 0.0  # when the poller last found the first submission unfinished
        self.last_completion = 0.0
        self.stalls_at = _STALL_TIME  # the age at which the first submission may be stuck
        self.worker = Workers(name)  # for calls that may block, such as a function's
        self.committing: Sequence[Task] = ()  # whose launch is being sent
        self.launches_per_submission = _LAUNCHES_PER_SUBMISSION  # short launches that may share a fence value
        self.on_new_submission: Callable[[Submission], None] | None = None  # may send work at a submission's start
        self.last_fence_value = 0
        self.bytes_in = self.bytes_out = 0  # of the arrays that the loop has staged
        self.busy_time = 0.0
        self._earliest_start = 0.0

    def set_level(self, level: int) -> None:
        """Sets the level that its queue has, or is to have."""
        self.level, self.is_urgent = level, level > 0
        self._call = self.device.call_urgently if level else self.device.call

    def __repr__(self) -> str:
        return f"<Stream {self.name}>"

    def __cuda_stream__(self) -> tuple[int, int]:
        self.device.open_now()
        if self.queue.handle is None:
            raise ArgumentError(f"{self.name} is not a CUDA stream")
        return 0, self.queue.handle

    @property
    def state(self) -> StreamState:
        for submission in self.submissions:
            if not submission.has_ended:
                return StreamState.WAIT_COPY if submission.is_copy else StreamState.WAIT_KERNEL
        return StreamState.READY

    @property
    def elapsed(self) -> float:
        """The seconds that it has been busy in all."""
        return self.busy_time + (max(self.age(clock()), 0) if self.submissions else 0)

    def done(self) -> bool:
        """Whether the jobs and copies that were sent to it have ended. It never blocks."""
        return not self.submissions or self.submissions[-1].has_ended

    async def synchronize(self) -> None:
        """Waits for all that is in the stream, whoever put it there."""
        self.shared.reactor.admit()
        await synchronize([self])

    def age(self, now: float) -> float:
        """How long the first submission has run, at least."""
        return now - max(self.submissions[0].begun, self.last_completion)

    def has_room(self, load: float) -> bool:
        return self.load < load and self.depth < _MAX_DEPTH and self.staging.has_room

    def time_until(self, submission: Submission) -> float:
        """The seconds that are expected to pass before `submission` completes."""
        seconds = self.load
        for later in reversed(self.submissions):
            if later is submission:
                break
            seconds -= later.expected
        return seconds

    def has_lazy_marker(self, submission: Submission) -> bool:
        """Requests a marker after `submission`. Returns whether it is recorded, so that another device can use it."""
        return self.lazy_marker(submission).is_made

    def begin(self, cost: Cost | None, expected: float, short: bool, tasks: Sequence[Task] = ()) -> Submission:
        """Returns the submission for one more launch: the open one if a short launch can join it, or else a new one.

        The poller signals a short submission. The caller must `signal` any other. `tasks` name the launch.
        """
        submission, self.committing = self.open_submission, tasks
        if submission is not None and short and submission.launches < self.launches_per_submission:
            if submission.cost is not cost:
                submission.cost = None
        else:
            if not self.submissions:
                self.shared.busy_streams.append(self)
            elif not short:
                if self.last_call != self.last_fence_value:  # A running function has the stream to itself.
                    self.lazy_marker(self.submissions[-1])  # Later waits for those must not include this launch.
            elif submission is not None:
                self.signal(submission)
            self.last_fence_value += 1
            submission = Submission(self, self.last_fence_value, cost, short)
            self.submissions.append(submission)
            if self.on_new_submission is not None:
                self.on_new_submission(submission)
            if short:
                self.open_submission = submission
        submission.launches += 1
        submission.expected += expected
        self.load += expected
        return submission

    def commit(self, submission: Submission, tasks: Sequence[Task], launches: int = 1, *, release: bool = True) -> None:
        """Marks tasks as sent in a submission. With `release`, their successors may be sent behind them."""
        self.committing = ()
        self.shared.launches += launches
        submission.tasks += tasks
        release = release and submission.error is None
        for task in tasks:
            task.submission, task.wait_list = submission, None
            if release and task.batch_key is not None and task.successors is None:  # Nothing can block a plain task.
                task.state = CHAINABLE
            else:
                task.state = STARTED
                if release:
                    task.release_successors()

    def adopt(self, submission: Submission) -> None:
        """Starts tracking a submission that was sent to this stream while it was idle, without `begin`."""
        self.shared.busy_streams.append(self)
        self.submissions.append(submission)
        self.load = submission.expected

    def expect(self, submission: Submission, expected: float) -> None:
        self.load += expected - submission.expected
        submission.expected = expected

    def send(self, submission: Submission, function: Callable[..., object], *args: Any, depth: int = 1) -> None:
        """Makes a driver call for a submission, now or on the device's thread. An error becomes the submission's."""
        submission.depth += depth
        self.depth += depth
        self._call(self.attempt, submission, function, args)

    def attempt(self, submission: Submission, function: Callable[..., object], args: tuple[Any, ...]) -> Any:
        if submission.sent == NOT_YET:
            submission.sent = clock()
        try:
            return function(*args)
        except BaseException as error:
            submission.error = submission.error or deliverable(error)
        for address, nbytes in submission.unfilled:  # Later jobs must not find what the blocks held before.
            with contextlib.suppress(Exception):  # The context is lost, and its memory with it.
                self.queue.zero(address, nbytes)
        return None

    def signal(self, submission: Submission) -> None:
        """Ends a submission by queueing the write of its fence value."""
        self.open_submission = None
        self._call(self.write_fence, submission)

    def close(self, submission: Submission) -> None:
        """As `signal`, for kernels that are not short. Beside a long one, any call to the driver may block."""
        self.signal(submission)
        if submission.expected > self.device.horizon:
            self.device.gpu.hazards.add(submission)

    def write_fence(self, submission: Submission) -> None:
        try:
            self.queue.signal(self.counter_address, submission.fence_value)
        except Exception as error:  # Without its counter the stream is of no more use.
            self.device.note_fault(error)
        if submission.begun == NOT_YET:
            submission.begun = clock()
        submission.signalled = True

    def lazy_marker(self, submission: Submission) -> LazyMarker:
        """Returns a marker that follows `submission`, and follows no long work that came later."""
        if submission.lazy_marker is None:
            if self.open_submission is not None:
                self.signal(self.open_submission)
            lazy_marker = LazyMarker()
            self.send(self.submissions[-1], lazy_marker.record, self.queue)
            for earlier in reversed(self.submissions):
                if earlier.lazy_marker is not None:
                    break
                earlier.lazy_marker = lazy_marker
        assert submission.lazy_marker is not None
        return submission.lazy_marker

    def marker_after(self, submission: Submission) -> Marker:
        """As `lazy_marker`, but it blocks until the device's thread has recorded the marker."""
        lazy_marker, caught_up = self.lazy_marker(submission), threading.Event()
        self.device.call(caught_up.set)
        caught_up.wait()
        return lazy_marker.marker

    def discard_estimates(self) -> None:
        """Stops counting anything in the stream as short, once the first submission has outrun its estimate."""
        if self.open_submission is not None:
            self.signal(self.open_submission)
        self.expect(self.submissions[0], UNKNOWN)
        for submission in self.submissions:
            submission.short = False

    def retire(self, now: float) -> None:
        """Removes the first submission, which has ended, measures its time and completes it."""
        submission = self.submissions.popleft()
        seen_busy, last_completion = self.seen_busy, self.last_completion
        at_least = seen_busy - max(submission.begun, last_completion)
        if submission.rows and submission.error is None:
            self._measure(submission, max(at_least, 0.0), now - max(submission.sent, self._earliest_start))
        self._earliest_start, self.last_completion = seen_busy, now
        self.load = self.load - submission.expected if self.submissions else 0.0
        self.depth -= submission.depth
        self.stalls_at = _STALL_TIME
        self.device.gpu.hazards.discard(submission)

        self.complete(submission, now, max(now - max(submission.sent, last_completion), 0.0))

    def complete(self, submission: Submission, now: float, elapsed: float) -> None:
        """Ends the tasks of a submission that the device has finished, and records it in any trace."""
        submission.elapsed = elapsed
        self.busy_time += elapsed
        tasks, submission.tasks = submission.tasks, []
        for trace in self.shared.traces:
            trace.record(submission, tasks, now)
        if submission.error is not None:
            for task in tasks:
                self.shared.task_graph.fail(task, submission.error)
        if submission.callbacks is not None:
            submission.call_back()
        self.shared.task_graph.complete(tasks)
        submission.keeps = submission.initial_values = None
        if not self.submissions:
            self.staging.reset()

    def _measure(self, submission: Submission, at_least: float, at_most: float) -> None:
        short_time = self.device.short_time
        if submission.cost is not None:
            submission.cost.observe(at_least / submission.rows, at_most / submission.launches)
            slow = self.device.horizon if self.is_urgent else short_time  # Urgent work often waits for an SM.
            if submission.reads_mapped and at_least > slow * submission.launches:
                # It may be rereading its arrays across the bus. Copy them, until that has cost as much as this did.
                submission.cost.mirrored_runs = int(at_least / _COPY_TIME)
        elif at_least > self.device.horizon:  # One of several kernels was slow, so each must be measured alone.
            for task in submission.tasks:
                task.forget_cost()


async def synchronize(streams: Sequence[Stream], tasks: Sequence[Task] = ()) -> None:
    """Waits for `tasks`, and for all that is in the streams, which are of one device."""
    device = streams[0].device
    device.reactor.check()
    device.reactor.flush()
    # A function may be capturing a graph in its stream, which a marker would invalidate.
    waits = [after_marker(device, each.queue.mark) for each in streams if device.is_open and not each.users]
    in_flight = [task for stream in streams for submission in stream.submissions for task in submission.tasks]
    await device.task_graph.join([*tasks, *in_flight])
    for wait in filter(None, waits):
        await wait()
