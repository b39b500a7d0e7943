"""Calls that the router makes for itself."""

import copy
import re
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from aiogpu import Error
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.errors import rebuild
from aiogpu_service.arena import Arena
from aiogpu_service.front.records import Call, DataRecord

if TYPE_CHECKING:
    from aiogpu_service.front.supervisor import Supervisor

_DEVICE_NUMBER = re.compile(r"(?:^|(?<=->)|(?<=^device ))[0-9]+")  # in "0->1" and "device 0 compute 1"


class _Errand:
    identity = None

    def own(self, identifier: str) -> None:
        """It makes nothing."""


class Copying(_Errand):
    """Gives the front the value of data that a job wrote. From there it reaches any worker."""

    def __init__(self, record: DataRecord, arena: Arena, on_end: Callable[[Exception | None], None]) -> None:
        self._record = record
        self._since = record.since
        self._arena = arena
        self._on_end = on_end

    def make_call(self) -> Call:
        call = Call(self, wire.Fetch(0, self._record.id), (), self._record.layout.nbytes)
        call.needs = (self._record,)
        return call

    def reply(self, call: Call, reply: Any, attachments: Sequence[Attachment]) -> None:
        record = self._record
        if type(reply) is wire.Failed:  # If a job's failure is the cause, each call is judged by its own place.
            return self._on_end(None if reply.type == "DependencyError" else rebuild(reply.type, reply.error))
        try:
            if record.since == self._since and not record.is_lost:  # A later write may have been answered first.
                shared = [self._arena.adopt(each) for each in attachments]
                record.reminder = wire.Store(0, reply.outputs[0], record.id), shared
        except Error as error:
            return self._on_end(error)
        return self._on_end(None)


class Survey(_Errand):
    """Answers `Stats` with the sum of all workers."""

    def __init__(self, supervisor: "Supervisor", asked: Call) -> None:
        self._supervisor = supervisor
        self._asked = asked
        self._parts: dict[int, dict[str, Any]] = {}  # by the first device

    def start(self) -> None:
        request = self._asked.request
        for post in self._supervisor.posts:
            self._supervisor.submit(Call(self, copy.copy(request), (), 0), post)

    def reply(self, call: Call, reply: Any, attachments: Sequence[Attachment]) -> None:
        assert call.post is not None
        self._parts[call.post.first_device] = {} if type(reply) is wire.Failed else reply.result
        if len(self._parts) == len(self._supervisor.posts) and self._asked.request is not None:
            total: dict[str, Any] = {}
            for first, part in sorted(self._parts.items()):
                total = _add(total, _renumber(part, first))
            total.get("spans", []).sort(key=lambda span: span[2])
            self._supervisor.settle(self._asked, wire.Done(0, result=total), ())


def _renumber(part: dict[str, Any], first: int) -> dict[str, Any]:
    """Each worker counts its devices from 0."""

    def shifted(name: str) -> str:
        return _DEVICE_NUMBER.sub(lambda number: str(int(number[0]) + first), name)

    for device in part.get("devices", ()):
        for stream in device.get("streams", ()):
            stream["name"] = shifted(stream["name"])
    for span in part.get("spans", ()):
        span[0] = shifted(span[0])
    for resident in part.get("residents", ()):
        resident["device"] += first
    return part | {"bytes_moved": {shifted(link): count for link, count in part.get("bytes_moved", {}).items()}}


def _add(one: Any, other: Any) -> Any:
    """Numbers are summed, and lists are joined."""
    if not isinstance(one, dict):
        return one + other if type(one) in (int, float, list) else one
    return one | {key: _add(one[key], value) if key in one else value for key, value in other.items()}
