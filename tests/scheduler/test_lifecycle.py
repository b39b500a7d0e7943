"""Choosing devices, starting and closing."""

import asyncio
import threading

import numpy as np
import pytest
from scheduler_kit import LARGE, a_moment, add_one, double, eventually, gate, ones, soon, warm

import aiogpu
from aiogpu import ArgumentError, ClosedError, DataLostError, Scheduler, each
from support import DEVICE, inc, latch


@pytest.fixture
async def own():
    """A scheduler for the test to close."""
    scheduler = Scheduler([DEVICE])
    await scheduler.start()
    await warm(scheduler)
    yield scheduler
    await scheduler.aclose()


async def leave_with_an_error(scheduler):
    with pytest.raises(KeyError, match="mine"):
        async with scheduler:
            raise KeyError("mine")


CALLS = {
    "submit": lambda scheduler: double(scheduler, ones()),
    "map": lambda scheduler: scheduler.map(len, each([ones()])),
    "compile": lambda scheduler: scheduler.compile(inc),
    "upload": lambda scheduler: scheduler.upload(ones()),
    "zeros": lambda scheduler: scheduler.zeros(1),
    "pinned": lambda scheduler: scheduler.pinned(1),
    "flag": lambda scheduler: scheduler.flag(),
    "barrier": lambda scheduler: scheduler.barrier(),
    "synchronize": lambda scheduler: scheduler.devices[0].synchronize(),
}


@pytest.mark.parametrize("call", CALLS)
async def test_a_scheduler_that_is_not_running_says_so(call):
    scheduler = Scheduler([DEVICE])
    with pytest.raises(ClosedError, match="not started"):
        await CALLS[call](scheduler)
    async with scheduler:
        pass
    with pytest.raises(ClosedError, match="closed"):
        await CALLS[call](scheduler)


async def test_start_and_close_can_be_repeated():
    scheduler = Scheduler([DEVICE])
    await scheduler.aclose()
    for _ in range(3):
        await asyncio.gather(scheduler.start(), scheduler.start())
        x = await scheduler.upload(ones(LARGE))
        await scheduler.start()
        assert np.all(await double(scheduler, x) == 2)
        await scheduler.aclose()
        await scheduler.aclose()


async def test_data_does_not_survive_a_close_but_arrays_do(own):
    data, pinned = await own.upload(ones(LARGE)), own.pinned(LARGE, "float32")
    await add_one(own, pinned)
    results = [await double(own, data) for _ in range(3)]
    await own.aclose()
    with pytest.raises((ClosedError, DataLostError)):
        await data.get()
    await own.start()
    with pytest.raises(DataLostError):
        await double(own, data)
    data.free()
    assert np.all(await double(own, pinned) == 2)
    assert np.all(np.array(results) == 2)


async def test_close_waits_for_running_and_queued_jobs(own):
    x, started, release = ones(LARGE), own.flag(), own.flag()
    jobs = [own.submit(latch, started, release, x, threads=1), *(add_one(own, x) for _ in range(5))]
    await started.wait()
    closing = asyncio.create_task(own.aclose())
    try:
        await a_moment()
        assert not closing.done()
        with pytest.raises(ClosedError):
            add_one(own, x)
    finally:
        release.value = 1
    await soon(closing)
    assert {job.state for job in jobs} == {"done"}
    assert x[:2].tolist() == [7, 6]


async def test_a_second_close_waits_too(own):
    opened = gate()
    job = double(own, ones(), after=opened)
    closings = [asyncio.create_task(own.aclose()) for _ in range(2)]
    await a_moment()
    early = [closing.done() for closing in closings]
    opened.set_result(None)
    await soon(asyncio.gather(*closings))
    assert (early, job.state) == ([False, False], "done")


async def test_close_finishes_jobs_that_have_yet_to_compile():
    x = ones(LARGE)
    async with Scheduler([DEVICE]) as scheduler:
        add_one(scheduler, x)
    assert np.all(x == 2)


async def test_close_ends_waits_that_nothing_will_end(own):
    waits = [asyncio.create_task(each.wait()) for each in (own.flag(), own.checkbits(2))]
    await a_moment()
    await soon(own.aclose())
    assert [type(error) for error in await soon(asyncio.gather(*waits, return_exceptions=True))] == [ClosedError] * 2


async def test_an_exception_in_the_block_fails_queued_jobs(own):
    x, data, never = ones(LARGE), own.zeros(16, "float32"), gate()
    awaits = [add_one(own, x, after=never), double(own, x), add_one(own, data, after=never)]
    awaits += map(asyncio.create_task, (data.get(), own.map(len, each([x])), own.devices[0].synchronize()))
    await a_moment()
    await soon(leave_with_an_error(own))
    *errors, _ = await soon(asyncio.gather(*awaits, return_exceptions=True))
    assert {type(error) for error in errors} == {ClosedError}
    assert x.flags.writeable
    assert np.all(x == 1)


async def test_an_exception_in_the_block_does_not_wait_out_a_running_kernel(own):
    started, release = own.flag(), own.flag()
    job = own.submit(latch, started, release, ones(LARGE), threads=1)
    await started.wait()
    try:
        await leave_with_an_error(own)
        assert not job.stream.done()
    finally:
        release.value = 1
    with pytest.raises(ClosedError):
        await job
    await soon(job.settled())
    await own.start()
    assert np.all(await double(own, ones(LARGE)) == 2)


async def test_a_cancelled_close_still_ends_every_await(own):
    job = double(own, ones(), after=gate())
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(own.aclose(), 0.05)
    with pytest.raises(ClosedError):
        await soon(job)


async def test_close_leaves_no_thread_or_task():
    def ours():
        return {thread for thread in threading.enumerate() if thread.name.startswith("aiogpu")}

    threads, tasks = ours(), asyncio.all_tasks()
    async with Scheduler([DEVICE, DEVICE]) as scheduler:
        await asyncio.gather(double(scheduler, ones(LARGE)), *(scheduler.submit(int, device=n) for n in (1, "host")))
        assert ours() - threads
    await eventually(lambda: ours() <= threads and asyncio.all_tasks() <= tasks)


@pytest.mark.parametrize(
    ("devices", "count"), [(DEVICE, 1), ([DEVICE] * 3, 3), (f"{DEVICE}, {DEVICE.upper()}", 2), (None, 2)]
)
async def test_devices_are_named_in_the_call_or_else_in_the_environment(monkeypatch, devices, count):
    monkeypatch.setenv("AIOGPU_DEVICES", f"{DEVICE},{DEVICE}")
    async with Scheduler(devices) as scheduler:
        assert [device.index for device in scheduler.devices] == list(range(count))
        assert await scheduler.submit(len, ones(3), device=count - 1) == 3


@pytest.mark.parametrize("devices", [[], ["gpu"], ["cuda:-1"], "cpu,", 0, ["cuda:99"]])
async def test_a_bad_device_name_is_refused(devices):
    with pytest.raises(ArgumentError, match="cuda:"):
        await Scheduler(devices).start()


def test_a_bad_name_in_the_environment_is_blamed_on_it(monkeypatch):
    monkeypatch.setenv("AIOGPU_DEVICES", "tpu")
    with pytest.raises(ArgumentError, match=r"AIOGPU_DEVICES.*tpu"):
        Scheduler()


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("compute_streams", 0),
        ("transfer_streams", -1),
        ("memory_limit", "1G"),
        ("pinned_limit", -1),
        ("max_pending", 0),
    ],
)
def test_a_bad_setting_is_named(name, value):
    with pytest.raises(ArgumentError, match=name):
        Scheduler([DEVICE], **{name: value})


async def test_the_default_is_every_gpu_or_else_the_cpu_with_one_log_line(monkeypatch, caplog):
    monkeypatch.delenv("AIOGPU_DEVICES")
    gpus = aiogpu.device_count()
    async with Scheduler() as scheduler, Scheduler(["cpu"]):
        assert len(scheduler.devices) == max(gpus, 1)
        await scheduler.submit(int)
    lines = [record.getMessage() for record in caplog.records if record.name == "aiogpu"]
    assert ["CPU device" in line for line in lines] == ([] if gpus else [True])


async def test_a_stream_cannot_be_awaited_before_the_start():
    with pytest.raises(ClosedError, match="not started"):
        await Scheduler([DEVICE]).devices[0].compute_streams[0].synchronize()
