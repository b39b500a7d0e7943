"""Finds the files that a source includes from disk, without a preprocessor."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

_INCLUDE = re.compile(r'#[ \t]*include[ \t]*(?:"([^"\n]+)"|<([^>\n]+)>)')
_COMPUTED_INCLUDE = re.compile(r"^[ \t]*#[ \t]*include[ \t]+\w", re.MULTILINE)
_SEARCH_PATH = re.compile(r"(?:-I=?|--include-path=)(.+)")
_PRE_INCLUDE = re.compile(r"(?:-include|--pre-include)=(.+)")


def read_text(path: Path) -> str:
    """Bytes that are not UTF-8 are harmless in a comment, and the compiler points at them anywhere else."""
    return path.read_text(encoding="utf-8-sig", errors="replace")


def has_computed_include(text: str) -> bool:
    """Whether it has an `#include MACRO`, whose file only the preprocessor knows."""
    return _COMPUTED_INCLUDE.search(text) is not None


def anchor(option: str) -> str:
    """The option, made independent of the working directory if it names a search path."""
    return f"-I{os.path.abspath(match[1])}" if (match := _SEARCH_PATH.fullmatch(option)) else option


def included_files(texts: Iterable[str], options: Sequence[str]) -> dict[Path, str]:
    """Every file that the texts might include, at any depth, with its text. It does not evaluate `#if`."""
    search_path = [Path(match[1]) for match in map(_SEARCH_PATH.fullmatch, options) if match]
    pre_includes = [f'#include "{match[1]}"' for match in map(_PRE_INCLUDE.fullmatch, options) if match]
    found: dict[Path, str] = {}
    unread = [(text, search_path) for text in (*texts, *pre_includes)]
    while unread:
        for path in _candidates(*unread.pop()):
            if path not in found:
                try:
                    found[path] = read_text(path)
                except OSError:
                    continue  # If the compiler needs it, the compiler says so.
                unread.append((found[path], [path.parent, *search_path]))
    return found


def _candidates(text: str, directories: list[Path]) -> Iterator[Path]:
    for quoted, angled in _INCLUDE.findall(text):
        name = quoted or angled
        for path in [Path(name)] if os.path.isabs(name) else [directory / name for directory in directories]:
            if os.path.isfile(path):
                # The file's own link stays unresolved, so that pointing it elsewhere counts as a change.
                yield path.parent.resolve() / path.name
