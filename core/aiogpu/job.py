"""The caller's view of submitted work."""

import asyncio
from typing import TYPE_CHECKING, Any, Literal

if TYPE_CHECKING:
    from aiogpu.streams.stream import Stream
    from aiogpu.tasks.task import Task


class Job(asyncio.Future[Any]):
    """A future for the result of one job."""

    __slots__ = ("_task",)
    _task: "Task"

    @property
    def name(self) -> str:
        return self._task.label

    @property
    def state(self) -> Literal["queued", "running", "done", "failed", "cancelled"]:
        if not self.done():
            return "running" if self._task.started else "queued"
        if self.cancelled():
            return "cancelled"
        return "done" if self._task.error is None else "failed"

    @property
    def device(self) -> int | Literal["host"] | None:
        """As `submit` takes it. None until it is chosen."""
        return self._task.place

    @property
    def stream(self) -> "Stream | None":
        """The stream that runs or ran it."""
        flight = self._task.flight
        return None if flight is None else flight.stream

    @property
    def elapsed(self) -> float | None:
        """Its run time in seconds, once it has run. Jobs that left in one batch report the batch's."""
        return self._task.elapsed

    def cancel(self, msg: object = None) -> bool:
        """A job that has not started never will. For one that has, only the await ends."""
        if not super().cancel(msg):
            return False
        self._task.dispatcher.ledger.cancel(self._task)
        return True

    async def settled(self) -> None:
        """Waits until the job has had all its effects and given its arrays back, whatever its outcome."""
        task = self._task
        if not task.ended and (task.error is None or task.is_active):
            await task.dispatcher.join([task])

    def __repr__(self) -> str:
        return f"<Job {self.name} {self.state}>"
