"""The base of kernel, function and replay tasks: it gets their arrays to a stream, and their results back."""

import asyncio
from collections.abc import Callable
from typing import Any

from aiogpu.base.ordering import READ
from aiogpu.base.state import PREPARING, WAITING
from aiogpu.base.workers import notify, release_frames
from aiogpu.device import stream_copies
from aiogpu.device.device import Device
from aiogpu.device.function_streams import FunctionStream
from aiogpu.device.operands import DeviceArray, collect, fill, resample_inputs
from aiogpu.device.residency import Residency
from aiogpu.device.staging import ZEROS
from aiogpu.device.stream import Stream, Submission
from aiogpu.device.stream_pool import StreamPool
from aiogpu.engine.internal_task import Wait
from aiogpu.engine.operands import Operand, Result
from aiogpu.engine.wait_queue import WaitList
from aiogpu.kernels.cost import UNKNOWN
from aiogpu.local import kept, placement
from aiogpu.local.binding import LocalTask

_ANY_LOAD = 1000 * UNKNOWN
# A stream at both limits takes no more successors, since they could not be cancelled there.
_LONG_WAIT, _FEW_SUBMISSIONS = 0.05, 8


class DeviceTask(LocalTask):
    """A task that runs in a device's stream. It prepares its memory, waits for a stream, and collects its results."""

    __slots__ = ()

    def choose_device(self) -> Device:
        self.device = device = self.devices.only or placement.place(self.devices, self)
        return device

    def prepare(self, device: Device) -> None:
        """Suspends the task until its device memory is ready. That work may overlap with its predecessors' kernels."""
        is_in_place = all(data.fresh_for is self or data.is_on(device) for data in self.data())
        if is_in_place or not self.wait_for_predecessors():
            self.state, self.memory, self.batch_key = PREPARING, device.memory, None
            self.task_graph.reactor.spawn(self._prepare(device)).add_done_callback(self._prepared)

    async def _prepare(self, device: Device) -> None:
        data, operands = set(self.data()), self.own_operands()
        blocked = [operand for operand in operands if operand.needs_block and operand.block is None]
        await device.open()
        await device.memory.admit(self)
        blocks = await device.memory.reserve(self, data, [operand.nbytes for operand in blocked])
        for operand in operands:
            if operand.pages is not None:
                await self.devices.pinned.pin(operand.pages, device)
        for each in data:
            await each.bring(device, self)
        for operand, block in zip(blocked, blocks, strict=True):
            if self.error is None:
                operand.block = block
                await fill(operand, device, block, self)

    def plan_stream_copies(self, device: Device) -> bool:
        """Plans to copy a lone task's medium arrays in its own stream, if it can.

        Returns False if its `Data` has yet to come, in which case the task will advance again.
        """
        if len(self.task_graph.live) == 1 and (operands := stream_copies.eligible(self.operands or (), device)):
            if not self.fetch(device):
                return False
            if stream_copies.assign(operands, device):
                device.memory.await_release(self, self.data())
        return True

    def _prepared(self, preparing: asyncio.Task[None]) -> None:
        if self.state is PREPARING:
            self.state = WAITING
        self.task_graph.blame(self, preparing)
        self.task_graph.resume(self)

    def chain(self, device: Device, is_short: bool) -> bool:
        """Handles a task with unfinished predecessors. Returns True if it has been submitted or made to wait.

        If they are all about to end, it returns False: any stream will do, with event waits. Otherwise the task goes
        directly behind a predecessor, or waits on the host. On another stream, its event wait would block unrelated
        jobs.
        """
        anchor, ahead, longest = None, 0.0, 0.0
        for submission in self.predecessors_in_flight():
            stream = submission.stream
            if self.timeout is not None or stream.device.backend.kind != device.backend.kind:
                return self._wait_on_host(device)
            if stream.device is not device and not stream.has_lazy_marker(submission):
                recorded = device.reactor.loop.create_future()  # by the other device's thread
                stream.device.call(notify, device.reactor.loop, recorded.set_result, None)
                self.task_graph.suspend(self, recorded)
                return True
            remaining = stream.time_until(submission)
            longest = max(longest, remaining)
            if stream.device is device and remaining >= ahead and self._may_share(stream):
                anchor, ahead = submission, remaining
        if longest < device.horizon:
            return False
        if anchor is not None:
            stream = anchor.stream
            is_next = anchor is stream.submissions[-1] or (is_short and stream.load - ahead < device.horizon)
            has_room = stream.has_room(_ANY_LOAD if len(stream.submissions) < _FEW_SUBMISSIONS else _LONG_WAIT)
            if is_next and has_room and device.lane(self.priority).computes.admit(stream, self.priority):
                self.submit_to(stream)
                return True
        return self._wait_on_host(device)

    def _may_share(self, stream: Stream) -> bool:
        """Whether a predecessor's stream is of the kind that this task could take."""
        return stream.is_urgent == (self.priority > 0) and not isinstance(stream, FunctionStream)

    def _wait_on_host(self, device: Device) -> bool:
        device.memory.end_admission(self)
        return self.wait_for_predecessors()

    def predecessors_in_flight(self) -> list[Submission]:
        return [
            submission
            for predecessor in self.predecessors or ()
            if not predecessor.ended
            and (submission := predecessor.submission) is not None
            and submission.elapsed is None
        ]

    def preferred_stream(self) -> Stream | None:
        for predecessor in reversed(self.predecessors or ()):
            submission: Submission | None = predecessor.submission
            if submission is None or submission.is_copy or not self._may_share(submission.stream):
                continue
            if predecessor.device is self.device:
                return submission.stream
        return None

    def submit_to(self, stream: Stream) -> None:
        raise NotImplementedError

    def place_operands(self, stream: Stream, base: int) -> list[Any]:
        """Stages the small operands, and returns the task's arguments with an address in place of each operand."""
        for operand in self.operands or ():
            if operand.in_staging:
                is_result = isinstance(operand, Result)
                operand.offset = stream.staging.put(ZEROS[: operand.nbytes] if is_result else operand.contents())
                stream.bytes_in += 0 if is_result else operand.nbytes
                stream.bytes_out += 0 if operand.mode == READ else operand.nbytes
                operand.address = base + operand.offset
            elif operand.block is not None:
                operand.address = operand.block.address
        return [each.root().address if isinstance(each, Operand) else each for each in self.arguments]

    def checks_written_arrays(self) -> bool:
        """Raises if the caller has changed a GPU array that the task is about to write.

        Returns False if the check has to wait, in which case the task will advance again.
        """
        if waiting := resample_inputs(self, has_run=False):
            Wait(self.task_graph, "the check of an array", waiting).hold(self)
            return False
        for operand in self.operands or ():
            if type(operand) is DeviceArray and operand.mode != READ:
                operand.check_unchanged(self.label)
                operand.unwatch()
        return True

    def trust_the_caller(self) -> None:
        for operand in self.operands or ():
            if type(operand) is DeviceArray:
                operand.unwatch()
        if self.submission is not None and self.submission.signalled and self.submission.error is None:
            self.release_successors()

    def complete(self) -> None:
        task_graph, submission = self.task_graph, self.submission
        assert submission is not None
        needs_time = submission.prints
        try:
            if resample_inputs(self, has_run=True):
                needs_time = True
            if self in task_graph.conversions and self.error is None:
                kept.adopt_outs(self)
            for operand in self.operands or ():
                if operand.mode != READ and self.error is None:
                    if operand.in_staging:
                        operand.read_staged(submission.stream.staging.view)
                    elif operand.stream_copy is not None:
                        operand.stream_copy.deliver(operand, self.device)
                    needs_time = needs_time or operand.needs_block
        except Exception as error:
            task_graph.fail(self, error)
        if needs_time and self.error is None:
            self.task_graph.conclude(self, self._collect)
        else:
            task_graph.end(self, None if self.error else self.results())

    async def _collect(self) -> Any:
        assert self.device is not None and self.submission is not None
        if waiting := resample_inputs(self, has_run=True):
            await waiting()
        if self.submission.prints:
            await self.task_graph.reactor.helpers.run(self.submission.stream.lazy_marker(self.submission).marker.flush)
        for operand in self.own_operands():
            if operand.mode != READ and operand.block is not None:
                await collect(operand, self.device, operand.block, self)
        return self.results()

    def waits_for_loads(self, device: Device) -> bool:
        """Holds back a kernel that may wait for the host until pending module loads end. Returns whether it did.

        No module can be loaded while such a kernel runs, and the host may be awaiting a load.
        """
        if not device.backend.stalls or device.gpu.may_wait_for_host():
            return False
        Wait(self.task_graph, "a load", lambda: self.task_graph.reactor.until(device.gpu.may_wait_for_host)).hold(self)
        return True

    def run_on_worker(self, submission: Submission, work: Callable[[], object]) -> None:
        """Runs `work`, which may block, on the stream's thread, and then writes the submission's fence value."""
        submission.stream.device.gpu.hazards.add(submission)
        submission.stream.device.after_calls(submission.stream.worker.post, self._work, submission, [work])

    def _work(self, submission: Submission, box: list[Callable[[], object]]) -> None:
        submission.stream.attempt(submission, box.pop(), ())  # What it holds is free by the time that its end is seen.
        release_frames(submission.error)
        submission.stream.write_fence(submission)
        notify(self.task_graph.reactor.loop, self._worked, submission)

    def _worked(self, submission: Submission) -> None:
        if not self.ended and submission.error is None:
            self.release_successors()
        self.task_graph.reactor.wake()

    def results(self) -> Any:
        arrays = [operand.array for operand in self.operands or () if type(operand) is Result]
        return arrays[0] if len(arrays) == 1 else tuple(arrays) or None

    def fetch(self, device: Device) -> bool:
        """Starts moving the task's `Data` to the device. Returns whether all is there or on its way by small copy.

        If not, the task will advance again. New zeros that it writes need no copy: its prologue fills their block.
        """
        for position, data in enumerate(self.arguments):
            if not isinstance(data, Residency) or data.home is device or data.is_on(device):
                continue
            if data.fresh_for is self:
                if data.place_fresh(device):
                    continue
                self.prepare(device)
                return False
            if self.modes[position] != READ and data is data.whole and data.place_blank(device):
                continue
            data, small_copies = data.whole, device.lane(self.priority).small_copies
            (stream,) = small_copies.streams
            if data.is_one_small_copy() and not stream.has_room(device.horizon):
                self.enqueue(small_copies, self._fetch_again)
                return False
            if not data.is_one_small_copy() or not data.send_small_copy(device, stream):
                self.prepare(device)
                return False
        return True

    def _fetch_again(self, _: Stream) -> None:
        assert self.device is not None
        if self.fetch(self.device):
            self.task_graph.resume(self)

    def enqueue(self, stream_pool: StreamPool, submit_to: Callable[[Stream], None]) -> None:
        stream_pool.waiters.push(_StreamWait(self, stream_pool, submit_to), self.priority, self.number)


class _StreamWait(WaitList[DeviceTask]):
    """One task's entry in a stream pool's wait queue."""

    def __init__(self, task: DeviceTask, stream_pool: StreamPool, submit_to: Callable[[Stream], None]) -> None:
        super().__init__(task)
        self._stream_pool = stream_pool
        self._submit_to = submit_to

    def preferred_stream(self) -> Stream | None:
        stream = self.tasks[0].preferred_stream()
        return stream if stream in self._stream_pool.streams else None

    def submit_to(self, stream: Stream) -> None:
        for task in self.waiting():
            task.wait_list = None
            try:
                self._submit_to(stream)
            except Exception as error:
                task.task_graph.reject(task, error)
