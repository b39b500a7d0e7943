"""Programs that need a process of their own. They import `support` late, because it starts CUDA."""

import asyncio
import os
import signal
import sys
import time
from pathlib import Path

import aiogpu

HARM = """
#include <assert.h>
__global__ void harm(const volatile unsigned long long* gate, float* x, int* null, int asserts) {
    for (const long long start = clock64(); !*gate && clock64() - start < 10000000000;) __nanosleep(100000);
    assert(!asserts);
    *null = 1;
}
"""


async def outcome(call):
    try:
        await call()
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "no error"


async def fault(kind):
    from scheduler_kit import LARGE, SMALL, a_moment, add_one, double, eventually, ones, warm

    from support import DEVICE, inc

    async with aiogpu.Scheduler([DEVICE, DEVICE]) as scheduler:
        harm, (device, _) = aiogpu.Kernel(HARM), scheduler.devices
        await warm(scheduler)
        await scheduler.compile(harm)
        x, gate, flag, bits = await scheduler.upload(ones()), scheduler.flag(), scheduler.flag(), scheduler.checkbits(2)
        large = ones(LARGE)
        guilty = scheduler.submit(harm, gate, x, None, int(kind == "assert"), threads=1, device=0)
        await eventually(lambda: guilty.stream is not None)
        calls = {
            "guilty": lambda: guilty,
            "kernel": lambda: add_one(scheduler, x),
            "large": lambda: add_one(scheduler, large, after=guilty),
            "other device": lambda: double(scheduler, x, device=1),
            "function": lambda: scheduler.submit(len, x),
            "host": lambda: scheduler.submit(len, x, device="host"),
            "map": lambda: scheduler.map(inc, aiogpu.each([x, x]), SMALL, threads=SMALL),
            "imap": lambda: anext(scheduler.imap(inc, aiogpu.each([x]), SMALL, threads=SMALL)),
            "get": x.get,
            "set": lambda: x.set(ones()),
            "flag": flag.wait,
            "checkbits": bits.wait,
            "stream": guilty.stream.synchronize,
            "device": device.synchronize,
            "barrier": scheduler.barrier,
            "upload": lambda: scheduler.upload(ones(LARGE)),
        }
        pending = {name: asyncio.create_task(outcome(call)) for name, call in calls.items()}
        await a_moment()
        gate.value = 1
        for name, task in pending.items():
            print(f"> pending {name}: {await task}")
        for name, call in {**calls, "compile": lambda: scheduler.compile(inc)}.items():
            print(f"> later {name}: {await outcome(call)}")
        await guilty.settled()
        assert large.flags.writeable

    async def afresh():
        async with aiogpu.Scheduler([DEVICE]) as another:
            await double(another, ones())

    print(f"> new scheduler: {await outcome(afresh)}")


async def linger(kind, ending):
    """Ends, or is interrupted, while work is under way that would take a minute."""
    from support import latch

    signal.signal(signal.SIGINT, signal.default_int_handler)  # A test runner's parent may have ignored it.
    scheduler = aiogpu.Scheduler()
    await scheduler.start()
    started, gate = scheduler.flag(), scheduler.flag()

    def sleep():
        started.value = 1
        time.sleep(60)

    if kind == "kernel":
        jobs = [scheduler.submit(latch, started, gate, None, threads=1)]
        jobs += [scheduler.submit(len, [], after=jobs[0]), scheduler.barrier(), scheduler.submit(sleep)]
    else:
        jobs = [scheduler.submit(sleep, device="host" if kind == "host" else None)]
    await started.wait()
    if ending == "unclosed":
        print("ready")
        return
    async with scheduler:
        print("ready")
        await asyncio.gather(*jobs)


async def one_job():
    from scheduler_kit import double, ones

    async with aiogpu.Scheduler() as scheduler:
        print((await double(scheduler, ones()))[0])


def forked(call):
    if not (pid := os.fork()):
        try:
            call()
        except aiogpu.Error as error:
            print(f"{type(error).__name__}: {error}")
        os._exit(0)
    assert os.waitpid(pid, 0)[1] == 0


def import_then_fork():
    forked(lambda: asyncio.run(one_job()))
    asyncio.run(one_job())


async def start_then_fork():
    from scheduler_kit import double, ones

    async with aiogpu.Scheduler() as scheduler:
        x = await scheduler.upload(await double(scheduler, ones()))
        for call in (lambda: double(scheduler, x), x.get, lambda: asyncio.run(one_job())):
            forked(call)
        print((await double(scheduler, x))[0])


def only_import():
    aiogpu.Scheduler()
    aiogpu.Kernel("__global__ void nothing() {}")
    print(*sorted({"cuda", "cupy", "torch", "fastapi", "uvicorn", "aiohttp"} & sys.modules.keys()), end="")
    print("libcuda" * ("libcuda" in Path("/proc/self/maps").read_text()), end="")


if __name__ == "__main__":
    if asyncio.iscoroutine(program := globals()[sys.argv[1]](*sys.argv[2:])):
        asyncio.run(program)
