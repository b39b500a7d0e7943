"""Large arrays, to the device and back."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from aiogpu import Scheduler, out
from benchmarks.harness import Result, expect, rate, side_by_side
from benchmarks.kernels import twice, twice_in_cupy

N = 64 << 20
GIGABYTES = 4 * N / 1e9


async def bulk(scheduler: Scheduler) -> AsyncIterator[Result]:
    x = np.random.default_rng(0).random(N, "float32")

    def check_and_refresh(y: Any) -> None:
        expect(y, 2 * x)
        x[::1024] += 1

    rates = await side_by_side(
        rate(lambda: scheduler.submit(twice, x, out(N, "float32"), N, threads=N), 2 * GIGABYTES, check_and_refresh),
        rate(lambda: twice_in_cupy(x), 2 * GIGABYTES, check_and_refresh),
    )
    yield Result("256 MiB pageable in and out, against CuPy", "GB/s", *rates, at_least=4)


async def pinned(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy
    import cupyx

    source, target = scheduler.pinned(N, "float32"), scheduler.pinned(N, "float32")
    bare_source, bare_target = cupyx.empty_pinned(N, "float32"), cupyx.empty_pinned(N, "float32")
    source[:] = bare_source[:] = np.arange(N)
    first, second = scheduler.zeros(N, "float32"), await scheduler.upload(source)
    bare_first, bare_second = cupy.empty(N, "float32"), cupy.asarray(bare_source)
    streams = [cupy.cuda.Stream(non_blocking=True) for _ in range(2)]

    def bare(up: bool, down: bool) -> None:
        if up:
            bare_first.data.copy_from_host_async(bare_source.ctypes.data, 4 * N, streams[0])
        if down:
            bare_second.data.copy_to_host_async(bare_target.ctypes.data, 4 * N, streams[1])
        for stream in streams:
            stream.synchronize()

    for measure, ours, up, down in (
        ("to the device", lambda: first.set(source), True, False),
        ("to the host", lambda: second.get(out=target), False, True),
        ("both ways", lambda: asyncio.gather(first.set(source), second.get(out=target)), True, True),
    ):
        amount = (up + down) * GIGABYTES
        rates = await side_by_side(rate(ours, amount), rate(lambda u=up, d=down: bare(u, d), amount), rounds=21)
        yield Result(f"256 MiB {measure}, against the bus", "GB/s", *rates, at_least=0.95)
    for result in (await first.get(), target, bare_first.get(), bare_target):
        expect(result, source)


CASES = {"bulk": bulk, "pinned": pinned}
