"""The unanswered writers of what each call reads, so that a failure reaches just the calls that needed its output."""

from collections.abc import Collection

from aiogpu.base.ordering import WRITE, History
from aiogpu.base.ranges import Ranges
from aiogpu_service.dispatch.parts import Part


class CallNode:
    """A call in the graph of dependencies. It may outlive the call, and so holds none of its data."""

    __slots__ = ("dependency_error", "dependents", "is_answered", "number", "writes")

    def __init__(self, number: int) -> None:
        self.number = number
        self.dependency_error: str | None = None  # the message that it must fail with, once a producer has failed
        self.is_answered = False
        self.dependents: list[CallNode] = []
        self.writes: list[_Write] = []

    def depend_on(self, producers: Collection["CallNode"]) -> None:
        for producer in producers:
            producer.dependents.append(self)
            self.dependency_error = self.dependency_error or producer.dependency_error

    def fail_dependents(self, message: str) -> None:
        """Gives the message to all that depend on it, however indirectly, so that new readers of those fail at once.

        If such readers were queued as writers in their turn, a steady stream of jobs on one array would fail for ever.
        """
        unvisited = [*self.dependents]
        while unvisited:
            if (node := unvisited.pop()).dependency_error is None and not node.is_answered:
                node.dependency_error = message
                unvisited += node.dependents

    def end(self, *, has_failed: bool) -> None:
        self.is_answered = True
        for write in self.writes:
            write.previous = write.unanswered() if has_failed else None
        self.dependents, self.writes = [], []


class _Write:
    """One call's write to one part of a record, which is what `ordering` takes as a node."""

    __slots__ = ("node", "part", "previous")
    failures = None  # A failure that has been answered fails no later call.

    def __init__(self, node: CallNode, part: Part) -> None:
        self.node, self.part = node, part
        self.previous: _Write | None = None  # an earlier write to all of this part, which counts again if this fails

    @property
    def ended(self) -> bool:
        return self.unanswered() is None

    def follow(self, earlier: "_Write", needs_output: int) -> None:
        if earlier.part.covers(self.part):
            self.previous = earlier.unanswered()

    def unanswered(self) -> "_Write | None":
        """Returns this write, or the earlier one that counts in its place, unless their calls have been answered."""
        if not self.node.is_answered:
            return self
        while self.previous is not None and self.previous.node.is_answered:
            self.previous = self.previous.previous
        return self.previous


class LastWriters:
    """The last call that was to write each part of one record."""

    __slots__ = ("_ranges", "_size", "_whole")

    def __init__(self, elements: int) -> None:
        self._size = max(elements, 1)  # An empty array has writers too.
        self._whole = History()
        self._ranges: Ranges | None = None  # It replaces `_whole` once a view is written.

    def of(self, part: Part) -> list[CallNode]:
        """Returns the unanswered calls that write this part."""
        if self._ranges is not None:
            writes = self._ranges.open_writers(part.start, min(part.stop, self._size))
        else:
            writes = [self._whole.writer] if part.start < part.stop and self._whole.is_being_written else []
        return [write.unanswered().node for write in writes]

    def record(self, node: CallNode, part: Part) -> None:
        node.writes.append(write := _Write(node, part))
        if self._ranges is None and part.start == 0 and part.stop >= self._size:
            return self._whole.record(write, WRITE)
        self._ranges = self._ranges or Ranges(self._size, self._whole)
        return self._ranges.record(write, WRITE, part.start, min(part.stop, self._size))
