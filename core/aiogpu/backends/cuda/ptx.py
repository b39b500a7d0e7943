"""Reads from PTX what compiled code may do."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterator

from aiogpu.backends.interface import Traits, Variable

_COMMENT = re.compile(r'//[^\n]*|/\*.*?\*/|"[^"\n]*"', re.DOTALL)
_FUNCTION_START = re.compile(r"^(?=(?:\.\w+[ \t]+)*\.(?:entry|func)\b)", re.MULTILINE)
_ENTRY = re.compile(r"(?:\.\w+\s+)*\.entry\s+([\w$]+)")
_GLOBAL = re.compile(r"^[ \t]*(?:\.\w+[ \t]+)*\.global\b[^;=]*?\s([\w$]+)(?:\[\d*\])*\s*(=[^;]*)?;", re.MULTILINE)
_LITERAL = re.compile(r"\$str|__unnamed_|__const_\$")  # what `printf` and `assert` are given
_NAME = re.compile(r"[%$A-Za-z_][\w$]*")
# After any braces, labels, line numbers and a predicate come the opcode, its modifiers and the operands.
_INSTRUCTION = re.compile(r"(?:[\s{}]|[\w$]+:(?!:)|\.loc\b[^\n]*|@!?[%\w]+)*+([a-z]\w*)[\w.:]*\s*(.*)", re.DOTALL)

_GRID_Z = re.compile(
    r"%n?ctaid\b(?!\.[xy])|%envreg|%gridid|%n?cluster|%is_explicit_cluster|[.:]cluster\b"
    r"|\.(?:explicitcluster|reqnctapercluster|maxclusterrank)\b|\b(?:mapa|getctarank|clusterlaunchcontrol)\."
)
_SYNCHRONIZES = re.compile(
    r"(?<![\w$])(?:bar|barrier|mbarrier|shfl|vote|match|redux|activemask|elect|wgmma|cp\.async|cp\.reduce)\."
    r"|\.sync\b|(?<![\w$])exit\s*;"
)
_PRINTS = re.compile(r"\bcall\b[^;]*\bvprintf\b")
_ATOMIC = re.compile(r"(?<![\w$.])(?:atom|red)\.")
_NON_COHERENT = re.compile(r"\b(?:ld\.[\w.:]*\bnc\b|ldu\.)[^;\[]*\[([%\w$]+)")

_ONLY_READS = frozenset({"ld", "ldu", "setp", "prefetch", "isspacep"})
_DERIVES = frozenset({"mov", "cvta", "cvt", "add", "sub", "mad", "selp", "and", "or"})


def read_traits(ptx: str, entries: Collection[str]) -> Traits:
    """The traits of these entries. Variables belong to the whole module, whichever entry writes them."""
    ptx = _COMMENT.sub("", ptx)
    variables = {name for name, _ in _GLOBAL.findall(ptx)}
    functions = _FUNCTION_START.split(ptx)[1:]
    reachable = "".join(code for code in functions if not (entry := _ENTRY.match(code)) or entry[1] in entries)
    return Traits(
        reads_grid_z=_GRID_Z.search(reachable) is not None,
        has_mutable_globals=_has_mutable_globals(ptx, functions),
        synchronizes=_SYNCHRONIZES.search(reachable) is not None,
        prints=_PRINTS.search(reachable) is not None,
        reads_grid_size="%nctaid" in reachable,
        uses_atomics=_ATOMIC.search(reachable) is not None,
        loads_non_coherently=any(_loads_non_coherently(code, variables) for code in functions),
        polls=re.search(r"\.(?:volatile\.(?!shared)|sys\b)", reachable) is not None,
    )


def read_variables(ptx: str, sizes: dict[str, int]) -> tuple[Variable, ...]:
    ptx = _COMMENT.sub("", ptx)
    functions = [_GLOBAL.sub("", code) for code in _FUNCTION_START.split(ptx)[1:]]
    pointers = {name: value for name, value in _GLOBAL.findall(ptx) if re.search(r"\b[A-Za-z_$]", value)}
    pointed = set(_NAME.findall(" ".join(pointers.values())))
    used = pointed.union(*map(_NAME.findall, functions))
    return tuple(
        Variable(name, sizes[name], name in pointed or any(_may_write(f, {name}) for f in functions), name in pointers)
        for name, _ in _GLOBAL.findall(ptx)
        if name in used and name in sizes and not _LITERAL.match(name) and not name.startswith("__cudart_")
    )


def _has_mutable_globals(ptx: str, functions: list[str]) -> bool:
    """PTX does not mark a table as const, so a variable counts as mutable if its address serves more than loads."""
    declared = _GLOBAL.findall(ptx)
    variables = {name for name, _ in declared if not _LITERAL.match(name)}
    if not variables:
        return False
    if any(variables.intersection(_NAME.findall(value)) for _, value in declared if re.search("[A-Za-z_]", value)):
        return True
    return any(_may_write(_GLOBAL.sub("", code), variables) for code in functions)


def _may_write(code: str, variables: set[str]) -> bool:
    harmless = _DERIVES | _ONLY_READS
    escaping = (operands for opcode, operands in _instructions(code) if opcode not in harmless)
    return not _addresses(code, variables).isdisjoint(_NAME.findall(" ".join(escaping)))


def _loads_non_coherently(code: str, variables: set[str]) -> bool:
    """The tables of the math library are read that way, and never change."""
    loaded = set(_NON_COHERENT.findall(code))
    return bool(loaded) and not loaded <= _addresses(_GLOBAL.sub("", code), variables)


def _addresses(code: str, variables: set[str]) -> set[str]:
    """The variables, and the registers that are computed from their addresses."""
    derived: defaultdict[str, list[str]] = defaultdict(list)
    for opcode, operands in _instructions(code):
        if opcode in _DERIVES:
            # The target is one register, or several in braces.
            targets, _, sources = operands.partition("}" if operands.startswith("{") else ",")
            for source in _NAME.findall(sources):
                derived[source] += _NAME.findall(targets)
    addresses, unvisited = set(variables), list(variables)
    while unvisited:
        fresh = set(derived[unvisited.pop()]) - addresses
        addresses |= fresh
        unvisited += fresh
    return addresses


def _instructions(code: str) -> Iterator[tuple[str, str]]:
    for statement in code.partition("{")[2].split(";"):
        if match := _INSTRUCTION.match(statement):
            yield match[1], match[2]
