"""A job as a future: cancelling, timeouts, `max_pending` and its attributes."""

import asyncio
import threading
import time

import numpy as np
import pytest
from scheduler_kit import (
    DEADLINE,
    LARGE,
    MEDIUM,
    SMALL,
    a_moment,
    add_one,
    all_held,
    double,
    eventually,
    fail,
    gate,
    ones,
    soon,
    warm,
)

from aiogpu import ArgumentError, DependencyError, JobTimeoutError, OverloadedError, Scheduler, each
from support import DEVICE, held, inc, latch


@pytest.mark.parametrize("turns", [0, 20])
async def test_none_of_a_thousand_cancelled_jobs_runs(scheduler, turns):
    await warm(scheduler)
    arrays, ran = [ones() for _ in range(400)], []
    data = [await scheduler.upload(ones()) for _ in range(400)]
    before = scheduler.stats()["jobs"]["cancelled"]
    opened = threading.Event()

    def note(number):
        opened.wait(DEADLINE) if number is None else ran.append(number)

    scheduler.submit(note, None)  # It holds the function's instance.
    async with all_held(scheduler):
        jobs = [add_one(scheduler, x) for x in arrays + data] + [scheduler.submit(note, n) for n in range(200)]
        for _ in range(turns):
            await asyncio.sleep(0.001)
        assert {job.state for job in jobs} == {"queued"}
        assert all(job.cancel() for job in jobs)
        await soon(asyncio.gather(*(job.settled() for job in jobs)))
        opened.set()
    await scheduler.barrier()
    assert {job.state for job in jobs} == {"cancelled"}
    assert ran == []
    assert np.all(np.array(arrays + [await x.get() for x in data]) == 1)
    assert scheduler.stats()["jobs"]["cancelled"] == before + 1000


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE])
async def test_a_cancelled_running_job_has_its_effects_and_keeps_its_memory(scheduler, size):
    await warm(scheduler)
    x = ones(size)
    async with held(scheduler, x) as job:
        follower = double(scheduler, x)
        assert job.cancel()
        with pytest.raises(asyncio.CancelledError):
            await job
        settling = asyncio.create_task(job.settled())
        others = await asyncio.gather(*(double(scheduler, 7 * ones(size)) for _ in range(12)))
        assert not settling.done()
    await settling
    assert job.state == "cancelled"
    assert (x[0], set(x[1:])) == (2, {1})
    assert (await follower)[0] == 4
    assert x.flags.writeable
    assert np.all(np.array(others) == 14)


@pytest.mark.parametrize("device", [None, "host"])
async def test_a_cancelled_running_function_has_its_effects(scheduler, device):
    x, started, release = ones(), threading.Event(), threading.Event()

    def work(array):
        started.set()
        release.wait(DEADLINE)
        array += 1

    job = scheduler.submit(work, x, device=device)
    await eventually(started.is_set)
    job.cancel()
    release.set()
    await job.settled()
    assert set(x) == {2}


@pytest.mark.parametrize("turns", range(0, 24, 3))
async def test_a_job_cancelled_at_any_moment_runs_wholly_or_not_at_all(scheduler, turns):
    await warm(scheduler)
    x = ones(LARGE)
    job = add_one(scheduler, x)
    for _ in range(turns):
        await asyncio.sleep(0)
    expected = 1 if job.state == "queued" else 2
    job.cancel()
    await job.settled()
    assert x.flags.writeable
    await scheduler.barrier()
    assert np.all(x == expected)
    await eventually(lambda: scheduler.devices[0].memory_used == 0)


@pytest.mark.client
async def test_cancelling_fails_dependents_and_no_others(scheduler):
    x, y = ones(), ones()
    job = double(scheduler, x, y, after=gate(), name="the unwanted")
    dependent, stranger = double(scheduler, y), add_one(scheduler, x)
    job.cancel()
    with pytest.raises(DependencyError, match=r"the unwanted.*cancelled"):
        await dependent
    await stranger
    await add_one(scheduler, y)
    assert set(x) == set(y) == {2}


async def test_a_job_behind_a_cancelled_one_still_waits_for_what_came_before(scheduler):
    await warm(scheduler)
    x = await scheduler.upload(ones())
    async with held(scheduler, x):
        scheduler.submit(fail, x, device="host").cancel()
        await a_moment()
        reader = asyncio.create_task(x.get())
        await a_moment()
    assert (await reader)[0] == 2


@pytest.mark.client
async def test_cancelling_one_waiter_spares_another_that_shares_its_compile(scheduler):
    x, y = ones(), ones()
    first, second = add_one(scheduler, x), add_one(scheduler, y)
    compiling = asyncio.create_task(scheduler.compile(inc))
    await asyncio.sleep(0)
    first.cancel()
    compiling.cancel()
    await second
    assert (set(x), set(y)) == ({1}, {2})


async def test_a_cancelled_map_stops(scheduler):
    await warm(scheduler)
    arrays = [ones() for _ in range(100)]
    async with all_held(scheduler):
        mapping = asyncio.create_task(scheduler.map(inc, each(arrays), SMALL, threads=SMALL))
        await a_moment()
        mapping.cancel()
        await asyncio.wait([mapping])
    await scheduler.barrier()
    assert np.all(np.array(arrays) == 1)


@pytest.mark.client
async def test_a_job_that_has_ended_cannot_be_cancelled(scheduler):
    job = double(scheduler, ones())
    await job
    assert not job.cancel()
    await job.settled()
    assert job.state == "done"


async def test_a_timeout_ends_the_await_and_fails_dependents(scheduler):
    await warm(scheduler)
    x = await scheduler.upload(ones())
    async with held(scheduler, x, timeout=0.3, name="the slow one") as job:
        dependent = add_one(scheduler, x)
        with pytest.raises(JobTimeoutError, match=r"the slow one.*0\.3"):
            await job
        with pytest.raises(DependencyError):
            await dependent
        assert job.state == "failed"
        assert set(await double(scheduler, ones())) == {2}
        settling = asyncio.create_task(job.settled())
        await a_moment()
        assert not settling.done()
    await settling


@pytest.mark.parametrize("device", [None, "host"])
async def test_a_function_times_out(scheduler, device):
    release = threading.Event()
    job = scheduler.submit(release.wait, DEADLINE, device=device, timeout=0.05)
    try:
        with pytest.raises(JobTimeoutError):
            await job
    finally:
        release.set()
    await soon(job.settled())


async def test_a_timeout_counts_only_run_time(scheduler):
    await warm(scheduler)
    x = await scheduler.upload(ones())
    opened = threading.Event()
    scheduler.submit(opened.wait, DEADLINE)
    async with all_held(scheduler, x):
        jobs = [
            add_one(scheduler, x, timeout=0.6),  # behind its producer
            add_one(scheduler, ones(), timeout=0.6),  # with no free stream
            scheduler.submit(opened.wait, 0, timeout=0.6),  # with no free instance
            scheduler.submit(len, x, device="host", timeout=0.6),
        ]
        await asyncio.sleep(0.8)
        assert not any(job.done() for job in jobs)
        opened.set()
    assert await asyncio.gather(*jobs) == [None, None, True, SMALL]


@pytest.mark.client
@pytest.mark.parametrize("timeout", [0, -1, float("nan"), "1"])
async def test_a_timeout_must_be_positive(scheduler, timeout):
    with pytest.raises(ArgumentError, match="timeout"):
        double(scheduler, ones(), timeout=timeout)


async def test_max_pending_refuses_jobs_until_there_is_room():
    async with Scheduler([DEVICE], max_pending=3) as scheduler:
        opened, refused = gate(), ones(LARGE)
        jobs = [double(scheduler, ones(), after=opened) for _ in range(3)]
        with pytest.raises(OverloadedError, match="max_pending"):
            add_one(scheduler, refused)
        assert refused.flags.writeable
        jobs.pop().cancel()
        jobs.append(double(scheduler, ones()))
        opened.set_result(None)
        await asyncio.gather(*jobs)
        await asyncio.gather(*(scheduler.submit(fail) for _ in range(3)), return_exceptions=True)
        await asyncio.gather(*(add_one(scheduler, refused) for _ in range(3)))
        assert set(refused) == {4}
        assert scheduler.stats()["jobs"] == {"submitted": 10, "pending": 0, "done": 6, "failed": 3, "cancelled": 1}


async def test_a_job_tells_how_it_is_doing(pair):
    await warm(pair)
    started, release, opened = pair.flag(), pair.flag(), gate()
    job = pair.submit(latch, started, release, None, threads=1, device=1, after=opened, name="mine")
    try:
        assert isinstance(job, asyncio.Future)
        assert (job.state, job.device, job.stream, job.elapsed) == ("queued", 1, None, None)
        began = time.perf_counter()
        opened.set_result(None)
        await started.wait()
        assert (job.state, job.elapsed, repr(job)) == ("running", None, "<Job mine running>")
        await a_moment()
    finally:
        release.value = 1
    assert await job is None
    assert (job.state, job.device, job.name) == ("done", 1, "mine")
    assert job.stream in pair.devices[1].compute_streams
    assert 0.04 < job.elapsed < time.perf_counter() - began


@pytest.mark.parametrize("device", [0, "host"])
async def test_a_function_job_tells_where_and_how_long_it_ran(scheduler, device):
    job = scheduler.submit(time.sleep, 0.05, device=device)
    await job
    assert (job.device, job.name, job.stream is None) == (device, "sleep", device == "host")
    assert job.elapsed > 0.04


async def test_gather_and_as_completed(scheduler):
    await warm(scheduler)
    opened = gate()
    jobs = [double(scheduler, ones(), after=opened), double(scheduler, 2 * ones())]
    order = []
    for next_one in asyncio.as_completed(jobs, timeout=DEADLINE):
        order.append((await next_one)[0])
        if not opened.done():
            opened.set_result(None)
    assert order == [4, 2]
    first, second, error = await asyncio.gather(*jobs, scheduler.submit(fail), return_exceptions=True)
    assert (first[0], second[0], type(error)) == (2, 4, ValueError)


@pytest.mark.client
async def test_wait_for_cancels_a_job_unless_it_is_shielded(scheduler):
    x, y, opened = ones(), ones(), gate()
    bare, shielded = add_one(scheduler, x, after=opened), add_one(scheduler, y, after=opened)
    for awaitable in (bare, asyncio.shield(shielded)):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(awaitable, 0.01)
    opened.set_result(None)
    await shielded
    assert (bare.state, set(x), set(y)) == ("cancelled", {1}, {2})


async def test_most_of_a_chain_of_long_kernels_can_be_cancelled(scheduler):
    x, started, opened = scheduler.zeros(SMALL, "float32"), scheduler.flag(), scheduler.flag()
    jobs = [scheduler.submit(latch, started, opened, x, threads=1) for _ in range(100)]
    await soon(started.wait())
    await a_moment()
    for job in jobs:
        job.cancel()
    opened.value = 1
    await soon(scheduler.barrier())
    assert 1 <= (await x.get())[0] <= 8
