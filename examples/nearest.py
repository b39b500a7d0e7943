"""Finds each query's nearest neighbour among a million vectors, which are sent once and stay on the device.

A vector is 128 bytes, as a SIFT descriptor is. Distances are whole numbers, so the answers must equal NumPy's exactly.
"""

import argparse
import asyncio
import sys
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

import aiogpu_client
from aiogpu import Kernel, Scheduler, device_count

Vectors = NDArray[np.uint8]

KERNEL = Kernel.from_file(Path(__file__).with_suffix(".cu"))
WIDTH, BLOCK, GROUP = 128, 256, 64  # as in the kernel


def make_vectors(count: int, seed: int) -> Vectors:
    return np.random.PCG64(seed).random_raw((count, WIDTH // 8)).view(np.uint8)


def grid_for(vector_count: int, query_count: int) -> tuple[int, int]:
    return -(-vector_count // BLOCK), -(-query_count // GROUP)


def decode(best: NDArray[np.uint64]) -> NDArray[np.uint64]:
    """A row of (index, squared distance) for each of the kernel's words."""
    return np.stack([~best & 0xFFFFFFFF, ~best >> 32], axis=-1)


async def search(scheduler: Any, vectors: Any, queries: Vectors) -> NDArray[np.uint64]:
    """`vectors` is `Data`. To read it takes most of a lone query's time, so send many queries at once."""
    n, m = vectors.shape[0], len(queries)
    best = scheduler.zeros(m, "uint64")
    await scheduler.submit(KERNEL, vectors, n, queries, m, best, grid=grid_for(n, m), block=BLOCK)
    return decode(await best.get())


def search_with_numpy(vectors: Vectors, queries: Vectors) -> NDArray[np.int64]:
    """Every sum is a whole number under 2^24, so float32 holds it exactly."""
    q, found = queries.astype(np.float32), np.full((len(queries), 2), np.iinfo(np.int64).max)
    for start in range(0, len(vectors), 16384):
        v = vectors[start : start + 16384].astype(np.float32)
        scores = -2 * q @ v.T
        scores += np.einsum("ij,ij->i", v, v)
        distances = scores.min(axis=1) + np.einsum("ij,ij->i", q, q)
        nearer = distances < found[:, 1]
        found[nearer] = np.stack([start + scores[nearer].argmin(axis=1), distances[nearer]], axis=-1)
    return found


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--vectors", type=int, default=1_000_000 if device_count() else 20_000)
    parser.add_argument("--queries", type=int, default=256)
    parser.add_argument("--url", help="of an aiogpu server; by default it runs in this process")
    arguments = parser.parse_args()
    if min(arguments.vectors, arguments.queries) < 1:
        parser.error("it takes at least one vector and one query")
    vectors, queries = make_vectors(arguments.vectors, seed=0), make_vectors(arguments.queries, seed=1)

    async with aiogpu_client.connect(arguments.url) if arguments.url else Scheduler() as scheduler:
        stored = await scheduler.upload(vectors)
        groups = np.split(queries, range(GROUP, len(queries), GROUP))
        found = np.concatenate(await asyncio.gather(*(search(scheduler, stored, group) for group in groups)))

    if wrong := np.any(found != search_with_numpy(vectors, queries), axis=1).sum():
        sys.exit(f"{wrong} of {len(queries):,} answers differ from NumPy's")
    print(f"Found the nearest of {len(vectors):,} vectors for {len(queries):,} queries, equal to NumPy's")


if __name__ == "__main__":
    asyncio.run(main())
