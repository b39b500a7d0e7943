"""The headers for NVRTC: the user's, CUDA's own, found on disk, and stand-ins for those of the host's compiler."""

import functools
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources

from cuda import pathfinder

from aiogpu.backends import cpp, header_macros
from aiogpu.backends.includes import INTEGER_TYPE, Include

# NVRTC searches the folder in a text's name. This one cannot exist, so the working directory has no say in a compile.
NOWHERE = "/dev/null"

_BUILT_IN = (
    *("assert.h", "float.h", "limits.h", "math.h", "memory.h", "stdbool.h", "stddef.h", "stdio.h", "stdlib.h"),
    *("string.h", "time.h", "cassert", "cfloat", "climits", "iostream"),
    *("cuda.h", "cuda_runtime.h", "cuda_runtime_api.h", "device_functions.h", "device_launch_parameters.h"),
)
_FORWARDED = {
    "aiogpu_integers.cuh": ("inttypes.h", "stdint.h", "sys/types.h"),
    "aiogpu_std.cuh": ("cinttypes", "cmath", "cstddef", "cstdint", "cstdio", "cstdlib", "cstring"),
    "aiogpu_algorithm.cuh": ("algorithm",),
}
_FROM_LIBCUDACXX = ("array", "complex", "functional", "limits", "tuple", "type_traits", "utility")
# The headers that have the macros of another.
_SAME_MACROS = {
    **{f"c{name}": (f"{name}.h",) for name in ("float", "stdint", "stdio", "stdlib")},
    **dict.fromkeys(("inttypes.h", "cinttypes"), ("inttypes.h", "stdint.h")),
}
_WITH_BSD_INTEGERS = ("sys/types.h", "stdlib.h", "cstdlib")
_BSD_INTEGER = re.compile(r"u_(?:int\d+_t|char|short|int|long)")


@functools.cache
def stand_ins() -> dict[str, str]:
    files = resources.files(__package__).joinpath("include").iterdir()
    texts = {
        **{f"aiogpu_{file.name}": file.read_text(encoding="utf-8") for file in files},
        **dict.fromkeys(_BUILT_IN, "\n"),
        **{name: f'#include "{target}"\n' for target, names in _FORWARDED.items() for name in names},
        **{
            name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
            for name in _FROM_LIBCUDACXX
        },
    }
    for name in texts:
        texts[name] += "".join(map(header_macros.definitions, _SAME_MACROS.get(name, (name,))))
    for name in _WITH_BSD_INTEGERS:
        texts[name] += '#include "aiogpu_bsd_integers.cuh"\n'
    return texts


def in_memory(headers: Mapping[str, str], includes: Sequence[Include]) -> dict[str, str]:
    """The texts to hand to NVRTC. It matches their names to an `#include` as written, before it looks on disk."""
    meanings = defaultdict(set)
    for each in includes:
        meanings[each.name].add(each.path)
    texts = {name: text for name, text in stand_ins().items() if name not in meanings}
    for name, path, text in includes:
        if text.startswith("\ufeff") and len(meanings[name]) == 1:  # NVRTC cannot read a file with a BOM.
            texts |= {name: f'#include "{path}"\n', str(path): text[1:]}
    for name, text in headers.items():
        alias = f"{NOWHERE}/{name}"
        texts |= {name: f'#include "{alias}"\n', alias: f'#line 1 "{name}"\n{text}'}
    return texts


def prelude(texts: Iterable[str]) -> str:
    """The lines that stand for what nvcc includes implicitly.

    The integer types are left out if a text defines any itself, as sources written for NVRTC often do, and differently.
    """
    own = {name for text in texts for name in (*cpp.type_names(text), *cpp.macro_names(text))}
    lines = '#include "aiogpu_macros.cuh"\n'
    if not any(map(INTEGER_TYPE.fullmatch, own)):
        lines += '#include "aiogpu_integers.cuh"\n'
    if any(map(_BSD_INTEGER.fullmatch, own)):
        lines += "#define AIOGPU_OWN_BSD_INTEGERS\n"
    return lines


@functools.cache
def cuda_directories() -> tuple[str, ...]:
    """CUDA's include directories that exist here, from wheels or a toolkit.

    A kernel that includes nothing needs none.
    """
    found = [pathfinder.find_nvidia_header_directory(library) for library in ("cudart", "cccl", "curand")]
    if not any(directory and os.path.isdir(os.path.join(directory, "crt")) for directory in found):
        found.append(pathfinder.find_nvidia_header_directory("nvcc"))
    return tuple(dict.fromkeys(filter(None, found)))
