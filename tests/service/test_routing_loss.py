"""The front keeps calls in order, and answers each once, whichever workers and nodes are lost."""

import asyncio
import contextlib
import random

import pytest
from front_kit import front_fixture  # noqa: F401

from aiogpu import DataLostError
from aiogpu.protocol import messages as wire


async def test_a_node_with_many_devices_is_one_loss(front):
    await front.join(*"aaaab")
    jobs = [front.job() for _ in range(200)]
    for slot in front.slots[:4]:
        front.supervisor.remove_slot(slot)
    await front.settle()
    assert [job.outcome for job in jobs] == [[]] * 200


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_barrier_parts_jobs_that_have_no_data(front, is_lost):
    await front.join(*"abc")
    before = [front.job() for _ in range(6)]
    barrier, after = front.ask(wire.Barrier(0)), front.job()
    if is_lost:
        front.supervisor.remove_slot(front.slots[0])
    while not all(job.replies for job in before):
        assert (barrier.call.slot, after.call.slot) == (None, None)
        next(slot.worker for slot in front.slots if slot.in_flight).answer()
        await asyncio.sleep(0)
    assert barrier.replies == [wire.Done(0)]  # It needs no worker.
    await front.settle()
    assert after.outcome == []


@pytest.mark.parametrize("nodes", ["abcd", "aaaaaaa"])
async def test_a_job_that_ends_one_worker_after_another_fails(front, nodes):
    await front.join(nodes[0])
    job = front.job()
    for node in nodes[1:]:
        await front.join(node)
        if not job.replies:
            front.supervisor.remove_slot(job.call.slot)
    assert job.outcome == "ClosedError"


async def test_an_earlier_store_does_not_come_back_over_a_later_one(front):
    await front.join("a")
    lost, data = await front.upload(0), await front.upload(0)
    front.job(writes=[lost])
    await front.settle()
    await front.join("b")
    front.store(-1, data), front.store(-2, data), front.job([lost], [data])
    front.supervisor.remove_slot(front.slots[0])
    front.slots[0].worker.answer()
    reader = front.job([data])
    await front.settle()
    assert reader.outcome in ([-2], "DataLostError")


async def test_a_store_that_runs_again_out_of_date_leaves_nothing(front):
    await front.join("a")
    data = await front.upload(0)
    front.store(-1, data), front.job(writes=[data])
    front.slots[0].worker.run()  # Its answer is overtaken.
    front.slots[0].worker.answer()
    await front.join("b")
    front.supervisor.remove_slot(front.slots[0])
    await front.settle()
    front.admission.delete(data)
    await front.settle()
    assert not front.slots[0].worker.data


async def test_stats_of_a_worker_that_has_gone(front):
    await front.join("a")
    stats = front.ask(wire.Stats(0))
    front.supervisor.remove_slot(front.slots[0])
    assert stats.outcome == "ClosedError"


@pytest.mark.parametrize("seed", range(10))
async def test_each_call_is_answered_once_and_in_order_whatever_is_lost(front, seed):
    await front.join(*"abc")
    draw, data, callers = random.Random(seed), [await front.upload(0) for _ in range(4)], []
    for _ in range(1000):
        used, slot = draw.sample(data, draw.randint(0, 3)), draw.choice(front.slots)
        with contextlib.suppress(DataLostError):
            match draw.choices(range(8), (20, 6, 1, 2, 2, 1, 15, 50))[0]:
                case 0:
                    callers.append(front.job(used[:1], used[1:], draw.choice([None, None, 0, 1])))
                case 1:
                    callers.append(front.store(front.supervisor.pending.latest + 1, draw.choice(data)))
                case 2:
                    callers.append(front.ask(draw.choice([wire.Barrier, wire.Stats])(0)))
                case 3 if callers:
                    front.supervisor.pending.cancel(draw.choice(callers[-5:]).call)
                case 4:
                    front.supervisor.remove_slot(slot)
                    await front.join(draw.choice("abc"))
                case 5 if slot.worker is not None:
                    slot.lose(slot.worker)
                case 6:
                    await asyncio.sleep(0)
                case 7 if slot.worker is not None:
                    slot.worker.answer()
    await front.settle()
    values = dict.fromkeys(data, 0)
    for caller in callers:
        request, outcome = caller.request, caller.outcome
        if type(request) is wire.Store and outcome is None:
            values[request.data] = request.call
        elif type(outcome) is list:
            assert outcome == [values[each.data] for each in request.job.args]
            values |= {each.data: request.call for each in request.job.args if each.access == "rw"}
    assert not front.supervisor._router._traffic
