"""The copies of a job that is sent at `submit`, which pass through its stream's staging buffer and the mirror of that.

The stream is idle, so the job has all of both, and takes no block from a pool but for a result.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.pages import Pages, is_result
from aiogpu.base.arguments import SMALL, Layout, Out
from aiogpu.device.pinned import PinnedMemory
from aiogpu.device.pool import Block
from aiogpu.device.stream import Submission
from aiogpu.device.transfers import stage_and_upload
from aiogpu.engine.operands import Result
from aiogpu.engine.task import Task


def can_stage(array: NDArray[Any]) -> bool:
    """Whether an input may be staged: it is contiguous, and not a large array of `Scheduler.pinned`."""
    return array.flags.c_contiguous and (array.nbytes <= SMALL or Pages.under(array) is None or is_result(array))


class StagedCopies:
    """The uploads, fills and downloads of one submission. The caller ensures that its arrays fit the buffer."""

    __slots__ = ("_pinned", "_results", "_submission")

    def __init__(self, submission: Submission, pinned: PinnedMemory, keep: object) -> None:
        """`keep` is what else must last until the submission completes."""
        self._submission, self._pinned = submission, pinned
        self._results: list[tuple[Result, Block]] = []
        submission.keeps = keep, self._results

    def upload(self, array: NDArray[Any], address: int = 0) -> int:
        """Copies an array to `address`, or else to the mirror. Returns where it is."""
        staging = self._submission.stream.staging
        offset = staging.reserve(array.nbytes)
        address, contents = address or staging.mirror + offset, array.ravel().view(np.uint8).data
        stage_and_upload(self._submission, staging.view[offset:], staging.address + offset, address, contents)
        return address

    def zeros(self, nbytes: int) -> int:
        """Returns the address of new zeros in the mirror."""
        stream = self._submission.stream
        address = stream.staging.mirror + stream.staging.reserve(nbytes)
        stream.send(self._submission, stream.queue.zero, address, nbytes)
        return address

    def download(self, out: Out, address: int) -> Result:
        """Copies a result to a pinned block that it can keep, or else to the staging buffer."""
        stream = self._submission.stream
        staging = stream.staging
        if out.nbytes > SMALL and (block := self._pinned.take_pinned(out.nbytes, stream.device)) is not None:
            self._results.append((result := Result(out), block))
            target = block.address
        else:
            is_mirrored = 0 <= (offset := address - staging.mirror) < staging.used
            result = Result.in_staging_at(out, offset if is_mirrored else staging.reserve(out.nbytes))
            target = staging.address + result.offset
        stream.send(self._submission, stream.queue.copy, target, address, out.nbytes)
        stream.bytes_out += out.nbytes
        return result

    def finish(self, task: Task) -> None:
        """Ends the submission, and enters its task as sent. The device is at work, so what follows costs no time."""
        submission, stream = self._submission, self._submission.stream
        stream.signal(submission)
        submission.rows = 1
        if stream.staging.used:  # Its time says nothing about its kernel's.
            submission.cost = None
        for result, block in self._results:
            result.array = self._pinned.result_in(block, Layout(result.shape, result.dtype, result.nbytes))
        stream.shared.task_graph.enter_as_sent(task)
        stream.commit(submission, (task,))
