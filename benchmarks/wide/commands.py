"""A whole process, from its start: `aiogpu run` beside a CuPy script."""

import os
import subprocess
import sys
import tempfile
from collections.abc import AsyncIterator
from pathlib import Path

import numpy as np

from aiogpu import Scheduler
from benchmarks.harness import Result, expect, latency
from benchmarks.kernels import SOURCE
from benchmarks.wide.cases import LARGE, SMALL, in_bytes, numbers

_SCRIPT = Path(__file__).with_name("cupy_script.py")


async def commands(_: Scheduler) -> AsyncIterator[Result]:
    """Each is one run, since it takes seconds."""
    with tempfile.TemporaryDirectory() as root:
        Path(root, "kernels.cu").write_text(SOURCE)
        environment = os.environ | {"AIOGPU_CACHE_DIR": f"{root}/ours", "CUPY_CACHE_DIR": f"{root}/theirs"}

        async def run(*words: object) -> float:
            command = [sys.executable, *map(str, words)]
            return (
                await latency(
                    lambda: subprocess.run(command, cwd=root, env=environment, check=True, capture_output=True), 1
                )()
                / 1e6
            )

        for number, (label, count, size) in enumerate(
            (
                ("a cold start, with nothing compiled", 1, SMALL),
                ("a start with the kernel cached", 1, SMALL),
                (f"1,000 files of {in_bytes(SMALL)}", 1000, SMALL),
                (f"10 files of {in_bytes(LARGE)}", 10, LARGE),
            )
        ):
            inputs, x = Path(root, f"in{number}"), numbers(size)
            inputs.mkdir()
            for index in range(count):
                np.save(inputs / f"{index}.npy", x + index)
            ours = await run(
                "-m", "aiogpu_service", "run", "kernels.cu", "--name", "twice", inputs, f"out:{inputs}a", "size"
            )
            theirs = await run(_SCRIPT, "kernels.cu", inputs, f"{inputs}b")
            for side in "ab":
                expect(np.load(f"{inputs}{side}/{count - 1}.npy"), 2 * (x + count - 1))
            yield Result(f"command line: {label}", "s", ours, theirs, at_most=1)
