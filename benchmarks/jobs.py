"""Small jobs: one at a time, from many callers, and mapped."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any

import numpy as np

from aiogpu import Scheduler, each, out
from benchmarks.harness import Result, expect, latency, rate, side_by_side
from benchmarks.kernels import in_cupy, inc, twice, twice_in_cupy

ROUNDS = 7
SIZE = 256


def polled_event() -> Callable[[Any], Awaitable[None]]:
    """The fastest way to await CuPy, at the price of a whole core."""
    import cupy

    kernel, stream, size = in_cupy("inc"), cupy.cuda.Stream(non_blocking=True), np.int32(SIZE)
    cupy.cuda.Device().synchronize()

    async def call(array: Any) -> None:
        kernel((1,), (SIZE,), (array, size), stream=stream)
        event = stream.record()
        while not event.done:
            await asyncio.sleep(0)

    return call


async def one_await(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy

    count, data, array = 2000, scheduler.zeros(SIZE, "float32"), cupy.zeros(SIZE, "float32")
    polled = polled_event()
    times = await side_by_side(
        latency(lambda: scheduler.submit(inc, data, SIZE, threads=SIZE), count),
        latency(lambda: polled(array), count),
        rounds=ROUNDS,
    )
    expect([await data.get(), array.get()], count * (ROUNDS + 1))
    yield Result("one tiny job, against a polled CuPy event", "us", *times, at_most=1.25)


async def in_out(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy

    stream, n = cupy.cuda.Stream(non_blocking=True), 1024
    x = np.random.default_rng(0).random(n, "float32")

    def blocking() -> Any:
        with stream:
            return twice_in_cupy(x)

    def check_and_refresh(y: Any) -> None:
        expect(y, 2 * x)
        x[:] += 1

    times = await side_by_side(
        latency(lambda: scheduler.submit(twice, x, out(n, "float32"), n, threads=n), 1000, check_and_refresh),
        latency(blocking, 1000, check_and_refresh),
    )
    yield Result("4 KiB in and out, against blocking CuPy", "us", *times, at_most=0.5)


async def callers(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy

    count, calls = 256, 100
    data, arrays = [scheduler.zeros(SIZE, "float32") for _ in range(count)], cupy.zeros((count, SIZE), "float32")
    polled, rows = polled_event(), list(arrays)

    async def ours(target: Any) -> None:
        for _ in range(calls):
            await scheduler.submit(inc, target, SIZE, threads=SIZE)

    async def theirs(target: Any) -> None:
        for _ in range(calls):
            await polled(target)

    rates = await side_by_side(
        rate(lambda: asyncio.gather(*map(ours, data)), count * calls),
        rate(lambda: asyncio.gather(*map(theirs, rows)), count * calls),
        rounds=ROUNDS,
    )
    expect([[await target.get() for target in data], arrays.get()], calls * (ROUNDS + 1))
    yield Result("256 callers, against the polled event", "jobs/s", *rates, at_least=3)


async def mapped(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy
    from cuda.bindings import driver

    count, rounds = 100_000, 5
    data, arrays = [scheduler.zeros(SIZE, "float32") for _ in range(count)], cupy.zeros((count, SIZE), "float32")
    kernel, stream = in_cupy("inc"), cupy.cuda.Stream(non_blocking=True)
    function, handle = driver.CUfunction(kernel.kernel.ptr), driver.CUstream(stream.ptr)
    values = np.full((count, 2), SIZE, np.uint64)  # The baseline's arguments are packed outside the clock.
    values[:, 0] = arrays.data.ptr + arrays.strides[0] * np.arange(count, dtype=np.uint64)
    pointers = values.ctypes.data + 8 * np.arange(2 * count, dtype=np.uint64)
    packed = range(pointers.ctypes.data, pointers.ctypes.data + pointers.nbytes, 16)
    cupy.cuda.Device().synchronize()

    def bare_loop() -> None:
        launch = driver.cuLaunchKernel
        for parameters in packed:
            launch(function, 1, 1, 1, SIZE, 1, 1, 0, handle, parameters, 0)
        stream.synchronize()

    ours = rate(lambda: scheduler.map(inc, each(data), SIZE, threads=SIZE), count)
    first = await ours()
    rates = await side_by_side(ours, rate(bare_loop, count), rounds=rounds)
    expect(await asyncio.gather(*(target.get() for target in data)), rounds + 2)
    expect(arrays.get(), rounds + 1)
    yield Result("100,000 tiny jobs, against bare launches", "jobs/s", *rates, at_least=2)
    yield Result("the first pass, which compiles and allocates", "jobs/s", first)


CASES = {"await": one_await, "in-out": in_out, "callers": callers, "map": mapped}
