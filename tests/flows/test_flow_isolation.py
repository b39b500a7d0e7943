"""What must not reach a task: the failures of others, and the caller's later changes."""

import asyncio
import contextlib
import gc
import weakref

import numpy as np
import pytest
from flow_kit import N, add_one, axpy, botch, both_ways, double, ramp, smooth, zeros

from aiogpu import ArgumentError, BusyError, DependencyError, Graph, Scheduler, out, read, rw, write
from support import DEVICE, inc, twice


def quadrupler():
    """It fails if `n` is no whole number."""
    graph = Graph()
    between = graph.buffer(N, "float32")
    graph.add(twice, graph.input("x", N, "float32"), between, graph.input("n", (), "float64"), threads=N)
    graph.add(twice, between, graph.output("y", N, "float32"), N, threads=N)
    return graph


@pytest.mark.client
@both_ways
async def test_a_repeat_runs_after_a_failure_that_it_does_not_depend_on(scheduler, deferred):
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(zeros())
        with contextlib.suppress(ArgumentError):
            await botch(flow, flow.data(ramp()), flow.data(zeros()))
        async with flow.repeat(10):
            add_one(flow, x)
        assert (await x.get() == 10).all()
        with pytest.raises(ArgumentError):
            await flow.fence()


@pytest.mark.client
async def test_a_repeat_that_stops_early_spoils_all_that_it_writes(scheduler):
    xs = zeros()
    async with scheduler.flow() as flow:
        x, y, z = flow.data(xs), flow.data(ramp()), flow.data(zeros())
        async with flow.repeat(100_000) as loop:
            add_one(flow, x, priority=1)  # No graph holds a priority, so the rounds are sent one by one.
            botch(flow, y, z)
        assert loop.rounds < 100_000
        with pytest.raises(ArgumentError):
            await x.get()
        with pytest.raises(ArgumentError):
            await flow.fence()
    assert not xs.any()


@pytest.mark.client
@pytest.mark.parametrize("is_known", [False, True])
async def test_a_failed_loop_over_devices_does_not_fail_the_next(scheduler, is_known):
    async with scheduler.flow() as flow:
        x, spoiled, y = flow.data(ramp()), flow.data(zeros()), flow.data(zeros())
        botch(flow, x, spoiled)
        failing = axpy(flow, 1.0, x, spoiled, devices=[0, 0])
        if is_known:
            with pytest.raises(DependencyError):
                await failing
        axpy(flow, 1.0, x, y, devices=[0, 0])
        assert (await y.get() == ramp()).all()
        with pytest.raises(ArgumentError):
            await flow.fence()


@pytest.mark.client
@pytest.mark.parametrize("is_known", [False, True])
async def test_a_graphs_buffer_starts_afresh_after_a_failure(scheduler, is_known):
    graph = quadrupler()
    async with scheduler.flow() as flow:
        x, y, z = flow.data(ramp()), flow.data(zeros()), flow.data(zeros())
        failing = flow.submit(graph, x=x, y=y, n=0.5)
        if is_known:
            with pytest.raises(ArgumentError):
                await failing
        flow.submit(graph, x=x, y=z, n=N)
        assert (await z.get() == 4 * ramp()).all()
        with pytest.raises(ArgumentError, match=r"0\.5"):
            await flow.fence()


@pytest.mark.client
async def test_harm_spreads_backwards_through_a_repeat_that_holds_a_graph(scheduler):
    graph, last = quadrupler(), zeros()
    async with scheduler.flow() as flow:
        x, bad, junk, fine, middle = (flow.data(ramp()) for _ in range(5))
        smooth(flow, x, bad, reach=2, devices=[0, 0], halo=1)
        flow.submit(graph, x=bad, y=junk, n=N)
        end = flow.data(last)
        async with flow.repeat(3):
            flow.submit(graph, x=x, y=fine, n=N)
            double(flow, middle, end)
            double(flow, bad, middle)
        with pytest.raises(ArgumentError, match="halo"):
            await flow.fence()
    assert not last.any()


@pytest.mark.client
async def test_to_await_a_graph_waits_for_no_later_loop(scheduler):
    async with scheduler.flow() as flow:
        x, y, z = (flow.data(ramp()) for _ in range(3))
        task, gate = flow.submit(quadrupler(), x=x, y=y, n=N), asyncio.Future()
        add_one(flow, z, after=gate)
        axpy(flow, 1.0, x, z, devices=[0, 0])
        await task
        gate.set_result(None)
        assert (await z.get() == 2 * ramp() + 1).all()


@pytest.mark.client
async def test_the_task_of_a_graph_stands_for_all_its_steps(scheduler):
    graph = Graph()
    graph.add(inc, graph.output("x", N, "float32"), 0.5, threads=N)
    graph.add(inc, graph.output("y", N, "float32"), N, threads=N)
    async with scheduler.flow() as flow:
        task = flow.submit(graph, x=flow.data(zeros()), y=flow.data(zeros()))
        later = add_one(flow, flow.data(zeros()), after=task)
        with pytest.raises(ArgumentError, match=r"0\.5"):
            await task
        with pytest.raises(DependencyError):
            await later
        with pytest.raises(ArgumentError):
            await flow.fence()


@pytest.mark.client
async def test_to_await_a_loop_reports_a_row_beyond_the_halo(scheduler):
    async with scheduler.flow() as flow:
        with pytest.raises(ArgumentError, match="halo"):
            await smooth(flow, flow.data(ramp()), flow.data(zeros()), reach=2, devices=[0, 0], halo=1)
        with pytest.raises(ArgumentError, match="halo"):
            await flow.fence()


@pytest.mark.client
async def test_flows_inside_one_flow_take_turns(scheduler):
    xs = zeros()
    async with scheduler.flow() as flow:
        async with flow.flow():
            with pytest.raises(BusyError, match="one flow open"):
                await flow.flow().__aenter__()
        async with flow.flow() as inner:
            add_one(inner, inner.data(xs))
        assert (xs == 1).all()


@pytest.mark.client
@both_ways
async def test_the_callers_write_after_a_fence_reaches_a_loop_over_devices(scheduler, deferred):
    data = await scheduler.upload(zeros())
    async with scheduler.flow(deferred=deferred) as flow:
        x, y = flow.data(ramp()), flow.data(data)
        axpy(flow, 1.0, x, y, devices=[0, 0])
        await flow.fence()
        await data.set(zeros() + 100)
        axpy(flow, 1.0, x, y, devices=[0, 0])
    assert (await data.get() == ramp() + 100).all()


@pytest.mark.client
@both_ways
async def test_a_size_is_taken_as_it_is_at_the_call(scheduler, deferred):
    xs, block = zeros(4), [0]
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(xs)
        for sizes in ((1, 1), (2, 2), (3, 4)):
            for block[0] in sizes:
                flow.submit(inc, x, 4, block=block)
            flow.flush()
    assert xs.tolist() == [6, 4, 2, 1]


@pytest.mark.client
async def test_data_of_no_dimensions_is_a_variable_and_a_tile_has_the_whole_shape(scheduler):
    number, ys = np.array(2.0), np.zeros((6, 2))
    async with scheduler.flow() as flow:
        a, y = flow.data(number), flow.data(ys)
        flow.parallel_for(1, "auto old = a; a++; old *= 10; a += old;", a=rw(a))
        flow.parallel_for(ys.shape, "y(i, j) = a + y.shape[j];", a=read(a), y=write(y), devices=[0, 0])
    assert (number, ys.tolist()) == (23, [[29, 25]] * 6)


@pytest.mark.client
async def test_an_open_flow_lets_go_of_the_arrays_of_tasks_that_have_ended(scheduler):
    async with scheduler.flow() as flow:
        given = zeros()
        async with flow.flow() as inner:
            add_one(inner, x := inner.data(given))
            result = await double(inner, x, out(N, "float32"))
        watched = [weakref.ref(given), weakref.ref(result)]
        del given, result
        await flow.fence()
        await asyncio.sleep(0)
        gc.collect()
        assert [each() for each in watched] == [None, None]
        assert 'label="twice"' in flow.dot()


@both_ways
async def test_a_long_flow_keeps_within_max_pending(deferred):
    xs = zeros()
    async with Scheduler([DEVICE], max_pending=8) as scheduler, scheduler.flow(deferred=deferred) as flow:
        x = flow.data(xs)
        for _ in range(300):
            add_one(flow, x)
    assert (xs == 300).all()
