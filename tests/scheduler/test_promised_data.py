"""The `Data` that a job with `keep=True` has promised never shows what its block held before.

A job as an argument makes its consumer fail with it. These tests take the `Data` itself, as a server's worker does.
"""

import pytest
from scheduler_kit import LARGE, SMALL, a_moment, all_held, dirty_pool, gate, ones, soon, warm

import aiogpu
from aiogpu import Graph, out, read, write
from support import inc, twice

sizes = pytest.mark.parametrize("size", [SMALL, LARGE])


def kernel(scheduler, size, **options):
    """It adds 1 to the first element only."""
    job = scheduler.submit(inc, out(size, "float32"), 1, threads=1, keep=True, **options)
    return job, job.task.promised


def replay(scheduler, size, **options):
    graph = Graph()
    graph.add(twice, graph.input("x", size, "float32"), graph.output("y", size, "float32"), size, threads=size)
    job = scheduler.replay(graph, x=ones(size), keep=True, **options)
    return job, job.task.promised["y"]


def largest(array):
    return float(array.max())


@sizes
@pytest.mark.parametrize("produce", [kernel, replay])
@pytest.mark.parametrize("fate", ["cancelled", "failed"])
@pytest.mark.parametrize("part", [None, slice(1, None)], ids=["whole", "view"])
async def test_a_writer_finds_zeros_if_the_job_never_ran(scheduler, size, produce, fate, part):
    await dirty_pool(scheduler, size)
    job, result = produce(scheduler, size, after=(opened := gate()))
    writer = scheduler.submit(largest, write(result if part is None else result[part]))
    job.cancel() if fate == "cancelled" else opened.set_exception(ValueError("on purpose"))
    assert await soon(writer) == 0
    assert job.cancelled() or job.exception()


@sizes
@pytest.mark.parametrize("device", [0, "host"])
async def test_so_it_does_if_the_job_had_its_block_and_waited_for_a_stream(scheduler, size, device):
    await warm(scheduler)
    await dirty_pool(scheduler, size)
    async with all_held(scheduler):
        job, result = kernel(scheduler, size, device=0)
        writer = scheduler.submit(largest, write(result), device=device)
        await a_moment()
        job.cancel()
    assert await soon(writer) == 0


@sizes
async def test_a_job_on_an_empty_view_may_overtake_it_and_leaves_it_its_zeros(scheduler, size):
    await dirty_pool(scheduler, size)
    job, result = kernel(scheduler, size, after=(opened := gate()))
    await soon(scheduler.submit(len, read(result[:0])))
    opened.set_result(None)
    assert (await (await job).get()).tolist() == [1] + [0] * (size - 1)


@sizes
async def test_a_writer_finds_zeros_if_the_launch_failed(scheduler, size, monkeypatch):
    def refuse(*_):
        raise aiogpu.OutOfMemoryError("on purpose")

    await dirty_pool(scheduler, size)
    monkeypatch.setattr(type(scheduler.devices[0].streams[0].queue), "run", refuse)
    job, result = replay(scheduler, size)
    with pytest.raises(aiogpu.OutOfMemoryError, match="on purpose"):
        await job
    assert await scheduler.submit(largest, write(result)) == 0


@pytest.mark.gpu_only
@sizes
async def test_so_it_does_if_a_captured_function_ran_eagerly_and_raised(scheduler, size):
    @aiogpu.function(capture=True)
    def add(x, y):
        if is_broken:
            raise ValueError("on purpose")
        return x + y

    is_broken, (x, y) = False, [await scheduler.upload(ones(size)) for _ in range(2)]
    await scheduler.submit(add, x, y)
    await dirty_pool(scheduler, size)
    is_broken, job = True, scheduler.submit(add, x, x, keep=True)  # Arguments that overlap cannot be replayed.
    result = job.task.promised
    with pytest.raises(ValueError, match="on purpose"):
        await job
    assert await scheduler.submit(largest, write(result)) == 0
