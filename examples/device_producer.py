"""A producer kernel drives a resident through its device addresses, with the host out of the loop."""

import argparse
import asyncio
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np

import aiogpu
from aiogpu import Graph, Kernel, Scheduler, out

SOURCE = Path(__file__).with_suffix(".cu")
CONTROL, PLANT = Kernel.from_file(SOURCE, "control"), Kernel.from_file(SOURCE, "plant")
TARGET = 1.0


def build() -> Graph:
    """Its ports are buffers, so the two kernels meet in the device's own memory."""
    graph = Graph()
    measured, integral, command = (
        graph.buffer(1, "float64", name=name) for name in ("measured", "integral", "command")
    )
    graph.add(CONTROL, measured, TARGET, integral, command, threads=1)
    return graph


async def run(ticks: int) -> None:
    async with Scheduler() as scheduler, scheduler.resident(build(), device=0) as resident:
        job = scheduler.submit(
            PLANT,
            resident.data_ready_device_address,
            resident.result_ready_device_address,
            resident.tear_down_device_address,
            resident.buffers["measured"].device_address,
            resident.buffers["command"].device_address,
            out(ticks, "float64"),
            ticks,
            threads=1,
            device=0,
        )
        history = await job
        if resident.iterations != ticks or resident.is_launched:
            raise AssertionError(f"the resident ran {resident.iterations} of {ticks} iterations")
        if not np.allclose(history, list(on_the_host(ticks)), rtol=0, atol=1e-9):
            raise AssertionError("the levels differ from the host's")
        for tick in range(0, min(ticks, 100), 5):
            print(f"tick {tick:3}  level {history[tick]:.3f}  {'#' * round(40 * history[tick])}")
        print(f"One kernel raised {ticks} iterations on {scheduler.devices[0].name}; every level equals the host's.")
        print(f"A round trip took {(job.elapsed or 0) / ticks * 1e6:.1f} microseconds on average.")


def on_the_host(ticks: int) -> Iterator[float]:
    level = integral = 0.0
    for _ in range(ticks):
        integral += (error := TARGET - level)
        level += 0.05 * (2 * error + 0.3 * integral - level)
        yield level


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ticks", type=int, default=2000)
    if (ticks := parser.parse_args().ticks) < 1:
        parser.error("--ticks must be at least 1")
    try:
        asyncio.run(run(ticks))
    except aiogpu.Error as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
