"""The launch prologue: stream work that must precede a kernel or function whose arguments are not yet in place."""

from collections.abc import Sequence
from typing import Any

from aiogpu.base.ordering import READ
from aiogpu.device.device import Device
from aiogpu.device.pool import Block
from aiogpu.device.residency import Residency
from aiogpu.device.stream import Stream, Submission
from aiogpu.device.stream_copies import StreamCopy
from aiogpu.engine.operands import Result
from aiogpu.engine.task import Task
from aiogpu.kernels.cost import Cost
from aiogpu.local.device_task import DeviceTask


class LaunchPrologue:
    """The event waits, zero fills and copies that one launch needs first, and the memory to hold until it completes."""

    __slots__ = ("blanks", "copies", "device", "keeps", "stream", "unfilled", "waits")

    def __init__(self, device: Device, stream: Stream) -> None:
        self.stream = stream
        self.device = device
        self.waits: list[Submission] = []
        self.keeps: list[Any] = []
        self.blanks: list[tuple[Block, int]] = []  # to be zeroed, with their sizes
        self.unfilled: list[tuple[int, int]] = []  # to be zeroed only if the launch fails
        self.copies: list[StreamCopy] = []

    def accept(self, task: DeviceTask) -> bool:
        """Adds a task's waits and fills. False if its data is absent or unchecked; the task will then advance again."""
        if not task.fetch(self.device) or (task.operands and not task.checks_written_arrays()):
            return False
        if task.predecessors is not None:
            self.waits += task.predecessors_in_flight()
        if task.memory is not None:
            self.device.memory.end_admission(task)
            self.blanks += [
                (each.block, each.nbytes) for each in task.operands or () if type(each) is Result and each.block
            ]
            for operand in task.operands or ():
                if operand.stream_copy is not None:
                    operand.stream_copy.read(operand)
                    self.copies.append(operand.stream_copy)
        return True

    def block_of(self, task: Task, data: Residency, mode: int) -> Block:
        copy = data.copies[self.device]
        if is_fresh := data.fresh_for is task:
            data.fresh_for = None
        if not copy.valid and (data.needs_zeros or not is_fresh):
            self.blanks.append((copy.block, data.nbytes))
        elif not copy.valid:
            self.unfilled.append((copy.block.address, data.nbytes))
        return data.use(self.device, is_fresh or mode != READ, self.waits, self.keeps)

    def resolve(self, task: DeviceTask, base: int) -> list[Any]:
        """Returns the task's arguments, with an address for each `Data` and operand.

        `base` is the address at which the device sees the staging buffer.
        """
        values = task.place_operands(self.stream, base)
        for position, argument in enumerate(values):
            if isinstance(argument, Residency):
                values[position] = self.block_of(task, argument, task.modes[position]).address
        return values

    def begin(self, cost: Cost | None, expected: float, short: bool, tasks: Sequence[Task]) -> Submission:
        """Begins a submission, with one event wait for each other stream that it needs, and the fills and copies."""
        stream = self.stream
        latest: dict[Stream, Submission] = {}
        for submission in self.waits:
            if (
                submission.stream is not stream
                and submission.fence_value >= latest.get(submission.stream, submission).fence_value
            ):
                latest[submission.stream] = submission
        if latest:
            ahead = max(other.time_until(submission) for other, submission in latest.items())
            if ahead > self.device.horizon:  # The wait would pass for the kernel's own time.
                cost, expected, short = None, expected + ahead, False
        lazy_markers = [other.lazy_marker(submission) for other, submission in latest.items()]
        submission = stream.begin(cost, expected, short, tasks)
        submission.unfilled = self.unfilled
        for lazy_marker in lazy_markers:
            stream.send(submission, lazy_marker.hold, stream.queue)
        for block, nbytes in self.blanks:
            stream.send(submission, stream.queue.zero, block.address, nbytes)
            submission.note_initial_value(block.address)
            self.keeps.append(block)
        for copy in self.copies:
            copy.copy_in(submission)
            self.keeps.append(copy)
        if self.keeps:
            submission.keeps = (submission.keeps, self.keeps)
        return submission

    def copy_out(self) -> None:
        """Calls the driver for the copies that follow the launch."""
        for copy in self.copies:
            copy.copy_out(self.stream.queue)
