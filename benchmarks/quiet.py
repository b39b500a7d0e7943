"""What waiting costs: CPU, the loop's lag, and how late an end is seen."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable

import numpy as np

from aiogpu import Scheduler, out
from benchmarks.harness import Result, expect, latency, side_by_side
from benchmarks.kernels import inc, spin, twice


async def quiet(scheduler: Scheduler) -> AsyncIterator[Result]:
    took = scheduler.zeros(1, "int64")
    for milliseconds in (0.1, 0.3, 1, 2, 5):
        nanoseconds = int(milliseconds * 1e6)
        (empty,) = await side_by_side(latency(lambda: scheduler.submit(spin, 0, took, threads=1), 100), rounds=1)
        waiting = latency(lambda n=nanoseconds: scheduler.submit(spin, n, took, threads=1), 30)
        (seen,) = await side_by_side(waiting, rounds=3)
        ran = (await took.get())[0] / 1e3
        yield Result(f"a {milliseconds} ms kernel, less an empty job's await", "us", seen - empty, ran, at_most=1.1)

    yield Result("CPU when idle", "%", await cpu_share(asyncio.sleep(2)), at_most=1)
    waiting_share = await cpu_share(scheduler.submit(spin, 2 * 10**9, took, threads=1))
    expect(await took.get() // 10**9, 2)
    yield Result("CPU during a 2 s kernel", "%", waiting_share, at_most=5)
    yield Result("loop lag under load, p99", "ms", await lag_under_load(scheduler), at_most=2)


async def cpu_share(waiting: Awaitable[object]) -> float:
    cpu, wall = time.process_time(), time.perf_counter()
    await waiting
    return 100 * (time.process_time() - cpu) / (time.perf_counter() - wall)


async def lag_under_load(scheduler: Scheduler) -> float:
    """How late a 1 ms sleep ends, beside 64 callers of tiny jobs, 64 MiB copies and 20 ms kernels."""
    large, took, running = np.ones(16 << 20, "float32"), scheduler.zeros(1, "int64"), True

    async def tiny() -> None:
        data, count = scheduler.zeros(256, "float32"), 0
        while running:
            await scheduler.submit(inc, data, 256, threads=256)
            count += 1
        expect(await data.get(), count)

    async def copying() -> None:
        while running:
            result = await scheduler.submit(twice, large, out(large.size, "float32"), large.size, threads=large.size)
            expect(result[:: 1 << 16], 2)

    async def long() -> None:
        while running:
            await scheduler.submit(spin, 20 * 10**6, took, threads=1)

    load, lags = asyncio.gather(*(tiny() for _ in range(64)), copying(), long()), []
    for _ in range(2000):
        start = time.perf_counter()
        await asyncio.sleep(0.001)
        lags.append(time.perf_counter() - start - 0.001)
    running = False
    await load
    return float(np.percentile(lags, 99)) * 1e3


CASES = {"quiet": quiet}
