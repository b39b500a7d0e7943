"""What the tests of flows share. Each body is a compile, so there are few."""

import numpy as np
import pytest

from aiogpu import read, reduce, rw, write
from support import inc, twice

N = 96

both_ways = pytest.mark.parametrize("deferred", [False, True], ids=["eager", "deferred"])


def ramp(n=N):
    return np.arange(n, dtype="float32")


def zeros(n=N):
    return np.zeros(n, "float32")


def add_one(flow, x, **options):
    return flow.submit(inc, x, x.size, threads=x.size, **options)


def double(flow, x, y, **options):
    return flow.submit(twice, x, y, x.size, threads=x.size, **options)


def botch(flow, x, y):
    """It reads x and writes y, and fails with an `ArgumentError` that mentions 0.5."""
    return flow.submit(twice, x, y, 0.5, threads=x.size)


def axpy(flow, a, x, y, space=None, **options):
    space = x.shape if space is None else space
    return flow.parallel_for(space, "y(i) += a * x(i);", a=a, x=read(x), y=rw(y), **options)


def add_up(flow, x, total, init=True, **options):
    return flow.parallel_for(x.shape, "s += x(i);", x=read(x), s=reduce(total, init=init), **options)


def smooth(flow, x, y, reach=1, **options):
    body = "y(i) = x(i - reach) + x(i + reach);"
    return flow.parallel_for([(reach, x.size - reach)], body, reach=reach, x=read(x), y=write(y), **options)
