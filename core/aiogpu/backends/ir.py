"""Compiled code, reduced to its control flow and the flow of its values. PTX and the host compilers' IRs become this.

Values go by name. A name may be assigned many times, and each analysis holds for all of those at once.
"""

import dataclasses
import enum
import functools
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping
from typing import NamedTuple, TypeVar

Names = tuple[str, ...]
Node = TypeVar("Node", bound=Hashable)
Other = TypeVar("Other")


class Op(enum.Enum):
    """What an instruction does."""

    LABEL = enum.auto()  # starts the block `labels[0]`
    BRANCH = enum.auto()  # to one of `labels`, as its sources decide
    RETURN = enum.auto()
    EXIT = enum.auto()  # ends the thread, in whichever function
    TRAP = enum.auto()  # ends the whole launch
    COMPUTE = enum.auto()  # a pure function of its sources
    COMPARE = enum.auto()  # the same, but its result is no address
    SELECT = enum.auto()  # one of its sources; as a phi node, by which of the blocks `labels` came before
    LOAD = enum.auto()
    STORE = enum.auto()
    ATOMIC = enum.auto()
    SYSTEM_FENCE = enum.auto()
    CALL = enum.auto()  # of `address[0]`, a function or a pointer, with one source for each argument
    BARRIER = enum.auto()  # of the block, whose threads all get the same result
    WARP = enum.auto()  # a shuffle, a vote, or anything else that waits for other lanes
    UNKNOWN = enum.auto()  # It may write through its sources, and give each thread any result.


class Instruction(NamedTuple):
    """One step of a function."""

    op: Op
    targets: Names = ()
    sources: Names = ()
    address: Names = ()  # what the address of a memory access is computed from
    labels: Names = ()
    is_volatile: bool = False
    is_non_coherent: bool = False


class Function(NamedTuple):
    """The parameters and instructions of one function.

    Its own values have names that no other function uses. A block that does not end in a jump falls through.
    """

    parameters: Names
    instructions: list[Instruction]


@dataclasses.dataclass
class Code:
    """The functions and variables of one module."""

    functions: dict[str, Function] = dataclasses.field(default_factory=dict)
    objects: set[str] = dataclasses.field(default_factory=set)  # addresses of its variables, shared and local ones too
    per_thread: set[str] = dataclasses.field(default_factory=set)  # such as `threadIdx`, or an address on the stack
    in_data: set[str] = dataclasses.field(default_factory=set)  # objects and functions that initial values point to

    def instructions(self) -> Iterator[Instruction]:
        for function in self.functions.values():
            yield from function.instructions

    @functools.cached_property
    def names(self) -> set[str]:
        """All the names that the instructions read."""
        return {name for each in self.instructions() for name in each.sources + each.address}

    def reachable_from(self, entries: Collection[str]) -> "Code":
        """Returns a copy with only the functions that `entries` may run."""
        uses = {
            name: self.functions.keys() & {used for each in instructions for used in each.sources + each.address}
            for name, (_, instructions) in self.functions.items()
        }
        reached = closure([*entries, *self.in_data], uses)
        return dataclasses.replace(
            self, functions={name: each for name, each in self.functions.items() if name in reached}
        )

    def callees(self, call: Instruction) -> Collection[str]:
        return call.address[:1] if call.address[0] in self.functions else self._address_taken

    @functools.cached_property
    def _address_taken(self) -> set[str]:
        return self.functions.keys() & self.in_data.union(*(each.sources for each in self.instructions()))

    def transfers(self) -> Iterator[tuple[str, str]]:
        """Each value that a call or a return passes on, and the name that it gets."""
        for name, function in self.functions.items():
            for each in function.instructions:
                if each.op is Op.RETURN:
                    yield from ((source, result_of(name)) for source in each.sources)
                for callee in self.callees(each) if each.op is Op.CALL else ():
                    parameters = self.functions[callee].parameters
                    if len(parameters) == len(each.sources):
                        yield from zip(each.sources, parameters, strict=True)
                    else:
                        yield from ((source, parameter) for source in each.sources for parameter in parameters)
                    yield from ((result_of(callee), target) for target in each.targets)


def result_of(function: str) -> str:
    """The name that stands for a function's return value."""
    return f"{function} returns"


def graph_of(edges: Iterable[tuple[Node, Other]]) -> dict[Node, list[Other]]:
    graph = defaultdict(list)
    for start, end in edges:
        graph[start].append(end)
    return graph


def closure(roots: Iterable[Node], graph: Mapping[Node, Iterable[Node]]) -> set[Node]:
    """The roots, and all that can be reached from them."""
    reached = set(roots)
    unvisited = list(reached)
    while unvisited:
        for node in graph.get(unvisited.pop(), ()):
            if node not in reached:
                reached.add(node)
                unvisited.append(node)
    return reached


def postorder(roots: Iterable[Node], graph: Mapping[Node, Iterable[Node]]) -> list[Node]:
    """The same nodes as `closure`, in the order in which a depth-first search leaves them."""
    left: list[Node] = []
    path: list[Node] = []
    seen, choices = set[Node](), [iter(roots)]
    while choices:
        for node in choices[-1]:
            if node not in seen:
                seen.add(node)
                path.append(node)
                choices.append(iter(graph.get(node, ())))
                break
        else:
            choices.pop()
            if path:
                left.append(path.pop())
    return left


def cycles(edges: Collection[tuple[Node, Node]]) -> dict[Node, Node]:
    """Maps each node on a cycle to a representative of its strongly connected component, by Kosaraju's algorithm."""
    forward, backward = graph_of(edges), graph_of((end, start) for start, end in edges)
    components: dict[Node, Node] = {}
    for root in reversed(postorder(forward, forward)):
        unvisited = [root]
        while unvisited:
            if (node := unvisited.pop()) not in components:
                components[node] = root
                unvisited += backward.get(node, ())
    return {start: components[start] for start, end in edges if components[start] == components[end]}
