"""The shape of a launch, the variables of a kernel, printf, and compiling ahead."""

import asyncio

import numpy as np
import pytest
from argument_samples import ramp, same

from aiogpu import ArgumentError, CompileError, Kernel, out
from support import INDEX, inc, saxpy

visit = Kernel("""
__global__ void visit(int* visits, int* shape, int nx, int ny, int nz) {
    int x = blockIdx.x * blockDim.x + threadIdx.x, y = blockIdx.y * blockDim.y + threadIdx.y;
    int z = blockIdx.z * blockDim.z + threadIdx.z;
    if (x < nx && y < ny && z < nz) atomicAdd(&visits[(z * ny + y) * nx + x], 1);
    if (x + y + z == 0) {
        shape[0] = gridDim.x, shape[1] = gridDim.y, shape[2] = gridDim.z;
        shape[3] = blockDim.x, shape[4] = blockDim.y, shape[5] = blockDim.z;
    }
}
""")

flip = Kernel("""
__global__ void flip(float* x, int n) {
    extern __shared__ float staged[];
    for (int i = threadIdx.x; i < n; i += blockDim.x) staged[i] = x[i];
    __syncthreads();
    for (int i = threadIdx.x; i < n; i += blockDim.x) x[i] = staged[n - 1 - i];
}
""")

COUNTER = """
__device__ int total = 0;
__global__ void count(int by) { total = 2 * total + by; }
__global__ void report(int* result) { *result = total; }
"""


def visited(scheduler, extent, **shape):
    return scheduler.submit(visit, out(extent[::-1], "int32"), out((2, 3), "int32"), *extent, **shape)


@pytest.mark.client
@pytest.mark.parametrize(
    ("threads", "extent"),
    [
        (1, (1, 1, 1)),
        (257, (257, 1, 1)),
        (np.int64(1000), (1000, 1, 1)),
        ([37, 5], (37, 5, 1)),
        ((1, 300), (1, 300, 1)),
        (np.array([9, 17, 5]), (9, 17, 5)),
        ((1, 1, 70), (1, 1, 70)),
    ],
    ids=str,
)
async def test_threads_are_each_covered_once(scheduler, threads, extent):
    for _ in range(3):  # Later rounds find the kernel compiled, and measured as short.
        for visits, _ in await asyncio.gather(*(visited(scheduler, extent, threads=threads) for _ in range(8))):
            assert (visits == 1).all()


@pytest.mark.client
@pytest.mark.parametrize(
    ("shape", "grid", "block"),
    [
        ({"grid": 3, "block": 5}, [3, 1, 1], [5, 1, 1]),
        ({"grid": (2, 5), "block": (8, 3)}, [2, 5, 1], [8, 3, 1]),
        ({"grid": (2, 3, 4), "block": (4, 3, 2)}, [2, 3, 4], [4, 3, 2]),
        ({"block": 1024}, [1, 1, 1], [1024, 1, 1]),
        ({"threads": (10, 7), "block": (4, 2)}, [3, 4, 1], [4, 2, 1]),
    ],
    ids=str,
)
async def test_a_grid_and_a_block_are_as_given(scheduler, shape, grid, block):
    extent = np.multiply(grid, block).tolist()
    for _ in range(3):
        for visits, seen in await asyncio.gather(*(visited(scheduler, extent, **shape) for _ in range(8))):
            assert seen.tolist() == [grid, block]
            assert (visits == 1).all()


@pytest.mark.client
@pytest.mark.parametrize("shape", [{"threads": 0}, {"threads": (4, 0)}, {"grid": 0, "block": 32}], ids=str)
async def test_no_threads_is_a_job_that_does_nothing(scheduler, shape):
    x, data = ramp(4), await scheduler.upload(ramp(4))
    for _ in range(3):
        await asyncio.gather(*(scheduler.submit(inc, target, 4, **shape) for target in (x, data, ramp(4), x, data)))
    same(x, ramp(4))
    same(await data.get(), ramp(4))
    same(await scheduler.submit(inc, out(4, "float32"), 4, **shape), np.zeros(4, "float32"))


@pytest.mark.client
@pytest.mark.parametrize("n", [100, 15_000], ids=["little", "past 48 KiB"])
async def test_dynamic_shared_memory(scheduler, n):
    for _ in range(3):
        arrays = [ramp(n) + k for k in range(8)]
        await asyncio.gather(*(scheduler.submit(flip, x, n, block=32, shared_mem=4 * n) for x in arrays))
        for k, x in enumerate(arrays):
            same(x, ramp(n)[::-1] + k)


@pytest.mark.client
async def test_a_cooperative_grid_synchronises(scheduler):
    rotate = Kernel(f"""
    #include <cooperative_groups.h>
    __global__ void rotate(float* x, int n) {{
        {INDEX}
        float next = x[(i + 32) % n];
        cooperative_groups::this_grid().sync();
        x[i] = next;
    }}""")
    arrays = [ramp(128) for _ in range(3)]
    for _ in range(2):
        await asyncio.gather(*(scheduler.submit(rotate, x, 128, grid=4, block=32, cooperative=True) for x in arrays))
    for x in arrays:
        same(x, np.roll(ramp(128), -64))


@pytest.mark.client
async def test_kernels_of_one_source_keep_their_own_constants(scheduler):
    source = "__constant__ float weights[3]; __global__ void show(float* y) { y[threadIdx.x] = weights[threadIdx.x]; }"
    tables = [[1, 2, 3], [4, 5, 6]] * 10
    kernels = [Kernel(source, constants={"weights": table}) for table in tables]
    for _ in range(3):
        results = await asyncio.gather(*(scheduler.submit(show, out(3, "float32"), threads=3) for show in kernels))
        assert [result.tolist() for result in results] == tables
    with pytest.raises(ArgumentError, match=r"constant weights.*3 values"):
        await scheduler.submit(Kernel(source, constants={"weights": [1, 2]}), out(3, "float32"), threads=3)


@pytest.mark.parametrize("devices", [1, 2])
async def test_jobs_that_share_a_device_variable_run_in_order(scheduler, pair, devices):
    scheduler = pair if devices == 2 else scheduler
    count, report = (Kernel(COUNTER, name, constants={"total": 1}) for name in ("count", "report"))
    expected, jobs = [1], [scheduler.submit(report, out((), "int32"), threads=1)]
    for by in range(20):
        scheduler.submit(count, by, threads=1)
        jobs.append(scheduler.submit(report, out((), "int32"), threads=1))
        expected.append(2 * expected[-1] + by)
    assert await asyncio.gather(*jobs) == expected


@pytest.mark.parametrize(
    ("outside", "inside"),
    [("", "static int calls;"), ("#define COUNTER(name) __device__ int name\nCOUNTER(calls);", ""), ("int calls;", "")],
    ids=["static", "macro", "bare"],
)
async def test_jobs_that_share_any_variable_run_in_order_on_one_device(pair, outside, inside):
    kernel = Kernel(f"{outside} __global__ void next(int* y) {{ {inside} *y = calls++; }}")
    jobs = [pair.submit(kernel, out((), "int32"), threads=1) for _ in range(20)]
    assert await asyncio.gather(*jobs) == list(range(20))


async def test_printf_has_appeared_when_the_job_ends(scheduler, capfd):
    hello = Kernel('__global__ void hello(int n) { printf("hello %d\\n", n); }')
    for n in range(3):
        await scheduler.submit(hello, n, threads=2)
        assert capfd.readouterr().out == f"hello {n}\n" * 2
    await asyncio.gather(*(scheduler.submit(hello, n, threads=1) for n in range(20)))
    assert sorted(capfd.readouterr().out.splitlines()) == sorted(f"hello {n}" for n in range(20))


@pytest.mark.client
async def test_compile_returns_the_parameters(scheduler):
    first, second = await asyncio.gather(scheduler.compile(saxpy), scheduler.compile(saxpy))
    for parameters in (first, second, await scheduler.compile(saxpy)):
        assert [(each.name, each.type_name, each.is_pointer, each.writes) for each in parameters] == [
            ("a", "float", False, False),
            ("x", "const float*", True, False),
            ("y", "float*", True, True),
            ("n", "int", False, False),
        ]


@pytest.mark.client
async def test_a_cancelled_compile_harms_no_job_of_that_kernel(scheduler):
    compiling = asyncio.create_task(scheduler.compile(inc))
    job = scheduler.submit(inc, out(2, "float32"), 2, threads=2)
    await asyncio.sleep(0)
    compiling.cancel()
    assert (await job).tolist() == [1, 1]


@pytest.mark.client
async def test_compile_takes_only_a_kernel(scheduler):
    with pytest.raises(ArgumentError, match="takes a Kernel"):
        await scheduler.compile(inc.source)


@pytest.mark.client
async def test_a_source_of_several_kernels_needs_a_name(scheduler):
    with pytest.raises(CompileError, match="count, report"):
        await scheduler.submit(Kernel(COUNTER), 1, threads=1)


@pytest.mark.client
async def test_a_compile_error_names_the_file_and_its_line(scheduler, tmp_path):
    path = tmp_path / "blur.cu"
    path.write_bytes("\ufeff// déjà vu\r\n__global__ void blur() {\r\n    missing_name();\r\n}\r\n".encode())
    with pytest.raises(CompileError, match=r"blur\.cu[:(]3\b.*missing_name"):
        await scheduler.compile(Kernel.from_file(path))
