"""The service over loopback, with its token check, beside mosec and FastAPI + CuPy."""

import asyncio
import contextlib
import functools
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu import Graph, Scheduler, out
from benchmarks.harness import Result, Sampler, expect, latency, rate, side_by_side
from benchmarks.kernels import SOURCE, twice

if TYPE_CHECKING:
    from benchmarks.remote_servers import Doubler, Service

SIZE = 1024
CALLERS = 32


def _servers() -> Any:
    """Only these cases need aiohttp and mosec."""
    from benchmarks import remote_servers

    return remote_servers


@contextlib.asynccontextmanager
async def _over_websocket() -> AsyncIterator["Doubler"]:
    async with _servers().service() as service, service.connect() as scheduler:
        yield lambda x: scheduler.submit(twice, x, out(x.size, "float32"), x.size, threads=x.size)


@contextlib.asynccontextmanager
async def _over_rest() -> AsyncIterator["Doubler"]:
    async with _servers().service() as service:
        yield await rest_job(service)


async def rest_job(service: "Service") -> "Doubler":
    kernel = await _compile(service)

    async def double(x: Any) -> Any:
        job = {"kernel": kernel, "args": [{"bytes": x.data}, {"out": x.size}, x.size], "threads": x.size}
        return np.frombuffer((await service.post("/v1/jobs", job))["outputs"][0]["bytes"], np.float32)

    return double


async def _compile(service: "Service") -> str:
    return (await service.post("/v1/kernels", {"source": SOURCE, "name": "twice"}))["id"]


def _one_caller(double: "Doubler", size: int = SIZE, count: int = 200) -> Sampler:
    x = np.random.default_rng(0).random(size, "float32")

    def check_and_refresh(y: Any) -> None:
        expect(y, 2 * x)
        x[:] += 1

    return latency(lambda: double(x), count, check_and_refresh)


def _many_callers(double: "Doubler", calls: int) -> Sampler:
    inputs = np.random.default_rng(0).random((CALLERS, calls, SIZE), "float32")

    async def caller(rows: Any) -> list[Any]:
        return [await double(x) for x in rows]

    def check_and_refresh(results: Any) -> None:
        expect(results, 2 * inputs)
        inputs[:] += 1

    return rate(lambda: asyncio.gather(*map(caller, inputs)), CALLERS * calls, check_and_refresh)


def _start_side_by_side() -> None:
    _servers().start_service()
    for rival in (("mosec", 1), ("mosec", 4), ("fastapi", 1)):
        _servers().start_rival(*rival)


async def alone(transport: Any, speedup: float, _: Scheduler) -> AsyncIterator[Result]:
    _start_side_by_side()
    async with transport() as ours, _servers().rival("mosec") as mosec, _servers().rival("fastapi") as fastapi:
        times = await side_by_side(*map(_one_caller, (ours, mosec, fastapi)))
    yield Result("a 4 KiB job, against mosec", "us", times[0], times[1], at_most=1 / speedup)
    yield Result("the same, against FastAPI + CuPy", "us", times[0], times[2])


async def crowd(transport: Any, speedup: float, _: Scheduler) -> AsyncIterator[Result]:
    _start_side_by_side()
    async with transport() as ours, _servers().rival("mosec") as one, _servers().rival("mosec", 4) as four:
        rates = await side_by_side(*(_many_callers(each, 50) for each in (ours, one, four)), rounds=5)
    yield Result("32 callers, against mosec's best of 1 and 4", "jobs/s", rates[0], max(rates[1:]), at_least=speedup)


async def bulk(_: Scheduler) -> AsyncIterator[Result]:
    nbytes = 64 << 20
    async with _over_websocket() as ours, _servers().rival("fastapi") as fastapi:
        times = await side_by_side(*(_one_caller(each, nbytes // 4, 1) for each in (ours, fastapi)), rounds=5)
    speeds = (2 * nbytes / time / 1e3 for time in times)
    yield Result("64 MiB in and out, against FastAPI + CuPy", "GB/s", *speeds, at_least=4)


async def resident(_: Scheduler) -> AsyncIterator[Result]:
    graph = Graph()
    graph.add(twice, graph.input("x", SIZE, "float32"), graph.output("y", SIZE, "float32"), SIZE, threads=SIZE)
    async with _servers().service() as service:
        async with service.connect() as scheduler, scheduler.resident(graph) as held:

            async def over_websocket(x: Any) -> Any:
                return (await held.step(x=x))["y"]

            yield Result("a 4 KiB step over the WebSocket", "us", *await side_by_side(_one_caller(over_websocket)))

        port = {"shape": SIZE, "dtype": "float32"}
        step = {"kernel": await _compile(service), "args": [{"port": "x"}, {"port": "y"}, SIZE], "threads": SIZE}
        made = await service.post("/v1/graphs", {"inputs": {"x": port}, "outputs": {"y": port}, "steps": [step]})

        async def over_rest(x: Any) -> Any:
            reply = await service.post(f"/v1/graphs/{made['id']}/step", {"inputs": {"x": {"bytes": x.data, **port}}})
            return np.frombuffer(reply["outputs"]["y"]["bytes"], np.float32)

        yield Result("a 4 KiB step over REST", "us", *await side_by_side(_one_caller(over_rest)))


CASES = {
    "client": functools.partial(alone, _over_websocket, 4),
    "client-32": functools.partial(crowd, _over_websocket, 4),
    "rest": functools.partial(alone, _over_rest, 2),
    "rest-32": functools.partial(crowd, _over_rest, 1),
    "remote-bulk": bulk,
    "remote-step": resident,
}
