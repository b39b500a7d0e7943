"""What `Data` is to every executor: a handle for the caller, and the state behind it that tasks hold."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NoReturn, Self

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.indexing import reshaped, select
from aiogpu.arrays.interop import GpuArray, adopt
from aiogpu.base.arguments import Layout, refuse_mask
from aiogpu.base.errors import ArgumentError, DataLostError
from aiogpu.base.ordering import History
from aiogpu.base.ranges import Ranges, Span
from aiogpu.base.values import Unfit, cast, gather, show


class ArrayArgument:
    """The base of what stands for an array among a task's or a step's arguments."""

    __slots__ = ()
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    nbytes: int
    start = 0  # the offset in bytes of a view from the start of its whole array
    feeds_scalars = False  # whether the device can read a scalar parameter from it

    def host_values(self) -> NDArray[Any] | None:
        """Its values, if they are on the host and a scalar parameter can be given them."""
        return None


class DataState(ArrayArgument):
    """The state of one `Data`: its layout, the history of its uses, and the task graph that owns it.

    While `home` is a device or a connection, a plain job there can use `address` for it, with no further step.
    """

    __slots__ = (
        "__weakref__",
        "address",
        "dtype",
        "history",
        "home",
        "is_freed",
        "nbytes",
        "owner",
        "plain_for",
        "shape",
    )
    public_name = "Data"

    def __init__(self, owner: Any, layout: Layout) -> None:
        self.shape, self.dtype, self.nbytes = layout
        self.owner = owner
        self.plain_for = owner  # None while a job that takes it must be bound in full
        self.history = History()
        self.home: Any = None
        self.address: Any = 0
        self.is_freed = False

    def __repr__(self) -> str:
        return f"<{self.public_name} {self.shape} {self.dtype}{' freed' * self.is_freed}>"

    @property
    def whole(self) -> Any:
        """The state of the array that it is a view of, or else itself."""
        return self

    def span(self, start: int, nbytes: int) -> Span:
        """Returns the history of a range of this whole array, which from now on is ordered by ranges."""
        if not isinstance(self.history, Span):
            self.history = Span(Ranges(self.nbytes, self.history, self.owner.add_join), 0, self.nbytes)
        return Span(self.history.ranges, start, start + nbytes)

    def check(self, owner: object) -> None:
        if self.is_freed:
            raise DataLostError(f"{self!r} cannot be used after free()")
        self.check_owner(owner)

    def check_owner(self, owner: object) -> None:
        if self.owner is not owner:
            if self.owner.reactor.error is not None:
                raise DataLostError(f"{self!r} was lost when its scheduler closed")
            raise ArgumentError(f"{self!r} belongs to another scheduler")

    def check_value(self, array: NDArray[Any] | GpuArray) -> None:
        if (array.shape, array.dtype) != (self.shape, self.dtype):
            raise ArgumentError(
                f"this Data takes an array of {self.dtype} with shape {self.shape}, "
                f"got one of {array.dtype} with shape {array.shape}"
            )

    def record(self, task: Any, mode: int) -> None:
        """Orders a task after the uses that it conflicts with."""
        self.history.record(task, mode)

    def hold(self) -> object:
        """Returns a token for a graph to keep. While the token lives, `free` leaves the contents in place."""
        return None


class BaseData:
    """The base of `Data` and of the client's `RemoteData`. `state` is no part of their API."""

    __slots__ = ("__weakref__", "dtype", "nbytes", "shape", "state")

    def __init__(self, state: DataState) -> None:
        self.state = state
        self.shape, self.dtype, self.nbytes = state.shape, state.dtype, state.nbytes

    def __repr__(self) -> str:
        return repr(self.state)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __bool__(self) -> bool:
        """True, whatever its length."""
        return True

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError(f"{self!r} has no axis, so it has no length")
        return self.shape[0]

    def __iter__(self) -> Iterator[Self]:
        count, state = len(self), self.state
        state.check(state.owner)
        row = Layout(self.shape[1:], self.dtype, self.nbytes // (count or 1))
        return (self._view(state.start + index * row.nbytes, row) for index in range(count))

    def __getitem__(self, index: Any) -> Self:
        """Returns a view of a row, or of a range of rows."""
        offset, layout = select(Layout(self.shape, self.dtype, self.nbytes), index)
        self.state.check(self.state.owner)
        return self._view(self.state.start + offset, layout)

    def reshape(self, *shape: Any) -> Self:
        """Returns a view with another shape, in which one length may be -1."""
        layout = reshaped(Layout(self.shape, self.dtype, self.nbytes), shape)
        self.state.check(self.state.owner)
        return self._view(self.state.start, layout)

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        """Refuses, since NumPy would otherwise make an array of objects from its rows."""
        raise TypeError(f"{self!r} is not on the host; await its get() first")

    def _view(self, start: int, layout: Layout) -> Self:
        """Returns a view that begins `start` bytes into the whole array."""
        raise ArgumentError(f"{self!r} has no views")

    def _check_out(self, out: object) -> None:
        if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (self.shape, self.dtype):
            raise ArgumentError(f"out must be an array of {self.dtype} with shape {self.shape}, got {show(out)}")
        refuse_mask(out, "filled from data")


def any_conflict(read: Iterable[DataState], written: Iterable[DataState]) -> bool:
    """Whether one of `written` overlaps another, or one of `read`."""
    groups = ((read, False), (written, True))
    uses = sorted((id(data.whole), data.start, data.nbytes, writes) for group, writes in groups for data in group)
    current = used_to = written_to = 0
    for whole, start, nbytes, writes in uses:
        if whole != current:
            current, used_to, written_to = whole, 0, 0
        if start < (used_to if writes else written_to):
            return True
        used_to = max(used_to, start + nbytes)
        written_to = start + nbytes if writes else written_to
    return False


def as_array(values: Any, dtype: np.dtype[Any] | None = None) -> NDArray[Any] | GpuArray:
    """Returns `values` as an array. Numbers and lists are cast to `dtype`; an array keeps its own dtype."""
    if isinstance(values, BaseData):
        raise ArgumentError(f"expected an array or a list, got {values!r}; await its get() first")
    refuse_mask(values, "kept as data")
    array = values if isinstance(values, np.ndarray) else adopt(values)
    try:
        return array if array is not None else gather(values) if dtype is None else to_dtype(values, dtype)
    except Unfit as got:
        raise ArgumentError(f"expected an array, or numbers that fit {dtype or 'one'}, got {got}") from None


def to_dtype(values: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    array = gather(values)
    return array if array.dtype == dtype else cast(array, dtype)
