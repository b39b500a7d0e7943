"""The work that each interface is given. It is also an `--app`."""

import dataclasses
import functools
from collections.abc import Iterator
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

import aiogpu
from aiogpu import Kernel
from benchmarks.kernels import source_of

Feature = Literal["job", "map", "function", "data", "replay", "resident", "flow"]

SMALL, MEDIUM, LARGE = 251, 333_331, 9_999_991  # elements
LARGEST = (1 << 28) - 1001

_STEPS: dict[Feature, int] = {"data": 0, "replay": 5, "resident": 5, "flow": 5}
_LABELS: dict[Feature, str] = {
    "function": "a CuPy function",
    "data": "upload and get",
    "replay": "a replay of five kernels",
    "resident": "a resident of five kernels",
    "flow": "a flow of five kernels",
}


@aiogpu.function(inputs={"a": (-1, "float32")}, outputs={"y": (-1, "float32")})
def double(x: Any) -> Any:
    return 2 * x


@functools.cache
def kernel_named(name: str) -> Kernel:
    return Kernel(source_of(name), name)


@dataclasses.dataclass
class Case:
    """One call of each of `kernels` in turn, on `arrays`. A map makes one call for each row, all at once."""

    label: str
    feature: Feature
    arrays: list[NDArray[np.float32]]
    kernels: tuple[str, ...] = ("twice",)

    @property
    def steps(self) -> int:
        return _STEPS.get(self.feature, 1)

    @property
    def size(self) -> int:
        return self.arrays[0][0].size if self.feature == "map" else self.arrays[0].size

    @property
    def weights(self) -> list[float]:
        return [float(place) for place in range(len(self.arrays))] if len(self.arrays) > 1 else []

    def check_and_refresh(self, result: Any) -> None:
        """A thousand elements all over it, and the last, since to check a gigabyte would take seconds."""
        result, size = np.reshape(result, self.arrays[0].shape), self.arrays[0].size
        places = np.unravel_index([*range(0, size, size // 1000 + 1), size - 1], result.shape)
        weights = self.weights or [2**self.steps]
        expected = sum(weight * array[places] for weight, array in zip(weights, self.arrays, strict=True))
        if not np.array_equal(result[places], expected):
            raise AssertionError(f"{self.label}: wrong result")
        self.arrays[-1][places] += 1


def numbers(*shape: int) -> NDArray[np.float32]:
    """Whole ones, so that sums are exact."""
    return np.resize(np.arange(1009, dtype="float32"), shape)


def in_bytes(size: int) -> str:
    scale = min((len(str(4 * size)) - 1) // 3, 3)
    return f"{float(f'{4 * size / 1000**scale:.2g}'):g} {('B', 'kB', 'MB', 'GB')[scale]}"


def cases() -> Iterator[Case]:
    for size in (1, SMALL, 17_501, 77_003, MEDIUM, LARGE, LARGEST):
        yield Case(f"a job on {in_bytes(size)}", "job", [numbers(size)])
    for rows in (21, 3001):
        yield Case(f"every third column, {in_bytes(rows * rows)}", "job", [numbers(rows, 3 * rows)[:, ::3]])
        yield Case(f"a transposed matrix, {in_bytes(rows * rows)}", "job", [numbers(rows, rows).T])
    for size in (SMALL, MEDIUM):
        yield Case(f"twelve arguments, five of {in_bytes(size)}", "job", [numbers(size) for _ in range(5)], ("twelve",))
    yield Case("fifty kernels in turn", "job", [numbers(SMALL)], tuple(f"twice_{n}" for n in range(50)))
    for rows, size in ((101, SMALL), (31, MEDIUM)):
        yield Case(f"a map over {rows} rows of {in_bytes(size)}", "map", [numbers(rows, size)])
    for feature, label in _LABELS.items():
        for size in (SMALL, MEDIUM, LARGE):
            yield Case(f"{label}, {in_bytes(size)}", feature, [numbers(size)])
