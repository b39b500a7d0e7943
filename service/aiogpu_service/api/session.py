"""One client's WebSocket. What it has made is deleted when it ends."""

import asyncio
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from websockets.http11 import Request as Upgrade
from websockets.server import ServerProtocol
from websockets.typing import Subprotocol

from aiogpu import DependencyError, Error, OverloadedError
from aiogpu.base.cache import BoundedCache
from aiogpu.protocol import SUBPROTOCOL
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.channel import Channel, Flusher
from aiogpu.protocol.errors import NotFoundError, ProtocolError, TooLargeError, UnauthorizedError, describe
from aiogpu.protocol.structure import check_msgpack
from aiogpu.protocol.websocket import PING, POLICY_VIOLATION
from aiogpu_service.api import detached
from aiogpu_service.api.accounts import Accounts
from aiogpu_service.api.http_request import RestState
from aiogpu_service.api.replies import UNAUTHORIZED, refusal
from aiogpu_service.api.results import Results
from aiogpu_service.dispatch.admission import Admission
from aiogpu_service.dispatch.records import Call
from aiogpu_service.dispatch.transfers import Download, Upload

PATH = "/v1/ws"

_MOST_FAILURES = 16384
_VERSION = "13"

_decoder = wire.Decoder(wire.SessionRequest)


class Session(Channel):
    """The server's end of a WebSocket, and the caller of its calls."""

    peer_masks = True

    def __init__(self, admission: Admission, results: Results, flusher: Flusher, sessions: set["Session"]) -> None:
        super().__init__(_decoder, flusher, limit=admission.settings.max_json)
        self.identity = object()
        self._admission = admission
        self._sessions = sessions
        self._calls: dict[int | Call, Call] = {}  # by number; one that has none is its own key
        self._failures = BoundedCache[int, bool](_MOST_FAILURES)  # the latest calls that failed
        self._owned: set[str] = set()
        self._attached = 0  # bytes, for the next frame
        self._refusal: Error | None = None  # of one of those attachments
        self._upload = Upload(admission.transfers, self._refuse_upload)
        self._detached = detached.DetachedJobs(admission, results, self.identity, self._send_reply)

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._download = Download(self._admission.transfers, transport)
        self._admission.websocket_calls[self] = self._calls
        self._sessions.add(self)
        self.send_hello()

    def send_hello(self) -> None:
        self.send(self._admission.hello, (), True)

    def allocate(self, nbytes: int) -> Attachment | None:
        admission = self._admission
        if self._refusal is not None:
            return None
        try:
            if self._attached + nbytes > admission.settings.max_body:
                raise TooLargeError(
                    f"the arrays of a request are over the limit of {admission.settings.max_body:,} bytes"
                )
            admission.check_open()
            self._upload.end()
            admission.make_room(self._attached + nbytes)
            if (block := admission.arena.allocate(nbytes)) is None:
                raise OverloadedError("the server's shared memory is full")
        except Error as error:
            self._refuse_attachments(error)
            return None
        self._attached += nbytes
        return block

    def buffer_updated(self, nbytes: int) -> None:
        Channel.buffer_updated(self, nbytes)
        if self._opcode or self._attached or self._upload.is_active:
            self._count_upload()
        if self._download.is_active:
            self._count_download()

    def _count_upload(self) -> None:
        """Counts what has come of the next frame and its attachments."""
        self._upload.end()
        if self.is_closed or not (self._attached or self._parts):
            return
        # `_attached` has the whole of an attachment that is arriving.
        held = self._attached - (self._expected or 0) + self._gathered - self._missing
        try:
            self._admission.make_room(held)
        except Error as error:
            if self._attached:  # A frame alone cannot be refused, since its calls are not known yet.
                self._refuse_attachments(error)
                self._count_upload()
                return
        self._upload.hold(held)

    def _refuse_attachments(self, error: Error) -> None:
        """Frees them and skips the rest. Only their call fails, so the client keeps its connection and its data."""
        self._refusal, self._attached = error.with_traceback(None), 0
        self._attachments[:] = [None] * len(self._attachments)
        self.skip_expected()

    def _refuse_upload(self, error: Error) -> None:
        self._refuse_attachments(error)
        if self._parts:
            self.fail(POLICY_VIOLATION, str(error))

    def _count_download(self) -> None:
        """Counts unread replies, and stops reading the requests of a client that lets too many pile up."""
        self._download.update()
        if self._download.nbytes > self._admission.settings.max_pending_bytes // 16 and not self._upload.is_paused:
            self._upload.is_paused = True
            self.transport.pause_reading()

    def on_binary(self, message: bytes | memoryview) -> None:
        if self._upload.is_active:  # Its calls take over its bytes.
            self._upload.end()
        check_msgpack(message, self._limit)
        Channel.on_binary(self, message)  # `super()` would add to each small job.

    def receive(self, messages: list[Any], attachments: Sequence[Attachment], size: int) -> None:
        admission, calls, refused = self._admission, self._calls, None
        if attachments:
            if len(messages) != 1:
                raise ProtocolError("a frame that has attachments must hold one message")
            size, refused, self._attached, self._refusal = size + self._attached, self._refusal, 0, None
        size //= len(messages) or 1
        for request in messages:
            caller_number = request.call
            if type(request) is wire.Cancel:
                if caller_number in calls:
                    admission.pending.cancel(calls[caller_number])
                self._detached.cancel(caller_number)
                continue
            try:
                if refused is not None:
                    raise refused
                if getattr(request, "needs", None) or self._failures:
                    self._check_needs(request)
                if type(request) is not wire.Submit:
                    if type(request) in detached.REQUESTS:
                        self._detached.handle(request, attachments, size)
                        continue
                    if type(request) is wire.Delete:
                        self._owned.discard(request.id)
                call = admission.accept(self, request, attachments, size)
                if call.request is not None:
                    calls[caller_number or call] = call
            except Error as error:
                admission.meter.refused(admission.tenant.name, error)
                self._send_reply(caller_number, wire.Failed(0, *describe(error)), ())

    def _check_needs(self, request: Any) -> None:
        """Raises if the request needs a call that has failed. The client may have sent it before it knew of that."""
        for number in getattr(request, "needs", ()):
            if self._failures.use(number):
                raise DependencyError(f"this job needed the output of call {number}, which failed or was cancelled")
        if type(request) in (wire.Submit, wire.Replay):
            request.needs = ()  # A worker goes by the front's numbers.
        self._failures.pop(request.call, None)  # A client may use a number again.

    def own(self, identifier: str) -> None:
        if self.is_closed:
            self._admission.delete(identifier)
        else:
            self._owned.add(identifier)

    def reply(self, call: Call, reply: wire.Message, attachments: Sequence[Attachment]) -> None:
        self._calls.pop(call.caller_number or call, None)
        self._send_reply(call.caller_number, reply, attachments)

    def _send_reply(self, caller_number: int, reply: wire.Message, attachments: Sequence[Attachment]) -> None:
        if caller_number:
            if type(reply) is wire.Failed:
                self._failures[caller_number] = True
            reply.call = caller_number
            self.send(reply, attachments)
            if self._download.is_active:
                self._count_download()

    def probe(self) -> None:
        """Pings the client, or counts its unread replies.

        A peer that has vanished shows only by not reading what is sent.
        """
        if self.transport.get_write_buffer_size():
            self._download.update()
        else:
            self.write(PING, b"")

    def pause_writing(self) -> None:
        self._download.update()

    def resume_writing(self) -> None:
        self._download.restart()
        if self._upload.is_paused:
            self._upload.is_paused = False
            self.transport.resume_reading()

    def connection_lost(self, error: Exception | None) -> None:
        super().connection_lost(error)
        self._sessions.discard(self)
        del self._admission.websocket_calls[self]
        self._upload.end()
        self._download.end()
        self._detached.close()
        for call in list(self._calls.values()):
            self._admission.pending.cancel(call)
        while self._owned:
            self._admission.delete(self._owned.pop())


class Sessions(set[Session]):
    """The WebSockets that are open, and the handshake that adds one."""

    def __init__(self, accounts: Accounts, flusher: Flusher) -> None:
        self._accounts = accounts
        self._flusher = flusher
        accounts.operator.admission.supervisor.watchers.append(self._resend_hello)
        accounts.on_revoke.append(self._close_all_of)

    def _close_all_of(self, admission: Admission) -> None:
        for session in [each for each in self if each in admission.websocket_calls]:
            session.fail(POLICY_VIOLATION, "its token has been revoked")

    def _resend_hello(self) -> None:
        for session in list(self):
            session.send_hello()

    def accept(self, transport: asyncio.Transport, head: bytes) -> None:
        """Answers a request for an upgrade, and takes over its transport or closes it."""
        protocol = ServerProtocol(subprotocols=[Subprotocol(SUBPROTOCOL)])
        protocol.receive_data(head)
        try:
            request, state = self._check(protocol.events_received())
        except Error as error:
            status, body, headers = refusal(error)
            response = protocol.reject(status, body.decode())
            del response.headers["Content-Type"]
            response.headers.update([(name.decode(), value.decode()) for name, value in headers])
        else:
            response = protocol.accept(request)
            if request.headers.get_all("Sec-WebSocket-Version") != [_VERSION]:
                response = protocol.reject(426, f"The only version of the WebSocket protocol is {_VERSION}.\n")
                response.headers.update({"Upgrade": "websocket", "Sec-WebSocket-Version": _VERSION})
        transport.write(response.serialize())
        if response.status_code == 101:
            Session(state.admission, state.results, self._flusher, self).take_over(transport)
        else:
            transport.close()

    def _check(self, events: list[Any]) -> tuple[Upgrade, RestState]:
        request = events[0] if events else None
        given = request.headers.get_all("Authorization") if isinstance(request, Upgrade) else []
        state = self._accounts.find(given[0].encode(errors="replace")) if len(given) == 1 else None
        if request is None or state is None:
            self._accounts.operator.admission.meter.refused("", error := UnauthorizedError(UNAUTHORIZED))
            raise error
        if unquote(request.path.partition("?")[0]) != PATH:
            raise NotFoundError(f"the only WebSocket is {PATH}")
        (admission := state.admission).check_open()
        if len(admission.websocket_calls) >= (limit := admission.settings.max_connections):
            full = OverloadedError(f"the server has its limit of {limit:,} WebSockets")
            admission.meter.refused(admission.tenant.name, full)
            raise full
        return request, state
