"""`Data`: an array that lives wherever it is needed."""

import asyncio

import numpy as np
import pytest
from argument_samples import EDGE, LARGE, add, all_sizes, frozen, ramp, same

from aiogpu import ArgumentError, ClosedError, DataLostError, DependencyError, OutOfMemoryError, Scheduler, out
from support import DEVICE, held, inc, twice


async def on_device(scheduler, array):
    data = await scheduler.upload(array)
    await scheduler.submit(inc, data, 0, threads=1)
    return data


@pytest.mark.client
@pytest.mark.parametrize("n", [0, 1, EDGE, EDGE + 1, 2_500_001])
async def test_upload_run_and_get(scheduler, n):
    data = await scheduler.upload(ramp(n))
    assert (data.shape, data.dtype, data.size, data.ndim, data.nbytes) == ((n,), "float32", n, 1, 4 * n)
    same(await data.get(), ramp(n))
    await scheduler.submit(inc, data, n, threads=n)
    same(await data.get(), ramp(n) + 1)


@pytest.mark.client
@pytest.mark.parametrize("n", [8, 4 * LARGE], ids=["small", "large"])
async def test_any_plain_dtype_survives_the_device(scheduler, n):
    for dtype in ("bool", "uint8", ">i4", "float16", "bfloat16", "complex128", "datetime64[s]", "S3", "i1,f8"):
        x = (np.arange(n) % 100).astype(dtype)
        data = await scheduler.upload(x)
        await scheduler.submit(inc, None, 0, threads=1, uses=data)
        result = await data.get()
        assert (result.dtype, result.tobytes()) == (x.dtype, x.tobytes())


@pytest.mark.client
@all_sizes
async def test_a_view_is_uploaded_in_c_order(scheduler, n):
    x = ramp(2 * n).reshape(4, -1)
    for view in (x.T, x[::-1, ::2], np.broadcast_to(x[0], x.shape), x[1, 1, ...]):
        data = await scheduler.upload(view)
        same(await scheduler.submit(twice, data, out(view.shape, "float32"), view.size, threads=view.size), 2 * view)


@pytest.mark.client
async def test_lists_and_numbers_can_be_uploaded(scheduler):
    for value in ([[1, 2], [3, 4]], [0.5], 3, np.float32(2), []):
        same(await (await scheduler.upload(value)).get(), np.array(value))


@pytest.mark.client
@all_sizes
async def test_data_shares_nothing_with_the_arrays_that_go_in_and_come_out(scheduler, n):
    x = ramp(n)
    data = await scheduler.upload(x)
    x[:] = -1
    results = [await data.get() for _ in range(4)]
    for k, result in enumerate(results):
        result += k
    for k, result in enumerate(results):
        same(result, ramp(n) + k)
    await data.set(x)
    x[:] = -2
    same(await data.get(), np.full(n, -1, "float32"))


@pytest.mark.client
async def test_upload_and_set_borrow_as_submit_does(scheduler):
    small, large = ramp(4), ramp(LARGE)
    uploads = asyncio.gather(scheduler.upload(small), scheduler.upload(large))
    small[:] = 7
    assert not large.flags.writeable
    data, _ = await uploads
    assert large.flags.writeable
    same(await data.get(), ramp(4))
    setting = data.set(small)
    small[:] = 8
    await setting
    assert (await data.get() == 7).all()


@pytest.mark.client
@all_sizes
async def test_zeros_are_zeros_in_memory_that_was_used(scheduler, n):
    for _ in range(3):
        data = scheduler.zeros(n, "float32")
        same(await data.get(), np.zeros(n, "float32"))
        await scheduler.submit(inc, data, n - 1, threads=n)
        same(await data.get(), (ramp(n) < n - 1).astype("float32"))
        data.free()


@pytest.mark.client
async def test_the_shape_and_dtype_of_zeros(scheduler):
    same(await scheduler.zeros((2, 3)).get(), np.zeros((2, 3)))
    same(await scheduler.zeros((), int).get(), np.zeros((), int))
    same(await scheduler.zeros([np.int8(2), 0], np.uint8).get(), np.zeros((2, 0), "uint8"))


async def test_what_cannot_become_data_is_refused(scheduler):
    for value in ("text", None, [[1], [2, 3]], np.array([None]), {}, scheduler.zeros(1)):
        with pytest.raises(ArgumentError, match="array"):
            await scheduler.upload(value)
    for make in (scheduler.zeros, scheduler.pinned):
        for shape, dtype, cause in [(-1, "f4", "at least 0"), (2.5, "f4", "integer"), (2, "floaty", "not a dtype")]:
            with pytest.raises(ArgumentError, match=cause):
                make(shape, dtype)
        with pytest.raises(OutOfMemoryError, match="bytes"):
            make(1 << 50)


@pytest.mark.client
@all_sizes
async def test_set_replaces_the_value_wherever_it_is(scheduler, n):
    for data in (scheduler.zeros(n, "float32"), await scheduler.upload(ramp(n)), await on_device(scheduler, ramp(n))):
        await data.set(frozen(ramp(2 * n))[::2])
        same(await scheduler.submit(twice, data, out(n, "float32"), n, threads=n), 4 * ramp(n))
        await data.set([1] * n)
        same(await data.get(), np.ones(n, "float32"))


@pytest.mark.client
async def test_a_set_that_does_not_fit_changes_nothing(scheduler):
    data = await scheduler.upload(np.int32([1, 2]))
    for value, cause in [
        (np.zeros(2), "int32.*got one of float64"),
        (np.zeros(3, "int32"), r"\(2,\).*\(3,\)"),
        (np.zeros((1, 2), "int32"), r"\(2,\).*\(1, 2\)"),
        ([1, 2.5], "2.5"),
        ([1, 2**31], "2147483648"),
        (scheduler.zeros(2, "int32"), r"get\(\)"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            await data.set(value)
    same(await data.get(), np.int32([1, 2]))


@all_sizes
async def test_get_into_an_array_is_ordered_with_its_jobs(scheduler, n):
    data = await on_device(scheduler, ramp(n))
    for target in (np.zeros(n, "float32"), np.zeros(2 * n, "float32")[::2], scheduler.pinned(n, "float32")):
        _, result, _ = await asyncio.gather(
            scheduler.submit(inc, target, n, threads=n), data.get(target), scheduler.submit(inc, target, n, threads=n)
        )
        assert result is target
        same(target, ramp(n) + 1)
        assert target.flags.writeable
    for target in (np.zeros(n), ramp(n + 1), frozen(ramp(n)), [0] * n):
        with pytest.raises(ArgumentError, match="out must be"):
            await data.get(target)


@pytest.mark.client
@all_sizes
async def test_each_call_takes_its_place_when_it_is_made(scheduler, n):
    data, steps = scheduler.zeros(n, "float32"), []
    for k in range(5):
        steps += [data.set(ramp(n) + k), data.get(), scheduler.submit(inc, data, n, threads=n), data.get()]
    results = [await step for step in reversed(steps)][::-1]
    for k in range(5):
        same(results[4 * k + 1], ramp(n) + k)
        same(results[4 * k + 3], ramp(n) + k + 1)


@pytest.mark.client
@all_sizes
async def test_upload_and_set_follow_a_pending_writer_of_their_array(scheduler, n):
    x, other = ramp(n), scheduler.zeros(n, "float32")
    _, data, *_ = await asyncio.gather(
        scheduler.submit(inc, x, n, threads=n),
        scheduler.upload(x),
        scheduler.submit(inc, x, n, threads=n),
        other.set(x),
        scheduler.submit(inc, x, n, threads=n),
    )
    same(await data.get(), ramp(n) + 1)
    same(await other.get(), ramp(n) + 2)


@all_sizes
async def test_get_waits_for_its_own_writer_only(scheduler, n):
    busy, idle = await on_device(scheduler, ramp(n)), await on_device(scheduler, ramp(n))
    async with held(scheduler, busy):
        getting = asyncio.ensure_future(busy.get())
        same(await idle.get(), ramp(n))
        assert not getting.done()
    assert (await getting)[0] == 1


@pytest.mark.client
@all_sizes
async def test_one_data_may_be_several_arguments(scheduler, n):
    data = await scheduler.upload(ramp(n))
    for _ in range(3):
        await scheduler.submit(add, data, data, data, n, threads=n)
    same(await data.get(), 8 * ramp(n))


@pytest.mark.client
async def test_a_get_behind_a_failed_writer_fails_and_a_set_mends_the_data(scheduler):
    data = await scheduler.upload(ramp(4))
    outcomes = await asyncio.gather(
        scheduler.submit(inc, data, "four", threads=4),
        data.get(),
        data.set([5, 6, 7, 8]),
        data.get(),
        return_exceptions=True,
    )
    assert list(map(type, outcomes[:2])) == [ArgumentError, DependencyError]
    same(outcomes[3], ramp(4) + 5)


@all_sizes
async def test_a_cancelled_get_harms_nothing(scheduler, n):
    data = await on_device(scheduler, ramp(n))
    async with held(scheduler, data):
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(data.get(), 0.001)
        job = scheduler.submit(inc, data, n, threads=n)
    await job
    assert (await data.get())[:2].tolist() == [2, 2]


@all_sizes
async def test_free_waits_for_earlier_jobs_and_gives_the_memory_back(scheduler, n):
    data = await on_device(scheduler, ramp(n))
    assert scheduler.devices[0].memory_used >= 4 * n
    await scheduler.compile(twice)
    async with held(scheduler, data):
        pending = asyncio.gather(scheduler.submit(twice, data, out(n, "float32"), n, threads=n), data.get())
        data.free()
        other = await on_device(scheduler, np.full(n, -1, "float32"))
    doubled, value = await pending
    same(value, np.maximum(ramp(n), 1))
    same(doubled, 2 * value)
    other.free()
    await scheduler.barrier()
    assert scheduler.devices[0].memory_used == 0


@all_sizes
async def test_to_drop_data_frees_it(scheduler, n):
    data = await on_device(scheduler, ramp(n))
    job = scheduler.submit(twice, data, out(n, "float32"), n, threads=n)
    del data
    same(await job, 2 * ramp(n))
    await scheduler.barrier()
    assert scheduler.devices[0].memory_used == 0


async def test_use_after_free(scheduler):
    data = await on_device(scheduler, ramp(4))
    data.free()
    data.free()
    for use in (
        data.get,
        lambda: data.set(ramp(4)),
        lambda: scheduler.submit(inc, data, 4, threads=4),
        lambda: scheduler.submit(twice, data, ramp(4), 4, threads=4),
        lambda: scheduler.submit(inc, ramp(4), 4, threads=4, uses=data),
        lambda: scheduler.submit(len, data),
        lambda: scheduler.submit(len, data, device="host"),
    ):
        with pytest.raises(DataLostError, match=r"after free\(\)"):
            await use()


async def test_data_of_another_scheduler_is_refused_and_is_lost_when_that_closes(scheduler):
    await scheduler.compile(inc)
    async with Scheduler() as other:
        data = await on_device(other, ramp(4))
        with pytest.raises(ArgumentError, match="another scheduler"):
            await scheduler.submit(inc, data, 4, threads=4)
    with pytest.raises(DataLostError, match="closed"):
        await scheduler.submit(inc, data, 4, threads=4)


async def test_use_after_close(scheduler):
    data = await on_device(scheduler, ramp(LARGE))
    results = [await data.get() for _ in range(3)]
    last = asyncio.ensure_future(data.get())
    await scheduler.aclose()
    for result in (*results, await last):
        same(result, ramp(LARGE))
    for use in (data.get, lambda: data.set(ramp(LARGE)), lambda: scheduler.upload([1]), lambda: scheduler.zeros(1)):
        with pytest.raises(ClosedError, match="closed"):
            await use()
    data.free()


async def test_pinned_copies_of_data_on_a_device_keep_their_order(scheduler):
    source, first, second = (scheduler.pinned(LARGE, "float32") for _ in range(3))
    source[:], data = ramp(LARGE), scheduler.zeros(LARGE, "float32")
    for _ in range(2):  # The second time, the data is on the device and the arrays are pinned.
        before = dict(scheduler.stats()["bytes_moved"])
        calls = data.set(source), data.get(out=first), scheduler.submit(inc, data, LARGE, threads=LARGE)
        assert await asyncio.gather(calls[0], calls[2]) == [None, None]
        assert await calls[1] is first
        assert await data.get(out=second) is second
        same(first, source)
        same(second, source + 1)
        source += 5
    moved = {link: nbytes - before[link] for link, nbytes in scheduler.stats()["bytes_moved"].items()}
    assert moved == {"host->0": source.nbytes, "0->host": 2 * source.nbytes}


async def test_a_job_does_not_follow_a_copy_of_shared_data_into_its_stream(scheduler):
    data, source = await on_device(scheduler, ramp(LARGE)), scheduler.pinned(LARGE, "float32")
    shared = (np if DEVICE == "cpu" else pytest.importorskip("cupy")).from_dlpack(data)
    for value in range(3):
        source[:] = value
        _, result = await asyncio.gather(
            data.set(source), scheduler.submit(twice, data, out(4, "float32"), 4, threads=4)
        )
        assert result.tolist() == [2 * value] * 4
    assert shared[0] == 2


@pytest.mark.client
async def test_a_list_of_large_floats_is_uploaded_as_floats(scheduler):
    values = [1, 6.02e23, -np.inf]
    same(await (await scheduler.upload(values)).get(), np.array(values))
