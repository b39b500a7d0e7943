"""Copies of a lone job's medium arrays, which are made in the job's own stream, around its launch.

A transfer stream lets a copy overlap other jobs' kernels, and costs several turns of the loop. The staging buffer
costs a fill and a copy of each result on the host. A job that is alone needs neither. This is for
those that cannot be sent at `submit`, such as one that writes a NumPy array in place.
"""

from collections.abc import Sequence

from aiogpu.backends.interface import Queue
from aiogpu.base.arguments import SMALL, Layout
from aiogpu.base.ordering import READ
from aiogpu.device.device import Device
from aiogpu.device.pinned import COPIED_AT_SUBMIT, bytes_of
from aiogpu.device.pool import Block
from aiogpu.device.stream import Submission
from aiogpu.device.transfers import MEDIUM, stage_and_upload
from aiogpu.engine.operands import HostArray, Operand, Result


class StreamCopy:
    """One operand's block of device memory, and the pinned block that stages its upload and download."""

    __slots__ = ("_block", "_contents", "_is_output", "_nbytes", "_pinned")

    def __init__(self, operand: Operand, block: Block, pinned: Block) -> None:
        self._block, self._pinned = block, pinned
        self._nbytes, self._is_output = operand.nbytes, operand.mode != READ
        self._contents: bytes | memoryview | None = None

    def read(self, operand: Operand) -> None:
        """Takes the values that `copy_in` is to send in this turn of the loop. Raises if the caller changed them."""
        self._contents = None if type(operand) is Result else operand.contents()

    def copy_in(self, submission: Submission) -> None:
        stream, address, nbytes = submission.stream, self._block.address, self._nbytes
        contents, self._contents = self._contents, None
        stream.bytes_out += nbytes * self._is_output
        if contents is None:
            return stream.send(submission, stream.queue.zero, address, nbytes)
        staged = bytes_of(self._pinned, nbytes).data
        return stage_and_upload(submission, staged, self._pinned.address, address, contents)

    def copy_out(self, queue: Queue) -> None:
        if self._is_output:
            queue.copy(self._pinned.address, self._block.address, self._nbytes)

    def deliver(self, operand: Operand, device: Device) -> None:
        """Gives an operand what its job has written. A result stays in the pinned block."""
        if type(operand) is Result:
            operand.array = device.pinned.result_in(self._pinned, Layout(operand.shape, operand.dtype, operand.nbytes))
        else:
            operand.read_staged(bytes_of(self._pinned, self._nbytes).data)


def eligible(operands: Sequence[Operand], device: Device) -> list[Operand]:
    """Returns the operands that are not small, if all of them can be copied in the stream, and else none."""
    found = [each for each in operands if each.needs_block or (each.in_staging and each.nbytes > SMALL)]
    is_brief = sum(each.nbytes for each in found) <= COPIED_AT_SUBMIT
    return found if is_brief and all(_is_eligible(each, device) for each in found) else []


def _is_eligible(operand: Operand, device: Device) -> bool:
    if operand.block is not None or operand.nbytes > MEDIUM or not operand.suits_staging:
        return False
    if type(operand) is not HostArray or operand.in_staging:
        return True
    if operand.mode != READ and operand.dtype.names is not None:  # The loop would write it back field by field.
        return False
    return device.pinned.pages_of(operand.array) is None  # A transfer stream would copy it from where it is.


def assign(operands: Sequence[Operand], device: Device) -> bool:
    """Gives each operand a `StreamCopy`. Returns False, and changes none, unless all the memory is at hand."""
    blocks = []
    for operand in operands:
        if (pinned := device.pinned.take_pinned(operand.nbytes, device)) is None:
            return False
        if (block := device.memory.take_at_once(operand.nbytes)) is None:
            return False
        blocks.append((block, pinned))
    for operand, (block, pinned) in zip(operands, blocks, strict=True):
        operand.stream_copy, operand.address = StreamCopy(operand, block, pinned), block.address
        operand.in_staging = operand.needs_block = False
    return True
