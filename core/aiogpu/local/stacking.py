"""The array work of a batch: stacking and padding its calls' arguments, and splitting its result among them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from aiogpu.arrays.interop import is_jax_array, is_tensor, to_host_in_current_stream
from aiogpu.base.arguments import Layout, layout, power_of_two, refuse_mask
from aiogpu.base.errors import ArgumentError
from aiogpu.base.values import show


class Column(NamedTuple):
    """One array argument, as all the calls of a batch have it."""

    row: tuple[int, ...]  # the shape of a row, once it is padded
    dtype: np.dtype[Any]
    is_tensor: bool
    is_on_host: bool

    def layout(self, rows: int) -> Layout:
        return layout((rows, *self.row), self.dtype if self.dtype.isnative else self.dtype.newbyteorder("="))


def padded_row(shape: tuple[int, ...], pad: Any) -> tuple[int, ...]:
    """The shape of one row of an array, once it is padded. It depends on no other call."""
    return shape[1:] if pad is None or len(shape) == 1 else (power_of_two(shape[1]), *shape[2:])


def padded_rows(rows: int, max_batch: int) -> int:
    """The count of rows of a captured batch, which is one of few, so that few graphs are needed."""
    return min(power_of_two(rows), max_batch)


def check_pad(pad: Any, dtype: np.dtype[Any], label: str) -> None:
    """Raises unless an array of `dtype` can hold `pad`. A float may be rounded."""
    try:
        with np.errstate(all="ignore"):
            value = np.array(pad).astype(dtype)
            fits = value == pad if dtype.kind in "biu" else np.isfinite(value) == np.isfinite(float(pad))
    except (OverflowError, TypeError, ValueError):
        fits = np.False_
    if not fits:
        raise ArgumentError(f"{label} pads with {pad}, which an array of {dtype} cannot hold")


def stack(parts: Sequence[Any], target: Any, pad: Any) -> Any:
    """Fills and returns `target`, which like the parts is NumPy's or CuPy's.

    Rows that are left over get copies of the first, since zeros might be no valid input.
    """
    rows = sum(map(len, parts))
    if pad is None or target.ndim == 1:
        np.concatenate(parts, out=target[:rows])
    else:
        target[:rows], start = pad, 0
        for part in parts:
            target[start : (start := start + len(part)), : part.shape[1]] = part
    if rows < len(target):
        target[rows:] = target[:1]
    return target


def split(returned: Any, counts: Sequence[int], rows: int, label: str, prepare: Callable[[Any], Any]) -> list[Any]:
    """Returns each call's own copy of its rows of a result. Each array must have `rows`, and goes through `prepare`."""
    if isinstance(returned, dict | tuple) and returned:
        parts = returned.values() if isinstance(returned, dict) else returned
        shares = zip(*(split(part, counts, rows, label, prepare) for part in parts), strict=True)
        if isinstance(returned, dict):
            return [dict(zip(returned, each, strict=True)) for each in shares]
        return [*map(getattr(returned, "_make", type(returned)), shares)]  # It may have names, as PyTorch's do.
    if tuple(getattr(returned, "shape", ()))[:1] != (rows,):
        raise ArgumentError(f"{label} got {rows} rows, and must return arrays of as many, not {show(returned)}")
    array, start, pieces = prepare(returned), 0, []
    copy = type(array).clone if is_tensor(array) else type(array).copy
    for count in counts:  # A view would show each caller the rows of the others.
        pieces.append(copy(array[start : (start := start + count)]))
    return pieces


def left_on_device(array: Any) -> Any:
    """Prepares an array of a result that is to stay where it is."""
    refuse_mask(array, "returned here")
    if is_tensor(array):
        return array.detach()
    return array if is_jax_array(array) or hasattr(array, "get") else to_host_in_current_stream(array)
