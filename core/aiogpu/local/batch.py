"""A batch: calls of one function that run as one, eagerly on an instance's thread or as a captured graph."""

import asyncio
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from aiogpu.arrays.interop import to_host_in_current_stream
from aiogpu.base import pytorch
from aiogpu.base.arguments import SMALL, Layout
from aiogpu.base.containers import leaves
from aiogpu.base.errors import JobTimeoutError, SetupError
from aiogpu.base.functions import library_of
from aiogpu.base.ordering import READ
from aiogpu.base.state import STARTED
from aiogpu.base.workers import deliverable, release_frames
from aiogpu.device.captures import key_as_given
from aiogpu.device.device import Device
from aiogpu.device.operands import DeviceArray, resample
from aiogpu.device.shared import COPY_THREADS
from aiogpu.device.stream import Stream
from aiogpu.engine.operands import HostArray
from aiogpu.engine.task import Task
from aiogpu.engine.wait_queue import WaitList
from aiogpu.local import captured, function_work
from aiogpu.local.batched_call import BatchedCall
from aiogpu.local.function import FunctionTask
from aiogpu.local.plain_captured import PlainBatchCall, submit_captured
from aiogpu.local.python_call import presented
from aiogpu.local.stacking import left_on_device, padded_rows, split, stack

_BRIEF = 2 * SMALL  # bytes that the loop copies in less time than a round trip to a thread takes
_COPY_SHARE = 2 << 20  # bytes that are worth a thread of their own


class Batch:
    """The calls of one batch, with how their arguments are stacked and their outcomes delivered."""

    def __init__(self, calls: list[BatchedCall], device: Device, on_end: Callable[[Device], None]) -> None:
        first = calls[0]
        self.function, self.devices, self.task_graph, self.device = first.plan, first.devices, first.task_graph, device
        self.label, self.keywords, self.columns = first.plan.name, first.keywords, first.columns()
        self.priority, self.timeout, self.torch_modes = first.priority, first.timeout, first.torch_modes
        self.stays_on_device = first.stays_on_device
        self.calls = calls
        self._waiting, self._on_end = WaitList(*calls), on_end
        self._moved = [0, 0]  # bytes, to the device and back

    def start(self) -> None:
        """Leaves out the calls that have been cancelled. The others no longer can be."""
        self.calls = self._waiting.waiting()
        for call in self.calls:
            call.state, call.device = STARTED, self.device

    def fail(self, error: Exception) -> None:
        for call in self._waiting.waiting():
            self.task_graph.fail(call, error)

    def end(self, outcomes: Sequence[Any], submission: Any) -> None:
        """Ends each call with its result or error. There are none if the batch has failed."""
        task_graph, calls, self.calls = self.task_graph, self.calls, []
        needs_guards = self.stays_on_device and self.device.backend.is_gpu
        for call, outcome in itertools.zip_longest(calls, outcomes):
            if call.wait_list is self._waiting:
                call.wait_list, call.submission = None, submission
                if isinstance(outcome, Exception):
                    task_graph.fail(call, outcome)
                elif needs_guards:
                    function_work.guard_results(outcome, self.device, call.callers_streams.get(self.device, {}))
                task_graph.end(call, outcome)
                call.forget()
        moved = self.devices.shared.moved
        moved["host", self.device.index] += self._moved[0]
        moved[self.device.index, "host"] += self._moved[1]
        self._waiting.tasks.clear()
        self._on_end(self.device)

    def on_device(self, calls: list[BatchedCall]) -> list[Any]:
        """The `Data` and GPU arrays of some calls."""
        positions = [n for n, column in enumerate(self.columns) if column is not None and not column.is_on_host]
        return [call.arguments[position] for position in positions for call in calls]

    def stack_on_device(self, calls: list[BatchedCall], rows: int, views: dict[object, Any]) -> list[Any]:
        """Returns the function's arguments, on a function's thread. `views` has an array for each of `on_device`."""
        values, library = [*calls[0].arguments], library_of(self.function)
        for position, column in enumerate(self.columns):
            if column is None:
                continue
            shape, dtype, nbytes = column.layout(rows)
            if column.is_on_host:
                array = stack(_host_parts(calls, position), np.empty(shape, dtype), self.function.pad)
                array = self.device.backend.from_host(array)
                self._moved[0] += nbytes
            else:
                parts = [views[call.arguments[position]] for call in calls]
                array = stack(parts, np.empty_like(parts[0], dtype, "C", shape=shape), self.function.pad)
            values[position] = presented(array, None, READ, library or ("torch" if column.is_tensor else None))
        return values

    def split(self, returned: Any, calls: list[BatchedCall], rows: int) -> list[Any]:
        prepare = left_on_device if self.stays_on_device else self._to_host
        return split(returned, [call.rows for call in calls], rows, self.label, prepare)

    def _to_host(self, array: Any) -> Any:
        self._moved[1] += 0 if self.function.capture else array.nbytes  # A captured call counts its own.
        return to_host_in_current_stream(array)


class _BatchWork(FunctionTask):
    """The base of the tasks that do a batch's work on a function's thread and stream.

    Its arguments are those of the batch's calls that are on a device. The calls hold them, and keep them in order.
    """

    __slots__ = ("batch",)
    jobs = 0
    obeys_barriers = False  # Its calls have passed theirs, and a later one waits for them.

    def __init__(self, batch: Batch, recipient: Any, work: Any) -> None:
        super().__init__(batch.devices, recipient, work, [])
        self.batch, self.name, self.library = batch, batch.label, "cupy"
        self.device, self.priority, self.torch_modes = batch.device, batch.priority, batch.torch_modes

    def take(self, arguments: list[Any]) -> None:
        self.arguments, self.modes, self.passed = arguments, [READ] * len(arguments), len(arguments)

    def enter(self) -> None:
        try:
            self.arrange()
        except Exception as error:
            self.task_graph.fail_later(self, error)
        self.task_graph.enter(self)

    def take_turn(self) -> None:
        """Does nothing: a batch waits only for an instance, since an older task may be waiting for one of its calls."""

    def complete(self) -> None:
        arrays = [each for each in self.arguments if type(each) is DeviceArray]
        if arrays and self.error is None and (waiting := resample(self, arrays)):
            self.task_graph.conclude(self, functools.partial(self._results_after, waiting))
        else:
            super().complete()

    async def _results_after(self, waiting: Callable[[], Any]) -> Any:
        await waiting()
        return self.results()


class EagerBatch(_BatchWork):
    """A task that stacks the arrays of a batch, calls the function once, and splits the result.

    All three happen on its stream's thread, so that the loop does little for each caller.
    """

    __slots__ = ("_has_begun", "_outcomes")

    def __init__(self, batch: Batch) -> None:
        super().__init__(batch, self, batch.function)
        self.timeout, self._has_begun = batch.timeout, False
        self._outcomes: list[Any] = []

    @property
    def callers(self) -> int:
        return len(self.batch.calls)

    def has_instance(self) -> bool:
        if not self._has_begun and super().has_instance():
            self._has_begun = True
            self.batch.start()
            self.take(self.batch.on_device(self.batch.calls))
        return self._has_begun

    def submit_to(self, stream: Stream) -> None:
        super().submit_to(stream)
        for call in self.batch.calls:
            call.submission = self.submission

    def call(self, values: list[Any]) -> None:
        assert self.instance is not None
        if calls := self.batch.calls:
            body, views = self.instance.bind(self.plan), dict(zip(self.arguments, values, strict=True))
            self.keywords = self.batch.keywords
            with pytorch.in_modes(self.torch_modes):
                self._outcomes = self._run(body, calls, views)
            function_work.wait_for_jax(self._outcomes, may_read_ours=False)

    def _run(self, body: Callable[..., Any], calls: list[BatchedCall], views: dict[object, Any]) -> list[Any]:
        """Returns a result or an error for each call. A batch that fails is halved until the bad calls are isolated."""
        self.begin()  # One caller's fault must not use up the time of the others.
        try:
            rows = sum(call.rows for call in calls)
            return self.batch.split(self.invoke(body, self.batch.stack_on_device(calls, rows, views)), calls, rows)
        except Exception as error:
            release_frames(error)
            if len(calls) == 1:
                return [deliverable(error)]
        half = len(calls) // 2
        return self._run(body, calls[:half], views) + self._run(body, calls[half:], views)

    def done(self) -> bool:
        """Returns False. A batch is its own recipient, so that its calls learn of a timeout before it has ended."""
        return False

    def set_result(self, _: object) -> None:
        """Does nothing: `forget` has given each call its outcome."""

    def set_exception(self, error: Exception) -> None:
        self.batch.fail(error)

    def forget(self) -> None:
        super().forget()
        outcomes, self._outcomes = self._outcomes, []
        self.batch.end(() if self.error else outcomes, self.submission)


class _Copying(_BatchWork):
    """A task that stacks or splits a captured batch on the device. Its callable takes the views of its arguments."""

    __slots__ = ()

    def call(self, values: list[Any]) -> None:
        self.returned = self.plan(dict(zip(self.arguments, values, strict=True)))


class CapturedBatch(Batch):
    """A batch that is stacked while the one before it runs, and then is one call of the captured function."""

    _running: Task | None = None

    def launch(self, turns: asyncio.Semaphore) -> None:
        """`turns` bounds the batches that hold stacked arrays."""
        self.task_graph.reactor.spawn(self._run_in_turn(turns)).add_done_callback(self._finished)

    async def _run_in_turn(self, turns: asyncio.Semaphore) -> list[Any]:
        async with turns:
            self.start()
            return await self._run(self.calls) if self.calls else []

    def _finished(self, work: asyncio.Task[list[Any]]) -> None:
        has_failed = work.cancelled() or work.exception() is not None
        for call in self._waiting.waiting() if has_failed else ():
            self.task_graph.blame(call, work)
        self.end(() if has_failed else work.result(), self._running and self._running.submission)
        self.task_graph.reactor.wake()

    async def _run(self, calls: list[BatchedCall]) -> list[Any]:
        """Returns a result or an error for each call. A batch that fails is halved until the bad calls are isolated."""
        rows = padded_rows(sum(call.rows for call in calls), self.function.max_batch)
        try:
            if self.stays_on_device:
                values = await self._copy(lambda views: self.stack_on_device(calls, rows, views), calls)
                returned = await self._call(values)
                return await self._copy(lambda _: self.split(returned, calls, rows), [])  # type: ignore[no-any-return]
            returned = await self._call(await self._stack_on_host(calls, rows))
            if sum(getattr(each, "nbytes", 0) for each in leaves(returned)) <= _BRIEF:
                return self.split(returned, calls, rows)
            return await self.devices.shared.copiers.run(self.split, returned, calls, rows)
        except Exception as error:
            release_frames(error)
            if isinstance(error, JobTimeoutError) and self._running is not None and self._running.error is error:
                for call in calls:
                    self.task_graph.fail(call, error)
                await self.task_graph.join([self._running])  # It may still be reading their arrays.
                return [error] * len(calls)
            if len(calls) == 1 or isinstance(error, SetupError) or self.task_graph.reactor.error is not None:
                return [error] * len(calls)
        half = len(calls) // 2
        return await self._run(calls[:half]) + await self._run(calls[half:])

    def _call(self, values: list[Any]) -> asyncio.Future[Any]:
        self.task_graph.reactor.check()
        outcome, count = asyncio.Future[Any](), len(values) - len(self.keywords)
        kwargs = dict(zip(self.keywords, values[count:], strict=True))
        self._running = self._plain_call(outcome, values) or captured.inner_call(
            self.devices,
            outcome,
            self.function,
            values[:count],
            self.device,
            self.torch_modes,
            kwargs=kwargs,
            priority=self.priority,
            timeout=self.timeout,
        )
        return outcome

    def _plain_call(self, outcome: asyncio.Future[Any], values: list[Any]) -> Task | None:
        """Enters the call of a small batch of NumPy arrays by the fast path, or returns None."""
        if self.keywords or self.timeout is not None or self.stays_on_device:
            return None
        devices, function, key = self.devices, self.function, key_as_given(values, (), self.torch_modes.autocast)
        signature = devices.captures.of(function).as_given.get(key)
        if signature is None or signature.bytes_in + signature.bytes_out > _BRIEF:
            return None
        name, priority = self.label, self.priority
        return submit_captured(devices, self.device, function, key, outcome, values, name, priority, PlainBatchCall)

    def _copy(self, work: Callable[[dict[object, Any]], Any], calls: list[BatchedCall]) -> asyncio.Future[Any]:
        self.task_graph.reactor.check()
        task = _Copying(self, outcome := asyncio.Future[Any](), work)
        task.take(self.on_device(calls))
        task.enter()
        return outcome

    async def _stack_on_host(self, calls: list[BatchedCall], rows: int) -> list[Any]:
        values, pad, copiers = [*calls[0].arguments], self.function.pad, self.devices.shared.copiers
        for position, column in enumerate(self.columns):
            if column is None:
                continue
            layout, parts = column.layout(rows), _host_parts(calls, position)
            if layout.nbytes <= _BRIEF:
                target = stack(parts, np.empty(layout.shape, layout.dtype), pad)
            else:
                target = await self._pinned(layout)
                shares = _shares(parts, target, min(-(-layout.nbytes // _COPY_SHARE), COPY_THREADS))
                await asyncio.gather(*(copiers.run(stack, *share, pad) for share in shares))
            must_be_tensor = column.is_tensor and library_of(self.function) is None
            values[position] = presented(target, None, READ, "torch") if must_be_tensor else target
        return values

    async def _pinned(self, layout: Layout) -> Any:
        """An array that the device can read where it is, if `pinned_limit` leaves room for one."""
        pinned = self.devices.pinned
        if (block := pinned.take(pinned.pool.block_size(layout.nbytes))) is None:
            return np.empty(layout.shape, layout.dtype)
        await pinned.pin(block.slab.handle, self.device)
        return pinned.view(block, layout)


def _host_parts(calls: list[BatchedCall], position: int) -> list[Any]:
    parts: list[ndarray[Any] | HostArray] = [call.arguments[position] for call in calls]
    return [each if type(each) is ndarray else each.source() for each in parts]  # type: ignore[union-attr]


def _shares(parts: list[Any], target: Any, count: int) -> list[tuple[list[Any], Any]]:
    """Cuts the stacking of `parts` into about `count` pieces. The last has the rows that are left over."""
    step, start, shares = -(-len(parts) // count), 0, []
    for first in range(0, len(parts), step):
        share = parts[first : first + step]
        stop = len(target) if first + step >= len(parts) else start + sum(map(len, share))
        shares.append((share, target[start : (start := stop)]))
    return shares
