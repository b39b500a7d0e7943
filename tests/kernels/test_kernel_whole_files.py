"""What device code does not reach is ignored, and what it reaches means what it did."""

import contextlib
import functools
import time

import pytest
from kernel_toolchains import each_compiler, host, nvrtc

from aiogpu import CompileError, Graph, Kernel, out
from aiogpu.backends.pruning.macros import UnclearError
from aiogpu.backends.pruning.source import prune
from aiogpu.kernels.program import build

toolchain = each_compiler()

MAIN = "int main() { k<<<1, 1>>>(nullptr); return cudaDeviceSynchronize(); }"  # so that no source compiles as written

IGNORED = {
    "a launch": "void solve(int* y) { k<<<1, 1>>>(y); cudaDeviceSynchronize(); }",
    "libraries": "#include <cublas_v2.h>\n#include <torch/types.h>\n#include <c10/cuda/CUDAStream.h>\n"
    "using namespace torch::indexing; namespace py = pybind11;",
    "standard headers": "#include <chrono>\n#include <fstream>\n#include <sys/time.h>\n#include <vector>\n"
    "using namespace std; using namespace std::chrono; using std::vector;",
    "device libraries": "#include <cub/cub.cuh>\n#include <mma.h>\n#include <curand_kernel.h>\n"
    "using namespace nvcuda; __global__ void draw(curandState* s, wmma::row_major* m) {}",
    "a host global": "int verbose = 0; void louder() { ++verbose; }",
    "a template": 'template <class T> __device__ void lane(T& id) { asm("mov.u32 %0, %%laneid;" : "=r"(id)); }',
    "another kernel": "#include <cooperative_groups.h>\n"
    "__global__ void other() { cooperative_groups::this_grid().sync(); }",
    "a host class": "struct Timer { Timer() : a{0}, b(1) { cudaEventCreate(&e); } void stop();"
    "int a, b; cudaEvent_t e; }; void Timer::stop() { cudaEventRecord(e); } static Timer timer;"
    "std::ostream& operator<<(std::ostream& o, const Timer& t) { return o << t.a; }",
    "bindings": "#define BIND(t) void run_##t(torch::Tensor x) { k<<<1, 1>>>(x.data_ptr<t>()); }\n"
    "BIND(int)\nBIND(float)\n"
    'PYBIND11_MODULE(TORCH_EXTENSION_NAME, m) { m.def("run", &run_int); }',
    "directives in a body": "void unrolled(int n) {\n#pragma unroll\nfor (;;) {\n#if CUBLAS_VERSION\nif (n) {\n"
    "#else\nif (!n) {\n#endif\nhost(); } } }",
    "libraries to link": '#pragma comment(lib, "cublas.lib")\n_Pragma("comment(lib, \\"cufft\\")")\n'
    '#pragma comment(linker, "/STACK:2000000")\n',
    "function-try-blocks": "int run() try { return host(); } catch (const std::exception& e) { return 1; }"
    "catch (...) { throw; } auto late() noexcept -> int try { return host(); } catch (...) { return 1; }"
    "struct Guard { Guard(); int a, b; }; Guard::Guard() try : a{host()}, b(1) {} catch (...) {}",
    "handlers from macros": "#define ON(type) catch (type&)\n#define OR_ELSE catch (...) { host(); }\n"
    "void guarded() try { host(); } ON(Failure) { host(); } OR_ELSE\n",
    "a scope": 'namespace a::b { extern "C" { int shown(void) { return host(); } } }',
    "an instantiation": "template <class T> void launch(T* y) { k<<<1, 1>>>(y); } template void launch<int>(int*);",
}
# In each of these, what follows the `@` is 1.
REACHED = {
    "an overload": "__device__ int f(double) { return 0; } __device__ int f(float) { return 1; } @ f(1.f)",
    "no qualifier": "__device__ int f(double) { return 0; } int f(float) { return 1; } @ f(1.f)",
    "an overload of CUDA's": "__device__ int abs(char) { return 1; } @ abs('a')",
    "a specialisation": "template <class T> struct S { static const int v = 0; };"
    "template <class T> struct S<T*> { static const int v = 1; }; @ S<int*>::v",
    "of a function": "template <class T> __device__ int f() { return 0; }"
    "template <> __device__ int f<int>() { return 1; } @ f<int>()",
    "of a library": "#include <cuda/std/limits>\nstruct S {};"
    "template <> struct cuda::std::numeric_limits<S> { static const int digits = 1; };"
    "@ cuda::std::numeric_limits<S>::digits",
    "an operator": "enum E { A }; __device__ int operator+(E, E) { return 1; } @ A + A",
    "an unqualified operator": "enum E { A }; int operator+(E, E) { return 1; } @ A + A",
    "a range": "struct R { int v = 1; }; __device__ int* begin(R& r) { return &r.v; }"
    "__device__ int* end(R& r) { return &r.v + 1; } @ [] { R r; for (int v : r) return v; return 0; }()",
    "by a library": "#include <cuda/std/array>\nstruct S { int v; }; __device__ void swap(S& a, S&) { a.v = 1; }"
    "@ [] { cuda::std::array<S, 1> a{}, b{}; a.swap(b); return a[0].v; }()",
    "a macro in main": "void host() {\n#define ONE 1\nk<<<1, 1>>>(); }\n@\n#ifdef ONE\n1\n#else\n0\n#endif\n",
    "a pasted name": "#define JOIN(a, b) a##b\n__device__ int abs(char) { return 1; } @ JOIN(a, bs)('a')",
    "made by a macro": "#define MAKE(t, v) __device__ int f(t) { return v; }\nMAKE(double, 0) MAKE(float, 1) @ f(1.f)",
    "named by a macro": "#ifdef X\n#define F g\n#else\n#define F f\n#endif\n__device__ int f(double) { return 0; }"
    "__device__ int F(float) { return 1; } @ f(1.f)",
    "a head in each branch": "__device__ int f(double) { return 0; }\n#ifdef X\n__device__ int g(float) {\n#else\n"
    "__device__ int f(float) {\n#endif\nreturn 1; } @ f(1.f)",
    "a second declarator": "constexpr int v = 0; namespace n { constexpr int u = 2 < 3, v = 1;"
    "__device__ int f() { return v; } } @ n::f()",
    "an enumerator": "constexpr int v = 0; namespace n { enum { u, v }; __device__ int f() { return v; } } @ n::f()",
    "a using": "namespace n { __device__ int f(float) { return 1; } } __device__ int f(double) { return 0; }"
    "using n::f; @ f(1.f)",
    "a library's namespace": "#include <cuda/std/limits>\nusing namespace cuda::std;@ numeric_limits<bool>::digits",
    "a template's constructor": "#include <limits>\ntemplate <class T> struct E { E(); };"
    "template <class T> E<T>::E() { host(); } @ std::numeric_limits<bool>::digits",
    "a detected method": "struct S { void m() { host(); } }; template <class T> constexpr int has(...) { return 0; }"
    "template <class T> constexpr int has(decltype(&T::m)) { return 1; } @ has<S>(nullptr)",
    "packing": "#pragma pack(push, 1)\nstruct Unused { FILE* f; };\nstruct S { char c; int i; };\n#pragma pack(pop)\n"
    "@ sizeof(S) == 5",
    "members from a file": 'struct S {\n#include "members.h"\n}; @ sizeof(S) == 8',
    "a pointer to a function": "__device__ int f() { return 1; } typedef int (*F)(); @ F(f)()",
    "the name of a host function": "__host__ float sum(float* x) { return host(x); }"
    "@ [] { int sum = 1; return sum; }()",
    "the name of a host global": "dim3 size(host()); std::string one; @ [] { int size = 1, one = size; return one; }()",
    "the name of a wrapper": "__device__ int f(int) { return 1; } at::Tensor f(at::Tensor x) { return x; } @ f(0)",
    "host methods": "struct S { int v; __device__ S() : v(1) {} S(int n) : v{n} { cudaMalloc(&v, n); } void show();"
    "friend std::ostream& operator<<(std::ostream& o, S) { return o; } }; void S::show() { host(); } @ S().v",
    "host methods that catch": "struct S { int v; __device__ S() : v(1) {} S(int n) try : v{host(n)} {} catch (...) {}"
    "void show() const try { host(); } catch (...) {} }; @ S().v",
    "the name of a function that catches": "int sum() try { return host(); } catch (...) { return 0; }"
    "@ [] { int sum = 1; return sum; }()",
    "types from a framework": "#include <torch/extension.h>\ntypedef unsigned uint;"
    "@ std::min<int64_t>(sizeof(half), 1)",
    "a macro of an unused header": "#include <cuda/std/cmath>\n@\n#ifdef FP_NAN\n1\n#else\n0\n#endif\n",
    "a runtime type": "__device__ int f(int) { return 0; } int f(cudaError_t) { return 1; } @ f(cudaSuccess)",
    "a class with one": "struct P { cudaStream_t s; }; typedef P Q; template <class T> constexpr int v = 0;"
    "template <> constexpr int v<Q> = 1; @ v<P>",
    "a converted operand": "struct W { W(float) {} }; int operator*(float3, W) { return 1; }"
    "template <class T> constexpr int has(...) { return 0; }"
    "template <class T> constexpr int has(decltype(T() * 1.f)) { return 1; } @ has<float3>(0)",
    "pasted from two branches": "#define J(a, b) a##b\n#define JOIN(a, b) J(a, b)\n#if 1 + 1\n#define A ab\n#else\n"
    "#define A x\n#endif\n#if 1 - 1\n#define B y\n#else\n#define B s\n#endif\n"
    "__device__ int JOIN(A, B)(char) { return 1; } @ abs('a')",
    "a name in each branch": "constexpr int v = 0; namespace n {\n#ifdef X\nconstexpr int u =\n#else\n"
    "constexpr int v =\n#endif\n1; __device__ int f() { return v; } } @ n::f()",
    "a keyword's macro": "__device__ int abs(char) { return 1; }\n#define double abs\n@ double('a')",
    "packing in a body": 'void f() { _Pragma("pack(1)") } struct S { char c; int i; }; @ sizeof(S) == 5',
    "packing by a macro": '#define PACK _Pragma("pack(1)")\nPACK void f() {} struct S { char c; int i; };'
    "@ sizeof(S) == 5",
    "a namespace with a library's name": "namespace my::cv { __device__ int abs(char) { return 1; } }"
    "using namespace my; using namespace cv; @ abs('a')",
    "its line": "void host() {\nk<<<1, 1>>>(\n/*\n*/ \\\n);\n} @ __LINE__ == 6",
}


def kernel_of(case, name="k", **keywords):
    before, _, value = case.partition("@")
    source = f"{before} __global__ void k(int* y) {{ *y = {value or 1}; }}\n{MAIN}"
    return Kernel(source, name, **{"headers": {"members.h": "int a; int b;"}, **keywords})


@functools.cache
def code_of(case):
    return build(kernel_of(case), nvrtc(), batched=False)._images[0].binary.code_digest


def pruned(source):
    return prune(source, (), frozenset("k"), has_host_library=False, is_strict=False)


@pytest.mark.parametrize("case", IGNORED)
def test_what_is_not_reached_leaves_no_trace(case):
    assert code_of(IGNORED[case]) == code_of("")


@pytest.mark.parametrize("case", REACHED)
def test_what_is_reached_keeps_its_meaning(case):
    assert code_of(REACHED[case]) == code_of("") != code_of("@ 0")


def test_a_macro_of_the_options_reaches_what_it_names():
    kernel = kernel_of("__device__ int abs(char) { return 1; } @ _F('a')", options=["-D_F=abs"])
    assert build(kernel, nvrtc(), batched=False)._images[0].binary.code_digest == code_of("")


def test_a_whole_file_is_batched_and_has_no_state(toolchain):
    program = build(kernel_of("\n".join(IGNORED.values())), toolchain, batched=True)
    assert (program.has_batched_entry, program.traits.has_mutable_globals, program.variables) == (True, False, ())


async def test_whole_files_are_fused(scheduler):
    graph = Graph()
    for name, case in (("a", f"{IGNORED['libraries']} @ 2"), ("b", "#include <unistd.h>\n@ std::size_t(3)")):
        graph.add(kernel_of(case), graph.output(name, 1, "int32"), threads=1)
    async with scheduler.resident(graph, engine="fused") as resident:
        assert await resident.step() == {"a": 2, "b": 3}


async def test_fused_sources_each_have_the_names_of_their_headers(scheduler):
    graph = Graph()
    for name, case in (
        ("a", "#include <stdlib.h>\n@ u_int8_t(258)"),
        ("b", "#include <cstdlib>\n@ u_int8_t(RAND_MAX)"),
    ):
        graph.add(kernel_of(case), graph.output(name, 1, "int32"), threads=1)
    async with scheduler.resident(graph, engine="fused") as resident:
        assert await resident.step() == {"a": 2, "b": 255}


@pytest.mark.parametrize(
    "writer",
    [
        "static __device__ int v; __device__ void set() { v = 1; } __global__ void other() { set(); } @ v",
        "static __device__ struct { int i; } v; __device__ int* p = &v.i; __global__ void other() { *p = 1; } @ v.i",
        "static __device__ int v;\n#define MAKE(n) __global__ void set_##n() { v = n; }\nMAKE(1) @ v",
        "static __device__ int v; template <int N> __global__ void set() { v = N; }"
        "template __global__ void set<1>(); @ v",
        "static __device__ int v; struct S {}; __device__ void operator!(S) { v = 1; }"
        "__global__ void other() { !S(); } @ v",
        "__device__ int f(int n) { static int v; if (n) v = n; return v; } __global__ void other() { f(1); } @ f(0)",
    ],
)
def test_a_kernel_that_writes_a_reached_variable_stays(writer):
    assert build(kernel_of(writer), nvrtc(), batched=False).traits.has_mutable_globals


@pytest.mark.host_only
async def test_an_initialiser_that_writes_a_reached_variable_still_runs(scheduler):
    kernel = kernel_of("__device__ int v; int fill() { return v = 7; } static int filled = fill(); @ v")
    assert await scheduler.submit(kernel, out(1, "int32"), threads=1) == [7]


def test_a_counter_keeps_its_values():
    with pytest.raises(UnclearError):
        pruned("int f() { return __COUNTER__; } int k() { return __COUNTER__; }")


@pytest.mark.parametrize(
    "case",
    [
        "int f() { return 1; } template <class F> __device__ int call(F g) { return g(); } @ call(f)",
        "__device__ int abs(char) { return 1; } @ ab\\\ns('a')",
        "__device__ int abs(char) { return 1; }\n#undef __CUDACC__\n@\n#ifndef __CUDACC__\nabs('a')\n#endif\n",
        "#define BEGIN namespace n {\nBEGIN __device__ int f() { return 1; } } @ n::f()",
    ],
)
def test_what_pruning_cannot_follow_is_compiled_as_written(case):
    source = kernel_of(case).source.removesuffix(MAIN)
    assert build(Kernel(source, "k"), nvrtc(), batched=False)._images[0].binary.code_digest == code_of("")


def test_a_host_function_is_not_replaced_by_another_overload(toolchain):
    case = "__device__ int f(double) { return 0; }\nint f(float) {\nreturn oops; } @ f(1.f)"
    with pytest.raises(CompileError, match=r"kernel\.cu[(:]3\b.*oops") as error:
        build(kernel_of(case), toolchain, batched=False)
    assert "cudaDeviceSynchronize" not in str(error.value)


@pytest.mark.parametrize("toolchain", [nvrtc, host])
@pytest.mark.parametrize(
    ("case", "message"),
    [
        ('#include "config.h"\n', r"config\.h may change device code.*headers=\{'config\.h': ''\}"),
        ("#include <torch/types.h>\n@ at::Half(1)", r"torch/types\.h is needed.*uses at::"),
        ("#include <cublas_v2.h>\n#if CUBLAS_VERSION\n#define N 1\n#endif\n@ N", r"is needed.*uses CUBLAS_VERSION"),
    ],
)
def test_a_header_that_could_change_device_code_must_be_found(toolchain, case, message):
    with pytest.raises(CompileError, match=message):
        build(kernel_of(case), toolchain(), batched=False)


def test_a_host_header_that_is_found_and_does_not_compile(tmp_path, monkeypatch):
    toolchain = nvrtc()
    from aiogpu.backends.cuda import headers

    (tmp_path / "cudnn.h").write_text("#define CUDNN_MAJOR 9\ncudaSomethingNew value;")
    monkeypatch.setattr(headers, "cuda_directories", lambda: (str(tmp_path),))
    case = "#include <cudnn.h>\n@\n#if %s\n0\n#else\n1\n#endif\n"
    with pytest.raises(CompileError, match=r"(?s)cudaSomethingNew.*cudnn\.h is needed.*uses CUDNN_MAJOR"):
        build(kernel_of(case % "CUDNN_MAJOR"), toolchain, batched=False)
    assert code_of(case % "SLOW") == code_of("")


def test_an_undeclared_name_points_to_the_ignored_headers():
    with pytest.raises(CompileError, match=r"(?s)cufftComplex.*headers were ignored.*: cufft\.h"):
        code_of("#include <cufft.h>\n@ sizeof(cufftComplex)")


@pytest.mark.parametrize(
    "piece",
    [
        *("(", "{", "{}", "a<", "a::", "a ", "a(", "a;", " ", "operator ", "static ", "namespace a {", "namespace "),
        *("f() : a{} ", "struct a {", "struct a {};", "\n#if 1\n{", "\n#if A\n", "\n#else\n", "\n#include <vector>\n"),
        *("\n#define A A A\nA ", "F(", "F(a) ", "int a;k(a);", "__device__ int v; void k() { v; }", "a = {}, "),
        *("f() try {} ", "catch (...) {} ", "f() {} catch "),
    ],
)
def test_time_to_prune_is_linear(piece):
    run = piece * (20_000 // len(piece))
    started = time.process_time()
    for source in (run, f"void k({run}) {{ {run} }}", f"#define F(x) x##x x\nint k {run};"):
        with contextlib.suppress(UnclearError):
            pruned(source)
    assert time.process_time() - started < 5
