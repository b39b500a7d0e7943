"""A tiled Cholesky factorisation, A = L L'. The loops are the textbook's, and the flow finds what can run at once.

The tasks are CuPy functions, or on the CPU device the same functions of NumPy and SciPy.
"""

import argparse
import asyncio
import importlib
from pathlib import Path
from typing import Any

import numpy as np
import scipy.linalg
from numpy.typing import NDArray

from aiogpu import Flow, Scheduler, read, rw

TILE = 128


def potrf(a: Any) -> None:
    a[:] = np.linalg.cholesky(a)  # NumPy hands a CuPy array on to CuPy.


def trsm(diagonal: Any, a: Any) -> None:
    linalg = scipy.linalg if isinstance(a, np.ndarray) else importlib.import_module("cupyx.scipy.linalg")
    a[:] = linalg.solve_triangular(diagonal, a.T, lower=True).T


def syrk(panel: Any, a: Any) -> None:
    a -= panel @ panel.T


def gemm(left: Any, right: Any, a: Any) -> None:
    a -= left @ right.T


def cholesky(flow: Flow, matrix: NDArray[Any]) -> None:
    """When the flow ends, the lower triangle of the matrix is L."""
    cuts = [slice(start, start + TILE) for start in range(0, len(matrix), TILE)]
    n = len(cuts)
    a = {(i, j): flow.data(matrix[cuts[i], cuts[j]], name=f"A{i}{j}") for i in range(n) for j in range(i + 1)}
    for k in range(n):
        flow.submit(potrf, rw(a[k, k]))
        for i in range(k + 1, n):
            flow.submit(trsm, read(a[k, k]), rw(a[i, k]))
        for i in range(k + 1, n):
            flow.submit(syrk, read(a[i, k]), rw(a[i, i]))
            for j in range(k + 1, i):
                flow.submit(gemm, read(a[i, k]), read(a[j, k]), rw(a[i, j]))


async def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=1000)
    parser.add_argument("--dot", type=Path, help="writes the task graph to this file, for Graphviz")
    arguments = parser.parse_args()
    noise = np.random.default_rng(0).random((arguments.size, arguments.size))
    matrix = noise @ noise.T + np.eye(arguments.size)
    expected = scipy.linalg.cholesky(matrix, lower=True)
    async with Scheduler() as scheduler, scheduler.flow(deferred=True) as flow:
        cholesky(flow, matrix)
    np.testing.assert_allclose(np.tril(matrix), expected, atol=1e-9)
    print(f"{flow.task_count} tasks gave a factor equal to SciPy's")
    if arguments.dot:
        arguments.dot.write_text(flow.dot())


if __name__ == "__main__":
    asyncio.run(main())
