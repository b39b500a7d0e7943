"""The macros of the headers that a toolchain stands in for: the values that we give, and the names that we do not."""

import re
from collections.abc import Iterable

from aiogpu.backends import cpp
from aiogpu.backends.ir import closure, graph_of

_WIDTHS = {"8": "", "16": "", "32": "", "64": "ll", "MAX": "ll", "PTR": "ll"}

# As on 64-bit Linux. Unlike those of macros.cuh they need their header, so that other sources may use the names freely.
VALUES: dict[str, dict[str, object]] = {
    "cuda.h": {"CUDA_VERSION": "CUDART_VERSION", "__cuda_cuda_h__": ""},
    "stdlib.h": {
        "RAND_MAX": 2147483647,
        "EXIT_SUCCESS": 0,
        "EXIT_FAILURE": 1,
        "LITTLE_ENDIAN": 1234,
        "BIG_ENDIAN": 4321,
        "BYTE_ORDER": 1234,
    },
    "stdio.h": {"EOF": "(-1)", "BUFSIZ": 8192, "FILENAME_MAX": 4096, "SEEK_SET": 0, "SEEK_CUR": 1, "SEEK_END": 2},
    "time.h": {"CLOCKS_PER_SEC": "1000000L"},
    "float.h": {
        "FLT_EVAL_METHOD": 0,
        "FLT_DECIMAL_DIG": 9,
        "FLT_MIN_10_EXP": "(-37)",
        "FLT_MAX_10_EXP": 38,
        "DBL_DECIMAL_DIG": 17,
        "DBL_MIN_10_EXP": "(-307)",
        "DBL_MAX_10_EXP": 308,
        "FLT_TRUE_MIN": "1.40129846432481707092e-45F",
        "DBL_TRUE_MIN": "4.94065645841246544177e-324",
    },
    "stdint.h": {
        **{f"{name}_{end}": f"INT64_{end}" for name in ("INTPTR", "INTMAX") for end in ("MIN", "MAX")},
        "UINTPTR_MAX": "UINT64_MAX",
        "UINTMAX_MAX": "UINT64_MAX",
        "PTRDIFF_MIN": "LONG_MIN",
        "PTRDIFF_MAX": "LONG_MAX",
        **{f"{name}_C(value)": "value" for name in ("INT8", "UINT8", "INT16", "UINT16")},
    },
    "inttypes.h": {f"PRI{form}{width}": f'"{size}{form}"' for form in "diouxX" for width, size in _WIDTHS.items()},
}

# The other macros of the C library and of CUDA. A device has only some, and nvcc may have any without an `#include`.
_OTHERS = re.compile(
    r"""(?:FLT|L?DBL)_(?:ROUNDS|HAS_SUBNORM) | LDBL_(?:DIG|EPSILON|M[AI]\w+|TRUE_MIN|DECIMAL_DIG) | DECIMAL_DIG
    | U?INT_(?:FAST|LEAST)\d+_\w+ | (?:WCHAR|WINT|SIG_ATOMIC|U?LONG_LONG)_M(?:IN|AX) | U?INTMAX_C | (?:LONG|WORD)_BIT
    | (?:[SU]?CHAR|U?SHRT|U?INT(?:\d+|MAX|PTR)?|U?L?LONG|PTRDIFF|SIZE|WCHAR|WINT|SIG_ATOMIC)_WIDTH
    | (?:SSIZE|PATH|NAME|HOST_NAME|LINE|IOV|MB_LEN|MB_CUR|FOPEN|TMP)_MAX | PIPE_BUF | L_tmpnam | std(?:in|out|err)
    | (?:PRI|SCN)[diouxX](?:(?:FAST|LEAST)?\d+|MAX|PTR) | PDP_ENDIAN | __(?:BYTE_ORDER|(?:BIG|LITTLE)_ENDIAN|WORDSIZE)
    | TIME_UTC | CLOCK_(?:REALTIME|MONOTONIC|BOOTTIME|\w+_CPUTIME_ID)\w* | FD_SETSIZE | __bool_true_false_are_defined
    | FP_(?:NAN|INFINITE|ZERO|(?:SUB)?NORMAL|[IL]LOGB(?:0|NAN)) | MATH_ERR(?:NO|EXCEPT) | math_errhandling | MAXFLOAT
    | HUGE_VALL | SNAN[FL]? | M_(?:E|LOG(?:2|10)E|LN(?:2|10)|PI(?:_[24])?|[12]_PI|2_SQRTPI|SQRT(?:1_)?2)[fl]\d*x?
    | CUDART_\w+ | CUDA(?:RT)?API | CUDA_(?:CB|IPC_HANDLE_SIZE|(?:ARRAY3D|COOPERATIVE_LAUNCH|EXTERNAL|NVSCISYNC)_\w+)
    | CU_(?:ARRAY_SPARSE|COMPUTE_\w+_TARGET|GRAPH_(?:COND|KERNEL)|IPC|KERNEL_NODE|LAUNCH_(?:KERNEL|PARAM)|PARAM_TR)_\w+
    | CU_(?:MEM_(?:POOL_)?CREATE|MEMHOST[A-Z]+|STREAM_ATTRIBUTE|TENSOR_MAP|TRS[AF])_\w+
    | CU_(?:DEVICE_(?:CPU|INVALID)|STREAM_(?:LEGACY|PER_THREAD))
    | cuda(?:Array|Cpu|Device|Event|External|Graph|Host|Invalid|Ipc|KernelNode|Mem|Occupancy|Peer|Stream)[A-Z]\w+
    | cuda(?:Surface|Texture)Type\w+ | E(?:DOM|RANGE|ILSEQ|INVAL|NOMEM|AGAIN)
    | __CUDA_(?:ARCH_HAS_FEATURE__|HAS_ARCH_\w+)""",
    re.VERBOSE,
)
_WORD = re.compile(r"\w+")
_DEFINED = re.compile(r"\bdefined[\s(]++(\w++)")


def names(header: str) -> list[str]:
    """The names of the macros that we give with a header."""
    return [head.partition("(")[0] for head in VALUES[header]]


def definitions(header: str) -> str:
    """The lines that define a header's macros, unless the source or its options already have."""
    macros = VALUES.get(header, {}).items()
    return "".join(f"#ifndef {head.partition('(')[0]}\n#define {head} {value}\n#endif\n" for head, value in macros)


# Those of cuda.h are left out: nvcc too has them only if it is included.
_GIVEN = frozenset(name for header in VALUES.keys() - {"cuda.h"} for name in names(header))


def tested(texts: Iterable[str]) -> set[str]:
    """The macros that a device may lack, and whose value an `#if` uses, directly or not.

    A source that asks whether one is defined is prepared for its absence, in all of that condition.
    """
    directives = [each for text in texts if "#" in text for each in cpp.directives(text)]
    conditions = [each.argument for each in directives if each.name in ("if", "elif")]
    optional = {each.first_word for each in directives if each.name in ("ifdef", "ifndef", "undef")}
    for condition in conditions:
        if any(map(_is_known, _DEFINED.findall(condition))):
            optional.update(_WORD.findall(condition))
    defines = (each for each in directives if conditions and each.name == "define")
    uses = graph_of((each.first_word, word) for each in defines for word in _WORD.findall(each.argument))
    return {*filter(_is_known, closure(_WORD.findall(" ".join(conditions)), uses) - optional)}


def _is_known(name: str) -> bool:
    return name in _GIVEN or bool(_OTHERS.fullmatch(name))


def checks(macros: Iterable[str]) -> str:
    """The lines that fail a source, at its end, if it lacks any of the macros. An `#if` would take one for 0."""
    return "".join(
        f'\n\n#ifndef {name}\n#line 1 "<the macros that #if tests>"\n#error an #if tests {name}, which this device '
        f"lacks here: include its header, or give its value with -D{name}=...\n#endif\n"
        for name in sorted(macros)
    )
