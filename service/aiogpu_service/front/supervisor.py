"""The list of workers, and the life of a call: it is numbered, goes to a worker's post, and is settled once."""

import asyncio
from collections.abc import Sequence

from msgspec.structs import replace

from aiogpu import ClosedError, Error
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.bodies import DeviceInfo
from aiogpu.protocol.errors import CancelledError, describe
from aiogpu.protocol.messages import Cancel, Failed, Hello, Message
from aiogpu_service.arena import Arena
from aiogpu_service.front.post import Launcher, Post
from aiogpu_service.front.records import Call
from aiogpu_service.front.router import Router
from aiogpu_service.settings import Settings


class Supervisor:
    hello: Hello  # with the devices of all workers

    def __init__(self, launchers: Sequence[Launcher], settings: Settings, arena: Arena) -> None:
        self.pending = self.pending_bytes = 0
        self.latest = 0  # the number of the last call
        self.posts = [Post(self, launch, settings) for launch in launchers]
        # One worker keeps the order of calls by itself.
        self._router = Router(self, arena, settings.max_output) if len(self.posts) > 1 else None
        self._route = (self._router or self.posts[0]).submit

    async def start(self) -> None:
        for outcome in await asyncio.gather(*(post.start() for post in self.posts), return_exceptions=True):
            if outcome is not None:
                self.close(ClosedError("a worker did not start"))
                raise outcome
        devices: list[DeviceInfo] = []
        for post in self.posts:
            post.first_device = len(devices)
            devices += [replace(each, index=post.first_device + each.index) for each in post.hello.devices]
        self.hello = replace(self.posts[0].hello, devices=devices)

    def close(self, error: Error) -> None:
        for call in self._router.close() if self._router else ():
            self.fail(call, error)
        for post in self.posts:
            post.close(error)

    @property
    def has_worker(self) -> bool:
        return any(post.worker is not None for post in self.posts)

    def check_pulse(self) -> None:
        for post in self.posts:
            post.check_pulse()

    def submit(self, call: Call, post: Post | None = None) -> None:
        call.request.call = self.latest = self.latest + 1
        self.pending += 1
        self.pending_bytes += call.cost
        self._route(call) if post is None else post.submit(call)

    def cancel(self, call: Call) -> None:
        if call.request is not None and not call.is_cancelled:
            call.is_cancelled = True
            if call.is_sent and call.post is not None and call.post.worker is not None:
                call.post.worker.send(Cancel(call.request.call))
            else:  # It is skipped when its turn comes.
                self.fail(call, CancelledError("the job was cancelled"))

    def fail(self, call: Call, error: Exception) -> None:
        if call.request is not None:
            self.settle(call, Failed(0, *describe(error)), ())

    def settle(self, call: Call, reply: Message, attachments: Sequence[Attachment]) -> None:
        self.pending -= 1
        self.pending_bytes -= call.cost
        # Until now the front's copies were good: the job could have run again from them.
        if call.writes:
            if type(reply) is Failed:
                call.spoil(self.latest)
            for record in call.writes if type(reply) is not Failed or reply.may_have_run else ():
                if record.since < call.request.call:
                    record.reminder, record.since = None, call.request.call
        if self._router is not None:
            self._router.hear(call, reply)
        if call.finish is not None:
            reply = call.finish(call, reply)
        call.request = call.makes = call.finish = None
        call.attachments = call.needs = call.writes = ()
        call.caller.reply(call, reply, attachments)
