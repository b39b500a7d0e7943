"""`Flow`, the public interface that turns sequential code into a task graph."""

import asyncio
import contextlib
from collections.abc import Callable, Coroutine, Iterator, Sequence
from types import TracebackType
from typing import Any, Literal, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike

from aiogpu.base.arguments import ShapeLike, integer
from aiogpu.base.errors import ArgumentError, BusyError, ClosedError, DependencyError
from aiogpu.base.values import show
from aiogpu.engine.internal_task import suppress_unretrieved
from aiogpu.flow import bodies, inline, loops
from aiogpu.flow.access_tracker import AccessTracker
from aiogpu.flow.builder import Compound, TaskBuilder
from aiogpu.flow.calls import builder_of, plain_task
from aiogpu.flow.dot import dot
from aiogpu.flow.logical import Logical, unwrap
from aiogpu.flow.partition import run_partitioned
from aiogpu.flow.repeat import Loop, repeating
from aiogpu.flow.runner import Runner
from aiogpu.flow.scope import Scope
from aiogpu.flow.state import LogicalState
from aiogpu.flow.task import FlowTask, Task
from aiogpu.flow.task_buffer import TaskBuffer
from aiogpu.kernels.kernel import Kernel
from aiogpu.spec.graph import Graph


class _Parent(NamedTuple):
    """What a nested flow takes from the flow around it."""

    scope: Scope
    tracker: AccessTracker
    handles: dict[LogicalState, Logical]
    place: int | str | None
    enter_child: Callable[[], None]
    exit_child: Callable[[int], None]  # takes the nested flow's count of tasks


class Flow:
    """A sequence of tasks whose results are those of running them one at a time. Enter it with `async with`."""

    def __init__(
        self, runner: Runner, *, deferred: bool = False, stream: Any = None, parent: _Parent | None = None
    ) -> None:
        self.task_count = 0
        self._stream = stream
        self._parent = parent
        self._task_buffer = parent.scope.task_buffer if parent else TaskBuffer(runner, deferred=bool(deferred))
        self._scope = Scope(self._task_buffer, parent.scope if parent else None)
        self._tracker = parent.tracker if parent else AccessTracker(self._scope)
        self._handles = parent.handles if parent else {}
        self._place = parent.place if parent else None
        self._first = 0  # the place of its first job in the failure tracker
        self._last: int | None = None  # the place after its last job, once it has ended
        self._is_open = self._has_child = False

    async def __aenter__(self) -> Self:
        if self._is_open or self._last is not None:
            raise ClosedError("a flow can be entered only once")
        task_buffer = self._task_buffer
        if self._parent is not None:
            await task_buffer.drain()
            self._parent.enter_child()
        if self._stream is not None:
            if not task_buffer.runner.is_local:
                raise ArgumentError("a flow on a server cannot follow a stream of this machine")
            task_buffer.sender.stream_wait = asyncio.ensure_future(task_buffer.runner.wait(self._stream))
            suppress_unretrieved(task_buffer.sender.stream_wait)  # The flow's jobs fail with it.
        self._first, self._is_open = len(task_buffer.failure_tracker), True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """Waits for the tasks, and writes back the arrays that no failure has touched. If cancelled, does neither."""
        self._is_open, has_finished, cause = False, False, None
        try:
            if error is None or isinstance(error, Exception):
                cause, has_finished = await self._finish(is_clean=error is None), True
        finally:
            self._close(cancels=not has_finished)
        if cause is not None and cause is not error:
            raise cause

    async def _finish(self, *, is_clean: bool) -> BaseException | None:
        """Returns the first cause, if a task has failed."""
        task_buffer, failure_tracker, withheld = self._task_buffer, self._task_buffer.failure_tracker, []
        self._tracker.gather_visible(self._scope)
        await task_buffer.drain()
        if is_clean and self._stream is not None and not self._scope.changed:
            await task_buffer.hand_over(self._stream)
        else:
            await failure_tracker.settle(self._first)
            withheld = await self._scope.write_back()
        cause = failure_tracker.report(self._first)
        if cause is None and withheld and is_clean and self._parent is not None:  # The failure may be another flow's.
            return DependencyError(f"{withheld[0]!r} was not written back, because a task has failed")
        return cause

    def _close(self, *, cancels: bool) -> None:
        task_buffer = self._task_buffer
        if self._parent is None:
            task_buffer.close()
        else:
            self._parent.exit_child(self.task_count)
            if cancels:  # As cancelled jobs, its tasks taint the data of the flow around it.
                task_buffer.flush()
                task_buffer.sender.drain_now()
        if cancels:
            task_buffer.failure_tracker.cancel(self._first)
        self._last = len(task_buffer.failure_tracker)
        self._scope.close()
        self._tracker.forget_ended()

    @property
    def phase(self) -> Literal["setup", "submitted", "finalized"]:
        if self._last is not None:
            return "finalized"
        has_sent = self.task_count > (len(self._task_buffer.pending) if self._task_buffer.deferred else 0)
        return "submitted" if has_sent else "setup"

    @property
    def submission_time(self) -> float:
        """The seconds spent planning and submitting the flow's tasks."""
        return self._task_buffer.sender.seconds

    @property
    def replay_count(self) -> int:
        """The number of times that tasks have been submitted as a graph."""
        return self._task_buffer.sender.replays

    def data(
        self,
        array: Any = None,
        *,
        shape: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Logical:
        """Makes data of the flow: from an array, which is written back at the end, or from a shape, as scratch."""
        self._check_open()
        if (array is None) == (shape is None) or (
            array is not None and dtype is not None and not isinstance(array, list)
        ):
            raise ArgumentError("flow.data takes an array, or else shape= and dtype=")
        if shape is None:
            return self._handle(self._scope.adopt(unwrap(array), dtype, name))
        return self._handle(self._scope.scratch(shape, "float64" if dtype is None else dtype, name))

    def token(self, name: str | None = None) -> Logical:
        """Makes a token, which orders the tasks that take it and is not passed to their work."""
        self._check_open()
        return self._handle(self._scope.token(name))

    def _handle(self, data: LogicalState) -> Logical:
        if data not in self._handles:
            self._handles[data] = Logical(self._tracker, data)
        return self._handles[data]

    def submit(self, work: Any, /, *args: Any, **options: Any) -> FlowTask:
        """Adds a task: a kernel or a function as for `Scheduler.submit`, or a `Graph` with its ports by name."""
        task_buffer = self._task_buffer
        if not self._is_open:
            self._check_open()
        if self._place is not None and options.get("device") is None:
            options["device"] = self._place
        if task_buffer.expected:
            try:
                task = task_buffer.expected[len(task_buffer.pending)]
                if task.call == (work, args, options):
                    self.task_count += 1
                    task_buffer.pending.append(task)
                    return task
            except (IndexError, ValueError, RuntimeError):  # The epoch is longer, or an array has no truth value.
                pass
        added: FlowTask | None
        if (added := plain_task(task_buffer, work, args, options)) is not None:
            task_buffer.add(added)
        elif type(work) is Graph:
            parts = [*map(self._add, inline.builders_of(self._scope, work, args, options))]
            added = Compound(task_buffer.failure_tracker, parts[-1].name, parts)
        else:
            added = self._add(builder_of(task_buffer, work, args, options))
        self.task_count += 1
        return added

    def _add(self, builder: TaskBuilder) -> Task:
        device = builder.spec.device
        builder.check()
        for argument, _ in builder.uses:
            if type(argument) is not LogicalState:
                self._scope.refuse_claimed(argument, builder.spec.label)
        for reducing in builder.resets:
            loops.reset(self._tracker, reducing, None if device == "host" else device)
        for data, mode in builder.accesses:
            self._tracker.note(data, mode)
        return builder.add()

    def parallel_for(
        self,
        space: Any,
        body: str,
        /,
        *,
        devices: Sequence[Any] | None = None,
        partition: Literal["blocked", "cyclic", "tiled"] = "blocked",
        tile: int | None = None,
        halo: int | None = None,
        device: Any = None,
        name: str = "parallel_for",
        preamble: str | None = None,
        **arguments: Any,
    ) -> FlowTask:
        """Runs a body of CUDA C++ for each index `i, j, k` of a shape, or of a box of `(start, stop)` pairs.

        `preamble` goes ahead of the kernel, for includes and device functions.
        """
        self._check_open()
        box = bodies.box_of(space)
        loop = loops.Body(
            self._tracker, name, bodies.Source(body, "" if preamble is None else preamble), arguments, len(box)
        )
        if devices is None:
            if partition != "blocked" or tile is not None or halo is not None:
                raise ArgumentError(f"{name} takes partition=, tile= and halo= only with devices=")
            task: FlowTask = loop.run(box, self._device_for(name, device))
        else:
            indices = tuple(map(self._index, devices)) if np.iterable(devices) else ()
            if not indices or device is not None:
                raise ArgumentError(f"{name} takes device=, or one or more devices=")
            task = run_partitioned(loop, box, indices, partition, tile, halo)
        self.task_count += 1
        return task

    def launch(
        self,
        work: str | Kernel,
        /,
        *args: Any,
        device: Any = None,
        name: str | None = None,
        preamble: str | None = None,
        **named: Any,
    ) -> FlowTask:
        """Runs a cooperative grid that fills the device.

        A body sees `grid`, `block`, its thread's `rank` and their number `size`. A kernel takes its arguments by
        position, and `block` and `shared_mem` by name.
        """
        if isinstance(work, Kernel):
            if preamble is not None:
                raise ArgumentError(f"preamble= goes with a body; put it in the source of {work.label}")
            options = {"block": bodies.THREADS, **named, "cooperative": True, "device": device, "name": name}
            return self.submit(work, *args, **options)
        self._check_open()
        if args:
            raise ArgumentError("the arguments of a body are given by name")
        name = name or "launch"
        source = bodies.Source(work, "" if preamble is None else preamble)
        task = loops.Body(self._tracker, name, source, named, 0).launch(self._device_for(name, device))
        self.task_count += 1
        return task

    def flush(self) -> None:
        """Ends an epoch: starts to send the tasks that a deferred flow has held."""
        self._check_open()
        self._task_buffer.flush()
        if self._scope.holds_callers_data:  # The caller's next job on it must come after them.
            self._task_buffer.sender.drain_now()

    def fence(self) -> Coroutine[Any, Any, None]:
        """Waits until all tasks so far have ended. It raises the first cause if one has failed."""
        self._check_open()
        self._tracker.gather_visible(self._scope)
        self.flush()
        return self._fence()

    async def _fence(self) -> None:
        await self._task_buffer.sender.drain()
        await self._task_buffer.failure_tracker.settle()
        if (cause := self._task_buffer.failure_tracker.report()) is not None:
            raise cause

    @contextlib.contextmanager
    def on(self, device: Any) -> Iterator[None]:
        """Tasks in the block that name no device run on this one, which may be "host"."""
        self._check_open()
        outer = self._place
        self._place = device if isinstance(device, str) and device == "host" else self._index(device)
        try:
            yield
        finally:
            self._place = outer

    def repeat(
        self, times: int | None = None, *, until: Logical | None = None, every: int = 1
    ) -> contextlib.AbstractAsyncContextManager[Loop]:
        """Records the tasks of an `async with` block, and runs them `times` times, or `until` some data is true.

        `until` is checked once in `every` rounds, and `times` is then an upper limit.
        """
        self._check_open()
        if times is None and until is None:
            raise ArgumentError("repeat takes a count, or until=, or both")
        if until is not None and not (isinstance(until, Logical) and until.size == 1):
            raise ArgumentError(f"until= takes a flow's data of one element, got {show(until)}")
        return repeating(
            self._tracker, None if times is None else integer("times", times), until, integer("every", every, 1)
        )

    def flow(self) -> "Flow":
        """Returns a nested flow, which can use this one's data. Its own data is written back when it ends."""
        self._check_open()
        parent = _Parent(self._scope, self._tracker, self._handles, self._place, self._enter_child, self._exit_child)
        return Flow(self._task_buffer.runner, parent=parent)

    def _enter_child(self) -> None:
        self._check_open()
        if self._has_child:  # Each would take the tasks of the other for its own.
            raise BusyError("a flow has one flow open inside it at a time; for more, use scheduler.flow()")
        self._has_child = True

    def _exit_child(self, task_count: int) -> None:
        self.task_count += task_count
        self._has_child = False

    def dot(self) -> str:
        """Returns the flow's tasks and the data between them, as Graphviz source."""
        task_buffer = self._task_buffer
        task_buffer.sender.drain_now()
        return dot(
            [
                *task_buffer.failure_tracker.entries[self._first : self._last],
                (task_buffer.pending if self._is_open else [], 1),
            ]
        )

    def _check_open(self) -> None:
        if not self._is_open:
            raise ClosedError("enter the flow with `async with` first" if self._last is None else "the flow has ended")

    def _index(self, device: Any) -> int:
        return integer("a device", getattr(device, "index", device), 0, len(self._task_buffer.scheduler.devices) - 1)

    def _device_for(self, name: str, device: Any) -> int | None:
        device = self._place if device is None else device
        if isinstance(device, str):
            raise ArgumentError(f"{name} is CUDA C++, so it needs a device's index, got {show(device)}")
        return None if device is None else self._index(device)
