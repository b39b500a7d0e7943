"""Uvicorn's HTTP, with a limit on the head of a request, a small response in one system call, and a shortcut."""

import asyncio
import sys
from time import monotonic
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from aiogpu_service.front.rest import Rest
from aiogpu_service.front.shortcut import SMALL, Head, Shortcut

_HEADS = tuple(b"HTTP/1.1 200 OK\r\ncontent-type: application/" + kind for kind in (b"json", b"msgpack"))
_LONGEST_HEAD = 512 << 10  # It is counted by whole reads, which may also hold the end of the last request.
_EAGERLY: dict[str, Any] = {"eager_start": True} if sys.version_info >= (3, 12) else {}  # It saves a turn of the loop.


class _Corked:
    """Holds back the head of a 200, whose body always follows. It saves the client a wake-up too."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._head = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        if head := self._head:
            self._head = b""
            if len(data) > SMALL:
                self._transport.write(head)
            self._transport.write(data if len(data) > SMALL else head + data)
        elif data.startswith(_HEADS):
            self._head = data
        else:
            self._transport.write(data)


class Http(HttpToolsProtocol):
    cycle: Any
    _head_size = 0
    _is_between_requests = True
    _arriving: Shortcut | None = None  # whose body is being read
    _last: Head | None = None  # of the last request, if that took the shortcut
    _last_bytes = b""  # that head as it came, if it came in one piece with its body
    _idle_since: float | None = None  # after a shortcut
    _idle_timer: asyncio.TimerHandle | None = None

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._bare, self.transport = transport, _Corked(transport)  # type: ignore[assignment]
        self._rest = cast(Rest, self.config.app)

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._stop_idle_timer()

    def data_received(self, data: bytes) -> None:
        """A client in a loop sends the same head again and again, and that is parsed once."""
        self._idle_since, last, size = None, self._last, len(self._last_bytes)
        if last and size and len(data) == size + last.body_size and data.startswith(self._last_bytes) and self._is_free:
            self._unset_keepalive_if_required()
            self.cycle = shortcut = Shortcut(last)
            shortcut.body = data[size:]
            return self._start(shortcut)
        is_first_piece, self._last_bytes = self._is_between_requests, b""
        super().data_received(data)
        if is_first_piece and self._is_between_requests and self._last is not last:
            self._remember(data)
        self._head_size = 0 if self.scope and "method" in self.scope else self._head_size + len(data)
        if self._head_size > _LONGEST_HEAD:
            self.send_400_response("The request's head is too long.")
        return None

    def _remember(self, data: bytes) -> None:
        size = data.find(b"\r\n\r\n") + 4
        if self._last is not None and size + self._last.body_size == len(data):
            self._last_bytes = data[:size]

    @property
    def _is_free(self) -> bool:
        return (self.cycle is None or self.cycle.response_complete) and not self.flow.write_paused

    def on_message_begin(self) -> None:
        self._is_between_requests, self._last, self._idle_since = False, None, None
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        method = self.parser.get_method()
        if method == b"POST" and self._is_free and (head := self._short_head()) is not None:
            self._last, self._arriving = head, Shortcut(head)
            self.cycle = self._arriving
            return
        if method == b"HEAD":  # No body follows its reply.
            self.transport = self._bare
        super().on_headers_complete()

    def _short_head(self) -> Head | None:
        """Whatever is unusual is left to uvicorn."""
        parser, headers, (path, _, query) = self.parser, dict(self.headers), self.url.partition(b"?")
        if parser.get_http_version() != "1.1" or parser.should_upgrade() or not parser.should_keep_alive():
            return None
        size = int(headers.get(b"content-length", SMALL + 1))
        if size > SMALL or self.expect_100_continue or b"%" in path or b"#" in self.url or not path.isascii():
            return None
        route, identifier = self._rest.hot_route("POST", path.decode())
        if route is None or not self._rest.admits(headers):
            return None
        self.scope.update({"method": "POST", "path": path.decode(), "query_string": query})
        return Head(route, identifier, self.scope, headers, size)

    def on_body(self, body: bytes) -> None:
        if self._arriving is None:
            super().on_body(body)
        else:
            self._arriving.body += body

    def on_message_complete(self) -> None:
        shortcut, self._arriving, self._is_between_requests = self._arriving, None, True
        super().on_message_complete() if shortcut is None else self._start(shortcut)

    def _start(self, shortcut: Shortcut) -> None:
        self._task = asyncio.Task(shortcut.serve(self._rest, self._bare, self._end), loop=self.loop, **_EAGERLY)

    def _end(self) -> None:
        """Uvicorn would make a timer for each request."""
        if self.pipeline or self.flow.read_paused:
            self.on_response_complete()
        elif not self._bare.is_closing():
            self._idle_since = monotonic()
            self._idle_timer = self._idle_timer or self.loop.call_later(self.timeout_keep_alive, self._close_if_idle)

    def _close_if_idle(self) -> None:
        self._idle_timer = None
        if self._idle_since is not None:
            if (left := self._idle_since + self.timeout_keep_alive - monotonic()) > 0:
                self._idle_timer = self.loop.call_later(left, self._close_if_idle)
            else:
                self._bare.close()

    def _stop_idle_timer(self) -> None:
        if self._idle_timer is not None:
            self._idle_timer.cancel()

    def handle_websocket_upgrade(self) -> None:
        self.transport = self._bare
        self._stop_idle_timer()
        super().handle_websocket_upgrade()
