"""Delays the calls of a client that causes one fault after another, so that the others get the worker."""

import asyncio
from collections.abc import Callable, Hashable, Iterable
from time import monotonic

from aiogpu.base.cache import BoundedCache
from aiogpu.protocol.messages import Barrier
from aiogpu_service.dispatch.records import Call, KernelRecord

_DELAYS = (0, 2, 4, 8)  # seconds, after the first fault and after each of the next
_MOST_TIMEOUTS = 4096
_MEMORY = 30  # Faults that are further apart are not held against anyone.


class Quarantine:
    """One worker slot's record of who caused recent faults, and the calls that are held back for that."""

    def __init__(self, readmit: Callable[[list[Call]], None], room: int) -> None:
        self._readmit = readmit
        self._room = room  # Calls that wait here must not fill the server's queue.
        self._faults: dict[Hashable, tuple[int, float]] = {}
        self._timeouts = BoundedCache[int, Hashable](_MOST_TIMEOUTS)  # who made each call that timed out
        self._quarantined: set[Hashable] = set()
        self._calls: list[Call] = []
        self._data: set[str] = set()  # and graphs, that those calls use

    @property
    def is_idle(self) -> bool:
        return not self._quarantined

    def note_timeout(self, call: Call) -> None:
        """Remembers who made a call that timed out.

        It counts as a fault only if its work has to be stopped, and by then the call is gone.
        """
        self._timeouts[call.request.call] = fault_source(call)

    def record_timeouts(self, numbers: Iterable[int]) -> None:
        for source in {self._timeouts[number] for number in numbers if number in self._timeouts}:
            self._record_fault(source)
        self._timeouts.clear()

    def record_fault(self, call: Call) -> None:
        self._record_fault(fault_source(call))

    def _record_fault(self, source: Hashable) -> None:
        now = monotonic()
        self._faults = {who: entry for who, entry in self._faults.items() if now - entry[1] < _MEMORY}
        count = self._faults.get(source, (0, now))[0]
        self._faults[source] = count + 1, now
        if delay := _DELAYS[min(count, len(_DELAYS) - 1)]:
            self._quarantined.add(source)
            asyncio.get_running_loop().call_later(delay, self._release, source)

    def wants(self, call: Call) -> bool:
        """Whether the call must be held back: its source is in quarantine, or it must not overtake a held call."""
        if not self._quarantined:
            return False
        follows = not self._data.isdisjoint(_data_of(call)) or (bool(self._calls) and type(call.request) is Barrier)
        return follows or fault_source(call) in self._quarantined

    def take(self, call: Call) -> bool:
        if has_room := len(self._calls) < self._room:
            self._calls.append(call)
            self._data |= _data_of(call)
        return has_room

    def clear(self) -> list[Call]:
        calls, self._calls, self._data = self._calls, [], set()
        return calls

    def _release(self, source: Hashable) -> None:
        self._quarantined.discard(source)
        self._readmit(self.clear())


def _data_of(call: Call) -> set[str]:
    return {
        record.id for record in (*call.needs, call.makes) if record is not None and type(record) is not KernelRecord
    }


def fault_source(call: Call) -> Hashable:
    """Returns the key under which a call's faults are counted.

    A WebSocket is one client. A REST address may be many, so there the key includes the tenant and the work.
    """
    identity = call.caller.identity
    if not isinstance(identity, str):
        return identity
    kernels = frozenset(record.source_hash for record in call.needs if type(record) is KernelRecord)
    function = getattr(getattr(call.request, "job", None), "function", None)
    return identity, call.tenant.name, type(call.request).__name__, kernels, function
