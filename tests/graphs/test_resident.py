"""A resident that the host drives."""

import asyncio
import contextlib
import gc

import numpy as np
import pytest
from graph_kit import Latched, N, a_moment, doubler, equal, eventually, frame, soon, spin, summer

from aiogpu import ArgumentError, BusyError, ClosedError, Graph, Scheduler
from support import DEVICE, held, inc, twice

BAD_INPUTS = [
    ({"z": frame(0)}, "no input 'z'"),
    ({"x": frame(0)}, "'other' is missing"),
    ({"x": frame(0, 3), "other": 1}, "'x'.*64"),
    ({"x": frame(0).reshape(8, 8), "other": 1}, "'x'"),
    ({"x": np.zeros(N), "other": 1}, "'x'.*float32.*float64"),
    ({"x": 1.0, "other": 1}, "'x'"),
    ({"x": frame(0), "other": 1.5}, "'other'"),
    ({"x": frame(0), "other": 2**40}, "'other'"),
    ({"x": frame(0), "other": None}, "'other'"),
]


@pytest.mark.client
async def test_steps_keep_state_and_return_copies(scheduler, engine):
    async with scheduler.resident(summer(), engine=engine) as resident:
        results = [await resident.step(x=frame(1)) for _ in range(5)]
        assert resident.iterations == 5
    assert equal([outputs["y"] for outputs in results], [2 * n * frame(1) for n in range(1, 6)])


async def test_by_hand(scheduler, engine):
    async with scheduler.resident(doubler(), engine=engine) as resident:
        assert not resident.result_ready()
        assert resident.data_ready(x=frame(1)) == 1
        first = await resident.result()
        assert resident.result_ready()
        assert equal((await resident.result())["y"], first["y"])
        resident.inputs["x"][:] = frame(2)
        assert resident.data_ready() == 2
        spin(resident)
        assert equal(resident.outputs["y"], 2 * frame(2))
        assert equal(first["y"], 2 * frame(1))
        with pytest.raises(TypeError):
            resident.inputs["x"] = frame(3)


async def test_result_waits_for_the_first_iteration(scheduler):
    async with scheduler.resident(doubler()) as resident:
        waiters = asyncio.gather(resident.result(), resident.result())
        await a_moment()
        assert not waiters.done()
        resident.data_ready(x=frame(1))
        assert equal([outputs["y"] for outputs in await soon(waiters)], [2 * frame(1)] * 2)


@pytest.mark.client
@pytest.mark.parametrize("size", [N, 200_000])
async def test_concurrent_callers_queue_and_each_gets_its_own_result(scheduler, size):
    async with scheduler.resident(summer(size)) as resident:
        results = await asyncio.gather(*(resident.step(x=np.full(size, n, "float32")) for n in range(20)))
    assert [set(outputs["y"][::7]) for outputs in results] == [{n * (n + 1)} for n in range(20)]


async def test_a_bad_input_names_the_port_and_changes_nothing(scheduler):
    graph = summer()
    graph.input("other", (), "int32")
    async with scheduler.resident(graph) as resident:
        await resident.step(x=frame(1), other=0)
        for inputs, message in BAD_INPUTS:
            with pytest.raises(ArgumentError, match=message):
                await resident.step(**inputs)
            with pytest.raises(ArgumentError, match=message):
                resident.data_ready(**inputs)
        with pytest.raises(ArgumentError, match="'x', 'other' is missing"):
            await resident.step()
        assert resident.data_ready() == 2
        assert equal((await resident.result())["y"], 4 * frame(1))


@pytest.mark.client
@pytest.mark.parametrize(
    "options",
    [{"engine": "fast"}, {"lease": -1}, {"lease": "1"}, {"lifetime": float("nan")}, {"lifetime": -1}, {"device": 9}],
    ids=str,
)
async def test_a_bad_option_is_named(scheduler, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        await scheduler.resident(doubler(), **options)


async def test_data_ready_during_an_iteration_is_busy_and_changes_nothing(scheduler, engine):
    latched = Latched(scheduler)
    async with scheduler.resident(latched.graph, engine=engine) as resident:
        with latched.shut():
            resident.data_ready(x=frame(1))
            await eventually(lambda: resident.result_ready() or latched.started.value)
            for inputs in ({}, {"x": frame(9)}):
                with pytest.raises(BusyError):
                    resident.data_ready(**inputs)
            assert not resident.result_ready()
            assert equal(resident.inputs["x"], frame(1))
        assert equal((await resident.result())["y"], 2 * frame(1))
        await a_moment()
        assert resident.iterations == 1


async def test_a_cancelled_step_never_hands_its_result_to_another(scheduler, engine):
    latched = Latched(scheduler)
    async with scheduler.resident(latched.graph, engine=engine) as resident:
        with latched.shut():
            running, queued, kept = (asyncio.create_task(resident.step(x=frame(n))) for n in (1, 20, 300))
            await soon(latched.started.wait())
            running.cancel()
            queued.cancel()
            await a_moment()
            assert not kept.done()
        assert equal((await soon(kept))["y"], 2 * (frame(1) + frame(300)))
        assert (running.cancelled(), queued.cancelled(), resident.iterations) == (True, True, 2)


@pytest.mark.client
async def test_a_large_step_cancelled_at_any_point_leaves_the_next_its_own_input(scheduler):
    size = 1 << 21
    async with scheduler.resident(doubler(size)) as resident:
        stale, fresh = np.full(size, -1, "float32"), np.ones(size, "float32")
        for turns in (1, 2, 3, 5, 8, 30):
            doomed = asyncio.create_task(resident.step(x=stale))
            for _ in range(turns):
                await asyncio.sleep(0)
            doomed.cancel()
            assert ((await resident.step(x=fresh))["y"] == 2).all()


@pytest.mark.client
async def test_a_loop_of_steps_lets_other_tasks_run(scheduler):
    async with scheduler.resident(doubler()) as resident:
        other, x = asyncio.create_task(asyncio.sleep(0.005)), frame(0)
        while not other.done():
            await resident.step(x=x)
            assert resident.iterations < 20_000


@pytest.mark.client
async def test_buffers_are_read_and_set_between_iterations(scheduler, engine):
    graph = summer(init=1)
    graph.buffer(3, "int8")
    async with scheduler.resident(graph, engine=engine) as resident:
        ((name, total),) = resident.buffers.items()
        assert (name, total.shape, total.dtype) == ("total", (N,), np.float32)
        assert equal(await total.get(), 1)
        calls = resident.step(x=frame(0)), total.get(), total.set(frame(10)), resident.step(x=frame(0)), total.get()
        _, before, _, outputs, after = await soon(asyncio.gather(*calls))
        assert equal(before, frame(1))
        assert equal(after, frame(10) + frame(0))
        assert equal(outputs["y"], 2 * after)
        with pytest.raises(ArgumentError, match="'total'"):
            await total.set(frame(0, 3))
    with pytest.raises(ClosedError):
        await total.get()


async def test_a_buffer_is_not_touched_during_an_iteration(scheduler):
    latched = Latched(scheduler)
    async with scheduler.resident(latched.graph) as resident:
        with latched.shut():
            resident.data_ready(x=frame(1))
            setting = asyncio.create_task(resident.buffers["total"].set(frame(50)))
            await a_moment()
            assert not setting.done()
        await soon(setting)
        assert equal((await resident.result())["y"], 2 * frame(1))
        assert equal(await resident.buffers["total"].get(), frame(50))


async def test_data_has_the_value_of_the_jobs_before_the_start(scheduler):
    graph, weights = Graph(), scheduler.zeros(N, "float32")
    graph.add(twice, weights, graph.output("y", N, "float32"), N, threads=N)
    await scheduler.compile(inc)
    async with held(scheduler, weights):
        starting = asyncio.ensure_future(scheduler.resident(graph))
        await a_moment()
    async with await starting as resident:
        await scheduler.submit(inc, weights, N, threads=N)
        weights.free()
        assert (await resident.step())["y"].tolist() == [2] + [0] * (N - 1)


@pytest.mark.client
async def test_it_may_not_write_data(scheduler):
    graph = Graph()
    graph.add(inc, scheduler.zeros(N, "float32"), N, threads=N)
    with pytest.raises(ArgumentError, match=r"inc.*constant"):
        await scheduler.resident(graph)


@pytest.mark.client
async def test_workload_graph_is_a_clone(scheduler):
    graph = doubler()
    async with scheduler.resident(graph) as resident:
        graph.add(inc, graph.ports["y"], N, threads=N)
        clone = resident.workload_graph()
        assert equal((await scheduler.replay(clone, x=frame(0)))["y"], 2 * frame(0))
        clone.add(inc, clone.ports["y"], N, threads=N)
        assert (len(resident.workload_graph().steps), resident.handler) == (1, None)
        assert equal((await resident.step(x=frame(0)))["y"], 2 * frame(0))


async def test_stats_time_each_iteration(scheduler, engine):
    latched = Latched(scheduler)
    async with scheduler.resident(latched.graph, engine=engine) as resident:
        assert set(resident.stats()["latency"].values()) == {None}
        for _ in range(9):
            await resident.step(x=frame(0))
        with latched.shut():
            slow = asyncio.create_task(resident.step(x=frame(0)))
            await soon(latched.started.wait())
            await a_moment()
        await slow
    stats = resident.stats()
    assert (stats["engine"], stats["reason"], stats["iterations"]) == (engine, "it was asked for", 10)
    latency = stats["latency"]
    assert 0 <= latency["p50"] <= latency["p99"] <= latency["p99.9"] <= latency["max"]
    assert 0.04 < latency["max"] < 20


async def refuses_everything(resident, message):
    assert not resident.is_launched
    for call in (resident.data_ready, lambda: resident.step(x=frame(0)), resident.result):
        with pytest.raises(ClosedError, match=message):
            await call()
    with pytest.raises(ClosedError, match=message):
        _ = resident.data_ready_device_address


async def test_it_is_launched_from_its_start_to_its_tear_down(scheduler, engine):
    resident = scheduler.resident(doubler(), engine=engine)
    await refuses_everything(resident, "not started")
    for ports in ("inputs", "outputs"):
        with pytest.raises(ClosedError, match="not started"):
            getattr(resident, ports)
    assert await resident is resident
    assert resident.is_launched
    await soon(asyncio.gather(resident.tear_down(), resident.tear_down()))
    await resident.tear_down()
    assert not resident.stats()["on_device"]
    await refuses_everything(resident, "torn down")
    with pytest.raises(ClosedError):
        resident.result_ready()


@pytest.mark.client
@pytest.mark.parametrize("has_started", [False, True])
async def test_once_torn_down_it_cannot_be_entered(scheduler, has_started):
    resident = scheduler.resident(doubler())
    if has_started:
        await resident
    await resident.tear_down()
    with pytest.raises(ClosedError):
        await resident


async def test_tear_down_during_an_iteration(scheduler, engine):
    latched = Latched(scheduler)
    resident = await scheduler.resident(latched.graph, engine=engine)
    with latched.shut():
        waiters = [resident.step(x=frame(1)), resident.step(x=frame(2)), resident.buffers["total"].get()]
        outcomes = asyncio.gather(*waiters, return_exceptions=True)
        await soon(latched.started.wait())
        ending = asyncio.create_task(resident.tear_down())
        await a_moment()
        assert not ending.done()
    running, *queued = await soon(outcomes)
    await soon(ending)
    assert equal(running["y"], 2 * frame(1))
    assert ([type(outcome) for outcome in queued], resident.iterations) == ([ClosedError] * 2, 1)


@pytest.mark.parametrize("lease", [0.01, None])
async def test_its_lifetime_ends_it_and_those_who_wait(scheduler, lease):
    async with scheduler.resident(doubler(), lifetime=0.2, lease=lease) as resident:
        with pytest.raises(ClosedError, match="lifetime"):
            await soon(resident.result())
        await refuses_everything(resident, "lifetime")
        assert not resident.stats()["on_device"]


async def test_its_lifetime_needs_no_turn_of_the_loop(scheduler):
    async with scheduler.resident(doubler(), lifetime=0.2) as resident:
        with pytest.raises(ClosedError, match="lifetime"):
            spin(resident)


async def test_tear_down_does_not_wait_for_its_lifetime(scheduler):
    resident = await scheduler.resident(doubler(), lifetime=3600)
    assert equal((await resident.step(x=frame(0)))["y"], 2 * frame(0))
    await soon(resident.tear_down())
    await refuses_everything(resident, "torn down")


@pytest.mark.parametrize("lease", [0.01, None])
async def test_closing_the_scheduler_ends_it(engine, lease):
    async with Scheduler([DEVICE]) as scheduler:
        resident = await scheduler.resident(doubler(), engine=engine, lease=lease)
        waiter = asyncio.create_task(resident.result())
        await asyncio.sleep(0)
    with pytest.raises(ClosedError):
        await soon(waiter)
    await refuses_everything(resident, "closed")
    await soon(resident.tear_down())
    await eventually(lambda: not resident.stats()["on_device"])


@pytest.mark.parametrize("ending", ["torn down", "dropped", "expired"])
async def test_its_memory_comes_back(scheduler, engine, ending):
    (device,) = scheduler.devices
    resident = await scheduler.resident(
        summer(), engine=engine, lease=None, lifetime=0.2 if ending == "expired" else None
    )
    assert device.memory_used
    if ending == "torn down":
        await resident.tear_down()
    elif ending == "dropped":
        del resident
        gc.collect()
    await eventually(lambda: not device.memory_used)


async def test_cancelled_at_any_point_of_its_start_it_leaves_nothing(scheduler, engine):
    (device,), delay = scheduler.devices, 0
    await (await scheduler.resident(summer(), engine=engine)).tear_down()
    while True:
        resident = scheduler.resident(summer(), engine=engine, lease=None)
        starting = asyncio.ensure_future(resident)
        await asyncio.sleep(0)
        await asyncio.wait([starting], timeout=delay)
        if not starting.cancel():
            break
        await asyncio.wait([starting])
        assert not resident.is_launched
        delay = 1.3 * delay + 0.0001
    assert equal((await resident.step(x=frame(1)))["y"], 2 * frame(1))
    await resident.tear_down()
    await eventually(lambda: gc.collect() >= 0 and not device.memory_used)


@pytest.mark.client
@pytest.mark.parametrize("size", [N, 100_000])
async def test_the_input_of_a_step_that_waits_is_copied_or_guarded(scheduler, size):
    x = frame(1, size)
    async with scheduler.resident(doubler(size)) as resident:
        steps = [asyncio.create_task(resident.step(x=x)) for _ in range(3)]
        await asyncio.sleep(0)
        with contextlib.suppress(ValueError):
            x[:] = 0
        assert all(equal(each["y"], 2 * frame(1, size)) for each in await asyncio.gather(*steps))
    assert x.flags.writeable


async def test_a_step_may_be_given_the_residents_own_input(scheduler):
    async with scheduler.resident(doubler(100_000)) as resident:
        resident.inputs["x"][:] = 3
        assert equal((await resident.step(x=resident.inputs["x"]))["y"], 6)
