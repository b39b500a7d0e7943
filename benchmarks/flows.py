"""Flows: the cost of a task, the bandwidth of a `parallel_for`, and a whole solver."""

import asyncio
import itertools
import statistics
from collections.abc import AsyncIterator
from time import perf_counter as clock

import numpy as np

from aiogpu import Scheduler, read, reduce, rw, write
from benchmarks.graphs import bare_launches
from benchmarks.harness import Result, expect, latency, rate, side_by_side
from benchmarks.kernels import inc

TASKS = 1000


async def tasks(scheduler: Scheduler) -> AsyncIterator[Result]:
    async def eager() -> float:
        return await chain_of(scheduler, TASKS, epochs=10, deferred=False)

    async def resubmitted() -> float:
        return await chain_of(scheduler, TASKS, epochs=50, deferred=True)

    async def repeated() -> float:
        array = np.zeros(256, "float32")
        async with scheduler.flow() as flow:
            x = flow.data(array)
            for rounds in (1, 100):  # The first builds the graph.
                start = clock()
                async with flow.repeat(rounds):
                    for _ in range(TASKS):
                        flow.submit(inc, x, 256, threads=256)
                await flow.fence()
            took = clock() - start
        expect(array, 101 * TASKS)
        return took / 100 * 1e6

    async def varying() -> float:
        return await chain_of(scheduler, TASKS, epochs=5, deferred=False, step=1)

    sides = {
        "an eager task in a chain": (eager, 2),
        "the same with a new scalar each time": (varying, 2),
        "a task of an epoch that comes again": (resubmitted, 0.25),
        "a task in flow.repeat(100)": (repeated, 0.25),
    }
    *ours, bare = await side_by_side(*(side for side, _ in sides.values()), latency(bare_launches(TASKS), 10), rounds=5)
    for (measure, (_, target)), took in zip(sides.items(), ours, strict=True):
        yield Result(f"{measure}, against a launch", "us", took / TASKS, bare / TASKS, at_most=target)


async def chain_of(scheduler: Scheduler, length: int, *, epochs: int, deferred: bool, step: int = 0) -> float:
    """The microseconds of one epoch, from the first submit of several to the end of the last."""
    array = np.zeros(256, "float32")
    async with scheduler.flow(deferred=deferred) as flow:
        x, bounds = flow.data(array), itertools.count(256, step)
        for count in (3, epochs):  # The first few warm it up.
            start = clock()
            for _ in range(count):
                for bound in itertools.islice(bounds, length):
                    flow.submit(inc, x, bound, threads=256)
                flow.flush()
                await asyncio.sleep(0)
            await flow.fence()
        took = clock() - start
    expect(array, length * (3 + epochs))
    return took / epochs * 1e6


async def growth(scheduler: Scheduler) -> AsyncIterator[Result]:
    async def cost(count: int, deferred: bool) -> float:
        arrays, start = np.zeros((100, 256), "float32"), clock()
        async with scheduler.flow(deferred=deferred) as flow:
            rows = [flow.data(row) for row in arrays]
            for number in range(count):
                flow.submit(inc, rows[number % 100], 256, threads=256)
        expect(arrays, count // 100)
        return (clock() - start) / count * 1e6

    await cost(1000, False)
    for deferred in (False, True):
        few, many = statistics.median([await cost(10_000, deferred) for _ in range(3)]), await cost(100_000, deferred)
        yield Result(
            f"{'a deferred' if deferred else 'an eager'} task: one of 100k, one of 10k", "us", many, few, at_most=1.5
        )


async def bandwidth(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy

    n, calls, rounds = 1 << 28, 10, 5
    source, target = cupy.ones(n, "float32"), cupy.empty(n, "float32")

    def copies() -> None:
        for _ in range(calls):
            target.data.copy_from_device_async(source.data, source.nbytes)
        cupy.cuda.Stream.null.synchronize()

    async with scheduler.flow() as flow:
        x, y, total = (flow.data(shape=shape, dtype=dtype) for shape, dtype in ((n, "f4"), (n, "f4"), ((), "f8")))
        flow.parallel_for(n, "x(i) = i % 4; y(i) = 0;", x=write(x), y=write(y))

        async def axpy() -> None:
            for _ in range(calls):
                flow.parallel_for(n, "y(i) += a * x(i);", a=np.float32(2), x=read(x), y=rw(y))
            await flow.fence()

        async def add_up() -> None:
            for _ in range(calls):
                flow.parallel_for(n, "total += y(i);", y=read(y), total=reduce(total))
            await flow.fence()

        gigabytes = calls * source.nbytes / 1e9
        sides = rate(axpy, 3 * gigabytes), rate(add_up, gigabytes), rate(copies, 2 * gigabytes)
        *ours, copy = await side_by_side(*sides, rounds=rounds)
        expect(await total.get(), 3 * n * calls * (rounds + 1))
    for name, figure in zip(("axpy", "sum"), ours, strict=True):
        yield Result(f"{name} on 1 GiB, against a device copy", "GB/s", figure, copy, at_least=0.9)


async def conjugate_gradients(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy
    import cupyx.scipy.sparse.linalg

    from examples.conjugate_gradients import poisson, solve

    a, tolerance = poisson(317), 1e-8
    b = np.random.default_rng(0).random(a.shape[0])

    async def ours() -> np.ndarray:
        return (await solve(scheduler, a, b, tolerance))[0]

    def theirs() -> np.ndarray:
        return cupyx.scipy.sparse.linalg.cg(cupyx.scipy.sparse.csr_matrix(a), cupy.asarray(b), rtol=tolerance)[0].get()

    def check(x: np.ndarray) -> None:
        expect(np.linalg.norm(b - a @ x) <= 1.05 * tolerance * np.linalg.norm(b), True)

    times = await side_by_side(latency(ours, 1, check), latency(theirs, 1, check), rounds=3)
    yield Result("100,489 unknowns, against CuPy's cg", "ms", *(took / 1e3 for took in times), at_most=0.5)


CASES = {"tasks": tasks, "growth": growth, "parallel-for": bandwidth, "cg": conjugate_gradients}
