// 16-bit floats. Every operation is done in double precision and rounded once.
#pragma once

namespace aiogpu::cpu {

template <int Fraction> struct Narrow {
    static constexpr int least_exponent = 2 - (1 << (14 - Fraction));
    static constexpr unsigned sign = 0x8000, infinity = 0x7fff >> Fraction << Fraction, not_a_number = 0x7fff;

    static unsigned short encode(double value, double (*round)(double) = rint) {
        if (isnan(value)) return not_a_number;
        const unsigned signed_zero = signbit(value) ? sign : 0;
        if (isinf(value)) return signed_zero | infinity;
        const int exponent = max(ilogb(value), least_exponent);
        // The leading one of a normal number carries into the exponent's bits.
        const unsigned magnitude =
            ((exponent - least_exponent) << Fraction) + fabs(round(ldexp(value, Fraction - exponent)));
        const bool rounds_to_zero = round(copysign(0.75, value)) == 0;
        return signed_zero | min(magnitude, infinity - rounds_to_zero);
    }

    static float decode(unsigned bits) {
        const unsigned magnitude = bits & ~sign;
        const int steps = max(int(magnitude >> Fraction) - 1, 0);
        const float finite = ldexpf(magnitude - (steps << Fraction), least_exponent + steps - Fraction);
        return copysignf(magnitude < infinity ? finite : magnitude == infinity ? INFINITY : NAN, bits & sign ? -1 : 1);
    }
};

}  // namespace aiogpu::cpu

#define AIOGPU_NARROW_ARITHMETIC(One, Two, name, op)                                     \
    inline One operator op(const One& a, const One& b) { return double(a) op double(b); } \
    inline Two operator op(const Two& a, const Two& b) { return {a.x op b.x, a.y op b.y}; } \
    inline One& operator op##=(One& a, const One& b) { return a = a op b; }              \
    inline Two& operator op##=(Two& a, const Two& b) { return a = a op b; }              \
    inline One __h##name(One a, One b) { return a op b; }                                \
    inline Two __h##name##2(Two a, Two b) { return a op b; }                             \
    inline One __h##name##_rn(One a, One b) { return a op b; }                           \
    inline Two __h##name##2_rn(Two a, Two b) { return a op b; }

#define AIOGPU_NARROW_COMPARISON(One, Two, name, op)                                       \
    inline bool operator op(const One& a, const One& b) { return float(a) op float(b); }   \
    inline bool __h##name(One a, One b) { return a op b && a == a && b == b; }             \
    inline Two __h##name##2(Two a, Two b) { return {__h##name(a.x, b.x), __h##name(a.y, b.y)}; } \
    inline bool __hb##name##2(Two a, Two b) { return __h##name(a.x, b.x) && __h##name(a.y, b.y); } \
    inline bool operator op(const Two& a, const Two& b) { return a.x op b.x && a.y op b.y; }

#define AIOGPU_NARROW_FUNCTION(One, Two, name)              \
    inline One h##name(One a) { return name(double(a)); }   \
    inline Two h2##name(Two a) { return {h##name(a.x), h##name(a.y)}; }

#define AIOGPU_NARROW_FROM(mode, round, function, From, One) \
    inline One function##_##mode(From a) { return One##_raw{One::Format::encode(a, round)}; }
#define AIOGPU_NARROW_INTEGER(One, name, integer, Integer)                       \
    AIOGPU_ROUNDINGS(AIOGPU_TO_INTEGER, __##name##2##integer, One, Integer)      \
    AIOGPU_ROUNDINGS(AIOGPU_NARROW_FROM, __##integer##2##name, Integer, One)

// The type `One`, its pair `Two`, and the functions that CUDA spells with `name`.
#define AIOGPU_NARROW(One, Two, name, fraction)                                                                       \
    struct One##_raw { unsigned short x; };                                                                           \
    struct alignas(4) Two##_raw { unsigned short x, y; };                                                             \
    struct One {                                                                                                      \
        using Format = aiogpu::cpu::Narrow<fraction>;                                                                 \
        unsigned short bits;                                                                                          \
        One() = default;                                                                                              \
        constexpr One(One##_raw raw) : bits(raw.x) {}                                                                 \
        template <class Number, class = aiogpu::cpu::only_if<!__is_class(Number), void>>                              \
        One(Number value) : bits(Format::encode(value)) {}                                                            \
        template <class Other, class = typename Other::Format> explicit One(const Other& other) : One(float(other)) {}\
        template <class Self, class = aiogpu::cpu::only_if<__is_same(Self, One), void>>                               \
        void operator=(const Self& other) volatile { bits = other.bits; }                                             \
        operator float() const { return Format::decode(bits); }                                                       \
        operator One##_raw() const { return {bits}; }                                                                 \
    };                                                                                                                \
    struct alignas(4) Two {                                                                                           \
        One x, y;                                                                                                     \
        Two() = default;                                                                                              \
        constexpr Two(const One& x, const One& y) : x(x), y(y) {}                                                     \
        constexpr Two(Two##_raw raw) : x(One##_raw{raw.x}), y(One##_raw{raw.y}) {}                                    \
        operator Two##_raw() const { return {x.bits, y.bits}; }                                                       \
    };                                                                                                                \
                                                                                                                      \
    inline One __float2##name(float a) { return a; }                                                                  \
    inline One __double2##name(double a) { return a; }                                                                \
    inline float __##name##2float(One a) { return a; }                                                                \
    AIOGPU_ROUNDINGS(AIOGPU_NARROW_FROM, __float2##name, float, One)                                                  \
    AIOGPU_NARROW_INTEGER(One, name, int, int) AIOGPU_NARROW_INTEGER(One, name, uint, unsigned)                       \
    AIOGPU_NARROW_INTEGER(One, name, short, short) AIOGPU_NARROW_INTEGER(One, name, ushort, unsigned short)           \
    inline short __##name##_as_short(One a) { return a.bits; }                                                        \
    inline unsigned short __##name##_as_ushort(One a) { return a.bits; }                                              \
    inline One __ushort_as_##name(unsigned short bits) { return One##_raw{bits}; }                                    \
    inline One __short_as_##name(short bits) { return __ushort_as_##name(bits); }                                     \
                                                                                                                      \
    inline Two make_##name##2(One x, One y) { return {x, y}; }                                                        \
    inline Two __halves2##name##2(One x, One y) { return {x, y}; }                                                    \
    inline Two __##name##2##name##2(One a) { return {a, a}; }                                                         \
    inline Two __float2##name##2_rn(float a) { return {a, a}; }                                                       \
    inline Two __floats2##name##2_rn(float x, float y) { return {x, y}; }                                             \
    inline Two __float22##name##2_rn(float2 a) { return {a.x, a.y}; }                                                 \
    inline float2 __##name##22float2(Two a) { return {a.x, a.y}; }                                                    \
    inline One __low2##name(Two a) { return a.x; }                                                                    \
    inline One __high2##name(Two a) { return a.y; }                                                                   \
    inline float __low2float(Two a) { return a.x; }                                                                   \
    inline float __high2float(Two a) { return a.y; }                                                                  \
    inline Two __low2##name##2(Two a) { return {a.x, a.x}; }                                                          \
    inline Two __high2##name##2(Two a) { return {a.y, a.y}; }                                                         \
    inline Two __lows2##name##2(Two a, Two b) { return {a.x, b.x}; }                                                  \
    inline Two __highs2##name##2(Two a, Two b) { return {a.y, b.y}; }                                                 \
    inline Two __lowhigh2highlow(Two a) { return {a.y, a.x}; }                                                        \
                                                                                                                      \
    AIOGPU_NARROW_ARITHMETIC(One, Two, add, +) AIOGPU_NARROW_ARITHMETIC(One, Two, sub, -)                             \
    AIOGPU_NARROW_ARITHMETIC(One, Two, mul, *) AIOGPU_NARROW_ARITHMETIC(One, Two, div, /)                             \
    AIOGPU_NARROW_COMPARISON(One, Two, eq, ==) AIOGPU_NARROW_COMPARISON(One, Two, ne, !=)                             \
    AIOGPU_NARROW_COMPARISON(One, Two, lt, <) AIOGPU_NARROW_COMPARISON(One, Two, le, <=)                              \
    AIOGPU_NARROW_COMPARISON(One, Two, gt, >) AIOGPU_NARROW_COMPARISON(One, Two, ge, >=)                              \
    inline One operator-(const One& a) { return -float(a); }                                                          \
    inline Two operator-(const Two& a) { return {-a.x, -a.y}; }                                                       \
    inline One operator+(const One& a) { return a; }                                                                  \
    inline One& operator++(One& a) { return a += One(1); }                                                            \
    inline One& operator--(One& a) { return a -= One(1); }                                                            \
    inline One operator++(One& a, int) { const One old = a; return ++a, old; }                                        \
    inline One operator--(One& a, int) { const One old = a; return --a, old; }                                        \
    inline Two __h2div(Two a, Two b) { return a / b; }                                                                \
    inline One __hneg(One a) { return -a; }                                                                           \
    inline Two __hneg2(Two a) { return -a; }                                                                          \
    inline One __habs(One a) { return fabsf(a); }                                                                     \
    inline Two __habs2(Two a) { return {__habs(a.x), __habs(a.y)}; }                                                  \
    inline One __hmin(One a, One b) { return fminf(a, b); }                                                           \
    inline Two __hmin2(Two a, Two b) { return {__hmin(a.x, b.x), __hmin(a.y, b.y)}; }                                 \
    inline One __hmax(One a, One b) { return fmaxf(a, b); }                                                           \
    inline Two __hmax2(Two a, Two b) { return {__hmax(a.x, b.x), __hmax(a.y, b.y)}; }                                 \
    inline One __hfma(One a, One b, One c) { return fma(double(a), double(b), double(c)); }                           \
    inline Two __hfma2(Two a, Two b, Two c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }                \
    inline bool __hisnan(One a) { return a != a; }                                                                    \
    inline int __hisinf(One a) { return (float(a) == INFINITY) - (float(a) == -INFINITY); }                           \
    inline One hrcp(One a) { return 1 / double(a); }                                                                  \
    inline Two h2rcp(Two a) { return {hrcp(a.x), hrcp(a.y)}; }                                                        \
    AIOGPU_NARROW_FUNCTION(One, Two, sqrt) AIOGPU_NARROW_FUNCTION(One, Two, rsqrt)                                    \
    AIOGPU_NARROW_FUNCTION(One, Two, exp) AIOGPU_NARROW_FUNCTION(One, Two, exp2)                                      \
    AIOGPU_NARROW_FUNCTION(One, Two, exp10) AIOGPU_NARROW_FUNCTION(One, Two, log)                                     \
    AIOGPU_NARROW_FUNCTION(One, Two, log2) AIOGPU_NARROW_FUNCTION(One, Two, log10)                                    \
    AIOGPU_NARROW_FUNCTION(One, Two, sin) AIOGPU_NARROW_FUNCTION(One, Two, cos)                                       \
    AIOGPU_NARROW_FUNCTION(One, Two, tanh) AIOGPU_NARROW_FUNCTION(One, Two, rint)                                     \
    AIOGPU_NARROW_FUNCTION(One, Two, ceil) AIOGPU_NARROW_FUNCTION(One, Two, floor)                                    \
    AIOGPU_NARROW_FUNCTION(One, Two, trunc)
