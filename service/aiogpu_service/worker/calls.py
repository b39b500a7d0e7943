"""The calls that a worker has yet to answer, and the sending of their replies."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from aiogpu import DependencyError, DeviceFaultError, Error
from aiogpu.lowlevel import Cancelled, Control, Task
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment, pack
from aiogpu.protocol.bodies import Array
from aiogpu.protocol.errors import CancelledError, TooLargeError, describe

_QUICK_COPY = 2 << 20  # To wake a thread would take as long.
_COPY_CHUNK = 8 << 20

Answer = wire.Message | tuple[wire.Message, list[Attachment]]
_Packed = tuple[list[Array], list[Attachment]]


class Deferred(Error):
    """The error of a call that has had no effect, and is left to the next worker. No client sees it."""


class ReplySink(Protocol):
    """The destination of a worker's replies."""

    def send(self, message: wire.Message, attachments: Sequence[Attachment] = (), is_alone: bool = False) -> None: ...

    def reserve(self, nbytes: int) -> Attachment | None:
        """Memory from which an attachment is sent with no further copy, if there is any."""

    def end(self) -> None:
        """Flushes the queued replies, and ends the worker."""


class Calls:
    """The open calls of a worker. `find_suspects` lists those that may have caused a fault."""

    def __init__(
        self, control: Control, reply_sink: ReplySink, max_output: int, find_suspects: Callable[[], list[int]]
    ) -> None:
        self.send = reply_sink.send
        self.tasks: dict[int, Task] = {}  # of the calls that run a client's code
        self.answers: dict[asyncio.Task[None], Any] = {}  # of all the others, with the run of a job that has ended
        self.failed: set[int] = set()  # the numbers of failed calls that the front has yet to acknowledge
        self.packing = 0  # results that are being copied
        self._control, self._reply_sink = control, reply_sink
        self._max_output = max_output
        self._find_suspects = find_suspects
        self._loop = asyncio.get_running_loop()
        self._repeatable: set[asyncio.Task[None]] = set()
        self._has_ended = False

    def check_needs(self, needs: Sequence[int]) -> None:
        """Raises if one of these calls failed while the request was on its way.

        The scheduler would treat its job as submitted after the failure, and run it.
        """
        if not self.failed.isdisjoint(needs):
            raise DependencyError("this job needed the output of one that failed")

    def answer(self, call: int, work: Awaitable[Answer], run: object = None) -> asyncio.Task[None]:
        """Replies to a call with the outcome of `work`."""
        self.answers[task := self._loop.create_task(self._answer(call, work))] = run
        task.add_done_callback(self.answers.pop)
        return task

    async def _answer(self, call: int, work: Awaitable[Answer]) -> None:
        try:
            answer = await work
            self.reply(*answer) if isinstance(answer, tuple) else self.reply(answer)
        except Exception as error:
            self.fail(call, error, may_have_run=True)

    def acknowledge(self, call: int, work: Awaitable[object]) -> None:
        async def acknowledged() -> Answer:
            await work
            return wire.Done(call)

        self.answer(call, acknowledged())

    def answer_repeatably(self, call: int, work: Awaitable[Answer]) -> None:
        """As `answer`, for work that has no effect and may take long: a compile or a long poll."""
        self._repeatable.add(task := self.answer(call, work))
        task.add_done_callback(self._repeatable.discard)

    def defer(self) -> None:
        """Leaves the calls that have had no effect unanswered, so that the front sends them to the next worker."""
        self._control.fail_unstarted(Deferred)
        for task in self._repeatable:
            self._loop.call_soon(task.cancel)  # Each has begun by then.

    def reply(self, reply: wire.Message, attachments: Sequence[Attachment] = ()) -> None:
        if reply.call and not self._has_ended:
            self.send(reply, attachments, len(self.answers) <= 1)

    async def iteration(self, call: int, number: int, outputs: Mapping[str, Any]) -> Answer:
        """Returns the reply that carries a graph's outputs."""
        packed, attachments = await self.pack([*outputs.values()])
        return wire.Iteration(call, number, True, dict(zip(outputs, packed, strict=True))), attachments

    async def pack(self, arrays: Sequence[Any], task: Task | None = None) -> _Packed:
        """Returns the wire form of arrays of any library. That of kept data is given, and stays as it is."""
        if (nbytes := sum(each.nbytes for each in arrays if type(each) is not Array)) > self._max_output:
            raise TooLargeError(f"a result of {nbytes:,} bytes is over the limit of {self._max_output:,}")
        self.packing += 1
        try:
            return await self._pack(arrays, nbytes, task)
        finally:
            self.packing -= 1

    async def _pack(self, arrays: Sequence[Any], nbytes: int, task: Task | None) -> _Packed:
        attachments: list[Attachment] = []
        to_host = self._control.to_host
        hosted = [each if type(each) in (np.ndarray, Array) else await to_host(each, task) for each in arrays]
        packed = [each if isinstance(each, Array) else pack(each, attachments) for each in hosted]
        in_thread = self._control.run_in_thread
        for index, attachment in enumerate(attachments):
            if (block := self._reply_sink.reserve(len(attachment))) is None:
                continue
            if nbytes <= _QUICK_COPY:
                block[:] = attachment
            else:
                chunks = [slice(start, start + _COPY_CHUNK) for start in range(0, len(block), _COPY_CHUNK)]
                await asyncio.gather(*(in_thread(np.copyto, block[each], attachment[each]) for each in chunks))
            attachments[index] = block
        return packed, attachments

    def fail(self, call: int, error: Exception, *, may_have_run: bool) -> None:
        if self._control.error is not None or isinstance(error, DeviceFaultError):
            self.give_up(self._control.error or error)
        elif not isinstance(error, Deferred):
            error = CancelledError("the job was cancelled") if type(error) is Cancelled else error
            self.failed.add(call)
            self.reply(wire.Failed(call, *describe(error), may_have_run))

    def give_up(self, error: Exception, suspects: list[int] | None = None) -> None:
        """Reports a fault with the calls that may have caused it, and ends the worker. The front settles all calls."""
        self.end(wire.Fault(0, *describe(error), self._find_suspects() if suspects is None else suspects))

    def end(self, last_message: wire.Message) -> None:
        if not self._has_ended:
            self._has_ended = True
            self.send(last_message)
            self._reply_sink.end()
