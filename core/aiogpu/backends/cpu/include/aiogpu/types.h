// Vector types, with CUDA's alignments, and the few type utilities that the other headers use.
#pragma once

#define AIOGPU_VECTORS(name, Lane)                                                       \
    struct name##1 { Lane x; };                                                          \
    struct alignas(2 * sizeof(Lane)) name##2 { Lane x, y; };                             \
    struct name##3 { Lane x, y, z; };                                                    \
    struct alignas(sizeof(Lane) < 4 ? 4 * sizeof(Lane) : 16) name##4 { Lane x, y, z, w; }; \
    constexpr name##1 make_##name##1(Lane x) { return {x}; }                             \
    constexpr name##2 make_##name##2(Lane x, Lane y) { return {x, y}; }                  \
    constexpr name##3 make_##name##3(Lane x, Lane y, Lane z) { return {x, y, z}; }       \
    constexpr name##4 make_##name##4(Lane x, Lane y, Lane z, Lane w) { return {x, y, z, w}; }

AIOGPU_VECTORS(char, signed char)
AIOGPU_VECTORS(uchar, unsigned char)
AIOGPU_VECTORS(short, short)
AIOGPU_VECTORS(ushort, unsigned short)
AIOGPU_VECTORS(int, int)
AIOGPU_VECTORS(uint, unsigned)
AIOGPU_VECTORS(long, long)
AIOGPU_VECTORS(ulong, unsigned long)
AIOGPU_VECTORS(longlong, long long)
AIOGPU_VECTORS(ulonglong, unsigned long long)
AIOGPU_VECTORS(float, float)
AIOGPU_VECTORS(double, double)
#undef AIOGPU_VECTORS

#define AIOGPU_ALIGNED(name, Lane, bytes)                                \
    struct alignas(bytes) name##4_##bytes##a { Lane x, y, z, w; };       \
    constexpr name##4_##bytes##a make_##name##4_##bytes##a(Lane x, Lane y, Lane z, Lane w) { return {x, y, z, w}; }
#define AIOGPU_WIDE(name, Lane) AIOGPU_ALIGNED(name, Lane, 16) AIOGPU_ALIGNED(name, Lane, 32)
AIOGPU_WIDE(long, long) AIOGPU_WIDE(ulong, unsigned long) AIOGPU_WIDE(double, double)
AIOGPU_WIDE(longlong, long long) AIOGPU_WIDE(ulonglong, unsigned long long)
#undef AIOGPU_WIDE
#undef AIOGPU_ALIGNED

struct dim3 {
    unsigned x, y, z;
    constexpr dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}
    constexpr dim3(uint3 other) : x(other.x), y(other.y), z(other.z) {}
    constexpr operator uint3() const { return {x, y, z}; }
};

namespace aiogpu::cpu {

using u64 = unsigned long long;

template <bool, class Result> struct enabled {};
template <class Result> struct enabled<true, Result> { using type = Result; };
template <bool Condition, class Result> using only_if = typename enabled<Condition, Result>::type;

// Keeps a parameter out of deduction, so that `atomicAdd(floats, 1)` converts its argument.
template <class Value> using exactly = only_if<sizeof(Value) != 0, Value>;

template <size_t Bytes> constexpr size_t alignment() { return Bytes; }
template <class Type> constexpr size_t alignment() { return alignof(Type); }

// The bytes of `from`, cut short or padded with zeros.
template <class To, class From> To reinterpret(const From& from) {
    alignas(To) char bytes[sizeof(To)] = {};
    __builtin_memcpy(bytes, &from, sizeof(From) < sizeof(To) ? sizeof(From) : sizeof(To));
    return *reinterpret_cast<To*>(bytes);
}

constexpr u64 volume(dim3 extent) { return u64(extent.x) * extent.y * extent.z; }
constexpr u64 rank_of(uint3 index, dim3 extent) { return (u64(index.z) * extent.y + index.y) * extent.x + index.x; }

}  // namespace aiogpu::cpu
