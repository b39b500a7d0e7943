"""The reader of a declaration's head: its text up to the body, if it has one.

It errs towards more names, since a declaration is kept if any of them is used, and gives none where it is in doubt.
"""

import enum
import re
from typing import NamedTuple

from aiogpu.backends.pruning.macros import TOKEN, WORD

KEYWORDS = frozenset(
    """auto bool char class const consteval constexpr constinit double enum explicit extern final float friend inline
    int long mutable noexcept override register short signed static struct template thread_local try typedef typename
    union unsigned using virtual void volatile namespace __host__ __device__ __global__ __constant__ __shared__
    __managed__ __forceinline__ __noinline__ __inline__ __inline __restrict__ __restrict""".split()  # noqa: SIM905
)
# The words whose parentheses hold no parameters.
_SPECIFIERS = frozenset(
    """__attribute__ __declspec __align__ alignas __launch_bounds__ __cluster_dims__ __maxnreg__ noexcept throw decltype
    __typeof__ typeof""".split()  # noqa: SIM905
)
CLASS_KEYS = frozenset({"struct", "class", "union", "enum"})
_CLOSING = {"(": ")", "[": "]", "{": "}", "<": ">"}
_AFTER_A_NAME = frozenset({"(", "[", "{", "=", ",", ":", ""})
_OPERATOR = re.compile(r"\boperator\b\s*+(?:\(\s*+\))?[^(;]*+")
_POINTER = re.compile(r"\( (?:[\w$]+ :: )*+[*&]")


class Kind(enum.Enum):
    """What a declaration declares."""

    FUNCTION = enum.auto()  # With no body it may be a variable, as in `dim3 block(256)`.
    CLASS = enum.auto()  # or an enum
    ALIAS = enum.auto()
    VARIABLE = enum.auto()
    UNKNOWN = enum.auto()


class Head(NamedTuple):
    """What a head says."""

    kind: Kind
    names: frozenset[str] = frozenset()  # Any operator is called `operator`.
    words: frozenset[str] = frozenset()  # that are in no brackets and no initialiser
    qualifier: str = ""  # the `A` of `void A::f()`
    is_specialization: bool = False
    has_type: bool = True  # A constructor has none, nor has the call of a macro.


def read_head(text: str) -> Head:
    """Reads a head whose macros are expanded."""
    items = _outermost(TOKEN.findall(_OPERATOR.sub("operator ", text)))
    if not items or items[0][0] in "<>,=({" or not {"requires", "_Pragma", "asm", "__asm__"}.isdisjoint(items):
        return Head(Kind.UNKNOWN)
    names, words, marks = list[str](), set[str](), list[str]()
    qualifier, is_specialization, is_initializer, has_type = "", False, False, True
    is_class = not CLASS_KEYS.isdisjoint(items)  # which may have no name
    padded = ["", "", "", *items, "", ""]
    for index, item in enumerate(items, 3):
        if is_initializer or item == "=":
            is_initializer = item != ","
            marks.append("=")
            continue
        if item == ":" and ("(" in marks or not CLASS_KEYS.isdisjoint(words)):
            marks.append(item)
            break  # Bases or member initialisers follow.
        if item[0] == "(" and (_POINTER.match(item) or padded[index + 1][:1] == "("):
            names += (word for word in WORD.findall(item) if word not in KEYWORDS)
            item = "(" if padded[index + 1][:1] == "(" and not _POINTER.match(item) else "*"
        marks.append(item[0])
        words.add(item)
        has_arguments = padded[index + 1][:1] == "<"
        following = padded[index + 1 + has_arguments]
        ends_a_name = (following[:1] in _AFTER_A_NAME or following == "final") and following != "::"
        if ends_a_name and item not in KEYWORDS and WORD.fullmatch(item):
            if not names:
                before = index - 1 - (padded[index - 1] == "~")
                if padded[before] == "::":
                    qualifier = padded[before - 1 - (padded[before - 1][:1] == "<")]
                is_specialization, has_type = has_arguments, index > 3
                is_class = padded[before] in CLASS_KEYS or bool(qualifier and padded[before - 2] in CLASS_KEYS)
            names.append(item)
    if not {"typedef", "using", "namespace"}.isdisjoint(words):
        kind = Kind.ALIAS
    elif "(" in marks and "=" not in marks[: marks.index("(")]:
        kind = Kind.FUNCTION
    else:
        kind = Kind.CLASS if is_class else Kind.VARIABLE
    is_specialization |= "< >" in items
    return Head(kind, frozenset(names), frozenset(words), qualifier, is_specialization, has_type)


def _outermost(tokens: list[str]) -> list[str]:
    """Joins each pair of brackets and its contents into one item, and leaves attributes out.

    Returns nothing if the brackets do not match, as when a template's argument compares with `<`.
    """
    items, expected = list[str](), list[str]()
    start, is_initializer = 0, False
    for index, token in enumerate(tokens):
        if token in _CLOSING and (token != "<" or (expected[-1:] in ([], [">"]) and not is_initializer)):
            start = start if expected else index
            expected.append(_CLOSING[token])
        elif not expected:
            items.append(token)
            is_initializer = token == "=" or (is_initializer and token != ",")
        elif token == expected[-1]:
            expected.pop()
            if not expected and items and items[-1] in _SPECIFIERS:
                items[-1:] = ["auto"] * ("type" in items[-1])
            elif not expected and tokens[start : start + 2] != ["[", "["]:
                items.append(" ".join(tokens[start : index + 1]))
    return [] if expected else items
