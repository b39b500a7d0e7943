"""The fast path of an uncaptured function: a call on arrays and scalars, with no options.

The loop sleeps while a function runs, and code on a core that has slept is several times slower. So this path does
little: it copies NumPy arrays at `submit`, and the function's thread uploads them into the array library's own memory.
That thread also takes the second sample of a GPU array. Calls queue on it, and it goes from one to the next with no
turn of the loop.
"""

import contextlib
import contextvars
import functools
import itertools
from collections.abc import Sequence
from time import perf_counter as clock
from typing import Any

import numpy as np
from numpy import ndarray

from aiogpu.arrays.conversion import as_library
from aiogpu.arrays.guards import current
from aiogpu.arrays.interop import GpuArray, adopt_on_gpu, extent_of, is_tensor, to_host_in_current_stream
from aiogpu.base import pytorch
from aiogpu.base.arguments import SCALARS, SMALL, Access
from aiogpu.base.errors import Error
from aiogpu.base.functions import Library, check_returned, identity
from aiogpu.base.ordering import READ, READ_WRITE, Regions
from aiogpu.base.workers import notify
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.instances import Instance, Instances
from aiogpu.device.operands import DeviceArray
from aiogpu.device.pinned import COPIED_AT_SUBMIT
from aiogpu.device.stream import Stream, Submission
from aiogpu.engine.operands import HostArray, Operand
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_graph import TaskGraph
from aiogpu.kernels.cost import UNKNOWN
from aiogpu.local import function_work, placement

_DTYPES = frozenset(map(np.dtype, "?BbhilefdFD"))  # those that CuPy and PyTorch both have
_MOST_COPIED = 64 << 20  # bytes of large arrays that the pending calls of one callable may hold copies of
_FEW_QUEUED = 3


class PlainEagerCall(Task):
    """The task of such a call. A NumPy array that it only reads is replaced by a copy, and any other by an operand."""

    __slots__ = (
        "_decision",
        "blocks",
        "callable_id",
        "context",
        "instance",
        "instances",
        "later",
        "library",
        "returned",
        "sent",
        "values",
        "writable",
    )
    task_graph: TaskGraph
    device: Device
    operands: list[Operand]
    instance: Instance | None
    instances: Instances

    def __init__(
        self, task_graph: TaskGraph, recipient: Recipient, work: Any, library: Library | None, name: str
    ) -> None:
        super().__init__(task_graph, recipient, work, (), (), None, name)
        self.operands, self.instance, self.library, self.callable_id = [], None, library, id(identity(work))
        self.context: Any = contextvars.copy_context(), pytorch.current_modes()
        self.blocks: list[object] = []  # of pinned memory, under its copies
        self.later: PlainEagerCall | None = None  # the call that is queued behind it
        self.sent: Sequence[Any] = ()  # its arguments, for its thread: a failure clears `arguments`
        self.values: list[Any] | None = None  # what the function is to get, once that is uploaded
        self.writable: list[tuple[HostArray, Any]] = []  # each with a view of its upload, and in the end its bytes
        self.returned: Any = None
        # Whether it runs, once that is decided. Its thread and a cancel race to say so, and `setdefault` is atomic.
        self._decision: dict[str, bool] = {}

    @property
    def started(self) -> bool:
        return self._decision.get("runs", False)

    @property
    def is_active(self) -> bool:
        return super().is_active and self._decision.get("runs", True)

    def stop(self) -> bool:
        return not self._decision.setdefault("runs", False)

    def bind(self, arguments: Sequence[Any], on_gpu: dict[int, GpuArray]) -> None:
        self.arguments = bound = [*arguments]
        for position, argument in enumerate(arguments):
            if type(argument) not in SCALARS:
                array, mode = argument if type(argument) is Access else (argument, READ_WRITE)
                if position in on_gpu:
                    bound[position] = self._bind_gpu_array(on_gpu[position], mode, type(argument) is Access)
                elif mode == READ and self.device.backend.is_gpu:
                    bound[position] = self.device.pinned.copy_of(array, self.device, self.blocks)
                elif mode == READ:  # The function gets this very copy, and may keep it.
                    bound[position] = array.copy()
                else:
                    bound[position] = operand = HostArray(array, mode)
                    self.operands.append(operand)
                    operand.borrow(self)

    def _bind_gpu_array(self, array: GpuArray, mode: int, is_declared: bool) -> DeviceArray:
        """Orders and samples a GPU array. The caller's stream is the default one, which the thread will wait for."""
        self.operands.append(operand := DeviceArray(array, mode, self.device))
        operand.tensor = array.owner if is_tensor(array.owner) else None
        operand.given = None if mode == READ else array.owner
        if is_declared and mode != READ and operand.tensor is not None:
            current.guards.raise_version(operand.tensor, None)
        operand.order(self, mode)
        try:
            operand.watch(self)
        except Error as error:
            self.task_graph.fail_later(self, error)
        return operand

    def advance(self) -> None:
        if self.instance is None and (self.wait_for_predecessors() or not self.instances.acquire(self)):
            return
        assert self.instance is not None and self.instance.stream is not None
        device, stream = self.device, self.instance.stream
        if not stream.is_open:
            self.task_graph.suspend(self, device.reactor.spawn(device.open_stream(stream)))
            return
        submission = stream.begin(None, UNKNOWN, False, (self,))
        stream.commit(submission, (self,), launches=0, release=False)
        stream.last_call = submission.fence_value
        device.gpu.hazards.add(submission)
        self.sent = self.arguments
        if len(stream.submissions) > 1:
            earlier = stream.submissions[-2]
            device.gpu.hazards.discard(earlier)  # The last stands for them all, since it ends last.
            earlier.tasks[0].later = self  # type: ignore[attr-defined]
        else:
            self._decision["runs"] = True
        device.after_calls(stream.worker.post, self._work, submission)
        if self.successors is not None:
            self._share_with(self.instances.after(self))

    def _share_with(self, later: Task | None) -> None:
        """Queues the next call on the same thread, if it is of this kind and waits for nothing else."""
        if type(later) is PlainEagerCall and later.waiting == 1 and later in (self.successors or ()):
            assert self.successors is not None
            if self.shares_queue_with(later) and all(each is self or each.ended for each in later.predecessors or ()):
                self.successors.remove(later)
                later.waiting = 0
                later.join(self)
                self.task_graph.resume(later)

    def shares_queue_with(self, later: "PlainEagerCall") -> bool:
        """Whether it has been sent, and to the queue that a later call needs.

        Consumers of its result must take that first, since it may be a buffer that the later call fills again.
        """
        is_there = self.submission is not None and self.submission.stream.is_urgent == (later.priority > 0)
        return is_there and self.dependents is None

    def join(self, earlier: "PlainEagerCall") -> None:
        """Takes the instance of the call before it. If it is cancelled, it still ends only after that one."""
        assert earlier.instance is not None
        self.instance, self.predecessors = earlier.instance, [earlier]
        self.instance.queued += 1

    def _work(self, submission: Submission) -> None:
        """Runs on the stream's thread. While many calls are queued, the loop finds their ends by polling."""
        stream, reactor = submission.stream, self.task_graph.reactor
        if self._decision.setdefault("runs", self.error is None):
            stream.attempt(submission, self._run, (submission,))
        function_work.end_call(submission)
        if len(stream.worker.backlog) <= _FEW_QUEUED:
            notify(reactor.loop, reactor.turn_now)

    def _run(self, submission: Submission) -> None:
        stream = submission.stream
        function_work.run_in(stream, functools.partial(self._call, submission))
        if self.device.backend.is_gpu:
            function_work.guard_results(self.returned, self.device, {})
        if sampled := [each for each in self.sent if type(each) is DeviceArray and each.sample is not None]:
            stream.queue.mark().wait()  # Unlike a bare wait, a marker also follows the default stream.
            for operand in sampled:
                operand.resample_and_check(self.label)
        if self.writable:
            stream.queue.synchronize()  # The function may have made another stream current.
            self.writable = [(operand, to_host_in_current_stream(view).tobytes()) for operand, view in self.writable]
            stream.bytes_out += sum(operand.nbytes for operand, _ in self.writable)

    def _call(self, submission: Submission) -> None:
        assert self.instance is not None
        stream, has_arrays = submission.stream, not SCALARS.issuperset(map(type, self.sent))
        values, self.values = self.values or self.upload(stream), None
        for operand in self.sent:
            if type(operand) is DeviceArray and operand.mode != READ:
                operand.resample_and_check(self.label)
        if has_arrays:
            stream.queue.synchronize()  # The function may reach them from any stream.
        if self.later is not None:
            with contextlib.suppress(Exception):  # That call will try again, and fail by itself.
                self.later.values = self.later.upload(stream)
        body, (context, modes) = self.instance.bind(self.plan), self.context
        submission.begun = clock()
        with pytorch.in_modes(modes):
            returned = context.run(body, *values)
        function_work.wait_for_jax(returned, may_read_ours=has_arrays)
        check_returned(returned, self.label)
        self.returned = returned

    def upload(self, stream: Stream) -> list[Any]:
        """Starts to copy its arrays to the device, in the current stream. Returns the function's arguments."""
        values, self.writable = [*self.sent], []
        for position, argument in enumerate(self.sent):
            if type(argument) is DeviceArray:
                values[position] = as_library(argument.array.owner, self.library)
            elif type(argument) not in SCALARS:
                array = argument if type(argument) is ndarray else argument.source().copy()
                if array is argument and self.library != "torch":
                    array.flags.writeable = False
                values[position] = value = self.device.backend.from_host(array, self.library)
                stream.bytes_in += array.nbytes
                if array is not argument:  # The function may reshape its own.
                    self.writable.append((argument, value.detach() if self.library == "torch" else value.view()))
        return values

    def complete(self) -> None:
        try:
            for operand, contents in self.writable if self.error is None else ():
                operand.write_back(contents)
        except Exception as error:
            self.task_graph.fail(self, error)
        self.task_graph.end(self, self.returned)

    def withdraw(self) -> None:
        if self.instance is None and self.task_graph.reactor.error is None:
            self.instances.withdraw(self)

    def forget(self) -> None:
        if self.task_graph.reactor.error is None:  # or else its thread may still be running it
            self.instances.leave(self.instance)
            self.plan = self.context = self.returned = self.instance = self.later = self.values = None
            self.blocks, self.sent, self.writable = [], (), []
            del self.instances


def submit_eager(
    devices: DeviceSet,
    device: Device | None,
    work: Any,
    library: Library | None,
    recipient: Recipient,
    arguments: Sequence[Any],
    name: str,
    priority: int,
) -> PlainEagerCall | None:
    """Enters a plain call, or returns None with no effect."""
    task_graph = devices.shared.task_graph
    on_gpu: dict[int, GpuArray] = {}
    if (large := _large_bytes(arguments, task_graph.regions, on_gpu)) is None:
        return None
    if on_gpu:
        if (device := device or devices.only) is None or not device.backend.is_gpu:
            return None
        if any(array.ordinal != device.backend.ordinal for array in on_gpu.values()):
            return None
    task = PlainEagerCall(task_graph, recipient, work, library, name)
    task.priority = priority
    device = device or devices.only or placement.in_turn(devices, task, (), lambda each: each.functions.of(work).calls)
    instances = device.functions.of(work)
    if large * instances.calls > _MOST_COPIED or any(device.backend.current_streams()):
        return None
    task.device, task.instances = device, instances.enter()
    task.bind(arguments, on_gpu)
    last = instances.last
    if type(last) is PlainEagerCall and not last.ended and last.shares_queue_with(task) and not task_graph.gates:
        task.join(last)
        instances.set_last(task)
    else:
        instances.order(task)
    task_graph.enter(task)
    return task


def _large_bytes(arguments: Sequence[Any], regions: Regions, on_gpu: dict[int, GpuArray]) -> int | None:
    """The bytes of a plain call's NumPy arrays that are not small, or None if the call is not plain.

    Its GPU arrays are added to `on_gpu`, by position.
    """
    large, arrays, writes = 0, [], False
    for position, argument in enumerate(arguments):
        if type(argument) in SCALARS:
            continue
        array, mode = argument if type(argument) is Access else (argument, READ_WRITE)
        if type(array) is not ndarray:
            if (found := adopt_on_gpu(array)) is None:
                return None
            if (regions.writers if mode == READ else regions.overlapping)(extent_of(found)):
                return None
            on_gpu[position] = found
            continue
        if array.dtype not in _DTYPES:
            return None
        if mode == READ:
            if array.nbytes > SMALL:
                large += array.nbytes if array.flags.c_contiguous else COPIED_AT_SUBMIT + 1
            if regions.any_written and regions.writers(extent_of(array)):
                return None
        elif array.nbytes > SMALL or not array.flags.writeable or regions.overlapping(extent_of(array)):
            return None
        arrays.append(array)
        writes = writes or mode != READ
    if writes and any(np.may_share_memory(*pair) for pair in itertools.combinations(arrays, 2)):
        return None
    return large if large <= COPIED_AT_SUBMIT else None
