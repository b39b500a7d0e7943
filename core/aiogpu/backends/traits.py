"""The traits of compiled code that follow from its flow, whichever compiler made it."""

from collections.abc import Iterator

from aiogpu.backends.ir import Code, Instruction, Names, Op, closure, cycles, graph_of
from aiogpu.backends.uniformity import Dependences, Edge, stored

_CARRIES_AN_ADDRESS = (Op.COMPUTE, Op.SELECT)


def synchronizes(code: Code) -> bool:
    return any(each.op in (Op.BARRIER, Op.WARP, Op.EXIT) for each in code.instructions())


def may_skip_barrier(code: Code) -> bool:
    if any(each.op is Op.EXIT for each in code.instructions()):
        return True
    return synchronizes(code) and Dependences(code).has_divergent_barrier()


def uses_atomics(code: Code) -> bool:
    return any(each.op is Op.ATOMIC for each in code.instructions())


def loads_non_coherently(code: Code) -> bool:
    """Whether the code has a non-coherent load from outside its own memory.

    The math library's tables do not count: they are read that way, but never change.
    """
    return bool(_outside(code, [each for each in code.instructions() if each.is_non_coherent]))


def polls(code: Code) -> bool:
    """Whether the code has a system-scope fence, or a volatile access or a loop on an atomic outside its own memory."""
    if any(each.op is Op.SYSTEM_FENCE for each in code.instructions()):
        return True
    accesses = [each for each in code.instructions() if each.is_volatile]
    if any(each.op is Op.ATOMIC and code.names.intersection(each.targets) for each in code.instructions()):
        shared = list(_between_threads(code))
        repeated = list(Dependences(code).repeated_atomics(shared))
        # One that computes its operand from its last result is an update by compare-and-swap.
        operands = [(source, target) for each in repeated for source in each.sources for target in each.targets]
        updated = cycles([*_flows(code), *shared, *operands]) if repeated else {}
        accesses += (each for each in repeated if updated.keys().isdisjoint(each.targets))
    return bool(_outside(code, accesses))


def written_objects(code: Code) -> set[str]:
    """The variables that may be written: those whose address is used for more than loads.

    No compiler's output marks a table as const.
    """
    escaping = set(code.in_data)
    for each in code.instructions():
        is_indirect = each.op is Op.CALL and each.address[0] not in code.functions
        if is_indirect or each.op in (Op.STORE, Op.ATOMIC, Op.WARP, Op.BARRIER, Op.UNKNOWN):
            escaping.update(each.sources, each.address)
    return code.objects & closure(escaping, graph_of((target, source) for source, target in _flows(code)))


def _flows(code: Code) -> Iterator[tuple[str, str]]:
    """Pairs of values, the second of which may be the first, or the first with an offset."""
    yield from code.transfers()
    for each in code.instructions():
        if each.op in _CARRIES_AN_ADDRESS:
            yield from ((source, target) for source in each.sources for target in each.targets)


def _between_threads(code: Code) -> Iterator[Edge]:
    """Yields the edges by which a value reaches other threads: through a barrier's vote, or through a variable.

    A store is traced back from its address to the variable, and from there forward to every load.
    """
    yield from ((stored(name), ("loaded", name)) for name in code.objects)
    for source, target in _flows(code):
        yield stored(target), stored(source)
        yield ("loaded", source), ("loaded", target)
    for each in code.instructions():
        if each.op is Op.STORE:
            yield from ((source, stored(name)) for source in each.sources for name in each.address)
        elif each.op is Op.LOAD:
            yield from ((("loaded", name), target) for name in each.address for target in each.targets)
        elif each.op is Op.BARRIER:
            yield from ((source, target) for source in each.sources for target in each.targets)


def _outside(code: Code, accesses: list[Instruction]) -> list[Instruction]:
    """Returns the accesses that may touch memory other than the module's own variables, shared memory and stack."""
    if not accesses:
        return []
    # Each rule is the sources of a value, one of which must be inside for the value to be.
    rules: list[tuple[Names, str]] = [((source,), target) for source, target in code.transfers()]
    for each in code.instructions():
        if each.op is Op.SELECT:
            rules += (((source,), target) for source in each.sources for target in each.targets)
        elif each.op is not Op.CALL:
            rules += ((each.sources if each.op is Op.COMPUTE else (), target) for target in each.targets)
    inside = closure(code.objects, graph_of(_flows(code)))
    readers = graph_of((source, (sources, target)) for sources, target in rules for source in sources)
    while rules:
        sources, target = rules.pop()
        if target in inside and inside.isdisjoint(sources):
            inside.remove(target)
            rules += readers.get(target, ())
    return [each for each in accesses if inside.isdisjoint(each.address)]
