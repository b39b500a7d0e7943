"""What crosses between the front and an actor. Ray may run calls, and report their ends, in any order."""

from collections.abc import Iterator, Sequence

from aiogpu.protocol.arrays import Attachment

MOST_CROSSINGS = 2  # under way at once, each on a thread of the actor
LINGER = 0.001  # for which one waits to be fuller. That is about what it costs.

# A worker's number, with a request for it or a frame from it. With None in that place, the worker has ended.
Parcel = tuple[int, bytes | None, Sequence[Attachment]]
Load = tuple[int, list[Parcel]]  # Those that have parcels are numbered from 1.


class Sequencer:
    """Numbers the loads that leave, and puts those that arrive in order."""

    def __init__(self) -> None:
        self.outbox: list[Parcel] = []
        self._sent = self._taken = 0
        self._early: dict[int, list[Parcel]] = {}

    def depart(self) -> Load:
        if not self.outbox:
            return 0, []
        parcels, self.outbox, self._sent = self.outbox, [], self._sent + 1
        return self._sent, parcels

    def arrive(self, load: Load) -> Iterator[Parcel]:
        if number := load[0]:
            self._early[number] = load[1]
        while self._taken + 1 in self._early:
            self._taken += 1
            yield from self._early.pop(self._taken)
