"""What a flow raises and writes back when something goes wrong."""

# ruff: noqa: PT012  # It is the end of a whole block that raises.

import asyncio
import contextlib
import gc

import pytest
from flow_kit import N, add_one, botch, both_ways, double, ramp, zeros

from aiogpu import ArgumentError, CompileError, DependencyError, read
from support import held, inc, latch


@pytest.mark.client
@both_ways
async def test_only_what_no_failure_touched_is_written_back(scheduler, deferred):
    arrays = [ramp() for _ in range(4)]
    with pytest.raises(ArgumentError, match=r"0\.5"):
        async with scheduler.flow(deferred=deferred) as flow:
            source, target, downstream, apart = map(flow.data, arrays)
            add_one(flow, source), add_one(flow, target), add_one(flow, apart)
            botch(flow, source, target)
            double(flow, target, downstream)
    assert [array[0] for array in arrays] == [0, 0, 0, 1]
    assert (arrays[2] == ramp()).all()


@pytest.mark.client
@both_ways
async def test_a_late_task_does_not_run_on_a_failed_ones_output(scheduler, deferred):
    async with scheduler.flow(deferred=deferred) as flow:
        x, y, z = (flow.data(ramp()) for _ in range(3))
        botch(flow, x, y)
        with pytest.raises(ArgumentError):
            await flow.fence()
        with pytest.raises(DependencyError, match=r"twice.*0\.5"):
            await double(flow, y, z)
        with pytest.raises(ArgumentError, match=r"0\.5"):
            await z.get()
        add_one(flow, x)
        assert (await x.get() == ramp() + 1).all()
        with pytest.raises(DependencyError):
            await flow.fence()


@pytest.mark.client
@both_ways
async def test_a_block_that_raises_keeps_the_work_before_it(scheduler, deferred):
    xs = zeros()
    with pytest.raises(KeyError):
        async with scheduler.flow(deferred=deferred) as flow:
            task = add_one(flow, flow.data(xs))
            raise KeyError
    assert task.job.done()
    assert (xs == 1).all()


@pytest.mark.client
async def test_the_first_cause_is_raised(scheduler):
    with pytest.raises(ArgumentError, match=r"0\.5"):
        async with scheduler.flow() as flow:
            x, y = flow.data(ramp()), flow.data(zeros())
            botch(flow, x, y)
            flow.submit(inc, x, 0.25, threads=N)
            raise KeyError


async def test_a_function_that_raises(scheduler):
    def spoil(x):
        x[:] = -1
        raise ZeroDivisionError

    xs = ramp()
    with pytest.raises(ZeroDivisionError):
        async with scheduler.flow() as flow:
            flow.submit(spoil, flow.data(xs), device="host")
    assert (xs == ramp()).all()


@pytest.mark.client
@both_ways
@pytest.mark.parametrize("options", [{"threads": -1}, {"threads": N, "device": 99}, {"threads": N, "device": "host"}])
async def test_a_bad_option_fails_its_task(scheduler, deferred, options):
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(zeros())
        for _ in range(2):  # The second time it is an epoch that has come before.
            flow.submit(inc, x, N, **options)
            with pytest.raises((ArgumentError, DependencyError), match=r"threads|device"):
                await flow.fence()


@pytest.mark.client
async def test_a_compile_error_points_at_the_body(scheduler):
    with pytest.raises(CompileError, match=r"(?s)the body[:(]2\b.*undeclared"):
        async with scheduler.flow() as flow:
            flow.parallel_for(N, "float a = x(i);\nundeclared(a);", x=read(flow.data(ramp())))


@pytest.mark.client
@both_ways
async def test_a_nested_flows_failure_can_be_handled(scheduler, deferred):
    outer, inner = zeros(), ramp()
    async with scheduler.flow(deferred=deferred) as flow:
        add_one(flow, flow.data(outer))
        with pytest.raises(ArgumentError):
            async with flow.flow() as child:
                botch(child, child.data(zeros()), child.data(inner))
    assert (outer == 1).all()
    assert (inner == ramp()).all()


@pytest.mark.client
async def test_a_nested_flow_hears_of_a_failure_outside_it(scheduler):
    inner = zeros()
    with pytest.raises(ArgumentError):
        async with scheduler.flow() as flow:
            x = flow.data(ramp())
            with contextlib.suppress(ArgumentError):
                await botch(flow, flow.data(ramp()), x)
            with pytest.raises(DependencyError):
                async with flow.flow() as child:
                    double(child, x, child.data(inner))
    assert not inner.any()


@both_ways
async def test_a_cancelled_flow_waits_for_nothing_and_writes_nothing(scheduler, deferred):
    xs, submitted = zeros(), asyncio.Event()
    await asyncio.gather(scheduler.compile(inc), scheduler.compile(latch))

    async def run(earlier):
        async with scheduler.flow(deferred=deferred) as flow:
            add_one(flow, flow.data(xs), after=earlier)
            submitted.set()

    async with held(scheduler) as job:
        running = asyncio.create_task(run(job))
        await submitted.wait()
        running.cancel()
        with pytest.raises(asyncio.CancelledError):
            await running
    await scheduler.barrier()
    assert not xs.any()


@pytest.mark.client
@both_ways
async def test_a_get_that_was_cancelled_logs_no_error(scheduler, deferred, caplog):
    async def run():
        async with scheduler.flow(deferred=deferred) as flow:
            add_one(flow, x := flow.data(shape=N, dtype="float32"), after=earlier)
            asyncio.create_task(x.get()).cancel()
            await asyncio.sleep(0)
            earlier.cancel()

    earlier = asyncio.get_running_loop().create_future()
    with pytest.raises(DependencyError):
        await run()
    await scheduler.barrier()
    gc.collect()
    assert "never retrieved" not in caplog.text
