"""Mapped memory through which a running kernel and the host signal each other."""

from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arguments import integer, layout

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher


class Mapped:
    """Jobs that share one of these are not ordered by it, and each is launched alone."""

    def __init__(self, dispatcher: "Dispatcher", length: int, dtype: str) -> None:
        self._dispatcher = dispatcher
        self._array: NDArray[Any] = dispatcher.pinned.array(layout(length, dtype))


class Flag(Mapped):
    """A 64-bit word, which a kernel takes as `volatile unsigned long long*`. Let one side write it."""

    def __init__(self, dispatcher: "Dispatcher") -> None:
        super().__init__(dispatcher, 1, "uint64")
        self._word = self._array.data

    def __repr__(self) -> str:
        return f"<Flag {self.value}>"

    @property
    def value(self) -> int:
        return self._word[0]

    @value.setter
    def value(self, value: int) -> None:
        self._word[0] = integer("a flag's value", value, 0, 2**64 - 1)

    async def wait(self, at_least: int = 1) -> int:
        """Returns the value, once it is `at_least`."""
        word, wanted = self._word, integer("at_least", at_least)
        await self._dispatcher.poller.until(lambda: word[0] >= wanted)
        return self.value


class Checkbits(Mapped):
    """One byte for each block of a kernel, which takes them as `volatile unsigned char*` and sets its own."""

    def __init__(self, dispatcher: "Dispatcher", blocks: int) -> None:
        super().__init__(dispatcher, integer("blocks", blocks, 1), "uint8")

    def __repr__(self) -> str:
        return f"<Checkbits {self.progress} of {len(self)}>"

    def __len__(self) -> int:
        return len(self._array)

    @property
    def progress(self) -> int:
        """How many are set."""
        return int(np.count_nonzero(self._array))

    def clear(self) -> None:
        self._array[:] = 0

    async def wait(self) -> None:
        """Waits until all are set."""
        await self._dispatcher.poller.until(self._array.all)
