extern "C" __global__ void inc(float* x, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) x[i] += 1;
}

extern "C" __global__ void twice(const float* x, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 2 * x[i];
}

extern "C" __global__ void twelve(const float* a, const float* b, const float* c, const float* d, const float* e,
                                  float p, float q, float r, float s, float t, float* y, int n) {
    int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = p * a[i] + q * b[i] + r * c[i] + s * d[i] + t * e[i];
}

#ifndef __AIOGPU_CPU__
// Reports the nanoseconds that it really took.
extern "C" __global__ void spin(long long nanoseconds, long long* took) {
    long long start, now;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(start));
    do asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(now));
    while (now - start < nanoseconds);
    *took = now - start;
}
#endif
