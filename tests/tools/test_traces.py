"""Timelines, and the names that a profiler sees."""

import asyncio
import itertools
import json
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

import aiogpu
from aiogpu import out
from support import inc, twice


def spans_of(document):
    lanes = {each["tid"]: each["args"]["name"] for each in document["traceEvents"] if each["name"] == "thread_name"}
    return [each | {"lane": lanes[each["tid"]]} for each in document["traceEvents"] if each["ph"] == "X"]


async def test_jobs_and_copies_lie_on_their_streams(scheduler, tmp_path):
    x, name = np.ones(1 << 19, "float32"), 'a "name"\n\ud800'
    with scheduler.trace(tmp_path / "trace.json"):
        await (job := scheduler.submit(twice, x, out(x.size, "float32"), x.size, threads=x.size, name=name))
        await asyncio.gather(scheduler.submit(lambda: 1 / 0, name="broken"), return_exceptions=True)
    spans = spans_of(json.loads((tmp_path / "trace.json").read_text()))
    kernel, broken = (each for each in spans if each["cat"] == "job")
    upload, download = (each for each in spans if "transfer" in each["lane"])
    assert (kernel["name"], kernel["lane"], broken["args"]["failed"]) == (name, job.stream.name, True)
    assert kernel["dur"] == pytest.approx(job.elapsed * 1e6, abs=0.01)
    assert 0 <= upload["ts"] < kernel["ts"] < download["ts"]


async def test_every_job_is_counted_once_however_it_left(scheduler):
    data = [scheduler.zeros(4, "float32") for _ in range(200)]
    stacked = aiogpu.function(max_batch=8)(lambda x: x)
    with scheduler.trace() as trace:
        for _ in range(300):
            await scheduler.submit(inc, data[0], 4, threads=4)
        await scheduler.map(inc, aiogpu.each(data), 4, threads=4)
        await scheduler.map(stacked, aiogpu.each(np.ones((20, 1))))
    await scheduler.submit(inc, data[0], 4, threads=4)
    assert sum(span.jobs for span in trace.spans) == 520
    spans = sorted(spans_of(trace.to_chrome()), key=lambda each: (each["tid"], each["ts"]))
    assert all(a["ts"] + a["dur"] <= b["ts"] for a, b in itertools.pairwise(spans) if a["tid"] == b["tid"])


async def test_a_bad_path_is_refused_at_the_start(scheduler, tmp_path):
    with pytest.raises(FileNotFoundError):
        scheduler.trace(tmp_path / "nowhere" / "trace.json").__enter__()


PROFILED = """
import asyncio, contextlib, threading
import numpy as np, nvtx
import aiogpu
from support import inc

opened, seen = threading.local(), set()

@contextlib.contextmanager
def annotate(message, domain):
    with real(message, domain=domain):
        opened.name = message
        yield
        opened.name = None

real, nvtx.annotate = nvtx.annotate, annotate

async def main():
    async with aiogpu.Scheduler() as scheduler:
        data = scheduler.zeros(1, "float32")
        await scheduler.compile(inc)
        kind = type(scheduler.devices[0].small_copy_stream.queue)
        launch, kind.launch = kind.launch, lambda *args: (seen.add(opened.name), launch(*args))
        for name in ["first", *["again"] * 50]:
            await scheduler.submit(inc, data, 1, threads=1, name=name)
        print(*sorted(seen), await scheduler.submit(lambda: opened.name, name="function"))

asyncio.run(main())
"""


def test_under_a_profiler_each_launch_is_inside_a_range_with_its_name():
    pytest.importorskip("nvtx")
    path = os.pathsep.join(map(os.path.abspath, [Path(__file__).parents[1], *sys.path]))
    environment = os.environ | {"NVTX_INJECTION64_PATH": os.devnull, "PYTHONPATH": path}
    result = subprocess.run([sys.executable, "-c", PROFILED], env=environment, capture_output=True, text=True)
    assert result.stdout == "again first function\n", result.stderr
