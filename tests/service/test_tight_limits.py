"""Under limits that an operator has lowered, what fits still works."""

import contextlib
import socket

import numpy as np
import pytest
from service_kit import refused

import aiogpu_client
from aiogpu import Kernel, out
from serving import DEADLINE, TOKEN, Server

BUDGET, KERNELS, PENDING, FILES = 100_000, 8, 20, 100


@pytest.fixture(scope="module")
def server():
    lower = f"from resource import *; setrlimit(RLIMIT_NOFILE, ({FILES}, getrlimit(RLIMIT_NOFILE)[1]))"
    with Server(result_bytes=BUDGET, max_kernels=KERNELS, max_pending=PENDING, prelude=lower) as server:
        yield server


def source(number):
    return f"__global__ void put(unsigned char* y) {{ *y = {number}; }}"


def job(number, size=1):
    return {"kernel": {"source": source(number)}, "args": [{"out": size}], "threads": 1}


def test_a_result_that_fits_is_kept_and_one_that_does_not_evicts_no_other(server):
    fitting, larger = (server.post("/v1/jobs", job(0, size)).body["id"] for size in (BUDGET, BUDGET + 1))
    assert [server.get(f"/v1/jobs/{each}").status for each in (fitting, larger)] == [200, 404]


def test_a_request_does_not_evict_its_own_kernels(server):
    reply = server.post("/v1/jobs/batch", {"jobs": [job(number) for number in range(3)]})
    assert [each["outputs"] for each in reply.body["jobs"]] == [[[0]], [[1]], [[2]]]


def test_a_batch_that_can_never_fit_is_not_told_to_retry(server):
    refused(server.post("/v1/jobs/batch", {"jobs": [job(0)] * (PENDING + 1)}), 413, "TooLargeError", str(PENDING))


async def test_a_client_runs_more_kernels_than_the_server_holds(server):
    async with aiogpu_client.connect(server.url, TOKEN) as client:
        for number in range(KERNELS + 2):
            assert await client.submit(Kernel(source(number)), out(1, np.uint8), threads=1) == number


def test_sockets_are_not_bound_by_the_soft_limit_of_files(server):
    with contextlib.ExitStack() as sockets:
        for _ in range(FILES + 20):
            sockets.enter_context(socket.create_connection(("127.0.0.1", server.port), DEADLINE))
        assert server.get("/healthz").status == 200
