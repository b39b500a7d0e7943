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
        connection, call = scheduler._executor.connection, asyncio.ensure_future(getattr(scheduler, how)(graph))
        for _ in range(turns):
            await asyncio.sleep(0)
        connection.transport.abort()
        with contextlib.suppress(DisconnectedError):
            await asyncio.wait_for(call, 30)
        await connection.closed


@pytest.mark.parametrize("turns", range(5))
async def test_a_call_ends_if_the_connection_drops_just_after_the_hello(scheduler, turns, monkeypatch):
    def drop(connection, turns):
        connection.flusher.loop.call_soon(drop, connection, turns - 1) if turns else connection.transport.abort()

    def receive_and_drop(connection, *arguments):
        monkeypatch.undo()
        connection.receive(*arguments)
        drop(connection, turns)

    (first := scheduler._executor.connection).transport.abort()
    await first.closed
    monkeypatch.setattr(type(first), "receive", receive_and_drop)
    with contextlib.suppress(DisconnectedError):
        await asyncio.wait_for(scheduler.stats(), 30)
    with contextlib.suppress(DisconnectedError):
        await asyncio.wait_for(scheduler.stats(), 30)
    assert (await asyncio.wait_for(scheduler.stats(), 30))["devices"]
