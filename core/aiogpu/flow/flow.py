"""Sequential code in, a task graph out."""

import asyncio
import contextlib
from collections.abc import Iterator, Sequence
from types import TracebackType
from typing import Any, Literal, Self

from numpy.typing import DTypeLike

from aiogpu.arguments import ShapeLike, integer, write
from aiogpu.errors import ArgumentError, ClosedError
from aiogpu.flow import bodies
from aiogpu.flow.dot import dot
from aiogpu.flow.logical import FlowTask, Logical, Reduce
from aiogpu.flow.partition import spread
from aiogpu.flow.repeat import Loop, repeating
from aiogpu.flow.scope import Scope
from aiogpu.flow.tasks import inline, make_task, plain_task
from aiogpu.flow.track import Track, room_of
from aiogpu.graphs.graph import Graph
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.values import show


class Flow:
    """Its results are those of running its tasks one at a time. Enter it with `async with`."""

    _track: Track
    _scope: Scope

    def __init__(
        self, scheduler: Any, *, deferred: bool = False, stream: Any = None, parent: "Flow | None" = None
    ) -> None:
        self.task_count = 0
        self._scheduler = scheduler
        self._stream = stream
        self._parent = parent
        self._track = parent._track if parent else Track(scheduler, deferred=bool(deferred), room=room_of(scheduler))
        self._scope = Scope(self._track, parent._scope if parent else None)
        self._places: list[Any] = parent._places if parent else []
        self._first = 0  # its place in the log
        self._is_open = self._has_ended = False

    async def __aenter__(self) -> Self:
        if self._is_open or self._has_ended:
            raise ClosedError("a flow can be entered only once")
        if self._parent is not None:
            self._parent._admit()
            self._track.flush()
        if self._stream is not None:
            self._track.gate = asyncio.ensure_future(self._scheduler.wait(self._stream))
        self._first, self._is_open = len(self._track.log), True
        return self

    async def __aexit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        """It waits for the tasks, and writes back the arrays that no failure has touched."""
        track, self._is_open = self._track, False
        try:
            if error is not None and track.is_holding:
                track.abandon()
            if error is None or isinstance(error, Exception):
                await self._finish(hands_over=error is None and self._stream is not None)
        except BaseException:
            track.cancel(self._first)
            raise
        finally:
            if not isinstance(error, Exception | None):
                track.cancel(self._first)
            self._has_ended = True
            self._scope.close()
        if isinstance(error, Exception | None) and (cause := track.first_cause(self._first)) not in (None, error):
            raise cause

    async def _finish(self, *, hands_over: bool) -> None:
        changed = self._scope.gather_changes()
        self._track.flush()
        if hands_over and not changed:
            await self._track.hand_over(self._stream)
        else:
            await self._track.settle(self._first)
            await self._scope.write_back(changed)

    @property
    def phase(self) -> Literal["setup", "submitted", "finalized"]:
        if self._has_ended:
            return "finalized"
        has_sent = self.task_count > (len(self._track.pending) if self._track.deferred else 0)
        return "submitted" if has_sent else "setup"

    @property
    def submission_time(self) -> float:
        """The seconds that planning and submitting its tasks has taken."""
        return self._track.submission_time

    @property
    def replay_count(self) -> int:
        """How often tasks have left as a graph."""
        return self._track.replays

    def data(
        self,
        array: Any = None,
        *,
        shape: ShapeLike | None = None,
        dtype: DTypeLike | None = None,
        name: str | None = None,
    ) -> Logical:
        """From an array, to which it is written back at the end, or from a shape, as scratch."""
        self._admit()
        if (array is None) == (shape is None) or (
            array is not None and dtype is not None and not isinstance(array, list)
        ):
            raise ArgumentError("flow.data takes an array, or else shape= and dtype=")
        if shape is None:
            return self._scope.adopt(array, dtype, name)
        return self._scope.scratch(shape, "float64" if dtype is None else dtype, name)

    def token(self, name: str | None = None) -> Logical:
        """It orders the tasks that take it, and is not passed to their work."""
        self._admit()
        return self._scope.token(name)

    def submit(self, work: Any, /, *args: Any, **options: Any) -> FlowTask:
        """Takes a kernel or a function as `Scheduler.submit` does, or a `Graph` with its ports by name."""
        track = self._track
        if not self._is_open:
            self._admit()
        if self._places and options.get("device") is None:
            options["device"] = self._places[-1]
        if len(track.pending) < len(track.expected):
            task = track.expected[len(track.pending)]
            try:
                is_same = task.call == (work, args, options)
            except (ValueError, RuntimeError):  # An array has no truth.
                is_same = False
            if is_same:
                self.task_count += 1
                track.pending.append(task)
                return task
        if type(work) is Graph:
            task = inline(self, work, args, options)
        else:
            task = track.add(plain_task(track, work, args, options) or make_task(self, work, args, options))
        self.task_count += 1
        return task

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
        **arguments: Any,
    ) -> FlowTask:
        """Runs a body of CUDA C++ for each index `i, j, k` of a shape, or of a box of `(start, stop)` pairs."""
        self._admit()
        box = bodies.box_of(space)
        if devices is None:
            if partition != "blocked" or tile is not None or halo is not None:
                raise ArgumentError(f"{name} takes partition=, tile= and halo= only with devices=")
            task = self._loop(name, body, box, arguments, device)
        else:
            indices = [self._index(each) for each in devices]
            if not indices or device is not None:
                raise ArgumentError(f"{name} takes device=, or one or more devices=")
            seen, options = self._prepare_body(name, body, arguments, len(box), None, notes=False)
            task = spread(self, name, body, box, seen, options, indices, partition, tile, halo)
        self.task_count += 1
        return task

    def launch(
        self, work: str | Kernel, /, *args: Any, device: Any = None, name: str | None = None, **named: Any
    ) -> FlowTask:
        """Runs a cooperative grid that fills the device.

        A body sees `grid`, `block`, its thread's `rank` and their number `size`. A kernel takes its arguments by
        position, and `block` and `shared_mem` by name.
        """
        if isinstance(work, Kernel):
            options = {"block": bodies.THREADS, **named, "cooperative": True, "device": device, "name": name}
            return self.submit(work, *args, **options)
        self._admit()
        if args:
            raise ArgumentError("the arguments of a body are given by name")
        seen, options = self._prepare_body(name or "launch", work, named, 0, device)
        options |= {"block": bodies.THREADS, "cooperative": True}
        self.task_count += 1
        return self._add_unchecked(bodies.grid_launch(work, seen), bodies.values(seen, self._scope.workspace), options)

    def flush(self) -> None:
        """Ends an epoch: sends the tasks that a deferred flow has held."""
        self._admit()
        self._track.flush()

    def fence(self) -> Any:
        """Awaitable: all tasks so far have ended. It raises the first cause if one has failed."""
        self._admit()
        self._scope.gather_changes()
        self._track.flush()
        return self._fence()

    async def _fence(self) -> None:
        await self._track.settle()
        if (cause := self._track.first_cause()) is not None:
            raise cause

    @contextlib.contextmanager
    def on(self, device: Any) -> Iterator[None]:
        """Tasks in the block that name no device run on this one, which may be "host"."""
        self._admit()
        self._places.append(device if isinstance(device, str) and device == "host" else self._index(device))
        try:
            yield
        finally:
            self._places.pop()

    def repeat(
        self, times: int | None = None, *, until: Logical | None = None, every: int = 1
    ) -> contextlib.AbstractAsyncContextManager[Loop]:
        """Records the tasks of an `async with` block, and runs them `times` times, or `until` some data is true.

        That is looked at after `every` so many rounds, and `times` is then the most.
        """
        self._admit()
        if times is None and until is None:
            raise ArgumentError("repeat takes a count, or until=, or both")
        if until is not None and not (isinstance(until, Logical) and until.size == 1):
            raise ArgumentError(f"until= takes a flow's data of one element, got {show(until)}")
        return repeating(
            self._track, None if times is None else integer("times", times), until, integer("every", every, 1)
        )

    def flow(self) -> "Flow":
        """A flow inside this one. It can use this one's data, and its own is written back when it ends."""
        self._admit()
        return Flow(self._scheduler, parent=self)

    def dot(self) -> str:
        """Its tasks and the data between them, for Graphviz."""
        return dot([*self._track.log[self._first :], (self._track.pending, 1)])

    def _admit(self) -> None:
        if not self._is_open:
            raise ClosedError("the flow has ended" if self._has_ended else "enter the flow with `async with` first")

    def _index(self, device: Any) -> int:
        return integer("a device", getattr(device, "index", device), 0, len(self._scheduler.devices) - 1)

    def _loop(self, name: str, body: str, box: bodies.Box, arguments: dict[str, Any], device: Any = None) -> FlowTask:
        seen, options = self._prepare_body(name, body, arguments, len(box), device)
        kernel, shape = bodies.loop(body, seen, box)
        return self._add_unchecked(
            kernel, (*bodies.values(seen, self._scope.workspace), *sum(box, ())), options | shape
        )

    def _prepare_body(
        self, name: str, body: str, given: dict[str, Any], dimensions: int, device: Any, *, notes: bool = True
    ) -> tuple[list[bodies.Argument], dict[str, Any]]:
        if not isinstance(body, str):
            raise ArgumentError(f"the body of {name} must be a string of CUDA C++, got {show(body)}")
        seen, tokens = bodies.arguments_of(given, dimensions)
        accesses = [*((each.value, each.role.mode) for each in seen if each.is_data), *tokens]
        for data, mode in accesses:
            data._admit(self._track, mode, name)
        for data, mode in accesses if notes else ():
            data._note(mode)
        options: dict[str, Any] = {"name": name, **({"uses": tokens} if tokens else {})}
        if device is not None or self._places:
            options["device"] = self._places[-1] if device is None else self._index(device)
        return seen, options

    def _add_unchecked(self, work: Any, args: Sequence[Any], options: dict[str, Any]) -> FlowTask:
        return self._track.add(make_task(self, work, args, options, is_checked=True))

    def _initialize(self, reducing: Reduce) -> None:
        identity = reducing.target.dtype.type(bodies.identity(reducing.operator, reducing.target.dtype))
        body = f"x({', '.join('0' * len(reducing.target.shape))}) = value;"
        self._loop(f"reset {reducing.target.name}", body, ((0, 1),), {"x": write(reducing.target), "value": identity})
