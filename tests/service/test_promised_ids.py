"""The id of a result that is yet to be kept shows no one the old contents of a worker's memory.

A job that takes it from a cancelled one finds zeros, or fails if it was still waiting in the front.
"""

import asyncio
import secrets

import pytest
from raw_websocket import RawWebSocket, message
from tenant_kit import serve_tenants

import aiogpu_client
from aiogpu import DependencyError, out, read, write
from serving import eventually
from support import inc, twice

SIZE = 16


@pytest.fixture(scope="module")
def tenants():
    with serve_tenants(app="served_app") as tenants:
        yield tenants


@pytest.fixture(params=["operator", "ann"])
def caller(request, tenants):
    """The operator's kernels run in the shared worker, where `cat` leaves sevens. Ann leaves fives in her own."""
    for each, job, value in [
        (tenants.cat, {"function": "echo"}, 7),
        (tenants.ann, {"kernel": tenants.ann.kernel(inc), "threads": 1}, 5),
    ]:
        ids = [each.create("data", {"values": [value] * SIZE, "dtype": "float32"}) for _ in range(8)]
        for data in ids:
            assert each.post("/v1/jobs", job | {"args": [{"data": data}, 0]}).status == 200
        for data in ids:
            each.delete(f"/v1/data/{data}")
    return getattr(tenants, request.param)


def held_producer(caller, gate):
    """Returns a job that waits for `gate` to go and adds 1 to the first element of its `out`, and the id of that."""
    data, kept = caller.create("data", {"shape": 1, "dtype": "float32"}), f"k{secrets.token_hex(16)}"
    assert caller.post("/v1/jobs?wait=0", {"function": "gate", "args": [str(gate), {"data": data}]}).status == 202
    eventually(gate.exists)
    job = {"kernel": caller.kernel(inc), "args": [{"out": SIZE, "id": kept}, 1], "threads": 1, "keep": True}
    return job | {"uses": [{"data": data}]}, kept


def copying(caller, data, work):
    """A job that says that it only writes `data`, so that no failure of an earlier writer stops it, and reads it."""
    given = {"data": data, "access": "write"}
    if work == "function":
        return {"function": "times_two", "args": [given]}
    return {"kernel": caller.kernel(twice), "args": [given, {"out": SIZE}, SIZE], "threads": SIZE}


@pytest.mark.parametrize("work", ["function", "kernel"])
@pytest.mark.parametrize("view", [{}, {"start": 0, "shape": SIZE}], ids=["whole", "view"])
def test_over_rest(caller, tmp_path, work, view):
    producer, kept = held_producer(caller, gate := tmp_path / "gate")
    (consumer := copying(caller, kept, work))["args"][0] |= view
    first, second = (caller.post("/v1/jobs?wait=0", job).body["id"] for job in (producer, consumer))
    caller.delete(f"/v1/jobs/{first}")
    gate.unlink()
    body = caller.get(f"/v1/jobs/{second}?wait=20").body
    assert body.get("type") == "DependencyError" or (body.get("result") or body["outputs"][0]) == [0] * SIZE


@pytest.mark.parametrize("view", [{}, {"start": 0, "shape": SIZE}], ids=["whole", "view"])
def test_over_a_websocket(caller, tmp_path, view):
    producer, kept = held_producer(caller, gate := tmp_path / "gate")
    (consumer := copying(caller, kept, "function"))["args"][0] |= view
    with RawWebSocket(caller) as websocket:
        websocket.send(message("submit", 1, producer) + message("submit", 2, consumer) + message("cancel", 1))
        assert websocket.reply()[:3] == ["failed", 1, "CancelledError"]
        gate.unlink()
        outcome = websocket.reply()[2]
        assert outcome == "DependencyError" or outcome[0]["bytes"] == bytes(4 * SIZE)


def test_a_job_on_an_empty_view_leaves_an_out_its_zeros(caller, tmp_path):
    producer, kept = held_producer(caller, gate := tmp_path / "gate")
    job = caller.post("/v1/jobs?wait=0", producer).body["id"]
    empty = {"kernel": caller.kernel(inc), "args": [{"data": kept, "start": 0, "shape": 0}, 0], "threads": 1}
    assert caller.post("/v1/jobs?wait=0.2", empty).status in (200, 202)
    gate.unlink()
    assert caller.get(f"/v1/jobs/{job}?wait=20").status == 200
    assert caller.get(f"/v1/data/{kept}").body["values"] == [1] + [0] * (SIZE - 1)


async def test_the_python_clients_consumer_fails_with_its_producer(caller, tmp_path):
    async with aiogpu_client.connect(caller.url, caller.token) as client:
        await client.compile(inc)
        data = client.zeros(1)
        held = client.submit("gate", str(gate := tmp_path / "gate"), data)
        producer = client.submit(inc, out(SIZE, "float32"), 1, threads=1, keep=True, uses=read(data))
        consumer = client.submit("times_two", write(producer))
        while not gate.exists():
            await asyncio.sleep(0.01)
        producer.cancel()
        await asyncio.sleep(0.1)
        gate.unlink()
        await held
        with pytest.raises(DependencyError):
            await consumer
