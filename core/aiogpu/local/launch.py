"""Kernel launches: each sends one job to a stream, or several as the rows of a batch."""

from collections import deque
from itertools import islice, starmap
from typing import Any

from numpy import ndarray

from aiogpu.backends.interface import Geometry
from aiogpu.base.arguments import Out
from aiogpu.device.device import Device
from aiogpu.device.operands import Signal
from aiogpu.device.residency import Residency
from aiogpu.device.staging import ZEROS
from aiogpu.device.stream import Stream, Submission
from aiogpu.device.views import View
from aiogpu.engine.operands import Result
from aiogpu.engine.wait_queue import WaitList
from aiogpu.kernels.cost import UNKNOWN
from aiogpu.kernels.loaded import LoadedKernel
from aiogpu.local.device_task import DeviceTask
from aiogpu.local.plan import KernelPlan
from aiogpu.local.prologue import LaunchPrologue

_LONGEST_RUN = 256
_FEW = 8
_MOST_FILLS = 64  # ahead of one launch. Each is a driver call, and a full launch queue would block the loop.
_ROWS_A_RUN = 16  # so many rows take about as long again as one
_BLOCKS_ACROSS_THE_BUS = 512  # With more, a copy of the rows is faster than a read of the host's by each block.


class LaunchTask(DeviceTask):
    """The base of tasks that are rows of one kernel's launch."""

    __slots__ = ("outs",)
    plan: KernelPlan
    outs: tuple[tuple[Out, int], ...]  # of a plain job, with their offsets in the staging buffer

    @property
    def label(self) -> str:
        return self.name or self.plan.kernel.label

    @property
    def is_open_ended(self) -> bool:
        """Whether the kernel may wait for the host, or the host for a signal from the kernel."""
        return any(operand.pages is not None or type(operand) is Signal for operand in self.operands or ())

    def pack_arguments(
        self, values: list[Any], pointers: tuple[int, ...], stream: Stream, base: int
    ) -> list[Any] | None:
        """Replaces plain pointer arguments with addresses. None if this device is not the home of all its `Data`."""
        self.outs, has_arrays = (), False
        for position in pointers:
            argument = values[position]
            kind = type(argument)
            if kind is Residency or kind is View:
                if argument.home is not stream.device:
                    return None
                values[position] = argument.address
            else:
                has_arrays = True
        for position in pointers if has_arrays else ():  # Only now, so that nothing is staged in vain.
            argument = values[position]
            kind = type(argument)
            if kind is bytes:
                values[position] = base + stream.staging.put(argument)
                stream.bytes_in += len(argument)
            elif kind is Out:
                offset = stream.staging.put(ZEROS[: argument.nbytes])
                values[position] = base + offset
                self.outs += ((argument, offset),)
                self.batch_key = None
                stream.bytes_out += argument.nbytes
        return values

    def complete(self) -> None:
        if self.operands is None and not self.outs:
            self.task_graph.end(self, None)
        elif self.operands is None and len(self.outs) == 1:
            (shape, dtype, _), offset = self.outs[0]
            result = ndarray(shape, dtype, self.submission.stream.staging.view, offset).copy()  # type: ignore[union-attr]
            self.task_graph.end(self, result)
        else:
            self.operands = [*(self.operands or ()), *(Result.in_staging_at(*each) for each in self.outs)]
            super().complete()

    def forget_cost(self) -> None:
        assert self.device is not None
        self.plan.loaded_kernels[self.device.index].cost.forget()  # type: ignore[union-attr]


class KernelBatch(WaitList[LaunchTask]):
    """The jobs that wait for a compute stream and could share a launch. None of them depends on another."""

    __slots__ = ("_device", "_is_alone", "_key", "_loaded_kernel", "_pool", "_priority", "_shares")

    def __init__(
        self, device: Device, key: object, loaded_kernel: LoadedKernel, first: LaunchTask, is_alone: bool
    ) -> None:
        super().__init__()
        self._device = device
        self._key = key
        self._loaded_kernel = loaded_kernel
        self._priority, self._pool = first.priority, device.lane(first.priority).computes
        self._is_alone = is_alone
        # Jobs that came before their kernel was measured take every stream, however soon it proves to be short.
        self._shares = len(self._pool.streams) if loaded_kernel.cost.seconds >= UNKNOWN else 1
        self._pool.waiters.push(self, first.priority, first.number, key)

    def preferred_stream(self) -> Stream | None:
        return self.tasks[0].preferred_stream()

    def take_more(self, plan: KernelPlan, ready: deque[Any]) -> None:
        """Takes the plain tasks of `plan` from the front of `ready`. They come in runs, and would each end up here."""
        device, tasks = self._device, self.tasks
        for _ in range(min(len(ready), _LONGEST_RUN)):  # A thread may append to it, so it cannot be iterated.
            if (task := ready.popleft()).batch_key is not plan:
                ready.appendleft(task)
                break
            task.device = device
            task.wait_list = self
            tasks.append(task)

    def submit_to(self, stream: Stream) -> None:
        device, loaded_kernel, tasks, most = self._device, self._loaded_kernel, self.tasks, 1
        if loaded_kernel.cost.seconds < device.short_time and not self._is_alone:
            most = loaded_kernel.most_rows
            if self._shares > 1:
                most = min(most, -(-len(tasks) // self._shares))
                self._shares -= 1
        if most < _FEW or len(tasks) < _FEW or not self._launch_by_column(stream, most):
            launch(device, loaded_kernel, stream, tasks, self, most)
        if tasks:
            self._pool.waiters.push(self, self._priority, tasks[0].number, self._key)

    def _launch_by_column(self, stream: Stream, most: int) -> bool:
        """Launches a batch as a `map` does. False unless all are plain, with only `Data` on this device."""
        tasks = list(islice(self.tasks, most))
        arguments = [task.arguments for task in tasks if task.batch_key is not None and task.wait_list is self]
        if len(arguments) < len(tasks) or self._loaded_kernel.prints or (binder := tasks[0].plan.binder) is None:
            return False
        if (rows := binder.pack_columns(list(zip(*arguments, strict=True)), len(tasks), self._device)) is None:
            return False
        _pop(self.tasks, len(tasks))
        send_launch(self._loaded_kernel, stream, tasks, rows)
        return True


def _pop(queue: deque[Any], count: int) -> None:
    if count == len(queue):
        queue.clear()
    else:
        for _ in range(count):
            queue.popleft()


def launch(
    device: Device,
    loaded_kernel: LoadedKernel,
    stream: Stream,
    queue: deque[LaunchTask],
    batch: KernelBatch | None,
    most: int,
) -> None:
    """Launches up to `most` tasks from the front of the queue.

    Small arrays go in the stream's staging buffer. A kernel reads them across the bus, or else from the buffer's mirror
    in device memory.
    """
    staging, cost, pointers = stream.staging, loaded_kernel.cost, loaded_kernel.pointers
    is_mirrored = cost.seconds >= device.short_time or cost.mirrored_runs > 0
    base, start = staging.mirror if is_mirrored else staging.address, staging.used
    tasks: list[LaunchTask] = []
    rows: list[list[Any]] = []
    prologue = None
    while queue and most:
        task = queue.popleft()
        if task.wait_list is not batch:
            continue
        task.wait_list = values = None
        if task.operands is None and task.predecessors is None:
            values = task.pack_arguments([*task.arguments], pointers, stream, base)
        if values is None:
            prologue = prologue or LaunchPrologue(device, stream)
            try:
                if not prologue.accept(task):
                    continue
                values = task.pack_arguments(prologue.resolve(task, base)[: task.plan.count], pointers, stream, base)
            except Exception as error:
                device.task_graph.reject(task, error)
                continue
        tasks.append(task)
        rows.append(values)  # type: ignore[arg-type]
        most = most - 1 if staging.has_room and (prologue is None or len(prologue.blanks) < _MOST_FILLS) else 0
    if tasks:
        send_launch(loaded_kernel, stream, tasks, rows, prologue, range(start, staging.used), is_mirrored)


def send_launch(
    loaded_kernel: LoadedKernel,
    stream: Stream,
    tasks: list[Any],
    rows: list[Any],
    prologue: LaunchPrologue | None = None,
    staged: range = range(0),
    is_mirrored: bool = False,
) -> None:
    """Sends one launch of the argument `rows` to the stream, and marks `tasks` as started."""
    device, staging, cost, first = stream.device, stream.staging, loaded_kernel.cost, tasks[0]
    expected = cost.seconds
    short = expected < device.short_time and first.timeout is None
    if len(rows) > 1:
        expected += expected * (len(rows) / _ROWS_A_RUN if loaded_kernel.entries.batched else len(rows) - 1)
    if first.operands and first.is_open_ended:
        submission = (prologue or stream).begin(None, UNKNOWN, False, tasks)
        submission.open_ended = True
    else:
        submission = (prologue or stream).begin(cost, expected, short, tasks)
    if submission.expected >= UNKNOWN:  # A first launch can itself block, so the device's thread makes it.
        device.gpu.hazards.add(submission)
    if staged and is_mirrored:
        cost.mirrored_runs = max(cost.mirrored_runs - 1, 0)
        host, mirror = staging.address + staged.start, staging.mirror + staged.start
        stream.send(submission, stream.queue.copy, mirror, host, len(staged))
        _send_rows(submission, loaded_kernel, rows)
        if any(task.outs or task.operands for task in tasks):  # or else all that is staged is input
            stream.send(submission, stream.queue.copy, host, mirror, len(staged))
    else:
        if staged:
            submission.reads_mapped = True
        _send_rows(submission, loaded_kernel, rows)
    if prologue is not None and prologue.copies:
        stream.send(submission, prologue.copy_out, depth=len(prologue.copies))
    if loaded_kernel.prints:
        stream.lazy_marker(submission)
        submission.prints = True
        for task in tasks:
            task.operands, task.batch_key = task.operands or [], None
    if not submission.short:
        stream.close(submission)
    submission.rows += len(rows)
    stream.commit(submission, tasks)


def _send_rows(submission: Submission, loaded_kernel: LoadedKernel, rows: list[Any]) -> None:
    stream, signature, geometry = submission.stream, loaded_kernel.signature, loaded_kernel.geometry
    if len(rows) == 1:
        if loaded_kernel.blocks:
            stream.send(
                submission, stream.queue.launch, loaded_kernel.entries.plain, geometry, signature.pack(*rows[0])
            )
        return
    if loaded_kernel.entries.batched is None:
        submission.launches += len(rows) - 1
        stream.shared.launches += len(rows) - 1
        function, packed = loaded_kernel.entries.plain, [*starmap(signature.pack, rows)]
        stream.send(submission, stream.queue.launch_each, function, geometry, packed, depth=len(rows))
        return
    staging, table = stream.staging, b"".join(starmap(signature.pack_row, rows))
    offset = staging.put(table)
    address = staging.address + offset
    if loaded_kernel.blocks * len(rows) > _BLOCKS_ACROSS_THE_BUS:
        stream.send(submission, stream.queue.copy, staging.mirror + offset, address, len(table))
        address = staging.mirror + offset
    geometry = Geometry((*geometry.grid[:2], len(rows)), geometry.block, geometry.shared_mem)
    stream.send(submission, stream.queue.launch, loaded_kernel.entries.batched, geometry, address.to_bytes(8, "little"))
