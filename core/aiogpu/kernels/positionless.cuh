// Hides the built-in variables from the source that follows. If its code still reads them, it has found another way.
#pragma once

namespace aiogpu {
__constant__ uint3 hidden_position[4];
}

#define threadIdx uint3(::aiogpu::hidden_position[0])
#define blockIdx uint3(::aiogpu::hidden_position[1])
#define blockDim dim3(::aiogpu::hidden_position[2])
#define gridDim dim3(::aiogpu::hidden_position[3])
