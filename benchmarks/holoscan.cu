// The signalling of a resident graph as NVIDIA Holoscan shapes it: a WHILE node whose body polls, and an IF node.
using u64 = unsigned long long;
enum Word { READY = 0, DONE = 16, STOP = 32 };

extern "C" __device__ void cudaGraphSetConditional(u64 condition, unsigned value);

extern "C" __global__ void await_data(volatile u64* words, const u64* done, u64 loop, u64 branch) {
    const u64 count = *done;
    bool stops = false;
    for (const long long start = clock64(); words[READY] == count && !stops;)
        stops = words[STOP] || clock64() - start > 4000000000;
    cudaGraphSetConditional(branch, !stops);
    cudaGraphSetConditional(loop, !stops);
}

extern "C" __global__ void report(volatile u64* words, u64* done) { words[DONE] = ++*done; }
