"""Whether a source has variables that outlive a launch. Jobs are ordered before any compile, so the text tells."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from aiogpu.kernels.macros import preprocessed
from aiogpu.kernels.outline import Statement, statements, without_noise, without_template_arguments

_ON_DEVICE = re.compile(r"\b__(?:device|managed)__\b")
_LASTING = re.compile(rf"{_ON_DEVICE.pattern}|\bstatic\b")
_FIXED = re.compile(r"\b(?:constexpr|__constant__|__shared__|operator)\b")
_NO_VARIABLE = re.compile(r"\b(?:typedef|using|namespace|template|extern|enum|const)\b")
_AGGREGATE = re.compile(r"\b(?:struct|class|union)\b")
_TYPE_DEFINITION = re.compile(r"(?>([^(=]*?)\b(?:struct|class|union|enum)\b)[^(=]*+")
_TYPE_AND_NAME = re.compile(r"\b\w++[\s*]++[A-Za-z_]")
_NO_PARAMETERS = re.compile(r"\s*+(?:-?\d|\*[\w\s]*+[\[)])")  # as in `int n(0)` and `int (*f)(int)`

_MAY_HAVE_ONE = re.compile(r"__(?:device|managed)__[^(){};=]{0,200}+[;={]")
_OF_CUDA = re.compile(r"/curand\w*\.h$|/cuda/std/")  # Their tables and handlers only lack a `const`.


def has_variables(own: Sequence[str], libraries: Mapping[Path, str], options: Sequence[str]) -> bool:
    """`own` is the source with its headers, `without_noise`. In a library, only `__device__` counts."""
    others = [text for path, text in libraries.items() if not _OF_CUDA.search(str(path)) and _MAY_HAVE_ONE.search(text)]
    for index, code in enumerate(preprocessed([*own, *map(without_noise, others)], options)):
        mark = _LASTING if index < len(own) else _ON_DEVICE
        has_sure_scopes = index < len(own) and code.count("{") == code.count("}")
        for statement in _with_their_types(code):
            may_be_bare = has_sure_scopes and statement.is_outermost
            if (may_be_bare or mark.search(statement.text)) and _is_variable(statement):
                return True
    return False


def _with_their_types(code: str) -> Iterator[Statement]:
    """The `s` of `struct S {...} s;` is a statement of its own, and gets a type here."""
    defined = None
    for statement in statements(code):
        if statement.is_outermost:
            if defined:
                statement = statement._replace(text=f"{defined[1]} Type {statement.text}")
            defined = statement.end == "{" and _TYPE_DEFINITION.fullmatch(without_template_arguments(statement.text))
        yield statement


def _is_variable(statement: Statement) -> bool:
    text = without_template_arguments(statement.text)
    declarator = re.split(r"[=\[]", text, maxsplit=1)[0]
    head, parenthesis, rest = declarator.partition("(")
    if _FIXED.search(head) or (parenthesis and not _NO_PARAMETERS.match(text, len(head) + 1)):
        return False
    if re.search(r"\bconst\b", (head + rest.partition(")")[0]).rpartition("*")[2]):
        return False
    if _LASTING.search(head):
        return True
    # NVRTC puts a variable with no qualifier on the device too.
    is_type = _NO_VARIABLE.search(head) or (_AGGREGATE.search(head) and statement.end == "{" and declarator == text)
    named = head + rest if rest.lstrip().startswith("*") else head
    return statement.is_outermost and not is_type and bool(_TYPE_AND_NAME.search(_AGGREGATE.sub("", named)))
