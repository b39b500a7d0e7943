"""The actor. It holds a GPU for the front, and passes frames to and from workers that are its child processes.

So a fault costs neither the GPU nor the time that Ray takes to start a process, and cannot pass for a lost node.
"""

import asyncio
import os
import shutil
import socket
import subprocess
import tempfile
import threading
from collections import deque
from collections.abc import Sequence
from typing import Any, Self

import msgspec
import ray
import uvloop

from aiogpu import OverloadedError
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.channel import Flusher, encode
from aiogpu.protocol.errors import describe
from aiogpu.protocol.messages import Failed
from aiogpu_service import installed_version
from aiogpu_service.ray.archives import unpack
from aiogpu_service.ray.payloads import DISCARD, END, MOST_ROUND_TRIPS, START, Envelope, Payload, Sequencer, numbers_of
from aiogpu_service.transport.arena import Arena
from aiogpu_service.transport.children import AppVersion, Child, Children
from aiogpu_service.transport.config import Config

_TIDY_INTERVAL = 10


class WorkerActor:
    """The Ray actor that holds one GPU and relays messages to its workers.

    Ray calls it on several threads. With any `async` method Ray would use one, and calls would take much longer.
    """

    def __init__(self, config: Config) -> None:
        context = ray.get_runtime_context()
        config = msgspec.structs.replace(config, node=f"{socket.gethostname()}/{context.get_node_id()[:8]}")
        if gpus := context.get_accelerator_ids().get("GPU"):  # A cluster can tell Ray not to set it.
            os.environ["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
        self._folder = folder = _make_folder(os.path.join(context.get_temp_dir(), context.get_session_name()))
        self._loop = uvloop.new_event_loop()
        self._relay = self._loop.run_until_complete(_Relay.open(config, folder))
        self._loop_lock = threading.Lock()
        self._unconfirmed: dict[int, Payload] = {}  # each round trip's reply, until the front confirms it

    def version(self) -> str:
        return installed_version()

    def install(self, number: int, archives: list[bytes]) -> None:
        """Unpacks a version of the app, for the workers that are to be started with that number."""
        if number not in self._relay.versions:  # After a broken connection Ray calls this again.
            self._relay.versions[number] = AppVersion(unpack(archives, self._folder))

    def uninstall(self, number: int) -> None:
        if (version := self._relay.versions.pop(number, None)) is not None and version.folder is not None:
            shutil.rmtree(version.folder, ignore_errors=True)

    def round_trip(self, payload: Payload) -> Payload:
        """Delivers a payload of requests, and waits to return a payload of replies, which may be to any requests.

        After a broken connection Ray calls this again, though never while the earlier attempt still runs.
        """
        number, confirmed = numbers_of(payload)
        for round_trip in [key for key, back in self._unconfirmed.copy().items() if numbers_of(back)[0] <= confirmed]:
            self._unconfirmed.pop(round_trip, None)
        if (back := self._unconfirmed.get(number)) is not None:
            return back
        self._loop.call_soon_threadsafe(self._relay.deliver, payload)
        with self._loop_lock:  # Round trips take turns to run the loop. A loop thread would cost two wake-ups.
            while not self._relay.outgoing:
                self._loop.run_forever()
            self._unconfirmed[number] = back = self._relay.outgoing.popleft()
        return back


def _make_folder(parent: str) -> str:
    """Makes a temporary folder, which a detached shell removes when this process ends.

    Ray kills an actor and its children with no warning, so they cannot clean up.
    """
    folder, (ending, _held) = tempfile.mkdtemp("", "aiogpu-", parent), os.pipe()
    script = 'exec 3<&0; (read _ <&3; sleep 1; rm -rf "$0") &'  # It gives the workers a moment to die.
    subprocess.run(["sh", "-c", script, folder], stdin=ending, start_new_session=True, check=True)
    os.close(ending)
    return folder


class _Relay:
    """The part of the actor that runs on the event loop: it passes requests to workers, and their replies back."""

    def __init__(self, config: Config, folder: str) -> None:
        self.outgoing: deque[Payload] = deque()  # The loop stops when there is one.
        self.versions: dict[int, AppVersion] = {}
        self._loop = asyncio.get_running_loop()
        self._devices = config.devices
        self._arena = Arena.create(config.max_pending_bytes, writable=True)
        self._children = Children(config, Flusher(), self._arena, folder)
        self._starting: dict[int, asyncio.Task[None]] = {}
        self._workers: dict[int, Child] = {}
        self._sequencer = Sequencer()
        self._waiting = 0  # round trips
        self._tidy()

    @classmethod
    async def open(cls, config: Config, folder: str) -> Self:
        return cls(config, folder)

    def deliver(self, payload: Payload) -> None:
        self._waiting += 1
        for number, request, attachments in self._sequencer.unpack_in_order(payload):
            if request.startswith(START):
                version, for_tenant = msgspec.msgpack.decode(request.removeprefix(START))
                self._starting[number] = asyncio.create_task(self._start(number, version, for_tenant))
            elif (worker := self._workers.get(number)) is None:
                self._starting.pop(number, None)  # Only END can come before the worker has started.
                if request.startswith(DISCARD):
                    self._children.discard(request.removeprefix(DISCARD).decode())
            elif request == END:
                self._workers.pop(number).kill()
            else:
                worker.send(msgspec.Raw(request), attachments and [_share(worker, each) for each in attachments])  # type: ignore[arg-type]
        self._send_back()

    async def _start(self, number: int, version: int, for_tenant: bool) -> None:
        listener = _Listener(self, number)
        try:
            worker = await self._children.start(self._devices, self.versions[version], for_tenant=for_tenant)
        except Exception as error:
            return listener.receive([Failed(0, *describe(error))], ())
        if self._starting.pop(number, None) is None:
            return worker.kill()
        self._workers[number], worker.listener = worker, listener
        listener.receive([worker.hello], ())
        return listener.lose(worker) if worker.is_closed else None

    def enqueue(self, envelope: Envelope) -> None:
        self._sequencer.outbox.append(envelope)
        self._send_back()

    def _send_back(self) -> None:
        """Ends a round trip if there are replies, or if all are waiting here: the front must always be able to send."""
        if self._waiting >= (1 if self._sequencer.outbox else MOST_ROUND_TRIPS):
            self._waiting -= 1
            self.outgoing.append(self._sequencer.pack_next())
            self._loop.stop()

    def _tidy(self) -> None:
        self._arena.tidy()
        self._loop.call_later(_TIDY_INTERVAL, self._tidy)


def _share(worker: Child, attachment: Attachment) -> Attachment:
    try:
        return worker.ours.adopt(attachment)
    except OverloadedError:  # It goes through the socket.
        return attachment


class _Listener:
    """The listener of one child worker, which queues that worker's replies for the front."""

    def __init__(self, relay: _Relay, number: int) -> None:
        self._enqueue = relay.enqueue
        self._number = number

    def receive(self, replies: list[Any], attachments: Sequence[Attachment]) -> None:
        self._enqueue((self._number, encode(replies), attachments))

    def lose(self, worker: object) -> None:
        self._enqueue((self._number, END, ()))
