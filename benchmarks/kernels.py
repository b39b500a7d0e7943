"""The same kernels for aiogpu and for the baselines."""

import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu import Kernel

SOURCE = Path(__file__).with_name("kernels.cu").read_text()

inc, twice, spin = (Kernel(SOURCE, name) for name in ("inc", "twice", "spin"))


def source_of(name: str) -> str:
    """`twice_7` is a kernel of its own, with the body of `twice`."""
    return SOURCE.replace("twice", name) if name.startswith("twice_") else SOURCE


@functools.cache
def in_cupy(name: str) -> Any:
    import cupy

    return cupy.RawKernel(source_of(name), name)


def call_in_cupy(name: str, arrays: Sequence[Any], scalars: Sequence[float] = (), times: int = 1) -> NDArray[Any]:
    """As one would without aiogpu: copy in, launch, and block on the copy out. Each launch takes the last's output."""
    import cupy

    first, *others = [cupy.asarray(each, order="C") for each in arrays] + [np.float32(each) for each in scalars]
    for _ in range(times):
        source, first = first, cupy.empty_like(first)
        in_cupy(name)((-(-first.size // 256),), (256,), (source, *others, first, np.int32(first.size)))
    return first.get()


def twice_in_cupy(x: NDArray[Any]) -> NDArray[Any]:
    return call_in_cupy("twice", [x])
