"""The front's client of a Ray actor.

A Ray call costs as much as thirty small jobs, so each carries all queued messages.
"""

import asyncio
import itertools
import weakref
from collections.abc import Awaitable, Callable, Sequence
from typing import Any

from aiogpu import Error
from aiogpu.base.workers import notify
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.channel import encode
from aiogpu.protocol.errors import rebuild
from aiogpu.protocol.messages import Decoder, Hello, Message
from aiogpu_service import installed_version
from aiogpu_service.ray.connection import helpers
from aiogpu_service.ray.payloads import DIRECT, DISCARD, END, MOST_ROUND_TRIPS, START, Envelope, Payload, Sequencer
from aiogpu_service.transport.app_hello import AppHello
from aiogpu_service.transport.children import AppVersion, Listener
from aiogpu_service.transport.control import FromWorker

_decode = Decoder(FromWorker | AppHello).decode


class RemoteWorker:
    """The front's proxy for a worker process that runs under an actor."""

    hello: Hello
    version: AppVersion  # Its files stay on the node for as long as anything refers to it.

    def __init__(self, actor_client: "ActorClient", number: int) -> None:
        self.listener: Listener | None = None
        self.is_closed = False
        self.started: asyncio.Future[Any] = asyncio.Future()  # with its first message
        self._enqueue, self._peers = actor_client.enqueue, actor_client.workers
        self._number = number

    def send(self, message: Message, attachments: Sequence[Attachment] = (), is_alone: bool = False) -> None:
        self._enqueue((self._number, encode(message), attachments))

    def kill(self) -> None:
        self.listener, self.is_closed = None, True
        self._peers.pop(self._number, None)
        self._enqueue((self._number, END, ()))

    def discard(self, snapshot: str) -> None:
        self._enqueue((self._number, DISCARD + snapshot.encode(), ()))

    def receive(self, frame: bytes, attachments: Sequence[Attachment]) -> None:
        if frame == END:
            self.is_closed = True
            del self._peers[self._number]
            if self.listener is not None:
                self.listener.lose(self)
        elif self.listener is not None:
            self.listener.receive(_decode(frame), attachments)
        elif not self.started.done():
            self.started.set_result(_decode(frame)[0])


class ActorClient:
    """The connection to one actor, shared by all of that actor's workers.

    One round trip is always in flight, so that replies can come back and Ray reports the actor's death.
    """

    def __init__(self, actor: Any) -> None:
        self._loop = asyncio.get_running_loop()
        self.ended: asyncio.Future[str] = self._loop.create_future()  # with the reason
        self.workers: dict[int, RemoteWorker] = {}  # that have not ended
        self._actor = actor
        self._numbers = itertools.count()
        self._installed = weakref.WeakKeyDictionary[AppVersion, int]()
        self._installing = asyncio.Lock()
        self._sequencer = Sequencer()
        self._round_trips = 0
        self.ended.add_done_callback(lambda _: self._sequencer.outbox.clear())  # It holds the front's shared memory.

    async def open(self) -> None:
        """Checks the actor's version and starts the round trips. Waits while another Ray user holds the GPU."""
        if (version := await self._actor.version.remote()) != installed_version():
            raise Error(f"it has aiogpu {version}, and the front has {installed_version()}")
        self._flush()

    async def install(self, version: AppVersion, archives_of: Callable[[AppVersion], Awaitable[Any]]) -> int:
        """Sends a version's files to the node, unless it has them, and returns the version's number there."""
        async with self._installing:
            if version not in self._installed:
                archives, number = await archives_of(version), next(self._numbers)
                weakref.finalize(version, notify, self._loop, self._uninstall, number).atexit = False
                try:
                    await self._actor.install.remote(number, archives)
                except Exception as error:
                    raise Error(f"the app's files did not reach a node: {explain(error)}") from None
                self._installed[version] = number
        return self._installed[version]

    def _uninstall(self, number: int) -> None:
        if not self.ended.done():
            helpers.submit(self._actor.uninstall.remote, number)

    async def start_worker(self, version: int, *, for_tenant: bool = False) -> RemoteWorker:
        number = next(self._numbers)
        self.workers[number] = worker = RemoteWorker(self, number)
        self.enqueue((number, START + encode((version, for_tenant)), ()))
        try:
            await asyncio.wait([worker.started, self.ended], return_when=asyncio.FIRST_COMPLETED)
            if not worker.started.done():
                raise Error(self.ended.result())
            if type(first := worker.started.result()) is not AppHello:
                raise rebuild(first.type, first.error)
            if worker.is_closed:
                raise Error("the worker died as it started")
        except BaseException:
            worker.kill()
            raise
        worker.hello = first
        return worker

    def enqueue(self, envelope: Envelope) -> None:
        if not self._sequencer.outbox:
            self._loop.call_soon(self._flush)
        if not self.ended.done():
            self._sequencer.outbox.append(envelope)

    def _flush(self) -> None:
        while self._round_trips < (MOST_ROUND_TRIPS if self._sequencer.outbox else 1) and not self.ended.done():
            self._round_trips += 1
            if isinstance(payload := self._sequencer.pack_next(), bytes) and len(payload) < DIRECT:
                self._round_trip(payload)
            else:  # Ray copies it to the object store, and may wait for room there.
                helpers.submit(self._round_trip, payload)

    def _round_trip(self, payload: Payload) -> None:
        """Runs on any thread. The callback must not refer to its future: that cycle would keep the reply alive."""
        try:
            self._actor.round_trip.remote(payload).future().add_done_callback(
                lambda done: notify(self._loop, self._on_payload, done.exception() or done.result())
            )
        except Exception as error:
            notify(self._loop, self.end, error)

    def _on_payload(self, back: Payload | BaseException) -> None:
        self._round_trips -= 1
        if isinstance(back, BaseException):
            return self.end(back)
        for number, frame, attachments in self._sequencer.unpack_in_order(back):
            if (worker := self.workers.get(number)) is not None:
                worker.receive(frame, attachments)
        return self._flush()

    def end(self, error: BaseException) -> None:
        if not self.ended.done():
            self.ended.set_result(explain(error))


def explain(error: BaseException) -> str:
    """Returns the last line of a Ray error's long message, which has the cause."""
    return (str(error).strip() or repr(error)).splitlines()[-1].strip()
