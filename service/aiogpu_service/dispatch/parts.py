"""The parts of stored data that a call uses, by which calls on views that do not overlap are kept apart."""

from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sortedcontainers import SortedDict

from aiogpu.protocol.arrays import ALL_ELEMENTS

_FEW_WRITES = 64


class Part(NamedTuple):
    """A range of an array's elements, and how a call uses it."""

    start: int
    stop: int
    reads: bool = True
    writes: bool = True

    def overlaps(self, other: "Part") -> bool:
        return max(self.start, other.start) < min(self.stop, other.stop)

    def covers(self, other: "Part") -> bool:
        return self.start <= other.start and other.stop <= self.stop


WHOLE = (Part(*ALL_ELEMENTS),)


class WriteLog:
    """The answered writes to an array that have overtaken an unanswered call on a view of it."""

    def __init__(self) -> None:
        self.unanswered = OrderedDict[int, None]()  # the numbers of those calls, in order
        # The last call that wrote each part. Parts are bucketed by log2 of their length, which bounds a search.
        self._writes = defaultdict[int, SortedDict](SortedDict)
        self._prune_at = _FEW_WRITES

    def add(self, number: int, parts: Sequence[Part]) -> None:
        oldest = next(iter(self.unanswered))
        for part in parts if number > oldest else ():
            if part.writes:
                writes = self._writes[(part.stop - part.start).bit_length()]
                writes[part] = max(number, writes.get(part, 0))
        if self._count > self._prune_at:
            for bits, writes in self._writes.items():
                self._writes[bits] = SortedDict(each for each in writes.items() if each[1] > oldest)
            self._prune_at = 2 * self._count + _FEW_WRITES

    @property
    def _count(self) -> int:
        return sum(map(len, self._writes.values()))

    def has_overtaken(self, number: int, parts: Sequence[Part]) -> bool:
        """Whether a call after `number` has written one of these parts."""
        return any(
            writes[written] > number and written.overlaps(part)
            for bits, writes in self._writes.items()
            for part in parts
            for written in writes.irange((part.start - (1 << bits),), (part.stop,))
        )
