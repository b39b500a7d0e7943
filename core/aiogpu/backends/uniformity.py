"""Uniformity analysis: which values and basic blocks may differ between the threads of a block.

A thread that skips a barrier and ends counts as having reached it, but only if it really ends. In a fused kernel it
goes on to the next step, so a kernel can only be fused if all its barriers are in uniform control flow.
"""

from collections.abc import Hashable, Iterator
from typing import NamedTuple

from aiogpu.backends.ir import Code, Function, Instruction, Op, closure, graph_of, result_of

_ENDS = (Op.BRANCH, Op.RETURN, Op.EXIT, Op.TRAP)
_DIVERGES = (Op.ATOMIC, Op.WARP, Op.UNKNOWN)
_CALLED, _END = -2, -1  # the blocks ahead of a function, and after every return
_DOUBT = "doubt"


class _Block(NamedTuple):
    """A node that stands for whether a thread runs a basic block."""

    function: str
    number: int


class Dependences:
    """The program dependence graph: an edge leads from a value or a block to each one that it can decide."""

    def __init__(self, code: Code) -> None:
        self._code = code
        self._placed: list[tuple[Instruction, _Block]] = []
        edges: list[tuple[Hashable, Hashable]] = [*code.transfers()]
        for name, function in code.functions.items():
            edges += self._edges(name, function)
        self._graph = graph_of(edges)

    def has_divergent_barrier(self) -> bool:
        """Or a warp operation. All threads are taken to load one value from one address, unless it is volatile."""
        results = (each.targets for each, _ in self._placed if each.op in _DIVERGES or each.is_volatile)
        divergent = closure(self._code.per_thread.union([_DOUBT], *results), self._graph)
        return any(each.op in (Op.BARRIER, Op.WARP) and block in divergent for each, block in self._placed)

    def repeated_atomics(self) -> Iterator[Instruction]:
        """Those whose result decides whether they run again."""
        for each, block in self._placed:
            if each.op is Op.ATOMIC and block in closure(each.targets, self._graph):
                yield each

    def _edges(self, name: str, function: Function) -> Iterator[tuple[Hashable, Hashable]]:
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
    """The immediate one of each block that can reach the end, by the algorithm of Cooper, Harvey and Kennedy."""
    predecessors = graph_of((after, number) for number, each in enumerate(successors) for after in each)
    ranks: dict[int, int] = {}  # in postorder, from the end backwards
    path, seen = [(_END, iter(predecessors[_END]))], {_END}
    while path:
        if (number := next((each for each in path[-1][1] if each not in seen), None)) is None:
            ranks[path.pop()[0]] = len(ranks)
        else:
            seen.add(number)
            path.append((number, iter(predecessors[number])))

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
