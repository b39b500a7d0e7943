// Nanoseconds. clock64 starts again from zero when another process faults the GPU.
__device__ long long now() {
#ifdef __AIOGPU_CPU__
    return clock64();
#else
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
#endif
}
