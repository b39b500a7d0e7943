"""Filters a folder of images with many jobs in flight, checks each against NumPy, and writes a contact sheet."""

import argparse
import asyncio
import itertools
import sys
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw, ImageOps, UnidentifiedImageError

import aiogpu
from aiogpu import Job, Kernel, Scheduler, out

Pixels = NDArray[np.uint8]  # height x width x RGB
Field = NDArray[np.float64]

SOURCE = Path(__file__).with_suffix(".cu")
BLUR, GLOW = Kernel.from_file(SOURCE, "blur"), Kernel.from_file(SOURCE, "glow")

GROUP_BYTES, GROUP_PICTURES = 128 << 20, 256  # A folder of any size is read this much at a time.
SHEET_PICTURES, SHEET_WIDTH, ROW_HEIGHT, GAP = 48, 1600, 160, 16


class Picture(NamedTuple):
    name: str
    pixels: Pixels

    @property
    def step(self) -> int:
        """The filter grows with the picture, so that it shows at any resolution."""
        return max(min(self.pixels.shape[:2]) // 400, 1)


def submit(scheduler: Scheduler, picture: Picture) -> tuple[Job, Job]:
    """The second job reads what the first writes, so it runs after it. What passes between them stays on the device."""
    height, width, _ = shape = picture.pixels.shape
    blurred = scheduler.zeros(shape, "uint8")
    sizes, threads = (width, height, picture.step), (width, height)
    return (
        scheduler.submit(BLUR, picture.pixels, blurred, *sizes, threads=threads),
        scheduler.submit(GLOW, blurred, out(shape, "uint8"), *sizes, threads=threads),
    )


async def filter_folder(folder: Path, filtered: Path, sheet: Path) -> None:
    pictures = read_folder(folder)
    spread: Counter[aiogpu.Stream | None] = Counter()
    cards: list[Image.Image] = []
    count = most_in_flight = 0
    seconds = 0.0
    if not (group := await asyncio.to_thread(next_group, pictures)):
        raise FileNotFoundError(f"there are no images in {folder}")
    filtered.mkdir(parents=True, exist_ok=True)

    async with Scheduler() as scheduler:
        print("Compiling the kernels", flush=True)
        await asyncio.gather(scheduler.compile(BLUR), scheduler.compile(GLOW))
        while group:
            start = time.perf_counter()
            jobs = [job for picture in group for job in submit(scheduler, picture)]
            most_in_flight = max(most_in_flight, scheduler.stats()["jobs"]["pending"])
            results = (await asyncio.gather(*jobs))[1::2]
            seconds += time.perf_counter() - start
            spread.update(job.stream for job in jobs)
            count += len(group)

            checks = (asyncio.to_thread(check_and_save, *pair, filtered) for pair in zip(group, results, strict=True))
            cards = [*cards, *await asyncio.gather(*checks)][:SHEET_PICTURES]
            group = await asyncio.to_thread(next_group, pictures)

        print(f"Filtered {count} of the files in {folder}; every result equals NumPy's.")
        print(f"{spread.total()} jobs took {seconds * 1000:,.0f} ms, with up to {most_in_flight} in flight:")
        for device in scheduler.devices:
            print(f"  device {device.index}: {device.name}")
            for n, stream in enumerate(device.compute_streams):
                bar = "#" * round(30 * spread[stream] / max(spread.values()))
                print(f"    compute stream {n} {spread[stream]:5} jobs  {bar}")

    contact_sheet(cards).save(sheet)
    print(f"Results: {filtered}")
    print(f"Contact sheet{f' of the first {len(cards)}' if len(cards) < count else ''}: {sheet}")


def check_and_save(picture: Picture, result: Pixels, folder: Path) -> Image.Image:
    """Returns its card for the contact sheet."""
    for channel in range(3):
        if not np.array_equal(result[..., channel], with_numpy(picture.pixels[..., channel], picture.step)):
            raise AssertionError(f"the result for {picture.name} differs from NumPy's")
    Image.fromarray(result).save(folder / f"{picture.name}.png", compress_level=1)
    return card(picture, result)


def with_numpy(channel: Pixels, step: int) -> NDArray[np.int16]:
    def correlate(plane: NDArray[np.int16], down: tuple[int, ...], across: tuple[int, ...]) -> NDArray[np.int16]:
        (height, width), padded, total = plane.shape, np.pad(plane, step, "edge"), np.zeros_like(plane)
        for y, x in np.ndindex(3, 3):
            total += down[y] * across[x] * padded[y * step :, x * step :][:height, :width]
        return total

    smooth, slope = (1, 2, 1), (-1, 0, 1)
    blurred = correlate(channel.astype(np.int16), smooth, smooth) // 16
    edges = abs(correlate(blurred, smooth, slope)) + abs(correlate(blurred, slope, smooth))
    return np.minimum(blurred // 5 + edges, 255)


# Reading


def read_folder(folder: Path) -> Iterator[Picture]:
    for path in sorted(folder.iterdir()):
        if not path.is_file():
            print(f"Skipped {path.name}: not a file", file=sys.stderr)
            continue
        try:
            yield Picture(path.name, read_image(path))
        except UnidentifiedImageError:
            print(f"Skipped {path.name}: not an image that Pillow can read", file=sys.stderr)
        except Exception as error:  # Pillow's decoders raise errors of many kinds for a damaged file.
            print(f"Skipped {path.name}: {error}", file=sys.stderr)


def read_image(path: Path) -> Pixels:
    """Upright, in 8-bit RGB, and over white where it is transparent."""
    with Image.open(path) as file:
        image = ImageOps.exif_transpose(file)
    if image.mode.startswith("I;16"):  # Pillow would clip these, not scale them.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return np.asarray(image.convert("RGB"))


def next_group(pictures: Iterator[Picture]) -> list[Picture]:
    group, nbytes = [], 0
    for picture in itertools.islice(pictures, GROUP_PICTURES):
        group.append(picture)
        if (nbytes := nbytes + picture.pixels.nbytes) >= GROUP_BYTES:
            break
    return group


# The contact sheet


def card(picture: Picture, result: Pixels) -> Image.Image:
    """The picture above its result, with a caption."""
    height, width, _ = result.shape
    size = min(max(ROW_HEIGHT * width // height, ROW_HEIGHT // 2), 3 * ROW_HEIGHT), ROW_HEIGHT
    image = Image.new("RGB", (size[0], 2 * ROW_HEIGHT + 34))
    for row, pixels in enumerate((picture.pixels, result)):
        image.paste(ImageOps.fit(Image.fromarray(pixels), size), (0, row * ROW_HEIGHT))
    ImageDraw.Draw(image).text((2, 2 * ROW_HEIGHT + 3), f"{picture.name}\n{width} x {height}", "silver", font_size=12)
    return image


def contact_sheet(cards: list[Image.Image]) -> Image.Image:
    places, x, y = [], GAP, GAP
    for image in cards:
        if x + image.width + GAP > SHEET_WIDTH:
            x, y = GAP, y + image.height + GAP
        places.append((x, y))
        x += image.width + GAP
    sheet = Image.new("RGB", (x if y == GAP else SHEET_WIDTH, y + cards[-1].height + GAP))
    for image, place in zip(cards, places, strict=True):
        sheet.paste(image, place)
    return sheet


# Pictures for when no folder is given. Each painter maps points of the plane to shades from 0 to 1.

SIZES = [(480, 320), (300, 400), (560, 315), (360, 360), (400, 300), (256, 320), (640, 320)]
PALETTES = [
    ["#1b1035", "#6a1b6d", "#e8505b", "#f9a95a", "#fff3c4"],
    ["#03152e", "#0b4f8a", "#16a5b8", "#8fe3cf", "#fffbe6"],
    ["#10231c", "#1f6650", "#7fb241", "#f2d14b", "#fff8e1"],
    ["#14123b", "#4338ca", "#c054e0", "#ff9ec7", "#fff0f5"],
    ["#1d2b53", "#2a9d8f", "#e9c46a", "#f4743b", "#ffe8d6"],
]


def hills(x: Field, y: Field, random: np.random.Generator) -> Field:
    sun = np.hypot(x - random.uniform(-0.5, 0.5), y + 0.45)
    shades = np.where(sun < 0.2, 1, 0.88 - 0.2 * sun)
    for n, level in enumerate(np.linspace(-0.15, 0.7, 5)):
        ridge = level + sum(0.14 / k * np.sin(2.3 * k * x[0] + random.uniform(0, 7)) for k in (1, 2, 3.7, 8.1))
        shades = np.where(y > ridge, 0.52 - 0.13 * n + 0.15 * (y - ridge), shades)
    return shades


def julia(x: Field, y: Field, random: np.random.Generator) -> Field:
    c = random.choice([-0.8 + 0.17j, 0.285 + 0.013j, -0.4 + 0.61j, -0.835 - 0.2321j, -0.70176 - 0.3842j])
    z, total = (x + 1j * y).ravel() * random.uniform(0.7, 1.1), np.zeros(x.size)
    bound = np.arange(x.size)
    for _ in range(90):
        z = z * z + c
        total[bound] += np.exp(-(distance := abs(z)))
        z, bound = z[distance < 8], bound[distance < 8]
    return np.reshape((total / 60) ** 0.5, x.shape)


def mosaic(x: Field, y: Field, random: np.random.Generator) -> Field:
    nearest, shades = np.full(x.shape, np.inf), np.zeros(x.shape)
    for a, b, shade in random.uniform((-x.max(), -1, 0.1), (x.max(), 1, 1), (40, 3)):
        distance = (x - a) ** 2 + (y - b) ** 2
        shades[distance < nearest] = shade
        nearest = np.minimum(nearest, distance)
    shades -= 0.6 * nearest
    return shades


def flower(x: Field, y: Field, random: np.random.Generator) -> Field:
    radius, angle, petals = np.hypot(x, y), np.arctan2(y, x), random.integers(5, 12)
    shades = 0.12 - 0.06 * radius
    for n, size in enumerate(np.linspace(0.95, 0.15, 6)):
        rim = size * (0.7 + 0.3 * abs(np.cos((petals * angle + n * np.pi) / 2)))
        shades = np.where(radius < rim, 0.05 + 0.13 * n + 0.3 * (radius / rim) ** 3, shades)
    return shades


def generate(folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    random = np.random.default_rng(1)
    for n, paint in enumerate([hills, julia, mosaic, flower] * 5):
        width, height = SIZES[n % len(SIZES)]
        x, y = np.meshgrid(np.linspace(-width, width, width) / height, np.linspace(-1, 1, height))
        colours = np.array([list(bytes.fromhex(colour[1:])) for colour in PALETTES[n % len(PALETTES)]])
        shades, stops = paint(x, y, random), np.linspace(0, 1, len(colours))
        pixels = np.dstack([np.interp(shades, stops, channel) for channel in colours.T]).astype(np.uint8)
        Image.fromarray(pixels).save(folder / f"{n + 1:02}-{paint.__name__}.jpg", quality=95, subsampling=0)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="of images; by default, some are generated")
    parser.add_argument("--output", type=Path, default=Path("demo-output"), help="the folder to write to")
    options = parser.parse_args()
    folder, filtered = options.folder, options.output / "filtered"
    try:
        if folder is None:
            generate(folder := options.output / "pictures")
        elif not folder.is_dir():
            sys.exit(f"error: {folder} {'is not a folder' if folder.exists() else 'does not exist'}")
        elif folder.resolve() == filtered.resolve():
            sys.exit(f"error: the results would be written into {folder} itself; choose another --output")
        asyncio.run(filter_folder(folder, filtered, options.output / "contact-sheet.png"))
    except (OSError, aiogpu.Error) as error:
        sys.exit(f"error: {error}")


if __name__ == "__main__":
    main()
