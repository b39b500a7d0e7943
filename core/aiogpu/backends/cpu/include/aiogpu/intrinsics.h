// CUDA's intrinsics for bits, conversions, fast math, memory and time.
#pragma once

inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __ffsll(long long x) { return __builtin_ffsll(x); }

inline unsigned long long __brevll(unsigned long long x) {
    unsigned long long reversed = 0;
    for (int bit = 0; bit < 64; ++bit) reversed = reversed << 1 | (x >> bit & 1);
    return reversed;
}
inline unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
    const auto bytes = aiogpu::cpu::u64(high) << 32 | low;
    unsigned result = 0;
    for (int byte = 0; byte < 4; ++byte) result |= (bytes >> 8 * (selector >> 4 * byte & 7) & 255) << 8 * byte;
    return result;
}
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
    return (aiogpu::cpu::u64(high) << 32 | low) << (shift & 31) >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
    return (aiogpu::cpu::u64(high) << 32 | low) >> (shift & 31);
}

inline int __mul24(int x, int y) { return (x << 8 >> 8) * (y << 8 >> 8); }
inline unsigned __umul24(unsigned x, unsigned y) { return (x & 0xffffff) * (y & 0xffffff); }
inline int __mulhi(int x, int y) { return (long long)x * y >> 32; }
inline unsigned __umulhi(unsigned x, unsigned y) { return aiogpu::cpu::u64(x) * y >> 32; }
inline long long __mul64hi(long long x, long long y) { return (__int128)x * y >> 64; }
inline unsigned long long __umul64hi(unsigned long long x, unsigned long long y) {
    return (unsigned __int128)x * y >> 64;
}
inline unsigned __sad(int x, int y, unsigned sum) { return max(x, y) - min(x, y) + sum; }
inline unsigned __usad(unsigned x, unsigned y, unsigned sum) { return max(x, y) - min(x, y) + sum; }
inline int __hadd(int x, int y) { return ((long long)x + y) >> 1; }
inline unsigned umin(unsigned x, unsigned y) { return min(x, y); }
inline unsigned umax(unsigned x, unsigned y) { return max(x, y); }

inline int __dp4a(char4 a, char4 b, int sum) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w + sum; }
inline unsigned __dp4a(uchar4 a, uchar4 b, unsigned sum) { return a.x * b.x + a.y * b.y + a.z * b.z + a.w * b.w + sum; }
inline int __dp4a(int a, int b, int sum) {
    return __dp4a(aiogpu::cpu::reinterpret<char4>(a), aiogpu::cpu::reinterpret<char4>(b), sum);
}
inline unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
    return __dp4a(aiogpu::cpu::reinterpret<uchar4>(a), aiogpu::cpu::reinterpret<uchar4>(b), sum);
}

inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline long long __double_as_longlong(double x) { return __builtin_bit_cast(long long, x); }
inline double __longlong_as_double(long long x) { return __builtin_bit_cast(double, x); }
inline int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
inline int __double2loint(double x) { return __double_as_longlong(x); }
inline double __hiloint2double(int high, int low) {
    return __longlong_as_double(aiogpu::cpu::u64(high) << 32 | unsigned(low));
}

namespace aiogpu::cpu {

template <class Integer> Integer saturate(double whole) {
    constexpr Integer least = Integer(-1) < 0 ? Integer(1) << (8 * sizeof(Integer) - 1) : 0, greatest = ~least;
    return whole != whole ? 0 : whole <= least ? least : whole >= greatest ? greatest : Integer(whole);
}

}  // namespace aiogpu::cpu

#define AIOGPU_ROUNDINGS(define, ...) \
    define(rn, rint, __VA_ARGS__) define(rz, trunc, __VA_ARGS__) \
    define(rd, floor, __VA_ARGS__) define(ru, ceil, __VA_ARGS__)
#define AIOGPU_TO_INTEGER(mode, round, name, Real, Integer) \
    inline Integer name##_##mode(Real x) { return aiogpu::cpu::saturate<Integer>(round(double(x))); }
#define AIOGPU_CONVERSIONS(Real, name, Integer)                              \
    AIOGPU_ROUNDINGS(AIOGPU_TO_INTEGER, __##Real##2##name, Real, Integer)    \
    inline Real __##name##2##Real##_rn(Integer x) { return x; }
AIOGPU_CONVERSIONS(float, int, int) AIOGPU_CONVERSIONS(float, uint, unsigned)
AIOGPU_CONVERSIONS(float, ll, long long) AIOGPU_CONVERSIONS(float, ull, unsigned long long)
AIOGPU_CONVERSIONS(double, int, int) AIOGPU_CONVERSIONS(double, uint, unsigned)
AIOGPU_CONVERSIONS(double, ll, long long) AIOGPU_CONVERSIONS(double, ull, unsigned long long)
#undef AIOGPU_CONVERSIONS
inline float __double2float_rn(double x) { return x; }

// The volatile keeps a product from being fused into a sum, which is what these are used for.
#define AIOGPU_ARITHMETIC(prefix, Real)                                                     \
    inline Real prefix##add_rn(Real x, Real y) { volatile Real sum = x + y; return sum; }   \
    inline Real prefix##sub_rn(Real x, Real y) { return prefix##add_rn(x, -y); }            \
    inline Real prefix##mul_rn(Real x, Real y) { volatile Real product = x * y; return product; } \
    inline Real prefix##div_rn(Real x, Real y) { return x / y; }                            \
    inline Real prefix##rcp_rn(Real x) { return 1 / x; }                                    \
    inline Real prefix##sqrt_rn(Real x) { return sqrt(x); }
AIOGPU_ARITHMETIC(__f, float) AIOGPU_ARITHMETIC(__d, double)
#undef AIOGPU_ARITHMETIC
inline float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
inline double __fma_rn(double x, double y, double z) { return fma(x, y, z); }
inline float __frsqrt_rn(float x) { return rsqrtf(x); }
inline float __fdividef(float x, float y) { return x / y; }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0), 1); }

// glibc's <math.h> declares these names too, but does not export them.
extern "C" {
inline float __sinf(float x) noexcept { return sinf(x); }
inline float __cosf(float x) noexcept { return cosf(x); }
inline float __tanf(float x) noexcept { return tanf(x); }
inline float __tanhf(float x) noexcept { return tanhf(x); }
inline float __expf(float x) noexcept { return expf(x); }
inline float __exp10f(float x) noexcept { return exp10f(x); }
inline float __logf(float x) noexcept { return logf(x); }
inline float __log2f(float x) noexcept { return log2f(x); }
inline float __log10f(float x) noexcept { return log10f(x); }
inline float __powf(float x, float y) noexcept { return powf(x, y); }
inline void __sincosf(float x, float* sine, float* cosine) noexcept { sincosf(x, sine, cosine); }
}

// These show the toolchain, in the compiler's IR, what the code would do on a GPU.
#define AIOGPU_SYSTEM_SCOPE "/* aiogpu system scope */"
#define AIOGPU_NON_COHERENT "/* aiogpu non-coherent */"

inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __threadfence_block() { __threadfence(); }
inline void __threadfence_system() { __asm__ volatile(AIOGPU_SYSTEM_SCOPE); __threadfence(); }

// The compiler may not merge these accesses, because kernels spin on them.
#define AIOGPU_LOAD(name, mark) \
    template <class Value> Value name(const Value* address) { __asm__ volatile(mark ::: "memory"); return *address; }
#define AIOGPU_STORE(name, mark)                                                              \
    template <class Value> void name(Value* address, aiogpu::cpu::exactly<Value> value) {     \
        *address = value;                                                                     \
        __asm__ volatile(mark ::: "memory");                                                  \
    }
AIOGPU_LOAD(__ldca, "") AIOGPU_LOAD(__ldcg, "") AIOGPU_LOAD(__ldcs, "") AIOGPU_LOAD(__ldlu, "")
AIOGPU_LOAD(__ldg, AIOGPU_NON_COHERENT) AIOGPU_LOAD(__ldcv, AIOGPU_SYSTEM_SCOPE)
AIOGPU_STORE(__stwb, "") AIOGPU_STORE(__stcg, "") AIOGPU_STORE(__stcs, "") AIOGPU_STORE(__stwt, AIOGPU_SYSTEM_SCOPE)
#undef AIOGPU_LOAD
#undef AIOGPU_STORE

inline long long clock64() { return aiogpu_nanoseconds(); }
// A second name for the symbol, so that a later <time.h> cannot bring back the C library's.
extern "C" clock_t clock() noexcept __asm__("aiogpu_nanoseconds");
inline void __nanosleep(unsigned nanoseconds) { aiogpu_sleep(nanoseconds); }
[[noreturn]] inline void __trap() { aiogpu_fail("a kernel called __trap()"); }
