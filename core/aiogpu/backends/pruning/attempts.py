"""The versions of a unit that are offered to the compiler, in turn, until it accepts one."""

import contextlib
import re
from collections.abc import Callable, Iterator

from msgspec.structs import replace

from aiogpu.backends import elf, header_macros
from aiogpu.backends.includes import Bundle
from aiogpu.backends.interface import Binary, SourceError, Unit
from aiogpu.backends.pruning.libraries import is_for_host
from aiogpu.backends.pruning.macros import WORD, UnclearError
from aiogpu.backends.pruning.source import Pruned, prune
from aiogpu.base.errors import ArgumentError, CompileError

# Without our own headers and names, a kernel's plain and batched units are the same, and are pruned once.
_OUR_HEADER = re.compile(r"aiogpu_\w+\.cuh|aiogpu/.+")
_OUR_INCLUDE = re.compile(r'#include "aiogpu_\w+\.cuh"\n')
_OUR_NAME = re.compile(r"\baiogpu::(?:describe_\w+|batched|row_field|parameter_of)\b|\bdecltype\b")
_MISSING_HEADER = re.compile(r"""open source file "([^"]+)"|'([^']+)' file not found|error: (\S+): No such file""")
_UNDECLARED = re.compile(
    r"undefined|undeclared|unknown type|no member|not declared|not been declared|not name|be a class"
)
_DEFINE = re.compile(r"(?:-D=?|--define-macro=)\s*([^=]+)(?:=(.*))?")
_AS_WRITTEN = Pruned("", {}, set(), {})
_LIBRARY_SIZE = 1 << 20  # characters of headers, past which pruning takes longer than a compile that may not need it


def compile_device_code(unit: Unit, compile_: Callable[[Unit], Binary], *, has_host_library: bool) -> Binary:
    """Compiles what a unit's entries reach. `has_host_library` says whether the compiler has `<vector>` and its kin.

    If no pruned version compiles, the unit is tried as written, so that pruning never costs a source that works. The
    error is that of the first version that is fully pruned, which has no complaints about host code.
    """
    errors: list[tuple[bool, CompileError]] = []
    tried: list[Unit] = []
    for version, pruned, is_fully_pruned in _versions(unit, has_host_library):
        if version not in tried:
            tried.append(version)
            try:
                return _linked(compile_(version), pruned)
            except CompileError as error:
                if not isinstance(error, SourceError) and not _MISSING_HEADER.search(str(error)):
                    raise  # It may be transient.
                errors.append((is_fully_pruned, _explained(error, pruned.uses)))
    raise next((error for is_fully_pruned, error in errors if is_fully_pruned), errors[0][1])


def _linked(binary: Binary, pruned: Pruned) -> Binary:
    """Refuses a binary that calls a function whose body was removed. A shared library may link with it missing."""
    for symbol in elf.undefined(binary.image) if pruned.bodiless else ():
        if symbol.startswith("_Z") or symbol in pruned.bodiless:
            raise SourceError(f"device code uses {symbol}, which has no body or is host code; mark it __device__")
    return binary


def _explained(error: CompileError, uses: dict[str, str | None]) -> CompileError:
    """The error, with last lines on the headers that are missing, that are for the host, or that were ignored."""
    needed = {
        name: f"{name} is needed, because device code or an #if around it uses {use}"
        for name, use in uses.items()
        if use
    }
    ignored = [name for name, use in uses.items() if use is None]
    if missing := _MISSING_HEADER.search(str(error)):
        name = "".join(missing.groups(""))
        note = f"{name} may change device code, so it is needed. If it does not, pass headers={{{name!r}: ''}}."
        notes = [needed.get(name, note)]
    else:
        notes = [note for name, note in needed.items() if is_for_host(name)]  # It was found, but may not compile.
        if ignored and _UNDECLARED.search(str(error)):
            notes.append(f"These headers were ignored, as device code does not seem to use them: {', '.join(ignored)}.")
    return type(error)("\n".join((str(error), *notes))) if notes else error


def _versions(unit: Unit, has_host_library: bool) -> Iterator[tuple[Unit, Pruned, bool]]:
    """Yields the unit pruned by NVRTC's rule of what is device code, then by nvcc's, and then as written.

    Where pruning is in doubt, a version that keeps more goes first. The flag is false for all that keep more.
    Each fails if it lacks a header's macro that an `#if` tests: any `#if`, until pruning tells which matter.
    """

    def checked(version: Unit) -> Unit:
        return replace(version, source=version.source + header_macros.checks(tested))

    tested = set[str]()
    roots = frozenset(WORD.findall(_OUR_NAME.sub(" ", " ".join((*unit.entries, *unit.variables, *unit.queries)))))
    lead = match[0] if (match := _OUR_INCLUDE.match(unit.source)) else ""
    ours = {name: text for name, text in unit.headers.items() if _OUR_HEADER.fullmatch(name)}
    # The compiler says what is wrong with a file that cannot be read.
    with contextlib.suppress(UnclearError, OSError, ArgumentError):
        bundle = Bundle(unit.source.removeprefix(lead), unit.headers, unit.options)
        headers = tuple((name, text) for name, text in bundle.headers.items() if name not in ours)
        tested = header_macros.tested((bundle.source, *(text for _, text in headers)))
        if sum(len(text) for _, text in headers) > _LIBRARY_SIZE:
            yield checked(unit), _AS_WRITTEN, False
        if defines := [match for option in unit.options if (match := _DEFINE.fullmatch(option))]:
            headers += (
                ("", "".join(f"#define {name} {value or 1}\n" for name, value in map(re.Match.groups, defines))),
            )
        for is_strict in (False, True) if unit.entries else ():
            pruned = prune(bundle.source, headers, roots, has_host_library=has_host_library, is_strict=is_strict)
            if not is_strict:
                tested.intersection_update(pruned.reached)
            if pruned.is_unsure:
                yield checked(unit), _AS_WRITTEN, False
            for each in filter(None, (pruned.cautious, pruned)):
                version = replace(unit, source=lead + each.source, headers=bundle.headers | each.headers)
                yield checked(version if each.headers or each.source != bundle.source else unit), each, each is pruned
    yield checked(unit), _AS_WRITTEN, False
