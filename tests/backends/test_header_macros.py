"""A macro of a built-in header has its real value, or an `#if` that tests it is an error."""

import numpy as np
import pytest

from aiogpu import CompileError, Kernel
from aiogpu.kernels.program import build

MAIN = "int main() { k<<<1, 1>>>(nullptr); }"
VERSION = "__CUDACC_VER_MAJOR__ * 1000 + __CUDACC_VER_MINOR__ * 10"
STDLIB = "RAND_MAX == 2147483647 && EXIT_FAILURE == 1 && defined(EXIT_SUCCESS) && BYTE_ORDER == LITTLE_ENDIAN"


def branching(before, condition):
    return f"{before}\n__global__ void k(int* y) {{\n#if {condition}\n*y = 1;\n#else\nwrong branch\n#endif\n}}\n"


def result(rig, source, **keywords):
    y = np.zeros(1, np.int32)
    rig.run(Kernel(source, **keywords), y)
    return y[0]


@pytest.mark.parametrize(
    ("headers", "condition"),
    [
        ("", f"CUDART_VERSION == {VERSION} && __CUDART_API_VERSION >= 12000 && !defined(CUDA_VERSION)"),
        ("", "defined(__CUDACC_VER_BUILD__) && __CUDA_ARCH_LIST__ == __CUDA_ARCH__"),
        ("", "__BYTE_ORDER__ != __ORDER_BIG_ENDIAN__ && __SIZEOF_POINTER__ == 8 && __CHAR_BIT__ == 8"),
        ("cuda_runtime.h", "defined(__CUDA_RUNTIME_H__) && defined(__DRIVER_TYPES_H__) && defined(__VECTOR_TYPES_H__)"),
        ("cuda.h", f"CUDA_VERSION == {VERSION} && CUDA_VERSION >= 12000"),
        ("ATen/cuda/CUDAContext.h", "CUDA_VERSION >= 12000"),
        ("cuda_fp16.h cuda_bf16.h", "defined(__CUDA_FP16_TYPES_EXIST__) && defined(__CUDA_BF16_TYPES_EXIST__)"),
        *((header, STDLIB) for header in ("stdlib.h", "cstdlib", "iostream")),
        *((header, "EOF == -1 && SEEK_END == 2") for header in ("stdio.h", "cstdio")),
        ("cstdint", "UINTPTR_MAX == UINT64_MAX && INTPTR_MIN < 0 && PTRDIFF_MAX == INTMAX_MAX && UINT8_C(1)"),
        ("cfloat", "defined(FLT_EVAL_METHOD) && FLT_MAX_10_EXP == 38 && DBL_MIN_10_EXP == -307"),
        ("inttypes.h", "defined(PRIu64) && INTPTR_MAX == INT64_MAX"),
    ],
)
def test_an_if_takes_the_branch_that_nvcc_takes(rig, headers, condition):
    includes = "".join(f"#include <{header}>\n" for header in headers.split())
    assert result(rig, branching(includes, condition) + MAIN) == 1


@pytest.mark.parametrize(
    ("header", "truth"),
    [
        ("stdlib.h", "RAND_MAX == 2147483647 && EXIT_SUCCESS == 0 && sizeof(u_int16_t) == 2"),
        ("cstdlib", "EXIT_FAILURE == 1"),
        ("time.h", "CLOCKS_PER_SEC == 1000000"),
        ("ctime", "CLOCKS_PER_SEC == 1000000"),
        ("sys/types.h", "u_int32_t(-1) == UINT32_MAX && u_int64_t(-1) == UINT64_MAX && u_char(-1) == 255"),
        ("unistd.h", "sizeof(u_int8_t) == 1"),
        ("float.h", "FLT_TRUE_MIN == 0x1p-149f && DBL_TRUE_MIN == 0x1p-1074"),
    ],
)
def test_device_code_has_the_names_of_its_headers(rig, header, truth):
    source = f"#include <{header}>\n__global__ void k(int* y) {{ static_assert({truth}); *y = 1; }}"
    assert result(rig, source) == 1


@pytest.mark.parametrize(
    ("own", "value"),
    [
        ("constexpr int RAND_MAX = 7; enum { EXIT_FAILURE, EOF };", "RAND_MAX + EXIT_FAILURE"),
        ("#include <vector>\nconstexpr int CLOCKS_PER_SEC = 7, CUDA_VERSION = 0;", "CLOCKS_PER_SEC + CUDA_VERSION"),
        ("#include <stdlib.h>\n#define RAND_MAX 7", "RAND_MAX"),
        ("#ifndef RAND_MAX\n#define RAND_MAX 7\n#endif", "RAND_MAX"),
        ("#ifdef _WIN32\n#ifndef PATH_MAX\n#define PATH_MAX 1\n#endif\n#endif\nenum { PATH_MAX = 7 };", "PATH_MAX"),
        ("#include <sys/types.h>\ntypedef unsigned long u_int64_t;", "sizeof(u_int64_t) - 1"),
        ("struct u_int32_t { char bytes[7]; };", "sizeof(u_int32_t)"),
    ],
)
def test_a_source_may_define_such_a_name_itself(rig, own, value):
    assert result(rig, f"{own}\n__global__ void k(int* y) {{ static_assert({value} == 7); *y = 7; }}") == 7


def test_an_option_gives_a_macro_its_value(rig):
    source = branching("#include <cuda.h>", "CUDA_VERSION == 7 && CU_IPC_HANDLE_SIZE == 64")
    assert result(rig, source, options=["-DCUDA_VERSION=7", "-DCU_IPC_HANDLE_SIZE=64"]) == 1


@pytest.mark.parametrize(
    ("before", "condition", "name"),
    [
        ("#include <cuda.h>", "CU_TENSOR_MAP_NUM_QWORDS < 1", "CU_TENSOR_MAP_NUM_QWORDS"),
        ("", "RAND_MAX < 40000", "RAND_MAX"),
        ("#ifdef _WIN32\n#define PATH_MAX 260\n#endif", "PATH_MAX < 1", "PATH_MAX"),
        ("#define LIMIT PATH_MAX", "LIMIT < 1", "PATH_MAX"),
        ("#define BEGIN namespace n {\nBEGIN }", "LDBL_DIG < 1", "LDBL_DIG"),
        ("#define HEADER <math.h>\n#include HEADER", "!CU_IPC_HANDLE_SIZE", "CU_IPC_HANDLE_SIZE"),
    ],
)
def test_an_if_that_tests_a_macro_which_is_missing_is_an_error(toolchain, before, condition, name):
    with pytest.raises(CompileError, match=f"an #if tests {name}, .* -D{name}="):
        build(Kernel(branching(before, condition)), toolchain, batched=False)


@pytest.mark.parametrize(
    ("before", "condition"),
    [
        ("", "!defined(__BYTE_ORDER) || __BYTE_ORDER != __BIG_ENDIAN"),
        ("#ifdef CUDART_DEBUG\nwrong branch\n#endif", "!defined INT_FAST7_MAX"),
        ("#ifndef CUDART_PI_F\nconstexpr float CUDART_PI_F = 3;\n#endif", "1"),
    ],
)
def test_a_source_that_asks_whether_a_macro_is_defined_may_do_without_it(rig, before, condition):
    assert result(rig, branching(before, condition)) == 1


def test_an_if_in_host_code_may_test_any_macro(rig):
    host = "void host() {\n#if CU_IPC_HANDLE_SIZE && PATH_MAX\nshare();\n#endif\n}"
    assert result(rig, branching(host, "!defined(CU_DEVICE_DEBUG)") + MAIN) == 1
