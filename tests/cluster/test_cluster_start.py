"""How a server joins a cluster, what it takes there, and how it leaves."""

import json
import os
import signal
import socket
import subprocess
import sys
from pathlib import Path
from unittest import mock

import pytest
from cluster_kit import WITH_A_DEVICE, await_nodes, nodes_of, serve, start_nodes
from service_kit import doubling_graph, refused, spin, spinning

from benchmarks.server_process import is_alive
from serving import DEADLINE, Server, eventually
from support import ON_GPU, inc, twice

APP = """
from pathlib import Path

import aiogpu
import sibling


@aiogpu.function
def look():
    folder = Path(__file__).parent
    return sibling.GREETING + (folder / "weights.txt").read_text(), str(folder), (folder / ".secret").exists()
"""
FRAGILE_APP = """
import os

import aiogpu

if os.path.exists({broken!r}):
    raise ModuleNotFoundError("this node is broken")
pid = aiogpu.function(name="pid")(lambda: os.getpid())
"""


@pytest.fixture(scope="module")
def nodes():
    with mock.patch.dict(os.environ, RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES="1"):  # as some clusters have it
        nodes = start_nodes(num_gpus=1 if ON_GPU else 2)
    with nodes:
        yield nodes


def call(server, function, **options):
    return server.post("/v1/jobs", {"function": function, **options}).body["result"]


def complaint(server):
    try:
        assert server.process.wait(DEADLINE) == 1
    finally:
        log = server.close()
    assert "Traceback" not in log
    return log.splitlines()[-1]


def test_each_gpu_is_reserved_and_freed_with_the_server(nodes):
    count = 1 if ON_GPU else 2
    with serve(nodes) as first:
        eventually(lambda: len(nodes_of(first)) == count)
        environments = [call(first, "environment", device=device) for device in range(count)]
        assert len({each["CUDA_VISIBLE_DEVICES"] for each in environments}) == count
        assert not any("AIOGPU_TOKEN" in each for each in environments)
        folders = [Path(each["TMPDIR"]) for each in environments]
        assert all(map(Path.exists, folders))
        processes = [call(first, name, args=[0] * (name == "nap"), device=0) for name in ("nap", "parent")]
        with serve(nodes) as second:
            assert second.get("/readyz").status == 503
            first.process.kill()
            eventually(lambda: len(nodes_of(second)) == count)
            eventually(lambda: not any(map(is_alive, processes)))
            worker = call(second, "nap", args=[0])
            folders.append(Path(call(second, "environment")["TMPDIR"]))
        assert second.process.returncode == 0
    eventually(lambda: not is_alive(worker))
    eventually(lambda: not any(map(Path.exists, folders)))


def test_without_the_head_the_server_drains_and_ends():
    with start_nodes() as nodes, serve(nodes, "--devices", "cpu", drain_time=DEADLINE) as server:
        server.post("/v1/jobs?wait=0", {"function": "nap", "args": [10 * DEADLINE]})
        nodes.kill_head()
        eventually(lambda: server.get("/readyz").status == 503)
        assert server.post("/v1/jobs", {"function": "echo"}).status == 503
        server.process.terminate()  # It cuts the draining short.
        assert server.process.wait(DEADLINE) == 1
        assert "Ray's head has gone" in server.log


def test_a_server_that_waits_for_its_head_can_be_stopped():
    patient = {"RAY_gcs_rpc_server_reconnect_timeout_s": "3600"}
    with start_nodes() as nodes, serve(nodes, "--devices", "cpu", environment=patient) as server:
        nodes.kill_head()
        assert call(server, "nap", args=[2])  # Meanwhile the front has asked the head for its nodes.
    assert server.process.returncode == 0


def test_the_cpu_device_of_each_node_runs_an_app_that_ray_has_sent(nodes, tmp_path):
    for name, text in {"app.py": APP, "sibling.py": "GREETING = 'a'", "weights.txt": "b", ".secret": "c"}.items():
        (tmp_path / name).write_text(text)
    with serve(nodes, "--devices", "cpu", app="app", folder=tmp_path) as server:
        (head,) = nodes_of(server)
        await_nodes(server, head, other := nodes.add())
        for device in (0, 1):
            text, folder, has_secret = call(server, "look", device=device)
            assert (text, folder != str(tmp_path), has_secret) == ("ab", True, False)
        command = [sys.executable, "-m", "aiogpu_service", "status", "--url", server.url]
        environment = server.environment | {"COLUMNS": "200"}
        shown = subprocess.run(command, env=environment, capture_output=True, text=True, check=True).stdout
        assert head in shown
        assert other[:8] in shown
        nodes.kill(other)
        await_nodes(server, head)


def test_calls_leave_a_node_whose_worker_no_longer_starts(nodes, tmp_path):
    broken = tmp_path / "broken"
    (tmp_path / "app.py").write_text(FRAGILE_APP.format(broken=str(broken)))
    with serve(nodes, "--devices", "cpu", app="app", folder=tmp_path) as server:
        (head,) = nodes_of(server)
        await_nodes(server, head, other := nodes.add())
        worker = call(server, "pid", device=1)
        broken.touch()
        os.kill(worker, signal.SIGKILL)
        assert call(server, "pid", device=1) == call(server, "pid", device=0)
        assert nodes_of(server) == [head]
        broken.unlink()
        await_nodes(server, head, other)
        nodes.kill(other)


def test_a_broken_connection_loses_no_data_and_repeats_no_job(nodes):
    # Some of Ray's calls fail before they are sent, some while they run, and some after.
    odds = {"num_failures": -1, "req_failure_prob": 3, "resp_failure_prob": 3, "in_flight_failure_prob": 3}
    chaos = {"RAY_testing_rpc_failure": json.dumps({"CoreWorkerService.grpc_client.PushTask": odds})}
    chaos["RAY_testing_rpc_failure_avoid_intra_node_failures"] = "0"
    with serve(nodes, "--devices", "cpu", environment=chaos) as server:
        data = server.create("data", {"values": [0], "dtype": "float32"})
        job = {"kernel": server.kernel(inc), "args": [{"data": data}, 1], "threads": 1}
        assert [server.post("/v1/jobs", job).status for _ in range(80)] == [200] * 80
        assert server.get(f"/v1/data/{data}").body["values"] == [80]
        assert "has left" not in server.log


def test_an_app_that_does_not_import_ends_the_server(nodes):
    assert "no_such_app did not import" in complaint(serve(nodes, app="no_such_app"))


@pytest.mark.parametrize("address", ["local", "ray://127.0.0.1:10001", "127.0.0.1:99999", ":1"])
def test_an_address_of_the_wrong_form(address):
    assert "HOST:PORT" in complaint(Server("--ray", address, devices=None))


@pytest.mark.parametrize("is_listening", [False, True])
def test_an_address_where_there_is_no_ray(nodes, is_listening):
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        if is_listening:
            ours.listen()
        address = f"127.0.0.1:{ours.getsockname()[1]}"
        server = Server("--ray", address, devices=None, environment=nodes.environment)
        assert f"the Ray cluster at {address}" in complaint(server)


@pytest.mark.parametrize(
    ("change", "words"),
    [
        ("import ray; ray.__version__ = '2.0.1'", "Ray: 2.0.1"),
        ("import aiogpu_service; aiogpu_service.installed_version = lambda: '0.0.1'", "the front has 0.0.1"),
        ("import sys; sys.modules['ray'] = None", "needs the extra `ray`"),
        ("import os; os.environ['RAY_AUTH_TOKEN'] = 'wrong'", "token"),
        ("import os; os.environ['AIOGPU_DEVICES'] = 'cuda:0'", "can only be cpu"),
    ],
)
def test_a_front_that_does_not_match_the_cluster(nodes, change, words):
    assert words in complaint(serve(nodes, prelude=change))


def test_without_the_flag_ray_is_never_imported():
    with Server(prelude="import sys; sys.modules['ray'] = None") as server:
        assert server.get("/readyz").status == 200


def test_a_handover_keeps_what_a_nodes_worker_had():
    with start_nodes(**WITH_A_DEVICE) as nodes, serve(nodes, max_run_time=1) as server:
        kernel, data = server.kernel(spin), server.create("data", {"values": [1], "dtype": "float32"})
        graph = server.create("graphs", doubling_graph(server.kernel(twice)))
        assert server.post("/v1/jobs", spinning(kernel, 0, {"data": data})).status == 200
        refused(server.post("/v1/jobs", spinning(kernel, 20)), 422, "JobTimeoutError")
        assert server.get(f"/v1/data/{data}").body["values"] == [2]
        assert server.post(f"/v1/graphs/{graph}/step", {"inputs": {"x": [1, 2, 3]}}).body["outputs"] == {"y": [2, 4, 6]}
        assert server.get("/v1/status").body["restarts"] == 1
