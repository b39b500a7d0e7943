"""Uvicorn's HTTP, with a limit on the head of a request, and a small response in one system call."""

import asyncio
from typing import Any

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

_SMALL = 64 << 10
_HEADS = tuple(b"HTTP/1.1 200 OK\r\ncontent-type: application/" + kind for kind in (b"json", b"msgpack"))
_LONGEST_HEAD = 512 << 10  # It is counted by whole reads, which may also hold the end of the last request.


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
            if len(data) > _SMALL:
                self._transport.write(head)
            self._transport.write(data if len(data) > _SMALL else head + data)
        elif data.startswith(_HEADS):
            self._head = data
        else:
            self._transport.write(data)


class Http(HttpToolsProtocol):
    _head_size = 0

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._bare, self.transport = transport, _Corked(transport)  # type: ignore[assignment]

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        self._head_size = 0 if self.scope and "method" in self.scope else self._head_size + len(data)
        if self._head_size > _LONGEST_HEAD:
            self.send_400_response("The request's head is too long.")

    def on_headers_complete(self) -> None:
        if self.parser.get_method() == b"HEAD":  # No body follows its reply.
            self.transport = self._bare
        super().on_headers_complete()

    def handle_websocket_upgrade(self) -> None:
        self.transport = self._bare
        super().handle_websocket_upgrade()
