// Shows the code that follows the coordinates that `Repacked` has dealt to each thread.
#pragma once

namespace aiogpu {
namespace fused {

__device__ inline uint3 index(const unsigned short (&lengths)[3]) { return make_uint3(lengths[0], lengths[1], lengths[2]); }
__device__ inline dim3 extent(const unsigned short (&lengths)[3]) { return dim3(lengths[0], lengths[1], lengths[2]); }

}  // namespace fused
}  // namespace aiogpu

#define threadIdx ::aiogpu::fused::index(::aiogpu::fused::coordinates().thread)
#define blockIdx ::aiogpu::fused::index(::aiogpu::fused::coordinates().block)
#define blockDim ::aiogpu::fused::extent(::aiogpu::fused::coordinates().block_extent)
#define gridDim ::aiogpu::fused::extent(::aiogpu::fused::coordinates().grid_extent)
