"""Calls that can neither wait for a write nor keep it."""

import asyncio

import pytest
from argument_samples import all_sizes, ramp, same

from aiogpu import ArgumentError, BusyError, DependencyError, Graph
from support import inc, twice


@all_sizes
async def test_a_flow_does_not_bury_what_its_caller_wrote(scheduler, n):
    x = ramp(n)

    async def run():
        async with scheduler.flow() as flow:
            flow.submit(inc, flow.data(x), n, threads=n)
            await flow.fence()
            x[:] = 5

    with pytest.raises(ArgumentError, match="both the flow and its caller wrote"):
        await run()
    assert (x == 5).all()


async def test_data_ready_refuses_an_input_that_a_job_has_yet_to_write(scheduler):
    graph, x, release = Graph(), ramp(4), asyncio.Future()
    graph.add(twice, graph.input("x", 4, "float32"), graph.output("y", 4, "float32"), 4, threads=4)
    async with scheduler.resident(graph) as resident:
        writer = scheduler.submit(inc, x, 4, threads=4, after=release)
        with pytest.raises(BusyError, match="inc has yet to write an input"):
            resident.data_ready(x=x)
        release.set_result(None)
        await writer
        await asyncio.wait([failed := scheduler.submit(inc, x, "four", threads=4)])
        with pytest.raises(DependencyError):
            resident.data_ready(x=x)
        resident.data_ready(x=x)
        same((await resident.result())["y"], 2 * (ramp(4) + 1))
    assert isinstance(failed.exception(), ArgumentError)
