"""A lone call's medium arrays are copied in its own stream, and zeros that a job writes are filled there."""

import asyncio

import numpy as np
import pytest
from scheduler_kit import (
    MEDIUM,
    SMALL,
    a_moment,
    add_one,
    all_held,
    dirty_pool,
    double,
    eventually,
    ones,
    ramp,
    soon,
    warm,
    warm_pools,
)

from aiogpu import ArgumentError, Graph, Kernel, Scheduler, out
from aiogpu.device import staged_copies, stream_copies, transfers
from costs import LONG, fix_cost
from support import DEVICE, held, inc, latch, saxpy, twice

SIZES = [65_537, 333_333, 1 << 20]  # in elements: just over small, several pieces with a rest, and the largest


def pinned_bytes(scheduler):
    return scheduler.stats()["pinned"]["used"]


@pytest.fixture
def sent(monkeypatch):
    """The sizes of the arrays that are copied with no turn of the loop."""
    sizes, stage_and_upload = [], transfers.stage_and_upload

    def record(*arguments):
        sizes.append(len(arguments[-1]))
        stage_and_upload(*arguments)

    for module in (transfers, stream_copies, staged_copies):
        monkeypatch.setattr(module, "stage_and_upload", record)
    return sizes


@pytest.mark.parametrize("size", SIZES)
async def test_results_stay_intact_while_later_jobs_run(scheduler, sent, size):
    await warm_pools(scheduler, size, count=5)
    sent.clear()
    results = [await double(scheduler, ramp(size) + number) for number in range(4)]
    assert sent == [4 * size] * 4
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result, 2 * (ramp(size) + number))


async def test_a_size_that_recurs_takes_this_path_and_gives_its_memory_back(scheduler, sent):
    await warm(scheduler)
    before = pinned_bytes(scheduler)
    async with asyncio.timeout(20):
        while not sent:
            assert (await double(scheduler, ones(MEDIUM)) == 2).all()
    await eventually(lambda: pinned_bytes(scheduler) == before)


@pytest.mark.parametrize("size", SIZES)
async def test_an_array_is_written_in_place(scheduler, sent, size):
    await warm_pools(scheduler, size)
    sent.clear()
    x, y = ramp(size), ones(size)
    await scheduler.submit(saxpy, 2, x, y, size, threads=size)
    assert sent == [4 * size] * 2
    np.testing.assert_array_equal(y, 2 * ramp(size) + 1)
    np.testing.assert_array_equal(x, ramp(size))


async def test_what_a_job_does_not_write_of_its_result_is_zeros(scheduler, sent):
    await warm_pools(scheduler, MEDIUM)
    await double(scheduler, ones(MEDIUM))
    sent.clear()
    result = await scheduler.submit(twice, ones(MEDIUM), out(MEDIUM, "float32"), 1, threads=1)
    assert sent == [4 * MEDIUM]
    assert result.tolist() == [2] + [0] * (MEDIUM - 1)


async def test_small_arrays_and_data_go_with_medium_arrays(scheduler, sent):
    await warm_pools(scheduler, MEDIUM)
    data = await scheduler.upload(ones(SMALL))
    sent.clear()
    for y in (ones(SMALL), data):
        await scheduler.submit(saxpy, 3, ramp(MEDIUM), y, SMALL, threads=SMALL)
        np.testing.assert_array_equal(await y.get() if y is data else y, 3 * ramp(SMALL) + 1)
    assert sent == [4 * MEDIUM] * 2


@pytest.mark.parametrize("work", [double, add_one])
async def test_an_input_that_is_refilled_fails_its_job(scheduler, work):
    await warm_pools(scheduler, MEDIUM)
    before, base = pinned_bytes(scheduler), ones(MEDIUM)
    alias = base[:]
    await fix_cost(scheduler, LONG, twice)  # A short job would be sent at `submit`.
    job = work(scheduler, base[:])
    alias[:] = 5
    with pytest.raises(ArgumentError):
        await job
    assert (base == 5).all()
    await eventually(lambda: pinned_bytes(scheduler) == before)


async def test_a_job_beside_others_uses_the_transfer_streams(scheduler, sent):
    await warm_pools(scheduler, MEDIUM)
    async with held(scheduler):
        sent.clear()
        assert (await soon(double(scheduler, ones(MEDIUM))) == 2).all()
    assert not sent


async def test_a_job_evicts_data_to_make_room_for_its_copies():
    async with Scheduler([DEVICE], memory_limit=6_900_000) as scheduler:
        await warm_pools(scheduler, size := 530_000)
        others = [await scheduler.upload(ones(size) * number) for number in range(3)]
        for data in others:
            await add_one(scheduler, data)
        np.testing.assert_array_equal(await soon(double(scheduler, ramp(size))), 2 * ramp(size))
        assert [set(await data.get()) for data in others] == [{1}, {2}, {3}]


@pytest.mark.parametrize("size", SIZES)
async def test_a_replay_takes_each_input(scheduler, sent, size):
    graph = Graph()
    x, y = graph.input("x", size, "float32"), graph.output("y", size, "float32")
    graph.add(twice, x, y, size, threads=size)
    await scheduler.replay(graph, x=ones(size))
    await warm_pools(scheduler, size, count=4)
    sent.clear()
    results = [(await scheduler.replay(graph, x=ramp(size) + number))["y"] for number in range(3)]
    assert sent == [4 * size] * 3
    for number, result in enumerate(results):
        np.testing.assert_array_equal(result, 2 * (ramp(size) + number))


@pytest.mark.parametrize("size", SIZES)
async def test_upload_set_and_get(scheduler, sent, size):
    await warm_pools(scheduler, size)
    sent.clear()
    data = await scheduler.upload(ramp(size))
    first = await data.get()
    await data.set(-ramp(size))
    await add_one(scheduler, data)
    assert sent == [4 * size] * 2
    np.testing.assert_array_equal(await data.get(), 1 - ramp(size))
    np.testing.assert_array_equal(first, ramp(size))


async def test_a_view_is_set_and_got_at_its_own_offset(scheduler, sent):
    await warm_pools(scheduler, MEDIUM)
    data = await scheduler.upload(ones((3, MEDIUM)))
    await add_one(scheduler, data)
    sent.clear()
    await data[1].set(ramp(MEDIUM))
    assert sent == [4 * MEDIUM]
    np.testing.assert_array_equal(await data[1].get(), ramp(MEDIUM))
    np.testing.assert_array_equal(await data.get(), [2 * ones(MEDIUM), ramp(MEDIUM), 2 * ones(MEDIUM)])


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
@pytest.mark.parametrize("count", [1, 200])
async def test_new_data_is_zeros_where_its_first_job_does_not_write(scheduler, size, count):
    await dirty_pool(scheduler, size)
    blanks = [scheduler.zeros(size, "float32") for _ in range(count)]
    await asyncio.gather(*(scheduler.submit(inc, each, 1, threads=1) for each in blanks))
    for each in blanks:
        assert (await each.get()).tolist().count(0) == size - 1


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
@pytest.mark.parametrize("reader", ["get", "kernel", "view", "function"])
async def test_new_data_stays_zeros_if_its_first_job_is_cancelled(scheduler, size, reader):
    await warm(scheduler)
    await fix_cost(scheduler, LONG, inc)  # Such a job takes its memory before it waits for a stream.
    await dirty_pool(scheduler, size)
    blank = scheduler.zeros(size, "float32")
    async with all_held(scheduler):
        job = add_one(scheduler, blank)
        await eventually(lambda: blank.state.copies)
        assert job.cancel()
    read = {
        "get": blank.get,
        "kernel": lambda: double(scheduler, blank),
        "view": lambda: double(scheduler, blank[1:]),
        "function": lambda: scheduler.submit(lambda x: np.array(x.tolist()), blank),
    }
    assert not (await read[reader]()).any()


async def test_a_burst_of_copies_pins_no_block_for_each(scheduler):
    values, arrays = ones(size := 1 << 19), [scheduler.zeros(size, "float32") for _ in range(24)]
    for data in arrays:
        await scheduler.submit(inc, data, 1, threads=1)
    await asyncio.gather(*(data.set(values) for data in arrays))
    assert scheduler.stats()["pinned"]["reserved"] < 12 * values.nbytes


async def test_a_job_that_holds_blocks_for_its_copies_needs_no_more_memory(monkeypatch):
    async with Scheduler([DEVICE], memory_limit=6_900_000) as scheduler:
        await warm_pools(scheduler, size := 400_000)
        await add_one(scheduler, data := await scheduler.upload(ones(MEDIUM)))
        device, x, gate = scheduler.devices[0], ones(size), scheduler.flag()
        gate.value = 1
        with monkeypatch.context() as patch:  # On a GPU, a kernel with flags waits for any load.
            patch.setattr(device.backend, "stalls", True)
            patch.setattr(device.gpu, "loading", {"a kernel"})
            first = scheduler.submit(latch, scheduler.flag(), gate, x, threads=1, uses=[data])
            await a_moment()
            second = scheduler.submit(inc, ones(1_500_000), 1, threads=1)
            await a_moment()
        await soon(asyncio.gather(first, second))
        assert x[0] == 2


async def test_the_loop_does_not_write_back_a_large_array_of_structs(scheduler, sent):
    kernel = Kernel("struct P { char a; float b; }; __global__ void first(P* p) { p->b += 1; }")
    structs = np.zeros(1 << 19, np.dtype([("a", "i1"), ("b", "f4")], align=True))
    await scheduler.compile(kernel)
    await warm_pools(scheduler, structs.nbytes // 4)
    sent.clear()
    await scheduler.submit(kernel, structs, threads=1)
    assert structs["b"][0] == 1
    assert not sent
