"""Arrays as the arguments of kernels."""

import asyncio

import numpy as np
import pytest
from argument_samples import EDGE, LARGE, SMALL, add, all_sizes, both_paths, frozen, ramp, same

from aiogpu import ArgumentError, Kernel, out, read, rw, write
from support import INDEX, inc, saxpy, twice

MANY = 12
inc_many = Kernel(
    f"__global__ void inc_many({''.join(f'float* x{k}, ' for k in range(MANY))} int n)"
    f"{{ {INDEX} if (i < n) {{ {''.join(f'x{k}[i] += {k + 1};' for k in range(MANY))} }} }}"
)
# The first pointer is only read, though it lacks its const.
careless = Kernel(f"__global__ void careless(float* x, float* y, int n) {{ {INDEX} if (i < n) y[i] += x[i]; }}")
inc_at = Kernel(f"__global__ void inc_at(size_t address, int n) {{ {INDEX} if (i < n) ((float*)address)[i] += 1; }}")

VIEWS = {
    "every other": lambda x: x[::2],
    "reversed": lambda x: x[::-1],
    "offset": lambda x: x[1:-1],
    "transposed": lambda x: x.reshape(4, -1).T,
    "columns": lambda x: x.reshape(-1, 4)[:, 1:3],
    "axes swapped": lambda x: x.reshape(2, -1, 3).transpose(2, 0, 1)[:, ::-1],
    "unaligned": lambda x: x.view("uint8")[2:-2].view("float32"),
}


@both_paths
async def scheduler(scheduler, request):
    if request.param:
        await asyncio.gather(*map(scheduler.compile, (inc, twice, saxpy, add, inc_many, careless, inc_at)))
    return scheduler


@pytest.mark.client
@pytest.mark.parametrize("n", [1, EDGE - 1, EDGE, EDGE + 1, 1_300_001])
async def test_an_array_is_updated_in_place(scheduler, n):
    x, y = ramp(n), np.ones(n, "float32")
    assert await scheduler.submit(saxpy, 2.0, x, y, n, threads=n) is None
    same(x, ramp(n))
    same(y, 2 * x + 1)


@pytest.mark.client
@all_sizes
async def test_a_view_is_read_in_c_order(scheduler, n):
    views = [view(np.ones(2 * n, "float32") if name == "unaligned" else ramp(2 * n)) for name, view in VIEWS.items()]
    jobs = [scheduler.submit(twice, x, out(x.shape, "float32"), x.size, threads=x.size) for x in views]
    for x, job in zip(views, jobs, strict=True):
        same(await job, 2 * x)


@pytest.mark.client
@all_sizes
async def test_a_view_is_written_back_and_its_gaps_are_left_alone(scheduler, n):
    bases = {name: np.full(2 * n, -1, "float32") for name in VIEWS}
    jobs = []
    for name, view in VIEWS.items():
        y = view(bases[name])
        jobs.append(scheduler.submit(twice, ramp(y.size), y, y.size, threads=y.size))
    await asyncio.gather(*jobs)
    for name, view in VIEWS.items():
        expected = np.full(2 * n, -1, "float32")
        view(expected).flat = 2 * ramp(view(expected).size)
        assert bases[name].tobytes() == expected.tobytes(), name


@pytest.mark.client
@all_sizes
async def test_one_field_of_a_record_array(scheduler, n):
    records = np.zeros(n, [("tag", "u1"), ("value", "f4")])
    records["tag"] = 7
    await scheduler.submit(inc, records["value"], n, threads=n)
    assert (records["value"] == 1).all()
    assert (records["tag"] == 7).all()


@pytest.mark.client
@all_sizes
async def test_a_memory_mapped_file(scheduler, n, tmp_path):
    x = np.memmap(tmp_path / "x", "float32", "w+", shape=n)
    await scheduler.submit(inc, x, n, threads=n)
    x.flush()
    same(np.fromfile(tmp_path / "x", "float32"), np.ones(n, "float32"))


@pytest.mark.client
@pytest.mark.filterwarnings("ignore:the matrix subclass")
@pytest.mark.parametrize("n", [SMALL, 4 * LARGE], ids=["small", "large"])
async def test_a_subclass_of_ndarray_is_read_as_its_memory(scheduler, n):
    same(await scheduler.submit(twice, np.asmatrix(ramp(n)), out(n, "float32"), n, threads=n), 2 * ramp(n))


@pytest.mark.client
@pytest.mark.parametrize("shape", [(0,), (3, 0), ()])
async def test_empty_and_zero_dimensional_arrays(scheduler, shape):
    x, y = np.full(shape, 3, "float32"), np.ones(shape, "float32")
    doubled = scheduler.submit(twice, x, out(shape, "float32"), x.size, threads=x.size)
    await scheduler.submit(saxpy, 2, x, y, x.size, threads=32)
    same(await doubled, np.full(shape, 6, "float32"))
    same(y, np.full(shape, 7, "float32"))


@pytest.mark.client
@all_sizes
async def test_read_only_inputs(scheduler, n):
    inputs = [frozen(ramp(n)), np.frombuffer(ramp(n).tobytes(), "float32"), np.broadcast_to(ramp(4), (n // 4, 4))]
    jobs = [scheduler.submit(twice, x, out(x.shape, "float32"), n, threads=n) for x in inputs]
    jobs += [scheduler.submit(careless, x, out(x.shape, "float32"), n, threads=n) for x in inputs]
    for x, factor, job in zip(inputs * 2, [2, 2, 2, 1, 1, 1], jobs, strict=True):
        same(await job, factor * x)
    assert not any(x.flags.writeable for x in inputs)


@all_sizes
@pytest.mark.parametrize("wrap", [lambda x: x, write, rw], ids=["bare", "write", "rw"])
async def test_a_write_to_a_read_only_array_is_an_error(scheduler, n, wrap):
    x = frozen(ramp(n))
    with pytest.raises(ArgumentError, match="writable"):
        await scheduler.submit(inc, wrap(x), n, threads=n)
    same(x, ramp(n))
    assert not x.flags.writeable


@pytest.mark.client
@all_sizes
@pytest.mark.parametrize("wrap", [write, rw])
async def test_elements_that_a_job_leaves_alone_keep_their_values(scheduler, n, wrap):
    y = ramp(n)
    await scheduler.submit(twice, read(np.full(10, -1, "float32")), wrap(y), 10, threads=10)
    same(y, np.where(ramp(n) < 10, np.float32(-2), ramp(n)))


@pytest.mark.client
@all_sizes
async def test_read_makes_an_input_of_a_pointer_that_lacks_its_const(scheduler, n):
    x = ramp(n)
    same(await scheduler.submit(careless, read(x), out(n, "float32"), n, threads=n), ramp(n))
    await scheduler.submit(twice, x, out(n, "float32"), n, threads=n)
    y = np.zeros(n, "float32")
    await scheduler.submit(careless, x, y, n, threads=n)  # The wrapper has not stuck to the kernel.
    await scheduler.submit(careless, y, x, n, threads=n)
    same(x, 2 * ramp(n))


@pytest.mark.client
@pytest.mark.parametrize("n", [SMALL, EDGE - 100, LARGE])
async def test_many_arrays_in_each_of_many_jobs(scheduler, n):
    groups = [[ramp(n) for _ in range(MANY)] for _ in range(6)]
    await asyncio.gather(*(scheduler.submit(inc_many, *group, n, threads=n) for group in groups))
    for group in groups:
        for k, x in enumerate(group):
            same(x, ramp(n) + k + 1)


@pytest.mark.client
@all_sizes
async def test_one_array_given_twice_stays_one(scheduler, n):
    x, y, z, many = ramp(n), ramp(2 * n), ramp(n), ramp(n)
    await asyncio.gather(
        scheduler.submit(add, x, x, x, n, threads=n),
        scheduler.submit(twice, y[::2], y[::2], n, threads=n),
        scheduler.submit(twice, z.reshape(4, -1), z, n, threads=n),
        scheduler.submit(inc_many, *[many] * MANY, n, threads=n),
    )
    same(x, 2 * ramp(n))
    same(y, ramp(2 * n) * np.tile(np.float32([2, 1]), n))
    same(z, 2 * ramp(n))
    same(many, ramp(n) + sum(range(MANY + 1)))


@pytest.mark.client
@all_sizes
async def test_inputs_may_overlap_and_outputs_may_interleave(scheduler, n):
    x, y = ramp(n + 1), ramp(2 * n)
    sums = scheduler.submit(add, x[1:], x[:-1], out(n, "float32"), n, threads=n)
    await scheduler.submit(careless, y[::2], y[1::2], n, threads=n)
    same(await sums, 2 * ramp(n) + 1)
    same(y[::2], 2 * ramp(n))
    same(y[1::2], 4 * ramp(n) + 1)


@all_sizes
@pytest.mark.parametrize("view", [lambda x: x[1:], lambda x: x[::-1], VIEWS["transposed"]], ids=["shift", "flip", "T"])
async def test_an_output_that_overlaps_another_argument_is_refused(scheduler, n, view):
    x = ramp(n)
    with pytest.raises(ArgumentError, match="overlap"):
        await scheduler.submit(twice, x, view(x), n - 1, threads=n)
    same(x, ramp(n))
    assert x.flags.writeable


@pytest.mark.client
@all_sizes
async def test_out_starts_as_zeros_and_belongs_to_the_caller(scheduler, n):
    first = await scheduler.submit(twice, ramp(n), out(n, "float32"), n, threads=n)
    for _ in range(4):
        partial = await scheduler.submit(inc, out((2, n // 2), np.float32), 3, threads=3)
        same(partial, (ramp(n) < 3).astype("float32").reshape(2, -1))
        partial[...] = 9
    same(first, 2 * ramp(n))


@pytest.mark.client
async def test_several_outs_come_back_as_a_tuple_in_their_order(scheduler):
    sizes = [(SMALL, LARGE, 1)[k % 3] + k for k in range(MANY)]
    results = await scheduler.submit(inc_many, *(out(n, "float32") for n in sizes), 1, threads=1)
    assert type(results) is tuple
    assert [(len(y), y.sum()) for y in results] == [(n, k + 1) for k, n in enumerate(sizes)]


async def test_one_out_may_be_given_twice_and_to_many_jobs(scheduler):
    y = out(np.int64(4), "float32")
    pairs = await asyncio.gather(*(scheduler.submit(careless, y, y, 4, threads=4) for _ in range(2)))
    arrays = [array for pair in pairs for array in pair]
    for k, array in enumerate(arrays):
        array += k
    assert [array.tolist() for array in arrays] == [[k] * 4 for k in range(4)]


@all_sizes
async def test_pinned_arrays_and_their_views(scheduler, n):
    x, y = scheduler.pinned(n, "float32"), scheduler.pinned((2, n), "float32")
    same(y, np.zeros((2, n), "float32"))
    x[:] = ramp(n)
    await asyncio.gather(
        scheduler.submit(inc, x, n, threads=n),
        scheduler.submit(twice, x, y[1], n, threads=n),
        scheduler.submit(inc, y[0, ::2], n // 2, threads=n),
        scheduler.submit(inc, x, n, threads=n),
    )
    same(x, ramp(n) + 2)
    same(y, np.stack([1 - ramp(n) % 2, 2 * ramp(n) + 2]))
    assert x.flags.writeable


@all_sizes
async def test_uses_orders_an_array_behind_a_hidden_pointer(scheduler, n):
    x = scheduler.pinned(n, "float32")
    *_, doubled = await asyncio.gather(
        scheduler.submit(twice, ramp(n), x, n, threads=n),
        scheduler.submit(inc_at, x.ctypes.data, n, threads=n, uses=x),
        scheduler.submit(inc_at, x.ctypes.data, n, threads=n, uses=[rw(x), read(ramp(3))]),
        scheduler.submit(twice, x, out(n, "float32"), n, threads=n),
    )
    same(doubled, 4 * ramp(n) + 4)


async def test_uses_takes_data_beside_ordinary_arguments(scheduler):
    x, token = scheduler.pinned(4, "float32"), scheduler.zeros(1)
    jobs = [scheduler.submit(inc_at, x.ctypes.data, 4, threads=4, uses=[token]) for _ in range(20)]
    jobs.append(scheduler.submit(inc, x, 0, threads=1, uses=read(token)))
    await asyncio.gather(*jobs)
    assert x.tolist() == [20] * 4


@pytest.mark.parametrize("look", ["atomicAdd(x + 1, 0)", "peek(x + 1)"])
async def test_a_kernel_that_polls_a_pinned_array_sees_the_host_write_it(scheduler, look):
    headers = {"peek.h": "__device__ int peek(volatile int* at) { return *at; }"} if "peek" in look else {}
    source = f"""
    __global__ void echo(int* x) {{
        const long long start = clock64();
        while (!{look} && clock64() - start < 5000000000) __nanosleep(100000);
        x[0] = x[1];
    }}"""
    x = scheduler.pinned(2, "int32")
    job = scheduler.submit(Kernel('#include "peek.h"' * len(headers) + source, headers=headers), x, threads=1)
    x[1] = 7
    await job
    assert x.tolist() == [7, 7]


@pytest.mark.client
@pytest.mark.parametrize("step", [1, 2])
@pytest.mark.parametrize("n", [10, 20_000, 200_000, 600_000])
async def test_the_padding_of_read_only_structs_does_not_pass_for_a_write(scheduler, n, step):
    first = Kernel("struct S { char a; double b; }; __global__ void first(S* x, float* y) { *y = x->a; }")
    structs = np.full(16 * n, 7, "uint8").view(np.dtype([("a", "i1"), ("b", "f8")], align=True))[::step]
    structs.flags.writeable = False
    assert await scheduler.submit(first, structs, out((), "float32"), threads=1) == 7
