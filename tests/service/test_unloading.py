"""Deleted kernels leave the worker, and their variables are never silently reset."""

from pathlib import Path

import pytest
from service_kit import refused

from serving import Server, eventually

LARGE = 40 << 20  # Two such tables are more than a worker keeps for deleted kernels.


@pytest.fixture(scope="module")
def server():
    with Server(max_kernels=8) as server:
        yield server


def counter(tag, name="next"):
    source = f"""// {tag}
    __device__ char table[{LARGE}];
    __global__ void next(int i, int* y) {{ *y = ++table[i]; }}
    __global__ void peek(int i, int* y) {{ *y = table[i]; }}"""
    return {"source": source, "name": name}


def run(server, kernel):
    return server.post("/v1/jobs", {"kernel": kernel, "args": [0, {"out": 1}], "threads": 1})


def run_once(server, source):
    reply = run(server, kernel := server.create("kernels", source))
    server.delete(f"/v1/kernels/{kernel}")
    return reply


def test_variables_stay_with_a_live_kernel_and_are_otherwise_reported_as_dropped(server):
    peek = server.create("kernels", counter("shared", "peek"))
    for tag, value in (("shared", 1), ("first", 1), ("first", 2), ("second", 1), ("third", 1)):
        assert run_once(server, counter(tag)).body["outputs"] == [[value]]
    assert run(server, peek).body["outputs"] == [[1]]
    refused(run_once(server, counter("first")), 410, "DataLostError", "last kernel of their source was deleted")
    assert run(server, server.create("kernels?afresh=1", counter("first"))).body["outputs"] == [[1]]


@pytest.mark.host_only
def test_deleted_and_evicted_kernels_are_unloaded(server):
    def libraries():
        lines = Path(f"/proc/{server.children()[0]}/maps").read_text().splitlines()
        return {line.split()[5] for line in lines if line.endswith(".so (deleted)")}

    before = libraries()
    for n in range(6):
        if n == 2:  # Inline sources may take a quarter of the limit, and have it now.
            full = len(libraries() - before)
        source = {"source": f"__global__ void k(int, int* y) {{ *y = {n}; }}"}
        assert (run if n < 4 else run_once)(server, source).body["outputs"] == [[n]]
    server.delete(f"/v1/kernels/{server.create('kernels', {'source': '__global__ void unused() {}'})}")
    eventually(lambda: len(libraries() - before) == full > 0, deadline=10)
