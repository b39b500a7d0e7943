// How device code raises and reads the signals of a resident. Every aiogpu kernel can `#include <aiogpu/resident.cuh>`.
//
// A kernel takes each signal as an `aiogpu::Signal`. In a graph, give it `Graph.data_ready`, `Graph.result_ready` or
// `Graph.tear_down`. In a job, give it `resident.data_ready_device_address` and its kin.
#pragma once

namespace aiogpu {

using Signal = volatile unsigned long long*;

// Asks for one more iteration, after all that this thread has written or seen. Raises are counted, so none is lost.
// Only one thread of one kernel may raise it at a time.
__device__ inline void raise_data_ready(Signal data_ready) {
    __threadfence_system();
    *data_ready = *data_ready + 1;
}

// How many iterations device code has asked for.
__device__ inline unsigned long long times_raised(Signal data_ready) { return *data_ready; }

// How many iterations have ended, whoever asked for them. This thread then sees all that they wrote.
__device__ inline unsigned long long iterations(Signal result_ready) {
    const unsigned long long count = *result_ready;
    __threadfence_system();
    return count;
}

// The resident ends within a moment, between two iterations.
__device__ inline void raise_tear_down(Signal tear_down) { *tear_down = 1; }

// Whether the host or the device has ended it. A kernel that waits for an iteration must look at this too.
__device__ inline bool is_torn_down(Signal tear_down) { return *tear_down != 0; }

}  // namespace aiogpu
