"""`map` and `imap` through the clients."""

import asyncio
import threading

import numpy as np
import pytest

from aiogpu import ArgumentError, each, out, read
from aiogpu_client import Client
from serving import TOKEN
from support import inc, twice


async def test_a_cancelled_map_cancels_the_jobs_that_it_has_sent(scheduler, tmp_path):
    data, gate = await scheduler.upload(np.zeros(1, "float32")), tmp_path / "gate"
    await scheduler.compile(inc)
    scheduler.submit("gate", str(gate), data, device="host")
    mapping = asyncio.create_task(scheduler.map(inc, data, each([1] * 20), threads=1))
    while not gate.exists() or (await scheduler.stats())["jobs"]["pending"] < 21:
        await asyncio.sleep(0.005)
    mapping.cancel()
    await asyncio.wait([mapping])
    await scheduler.submit("echo", device="host")  # The cancels are ahead of it.
    gate.unlink()
    await scheduler.barrier()
    assert await data.get() == 0


def test_a_blocking_maps_source_runs_on_the_calling_thread_and_may_use_the_client(server):
    threads, tail = set(), (out(1, "float32"), 1)

    def uploads(client):
        for n in range(5):
            threads.add(threading.current_thread())
            yield client.upload(np.float32([n]))

    with Client(server.url, TOKEN) as client:
        doubled = client.imap(twice, read(each(uploads(client))), *tail, threads=1)
        assert np.concatenate(client.map(twice, each(doubled), *tail, threads=1)).tolist() == [0, 4, 8, 12, 16]
        with pytest.raises(ZeroDivisionError):
            client.map("echo", each(1 // n for n in (1, 0)))
        with pytest.raises(ArgumentError, match="differ in length: 2, 3"):
            client.map("echo", each([1, 2]), each({1, 2, 3}))
    assert threads == {threading.current_thread()}


@pytest.mark.parametrize("kind", [list, iter])
def test_a_blocking_client_closes_with_an_imap_unfinished(server, kind):
    with Client(server.url, TOKEN) as client:
        results = client.imap("echo", each(kind(range(2000))), device="host")
        assert next(results) == (0,)
    assert not client._thread.is_alive()
