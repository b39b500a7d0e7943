"""A source and its headers, without the declarations and the well-known headers that device code does not reach."""

import contextlib
import functools
import re
from collections.abc import Collection, Iterator
from typing import NamedTuple

from aiogpu.backends import cpp
from aiogpu.backends.ir import closure, graph_of
from aiogpu.backends.pruning import libraries
from aiogpu.backends.pruning.files import File, conditionals
from aiogpu.backends.pruning.heads import KEYWORDS
from aiogpu.backends.pruning.macros import WORD, Macros, UnclearError
from aiogpu.backends.pruning.reach import Reach

_EXPANSION_ALLOWANCE = 200_000  # characters, besides eight times those of the source
_NOT_A_LETTER = re.compile(r"\W")


class Pruned(NamedTuple):
    """What is left of a source."""

    source: str
    headers: dict[str, str]  # that have changed, or are new
    bodiless: set[str]  # functions that are only declared now
    uses: dict[str, str | None]  # for each well-known header, the name for which it stays, or None if it is ignored
    cautious: "Pruned | None" = None  # a version that also keeps what device code might use, if there is any such thing
    is_unsure: bool = False  # whether even that may lack a declaration
    reached: Collection[str] = ()  # the names that device code, or an `#if` around it, may use


@functools.lru_cache(maxsize=4)  # A kernel's plain and batched units ask the same, one after the other.
def prune(
    source: str, headers: tuple[tuple[str, str], ...], roots: frozenset[str], *, has_host_library: bool, is_strict: bool
) -> Pruned:
    """Removes what the names in `roots` do not reach. Raises `UnclearError` if that cannot be told."""
    main, included = File(source), {name: File(text) for name, text in headers}
    files = [main, *included.values()]
    macros = _read(files, included)
    # A macro with a keyword's name, as in `#define float half`, is not expanded, and may be used anywhere.
    defines = (each for file in files for each in file.directives if each.name == "define")
    respellings = (each.argument for each in defines if each.first_word in KEYWORDS)
    reach = Reach(files, macros, (*roots, *respellings), is_strict=is_strict)
    pruned = _pruned(main, included, macros, reach, has_host_library, keeps_headers=False)
    if is_strict:
        return pruned
    ignores_headers = None in pruned.uses.values()
    has_grown = reach.reach_implicit_uses()
    keeps_headers = ignores_headers and not reach.names.isdisjoint(_foreign_macros(files, macros))
    if has_grown or keeps_headers:
        with contextlib.suppress(UnclearError):
            cautious = _pruned(main, included, macros, reach, has_host_library, keeps_headers=keeps_headers)
            pruned = pruned._replace(cautious=cautious)
    return pruned._replace(is_unsure=macros.has_skipped_combinations, reached=reach.names)


def _pruned(
    main: File, included: dict[str, File], macros: Macros, reach: Reach, has_host_library: bool, *, keeps_headers: bool
) -> Pruned:
    """Makes the edits. With `keeps_headers`, a well-known header that is not used is still included if it exists."""
    files = [main, *included.values()]
    if "__COUNTER__" in reach.names:  # Its values depend on all the code before it.
        raise UnclearError
    edits, bodiless = reach.edits()
    used = sorted(reach.names - reach.index.declared - set(_own_macros(files, macros)))

    @functools.cache
    def use_of(library: libraries.Library) -> str | None:
        is_absent = library is libraries.STANDARD and not has_host_library
        return None if is_absent else next(filter(library.names.fullmatch, used), None)

    uses: dict[str, str | None] = {}
    changed: dict[str, str] = {}
    for file in files:
        for directive, name, is_inside in file.includes():
            library = None if name in included or (is_inside and file.declarations) else libraries.library_of(name)
            if library and not uses.setdefault(name, use_of(library)):
                implied = [key for key, by in libraries.IMPLIED.items() if by.headers.fullmatch(name) and use_of(by)]
                includes = "".join(f"#include <{each}>\n" for each in implied)
                if keeps_headers:
                    includes += f"#if __has_include(<{name}>)\n#include <{name}>\n#endif\n"
                    implied.append(f"any_{name}")
                stand_in = f"aiogpu_for_{_NOT_A_LETTER.sub('_', '_'.join(implied))}.cuh"
                # A `using namespace std` may outlive the header. A fused source includes it again, in a namespace.
                changed[stand_in] = f"#pragma once\n{includes}namespace std {{}}\n"
                edits[file].append((directive.start, directive.end, f'#include "{stand_in}"'))
    changed.update((name, cpp.replace(file.text, edits[file])) for name, file in included.items() if edits[file])
    return Pruned(cpp.replace(main.text, edits[main]), changed, bodiless, uses)


def _read(files: Collection[File], included: dict[str, File]) -> Macros:
    """Finds the declarations of each file, and returns the macros of all."""
    directives = [(file, each) for file in files for each in file.directives]
    if any(each.name.startswith("include") and not cpp.header_name(file.text, each) for file, each in directives):
        raise UnclearError
    if any(cpp.is_misread(file.text, file.directives) for file in files):
        raise UnclearError
    macros = Macros(
        (each.argument for _, each in directives if each.name == "define" and each.first_word not in KEYWORDS),
        _EXPANSION_ALLOWANCE + 8 * sum(len(file.text) for file in files),
    )
    for file in files:
        file.read(macros)
    # A file that is included into a declaration holds members, statements or numbers, and so do its own includes.
    edges = [(file, included[name], at) for file in files for _, name, at in file.includes() if name in included]
    fragments = (header for _, header, is_inside in edges if is_inside)
    for file in closure(fragments, graph_of((file, header) for file, header, _ in edges)):
        file.declarations = None
    return macros


def _foreign_macros(files: Collection[File], macros: Macros) -> Iterator[str]:
    """Yields the names that an `#if` tests, directly or through macros, and that some header might define."""
    tests = [each for file in files for each in conditionals(file.directives)]
    asked = (each for each in tests if each.name.endswith("def") or "defined" in each.argument)
    optional = {word for each in asked for word in WORD.findall(each.argument)}
    uses = {name: list(macros.words(name)) for name in macros.definitions} if tests else {}
    for name in closure((word for each in tests for word in WORD.findall(each.argument)), uses):
        definitions = macros.definitions.get(name)
        has_default = name in optional and any(each.body.strip() for each in definitions or ())
        if (definitions is None or has_default) and not libraries.NOT_THEIRS.fullmatch(name):
            yield name


def _own_macros(files: Collection[File], macros: Macros) -> Iterator[str]:
    """Yields the macros that cannot be a library's, as one may be that has a value and that an `#if` also tests."""
    tests = (each for file in files for each in conditionals(file.directives))
    tested = {word for each in tests for word in WORD.findall(each.argument)}
    for name, definitions in macros.definitions.items():
        if name not in tested or not any(each.body.strip() for each in definitions):
            yield name
