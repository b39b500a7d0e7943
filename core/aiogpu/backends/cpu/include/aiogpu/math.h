// CUDA's math library, on top of the host's.
#pragma once

namespace aiogpu::cpu {

template <class Type, class... Choices> constexpr bool is_one_of = (__is_same(Type, Choices) || ...);
template <class Real> using if_float = only_if<is_one_of<Real, float>, float>;
template <class Real> using test_of = only_if<is_one_of<Real, float, double>, bool>;

}  // namespace aiogpu::cpu

// The C functions, and an overload that keeps a float a float.
#define AIOGPU_UNARY(name)                      \
    extern "C" double name(double) noexcept;    \
    extern "C" float name##f(float) noexcept;   \
    template <class Real> aiogpu::cpu::if_float<Real> name(Real x) { return name##f(x); }
#define AIOGPU_BINARY(name)                            \
    extern "C" double name(double, double) noexcept;   \
    extern "C" float name##f(float, float) noexcept;   \
    template <class Real> aiogpu::cpu::if_float<Real> name(Real x, Real y) { return name##f(x, y); }
#define AIOGPU_TO_INTEGER(Integer, name)       \
    extern "C" Integer name(double) noexcept;  \
    extern "C" Integer name##f(float) noexcept;
#define AIOGPU_WITH(name, Double, Float)                   \
    extern "C" double name(double, Double) noexcept;       \
    extern "C" float name##f(float, Float) noexcept;       \
    template <class Real> aiogpu::cpu::if_float<Real> name(Real x, Float y) { return name##f(x, y); }

AIOGPU_UNARY(acos) AIOGPU_UNARY(acosh) AIOGPU_UNARY(asin) AIOGPU_UNARY(asinh) AIOGPU_UNARY(atan) AIOGPU_UNARY(atanh)
AIOGPU_UNARY(cos) AIOGPU_UNARY(cosh) AIOGPU_UNARY(sin) AIOGPU_UNARY(sinh) AIOGPU_UNARY(tan) AIOGPU_UNARY(tanh)
AIOGPU_UNARY(exp) AIOGPU_UNARY(exp2) AIOGPU_UNARY(exp10) AIOGPU_UNARY(expm1) AIOGPU_UNARY(sqrt) AIOGPU_UNARY(cbrt)
AIOGPU_UNARY(log) AIOGPU_UNARY(log2) AIOGPU_UNARY(log10) AIOGPU_UNARY(log1p) AIOGPU_UNARY(logb) AIOGPU_UNARY(fabs)
AIOGPU_UNARY(ceil) AIOGPU_UNARY(floor) AIOGPU_UNARY(trunc) AIOGPU_UNARY(round) AIOGPU_UNARY(rint)
AIOGPU_UNARY(nearbyint) AIOGPU_UNARY(erf) AIOGPU_UNARY(erfc) AIOGPU_UNARY(lgamma) AIOGPU_UNARY(tgamma)
AIOGPU_UNARY(j0) AIOGPU_UNARY(j1) AIOGPU_UNARY(y0) AIOGPU_UNARY(y1)
AIOGPU_BINARY(atan2) AIOGPU_BINARY(copysign) AIOGPU_BINARY(fdim) AIOGPU_BINARY(fmax) AIOGPU_BINARY(fmin)
AIOGPU_BINARY(fmod) AIOGPU_BINARY(hypot) AIOGPU_BINARY(nextafter) AIOGPU_BINARY(pow) AIOGPU_BINARY(remainder)
AIOGPU_TO_INTEGER(int, ilogb) AIOGPU_TO_INTEGER(long, lrint) AIOGPU_TO_INTEGER(long, lround)
AIOGPU_TO_INTEGER(long long, llrint) AIOGPU_TO_INTEGER(long long, llround)
AIOGPU_WITH(ldexp, int, int) AIOGPU_WITH(scalbn, int, int) AIOGPU_WITH(frexp, int*, int*)
AIOGPU_WITH(modf, double*, float*)
#undef AIOGPU_UNARY
#undef AIOGPU_BINARY
#undef AIOGPU_TO_INTEGER
#undef AIOGPU_WITH

extern "C" {
double fma(double, double, double) noexcept;
float fmaf(float, float, float) noexcept;
double remquo(double, double, int*) noexcept;
float remquof(float, float, int*) noexcept;
void sincos(double, double*, double*) noexcept;
void sincosf(float, float*, float*) noexcept;
double nan(const char*) noexcept;
float nanf(const char*) noexcept;
int abs(int) noexcept;
long labs(long) noexcept;
long long llabs(long long) noexcept;
}

template <class Real> aiogpu::cpu::if_float<Real> fma(Real x, Real y, Real z) { return fmaf(x, y, z); }
template <class = void> void sincos(float x, float* sine, float* cosine) { sincosf(x, sine, cosine); }
template <class Number> aiogpu::cpu::only_if<aiogpu::cpu::is_one_of<Number, long, long long, float, double>, Number>
abs(Number x) { return x <= 0 ? 0 - x : x; }

template <class Real> aiogpu::cpu::test_of<Real> isnan(Real x) { return __builtin_isnan(x); }
template <class Real> aiogpu::cpu::test_of<Real> isinf(Real x) { return __builtin_isinf(x); }
template <class Real> aiogpu::cpu::test_of<Real> isfinite(Real x) { return __builtin_isfinite(x); }
template <class Real> aiogpu::cpu::test_of<Real> signbit(Real x) { return __builtin_signbit(x); }

// CUDA's own overloads, so that a mix of types that is ambiguous there is ambiguous here.
#define AIOGPU_EXTREMES(Left, Right, least, greatest)                \
    inline auto min(Left a, Right b) { return least; }               \
    inline auto max(Left a, Right b) { return greatest; }
#define AIOGPU_INTEGERS(Left, Right) AIOGPU_EXTREMES(Left, Right, a < b ? a : b, a < b ? b : a)
#define AIOGPU_EVERY_SIGN(Integer)                                                        \
    AIOGPU_INTEGERS(Integer, Integer) AIOGPU_INTEGERS(unsigned Integer, unsigned Integer) \
    AIOGPU_INTEGERS(Integer, unsigned Integer) AIOGPU_INTEGERS(unsigned Integer, Integer)
AIOGPU_EVERY_SIGN(int) AIOGPU_EVERY_SIGN(long) AIOGPU_EVERY_SIGN(long long)
AIOGPU_EXTREMES(float, float, fminf(a, b), fmaxf(a, b)) AIOGPU_EXTREMES(double, double, fmin(a, b), fmax(a, b))
AIOGPU_EXTREMES(float, double, fmin(a, b), fmax(a, b)) AIOGPU_EXTREMES(double, float, fmin(a, b), fmax(a, b))
#undef AIOGPU_EXTREMES
#undef AIOGPU_INTEGERS
#undef AIOGPU_EVERY_SIGN

namespace aiogpu::cpu {

// Folded to a quarter turn first, so that whole and half turns give exact zeros.
inline double sin_of_half_turns(double x) {
    const double turn = remainder(x, 2.0);
    return sin(M_PI * (fabs(turn) > 0.5 ? copysign(1.0, turn) - turn : turn));
}

// The x at which erfc is y. erfc falls steadily, so bisection finds it.
inline double invert_erfc(double y) {
    if (!(y > 0 && y < 2)) return y == 0 ? HUGE_VAL : y == 2 ? -HUGE_VAL : NAN;
    double low = -28, high = 28;
    for (int step = 0; step < 64; ++step) (erfc((low + high) / 2) > y ? low : high) = (low + high) / 2;
    return y == 1 ? 0 : high;
}

}  // namespace aiogpu::cpu

// What the C library lacks, computed in double precision.
#define AIOGPU_DERIVED(name, formula)                                \
    template <class = void> double name(double x) { return formula; } \
    template <class = void> float name##f(float x) { return name(double(x)); } \
    template <class Real> aiogpu::cpu::if_float<Real> name(Real x) { return name##f(x); }
AIOGPU_DERIVED(rsqrt, 1 / sqrt(x))
AIOGPU_DERIVED(rcbrt, 1 / cbrt(x))
AIOGPU_DERIVED(sinpi, aiogpu::cpu::sin_of_half_turns(x))
AIOGPU_DERIVED(cospi, sinpi(0.5 - fabs(remainder(x, 2.0))))
AIOGPU_DERIVED(normcdf, erfc(-x * M_SQRT1_2) / 2)
AIOGPU_DERIVED(erfcinv, aiogpu::cpu::invert_erfc(x))
AIOGPU_DERIVED(erfinv, fabs(x) < 1e-5 ? x / M_2_SQRTPI * (1 + M_PI / 12 * x * x) : copysign(erfcinv(1 - fabs(x)), x))
AIOGPU_DERIVED(normcdfinv, -M_SQRT2 * erfcinv(2 * x))
#undef AIOGPU_DERIVED

inline void sincospi(double x, double* sine, double* cosine) { *sine = sinpi(x), *cosine = cospi(x); }
inline void sincospif(float x, float* sine, float* cosine) { *sine = sinpif(x), *cosine = cospif(x); }
inline double rhypot(double x, double y) { return 1 / hypot(x, y); }
inline float rhypotf(float x, float y) { return rhypot(x, y); }
inline double norm3d(double x, double y, double z) { return hypot(hypot(x, y), z); }
inline float norm3df(float x, float y, float z) { return norm3d(x, y, z); }
inline double rnorm3d(double x, double y, double z) { return 1 / norm3d(x, y, z); }
inline float rnorm3df(float x, float y, float z) { return rnorm3d(x, y, z); }
inline double norm4d(double x, double y, double z, double w) { return hypot(norm3d(x, y, z), w); }
inline float norm4df(float x, float y, float z, float w) { return norm4d(x, y, z, w); }
inline float fdividef(float x, float y) { return x / y; }
