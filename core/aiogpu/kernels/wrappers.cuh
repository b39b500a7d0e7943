// The batched way into a kernel. This comes ahead of the user's source, and turns its kernels into device functions.
#pragma once

namespace aiogpu {
namespace wrappers {

template <unsigned Index, class First, class... Rest> struct nth : nth<Index - 1, Rest...> {};
template <class First, class... Rest> struct nth<0, First, Rest...> { using type = First; };
template <unsigned Index, class... P> nth<Index, P...> select(void (*)(P...));

}  // namespace wrappers

template <auto Kernel, unsigned Index> using parameter_of = typename decltype(wrappers::select<Index>(Kernel))::type;

template <class T, unsigned Offset> struct row_field {
    static_assert(__is_trivially_copyable(T), "a call would run a copy constructor that a launch does not");
    static __device__ T of(const unsigned char* row) { return *reinterpret_cast<const T*>(row + Offset); }
};

template <auto Kernel, unsigned RowSize, class... Fields> __global__ void batched(const unsigned char* rows) {
    // Nothing may follow the call: a thread that returns early must exit, or its block's barriers would wait for it.
    Kernel(Fields::of(rows + static_cast<unsigned long long>(blockIdx.z) * RowSize)...);
}

}  // namespace aiogpu

// `__grid_constant__` stays, and so fails the compile: a call would give the parameter another address.
#undef __global__
#define __global__ __device__
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
