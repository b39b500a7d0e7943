"""A job's write to a tensor raises its version, so that autograd refuses a gradient from the old values."""

import numpy as np
import pytest

from aiogpu import Kernel, out, read, rw
from support import INDEX, inc, twice

torch = pytest.importorskip("torch")
places = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu_only)])
poke = Kernel(f"__global__ void poke(const float* x) {{ {INDEX} const_cast<float*>(x)[i] = 7; }}")


async def by_a_kernel(scheduler, x):
    await scheduler.submit(inc, x[1:], 1, threads=1)


async def by_a_function(scheduler, x):
    await scheduler.submit(lambda x: x.zero_(), rw(x))


async def by_uses(scheduler, x):
    await scheduler.submit(poke, x, block=1, uses=x)


async def by_a_flow(scheduler, x):
    async with scheduler.flow() as flow:
        flow.submit(inc, flow.data(x), 1, threads=1)


def loss_from(x):
    return (torch.ones_like(x, requires_grad=True) * x).sum()


@places
@pytest.mark.parametrize("write", [by_a_kernel, by_a_function, by_uses, by_a_flow])
async def test_backward_refuses_a_tensor_that_a_job_wrote(scheduler, place, write):
    x = torch.ones(4, device=place)
    loss = loss_from(x)
    await write(scheduler, x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@places
async def test_a_read_leaves_the_version_alone(scheduler, place):
    x = torch.ones(4, device=place)
    await scheduler.compile(twice)
    loss = loss_from(x)
    await scheduler.submit(twice, x, out(4, "float32"), 4, threads=4)
    await scheduler.submit(lambda x: None, read(x))
    loss.backward()


async def test_a_later_jobs_write_fails_no_earlier_reader(scheduler):
    n = 100_000
    x = torch.ones(n)
    reader = scheduler.submit(twice, x, out(n, "float32"), n, threads=n)
    await scheduler.submit(inc, x[:4], 4, threads=4)
    assert np.all(await reader == 2)


@places
async def test_an_inference_tensor_has_no_version_to_raise(scheduler, place):
    with torch.inference_mode():
        x = torch.ones(4, device=place)
    await by_a_kernel(scheduler, x)
    assert x.tolist() == [1, 2, 1, 1]
