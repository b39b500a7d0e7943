"""Arguments that tie a job to one device."""

import asyncio

import pytest

from aiogpu import ArgumentError, Graph, Kernel
from support import inc


@pytest.mark.parametrize("home", [0, 1])
async def test_an_address_in_a_resident_takes_the_job_to_its_device(pair, home):
    graph, mark = Graph(), Kernel(f"__global__ void mark(float* x, int i) {{ x[i] = {home + 1}; }}")
    graph.add(inc, graph.buffer(6, "float32", name="state"), 0, threads=1)
    async with pair.resident(graph, device=home) as resident:
        state = resident.buffers["state"]
        for first in (0, 3):  # before the kernel has compiled, and after
            jobs = [pair.submit(mark, state.device_address, first + i, threads=1) for i in range(3)]
            await asyncio.gather(*jobs)
            assert [job.device for job in jobs] == [home] * 3
        assert (await state.get()).tolist() == [home + 1] * 6
        with pytest.raises(ArgumentError, match=f"on device {home} cannot be used"):
            await pair.submit(mark, state.device_address, 0, threads=1, device=1 - home)
