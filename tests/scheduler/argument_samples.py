"""Arrays on both sides of the size at which the scheduler changes how it copies, and a kernel of three arrays."""

import numpy as np
import pytest

from aiogpu import Kernel
from support import INDEX

SMALL, EDGE, MEDIUM, LARGE = 120, 65_536, 72_000, 528_000  # floats; EDGE makes exactly 256 KiB

all_sizes = pytest.mark.parametrize("n", [SMALL, MEDIUM, LARGE], ids=["small", "medium", "large"])
# A job that is submitted before its kernel has compiled has its arguments checked later, by other code.
both_paths = pytest.fixture(params=[False, True], ids=["first_use", "compiled"])

add = Kernel(
    "__global__ void add(const float* a, const float* b, float* sum, int n)"
    f"{{ {INDEX} if (i < n) sum[i] = a[i] + b[i]; }}"
)


def ramp(n):
    return np.arange(n, dtype="float32")


def frozen(array):
    array.flags.writeable = False
    return array


def same(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)
