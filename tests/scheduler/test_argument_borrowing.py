"""What the caller may do with an array between `submit` and the end of the job."""

import asyncio
import gc
import weakref

import numpy as np
import pytest
from argument_samples import EDGE, LARGE, SMALL, all_sizes, both_paths, ramp, same

from aiogpu import ArgumentError, ClosedError, CompileError, DependencyError, Kernel, Scheduler, out, read
from support import held, inc, twice


@both_paths
async def scheduler(scheduler, request):
    if request.param:
        await asyncio.gather(*map(scheduler.compile, (inc, twice)))
    return scheduler


def doubled(scheduler, x, **options):
    return scheduler.submit(twice, x, out(x.shape, "float32"), x.size, threads=x.size, **options)


@pytest.mark.client
@pytest.mark.parametrize("n", [SMALL, EDGE])
async def test_a_small_input_is_copied_at_submit(scheduler, n):
    x, jobs = np.empty(n, "float32"), []
    for value in range(10):
        x[:] = value
        jobs.append(doubled(scheduler, x))
    for value, job in enumerate(jobs):
        same(await job, np.full(n, 2 * value, "float32"))


@pytest.mark.client
async def test_a_large_input_is_read_only_until_the_job_ends(scheduler):
    x = ramp(EDGE + 1)
    job = doubled(scheduler, x)
    with pytest.raises(ValueError, match="read-only"):
        x[0] = 5
    same(await job, 2 * ramp(EDGE + 1))
    assert x.flags.writeable


@pytest.mark.client
async def test_a_small_input_with_a_pending_writer_gets_the_written_value(scheduler):
    x = ramp(SMALL)
    _, result = await asyncio.gather(scheduler.submit(inc, x, SMALL, threads=SMALL), doubled(scheduler, x))
    same(result, 2 * ramp(SMALL) + 2)
    assert x.flags.writeable


@pytest.mark.client
async def test_the_mark_stays_until_the_last_borrower_ends(scheduler):
    x, gate = ramp(LARGE), asyncio.Future()
    first, second = doubled(scheduler, x), doubled(scheduler, x, after=gate)
    await first
    assert not x.flags.writeable
    gate.set_result(None)
    await second
    assert x.flags.writeable


@pytest.mark.client
@pytest.mark.parametrize("last", ["base", "view"])
async def test_a_view_and_its_base_are_both_given_back(scheduler, last):
    base, gate = ramp(2 * LARGE), asyncio.Future()
    arrays = {"base": base, "view": base[:LARGE]}
    jobs = {name: doubled(scheduler, x, after=gate if name == last else None) for name, x in arrays.items()}
    await jobs["view" if last == "base" else "base"]
    assert not arrays[last].flags.writeable
    gate.set_result(None)
    await jobs[last]
    assert all(x.flags.writeable for x in arrays.values())


@pytest.mark.client
async def test_a_view_taken_of_a_borrowed_array_can_be_written_by_a_later_job(scheduler):
    x = np.zeros(2 * LARGE, "float32")
    await asyncio.gather(
        scheduler.submit(inc, x, x.size, threads=x.size),
        scheduler.submit(inc, x[::2], LARGE, threads=LARGE),
        scheduler.submit(inc, x[:4], 4, threads=4),
    )
    assert x[:6].tolist() == [3, 2, 3, 2, 2, 1]
    assert x.sum() == 3 * LARGE + 4
    assert x.flags.writeable


@pytest.mark.client
@all_sizes
async def test_an_array_with_a_new_axis_can_be_written_by_jobs_in_a_row(scheduler, n):
    x = ramp(n)[None]
    await asyncio.gather(*(scheduler.submit(inc, x, n, threads=n) for _ in range(3)))
    same(x[0], ramp(n) + 3)


@pytest.mark.client
async def test_the_mark_is_removed_after_a_refusal(scheduler):
    x = ramp(LARGE)
    for arguments, shape in [
        ((x, ramp(LARGE), "many"), {"threads": 1}),
        ((x, np.zeros(LARGE), LARGE), {"threads": 1}),
        ((x, ramp(LARGE)), {"threads": 1}),
        ((x, read(3), 1), {"threads": 1}),
        ((x, ramp(LARGE), LARGE), {"block": 2048}),
    ]:
        with pytest.raises(ArgumentError):
            await scheduler.submit(twice, *arguments, **shape)
        assert x.flags.writeable
    with pytest.raises(ArgumentError):
        doubled(scheduler, x, timeout=-1)
    assert x.flags.writeable


@pytest.mark.client
async def test_the_mark_is_removed_after_a_compile_error_and_in_the_jobs_that_it_fails(scheduler):
    x, y = ramp(LARGE), ramp(LARGE)
    broken = scheduler.submit(Kernel("__global__ void broken(float* x) { nonsense; }"), x, threads=1)
    dependent = scheduler.submit(twice, x, y, LARGE, threads=LARGE)
    errors = await asyncio.gather(broken, dependent, return_exceptions=True)
    assert list(map(type, errors)) == [CompileError, DependencyError]
    assert x.flags.writeable
    assert y.flags.writeable
    same(y, ramp(LARGE))


@pytest.mark.client
@pytest.mark.parametrize("turns", [0, 1, 3, 10])
async def test_the_mark_is_removed_after_a_cancel_at_any_moment(scheduler, turns):
    x = ramp(LARGE)
    job = scheduler.submit(inc, x, LARGE, threads=LARGE)
    for _ in range(turns):
        await asyncio.sleep(0)
    job.cancel()
    await job.settled()
    assert x.flags.writeable
    same(x, ramp(LARGE) + x[0])


async def test_the_mark_outlasts_the_cancel_of_a_running_job(scheduler):
    x = ramp(LARGE)
    async with held(scheduler, x) as job:
        job.cancel()
        await asyncio.sleep(0)
        assert not x.flags.writeable
    assert x.flags.writeable
    assert x[0] == 1


async def test_the_mark_is_removed_when_the_scheduler_is_left_by_an_error():
    x, jobs = ramp(LARGE), []

    async def program():
        async with Scheduler() as scheduler:
            jobs.append(doubled(scheduler, x, after=asyncio.Future()))
            raise KeyError

    with pytest.raises(KeyError):
        await program()
    assert isinstance(jobs[0].exception(), ClosedError)
    assert x.flags.writeable


@pytest.mark.client
@all_sizes
async def test_an_input_may_be_dropped_right_after_submit(scheduler, n):
    jobs = [doubled(scheduler, np.full(n, value, "float32")) for value in range(20)]
    for value, job in enumerate(jobs):
        same(await job, np.full(n, 2 * value, "float32"))


@pytest.mark.client
@all_sizes
async def test_a_job_that_has_ended_keeps_no_array_alive(scheduler, n):
    x = ramp(n)
    alive, job = weakref.ref(x), scheduler.submit(inc, x, n, threads=n)
    await job
    del x
    await scheduler.barrier()
    if alive() is not None:
        gc.collect()
    assert alive() is None
    assert job.state == "done"


@pytest.mark.client
async def test_lists_and_arrays_in_a_tuple_are_taken_as_they_are(scheduler):
    rows = [1], np.ones(1, "float32")
    job = scheduler.submit(twice, rows, out(2, "float32"), 2, threads=2)
    rows[0][0] = rows[1][0] = 9
    assert (await job).tolist() == [2, 2]


async def test_a_tensor_in_a_list_is_taken_as_it_is(scheduler):
    row = pytest.importorskip("torch").ones(2)
    job = scheduler.submit(twice, [row], out(2, "float32"), 2, threads=2)
    row += 4
    assert (await job).tolist() == [2, 2]


@pytest.mark.client
async def test_an_array_that_is_passed_by_value_is_only_read(scheduler):
    n = np.array(4, "int32")
    bad, good = (scheduler.submit(twice, x, out(4, "float32"), n, threads=4) for x in (np.zeros(4), ramp(4)))
    n[...] = 0
    same(await good, 2 * ramp(4))
    with pytest.raises(ArgumentError, match="float64"):
        await bad
