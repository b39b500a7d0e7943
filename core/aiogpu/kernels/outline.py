"""What the text of a source shows without a compiler. Macros can hide any of it, so no type is taken from here."""

import re
from collections.abc import Iterator
from typing import NamedTuple

# No pattern here may scan far and then fail, or time grows with the square of the text. So closing marks are optional.
_NOISE = re.compile(
    r"""//(?:\\\n|[^\n])*+
    | /\*.*?(?:\*/|\Z)
    | \bR"(\w{0,16})\(.*?(?:\)\1"|\Z)
    | "(?:\\.|[^"\\\n])*+"?
    | (?<!\w)'(?:\\.|[^'\\\n])*+'?""",
    re.DOTALL | re.VERBOSE,
)
_DISABLED = re.compile(r"^[ \t]*#[ \t]*if[ \t]+0[ \t]*\n(?:(?![ \t]*#[ \t]*(?:if|el|endif)).*\n)*+", re.MULTILINE)
_DIRECTIVE = re.compile(r"^[ \t]*#(?:\\\n|.)*+", re.MULTILINE)
_ATTRIBUTE = re.compile(r"\b(?:__attribute__|__align__|alignas|noexcept)\s*\((?:[^()]|\([^()]*\))*+\)|\[\[[^][]*\]\]")
_LASTING = re.compile(r"\b(?:__device__|__managed__|static)\b")  # Such a variable outlives a launch.
_NAMESPACE = re.compile(r"\bnamespace\s+([\w:]+)[\s#]*$")
_NAMESPACES_LIMIT = 1024  # characters, far past any real ones: each declaration holds a copy
_TYPE_WORDS = frozenset({"void", "bool", "char", "short", "int", "long", "signed", "unsigned", "float", "double"})
_QUALIFIERS = frozenset({"const", "volatile", "__restrict__", "__restrict", "__grid_constant__", "struct", "enum"})


class Declared(NamedTuple):
    """A parameter, as written."""

    name: str | None
    points_to_const: bool


class Declaration(NamedTuple):
    """One declaration of a kernel."""

    name: str  # with its namespaces
    template_arguments: str  # of an explicit instantiation or specialisation
    is_template: bool
    parameters: tuple[Declared, ...]  # as far as their positions are certain


class Outline(NamedTuple):
    kernels: tuple[Declaration, ...]
    stateful: bool


def outline(text: str) -> Outline:
    code = _DIRECTIVE.sub("#", _DISABLED.sub("", _NOISE.sub(" ", text)))
    kernels, stateful = [], False
    for namespaces, statement in _statements(_ATTRIBUTE.sub(" ", code)):
        if re.search(r"\b__global__\b", statement):
            if kernel := _declaration(namespaces, statement):
                kernels.append(kernel)
        elif _LASTING.search(statement):
            stateful = stateful or _is_mutable_variable(statement)
    return Outline(tuple(kernels), stateful)


def _statements(code: str) -> Iterator[tuple[str, str]]:
    """The stretches between braces and semicolons, each with the namespaces around it."""
    scopes = [""]
    start = depth = 0
    for match in re.finditer(r"[(){};]", code):
        mark = match[0]
        if mark in "()":
            depth = depth + 1 if mark == "(" else max(depth - 1, 0)
        elif depth == 0:
            statement, start = code[start : match.start()], match.end()
            yield scopes[-1], statement
            if mark == "{":
                namespace = _NAMESPACE.search(statement)
                scopes.append(f"{scopes[-1]}{namespace[1]}::"[:_NAMESPACES_LIMIT] if namespace else scopes[-1])
            elif mark == "}" and len(scopes) > 1:
                scopes.pop()


def _is_mutable_variable(statement: str) -> bool:
    declarator = _without_template_arguments(re.split(r"[=\[]", statement)[0])
    return bool(
        _LASTING.search(declarator)
        and not re.search(r"\(|\b(operator|constexpr|__constant__|__shared__)\b", declarator)
        and not re.search(r"\bconst\b", declarator.rpartition("*")[2])
    )


def _declaration(namespaces: str, statement: str) -> Declaration | None:
    # The parameters are in the last parentheses: earlier ones belong to `__launch_bounds__` and its kin.
    end, depth = statement.rfind(")"), 0
    for start in range(end, -1, -1):
        depth += (statement[start] == ")") - (statement[start] == "(")
        if depth == 0:
            break
    else:
        return None
    head = statement[:start].rpartition("__global__")[2].rpartition(")")[2].rstrip()
    stem, bracket, arguments = head.partition("<") if head.endswith(">") else (head, "", "")
    words = re.findall(r"[\w:]+", stem)
    if not words:
        return None
    is_template = re.search(r"\btemplate\b", statement) is not None
    parameters = tuple(_parameters(statement[start + 1 : end]))
    return Declaration(namespaces + words[-1], bracket + arguments, is_template, parameters)


def _parameters(text: str) -> Iterator[Declared]:
    for parameter in _split_at_commas(text):
        declarator = _without_template_arguments(parameter.partition("=")[0])
        declarator = re.sub(r"\b(\w+)\s*\[[^][]*\]", r"* \1", declarator)
        words = [word for word in re.findall(r"\w+(?:::\w+)*", declarator) if word not in _QUALIFIERS]
        # A directive, a pack or what may be a macro can stand for any number of parameters.
        may_be_macro = len(words) == 1 and words[0] not in _TYPE_WORDS and "*" not in declarator
        if not words or may_be_macro or re.search(r"#|\.\.\.|\w\s*\((?!\s*\*)", declarator):
            return
        name = words[-1] if len(words) > 1 and words[-1] not in _TYPE_WORDS else None
        pointee, *levels = declarator.split("*")
        yield Declared(name, len(levels) == 1 and "(" not in declarator and "const" in pointee.split())


def _without_template_arguments(text: str) -> str:
    start, end = text.find("<"), text.rfind(">")
    return f"{text[:start]} {text[end + 1 :]}" if 0 <= start < end else text


def _split_at_commas(text: str) -> Iterator[str]:
    start = depth = 0
    for index, character in enumerate(text):
        depth += (character in "(<[{") - (character in ")>]}")
        if character == "," and depth == 0:
            yield text[start:index]
            start = index + 1
    yield text[start:]
