"""A failure that no one has seen fails the readers of its job's outputs, however late they come."""

import asyncio
import gc
import weakref

import numpy as np
import pytest
from scheduler_kit import LARGE, SMALL, add_one, double, eventually, fail, gate, ones, soon

from aiogpu import ArgumentError, DependencyError, Graph, Kernel, each, out, write
from aiogpu.engine.job import peek
from support import INDEX, held, inc, latch, twice

sizes = pytest.mark.parametrize("n", [SMALL, LARGE])
successor = Kernel(
    f"__global__ void successor(float* y, const float* x, int n) {{ {INDEX} if (i < n) y[i] = x[i] + 1; }}"
)
raise_flag = Kernel("__global__ void raise_flag(volatile unsigned long long* flag, int to) { *flag = to; }")


@pytest.fixture(params=["early", "late"])
def pause(request, scheduler):
    """What comes between a job that will fail and the next."""

    async def nothing():
        pass

    return scheduler.barrier if request.param == "late" else nothing


def botch(scheduler, target, **options):
    """It is to write `target`, and fails with an `ArgumentError` that mentions 0.5."""
    return scheduler.submit(inc, target, 0.5, threads=1, **options)


def skipped(match=r"output of inc, which failed.*0\.5"):
    return pytest.raises(DependencyError, match=match)


def hide_reports():
    """pytest would keep asyncio's report of an error that was never retrieved, and with it the error's frames."""
    asyncio.get_running_loop().set_exception_handler(lambda *_: None)


async def target_of(scheduler, kind, n=SMALL):
    return await scheduler.upload(ones(n)) if kind == "data" else ones(n)


kinds = pytest.mark.parametrize("kind", ["data", "array"])


@pytest.mark.client
@kinds
@sizes
async def test_readers_are_skipped_until_one_of_their_errors_is_seen(scheduler, pause, kind, n):
    x = await target_of(scheduler, kind, n)
    await double(scheduler, x)
    bad = botch(scheduler, x)
    await pause()
    readers = [double(scheduler, x), add_one(scheduler, x)]
    await pause()
    readers.append(double(scheduler, x))
    with skipped() as caught:
        await readers[-1]
    assert (await double(scheduler, x) == 2).all()
    assert caught.value.__cause__ is bad.exception()
    assert {type(reader.exception()) for reader in readers} == {DependencyError}


@pytest.mark.client
@kinds
@pytest.mark.parametrize("way", ["await", "await_later", "result", "exception", "gather"])
async def test_readers_run_once_the_error_is_seen(scheduler, kind, way):
    x = await target_of(scheduler, kind)
    bad = botch(scheduler, x)
    if way in ("await_later", "result", "exception"):
        await asyncio.wait([bad])
    with pytest.raises(ArgumentError):  # noqa: PT012
        if way == "exception":
            raise bad.exception()
        bad.result() if way == "result" else await (asyncio.gather(bad) if way == "gather" else bad)
    assert (await double(scheduler, x) == 2).all()


@pytest.mark.client
@kinds
async def test_a_job_that_was_dropped_still_fails_its_reader(scheduler, kind):
    x = await target_of(scheduler, kind)
    botch(scheduler, x)
    await scheduler.barrier()
    gc.collect()
    with skipped() as caught:
        await double(scheduler, x)
    assert type(caught.value.__cause__) is ArgumentError


@pytest.mark.client
@kinds
async def test_the_output_of_a_skipped_job_outlasts_the_sight_of_the_first_error(scheduler, pause, kind):
    x, y = await target_of(scheduler, kind), await target_of(scheduler, kind)
    bad = botch(scheduler, x)
    await pause()
    double(scheduler, x, y)
    with pytest.raises(ArgumentError):
        await bad
    await double(scheduler, x)
    with skipped():
        await double(scheduler, y)
    await double(scheduler, y)


@pytest.mark.client
@pytest.mark.parametrize("seen", ["old", "new"])
async def test_jobs_that_name_a_job_whose_failure_was_seen_are_seen_together(scheduler, seen):
    x, y, z = [await target_of(scheduler, "data") for _ in range(3)]
    botch(scheduler, x)
    old = add_one(scheduler, x)
    with skipped():
        await old
    new, reader = add_one(scheduler, y, after=old), double(scheduler, y, z)
    await scheduler.barrier()
    with skipped():
        await {"old": old, "new": new}[seen]
    assert [(await data.get())[0] for data in (y, z)] == [1, 1]
    assert type(new.exception()) is type(reader.exception()) is DependencyError
    add_one(scheduler, y, after=old).add_done_callback(peek)
    await scheduler.barrier()
    with skipped():
        await y.get()


@pytest.mark.client
@kinds
async def test_a_pipeline_runs_at_its_first_retry(scheduler, pause, kind):
    stages = [await target_of(scheduler, kind) for _ in range(4)]

    def run():
        for source, target in zip(stages, stages[1:], strict=False):  # noqa: RUF007
            double(scheduler, source, target)
        return double(scheduler, stages[-1])

    botch(scheduler, stages[0])
    await pause()
    with skipped():
        await run()
    assert (await run() == 16).all()


@pytest.mark.client
async def test_a_long_chain_fails_no_job_that_comes_after_its_error_was_seen(scheduler):
    x = await scheduler.upload(ones())
    await add_one(scheduler, x)
    jobs = [botch(scheduler, x)] + [add_one(scheduler, x) for _ in range(2000)]
    with skipped():
        await jobs[1]
    assert (await x.get() == 2).all()
    await asyncio.gather(*jobs, return_exceptions=True)


@pytest.mark.client
@kinds
async def test_to_cancel_a_job_in_between_hides_nothing(scheduler, pause, kind):
    x = await target_of(scheduler, kind)
    botch(scheduler, x)
    await pause()
    add_one(scheduler, x).cancel()
    await pause()
    with skipped():
        await double(scheduler, x)


@pytest.mark.client
@pytest.mark.parametrize("failed", [slice(None), slice(1, None)], ids=["whole", "part"])
@pytest.mark.parametrize("way", ["array", "data", "view", "input of a replay", "view in a replay"])
async def test_a_job_that_reads_what_it_also_overwrites_is_skipped(scheduler, pause, way, failed):
    x = await target_of(scheduler, "array" if way == "array" else "data")
    source, graph = x[:] if "view" in way else x, Graph()
    inputs = {"x": x} if "input" in way else {}
    if "replay" in way:
        graph.add(successor, write(x), graph.input("x", SMALL, "float32") if inputs else source, SMALL, threads=SMALL)

    def in_place():
        if "replay" in way:
            return scheduler.replay(graph, **inputs)
        return scheduler.submit(successor, write(x), source, SMALL, threads=SMALL)

    await in_place()
    bad = botch(scheduler, x[failed])
    await pause()
    with skipped():
        await in_place()
    await in_place()
    assert (x if way == "array" else await x.get()).tolist() == [3] * SMALL
    assert type(bad.exception()) is ArgumentError


@pytest.mark.client
async def test_overwritten_data_can_be_read(scheduler, pause):
    data, rows = await scheduler.upload(ones()), np.ones((2, SMALL), "float32")
    bad = botch(scheduler, data), botch(scheduler, rows[0])
    await pause()
    await data.set(3 * ones())
    scheduler.submit(twice, np.ones_like(rows), write(rows), rows.size, threads=rows.size)
    assert (await data.get() == 3).all()
    assert (await double(scheduler, rows[0]) == 4).all()
    await asyncio.gather(*bad, return_exceptions=True)


@pytest.mark.client
async def test_only_views_that_overlap_are_affected(scheduler, pause):
    rows = np.ones((2, SMALL), "float32")
    botch(scheduler, rows[0])
    await pause()
    await double(scheduler, rows[1])
    with skipped():
        await double(scheduler, rows[:, 3])


@pytest.mark.client
@pytest.mark.parametrize("call", ["get", "upload", "list", "map", "replay", "flow"])
async def test_every_kind_of_reader_is_skipped(scheduler, pause, call):
    graph, targets = Graph(), [await scheduler.upload(ones()) for _ in range(8)]
    graph.add(twice, graph.input("x", SMALL, "float32"), graph.output("y", SMALL, "float32"), SMALL, threads=SMALL)
    x = await target_of(scheduler, "array" if call in ("upload", "list") else "data")
    for _ in range(3):  # so that short cuts apply
        await scheduler.map(twice, x, each(targets), SMALL, threads=SMALL)
    botch(scheduler, x)
    await pause()
    with skipped():
        if call == "get":
            await x.get()
        elif call == "upload":
            await scheduler.upload(x)
        elif call == "list":
            await scheduler.submit(twice, [x], out(SMALL, "float32"), SMALL, threads=SMALL)
        elif call == "map":
            await scheduler.map(twice, x, each(targets), SMALL, threads=SMALL)
        elif call == "replay":
            await scheduler.replay(graph, x=x)
        else:
            async with scheduler.flow() as flow:
                flow.submit(twice, flow.data(x), flow.data(targets[0]), SMALL, threads=SMALL)
    await scheduler.map(twice, x, each(targets), SMALL, threads=SMALL)


@pytest.mark.client
async def test_a_failed_replay_fails_the_next_one_that_needs_its_buffers(scheduler, pause):
    graph, x = Graph(), await scheduler.upload(ones())
    graph.add(twice, graph.input("x", SMALL, "float32"), graph.buffer(SMALL, "float32"), SMALL, threads=SMALL)
    botch(scheduler, x)
    scheduler.replay(graph, x=x)
    await pause()
    with skipped():
        await scheduler.replay(graph, x=ones())
    await scheduler.replay(graph, x=ones())


@pytest.mark.client
@pytest.mark.parametrize("return_exceptions", [False, True])
async def test_what_map_delivers_is_seen(scheduler, return_exceptions):
    total = await scheduler.upload(ones())
    mapped = scheduler.map(inc, total, each([1, 0.5, 1, 0.5, 1]), threads=1, return_exceptions=return_exceptions)
    await asyncio.gather(mapped, return_exceptions=True)
    assert (await total.get())[0] == 2


@pytest.mark.client
async def test_a_flows_failure_is_seen_when_the_flow_raises_it(scheduler):
    x, y = await scheduler.upload(ones()), await scheduler.upload(ones())
    async with scheduler.flow() as flow:
        flow.submit(inc, flow.data(x), 0.5, threads=1)
        await scheduler.barrier()
        await asyncio.sleep(0)
        flow.submit(twice, flow.data(x), flow.data(y), SMALL, threads=SMALL)
        readers = [double(scheduler, x), double(scheduler, y)]
        await asyncio.wait(readers)
        with pytest.raises(ArgumentError):
            await flow.fence()
    await double(scheduler, x)
    assert [type(reader.exception()) for reader in readers] == [DependencyError] * 2


@pytest.mark.client
@sizes
async def test_a_failure_keeps_no_array_alive_and_is_forgotten_with_it(scheduler, n):
    hide_reports()
    for _ in range(3):
        x = ones(n)
        alive = weakref.ref(x)
        botch(scheduler, x)
        await scheduler.barrier()
        del x
        gc.collect()
        assert alive() is None
        await asyncio.gather(*(double(scheduler, ones(n)) for _ in range(4)))


async def test_a_tensor_is_known_by_its_storage(scheduler):
    x = pytest.importorskip("torch").ones(2, SMALL)
    scheduler.submit(fail, x[0])
    await scheduler.barrier()
    gc.collect()
    with skipped("on purpose"):
        await double(scheduler, x.numpy())


@pytest.mark.gpu_only
@pytest.mark.parametrize("library", ["cupy", "torch"])
async def test_an_array_on_the_gpu_is_known_until_it_is_freed(scheduler, library):
    hide_reports()
    module = pytest.importorskip(library)
    options = {"dtype": module.float32} | ({"device": "cuda"} if library == "torch" else {})
    x = module.ones((2, SMALL), **options)
    botch(scheduler, x[0]), botch(scheduler, x[1])
    await scheduler.barrier()
    with skipped():
        await scheduler.submit(inc, x[0], SMALL, threads=SMALL)
    del x
    gc.collect()
    await scheduler.submit(inc, module.ones((2, SMALL), **options), 2 * SMALL, threads=2 * SMALL)


async def test_data_is_not_exported_after_a_failure(scheduler):
    data = await scheduler.upload(ones())
    scheduler.submit(fail, data)
    await scheduler.barrier()
    with skipped("on purpose"):
        data.__dlpack__()


async def test_nothing_is_remembered_once_it_is_seen(scheduler):
    arrays = [ones() for _ in range(20)]
    jobs = [botch(scheduler, x) for x in arrays]
    await scheduler.barrier()
    assert len(scheduler._found().task_graph.regions.kept) == 20
    await asyncio.gather(*jobs, return_exceptions=True)
    await eventually(lambda: not scheduler._found().task_graph.regions.any_written)


async def test_a_wait_on_a_flag_ends_when_its_job_fails(scheduler, pause):
    flag, bits = scheduler.flag(), scheduler.checkbits(2)
    scheduler.submit(raise_flag, flag, 0.5, threads=1)
    scheduler.submit(fail, bits)
    await pause()
    with skipped(r"raise_flag, which failed.*0\.5"):
        await soon(flag.wait())
    with skipped("on purpose"):
        await soon(bits.wait())
    scheduler.submit(raise_flag, flag, 3, threads=1)
    assert await soon(flag.wait(3)) == 3


async def test_a_wait_on_a_flag_ends_when_a_queued_job_or_replay_is_cancelled(scheduler):
    flags, graph = [scheduler.flag(), scheduler.flag()], Graph()
    graph.add(raise_flag, flags[1], 1, threads=1)
    jobs = scheduler.submit(raise_flag, flags[0], 1, threads=1, after=gate()), scheduler.replay(graph, after=gate())
    for flag, job in zip(flags, jobs, strict=True):
        waiting = asyncio.create_task(flag.wait())
        await asyncio.sleep(0)
        job.cancel()
        with skipped("was cancelled"):
            await soon(waiting)


def raising(flag):
    graph = Graph()
    graph.add(raise_flag, flag, 1, threads=1)
    return graph


async def test_a_wait_on_a_flag_ends_with_the_resident_that_sets_it(scheduler):
    flag = scheduler.flag()
    async with scheduler.resident(raising(flag), lifetime=20) as resident:
        waiting = asyncio.create_task(flag.wait(2))
        await resident.step()
        assert not (await asyncio.wait([waiting], timeout=0.02))[0]
    with skipped("a resident, which has ended.*torn down"):
        await soon(waiting)
    assert await flag.wait(1) == 1
    async with scheduler.resident(raising(flag), lifetime=0.05):
        with skipped("its lifetime"):
            await soon(flag.wait(2))


async def test_a_wait_on_a_flag_outlasts_a_resident_while_a_job_has_the_flag(scheduler):
    flag, opened = scheduler.flag(), gate()
    async with scheduler.resident(raising(flag), lifetime=20):
        scheduler.submit(raise_flag, flag, 2, threads=1, after=opened)
    waiting = asyncio.create_task(flag.wait(2))
    await asyncio.sleep(0)
    opened.set_result(None)
    assert await soon(waiting) == 2


async def test_a_wait_on_a_flag_outlasts_a_resident_that_only_reads_it(scheduler):
    flag, graph = scheduler.flag(), Graph()
    graph.add(Kernel("__global__ void look(const volatile unsigned long long* flag) {}"), flag, threads=1)
    async with scheduler.resident(graph, lifetime=20):
        pass
    asyncio.get_running_loop().call_soon(setattr, flag, "value", 1)
    assert await flag.wait() == 1


async def test_a_wait_on_a_flag_ends_when_its_resident_cannot_start(scheduler):
    flag, graph = scheduler.flag(), Graph()
    graph.add(raise_flag, flag, 0.5, threads=1)
    await asyncio.gather(scheduler.resident(graph, lifetime=20), return_exceptions=True)
    with skipped(r"a resident, which failed.*0\.5"):
        await soon(flag.wait())


async def test_a_job_that_is_cancelled_while_it_runs_has_until_its_end(scheduler):
    await scheduler.compile(latch)
    never = scheduler.flag()
    async with held(scheduler, uses=never) as job:
        waiting = asyncio.create_task(never.wait())
        job.cancel()
        assert not (await asyncio.wait([waiting], timeout=0.02))[0]
    with skipped("was cancelled"):
        await soon(waiting)
