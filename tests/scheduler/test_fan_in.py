"""Many pending jobs on the rows of one array, with many on the whole of it."""

import asyncio
import random

import numpy as np
import pytest
from scheduler_kit import a_moment, add_one, double, fail, gate, soon, warm

from aiogpu import BusyError, DependencyError, each, out
from aiogpu.base.ordering import READ, READ_WRITE, WRITE
from aiogpu.base.ranges import FAN_IN, Ranges
from aiogpu.engine.task import Task
from costs import SHORT, fix_cost
from support import held, row_patterns, twice

ROWS = 3 * FAN_IN


class Node:
    """One that is given `members` is a join, which ends when they have."""

    failures, has_failed_input = None, False

    def __init__(self, members=None, needs_output=False):
        self.is_join, self.has_run, self.edges = members is not None, False, []
        for member in members or ():
            self.follow(member, needs_output)

    @property
    def ended(self):
        return all(earlier.ended for earlier, _ in self.edges) if self.is_join else self.has_run

    def follow(self, earlier, needs_output):
        self.edges.append((earlier, needs_output))

    def predecessors(self, *, only_needed=False):
        direct = [earlier for earlier, needs_output in self.edges if needs_output or not only_needed]
        indirect = [it for join in direct if join.is_join for it in join.predecessors(only_needed=only_needed)]
        return {it for it in direct + indirect if not it.is_join and not it.ended}


@pytest.mark.parametrize("fan_in", [2, 5])
def test_joins_order_what_a_history_for_each_byte_would(fan_in, monkeypatch):
    monkeypatch.setattr("aiogpu.base.ranges.FAN_IN", fan_in)
    monkeypatch.setattr("aiogpu.base.ranges._FEW_SEGMENTS", 0)
    choose, ranges, nodes = random.Random(fan_in), Ranges(48, add_join=Node), []
    writers, readers, joined = [None] * 48, [[] for _ in range(48)], 0
    for _ in range(3000):
        node, expected, needed, before = Node(), set(), set(), [*writers]
        for _ in range(choose.choice([1, 1, 2, 3])):
            start, stop = sorted(choose.choices(range(49), k=2))
            mode = choose.choice([READ, READ, WRITE, READ_WRITE])
            stop = min(stop, start + 2) if choose.random() < (0.3 if mode == READ else 0.95) else stop
            for byte in range(start, stop):
                expected |= {writers[byte], *(() if mode == READ else readers[byte])}
                needed |= {before[byte]} if mode & READ and writers[byte] is not node else set()
                writers[byte], readers[byte] = (writers[byte], [*readers[byte], node]) if mode == READ else (node, [])
            ranges.record(node, mode, start, stop)
        assert node.predecessors() == {it for it in expected if it and it is not node and not it.ended}
        assert {it for it in needed if it and not it.ended} <= node.predecessors(only_needed=True) <= {*before}
        joined += any(earlier.is_join for earlier, _ in node.edges)
        nodes.append(node)
        while len(nodes) > choose.randrange(20, 80):
            nodes.pop(0).has_run = True
    assert joined > 300


@pytest.mark.client
@pytest.mark.parametrize("pattern", row_patterns(1))
async def test_a_job_has_few_predecessors_however_many_are_pending(scheduler, pattern, monkeypatch):
    rows, edges, follow = 600, [], Task.follow
    monkeypatch.setattr(Task, "follow", lambda *arguments: edges.append(follow(*arguments)))
    data, values, jobs, expected = scheduler.zeros(rows, "float32"), np.zeros(rows), [], []
    for access, span in row_patterns(rows)[pattern]:
        view = data[span.start : span.stop]
        jobs.append(double(scheduler, view) if access == "read" else add_one(scheduler, view))
        values[span] += access != "read"
        expected.append(2 * values[span] if access == "read" else None)
    for result, wanted in zip(await asyncio.gather(*jobs), expected, strict=True):
        assert np.array_equal(result, wanted)
    assert rows <= len(edges) < 1.2 * FAN_IN * len(jobs)


@pytest.mark.client
@pytest.mark.parametrize("seed", range(3))
async def test_a_cancel_fails_just_the_earlier_readers_of_its_row(scheduler, seed):
    choose, data, opened = random.Random(seed), scheduler.zeros(ROWS, "float32"), gate()
    first = add_one(scheduler, data, after=opened)
    writers = [add_one(scheduler, data[row : row + 1]) for row in range(ROWS)]
    values, readers, failed = np.full(ROWS, 2), {}, set()
    for row in choose.sample(range(ROWS), 4):
        for _ in range(25):
            span = choose.choice([range(ROWS), range(*sorted(choose.sample(range(ROWS + 1), 2)))])
            readers[double(scheduler, data[span.start : span.stop])] = span
        writers[row].cancel()
        values[row] = 1
        failed |= {job for job, span in readers.items() if row in span}
    readers[double(scheduler, data)] = range(ROWS)
    opened.set_result(None)
    await soon(asyncio.gather(first, *writers, *readers, return_exceptions=True))
    for job, span in readers.items():
        if job in failed:
            assert type(job.exception()) is DependencyError
        else:
            assert np.array_equal(job.result(), 2 * values[span])


async def test_an_unseen_failure_of_one_row_fails_later_readers_while_the_others_are_pending(scheduler):
    data, opened = scheduler.zeros(ROWS, "float32"), gate()
    failing = scheduler.submit(fail, data[:1])
    for row in range(1, ROWS):
        add_one(scheduler, data[row : row + 1], after=opened)
    readers = [double(scheduler, data)]
    await failing.settled()
    readers.append(double(scheduler, data))
    failing.exception()
    after_it_was_seen = double(scheduler, data)
    opened.set_result(None)
    assert (await after_it_was_seen).tolist() == [0] + [2] * (ROWS - 1)
    assert [type(job.exception()) for job in readers] == [DependencyError] * 2


@pytest.mark.client
async def test_an_array_is_freed_only_after_a_reader_that_outlasts_its_writers(scheduler):
    data, opened = scheduler.zeros(ROWS, "float32"), gate()
    writers = [add_one(scheduler, data[row : row + 1]) for row in range(ROWS)]
    reader = double(scheduler, data, after=opened)
    await asyncio.gather(*writers)
    await a_moment()
    data.free()
    await add_one(scheduler, await scheduler.upload(np.full(ROWS, 7, np.float32)))
    opened.set_result(None)
    assert (await reader == 2).all()


async def test_only_the_readers_of_a_held_row_wait_for_it(scheduler):
    await warm(scheduler)
    data = scheduler.zeros(ROWS, "float32")
    async with held(scheduler, data[:1]):
        for row in range(1, ROWS):
            add_one(scheduler, data[row : row + 1])
        whole, rest = double(scheduler, data), double(scheduler, data[1:])
        assert (await soon(rest) == 2).all()
        assert not whole.done()
    assert (await whole == 2).all()


@pytest.mark.parametrize("priority", [0, 3], ids=["through a join", "directly"])
async def test_a_reader_raises_the_priority_of_all_the_writers(scheduler, priority):
    data, opened = scheduler.zeros(ROWS, "float32"), gate()
    writers = [add_one(scheduler, data[row : row + 1], after=opened, priority=-1) for row in range(ROWS)]
    readers = double(scheduler, data, priority=-1), double(scheduler, data, priority=priority)
    assert {job.task.priority for job in writers} == {priority}
    opened.set_result(None)
    assert (np.array(await asyncio.gather(*readers)) == 2).all()


async def test_a_map_that_follows_the_last_writer_at_once_is_launched_once(scheduler):
    await fix_cost(scheduler, SHORT, twice)
    data = scheduler.zeros(ROWS, "float32")
    writers = [add_one(scheduler, data[row : row + 1]) for row in range(ROWS)]
    reader = double(scheduler, data)
    for writer in writers:
        await writer
    results = await scheduler.map(twice, each([data] * 8), out(ROWS, "float32"), ROWS, threads=ROWS)
    assert (np.array([*results, await reader]) == 2).all()


@pytest.mark.client
@pytest.mark.parametrize("is_warm", [False, True])
async def test_an_urgent_reader_follows_the_writers_themselves(scheduler, is_warm):
    data = scheduler.zeros(ROWS, "float32")
    for _ in range(2 * is_warm):
        await double(scheduler, data, priority=1)
    writers = [add_one(scheduler, data[row : row + 1]) for row in range(ROWS)]
    reader = double(scheduler, data, priority=1)
    assert {*reader.task.predecessors} == {job.task for job in writers}
    assert (await reader == 2).all()


@pytest.mark.parametrize("use", ["read", "write", "cancelled write"])
async def test_a_view_that_a_job_returns_is_taken_in_order_beside_joins(scheduler, use):
    data, opened, returned = scheduler.zeros(ROWS, "float32"), gate(), gate()
    rows = [data[row : row + 1] for row in range(ROWS)]
    if use == "read":
        jobs = [add_one(scheduler, row, after=opened) for row in rows]
    else:
        jobs = [double(scheduler, data, after=opened) for _ in rows]
    producer = scheduler.submit(lambda: rows[5], after=returned)
    source, target = (producer, rows[6]) if use == "read" else (data, producer)
    consumer = scheduler.submit(twice, source, target, 1, threads=1)
    jobs.append(double(scheduler, data if use == "read" else rows[100]))
    if use == "cancelled write":
        consumer.cancel()
    returned.set_result(None)
    await producer
    opened.set_result(None)
    await soon(asyncio.gather(*jobs, *[consumer] * (not consumer.cancelled()), add_one(scheduler, data)))
    assert (await data.get())[5:7].tolist() == ([2, 3] if use == "read" else [1, 1])


async def test_an_export_names_the_job_to_await_and_no_join(scheduler):
    data, opened = scheduler.zeros(ROWS, "float32"), gate()
    readers = [double(scheduler, data, after=opened) for _ in range(ROWS)]
    await double(scheduler, data[:1])
    with pytest.raises(BusyError, match="await twice"):
        data.__dlpack__()
    opened.set_result(None)
    await asyncio.gather(*readers)
