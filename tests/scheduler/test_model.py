"""Random programs give the results of running their steps one at a time in NumPy.

Set MODEL_EXAMPLES for a longer hunt.
"""

import asyncio
import contextlib
import os
import re
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis import strategies as st
from scheduler_kit import eventually, fail, soon

from aiogpu import ArgumentError, Data, DependencyError, Graph, Job, Kernel, Scheduler, each, out, read, write
from aiogpu.engine.job import peek
from support import DEVICE, INDEX

SMALL, LARGE = 16, 70_000
DATA = 4  # of each size
TIGHT = 700_000  # bytes: two large arrays and a little

mix = Kernel(f"""
__global__ void mix(const unsigned* x, unsigned* y, unsigned keep, unsigned c, int n) {{
    {INDEX} if (i < n) y[i] = (keep ? keep * y[i] : 0) + x[i] + c;
}}""")


def mix_arrays(x, y, keep, c, n):
    y[:n] = keep * y[:n] + x[:n] + c


class View(NamedTuple):
    """Of the one host array."""

    size: int
    start: int
    step: int

    def of(self, base):
        return base[self.start :: abs(self.step)][: self.size][:: 1 if self.step > 0 else -1]


class Held(NamedTuple):
    """One of the `Data`."""

    size: int
    number: int


class Row(NamedTuple):
    """A view of one of the large `Data`."""

    size: int
    start: int

    def of(self, whole):
        return whole.reshape(-1)[self.start : self.start + self.size]


def steps_of(size):
    view = st.builds(View, st.just(size), st.sampled_from([0, 1, 8, LARGE, 2 * LARGE]), st.sampled_from([1, 1, 2, -1]))
    whole = st.builds(Held, st.just(size), st.integers(0, DATA - 1))
    row = st.builds(Row, st.just(size), st.sampled_from([0, 8, SMALL, 2 * SMALL] if size == SMALL else [0]))
    data, priority = whole | row, st.sampled_from([0, 0, 0, -1, 1, 2])
    job = st.fixed_dictionaries(
        {
            "do": st.just("job"),
            "kind": st.sampled_from(["kernel", "kernel", "kernel", "function", "host"]),
            "source": data | view,
            "target": data | view,
            "mode": st.sampled_from(["rw", "rw", "rw", "write", "out"]),
            "device": st.sampled_from([None, None, 0, 1]),
            "priority": priority,
            "after": st.sampled_from([0, 0, 0, 0, 1, 3]),
            "keep": st.booleans(),
            "takes": st.sampled_from([0, 0, 1, 1, 2]),
            "fails": st.sampled_from([False] * 9 + [True]),
        }
    )
    copy = st.fixed_dictionaries({"do": st.sampled_from(["get", "get_into", "set"]), "data": data, "view": view})
    fan = st.fixed_dictionaries({"do": st.sampled_from(["fan", "map"]), "source": whole, "priority": priority})
    replay = st.fixed_dictionaries(
        {"do": st.just("replay"), "source": data, "target": data, "mode": st.sampled_from(["rw", "write"])}
    )
    return st.sampled_from([job] * 6 + [copy, copy, fan, replay]).flatmap(lambda chosen: chosen)


control = st.fixed_dictionaries(
    {
        "do": st.sampled_from(["turn", "turn", "settle", "wait", "wait", "cancel", "cancel", "barrier"]),
        "back": st.integers(1, 4),
    }
)
programs = st.lists(steps_of(SMALL) | steps_of(LARGE) | control, min_size=15, max_size=40)


@dataclass(eq=False)
class Entry:
    """A step that was submitted, and what it does to the model."""

    future: Any
    effect: Any
    reads: list
    writes: list
    after: Any = None
    error: Any = None  # that it is meant to fail with
    was_running: bool = False  # when it was cancelled
    needs: list = field(
        default_factory=list, repr=False
    )  # jobs whose output it takes, and which were pending or had failed unseen
    suspects: list = field(default_factory=list, repr=False)  # all the steps that were so
    name: str = ""
    was_awaited: bool = False
    has_told: bool = False
    told: dict = field(default_factory=dict, repr=False)  # `Run.told`, when it was submitted
    producer: Any = None  # the job that it takes as its source
    size: int = 0  # of its result
    result: Any = None  # in the model

    @property
    def failure(self):
        if self.future.cancelled():  # If it had started, only its await has ended.
            return self.future.task.error if isinstance(self.future.task.error, self.error or ()) else None
        return peek(self.future) if self.future.done() else None

    @property
    def may_yet_fail(self):
        return self.error and self.future.task.error is None if self.future.cancelled() else not self.future.done()

    @property
    def origin(self):
        """The name of the job that its failure began with."""
        is_passed_on = isinstance(self.failure, DependencyError)
        return re.search(r"output of (.*?),", str(self.failure))[1] if is_passed_on else self.name

    @property
    def is_seen(self):
        return self.failure is not None and (self.was_awaited or not isinstance(self.future, Job))

    @property
    def ran(self):
        return self.was_running if self.future.cancelled() else self.future.exception() is None


class Run:
    def __init__(self, scheduler):
        self.scheduler = scheduler
        self.base = np.arange(4 * LARGE, dtype=np.uint32)
        self.model_base = self.base.copy()
        self.data, self.model_data, self.entries, self.jobs = {}, {}, [], []
        self.told = {}  # for each origin, the count of entries when one of its errors was last seen

    async def fill(self):
        for place in (Held(size, number) for size in (SMALL, LARGE) for number in range(DATA)):
            values = self.model_data[place] = np.arange(place.size, dtype=np.uint32) * place.number
            zeros = not place.number
            self.data[place] = (
                self.scheduler.zeros(place.size, "uint32") if zeros else await self.scheduler.upload(values)
            )

    def real(self, place):
        if type(place) is Row:
            return place.of(self.data[Held(LARGE, 1)])
        return place.of(self.base) if type(place) is View else self.data[place]

    def model(self, place):
        if type(place) is Row:
            return place.of(self.model_data[Held(LARGE, 1)])
        return place.of(self.model_base) if type(place) is View else self.model_data[place]

    def overlap(self, ones, others):
        return any(np.shares_memory(self.model(one), self.model(other)) for one in ones for other in others)

    def open_entries(self):
        """Those that can fail a new step. To see a `DependencyError` is to see all failures of the same origin.

        A later step that names a failed job, in `after=` or as an argument, fails anew.
        """
        for seen in self.entries:
            if seen.is_seen and isinstance(seen.failure, DependencyError) and not seen.has_told:
                self.told[seen.origin], seen.has_told = len(self.entries), True
        return [
            each
            for number, each in enumerate(self.entries)
            if each.may_yet_fail or (each.failure and not each.is_seen and number >= self.told.get(each.origin, 0))
        ]

    def add(self, entry):
        entry.suspects, entry.told = self.open_entries(), dict(self.told)
        for place in entry.reads:
            writer = next((each for each in reversed(self.entries) if self.overlap(each.writes, [place])), None)
            if writer in entry.suspects and isinstance(writer.future, Job):
                entry.needs.append(writer)
        self.entries.append(entry)
        if isinstance(entry.future, Job):
            self.jobs.append(entry)

    def was_told(self, entry, needed):
        """Whether `needed` failed for a cause that had been seen since its submission, and before that of `entry`."""
        return needed.failure and self.entries.index(needed) < entry.told.get(needed.origin, 0)

    def recent(self, back):
        return self.jobs[-back] if 0 < back <= len(self.jobs) else None

    async def job(self, kind, source, target, mode, device=None, priority=0, after=0, fails=False, keep=False, takes=0):
        if mode != "out" and self.overlap([source], [target]):  # Other overlaps within one job may be refused.
            source = target
        size, c, earlier = source.size, len(self.entries) + 1, self.recent(after)
        numbers = (3, c, size) if mode == "rw" else (0, c, size - 3)
        x, y = self.real(source), self.real(target)
        producers = [each for each in self.jobs if each.size == size]
        if producer := producers[-takes] if 0 < takes <= len(producers) else None:
            x = producer.future
        y = {"rw": y, "write": write(y), "out": out(size, "uint32")}[mode]
        options = {
            "device": "host" if kind == "host" else device and len(self.scheduler.devices) - 1,
            "priority": priority,
            "name": f"step {c}",
            "keep": keep,
        }
        options["after"] = earlier and earlier.future
        if kind == "kernel":
            job = self.scheduler.submit(mix, x, y, *numbers[:2], 0.5 if fails else numbers[2], threads=size, **options)
        else:
            job = self.scheduler.submit(fail if fails else mix_arrays, read(x), y, *numbers, **options)

        def effect():
            written = np.zeros(size, np.uint32) if mode == "out" else self.model(target)
            mix_arrays(producer.result if producer else self.model(source), written, *numbers)
            return written if mode == "out" else None

        error = (ArgumentError if kind == "kernel" else ValueError) if fails else None
        reads = [source] * (not producer) + [target] * (mode == "rw")
        entry = Entry(job, effect, reads, [] if mode == "out" else [target], earlier, error, name=options["name"])
        entry.producer, entry.size = producer, size if mode == "out" else 0
        self.add(entry)

    async def replay(self, source, target, mode):
        source, size, graph = target if self.overlap([source], [target]) else source, source.size, Graph()
        numbers, name = (3, 5, size) if mode == "rw" else (0, 5, size - 3), f"step {len(self.entries) + 1}"
        x, y = self.real(source), self.real(target)
        graph.add(mix, x, y if mode == "rw" else write(y), *numbers, threads=size)

        def effect():
            mix_arrays(self.model(source), self.model(target), *numbers)

        reads = [source] + [target] * (mode == "rw")
        self.add(Entry(self.scheduler.replay(graph, name=name), effect, reads, [target], name=name))

    def others(self, source):
        return [place for place in self.data if place.size == source.size and place != source]

    async def fan(self, source, priority):
        for target in self.others(source):
            await self.job("kernel", source, target, "rw", priority=priority)

    async def map(self, source, priority):
        targets, size = self.others(source), source.size
        arguments = self.real(source), each([self.real(target) for target in targets]), 3, 7, size
        suspects = self.open_entries()
        outcomes = await self.scheduler.map(mix, *arguments, threads=size, priority=priority, return_exceptions=True)
        for target, outcome in zip(targets, outcomes, strict=True):
            future = asyncio.Future()
            future.set_result(None) if outcome is None else future.set_exception(outcome)

            def effect(target=target):
                mix_arrays(self.model(source), self.model(target), 3, 7, size)

            self.entries.append(Entry(future, effect, [source, target], [target], suspects=suspects))

    async def get(self, data, view):
        self.add(Entry(asyncio.create_task(self.real(data).get()), self.model(data).copy, [data], []))

    async def get_into(self, data, view):
        self.copy(self.real(data).get(out=self.real(view)), data, view)

    async def set(self, data, view):
        self.copy(self.real(data).set(self.real(view)), view, data)

    def copy(self, call, source, target):
        def effect():
            self.model(target)[:] = self.model(source)

        self.add(Entry(asyncio.create_task(call), effect, [source], [target]))

    async def turn(self, back):
        for _ in range(back**2):
            await asyncio.sleep(0)

    async def settle(self, back):
        """It lets a job fail with no one to see it."""
        if entry := self.recent(back):
            await entry.future.settled()

    async def wait(self, back):
        if (entry := self.recent(back)) and not entry.future.cancelled():
            entry.was_awaited, entry.has_told = True, False
            with contextlib.suppress(Exception):  # `check` judges it.
                await entry.future

    async def cancel(self, back):
        if (entry := self.recent(back)) and not entry.future.done():
            entry.was_running = entry.future.state == "running" and entry.error is None
            entry.future.cancel()

    async def barrier(self, back):
        self.scheduler.barrier()

    async def check(self):
        await self.scheduler.barrier()
        await asyncio.gather(*(entry.future for entry in self.entries), return_exceptions=True)
        lost = []
        for number, entry in enumerate(self.entries):
            future, said = entry.future, f"entry {number}: {entry}"
            if entry.ran:
                assert entry.error is None, said
                assert all(needed.ran or self.was_told(entry, needed) for needed in entry.needs), said
                assert not entry.producer or entry.producer.ran, said
                lost = [it for it in lost if not any(type(it) is type(new) and it == new for new in entry.writes)]
                entry.result = expected = entry.effect()
                if expected is not None and not future.cancelled():
                    result = future.result()
                    assert np.array_equal(await result.get() if type(result) is Data else result, expected), said
                continue
            if not future.cancelled() and not isinstance(future.exception(), entry.error or ()):
                if not isinstance(future.exception(), DependencyError):
                    raise future.exception()
                is_explained = self.overlap(lost, entry.reads) and not all(each.ran for each in entry.suspects)
                if entry.producer and (entry.producer.future.cancelled() or not entry.producer.ran):
                    is_explained = True
                assert is_explained or (entry.after and not entry.after.ran), said
            lost += entry.writes
        assert np.array_equal(self.base, self.model_base)
        for place, data in self.data.items():
            for entry in self.entries:  # The failure of a cancelled job, or one that it passes on, shows only here.
                if entry.future.cancelled() and self.overlap(entry.writes, [place]):
                    with contextlib.suppress(DependencyError):
                        await data.get()
            assert np.array_equal(await data.get(), self.model(place)), place


async def play(scheduler, program):
    run = Run(scheduler)
    await run.fill()
    for step in program:
        await getattr(run, step["do"])(**{name: value for name, value in step.items() if name != "do"})
    await run.check()
    for data in run.data.values():
        data.free()
    await eventually(lambda: not scheduler.stats()["jobs"]["pending"])


@pytest.mark.parametrize("memory_limit", [None, TIGHT])
@pytest.mark.parametrize(("devices", "batching"), [(2, True), (2, False), (1, True)])
def test_random_programs_equal_a_serial_model(devices, batching, memory_limit):
    # The examples share a scheduler, because a kernel is only batched once it has been measured.
    scheduler = Scheduler([DEVICE] * devices, batching=batching, memory_limit=memory_limit)

    @settings(
        max_examples=int(os.environ.get("MODEL_EXAMPLES", "25")),
        database=None,
        phases=[Phase.generate],  # Timing differs between runs, which defeats shrinking.
        suppress_health_check=list(HealthCheck),
    )
    @given(programs)
    def agrees(program):
        runner.run(soon(play(scheduler, program)))

    with asyncio.Runner() as runner:
        runner.run(scheduler.start())
        try:
            agrees()
            evictions = sum(device["evictions"] for device in scheduler.stats()["devices"])
            assert bool(evictions) == (memory_limit is not None)
        finally:
            runner.run(soon(scheduler.aclose()))
