"""The search of examples/nearest.py, which both servers of the `nearest` case load. It is also an `--app`."""

from typing import Any

import numpy as np

import aiogpu
from benchmarks.workload_kernels import example, in_cupy

VECTORS = 1_000_000

nearest = example("nearest")


def make_vectors() -> Any:
    return nearest.make_vectors(VECTORS, seed=0)


def load() -> Any:
    import cupy

    return cupy.asarray(make_vectors())


@aiogpu.function(setup=load, max_batch=nearest.GROUP)
def search(vectors: Any, queries: Any) -> Any:
    """Concurrent callers share one pass over the vectors."""
    import cupy

    best = cupy.zeros(len(queries), np.uint64)
    arguments = vectors, np.int32(len(vectors)), queries, np.int32(len(queries)), best
    in_cupy("nearest")(nearest.grid_for(len(vectors), len(queries)), (nearest.BLOCK,), arguments)
    return best
