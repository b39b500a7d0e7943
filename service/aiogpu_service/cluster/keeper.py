"""The actor. It holds a GPU for the front, and passes frames to and from workers that are its child processes.

So a fault costs neither the GPU nor the time that Ray takes to start a process, and cannot pass for a lost node.
"""

import asyncio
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
from aiogpu_service.cluster.loads import EMPTY, MOST_WAITING, Load, Parcel, Sequencer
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
        self._send_back()
        for number, request, attachments in self._loads.arrive(load):
            if (worker := self._workers.get(number)) is None:
                continue
            if request is None:
                self._workers.pop(number).kill()
            else:
                worker.send(msgspec.Raw(request), attachments and [*map(self._share, attachments)])  # type: ignore[arg-type]
        if len(self._waiting) > MOST_WAITING:
            self._waiting.popleft().put(EMPTY)

    def post(self, parcel: Parcel) -> None:
        if not self._loads.outbox:
            self._loop.call_soon(self._send_back)
        self._loads.outbox.append(parcel)

    def _send_back(self) -> None:
        if self._loads.outbox and self._waiting:
            self._waiting.popleft().put(self._loads.depart())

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
        self._post((self._number, encode(replies), attachments))

    def lose(self, worker: object) -> None:
        self._post((self._number, None, ()))
