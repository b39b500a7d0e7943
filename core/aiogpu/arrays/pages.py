"""Host memory that devices can be given."""

import contextlib
import functools
import mmap
import weakref
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.backends.interface import Backend
from aiogpu.base.errors import OutOfMemoryError

_roots: dict[int, tuple[bool, object, object]] = {}  # by id: whether it is a result, its block, and a weak reference


def keep_while(root: NDArray[Any], block: object, *, is_result: bool) -> None:
    """Keeps a block for as long as the array on it lives. A result counts as an array that is not pinned."""
    _roots[id(root)] = is_result, block, weakref.ref(root, functools.partial(_roots.pop, id(root)))


def is_result(array: NDArray[Any]) -> bool:
    return id(array.base) in _roots and _roots[id(array.base)][0]


class Pages(mmap.mmap):
    """Anonymous host pages, which are pinned when a device first needs them.

    Allocating them needs no driver call, so it cannot block.
    """

    address: int
    pins: dict[str, Backend]  # by kind of device
    pinned_by: object = None  # whoever will unpin them

    @classmethod
    def allocate(cls, nbytes: int) -> "Pages":
        try:
            pages = cls(-1, nbytes + -nbytes % mmap.PAGESIZE, flags=mmap.MAP_PRIVATE)
        except (OSError, OverflowError) as error:
            raise OutOfMemoryError(f"the host has no room for {nbytes:,} bytes: {error}") from None
        with contextlib.suppress(AttributeError, OSError):
            pages.madvise(mmap.MADV_HUGEPAGE)  # Such pages pin faster, and copy at the full speed of the bus.
        pages.address, pages.pins = np.frombuffer(pages, np.uint8).ctypes.data, {}
        return pages

    @staticmethod
    def under(array: NDArray[Any]) -> "Pages | None":
        owner: Any = array.base
        while isinstance(owner, np.ndarray):
            owner = owner.base
        return owner.obj if type(owner) is memoryview and type(owner.obj) is Pages else None

    def pin(self, backend: Backend) -> None:
        if backend.kind not in self.pins:
            backend.pin(self.address, len(self))
            self.pins[backend.kind] = backend

    def unpin(self) -> None:
        while self.pins:
            self.pins.popitem()[1].unpin(self.address)
