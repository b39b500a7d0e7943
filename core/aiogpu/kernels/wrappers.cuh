// Two other ways into a kernel. This comes ahead of the user's source, and turns its kernels into device functions.
#pragma once

namespace aiogpu {
namespace wrappers {

template <unsigned Index, class First, class... Rest> struct nth : nth<Index - 1, Rest...> {};
template <class First, class... Rest> struct nth<0, First, Rest...> { using type = First; };
template <unsigned Index, class... P> nth<Index, P...> select(void (*)(P...));

// The last thread of the grid to get here stores the ticket, once the host can see all that the grid wrote.
__device__ inline void signal(unsigned* arrived, unsigned long long* counter, unsigned long long ticket) {
    __syncthreads();
    if (threadIdx.x | threadIdx.y | threadIdx.z) return;
    __threadfence_system();  // Fences are cumulative: after the barrier, this one covers the writes of the whole block.
    const unsigned blocks = gridDim.x * gridDim.y * gridDim.z;
    if (blocks > 1) {
        if (atomicAdd(arrived, 1u) != blocks - 1) return;
        *arrived = 0;
        __threadfence_system();
    }
    *static_cast<volatile unsigned long long*>(counter) = ticket;
}

}  // namespace wrappers

template <auto Kernel, unsigned Index> using parameter_of = typename decltype(wrappers::select<Index>(Kernel))::type;

template <class T, unsigned Offset> struct row_field {
    // By reference, so that a struct is copied once, as a launch would copy it.
    static __device__ const T& of(const unsigned char* row) { return *reinterpret_cast<const T*>(row + Offset); }
};

template <auto Kernel, unsigned RowSize, class... Fields> __global__ void batched(const unsigned char* rows) {
    // Nothing may follow the call: a thread that returns early must exit, or its block's barriers would wait for it.
    Kernel(Fields::of(rows + static_cast<unsigned long long>(blockIdx.z) * RowSize)...);
}

template <auto Kernel, class... P>
__global__ void signalling(P... arguments, unsigned* arrived, unsigned long long* counter, unsigned long long ticket) {
    Kernel(arguments...);
    wrappers::signal(arrived, counter, ticket);
}

}  // namespace aiogpu

#undef __global__
#define __global__ __device__
#undef __launch_bounds__
#define __launch_bounds__(...)
#undef __maxnreg__
#define __maxnreg__(...)
#undef __grid_constant__
#define __grid_constant__
