"""Small things that the scheduler's tests share."""

import asyncio
import contextlib
import os
import subprocess
import sys
from pathlib import Path

import numpy as np

import aiogpu
from support import held, inc, latch, saxpy, twice

DEADLINE = 20
# In elements. Only a small array is copied at `submit`, and a large one does not fit a stream's scratch.
SMALL, MEDIUM, LARGE = 16, 100_000, 530_000

# Flags do not order jobs, so on a single stream this says in which order they ran.
rank = aiogpu.Kernel("__global__ void rank(volatile unsigned long long* n, float* y) { *y = *n; *n = *n + 1; }")


def ones(size=SMALL):
    return np.ones(size, np.float32)


def ramp(size):
    return np.arange(size, dtype="float32")


def add_one(scheduler, array, **options):
    return scheduler.submit(inc, array, array.size, threads=array.size, **options)


def double(scheduler, source, target=None, **options):
    target = aiogpu.out(source.size, "float32") if target is None else target
    return scheduler.submit(twice, source, target, source.size, threads=source.size, **options)


def fail(*_):
    raise ValueError("on purpose")


def gate():
    """For `after=`: it keeps a job queued, and takes no stream."""
    return asyncio.get_running_loop().create_future()


async def soon(awaitable):
    return await asyncio.wait_for(awaitable, DEADLINE)


async def eventually(condition):
    async with asyncio.timeout(DEADLINE):
        while not condition():
            await asyncio.sleep(0.001)


async def a_moment():
    """Long enough for a job that nothing holds back to have run."""
    await asyncio.sleep(0.05)


async def warm(scheduler):
    """Loads the shared kernels, which a GPU cannot do beside a latch."""
    await asyncio.gather(*map(scheduler.compile, (inc, twice, saxpy, latch, rank)))
    for device in scheduler.devices:
        await asyncio.gather(*(double(scheduler, ones(size), device=device) for size in (SMALL, LARGE)))
        await add_one(scheduler, ones(), device=device)
        await scheduler.submit(int, device=device)  # On a GPU, this imports CuPy.


async def dirty_pool(scheduler, size):
    """Leaves blocks in the device's pool that hold no zeros."""
    for data in [await scheduler.upload(7 * ones(size)) for _ in range(4)]:
        await add_one(scheduler, data)
        data.free()


async def warm_pools(scheduler, size, count=3):
    """Leaves blocks in the device's pool and pinned ones in the host's, as earlier calls of this size would."""
    await warm(scheduler)
    await dirty_pool(scheduler, size)
    pinned, device = scheduler.devices[0].pinned, scheduler.devices[0]
    blocks = [pinned.take(pinned.pool.block_size(4 * size)) for _ in range(count)]
    for block in blocks:
        await pinned.pin(block.slab.handle, device)


@contextlib.asynccontextmanager
async def all_held(scheduler, target=None):
    """Holds every compute stream of the first device. One of the jobs writes `target`."""
    async with contextlib.AsyncExitStack() as stack:
        for number, _ in enumerate(scheduler.devices[0].computes.streams):
            await stack.enter_async_context(held(scheduler, None if number else target, device=0))
        yield


def child(*arguments):
    """Starts one of the programs in `scheduler_programs.py`."""
    here = Path(__file__).parent
    path = os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(here.parent)]))
    return subprocess.Popen(
        [sys.executable, "-u", here / "scheduler_programs.py", *arguments],
        env={**os.environ, "PYTHONPATH": path},
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
    )


def finish(process, deadline=60):
    with process:
        try:
            output, errors = process.communicate(timeout=deadline)
        finally:
            process.kill()
    return subprocess.CompletedProcess(process.args, process.returncode, output, errors)
