"""A connection may drop in any turn of the loop."""

import asyncio
import contextlib

import pytest

from aiogpu import Graph
from aiogpu_client import DisconnectedError
from support import inc


@pytest.mark.parametrize("how", ["replay", "resident"])
async def test_a_graph_is_never_sent_with_the_kernels_of_a_lost_connection(scheduler, how):
    for turns in range(12):
        graph = Graph()
        graph.add(inc, graph.output("y", 1, "float32"), 1, threads=1)
        await scheduler.compile(inc)
        connection, call = scheduler._courier.connection, asyncio.ensure_future(getattr(scheduler, how)(graph))
        for _ in range(turns):
            await asyncio.sleep(0)
        connection.transport.abort()
        with contextlib.suppress(DisconnectedError):
            await asyncio.wait_for(call, 30)
        await connection.closed
