"""A pinned array is copied at `submit` unless its kernel polls, whether or not that has been compiled by then."""

import asyncio

import pytest

from aiogpu import Kernel, out

compiled_or_not = pytest.mark.parametrize("is_compiled", [False, True], ids=["cold", "warm"])


@compiled_or_not
async def test_a_kernel_that_only_seems_to_poll_has_the_values_of_submit(scheduler, is_compiled):
    kernel = Kernel("""__global__ void k(const int* x, int* y) {
        __shared__ volatile int of_system;
        of_system = *x;
        *y = of_system; }""")
    if is_compiled:
        await scheduler.compile(kernel)
    x, jobs = scheduler.pinned(1, "int32"), []
    for x[0] in range(3):
        jobs.append(scheduler.submit(kernel, x, out((), "int32"), block=1))
    assert await asyncio.gather(*jobs) == [0, 1, 2]


@compiled_or_not
async def test_a_kernel_that_hides_its_polling_meets_the_host(scheduler, is_compiled):
    kernel = Kernel("""#define JOIN(a, b) a##b
        __global__ void k(JOIN(vola, tile) int* x) {
            x[0] = 1;
            for (const long long start = clock64(); !x[1] && clock64() - start < 5000000000;) __nanosleep(100000);
            x[2] = x[1]; }""")
    if is_compiled:
        await scheduler.compile(kernel)
    x = scheduler.pinned(3, "int32")
    job = scheduler.submit(kernel, x, block=1)
    while not x[0]:
        await asyncio.sleep(0.001)
    x[1] = 7
    await job
    assert x.tolist() == [1, 7, 7]
