"""Finds what moves in a clip with a resident of five steps, checks each frame against NumPy, and writes a picture."""

import argparse
import asyncio
import math
import sys
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

import aiogpu
from aiogpu import Graph, Kernel, Scheduler

Pixels = NDArray[np.uint8]

SOURCE = Path(__file__).with_suffix(".cu")
WIDTH, HEIGHT, FRAMES, GAP = 480, 270, 36, 12
EMBERS = [(8, 10, 28), (70, 20, 100), (200, 50, 80), (250, 150, 40), (255, 235, 160)]
PALETTE = np.stack([np.interp(range(256), np.linspace(0, 255, 5), each) for each in np.transpose(EMBERS)], 1).astype(
    "u1"
)


def build() -> Graph:
    """`find_edges` and `track` do not depend on each other, and the graph sees that from their arguments."""
    graph, plane = Graph(), (HEIGHT, WIDTH)
    frame, number = graph.input("frame", (*plane, 3), "uint8"), graph.input("number", (), "int32")
    picture = graph.output("picture", (*plane, 3), "uint8")
    grey, smooth, last = (graph.buffer(plane, "uint8") for _ in range(3))
    edges, heat = (graph.buffer(plane, "uint8", name=name) for name in ("edges", "heat"))
    steps = {
        "to_grey": (frame, grey),
        "blur": (grey, smooth),
        "find_edges": (smooth, edges),
        "track": (smooth, last, heat, number),
        "compose": (edges, heat, PALETTE, picture),
    }
    for name, arguments in steps.items():
        graph.add(Kernel.from_file(SOURCE, name), *arguments, WIDTH, HEIGHT, threads=WIDTH * HEIGHT)
    return graph


async def run(frames: list[Pixels]) -> dict[str, Pixels]:
    """Returns the stages of the last frame."""
    async with Scheduler() as scheduler, scheduler.resident(build()) as resident:
        for number, (frame, expected) in enumerate(zip(frames, with_numpy(frames), strict=True)):
            picture = (await resident.step(frame=frame, number=number))["picture"]
            if not np.array_equal(picture, expected):
                raise AssertionError(f"frame {number} differs from NumPy's")
        stages = {f"buffer: {name}": await buffer.get() for name, buffer in resident.buffers.items()}
        stats = resident.stats()
        print(f"Ran {stats['iterations']} frames on {scheduler.devices[stats['device']].name}; each equals NumPy's.")
    print(f"The {stats['engine']} engine ran them, because {stats['reason']}.")
    print(f"A frame took a median of {stats['latency']['p50'] * 1000:.2f} ms on the device.")
    return {"input: frame": frames[-1], **stages, "output: picture": picture}


def with_numpy(frames: list[Pixels]) -> Iterator[Pixels]:
    heat, last = np.zeros((HEIGHT, WIDTH), int), None
    for frame in frames:
        grey = np.pad(frame @ np.array([77, 150, 29]) // 256, 1, "edge")
        rows = grey[:-2] + 2 * grey[1:-1] + grey[2:]
        smooth = (rows[:, :-2] + 2 * rows[:, 1:-1] + rows[:, 2:]) // 16
        padded = np.pad(smooth, 1, "edge")
        edges = 2 * (abs(padded[1:-1, 2:] - padded[1:-1, :-2]) + abs(padded[2:, 1:-1] - padded[:-2, 1:-1]))
        if last is not None:
            heat = np.where(abs(smooth - last) > 24, 255, heat * 15 // 16)
        last = smooth
        yield np.minimum(PALETTE[heat] + edges[..., None], 255).astype(np.uint8)


def clip() -> Iterator[Pixels]:
    """Three balls that bounce past a skyline."""
    random, ground = np.random.default_rng(4), HEIGHT - 30
    sky = np.linspace((20, 30, 80), (120, 70, 110), HEIGHT)
    scene = Image.fromarray(np.repeat(sky[:, None], WIDTH, axis=1).astype(np.uint8))
    pen = ImageDraw.Draw(scene)
    for left in range(4, WIDTH, 48):
        pen.rectangle((left, ground - int(random.integers(30, 130)), left + 38, ground), "#161a33")
    pen.rectangle((0, ground, WIDTH, HEIGHT), "#3d4a66")
    pen.ellipse((50, 24, 90, 64), "#e8e6d0")
    balls = [("#ffd166", 16, 20, 430, 200, 1.45), ("#7ae7c7", 12, 460, 110, 130, 2.3), ("#ffa0b4", 9, 60, 290, 70, 3.4)]
    for time in np.linspace(0, 1, FRAMES):
        image = scene.copy()
        for colour, radius, start, end, height, bounces in balls:
            x, y = start + (end - start) * time, ground - radius - height * abs(math.sin(math.pi * bounces * time))
            ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), colour)
        yield np.asarray(image)


def sheet(stages: dict[str, Pixels]) -> Image.Image:
    across, down = WIDTH + GAP, HEIGHT + 3 * GAP
    image = Image.new("RGB", (2 * across + GAP, 2 * down + GAP), "#202020")
    for n, (caption, pixels) in enumerate(stages.items()):
        x, y = GAP + n % 2 * across, GAP + n // 2 * down
        image.paste(Image.fromarray(pixels), (x, y))
        ImageDraw.Draw(image).text((x, y + HEIGHT + 4), caption, "silver", font_size=15)
    return image


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--output", type=Path, default=Path("demo-output/pipeline.png"), help="the PNG file to write")
    target = parser.parse_args().output
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        sheet(asyncio.run(run(list(clip())))).save(target, "PNG")
    except (OSError, aiogpu.Error) as error:
        sys.exit(f"error: {error}")
    print(f"Picture: {target}")


if __name__ == "__main__":
    main()
