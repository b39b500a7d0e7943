"""Compilation of CUDA C++ to a shared library: preprocess, rewrite what is not C++, compile, link."""

import functools
import hashlib
import os
import platform
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from aiogpu.backends import cpp, elf, header_macros, pruning, traits
from aiogpu.backends.cache import compiler_modules
from aiogpu.backends.cpu import calls, dialect, gimple, llvm
from aiogpu.backends.cpu.compiler import find_compiler, run
from aiogpu.backends.cpu.options import host_flags
from aiogpu.backends.includes import INTEGER_TYPE, included_files
from aiogpu.backends.interface import Binary, SourceError, Traits, Unit, Variable
from aiogpu.backends.ir import Code, Op
from aiogpu.base.errors import CompileError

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
# A barrier that the optimiser has copied into two branches would look as if threads could miss it. A variable with
# internal linkage must stay though it is only read or only written, since other kernels may use it.
_CLANG_FLAGS = ("-S", "-emit-llvm", "-Xclang", "-fconvergent-functions")
_CLANG_17_FLAGS = ("-fkeep-persistent-storage-variables",)
_IR_FLAGS = ("-Xclang", "-disable-llvm-passes", "-nostdlib")  # The last saves Zig its search for the C library.
_GCC_FLAGS = (
    *("-fdump-tree-optimized-asmname=unit.gimple", "-fno-thread-jumps", "-fno-ipa-reference-addressable"),
    "-fno-ipa-icf",  # The dump shows no aliases.
)
_LINK_FLAGS = ("-shared", "-g0", "-O2", "-Wl,--gc-sections", "-lm", "-pthread")

_BUILT_IN = (
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_functions.h", "device_launch_parameters.h"),
    *("builtin_types.h", "device_types.h", "vector_functions.h", "vector_types.h"),
    *("device_atomic_functions.h", "math_functions.h"),
)
_STANDARD_LIBRARY = ("array", "cmath", "complex", "cstddef", "cstdint", "limits", "tuple", "type_traits", "utility")
_STAND_INS = {
    **{name: header_macros.definitions(name) for name in _BUILT_IN},
    **{
        f"cuda/std/{name}": f"#include <{name}>\nnamespace cuda {{ namespace std = ::std; }}\n"
        for name in _STANDARD_LIBRARY
    },
}


class HostToolchain:
    """The compiler of the CPU device."""

    arch = "cpu"

    @functools.cached_property
    def identity(self) -> str:
        compiler = find_compiler()
        ours = [file.read_bytes() for file in (*compiler_modules(_HERE), *sorted(_INCLUDE.rglob("*.h")), _C_MACROS)]
        installed = compiler, os.stat(compiler.compile[0]).st_mtime_ns, platform.libc_ver()
        return f"host {platform.machine()} {hashlib.sha256(ascii((installed, ours)).encode()).hexdigest()}"

    def compile(self, unit: Unit) -> Binary:
        return pruning.compile_device_code(unit, self._compile, has_host_library=True)

    def _compile(self, unit: Unit) -> Binary:
        texts = [unit.source, *unit.headers.values()]
        texts += included_files(texts, unit.options).values()
        try:
            with tempfile.TemporaryDirectory(prefix="aiogpu-") as folder:
                source, module, object_file, image = _build(unit, texts, Path(folder))
        except CompileError as error:
            raise type(error)(dialect.explain(str(error))) from None
        except OSError as error:
            raise CompileError(f"the CPU device could not write its temporary files: {error}") from error
        for entry in unit.entries:
            if not source.defines_kernel(entry):
                raise SourceError(f"{entry} is not a __global__ function with a body")
        symbols, linked, written = _symbols(unit), elf.objects(image), traits.written_objects(module)
        code = module.reachable_from([symbols[entry] for entry in unit.entries])
        variables = tuple(
            # One that the IR never names may have another name there.
            Variable(name, name, linked[name].size, name in written or name not in module.names)
            for name in elf.writable_objects(object_file)
            if name in linked
        )
        return Binary(
            image=image,
            symbols=symbols,
            answers=tuple(elf.words(object_file, f"aiogpu_answer_{n}")[1:] for n in range(len(unit.queries))),
            traits=Traits(
                reads_grid_z=source.reads_grid_z,
                has_mutable_globals=any(each.is_written for each in variables),
                synchronizes=traits.synchronizes(code),
                prints=any(name.endswith("printf") for name in code.names),
                reads_grid_size=calls.GRID_EXTENT in code.names,
                uses_atomics=traits.uses_atomics(code),
                loads_non_coherently=traits.loads_non_coherently(code),
                polls=traits.polls(code),
                may_skip_barrier=traits.may_skip_barrier(code),
                reads_position=not calls.POSITION.isdisjoint(code.names),
            ),
            variables=variables,
            code_digest=elf.code_digest(object_file),
        )


def _build(unit: Unit, texts: Sequence[str], folder: Path) -> tuple[dialect.Source, Code, bytes, bytes]:
    """Compiles a unit, and returns the preprocessed source, the compiler's IR, the object file and the library."""
    compiler = find_compiler()
    preamble = [f'#include "{_C_MACROS}"', "#include <aiogpu/prelude.h>", "#include <assert.h>"]
    # Sources written for NVRTC often define the integers, and differently.
    if not any(INTEGER_TYPE.fullmatch(name) for text in texts for name in cpp.type_names(text)):
        preamble.append("#include <aiogpu/integers.h>")
    text = "\n".join((*preamble, '#line 1 "unit.cu"', unit.source, "", *_exports(unit)))
    _write(folder / "headers", unit.headers)
    _write(folder / "built-in", _STAND_INS)
    _write(folder, {"source/unit.cpp": text})  # alone in its folder, which `#include "..."` searches first

    cxx = (*compiler.compile, *_FLAGS, "-Iheaders", f"-I{_INCLUDE}", "-Ibuilt-in", *host_flags(unit.options))
    source = dialect.Source(run(folder, *cxx, "-E", "source/unit.cpp").decode(errors="surrogateescape"), _INCLUDE)
    _write(folder, {"unit.ii": source.to_host(compiler.labels_locals)})
    if source.clang_version:
        run(folder, *cxx, *_CLANG_FLAGS, *_CLANG_17_FLAGS * (source.clang_version >= 17), "unit.ii", "-o", "unit.ll")
        run(folder, *compiler.compile, *_FLAGS, *_IR_FLAGS, "-c", "unit.ll", "-o", "unit.o")
    else:
        run(folder, *cxx, *_GCC_FLAGS, "-c", "unit.ii", "-o", "unit.o")
    run(folder, *compiler.link, "unit.o", "-o", "unit.so", *_LINK_FLAGS)
    object_file = (folder / "unit.o").read_bytes()
    return source, _read_ir(folder, object_file, unit), object_file, (folder / "unit.so").read_bytes()


def _read_ir(folder: Path, object_file: bytes, unit: Unit) -> Code:
    if (file := folder / "unit.ll").exists():
        code = llvm.parse(file.read_text(errors="replace"))
    else:  # With no function to compile, g++ writes no dump.
        (file := folder / "unit.gimple").touch()
        code = gimple.parse(file.read_text(errors="replace"), elf.objects(object_file))
    if any(_symbols(unit)[entry] not in code.functions for entry in unit.entries):
        raise CompileError("the CPU device cannot read the compiler's IR: set CXX to g++ or clang++, or unset it")
    code.objects.add(calls.DYNAMIC_SHARED)
    code.per_thread.add(calls.THREAD_INDEX)
    callees = {each.address[0] for each in code.instructions() if each.op is Op.CALL}
    has_aliases = any(" " not in name for name in callees - code.functions.keys())
    pointed_to = elf.sections_in_data(object_file)
    code.in_data = {name for name, each in elf.objects(object_file).items() if each.section in pointed_to}
    if has_aliases or pointed_to:  # Neither says which function it means.
        code.in_data.update(code.functions)
    return code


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
