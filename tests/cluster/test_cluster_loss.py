"""Nodes die and join. The head has no device, and each test leaves it alone in the cluster."""

import asyncio
import contextlib
import itertools
import os
import random
import signal

import numpy as np
import pytest
from cluster_kit import WITH_A_DEVICE, await_nodes, nodes_of, serve, start_nodes
from service_kit import doubling, refused
from test_workers import double, gate, mix, written_on  # noqa: F401

from aiogpu import ClosedError, DataLostError, DependencyError, Graph, out
from benchmarks.server_process import is_alive
from serving import eventually
from support import inc, twice


@pytest.fixture(scope="module")
def nodes():
    with start_nodes() as nodes:
        yield nodes


@pytest.fixture(scope="module")
def server(nodes):
    with serve(nodes, spin=0.001) as server:
        yield server


class Fleet:
    def __init__(self, nodes, server):
        self._nodes, self._server, self._alive = nodes, server, []

    def grow(self, count=1):
        self._alive += [self._nodes.add(**WITH_A_DEVICE) for _ in range(count)]
        await_nodes(self._server, *self._alive)

    def kill(self, device):
        short = nodes_of(self._server)[device]
        self._alive.remove(node := next(each for each in self._alive if each.startswith(short)))
        self._nodes.kill(node)
        await_nodes(self._server, *self._alive)


@pytest.fixture
def fleet(nodes, server):
    (fleet := Fleet(nodes, server)).grow(2)
    yield fleet
    while nodes_of(server):
        fleet.kill(0)


@pytest.fixture
async def client(fleet, scheduler):
    await asyncio.gather(*map(scheduler.compile, (inc, twice, mix)))
    return scheduler


async def test_every_result_is_right_while_a_node_dies_and_another_joins(fleet, client, server):
    async def call(number, weights):
        for turn in itertools.count():
            x = np.full(n := 100_000 if turn % 50 == 49 else 3, 1000 * number + turn, "float32")
            job = client.submit(twice, x, out(n, "float32"), n, threads=n)
            np.testing.assert_array_equal(await job, 2 * x)
            assert await double(client, weights) == 14
            answered.append(job.device)
            if is_over:
                return

    async def until_both_have_answered():
        answered.clear()
        while len(answered) < 200 or len(set(answered[-200:])) < 2:
            assert not callers.done(), callers.result()
            await asyncio.sleep(0.01)

    answered, is_over, weights = [], False, await client.upload(np.float32([7]))
    before = server.get("/v1/status").body["jobs"]
    callers = asyncio.gather(*(call(number, weights) for number in range(16)))
    await until_both_have_answered()
    await asyncio.to_thread(fleet.kill, 0)
    await asyncio.to_thread(fleet.grow)
    await until_both_have_answered()
    is_over = True
    await callers
    status = server.get("/v1/status").body
    assert (status["queued"], status["running"], status["jobs"]["failed"]) == (0, 0, before["failed"])


async def test_what_survives_the_loss_of_a_node(fleet, client, gate, server):  # noqa: F811
    lost, copied, elsewhere = await written_on(client, 0), await written_on(client, 0), await written_on(client, 1)
    stale = await written_on(client, 1)
    await double(client, copied, device=1)
    await client.submit(inc, stale, 1, threads=1, device=0)  # The other worker still has its old value.
    uploaded, graph = await client.upload(np.float32([5])), Graph()
    graph.add(twice, graph.input("x", 1, "float32"), graph.output("y", 1, "float32"), 1, threads=1)
    resident, process = await client.resident(graph, device=0), await client.submit("nap", 0, device=0)
    survivor = client.devices[1].node

    running = await gate(uploaded, device=0)
    behind = [client.submit(inc, uploaded, 1, threads=1, device=device) for device in (0, 1, None, 0)]
    await client.stats()
    await asyncio.to_thread(fleet.kill, 0)
    await asyncio.to_thread(eventually, lambda: gate.keeper() not in ("", str(process)))
    gate.open()
    await asyncio.gather(running, *behind)

    assert [(each.index, each.node) for each in client.devices] == [(0, survivor)]
    assert [await double(client, data) for data in (uploaded, copied, elsewhere)] == [18, 2, 2]
    for use in (lambda: double(client, lost), stale.get, lambda: resident.step(x=[1])):
        with pytest.raises(DataLostError):
            await use()
    await asyncio.to_thread(eventually, lambda: not is_alive(process))


async def test_data_is_right_or_lost_but_never_stale(fleet, client):
    async def program(seed):
        draw, model = random.Random(seed), [np.zeros(3, "uint32") for _ in range(3)]
        data = [client.zeros(3, "uint32") for _ in model]
        while not is_over:
            jobs = [each.set(values) for each, values in zip(data, model, strict=True)]
            checks = []
            for salt in range(30):
                x, y = draw.sample(range(3), 2)
                jobs.append(client.submit(mix, data[x], data[y], salt, 3, threads=3))
                model[y] = 31 * model[y] + model[x] + np.uint32(salt)
                if draw.random() < 0.3:
                    checks.append((data[y].get(), model[y]))
                if draw.random() < 0.2:
                    await asyncio.sleep(0.002)
            for getting, expected in checks:
                with contextlib.suppress(DataLostError, DependencyError):
                    np.testing.assert_array_equal(await getting, expected)
                    right.append(seed)
            for outcome in await asyncio.gather(*jobs, return_exceptions=True):
                assert outcome is None or isinstance(outcome, DataLostError | DependencyError)

    right, is_over = [], False
    programs = asyncio.gather(*map(program, range(6)))
    for change in (lambda: None, lambda: fleet.kill(1), fleet.grow, lambda: fleet.kill(0)):
        await asyncio.to_thread(change)
        right.clear()
        await asyncio.to_thread(eventually, lambda: len(set(right)) == 6 or programs.done())
    is_over = True
    await programs


async def test_with_no_worker_requests_get_503_until_one_returns(fleet, client, gate, server):  # noqa: F811
    job, data = doubling(server.kernel(twice)), server.create("data", {"values": [4], "dtype": "int32"})
    spare = server.create("data", {"values": [4]})
    await asyncio.to_thread(fleet.kill, 1)
    running = await gate(device=0)
    await asyncio.to_thread(fleet.kill, 0)
    with pytest.raises(ClosedError, match="no worker"):
        await running
    assert [server.get(path).status for path in ("/readyz", "/healthz", "/metrics", "/v1/status")] == [
        503,
        200,
        200,
        200,
    ]
    refused(server.post("/v1/jobs", job), 503, "ClosedError", "no worker")
    refused(server.post("/v1/data", {"values": [1]}), 503, "ClosedError", "no worker")
    assert server.delete(f"/v1/data/{spare}").status == 204

    await asyncio.to_thread(fleet.grow)
    eventually(lambda: server.get("/readyz").status == 200)  # Its models must load first.
    assert server.post("/v1/jobs", job).body["outputs"] == [[2, 4, 6]]
    assert server.get(f"/v1/data/{data}").body["values"] == [4]
    assert server.get("/v2/models/total/ready").status == 200  # The server started with no worker.
    assert await double(client, np.float32([3])) == 6


async def test_an_actor_that_dies_is_replaced_and_one_that_is_silent_hides_no_other(fleet, client, server):
    actor = await client.submit("parent", device=0)
    os.kill(actor, signal.SIGSTOP)
    try:
        worker = (await asyncio.to_thread(server.get, "/v1/status")).body["worker"]
        assert [each["index"] for each in worker["devices"]] == [1]
        jobs = asyncio.gather(*(double(client, np.float32([n]), device=0) for n in range(5)))
        await double(client, np.float32([1]), device=1)
    finally:
        os.kill(actor, signal.SIGKILL)
    assert await jobs == [0, 2, 4, 6, 8]
    await asyncio.to_thread(fleet.grow, 0)
    assert actor not in [await client.submit("parent", device=device) for device in (0, 1)]
