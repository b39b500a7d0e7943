"""The event loop stays free, and any loop will do."""

import asyncio
import statistics
import threading
import time

import numpy as np
import pytest
from scheduler_kit import LARGE, a_moment, add_one, double, gate, ones, soon, warm

from aiogpu import ClosedError, Kernel, Scheduler
from support import DEVICE, held, latch


@pytest.fixture(params=["asyncio", "uvloop"])
def run(request):
    return pytest.importorskip(request.param).run


async def tick(gaps):
    while True:
        before = time.perf_counter()
        await asyncio.sleep(0.001)
        gaps.append(time.perf_counter() - before)


async def test_a_ticker_keeps_time_beside_every_kind_of_slow_work(scheduler):
    await warm(scheduler)
    novel = Kernel(f"__global__ void novel(long long* x) {{ *x = {(stamp := time.time_ns())}; }}")
    large, stamped, gaps = ones(200 * LARGE), np.zeros(1, np.int64), []

    async def small_jobs(until):
        while time.perf_counter() < until:
            await asyncio.gather(*(double(scheduler, ones()) for _ in range(10)))

    ticker = asyncio.create_task(tick(gaps))
    async with held(scheduler):
        work = asyncio.gather(
            scheduler.upload(large),
            scheduler.submit(novel, stamped, threads=1),
            scheduler.submit(lambda a: (a.astype("int16") % 7).sum().item(), ones()),
            small_jobs(time.perf_counter() + 1.5),
        )
        await asyncio.sleep(1.5)
    assert (await work)[2] == 16
    ticker.cancel()
    assert stamped[0] == stamp
    assert max(gaps) < 0.75  # A loop that waited for the latch would lose 1.5 s or more.
    assert statistics.median(gaps) < 0.02


async def test_the_loop_turns_while_a_long_queue_is_sent(scheduler):
    await warm(scheduler)
    x, opened, gaps = scheduler.zeros(16, "float32"), gate(), []
    jobs = [add_one(scheduler, x, after=opened)] + [add_one(scheduler, x) for _ in range(3000)]
    ticker = asyncio.create_task(tick(gaps))
    opened.set_result(None)
    await jobs[-1]
    ticker.cancel()
    assert len(gaps) > 3
    assert set(await x.get()) == {3001}


async def test_the_loop_turns_while_a_long_queue_waits_behind_a_kernel(scheduler):
    await warm(scheduler)
    x = scheduler.zeros(16, "float32")
    async with held(scheduler, x) as first:
        for _ in range(2000):  # more than a stream of the driver's holds
            add_one(scheduler, x)
        await a_moment()
        assert set(await double(scheduler, ones())) == {2}
        assert not first.done()
    assert (await x.get())[:2].tolist() == [2001, 2000]


@pytest.mark.parametrize("short_first", [True, False])
async def test_a_short_job_ends_beside_a_latched_one(scheduler, short_first):
    await warm(scheduler)
    for _ in range(20):  # Both kernels have now been measured as short.
        opened = scheduler.flag()
        opened.value = 1
        await asyncio.gather(
            double(scheduler, ones()), scheduler.submit(latch, scheduler.flag(), opened, None, threads=1)
        )
    release = scheduler.flag()
    submits = [
        lambda: double(scheduler, ones()),
        lambda: scheduler.submit(latch, scheduler.flag(), release, None, threads=1),
    ]
    order = 1 if short_first else -1
    short, latched = [submit() for submit in submits[::order]][::order]
    try:
        assert set(await short) == {2}
        await a_moment()
        assert not latched.done()
    finally:
        release.value = 1
    await latched


async def test_waiting_and_idling_take_almost_no_cpu(scheduler):
    async def share_of_a_core(clock):
        await a_moment()
        before = clock()
        await asyncio.sleep(0.6)
        return (clock() - before) / 0.6

    async with held(scheduler):
        assert await share_of_a_core(time.thread_time) < 0.25  # The CPU device's kernel has a thread of its own.
    assert await share_of_a_core(time.process_time) < 0.1


@pytest.mark.gpu_only
async def test_awaits_end_beside_a_thread_that_uses_cupy(scheduler):
    import cupy

    stop, x, count = threading.Event(), scheduler.zeros(16, "float32"), 0

    def churn():
        rounds = 0
        while not stop.is_set():
            rounds += 1
            assert float((cupy.ones(1000 + rounds % 5000) * 2)[-1]) == 2
            if rounds % 50 == 0:
                cupy.get_default_memory_pool().free_all_blocks()
        return rounds

    other, until = asyncio.create_task(asyncio.to_thread(churn)), time.monotonic() + 8
    try:
        while count < 100_000 and time.monotonic() < until:
            await add_one(scheduler, x)
            count += 1
    finally:
        stop.set()
    assert await other > 0
    assert set(await x.get()) == {count}


async def every_kind_of_await(scheduler):
    await warm(scheduler)
    x = await scheduler.upload(ones(LARGE))
    async with held(scheduler, x) as job:
        later = asyncio.gather(job.stream.synchronize(), scheduler.devices[0].synchronize(), scheduler.barrier())
    await later
    await scheduler.submit(lambda a: a.__imul__(3).size, x)
    return await scheduler.submit(lambda a: a[:2].tolist(), x, device="host")


def test_each_run_can_have_its_own_scheduler(run):
    async def main():
        async with Scheduler([DEVICE]) as scheduler:
            return await soon(every_kind_of_await(scheduler))

    assert [run(main()), run(main())] == [[6, 3], [6, 3]]


def test_one_scheduler_serves_one_loop_after_another(run):
    scheduler = Scheduler([DEVICE])

    async def begin():
        await scheduler.start()
        return await scheduler.upload(ones(LARGE))

    async def step():
        await add_one(scheduler, x)
        return await every_kind_of_await(scheduler), (await x.get())[-1]

    x = run(begin())
    try:
        assert [runner(soon(step())) for runner in (run, asyncio.run, run)] == [([6, 3], value) for value in (2, 3, 4)]
    finally:
        run(soon(scheduler.aclose()))


def test_jobs_that_one_loop_leaves_behind_end_in_the_next(run):
    scheduler = Scheduler([DEVICE])

    async def begin():
        await scheduler.start()
        x, spare = await scheduler.upload(ones()), scheduler.zeros(16, "float32")
        await asyncio.gather(add_one(scheduler, x), add_one(scheduler, spare))
        for _ in range(500):
            add_one(scheduler, x)
        add_one(scheduler, spare, after=add_one(scheduler, x))
        return x, spare

    async def end():
        async with scheduler:
            return set(await x.get())

    x, spare = run(begin())
    spare.free()
    assert run(soon(end())) == {503}


def test_data_in_use_can_be_freed_between_loops(run):
    scheduler = Scheduler([DEVICE])

    async def begin():
        await scheduler.start()
        x, started, release = scheduler.zeros(16, "float32"), scheduler.flag(), scheduler.flag()
        scheduler.submit(latch, started, release, x, threads=1)
        await started.wait()
        await a_moment()
        return x, release

    async def end():
        async with scheduler:
            await scheduler.barrier()
            return scheduler.devices[0].memory_used

    x, release = run(begin())
    try:
        x.free()
    finally:
        release.value = 1
        used = run(soon(end()))
    assert used == 0


async def test_another_thread_is_told_how_to_submit(scheduler):
    async def submit():
        return await double(scheduler, ones())

    for call in (lambda: double(scheduler, ones()), lambda: asyncio.run(submit())):
        with pytest.raises(ClosedError, match="run_coroutine_threadsafe"):
            await asyncio.to_thread(call)
    loop = asyncio.get_running_loop()
    assert set(await asyncio.to_thread(lambda: asyncio.run_coroutine_threadsafe(submit(), loop).result())) == {2}


async def test_threads_can_each_have_a_scheduler():
    async def main():
        async with Scheduler([DEVICE]) as scheduler:
            x = ones(LARGE)
            await soon(asyncio.gather(*(add_one(scheduler, x) for _ in range(20))))
            return set(x)

    assert await asyncio.gather(*(asyncio.to_thread(asyncio.run, main()) for _ in range(3))) == [{21}] * 3
