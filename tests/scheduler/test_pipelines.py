"""Jobs as arguments, `keep=True`, the window of `imap`, and `map` over a graph."""

import asyncio
import contextlib
import functools
import gc
import itertools
import threading
import time

import numpy as np
import pytest
from scheduler_kit import LARGE, SMALL, add_one, double, eventually, fail, gate, ones, soon, warm

import aiogpu
from aiogpu import ArgumentError, Data, DependencyError, Graph, Scheduler, each, out, read
from aiogpu.arrays.data import BaseData
from costs import SHORT, fix_cost
from support import DEVICE, held, inc, saxpy, twice

pair_of = aiogpu.Kernel("__global__ void pair_of(float* a, int* b) { a[1] = 1; b[0] = 2; }")


def doubler(size=SMALL):
    graph = Graph()
    graph.add(twice, graph.input("x", size, "float32"), graph.output("y", size, "float32"), size, threads=size)
    return graph


def times_two(x):
    return x * 2


batched = aiogpu.function(max_batch=SMALL)(times_two)
captured = aiogpu.function(capture=True)(lambda x: x * 2)
processed = aiogpu.function(preprocess=np.negative, postprocess=np.negative)(times_two)
GRAPH = doubler()
STAGES = {
    "kernel": lambda s, x, **options: s.submit(twice, x, out(SMALL, "float32"), SMALL, threads=SMALL, **options),
    "function": lambda s, x, **options: s.submit(times_two, x, **options),
    "host": lambda s, x, **options: s.submit(times_two, read(x), device="host", **options),
    "nested": lambda s, x, **options: s.submit(lambda d: {"y": [d["x"][0] * 2]}, {"x": [x]}, **options)["y"][0],
    "keyword": lambda s, x, **options: s.submit(times_two, kwargs={"x": x}, **options),
    "batched": lambda s, x, **options: s.submit(batched, x, **options),
    "captured": lambda s, x, **options: s.submit(captured, x, **options),
    "processed": lambda s, x, **options: s.submit(processed, x, **options),
    "replay": lambda s, x, **options: s.replay(GRAPH, x=x, **options)["y"],
}


async def values(result):
    return (await result.get() if isinstance(result, BaseData) else result).tolist()


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("producer", STAGES)
async def test_every_kind_of_job_feeds_every_other(scheduler, producer, keep):
    first = STAGES[producer](scheduler, ones(), keep=keep)
    early = [stage(scheduler, first, keep=keep) for stage in STAGES.values()]
    assert isinstance(await first, Data) == keep
    for consumer in (*early, *(stage(scheduler, first, keep=keep) for stage in STAGES.values())):
        assert isinstance(result := await soon(consumer), Data) == keep
        assert await values(result) == [4] * SMALL


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("fate", ["failed", "cancelled"])
async def test_consumers_fail_with_their_producer_however_late(scheduler, fate, keep):
    first = STAGES["kernel"](scheduler, ones(), keep=keep, after=(opened := gate()), name="first")
    early = [stage(scheduler, first) for stage in STAGES.values()]
    first.cancel() if fate == "cancelled" else opened.set_exception(ValueError("on purpose"))
    await asyncio.gather(first, return_exceptions=True)
    for consumer in (*early, *(stage(scheduler, first) for stage in STAGES.values())):
        with pytest.raises(DependencyError, match="on purpose" if fate == "failed" else "first, which was cancelled"):
            await soon(consumer)
    with pytest.raises(DependencyError):
        await scheduler.map(abs, each(first))


async def test_a_producer_that_is_cancelled_as_it_runs_fails_its_consumer(scheduler):
    release = threading.Event()
    first = scheduler.submit(release.wait, 20, device="host")
    second = scheduler.submit(int, first)
    await eventually(lambda: first.state == "running")
    first.cancel()
    release.set()
    with pytest.raises(DependencyError, match="cancelled"):
        await soon(second)


async def test_a_map_over_a_result_fails_when_its_producer_times_out(scheduler):
    release = threading.Event()
    first = scheduler.submit(release.wait, timeout=0.05, device="host")
    try:
        with pytest.raises(DependencyError, match="wait"):
            await soon(scheduler.map(abs, each(first)))
    finally:
        release.set()


async def test_a_partial_may_hold_a_job(scheduler):
    array = scheduler.submit(ones, 2, after=(opened := gate()))
    early = scheduler.submit(functools.partial(np.multiply, array), 3)
    opened.set_result(None)
    assert await values(await early) == await values(await scheduler.submit(functools.partial(np.multiply, array), 3))
    assert await values(await early) == [3, 3]


async def test_a_cancelled_consumer_spares_its_producer(scheduler):
    first = scheduler.submit(int, 3, after=(opened := gate()))
    scheduler.submit(abs, first).cancel()
    opened.set_result(None)
    assert await scheduler.submit(abs, first) == 3


async def test_only_the_last_job_of_a_failed_pipeline_needs_an_await(scheduler, caplog):
    with pytest.raises(DependencyError, match="on purpose"):
        await scheduler.submit(abs, scheduler.submit(abs, scheduler.submit(fail)))
    gc.collect()
    assert not caplog.records


def add_scaled(a, x, y, n):
    y += a * x


@pytest.mark.parametrize("options", [{"threads": SMALL}, {}, {"device": "host"}])
async def test_other_arguments_are_taken_and_ordered_at_submit(scheduler, options):
    x, y = ones(), scheduler.zeros(SMALL, "float32")
    factor = scheduler.submit(float, 3, after=(opened := gate()))
    scheduler.submit(saxpy if "threads" in options else add_scaled, factor, read(x), y, SMALL, **options)
    x[:] = 100
    later = double(scheduler, y)
    opened.set_result(None)
    assert (await later == 6).all()


async def test_a_call_that_awaits_a_result_keeps_its_place_among_its_function_s(scheduler):
    seen = []
    first = scheduler.submit(int, 1, after=(opened := gate()), device="host")
    calls = [scheduler.submit(lambda n: seen.append(n), n) for n in (first, 2)]
    await scheduler.submit(int, device="host")
    opened.set_result(None)
    await asyncio.gather(*calls)
    assert seen == [1, 2]


@pytest.mark.parametrize("keep", [False, True])
async def test_consumers_take_a_result_in_order_of_submission(scheduler, keep):
    first = scheduler.submit(ones, device="host", keep=keep)
    factor = scheduler.submit(float, 2, after=(opened := gate()))
    scheduler.submit(saxpy, factor, ones(), first, SMALL, threads=SMALL)
    last = STAGES["kernel"](scheduler, first)
    await first
    opened.set_result(None)
    assert (await last == 6).all()


async def test_a_result_that_a_later_job_has_taken_is_refused(scheduler):
    data = scheduler.zeros(SMALL, "float32")
    first = scheduler.submit(lambda: data, after=(opened := gate()))
    second = STAGES["kernel"](scheduler, first)
    await add_one(scheduler, data)
    opened.set_result(None)
    with pytest.raises(ArgumentError, match="return a copy"):
        await soon(second)


@pytest.mark.parametrize("options", [{}, {"capture": True}, {"max_batch": 4}, {"capture": True, "max_batch": 4}])
@pytest.mark.parametrize("keep", [False, True])
async def test_a_preprocessed_call_feeds_a_job_that_is_older_than_its_arrays(scheduler, options, keep):
    embed = aiogpu.function(preprocess=lambda text: ones(len(text))[None], **options)(times_two)
    for _ in range(3):
        first = scheduler.submit(embed, "abc", keep=keep)
        assert await scheduler.submit(lambda a: float(a.sum()), read(first)) == 6


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("keep", [False, True])
async def test_a_consumer_never_sees_what_a_later_call_puts_in_its_producers_buffer(scheduler, size, keep):
    @aiogpu.function(setup=dict)
    def model(state, x):
        buffer = state.setdefault("buffer", x.copy())
        buffer[:] = x
        return buffer

    def submit(n):
        first = scheduler.submit(model, read(n * ones(size)), keep=keep)
        return scheduler.submit(lambda a: time.sleep(0.002) or float(a[-1]), read(first))

    await submit(-1)
    outcomes = await asyncio.gather(*map(submit, range(5)), return_exceptions=True)
    is_copied = keep or (size == SMALL and DEVICE == "cpu")
    for n, outcome in enumerate(outcomes):
        assert outcome == n or (not is_copied and isinstance(outcome, ArgumentError | DependencyError)), outcomes


@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("is_seen", [False, True])
async def test_a_failed_writer_of_a_result_fails_its_later_readers(scheduler, keep, is_seen):
    await warm(scheduler)
    target = scheduler.submit(ones, after=(opened := gate()), keep=keep)
    writer = scheduler.submit(twice, scheduler.submit(fail), target, SMALL, threads=SMALL)
    reader = scheduler.submit(len, read(target))
    await eventually(writer.done)
    if is_seen:
        writer.exception()
    opened.set_result(None)
    with pytest.raises(DependencyError):
        await reader
    assert isinstance(writer.exception(), DependencyError)
    assert await scheduler.submit(len, read(target)) == SMALL


async def test_jobs_give_scalars_lists_and_items(scheduler):
    numbers = [scheduler.submit(float, n) for n in range(3)]
    size = scheduler.submit(lambda: {"n": 3})
    assert (await scheduler.submit(twice, numbers, out(3, "float32"), size["n"], threads=3)).tolist() == [0, 2, 4]
    assert await scheduler.map(pow, each(scheduler.submit(float, n) for n in range(3)), size["n"]) == [0, 1, 8]
    assert await scheduler.map(abs, each(scheduler.submit(lambda: [-1, -2]))) == [1, 2]


@pytest.mark.parametrize("keep", [False, True])
async def test_a_bad_part_or_result_fails_only_its_consumer(scheduler, keep):
    first = scheduler.submit(pair_of, out(2, "float32"), out(1, "int32"), threads=1, keep=keep)
    missing = scheduler.submit(abs, first[2])
    unfit = [STAGES["kernel"](scheduler, first[1]), STAGES["replay"](scheduler, first[0])]
    with pytest.raises(ArgumentError, match=r"pair_of has no part \[2\]"):
        await missing
    for consumer in unfit:
        with pytest.raises(ArgumentError, match="float32"):
            await consumer
    assert [await values(part) for part in await first] == [[0, 1], [2]]


async def test_a_job_is_no_constant_of_a_graph_nor_another_scheduler_s_argument(scheduler, pair):
    first = scheduler.submit(int, 1, after=(opened := gate()))
    with pytest.raises(ArgumentError, match="no job"):
        Graph().add(inc, first[0], 1, threads=1)
    with pytest.raises(ArgumentError, match="another scheduler"):
        await pair.submit(abs, first)
    opened.set_result(None)
    assert await pair.submit(abs, await first) == await pair.submit(abs, first)


async def test_kept_results_are_followed_on_the_device(scheduler):
    await warm(scheduler)
    await fix_cost(scheduler, SHORT, twice)
    await STAGES["replay"](scheduler, ones(), keep=True)
    data = await scheduler.upload(ones())
    await double(scheduler, data, keep=True)
    async with held(scheduler, data):
        replay = scheduler.replay(GRAPH, x=double(scheduler, data, keep=True), keep=True)
        last = STAGES["kernel"](scheduler, replay["y"])
        await eventually(lambda: last.state == "running")
    assert (await last)[:2].tolist() == [16, 8]


@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_a_kept_out_starts_as_zeros_and_is_freed_when_dropped(scheduler, size):
    for count in (size, 1):  # The second gets the block of the first.
        result = await scheduler.submit(inc, out(size, "float32"), count, threads=size, keep=True)
        assert (await result.get()).sum() == count
        del result
        await eventually(lambda: not scheduler.devices[0].memory_used)


async def test_a_kept_result_of_a_function_is_its_own(scheduler):
    def count(state, y):
        y += 1
        state.append(state.pop() if state else y.copy())
        state[0] += 1
        return state[0], "text"

    counter = aiogpu.function(setup=list)(count)
    await scheduler.compile(counter)
    results = await asyncio.gather(*(scheduler.submit(counter, out(2, "int32"), keep=True) for _ in range(4)))
    assert [(await values(a), text, await values(y)) for (a, text), y in results] == [
        ([n, n], "text", [1, 1]) for n in range(2, 6)
    ]


@pytest.mark.gpu_only
@pytest.mark.parametrize("library", ["cupy", "torch"])
async def test_arrays_that_a_function_returns_are_kept_without_a_visit_to_the_host(scheduler, library):
    pytest.importorskip(library)
    data = await scheduler.upload(np.arange(6, dtype=np.float32).reshape(2, 3))
    views = aiogpu.function(arrays=library)(lambda x: (x.T, x.sum()))
    transposed, total = await scheduler.submit(views, read(data), keep=True)
    assert transposed.state.home is total.state.home is scheduler.devices[0]
    assert (await values(transposed), await values(total)) == ([[0, 3], [1, 4], [2, 5]], 15)


async def test_kept_results_are_evicted_and_move_between_devices():
    async with Scheduler([DEVICE] * 2, memory_limit=1 << 20) as scheduler:
        jobs = [double(scheduler, ones(100_000), keep=True)]
        for n in range(7):
            target = out(100_000, "float32")
            jobs.append(scheduler.submit(twice, jobs[-1], target, 100_000, threads=100_000, keep=True, device=n % 2))
        assert [(await (await job).get())[-1] for job in jobs] == [2 << n for n in range(8)]


async def test_map_keeps_its_results(scheduler):
    await fix_cost(scheduler, SHORT, twice)
    rows = await scheduler.upload(np.arange(20, dtype=np.float32).reshape(20, 1))
    kept = await scheduler.map(twice, each(rows), out(1, "float32"), 1, threads=1, keep=True)
    assert [await values(data) for data in kept] == [[2 * n] for n in range(20)]


@pytest.mark.client
@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("ahead", [1, 3])
async def test_imap_takes_no_more_than_ahead(scheduler, ahead, ordered):
    taken, yielded, leads = itertools.count(1), 0, set()

    def frames():
        for _ in range(20):
            leads.add(next(taken) - yielded)
            yield ones()

    async for _ in scheduler.imap(inc, each(frames()), SMALL, threads=SMALL, ahead=ahead, ordered=ordered):
        yielded += 1
        await asyncio.sleep(0)
    assert (yielded, max(leads)) == (20, ahead)


async def test_imap_stays_close_behind_a_slow_source(scheduler):
    taken = []

    def camera():
        while True:
            time.sleep(0.002)
            taken.append(None)
            yield 1

    async with contextlib.aclosing(scheduler.imap(abs, each(camera()), device="host")) as results:
        for yielded in range(1, 12):
            await anext(results)
            await asyncio.sleep(0.01)
            assert len(taken) - yielded <= 4


async def test_unordered_results_and_errors_come_as_their_jobs_end(scheduler):
    first = scheduler.submit(int, 1, after=(opened := gate()))
    results = scheduler.imap(divmod, 6, each([first, 0, 2]), ordered=False, device="host", return_exceptions=True)
    assert {type(await soon(anext(results))) for _ in range(2)} == {ZeroDivisionError, tuple}
    with pytest.raises(ZeroDivisionError):
        await soon(anext(scheduler.imap(divmod, 6, each([first, 0]), ordered=False, device="host")))
    opened.set_result(None)
    assert [result async for result in results] == [(6, 0)]


@pytest.mark.client
@pytest.mark.parametrize("ahead", [0, -1, 1.5, "2"])
async def test_a_bad_ahead_raises_at_once(scheduler, ahead):
    with pytest.raises(ArgumentError, match="ahead"):
        scheduler.imap(abs, each([1]), ahead=ahead)


@pytest.mark.client
@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("keep", [False, True])
async def test_map_replays_a_graph_for_each_item(scheduler, size, keep):
    frames = np.arange(5, dtype=np.float32).repeat(size).reshape(5, size)
    graph = doubler(size)
    results = await scheduler.map(graph, x=each(frames), keep=keep)
    results += [result async for result in scheduler.imap(graph, x=each(await scheduler.upload(frames)), ahead=2)]
    assert [(await values(result["y"][-1:]))[0] for result in results] == [0, 2, 4, 6, 8] * 2


@pytest.mark.client
async def test_a_graph_s_buffers_carry_over_from_item_to_item(scheduler):
    graph = Graph()
    total = graph.buffer(1, "float32")
    graph.add(saxpy, graph.input("a", (), "float32"), graph.input("x", 1, "float32"), total, 1, threads=1)
    graph.add(twice, total, graph.output("y", 1, "float32"), 1, threads=1)
    results = await scheduler.map(graph, a=each([1, "bad", 2]), x=ones(1), times=2, return_exceptions=True)
    assert isinstance(results.pop(1), ArgumentError)
    assert [result["y"][0] for result in results] == [4, 12]


@pytest.mark.client
async def test_a_bad_map_over_a_graph_raises_at_once(scheduler):
    rows = each([ones()])
    for args, inputs, cause in [
        ((rows,), {}, "by name"),
        ((), {"z": rows}, "no input 'z'"),
        ((), {"x": ones()}, "each"),
        ((), {"x": rows, "times": 0}, "times"),
        ((), {"x": rows, "priority": "high"}, "priority"),
    ]:
        with pytest.raises(ArgumentError, match=cause):
            scheduler.imap(GRAPH, *args, **inputs)
