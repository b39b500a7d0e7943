"""Work that must be stopped costs only what it was writing: the rest goes to the next worker."""

import asyncio

import numpy as np
import pytest
from service_kit import TICKS, doubling_graph, refused, spin, spinning

import aiogpu_client
from aiogpu import ClosedError, DataLostError, DependencyError, Graph, JobTimeoutError, Kernel, each, out, read
from benchmarks.soak.kernels import NOW
from serving import TOKEN, Server, eventually
from support import DEVICE, inc, twice

RUN_TIME = 1.5
ENDLESS = 20 * TICKS
MAX_OUTPUT = 1 << 20
ONE = out(1, "float32")

accumulate = Kernel("""
__global__ void accumulate(const float* x, const float* step, float* total, float* y) { *y = *total += *x * *step; }""")
last = Kernel("__global__ void last(const float* x, int n, float* y) { *y = x[n - 1]; }")
tally = Kernel(f"""{NOW}
__device__ float count = 10;
__global__ void tally(long long ticks, float* y) {{
    for (const long long start = now(); now() - start < ticks;) __nanosleep(100000);
    *y = ++count;
}}""")
fill_gpu = Kernel(f"""{NOW}
__global__ void fill(long long ticks, long long* began) {{
    const long long start = now(), first = atomicCAS((unsigned long long*)began, 0, start);
    while (now() - (first ? first : start) < ticks) __nanosleep(100000);
}}""")


@pytest.fixture(scope="module")
def server():
    with Server(app="served_app", spare=True, max_run_time=RUN_TIME, max_output=MAX_OUTPUT) as server:
        yield server


@pytest.fixture
async def client(server):
    async with aiogpu_client.connect(server.url, TOKEN) as client:
        await asyncio.gather(*map(client.compile, (inc, twice, spin, last, accumulate)))
        yield client


def restarts(server):
    return server.get("/v1/status").body["restarts"]


async def stop_a_kernel(server, device=0):
    """On a connection of its own, which is not held back for earlier ones. It returns once the worker is replaced."""
    before = restarts(server)
    async with aiogpu_client.connect(server.url, TOKEN) as vandal:
        with pytest.raises(JobTimeoutError, match="server's limit"):
            await vandal.submit(spin, ENDLESS, None, threads=1, device=device)
    await asyncio.to_thread(eventually, lambda: restarts(server) == before + 1)


async def computed(client, size=1, **options):
    """Data that only a worker has. Each element is 1."""
    data = await client.upload(np.zeros(size, "float32"))
    await client.submit(inc, data, size, threads=size, **options)
    return data


def accumulator(step):
    graph = Graph()
    ports = graph.input("x", 1, "float32"), graph.buffer(1, "float32", init=100, name="total")
    graph.add(accumulate, ports[0], step, ports[1], graph.output("y", 1, "float32"), threads=1)
    return graph


async def test_data_graphs_and_variables_go_to_the_next_worker(server, client):
    size, counter = 5 * MAX_OUTPUT // 4 + 3, Kernel(tally.source + "// kept")
    small, large, hosted, uploaded = await asyncio.gather(
        computed(client), computed(client, size), computed(client), client.upload(np.float32([2]))
    )
    await client.submit("triple", hosted, device="host")
    replayed, constant = accumulator(uploaded), await computed(client)
    engines = [await client.resident(accumulator(constant), engine=engine) for engine in ("fused", "while")]
    await client.submit(inc, constant, 1, threads=1)  # The residents have their own copies.
    for turn in (1, 2):
        assert [(await resident.step(x=[1]))["y"] for resident in engines] == [100 + turn] * 2
        assert await client.replay(replayed, x=[1]) == {"y": 100 + 2 * turn}
        assert await client.submit(counter, 0, ONE, threads=1) == 10 + turn
        await stop_a_kernel(server)
    for resident in engines:
        assert [await resident.result(), await resident.buffers["total"].get()] == [{"y": 102}, 102]
        assert [await resident.data_ready(), await resident.result()] == [3, {"y": 103}]
    assert await client.replay(replayed, x=[1]) == {"y": 106}
    assert await client.submit(counter, 0, ONE, threads=1) == 13
    assert [await data.get() for data in (small, hosted, uploaded, constant)] == [1, 3, 2, 2]
    assert await client.submit(last, large, size, ONE, threads=1) == 1


async def test_only_what_the_stopped_job_wrote_is_lost_and_other_jobs_run_once(server, client):
    counter = Kernel(tally.source + "// stopped")
    victim, busy, shared, behind = await asyncio.gather(*(computed(client) for _ in range(4)))
    await asyncio.gather(client.submit(counter, 0, ONE, threads=1), client.submit("nap", 0))
    before = restarts(server)
    guilty = client.submit(counter, ENDLESS, victim, threads=1, uses=[read(shared)])
    needy = client.submit(twice, victim, behind, 1, threads=1)
    queued = [client.submit(inc, shared, 1, threads=1) for _ in range(5)]
    running = [client.submit(spin, TICKS // 5, busy, threads=1) for _ in range(12)]
    outcomes = await asyncio.gather(guilty, needy, *queued, *running, return_exceptions=True)
    assert [type(each) for each in outcomes] == [JobTimeoutError, DependencyError] + [type(None)] * 17
    assert [await data.get() for data in (busy, shared, behind)] == [13, 6, 1]
    assert restarts(server) == before + 1
    with pytest.raises(DataLostError, match="had to be stopped"):
        await victim.get()
    with pytest.raises(DataLostError, match="variables"):
        await client.submit(counter, 0, ONE, threads=1)


async def test_steps_under_way_count_once(server, client):
    async with client.resident(accumulator(np.float32([1]))) as resident:
        stopping, seen = asyncio.create_task(stop_a_kernel(server)), []
        while not stopping.done():
            seen += [each["y"][0] for each in await asyncio.gather(*(resident.step(x=[1]) for _ in range(8)))]
        await stopping
        assert seen == list(range(101, 101 + len(seen)))
        assert (await resident.stats())["iterations"] == len(seen)


async def test_a_resident_with_a_handler_runs_on_until_its_lifetime_ends(server, client):
    workload, handler = Graph(), Graph()
    workload.add(inc, workload.buffer(1, "float32", name="count"), 1, threads=1)
    pace = Kernel("""#include <aiogpu/resident.cuh>
    __global__ void pace(aiogpu::Signal ready) { __nanosleep(500000); aiogpu::raise_data_ready(ready); }""")
    handler.add(pace, handler.data_ready, threads=1)
    lasting, brief = [await client.resident(workload, handler=handler, lifetime=seconds) for seconds in (600, 0.1)]
    await stop_a_kernel(server)
    first = (await lasting.stats())["iterations"]
    assert await lasting.buffers["count"].get() >= first > (await brief.stats())["iterations"]
    while (await lasting.stats())["iterations"] == first:
        await asyncio.sleep(0.01)
    await lasting.tear_down()
    with pytest.raises(ClosedError, match="lifetime"):
        await brief.step()


async def test_a_model_and_the_rest_of_a_lifetime_are_kept(server):
    ports = {"outputs": {"y": {"shape": 1, "dtype": "float32"}}, "buffers": {"total": {"shape": 1, "dtype": "float32"}}}
    step = {"kernel": {"source": accumulate.source}, "args": [[1], [1], {"port": "total"}, {"port": "y"}], "threads": 1}
    server.call("PUT", "/v1/models/sum", ports | {"steps": [step]})
    assert server.post("/v2/models/sum/infer", {"inputs": []}).body["outputs"][0]["data"] == [1]
    graph = server.create("graphs", doubling_graph(kernel := server.kernel(twice), lifetime=3 * RUN_TIME))
    server.delete(f"/v1/kernels/{kernel}")
    await stop_a_kernel(server)
    assert server.post("/v2/models/sum/infer", {"inputs": []}).body["outputs"][0]["data"] == [2]
    eventually(lambda: not server.get(f"/v1/graphs/{graph}").body["is_launched"], deadline=2.5 * RUN_TIME)
    refused(server.post(f"/v1/graphs/{graph}/step", {"inputs": {"x": [1, 2, 3]}}), 410, "TornDownError", "4.5 s")


@pytest.mark.parametrize("device", [0, "host"])
async def test_a_timeout_needs_a_new_worker_only_if_the_work_goes_on(server, client, device, tmp_path):
    data, gate, worker = await computed(client), tmp_path / "gate", await client.submit("nap", 0)
    with pytest.raises(JobTimeoutError):
        await client.submit("gate", str(gate), read(data), timeout=0.05, device=device)
    await asyncio.to_thread(eventually, gate.exists)
    gate.unlink()
    await client.submit(inc, data, 1, threads=1)
    assert await client.submit("nap", 0) == worker
    with pytest.raises(JobTimeoutError):
        await client.submit("gate", str(gate), read(data), timeout=0.05, device=device)
    await client.submit(inc, data, 1, threads=1)
    assert await client.submit("nap", 0) != worker
    assert await data.get() == 3


async def shortened(client):
    """A kernel that the worker takes for short, so that its jobs share launches."""
    kernel = Kernel(spin.source.replace("__nanosleep(100000)", ""))
    for _ in range(5):
        await client.map(kernel, each([0] * 50), ONE, threads=1)
    return kernel


async def test_jobs_that_share_a_launch_have_the_limit_each(server, client):
    kernel, before = await shortened(client), restarts(server)
    await client.map(kernel, each([TICKS // 4] * 12), ONE, threads=1)
    assert restarts(server) == before


async def test_an_endless_job_in_a_shared_launch_fails_alone(client):
    kernel, data = await shortened(client), await computed(client)
    outcomes = await client.map(kernel, each([0] * 5 + [ENDLESS] + [0] * 5), ONE, threads=1, return_exceptions=True)
    assert type(outcomes.pop(5)) is JobTimeoutError
    assert [*outcomes, await data.get()] == [1] * 11


async def test_a_resident_that_is_stopped_takes_no_other_with_it(client):
    endless = Graph()
    endless.add(spin, ENDLESS, None, threads=1)
    async with client.resident(accumulator(np.float32([1]))) as kept, client.resident(endless) as stopped:
        await kept.step(x=[1])
        with pytest.raises(JobTimeoutError):
            await stopped.step()
        with pytest.raises(DataLostError):
            await stopped.step()
        assert await kept.step(x=[1]) == {"y": 102}


@pytest.mark.gpu_only
async def test_jobs_that_a_kernel_keeps_off_the_gpu_run_in_the_next_worker(server, client):
    data, began = await computed(client), await client.upload(np.zeros(1, "int64"))
    async with client.resident(accumulator(np.float32([1]))) as resident:
        await asyncio.gather(client.compile(fill_gpu), resident.step(x=[1]))
        guilty = client.submit(fill_gpu, ENDLESS, began, grid=10_000, block=1024)
        await asyncio.sleep(RUN_TIME / 3)
        starved = asyncio.gather(client.submit(inc, data, 1, threads=1), resident.step(x=[1]))
        with pytest.raises(JobTimeoutError):
            await guilty
        assert [(await starved)[1], await data.get()] == [{"y": 102}, 2]


@pytest.mark.gpu_only
async def test_data_is_kept_though_a_module_load_blocks_the_driver(server, client):
    data, _ = await asyncio.gather(computed(client), client.submit("load_module"))
    async with client.resident(accumulator(np.float32([1]))) as resident:
        await resident.step(x=[1])
        stopping = asyncio.create_task(stop_a_kernel(server))
        await asyncio.sleep(RUN_TIME / 3)
        await asyncio.gather(stopping, client.submit("load_module"))
        assert [await data.get(), await resident.step(x=[1])] == [1, {"y": 102}]
    assert "blocked in the driver" in server.log


async def test_among_several_workers_only_one_hands_over():
    with Server(
        app="served_app", devices=f"{DEVICE},{DEVICE}", worker_per_device=True, max_run_time=RUN_TIME
    ) as server:
        async with aiogpu_client.connect(server.url, TOKEN) as client:
            data = [await computed(client, device=device) for device in (0, 1)]
            before = [await client.submit("nap", 0, device=device) for device in (0, 1)]
            await stop_a_kernel(server, device=1)
            assert [await client.submit("nap", 0, device=each) == before[each] for each in (0, 1)] == [True, False]
            assert [await client.submit(twice, data[each], ONE, 1, threads=1, device=1 - each) for each in (0, 1)] == [
                2,
                2,
            ]


@pytest.mark.parametrize("mishap", ["fail", "hang", "die"])
def test_a_handover_that_fails_ends_as_a_fault_does(mishap, tmp_path):
    with Server(app="flaky_app", max_run_time=0.5, environment={"TMPDIR": str(tmp_path)}) as server:
        kernel = server.kernel(spin)
        kept, written = (server.create("data", {"values": [1], "dtype": "float32"}) for _ in range(2))
        server.post("/v1/jobs", spinning(kernel, 0, {"data": written}))
        server.post("/v1/jobs", {"function": "spoil_next_snapshot", "args": [mishap]})
        refused(server.post("/v1/jobs", spinning(kernel, 20)), 422, "JobTimeoutError")
        refused(server.get(f"/v1/data/{written}"), 410, "DataLostError")
        assert server.get(f"/v1/data/{kept}").body["values"] == [1]
        eventually(lambda: not any(tmp_path.rglob("snapshot-*")))


async def test_a_job_whose_result_cannot_be_read_runs_again_only_if_it_wrote_nothing(tmp_path):
    (marker := tmp_path / "marker").touch()
    with Server(app="flaky_app", max_run_time=0.5) as server:
        async with aiogpu_client.connect(server.url, TOKEN) as client:
            data = await computed(client)
            pure, writer = (client.submit("add_and_return", str(marker), *arrays) for arrays in ([], [data]))
            assert await data.get() == 2
            marker.unlink()
            await stop_a_kernel(server)
            with pytest.raises(DataLostError, match="has run"):
                await writer
            assert [await pure, await data.get()] == [1, 2]


def test_work_that_overruns_while_it_is_restored_gets_another_handover(tmp_path):
    marker = tmp_path / "marker"
    with Server(app="flaky_app", max_run_time=0.5, environment={"FLAKY_APP_OVERRUNS": str(marker)}) as server:
        kernel, data = server.kernel(spin), server.create("data", {"values": [1], "dtype": "float32"})
        server.post("/v1/jobs", spinning(kernel, 0, {"data": data}))
        marker.touch()
        refused(server.post("/v1/jobs", spinning(kernel, 20)), 422, "JobTimeoutError")
        assert [server.get(f"/v1/data/{data}").body["values"], restarts(server)] == [[2], 2]


async def test_a_fault_of_work_that_has_timed_out_is_not_laid_to_another_job(client):
    late = Kernel(spin.source.replace("if (x) *x += 1;", "*x = 1;"))
    await client.compile(late)
    with pytest.raises(JobTimeoutError):
        await client.submit(late, TICKS // 2, None, threads=1, timeout=0.05)
    assert await client.submit(spin, TICKS, ONE, threads=1) == 1
