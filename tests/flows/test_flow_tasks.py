"""Logical data and tasks."""

import asyncio
import threading

import numpy as np
import pytest
from flow_kit import N, add_one, add_up, axpy, both_ways, double, ramp, zeros

from aiogpu import ArgumentError, BusyError, ClosedError, Graph, Kernel, out, read, reduce, rw, write
from support import inc, saxpy, twice


@pytest.mark.client
@both_ways
async def test_arrays_are_written_back_at_the_end(scheduler, deferred):
    xs, ys = ramp(), zeros()
    async with scheduler.flow(deferred=deferred) as flow:
        x, y, scratch = flow.data(xs), flow.data(ys), flow.data(shape=N, dtype="float32")
        double(flow, x, scratch)
        add_one(flow, x)
        double(flow, scratch, y)
        assert (await y.get() == 4 * ramp()).all()
        assert not ys.any()
    assert (xs == ramp() + 1).all()
    assert (ys == 4 * ramp()).all()


@pytest.mark.client
@both_ways
async def test_get_takes_its_place_when_it_is_called(scheduler, deferred):
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(zeros())
        add_one(flow, x)
        earlier = x.get()
        await add_one(flow, x)
        assert (await earlier == 1).all()


@pytest.mark.client
async def test_strided_and_read_only_arrays(scheduler):
    whole, constant = zeros(2 * N), ramp()
    constant.flags.writeable = False
    async with scheduler.flow() as flow:
        x = flow.data(constant, name="constant")
        double(flow, x, flow.data(whole[::2]))
        add_one(flow, flow.data(whole[1::2]))
        with pytest.raises(ArgumentError, match=r"constant.*read-only"):
            add_one(flow, x)
    assert (whole[::2] == 2 * ramp()).all()
    assert (whole[1::2] == 1).all()


@pytest.mark.client
async def test_memory_has_one_owner(scheduler):
    xs = zeros()
    async with scheduler.flow() as flow:
        x = flow.data(xs, name="whole")
        assert flow.data(xs) is flow.data(xs[:]) is flow.data(x) is x
        with pytest.raises(ArgumentError, match="part overlaps that of whole"):
            flow.data(xs[3:], name="part")
        with pytest.raises(ArgumentError, match="behind <data whole"):
            flow.submit(inc, xs[3:], 1, threads=1)


@pytest.mark.client
@both_ways
async def test_the_callers_data_is_used_where_it_is(scheduler, deferred):
    data = await scheduler.upload(ramp())
    async with scheduler.flow(deferred=deferred) as flow:
        for _ in range(200):
            add_one(flow, flow.data(data))
        flow.flush()
        assert (await data.get() == ramp() + 200).all()
    assert (await data.get() == ramp() + 200).all()


@pytest.mark.client
@both_ways
async def test_other_arguments_are_taken_at_once(scheduler, deferred):
    xs = ramp()
    async with scheduler.flow(deferred=deferred) as flow:
        y = flow.data(shape=N, dtype="float32")
        double(flow, xs, y)
        xs[:] = 0
        assert (await flow.submit(twice, y, out(N, "float32"), N, threads=N) == 4 * ramp()).all()


@both_ways
async def test_functions_on_a_device_and_on_the_host(scheduler, deferred):
    def square(x, y):
        y[:] = x * x

    ys = zeros()
    async with scheduler.flow(deferred=deferred) as flow:
        x, y = flow.data(ramp()), flow.data(ys)
        flow.submit(square, read(x), write(y))
        seen = flow.submit(lambda y: (type(y), y.sum()), read(y), device="host")
        flow.submit(lambda y: np.negative(y, out=y), rw(y), device="host")
        add_one(flow, y)
        assert await seen == (np.ndarray, (ramp() ** 2).sum())
    assert (ys == 1 - ramp() ** 2).all()


@both_ways
async def test_readers_run_side_by_side(scheduler, deferred):
    meeting = threading.Barrier(2, timeout=30)
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(ramp())
        readers = [flow.submit(lambda _: meeting.wait(), read(x), device="host") for _ in range(2)]
        assert sorted(await asyncio.gather(*readers)) == [0, 1]


@both_ways
async def test_a_token_orders_tasks_and_is_not_passed(scheduler, deferred):
    order, release = [], threading.Event()
    async with scheduler.flow(deferred=deferred) as flow:
        token = flow.token()
        flow.submit(lambda: release.wait(30) and order.append("first"), token, device="host")
        flow.submit(order.append, "second", read(token), device="host")
        await flow.submit(order.append, "free", device="host")
        release.set()
    assert order == ["free", "first", "second"]


@pytest.mark.client
@both_ways
async def test_kernels_and_bodies_take_tokens_and_after(scheduler, deferred):
    ys = zeros()
    async with scheduler.flow(deferred=deferred) as flow:
        x, y, token = flow.data(ramp()), flow.data(ys), flow.token()
        first = flow.submit(inc, x, token, N, threads=N)
        axpy(flow, 2.0, x, y, token=token)
        add_one(flow, y, after=first)
    assert (ys == 2 * ramp() + 3).all()


@pytest.mark.client
@both_ways
async def test_a_graph_is_a_chain_of_kernels(scheduler, deferred):
    graph = Graph()
    a, given = graph.input("a", (), "float32"), graph.input("x", N, "float32")
    buffer, total = graph.buffer(N, "float32", init=1), graph.output("y", N, "float32")
    graph.add(saxpy, a, given, buffer, N, threads=N)
    graph.add(saxpy, 1.0, buffer, total, N, threads=N)
    ys = zeros()
    async with scheduler.flow(deferred=deferred) as flow:
        x, y = flow.data(ramp()), flow.data(ys)
        flow.submit(graph, a=3, x=x, y=y)
        async with flow.repeat(2):
            flow.submit(graph, a=3, x=x, y=y)
        with pytest.raises(ArgumentError, match=r"'y'.* is missing"):
            flow.submit(graph, a=3, x=x)
    assert (ys == 3 * (1 + 3 * ramp())).all()


@pytest.mark.client
async def test_a_kernel_may_reduce_for_itself(scheduler):
    async with scheduler.flow() as flow:
        count = flow.data(np.array([7], "float32"))
        flow.submit(inc, reduce(count, init=False), 1, threads=1)
        assert await count.get() == 8
        flow.submit(inc, reduce(count), 1, threads=1)
        assert await count.get() == 1


@pytest.mark.client
async def test_a_kernels_variables_keep_the_order_of_submission(scheduler):
    ticket = Kernel("__device__ float last; __global__ void ticket(float* x) { *x = ++last; }")
    early, late = zeros(1), zeros(1)
    async with scheduler.flow(deferred=True) as flow:
        x, y = flow.data(early), flow.data(late)
        add_one(flow, x), add_one(flow, y)
        flow.submit(ticket, x, threads=1)
        flow.submit(ticket, y, threads=1)
        for _ in range(5):  # They would rank the second ahead of the first.
            add_one(flow, y)
    assert (early, late) == (1, 7)


@pytest.mark.client
async def test_phases_and_counts(scheduler):
    async with scheduler.flow(deferred=True) as flow:
        x = flow.data(zeros())
        tasks = [add_one(flow, x) for _ in range(3)]
        await asyncio.sleep(0)
        assert (flow.phase, flow.task_count, flow.submission_time) == ("setup", 3, 0)
        await flow.fence()
        assert flow.phase == "submitted"
        assert flow.submission_time > 0
        assert all(task.job.done() for task in tasks)
    assert flow.phase == "finalized"


@pytest.mark.client
@both_ways
async def test_a_nested_flow(scheduler, deferred):
    outer, inner = ramp(), zeros()
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(outer)
        add_one(flow, x)
        async with flow.flow() as child:
            y = child.data(inner, name="inner")
            double(child, x, y)
            add_one(child, child.data(outer))
        assert (inner == 2 * ramp() + 2).all()
        assert (outer == ramp()).all()
        with pytest.raises(ClosedError, match=r"inner.*has ended"):
            double(flow, x, y)
    assert (outer == ramp() + 2).all()
    assert flow.task_count == 3


@pytest.mark.client
@both_ways
async def test_frozen_for_reading(scheduler, deferred):
    async with scheduler.flow(deferred=deferred) as flow:
        x, y = flow.data(ramp(), name="ice"), flow.data(zeros())
        add_one(flow, x), flow.flush(), add_one(flow, x)
        async with x.frozen("read") as array:
            assert (array == ramp() + 2).all()
            assert not array.flags.writeable
            with pytest.raises(BusyError, match=r"inc cannot write <data ice.*frozen"):
                add_one(flow, x)
            double(flow, x, y)
        add_one(flow, x)
        assert (await y.get() == 2 * ramp() + 4).all()
        assert (await x.get() == ramp() + 3).all()


@pytest.mark.parametrize("device", ["host", 1])
async def test_frozen_for_writing(pair, device):
    xs = ramp()
    async with pair.flow() as flow:
        x, total = flow.data(xs), flow.data(shape=())
        async with x.frozen("rw", device) as array:
            array *= 2
            with pytest.raises(BusyError, match="cannot read"):
                add_up(flow, x, total)
        add_one(flow, x)
    assert (xs == 2 * ramp() + 1).all()


@both_ways
async def test_on_sets_the_default_place(pair, deferred):
    async with pair.flow(deferred=deferred) as flow:
        x, y = flow.data(ramp()), flow.data(zeros())
        with flow.on(1):
            tasks = [add_one(flow, x), add_one(flow, x, device=0)]
            with flow.on("host"):
                tasks.append(flow.submit(len, read(x)))
                with pytest.raises(ArgumentError, match="needs a device"):
                    axpy(flow, 1.0, x, y)
            tasks.append(axpy(flow, 1.0, x, y))
        assert (await y.get() == ramp() + 2).all()
    assert [task.job.device for task in tasks] == [1, 0, "host", 1]


async def test_scratch_must_be_written_first(scheduler):
    async with scheduler.flow() as flow:
        x, y = flow.data(shape=N, dtype="float32", name="fresh"), flow.data(zeros())
        for use in (x.get, lambda: double(flow, x, y), lambda: axpy(flow, 1.0, y, x)):
            with pytest.raises(ArgumentError, match=r"reads <data fresh.*nothing has written"):
                use()
        assert flow.task_count == 0


@pytest.mark.client
async def test_a_flow_is_used_only_inside_its_block(scheduler):
    flow = scheduler.flow()
    with pytest.raises(ClosedError, match="async with"):
        flow.data(zeros())
    async with flow:
        x = flow.data(zeros(), name="old")
        async with scheduler.flow() as other:
            with pytest.raises(ArgumentError, match=r"old.*another flow"):
                add_one(other, x)
    for use in (flow.token, flow.flush, flow.fence, flow.flow, x.get):
        with pytest.raises(ClosedError, match="has ended"):
            use()
    with pytest.raises(ClosedError, match="has ended"):
        add_one(flow, x)
    with pytest.raises(ClosedError, match="only once"):
        await flow.__aenter__()


@pytest.mark.client
async def test_bad_calls_are_refused(scheduler):
    async with scheduler.flow() as flow:
        for keywords in ({}, {"array": zeros(), "shape": 3}, {"shape": -1}, {"shape": 3, "name": 5}):
            with pytest.raises(ArgumentError):
                flow.data(**keywords)
        with pytest.raises(ArgumentError, match="a Kernel, a function or a Graph"):
            flow.submit(3)
        with pytest.raises(ArgumentError, match="at most"), flow.on(99):
            pass
        with pytest.raises(ArgumentError, match="mode"):
            await flow.data(zeros()).frozen("thaw").__aenter__()
