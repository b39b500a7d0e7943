"""CUDA C++ as people write it gives the same results on every device."""

import math

import ml_dtypes
import numpy as np
import pytest

from aiogpu.kernels.kernel import Kernel


def evaluate(rig, expressions, preamble=""):
    """Each expression, on the device. `zero` keeps the compiler from folding what should be run."""
    lines = "\n".join(f"*out++ = {expression};" for expression in expressions)
    results = np.zeros(len(expressions))
    rig.run(f"{preamble}\n__global__ void k(double* out, int zero) {{ {lines} }}", results, 0)
    return dict(zip(expressions, results.tolist(), strict=True))


def test_every_thread_of_a_3d_grid_runs_once(rig):
    source = """
        extern "C" __global__ void place(int* __restrict__ out) {
            const int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
            const int z = blockIdx.z * blockDim.z + threadIdx.z;
            out[(z * gridDim.y * blockDim.y + y) * gridDim.x * blockDim.x + x] += 10000 * z + 100 * y + x + gridDim.z;
        }"""
    out = np.zeros((8, 9, 10), np.int32)
    rig.run(source, out, grid=(2, 3, 4), block=(5, 3, 2))
    z, y, x = np.indices(out.shape)
    np.testing.assert_array_equal(out, 10000 * z + 100 * y + x + 4)


@pytest.mark.parametrize(("name", "expected"), [("a::b::scale<float, 3>", 6), ("gamma", 3), ("select", 1)])
def test_kernels_are_found_among_templates_namespaces_and_names_from_libc(rig, name, expected):
    source = """
        namespace a { namespace b {
        template <class T> __host__ __device__ __forceinline__ T times(T x, int n) { return x * n; }
        template <class T, int N> __global__ void scale(T* x) { *x = times(*x, N); }
        } }
        __device__ __noinline__ float next(float x) { return [=] { return x + 1; }(); }
        extern "C" { __global__ void gamma(float* x) { *x = next(*x); } }
        extern "C" __global__ void select(float* x);
        extern "C" __global__ void select(float* x) { const int blockDim = 2; *x /= blockDim; }"""
    x = np.float32([2])
    rig.run(Kernel(source, name), x)
    assert x[0] == expected


def test_headers_and_options(rig, tmp_path):
    (tmp_path / "near.cuh").write_bytes("\ufeff// déjà vu\r\n#define NEAR 1\r\n".encode())
    (tmp_path / "main.cu").write_text("""
        #include <cuda_runtime.h>
        #include <device_launch_parameters.h>
        #include "near.cuh"
        #include "lib/given.cuh"
        __global__ void k(T* x) { *x = NEAR + given() + N; assert(false); }""")
    options = ["-DT=float", "-D", "N=300", "-DNDEBUG", "-std=c++20", "--use_fast_math", "-lineinfo", "-arch=sm_80"]
    headers = {"lib/given.cuh": "consteval int given() { return 20; }"}
    x = np.float32([0])
    rig.run(Kernel.from_file(tmp_path / "main.cu", options=options, headers=headers), x)
    assert x[0] == 321


def test_the_standard_library(rig):
    headers = ["math.h", "stdint.h", "stdio.h", "stdlib.h", "string.h", "float.h", "limits.h", "assert.h", "time.h"]
    headers += ["cmath", "cstdint", "cassert", "algorithm", "limits", "type_traits", "cuda/std/array"]
    headers += ["cuda_fp16.h", "cuComplex.h", "math_constants.h"]
    expected = {
        "std::sqrt(16.0f + zero) + sqrt(9.0f + zero) + pow(2.0f, 3 + zero) + __expf(zero)": 16,
        "abs(-1.5f + zero) + std::abs(-2.25 + zero) + abs(-4ll + zero) + isnan(NAN + zero)": 8.75,
        "std::min(3, zero) + max(1, zero) + std::numeric_limits<uint8_t>::max() + sizeof(std::int64_t)": 264,
        "std::is_same<decltype(exp(1.0f)), float>::value + cuda::std::array<int, 2>{5, 6}[1]": 7,
        "cuCrealf(cuCmulf(make_cuComplex(1, 2), make_cuComplex(3, zero + 4)))": -5,
        "FLT_EPSILON + double(INT_MAX)": 2**-23 + 2**31 - 1,
        "CUDART_PI_F": float(np.float32(math.pi)),
    }
    assert evaluate(rig, expected, "\n".join(f"#include <{name}>" for name in headers)) == expected


def test_a_source_may_define_its_own_integers(rig):
    expected = {"sizeof(int64_t) + sizeof(uint)": 10}
    assert evaluate(rig, expected, "typedef long long int64_t;\ntypedef unsigned short uint;") == expected


def test_math_functions(rig):
    expected = {
        "sinf(x) + cos(x) + tanh(x)": math.sin(0.5) + math.cos(0.5) + math.tanh(0.5),
        "__expf(x) + __logf(x) + __powf(x, 3) + __sinf(x)": math.exp(0.5) + math.log(0.5) + 0.125 + math.sin(0.5),
        "rsqrtf(x) + rsqrt(x) + rcbrt(x / 4) + norm3df(x, 1, 1)": 2 * math.sqrt(2) + 3.5,
        "erff(x) + lgamma(x) + atan2f(x, -1)": math.erf(0.5) + math.lgamma(0.5) + math.atan2(0.5, -1),
        "erf(erfinv(-x)) + normcdf(normcdfinv(x / 8))": -0.4375,
        "sinpif(x * 5) + cospi(x * 6) + cospif(x)": 0,
        "fmaf(x, 4, 1) + fminf(x, NAN) + min(x, 2.0) + max(x, 1.0f) + __saturatef(x * 3) + __fdividef(1, x)": 8,
        "rintf(x) + roundf(x) + floor(-x) + fmodf(7 * x, 2) + ldexpf(x, 3) + abs(-x)": 6,
        "isinf(1 / (x - x)) + isfinite(x) + bool(signbit(-x)) + sizeof(sqrt(x)) + sizeof(sqrt(2.0))": 15,
    }
    assert evaluate(rig, expected, "#define x (0.5f + zero)") == pytest.approx(expected, rel=1e-5)


def test_integer_and_conversion_intrinsics(rig):
    expected = {
        "__popc(0xf0f + zero) + 100 * __popcll(~0ull + zero)": 6408,
        "__clz(zero) + 100 * __clzll(1 + zero) + 10000 * __ffs(8 + zero)": 46332,
        "__brev(6 + zero)": 0x60000000,
        "__byte_perm(0x33221100 + zero, 0x77665544, 0x0527)": 0x00552277,
        "__funnelshift_l(0x80000000 + zero, 1, 4)": 0x18,
        "__umulhi(1u << 31, 6 + zero) + __mul24(-2, 50 + zero) + __sad(1, 200 + zero, 1)": 103,
        "__dp4a(0x01ff0203 + zero, 0x01010101, 10)": 15,
        "min(-1, 5u + zero)": 5,
        "__float_as_uint(1.0f + zero)": 0x3F800000,
        "__longlong_as_double(0x4004000000000000 + zero)": 2.5,
        "__float2int_rn(2.5f + zero) + 10 * __float2int_ru(2.1f + zero) + 100 * __float2int_rd(zero - 0.5f)": -68,
        "__float2int_rz(1e20f + zero)": 2**31 - 1,
        "__float2uint_rn(zero - 3.0f)": 0,
    }
    assert evaluate(rig, expected) == expected


@pytest.mark.parametrize(
    ("name", "ctype", "dtype"), [("half", "__half", np.float16), ("bfloat16", "__nv_bfloat16", ml_dtypes.bfloat16)]
)
def test_16_bit_floats_round_as_numpy_does(rig, name, ctype, dtype):
    source = f"""
        #include <cuda_bf16.h>
        #include <cuda_fp16.h>
        __global__ void k(const {ctype}* every, float* wide, {ctype}* narrowed, {ctype} factor, {ctype}* product) {{
            const int i = blockIdx.x * blockDim.x + threadIdx.x;
            narrowed[i] = __float2{name}(wide[i]);
            wide[i] = __{name}2float(every[i]);
            product[i] = every[i] * factor;
        }}"""
    every = np.arange(1 << 16, dtype=np.uint16).view(dtype)
    with np.errstate(all="ignore"):
        exact = every.astype(np.float32)
        wide = exact / 2 + np.roll(exact, 1) / 2  # ties
        wide[::3] *= np.float32(1.2345)
        expected = [exact, wide.astype(dtype), (exact * 1.75).astype(dtype)]
        narrowed, product = np.zeros_like(every), np.zeros_like(every)
        rig.run(source, every, wide, narrowed, 1.75, product, grid=256, block=256)
        for actual, wanted in zip([wide, narrowed, product], expected, strict=True):
            np.testing.assert_array_equal(actual.astype(np.float32), wanted.astype(np.float32))


def test_16_bit_functions(rig):
    expected = {
        "__high2float(__hfma2(__floats2half2_rn(1, 2 + zero), __float2half2_rn(3), __half2half2(half(0.5f))))": 6.5,
        "__bfloat1622float2(__hadd2(__floats2bfloat162_rn(1, 2), __floats2bfloat162_rn(4 + zero, 8))).x": 5,
        "float(hsqrt(__int2half_rn(9 + zero))) + __hgt(half(1), half(zero)) + __half2int_rn(half(2.5f))": 6,
        "__half_as_ushort(__float2half_rz(1e9f + zero))": 0x7BFF,
        "__half_as_ushort(__float2half_rd(zero - 1e-9f))": 0x8001,
        "[=] { half h = zero; h++, ++h, --h; return float(+h) + float(nv_bfloat16(h)); }()": 2,
        "[=] { half h[1]; *(volatile half*)h = half(3 + zero); return float(*h); }()": 3,
        "(half2(__half2_raw{0x3c00, 0x4000}) == __floats2half2_rn(1, 2 + zero)) + 2 * (half2(1, 1) < half2(2, 1))": 1,
        "float(__hmax(-nv_bfloat16(3.0f), __habs(nv_bfloat16(zero - 2.0f))))": 2,
    }
    assert evaluate(rig, expected, "#include <cuda_fp16.h>\n#include <cuda_bf16.h>") == expected


def test_vectors_and_structs_by_value(rig):
    source = """
        struct Affine { char bias; double scale; };
        __global__ void k(char first, float4 shift, bool flag, Affine affine, short last, float4* x) {
            const float4 v = __ldg(x + 1);
            *x = make_float4(v.x + shift.x + first, v.y * affine.scale + affine.bias, flag + shift.w, last);
        }"""
    affine = np.array((3, 0.5), np.dtype([("bias", "i1"), ("scale", "f8")], align=True))[()]
    x = np.float32([[0, 0, 0, 0], [10, 20, 30, 40]])
    rig.run(source, 1, [100, 200, 300, 400], True, affine, -7, x)
    assert x[0].tolist() == [111, 13, 401, -7]


def test_constant_and_device_variables(rig):
    source = """
        namespace filter { __constant__ float taps[3]; }
        static __device__ int offset;
        __device__ const int table[] = {100, 200, 300};
        __global__ void k(float* x) { x[threadIdx.x] = filter::taps[threadIdx.x] + offset + table[threadIdx.x]; }"""
    x = np.zeros(3, np.float32)
    rig.run(Kernel(source, constants={"filter::taps": [1, 2, 3], "offset": 10}), x, block=3)
    assert x.tolist() == [111, 212, 313]


def test_printf(rig, capfd):
    rig.run('__global__ void k(int n) { printf("extern __shared__ %d %s %.1f\\n", n, "asm(x)", 0.5f); }', 7, block=2)
    assert capfd.readouterr().out == "extern __shared__ 7 asm(x) 0.5\n" * 2


def test_a_barrier_orders_shared_and_global_memory(rig):
    source = """
        __global__ void sum(const int* __restrict__ x, int* __restrict__ scratch, int* __restrict__ totals) {
            static __shared__ int partial[1024];
            const int t = threadIdx.y * blockDim.x + threadIdx.x;
            partial[t] = x[blockIdx.x * 1024 + t];
            for (int stride = 512; stride; stride /= 2) {
                __syncthreads();
                if (t < stride) partial[t] += partial[t + stride];
            }
            scratch += blockIdx.x;
            if (t == 0) *scratch = 0;
            __syncthreads();
            if (t == 9) *scratch = partial[0];
            __syncthreads();
            if (t == 0) totals[blockIdx.x] = *scratch;
        }"""
    x, totals = np.arange(3 * 1024, dtype=np.int32), np.zeros(3, np.int32)
    rig.run(source, x, np.zeros_like(totals), totals, grid=3, block=(32, 32, 1))
    np.testing.assert_array_equal(totals, x.reshape(3, -1).sum(axis=1))


def test_locals_survive_barriers_at_any_depth(rig):
    source = """
        __device__ __noinline__ int descend(int depth) {
            volatile int local[8];
            for (int i = 0; i < 8; ++i) local[i] = threadIdx.x * depth + i;
            const int below = depth ? descend(depth - 1) : 0;
            __syncthreads();
            return below + local[depth];
        }
        __global__ void k(int* x) { x[threadIdx.x] = descend(3); }"""
    x = np.zeros(70, np.int32)
    rig.run(source, x, block=70)
    np.testing.assert_array_equal(x, np.arange(70) * 6 + 6)


def test_barriers_count_votes_and_ignore_warps_that_returned(rig):
    source = """
        __global__ void k(int* x) {
            const int t = threadIdx.x;
            const int count = __syncthreads_count(t % 3 == 0), all = __syncthreads_and(t), any = __syncthreads_or(t);
            if (t >= 64) return;
            if (t == 63) x[0] = count, x[1] = !!all, x[2] = !!any;
            __syncthreads();
            if (t == 0) x[3] = x[0];
        }"""
    x = np.zeros(4, np.int32)
    rig.run(source, x, block=128)
    assert x.tolist() == [43, 0, 1, 43]


def test_dynamic_shared_memory_in_every_spelling_and_up_to_the_limit(rig):
    source = """
        #define DYNAMIC(type, name) extern __shared__ type name[]
        namespace outer { extern __shared__ unsigned words[]; }
        template <class T> __device__ T* as() { extern __shared__ __align__(16) unsigned char raw[]; return (T*)raw; }
        __global__ void k(int* x, int last) {
            DYNAMIC(volatile int, flat);
            __shared__ extern int rows[][2];
            if (threadIdx.x == 1) flat[last] = 5, flat[3] = 6;
            __syncthreads();
            if (threadIdx.x == 0) x[0] = as<int>()[last], x[1] = outer::words[last], x[2] = rows[1][1];
        }"""
    x, nbytes = np.zeros(3, np.int32), rig.backend.limits.shared_memory
    rig.run(source, x, nbytes // 4 - 1, block=2, shared_mem=nbytes)
    assert x.tolist() == [5, 5, 6]


def test_atomics(rig):
    source = """
        #include <cuda_fp16.h>
        __global__ void k(int* i, unsigned* u, unsigned long long* wide, float* f, double* d, half* h) {
            const int t = blockIdx.x * blockDim.x + threadIdx.x;
            __shared__ int in_block;
            if (threadIdx.x == 0) in_block = 0;
            __syncthreads();
            atomicAdd_block(&in_block, 1);
            __syncthreads();
            if (threadIdx.x == 0) atomicAdd(i, in_block);
            atomicSub(i + 1, 2), atomicMin(i + 2, -t), atomicMax(i + 3, t), atomicExch(i + 4, 9);
            for (int seen = 0, old; (old = atomicCAS(i + 5, seen, seen + 3)) != seen;) seen = old;
            atomicInc(u, 99), atomicDec(u + 1, 99), atomicOr(u + 2, t), atomicXor(u + 3, t + 1), atomicAnd(u + 4, ~t);
            __threadfence();
            atomicAdd(wide, 1ull << 32), atomicAdd(f, 1), atomicAdd(d, 0.5), atomicAdd(h, half(1));
        #if __CUDA_ARCH__ >= 900
            atomicAdd((float2*)f + 1, make_float2(1, 2));
        #else
            atomicAdd(f + 2, 1), atomicAdd(f + 3, 2);
        #endif
        }"""
    arrays = np.zeros(6, np.int32), np.uint32([0, 0, 0, 0, 511]), *map(np.zeros, [1, 4, 1, 1], "Qfde")
    rig.run(source, *arrays, grid=4, block=64)
    expected = [[256, -512, -255, 255, 9, 768], [56, 44, 255, 256, 256], [1 << 40], [256, 0, 256, 512], [128], [256]]
    assert [array.tolist() for array in arrays] == expected


def test_alignment_unrolling_and_narrowing_as_nvrtc_allows_them(rig):
    source = """
        #define COUNT 4
        __global__ void k(float* x, int n) {
            __shared__ char odd[3];
            __shared__ alignas(64) float tile[COUNT];
            __shared__ alignas(double2) char raw[16];
            #pragma unroll COUNT
            for (int i = 0; i < COUNT; ++i) tile[i] = odd[i % 3] = raw[i] = i;
            const float2 point = {n, n + 1};
            x[0] = point.y + tile[n] + odd[n] + raw[n], x[1] = size_t(tile) % 64 + size_t(raw) % 16;
        }"""
    x = np.float32([-1, -1])
    rig.run(source, x, 2)
    assert x.tolist() == [9, 0]


def test_the_heap_and_virtual_functions(rig):
    source = """
        struct Shape { __device__ virtual int sides() const = 0; __device__ virtual ~Shape() {} };
        struct Square : Shape { __device__ int sides() const override { return 4; } };
        __global__ void k(int* x) {
            Shape* volatile shape = new Square;
            int* volatile row = new int[2]{10, 20};
            new (x) int(shape->sides() + row[1]);
            delete shape;
            delete[] row;
        }"""
    x = np.zeros(1, np.int32)
    rig.run(source, x)
    assert x[0] == 24


def test_time_passes_while_a_thread_sleeps(rig):
    source = """
        __global__ void k(long long* ticks) {
            const long long start = clock64();
            for (int i = 0; i < 20; ++i) __nanosleep(500000);
            *ticks = clock64() - start;
        }"""
    ticks = np.zeros(1, np.int64)
    rig.run(source, ticks)
    assert 1e6 < ticks[0] < 1e10  # A GPU counts cycles, and its sleep is only approximate.
