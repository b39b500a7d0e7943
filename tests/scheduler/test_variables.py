"""The `__device__` variables of a kernel's source: their order, their sharing, and their way to another scheduler."""

import asyncio

import numpy as np
import pytest

from aiogpu import CompileError, Graph, Kernel, Scheduler, out
from support import DEVICE

EVERY_KIND = """
namespace a { __device__ int spaced = 1; }
namespace { __device__ double nameless = 2; }
static __device__ short hidden[3];
template <class T> __device__ T templated;
inline __device__ int next() { static int calls = 3; return ++calls; }
__global__ void count(int* y) {
    static bool has_run;
    y[0] = ++a::spaced, y[1] = ++nameless, y[2] = ++hidden[y[6]], y[3] = ++templated<int>, y[4] = next();
    y[5] = has_run, has_run = true;
}"""

LATCH = Kernel("""__global__ void latch(volatile unsigned long long* started, const volatile unsigned long long* open) {
    *started = 1;
    for (const long long start = clock64(); !*open && clock64() - start < 10000000000;) __nanosleep(100000);
}""")


async def run(scheduler, kernel, size=1):
    return (await scheduler.submit(kernel, out(size, "int32"), block=1)).tolist()


async def test_variables_are_saved_beside_a_running_kernel_and_restored_in_another_scheduler(scheduler):
    kernel, started, is_open = Kernel(EVERY_KIND), scheduler.flag(), scheduler.flag()
    assert await run(scheduler, kernel, 7) == [2, 3, 1, 1, 4, 0, 0]
    latch = scheduler.submit(LATCH, started, is_open, block=1)
    await started.wait(1)
    saved = await scheduler.devices[0].module_cache.save_variables()
    assert not latch.done()
    is_open.value = 1
    await latch
    async with Scheduler([DEVICE]) as other:
        module_cache = other.devices[0].module_cache
        module_cache.restore_variables(saved)
        assert await module_cache.save_variables() == saved
        assert await run(other, kernel, 7) == [3, 4, 2, 2, 5, 1, 0]


@pytest.mark.parametrize(
    "source",
    [
        "__device__ int cells[2], *cursor = cells; __global__ void k(int* y) { *y = *cursor++; }",
        "__device__ struct { int n; int* last; } s; __global__ void k(int* y) { *y = s.last == y; s.last = y; }",
        "__device__ int* heap; __global__ void k(int* y) { if (!heap) heap = new int(0); *y = ++*heap; }",
    ],
    ids=["initialised", "stored", "allocated"],
)
async def test_variables_that_hold_an_address_are_not_saved(scheduler, source):
    await run(scheduler, kernel := Kernel(source))
    assert await scheduler.devices[0].module_cache.save_variables() == {kernel.module_key: None}


async def test_a_source_is_unloaded_after_its_jobs_and_starts_afresh(scheduler):
    kernel = Kernel("__device__ int total; __global__ void k(int* y) { *y = ++total; }")
    module_cache = scheduler.devices[0].module_cache
    await run(scheduler, kernel)
    modules = module_cache.find(kernel).shared.modules
    jobs = [scheduler.submit(kernel, out(1, "int32"), block=1) for _ in range(3)]
    await scheduler._admitted().plans.unload(kernel.module_key)
    assert [y[0] for y in await asyncio.gather(*jobs)] == [2, 3, 4]
    assert not modules
    assert await run(scheduler, kernel) == [1]


async def test_template_instances_that_cannot_share_a_variable_are_refused(scheduler):
    source = "__device__ int total; template <int N> __global__ void add(int* y) { *y = total += N; }"
    assert await run(scheduler, Kernel(source, "add<1>")) == [1]
    with pytest.raises(CompileError, match=r"add<2> and add<1> use the variable total.*template __global__"):
        await run(scheduler, Kernel(source, "add<2>"))
    source += "template __global__ void add<1>(int*); template __global__ void add<2>(int*);"
    assert [await run(scheduler, Kernel(source, name)) for name in ("add<1>", "add<2>")] == [[1], [3]]


async def test_template_instances_have_their_own_static_variables(scheduler):
    source = "template <int N> __global__ void add(int* y) { static int total; *y = total += N; }"
    assert [await run(scheduler, Kernel(source, f"add<{n}>")) for n in (1, 2, 1)] == [[1], [2], [2]]


TICKET = "int t = *(volatile int*)&total; for (long long s = clock64(); clock64() - s < 200000;); *y = total = t + 1;"


@pytest.mark.parametrize(
    ("prefix", "body"),
    [
        ("#define JOIN(a, b) a##b\nJOIN(__dev, ice__) JOIN(in, t) JOIN(tot, al);", ""),
        ("constexpr int start = 0; __device__ int total(start);", ""),
        ("", "static int total;"),
    ],
    ids=["pasted", "like a function", "static"],
)
async def test_first_jobs_run_in_order_on_one_device_however_the_variable_is_declared(prefix, body):
    kernel = Kernel(f"{prefix}\n__global__ void k(int* y) {{ {body} {TICKET} }}")
    async with Scheduler([DEVICE, DEVICE]) as pair:
        jobs = [pair.submit(kernel, out(1, "int32"), block=1) for _ in range(12)]
        jobs.pop(3).cancel()
        assert [y[0] for y in await asyncio.gather(*jobs)] == list(range(1, 12))
    assert {job.device for job in jobs} == {0}


async def test_kernels_replays_and_flows_of_one_source_keep_their_order_while_some_compile():
    source = "__device__ int total;" + "".join(f"__global__ void {name}(int* y) {{ {TICKET} }}" for name in "abcd")
    a, b, c, d = (Kernel(source, name) for name in "abcd")
    graph, held = Graph(), np.zeros(1, "int32")
    graph.add(c, graph.output("y", 1, "int32"), block=1)
    async with Scheduler([DEVICE, DEVICE]) as pair:
        await pair.compile(a)
        async with pair.flow(deferred=True) as flow:
            flow.submit(d, flow.data(held), block=1)
            jobs = [pair.submit(kernel, out(1, "int32"), block=1) for kernel in (a, b, a)]
            replay, last = pair.replay(graph), pair.submit(a, out(1, "int32"), block=1)
        ordered = [*await asyncio.gather(*jobs), (await replay)["y"], await last]
    assert [y[0] for y in (held, *ordered)] == [1, 2, 3, 4, 5, 6]


async def test_first_jobs_of_a_stateless_kernel_may_wait_for_each_other(scheduler):
    meet = Kernel("""using Flag = volatile unsigned long long*;
    __global__ void meet(Flag own, Flag other, int* y) {
        *own = 1;
        for (const long long start = clock64(); !*other && clock64() - start < 5000000000;) __nanosleep(100000);
        *y = *other; }""")
    flags = scheduler.flag(), scheduler.flag()
    jobs = [scheduler.submit(meet, *pair, out(1, "int32"), block=1) for pair in (flags, flags[::-1])]
    assert [y[0] for y in await asyncio.gather(*jobs)] == [1, 1]


async def test_first_jobs_and_replays_of_a_stateless_kernel_spread_over_devices():
    kernel = Kernel("__device__ const int table[] = {7}; __global__ void k(int* y) { *y = table[*y]; }")
    graphs = Graph(), Graph()
    for graph in graphs:
        graph.add(kernel, graph.output("y", 1, "int32"), block=1)
    async with Scheduler([DEVICE, DEVICE]) as pair:
        jobs = [pair.submit(kernel, out(1, "int32"), block=1) for _ in range(4)]
        replays = list(map(pair.replay, graphs))
        await asyncio.gather(*jobs, *replays)
    assert {job.device for job in jobs} == {job.device for job in replays} == {0, 1}
