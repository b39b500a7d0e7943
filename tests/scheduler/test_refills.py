"""A job sees its inputs as they were at `submit`, or says that it cannot."""

import asyncio
import tracemalloc

import numpy as np
import pytest
from argument_samples import LARGE, MEDIUM, SMALL, all_sizes, both_paths, ramp, same

from aiogpu import ArgumentError, DependencyError, Graph, Kernel, each, function, out, read, write
from support import inc, twice

guarded_sizes = pytest.mark.parametrize("n", [MEDIUM, LARGE], ids=["medium", "large"])
poke = Kernel("__global__ void poke(const float* x) { *const_cast<float*>(x) += 7; }")


@both_paths
async def scheduler(scheduler, request):
    if request.param:
        await asyncio.gather(*map(scheduler.compile, (inc, twice)))
    return scheduler


def doubled(scheduler, x, n, **options):
    return scheduler.submit(twice, x, out(n, "float32"), n, threads=n, **options)


def refused(match="was written while"):
    return pytest.raises(ArgumentError, match=match)


def doubling(n):
    graph = Graph()
    graph.add(twice, graph.input("x", n, "float32"), graph.output("y", n, "float32"), n, threads=n)
    return graph


class Exported:
    """An array of a library that speaks only DLPack."""

    def __init__(self, array):
        self._array = array

    def __dlpack__(self, **options):
        return self._array.__dlpack__(**options)

    def __dlpack_device__(self):
        return self._array.__dlpack_device__()


def tensor_of(array):
    return pytest.importorskip("torch").from_numpy(array)


VIEWS = {
    "row": lambda rows: rows[0],
    "reversed": lambda rows: rows[0, ::-1],
    "strided": lambda rows: rows.reshape(-1)[::2],
    "transposed": lambda rows: rows[0].reshape(8, -1).T,
    "dlpack": lambda rows: Exported(rows[0]),
    "tensor": lambda rows: tensor_of(rows)[0],
}


@pytest.mark.client
@guarded_sizes
@pytest.mark.parametrize("view", VIEWS)
async def test_a_refill_through_another_view_fails_only_the_earlier_job(scheduler, view, n):
    rows, gate = np.ones((2, n), "float32"), asyncio.Future()
    early = doubled(scheduler, VIEWS[view](rows), n, after=gate)
    rows[:] = 2
    late = doubled(scheduler, VIEWS[view](rows), n)
    gate.set_result(None)
    with refused():
        await early
    assert (await late == 4).all()


@pytest.mark.client
@all_sizes
async def test_another_row_may_be_filled(scheduler, n):
    rows, jobs = np.zeros((4, n), "float32"), []
    for k in range(4):
        rows[k] = k
        jobs.append(doubled(scheduler, rows[k], n))
    assert [set(result) for result in await asyncio.gather(*jobs)] == [{0}, {2}, {4}, {6}]


@pytest.mark.client
async def test_a_view_of_a_whole_array_marks_that_too(scheduler):
    frame = np.ones((8, MEDIUM // 8), "float32")
    job = doubled(scheduler, frame.ravel(), MEDIUM)
    with pytest.raises(ValueError, match="read-only"):
        frame[3, 5] = 0
    await job
    assert frame.flags.writeable


@pytest.mark.client
@all_sizes
async def test_a_refill_is_noticed_while_an_earlier_job_has_yet_to_write(scheduler, n):
    rows, gate = np.ones((2, n), "float32"), asyncio.Future()
    writer = scheduler.submit(inc, rows[0], n, threads=n, after=gate)
    reader = doubled(scheduler, rows[0], n)
    rows[0] = 5
    gate.set_result(None)
    with refused():
        await writer
    with pytest.raises(DependencyError):
        await reader
    assert (rows[0] == 5).all()


@pytest.mark.parametrize("device", [0, "host"])
async def test_one_element_is_noticed_behind_a_function_that_only_might_write(scheduler, device):
    rows = np.ones((2, SMALL), "float32")
    jobs = [scheduler.submit(lambda x: float(x.sum()), rows[0], device=device) for _ in range(2)]
    rows[0, 77] = 0
    assert await jobs[0] == SMALL
    with refused():
        await jobs[1]


@pytest.mark.client
@all_sizes
async def test_the_writes_of_jobs_to_overlapping_views_are_no_refill(scheduler, n):
    x, data = np.zeros(2 * n, "float32"), await scheduler.upload(np.ones(n, "float32"))
    steps = [
        scheduler.submit(inc, x, 2 * n, threads=2 * n),
        asyncio.ensure_future(data.get(out=x[:n])),
        scheduler.submit(inc, x[n // 2 : -n // 2], n, threads=n),
        scheduler.submit(inc, x[::2], n, threads=n),
    ]
    result = await doubled(scheduler, x, 2 * n)
    await asyncio.gather(*steps)
    same(result, 2 * x)
    assert x.sum() == 4 * n


async def in_a_flow(scheduler, rows, n):
    async with scheduler.flow() as flow:
        flow.data(rows[0])
        rows[0] = 3


CALLS = {
    "upload": lambda scheduler, rows, n: scheduler.upload(rows[0]),
    "set": lambda scheduler, rows, n: scheduler.zeros(n, "float32").set(rows[0]),
    "replay": lambda scheduler, rows, n: scheduler.replay(doubling(n), x=rows[0]),
    "map": lambda scheduler, rows, n: scheduler.map(twice, each(rows), out(n, "float32"), n, threads=n),
    "imap": lambda scheduler, rows, n: anext(scheduler.imap(twice, rows[0], out(n, "float32"), each([n]), threads=n)),
    "flow": in_a_flow,
}


@pytest.mark.client
@guarded_sizes
@pytest.mark.parametrize("call", CALLS)
async def test_every_call_notices_a_refill(scheduler, call, n):
    rows = np.ones((2, n), "float32")
    begun = CALLS[call](scheduler, rows, n)
    rows[0] = 2
    with refused():
        await begun


@pytest.mark.client
async def test_a_resident_takes_its_inputs_when_it_is_called(scheduler):
    graph, small, large = doubling(LARGE), np.ones(4, "float32"), np.ones(LARGE, "float32")
    graph.add(twice, graph.input("s", 4, "float32"), graph.buffer(4, "float32", name="b"), 4, threads=4)
    async with scheduler.resident(graph, lifetime=20) as resident:
        buffer = resident.buffers["b"]
        step, setting = resident.step(x=large.copy(), s=small), buffer.set(small)
        late = resident.step(x=large, s=small)
        small[:] = large[:] = 5
        await step
        assert (await buffer.get())[0] == 2
        with refused():
            await late
        await setting
        assert ((await buffer.get())[0], resident.iterations) == (1, 1)


@pytest.mark.client
@all_sizes
async def test_a_resident_takes_its_inputs_as_earlier_jobs_leave_them(scheduler, n):
    graph, x, gate = doubling(n), np.ones(n, "float32"), asyncio.Future()
    graph.buffer(n, "float32", name="b")
    async with scheduler.resident(graph, lifetime=20) as resident:
        scheduler.submit(inc, x, n, threads=n, after=gate)
        calls = asyncio.gather(resident.step(x=x), resident.buffers["b"].set(x), resident.step(x=7 * x))
        last = scheduler.submit(inc, x, n, threads=n)
        await asyncio.sleep(0)
        gate.set_result(None)
        assert set((await calls)[0]["y"]) == {4}
        assert (set(await resident.buffers["b"].get()), set((await resident.result())["y"])) == ({2}, {14})
        await last

        scheduler.submit(inc, x, 0.5, threads=n)
        await scheduler.barrier()
        with pytest.raises(DependencyError, match=r"0\.5"):
            await resident.step(x=x)
        assert set((await resident.step(x=x))["y"]) == {6}


async def test_a_step_may_take_the_last_ones_output_where_it_lies(scheduler):
    async with scheduler.resident(doubling(LARGE), lifetime=20) as resident:
        resident.inputs["x"][:] = 1
        await resident.step(x=resident.inputs["x"])
        assert (await resident.step(x=resident.outputs["y"]))["y"][0] == 4


async def test_a_batched_function_notices_a_refill(scheduler):
    rows = np.ones((2, MEDIUM), "float32")
    job = scheduler.submit(function(max_batch=4)(lambda x: 2 * x), rows[:1])
    rows[0] = 2
    with refused():
        await job


@guarded_sizes
async def test_a_pinned_array_is_guarded_too(scheduler, n):
    x = scheduler.pinned(n, "float32")
    job, upload = doubled(scheduler, x[:], n), scheduler.upload(x[:])
    x[:] = 2
    for begun in (job, upload):
        with refused():
            await begun


async def test_the_consumer_of_imap_may_write_only_rows_that_have_been_taken(scheduler):
    rows, count = np.ones((1500, 4), "float32"), 0
    async for result in scheduler.imap(twice, each(rows), out(4, "float32"), 4, threads=4):
        rows[count] = result
        count += 1
    assert (rows == 2).all()
    results = scheduler.imap(twice, each(rows), out(4, "float32"), 4, threads=4)
    await anext(results)
    rows[-1, 2] = 9
    with refused("while map held it"):
        _ = [result async for result in results]


@pytest.mark.parametrize("count", [1, 3, 1500])
@pytest.mark.parametrize("wrap", [np.asarray, read])
async def test_map_notices_a_refill_of_the_arrays_in_a_list(scheduler, wrap, count):
    frames = np.ones((count, 4), "float32")
    begun = scheduler.map(twice, each([wrap(frame) for frame in frames]), out(4, "float32"), 4, threads=4)
    frames[-1, 2] = 5
    with refused("while map held it"):
        await begun


async def test_imap_yields_nothing_from_a_list_that_was_refilled(scheduler):
    frames, seen = np.ones((3000, 4), "float32"), set()
    with refused("while map held it"):
        async for result in scheduler.imap(twice, each(list(frames)), out(4, "float32"), 4, threads=4):
            seen.add(result[0])
            frames[:] = 5
    assert seen == {2}


@pytest.mark.client
async def test_a_list_and_its_items_that_have_been_taken_may_be_reused(scheduler):
    frames = [np.ones(4, "float32") for _ in range(1500)]
    batch = frames.copy()
    results, count = scheduler.imap(twice, each(batch), out(4, "float32"), 4, threads=4), 0
    batch.clear()
    async for result in results:
        frames[count][:] = result
        count += 1
    assert np.sum(frames) == 2 * 4 * 1500


@pytest.mark.client
@all_sizes
async def test_the_writes_of_jobs_to_the_items_of_a_list_are_no_refill(scheduler, n):
    a, b = np.zeros((2, n), "float32")
    scheduler.submit(inc, b, n, threads=n)
    async for _ in scheduler.imap(inc, each([a, b] * 5), n, threads=n):
        pass
    assert (set(a), set(b)) == ({5}, {6})


@pytest.mark.client
async def test_many_jobs_on_one_large_array_take_little_memory(scheduler):
    x, gate = np.ones((2, LARGE), "float32")[0], asyncio.Future()
    tracemalloc.start()
    try:
        jobs = [doubled(scheduler, x[:], 1, after=gate) for _ in range(200)]
        assert tracemalloc.get_traced_memory()[0] < x.nbytes
    finally:
        tracemalloc.stop()
    for job in jobs:
        job.cancel()


@pytest.mark.client
@pytest.mark.parametrize("wrap", [np.asarray, Exported], ids=["numpy", "dlpack"])
async def test_arrays_in_a_list_are_ordered_and_taken_as_they_are(scheduler, wrap):
    written, refilled = np.ones(2, "float32"), np.ones(2, "float32")
    scheduler.submit(inc, written, 2, threads=2)
    job = doubled(scheduler, [wrap(written), wrap(refilled)], 4)
    refilled[:] = 9
    scheduler.submit(inc, written, 2, threads=2)
    assert (await job).tolist() == [4, 4, 2, 2]


@pytest.mark.client
@all_sizes
@pytest.mark.parametrize("wrap", [np.asarray, read, np.ravel])
async def test_uses_declares_a_write_to_an_argument(scheduler, wrap, n):
    x = np.zeros(n, "float32")
    for _ in range(2):
        scheduler.submit(poke, wrap(x), block=1, uses=write(x))
    assert (await doubled(scheduler, x, 1))[0] == 28


@all_sizes
async def test_uses_declares_a_write_to_a_pinned_argument(scheduler, n):
    x = scheduler.pinned(n, "float32")
    for _ in range(2):
        await scheduler.submit(poke, x, block=1, uses=x)
    assert x[0] == 14


def uses_of_a_mask(scheduler):
    masked, data = np.ma.masked_less(ramp(4), 2), scheduler.zeros(4, "float32")

    async def step():
        async with scheduler.resident(doubling(4), lifetime=20) as resident:
            await resident.step(x=masked)

    async def with_a_flow(use):
        async with scheduler.flow() as flow:
            use(flow)

    return [
        lambda: doubled(scheduler, masked, 4),
        lambda: doubled(scheduler, [masked], 4),
        lambda: scheduler.submit(inc, data, np.ma.masked_array(4, True), threads=4),
        lambda: scheduler.map(inc, data, each(masked), threads=4),
        lambda: scheduler.upload([masked, masked]),
        lambda: data.get(out=masked),
        lambda: scheduler.replay(doubling(4), x=masked),
        lambda: Graph().buffer(4, "float32", init=masked),
        lambda: Graph().add(twice, read(masked), data, 4, threads=4),
        step,
        lambda: with_a_flow(lambda flow: flow.data(masked)),
        lambda: with_a_flow(lambda flow: flow.submit(twice, masked, flow.data(ramp(4)), 4, threads=4)),
    ]


@pytest.mark.client
async def test_a_masked_array_is_refused_everywhere(scheduler):
    for call in uses_of_a_mask(scheduler):
        with refused("a masked array cannot be"):
            await call()


@pytest.mark.client
@all_sizes
async def test_a_flow_refuses_an_array_that_no_longer_matches_its_data(scheduler, n):
    x = ramp(n)
    async with scheduler.flow() as flow:
        data = flow.data(x)
        await flow.fence()
        assert flow.data(x) is data
        for stale in ([x], Exported(x)):
            with refused("takes the array behind"):
                flow.submit(twice, stale, out(1, "float32"), 1, threads=1)
        x[:] = 5
        with refused("was written after flow.data took it"):
            flow.data(x)


@all_sizes
@pytest.mark.parametrize("device", [0, "host"])
async def test_a_refill_of_an_array_in_a_functions_container_is_noticed(scheduler, device, n):
    x = np.ones(n, "float32")
    job = scheduler.submit(lambda batch: float(batch["x"][0]), {"x": x}, device=device)
    x[:] = 2
    with refused():
        await job
