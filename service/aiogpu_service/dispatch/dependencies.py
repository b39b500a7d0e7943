"""Which unanswered calls write what each call reads, so that a failure reaches just the calls that needed its output.

A call that arrives after a failure does not depend on it, or a steady stream of jobs on one array would fail for ever.
"""

from collections.abc import Iterable

from aiogpu.base.ordering import WRITE, History
from aiogpu.base.ranges import Ranges
from aiogpu_service.dispatch.parts import Part


class CallNode:
    """A call in the graph of dependencies. It outlives the call, and so holds none of its data."""

    __slots__ = ("dependents", "is_open", "number", "refusal", "replaced")
    failures = None  # For `ordering`: no failure outlasts its call.

    def __init__(self, number: int) -> None:
        self.number = number
        self.refusal: str | None = None  # the message that it must fail with, once a call that it needs has failed
        self.is_open = True  # whether it may yet succeed
        self.dependents: list[CallNode] = []
        self.replaced: list[CallNode] = []  # the writers before it, which count again if it fails

    @property
    def ended(self) -> bool:
        return not self.is_open and not self.replaced

    def follow(self, earlier: "CallNode", needs_output: int) -> None:
        """Called by `ordering` for each writer whose place it takes."""
        self.replaced += earlier.open_writers()

    def need(self, writers: Iterable["CallNode"]) -> tuple[int, ...]:
        """Makes it fail if one of these writers does. Returns the numbers of the calls that it then depends on."""
        numbers: set[int] = set()
        for writer in writers:
            for producer in writer.open_writers():
                if producer.number not in numbers:
                    numbers.add(producer.number)
                    producer.dependents.append(self)
        return tuple(numbers)

    def succeed(self) -> None:
        self.is_open, self.dependents, self.replaced = False, [], []

    def fail(self, refusal: str) -> None:
        """Gives `refusal` to all that depend on it, at once, since the next in a chain may arrive before they end."""
        nodes = [self] if self.is_open else []
        self.is_open = False
        for node in nodes:
            for dependent in node.dependents:
                if dependent.is_open:
                    dependent.is_open, dependent.refusal = False, refusal
                    nodes.append(dependent)
            node.dependents = []
        for node in sorted(nodes, key=lambda each: each.number):  # Each lets go of those that have failed before it.
            node.open_writers()

    def open_writers(self) -> list["CallNode"]:
        """Returns this call while it may succeed. Once it has failed, returns those whose values it has left."""
        if self.is_open:
            return [self]
        seen, unvisited = dict[CallNode, None](), self.replaced
        while unvisited:
            if (node := unvisited.pop()) not in seen:
                seen[node] = None
                unvisited += () if node.is_open else node.replaced
        self.replaced = [node for node in seen if node.is_open]
        return self.replaced


class LastWriters:
    """The last call that was to write each part of one record."""

    __slots__ = ("_ranges", "_size", "_whole")

    def __init__(self, elements: int) -> None:
        self._size = max(elements, 1)  # An empty array has writers too.
        self._whole = History()
        self._ranges: Ranges | None = None  # in its place, once a view has been written

    def of(self, part: Part) -> list[CallNode]:
        if self._ranges is not None:
            return self._ranges.open_writers(part.start, min(part.stop, self._size))
        return [self._whole.writer] if self._whole.is_being_written and part.start < part.stop else []

    def record(self, node: CallNode, part: Part) -> None:
        if self._ranges is None and part.start == 0 and part.stop >= self._size:
            return self._whole.record(node, WRITE)
        self._ranges = self._ranges or Ranges(self._size, self._whole)
        return self._ranges.record(node, WRITE, part.start, min(part.stop, self._size))
