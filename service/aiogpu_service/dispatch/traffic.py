"""The router's account of the calls that use each thing, and of the order among those that it holds."""

from collections.abc import Hashable, Iterable

from aiogpu.base.ordering import READ, WRITE, History
from aiogpu.base.ranges import Ranges, Span
from aiogpu.protocol.arrays import ALL_ELEMENTS
from aiogpu_service.dispatch.parts import Part
from aiogpu_service.dispatch.records import Call
from aiogpu_service.dispatch.worker_slot import WorkerSlot


class RoutingNode:
    """A node for `ordering`: a call that the router holds back, or a join of such calls. It ends when released."""

    __slots__ = ("ended", "predecessors", "successors")
    failures = None  # The records keep those.

    def __init__(self) -> None:
        self.ended = False
        self.predecessors = 0  # held nodes that it must not overtake
        self.successors: list[RoutingNode] = []

    def follow(self, earlier: "RoutingNode", needs_output: int) -> None:
        earlier.successors.append(self)
        self.predecessors += 1

    def end(self) -> list["RoutingNode"]:
        """Returns the successors that nothing else holds back."""
        self.ended, successors, self.successors = True, self.successors, []
        released = []
        for later in successors:
            later.predecessors -= 1
            if not later.predecessors:
                released.append(later)
        return released


class Entry(RoutingNode):
    """A call's routing state."""

    __slots__ = ("call", "pin", "slot", "uses")
    slot: WorkerSlot  # once one has been chosen

    def __init__(self, call: Call, uses: dict[Hashable, bool], pin: WorkerSlot | None) -> None:
        RoutingNode.__init__(self)
        self.call = call
        self.pin = pin  # the slot of the device that it names
        self.uses = uses  # whether it writes each


class Traffic:
    """The unanswered calls that use one thing."""

    __slots__ = ("held", "is_copying", "readers", "users", "waiting", "writers")

    def __init__(self) -> None:
        self.users = 0
        self.held = History()  # the order of those that have not been routed
        self.readers: dict[WorkerSlot, int] = {}  # that have been
        self.writers: dict[WorkerSlot, int] = {}
        self.waiting: list[Entry] = []  # for a worker to be through with it, or for its copy
        self.is_copying = False

    def hold_parts(self, entry: Entry, parts: list[Part]) -> None:
        """Orders a call after only those held calls whose parts of the data it conflicts with."""
        if not isinstance(self.held, Span):
            self.held = Span(Ranges(ALL_ELEMENTS[1], self.held, _join), *ALL_ELEMENTS)
        for part in parts:  # An empty part is ordered as the whole, or its write would overtake every call on that.
            elements = (part.start, part.stop) if part.start < part.stop else ALL_ELEMENTS
            self.held.ranges.record(entry, WRITE if part.writes else READ, *elements)


def _join(nodes: Iterable[RoutingNode], needs_output: int) -> RoutingNode:
    join = RoutingNode()
    for node in nodes:
        join.follow(node, needs_output)
    return join
