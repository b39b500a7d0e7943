"""One worker a device. The same device is named twice, so that any machine can run this."""

import asyncio
import random

import numpy as np
import pytest
from service_kit import doubling, doubling_graph, null, refused

import aiogpu_client
from aiogpu import ArgumentError, DataLostError, DependencyError, DeviceFaultError, Graph, Kernel, each, out, read, rw
from serving import TOKEN, Server, eventually
from support import DEVICE, inc, twice

mix = Kernel("""
__global__ void mix(const unsigned* x, unsigned* y, unsigned salt, int n) {
    const int i = blockIdx.x * blockDim.x + threadIdx.x;
    if (i < n) y[i] = 31 * y[i] + x[i] + salt;
}
""")


@pytest.fixture(scope="module")
def server():
    with Server(app="served_app", devices=f"{DEVICE},{DEVICE}", worker_per_device=True) as server:
        yield server


@pytest.fixture
async def client(server):
    async with aiogpu_client.connect(server.url, TOKEN) as client:
        await asyncio.gather(*map(client.compile, (inc, twice, mix, null)))
        await client.stats()  # Both workers are up.
        yield client


@pytest.fixture
async def gate(client, tmp_path):
    async def shut(*arguments, device):
        job = client.submit("gate", str(path), *arguments, device=device)
        await asyncio.to_thread(eventually, path.exists)
        return job

    path = tmp_path / "gate"
    shut.open = lambda: path.unlink(missing_ok=True)
    shut.keeper = path.read_text
    yield shut
    shut.open()


def double(client, x, **options):
    return client.submit(twice, x, out(1, "float32"), 1, threads=1, **options)


async def written_on(client, device):
    data = client.zeros(1, "float32")
    await client.submit(inc, data, 1, threads=1, device=device)
    return data


def test_rest_sees_every_device_and_jobs_take_turns(server):
    assert [each["index"] for each in server.get("/v1/devices").body["devices"]] == [0, 1]
    job = doubling(server.kernel(twice))
    assert [server.post("/v1/jobs", job).body["device"] for _ in range(4)] in ([0, 1, 0, 1], [1, 0, 1, 0])
    assert [server.post("/v1/jobs", job | {"device": index}).body["device"] for index in (1, 1, 0)] == [1, 1, 0]
    refused(server.post("/v1/jobs", job | {"device": 2}), 422, "ArgumentError", "has 2")


def test_a_resident_stays_with_its_worker(server):
    for device in (0, 1):
        path = "/v1/graphs/" + server.create("graphs", doubling_graph(server.kernel(twice), device=device))
        for n in range(3):
            assert server.post(f"{path}/step", {"inputs": {"x": [n] * 3}}).body["outputs"] == {"y": [2 * n] * 3}
        assert server.get(path).body["stats"]["device"] == device
        assert server.delete(path).status == 204


def test_the_status_and_the_metrics_show_every_worker(server):
    graph = server.create("graphs", doubling_graph(server.kernel(twice), device=1))
    worker = server.get("/v1/status?seconds=1").body["worker"]
    assert [each["device"] for each in worker["residents"]] == [1]
    names = [stream["name"] for device in worker["devices"] for stream in device["streams"]]
    assert len(set(names)) == len(names)
    assert [each["index"] for each in worker["devices"]] == [0, 1]
    metrics = server.get("/metrics").body.decode()
    for device in server.get("/v1/devices").body["devices"]:
        assert 'aiogpu_device_info{{device="{index}",name="{name}",node="{node}"}}'.format(**device) in metrics
        assert f'aiogpu_launches_total{{worker="{device["index"]}"}}' in metrics
    assert server.get("/v1/trace?seconds=0.01").status == 200
    server.delete(f"/v1/graphs/{graph}")


async def test_a_job_goes_to_its_data_and_stats_add_up(client):
    before = await client.stats()
    for device in (0, 1):
        data = await written_on(client, device)
        for _ in range(3):
            assert await (job := double(client, data)) == 2
            assert job.device == device
    after = await client.stats()
    assert len(after["devices"]) == 2
    assert after["launches"] - before["launches"] >= 8
    assert {"0->host", "1->host"} <= after["bytes_moved"].keys()


async def test_a_backed_up_worker_is_skipped_and_its_data_is_copied(client, gate):
    weights, busy = await written_on(client, 0), client.zeros(1, "float32")
    backlog = [await gate(busy, device=0), *(client.submit(inc, busy, 1, threads=1) for _ in range(20))]
    for x in (np.float32([1]), np.float32([1]), weights, weights):
        assert await (job := double(client, x)) == 2
        assert job.device == 1
    gate.open()
    await asyncio.gather(*backlog)
    await client.submit(inc, weights, 1, threads=1, device=1)
    assert [await double(client, weights, device=device) for device in (0, 1)] == [4, 4]


@pytest.mark.parametrize(("seed", "n"), [(0, 3), (1, 3), (2, 3), (3, 100_000)])
async def test_results_are_those_of_the_order_of_arrival(client, seed, n):
    draw, model = random.Random(seed), [np.zeros(n, "uint32") for _ in range(5)]
    data, jobs, checks = [client.zeros(n, "uint32") for _ in model], [], []
    for salt in range(400 if n < 100 else 100):
        (x, y), kind = draw.sample(range(len(model)), 2), draw.random()
        if kind < 0.7:
            jobs.append(client.submit(mix, data[x], data[y], salt, n, threads=n, device=draw.choice([0, 1, None])))
            model[y] = 31 * model[y] + model[x] + np.uint32(salt)
        elif kind < 0.8:
            model[y] = np.full(n, salt, "uint32")
            jobs.append(data[y].set(model[y]))
        elif kind < 0.97:
            checks.append((data[x].get(), model[x]))
        else:
            await asyncio.sleep(0.005)
    await asyncio.gather(*jobs)
    for got, expected in (*checks, *((one.get(), values) for one, values in zip(data, model, strict=True))):
        np.testing.assert_array_equal(await got, expected)


async def test_a_barrier_spans_the_workers(client, server, gate):
    held = await gate(device=0)
    barrier = asyncio.ensure_future(asyncio.to_thread(server.post, "/v1/barrier"))
    job = {"function": "echo", "device": 1}
    later = await asyncio.to_thread(
        eventually, lambda: (reply := server.post("/v1/jobs?wait=0.2", job)).body["state"] == "queued" and reply
    )
    assert not barrier.done()
    gate.open()
    await held
    assert (await barrier).status == 204
    assert server.get(later.headers["location"] + "?wait=30").status == 200


async def test_a_failure_reaches_a_dependent_on_another_worker(client, server):
    data, kernel = server.create("data", {"values": [0], "dtype": "float32"}), server.kernel(inc)
    job = {"kernel": kernel, "args": [{"data": data}, 1], "threads": 1, "device": 1}
    reply = server.post("/v1/jobs/batch", {"jobs": [{"function": "fail", "args": [{"data": data}], "device": 0}, job]})
    assert [each.get("type") for each in reply.body["jobs"]] == ["ValueError", DependencyError.__name__]
    assert server.post("/v1/jobs", job).status == 200
    assert server.get(f"/v1/data/{data}").body["values"] == [1]


async def test_a_held_job_can_be_cancelled(client, gate):
    data = client.zeros(1, "float32")
    held, job = await gate(data, device=0), client.submit(inc, data, 1, threads=1, device=1)
    await client.stats()
    job.cancel()
    await job.settled()
    gate.open()
    await held
    assert await double(client, data, device=1) == 0


async def test_a_graph_keeps_its_buffers_and_sees_data_written_elsewhere(client):
    data, graph = client.zeros(1, "float32"), Graph()
    graph.add(twice, data, graph.output("y", 1, "float32"), 1, threads=1)
    graph.add(inc, count := graph.buffer(1, "float32"), 1, threads=1)
    graph.add(twice, count, graph.output("count", 1, "float32"), 1, threads=1)
    assert await client.replay(graph, device=0) == {"y": 0, "count": 2}
    for n in range(1, 4):
        job = client.submit(inc, data, 1, threads=1, device=1)
        assert await client.replay(graph) == {"y": 2 * n, "count": 2 * n + 2}
        await job
    with pytest.raises(ArgumentError, match="another device"):
        await client.replay(graph, device=1)


@pytest.mark.parametrize("deferred", [False, True])
async def test_a_flow_stays_on_one_worker_and_flows_spread(client, deferred):
    async def processes_of_a_flow():
        async with client.flow(deferred=deferred) as flow:
            arrays = [flow.data(np.ones(4, "float32")) for _ in range(6)]
            for x in arrays:
                flow.submit(inc, x, 4, threads=4)
            tasks = [flow.submit("nap", 0, access(x)) for x in arrays for access in (rw, read)]
        return {await task for task in tasks}

    flows = await asyncio.gather(*(processes_of_a_flow() for _ in range(6)))
    assert [len(processes) for processes in flows] == [1] * 6
    assert len(set.union(*flows)) == 2


async def test_large_arrays_and_many_small_ones_go_round(client):
    large = np.random.default_rng(0).random((4, 3 << 20), "float32")
    n = large.shape[1]
    np.testing.assert_array_equal(await client.map(twice, each(large), out(n, "float32"), n, threads=n), 2 * large)
    small = large[0, :5000, None]
    np.testing.assert_array_equal(await client.map(twice, each(small), out(1, "float32"), 1, threads=1), 2 * small)


async def test_device_variables_have_one_home(client):
    counter = Kernel("__device__ int count; __global__ void next(int* y) { *y = ++count; }")
    assert [await client.submit(counter, out(1, "int32"), threads=1) for _ in range(4)] == [1, 2, 3, 4]


async def test_a_fault_replaces_only_its_own_worker(client, server):
    safe, copied, lost = await written_on(client, 0), await written_on(client, 1), await written_on(client, 1)
    await double(client, copied, device=0)
    process, graph = await client.submit("nap", 0, device=0), Graph()
    graph.add(twice, graph.input("x", 1, "float32"), graph.output("y", 1, "float32"), 1, threads=1)
    async with client.resident(graph, device=0) as resident:
        with pytest.raises(DeviceFaultError):
            await client.submit(null, None, None, threads=1, device=1)
        assert server.get("/readyz").status == 200
        assert [await client.submit("nap", 0) for _ in range(2)] == [process] * 2  # The other is being replaced.
        assert await resident.step(x=[1]) == {"y": 2}
    assert [await double(client, data, device=1) for data in (safe, copied)] == [2, 2]
    with pytest.raises(DataLostError):
        await double(client, lost, device=0)


async def test_calls_that_are_held_end_with_the_server(client, server, gate):
    """It must be the last here."""
    data = client.zeros(1, "float32")
    jobs = [await gate(data, device=0), client.submit(inc, data, 1, threads=1, device=1)]
    await client.stats()
    server.process.terminate()
    assert ["shut down" in str(error) for error in await asyncio.gather(*jobs, return_exceptions=True)] == [True] * 2
