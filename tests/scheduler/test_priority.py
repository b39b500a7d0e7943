"""Urgent work ends while earlier work still holds whatever it could wait for, and the other work is not starved."""

import asyncio
import contextlib
import threading

import numpy as np
import pytest
from scheduler_kit import (
    DEADLINE,
    LARGE,
    MEDIUM,
    SMALL,
    a_moment,
    add_one,
    all_held,
    double,
    eventually,
    ones,
    soon,
    warm,
)

from aiogpu import ArgumentError, Graph, Scheduler, each, function, out, read
from aiogpu.device import transfers
from aiogpu.device.driver import Hazard
from aiogpu.engine.wait_queue import WaitQueue
from aiogpu.local import inline_launch
from costs import SHORT, fix_cost
from support import DEVICE, held, inc, twice


@pytest.fixture
async def scheduler():
    async with Scheduler([DEVICE], compute_streams=2) as scheduler:
        await warm(scheduler)
        yield scheduler


@contextlib.asynccontextmanager
async def copies_held(scheduler):
    """Takes the streams of all copies that are not urgent, as copies that last until the block ends would."""
    device = scheduler.devices[0]
    submissions = [transfers._begin(stream) for stream in (device.small_copy_stream, *device.transfer_streams)]
    scheduler._executor.wake()
    try:
        yield
    finally:
        for submission in submissions:
            submission.stream.signal(submission)
        scheduler._executor.wake()


def doubling(size=SMALL):
    graph = Graph()
    graph.add(twice, graph.input("x", size, "float32"), graph.output("y", size, "float32"), size, threads=size)
    return graph


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE])
@pytest.mark.parametrize("is_data", [False, True], ids=["numpy", "data"])
async def test_an_urgent_kernel_waits_for_no_stream_and_no_copy(scheduler, size, is_data):
    x, y = ones(size), np.zeros(size, np.float32)
    if is_data:
        x, y = await scheduler.upload(x), scheduler.zeros(size, "float32")
    async with all_held(scheduler), copies_held(scheduler):
        bulk = [double(scheduler, ones(LARGE)) for _ in range(10)]  # more than may hold memory before they start
        await a_moment()
        await soon(urgent := double(scheduler, x, y, priority=1))
        assert set(await soon(y.get()) if is_data else y) == {2}
        assert not any(job.done() for job in bulk)
    assert urgent.stream in scheduler.devices[0].urgent_streams
    assert all(set(y) == {2} for y in await asyncio.gather(*bulk))


async def test_an_urgent_job_does_not_wait_behind_one_that_is_short_of_memory():
    async with Scheduler([DEVICE], memory_limit=8 * 4 * LARGE) as scheduler:
        await warm(scheduler)
        async with held(scheduler, scheduler.zeros(4 * LARGE, "float32")):
            bulk = add_one(scheduler, x := ones(5 * LARGE))
            await a_moment()
            assert set(await soon(double(scheduler, ones(LARGE), priority=1))) == {2}
            assert not bulk.done()
        await bulk
    assert set(x) == {2}


async def test_a_job_that_is_short_of_memory_uses_the_copy_that_an_urgent_one_made_meanwhile():
    async with Scheduler([DEVICE], memory_limit=8 * 4 * LARGE) as scheduler:
        await warm(scheduler)
        shared = scheduler.zeros(3 * LARGE, "float32")
        async with held(scheduler, scheduler.zeros(4 * LARGE, "float32")):
            bulk = double(scheduler, shared)
            await a_moment()
            await soon(scheduler.submit(twice, shared, out(1, "float32"), 1, threads=1, priority=1))
            assert not bulk.done()
        assert set(await soon(bulk)) == {0}


async def test_the_most_urgent_job_does_not_wait_for_less_urgent_ones(scheduler):
    async with all_held(scheduler), held(scheduler, priority=1), held(scheduler, priority=1):
        equal = double(scheduler, ones(), priority=1)
        assert set(await soon(double(scheduler, ones(), priority=2))) == {2}
        assert not equal.done()
    assert set(await equal) == {2}


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("has_waited", [False, True], ids=["ready", "waiting"])
async def test_predecessors_become_urgent_with_their_copies(scheduler, size, has_waited):
    x = ones(size)
    async with all_held(scheduler), copies_held(scheduler):
        stranger = double(scheduler, ones())
        for _ in range(3):
            add_one(scheduler, x)
        if has_waited:
            await a_moment()
        assert set(await soon(double(scheduler, x, priority=1))) == {8}
        assert not stranger.done()


async def test_an_urgent_job_keeps_its_order_with_running_work_and_leaves_its_stream_to_others(scheduler):
    x = await scheduler.upload(ones())
    async with held(scheduler, x) as first:
        reader, writer = double(scheduler, x, priority=1), add_one(scheduler, x, priority=2)
        later = double(scheduler, x)
        assert set(await soon(double(scheduler, ones(), priority=1))) == {2}
        assert not any(job.done() for job in (reader, writer, later))
    assert ((await reader)[0], (await later)[0]) == (4, 6)
    assert [job.stream.is_urgent for job in (first, reader, writer, later)] == [False, True, True, False]


async def test_an_urgent_job_is_launched_inline_beside_other_jobs(scheduler, monkeypatch):
    await fix_cost(scheduler, SHORT, twice)
    sent, send = [], inline_launch.InlineLaunch._send
    monkeypatch.setattr(inline_launch, "_STREAK", 60)
    monkeypatch.setattr(inline_launch.InlineLaunch, "_send", lambda *args: sent.append(args[1]) or send(*args))
    await eventually(lambda: scheduler.devices[0].driver_is_free)
    bulk = [double(scheduler, ones()) for _ in range(3)]
    assert set(await (urgent := double(scheduler, 3 * ones(), priority=1))) == {6}
    assert sent == [urgent.task]
    assert all(set(y) == {2} for y in await asyncio.gather(*bulk))


async def test_an_urgent_replay_waits_for_no_stream(scheduler):
    graph = doubling()
    for priority in (0, 1):  # Beside a latch, a GPU may not be able to build a graph.
        await scheduler.replay(graph, x=ones(), priority=priority)
    async with all_held(scheduler), copies_held(scheduler):
        assert set((await soon(scheduler.replay(graph, x=3 * ones(), priority=1)))["y"]) == {6}


@pytest.mark.parametrize("engine", ["while", "fused"])
@pytest.mark.parametrize("size", [SMALL, LARGE])
async def test_an_urgent_resident_steps_beside_other_work(scheduler, engine, size):
    graph = Graph()
    x, y = graph.input("x", size, "float32"), graph.output("y", size, "float32")
    graph.add(twice, x, y, SMALL, threads=SMALL)
    async with (
        scheduler.resident(graph, priority=1, engine=engine) as resident,
        all_held(scheduler),
        copies_held(scheduler),
    ):
        for n in range(5):
            assert set((await soon(resident.step(x=n * ones(size))))["y"][:SMALL]) == {2 * n}


@pytest.mark.parametrize(
    ("engine", "priority", "expected"),
    [("fused", 0, (0, True)), ("while", 0, (0, False)), ("fused", 1, (2, False)), ("while", 1, (2, False))],
)
async def test_a_resident_gets_the_queue_of_its_priority(scheduler, monkeypatch, engine, priority, expected):
    backend, asked = scheduler.devices[0].backend, []
    create = backend.create_queue

    def create_queue(level=0, *, is_confined=False):
        asked.append((level, is_confined))
        return create(level, is_confined=is_confined)

    monkeypatch.setattr(backend, "create_queue", create_queue)
    async with scheduler.resident(doubling(), priority=priority, engine=engine) as resident:
        assert (asked, resident.stats()["priority"]) == ([expected], priority)


@pytest.mark.parametrize(
    "options", [{}, {"capture": True}, {"max_batch": 4}, {"max_batch": 4, "capture": True}], ids=str
)
async def test_the_calls_of_a_function_keep_their_thread_and_change_queues_by_priority(scheduler, options):
    threads, seen = set(), []

    @function(**options)
    def triple(x):
        threads.add(threading.get_ident())
        return 3 * x

    for n, priority in enumerate([0, 0, 1, 1, 0, 1] * 3):
        job = scheduler.submit(triple, read(n * ones(1)), priority=priority)
        assert (await job).tolist() == [3 * n]
        seen.append(job.stream.is_urgent)
    assert seen == [False, False, True, True, False, True] * 3
    assert len(threads) == 1


async def test_calls_of_mixed_priorities_keep_their_order(scheduler):
    calls = []
    await asyncio.gather(*(scheduler.submit(calls.append, n, priority=n % 3) for n in range(30)))
    assert calls == list(range(30))


@pytest.fixture
def release():
    release = threading.Event()
    yield release
    release.set()


@pytest.mark.parametrize("size", [SMALL, LARGE])
@pytest.mark.parametrize("kind", ["numpy", "data"])
@pytest.mark.parametrize(
    "options", [{}, {"capture": True}, {"max_batch": 4}, {"max_batch": 4, "capture": True}], ids=str
)
async def test_an_urgent_function_waits_for_no_stream_and_no_copy(scheduler, options, kind, size):
    triple = function(**options)(lambda x: 3 * x)

    async def call(value):
        x = np.full((1, size), value, np.float32)
        x = scheduler.submit(abs, x, device="host", keep=True, priority=1) if kind == "data" else read(x)
        return await soon((await soon(scheduler.submit(triple, x, priority=1, keep=True))).get())

    for _ in range(3):  # Beside a latch, a GPU can neither load nor capture.
        await call(1)
    async with all_held(scheduler), copies_held(scheduler):
        assert set((await call(2))[0]) == {6}


def slow_for_zeros(release):
    """A batched function whose batches of zeros run until `release` is set, and whose others wait far longer."""

    @function(max_batch=8, max_wait=10 * DEADLINE, instances=2)
    def model(x):
        release.wait(0 if x.any() else DEADLINE)
        return x + 1

    return model


@pytest.mark.parametrize("earlier", [0, 1])
async def test_an_urgent_call_takes_a_free_instance_at_once(scheduler, release, earlier):
    model = slow_for_zeros(release)
    running = scheduler.submit(model, 0 * ones(1), priority=earlier)
    await eventually(lambda: running.state == "running")
    assert (await soon(scheduler.submit(model, ones(1), priority=1))).tolist() == [2]
    assert not running.done()


async def test_a_call_leaves_the_batch_that_is_forming_when_an_urgent_job_needs_it(scheduler, release):
    model = slow_for_zeros(release)
    running = scheduler.submit(model, 0 * ones(1))
    await eventually(lambda: running.state == "running")
    needed, other = (scheduler.submit(model, ones(1)) for _ in range(2))
    await a_moment()
    assert (await soon(scheduler.submit(twice, needed, out(1, "float32"), 1, threads=1, priority=1))).tolist() == [4]
    assert (running.state, other.state) == ("running", "queued")


@pytest.mark.parametrize("producer", ["function", "replay"])
async def test_work_of_other_kinds_becomes_urgent_for_its_consumer(scheduler, producer):
    graph, doubled = doubling(LARGE), function(lambda x: 2 * x)

    def produce(**options):
        if producer == "replay":
            return scheduler.replay(graph, x=ones(LARGE), **options)["y"]
        return scheduler.submit(doubled, read(ones(LARGE)), **options)

    await double_result(scheduler, produce(priority=1))  # Beside a latch, a GPU can neither load nor build.
    async with all_held(scheduler), copies_held(scheduler):
        result = produce()
        await a_moment()
        assert set(await soon(double_result(scheduler, result))) == {4}


def double_result(scheduler, result):
    return scheduler.submit(twice, result, out(LARGE, "float32"), LARGE, threads=LARGE, priority=1)


async def test_an_urgent_map_waits_for_no_stream(scheduler):
    rows = [await scheduler.upload(ones()) for _ in range(8)]
    await scheduler.map(inc, each(rows), SMALL, threads=SMALL)
    async with all_held(scheduler), copies_held(scheduler):
        await soon(scheduler.map(inc, each(rows), SMALL, threads=SMALL, priority=1))
    assert [set(await row.get()) for row in rows] == [{3}] * 8


async def test_an_urgent_call_waits_for_no_batch_that_is_forming(scheduler):
    release = threading.Event()

    @function(max_batch=8, max_wait=10 * DEADLINE, instances=2)
    def model(x, waits):
        release.wait(DEADLINE if waits else 0)
        return x + 1

    running = scheduler.submit(model, ones(1), True)
    await eventually(lambda: running.state == "running")
    forming = scheduler.submit(model, ones(1), True)
    try:
        assert (await soon(scheduler.submit(model, ones(1), False, priority=1))).tolist() == [2]
        assert forming.state == "queued"
    finally:
        release.set()


@pytest.mark.parametrize("urgency", ["own", "inherited at once", "inherited as it waits"])
async def test_an_urgent_host_function_waits_for_no_thread(scheduler, urgency):
    release = threading.Event()
    bulk = [scheduler.submit(release.wait, DEADLINE, device="host") for _ in range(70)]
    try:
        job = scheduler.submit(abs, -1, device="host", priority=int(urgency == "own"))
        if urgency == "inherited as it waits":
            await a_moment()
        assert await soon(job if urgency == "own" else scheduler.submit(abs, job, priority=1)) == 1
        assert not any(job.done() for job in bulk)
    finally:
        release.set()


@pytest.mark.parametrize("kind", ["kernel", "function"])
@pytest.mark.parametrize(("low", "high"), [(0, 1), (1, 2), (-1, 0)])
async def test_a_job_ends_while_more_urgent_ones_never_stop(scheduler, kind, low, high):
    shared = function(instances=2)(lambda x: 2 * x)

    def submit(priority):
        if kind == "kernel":
            return scheduler.submit(twice, ones(), out(SMALL, "float32"), SMALL, threads=SMALL, priority=priority)
        return scheduler.submit(shared, read(ones()), priority=priority)

    async def keep_busy():
        while True:
            await submit(high)

    callers = [asyncio.create_task(keep_busy()) for _ in range(200)]
    try:
        await a_moment()
        assert set((await soon(submit(low))).tolist()) == {2}
    finally:
        for caller in callers:
            caller.cancel()


def test_a_wait_queue_lets_the_oldest_overtaken_entry_through_now_and_then():
    queue, left = WaitQueue(), []
    for number, (entry, priority) in enumerate([("oldest", -1), ("newer", 0), ("urgent", 5)]):
        queue.push(entry, priority, number)
    for number in range(3, 200):
        queue.push("urgent", 5, number)
        left.append(queue.pop_first())
    assert {entry: left.index(entry) for entry in left} == {"urgent": 0, "oldest": 64, "newer": 128}


async def test_large_pinned_copies_are_right_when_they_leave_gaps_for_urgent_ones(scheduler, monkeypatch):
    monkeypatch.setattr(transfers, "_PACED_CHUNK", 1 << 20)
    await double(scheduler, ones(), priority=1)
    source, target = (scheduler.pinned(LARGE, "float32") for _ in range(2))
    source[:] = np.arange(LARGE)
    await (await scheduler.upload(source)).get(target)
    assert np.array_equal(source, target)


async def test_an_urgent_launch_avoids_the_loop_while_a_host_function_may_load_beside_a_long_kernel(scheduler):
    (device,), started, release = scheduler.devices, threading.Event(), threading.Event()
    gpu = device.gpu
    gpu.hazards.add(long_kernel := type("LongKernel", (Hazard,), {"may_block_driver": False})())
    try:
        assert device.may_call_urgently
        job = scheduler.submit(lambda: started.set() or release.wait(DEADLINE), device="host")
        await eventually(started.is_set)
        assert not device.may_call_urgently
    finally:
        release.set()
        gpu.hazards.remove(long_kernel)
    await job


@pytest.mark.parametrize(("of_resident", "of_copy", "threads"), [(0, 0, 8), (1, 0, 2), (1, 1, 8)])
async def test_a_copy_takes_few_threads_beside_an_urgent_resident(
    scheduler, monkeypatch, of_resident, of_copy, threads
):
    graph, counts, on_threads = Graph(), [], transfers._on_threads
    graph.add(twice, graph.input("x", 1, "float32"), graph.output("y", 1, "float32"), 1, threads=1)
    monkeypatch.setattr(transfers, "COPY_THREADS", 8)
    monkeypatch.setattr(transfers, "_on_threads", lambda *given: counts.append(given[1]) or on_threads(*given))
    monkeypatch.setattr("aiogpu.graphs.persistent_launch.PersistentLaunch.is_gone", False)
    async with scheduler.resident(graph, priority=of_resident):
        assert await scheduler.submit(len, read(ones(2 << 20)), priority=of_copy, timeout=60) == 2 << 20
        monkeypatch.undo()
    assert counts == [threads]


async def test_a_bad_priority_of_a_resident_is_refused(scheduler):
    with pytest.raises(ArgumentError, match="priority must be an integer"):
        scheduler.resident(doubling(), priority="high")
