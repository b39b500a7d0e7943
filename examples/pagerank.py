"""PageRank by power iteration, which repeats on the device until the ranks stand still."""

import asyncio
from typing import Any

import numpy as np
import scipy.sparse
from numpy.typing import NDArray

from aiogpu import Scheduler, read, reduce, rw, write

DAMPING = 0.85

# A page shares its rank among those that it links to, or among all if it has no links.
GIVE = "if (degree(i)) share(i) = rank(i) / degree(i); else stranded += rank(i);"
TAKE = """
double received = stranded / n;
for (auto e = first(i); e < first(i + 1); ++e) received += share(source(e));
const double next = (1 - d) / n + d * received;
change += fabs(next - rank(i));
rank(i) = next;
"""


async def pagerank(scheduler: Scheduler, links: Any, tolerance: float = 1e-12) -> tuple[NDArray[Any], int]:
    """`links` is in CSR, and has a one at (i, j) if page j links to page i. Also returns the number of rounds."""
    n = links.shape[0]
    ranks = np.full(n, 1 / n)
    async with scheduler.flow() as flow:
        rank, degree, first, source = map(flow.data, (ranks, links.sum(axis=0), links.indptr, links.indices))
        share, stranded, change = flow.data(shape=n), flow.data(shape=()), flow.data(shape=())
        done = flow.data(shape=(), dtype=bool)
        async with flow.repeat(1000, until=done, every=4) as loop:
            flow.parallel_for(
                n, GIVE, rank=read(rank), degree=read(degree), share=write(share), stranded=reduce(stranded)
            )
            flow.parallel_for(
                n,
                TAKE,
                first=read(first),
                source=read(source),
                share=read(share),
                stranded=read(stranded),
                rank=rw(rank),
                change=reduce(change),
                n=n,
                d=DAMPING,
            )
            flow.parallel_for(1, "done = change < limit;", change=read(change), done=write(done), limit=tolerance)
    return ranks, loop.rounds


def random_web(n: int) -> Any:
    """Pages with low numbers are the more popular."""
    random = np.random.default_rng(0)
    targets, sources = (n * random.random(3 * n) ** 3).astype(int), random.integers(n, size=3 * n)
    return scipy.sparse.csr_array((np.ones(3 * n), (targets, sources)), shape=(n, n)).sign()


def solve_with_scipy(links: Any) -> NDArray[Any]:
    n = links.shape[0]
    transitions = links / np.maximum(links.sum(axis=0), 1)
    ranks = scipy.sparse.linalg.spsolve((scipy.sparse.eye_array(n) - DAMPING * transitions).tocsc(), np.ones(n))
    return ranks / ranks.sum()


async def main() -> None:
    links = random_web(2000)
    async with Scheduler() as scheduler:
        ranks, rounds = await pagerank(scheduler, links)
    np.testing.assert_allclose(ranks, solve_with_scipy(links), rtol=1e-7)
    print(f"The top pages after {rounds} rounds are {np.argsort(-ranks)[:5]}, with ranks equal to SciPy's")


if __name__ == "__main__":
    asyncio.run(main())
