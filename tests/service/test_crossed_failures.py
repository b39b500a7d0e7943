"""A job must not run on what an earlier one failed to write, though it crosses the news of that failure."""

import asyncio
import os
import signal

import numpy as np
import pytest
from msgspec import msgpack
from websockets.asyncio.client import connect

import aiogpu_client
from aiogpu import DependencyError, Graph, OverloadedError
from aiogpu.protocol import SUBPROTOCOL
from serving import TOKEN, Server, eventually
from support import inc, twice


@pytest.fixture(scope="module")
def server():
    with Server(app="served_app", max_pending_bytes=1 << 20) as server:
        yield server


@pytest.fixture
async def scheduler(server):
    async with aiogpu_client.connect(server.url, TOKEN) as scheduler:
        await asyncio.gather(scheduler.compile(inc), scheduler.compile(twice))
        yield scheduler


def failures(server):
    return server.get("/v1/status").body["jobs"]["failed"]


def test_a_cancel_that_reaches_the_worker_after_the_failure(server):
    data, (worker,) = server.create("data", {"values": [0], "dtype": "float32"}), server.children()
    writer = {"kernel": server.kernel(twice), "args": [{"values": [1, [2]]}, {"data": data}, 1], "threads": 1}
    reader = {"kernel": server.kernel(inc), "args": [{"data": data}, 1], "threads": 1}
    os.kill(worker, signal.SIGSTOP)
    try:
        server.delete(server.post("/v1/jobs?wait=0", writer).headers["location"])
        path = server.post("/v1/jobs?wait=0", reader).headers["location"]
    finally:
        os.kill(worker, signal.SIGCONT)
    assert server.get(f"{path}?wait=60").body.get("type") == "DependencyError"
    assert server.post("/v1/jobs", reader).status == 200
    assert server.get(f"/v1/data/{data}").body["values"] == [1]


@pytest.mark.parametrize("is_cancelled", [False, True])
@pytest.mark.parametrize("is_replay", [False, True])
async def test_a_client_that_has_yet_to_hear_of_the_failure(server, scheduler, is_cancelled, is_replay):
    data, before = await scheduler.upload(np.zeros(1, "float32")), failures(server)
    (graph := Graph()).add(inc, data, 1, threads=1)
    await scheduler.replay(graph)
    failing = scheduler.submit("fail", data)
    await asyncio.sleep(0)
    eventually(lambda: failures(server) > before)  # It blocks the loop, so the reply stays unread.
    if is_cancelled:
        failing.cancel()
    dependent = scheduler.replay(graph) if is_replay else scheduler.submit(inc, data, 1, threads=1)
    scheduler._executor.turn()
    assert dependent.state == "running"
    _, outcome = await asyncio.gather(failing, dependent, return_exceptions=True)
    assert type(outcome) is DependencyError
    await scheduler.submit(inc, data, 1, threads=1)
    assert await data.get() == 2


async def test_a_job_behind_one_that_the_front_refused(scheduler, tmp_path):
    data, ballast = await scheduler.upload(np.zeros(1, "float32")), np.zeros(600_000, "uint8")
    held = scheduler.submit("gate", str(tmp_path / "gate"), ballast, device="host")
    while not (tmp_path / "gate").exists():
        await asyncio.sleep(0.01)
    refused = scheduler.submit(twice, np.ones(150_000, "float32"), data, 1, threads=1)
    outcomes = await asyncio.gather(refused, scheduler.submit(inc, data, 1, threads=1), return_exceptions=True)
    (tmp_path / "gate").unlink()
    await held
    assert [*map(type, outcomes), await data.get()] == [OverloadedError, DependencyError, 0]


async def test_a_replay_between_the_failure_and_a_job(server, scheduler):
    first, second = [await scheduler.upload(np.ones(1, "float32")) for _ in range(2)]
    (graph := Graph()).add(twice, first, second, 1, threads=1)
    await scheduler.replay(graph)
    (worker,) = server.children()
    os.kill(worker, signal.SIGSTOP)
    try:
        jobs = scheduler.submit("unknown", first), scheduler.replay(graph), scheduler.submit(inc, second, 1, threads=1)
        while jobs[-1].state == "queued":
            await asyncio.sleep(0)
        await asyncio.sleep(0.05)
    finally:
        os.kill(worker, signal.SIGCONT)
    outcomes = await asyncio.gather(*jobs, return_exceptions=True)
    assert [*map(type, outcomes[1:]), await second.get()] == [DependencyError, DependencyError, 2]


async def test_the_number_of_a_call_that_failed_may_be_used_again(server):
    url, headers = server.url.replace("http", "ws") + "/v1/ws", {"Authorization": f"Bearer {TOKEN}"}
    async with connect(url, subprotocols=[SUBPROTOCOL], additional_headers=headers) as socket:
        await socket.recv()
        outcomes = []
        for call, function, needs in ((1, "unknown", []), (2, "echo", [1]), (1, "echo", []), (2, "echo", [1])):
            await socket.send(msgpack.encode([["submit", call, {"function": function}, 0, needs]]))
            outcomes.append(msgpack.decode(await socket.recv())[0][0])
    assert outcomes == ["failed", "failed", "done", "done"]
