"""The unanswered writers of what each call reads, so that a failure reaches just the calls that needed its output."""

from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterable
from operator import attrgetter, itemgetter
from typing import Any

from aiogpu.base.ordering import WRITE, History
from aiogpu.base.ranges import Ranges
from aiogpu_service.dispatch.parts import Part

_Piece = tuple[int, int, "_Write"]  # the start and the stop of some elements, and their writer
_JOIN = object()  # the `call` of a join node


class CallNode:
    """A call in the graph of dependencies. It may outlive the call, and must not keep that alive."""

    __slots__ = ("call", "dependency_error", "dependents", "numbers", "writes")

    def __init__(self, call: Any, *numbers: int) -> None:
        self.call = call  # None once it has been answered
        self.numbers = numbers  # its call's, or those of the calls that it joins
        self.dependency_error: str | None = None  # the message that it must fail with, once a producer has failed
        self.dependents: list[CallNode] = []
        self.writes: list[tuple[LastWriters, _Write]] = []

    def depend_on(self, producers: Collection["CallNode"]) -> None:
        for producer in producers:
            producer.dependents.append(self)
            self.dependency_error = self.dependency_error or producer.dependency_error

    def fail_dependents(self, message: str) -> list[Any]:
        """Gives the message to the calls that depend on it, however indirectly, and returns them in order.

        New readers of those then fail at once. If they were queued, a steady stream on one array would fail for ever.
        """
        reached, unvisited = list[CallNode](), [*self.dependents]
        while unvisited:
            if (node := unvisited.pop()).dependency_error is None and node.call is not None:
                node.dependency_error = message
                reached.append(node)
                unvisited += node.dependents
        return [node.call for node in sorted(reached, key=attrgetter("numbers")) if node.call is not _JOIN]

    def end(self, *, has_failed: bool) -> None:
        """A call that has failed leaves the last writers as they would be without it."""
        for writers, write in reversed(self.writes):
            write.replaced = writers.undo(write) if has_failed else []
        self.call, self.dependents, self.writes = None, [], []


class _Write:
    """One call's write to one part of a record, as an entry of a `History`."""

    __slots__ = ("node", "replaced")
    failures = None  # A failure that has been answered fails no later call.

    def __init__(self, node: CallNode, replaced: list[_Piece]) -> None:
        self.node = node
        self.replaced = replaced  # the unanswered writes that came last before it, in the order of their elements

    @property
    def ended(self) -> bool:
        return self.node.call is None

    def follow(self, earlier: "_Write", needs_output: int) -> None:
        """Does nothing: the router and the workers keep writes in order."""


class _Join:
    """A join of the writes to many rows, which a reader depends on in their place."""

    __slots__ = ("node",)
    ended, failures = False, None  # It lasts as long as its group.

    def __init__(self, writes: Iterable[_Write], needs_output: int) -> None:
        producers = {write.node for write in writes}
        self.node = CallNode(_JOIN, *(producer.numbers[0] for producer in producers))
        self.node.depend_on(producers)

    @property
    def has_failed_input(self) -> bool:
        return self.node.dependency_error is not None


class LastWriters:
    """The last call that was to write each part of one record."""

    __slots__ = ("_ranges", "_size", "_whole")

    def __init__(self, elements: int) -> None:
        self._size = max(elements, 1)  # An empty array has writers too.
        self._whole = History()
        self._ranges: Ranges | None = None  # It replaces `_whole` once a view is written.

    def of(self, part: Part) -> list[CallNode]:
        """Returns the unanswered calls that write this part, or joins of them."""
        start, stop = part.start, min(part.stop, self._size)
        histories = [self._whole] if self._ranges is None else self._ranges.cover(None, start, stop)
        return [history.writer.node for history in histories if history.is_being_written and start < stop]

    def record(self, node: CallNode, part: Part) -> None:
        start, stop = part.start, min(part.stop, self._size)
        write = _Write(node, self._pieces(start, stop))
        node.writes.append((self, write))
        if self._ranges is None and stop - start == self._size:
            self._whole.writer = write
        else:
            self._ranges = self._ranges or Ranges(self._size, self._whole, _Join)
            self._ranges.record(write, WRITE, start, stop)

    def undo(self, failed: _Write) -> list[_Piece]:
        """Makes the unanswered writes that a failed one has replaced the last again, and returns them."""
        restored, unvisited = list[_Piece](), failed.replaced[::-1]
        while unvisited:
            start, stop, write = piece = unvisited.pop()
            if write.ended:  # If it has failed too, the ones before it count.
                unvisited += reversed(_within(write.replaced, start, stop))
                continue
            restored.append(piece)
            if self._ranges is not None:
                self._ranges.replace_writer(failed, write, start, stop)
            elif self._whole.writer is failed:
                self._whole.writer = write
        return restored

    def _pieces(self, start: int, stop: int) -> list[_Piece]:
        if self._ranges is not None:
            return self._ranges.open_writers(start, stop)
        return [(start, stop, self._whole.writer)] if start < stop and self._whole.is_being_written else []


def _within(pieces: list[_Piece], start: int, stop: int) -> list[_Piece]:
    first, last = bisect_right(pieces, start, key=itemgetter(1)), bisect_left(pieces, stop, key=itemgetter(0))
    return [(max(low, start), min(high, stop), write) for low, high, write in pieces[first:last]]
