"""PyTorch's modes and gradients in a function's job."""

import asyncio
import contextlib

import numpy as np
import pytest

import aiogpu
from aiogpu import ArgumentError, each, read
from support import ON_GPU

torch = pytest.importorskip("torch")

PLACE = "cuda" if ON_GPU else "cpu"
MODES = {
    "default": contextlib.nullcontext,
    "no_grad": torch.no_grad,
    "inference": torch.inference_mode,
    "autocast": lambda: torch.autocast(PLACE, torch.bfloat16),
}

on_both = pytest.mark.parametrize("device", [0, "host"])
in_any_mode = pytest.mark.parametrize("mode", MODES.values(), ids=MODES)


def modes(*_):
    y = torch.nn.functional.linear(torch.ones(1, 2, device=PLACE), torch.ones(2, 2, device=PLACE).requires_grad_())
    return y.requires_grad, y.is_inference(), y.dtype


@on_both
async def test_each_job_has_the_modes_of_its_own_submit(scheduler, device):
    jobs, expected = [], []
    for mode in (*MODES.values(), *reversed(MODES.values())):
        with mode():
            jobs.append(scheduler.submit(modes, device=device))
            expected.append(modes())
    assert await asyncio.gather(*jobs) == expected
    assert len(set(expected)) == len(MODES)


@in_any_mode
async def test_imap_and_flows_have_the_modes_of_their_call(scheduler, mode):
    async with scheduler.flow(deferred=True) as flow:
        with mode():
            expected, results, task = modes(), scheduler.imap(modes, each(range(2))), flow.submit(modes)
        assert await task == expected
    assert [result async for result in results] == [expected] * 2


async def test_calls_in_different_modes_are_not_batched_together(scheduler):
    function = aiogpu.function(max_batch=8)(lambda x: np.full(len(x), torch.is_grad_enabled()))
    jobs = []
    for grad in (True, False, True, False):
        with torch.set_grad_enabled(grad):
            jobs.append(scheduler.submit(function, np.ones(1)))
    assert [bool(each[0]) for each in await asyncio.gather(*jobs)] == [True, False, True, False]


async def test_setup_does_not_take_the_modes_of_the_first_call(scheduler):
    function = aiogpu.function(setup=modes)(lambda state: state)
    with torch.inference_mode():
        job = scheduler.submit(function)
    assert await job == modes()


@on_both
@pytest.mark.parametrize("place", dict.fromkeys(["cpu", PLACE]))
@pytest.mark.parametrize("n", [3, 100_000])
@pytest.mark.filterwarnings("ignore:The AccumulateGrad node")  # Its uses are on several streams.
async def test_gradients_reach_the_caller(scheduler, device, place, n):
    w = torch.full((n,), 2.0, device=place, requires_grad=True)
    square = await scheduler.submit(lambda t: (t * t).sum(), w, device=device)
    triple = await scheduler.submit(lambda t: (3 * t).sum(), read(w + 1), device=device)
    contained = await scheduler.submit(lambda batch: batch["w"].sum(), {"w": w}, device=device)
    (square.cpu() + triple.cpu() + contained.cpu()).backward()
    assert w.grad.tolist() == [8] * n


async def test_a_function_may_ask_for_the_gradient_of_its_argument(scheduler):
    def saliency(x):
        (3 * x).sum().backward()
        return x.grad.tolist()

    assert await scheduler.submit(saliency, torch.ones(2, requires_grad=True)) == [3, 3]


@on_both
async def test_a_write_whose_gradient_would_be_lost_is_refused(scheduler, device):
    def scale(y):
        y.copy_(2 * torch.ones(3, device=y.device, requires_grad=True))

    with pytest.raises(ArgumentError, match="gradient"):
        await scheduler.submit(scale, torch.zeros(3), device=device)
    with torch.no_grad():
        job = scheduler.submit(scale, y := torch.zeros(3), device=device)
    await job
    assert y.tolist() == [2, 2, 2]


@on_both
async def test_autograd_sees_the_write_of_a_function(scheduler, device):
    w, a = torch.ones(1, requires_grad=True), torch.ones(1)
    loss = (w * a).sum()
    await scheduler.submit(lambda t: t.add_(1), a, device=device)
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


@pytest.mark.parametrize("option", ["max_batch", "preprocess", "postprocess", "keep"])
@pytest.mark.parametrize("is_result", [False, True])
async def test_an_option_that_would_lose_a_gradient_refuses_it(scheduler, option, is_result):
    options = {"max_batch": {option: 2}, "keep": {}}.get(option, {option: lambda x: x})
    function, x = aiogpu.function(**options)(lambda x: 2 * x), torch.ones(1, requires_grad=True)

    def submit():
        return scheduler.submit(function, scheduler.submit(lambda: x) if is_result else x, keep=option == "keep")

    with pytest.raises(ArgumentError, match=f"has {option}.* gradient"):
        await submit()
    with torch.no_grad():
        job = submit()
    assert (await (await job).get() if option == "keep" else await job).tolist() == [2]
