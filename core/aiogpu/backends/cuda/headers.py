"""The headers that NVRTC lacks: CUDA's own, found on disk, and stand-ins for those of the host's compiler."""

import functools
import os
import re
from collections.abc import Iterable
from importlib import resources

from cuda import pathfinder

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
_OWN_INTEGER = re.compile(
    r"\btypedef\b[^;{]*\b(?:{0})\s*;|\b(?:using|struct|define)\s+(?:{0})\b".replace(
        "{0}", r"u?int(?:\d+|ptr|max)_t|ssize_t|uint|ushort|ulong"
    )
)


@functools.cache
def stand_ins() -> dict[str, str]:
    files = resources.files(__package__).joinpath("include").iterdir()
    return {
        **{f"aiogpu_{file.name}": file.read_text(encoding="utf-8") for file in files},
        **dict.fromkeys(_BUILT_IN, "\n"),
        **{name: f'#include "{target}"\n' for target, names in _FORWARDED.items() for name in names},
        **{
            name: f"#include <cuda/std/{name}>\nnamespace std {{ using namespace ::cuda::std; }}\n"
            for name in _FROM_LIBCUDACXX
        },
    }


def prelude(texts: Iterable[str]) -> list[str]:
    """What nvcc would include unasked. Sources written for NVRTC often define the integers, and differently."""
    if any(map(_OWN_INTEGER.search, texts)):
        return ["aiogpu_macros.cuh"]
    return ["aiogpu_macros.cuh", "aiogpu_integers.cuh"]


@functools.cache
def cuda_directories() -> tuple[str, ...]:
    """Those that exist, from wheels or a toolkit. A kernel that includes nothing needs none."""
    found = [pathfinder.find_nvidia_header_directory(library) for library in ("cudart", "cccl", "curand")]
    if not any(directory and os.path.isdir(os.path.join(directory, "crt")) for directory in found):
        found.append(pathfinder.find_nvidia_header_directory("nvcc"))
    return tuple(dict.fromkeys(filter(None, found)))
