"""The well-known headers that a source can do without, and the names by which code shows that it uses them.

Any other header may define a macro or an overload that changes device code, so it must be found.
"""

import re
from typing import NamedTuple

from aiogpu.backends import header_macros


class Library(NamedTuple):
    """A family of headers. They are ignored unless device code or an `#if` has one of their names."""

    headers: re.Pattern[str]
    names: re.Pattern[str]  # A namespace has its `::`.


def _library(headers: str, names: str) -> Library:
    return Library(re.compile(headers, re.VERBOSE), re.compile(names, re.VERBOSE))


# The parts of the C++ library that are for the host. NVRTC has none of them, whatever device code names.
STANDARD = _library(
    r"""any | atomic | barrier | bitset | charconv | chrono | codecvt | condition_variable | deque | exception
    | execution | filesystem | format | forward_list | [ios]?stream | [fs]stream | future | iomanip | ios | iosfwd
    | iostream | iterator | latch | list | locale | map | memory | mutex | numeric | optional | queue | random | ratio
    | regex | semaphore | set | shared_mutex | stack | stdexcept | streambuf | string | string_view | system_error
    | thread | typeindex | typeinfo | unordered_map | unordered_set | valarray | variant | vector | bits/stdc\+\+\.h
    | c(?:ctype|errno|locale|signal|stdarg|time|wchar)""",
    r"std::",
)
_HOST_ONLY = (
    _library(
        r"""(?: conio | ctype | dirent | dlfcn | err | errno | execinfo | fcntl | getopt | libgen | locale | malloc
        | netdb | omp | poll | pthread | pwd | sched | semaphore | signal | spawn | stdarg | strings | termios | unistd
        | wchar | [wW]indows | (?:arpa|netinet)/\w+ | sys/(?!types|param|cdefs)\w+ )\.h""",
        r"_POSIX_\w+ | _SC_\w+ | errno | omp_\w+ | va_(?:list|start)",
    ),
    _library(
        r"(?:torch|ATen|c10|THC|TH|pybind11|nanobind)/.+ | Python\.h",
        r"(?:torch|at|c10|pybind11)::  | (?:TORCH|AT|C10|THC|PYBIND11|PY)_\w+",
    ),
    _library(
        r"""(?: cublas(?:_v2|_api|Lt|Xt)? | cudnn(?:_frontend)? | cufft(?:w|Xt)? | cusolver(?:Dn|Sp|Rf|Mg|_common)
        | cufile | cusparse(?:_v2|Lt)? | cutensor | cupti | curand | nccl | npp[is]? | nvjpeg | nvml | nvrtc )\.h""",
        r"_*(?:CUBLAS|CUDNN|CUFFT|CUSOLVER|CUSPARSE|CUTENSOR|NCCL|NPP|NVML|CURAND_VER)\w*",
    ),
    _library(
        r"nvtx3/.+ | nvToolsExt\w*\.h | cuda_?[pP]rofiler(?:_api)?\.h | cuda_(?:e?gl|d3d\d+)_interop\.h | cudaE?GL\.h",
        r"NVTX_\w+",
    ),
    # Those of NVIDIA's samples. Their helper_math.h is device code.
    _library(r"helper_(?:cuda|cuda_drvapi|functions|gl|image|string|timer)\.h", r"(?:COMMON_)?HELPER_\w+_H_?"),
    _library(
        r"(?:E?GL|GLES\d?|GLFW|SDL2?|X11|vulkan|opencv2|gtest)/.+ | (?:mpi|cblas|png|jpeglib|d3d\d+)\.h",
        r"cv:: | (?:E?GL|GLFW|SDL|VK|CV|MPI)_\w+",
    ),
)
# Libraries with device code, which are slow to compile or which the CPU device lacks.
_FOR_DEVICES = (
    # Every source has `printf`, `malloc` and `memcpy` without these.
    _library(
        r"cstdio | cstdlib | cstring",
        r"std:: | l{0,2}(?:abs|div) | s?rand | RAND_MAX | EXIT_\w+ | EOF | str[a-z]{3,4} | mem(?:cmp|move|chr)",
    ),
    _library(r"algorithm | array | complex | functional | limits | tuple | type_traits | utility", r"std | cuda"),
    _library(r"thrust/.+", r"thrust | THRUST_\w+ | cub | cuda::"),
    _library(r"cub/.+", r"cub | CUB_\w+ | thrust | cuda::"),
    _library(r"cuda/(?:std/\w+|atomic|barrier|pipeline|semaphore|latch)", r"cuda | _?(?:CCCL|LIBCUDACXX)_\w+"),
    _library(r"curand_(?:kernel|philox4x32_x|normal|uniform)\.h", r"(?i:curand)\w* | skipahead\w*"),
    _library(r"mma\.h", r"wmma | nvcuda::"),
    _library(r"cuda_pipeline(?:_primitives)?\.h", r"__pipeline_\w+ | nvcuda::"),
    _library(r"cuda_fp[468]\.h", r"\w*(?i:nv_(?:cvt_\w*)?fp[468]|nv_cvt|nv_satur|nv_e\d|nv_nosat|nv_satfinite)\w*"),
    _library(r"cooperative_groups/memcpy_async\.h", r"memcpy_async | wait(?:_prior)?"),
    _library(r"cooperative_groups(?:/\w+)?\.h", r"cooperative_groups | _CG_\w+ | _COOPERATIVE_GROUPS\w* | cuda"),
    _library(
        r"cuda_(?:fp16|bf16)\.h",
        r"\w*(?i:half|bfloat16|fp16|bf16)\w* | __h\w+ | h2?(?:exp|log|sin|cos|tan|r?sqrt|rcp|ceil|floor|rint|trunc)\w*",
    ),
)
LIBRARIES = (STANDARD, *_HOST_ONLY, *_FOR_DEVICES)


def library_of(header: str) -> Library | None:
    return next((each for each in LIBRARIES if each.headers.fullmatch(header)), None)


def is_for_host(header: str) -> bool:
    return library_of(header) in _HOST_ONLY


# The macros that an `#if` may test, and that none of those headers defines.
NOT_THEIRS = re.compile(
    r"""defined | __has_\w+ | __CUDA_ARCH\w+ | __CUDACC\w+ | __NVCC__ | __cplusplus | __GNUC\w+ | __clang\w+ | __HIP\w+
    | _MSC_VER | _WIN(?:32|64) | WIN32 | __linux__ | __APPLE__ | [N_]?DEBUG | (?:USE|ENABLE|WITH)_\w+""",
    re.VERBOSE,
)

_INCLUDES_NUMBERS = r"(?:torch|ATen|cub|thrust|cuda)/.+ | (?:cu(?:blas|sparse|fft|solver)\w*|mma|cuda_fp[468])\.h"
_INCLUDES_DRIVER = r"(?:torch|ATen|c10|THC)/.+ | (?:cufile|cupti|cudaE?GL|helper_cuda_drvapi)\.h"
# The headers that those above include in turn: which of them do, and the names for which device code may count on it.
IMPLIED = {
    "stdint.h": _library(".+", "|".join((r"u?int(?:\d+|ptr)_t", *header_macros.names("stdint.h")))),
    **{name: _library(".+", "|".join(header_macros.names(name))) for name in ("stdio.h", "stdlib.h", "time.h")},
    "sys/types.h": _library(".+", r"u_int\d+_t"),
    "cuda.h": _library(_INCLUDES_DRIVER, "|".join(header_macros.names("cuda.h"))),
    "cuda_fp16.h": _library(_INCLUDES_NUMBERS, r"(?:__)?half2?(?:_raw)? | __\w*(?:2half|half2)\w*"),
    "cuda_bf16.h": _library(_INCLUDES_NUMBERS, r"(?:__)?nv_bfloat162?(?:_raw)? | __\w*bfloat16\w*"),
    "cuComplex.h": _library(_INCLUDES_NUMBERS, r"(?:make_)?cu(?:Float|Double)?Complex"),
    "cmath": _library(".+", r"std::"),
    "algorithm": _library(".+", r"std::(?:min|max|clamp)"),
    "limits": _library(".+", r"std::numeric_limits"),
    "type_traits": _library(".+", r"std::(?:is_(?!nan|inf)\w+|(?:enable_if|conditional|decay|remove_\w+?)(?:_t)?)"),
}

# The namespaces whose templates may call a function of the source that they find by the types of its arguments.
CALL_BY_ARGUMENTS = frozenset({"std", "cuda", "cub", "thrust"})
NAMESPACES = CALL_BY_ARGUMENTS | {"cooperative_groups", "nvcuda"}
# The functions that those templates, or the language itself, are known to look up by their arguments.
CUSTOMIZATION_POINTS = ("begin", "end", "get", "swap", "iter_swap", "iter_move")

# A type that only host code can have. Its groups are the words that a source could have declared itself.
HOST_TYPE = re.compile(
    r"""\b(?: (torch|at|c10|py|pybind11|cv)\s*+::\s*+(\w++)
    | (std)\s*+::\s*+(w?string|[io]?[fs]?stream|[io]?stringstream|chrono|mutex|thread|mt19937\w*|filesystem)\b
    | ((?:host_|device_)?vector|(?:unordered_)?(?:map|set)|deque|(?:shared|unique)_ptr)\s*+<
    | ([io]f?stream|string)\s*+& | (FILE)\s*+\*
    | (cuda(?:Stream|Event|Error|Graph|GraphExec)_t|cudaError|cudaDeviceProp|cu[a-z]+(?:Handle|Status)(?:_t)?)\b
    | (CU(?:result|stream|context|module|function|device))\b )""",
    re.VERBOSE,
)
# Those of them that NVRTC has built in, so that device code may come by one without naming it.
RUNTIME_TYPE = re.compile(r"cuda(?:Stream|Event|Error|Graph|GraphExec)_t|cudaError")
# The namespaces that are gone with their headers, and the macros of those headers that make host code.
HOST_NAMESPACE = re.compile(r"(?:torch|at|c10|py|pybind11|cv|std::(?:chrono\w*|filesystem|\w*literals))(?:::.*)?")
HOST_MACRO = re.compile(r"(?:PYBIND11|TORCH|NB|BENCHMARK|REGISTER|C10)(?:_\w+)?|TEST(?:_[FP])?")
# A macro of a library with device code, which may stand for any declaration.
DEVICE_MACRO = re.compile(r"_?(?:CUB|THRUST|CCCL|LIBCUDACXX|CG|NV)_\w+")
