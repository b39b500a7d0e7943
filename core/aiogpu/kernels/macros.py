"""A rough preprocessor, in linear time. It serves to find variables, and nothing is compiled from its output."""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from aiogpu.kernels.outline import DEFINITION, DIRECTIVE, split_at_commas

_DEPTH = 4  # of macros within macros
_GROWTH, _ALLOWANCE = 4, 256 << 10  # A text may grow by that factor, and all of them by those characters more.

_KEYWORD = re.compile(r"(?:__\w+__|const|constexpr|static)$")  # Only a build for the host redefines one.
_OPTION = re.compile(r"(?:-D|--define-macro=)([^=]+)=(.*)")
_WORD = re.compile(r"(\w+)")
_ARGUMENTS = re.compile(r"\s*+\(((?:[^()]|\((?:[^()]|\([^()]*+\))*+\))*+)\)")


class _Macro(NamedTuple):
    parameters: list[str] | None
    pieces: list[str]  # of its body, with each word on its own


def preprocessed(texts: Sequence[str], options: Sequence[str]) -> list[str]:
    """The texts are `without_noise`, and a macro holds in all of them.

    Of several definitions the shortest does, as least likely to say `const`.
    """
    given = "\n".join(f"#define {match[1]} {match[2]}" for match in map(_OPTION.fullmatch, options) if match)
    definitions = sorted(DEFINITION.findall("\n".join([*texts, given])), key=lambda each: -len(each[2]))
    macros = {each[0]: _macro(*each) for each in definitions if not _KEYWORD.match(each[0])}
    share = _ALLOWANCE // len(texts)
    return [_expanded(DIRECTIVE.sub("", text), macros, _GROWTH * len(text) + share) for text in texts]


def _macro(name: str, parameters: str, body: str) -> _Macro:
    pieces = [each for each in _WORD.split(body.replace("\\\n", " ")) if each]
    names = [each.strip().replace("...", "__VA_ARGS__") for each in parameters[1:-1].split(",")]
    # A macro is not expanded inside itself.
    return _Macro(
        names if parameters else None, [f"{each}_" if each == name else each.replace("#", "") for each in pieces]
    )


def _expanded(code: str, macros: Mapping[str, _Macro], room: int) -> str:
    """As far as there is room."""
    for _ in range(_DEPTH):
        pieces, size = [], 0
        for piece in _expand_once(code, macros):
            pieces.append(piece)
            if (size := size + len(piece) + 1) > room:
                return code
        if len(pieces) == 1:
            break
        code = "".join(pieces)
    return code


def _expand_once(code: str, macros: Mapping[str, _Macro]) -> Iterator[str]:
    start = 0
    for word in _WORD.finditer(code) if macros else ():
        if (macro := macros.get(word[0])) is None or word.start() < start:
            continue
        call, given = word, {}
        if macro.parameters is not None:
            if (arguments := _ARGUMENTS.match(code, word.end())) is None:
                continue
            call, given = arguments, dict(zip(macro.parameters, split_at_commas(arguments[1]), strict=False))
        yield code[start : word.start()]
        yield from (given.get(piece, piece) for piece in macro.pieces)
        start = call.end()
    yield code[start:]
