"""A resident shares its device, and loses no iteration as it comes and goes."""

import asyncio
import contextlib
import itertools
import threading
import time

import numpy as np
import pytest
from graph_kit import N, a_moment, doubler, equal, eventually, frame, soon, spin, summer

from aiogpu import ArgumentError, Graph, Kernel, Scheduler, each, out, read
from aiogpu.graphs import persistent_launch
from support import DEVICE, INDEX, ON_GPU, inc, twice

_fresh = itertools.count(1)

# A wrong total means an iteration that was lost, repeated or given stale input.
tally = Kernel(f"""__global__ void tally(const long long* x, long long* total, long long* y) {{
    {INDEX} y[i] = total[i] += x[i]; }}""")


def drive(resident, steps, pause_every):
    x, y, total = resident.inputs["x"], resident.outputs["y"], 0
    first, last = x.data, y.data
    for step in range(1, steps + 1):
        first[0] = first[N - 1] = step
        resident.data_ready()
        while not resident.result_ready():
            pass
        total += step
        if last[0] != total or last[N - 1] != total:
            pytest.fail(f"step {step} gave {y[0]} and {y[-1]}, not {total}")
        if step % pause_every == 0:
            time.sleep(step // pause_every % 7 * 0.003)  # shorter and longer than a lease
    assert resident.iterations == steps
    assert resident.stats()["launches"] > 3


def tallier():
    graph = Graph()
    graph.add(tally, graph.input("x", N, "int64"), graph.buffer(N, "int64"), graph.output("y", N, "int64"), threads=N)
    return graph


@pytest.mark.gpu_only
async def test_a_million_steps_each_run_once_on_fresh_input(scheduler):
    async with scheduler.resident(tallier(), engine="fused") as resident:
        drive(resident, 1_000_000, 20_000)


@pytest.mark.parametrize("lease", [1e-6, 0.001, 0.01])
async def test_steps_each_run_once_on_fresh_input(scheduler, engine, lease):
    async with scheduler.resident(tallier(), engine=engine, lease=lease) as resident:
        drive(resident, steps := 20_000 if ON_GPU and lease > 1e-6 else 280, steps // 14)


async def test_a_thread_drives_it(scheduler, engine):
    async with scheduler.resident(tallier(), engine=engine) as resident:
        await soon(asyncio.to_thread(drive, resident, 280, 20))


async def test_an_idle_resident_stays_off_the_device_and_is_still_launched(scheduler, engine):
    threads = {thread for thread in threading.enumerate() if "resident" in thread.name}
    async with scheduler.resident(summer(), engine=engine) as resident:
        for turn in (1, 2):
            assert equal((await resident.step(x=frame(1)))["y"], 2 * turn * frame(1))
            await eventually(lambda: not resident.stats()["on_device"])
            before = resident.stats()
            await a_moment()
            assert resident.result_ready()
            assert resident.is_launched
            assert resident.stats() == before
        assert {thread for thread in threading.enumerate() if "resident" in thread.name} <= threads


async def test_an_urgent_resident_is_launched_ahead_until_it_is_idle(scheduler, engine, monkeypatch):
    monkeypatch.setattr(persistent_launch, "_IDLE_AFTER", 60)
    async with scheduler.resident(summer(), engine=engine, priority=1) as resident:
        await eventually(lambda: resident.stats()["launches"] > 5)
        monkeypatch.setattr(persistent_launch, "_IDLE_AFTER", 0)
        assert equal((await resident.step(x=frame(1)))["y"], 2 * frame(1))
        await eventually(lambda: not resident.stats()["on_device"])
        assert equal((await resident.step(x=frame(1)))["y"], 4 * frame(1))


async def test_with_no_lease_it_stays_put(scheduler, engine):
    async with scheduler.resident(doubler(), engine=engine, lease=None) as resident:
        await a_moment()
        launches = resident.stats()["launches"]
        await a_moment()
        resident.data_ready(x=frame(1))
        spin(resident)
        assert (resident.stats()["on_device"], resident.stats()["launches"]) == (True, launches)


@contextlib.asynccontextmanager
async def busy(scheduler, how, engine=None):
    """A resident that would never leave by itself, and that must be right throughout."""

    async def traffic():
        for n in itertools.count():
            assert equal((await resident.step(x=frame(n)))["y"], 2 * frame(n))
            await asyncio.sleep(0 if how == "traffic" else 0.005)

    async with scheduler.resident(
        doubler(), engine=engine, lease={"no lease": None, "long": 60}.get(how, 0.01), priority=int(how == "urgent")
    ) as resident:
        if how == "addressed":
            assert resident.data_ready_device_address
        task = asyncio.create_task(traffic())
        try:
            yield resident
            before = resident.iterations
            await eventually(lambda: task.done() or resident.iterations > before)
        finally:
            task.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await task


@pytest.mark.parametrize("how", ["traffic", "addressed", "urgent", "no lease", "long"])
async def test_the_schedulers_own_work_finishes_beside_it(scheduler, engine, how):
    async with busy(scheduler, how, engine), asyncio.timeout(40):
        new = Kernel("__constant__ int c; __global__ void k(int* y) { *y = c; }", constants={"c": (n := next(_fresh))})
        assert await scheduler.submit(new, out((), "int32"), threads=1) == n
        assert equal(await scheduler.submit(lambda x: (x + n).tolist(), read(frame(0))), frame(n))
        data = await scheduler.upload(np.ones(1 << 21, "float32"))
        assert equal(await scheduler.submit(twice, data, out(N, "float32"), N, threads=N), 2)
        data.free()
        async with scheduler.resident(summer(), lease=None) as other:
            assert equal((await other.step(x=frame(1)))["y"], 2 * frame(1))
        async with Scheduler([DEVICE]) as another:  # Its close frees memory and unloads kernels.
            assert equal((await another.replay(doubler(), x=frame(1)))["y"], 2 * frame(1))


@pytest.mark.gpu_only
@pytest.mark.parametrize("how", ["traffic", "addressed", "urgent"])
async def test_other_libraries_load_free_and_synchronise_beside_it(scheduler, engine, how):
    import cupy

    def work(n):
        new = cupy.RawKernel(f'extern "C" __global__ void k(int* y) {{ *y = {n}; }}', "k")
        new((1,), (1,), (y := cupy.zeros(1, "int32"),))
        cupy.cuda.runtime.free(cupy.cuda.runtime.malloc(1 << 20))
        cupy.cuda.runtime.deviceSynchronize()
        return int(y[0])

    async with busy(scheduler, how, engine):
        assert await soon(asyncio.to_thread(work, n := next(_fresh))) == n


@pytest.mark.gpu_only
async def test_a_graph_builds_while_other_threads_copy_and_synchronise(scheduler):
    import cupy

    def disturb():
        while not done.wait(0.005):
            assert equal(cupy.asarray(frame(1)).get(), frame(1))
            with contextlib.suppress(cupy.cuda.runtime.CUDARuntimeError):  # CUDA refuses it during any capture.
                cupy.cuda.runtime.deviceSynchronize()

    graph, done = doubler(), threading.Event()
    graph.add(lambda y: cupy.negative(y, out=y), graph.ports["y"])
    others = asyncio.gather(asyncio.to_thread(disturb), asyncio.to_thread(disturb))
    try:
        for _ in range(5):
            assert equal((await scheduler.replay(graph.copy(), x=frame(1)))["y"], -2 * frame(1))
            async with scheduler.resident(graph) as resident:
                assert equal((await resident.step(x=frame(1)))["y"], -2 * frame(1))
    finally:
        done.set()
        await others


@pytest.mark.parametrize("lease", [0.01, None])
async def test_eight_residents_run_at_once_on_any_device_beside_jobs(pair, lease):
    async def use(resident, n):
        for turn in range(1, 21):
            assert equal((await resident.step(x=frame(n)))["y"], 2 * turn * frame(n))
        await resident.tear_down()

    starts = (pair.resident(summer(), device=n % 2, engine=("fused", "while")[n // 4], lease=lease) for n in range(8))
    residents = await soon(asyncio.gather(*starts))
    assert [resident.stats()["device"] for resident in residents] == [0, 1] * 4
    jobs = pair.map(twice, each([frame(n) for n in range(100)]), out(N, "float32"), N, threads=N)
    results, *_ = await soon(asyncio.gather(jobs, *(use(resident, n) for n, resident in enumerate(residents))))
    assert equal(results, [2 * frame(n) for n in range(100)])


async def test_a_barrier_and_a_synchronize_do_not_wait_for_it(scheduler):
    async with scheduler.resident(doubler(), lease=None) as resident:
        await soon(asyncio.gather(scheduler.barrier(), scheduler.devices[0].synchronize()))
        assert equal((await resident.step(x=frame(1)))["y"], 2 * frame(1))


@pytest.mark.parametrize("lease", [None, 2])
async def test_a_gpu_with_a_watchdog_refuses_a_long_lease(scheduler, monkeypatch, lease):
    graph = Graph()
    graph.add(inc, graph.buffer(1, "float32"), 1, threads=1)
    monkeypatch.setattr(scheduler.devices[0].backend, "has_watchdog", True)
    with pytest.raises(ArgumentError, match="watchdog"):
        await scheduler.resident(graph, lease=lease)
    async with scheduler.resident(graph) as resident:
        await resident.step()
