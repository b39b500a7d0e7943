"""axpy, a dot product and a scan: a loop, a reduction, and a grid that synchronises."""

import asyncio

import numpy as np

from aiogpu import Flow, Logical, Scheduler, read, reduce, rw, write

# Hillis and Steele's scan. After the round with distance d, each element is the sum of the 2d that end in it.
SCAN = """
const auto n = x.shape[0];
for (long long d = 1; d < n; d *= 2) {
    for (auto i = rank; i < n; i += size) next(i) = x(i) + (i >= d ? x(i - d) : 0);
    grid.sync();
    for (auto i = rank; i < n; i += size) x(i) = next(i);
    grid.sync();
}
"""


def axpy(flow: Flow, a: float, x: Logical, y: Logical) -> None:
    flow.parallel_for(x.shape, "y(i) += a * x(i);", a=a, x=read(x), y=rw(y), name="axpy")


def dot(flow: Flow, x: Logical, y: Logical) -> Logical:
    s = flow.data(shape=(), dtype=x.dtype)
    flow.parallel_for(x.shape, "s += x(i) * y(i);", x=read(x), y=read(y), s=reduce(s, "sum"), name="dot")
    return s


def scan(flow: Flow, x: Logical) -> None:
    flow.launch(SCAN, x=rw(x), next=write(flow.data(shape=x.shape, dtype=x.dtype)), name="scan")


async def main() -> None:
    xs, ys = np.random.default_rng(0).random((2, 10_000))
    zs = 2.5 * xs + ys
    async with Scheduler() as scheduler, scheduler.flow() as flow:
        x, y = flow.data(xs), flow.data(ys)
        axpy(flow, 2.5, x, y)
        s = dot(flow, x, y)
        scan(flow, y)
        product = await s.get()
    np.testing.assert_allclose(product, xs @ zs)
    np.testing.assert_allclose(ys, np.cumsum(zs))
    print(f"The dot product is {product:.3f} and the scan ends in {ys[-1]:.3f}, equal to NumPy's")


if __name__ == "__main__":
    asyncio.run(main())
