"""Low-pass filters a WAV file block by block on a resident, and checks the result against one pass with NumPy."""

import argparse
import asyncio
import math
import struct
import sys
import wave
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu import Graph, Kernel, Scheduler

Samples = NDArray[np.float64]  # frames x channels, from -1 to 1

BIQUAD = Kernel.from_file(Path(__file__).with_suffix(".cu"))
PCM, FLOAT, EXTENSIBLE = 1, 3, 0xFFFE
MOST_BLOCK = 1 << 16


class Unfit(Exception):
    """Says what is wrong with a file or an option."""


class Sound(NamedTuple):
    samples: Samples
    rate: int
    width: int  # bytes a sample


def butterworth(cutoff: float, rate: int) -> list[list[float]]:
    """The two sections of a low-pass filter of the fourth order, each as b0, b1, b2, a1, a2."""
    if not 1 <= cutoff <= rate / 2 - 1:
        raise Unfit(f"at {rate} samples a second, --cutoff must be from 1 to {rate / 2 - 1:g}")
    angle, sections = 2 * math.pi * cutoff / rate, []
    for pole in (math.pi / 8, 3 * math.pi / 8):
        damping, b = math.sin(angle) * math.cos(pole), (1 - math.cos(angle)) / 2
        sections.append([each / (1 + damping) for each in (b, 2 * b, b, -2 * math.cos(angle), 1 - damping)])
    return sections


def build(sections: list[list[float]], frames: int, channels: int) -> Graph:
    """Each section has a buffer for its state, which lasts from one block to the next."""
    graph, shape = Graph(), (frames, channels)
    between = [graph.buffer(shape, "float64") for _ in sections[1:]]
    sources, targets = [graph.input("x", shape, "float64"), *between], [*between, graph.output("y", shape, "float64")]
    for x, y, coefficients in zip(sources, targets, sections, strict=True):
        state = graph.buffer((channels, 2), "float64")
        graph.add(BIQUAD, x, y, state, coefficients, frames, channels, threads=channels)
    return graph


async def filter_blocks(samples: Samples, sections: list[list[float]], block: int) -> Samples:
    frames, channels = samples.shape
    padded = np.pad(samples, ((0, -frames % block), (0, 0)))
    async with Scheduler() as scheduler, scheduler.resident(build(sections, block, channels)) as resident:
        for piece in padded.reshape(-1, block, channels):
            piece[...] = (await resident.step(x=piece))["y"]
    stats = resident.stats()
    print(f"Filtered {stats['iterations']} blocks of {block} frames on {scheduler.devices[stats['device']].name}.")
    print(f"The {stats['engine']} engine took a median of {stats['latency']['p50'] * 1e6:.0f} microseconds a block.")
    return padded[:frames]


def with_numpy(samples: Samples, sections: list[list[float]]) -> Samples:
    """By the filter's frequency response, with enough silence after the sound for its ringing to die away."""
    slowest = max(abs(np.roots([1, *section[3:]])).max() for section in sections)
    length = 1 << (len(samples) + int(-30 / math.log(slowest))).bit_length()
    delay = np.exp(-2j * np.pi * np.fft.rfftfreq(length))
    response = math.prod(np.polyval(each[2::-1], delay) / np.polyval([*each[:2:-1], 1], delay) for each in sections)
    channels = [np.fft.irfft(np.fft.rfft(channel, length) * response)[: len(samples)] for channel in samples.T]
    return np.stack(channels, axis=1)


def read_wav(path: Path) -> Sound:
    """Before Python 3.12, `wave` refuses the extensible header, which most 24-bit files have."""
    contents, chunks, at = memoryview(path.read_bytes()), dict[bytes, memoryview](), 12
    if (bytes(contents[:4]), bytes(contents[8:12])) != (b"RIFF", b"WAVE"):
        raise Unfit(f"{path} is not a WAV file")
    while at + 8 <= len(contents):
        name, size = struct.unpack_from("<4sI", contents, at)
        chunks.setdefault(name, contents[at + 8 : at + 8 + size])
        at += 8 + size + size % 2
    if len(header := chunks.get(b"fmt ", b"")) < 16 or b"data" not in chunks:
        raise Unfit(f"{path} is damaged: it lacks its format or its samples")
    encoding, channels, rate, _, frame_size, bits = struct.unpack_from("<HHIIHH", header)
    encoding = int.from_bytes(header[24:26], "little") if encoding == EXTENSIBLE else encoding
    if encoding != PCM or bits not in (8, 16, 24, 32):
        kind = {PCM: "integer", FLOAT: "floating-point"}.get(encoding, "compressed")
        raise Unfit(f"{path} has {bits}-bit {kind} samples; convert it to integer PCM of 8, 16, 24 or 32 bits")
    if not channels or not rate or frame_size != channels * (width := bits // 8):
        raise Unfit(f"{path} is damaged: it claims {channels} channels in {frame_size} bytes, {rate} times a second")
    if not (frames := len(chunks[b"data"]) // frame_size):
        raise Unfit(f"{path} has no samples")
    words = np.zeros((frames * channels, 4), np.uint8)
    words[:, 4 - width :] = np.frombuffer(chunks[b"data"], np.uint8, frames * frame_size).reshape(-1, width)
    if width == 1:  # Only these are unsigned.
        words[:, 3] ^= 0x80
    return Sound(words.view("<i4").reshape(frames, channels) / 2**31, rate, width)


def write_wav(path: Path, sound: Sound) -> None:
    full = 2 ** (8 * sound.width - 1)
    levels = np.clip(np.rint(sound.samples * full), -full, full - 1) + (full if sound.width == 1 else 0)
    with path.open("wb") as stream, wave.open(stream, "wb") as file:
        file.setparams((sound.samples.shape[1], sound.width, sound.rate, len(levels), "NONE", ""))
        file.writeframes(levels.astype("<i4").reshape(-1, 1).view(np.uint8)[:, : sound.width].tobytes())


def noisy_tune(rate: int = 44_100) -> Sound:
    """Plucked notes that move from left to right, under a whistle and hiss."""
    time = np.arange(2 * rate) / rate
    note, since = np.divmod(time, 0.25)
    pitch = 220 * 2 ** (np.array([0, 4, 7, 12, 7, 12, 16, 12])[note.astype(int)] / 12)
    tune = 0.6 * np.sin(2 * np.pi * pitch * since) * np.exp(-16 * since)
    noise = 0.1 * np.sin(2 * np.pi * 6000 * time)[:, None] + np.random.default_rng(1).normal(0, 0.03, (len(time), 2))
    return Sound(tune[:, None] * np.stack([1 - time / 2, time / 2], axis=1) + noise, rate, 2)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("input", nargs="?", type=Path, help="a WAV file; by default, one is made beside the output")
    parser.add_argument("--output", type=Path, default=Path("demo-output/filtered.wav"))
    parser.add_argument("--cutoff", type=float, default=1000, help="in hertz")
    parser.add_argument("--block", type=int, default=256, help="frames at a time")
    options = parser.parse_args()
    source, target = options.input or options.output.with_name("noisy.wav"), options.output
    try:
        if not 1 <= options.block <= MOST_BLOCK:
            raise Unfit(f"--block must be from 1 to {MOST_BLOCK}")
        if source.resolve() == target.resolve():
            raise Unfit(f"the result would replace {source}; choose another --output")
        target.parent.mkdir(parents=True, exist_ok=True)
        if options.input is None:
            write_wav(source, noisy_tune())
        sound = read_wav(source)
        sections = butterworth(options.cutoff, sound.rate)
        filtered = asyncio.run(filter_blocks(sound.samples, sections, options.block))
        if not np.allclose(filtered, with_numpy(sound.samples, sections), rtol=0, atol=1e-6):
            raise AssertionError("the result differs from NumPy's")
        write_wav(target, sound._replace(samples=filtered))
    except (OSError, Unfit, aiogpu.Error) as error:
        sys.exit(f"error: {error}")
    print(f"The result equals NumPy's.\nBefore: {source}\nAfter:  {target}")


if __name__ == "__main__":
    main()
