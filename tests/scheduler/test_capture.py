"""Functions with `capture=True`. The CPU device calls them each time, and must give the same results."""

import asyncio
import gc
import importlib
import threading

import numpy as np
import pytest

import aiogpu
from aiogpu import ArgumentError, Graph, out, read, rw
from aiogpu.device.captures import MOST_SIGNATURES
from support import ON_GPU, inc, twice

xp = importlib.import_module("cupy") if ON_GPU else np
gpu_only = pytest.mark.gpu_only
ENOUGH = 24  # calls, after which one on NumPy arrays is plain


def ramp(n=0, size=8):
    return np.arange(size, dtype="float32") + n


def captured(body, **options):
    return aiogpu.function(capture=True, **options)(body)


def counted(body, **options):
    calls = []
    return captured(lambda *args, **kwargs: calls.append(1) or body(*args, **kwargs), **options), calls


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@gpu_only
async def test_a_function_that_is_idle_gives_its_pinned_buffers_back(scheduler):
    work, devices = captured(lambda x: x + 1), scheduler._executor.devices
    for _ in range(2):
        for n in range(ENOUGH):
            assert (await scheduler.submit(work, ramp(n))).tolist() == ramp(n + 1).tolist()
        async with asyncio.timeout(10):
            while not devices.pinned.pool.used:
                await scheduler.submit(work, ramp())
            while devices.pinned.pool.used:
                await devices.trim()
                await asyncio.sleep(0.001)


@pytest.mark.parametrize("size", [0, 1, 13, 70_000, 1_500_000])
async def test_later_calls_run_no_python_and_each_result_is_the_callers_own(scheduler, size):
    work, calls = counted(lambda x, y: (x + 1) * y)
    results = [await scheduler.submit(work, ramp(0, size), ramp(1, size))]
    calls.clear()
    results += [await scheduler.submit(work, ramp(n, size), ramp(1, size)) for n in range(1, ENOUGH)]
    assert len(calls) == (0 if ON_GPU else ENOUGH - 1)
    for n, result in enumerate(results):
        assert type(result) is np.ndarray
        np.testing.assert_array_equal(result, ramp(n + 1, size) * ramp(1, size))


async def test_a_signature_has_shapes_dtypes_and_other_arguments(scheduler):
    work = captured(lambda x, gain, *, flip=False: (x[::-1] if flip else x) * gain)
    cases = [(ramp(1), 2, False), (ramp(2), 3, False), (ramp(3), 2, True), (ramp(1, 5), 2, False)]
    for x, gain, flip in [*cases, (np.arange(8), 2, False), (np.arange(8), 2.0, False)] * 12:
        result, expected = await scheduler.submit(work, x, gain, kwargs={"flip": flip}), work(x, gain, flip=flip)
        np.testing.assert_array_equal(result, expected, strict=True)


async def test_containers_go_in_and_come_out(scheduler):
    work = captured(lambda pair, named: {"sum": pair[0] + pair[1], "rest": (named["z"].T, "text", [named["z"].sum()])})
    for n in range(3):
        z = ramp(n, 6).reshape(2, 3)
        result = await scheduler.submit(work, [ramp(n), ramp(1)], {"z": z})
        np.testing.assert_equal(result, {"sum": ramp(n) + ramp(1), "rest": (z.T, "text", [z.sum()])})


@pytest.mark.parametrize("size", [8, 700_000])
async def test_each_effect_happens_once(scheduler, size):
    def accumulate(total, x, y):
        total += x
        y += 1
        return total

    work, y = captured(accumulate, setup=lambda: xp.zeros(size, "float32")), ramp(0, size)
    await scheduler.compile(work, np.ones(size, "float32"), y)
    totals = await asyncio.gather(*(scheduler.submit(work, np.ones(size, "float32"), y) for _ in range(ENOUGH)))
    assert [total[-1] for total in totals] == list(range(1, ENOUGH + 1))
    np.testing.assert_array_equal(y, ramp(ENOUGH, size))


@gpu_only
async def test_compile_leaves_no_python_for_any_instance(scheduler):
    work, calls = counted(lambda x: x * 2, instances=3)
    await scheduler.compile(work, ramp())
    calls.clear()
    results = await asyncio.gather(*(scheduler.submit(work, ramp(n)) for n in range(60)))
    np.testing.assert_array_equal(results, [2 * ramp(n) for n in range(60)])
    assert (calls, scheduler.stats()["captures"]["graphs"]) == ([], 3)


async def test_only_a_captured_function_takes_examples(scheduler):
    with pytest.raises(ArgumentError, match="capture=True"):
        await scheduler.compile(inc, ramp())


async def test_data_and_out_arrays_and_results_on_the_device(scheduler):
    def work(x, total, doubled):
        total += x
        doubled[...] = 2 * x
        return total * 1

    work, total = captured(work), scheduler.zeros(8, "float32")
    results = [await scheduler.submit(work, ramp(n), total, out(8, "float32")) for n in range(4)]
    for n, (running, doubled) in enumerate(results):
        assert type(running) is xp.ndarray
        assert running.tolist() == sum(map(ramp, range(n + 1))).tolist()
        assert doubled.tolist() == (2 * ramp(n)).tolist()
    assert (await total.get()).tolist() == running.tolist()


async def test_a_large_pinned_input_is_read_where_it_is(scheduler):
    work, x = captured(lambda a: a[::1000] + 1), scheduler.pinned(3_000_000, "float32")
    for n in range(4):
        x[:] = n
        assert (await scheduler.submit(work, read(x), priority=1) == n + 1).all()
    assert scheduler.stats()["bytes_moved"]["host->0"] == 4 * x.nbytes


async def test_the_bytes_of_its_arguments_and_results_are_counted(scheduler):
    work = captured(lambda a: a[:2] + 1)
    for n in range(ENOUGH):
        await scheduler.submit(work, read(ramp(n)))
    moved = scheduler.stats()["bytes_moved"]
    assert moved["host->0"] == ENOUGH * ramp().nbytes
    assert not ON_GPU or moved["0->host"] >= (ENOUGH - 1) * 8  # The first call fetches its own.


async def test_it_keeps_its_order_among_kernels(scheduler):
    def halve(x):
        x /= 2

    work, data = captured(halve), await scheduler.upload(ramp())
    expected = ramp()
    for _ in range(3):
        for _ in range(10):
            scheduler.submit(inc, data, 8, threads=8)
            scheduler.submit(work, data)
            expected = (expected + 1) / 2
        np.testing.assert_array_equal(await data.get(), expected)


async def test_an_input_is_taken_as_it_was_at_submit_or_after_its_writer(scheduler):
    work, x = captured(lambda x: x + 0), ramp()
    for _ in range(ENOUGH):
        await scheduler.submit(work, x)
    jobs = []
    for n in range(10):
        x[:] = n
        jobs.append(scheduler.submit(work, read(x)))
    scheduler.submit(twice, ramp(), x, 8, threads=8)
    jobs.append(scheduler.submit(work, x))
    assert [result[1] for result in await asyncio.gather(*jobs)] == [*range(10), 2]


async def test_one_array_that_is_given_twice_is_one_array(scheduler):
    def work(x, y):
        x += 1
        return y * 1

    work, x, data = captured(work), ramp(), await scheduler.upload(ramp())
    for _ in range(2):
        assert (await scheduler.submit(work, ramp(), ramp()))[0] == 0
    assert [(await scheduler.submit(work, x, x))[0] for _ in range(2)] == [1, 2]
    assert [float((await scheduler.submit(work, data, data))[0]) for _ in range(2)] == [1, 2]


@gpu_only
async def test_a_write_that_earlier_calls_did_not_make_is_not_dropped(scheduler):
    def clip(x):
        xp.maximum(x, 0, out=x)

    work = captured(clip)
    for _ in range(ENOUGH):
        await scheduler.submit(work, ramp())
    await scheduler.submit(work, rw(x := ramp(-2)))
    await scheduler.submit(work, y := ramp(-2))
    assert x.min() == y.min() == 0
    work = captured(clip)
    for _ in range(ENOUGH):
        await scheduler.submit(work, ramp())
    with pytest.raises(ArgumentError, match=r"wrote to its array argument 0.*rw\(\)"):
        await scheduler.submit(work, ramp(-2))


@gpu_only
async def test_gpu_arrays_of_any_strides(scheduler):
    def work(x, y):
        y += x
        return x + 1

    work, matrix = captured(work), xp.zeros((8, 3), "float32")
    results = [await scheduler.submit(work, xp.asarray(ramp(n, 9))[1:], matrix[:, 1]) for n in range(4)]
    assert [each.tolist() for each in results] == [ramp(n + 2).tolist() for n in range(4)]
    assert matrix[0].tolist() == [0, 1 + 2 + 3 + 4, 0]


async def test_signatures_are_bounded(scheduler):
    work = captured(lambda x, n: x + n)
    for n in range(MOST_SIGNATURES + 5):
        assert (await scheduler.submit(work, ramp(), n))[0] == n
    statistics = scheduler.stats()["captures"]
    assert (statistics["graphs"], statistics["eager_calls"]) == ((MOST_SIGNATURES, 5) if ON_GPU else (0, 0))


@gpu_only
async def test_a_function_that_is_dropped_takes_its_graphs_with_it(scheduler):
    await scheduler.submit(captured(lambda x: x + 1, name="brief"), ramp(), after=None)
    gc.collect()
    assert scheduler.stats()["captures"] == {"graphs": 0, "bytes": 0, "eager_calls": 0}


@pytest.mark.parametrize(
    ("body", "arguments", "words"),
    [(lambda x, _: x, [object()], "takes only arrays"), (lambda x: {1, 2}, [], "must return arrays")],
)
async def test_what_no_signature_can_hold_is_refused(scheduler, body, arguments, words):
    with pytest.raises(ArgumentError, match=words):
        await scheduler.submit(captured(body), ramp(), *arguments)


@gpu_only
@pytest.mark.parametrize(
    "kind", ["item", "branch", "get", "cublas", "random", "cupy random", "rebinding", "upload", "default stream"]
)
async def test_what_cannot_be_captured_fails_alone_and_says_why(scheduler, torch, kind):
    state, host = {"h": xp.zeros(8, "float32")}, torch.ones(8)

    def elsewhere(x):
        y = torch.empty_like(x)
        with torch.cuda.stream(torch.cuda.default_stream()):
            torch.add(x, 1, out=y)
        return y

    body, arrays, words = {
        "item": (lambda x: x * x.sum().item(), "torch", r"item\(\).*on the GPU"),
        "branch": (lambda x: x if x[0] > 0 else -x, "torch", r"if x\[0\] > 0.*where\(\)"),
        "get": (lambda x: x.get(), "cupy", r"x.get\(\)"),
        "cublas": (lambda x: x.reshape(2, 4) @ x.reshape(4, 2), "cupy", "@.*use PyTorch"),
        "random": (lambda x: x + torch.rand_like(x), "torch", "rand_like.*random numbers"),
        "cupy random": (lambda x: x + xp.random.random(8), "cupy", "random"),
        "rebinding": (lambda x: state.update(h=state["h"] + x), "cupy", "in place"),
        "upload": (lambda x: x + host.to("cuda", non_blocking=True), "torch", "host"),
        "default stream": (elsewhere, "torch", "another stream"),
    }[kind]
    good = captured(lambda x: x + 1, arrays="torch")
    others = [scheduler.submit(good, ramp(n)) for n in range(4)]
    with pytest.raises(ArgumentError, match=f"cannot be captured.*{words}"):
        await scheduler.submit(captured(body, arrays=arrays), ramp(1))
    others.append(scheduler.submit(good, ramp(4)))
    assert [result[0] for result in await asyncio.gather(*others)] == [1, 2, 3, 4, 5]
    assert torch.rand(1, device="cuda").item() < 1


@gpu_only
async def test_other_work_goes_on_during_a_capture(scheduler, torch):
    inside, may_go_on, calls = threading.Event(), threading.Event(), []

    def slow(x):
        calls.append(1)
        if len(calls) == 2:
            inside.set()
            may_go_on.wait(10)
        return x + 1

    await scheduler.compile(twice)
    job = scheduler.submit(captured(slow, arrays="torch"), ramp())
    await asyncio.to_thread(inside.wait, 10)
    assert (await scheduler.submit(twice, ramp(), out(8, "float32"), 8, threads=8))[1] == 2
    assert await scheduler.submit(lambda: torch.rand(4, device="cuda").sum().item()) < 4
    assert not job.done()
    may_go_on.set()
    assert (await job)[0] == 1


@gpu_only
async def test_a_graph_keeps_its_temporaries_plans_and_workspaces(scheduler, torch):
    weights = torch.randn(64, 64, device="cuda")

    def mixed(x):
        spectra = sum(xp.abs(xp.fft.fft(x, n)[:, :64]) for n in range(64, 84))  # more plans than CuPy's cache holds
        return torch.from_dlpack(spectra.__dlpack__(stream=-1)) @ weights

    work, x = captured(mixed), np.random.default_rng(0).random((4, 64), "float32")
    expected = await scheduler.submit(work, x)
    torch._C._cuda_clearCublasWorkspaces()
    torch.cuda.empty_cache()
    xp.get_default_memory_pool().free_all_blocks()
    bystanders = [torch.full((1 << n,), 7.0, device="cuda") for n in range(4, 24)]
    np.testing.assert_allclose(await scheduler.submit(work, 2 * x), 2 * expected, rtol=1e-3, atol=1e-2)
    assert all((each == 7).all() for each in bystanders)


def small_model(torch):
    torch.manual_seed(0)
    layers = torch.nn.Conv1d(2, 4, 3), torch.nn.GELU(), torch.nn.Flatten(), torch.nn.Linear(24, 5)
    return torch.nn.Sequential(*layers).eval().to("cuda" if ON_GPU else "cpu")


def plainly(torch, model, x):
    return model(torch.from_numpy(x).to("cuda" if ON_GPU else "cpu")).detach().cpu().numpy()


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("compiled", [False, pytest.param(True, marks=gpu_only)])
async def test_a_model(scheduler, torch, compiled):
    model = small_model(torch)
    work = captured(torch.compile(model) if compiled else model, instances=2)
    inputs = [ramp(n, 16).reshape(1, 2, 8) for n in range(40)]
    results = [await scheduler.submit(work, inputs[0])]
    results += await asyncio.gather(*(scheduler.submit(work, x) for x in inputs[1:]))
    np.testing.assert_allclose(results, [plainly(torch, model, x) for x in inputs], rtol=1e-2, atol=1e-2)


@gpu_only
async def test_tensors_on_the_gpu_and_autocast(scheduler, torch):
    def work(x):
        return x.add_(1) @ x

    work, x = captured(work), torch.zeros(4, 4, device="cuda")
    for n in range(1, 7):
        with torch.autocast("cuda", torch.bfloat16, enabled=n > 3):
            version, job = x._version, scheduler.submit(work, x)
        y = await job
        assert (y.dtype, y[0, 0].item()) == (torch.bfloat16 if n > 3 else torch.float32, 4 * n * n)
        assert x._version > version


@gpu_only
@pytest.mark.filterwarnings("ignore")
async def test_triton_and_numba_launches_inside(scheduler, torch):
    from capture_kernels import in_numba, in_triton

    work = captured(lambda x: in_numba(in_triton(x)), arrays="torch")
    for n in range(3):
        np.testing.assert_array_equal(await scheduler.submit(work, ramp(n)), 2 * (ramp(n) + 1))


@pytest.mark.parametrize("resident", [False, True])
async def test_a_model_with_state_is_a_step(scheduler, torch, resident):
    model = small_model(torch)
    count = torch.zeros((), device="cuda" if ON_GPU else "cpu")
    graph = Graph()
    step = captured(lambda x, y: y.copy_(model(x) + count.add_(1)), arrays="torch")
    graph.add(step, read(graph.input("x", (1, 2, 8), "float32")), graph.output("y", (1, 5), "float32"))
    running = await scheduler.resident(graph) if resident else None
    for n in range(1, 4):
        x = ramp(n, 16).reshape(1, 2, 8)
        result = await (running.step(x=x) if resident else scheduler.replay(graph, x=x))
        np.testing.assert_allclose(result["y"], plainly(torch, model, x) + n, rtol=1e-2, atol=1e-2)


async def test_it_is_a_task_of_a_repeat(scheduler):
    def double(x):
        x *= 2

    x = ramp()
    async with scheduler.flow() as flow:
        data = flow.data(x)
        async with flow.repeat(5):
            flow.submit(captured(double), data)
    np.testing.assert_array_equal(x, 32 * ramp())


async def test_small_batches_stay_right_once_they_are_warm(scheduler):
    """By then they take the path of a plain call, which must neither count as a job nor wait for a barrier."""
    double = aiogpu.function(capture=True, max_batch=4)(lambda x: 2 * x)
    for n in range(40):
        jobs = [scheduler.submit(double, np.float32([[n + row]])) for row in range(1 + n % 2)]
        await scheduler.barrier()
        assert [job.result().item() for job in jobs] == [2 * (n + row) for row in range(len(jobs))]
    assert scheduler.stats()["jobs"]["done"] == 60
