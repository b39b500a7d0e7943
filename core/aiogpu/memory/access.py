"""The task behind `Data.get` and `Data.set`."""

from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu.memory import transfers
from aiogpu.memory.copies import Copies
from aiogpu.memory.operands import HostArray
from aiogpu.memory.scratch import SMALL
from aiogpu.ordering import READ
from aiogpu.streams import errands
from aiogpu.streams.flight import Flight
from aiogpu.tasks.routine import Routine

if TYPE_CHECKING:
    from aiogpu.streams.device import Device


class DataAccess(Routine):
    """If one copy is all that it takes, and a stream is free, it spares its coroutine and the turns that go with it.

    Its argument is the data. Its operand, if it has one, is the caller's array.
    """

    __slots__ = ("_result",)

    def advance(self) -> None:
        (data,) = self.arguments
        is_settled = data._home is not None and all(each.ended for each in self.producers or ())
        self.flight = self._send(data, data._home) if is_settled else None
        if self.flight is None:
            return super().advance()
        self.flight.tasks.append(self)
        self.started = True
        return None

    def _send(self, data: Copies, device: "Device") -> Flight | None:
        self._result: Any = None
        array, keep = self.operands[0] if self.operands else None, data._copies[device]
        if array is None and data.nbytes <= SMALL and errands.has_room(device):
            self._result = np.empty(data.shape, data.dtype)
            return transfers.start_small(device, data._address, self._result, keep)
        if type(array) is not HostArray:
            return None
        if array.mode == READ:
            data._pulls = True
            return transfers.start_pinned(device, data._address, array.source(), keep, upward=True)
        array.begin_write()
        self._result = array.array
        return transfers.start_pinned(device, data._address, array.array, keep, upward=False)

    def land(self) -> None:
        self.dispatcher.ledger.end(self, self._result)

    def forget(self) -> None:
        super().forget()
        self._result = None
