"""The start and end of every call: it is numbered and counted, and then settled once."""

import asyncio
from collections.abc import Callable, Sequence
from itertools import chain

from aiogpu.engine import failures
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.errors import CancelledError, describe, rebuild
from aiogpu.protocol.messages import Failed, Fetch, Launch, Message, Replay, Store, Submit
from aiogpu_service.dispatch.dependencies import CallNode
from aiogpu_service.dispatch.meter import Meter, name_of
from aiogpu_service.dispatch.parts import WriteLog
from aiogpu_service.dispatch.records import Call


class PendingCalls:
    """The count of the calls that have been accepted and not answered, and the only place that answers one."""

    def __init__(self, meter: Meter) -> None:
        self._meter = meter
        self.count = 0
        self.latest = 0  # the number of the last call
        self.on_settle: Callable[[Call, Message], None] | None = None  # It sees each reply before the caller does.

    def add(self, call: Call) -> None:
        call.request.call = self.latest = self.latest + 1
        self.count += 1
        call.tenant.pending_calls += 1
        call.tenant.pending_bytes += call.cost
        if call.reads or call.writes or call.makes:
            _add_dependencies(call)
        for record in call.writes:
            record.revisions += 1
        if call.parts is not None:
            for record in call.parts:
                record.log = record.log or WriteLog()
                record.log.unanswered[self.latest] = None

    def cancel(self, call: Call) -> None:
        if call.request is not None and not call.is_cancelled:
            call.is_cancelled = True
            if call.slot is not None and call.is_sent:
                call.slot.cancel(call)
            else:  # It is skipped when its turn comes.
                self.fail(call, CancelledError("the job was cancelled"))

    def fail(self, call: Call, error: Exception) -> None:
        if call.request is not None:
            self.settle(call, Failed(0, *describe(error)), ())

    def settle(self, call: Call, reply: Message, attachments: Sequence[Attachment]) -> None:
        self.count -= 1
        call.tenant.pending_calls -= 1
        call.tenant.pending_bytes -= call.cost
        if call.node is not None:
            reply = self._end_dependencies(call, call.node, reply)
            attachments = () if type(reply) is Failed else attachments
        # Until now the front's copies were good: the job could have run again from them.
        if call.writes and (type(reply) is not Failed or reply.may_have_run):
            for record in call.writes:
                record.note_write(call)
        if call.parts is not None:
            _close_logs(call)
        if type(reply) is Failed:
            self._meter.call_failed(call, reply)
        if self.on_settle is not None:
            self.on_settle(call, reply)
        if call.finish is not None:
            reply = call.finish(call, reply)
        call.request = call.makes = call.finish = None
        call.attachments = call.needs = call.reads = call.writes = ()
        call.caller.reply(call, reply, attachments)

    def _end_dependencies(self, call: Call, node: CallNode, reply: Message) -> Message:
        """Passes a call's failure on. Returns its reply, which names the cause if the failure is inherited."""
        if node.dependency_error is not None:
            if type(reply) is Failed and reply.type == "DependencyError":  # A worker may know only a call's number.
                reply.error = node.dependency_error
            elif type(reply) is not Failed and type(call.request) in (Fetch, Launch):  # Its worker could not check it.
                reply = Failed(0, "DependencyError", node.dependency_error)
        elif type(reply) is Failed and node.dependents:
            label = name_of(call) if type(call.request) in (Submit, Replay) else "an upload"
            cause = failures.Cancelled() if reply.type == "CancelledError" else rebuild(reply.type, reply.error)
            dependents = node.fail_dependents(str(failures.describe(label, cause)))
            # Not at once: the caller may be half way through a queue that holds them.
            asyncio.get_running_loop().call_soon(self._fail_unsent, dependents)
        node.end(has_failed=type(reply) is Failed)
        return reply

    def _fail_unsent(self, calls: list[Call]) -> None:
        """Answers those that would otherwise wait for their turn, and meanwhile fail a retry that reads their data."""
        for call in calls:
            if call.request is not None and not call.is_sent and (error := call.broken_dependency()) is not None:
                self.fail(call, error)


def _add_dependencies(call: Call) -> None:
    """Makes a call depend on the unanswered writers of what it reads, and tells its worker which calls those are."""
    request = call.request
    producers: set[CallNode] = set()
    for record in call.reads:
        for part in call.parts_of(record):
            producers.update(record.writers.of(part) if part.reads else ())
    written = (call.makes,) if call.makes and type(request) is Store else call.writes
    if not producers and not written:
        return
    node = call.node = CallNode(call, request.call)
    node.depend_on(producers)
    if producers and type(request) in (Submit, Replay):
        request.needs = tuple(chain.from_iterable([producer.numbers for producer in producers]))
    for record in written:
        for part in call.parts_of(record):
            if part.writes:
                record.writers.record(node, part)


def _close_logs(call: Call) -> None:
    parts, call.parts = call.parts, None
    for record in parts or ():
        assert record.log is not None
        del record.log.unanswered[call.request.call]
        if not record.log.unanswered:
            record.log = None
