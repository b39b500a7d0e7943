"""The heat equation on a plate with cold edges. Two devices each hold half of the rows, and only halos travel."""

import argparse
import asyncio
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from aiogpu import Scheduler, device_count, read, write

RATE = 0.2  # diffusivity * dt / dx^2, which must stay under 1/4
STEP = "v(i, j) = u(i, j) + rate * (u(i - 1, j) + u(i + 1, j) + u(i, j - 1) + u(i, j + 1) - 4 * u(i, j));"
COLOURS = np.array([(8, 6, 30), (110, 25, 110), (225, 80, 50), (250, 190, 40), (255, 255, 220)])


async def diffuse(scheduler: Scheduler, start: NDArray[Any], steps: int) -> NDArray[Any]:
    interior = [(1, length - 1) for length in start.shape]
    async with scheduler.flow() as flow:
        u, v = flow.data(start.copy()), flow.data(start.copy())
        for _ in range(steps):
            flow.parallel_for(interior, STEP, u=read(u), v=write(v), rate=RATE, devices=[0, 1], halo=1)
            u, v = v, u
        return await u.get()


def diffuse_with_numpy(start: NDArray[Any], steps: int) -> NDArray[Any]:
    u = start.copy()
    for _ in range(steps):
        u[1:-1, 1:-1] += RATE * (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:] - 4 * u[1:-1, 1:-1])
    return u


def hot_shapes(side: int) -> NDArray[Any]:
    """A ring, and a bar that crosses from one device's rows into the other's."""
    y, x = np.mgrid[-1 : 1 : side * 1j, -1 : 1 : side * 1j]
    return ((abs(np.hypot(x, y) - 0.6) < 0.1) | (abs(x - y) < 0.12) & (abs(x + y) < 0.5)).astype(float)


def picture(*plates: NDArray[Any]) -> Image.Image:
    levels = np.linspace(0, 1, len(COLOURS))
    channels = [np.interp(np.hstack(plates), levels, channel) for channel in COLOURS.T]
    return Image.fromarray(np.dstack(channels).astype("uint8"))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    parser.add_argument("--output", type=Path, default=Path("heat.png"))
    arguments, start = parser.parse_args(), hot_shapes(256)
    gpus = device_count()  # With fewer than two, one device is named twice.
    async with Scheduler([f"cuda:{number % gpus}" if gpus else "cpu" for number in range(2)]) as scheduler:
        end = await diffuse(scheduler, start, arguments.steps)
        moved = scheduler.stats()["bytes_moved"]
    np.testing.assert_allclose(end, diffuse_with_numpy(start, arguments.steps), atol=1e-12)
    picture(start, end).save(arguments.output)
    print(f"{arguments.output} shows the plate before and after {arguments.steps} steps, equal to NumPy's")
    print(f"Bytes moved: {moved}")


if __name__ == "__main__":
    asyncio.run(main())
