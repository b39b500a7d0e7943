"""Uniformity analysis: which values and basic blocks may differ between the threads of a block.

A thread that skips a barrier and ends counts as having reached it, but only if it really ends. In a fused kernel it
goes on to the next step, so a kernel can only be fused if all its barriers are in uniform control flow.
"""

from collections.abc import Hashable, Iterable, Iterator
from typing import NamedTuple

from aiogpu.backends.ir import Code, Function, Instruction, Op, closure, cycles, graph_of, postorder, result_of

_ENDS = (Op.BRANCH, Op.RETURN, Op.EXIT, Op.TRAP)
_DIVERGES = (Op.ATOMIC, Op.WARP, Op.UNKNOWN)
_CALLED, _END = -2, -1  # the blocks ahead of a function, and after every return
_DOUBT = "doubt"

Edge = tuple[Hashable, Hashable]


class _Block(NamedTuple):
    """A node that stands for whether a thread runs a basic block."""

    function: str
    number: int


class Dependences:
    """The program dependence graph: an edge leads from a value or a block to each one that it can decide."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._placed: list[tuple[Instruction, _Block]] = []
        self._edges: list[Edge] = [*code.transfers()]
        for name, function in code.functions.items():
            self._edges += self._edges_in(name, function)

    def has_divergent_barrier(self) -> bool:
        """Whether a barrier or a warp operation is in divergent control flow.

        All threads are taken to load the same value from the same address, unless the load is volatile.
        """
        results = (each.targets for each, _ in self._placed if each.op in _DIVERGES or each.is_volatile)
        divergent = closure(self._code.per_thread.union([_DOUBT], *results), graph_of(self._edges))
        return any(each.op in (Op.BARRIER, Op.WARP) and block in divergent for each, block in self._placed)

    def repeated_atomics(self, shared: Iterable[Edge]) -> Iterator[Instruction]:
        """Yields the atomics in a loop whose result decides whether they run again.

        `shared` holds the edges by which values reach other threads.
        """
        control = [edge for edge in self._edges if not any(isinstance(node, str) for node in edge)]
        stores = [(block, stored(name)) for each, block in self._placed if each.op is Op.STORE for name in each.address]
        in_loops, components = closure(cycles(control), graph_of(control)), cycles([*self._edges, *shared, *stores])
        for each, block in self._placed:
            is_candidate = each.op is Op.ATOMIC and block in in_loops and block in components
            if is_candidate and components[block] in map(components.get, each.targets):
                yield each

    def _edges_in(self, name: str, function: Function) -> Iterator[Edge]:
        blocks = _split(function)
        numbers = {block[0].labels[0]: n for n, block in enumerate(blocks) if block[0].op is Op.LABEL}
        successors = [_successors(blocks, n, numbers) for n in range(len(blocks))]
        dominators = _post_dominators(successors)
        for number, instructions in enumerate(blocks):
            block, last = _Block(name, number), instructions[-1]
            yield _Block(name, _CALLED), block
            if number not in dominators:  # It traps, or loops for ever.
                yield _DOUBT, block
            elif len(ways := {each for each in successors[number] if each in dominators}) > 1:
                choice = (block, "choice")
                yield from ((cause, choice) for cause in (block, *last.sources))
                for dependent in ways:
                    while dependent != dominators[number]:
                        yield choice, _Block(name, dependent)
                        dependent = dominators[dependent]
            for each in instructions:
                self._placed.append((each, block))
                causes: list[Hashable] = [block, *each.address]
                if each.op is Op.CALL:
                    is_direct = each.address[0] in self._code.functions
                    deciders = [block] if is_direct else causes
                    yield from (
                        (cause, _Block(callee, _CALLED)) for cause in deciders for callee in self._code.callees(each)
                    )
                    causes = [block] if is_direct else [_DOUBT]
                elif each.op is Op.RETURN:
                    yield block, result_of(name)
                elif each.op is not Op.BARRIER:
                    causes += each.sources
                if each.op is Op.SELECT:
                    causes += (_Block(name, numbers[label]) if label in numbers else _DOUBT for label in each.labels)
                yield from ((cause, target) for cause in causes for target in each.targets)


def stored(address: str) -> Hashable:
    """A node that stands for what is stored at `address`."""
    return "stored", address


def _split(function: Function) -> list[list[Instruction]]:
    blocks: list[list[Instruction]] = []
    for each in (*function.instructions, Instruction(Op.RETURN)):
        if not blocks or each.op is Op.LABEL or blocks[-1][-1].op in _ENDS:
            blocks.append([])
        blocks[-1].append(each)
    return blocks


def _successors(blocks: list[list[Instruction]], number: int, numbers: dict[str, int]) -> list[int]:
    last = blocks[number][-1]
    if last.op is Op.BRANCH:  # A jump whose target is unknown may go to any label, or leave.
        is_known = last.labels and all(label in numbers for label in last.labels)
        return [numbers[label] for label in last.labels] if is_known else [*numbers.values(), _END]
    return [] if last.op is Op.TRAP else [_END] if last.op in _ENDS else [number + 1]


def _post_dominators(successors: list[list[int]]) -> dict[int, int]:
    """The immediate post-dominator of each block that can reach the end.

    The algorithm is that of Cooper, Harvey and Kennedy.
    """
    predecessors = graph_of((after, number) for number, each in enumerate(successors) for after in each)
    ranks = {number: rank for rank, number in enumerate(postorder([_END], predecessors))}
    dominators, has_changed = {_END: _END}, True
    while has_changed:
        has_changed = False
        for number in list(ranks)[-2::-1]:
            common, *others = (each for each in successors[number] if each in dominators)
            for other in others:
                while common != other:
                    common, other = (
                        (dominators[common], other) if ranks[common] < ranks[other] else (common, dominators[other])
                    )
            has_changed |= dominators.get(number) != common
            dominators[number] = common
    return dominators
