"""A loop of awaits that each finish at once still lets other tasks and timeouts run."""

import asyncio
import time

import pytest
from scheduler_kit import DEADLINE, add_one, ones


async def empty_flow(scheduler):
    async with scheduler.flow():
        pass


@pytest.mark.parametrize("call", ["upload", "flag", "checkbits", "settled", "flow"])
async def test_a_timeout_ends_the_loop(scheduler, call):
    flag, bits, job = scheduler.flag(), scheduler.checkbits(1), add_one(scheduler, ones())
    bits._array[:] = 1
    await job
    once = {
        "upload": lambda: scheduler.upload(ones()),
        "flag": lambda: flag.wait(0),
        "checkbits": bits.wait,
        "settled": job.settled,
        "flow": lambda: empty_flow(scheduler),
    }[call]

    async def spin():
        end = time.monotonic() + DEADLINE
        async with asyncio.timeout(0.02):
            while time.monotonic() < end:
                await once()

    with pytest.raises(TimeoutError):
        await spin()
