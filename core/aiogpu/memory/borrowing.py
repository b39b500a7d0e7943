"""Marks NumPy arrays read-only while jobs hold them, so that a write in the meantime raises."""

import contextlib
import sys
from collections import Counter
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.memory.scratch import SMALL

_marks: Counter[int] = Counter()  # by the id of the array, which its borrowers keep alive
_marked_roots: Counter[int] = Counter()
_exempt_roots: Counter[int] = Counter()


class Counted:
    """The base of an array whose owner cannot be marked, but counts the writes to it, as a tensor does."""

    def __init__(self, array: NDArray[Any], count_writes: Callable[[], int]) -> None:
        self.__array_interface__ = array.__array_interface__
        self.array = array
        self.count_writes = count_writes


class Loan:
    """Inputs of a call that is no job, under the rule for jobs: small ones are copied, and the others marked."""

    def __init__(self, arrays: Iterable[NDArray[Any]]) -> None:
        self._arrays = [array.copy() if array.nbytes <= SMALL else array for array in arrays]

    def __enter__(self) -> list[NDArray[Any]]:
        self._marked = [array for array in self._arrays if array.nbytes > SMALL and mark(array)]
        return self._arrays

    def __exit__(self, *_: object) -> None:
        for array in self._marked:
            unmark(array)


def from_cpu_tensor(tensor: Any, dtype: np.dtype[Any]) -> NDArray[Any]:
    is_plain = dtype.kind in "biufc" and dtype.isbuiltin == 1  # DLPack to NumPy lacks bfloat16.
    array = np.from_dlpack(
        tensor if is_plain else tensor.view(getattr(sys.modules["torch"], f"int{8 * dtype.itemsize}"))
    )
    # A tensor shares its count of writes with its views, so that of a part would also rise with the other parts.
    is_whole = array.nbytes > SMALL and array.nbytes == tensor.untyped_storage().nbytes() and all(array.strides)
    if is_whole and not tensor.is_inference():
        array = np.asarray(Counted(array, lambda: tensor._version))
    return array if is_plain else array.view(dtype)


def watch(array: NDArray[Any]) -> Callable[[], bool] | None:
    """What will tell whether its owner has written it since now."""
    owner: object = _root(array).base
    if not isinstance(owner, Counted) or owner.array.nbytes != array.nbytes:
        return None
    writes = owner.count_writes()
    return lambda: owner.count_writes() != writes


def mark(array: NDArray[Any]) -> bool:
    """Says whether it did, in which case the caller must `unmark` it."""
    if id(_root(array)) in _exempt_roots:
        return False
    if id(array) not in _marks:
        if not array.flags.writeable or not _allow_writes(array):  # Some, such as a tensor's, could not be undone.
            return False
        array.flags.writeable = False
    _marks[id(array)] += 1
    _marked_roots[id(_root(array))] += 1
    return True


def unmark(array: NDArray[Any]) -> None:
    _count_down(_marked_roots, id(_root(array)))
    if not _count_down(_marks, id(array)):
        _allow_writes(array)


def exempt(array: NDArray[Any]) -> None:
    """A job will write it through the caller's own object, so later jobs may not mark it."""
    _exempt_roots[id(_root(array))] += 1


def end_exemption(array: NDArray[Any]) -> None:
    _count_down(_exempt_roots, id(_root(array)))


def writable(array: NDArray[Any]) -> NDArray[Any] | None:
    """A view that stays writable whatever is marked. None if the array is read-only by its owner's choice.

    A view that was taken of a marked array is born read-only, and that is not its owner's choice.
    """
    if array.flags.writeable:
        return array.view(np.ndarray)
    is_broadcast = any(length > 1 and not step for length, step in zip(array.shape, array.strides, strict=True))
    if id(_root(array)) not in _marked_roots or is_broadcast:
        return None
    interface = {
        "data": (array.ctypes.data, False),
        "shape": array.shape,
        "strides": array.strides,
        "typestr": f"V{array.itemsize}",
    }
    return np.asarray(SimpleNamespace(__array_interface__=interface, owner=array)).view(array.dtype)


def _allow_writes(array: NDArray[Any]) -> bool:
    """NumPy refuses that to a view of a read-only array, so a marked base is let off for a moment."""
    with contextlib.ExitStack() as stack:
        base = array.base
        if isinstance(base, np.ndarray) and id(base) in _marks and _allow_writes(base):
            stack.callback(base.setflags, write=False)
        try:
            array.flags.writeable = True
        except ValueError:
            return False
    return True


def _root(array: NDArray[Any]) -> NDArray[Any]:
    while isinstance(array.base, np.ndarray):
        array = array.base
    return array


def _count_down(counter: Counter[int], key: int) -> int:
    counter[key] -= 1
    if not counter[key]:
        del counter[key]
    return counter[key]
