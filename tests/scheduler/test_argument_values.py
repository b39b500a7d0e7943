"""Numbers, lists, None and structs as the arguments of kernels."""

import asyncio
import enum
import math

import ml_dtypes
import numpy as np
import pytest
from argument_samples import LARGE, both_paths, ramp, same

from aiogpu import ArgumentError, Kernel, out
from support import inc, saxpy, twice

echo = Kernel("""
__global__ void echo(signed char tiny, int count, bool yes, size_t size, float single, long long wide, double real,
                     long long* integers, size_t* sizes, double* reals) {
    integers[0] = tiny, integers[1] = count, integers[2] = yes, integers[3] = wide;
    sizes[0] = size;
    reals[0] = single, reals[1] = real;
}
""")
SCALARS = ("tiny", "count", "yes", "size", "single", "wide", "real")

pick = Kernel("""
__global__ void pick(const int* table, int* chosen, int at) { if (chosen) *chosen = table ? table[at] : -1; }
""")

move = Kernel("""
struct Body { char tag; double mass; int steps; };
__global__ void move(char pad, Body by, float2 shift, Body* bodies) {
    Body& body = bodies[threadIdx.x];
    body.tag += by.tag + pad, body.mass += by.mass + shift.x - shift.y, body.steps += by.steps;
}
""")
BODY = np.dtype([("tag", "i1"), ("mass", "f8"), ("steps", "i4")], align=True)


class Colour(enum.IntEnum):
    RED = 3


@both_paths
async def scheduler(scheduler, request):
    if request.param:
        await asyncio.gather(*map(scheduler.compile, (echo, pick, move, inc, twice, saxpy)))
    return scheduler


def submit_echo(scheduler, name, value):
    values = [value if each == name else 0 for each in SCALARS]
    return scheduler.submit(echo, *values, out(4, "int64"), out(1, "uint64"), out(2, "float64"), threads=1)


async def echoed(job, name):
    (tiny, count, yes, wide), (size,), (single, real) = (array.tolist() for array in await job)
    return dict(zip(SCALARS, (tiny, count, yes, size, single, wide, real), strict=True))[name]


@pytest.mark.client
async def test_a_scalar_arrives_with_its_value(scheduler):
    cases = [
        ("tiny", -128, -128),
        ("count", 2**31 - 1, 2**31 - 1),
        ("count", -(2**31), -(2**31)),
        ("count", 3.0, 3),
        ("count", True, 1),
        ("count", Colour.RED, 3),
        ("count", np.uint64(5), 5),
        ("count", np.float32(-7), -7),
        ("count", np.array(9), 9),
        ("yes", True, 1),
        ("yes", np.True_, 1),
        ("size", 2**64 - 1, 2**64 - 1),
        ("size", 1e15, 10**15),
        ("wide", 2**53 + 1, 2**53 + 1),
        ("wide", -(2**63), -(2**63)),
        ("single", 0.1, float(np.float32(0.1))),
        ("single", 3, 3.0),
        ("single", 2**24 + 1, 2.0**24),
        ("single", -math.inf, -math.inf),
        ("single", np.float64(0.5), 0.5),
        ("single", ml_dtypes.bfloat16(1.5), 1.5),
        ("real", 0.1, 0.1),
        ("real", 10**30, 1e30),
        ("real", np.float16(0.25), 0.25),
    ]
    jobs = [submit_echo(scheduler, name, value) for name, value, _ in cases]
    arrived = [(name, await echoed(job, name)) for (name, _, _), job in zip(cases, jobs, strict=True)]
    assert arrived == [(name, expected) for name, _, expected in cases]


@pytest.mark.client
async def test_nan_and_negative_zero_survive(scheduler):
    nan, zero = submit_echo(scheduler, "single", math.nan), submit_echo(scheduler, "real", -0.0)
    assert math.isnan(await echoed(nan, "single"))
    assert math.copysign(1, await echoed(zero, "real")) == -1


@pytest.mark.client
async def test_a_scalar_that_does_not_fit_is_refused_by_name(scheduler):
    cases = {
        "tiny": [128, -129],
        "count": [2**31, 1.5, math.nan, math.inf, "3", None, 1j, np.int64(2**40), np.arange(2), [1, 2], 10**5000],
        "yes": [2, 0.5],
        "size": [-1, 2**64, np.int8(-1), out(1, "uint64"), scheduler.zeros((), "uint64")],
        "single": [1e39, 10**400, "1.0", None, 1j, b"abcd", np.ones(LARGE, "float32")],
        "wide": [2**63, float(2**63), np.timedelta64(3, "s")],
    }
    jobs = [(name, submit_echo(scheduler, name, value)) for name, values in cases.items() for value in values]
    bystander = submit_echo(scheduler, "count", 4)
    for name, job in jobs:
        with pytest.raises(ArgumentError, match=rf"of echo \(.* {name}\) expects .*, got "):
            await job
    assert await echoed(bystander, "count") == 4


@pytest.mark.client
async def test_jobs_may_share_a_zero_dimensional_array_as_a_scalar(scheduler):
    count = np.array(6)
    jobs = [submit_echo(scheduler, "count", count) for _ in range(3)]
    assert [await echoed(job, "count") for job in jobs] == [6, 6, 6]


@pytest.mark.client
async def test_a_scalar_that_an_earlier_job_has_yet_to_write_is_not_read_stale(scheduler):
    factor, y = np.array(1, "float32"), np.zeros(4, "float32")
    _, outcome = await asyncio.gather(
        scheduler.submit(inc, factor, 1, threads=1),
        scheduler.submit(saxpy, factor, ramp(4), y, 4, threads=4),
        return_exceptions=True,
    )
    assert isinstance(outcome, ArgumentError) or y.tolist() == [0, 2, 4, 6]


@pytest.mark.client
async def test_a_list_takes_the_type_of_the_pointer(scheduler):
    tables = [[5, 6, 7], (5, 6, 7), [5.0, 6.0, 7.0], [[5], [6], [7]], [np.int8(5), True, 7], [5, 6, 7] * LARGE]
    jobs = [scheduler.submit(pick, table, out((), "int32"), 2, threads=1) for table in tables]
    rounded = scheduler.submit(twice, [1, 0.1], out(2, "float32"), 2, threads=2)
    empty = scheduler.submit(twice, [], out(0, "float32"), 0, threads=1)
    assert await asyncio.gather(*jobs) == [7] * len(tables)
    same(await rounded, 2 * np.float32([1, 0.1]))
    same(await empty, ramp(0))


@pytest.mark.client
async def test_a_list_is_read_at_submit(scheduler):
    table = [[1], [2]]
    job = scheduler.submit(pick, table, out((), "int32"), 1, threads=1)
    table[1][0] = 9
    table.clear()
    assert await job == 2


@pytest.mark.client
async def test_a_list_that_does_not_fit_is_refused_by_name(scheduler):
    tables = [[1.5], [2**31], [1, None], ["1"], [[1], [2, 3]], [1j]]
    for job in [scheduler.submit(pick, table, None, 0, threads=1) for table in tables]:
        with pytest.raises(ArgumentError, match=r"const int\* table"):
            await job


@pytest.mark.client
async def test_a_write_to_a_list_is_not_lost_in_silence(scheduler):
    with pytest.raises(ArgumentError, match="list given for chosen"):
        await scheduler.submit(pick, [4], [0], 0, threads=1)


@pytest.mark.client
async def test_none_is_null(scheduler):
    data = scheduler.zeros((), "int32")
    results = await asyncio.gather(
        scheduler.submit(pick, None, out((), "int32"), 0, threads=1),
        scheduler.submit(pick, None, None, 0, threads=1),
        scheduler.submit(pick, None, data, 0, threads=1),
        data.get(),
    )
    assert results == [-1, None, None, -1]


@pytest.mark.client
async def test_structs_by_value_and_by_pointer(scheduler):
    by, bodies = np.array([(1, 0.5, 10)], BODY), np.array([(1, 1.0, 1), (2, 2.0, 2)], BODY)
    jobs = [
        scheduler.submit(move, 1, by[0], (3, 1), bodies, threads=2),
        scheduler.submit(move, 0, by[0], np.float32([1, 1]), out(1, BODY), threads=1),
    ]
    by[0] = 0, 0, 0  # A structured scalar is a view, but the jobs have its value.
    _, fresh = await asyncio.gather(*jobs)
    assert bodies.tolist() == [(3, 3.5, 11), (4, 4.5, 12)]
    assert fresh.tolist() == [(1, 0.5, 10)]


@pytest.mark.client
async def test_a_struct_or_vector_of_the_wrong_size_is_refused(scheduler):
    good, packed = np.zeros(1, BODY), np.zeros(1, [("tag", "i1"), ("mass", "f8"), ("steps", "i4")])
    jobs = {
        "by.*24 bytes.*13 bytes": scheduler.submit(move, 0, packed[0], (0, 0), good.copy(), threads=1),
        "by.*structured": scheduler.submit(move, 0, (1, 0.5, 10), (0, 0), good.copy(), threads=1),
        "shift.*2 values": scheduler.submit(move, 0, good[0], (0, 0, 0), good.copy(), threads=1),
        "bodies.*24 bytes.*13 bytes": scheduler.submit(move, 0, good[0], (0, 0), packed.copy(), threads=1),
    }
    for cause, job in jobs.items():
        with pytest.raises(ArgumentError, match=cause):
            await job
