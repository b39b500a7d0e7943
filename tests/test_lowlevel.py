"""`aiogpu.lowlevel`, with no server. tests/service covers it as a worker uses it."""

import asyncio
import re
import threading
from pathlib import Path

import numpy as np
import pytest

from aiogpu import DataLostError, Graph, Kernel, Scheduler, lowlevel, out
from support import DEVICE, held, inc, latch, twice

counter = Kernel("__device__ int count; __global__ void next(int* y) { *y = ++count; }")
waiting_counter = Kernel(
    "__device__ int count;" + latch.source.replace("*started = 1;", "++count; *started = 1;"), "latch"
)


def contents(reader, region):
    return np.frombuffer(b"".join(map(bytes, reader.chunks(region))), np.uint8)


def accumulating():
    graph = Graph()
    total = graph.buffer(1, "float32")
    graph.add(inc, total, 1, threads=1)
    graph.add(twice, total, graph.output("y", 1, "float32"), 1, threads=1)
    return graph


def test_every_name_is_documented():
    page = (Path(__file__).parents[1] / "docs/lowlevel.md").read_text(encoding="utf-8")
    assert set(lowlevel.__all__) <= set(re.findall(r"\w+", page))


async def test_only_a_task_that_has_not_started_is_cancelled(scheduler):
    control, data, outcome = lowlevel.Control(scheduler), scheduler.zeros(1, "float32"), asyncio.Future()
    await scheduler.compile(inc)
    async with held(scheduler, data, timeout=60) as running:  # With a timeout, nothing is sent behind it.
        task = control.prepare(lowlevel.LaunchSpec(inc, 1)).make(outcome, [data, 1])
        control.cancel(task)
        control.cancel(running.task)
        assert type(outcome.exception()) is lowlevel.Cancelled
    assert (await data.get(), task.started) == (1, False)


async def test_a_job_past_the_limit_is_found_and_what_it_writes_is_not_saved(scheduler):
    monitor, reader = await lowlevel.Monitor.attach(scheduler, 0.05), await lowlevel.MemoryReader.attach(scheduler)
    written, other, untouched = (scheduler.zeros(1, "float32") for _ in range(3))
    await scheduler.submit(inc, other, 1, threads=1)
    async with held(scheduler, written) as job:
        while (overrun := await monitor.find_overrun()) is None:
            await asyncio.sleep(0.01)
        assert (overrun, monitor.begun(), monitor.is_running()) == ([job.task], {job.task}, False)
        snapshot = lowlevel.Snapshot(scheduler, monitor.begun())
        with pytest.raises(DataLostError):
            snapshot.data(written)
        assert (contents(reader, snapshot.data(other)).view("float32"), snapshot.data(untouched)) == (1, None)


async def test_data_whose_block_the_device_has_yet_to_fill_is_saved_with_its_value(scheduler):
    monitor, reader = await lowlevel.Monitor.attach(scheduler, 60), await lowlevel.MemoryReader.attach(scheduler)
    for _ in range(3):  # The blocks below held these.
        await scheduler.submit(inc, await scheduler.upload(np.float32([41])), 1, threads=1)
    await scheduler.compile(twice)
    written, unwritten = [await scheduler.upload(np.float32([n])) for n in (1, 2)]
    blank, unblocked = scheduler.zeros(1, "float32"), threading.Event()
    scheduler.devices[0]._thread.post(unblocked.wait)
    try:
        jobs = scheduler.submit(inc, blank, 1, threads=1), scheduler.submit(twice, unwritten, written, 1, threads=1)
        while not all(job.task.started for job in jobs):
            await asyncio.sleep(0.001)
        snapshot = lowlevel.Snapshot(scheduler, monitor.begun())
        assert snapshot.data(blank) is None
        assert [contents(reader, snapshot.data(each)).view("float32") for each in (written, unwritten)] == [1, 2]
    finally:
        unblocked.set()


async def test_with_the_driver_blocked_memory_is_still_read_and_variables_are_lost(scheduler, monkeypatch):
    reader, data = await lowlevel.MemoryReader.attach(scheduler), scheduler.zeros(size := 3 << 19, "float32")
    await scheduler.submit(inc, data, size, threads=size)
    await scheduler.submit(counter, out(1, "int32"), threads=1)
    snapshot, unblocked = lowlevel.Snapshot(scheduler, ()), threading.Event()
    monkeypatch.setattr("aiogpu.lowlevel.memory_reader._copy", lambda *_: unblocked.wait())
    monkeypatch.setattr("aiogpu.kernels.variables.SharedModules.save", lambda _: unblocked.wait())
    for module in ("lowlevel.memory_reader", "device.module_cache"):
        monkeypatch.setattr(f"aiogpu.{module}._BLOCKED_TIME", 0.01)
    try:
        assert contents(reader, snapshot.data(data)).view("float32").tolist() == [1] * size
        assert await snapshot.variables() == ([{}], {counter.module_key})
    finally:
        unblocked.set()


async def test_urgent_jobs_are_timed_one_by_one_and_their_streams_are_listed_once_used(scheduler):
    monitor, (device,) = await lowlevel.Monitor.attach(scheduler, 0.05), scheduler.devices
    assert {stream.launches_per_submission for stream in device.urgent_streams[:-1]} == {1}
    unused = {each["name"] for each in lowlevel.stream_stats(device)}
    async with held(scheduler, priority=1) as job:
        while (overrun := await monitor.find_overrun()) is None:
            await asyncio.sleep(0.01)
        assert (overrun, scheduler.stats()["devices"][0]["busy_streams"]) == ([job.task], 1)
    assert {each["name"] for each in lowlevel.stream_stats(device)} - unused == {job.stream.name}


async def test_under_a_monitor_the_loop_makes_no_urgent_call_beside_a_long_kernel(scheduler):
    await lowlevel.Monitor.attach(scheduler, 60)
    (device,) = scheduler.devices
    await scheduler.compile(inc)
    async with held(scheduler):
        while not device.gpu.hazards:
            await asyncio.sleep(0.01)
        assert not device.may_call_urgently
        await scheduler.submit(inc, scheduler.zeros(1, "float32"), 1, threads=1, priority=1)


async def test_under_a_monitor_no_graph_is_built_and_nothing_freed_beside_a_long_kernel(scheduler, monkeypatch):
    await lowlevel.Monitor.attach(scheduler, 60)
    (device,), x = scheduler.devices, np.ones(1 << 20, "float32")
    monkeypatch.setattr(device.backend, "stalls", True)
    await asyncio.gather(scheduler.replay(accumulating()), scheduler.submit(inc, x, 1, threads=1))
    async with held(scheduler):
        while not device.gpu.long_submissions():
            await asyncio.sleep(0.01)
        replay, reserved = scheduler.replay(accumulating()), device.memory.pool.reserved
        monkeypatch.setattr("aiogpu.device.device_set._IDLE_BEFORE_FREEING", 0)
        await scheduler._executor.devices.trim()
        assert device.memory.pool.reserved >= reserved > x.nbytes
        assert not (await asyncio.wait([replay], timeout=0.1))[0]
    assert (await replay)["y"] == 2


@pytest.mark.gpu_only
@pytest.mark.parametrize("shape", [(), (0, 3), (5, 3), (400_001,), (3, 1 << 20)])
@pytest.mark.parametrize("dtype", ["bool", "float16", "complex64"])
async def test_a_result_comes_to_the_host_with_no_new_stream(scheduler, to_gpu, monkeypatch, shape, dtype):
    control, values = lowlevel.Control(scheduler), np.array(np.random.default_rng(0).integers(0, 2, shape), dtype)
    await scheduler.devices[0].open()
    array = to_gpu(values)
    if len(shape) == 2:
        assert np.array_equal(await control.to_host(array.T), values.T)
    monkeypatch.setattr("aiogpu.lowlevel.control.to_host", None)
    for _ in range(3):  # A size that recurs is pinned.
        np.testing.assert_array_equal(await control.to_host(array), values, strict=True)


async def test_variables_move_unless_their_kernel_is_running(scheduler):
    control, monitor = lowlevel.Control(scheduler), await lowlevel.Monitor.attach(scheduler, 60)
    assert await scheduler.submit(counter, out(1, "int32"), threads=1) == 1
    assert (control.is_stateful(counter), control.variable_bytes(counter)) == (True, 4)
    started, gate = scheduler.flag(), scheduler.flag()
    job = scheduler.submit(waiting_counter, started, gate, None, threads=1)
    await started.wait()
    (variables,), lost = await lowlevel.Snapshot(scheduler, monitor.begun()).variables()
    gate.value = 1
    await job
    assert (set(variables), lost) == ({counter.module_key}, {waiting_counter.module_key})
    async with Scheduler([DEVICE]) as successor:
        lowlevel.restore_variables(successor.devices[0], variables)
        assert await successor.submit(counter, out(1, "int32"), threads=1) == 2


async def test_a_replayed_graph_goes_on_in_another_scheduler(scheduler):
    reader, graph = await lowlevel.MemoryReader.attach(scheduler), accumulating()
    assert lowlevel.Snapshot(scheduler, ()).graph(graph) is None
    await scheduler.replay(graph, times=2)
    device, memory = lowlevel.Snapshot(scheduler, ()).graph(graph)
    async with Scheduler([DEVICE]) as successor:
        await lowlevel.restore_graph(successor, graph, device, contents(reader, memory))
        assert (await successor.replay(graph))["y"] == 6


async def test_a_resident_goes_on_unless_a_step_would_run_twice(scheduler):
    reader = await lowlevel.MemoryReader.attach(scheduler)
    first = lowlevel.ResidentControl(scheduler, accumulating())
    async with first.resident:
        await first.resident.step()
        first.pause(RuntimeError("paused"))
        with pytest.raises(RuntimeError, match="paused"):
            await first.resident.step()
        with pytest.raises(DataLostError):
            first.save()
        first.acknowledge()
        state = first.save()
        state = state._replace(memory=[contents(reader, each) for each in state.memory])
    async with lowlevel.ResidentControl(scheduler, accumulating(), state=state).resident as second:
        assert ((await second.step())["y"], second.iterations) == (4, 2)
