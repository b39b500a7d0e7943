"""The actor. It holds a GPU for the front, and passes frames to and from workers that are its child processes.

So a fault costs neither the GPU nor the time that Ray takes to start a process, and cannot pass for a lost node.
"""

import asyncio
import math
import os
import socket
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from queue import SimpleQueue
from typing import Any, Self

import msgspec
import ray
import uvloop

from aiogpu import OverloadedError
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.channel import Flusher, encode
from aiogpu.protocol.errors import describe
from aiogpu.protocol.messages import Failed, Hello
from aiogpu_service import installed_version
from aiogpu_service.arena import Arena
from aiogpu_service.cluster.loads import LINGER, MOST_CROSSINGS, Load, Parcel, Sequencer
from aiogpu_service.front.children import Child, Children
from aiogpu_service.worker.config import Config

_TIDY_INTERVAL = 10


class Keeper:
    """Ray calls it on several threads. With any `async` method it would use one, and calls would take much longer."""

    def __init__(self, config: Config) -> None:
        context = ray.get_runtime_context()
        config = msgspec.structs.replace(config, node=f"{socket.gethostname()}/{context.get_node_id()[:8]}")
        # Ray ends an actor with no warning, so its files go with Ray's own.
        session = os.path.join(context.get_temp_dir(), context.get_session_name())
        self._loop = uvloop.new_event_loop()
        self._relay = self._loop.run_until_complete(_Relay.open(config, tempfile.mkdtemp("", "aiogpu-", session)))
        threading.Thread(target=self._loop.run_forever, daemon=True).start()

    def version(self) -> str:
        return installed_version()

    def start(self, number: int) -> bytes:
        """Returns the new worker's first frame."""
        try:
            return encode([asyncio.run_coroutine_threadsafe(self._relay.start(number), self._loop).result()])
        except Exception as error:
            return encode([Failed(0, *describe(error))])

    def cross(self, load: Load) -> Load:
        """Brings requests, and waits to take back replies, which may be to any requests."""
        way_back = SimpleQueue[Load]()
        self._loop.call_soon_threadsafe(self._relay.unload, load, way_back)
        return way_back.get()


class _Relay:
    """All that belongs to the loop."""

    def __init__(self, config: Config, folder: str) -> None:
        self._loop = asyncio.get_running_loop()
        self._devices = config.devices
        self._arena = Arena.create(config.max_pending_bytes, writable=True)
        self._children = Children(config, Flusher(), self._arena, folder)
        self._workers: dict[int, Child] = {}
        self._loads = Sequencer()
        self._waiting: deque[SimpleQueue[Load]] = deque()
        self._wanted: deque[int] = deque()  # the sizes of their loads
        self._replies = 0.0  # in the outbox
        self._timer: asyncio.TimerHandle | None = None
        self._tidy()

    @classmethod
    async def open(cls, config: Config, folder: str) -> Self:
        return cls(config, folder)

    async def start(self, number: int) -> Hello:
        self._workers[number] = worker = await self._children.start(self._devices)
        worker.listener = _Listener(self, number)
        if worker.is_closed:
            worker.listener.lose(worker)
        return worker.hello

    def unload(self, load: Load, way_back: SimpleQueue[Load]) -> None:
        self._waiting.append(way_back)
        if parcels := self._loads.arrive(load):
            self._wanted.append(len(parcels))
        for number, request, attachments in parcels:
            if (worker := self._workers.get(number)) is None:
                continue
            if not request:
                self._workers.pop(number).kill()
            else:
                worker.send(msgspec.Raw(request), attachments and [*map(self._share, attachments)])  # type: ignore[arg-type]
        self._plan()

    def post(self, parcel: Parcel, replies: int) -> None:
        self._loads.outbox.append(parcel)
        self._replies += replies
        self._plan()

    def _plan(self) -> None:
        """Replies go back once they are as many as the oldest load brought. The front must always be able to send."""
        if self._waiting and self._replies >= (self._wanted[0] if self._wanted else 1):
            self._send_back()
        elif self._timer is None and len(self._waiting) >= (1 if self._loads.outbox else MOST_CROSSINGS):
            self._timer = self._loop.call_later(LINGER, self._send_back)

    def _send_back(self) -> None:
        if self._timer is not None:
            self._timer.cancel()
        if self._wanted:
            self._wanted.popleft()
        self._waiting.popleft().put(self._loads.depart())
        self._timer, self._replies = None, math.inf if self._loads.outbox else 0  # What is left is overdue.
        self._plan()

    def _share(self, attachment: Attachment) -> Attachment:
        try:
            return self._arena.adopt(attachment)
        except OverloadedError:  # It goes through the socket.
            return attachment

    def _tidy(self) -> None:
        self._arena.tidy()
        self._loop.call_later(_TIDY_INTERVAL, self._tidy)


class _Listener:
    def __init__(self, relay: _Relay, number: int) -> None:
        self._post = relay.post
        self._number = number

    def receive(self, replies: list[Any], attachments: Sequence[Attachment]) -> None:
        self._post((self._number, encode(replies), attachments), len(replies))

    def lose(self, worker: object) -> None:
        self._post((self._number, b"", ()), 1)
