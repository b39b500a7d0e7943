"""Whether all threads of a block reach the same barriers and warp operations, as far as a source's text shows.

A thread that skips a barrier and ends counts as having reached it, but only if it really ends. In a fused kernel it
goes on to the next step.
"""

import re
from collections.abc import Iterator

from aiogpu.kernels.outline import DEFINITION, DIRECTIVE

_LEAVES = re.compile(r"\breturn[ \t]*(?:;|$)|\bgoto\b|\bexit\s*;", re.MULTILINE)
_LEAVES_A_LOOP = re.compile(r"\b(?:break|continue|return)\b")
_BRANCH = re.compile(r"\b(?:if|else|switch)\b|\?|&&|\|\|")
_LOOP = re.compile(r"\b(?:for|while)\s*\(|\bdo\b")
_ASSIGNMENT = re.compile(r"(\w+)\s*(?:[-+*/%&|^]|<<|>>)?=(?!=)(?=(\s*\{?[^;{]*))")
_CALL = re.compile(r"(?=\b(\w+)\s*(?:<[^;(){}]*>)?\s*\()")
_PARAMETER = re.compile(r"(\w+)\s*[,)]")
_NAME = re.compile(r"\w+")
_MARK = re.compile(r"[{};()]")
_BARRIERS = {"__syncthreads", "__syncthreads_and", "__syncthreads_or", "__syncthreads_count", "sync"}
# These wait for the other lanes of a warp. Those with no underscores in front are of cooperative groups.
_WARP_OPERATION = re.compile(
    r"\b(?:__syncwarp|__\w+_sync|shfl\w*|ballot|(?:match_)?(?:any|all)|reduce|(?:in|ex)clusive_scan)(?=\s*[(<])"
)
_PER_THREAD = {"threadIdx", "thread_rank", "thread_index"}


def may_skip_a_barrier(text: str) -> bool:
    text = text.replace("\\\n", " ")
    if _LEAVES.search(text):
        return True
    macros, code = [(name, body) for name, _, body in DEFINITION.findall(text)], DIRECTIVE.sub("", text)
    clauses = list(_clauses(code))
    # What a function or a macro mentions, a use of it does too.
    uses = [(name, clause) for heads, clause in clauses for head in heads for name in _defined_by(head)]
    meeting = _spread({*_BARRIERS, *_WARP_OPERATION.findall(text)}, [*macros, *uses])
    varying = _spread(_PER_THREAD, [*macros, *uses, *_ASSIGNMENT.findall(code)])
    if any(_mentions(body, meeting) and (_BRANCH.search(body) or _LOOP.search(body)) for _, body in macros):
        return True
    left = {head for heads, clause in clauses if _LEAVES_A_LOOP.search(clause) for head in heads if _LOOP.search(head)}
    for heads, clause in clauses:
        parameters = {name for head in heads if _defined_by(head) for name in _PARAMETER.findall(head)}
        for head in (*heads, clause) if _mentions(clause, meeting) else ():
            is_uneven = head in left or "(" not in head or _mentions(head, varying | parameters)
            if _BRANCH.search(head) or (_LOOP.search(head) and is_uneven):
                return True
    return False


def _clauses(code: str) -> Iterator[tuple[list[str], str]]:
    """Each statement, and the heads of the braces around it."""
    heads: list[str] = []
    start = depth = 0
    for mark in _MARK.finditer(code):
        depth += {"(": 1, ")": -1}.get(mark[0], 0)
        if depth or mark[0] == ")":
            continue
        clause, start = code[start : mark.start()], mark.end()
        if mark[0] == "{":
            if _BRANCH.search(clause) or _LOOP.search(clause):
                yield heads, " ".join(_NAME.findall(clause.partition("(")[2]))
            heads = [*heads, clause]
        else:
            yield heads, clause
            heads = heads[:-1] if mark[0] == "}" else heads


def _defined_by(head: str) -> list[str]:
    """The names that a function or a lambda may have."""
    if _BRANCH.search(head) or _LOOP.search(head) or "__global__" in head:
        return []
    return [*_CALL.findall(head), *(name for name, _ in _ASSIGNMENT.findall(head))]


def _spread(names: set[str], definitions: list[tuple[str, str]]) -> set[str]:
    while more := {name for name, text in definitions if name not in names and _mentions(text, names)}:
        names = names | more
    return names


def _mentions(text: str, names: set[str]) -> bool:
    return not names.isdisjoint(_NAME.findall(text))
