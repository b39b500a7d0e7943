"""Wrappers that say how a job uses an argument, and the checks that public calls share."""

import functools
import math
import operator
import sys
from collections.abc import AsyncIterable, Iterable, Sequence
from typing import Any, Final, NamedTuple, SupportsIndex, TypeVar

import ml_dtypes  # noqa: F401  # Teaches NumPy the name "bfloat16".
import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ, READ_WRITE, WRITE
from aiogpu.base.values import show

ShapeLike = SupportsIndex | Sequence[SupportsIndex]

SMALL: Final = 256 << 10  # the largest array that is copied at `submit`
SCALARS = frozenset({int, float, bool, str, type(None)})  # the types of arguments that need no operand
ALIGNMENT: Final = 256  # of every array on a device
_INT = frozenset({int})
_MOST_AXES = 64  # NumPy's

L = TypeVar("L", bound="Layout")


class Access(NamedTuple):
    """An argument wrapped in `read`, `write` or `rw`, with that access mode."""

    target: Any
    mode: int


def power_of_two(length: int) -> int:
    """The least power of two that is no less than `length`."""
    return 1 << max(length - 1, 0).bit_length()


class Layout(NamedTuple):
    """The shape, dtype and size in bytes of a C-ordered array."""

    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int


class Out(Layout):
    """An `out()` argument: the layout of an array that the job allocates and returns."""

    __slots__ = ()


class Each(NamedTuple):
    """An `each()` argument: the items that `map` or `imap` passes, one to each job."""

    items: Iterable[Any] | AsyncIterable[Any]


def read(array: object) -> Access:
    """The job only reads this array, so other readers may run beside it."""
    return Access(array, READ)


def write(array: object) -> Access:
    """The job writes this array without reading it. Elements that it leaves alone keep their values."""
    return Access(array, WRITE)


def rw(array: object) -> Access:
    """The job reads and writes this array."""
    return Access(array, READ_WRITE)


def out(shape: ShapeLike, dtype: DTypeLike) -> Out:
    """A new array of zeros for the job to fill. It comes back as the job's result."""
    return _layout_as(Out, shape, dtype)


def each(items: Iterable[Any] | AsyncIterable[Any]) -> Each:
    """An argument of `map` or `imap` that differs from job to job."""
    if type(items) is Access:
        raise ArgumentError("read(), write() and rw() go around each(), as in read(each(rows)), or around its items")
    if not isinstance(items, Iterable | AsyncIterable) or getattr(items, "ndim", 1) == 0 or type(items) in (Out, Each):
        raise ArgumentError(f"each() takes an iterable or an array, got {show(items)}")
    if isinstance(items, np.ndarray):
        refuse_mask(items, "given to each()")
    return Each(items)


def layout(shape: Any, dtype: DTypeLike) -> Layout:
    return _layout_as(Layout, shape, dtype)


def _layout_as(kind: type[L], shape: Any, dtype: Any) -> L:
    """Returns a checked layout, from a cache if its lengths are ints and its dtype has no fields.

    A length of 2.0 would find the entry of 2, and the fields of a shared dtype could be renamed.
    """
    is_usual = type(shape) is int or (type(shape) is tuple and _INT.issuperset(map(type, shape)))
    if is_usual and (dtype.isalnum() if type(dtype) is str else isinstance(dtype, np.dtype) and dtype.isbuiltin == 1):
        return _cached_layout(kind, shape, dtype)  # type: ignore[arg-type,no-any-return]
    return _new_layout(kind, shape, dtype)


def _new_layout(kind: type[L], shape: Any, dtype: DTypeLike) -> L:
    lengths = tuple(integer("each length of a shape", each) for each in (shape if np.iterable(shape) else [shape]))
    try:
        dtype = np.dtype(dtype)
    except (TypeError, ValueError):
        raise ArgumentError(f"{show(dtype)} is not a dtype") from None
    check_dtype(dtype)
    whole, nbytes = lengths + dtype.shape, math.prod(lengths) * dtype.itemsize
    # NumPy refuses lengths that are too large even if the array is empty.
    if len(whole) > _MOST_AXES or (nbytes or math.prod(filter(None, lengths)) * dtype.itemsize) >= 2**62:
        raise ArgumentError(f"no array can have the shape {show(whole)}")
    return kind(whole, dtype.base, nbytes)


_cached_layout = functools.lru_cache(maxsize=512, typed=True)(_new_layout)


def check_dtype(dtype: np.dtype[Any]) -> None:
    if dtype.hasobject or not dtype.itemsize:
        raise ArgumentError(f"a device cannot hold an array of {dtype}")


def refuse_mask(array: object, fate: str) -> None:
    """Raises for a masked array, also in a list or tuple: without the mask, its hidden values would count as data."""
    if type(array) is np.ndarray or (masked := sys.modules.get("numpy.ma.core")) is None:
        return
    if isinstance(array, getattr(masked, "MaskedArray", ())):  # Another thread may be importing it.
        raise ArgumentError(f"a masked array cannot be {fate}; use its data and its mask as two arrays")
    if isinstance(array, list | tuple) and not holds_only_numbers(array):
        for each in array:
            refuse_mask(each, fate)


def holds_only_numbers(values: Iterable[object]) -> bool:
    """Whether all are exactly `int`, `float` or `bool`. This is far quicker than a Python loop over them."""
    return {int, float, bool}.issuperset(map(type, values))


def integer(name: str, value: Any, low: float = 0, high: float = math.inf) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise ArgumentError(f"{name} must be an integer, got {show(value)}") from None
    if number < low:
        raise ArgumentError(f"{name} must be at least {low}, got {show(number)}")
    if number > high:
        raise ArgumentError(f"{name} must be at most {high}, got {show(number)}")
    return number


def seconds(name: str, value: object) -> float:
    if not isinstance(value, int | float | np.integer | np.floating) or not value > 0:
        raise ArgumentError(f"{name} must be a positive number of seconds, got {show(value)}")
    return float(value)


def with_padding(array: NDArray[Any]) -> NDArray[Any]:
    """Returns a view whose copy includes the padding bytes of structs.

    NumPy copies structs field by field, and stray bytes between the fields would be mistaken for a write.
    """
    return array if array.dtype.names is None or array.dtype.hasobject else array.view(f"V{array.itemsize}")
