"""A real front over workers that hold numbers, and that answer or are lost when a test says so."""

import asyncio
from collections import deque

import numpy as np
import pytest

from aiogpu import ClosedError
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import pack, unpack
from aiogpu.protocol.bodies import Array, DeviceInfo, Job
from aiogpu_service.dispatch.admission import Admission
from aiogpu_service.dispatch.supervisor import Supervisor
from aiogpu_service.settings import Settings
from aiogpu_service.transport.arena import Arena


class Worker:
    """A job returns the values of its data, and writes its own number to those that it may."""

    def __init__(self, node):
        self.hello = wire.Hello(0, [DeviceInfo(0, "fake", node, "cpu", 1)], [])
        self.listener, self.is_closed = None, False
        self.inbox, self.data = deque(), {}

    def send(self, message, attachments=(), is_alone=False):
        self.inbox.append(message)

    def kill(self):
        self.listener, self.is_closed = None, True

    def run(self):
        request = self.inbox.popleft()
        reply = wire.Done(request.call, result={})
        match request:
            case wire.Cancel() | wire.Heard():
                return None
            case wire.Store():
                self.data[request.data] = unpack(request.array, ()).item() if request.array.bytes else 0
            case wire.Fetch():
                reply.outputs = (pack(np.int64([self.data[request.data]]), []),)
            case wire.Delete():
                self.data.pop(request.id, None)
            case wire.Submit():
                reply.result = [self.data[each.data] for each in request.job.args]
                self.data |= {each.data: request.call for each in request.job.args if each.access == "rw"}
        return reply

    def answer(self):
        if self.inbox and (reply := self.run()):
            self.listener.receive([reply], ())


class Caller:
    identity = None

    def __init__(self):
        self.replies = []

    def own(self, identifier):
        pass

    def reply(self, call, reply, attachments):
        self.replies.append(reply)

    @property
    def outcome(self):
        (reply,) = self.replies
        return reply.type if type(reply) is wire.Failed else getattr(reply, "result", None)


class Front:
    def __init__(self):
        self.settings, arena = Settings(spare=False, spin=0), Arena.create(1 << 20, writable=True)
        self.supervisor = Supervisor(self.settings, arena, is_routed=True)
        self.admission, self.slots = (
            Admission(self.settings, self.supervisor, arena, self.supervisor.operator),
            self.supervisor.slots,
        )

    async def join(self, *nodes):
        for node in nodes:
            slot = self.supervisor.new_slot(lambda _, node=node: asyncio.sleep(0, Worker(node)))
            await slot.start()
            self.supervisor.admit(slot)

    def ask(self, request):
        caller = Caller()
        caller.request, caller.call = request, self.admission.accept(caller, request, (), 0)
        return caller

    def store(self, value, data=None):
        return self.ask(wire.Store(0, pack(np.int64([value]), []), data))

    def job(self, reads=(), writes=(), device=None):
        args = [Array(data=each, access="read") for each in reads] + [Array(data=each, access="rw") for each in writes]
        return self.ask(wire.Submit(0, Job(tuple(args), function="any", device=device)))

    async def upload(self, value):
        data = self.store(value).request.data
        await self.settle()
        return data

    async def settle(self, turns=1000):
        for _ in range(turns):
            await asyncio.sleep(0)
            workers = [slot.worker for slot in self.slots if slot.worker is not None]
            if not self.supervisor.pending.count and not any(each.inbox for each in workers):
                return
            for worker in workers:
                worker.answer()
        pytest.fail("a call was never answered")


@pytest.fixture(name="front")
async def front_fixture():
    yield (front := Front())
    front.supervisor.close(ClosedError("the test is over"))
