// Nanoseconds. On a GPU that other processes use, clock64 may jump.
__device__ long long now() {
#ifdef __AIOGPU_CPU__
    return clock64();
#else
    long long nanoseconds;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(nanoseconds));
    return nanoseconds;
#endif
}
