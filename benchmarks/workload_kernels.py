"""The examples and their kernels, for the cases that time them."""

import functools
import runpy
from pathlib import Path
from types import SimpleNamespace
from typing import Any

FOLDER = Path(__file__).parents[1] / "examples"
KEY = bytes(range(16))


@functools.cache
def example(name: str) -> Any:
    """By its path, since an installed package called `examples` would hide the folder."""
    return SimpleNamespace(**runpy.run_path(str(FOLDER / f"{name}.py")))


@functools.cache
def in_cupy(name: str) -> Any:
    import cupy

    return cupy.RawKernel((FOLDER / f"{name}.cu").read_text(), name)
