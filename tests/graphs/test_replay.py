"""A graph as a job."""

import asyncio

import numpy as np
import pytest
from graph_kit import Latched, N, a_moment, doubler, equal, frame, soon, summer

import aiogpu
from aiogpu import ArgumentError, DependencyError, Graph, Kernel, Scheduler, rw, write
from support import DEVICE, held, inc, latch, saxpy, twice


def reader(source):
    graph = Graph()
    graph.add(twice, source, graph.output("y", N, "float32"), N, threads=N)
    return graph


@pytest.mark.client
async def test_buffers_keep_their_state_and_replays_their_order(scheduler):
    graph = summer()
    results = await asyncio.gather(*(scheduler.replay(graph, x=np.full(N, n, "float32")) for n in range(40)))
    assert [outputs["y"][0] for outputs in results] == [n * (n + 1) for n in range(40)]


@pytest.mark.parametrize("times", [1, 2, 127, 128, 129, 2000])
async def test_times_runs_it_exactly_that_often_as_one_launch(scheduler, times):
    outputs = await scheduler.replay(summer(), x=frame(1), times=times)
    assert equal(outputs["y"], 2 * times * frame(1))
    assert scheduler.stats()["launches"] == 1


@pytest.mark.client
@pytest.mark.parametrize("times", [0, -1, 1.5, "2", None])
async def test_bad_times_are_refused(scheduler, times):
    with pytest.raises(ArgumentError, match="times"):
        await scheduler.replay(doubler(), x=frame(0), times=times)


@pytest.mark.client
@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({}, "'x' is missing"),
        ({"x": frame(0), "z": 1}, "no input 'z'"),
        ({"x": frame(0), "total": frame(0)}, "no input 'total'"),
        ({"x": frame(0, N + 1)}, "'x'.*64.*65"),
        ({"x": np.zeros(N)}, "'x'.*float32.*float64"),
        ({"x": None}, "'x'"),
        ({"x": "text"}, "'x'"),
    ],
)
async def test_a_bad_input_names_the_port_and_changes_nothing(scheduler, inputs, message):
    graph = summer()
    await scheduler.replay(graph, x=frame(1))
    with pytest.raises(ArgumentError, match=message):
        await scheduler.replay(graph, **inputs)
    assert equal((await scheduler.replay(graph, x=frame(1)))["y"], 4 * frame(1))


@pytest.mark.parametrize("size", [N, 200_000])
async def test_inputs_of_every_kind(scheduler, size):
    graph, x, pinned = doubler(size), frame(1, size), scheduler.pinned(size, "float32")
    pinned[:] = x
    for given in (x, np.repeat(x, 2)[::2], x.tolist(), pinned, await scheduler.upload(x)):
        assert equal((await scheduler.replay(graph, x=given))["y"], 2 * x)


@pytest.mark.gpu_only
async def test_cupy_inputs(scheduler):
    import cupy

    graph, x = doubler(), cupy.asarray(frame(0, 2 * N))
    for given in (x[:N], x[::2]):
        assert equal((await scheduler.replay(graph, x=given))["y"], 2 * given.get())


@pytest.mark.client
async def test_a_small_input_is_copied_at_the_call(scheduler):
    graph, x = doubler(), frame(0)
    job = scheduler.replay(graph, x=x)
    x[:] = -1
    assert equal((await job)["y"], 2 * frame(0))


@pytest.mark.parametrize("role", ["Data input", "NumPy input", "Data constant", "pinned constant"])
async def test_it_is_ordered_among_the_jobs_that_write_what_it_reads(scheduler, role):
    source = {"NumPy": np.zeros, "pinned": scheduler.pinned, "Data": scheduler.zeros}[role.split()[0]](N, "float32")
    graph, inputs = (doubler(), {"x": source}) if "input" in role else (reader(source), {})
    await asyncio.gather(scheduler.replay(graph, **inputs), scheduler.compile(inc))
    async with held(scheduler, source):
        job = scheduler.replay(graph, **inputs)
        later = scheduler.submit(inc, source, N, threads=N)
        await a_moment()
        assert not job.done()
    await later
    assert (await job)["y"].tolist() == [2] + [0] * (N - 1)


@pytest.mark.client
async def test_it_may_write_data_and_later_jobs_see_that(scheduler):
    graph, total = Graph(), scheduler.zeros(N, "float32")
    graph.add(saxpy, 1, graph.input("x", N, "float32"), total, N, threads=N)
    jobs = [scheduler.replay(graph, x=frame(0), times=3), scheduler.submit(inc, total, N, threads=N)]
    jobs.append(scheduler.replay(graph, x=frame(0)))
    assert equal(await total.get(), 4 * frame(0) + 1)
    await asyncio.gather(*jobs)


async def test_a_variable_orders_it_among_jobs_and_keeps_it_on_their_device(pair):
    source = "__device__ float v; __global__ void add(float a) { v += a; } __global__ void get(float* y) { *y = v; }"
    graph, gate = Graph(), asyncio.get_running_loop().create_future()
    graph.add(Kernel(source, "get"), graph.output("y", (), "float32"), threads=1)
    await asyncio.gather(pair.compile(Kernel(source, "add")), pair.compile(Kernel(source, "get")))
    adding = pair.submit(Kernel(source, "add"), 5, threads=1, after=gate)
    replays = asyncio.gather(*(pair.replay(graph.copy()) for _ in range(3)))
    await a_moment()
    gate.set_result(None)
    await adding
    assert [outputs["y"] for outputs in await replays] == [5] * 3


@pytest.mark.client
async def test_a_graph_that_has_grown_runs_its_new_steps(scheduler):
    graph = doubler()
    before = scheduler.replay(graph, x=frame(0))
    graph.add(inc, graph.ports["y"], N, threads=N)
    assert equal((await scheduler.replay(graph, x=frame(0)))["y"], 2 * frame(0) + 1)
    assert equal((await before)["y"], 2 * frame(0))


async def test_copies_schedulers_and_residents_have_their_own_buffers(scheduler, pair):
    graph = summer()
    await scheduler.replay(graph, x=frame(1))
    assert equal((await scheduler.replay(graph.copy(), x=frame(1)))["y"], 2 * frame(1))
    assert equal((await pair.replay(graph, x=frame(1)))["y"], 2 * frame(1))
    async with scheduler.resident(graph) as resident:
        assert equal((await resident.step(x=frame(1)))["y"], 2 * frame(1))
    assert equal((await scheduler.replay(graph, x=frame(1)))["y"], 4 * frame(1))


async def test_it_stays_on_the_device_of_its_first_replay(pair):
    graph = summer()
    jobs = [pair.replay(graph, x=frame(0), device=1, name="first"), pair.replay(graph, x=frame(0))]
    await asyncio.gather(*jobs)
    assert ([job.device for job in jobs], jobs[0].name) == ([1, 1], "first")
    with pytest.raises(ArgumentError, match="copy"):
        await pair.replay(graph, x=frame(0), device=0)
    with pytest.raises(ArgumentError, match="host"):
        await pair.replay(doubler(), x=frame(0), device="host")


@pytest.mark.client
async def test_an_input_may_have_the_name_of_an_option(scheduler):
    graph = Graph()
    graph.add(twice, graph.input("device", N, "float32"), graph.output("y", N, "float32"), N, threads=N)
    assert equal((await scheduler.replay(graph, device=frame(1)))["y"], 2 * frame(1))


@pytest.mark.client
async def test_cancelled_while_queued_it_never_runs(scheduler):
    graph, gate = summer(), asyncio.get_running_loop().create_future()
    await scheduler.replay(graph, x=frame(1))
    job = scheduler.replay(graph, x=frame(100), after=gate)
    await a_moment()
    job.cancel()
    await job.settled()
    assert equal((await scheduler.replay(graph, x=frame(1)))["y"], 4 * frame(1))


async def test_cancelled_while_running_its_effects_stand(scheduler):
    latched = Latched(scheduler)
    with latched.shut():
        job = scheduler.replay(latched.graph, x=frame(1))
        await soon(latched.started.wait())
        job.cancel()
    assert equal((await scheduler.replay(latched.graph, x=frame(1)))["y"], 4 * frame(1))


async def test_a_timeout_ends_the_await(scheduler):
    latched = Latched(scheduler)
    with latched.shut(), pytest.raises(aiogpu.JobTimeoutError):
        await scheduler.replay(latched.graph, x=frame(1), timeout=0.02)


async def test_the_signals_of_a_resident_are_refused(scheduler):
    graph = Graph()
    graph.add(latch, graph.data_ready, graph.tear_down, None, threads=1)
    with pytest.raises(ArgumentError, match="signals"):
        await scheduler.replay(graph)


async def test_buffers_survive_eviction():
    size = 1 << 16
    async with Scheduler([DEVICE], memory_limit=2 << 20) as scheduler:
        graphs = [summer(size) for _ in range(4)]
        for turn in (1, 2, 3):
            for n, graph in enumerate(graphs):
                assert equal((await scheduler.replay(graph, x=frame(n, size)))["y"], 2 * turn * frame(n, size))
        assert scheduler.stats()["devices"][0]["evictions"]


@pytest.mark.client
@pytest.mark.parametrize("is_first", [False, True])
@pytest.mark.parametrize("access", [write, rw])
async def test_only_a_replay_that_reads_a_failed_output_fails(scheduler, access, is_first):
    ones, data, graph = await scheduler.upload(np.ones(N, "float32")), scheduler.zeros(N, "float32"), Graph()
    graph.add(twice, ones, access(data), N, threads=N)
    if not is_first:
        await scheduler.replay(graph)
    failing, replay = scheduler.submit(inc, data, 0.5, threads=N), scheduler.replay(graph)
    outcomes = await asyncio.gather(replay, failing, return_exceptions=True)
    assert [*map(type, outcomes)] == [dict if access is write else DependencyError, ArgumentError]


async def test_a_graph_that_can_never_fit_fails():
    async with Scheduler([DEVICE], memory_limit=1 << 20) as scheduler:
        graph = Graph()
        graph.buffer(1 << 20, "float32")
        for start in (scheduler.replay, scheduler.resident):
            with pytest.raises(aiogpu.OutOfMemoryError):
                await soon(start(graph))


@pytest.mark.gpu_only
async def test_independent_branches_run_side_by_side(scheduler):
    graph, gate = Graph(), scheduler.flag()
    branches = [(scheduler.flag(), scheduler.pinned(1, "float32")) for _ in range(2)]
    for started, ended in branches:
        graph.add(latch, started, gate, ended, threads=1)
    job = scheduler.replay(graph)
    await soon(asyncio.gather(*(started.wait() for started, _ in branches)))
    seen, gate.value = [ended[0] for _, ended in branches], 1
    await job
    assert seen == [0, 0]
