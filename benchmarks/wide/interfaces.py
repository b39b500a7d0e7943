"""The shared cases in the library, beside blocking CuPy, and through the service, beside FastAPI + CuPy."""

import contextlib
from collections.abc import AsyncIterator, Iterable, Mapping
from functools import partial

import aiogpu_client
from aiogpu import Scheduler
from benchmarks.harness import Result, briefly, latency
from benchmarks.remote import _servers
from benchmarks.wide import ways
from benchmarks.wide.cases import SMALL, Case, cases, in_bytes, numbers


async def _compare(given: Iterable[Case], ours: Mapping[str, ways.Way], baseline: ways.Way) -> AsyncIterator[Result]:
    for case in given:
        async with contextlib.AsyncExitStack() as stack:
            calls = {name: call for name, way in ours.items() if (call := await way(case, stack)) is not None}
            sides = (*calls.values(), await baseline(case, stack))
            count = max(len(case.kernels), 10 if case.arrays[0].size < 100_000 else 1)
            *times, theirs = await briefly(
                *(latency(side, count, case.check_and_refresh) for side in sides), calls=count
            )
        for name, took in zip(calls, times, strict=True):
            yield Result(f"{name}: {case.label}", "us", took, theirs, at_most=1)


def in_process(scheduler: Scheduler) -> AsyncIterator[Result]:
    return _compare(cases(), {"library": partial(ways.in_python, scheduler)}, ways.in_cupy)


async def remote(_: Scheduler) -> AsyncIterator[Result]:
    import aiohttp

    servers = _servers()
    url, _ = servers.start_rival("fastapi", 1)
    async with (
        servers.service("--app", "benchmarks.wide.cases") as service,
        servers.rival("fastapi"),
        service.connect() as scheduler,
        aiohttp.ClientSession(url, raise_for_status=True) as rival,
    ):
        with aiogpu_client.Client(service.url, servers.TOKEN) as client:
            ours = {
                "async": partial(ways.in_python, scheduler),
                "blocking": partial(ways.in_python, client),
                "REST": partial(ways.in_rest, service),
                "/v2": partial(ways.in_v2, service),
            }
            async for result in _compare(cases(), ours, partial(ways.in_fastapi, rival)):
                yield result
        for size in (SMALL, 77_003):
            case = Case(f"a job on {in_bytes(size)}", "job", [numbers(size)])
            sides = (latency(side, 1, case.check_and_refresh) for side in await ways.in_json(service, rival, case))
            yield Result(f"JSON: {case.label}", "us", *await briefly(*sides), at_most=1)
