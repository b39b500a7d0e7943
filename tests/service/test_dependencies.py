"""A failed call fails just those calls that read its output, and that the server took before the failure."""

import gc
import random

import pytest
from front_kit import Caller, front_fixture  # noqa: F401

from aiogpu.base.ranges import FAN_IN
from aiogpu.protocol import messages as wire
from aiogpu.protocol.bodies import Array, Job
from aiogpu_service.dispatch.dependencies import CallNode
from aiogpu_service.dispatch.parts import Part, WriteLog
from aiogpu_service.dispatch.traffic import RoutingNode
from support import row_patterns

ROWS = 4


@pytest.fixture(params=[FAN_IN, 2], ids=["direct", "joined"])
def _fan_in(request, monkeypatch):
    monkeypatch.setattr("aiogpu.base.ranges.FAN_IN", request.param)


def hold(front):
    """Keeps all later calls in the front until it settles."""
    front.job(), front.ask(wire.Barrier(0))


def submit(front, name, *uses):
    """Each use is an id, an access, and a range of elements or None."""
    args = [
        Array(data=data, access=access, **{} if span is None else {"start": span.start, "shape": (len(span),)})
        for data, access, span in uses
    ]
    return front.ask(wire.Submit(0, Job(uses=tuple(args), function="any", name=name)))


async def rows(front, count=ROWS):
    data = front.ask(wire.Store(0, Array("int64", (count,)))).request.data
    await front.settle()
    return data


async def test_a_later_failure_does_not_hide_an_earlier_one(front):
    await front.join("a")
    data = await front.upload(0)
    front.job(), front.ask(wire.Barrier(0))
    writer, reader = front.job(writes=[data]), front.job([data])
    front.supervisor.pending.cancel(writer.call)
    front.job()
    assert front.job(writes=[data], device=7).outcome == "ArgumentError"
    await front.settle()
    assert reader.outcome == "DependencyError"


async def test_a_job_behind_a_store_that_never_ran_does_not_get_the_old_value(front):
    await front.join("a")
    data = await front.upload(-1)
    front.job(), front.ask(wire.Barrier(0))
    store, reader = front.store(-2, data), front.job([data])
    front.supervisor.pending.cancel(store.call)
    later = front.job([data])
    await front.settle()
    assert (reader.outcome, later.outcome) == ("DependencyError", [-1])


async def test_a_store_that_never_ran_does_not_make_up_for_a_failed_job(front):
    await front.join("a")
    data = await front.upload(0)
    front.job(), front.ask(wire.Barrier(0))
    writer = front.job(writes=[data])
    front.supervisor.pending.cancel(front.store(-1, data).call)
    reader = front.job([data])
    front.supervisor.pending.cancel(writer.call)
    await front.settle()
    assert reader.outcome == "DependencyError"


@pytest.mark.parametrize("span", [None, range(1, 2), range(ROWS)])
async def test_a_job_that_overwrites_a_failed_output_runs_and_so_do_its_readers(front, span):
    await front.join(*"ab")
    data = await rows(front)
    hold(front)
    failing, before = submit(front, "first", (data, "write", None)), submit(front, "before", (data, "read", span))
    writer, after = submit(front, "again", (data, "write", span)), submit(front, "after", (data, "read", span))
    front.supervisor.pending.cancel(failing.call)
    await front.settle()
    assert [each.outcome for each in (before, writer, after)] == ["DependencyError", [], []]


async def test_each_store_makes_up_for_a_failed_job(front):
    await front.join("a")
    data = await front.upload(0)
    hold(front)
    failing, _, reader, _ = front.job(writes=[data]), front.store(-1, data), front.job([data]), front.store(-2, data)
    front.supervisor.pending.cancel(failing.call)
    await front.settle()
    assert reader.outcome == [-1]


async def test_the_error_names_the_first_failure_of_a_chain(front):
    await front.join("a")
    data = await rows(front)
    hold(front)
    first, *later = [submit(front, f"step {number}", (data, "rw", None)) for number in range(5000)]
    front.supervisor.pending.fail(first.call, ValueError("on purpose"))
    await front.settle()
    errors = {(each.outcome, each.replies[0].error) for each in later}
    assert errors == {("DependencyError", "this job needed the output of step 0, which failed: on purpose")}


@pytest.mark.parametrize("is_view", [False, True])
async def test_a_cancelled_write_does_not_join_what_it_was_to_write(front, is_view):
    await front.join("a")
    data, other = await rows(front), await rows(front)
    first, second = ((data, range(1)), (data, range(1, 2))) if is_view else ((data, None), (other, None))
    hold(front)
    failing = submit(front, "failing", (first[0], "write", first[1]))
    front.supervisor.pending.cancel(submit(front, "both", (data, "write", None), (other, "write", None)).call)
    reader = submit(front, "reader", (second[0], "read", second[1]))
    front.supervisor.pending.cancel(failing.call)
    await front.settle()
    assert reader.outcome == []


@pytest.mark.usefixtures("_fan_in")
@pytest.mark.parametrize("seed", range(20))
async def test_a_call_depends_on_the_last_unanswered_writers_whatever_has_failed_between(front, seed):
    await front.join("a")
    draw, data, pending = random.Random(seed), await rows(front), front.supervisor.pending
    hold(front)
    writers = []
    for _ in range(100):
        span, probed = (draw.choice([None, range(*sorted(draw.sample(range(ROWS + 1), 2)))]) for _ in range(2))
        writers.append((submit(front, "writer", (data, "write", span)).call, span or range(ROWS)))
        while writers and draw.random() < 0.48:
            pending.cancel(writers.pop(draw.randrange(len(writers)))[0])
        last = {row: call.request.call for call, written in writers for row in written}
        reader = submit(front, "reader", (data, "read", probed))
        assert {*reader.request.needs} == {last[row] for row in probed or range(ROWS) if row in last}


async def test_a_reader_of_a_call_that_is_bound_to_fail_fails_at_once_and_the_stream_recovers(front):
    await front.join("a")
    data = await front.upload(0)
    hold(front)
    failing, queued = front.job(writes=[data]), front.job(writes=[data])
    front.supervisor.pending.cancel(failing.call)
    assert (queued.replies, front.job(writes=[data]).outcome) == ([], "DependencyError")
    await front.settle()
    later = front.job([data])
    await front.settle()
    assert (queued.outcome, later.outcome) == ("DependencyError", [0])


async def test_a_job_of_a_batch_fails_with_an_earlier_one_that_the_router_refuses(front):
    await front.join("a")
    uses, callers = (Array(data=await front.upload(0), access="rw"),), [Caller(), Caller()]
    front.admission.accept_jobs(callers, [Job(uses, function="any", device=7), Job(uses, function="any")], 0)
    await front.settle()
    assert [each.outcome for each in callers] == ["ArgumentError", "DependencyError"]


async def test_a_fetch_that_the_worker_got_before_the_front_heard_of_the_failure(front):
    await front.join("a")
    data, worker = await front.upload(0), front.slots[0].worker
    failing, fetch = front.job(writes=[data]), front.ask(wire.Fetch(0, data))
    worker.listener.receive([wire.Failed(worker.inbox.popleft().call, "ValueError", "on purpose")], ())
    await front.settle()
    assert (failing.outcome, fetch.outcome) == ("ValueError", "DependencyError")


@pytest.mark.parametrize("fails", [False, True])
async def test_a_steady_stream_keeps_no_answered_call(front, fails):
    await front.join("a")
    data = await rows(front)
    hold(front)
    last = submit(front, "first", (data, "write", None))
    for _ in range(1000):
        last, earlier = submit(front, "next", (data, "write", None)), last
        front.supervisor.pending.settle(earlier.call, wire.Failed(0, "ValueError", "") if fails else wire.Done(0), ())
    await front.settle()
    del earlier
    gc.collect()
    assert sum(type(each) is CallNode for each in gc.get_objects()) < 100


@pytest.mark.usefixtures("_fan_in")
@pytest.mark.parametrize("seed", range(20))
async def test_just_the_calls_that_read_a_failed_output_fail(front, seed):
    await front.join(*"ab")
    draw, ids = random.Random(seed), [await rows(front) for _ in range(4)]
    hold(front)
    writers, callers, producers = {}, [], {}
    for number in range(60):
        spans = [draw.choice([None, range(*sorted(draw.sample(range(ROWS + 1), 2)))]) for _ in range(2)]
        uses = [(draw.choice(ids), draw.choice(["read", "write", "write", "rw"]), span) for span in spans]
        cells = [((data, row), access) for data, access, span in uses for row in span or range(ROWS)]
        callers.append(caller := submit(front, f"step {number}", *uses))
        producers[caller] = {writers[cell] for cell, access in cells if access != "write" and cell in writers}
        writers |= {cell: caller for cell, access in cells if access != "read"}
    failed = set(cancelled := draw.sample(callers, 4))
    for caller in cancelled:
        front.supervisor.pending.cancel(caller.call)
    await front.settle()
    for caller in callers:
        if caller not in cancelled:
            failed |= {caller} if producers[caller] & failed else set()
            assert caller.outcome == ("DependencyError" if caller in failed else [])


@pytest.mark.parametrize("pattern", row_patterns(1))
async def test_a_call_has_few_predecessors_however_many_are_pending(front, pattern, monkeypatch):
    await front.join(*"ab")
    data, order, needs, follow, depend_on = await rows(front, 600), [], [], RoutingNode.follow, CallNode.depend_on
    monkeypatch.setattr(RoutingNode, "follow", lambda *arguments: order.append(follow(*arguments)))
    monkeypatch.setattr(CallNode, "depend_on", lambda node, nodes: needs.extend(nodes) or depend_on(node, nodes))
    hold(front)
    callers = [submit(front, "step", (data, *step)) for step in row_patterns(600)[pattern]]
    assert 600 <= len(order) < 1.2 * FAN_IN * len(callers)
    assert len(needs) < 1.2 * FAN_IN * len(callers)
    await front.settle(turns=10_000)
    assert all(caller.outcome == [] for caller in callers)


async def test_a_call_that_reads_many_rows_twice_and_writes_one_is_answered(front):
    await front.join(*"ab")
    data = await rows(front, FAN_IN + 1)
    hold(front)
    for row in range(FAN_IN):
        submit(front, "row", (data, "rw", range(row, row + 1)))
    caller = submit(front, "all", *[(data, "read", range(FAN_IN))] * 2, (data, "rw", range(1)))
    await front.settle()
    assert caller.outcome == []


async def test_calls_that_are_held_behind_a_join_outlast_the_loss_of_a_worker(front):
    await front.join(*"ab")
    data = await rows(front, count := 2 * FAN_IN)
    running = submit(front, "running", (data, "read", None))
    hold(front)
    callers = [submit(front, "step", (data, *step)) for step in row_patterns(count)["search, then refill"][:-1]]
    front.supervisor.remove_slot(next(slot for slot in front.slots if slot is not running.call.slot))
    callers.append(submit(front, "later", (data, "rw", None)))
    await front.settle()
    assert all(caller.outcome == [] for caller in callers)


@pytest.mark.parametrize("seed", range(5))
def test_the_log_finds_each_later_write_that_overlaps(seed):
    draw, log, written = random.Random(seed), WriteLog(), []
    log.unanswered[0] = None

    def any_part():
        start = draw.randrange(4000)
        return Part(start, start + draw.choice([0, 1, 2, 7, 8, 9, 100]))

    for _ in range(300):
        written.append((draw.randrange(1, 1000), any_part()))
        log.add(written[-1][0], [written[-1][1]])
        number, part = draw.randrange(1000), any_part()
        assert log.has_overtaken(number, [part]) == any(it > number and part.overlaps(other) for it, other in written)
