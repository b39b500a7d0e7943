"""What the tests share: the device under test, and a few kernels."""

import contextlib
import os
import random

import aiogpu

if "AIOGPU_DEVICES" not in os.environ:
    os.environ["AIOGPU_DEVICES"] = "cuda:0" if aiogpu.device_count() else "cpu"
DEVICE = os.environ["AIOGPU_DEVICES"].split(",")[0]
ON_GPU = DEVICE.startswith("cuda")

INDEX = "int i = blockIdx.x * blockDim.x + threadIdx.x;"
inc = aiogpu.Kernel(f"__global__ void inc(float* x, int n) {{ {INDEX} if (i < n) x[i] += 1; }}")
twice = aiogpu.Kernel(
    f"__global__ void twice(const float* x, float* y, int n) {{ {INDEX} if (i < n) y[i] = 2 * x[i]; }}"
)
saxpy = aiogpu.Kernel(
    f"__global__ void saxpy(float a, const float* x, float* y, int n) {{ {INDEX} if (i < n) y[i] += a * x[i]; }}"
)

# It waits for the gate, for at most ten seconds on the CPU device and about five on a GPU. Then it adds 1 to `x`.
latch = aiogpu.Kernel("""
__global__ void latch(volatile unsigned long long* started, const volatile unsigned long long* gate, float* x) {
    *started = 1;
    __threadfence_system();
    for (const long long start = clock64(); !*gate && clock64() - start < 10000000000;) __nanosleep(100000);
    if (x) *x += 1;
}
""")


@contextlib.asynccontextmanager
async def held(scheduler, target=None, **options):
    """Yields a job that runs until the block ends, and then adds 1 to the first element of `target`.

    A GPU cannot load a kernel meanwhile, so compile beforehand whatever the block awaits.
    """
    started, gate = scheduler.flag(), scheduler.flag()
    job = scheduler.submit(latch, started, gate, target, threads=1, **options)
    try:
        await started.wait()
        yield job
    finally:
        gate.value = 1
    await job.settled()


def row_patterns(rows):
    """Programs that use every row of an array and also many rows at once, as lists of an access and a range."""
    writes, whole = [("rw", range(row, row + 1)) for row in range(rows)], ("read", range(rows))
    shuffled = random.Random(0).sample(writes, rows)
    return {
        "fill, then search": writes + [whole] * rows,
        "search, then refill": [whole] * rows + writes,
        "append": [step for write in writes for step in (write, ("read", range(write[1].stop)))],
        "update at random": writes + [step for write in shuffled for step in (write, whole)],
        "read rows, then all": [("read", span) for _, span in writes] + [whole] * rows + writes,
    }
