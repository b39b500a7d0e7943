"""A lone job on medium NumPy arrays or on GPU arrays is sent by `submit`, and so sees its inputs as they were."""

import asyncio
import importlib

import numpy as np
import pytest
from scheduler_kit import MEDIUM, SMALL, add_one, double, eventually, fail, gate, ones, ramp, soon, warm_pools

from aiogpu import ArgumentError, DependencyError, Graph, Kernel, out
from aiogpu.local import inline_launch
from costs import LONG, SHORT, FixedCost, fix_cost
from support import INDEX, inc, saxpy, twice

on_gpu = pytest.mark.gpu_only

mixed = Kernel(f"""__global__ void mixed(float* a, const float* x, const float* scale, float* b, float* c) {{
    {INDEX}
    if (i < {MEDIUM}) b[i] = *scale * x[i];
    if (!i) *a = 1, *c = 3;
}}""")
slow_add = Kernel("""__global__ void slow_add(const float* x, float* y) {
    for (const long long start = clock64(); clock64() - start < 200000000;) {}
    *y += 1.5f * *x;
}""")


async def alone(scheduler, *kernels):
    """Shows the scheduler that jobs come one at a time, and that the kernels are short."""
    await fix_cost(scheduler, SHORT, inc, *kernels)
    await add_one(scheduler, ones())
    await eventually(lambda: scheduler.devices[0].driver_is_free and not scheduler._executor.task_graph.live)


async def at_submit(scheduler, submit):
    """Returns a job that `submit` has sent. A first one resolves its kernel's launch shape."""
    await submit()
    await alone(scheduler)
    job = submit()
    assert job.state != "queued"
    return job


def submit_twice(scheduler, x, y):
    return scheduler.submit(twice, x, y, SMALL, threads=SMALL)


@pytest.fixture(autouse=True)
def _time_for_inline_launches(monkeypatch):
    monkeypatch.setattr(inline_launch, "_STREAK", 60)


@pytest.mark.parametrize("size", [65_537, 333_333, 786_000])
@pytest.mark.parametrize("is_pinned", [False, True], ids=["staged result", "pinned result"])
async def test_an_input_may_be_refilled_at_once(scheduler, monkeypatch, size, is_pinned):
    await warm_pools(scheduler, size, count=4)
    if not is_pinned:
        monkeypatch.setattr(scheduler.devices[0].pinned, "take_pinned", lambda *_: None)
    await alone(scheduler, twice)
    x = ramp(size)
    job = await at_submit(scheduler, lambda: double(scheduler, x))
    x[:] = -1
    later = await double(scheduler, x)
    np.testing.assert_array_equal(await job, 2 * ramp(size))
    assert (later == -2).all()


async def test_results_keep_their_order_and_start_as_zeros(scheduler):
    await warm_pools(scheduler, MEDIUM)
    await alone(scheduler, mixed, twice)
    await (await at_submit(scheduler, lambda: double(scheduler, ones(3 * MEDIUM))))
    arguments = out(2, "float32"), ramp(MEDIUM), 5 * ones(1), out(MEDIUM + 1, "float32"), out((1, 2), "float32")
    first, second, third = await (
        await at_submit(scheduler, lambda: scheduler.submit(mixed, *arguments, threads=MEDIUM))
    )
    assert (first.tolist(), third.tolist()) == ([1, 0], [[3, 0]])
    np.testing.assert_array_equal(second, [*5 * ramp(MEDIUM), 0])


async def test_later_jobs_follow_its_write_of_data(scheduler):
    await alone(scheduler, saxpy)
    y = scheduler.zeros(MEDIUM, "float32")
    await at_submit(scheduler, lambda: scheduler.submit(saxpy, 1, ramp(MEDIUM), y, MEDIUM, threads=MEDIUM))
    np.testing.assert_array_equal(await double(scheduler, y), 4 * ramp(MEDIUM))


async def test_an_unseen_failure_of_its_data_fails_it(scheduler):
    await alone(scheduler, saxpy)
    y = scheduler.zeros(MEDIUM, "float32")

    def submit():
        return scheduler.submit(saxpy, 1, ramp(MEDIUM), y, MEDIUM, threads=MEDIUM)

    await (await at_submit(scheduler, submit))
    await (failed := scheduler.submit(fail, y)).settled()
    await alone(scheduler)
    with pytest.raises(DependencyError):
        await submit()
    assert type(failed.exception()) is ValueError
    np.testing.assert_array_equal(await y.get(), 2 * ramp(MEDIUM))


async def test_a_bad_argument_gets_its_usual_error(scheduler):
    await alone(scheduler, twice)
    await (await at_submit(scheduler, lambda: double(scheduler, ones(MEDIUM))))
    with pytest.raises(ArgumentError, match="float64"):
        await double(scheduler, np.ones(MEDIUM))


@pytest.mark.parametrize("reason", ["another job", "after", "long", "too large", "pinned", "strided"])
async def test_other_jobs_stay_queued(scheduler, reason):
    await warm_pools(scheduler, MEDIUM)
    await alone(scheduler, twice)
    await fix_cost(scheduler, LONG if reason == "long" else SHORT, twice)
    x, release = ones(800_000 if reason == "too large" else MEDIUM), gate()
    if reason == "pinned":
        (x := scheduler.pinned(MEDIUM, "float32"))[:] = 1
    x = ones(2 * MEDIUM)[::2] if reason == "strided" else x
    await double(scheduler, x)
    await alone(scheduler)
    other = add_one(scheduler, ones(), after=release) if reason == "another job" else None
    job = double(scheduler, x, after=release if reason == "after" else ())
    assert job.state == "queued"
    release.set_result(None)
    assert (await job == 2).all()
    await (other or job)


@pytest.mark.parametrize("size", [SMALL, MEDIUM])
async def test_a_replay(scheduler, size):
    await warm_pools(scheduler, MEDIUM)
    graph, x = Graph(), ramp(size)
    source, half, y = (
        graph.input("x", size, "float32"),
        *(graph.output(name, size, "float32") for name in ("half", "y")),
    )
    graph.add(twice, source, half, size, threads=size)
    graph.add(twice, half, y, size, threads=size)
    await scheduler.replay(graph, x=x)
    scheduler._replays.known[graph].costs[1] = FixedCost(SHORT)
    job = await at_submit(scheduler, lambda: scheduler.replay(graph, x=x))
    x[:] = -1
    later = await scheduler.replay(graph, x=x)
    np.testing.assert_array_equal([(await job)[name] for name in ("half", "y")], [2 * ramp(size), 4 * ramp(size)])
    assert (later["y"] == -4).all()


async def test_a_replay_that_has_become_slow_is_measured_again(scheduler):
    graph = Graph()
    graph.add(slow_add, graph.input("x", 1, "float32"), graph.output("y", 1, "float32"), threads=1)
    for _ in range(2):
        await scheduler.replay(graph, x=ones(1))
    await alone(scheduler)
    (cost := scheduler._replays.known[graph].costs[1]).seconds = SHORT
    job = scheduler.replay(graph, x=ones(1))
    assert job.state == "running"
    await job
    assert cost.seconds > scheduler.devices[0].horizon


async def test_the_array_of_an_upload_or_a_set_may_be_refilled_at_once(scheduler):
    await warm_pools(scheduler, MEDIUM)
    await alone(scheduler)
    x = ramp(MEDIUM)
    upload = scheduler.upload(x)
    x[:] = 7
    data = await upload
    np.testing.assert_array_equal(await data.get(), ramp(MEDIUM))
    await alone(scheduler)
    setting = data.set(x)
    x[:] = -1
    assert (await double(scheduler, data) == 14).all()
    await setting


@on_gpu
async def test_a_gpu_array_may_be_refilled_at_once(scheduler, to_gpu, monkeypatch):
    await alone(scheduler, twice)
    monkeypatch.setattr(scheduler.devices[0], "short_time", 1)  # Other processes may be taking turns on the GPU.
    x, y = to_gpu(ramp(SMALL)), to_gpu(ones())
    job = await at_submit(scheduler, lambda: submit_twice(scheduler, x, y))
    assert job.done()
    x[:] = -1
    await job
    assert y.tolist() == (2 * ramp(SMALL)).tolist()


@on_gpu
async def test_strided_gpu_arrays_are_packed_and_unpacked(scheduler, to_gpu):
    await alone(scheduler, saxpy)
    x, y = to_gpu(ramp(3 * SMALL)), to_gpu(ones(2 * SMALL))
    await (await at_submit(scheduler, lambda: scheduler.submit(saxpy, 1, x[::3], y[::2], SMALL, threads=SMALL)))
    assert (y[::2].tolist(), set(y[1::2].tolist())) == ((1 + 6 * ramp(SMALL)).tolist(), {1})
    await alone(scheduler)
    with pytest.raises(ArgumentError, match="overlap"):
        await scheduler.submit(saxpy, 1, x[::3], x[:SMALL], SMALL, threads=SMALL)


async def outrunning(scheduler, to_gpu):
    """Returns a job that is still adding `x` to `y`, which it leaves at 4, and those arrays."""
    await alone(scheduler, slow_add, twice)
    x, y = to_gpu(ones()), to_gpu(ones())
    x[:] = 1  # This loads the library's own kernel.
    x.tolist()
    return await at_submit(scheduler, lambda: scheduler.submit(slow_add, x, y, threads=1)), x, y


@on_gpu
async def test_a_kernel_that_outruns_its_estimate_comes_before_the_callers_stream_and_later_jobs(scheduler, to_gpu):
    job, _, y = await outrunning(scheduler, to_gpu)
    later = scheduler.submit(twice, y, out(1, "float32"), 1, threads=1)
    assert y.tolist()[0] == 4
    assert (await soon(later)).tolist() == [8]
    await job


@on_gpu
async def test_a_refill_from_any_stream_fails_a_kernel_that_outruns_its_estimate(scheduler):
    cupy = importlib.import_module("cupy")
    other = cupy.cuda.Stream(non_blocking=True)
    job, x, _ = await outrunning(scheduler, cupy.asarray)
    await asyncio.sleep(0.005)  # The first sample is taken in the stream that was current.
    with other:
        x[:] = -1
    other.synchronize()
    with pytest.raises(ArgumentError, match="was written while"):
        await job


@on_gpu
async def test_it_follows_work_in_the_callers_stream(scheduler):
    cupy = importlib.import_module("cupy")
    await alone(scheduler, twice)
    x, y, theirs = (
        cupy.ones(SMALL, "float32"),
        cupy.zeros(SMALL, "float32"),
        cupy.RawKernel('extern "C" ' + slow_add.source, "slow_add"),
    )
    theirs((1,), (1,), (x, y))
    y.get()
    await (await at_submit(scheduler, lambda: submit_twice(scheduler, x, y)))
    theirs((1,), (1,), (x, x))
    await submit_twice(scheduler, x, y)
    assert y.tolist()[:2] == [5, 2]


@on_gpu
async def test_a_write_raises_the_version_of_a_tensor(scheduler):
    torch = importlib.import_module("torch")
    await alone(scheduler, twice)
    x, y = torch.ones(SMALL, device="cuda"), torch.ones(SMALL, device="cuda")
    torch.cuda.synchronize()
    await (await at_submit(scheduler, lambda: submit_twice(scheduler, x, y)))
    assert (x._version, y._version) == (0, 2)
