// Exact on every device. A job that is lost, repeated or out of order changes the result.
extern "C" __global__ void mix(const unsigned* x, unsigned* y, unsigned a, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 31 * y[i] + a * x[i] + 1;
}

extern "C" __global__ void invert(const unsigned* x, unsigned* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = ~x[i];
}

// Counts that it ran, after a while.
extern "C" __global__ void tick(unsigned* counts, int index, long long nanoseconds) {
    for (const long long start = now(); now() - start < nanoseconds;) __nanosleep(100000);
    counts[index] += 1;
}

extern "C" __global__ void poke(unsigned* nowhere) { *nowhere = 1; }
