"""A small request to a hot route. It gets the route's own handler, but no ASGI cycle, which costs as much as a job."""

import asyncio
import logging
from collections.abc import Callable
from typing import Any, NamedTuple

from uvicorn.protocols.http.httptools_impl import STATUS_LINE

from aiogpu_service.front.replies import Response
from aiogpu_service.front.rest import Rest
from aiogpu_service.front.routes import Route

SMALL = 64 << 10

_BROKEN: Response = 500, b"Internal Server Error", [(b"content-type", b"text/plain; charset=utf-8")]

_log = logging.getLogger("aiogpu")


class Head(NamedTuple):
    """Of a request that has the token and may take the shortcut."""

    route: Route
    identifier: str
    scope: Any
    headers: dict[bytes, bytes]
    body_size: int


class Shortcut:
    """Uvicorn takes it for the connection's cycle, so pipelining, disconnects and shutdown work as for any request."""

    def __init__(self, head: Head) -> None:
        self.head = head
        self.body = b""
        self.keep_alive = True
        self.response_started = self.response_complete = self.disconnected = self._is_read = False
        self._event: asyncio.Event | None = None

    @property
    def message_event(self) -> asyncio.Event:
        """It is set when the connection is lost. Few requests last long enough to need one."""
        self._event = self._event or asyncio.Event()
        return self._event

    async def serve(self, rest: Rest, transport: asyncio.Transport, on_end: Callable[[], None]) -> None:
        route, identifier, scope, headers, _ = self.head
        try:
            status, body, extra = await rest.answer(route, scope, self._receive, headers, identifier)
        except Exception:
            _log.exception("%s %s broke", route.method, route.path)
            (status, body, extra), self.keep_alive = _BROKEN, False
        self.response_started = self.response_complete = True
        self.body = b""
        if not transport.is_closing():
            lines = STATUS_LINE[status]
            for header in extra if self.keep_alive else (*extra, (b"connection", b"close")):
                lines += b"%b: %b\r\n" % header
            if len(body) <= SMALL:
                transport.write(b"%bcontent-length: %d\r\n\r\n%b" % (lines, len(body), body))
            else:
                transport.writelines([b"%bcontent-length: %d\r\n\r\n" % (lines, len(body)), body])
            if not self.keep_alive:
                transport.close()
        on_end()

    async def _receive(self) -> dict[str, Any]:
        if not self._is_read:
            self._is_read = True
            return {"type": "http.request", "body": self.body}
        await self.message_event.wait()
        return {"type": "http.disconnect"}
