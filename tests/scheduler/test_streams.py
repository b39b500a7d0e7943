"""Where jobs run, how their data gets there, and what streams, devices and flags report."""

import asyncio
import time
from collections import Counter

import numpy as np
import pytest
from scheduler_kit import LARGE, MEDIUM, SMALL, a_moment, add_one, all_held, double, eventually, gate, ones, soon, warm

import aiogpu
from aiogpu import ArgumentError, Kernel, Scheduler, StreamState
from support import DEVICE, ON_GPU, held, latch

# Block `b` sets its byte once the gate has passed `b`.
stairs = Kernel("""
__global__ void stairs(volatile unsigned char* bits, const volatile unsigned long long* gate) {
    for (const long long start = clock64(); *gate <= blockIdx.x && clock64() - start < 5000000000;) __nanosleep(100000);
    bits[blockIdx.x] = 1;
    __threadfence_system();
}
""")


def moved(scheduler):
    return Counter(scheduler.stats()["bytes_moved"])


async def test_jobs_take_the_streams_of_all_devices_in_turn(pair):
    await warm(pair)
    streams, used = [stream for device in pair.devices for stream in device.computes.streams], []
    for _ in range(2 * len(streams)):
        await (job := double(pair, ones()))
        assert job.stream in pair.devices[job.device].compute_streams
        used.append(job.stream)
    assert Counter(used) == dict.fromkeys(streams, 2)
    assert used[: len(streams)] == used[len(streams) :]


async def test_all_streams_run_at_once(pair):
    await warm(pair)
    starts, release = [pair.flag() for _ in range(8)], pair.flag()
    jobs = [pair.submit(latch, started, release, None, threads=1) for started in starts]
    try:
        await asyncio.gather(*(started.wait() for started in starts))
        assert not any(job.done() for job in jobs)
    finally:
        release.value = 1
    await asyncio.gather(*jobs)
    assert len({job.stream for job in jobs}) == 8


async def test_jobs_pass_over_a_busy_stream(scheduler):
    await warm(scheduler)
    async with held(scheduler) as slow:
        jobs = [double(scheduler, ones()) for _ in range(40)]
        await asyncio.gather(*jobs)
        assert not slow.done()
    assert slow.stream not in {job.stream for job in jobs}


async def test_jobs_pass_over_a_busy_device(pair):
    await warm(pair)
    async with all_held(pair):
        jobs = [double(pair, ones()) for _ in range(6)]
        await asyncio.gather(*jobs)
    assert {job.device for job in jobs} == {1}


async def test_large_copies_take_the_transfer_streams_in_turn_while_kernels_run(scheduler):
    await warm(scheduler)
    streams = scheduler.devices[0].transfer_streams
    async with all_held(scheduler):
        before = [stream.elapsed for stream in streams]
        data = [await scheduler.upload(ones(LARGE)) for _ in streams]
        assert all(stream.elapsed > earlier for stream, earlier in zip(streams, before, strict=True))
        assert np.all(await data[0].get() == 1)
        assert not any(stream.done() for stream in scheduler.devices[0].computes.streams)


@pytest.mark.parametrize("home", [0, 1])
async def test_a_job_goes_to_its_data(pair, home):
    x, crumb = pair.zeros(LARGE, "float32"), pair.zeros(SMALL, "float32")
    await asyncio.gather(add_one(pair, x, device=home), add_one(pair, crumb, device=1 - home))
    before, jobs = moved(pair), []
    for _ in range(4):
        jobs.append(add_one(pair, x))
        await jobs[-1]
    assert moved(pair) == before
    await (both := double(pair, crumb, x))
    assert {job.device for job in (*jobs, both)} == {home}


async def test_data_that_is_only_read_is_replicated_once(pair):
    await warm(pair)
    before = moved(pair)
    weights = await pair.upload(ones(LARGE))
    jobs = [double(pair, weights) for _ in range(12)]
    assert np.all(np.array(await asyncio.gather(*jobs)) == 2)
    assert min(Counter(job.device for job in jobs)[index] for index in (0, 1)) >= 2
    traffic = moved(pair) - before
    assert sum(count for link, count in traffic.items() if not link.endswith("host")) == 2 * weights.nbytes


@pytest.mark.parametrize("size", [SMALL, MEDIUM, LARGE])
async def test_a_write_makes_replicas_stale(pair, size):
    x = await pair.upload(ones(size))
    for value in (1, 2, 3):
        replicas = await asyncio.gather(*(double(pair, x, device=index) for index in (0, 1)))
        assert np.all(np.array(replicas) == 2 * value)
        await add_one(pair, x, device=value % 2)


async def test_data_crosses_between_peers_directly(pair):
    x = pair.zeros(LARGE, "float32")
    await asyncio.gather(*(add_one(pair, x, device=index) for index in (0, 1, 1, 0)))
    assert moved(pair) == {"0->1": x.nbytes, "1->0": x.nbytes}
    assert np.all(await x.get() == 4)
    assert moved(pair)["0->host"] == x.nbytes


@pytest.mark.gpu_only
async def test_data_crosses_by_way_of_the_host_where_there_is_no_access():
    async with Scheduler([DEVICE, "cpu"]) as scheduler:
        gpu, cpu = scheduler.devices
        assert (gpu.peers, gpu.can_access(cpu), cpu.can_access(gpu)) == ((), False, False)
        x = scheduler.zeros(LARGE, "float32")
        await asyncio.gather(*(scheduler.submit(lambda a: a.fill(float(a[0]) + 1), x, device=n) for n in (0, 1)))
        assert moved(scheduler) == {"0->host": x.nbytes, "host->1": x.nbytes}
        assert np.all(await x.get() == 2)


async def test_stats_count_jobs_launches_and_bytes(scheduler):
    x = ones(LARGE)
    await add_one(scheduler, x)
    snapshot = scheduler.stats()
    await double(scheduler, x)
    assert (snapshot["jobs"]["done"], snapshot["launches"]) == (1, 1)
    assert snapshot["bytes_moved"] == {"host->0": x.nbytes, "0->host": x.nbytes}
    for pool in (snapshot["pinned"], snapshot["devices"][0]["memory"]):
        assert 0 <= pool["used"] <= pool["reserved"] <= pool["limit"]


async def test_a_stream_reports_a_kernel(scheduler):
    await warm(scheduler)
    async with held(scheduler) as job:
        stream, before = job.stream, job.stream.elapsed
        waits = [asyncio.create_task(each.synchronize()) for each in (stream, scheduler.devices[0])]
        idle = next(other for other in scheduler.devices[0].compute_streams if other is not stream)
        await idle.synchronize()
        await a_moment()
        assert (stream.state, stream.done()) == (StreamState.WAIT_KERNEL, False)
        assert (idle.state, idle.done()) == (StreamState.READY, True)
        assert stream.elapsed > before + 0.04
        assert scheduler.stats()["devices"][0]["busy_streams"] == 1
        assert not any(wait.done() for wait in waits)
    await asyncio.gather(*waits)
    assert (stream.state, stream.done()) == (StreamState.READY, True)
    total = stream.elapsed
    await a_moment()
    assert stream.elapsed == total >= job.elapsed


async def test_done_needs_no_turn_of_the_loop(scheduler):
    started, release = scheduler.flag(), scheduler.flag()
    job = scheduler.submit(latch, started, release, None, threads=1)
    await started.wait()
    release.value, deadline = 1, time.monotonic() + 10
    while not job.stream.done() and time.monotonic() < deadline:
        time.sleep(0.001)
    assert job.stream.state is StreamState.READY
    await job


async def test_a_stream_reports_a_copy(scheduler):
    uploading, states = asyncio.create_task(scheduler.upload(ones(100 * LARGE))), set()
    while not uploading.done():
        states.update(stream.state for stream in scheduler.devices[0].transfer_streams)
        await asyncio.sleep(0)
    assert states == {StreamState.READY, StreamState.WAIT_COPY}


async def test_a_device_synchronizes_queued_jobs_and_not_those_of_others(pair):
    x, opened = ones(LARGE), gate()
    elsewhere = double(pair, ones(), device=1, after=opened)
    jobs = [add_one(pair, x, device=0) for _ in range(3)]
    try:
        await soon(pair.devices[0].synchronize())
        assert all(job.done() for job in jobs)
        assert np.all(x == 4)
    finally:
        opened.set_result(None)
    await elsewhere


async def test_an_unused_device_is_synchronized(scheduler):
    (device,) = scheduler.devices
    await soon(asyncio.gather(device.synchronize(), device.compute_streams[0].synchronize()))
    assert all(stream.done() and stream.elapsed == 0 for stream in device.compute_streams)


async def test_devices_describe_themselves(pair):
    first, second = pair.devices
    assert (first.index, second.index) == (0, 1)
    assert first.name == second.name != ""
    assert (first.peers, second.peers, first.can_access(second), first.can_access(1)) == (
        (second,),
        (first,),
        True,
        True,
    )
    assert (len(first.compute_streams), len(first.transfer_streams)) == (4, 2)
    assert len({stream for each in pair.devices for stream in each.compute_streams + each.transfer_streams}) == 12
    assert aiogpu.device_count() >= ON_GPU
    x = pair.zeros(LARGE, "float32")
    await add_one(pair, x, device=second)
    assert 0 == first.memory_used < x.nbytes <= second.memory_used < 2 * x.nbytes < second.memory_total


@pytest.mark.parametrize("device", [2, -1, "cuda:0", 0.5])
async def test_a_job_must_name_a_device_that_exists(pair, device):
    with pytest.raises(ArgumentError, match="device"):
        double(pair, ones(), device=device)


@pytest.mark.gpu_only
async def test_a_stream_is_a_cuda_stream_that_others_can_use(scheduler):
    import cupy

    stream = scheduler.devices[0].compute_streams[0]
    with cupy.cuda.Stream.from_external(stream) as theirs:
        x = cupy.ones(1 << 24, "float32")
        for _ in range(50):
            x += 1
    await stream.synchronize()
    assert theirs.is_non_blocking
    assert theirs.done
    assert float(x[-1]) == 51


async def test_a_flag_is_awaited_up_to_a_value(scheduler):
    flag = scheduler.flag()
    low, high, dropped = (asyncio.create_task(flag.wait(value)) for value in (2, 2**63, 2**63))
    flag.value = 1
    await a_moment()
    assert not low.done()
    dropped.cancel()
    flag.value = 3
    assert await soon(low) == 3
    assert not high.done()
    flag.value = 2**64 - 1
    assert await soon(high) == await flag.wait(0) == 2**64 - 1
    with pytest.raises(ArgumentError):
        flag.value = -1


async def test_checkbits_follow_a_running_kernel(scheduler):
    bits, release = scheduler.checkbits(3), scheduler.flag()
    for _ in range(2):
        assert (len(bits), bits.progress) == (3, 0)
        release.value = 0
        job, waiting = scheduler.submit(stairs, bits, release, grid=3, block=1), asyncio.create_task(bits.wait())
        try:
            release.value = 2
            await eventually(lambda: bits.progress == 2)
            await a_moment()
            assert (bits.progress, waiting.done(), job.done()) == (2, False, False)
        finally:
            release.value = 3
        await soon(asyncio.gather(waiting, job))
        assert bits.progress == 3
        bits.clear()


async def test_one_stream_does_everything():
    async with Scheduler([DEVICE], compute_streams=1, transfer_streams=0) as scheduler:
        (device,) = scheduler.devices
        arrays = [ones(), ones(LARGE), ones(LARGE), await scheduler.upload(ones(LARGE))]
        jobs = [add_one(scheduler, x) for _ in range(5) for x in arrays]
        jobs += [scheduler.submit(lambda a: a.__imul__(2).size, x) for x in arrays]
        results = await soon(asyncio.gather(*(double(scheduler, x) for x in arrays)))
        assert np.all(np.concatenate(results) == 24)
        assert device.transfer_streams == ()
        assert {job.stream for job in jobs} == set(device.compute_streams)


async def test_the_first_jobs_of_a_kernel_take_every_stream(pair):
    await warm(pair)
    for number in range(3):
        kernel = Kernel(f"__global__ void fresh(float* y) {{ *y = {number}; }}")
        jobs = [pair.submit(kernel, aiogpu.out(1, "float32"), threads=1) for _ in range(48)]
        await asyncio.gather(*jobs)
        assert {job.stream for job in jobs} == {stream for device in pair.devices for stream in device.computes.streams}
