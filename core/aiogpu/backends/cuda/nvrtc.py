"""The toolchain for NVIDIA GPUs. It needs no driver, and NVRTC runs with the GIL released."""

import functools
import hashlib
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from cuda import pathfinder
from cuda.bindings import nvrtc

from aiogpu.backends import elf, pruning
from aiogpu.backends.cache import compiler_modules
from aiogpu.backends.cuda import headers, images, ptx
from aiogpu.backends.includes import find_includes
from aiogpu.backends.interface import Binary, SourceError, Unit
from aiogpu.base.errors import CompileError

_UNIT_NAME = f"{headers.NOWHERE}/unit.cu"
# The lowered name of an instance spells out its type, and with it the integers of a query.
_ANSWER = "template <class> __global__ void aiogpu_answer() {}\n"
_INTEGER = re.compile(r"Ly(\d+)E")
_TARGET = re.compile(r"(?:-arch|--gpu-architecture|-code|--gpu-code|-gencode|--generate-code)(?:[= ](.*))?")
_RELOCATABLE = re.compile(r"(?:-rdc|--relocatable-device-code)(?:[= ](.*))?")
_SEPARATE_COMPILATION = ("-dc", "--device-c", "-dlto", "--dlink-time-opt")
_NO_CODE = ("-optix-ir", "--optix-ir", "-fdevice-syntax-only", "--fdevice-syntax-only")
_REFUSALS = (nvrtc.nvrtcResult.NVRTC_ERROR_COMPILATION, nvrtc.nvrtcResult.NVRTC_ERROR_INVALID_OPTION)
# NVRTC gives these the same status as a mistake in the source.
_SHORTAGE = re.compile(
    r"(?i)(?:error|fatal)\b.*(?:out of memory|memory allocation|cannot open|could not open|no space)"
)


class Nvrtc:
    """The compiler for one architecture."""

    def __init__(self, arch: str) -> None:
        self.arch = arch

    @functools.cached_property
    def identity(self) -> str:
        try:
            library = pathfinder.load_nvidia_dynamic_lib("nvrtc").abs_path
        except pathfinder.DynamicLibNotFoundError as error:
            raise CompileError("NVRTC is missing: install aiogpu[cu13] or aiogpu[cu12], to match the driver") from error
        # NVRTC reports no patch level, and headers change apart from it.
        installed = [(path, os.stat(path).st_mtime_ns) for path in (library, *headers.cuda_directories()) if path]
        ours = [file.read_bytes() for file in compiler_modules(Path(__file__).parent)]
        digest = hashlib.sha256(ascii((installed, ours, sorted(headers.stand_ins().items()))).encode()).hexdigest()
        major, minor = _call(nvrtc.nvrtcVersion)
        return f"nvrtc {major}.{minor} {self.arch} {digest}"

    def compile(self, unit: Unit) -> Binary:
        if unit.image is not None:
            return images.inspect(unit.image, unit.entries[0], self.arch)
        return pruning.compile_device_code(unit, self._compile, has_host_library=False)

    def _compile(self, unit: Unit) -> Binary:
        texts = [unit.source, *unit.headers.values()]
        includes = list(find_includes(texts, unit.options))
        files = {each.path: each.text for each in includes}
        prelude = headers.prelude([*texts, *files.values()])
        named = {name: f"&{name}" for name in (*unit.entries, *unit.variables)}
        queries = [f"aiogpu_answer<{query}>" for query in unit.queries]
        program = _create(f"{prelude}{_ANSWER}#line 1\n{unit.source}", headers.in_memory(unit.headers, includes))
        try:
            for expression in (*named.values(), *queries):
                _call(nvrtc.nvrtcAddNameExpression, program, expression.encode())
            options = [os.fsencode(option) for option in self._options(unit.options)]
            (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
            if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
                log = _text(_fetch(program, nvrtc.nvrtcGetProgramLogSize, nvrtc.nvrtcGetProgramLog))
                kind = SourceError if status in _REFUSALS and not _SHORTAGE.search(log) else CompileError
                raise kind(log.replace(f' in the compilation of "{_UNIT_NAME}"', "") or status.name)
            symbols = {name: _lowered(program, expression) for name, expression in named.items()}
            assembly = _text(_fetch(program, nvrtc.nvrtcGetPTXSize, nvrtc.nvrtcGetPTX))
            image = _fetch(program, nvrtc.nvrtcGetCUBINSize, nvrtc.nvrtcGetCUBIN)
            sizes = {name: each.size for name, each in elf.objects(image).items()}
            traits, variables = ptx.analyze(assembly, [symbols[entry] for entry in unit.entries], sizes)
            answers = tuple(tuple(map(int, _INTEGER.findall(_lowered(program, query)))) for query in queries)
            return Binary(image, symbols, answers, traits, variables, elf.code_digest(image))
        finally:
            nvrtc.nvrtcDestroyProgram(program)

    def _options(self, requested: Sequence[str]) -> Iterator[str]:
        """The user's options, but always for one whole program on this device."""
        arch, options = self.arch, iter(requested)
        for option in options:
            if target := _TARGET.fullmatch(option):
                wanted = (target[1] or next(options, "")).replace("compute_", "sm_")
                if wanted in (f"{self.arch}a", f"{self.arch}f"):  # this device's own extra instructions
                    arch = wanted
            elif relocatable := _RELOCATABLE.fullmatch(option):
                if not relocatable[1]:
                    next(options, None)
            elif option in _NO_CODE:
                raise SourceError(f"with {option}, the compiler makes no code to run")
            elif option not in _SEPARATE_COMPILATION:
                yield option
        yield f"--gpu-architecture={arch}"
        if {"-default-device", "--device-as-default-execution-space"}.isdisjoint(requested):
            yield "-default-device"
        yield from (f"-I{directory}" for directory in headers.cuda_directories())


def _call(function: Any, *arguments: object) -> list[Any]:
    status, *results = function(*arguments)
    if status != nvrtc.nvrtcResult.NVRTC_SUCCESS:
        raise CompileError(f"{function.__name__} failed with {status.name}")
    return list(results)


def _create(source: str, includes: Mapping[str, str]) -> Any:
    texts, names = [text.encode() for text in includes.values()], [os.fsencode(name) for name in includes]
    return _call(nvrtc.nvrtcCreateProgram, source.encode(), _UNIT_NAME.encode(), len(names), texts, names)[0]


def _lowered(program: Any, expression: str) -> str:
    return _text(_call(nvrtc.nvrtcGetLoweredName, program, expression.encode())[0])


def _fetch(program: Any, get_size: Any, get: Any) -> bytes:
    buffer = bytearray(_call(get_size, program)[0])
    _call(get, program, buffer)
    return bytes(buffer)


def _text(raw: bytes) -> str:
    return raw.rstrip(b"\0").decode(errors="replace").strip()
