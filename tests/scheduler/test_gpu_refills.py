"""A GPU array that the caller writes between `submit` and the job's read of it."""

import asyncio
import importlib
import threading

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scheduler_kit import LARGE, SMALL, add_one, double, gate, ones, warm

from aiogpu import ArgumentError, DependencyError, Graph, Kernel, OutOfMemoryError, read, rw
from aiogpu.arrays.interop import GpuArray
from aiogpu.local.plain_eager import PlainEagerCall
from support import held, inc, latch, twice

on_gpu = pytest.mark.gpu_only


def replay(scheduler, x, **options):
    graph, n = Graph(), len(x)
    graph.add(twice, graph.input("x", n, "float32"), graph.output("y", n, "float32"), n, threads=n)
    return scheduler.replay(graph, x=x, **options)


def size(x):
    return len(x)


USES = {
    "kernel": lambda scheduler, x, **options: scheduler.submit(twice, x, ones(len(x)), 1, threads=1, **options),
    "writer": lambda scheduler, x, **options: scheduler.submit(inc, x, 1, threads=1, **options),
    "function": lambda scheduler, x, **options: scheduler.submit(size, x, **options),
    "reader": lambda scheduler, x, **options: scheduler.submit(size, read(x), **options),
    "host": lambda scheduler, x, **options: scheduler.submit(size, x, device="host", **options),
    "host reader": lambda scheduler, x, **options: scheduler.submit(size, read(x), device="host", **options),
    "contained": lambda scheduler, x, **options: scheduler.submit(size, [x], **options),
    "replay": replay,
}


@on_gpu
@pytest.mark.parametrize("use", USES.values(), ids=USES)
@pytest.mark.parametrize(("n", "step"), [(SMALL, 1), (LARGE, 1), (SMALL, 3)], ids=["small", "large", "strided"])
async def test_a_refill_fails_the_job_and_another_row_may_be_filled(scheduler, to_gpu, use, n, step):
    rows, release = to_gpu(np.zeros((2, n * step), "float32")), gate()
    refilled, kept = (use(scheduler, rows[k, ::step], after=release) for k in range(2))
    rows[0] = 1
    if step > 1:
        rows[1, 1::step] = 1
    assert float(rows[0, 0]) == 1
    release.set_result(None)
    with pytest.raises(ArgumentError, match="was written while"):
        await refilled
    await kept


@on_gpu
@pytest.mark.parametrize(
    "use",
    [
        USES["kernel"],
        lambda scheduler, x: scheduler.submit(inc, read(x), 0, threads=1),
        lambda scheduler, x: scheduler.submit(inc, rw(x), 1, threads=1),
    ],
    ids=["kernel", "reader", "writer"],
)
async def test_a_refill_before_the_await_of_a_lone_job(scheduler, to_gpu, use):
    """A NumPy array that it writes, or a wrapper, keeps each of these jobs from being sent at `submit`."""
    x = to_gpu(ones())
    for _ in range(50):
        await use(scheduler, x)
    job = use(scheduler, x)
    x[:] = -1
    x.tolist()
    with pytest.raises(ArgumentError, match="was written while"):
        await job


@on_gpu
async def test_a_refill_during_the_job_fails_it_and_its_dependents(scheduler, to_gpu):
    await warm(scheduler)
    x, data, started, release = to_gpu(ones()), scheduler.zeros(SMALL, "float32"), asyncio.Event(), gate()
    x[:] = 1
    loop = asyncio.get_running_loop()

    def slow(x, _):
        loop.call_soon_threadsafe(started.set)
        asyncio.run_coroutine_threadsafe(asyncio.wait([release]), loop).result(10)

    jobs = [scheduler.submit(slow, read(x), data), double(scheduler, data)]
    await started.wait()
    x[:] = 2
    x.tolist()
    release.set_result(None)
    assert list(map(type, await asyncio.gather(*jobs, return_exceptions=True))) == [ArgumentError, DependencyError]


class Gated:
    """A function that sums its array once the gate is open."""

    def __init__(self):
        self.started, self.gate = threading.Event(), threading.Event()

    def __call__(self, x):
        self.started.set()
        self.gate.wait(10)
        return sum(x.tolist())


@on_gpu
@pytest.mark.parametrize("wrap", [lambda x: x, read, rw], ids=["bare", "read", "rw"])
async def test_a_refill_while_a_plain_call_is_queued_fails_it_alone(scheduler, to_gpu, wrap):
    rows, work = to_gpu(np.ones((3, SMALL), "float32")), Gated()
    rows[1] = 1
    first, refilled, kept = jobs = [scheduler.submit(work, wrap(rows[k])) for k in range(3)]
    assert {type(job.task) for job in jobs} == {PlainEagerCall}
    await asyncio.to_thread(work.started.wait, 10)
    rows[1] = 2
    rows.tolist()
    work.gate.set()
    await asyncio.gather(*jobs, return_exceptions=True)
    assert (first.result(), kept.result()) == (SMALL, SMALL)
    assert "was written while" in str(refilled.exception())


@on_gpu
async def test_a_refill_during_a_plain_call_fails_a_reader(scheduler, to_gpu):
    x, work = to_gpu(ones()), Gated()
    x[:] = 1
    job = scheduler.submit(work, read(x))
    await asyncio.to_thread(work.started.wait, 10)
    x[:] = 2
    x.tolist()
    work.gate.set()
    with pytest.raises(ArgumentError, match="was written while"):
        await job


@on_gpu
async def test_a_sample_that_fails_costs_only_its_own_call(scheduler, to_gpu, monkeypatch):
    def refuse(*_):
        raise OutOfMemoryError("on purpose")

    x = to_gpu(ones())
    with monkeypatch.context() as patch:
        patch.setattr("aiogpu.backends.cuda.samples.Sample.take", refuse)
        job = scheduler.submit(size, x)
    with pytest.raises(OutOfMemoryError):
        await job
    assert await scheduler.submit(size, x) == SMALL


@on_gpu
async def test_a_refill_during_an_upload(scheduler, to_gpu):
    x = to_gpu(ones())
    upload = scheduler.upload(x)
    x[:] = 2
    x.tolist()
    with pytest.raises(ArgumentError, match="was written while"):
        await upload


@on_gpu
async def test_writes_that_are_in_order_are_no_refill(scheduler):
    cupy = importlib.import_module("cupy")
    await warm(scheduler)
    x = cupy.zeros(SMALL, "float32")
    async with held(scheduler, x):
        jobs = [double(scheduler, x), add_one(scheduler, x), double(scheduler, x, x), double(scheduler, x)]
    assert [(await jobs[k])[0] for k in (0, 3)] == [2, 8]
    await double(scheduler, x, x)
    hidden = scheduler.submit(lambda: x.fill(5))
    assert (await double(scheduler, x, after=hidden))[0] == 10
    scheduler.submit(lambda: x.fill(6))
    scheduler.barrier()
    assert (await double(scheduler, x))[0] == 12
    await scheduler.submit(Kernel("__global__ void k(const float* x) { *(float*)x = 7; }"), x, block=1, uses=x)
    assert x.tolist()[0] == 7


@on_gpu
async def test_a_stream_that_waits_for_a_flow_may_refill_its_input(scheduler):
    cupy = importlib.import_module("cupy")
    await warm(scheduler)
    x, y, stream = cupy.ones(SMALL, "float32"), cupy.zeros(SMALL, "float32"), cupy.cuda.Stream(non_blocking=True)
    started, release = scheduler.flag(), scheduler.flag()
    x.fill(1)
    cupy.cuda.Stream.null.synchronize()
    try:
        async with scheduler.flow(stream=stream) as flow:
            target = flow.data(y)
            flow.submit(latch, started, release, target, threads=1)
            task = flow.submit(twice, flow.data(x), target, SMALL, threads=SMALL)
        assert not task.job.done()
        with stream:
            x.fill(5)
    finally:
        release.value = 1
    await task
    assert y.get(stream=stream)[0] == 2


@settings(max_examples=200)
@given(st.lists(st.tuples(st.integers(1, 90), st.sampled_from([1, 2, -1, -3])), min_size=1, max_size=3), st.booleans())
def test_a_sample_lies_within_its_array_and_fits_its_slot(axes, is_transposed):
    pytest.importorskip("cuda.bindings")
    samples = importlib.import_module("aiogpu.backends.cuda.samples")
    whole = np.zeros([length for length, _ in axes], "int32")
    view = whole[tuple(slice(None, None, step) for _, step in axes)]
    view = view.T if is_transposed else view
    view[...] = -1
    strides = None if view.flags.c_contiguous else view.strides
    start, pitch, width, rows = samples.pattern(
        GpuArray(None, view.ctypes.data, view.shape, view.dtype, strides, 0, {})
    )
    offsets = start - whole.ctypes.data + pitch * np.arange(rows)[:, None] + np.arange(width)
    assert pitch >= width
    assert 0 < offsets.size <= 1024
    assert offsets.min() >= 0
    assert (whole.reshape(-1).view("uint8")[offsets] == 255).all()
