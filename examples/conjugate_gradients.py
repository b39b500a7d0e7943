"""Solves Poisson's equation on a square by conjugate gradients. The loop runs on the device as a CUDA graph."""

import asyncio
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from aiogpu import Scheduler, read, reduce, rw, write


def poisson(side: int) -> Any:
    line = scipy.sparse.diags_array([-1.0, 2.0, -1.0], offsets=[-1, 0, 1], shape=(side, side))
    return scipy.sparse.kronsum(line, line, format="csr")


async def solve(scheduler: Scheduler, a: Any, b: NDArray[Any], tolerance: float) -> tuple[NDArray[Any], int]:
    """Returns x with |b - Ax| <= tolerance |b|, and the number of iterations. `a` is positive definite, in CSR."""
    n, solution = len(b), np.zeros_like(b)
    async with scheduler.flow() as flow:
        matrix = {name: read(flow.data(getattr(a, name))) for name in ("indptr", "indices", "data")}
        x, r = flow.data(solution), flow.data(b.copy())
        p, q = (flow.data(shape=n) for _ in range(2))
        rr, next_rr, pq = (flow.data(shape=()) for _ in range(3))
        done, goal = flow.data(shape=(), dtype=bool), tolerance**2 * float(b @ b)

        flow.parallel_for(n, "p(i) = r(i); rr += r(i) * r(i);", p=write(p), r=read(r), rr=reduce(rr))
        async with flow.repeat(10 * n, until=done, every=16) as loop:
            flow.parallel_for(
                n,
                """double row = 0;
                for (auto e = indptr(i); e < indptr(i + 1); ++e) row += data(e) * p(indices(e));
                q(i) = row;
                pq += p(i) * row;""",
                **matrix,
                p=read(p),
                q=write(q),
                pq=reduce(pq),
            )
            flow.parallel_for(
                n,
                """const double alpha = pq > 0 ? rr / pq : 0;
                x(i) += alpha * p(i);
                r(i) -= alpha * q(i);
                next_rr += r(i) * r(i);""",
                x=rw(x),
                r=rw(r),
                p=read(p),
                q=read(q),
                rr=read(rr),
                pq=read(pq),
                next_rr=reduce(next_rr),
            )
            turn = "p(i) = r(i) + (rr > 0 ? next_rr / rr : 0) * p(i);"
            flow.parallel_for(n, turn, p=rw(p), r=read(r), rr=read(rr), next_rr=read(next_rr))
            judge = "rr = next_rr; done = next_rr <= goal;"
            flow.parallel_for(1, judge, rr=write(rr), next_rr=read(next_rr), done=write(done), goal=goal)
    return solution, loop.rounds


async def main() -> None:
    a = poisson(48)
    b = np.random.default_rng(0).random(a.shape[0])
    async with Scheduler() as scheduler:
        x, iterations = await solve(scheduler, a, b, 1e-10)
    np.testing.assert_allclose(x, scipy.sparse.linalg.spsolve(a, b), rtol=1e-7)
    print(f"{len(b):,} unknowns in {iterations} iterations, equal to SciPy's direct solution")


if __name__ == "__main__":
    asyncio.run(main())
