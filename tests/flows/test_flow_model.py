"""Random flows give the result of NumPy, one task at a time."""

import numpy as np
import pytest
from flow_kit import both_ways

from aiogpu import Kernel, Scheduler, read, reduce, rw, write
from support import DEVICE, INDEX

N, ARRAYS = 4096, 12

mix = Kernel(f"""__global__ void mix(const unsigned* x, unsigned* y, unsigned k, int n) {{
    {INDEX} if (i < n) y[i] = 3 * y[i] + x[i] + k;
}}""")


def flip(x, y):
    y[:] = ~x


def random_step(random, devices, functions):
    """What adds a task to a flow, and what does the same to arrays."""
    a, b = map(int, random.choice(ARRAYS, 2, replace=False))
    k, kind = int(random.integers(3)), random.choice(["mix"] * 4 + ["loop", "spread", "sum"] + ["flip"] * functions)
    device = random.choice([None, None, *range(devices)])
    partition = random.choice(["blocked", "cyclic", "tiled"])
    where = {"devices": [0, devices - 1], "partition": partition, "halo": 1} if kind == "spread" else {"device": device}

    def submit(flow, data):
        x, y, total = data[a], data[b], data[-1]
        if kind == "mix":
            flow.submit(mix, x if k else y, y, k, N, threads=N, **where)
        elif kind == "flip":
            flow.submit(flip, read(x), write(y), device="host" if k else device)
        elif kind == "sum":
            flow.parallel_for(N, "s += x(i);", x=read(x), s=reduce(total, init=False), **where)
        else:
            flow.parallel_for([(1, N - 1)], "y(i) += x(i - 1) ^ x(i + 1);", x=read(x), y=rw(y), **where)

    def model(arrays):
        x, y, total = arrays[a], arrays[b], arrays[-1]
        if kind == "mix":
            y[:] = 3 * y + (x if k else y) + k
        elif kind == "flip":
            flip(x, y)
        elif kind == "sum":
            total += x.sum(dtype="uint64")
        else:
            y[1:-1] += x[:-2] ^ x[2:]

    return submit, model


async def check_a_random_flow(scheduler, deferred, seed, *, functions):
    random = np.random.default_rng(seed)
    arrays = [*random.integers(1 << 32, size=(ARRAYS, N), dtype="uint32"), np.array(0, "uint64")]
    expected = [array.copy() for array in arrays]
    async with scheduler.flow(deferred=deferred) as flow:
        data = [flow.data(array) for array in arrays]
        for form in random.permutation(["plain", "plain", "epochs", "epochs", "repeat", "nested"]):
            steps = [random_step(random, len(scheduler.devices), functions) for _ in range(random.integers(1, 7))]
            rounds = 3 if form in ("epochs", "repeat") else 1
            for _, model in steps * rounds:
                model(expected)
            if form in ("repeat", "nested"):
                async with flow.repeat(rounds) if form == "repeat" else flow.flow() as inner:
                    for submit, _ in steps:
                        submit(flow if form == "repeat" else inner, data)
                continue
            for _ in range(rounds):
                for submit, _ in steps:
                    submit(flow, data)
                if form == "epochs":
                    flow.flush()
            if random.random() < 0.3:
                np.testing.assert_array_equal(await data[(n := random.integers(ARRAYS))].get(), expected[n])
    for array, value in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(array, value)


@both_ways
@pytest.mark.parametrize("devices", [1, 2])
@pytest.mark.parametrize("limit", [None, 160_000], ids=["roomy", "tight"])
async def test_random_flows(deferred, devices, limit):
    async with Scheduler([DEVICE] * devices, memory_limit=limit) as scheduler:
        for seed in range(4):
            await check_a_random_flow(scheduler, deferred, seed, functions=True)
        assert bool(sum(device["evictions"] for device in scheduler.stats()["devices"])) == bool(limit)


@pytest.mark.client
@both_ways
async def test_random_flows_of_kernels(scheduler, deferred):
    for seed in range(4, 7):
        await check_a_random_flow(scheduler, deferred, seed, functions=False)
