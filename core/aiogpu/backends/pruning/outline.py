"""The division of a file into its declarations, without a preprocessor."""

import contextlib
import dataclasses
import re
from collections.abc import Iterator

from aiogpu.backends import cpp
from aiogpu.backends.pruning.heads import CLASS_KEYS, Head, Kind, read_head
from aiogpu.backends.pruning.libraries import NAMESPACES
from aiogpu.backends.pruning.macros import WORD, Macros, UnclearError

_NESTING_LIMIT = 4  # of classes in classes, or macros in macros, each of which is read again
_DECLARATIONS_LIMIT = 50_000  # in a file, far past any real one: each takes some kilobytes
_BRACE = re.compile(r"[{}]")
_MARK = re.compile(r"[(){};]")
_GAP = re.compile(r'(?:\s++|(?:public|protected|private)\s*+:|_Pragma\s*+\(\s*+"\s*+"\s*+\))*+')
_SCOPE = re.compile(r'(?:inline\s++)?namespace\b\s*+(\w*+)[\w:\s]*+|extern\s*+"\s*+"\s*+')
_INITIALIZERS = re.compile(r"\)\s*+(?:noexcept\s*+)?(?:try\s*+)?(:)(?!:)")
_TRY = re.compile(r"\btry\b")
_CATCH = re.compile(r"\s*+catch\b")
_CONTINUES = re.compile(r"\s*+[;,>{.]")
_DEVICE = frozenset({"__device__", "__global__", "__constant__", "__shared__", "__managed__", "constexpr", "consteval"})
_UNKNOWN = Head(Kind.UNKNOWN)


@dataclasses.dataclass(eq=False, slots=True)
class Declaration:
    """A declaration in a namespace or a class."""

    start: int
    end: int
    body: int  # where a function's `try`, member initialisers or body start; else `end`
    heads: list[Head]  # several if macros make several, or may mean several things
    text: str  # of the heads, with macros expanded
    members: list["Declaration"] = dataclasses.field(default_factory=list)
    is_made_by_macro: bool = False
    names: frozenset[str] = dataclasses.field(init=False)  # of all the heads
    words: frozenset[str] = dataclasses.field(init=False)

    def __post_init__(self) -> None:
        self.names = frozenset(name for head in self.heads for name in head.names)
        self.words = frozenset[str]().union(*(head.words for head in self.heads))

    @property
    def is_device(self) -> bool:
        """Whether nvcc lets device code use it."""
        return not _DEVICE.isdisjoint(self.words)


def outline(code: str, macros: Macros, depth: int = 0) -> list[Declaration]:
    """Divides code whose comments, literals and directives are blank. Raises `UnclearError` if it cannot."""
    if depth > _NESTING_LIMIT:
        raise UnclearError
    return list(_Reader(code, macros, depth).declarations(0, len(code), depth))


def with_one_set_of_braces(code: str, directives: list[cpp.Directive]) -> str:
    """Blanks the braces of each `#else` or `#elif` branch that opens or closes what an earlier branch already has."""
    edits: list[tuple[int, int, str]] = []
    levels: list[list[int]] = []  # the depth at an `#if`, its first unbalanced branch's change, and the branch's start
    depth = counted = 0
    for name, _, _, start, end in directives:
        if not name.startswith(("if", "el", "endif")):
            continue
        depth += code.count("{", counted, start) - code.count("}", counted, start)
        counted = start
        if name.startswith("if"):
            levels.append([depth, 0, end])
        elif levels:
            around, first, opened = levels.pop()
            if first and depth != around:
                if depth - around != first or (edits and edits[-1][0] >= opened):
                    raise UnclearError
                edits.append((opened, start, _BRACE.sub(" ", code[opened:start])))
            first = first or depth - around
            depth = around + first * (name == "endif")
            if name != "endif":
                levels.append([around, first, end])
    pieces, copied = list[str](), 0
    for start, end, blanked in edits:
        pieces += code[copied:start], blanked
        copied = end
    return "".join((*pieces, code[copied:]))


class _Reader:
    """The reader of one text."""

    def __init__(self, code: str, macros: Macros, depth: int) -> None:
        self._code, self._macros = code, macros
        self._is_expanded = depth > 0
        self._count = 0
        self._closing: dict[int, int] = {}
        opened: list[int] = []
        for brace in _BRACE.finditer(code):
            if brace[0] == "{":
                opened.append(brace.start())
            elif opened:
                self._closing[opened.pop()] = brace.start()
            else:
                raise UnclearError
        if opened:
            raise UnclearError

    def declarations(self, start: int, end: int, depth: int) -> Iterator[Declaration]:
        code, library_end = self._code, 0
        while (start := _skip_gap(code, start, end)) < end:
            if code[start] in ";}":
                start += 1
            elif (scope := _SCOPE.match(code, start, end)) and code.startswith("{", scope.end()):
                if scope[1] in NAMESPACES:  # What is added to a library, the library may use.
                    library_end = max(library_end, self._closing[scope.end()])
                start = scope.end() + 1
            else:
                found = self._macro_call(start, end, depth) or self._declaration(start, end, depth)
                yield found if start >= library_end else Declaration(start, found.end, found.end, [_UNKNOWN], "")
                start = found.end

    def _macro_call(self, start: int, limit: int, depth: int) -> Declaration | None:
        """The call at `start` of a macro that makes whole declarations, if there is one."""
        name = WORD.match(self._code, start)
        if self._is_expanded or not name or name[0] not in self._macros.definitions:
            return None
        end = name.end()
        if any(each.parameters is not None for each in self._macros.definitions[name[0]]):
            if not self._code.startswith("(", _skip_gap(self._code, end, limit)):
                return None
            end = self._next(end, limit, ")") + 1
        texts = self._macros.expansions(self._code[start:end])
        if not any(_BRACE.search(text) or ";" in text for text in texts):
            return None
        is_whole = self._code.startswith(";", _skip_gap(self._code, end, limit))
        if not is_whole and not all(text.rstrip()[-1:] in ";}" for text in texts):
            raise UnclearError
        made = [each for text in texts for each in outline(f"{text};", self._macros, depth + 1)]
        heads = [head for each in made for head in each.heads] or [_UNKNOWN]
        return Declaration(start, end, end, heads, " ".join(texts), is_made_by_macro=True)

    def _declaration(self, start: int, limit: int, depth: int) -> Declaration:
        code = self._code
        self._count += 1
        if self._count > _DECLARATIONS_LIMIT:
            raise UnclearError
        stop = self._next(start, limit, "{;")
        heads, text = self._heads(code[start:stop])
        if not code.startswith("{", stop, limit):
            return Declaration(start, end := min(stop + 1, limit), end, heads, text)
        kinds, end = {head.kind for head in heads}, self._closing[stop] + 1
        if kinds == {Kind.FUNCTION}:
            initializers = _INITIALIZERS.search(code, start, stop)
            while initializers and code.startswith((",", "{", "."), _skip_gap(code, end, limit)):
                end = self._closing.get(self._next(end, limit, "{"), limit - 1) + 1
            body = initializers.start(1) if initializers else stop
            if keyword := _TRY.search(code, start, body):
                body = keyword.start()
            return Declaration(start, self._past_handlers(end, limit, depth), body, heads, text)
        has_declarators = all(not CLASS_KEYS.isdisjoint(head.words) for head in heads)
        if Kind.UNKNOWN in kinds or not (has_declarators or _CONTINUES.match(code, end)):
            if re.search(r"\b(?:namespace|requires)\b", text) or not text.rstrip().endswith((")", "const")):
                raise UnclearError
            return Declaration(start, end, end, [_UNKNOWN], text)
        tail, end = end, min(self._next(end, limit, ";") + 1, limit)
        if rest := code[tail:end].removesuffix(";").strip():
            declarators, _ = self._heads(f"{'typedef' * (Kind.ALIAS in kinds)} int {rest.removeprefix(',')}")
            heads += (_UNKNOWN if "{" in rest else each for each in declarators)
        elif Kind.CLASS in kinds and not any(head.names or "enum" in head.words for head in heads):
            heads = [_UNKNOWN]  # an anonymous union
        members: list[Declaration] = []
        if any("enum" in head.words for head in heads):
            enumerators = " ".join(self._expanded(code[stop:tail]))
            heads.append(Head(Kind.ALIAS, frozenset(WORD.findall(enumerators))))
        elif has_declarators and Kind.VARIABLE not in kinds and depth < _NESTING_LIMIT:
            with contextlib.suppress(UnclearError):  # The class then stays or goes as a whole.
                members = list(self.declarations(stop + 1, tail - 1, depth + 1))
        return Declaration(start, end, end, heads, text, members)

    def _past_handlers(self, end: int, limit: int, depth: int) -> int:
        """The end of the `catch` clauses, written out or made by macros, that follow a body which ends at `end`."""
        while word := WORD.match(self._code, _skip_gap(self._code, end, limit), limit):
            meanings = [word[0], *(each.body for each in self._macros.definitions.get(word[0], ()))]
            if not any(map(_CATCH.match, meanings)):
                break
            call = self._macro_call(word.start(), limit, depth)
            end = call.end if call else self._closing.get(self._next(word.end(), limit, "{"), limit - 1) + 1
        return end

    def _heads(self, written: str) -> tuple[list[Head], str]:
        texts = self._expanded(written)
        return [_UNKNOWN if ";" in text else read_head(text) for text in texts], " ".join(texts)

    def _expanded(self, text: str) -> list[str]:
        defined = self._macros.definitions
        if self._is_expanded or not defined or defined.keys().isdisjoint(WORD.findall(text)):
            return [text]
        return self._macros.expansions(text)

    def _next(self, start: int, limit: int, marks: str) -> int:
        """The offset of the first of `marks` that is in no brackets, or else `limit`."""
        depth = 0
        while mark := _MARK.search(self._code, start, limit):
            depth += (mark[0] == "(") - (mark[0] == ")")
            if depth < 0 or mark[0] == "}":
                raise UnclearError
            if not depth and mark[0] in marks:
                return mark.start()
            start = self._closing[mark.start()] + 1 if mark[0] == "{" else mark.end()
        if depth:
            raise UnclearError
        return limit


def _skip_gap(code: str, start: int, end: int) -> int:
    return match.end() if (match := _GAP.match(code, start, end)) else start
