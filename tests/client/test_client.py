"""What is particular to a client."""

import asyncio
import os
import socket
import subprocess
import sys
import time
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import aiogpu
import served_app
from aiogpu import ArgumentError, ClosedError, DataLostError, DependencyError, Graph, each, out, read
from aiogpu_client import Client, DisconnectedError, NotFoundError, ProtocolError, UnauthorizedError, connect
from serving import TOKEN, Reply, Server
from support import inc, twice


def double(client, x):
    return client.submit(twice, x, out(x.shape, "float32"), x.size, threads=x.size)


def doubling_graph():
    graph = Graph()
    graph.add(twice, graph.input("x", 2, "float32"), graph.output("y", 2, "float32"), 2, threads=2)
    graph.add(inc, graph.buffer(1, "float32", name="count"), 1, threads=1)
    return graph


async def made(path):
    while not path.exists():
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("n", [2, 100_000])
async def test_functions_by_name_or_by_themselves(scheduler, n):
    x = np.ones(n, "float32")
    data = await scheduler.upload(x)
    await asyncio.gather(scheduler.submit("triple", x), scheduler.submit(served_app.triple, data, device="host"))
    result = await scheduler.submit("scale", read(data), 2)
    assert (set(x), set(result.pop("scaled")), result) == ({3}, {6}, {"setups": 1, "shape": (n,)})
    assert await scheduler.submit("echo", "NaN", [1, 2.5], None, np.int8(3)) == ("NaN", [1, 2.5], None, 3)
    with pytest.raises(NotFoundError, match="triple"):
        await scheduler.submit("tripel")
    with pytest.raises(ArgumentError, match="by name"):
        scheduler.submit(lambda: None)


@pytest.mark.parametrize("kind", ["numpy", "data"])
async def test_a_failure_reaches_the_jobs_that_needed_its_output(scheduler, kind):
    x = np.ones(2, "float32") if kind == "numpy" else await scheduler.upload(np.ones(2, "float32"))
    await scheduler.compile(twice)
    outcomes = await asyncio.gather(scheduler.submit("fail", x), double(scheduler, x), return_exceptions=True)
    assert list(map(type, outcomes)) == [ValueError, DependencyError]


async def test_only_what_must_wait_does_and_a_cancelled_job_never_runs(scheduler, tmp_path):
    data, gate = await scheduler.upload(np.zeros(1, "float32")), tmp_path / "gate"
    await asyncio.gather(scheduler.compile(inc), scheduler.compile(twice))
    holder = scheduler.submit("gate", str(gate), data, device="host")
    after = scheduler.submit("echo", after=holder)
    queued = [scheduler.submit(inc, data, 1, threads=1) for _ in range(100)]
    await made(gate)
    assert all(job.cancel() for job in queued)
    assert await double(scheduler, np.float32([1])) == 2
    assert not after.done()
    gate.unlink()
    await asyncio.gather(scheduler.barrier(), *(job.settled() for job in queued))
    assert (after.done(), await data.get()) == (True, 0)


async def test_a_view_keeps_the_memory_of_a_large_result(scheduler):
    views = [(await double(scheduler, np.full(100_000, n, "float32")))[::2] for n in range(4)]
    del views[0]
    views += [await double(scheduler, np.full(100_000, 9, "float32")) for _ in range(3)]
    assert [set(view) for view in views] == [{2}, {4}, {6}, {18}, {18}, {18}]


async def test_a_job_tells_where_it_ran(scheduler):
    job = double(scheduler, np.ones(1, "float32"))
    await job
    assert (job.state, job.device, job.name, job.elapsed >= 0) == ("done", 0, "twice", True)
    assert (await scheduler.stats())["jobs"]["done"] > 0


async def test_local_data_is_refused(scheduler):
    async with aiogpu.Scheduler() as local:
        with pytest.raises(ArgumentError, match="another scheduler"):
            await double(scheduler, local.zeros(1, "float32"))


async def test_a_resident_by_hand(scheduler):
    async with scheduler.resident(doubling_graph()) as resident:
        with pytest.raises(ArgumentError, match="cannot be data"):
            await resident.step(x=scheduler.zeros(1, "float32"))
        assert not await resident.result_ready()
        first = asyncio.ensure_future(resident.result())
        assert await resident.data_ready(x=[1, 2]) == 1
        assert (await first)["y"].tolist() == [2, 4]
        assert await resident.result_ready(wait=30)
        await resident.buffers["count"].set([10])
        await resident.step(x=[0, 0])
        assert (await resident.buffers["count"].get(), resident.iterations) == (11, 2)
        assert (await resident.stats())["iterations"] == 2
    assert not resident.is_launched
    with pytest.raises(ClosedError, match="torn down"):
        await resident.step(x=[0, 0])


async def test_a_late_reply_does_not_turn_the_iterations_back(scheduler, monkeypatch):
    ask, has_overtaken = scheduler._executor.ask, asyncio.Event()

    async def in_reverse(*request):
        reply, attachments = await ask(*request)
        if reply.iteration == 1:
            await has_overtaken.wait()
        has_overtaken.set()
        return reply, attachments

    async with scheduler.resident(doubling_graph()) as resident:
        with monkeypatch.context() as patch:
            patch.setattr(scheduler._executor, "ask", in_reverse)
            await asyncio.gather(resident.step(x=[1, 2]), resident.step(x=[3, 4]))
        assert resident.iterations == 2


async def test_when_the_server_goes_every_await_ends_and_a_later_call_connects_again(tmp_path):
    x, gate = np.ones(1, "float32"), tmp_path / "gate"
    with Server(app="served_app", environment={"TMPDIR": tmp_path}) as first:
        client = await connect(first.url, TOKEN)
        data = await client.upload(x)
        await double(client, x)
        pending = [client.submit("gate", str(gate), data), double(client, data), data.get()]
        await made(gate)
        first.process.kill()
        outcomes = await asyncio.gather(*pending, return_exceptions=True)
    assert [type(outcome) for outcome in outcomes] == [DisconnectedError] * 3
    with pytest.raises(DisconnectedError, match="cannot reach"):
        await double(client, x)
    with Server(port=first.port):
        async with client:
            assert await double(client, x) == 2
            with pytest.raises(DataLostError, match="connection"):
                await data.get()
            await data.set([4])
            assert await double(client, data) == 8


async def test_a_connection_that_is_refused_says_why(server):
    with pytest.raises(UnauthorizedError, match="Bearer"):
        await connect(server.url, "the wrong token")
    with pytest.raises(NotFoundError, match="/v1/ws"):
        await connect(server.url + "/elsewhere", TOKEN)
    with pytest.raises(ArgumentError, match="one line"):
        await connect(server.url, "a\r\nb")
    for url in ("ftp://127.0.0.1", f"http://user:{TOKEN}@127.0.0.1", "http://127.0.0.1:port", 8000):
        with pytest.raises(ArgumentError, match="URL"):
            connect(url)
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(DisconnectedError, match="cannot reach"):
            await connect(f"127.0.0.1:{unused.getsockname()[1]}", TOKEN)


async def test_a_server_of_another_kind():
    async def answer(reader, writer):
        await reader.readuntil(b"\r\n\r\n")
        writer.write(b"HTTP/1.1 200 OK\r\nContent-Length: 2\r\n\r\nhi")
        await reader.read()
        writer.close()

    async with await asyncio.start_server(answer, "127.0.0.1", 0) as other:
        with pytest.raises(ProtocolError, match="no aiogpu server"):
            await connect(f"127.0.0.1:{other.sockets[0].getsockname()[1]}", TOKEN)


def test_the_blocking_client(server):
    x = np.float32([1, 2])
    with Client(server.url, TOKEN) as client, ThreadPoolExecutor(4) as pool:
        assert [y.tolist() for y in pool.map(lambda n: double(client, n * x), range(9))] == [
            [2 * n, 4 * n] for n in range(9)
        ]
        data = [client.upload(x), client.zeros(2, "float32")]
        client.map(inc, each(data), 2, threads=2)
        assert [y.tolist() for y in client.imap(twice, each(data), out(2, "float32"), 2, threads=2)] == [[4, 6], [2, 2]]
        data[0].free()
        with pytest.raises(DataLostError):
            double(client, data[0])
        assert client.replay(doubling_graph(), x=data[1])["y"].tolist() == [2, 2]
        with client.resident(doubling_graph()) as resident:
            assert (resident.data_ready(x=x), resident.result()["y"].tolist()) == (1, [2, 4])
            assert resident.buffers["count"].get() == 1
    with pytest.raises(ClosedError):
        data[1].get()


def test_it_needs_no_cuda_package_no_compiler_and_no_web_framework(server):
    program = f"""
import sys
sys.modules.update(dict.fromkeys(["cuda", "cupy", "ziglang", "fastapi", "uvicorn", "uvloop", "aiogpu_service"]))
import aiogpu, aiogpu_client
with aiogpu_client.Client({server.url!r}, {TOKEN!r}) as client:
    print(client.submit(aiogpu.Kernel({twice.source!r}), [21], aiogpu.out(1, "float32"), 1, threads=1))
"""
    environment = {**os.environ, "PATH": "", "CXX": "absent"}
    result = subprocess.run([sys.executable, "-Werror", "-c", program], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == ("[42.]\n", "")


async def test_a_client_that_spins_for_a_reply_gives_up_in_time(server, monkeypatch):
    monkeypatch.setattr("aiogpu_client.connection._SPIN", 0.05)
    async with connect(server.url, TOKEN) as client:
        for _ in range(3):
            assert await client.submit("echo", 1, device="host") == (1,)
        start = time.thread_time()
        await client.submit("nap", 0.5, device="host")
        assert time.thread_time() - start < 0.2


async def test_jobs_that_are_each_within_the_limit_on_lists_can_be_sent_together(scheduler):
    rows = [[1]] * 100_000
    outcomes = await asyncio.gather(*(scheduler.submit("unknown", rows) for _ in range(24)), return_exceptions=True)
    assert {type(each) for each in outcomes} == {NotFoundError}


async def test_a_write_to_a_borrowed_tensor_fails_a_job_or_a_replay(scheduler):
    torch, n, graph, gate = pytest.importorskip("torch"), 100_000, Graph(), asyncio.Future()
    graph.add(twice, graph.input("x", n, "float32"), graph.output("y", n, "float32"), n, threads=n)
    x = torch.ones(n)
    jobs = scheduler.replay(graph, x=x, after=gate), scheduler.submit(twice, x, out(n, "f4"), n, threads=n, after=gate)
    x.zero_()
    gate.set_result(None)
    for job in jobs:
        with pytest.raises(ArgumentError, match="a tensor was written while"):
            await job


async def test_a_cancelled_get_leaves_its_out_alone(scheduler, tmp_path):
    data, gate, target = await scheduler.upload(np.ones(3)), tmp_path / "gate", np.zeros(3)
    scheduler.submit("gate", str(gate), data, device="host")
    getting = asyncio.create_task(data.get(target))
    await made(gate)
    getting.cancel()
    gate.unlink()
    await scheduler.barrier()
    assert not target.any()


async def test_a_function_is_refused_what_would_reach_it_as_something_else(scheduler):
    refused = {
        "plain tuples": [Reply(1, 2, 3)],
        "mask": np.ma.masked_less([1, 2], 2),
        r"got \{1\}": {1},
        "keys": {1.5: 1},
    }
    for word, argument in refused.items():
        with pytest.raises(ArgumentError, match=word):
            await scheduler.submit("echo", argument)
    with pytest.raises(ArgumentError, match="masked"):
        await scheduler.submit("masked")


@pytest.mark.parametrize("n", [4, 100_000])
async def test_a_write_on_the_server_raises_a_tensors_version(scheduler, n):
    x = pytest.importorskip("torch").ones(n)
    for write in (lambda: scheduler.submit(inc, x, 1, threads=1), lambda: scheduler.submit("triple", x)):
        before = x._version
        await write()
        assert x._version > before


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
async def test_one_large_array_is_not_copied_for_each_job_that_waits_to_be_sent(scheduler, step):
    x = np.ones(step << 21, "float32")[::step]
    await scheduler.compile(twice)
    tracemalloc.start()
    try:
        jobs = [scheduler.submit(twice, x, out(1, "float32"), 1, threads=1) for _ in range(40)]
        assert all(result == 2 for result in await asyncio.gather(*jobs))
        assert tracemalloc.get_traced_memory()[1] < 20 * x.nbytes
    finally:
        tracemalloc.stop()


async def test_the_packed_copy_of_a_strided_array_is_not_kept_until_the_reply(scheduler, tmp_path):
    data, gate = await scheduler.upload(np.zeros(1, "float32")), tmp_path / "gate"
    x = np.ones(1 << 22, "float32")[::2]
    await scheduler.compile(twice)
    scheduler.submit("gate", str(gate), data, device="host")
    await made(gate)
    tracemalloc.start()
    try:
        jobs = [scheduler.submit(twice, x, data, 1, threads=1) for _ in range(6)]
        async with asyncio.timeout(20):
            while jobs[-1].state == "queued" or tracemalloc.get_traced_memory()[0] > x.nbytes:
                await asyncio.sleep(0.005)
        assert not any(job.done() for job in jobs)
    finally:
        tracemalloc.stop()
        gate.unlink()
    assert await data.get() == 2


async def test_jobs_with_large_inputs_are_sent_behind_their_unanswered_producer(scheduler, tmp_path):
    data, gate, x = await scheduler.upload(np.zeros(1, "float32")), tmp_path / "gate", np.ones(1 << 22, "float32")
    await scheduler.compile(twice)
    scheduler.submit("gate", str(gate), data, device="host")
    jobs = [scheduler.submit(twice, x, data, 1, threads=1) for _ in range(3)]
    await made(gate)
    async with asyncio.timeout(20):
        while jobs[-1].state == "queued":
            await asyncio.sleep(0.005)
    gate.unlink()
    assert await data.get() == 2
