"""CUDA C++ to a shared library: preprocess, rewrite what is not C++, compile, link."""

import functools
import hashlib
import os
import platform
import re
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from aiogpu.backends import elf
from aiogpu.backends.cpu import dialect
from aiogpu.backends.cpu.compiler import find_compiler, run
from aiogpu.backends.cpu.options import host_flags
from aiogpu.backends.interface import Binary, Traits, Unit, Variable
from aiogpu.errors import CompileError
from aiogpu.kernels.includes import included_files

_HERE = Path(__file__).parent
_INCLUDE = _HERE / "include"
_C_MACROS = _HERE.parent / "cuda" / "include" / "macros.cuh"  # the same ones as on a GPU

_FLAGS = (
    *("-O2", "-g0", "-w", "-fPIC", "-fvisibility=hidden", "-fno-sanitize=all"),
    *("-ffunction-sections", "-fdata-sections"),  # The library keeps only what the entries reach.
    *("-fno-exceptions", "-fno-rtti", "-fno-threadsafe-statics", "-fno-builtin-printf", "-fno-math-errno"),
    # Kernels get away with type punning and overflow on a GPU, and a null write must fault instead of vanishing.
    *("-fno-strict-aliasing", "-fwrapv", "-fno-delete-null-pointer-checks", "-fsigned-char"),
    "-fno-finite-loops",  # One that never ends must meet its timeout.
    "-Wno-narrowing",  # NVRTC only warns of `float2 point = {i, j}`.
    # Fibers jump between stack frames, and a stack overflow must hit the guard page.
    *("-U_FORTIFY_SOURCE", "-UNDEBUG", "-fcf-protection=none", "-fstack-clash-protection"),
)
_LINK_FLAGS = ("-shared", "-g0", "-O2", "-Wl,--gc-sections", "-lm", "-pthread")

_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_functions.h", "device_launch_parameters.h"),
    *("builtin_types.h", "device_types.h", "vector_functions.h", "vector_types.h"),
    *("device_atomic_functions.h", "math_functions.h"),
)
_STANDARD_LIBRARY = ("array", "cmath", "complex", "cstddef", "cstdint", "limits", "tuple", "type_traits", "utility")
_STAND_INS = {
    **dict.fromkeys(_BUILT_IN, ""),
    **{
        f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda {{ namespace std = ::std; }}\n"
        for name in _STANDARD_LIBRARY
    },
}
_OWN_INTEGER = re.compile(
    r"\b(?:typedef\b[^;{]*|using\s+)\b(?:u?int(?:\d+|ptr|max)_t|ssize_t|uint|ushort|ulong)\s*[;=]"
)


class HostToolchain:
    @functools.cached_property
    def identity(self) -> str:
        compiler = find_compiler()
        ours = [file.read_bytes() for file in sorted((*_HERE.glob("*.py"), *_INCLUDE.rglob("*.h"), _C_MACROS))]
        installed = compiler, os.stat(compiler.compile[0]).st_mtime_ns, platform.libc_ver()
        return f"host {platform.machine()} {hashlib.sha256(ascii((installed, ours)).encode()).hexdigest()}"

    def compile(self, unit: Unit) -> Binary:
        files = included_files([unit.source, *unit.headers.values()], unit.options)
        try:
            with tempfile.TemporaryDirectory(prefix="aiogpu-") as folder:
                source, code, image = _build(unit, list(files.values()), Path(folder))
        except CompileError as error:
            raise CompileError(dialect.explain(str(error))) from None
        except OSError as error:
            raise CompileError(f"the CPU device could not write its temporary files: {error}") from error
        for entry in unit.entries:
            if not source.defines_kernel(entry):
                raise CompileError(f"{entry} is not a __global__ function with a body")
        linked = elf.objects(image)
        variables = [Variable(name, linked[name].size, True) for name in elf.writable_objects(code) if name in linked]
        return Binary(
            image=image,
            symbols=_symbols(unit),
            answers=tuple(elf.words(code, f"aiogpu_answer_{index}")[1:] for index in range(len(unit.queries))),
            traits=Traits(
                reads_grid_z=source.reads_grid_z,
                has_mutable_globals=bool(variables),
                synchronizes=b"aiogpu_sync_" in code,
                prints=b"printf\0" in code,
                reads_grid_size=source.reads_grid_size,
                uses_atomics=source.uses_atomics,
                loads_non_coherently=source.loads_non_coherently,
                polls=source.polls,
            ),
            variables=tuple(variables),
        )


def _build(unit: Unit, included: Sequence[str], folder: Path) -> tuple[dialect.Source, bytes, bytes]:
    """The preprocessed source, the object file and the library."""
    compiler = find_compiler()
    preamble = [f'#include "{_C_MACROS}"', "#include <aiogpu/prelude.h>", "#include <assert.h>"]
    # Sources written for NVRTC often define the integers, and differently.
    if not any(map(_OWN_INTEGER.search, (unit.source, *unit.headers.values(), *included))):
        preamble.append("#include <aiogpu/integers.h>")
    text = "\n".join((*preamble, '#line 1 "unit.cu"', unit.source, "", *_exports(unit)))
    _write(folder / "headers", unit.headers)
    _write(folder / "built-in", _STAND_INS)
    _write(folder, {"source/unit.cpp": text})  # alone in its folder, which `#include "..."` searches first

    cxx = (*compiler.compile, *_FLAGS, "-Iheaders", f"-I{_INCLUDE}", "-Ibuilt-in", *host_flags(unit.options))
    source = dialect.Source(run(folder, *cxx, "-E", "source/unit.cpp").decode(errors="surrogateescape"), _INCLUDE)
    _write(folder, {"unit.ii": source.to_host(compiler.labels_locals)})
    run(folder, *cxx, "-c", "unit.ii", "-o", "unit.o")
    run(folder, *compiler.link, "unit.o", "-o", "unit.so", *_LINK_FLAGS)
    return source, (folder / "unit.o").read_bytes(), (folder / "unit.so").read_bytes()


def _symbols(unit: Unit) -> dict[str, str]:
    return {name: f"aiogpu_symbol_{index}" for index, name in enumerate((*unit.entries, *unit.variables))}


def _exports(unit: Unit) -> Iterator[str]:
    yield '#line 1 "<the requested names>"'
    for name, symbol in _symbols(unit).items():
        yield f"AIOGPU_EXPORT_{'KERNEL' if name in unit.entries else 'VARIABLE'}({symbol}, {name})"
    for index, query in enumerate(unit.queries):
        yield f"AIOGPU_ANSWER(aiogpu_answer_{index}, {query})"


def _write(folder: Path, files: Mapping[str, str]) -> None:
    for name, text in files.items():
        if os.path.isabs(name) or ".." in Path(name).parts:
            raise CompileError(f"the CPU device needs the name of a header to be relative and free of `..`, got {name}")
        file = folder / name
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text, encoding="utf-8", errors="surrogateescape")
