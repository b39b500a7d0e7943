"""One HTTP request, straight from ASGI: its body, its parameters, its waits and its reply."""

import asyncio
import functools
from codecs import BOM_UTF8
from collections.abc import Awaitable, Callable, Sequence
from time import monotonic
from typing import TYPE_CHECKING, Any, TypeVar
from urllib.parse import parse_qsl

import msgspec
from starlette.types import Message, Receive, Scope

from aiogpu import ArgumentError, Error
from aiogpu.kernels.values import show
from aiogpu.protocol.arrays import Attachment, unpack
from aiogpu.protocol.bodies import Array
from aiogpu.protocol.errors import MALFORMED, ProtocolError, TooLargeError, rebuild
from aiogpu.protocol.messages import Failed
from aiogpu.protocol.structure import check_json, check_msgpack
from aiogpu_service import npy
from aiogpu_service.front.records import Call
from aiogpu_service.front.replies import (
    EXTRA_HEADERS,
    JSON,
    MSGPACK,
    RelayedError,
    Response,
    as_json,
    size_in_json,
    with_bytes,
)
from aiogpu_service.front.results import Alarm, Ticket

if TYPE_CHECKING:
    from aiogpu_service.front.rest import Rest

T = TypeVar("T")

LONGEST_WAIT = 3600
LONGEST_TRACE = 60

_READ_TIME = 60  # for each piece of a body
_to_json, _to_msgpack = msgspec.json.Encoder().encode, msgspec.msgpack.Encoder().encode


@functools.cache
def _decoder(kind: type, is_msgpack: bool) -> Callable[[Any], Any]:
    return msgspec.msgpack.Decoder(kind).decode if is_msgpack else msgspec.json.Decoder(kind).decode


class Exchange:
    __slots__ = ("_listed", "_receive", "_scope", "body", "desk", "has_left", "headers", "id", "is_msgpack", "rest")

    def __init__(self, rest: "Rest", scope: Scope, receive: Receive, headers: dict[bytes, bytes], id: str) -> None:
        self.rest = rest
        self.desk = rest.desk
        self.headers = headers
        self.id = id  # in the path
        self.body = b""
        self.is_msgpack = b"msgpack" in headers.get(b"content-type", b"").lower()
        self.has_left = False
        self._listed = 0  # bytes of arrays that have been made into lists
        self._scope = scope
        self._receive = receive

    @property
    def accepted(self) -> bytes:
        return self.headers.get(b"accept", b"").lower()

    @property
    def has_key(self) -> bool:
        """Only with one can the client come back for a reply that it has missed."""
        return b"idempotency-key" in self.headers

    @property
    def wants_msgpack(self) -> bool:
        accept = self.accepted
        return b"msgpack" in accept or (self.is_msgpack and b"json" not in accept)

    @property
    def address(self) -> str:
        return client[0] if (client := self._scope.get("client")) else ""

    async def read(self, *, is_binary: bool = False) -> bytes:
        declared = int(self.headers.get(b"content-length", 0))
        self._check_size(declared, is_binary=True)
        message = await (self._receive() if "is_whole" in self._scope else self._await_piece())
        body: bytes = message.get("body", b"")
        is_binary = is_binary or self.is_msgpack or npy.MAGIC.startswith(body[: len(npy.MAGIC)])
        if message.get("more_body"):
            body, message = await self._read_on([body], declared, is_binary)
        if message["type"] != "http.request":
            raise ProtocolError("the body was cut short")
        self._check_size(len(body), is_binary)
        self.body = body
        return body

    async def _read_on(self, pieces: list[bytes], declared: int, is_binary: bool) -> tuple[bytes, Message]:
        """Returns the body, and the last message."""
        desk, size, held = self.desk, len(pieces[0]), 0
        try:
            while True:
                if (wanted := max(declared, size)) > held:
                    self._check_size(wanted, is_binary)
                    desk.check_room(0, wanted - held)
                    desk.arriving, held = desk.arriving + wanted - held, wanted
                message = await self._await_piece()
                pieces.append(message.get("body", b""))
                size += len(pieces[-1])
                if not message.get("more_body"):
                    return b"".join(pieces), message
        finally:
            desk.arriving -= held

    async def _await_piece(self) -> Message:
        try:
            async with asyncio.timeout(_READ_TIME):
                return await self._receive()
        except TimeoutError:
            raise ProtocolError(f"no more of the body came for {_READ_TIME} s") from None

    def _check_size(self, size: int, is_binary: bool) -> None:
        settings = self.desk.settings
        if size > settings.max_body:
            raise TooLargeError(f"a body of {size:,} bytes is over the limit of {settings.max_body:,}")
        if size > settings.max_json and not is_binary:
            raise TooLargeError(f"JSON is limited to {settings.max_json:,} bytes; send large arrays as msgpack or .npy")

    def parse(self, kind: type[T]) -> T:
        """Whatever is not called msgpack is JSON, since curl calls it a form."""
        body = (self.body or b"\x80") if self.is_msgpack else (self.body.removeprefix(BOM_UTF8) or b"{}")
        (check_msgpack if self.is_msgpack else check_json)(body, self.desk.settings.max_json)
        try:
            return _decoder(kind, self.is_msgpack)(body)  # type: ignore[no-any-return, arg-type]
        except msgspec.ValidationError as error:
            raise ArgumentError(str(error)) from None
        except MALFORMED as error:
            raise ProtocolError(f"the body cannot be read: {error}") from None

    def number(self, name: str, default: T, kind: Callable[[str], float], most: float) -> float | T:
        if not (query := self._scope["query_string"]):
            return default
        if (text := dict(parse_qsl(query.decode("latin-1"), keep_blank_values=True)).get(name)) is None:
            return default
        try:
            if 0 <= (value := kind(text)) <= most:
                return value
        except ValueError:
            pass
        raise ArgumentError(f"{name} must be a number from 0 to {most:,}, got {show(text)}")

    def wait_time(self, default: float) -> float:
        return self.number("wait", default, float, LONGEST_WAIT)

    def once(self, action: Callable[[], Awaitable[T]], tickets: Sequence[Ticket] = ()) -> Awaitable[T]:
        key = self.headers.get(b"idempotency-key")
        return action() if key is None else self.rest.keys.once(key, self._scope["path"], self.body, action, tickets)

    async def ask(self, request: Any, attachments: Sequence[Attachment] = (), *, is_a_wait: bool = False) -> Ticket:
        """Returns once it has succeeded. A wait is given up if the client leaves."""
        ticket = Ticket(self.address)
        ticket.follow(call := self.desk.accept(ticket, request, attachments, len(self.body)))
        if is_a_wait:
            await self.wait(ticket, 2 * LONGEST_WAIT)
            self.desk.supervisor.cancel(call)
        else:
            self._linger(call)
        if ticket.outcome is None:
            await ticket.waiter()
        if type(ticket.outcome) is Failed:
            error = rebuild(*(told := (ticket.outcome.type, ticket.outcome.error)))
            raise error if isinstance(error, Error) and type(error) is not Error else RelayedError(*told)
        return ticket

    async def wait(self, ticket: Ticket, seconds: float) -> None:
        """At first it does not look out for a disconnect, which takes a task."""
        if ticket.call is not None and seconds > 0:
            self._linger(ticket.call)
        if ticket.outcome is None and seconds > 0 and not self.has_left:
            deadline = monotonic() + seconds
            if seconds > 2 * Alarm.PERIOD:
                ticket.waiters.append(waiter := self.rest.alarm.waiter())
                await waiter
                ticket.waiters.remove(waiter)
            if ticket.outcome is None:
                await self._wait_longer(ticket, deadline - monotonic())

    def _linger(self, call: Call) -> None:
        """A connection that has the server to itself gets a prompt reply with no turn of the loop."""
        rest, client, post = self.rest, self._scope.get("client"), call.post
        if client == rest.last_client and post is not None and len(post.flying) == 1:
            post.vigil.linger()
        rest.last_client = client

    async def _wait_longer(self, ticket: Ticket, seconds: float) -> None:
        waiter = ticket.waiter()
        try:
            await self.wait_unless_left(waiter, seconds)
        finally:
            ticket.waiters.remove(waiter)

    async def wait_unless_left(self, future: asyncio.Future[Any], seconds: float | None = None) -> None:
        leaving = asyncio.ensure_future(self._leave())
        try:
            await asyncio.wait([future, leaving], timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
        finally:
            leaving.cancel()

    async def _leave(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass
        self.has_left = True

    def arrays(self, arrays: Sequence[Array], attachments: Sequence[Attachment]) -> list[Any]:
        if not self.wants_msgpack:
            values = [unpack(array, attachments) for array in arrays]
            self._listed += sum(map(size_in_json, values))
            if self._listed > self.desk.settings.max_json:
                raise TooLargeError("the arrays are too large for JSON; ask with `Accept: application/msgpack`")
            return [as_json(each) for each in values]
        return [with_bytes(array, attachments) for array in arrays] if attachments else [*arrays]

    def reply(self, status: int, body: object, location: str | None = None) -> Response:
        encode, headers = (_to_msgpack, [MSGPACK]) if self.wants_msgpack else (_to_json, [JSON])
        if location is not None:
            headers.append((b"location", location.encode()))
        if status >= 400:
            headers += EXTRA_HEADERS.get(status, ())
        return status, encode(body), headers
