"""The soak's kernels, and their model in NumPy."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from aiogpu import Kernel

Words = NDArray[np.uint32]

NOW = Path(__file__).with_name("now.cuh").read_text()
SOURCE = NOW + Path(__file__).with_name("kernels.cu").read_text()
MILLISECOND = 1_000_000  # nanoseconds

mix, invert, tick, poke = (Kernel(SOURCE, name) for name in ("mix", "invert", "tick", "poke"))


def mixed(x: Words, y: Words | int, a: int) -> Words:
    """What `mix` leaves in y."""
    return 31 * y + np.uint32(a) * x + 1
