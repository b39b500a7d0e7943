"""Which sources count as having variables that outlive a launch."""

import pytest

from aiogpu import Kernel
from aiogpu.backends.cuda.headers import cuda_directories
from aiogpu.kernels.macros import preprocessed

KERNEL = "\n__global__ void k(int* y) { int local = 0; *y = local; }"


@pytest.mark.parametrize(
    "source",
    [
        "__device__ int total;",
        "__device__ const float* cursor;",
        "namespace a { static __device__ float table[2] = {1, 2}; }",
        "int total;",
        "unsigned long long hits[4] = {};",
        "struct Pair { int a, b; }; struct Pair pair;",
        'extern "C" { namespace { float* cursor; } }',
        "#define DEVICE __device__\nDEVICE int total;",
        "#define A __device__\n#define B A volatile\n#define C(name) \\\n B int name##_total = 0\nC(my);",
        "#define KEPT(type) static type\n__device__ int next() { KEPT(int) calls; return calls++; }",
        "#ifdef FIXED\n#define TABLE __device__ const\n#else\n#define TABLE __device__\n#endif\nTABLE int t[4];",
        "#ifdef __CUDACC__\n#define VARIABLE __device__\n#else\n#define VARIABLE const\n#endif\nVARIABLE int n = 0;",
        "#define INSTANCE(T) template __global__ void f<T>(T*);\nINSTANCE(int)\n__device__ int total;",
        '#define ALIGN(n) __align__(n)\n_Pragma("nv_diag_suppress 177") __device__ ALIGN(16) int total;',
        "#define COUNTER(name) int name\nCOUNTER(total);",
        "__device__ int (*current)(int) = first;",
        "__device__ const float (*rows)[4];",
        "__device__ int total(0);",
        "int total{0};",
        "struct Tally { int hits; struct { int a; } inner; } tally;",
        "union { int a; float b; } cells[2] = {};",
        "enum class Mode : int { A, B } mode;",
        "int (*current)(int);",
        "template <class T = int> __device__ Box<T> box;",
        "#if defined(__CUDACC_RTC__)\n#if N > 1\n#else\nint total;\n#endif\n#endif",
        "#if 0\n#elif N\nint total;\n#endif",
    ],
)
def test_a_variable_is_seen_however_it_is_declared(source):
    assert Kernel(source + KERNEL).stateful


@pytest.mark.parametrize(
    "source",
    [
        "static __device__ void f() { static __shared__ int s; static const int c = 1; }",
        "const int n = 4; constexpr float pi = 3; __constant__ int c; __device__ const float t[1] = {1};",
        "extern __shared__ float tile[]; __device__ float f(float x); const char* const name = 0;",
        "struct A; struct B { int a; float b[2]; }; struct C : public B {}; struct __align__(16) D { int a; };",
        "typedef struct { int a; } A, *P; typedef unsigned int u32; using V = float; using namespace a;",
        "const struct { int a; } fixed = {1}; struct P { int a; } const p = {1}; __constant__ struct { int a; } c;",
        "struct P { int a; }; __device__ struct P make(int a) { return {a}; } template <class T> struct B { T a; };",
        "static_assert(2 * N > 1); typedef int (*Step)(int); int apply(int (*step)(int));",
        "enum E { A = 1, B }; enum class F : int; template <class T, int N = 2> struct G; namespace b = a;",
        "#define INLINE static __device__ __forceinline__\nINLINE unsigned int f(int x) { return x; }",
        "#define OP(name, op) __device__ float name(float a, float b) { return a op b; }\nOP(add, +) OP(sub, -)",
        "#define TABLE __constant__\n#define FIXED __device__ const\nTABLE int a[2]; FIXED int b = 1;",
        "#define UNUSED __device__ int total;\n// __device__ int total;\n#if 0\nint total;\n#endif",
        "#ifndef __CUDACC_RTC__\n#ifdef DEBUG\nint verbose = 1;\n#endif\nstatic int calls;\n#endif",
        "#if !defined(__CUDA_ARCH__)\nint verbose;\n#elif 1\n#else\nint other;\n#endif",
        "#ifdef __CUDACC__\n#define TABLE __constant__\n#else\n#define TABLE static\n#endif\nTABLE int t[1] = {1};",
        "#define INLINE(signature) static __device__ signature\nINLINE(int f(int x, int y)) { return x; }",
        "#define DEVICE(type, name) __device__ type name\n#define API\nDEVICE(const int, n) = 3; class API A;",
        "#define FOR(i) for (int i = 0; i < 4; ++i) {\n__device__ void f() { FOR(i) } int local; }",
        "__device__ void f() { if (1) {\n#ifdef A\n}\n#else\n}\n#endif\nint local; }",
        "__device__ Box<int> f(Box<int> box); __device__ int (*const fixed)(int) = g; int h(int* p);",
        '#if 0\n#ifdef A\n#endif\nint total;\n#endif\nconst char* name = "sample";',
        "#ifdef HOST_BUILD\n#define __constant__\n#endif\n__constant__ int c;",
    ],
)
def test_what_is_no_variable_does_not_make_jobs_wait(source):
    assert not Kernel(source + KERNEL).stateful


@pytest.mark.parametrize("body", ["const;" + "A;" * 20, "B;" * 1000, "F(F(F(F(B))))"])
def test_macros_cannot_make_a_short_source_long(body):
    source = f"#define A {body}\n#define B {'A;' * 1000}\n#define F(x) {'x ' * 1000}\n{'A ' * 30}"
    assert len(preprocessed([source], [])[0]) < 300_000


def test_a_macro_may_come_from_an_option_or_a_header():
    source = "__device__ int f() { KEPT int calls; return calls++; }" + KERNEL
    assert Kernel(source, options=["-DKEPT=static"]).stateful
    assert Kernel(source, headers={"kept.h": "#define KEPT static"}).stateful
    assert not Kernel(source, options=["-DKEPT=volatile"]).stateful


@pytest.mark.parametrize(
    ("header", "counts"),
    [("__device__ int total;", True), ("static int for_the_host; __device__ const int n = 1;", False)],
)
def test_a_header_on_the_search_path_counts_by_its_device_variables(tmp_path, header, counts):
    (tmp_path / "library.h").write_text(header)
    assert Kernel("#include <library.h>" + KERNEL, options=[f"-I{tmp_path}"]).stateful == counts


@pytest.mark.parametrize(
    "header", ["cuda_fp16.h", "curand_kernel.h", "cooperative_groups.h", "cub/block/block_scan.cuh"]
)
def test_the_headers_of_cuda_have_none(header):
    options = [f"-I{directory}" for directory in cuda_directories()]
    assert options
    assert not Kernel(f"#include <{header}>" + KERNEL, options=options).stateful
