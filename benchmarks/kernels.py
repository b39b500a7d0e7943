"""The same kernels for aiogpu and for the baselines."""

from pathlib import Path
from typing import Any

from aiogpu import Kernel

SOURCE = Path(__file__).with_name("kernels.cu").read_text()

inc, twice, spin = (Kernel(SOURCE, name) for name in ("inc", "twice", "spin"))


def in_cupy(name: str) -> Any:
    import cupy

    return cupy.RawKernel(SOURCE, name)
