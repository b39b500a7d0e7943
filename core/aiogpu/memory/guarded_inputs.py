"""The host arrays that a resident takes. Its calls are no jobs, but they borrow arrays as jobs do."""

from collections.abc import Collection
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.errors import BusyError
from aiogpu.job import Job
from aiogpu.memory.fingerprint import Fingerprint, changed_error
from aiogpu.memory.operands import HostArray
from aiogpu.memory.readonly_guard import mark, unmark
from aiogpu.memory.staging import SMALL
from aiogpu.memory.transfers import copy_on_host
from aiogpu.ordering import READ
from aiogpu.tasks.internal_task import InternalTask, suppress_unretrieved

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher


class GuardedInputs:
    """Inputs of a call that is no job, under the rule for jobs: small ones are copied, and the others guarded.

    Make it when the call is made, and `read` the arrays inside `with`. Its end checks them, unless `end_read` has.
    """

    def __init__(self, dispatcher: "Dispatcher", arrays: Collection[NDArray[Any]]) -> None:
        self._copying = _copy_after_writers(dispatcher, arrays) if dispatcher.regions.any_written else None
        arrays = arrays if self._copying is None else ()
        self._arrays = [array.copy() if array.nbytes <= SMALL else array for array in arrays]
        self._large = [(array, Fingerprint(array)) for array in self._arrays if array.nbytes > SMALL]
        self._marked: list[NDArray[Any]] = []

    def __enter__(self) -> None:
        for array, _ in self._large:
            self._marked += mark(array)

    def __exit__(self, kind: object, *_: object) -> None:
        for array in self._marked:
            unmark(array)
        if kind is None and self._large:
            self.check()

    async def read(self) -> list[NDArray[Any]]:
        """The arrays, as earlier jobs leave them."""
        return self._arrays if self._copying is None else await self._copying

    def check(self) -> None:
        """Raises if the caller has written one since the call."""
        for _, fingerprint in self._large:
            if fingerprint.update():
                raise changed_error("a resident", is_tensor=fingerprint.count_writes is not None)

    def end_read(self) -> None:
        """They have been copied. It raises if the copies may be wrong, and later writes no longer matter."""
        self.check()
        self._large = []


def refuse_unwritten(dispatcher: "Dispatcher", arrays: Collection[NDArray[Any]]) -> None:
    """For a call that cannot wait, and so cannot take an array that a job has yet to write, or has failed to."""
    for writer in _writers(dispatcher, [HostArray(array, READ) for array in arrays]):
        if not writer.failures:
            raise BusyError(f"{writer.label} has yet to write an input: await it first, or use step")
        for failure in writer.failures:
            if not failure.is_seen:
                failure.origin.dependents.see()
                raise failure.error()


def _writers(dispatcher: "Dispatcher", operands: list[HostArray]) -> list[Any]:
    """Those that are pending or have failed. A job that signals the host may be waiting for this very call."""
    writers = (writer for each in operands for writer in dispatcher.regions.writers(each.extent()))
    return [writer for writer in writers if writer.failures or not (writer.ended or writer.talks_to_the_host)]


def _copy_after_writers(dispatcher: "Dispatcher", arrays: Collection[NDArray[Any]]) -> Job | None:
    """None if no job is to write one, or has failed to."""
    operands = [HostArray(array, READ) for array in arrays]
    if not _writers(dispatcher, operands):
        return None

    async def copy() -> list[NDArray[Any]]:
        copies = [np.empty(each.shape, each.dtype) for each in operands]
        for target, operand in zip(copies, operands, strict=True):
            await copy_on_host(dispatcher, target, operand.source())
        return copies

    internal_task = InternalTask(dispatcher, "a resident", copy)
    internal_task.operands = [*operands]
    for operand in operands:
        operand.borrow(internal_task)
    suppress_unretrieved(job := internal_task.enter_as_job())
    return job
