"""`__device__` variables that were lost with a worker never start again unless someone asks for that."""

import asyncio
import os
import signal

import numpy as np
import pytest
from service_kit import refused
from typer.testing import CliRunner

import aiogpu_client
from aiogpu import DataLostError, DeviceFaultError, Graph, Kernel, out
from aiogpu_service.cli.commands import app
from serving import TOKEN, Server, eventually
from support import DEVICE

ONE = out(1, "int32")


@pytest.fixture(scope="module", params=[1, 2], ids=["one worker", "two workers"])
def server(request):
    with Server(app="served_app", devices=",".join([DEVICE] * request.param), worker_per_device=True) as server:
        yield server


@pytest.fixture
def source(request):
    return f"""// {request.node.name}
    __device__ int count = 10;
    __global__ void next(int* y) {{ *y = ++count; }}
    __global__ void peek(int* y) {{ *y = count; }}"""


def kill_workers(server):
    for worker in (workers := server.children()):
        os.kill(worker, signal.SIGKILL)
    eventually(lambda: len(set(server.children()) - set(workers)) == len(workers))


def run(server, kernel):
    return server.post("/v1/jobs", {"kernel": kernel, "args": [{"out": 1}], "threads": 1})


def test_over_rest_every_kernel_of_the_source_is_refused_until_it_starts_afresh(server, source):
    counting, peeking = ({"source": source, "name": name} for name in ("next", "peek"))
    unused = server.create("kernels", counting | {"constants": {"count": 20}})
    kernel = server.create("kernels", counting)
    assert run(server, kernel).body["outputs"] == [[11]]
    refused(server.post("/v1/jobs", {"kernel": unused, "args": ["no array"], "threads": 1}), 422, "ArgumentError")
    kill_workers(server)
    for each in (kernel, kernel, peeking, server.create("kernels", counting)):
        refused(run(server, each), 410, "DataLostError", "/v1/kernels?afresh=1")
    assert run(server, unused).body["outputs"] == [[21]]
    for value in (11, 12):  # The second time, nothing is lost.
        server.create("kernels?afresh=1", peeking)
        assert [run(server, each).body["outputs"] for each in (kernel, peeking)] == [[[value]]] * 2


def test_the_blocking_client_hears_of_it_on_any_connection(server, source):
    counter = Kernel(source, "next")
    with aiogpu_client.Client(server.url, TOKEN) as client:
        assert client.submit(counter, ONE, threads=1) == 11
    kill_workers(server)
    with aiogpu_client.Client(server.url, TOKEN) as client:
        with pytest.raises(DataLostError, match=r"variables of next .*afresh=True"):
            client.submit(counter, ONE, threads=1)
        client.compile(counter, afresh=True)
        assert client.submit(counter, ONE, threads=1) == 11


def test_the_command_line(server, source, tmp_path):
    def aiogpu(*more):
        words = ["run", str(tmp_path / "k.cu"), f"out:{tmp_path}/y.npy:1", "--name", "next", "--url", server.url, *more]
        return CliRunner().invoke(app, words, env={"AIOGPU_TOKEN": TOKEN})

    (tmp_path / "k.cu").write_text(source)
    assert [aiogpu().exit_code, aiogpu().exit_code, np.load(tmp_path / "y.npy")] == [0, 0, 12]
    kill_workers(server)
    assert "--afresh" in aiogpu().stderr
    assert [aiogpu("--afresh").exit_code, np.load(tmp_path / "y.npy")] == [0, 11]


def test_a_job_in_flight_runs_again_only_from_the_values_that_it_had(server, source):
    kernel = server.create("kernels", {"source": source, "name": "next"})
    for outcome in ({"outputs": [[11]]}, {"type": "DataLostError"}):
        assert server.post("/v1/jobs", {"function": "echo", "device": 0}).status == 200
        for worker in server.children():
            os.kill(worker, signal.SIGSTOP)
        job = server.post("/v1/jobs?wait=0", {"kernel": kernel, "args": [{"out": 1}], "threads": 1})
        assert job.body["state"] == "running"
        kill_workers(server)
        assert outcome.items() <= server.get(job.headers["location"] + "?wait=30").body.items()


async def test_jobs_that_were_waiting_are_not_saved_by_a_later_start(server, source):
    counter = Kernel(source, "next")
    async with aiogpu_client.connect(server.url, TOKEN) as client:
        await client.compile(counter)
        await asyncio.to_thread(kill_workers, server)
        assert await asyncio.gather(*(client.submit(counter, ONE, threads=1) for _ in range(2))) == [11, 12]
        await asyncio.to_thread(kill_workers, server)
        jobs = [client.submit(counter, ONE, threads=1, after=client.submit("echo")) for _ in range(3)]
        await client.compile(counter, afresh=True)
        assert {type(each) for each in await asyncio.gather(*jobs, return_exceptions=True)} == {DataLostError}
        assert await client.submit(counter, ONE, threads=1) == 11


async def test_graphs_count_as_their_kernels_do(server, source):
    counter, graph = Kernel(source, "next"), Graph()
    graph.add(counter, graph.output("y", 1, "int32"), threads=1)
    async with aiogpu_client.connect(server.url, TOKEN) as client:
        await client.resident(graph)  # It does not run.
        await asyncio.to_thread(kill_workers, server)
        assert await client.replay(graph) == {"y": 11}
        await asyncio.to_thread(kill_workers, server)
        for start in (client.replay, client.resident):
            with pytest.raises(DataLostError, match="variables"):
                await start(graph)
        await client.compile(counter, afresh=True)
        async with client.resident(graph) as resident:
            assert await resident.step() == {"y": 11}
        await asyncio.to_thread(kill_workers, server)
        with pytest.raises(DataLostError, match="variables"):
            await client.replay(graph)
        await client.compile(counter, afresh=True)
        assert await client.replay(graph) == {"y": 11}


def test_a_model_is_not_launched_again_behind_its_users_back(server, source):
    kernel = {"source": source, "name": "next"}
    step = {"kernel": kernel, "args": [{"port": "y"}], "threads": 1}
    server.call("PUT", "/v1/models/counter", {"outputs": {"y": {"shape": 1, "dtype": "int32"}}, "steps": [step]})
    assert server.post("/v2/models/counter/infer", {"inputs": []}).body["outputs"][0]["data"] == [11]
    kill_workers(server)
    refused(server.post("/v2/models/counter/infer", {"inputs": []}), 410, "DataLostError", "afresh")
    assert server.get("/v2/models/counter/ready").status == 400
    server.create("kernels?afresh=1", kernel)
    assert server.post("/v2/models/counter/infer", {"inputs": []}).body["outputs"][0]["data"] == [11]
    assert server.call("DELETE", "/v1/models/counter").status == 204


async def test_a_fault_is_reported_though_its_suspects_cannot_run_again(server):
    step = Kernel("""__device__ int steps;
    __global__ void step(int bad) { if (bad) *(volatile int*)0 = 1; steps++; }""")
    async with aiogpu_client.connect(server.url, TOKEN) as client:
        await client.submit(step, 0, threads=1)
        jobs = [client.submit(step, bad, threads=1) for bad in (1, 0)]
        first, second = await asyncio.gather(*jobs, return_exceptions=True)
    assert isinstance(first, DeviceFaultError)
    assert isinstance(second, DataLostError)
