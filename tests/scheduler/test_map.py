"""`map` and `imap`."""

import asyncio
import contextlib
import itertools
import threading

import numpy as np
import pytest
from argument_samples import LARGE, all_sizes, both_paths, ramp, same

from aiogpu import ArgumentError, ClosedError, DataLostError, DependencyError, Scheduler, each, out, read, write
from costs import SHORT, fix_cost
from support import held, inc, saxpy, twice


@pytest.fixture(params=["map", "imap"])
def run(scheduler, request):
    async def listed(*args, **options):
        return [result async for result in scheduler.imap(*args, **options)]

    return scheduler.map if request.param == "map" else listed


@both_paths
async def compiled(scheduler, request):
    if request.param:
        await asyncio.gather(*map(scheduler.compile, (inc, twice, saxpy)))


async def slowly(items):
    for item in items:
        await asyncio.sleep(0)
        yield item


async def values(datas):
    return np.stack(await asyncio.gather(*(data.get() for data in datas)))


async def turns(count=100):
    for _ in range(count):
        await asyncio.sleep(0)


async def warm_data(scheduler, count):
    """On the device, with `inc` and `saxpy` known as short: the state in which a map takes its fastest path."""
    datas, x = [scheduler.zeros(4, "float32") for _ in range(count)], await scheduler.upload(ramp(4))
    if is_local := isinstance(scheduler, Scheduler):
        await fix_cost(scheduler, SHORT, inc, saxpy)
    for _ in range(1 if is_local else 3):  # A server has to measure them.
        await scheduler.map(inc, each(datas), 0, threads=4)
        await scheduler.map(saxpy, 0, x, each(datas), 4, threads=4)
    return datas, x


@pytest.mark.client
@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("kind", [list, tuple, np.asarray, iter, slowly])
async def test_results_come_in_the_order_of_the_items(run, kind):
    rows = ramp(1200).reshape(300, 4)
    same(np.stack(await run(twice, each(kind(rows)), out(4, "float32"), 4, threads=4)), 2 * rows)


@pytest.mark.client
@pytest.mark.parametrize("kind", [list, iter, slowly])
async def test_no_items(run, kind):
    assert await run(inc, each(kind([])), 4, threads=4) == []


@pytest.mark.client
@all_sizes
@pytest.mark.usefixtures("compiled")
async def test_rows_and_columns_are_written_in_place(run, n):
    x = np.zeros((6, n), "float32")
    assert await run(saxpy, each(ramp(6)), ramp(n), each(x), n, threads=n) == [None] * 6
    await run(inc, each(x[:, :5].T), 6, threads=6)
    same(x, np.outer(ramp(6), ramp(n)) + (ramp(n) < 5))
    assert x.flags.writeable


@pytest.mark.client
async def test_arguments_of_every_kind_may_vary_together(run):
    sizes = [3, LARGE, 0, 7]
    results = await run(
        twice, each(map(ramp, sizes)), each([out(n, "float32") for n in sizes]), each(slowly(sizes)), threads=LARGE
    )
    for n, result in zip(sizes, results, strict=True):
        same(result, 2 * ramp(n))


@pytest.mark.parametrize("device", [None, "host"])
async def test_a_function_with_wrapped_items(run, device):
    def copy(x, y, tag):
        y[...] = x
        return tag

    x, y, z = ramp(40).reshape(10, 4), np.zeros((10, 4), "float32"), np.zeros((10, 4), "float32")
    assert await run(copy, read(each(x)), write(each(y)), each("abcdefghij"), device=device) == list("abcdefghij")
    await run(copy, each(map(read, x)), each(map(write, z)), None, device=device)
    same(y, x)
    same(z, x)


async def test_results_keep_their_order_when_jobs_end_out_of_it(run):
    last_ran = threading.Event()

    def work(n):
        return n, last_ran.set() if n == 2 else last_ran.wait(10)

    assert await run(work, each(range(3)), device="host") == [(0, True), (1, True), (2, None)]


@pytest.mark.client
async def test_a_generator_may_reuse_a_small_buffer(run):
    def frames():
        frame = np.empty(4, "float32")
        for n in range(50):
            frame[:] = n
            yield frame

    assert [y[0] for y in await run(twice, each(frames()), out(4, "float32"), 4, threads=4)] == list(range(0, 100, 2))


@pytest.mark.client
@pytest.mark.usefixtures("compiled")
async def test_return_exceptions_puts_each_error_in_its_place(run):
    items = [ramp(4), np.zeros(4), ramp(4), "text", ramp(4)]
    results = await run(twice, each(items), out(4, "float32"), 4, threads=4, return_exceptions=True)
    assert list(map(type, results)) == [np.ndarray, ArgumentError, np.ndarray, ArgumentError, np.ndarray]
    same(np.stack(results[::2]), np.tile(2 * ramp(4), (3, 1)))


async def test_the_first_error_is_raised_once_the_arrays_are_given_back(scheduler, run):
    items = [ramp(LARGE), np.zeros(4), "text", *(ramp(LARGE) for _ in range(20))]
    with pytest.raises(ArgumentError, match="float64"):
        await run(inc, each(items), LARGE, threads=LARGE)
    assert all(x.flags.writeable for x in items[3:])
    assert scheduler.stats()["jobs"]["pending"] == 0


async def test_imap_yields_what_came_before_an_error(scheduler):
    results = scheduler.imap(lambda n: 6 // n, each([1, 2, 0, 3]))
    assert [await anext(results), await anext(results)] == [6, 3]
    with pytest.raises(ZeroDivisionError):
        await anext(results)


@pytest.mark.parametrize("kind", [iter, slowly])
@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_an_error_of_the_iterable_is_raised(run, kind, return_exceptions):
    items = kind(6 // n for n in [1, 2, 0])
    with pytest.raises(ZeroDivisionError):
        await run(abs, each(items), return_exceptions=return_exceptions)


@pytest.mark.client
async def test_known_lengths_that_differ_are_refused_before_any_job(run):
    x = np.zeros((3, 4), "float32")
    with pytest.raises(ArgumentError, match="differ in length: 3, 2"):
        await run(inc, each(x), each([4, 4]), threads=4)
    assert not x.any()


@pytest.mark.parametrize("kind", [iter, slowly])
@pytest.mark.parametrize(("length", "shorter"), [(2, 1), (4, 0)])
async def test_lengths_that_turn_out_to_differ_are_refused(run, kind, length, shorter):
    with pytest.raises(ArgumentError, match=f"differ in length: argument {shorter}"):
        await run(max, each(range(3)), each(kind(range(length))))


@pytest.mark.client
async def test_bad_calls(run):
    with pytest.raises(ArgumentError, match=r"need each\(\)"):
        await run(inc, ramp(4), 4, threads=4)
    with pytest.raises(ArgumentError, match="needs threads="):
        await run(inc, each([ramp(4)]), 4)
    with pytest.raises(TypeError, match="'thread'"):
        await run(inc, each([ramp(4)]), 4, thread=4)
    with pytest.raises(ArgumentError, match="2048 threads a block"):
        await run(inc, each([ramp(4)]), 4, block=2048)


@pytest.mark.client
@pytest.mark.parametrize("items", [3, None, np.array(3)], ids=repr)
def test_each_takes_only_what_can_be_iterated(items):
    with pytest.raises(ArgumentError, match="iterable"):
        each(items)


async def test_after_holds_every_job(run):
    gate, ran = asyncio.Future(), []
    mapping = asyncio.create_task(run(ran.append, each(range(5)), after=gate, device="host"))
    await turns()
    assert not ran
    gate.set_result(None)
    await mapping
    assert sorted(ran) == list(range(5))


@pytest.mark.client
async def test_imap_reads_only_so_far_ahead(scheduler):
    taken = itertools.count()
    async with contextlib.aclosing(scheduler.imap(twice, each([n] for n in taken), out(1, "f4"), 1, threads=1)) as ys:
        for n in range(1500):
            assert await anext(ys) == 2 * n
        for _ in range(5):
            await scheduler.barrier()
            await turns()
    assert next(taken) < 1500 + 1000


@pytest.mark.client
async def test_imap_reads_fewer_large_items_ahead(scheduler):
    taken, gate = itertools.count(), asyncio.Future()
    frames = (np.broadcast_to(np.float32(n), 8 << 20) for n in taken)
    first = asyncio.ensure_future(anext(scheduler.imap(twice, each(frames), ramp(1), 1, threads=1, after=gate)))
    await turns()
    assert 1 < next(taken) < 32
    first.cancel()
    await asyncio.wait([first])


@pytest.mark.client
async def test_imap_yields_a_result_while_its_source_waits_for_it(scheduler):
    answers = asyncio.Queue()

    async def questions():
        x = np.ones(1, "float32")
        for _ in range(5):
            yield x
            x = await answers.get()

    async for y in scheduler.imap(twice, each(questions()), out(1, "float32"), 1, threads=1):
        answers.put_nowait(y)
    assert y == 32


@pytest.mark.client
async def test_leaving_imap_early_cancels_the_jobs_that_have_not_started(scheduler):
    gate, x = asyncio.Future(), ramp(LARGE)
    blocker = scheduler.submit(inc, x, 0, threads=1, after=gate)
    async with contextlib.aclosing(scheduler.imap(inc, each([ramp(LARGE), *[x] * 20]), LARGE, threads=LARGE)) as ys:
        assert await anext(ys) is None
    gate.set_result(None)
    await asyncio.gather(blocker, scheduler.barrier())
    same(x, ramp(LARGE))
    assert x.flags.writeable


async def test_a_bare_break_stops_an_endless_imap(scheduler):
    async for n in scheduler.imap(abs, each(itertools.count()), device="host"):
        if n == 3:
            break
    await turns()
    await scheduler.barrier()
    assert scheduler.stats()["jobs"]["pending"] == 0


async def test_a_cancelled_map_runs_no_more_jobs(scheduler, run):
    await scheduler.compile(inc)
    x = scheduler.zeros(1, "float32")
    async with held(scheduler, x):
        # A job with a timeout waits for its producer on the host, where it can still be cancelled.
        mapping = asyncio.create_task(run(inc, x, each(itertools.repeat(1)), threads=1, timeout=60))
        await turns()
        mapping.cancel()
        with pytest.raises(asyncio.CancelledError):
            await mapping
    await scheduler.barrier()
    assert await x.get() == 1


async def test_a_close_ends_a_map_with_an_error(scheduler, run):
    mapping = asyncio.create_task(run(abs, each(slowly(itertools.count())), device="host"))
    await turns(10)
    await scheduler.aclose()
    with pytest.raises(ClosedError):
        await mapping


@pytest.mark.parametrize("max_pending", [1, 100])
async def test_map_waits_for_room_under_max_pending(max_pending):
    async with Scheduler(max_pending=max_pending) as scheduler:
        datas, _ = await warm_data(scheduler, 130)
        pending = []

        def watched():
            for data in datas:
                pending.append(scheduler.stats()["jobs"]["pending"])
                yield data

        await scheduler.map(inc, each(watched()), 4, threads=4)
        assert max(pending) <= max_pending
        assert (await values(datas) == 1).all()


async def test_thousands_of_data_items_share_launches(scheduler, run):
    datas, x = await warm_data(scheduler, 3000)
    before = scheduler.stats()
    assert await run(saxpy, each(range(3000)), x, each(datas), 4, threads=4) == [None] * 3000
    await run(inc, each(datas), each(np.arange(3000) % 5), threads=4)
    after = scheduler.stats()
    same(await values(datas), np.outer(ramp(3000), ramp(4)) + (ramp(4) < ramp(3000)[:, None] % 5))
    assert after["jobs"]["done"] - before["jobs"]["done"] == 6000
    assert after["launches"] - before["launches"] < 3000


@pytest.mark.client
async def test_repeated_data_is_updated_once_for_each_time(scheduler, run):
    datas, x = await warm_data(scheduler, 100)
    await run(inc, each(datas * 3), 4, threads=4)
    await run(saxpy, each([1] * 200), x, datas[0], 4, threads=4)
    expected = np.full((100, 4), 3, "float32")
    expected[0] += 200 * ramp(4)
    same(await values(datas), expected)


@pytest.mark.client
async def test_an_item_may_read_what_the_one_before_wrote(scheduler, run):
    datas, x = await warm_data(scheduler, 300)
    await run(saxpy, 1, each([x, *datas[:-1]]), each(datas), 4, threads=4)
    same(await values(datas), np.tile(ramp(4), (300, 1)))


@pytest.mark.client
async def test_a_map_over_data_keeps_its_place_among_other_jobs(scheduler, run):
    datas, x = await warm_data(scheduler, 300)
    gate = asyncio.Future()
    scheduler.submit(saxpy, 1, x, datas[290], 4, threads=4, after=gate)
    reader = scheduler.submit(twice, datas[7], out(4, "float32"), 4, threads=4, after=gate)
    mapping = asyncio.create_task(run(saxpy, 1, x, each(datas), 4, threads=4))
    await turns()
    gate.set_result(None)
    await mapping
    assert not (await reader).any()
    same(await values(datas), np.outer(1 + (ramp(300) == 290), ramp(4)).astype("float32"))


@pytest.mark.client
async def test_a_bad_item_among_data_fails_alone(scheduler, run):
    datas, _ = await warm_data(scheduler, 600)
    datas[5].free()
    items, counts = [*datas, scheduler.zeros(4), datas[300]], [4] * 602
    counts[300] = 0.5
    results = await run(inc, each(items), each(counts), threads=4, return_exceptions=True)
    errors = {n: type(result) for n, result in enumerate(results) if result is not None}
    assert errors.pop(601, DependencyError) is DependencyError  # if it was queued before the failure
    assert errors == {5: DataLostError, 300: ArgumentError, 600: ArgumentError}
    assert (await values(datas[:5] + datas[6:300] + datas[301:]) == 1).all()


async def test_a_scalar_that_an_earlier_job_writes_is_read_after_it(scheduler, run):
    datas, _ = await warm_data(scheduler, 100)
    n, gate = np.zeros((), "int32"), asyncio.Future()
    scheduler.submit(lambda n: n.fill(4), n, device="host", after=gate)
    asyncio.get_running_loop().call_later(0.05, gate.set_result, None)
    await run(inc, each(datas), n, threads=4)
    same(await values(datas), np.ones((100, 4), "float32"))
