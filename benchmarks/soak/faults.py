"""Three ways to have the worker replaced."""

import asyncio
from typing import Any

import aiogpu_client
from aiogpu import DeviceFaultError, JobTimeoutError, Kernel, out
from benchmarks.soak.kernels import MILLISECOND, poke, tick
from benchmarks.soak.server import Rest, Server


async def _guilty(server: Server, error: type[Exception], kernel: Kernel, *arguments: Any, **options: Any) -> None:
    """On a new connection, which is not held back for earlier faults."""
    async with aiogpu_client.connect(server.url, server.token) as client:
        try:
            await client.submit(kernel, *arguments, threads=1, **options)
        except error:
            return
    raise AssertionError(f"{kernel.label} did not raise {error.__name__}")


async def null_write(server: Server) -> None:
    await _guilty(server, DeviceFaultError, poke, None)


async def overrun(server: Server) -> None:
    """It ends in a handover, which excuses no error."""
    await _guilty(server, JobTimeoutError, tick, out(1, "uint32"), 0, 30_000 * MILLISECOND, timeout=0.05)


async def sigkill(server: Server) -> None:
    server.kill_worker()


async def recovery(server: Server, rest: Rest, restarts: int) -> int:
    """Returns the new count of restarts. It waits out the suspects, or the next kill could be laid to one of them."""
    while (await rest("GET /v1/status"))["restarts"] == restarts:
        await asyncio.sleep(0.02)
    await rest("POST /v1/barrier")
    while len(server.children()) > 2:  # On a GPU, a process takes a while to die.
        await asyncio.sleep(0.05)
    return int((await rest("GET /v1/status"))["restarts"])


FAULTS = [sigkill, null_write, sigkill, overrun]
