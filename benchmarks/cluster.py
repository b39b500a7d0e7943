"""The service over Ray nodes on loopback: beside a plain Ray actor, with one node and two, and what the front pays."""

import asyncio
import contextlib
import logging
import os
import time
from collections.abc import AsyncIterator
from typing import Any
from unittest import mock

import numpy as np

import aiogpu
from aiogpu import Kernel, Scheduler, out
from benchmarks.harness import Result, Sampler, expect, rate, side_by_side
from benchmarks.kernels import twice, twice_in_cupy
from benchmarks.ray_nodes import RayNodes
from benchmarks.remote import CALLERS, _many_callers, _one_caller, _servers

_OBJECT_STORE = 1 << 30

rest = Kernel("""
__global__ void rest(const int* x, int* y) {
    for (int turn = 0; turn < 10; ++turn) __nanosleep(1000000);
    *y = *x + 1;
}
""")


@contextlib.asynccontextmanager
async def _service(nodes: RayNodes, *options: str, **variables: str) -> AsyncIterator[tuple[Any, int]]:
    """A client, and the front's pid."""
    with mock.patch.dict(os.environ, nodes.environment | variables, AIOGPU_LOG_LEVEL="warning"):
        _, front = _servers().start_service("--ray", nodes.address, *options)
    try:
        async with (
            _servers().service("--ray", nodes.address, *options) as service,
            service.connect() as client,
        ):
            yield client, front.pid
    finally:
        front.terminate()
        front.wait()


def _plain_actor(on_gpu: bool) -> Any:
    import ray

    class Plain:
        def double(self, x: Any) -> Any:
            return twice_in_cupy(x) if on_gpu else 2 * x

    # Our worker has reserved the GPU, which this shares.
    visible = {"env_vars": {"RAY_EXPERIMENTAL_NOSET_CUDA_VISIBLE_DEVICES": "1"}}
    return ray.remote(num_cpus=0, enable_task_events=False, runtime_env=visible)(Plain).remote()


def _cpu_time(pid: int, sampler: Sampler, amount: float) -> Sampler:
    """Of all that process's threads, for each of `amount`."""
    clock = (~pid << 3) | 2  # as clock_getcpuclockid makes it

    async def sample() -> float:
        start = time.clock_gettime(clock)
        await sampler()
        return (time.clock_gettime(clock) - start) / amount

    return sample


async def small_jobs(_scheduler: Scheduler) -> AsyncIterator[Result]:
    """With no GPU, ours run on the CPU device, and the plain actor uses NumPy."""
    on_gpu = bool(aiogpu.device_count())
    with RayNodes(num_gpus=1, object_store_memory=_OBJECT_STORE) as nodes, contextlib.ExitStack() as stack:
        stack.enter_context(mock.patch.dict(os.environ, nodes.environment))
        import ray

        stack.enter_context(ray.init(nodes.address, logging_level=logging.ERROR))
        actor = _plain_actor(on_gpu)

        def ours(x: Any) -> Any:
            return client.submit(twice, x, out(x.size, "float32"), x.size, threads=x.size)

        async with _service(nodes) as (client, _):
            rates = await side_by_side(_many_callers(ours, 50), _many_callers(actor.double.remote, 15), rounds=5)
            yield Result("32 callers, against a plain Ray actor", "jobs/s", *rates, at_least=4)
            times = await side_by_side(*(_one_caller(each, count=30) for each in (ours, actor.double.remote)), rounds=3)
            yield Result("one caller", "us", *times)

        # Polling would count as work. The option only keeps it from being taken for the first server.
        async with _service(nodes, "--host", "127.0.0.1", AIOGPU_SPIN="0") as (client, front):
            nbytes = 32 << 20
            lone, crowded, byte = await side_by_side(
                _cpu_time(front, _one_caller(ours, count=100), 100),
                _cpu_time(front, _many_callers(ours, 50), CALLERS * 50),
                _cpu_time(front, _one_caller(ours, nbytes // 4, 2), 4 * nbytes),
                rounds=3,
            )
            yield Result("the front's CPU for a lone 4 KiB job", "us", lone * 1e6)
            yield Result("the same among 32 callers", "us", crowded * 1e6)
            yield Result("the front's CPU for a byte of 32 MiB arrays", "ns", byte * 1e9)


async def two_nodes(_: Scheduler) -> AsyncIterator[Result]:
    """On the CPU device, since nodes that shared one GPU would only take turns on it."""

    def jobs(client: Any, calls: int = 10) -> Sampler:
        async def caller(x: Any) -> Any:
            for _ in range(calls):
                x = await client.submit(rest, x, out(1, "int32"), threads=1)
            return x

        starts = np.arange(CALLERS, dtype="int32")[:, None]
        return rate(lambda: asyncio.gather(*map(caller, starts)), CALLERS * calls, lambda y: expect(y, starts + calls))

    with RayNodes() as nodes:
        async with _service(nodes, "--devices", "cpu") as (client, _):
            (one,) = await side_by_side(jobs(client), rounds=3)
            nodes.add()
            async with asyncio.timeout(60):
                while len(client.devices) < 2:
                    await asyncio.sleep(0.1)
            await client.submit(rest, [0], out(1, "int32"), threads=1, device=1)
            (two,) = await side_by_side(jobs(client, 20), rounds=3)
    yield Result("jobs of 10 ms on two nodes, against one", "jobs/s", two, one, at_least=1.8)


CASES = {"ray": small_jobs, "ray-nodes": two_nodes}
