// What a CUDA compiler gives every source. It includes no system header: they are slow to parse, and they claim names
// such as `select` and `gamma` that a kernel may have. Most functions are templates, so that they give way to those of
// the user or of a system header.
#pragma once

#define __AIOGPU_CPU__ 1
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __CUDACC_VER_MAJOR__ 13
#define __CUDACC_VER_MINOR__ 0
#define __CUDACC_VER_BUILD__ 88
#define __CUDA_ARCH__ 900
#define __CUDA_ARCH_LIST__ 900
#define __CUDART_API_VERSION CUDART_VERSION

// Sources test the include guards of CUDA's headers, to learn what is declared.
#define __CUDA_RUNTIME_H__
#define __CUDA_RUNTIME_API_H__
#define __DRIVER_TYPES_H__
#define __VECTOR_TYPES_H__

#ifdef __clang__
constexpr int aiogpu_clang = __clang_major__;  // The toolchain looks for this, to know which IR to ask for.
#endif

// dialect.py rewrites these two.
#define __global__ __global__
#define __launch_bounds__(...) __bounds_begin__ __VA_ARGS__ __bounds_end__

#define __shared__ thread_local  // A host thread runs one block at a time.
#define __device__
#define __host__
#define __managed__
#define __grid_constant__
#define __maxnreg__(...)
#define __noinline__
#define __forceinline__ inline
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)

// Apart from `.data`, so as not to count as mutable. One section cannot hold both const and other variables.
#define AIOGPU_QUOTE(text) #text
#define AIOGPU_CONSTANT_SECTION(number) __attribute__((section("aiogpu_constant_" AIOGPU_QUOTE(number))))
#define __constant__ AIOGPU_CONSTANT_SECTION(__COUNTER__)

#undef offsetof
#define offsetof(type, member) __builtin_offsetof(type, member)

typedef __SIZE_TYPE__ size_t;
typedef __PTRDIFF_TYPE__ ptrdiff_t;
typedef long clock_t;

extern "C" {
int printf(const char*, ...);
void* malloc(size_t) noexcept;
void free(void*) noexcept;
void* memcpy(void*, const void*, size_t) noexcept;
void* memset(void*, int, size_t) noexcept;
}

// A kernel's library is linked without the C++ runtime.
inline void* operator new(size_t size) { return malloc(size); }
inline void* operator new[](size_t size) { return malloc(size); }
inline void operator delete(void* memory) noexcept { free(memory); }
inline void operator delete[](void* memory) noexcept { free(memory); }
inline void operator delete(void* memory, size_t) noexcept { free(memory); }
inline void operator delete[](void* memory, size_t) noexcept { free(memory); }
template <class = void> void* operator new(size_t, void* place) noexcept { return place; }

#include "types.h"

// CUDA takes `__shared__ alignas(16) float x[4]`, a place where C++ takes only an attribute.
#define alignas(...) __attribute__((aligned(::aiogpu::cpu::alignment<__VA_ARGS__>())))

#include "runtime.h"
#include "exports.h"
#include "math.h"
#include "intrinsics.h"
#include "atomics.h"
#include "sync.h"
