"""Fills and small copies. They have a stream of their own, so that they never stand behind a kernel or a large copy."""

import asyncio
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.memory.scratch import ZEROS
from aiogpu.streams.flight import Flight
from aiogpu.streams.stream import Stream

if TYPE_CHECKING:
    from aiogpu.streams.device import Device

_EXPECTED = 2e-6

Errand = Callable[[Stream, int, Any, object], Flight]


def zero(stream: Stream, address: int, nbytes: int, keep: object) -> Flight:
    flight = _board(stream, keep)
    stream.send(flight, stream.queue.zero, address, nbytes)
    return flight


def put(stream: Stream, address: int, array: NDArray[Any], keep: object) -> Flight:
    flight, scratch = _board(stream, keep), stream.scratch
    stream.send(flight, stream.queue.copy, address, scratch.address + scratch.put(array.tobytes()), array.nbytes)
    return flight


def fetch(stream: Stream, address: int, array: NDArray[Any], keep: object) -> Flight:
    flight, scratch = _board(stream, keep), stream.scratch
    offset = scratch.put(ZEROS[: array.nbytes])
    stream.send(flight, stream.queue.copy, scratch.address + offset, address, array.nbytes)
    flight.on_landing(functools.partial(np.copyto, array, np.ndarray(array.shape, array.dtype, scratch.view, offset)))
    return flight


def _board(stream: Stream, keep: object) -> Flight:
    flight = stream.board(None, _EXPECTED, True)
    flight.is_copy = True
    flight.keeps = (flight.keeps, keep)
    return flight


async def run(device: "Device", errand: Errand, address: int, what: Any, keep: object) -> None:
    """Waits for room in the stream, and then for the errand's end."""
    device.dispatcher.check()
    device.dispatcher.wake()
    if has_room(device):
        return await errand(device.errand_stream, address, what, keep).landing()
    waiter = _Waiter()
    waiter.start = lambda stream: errand(stream, address, what, keep)
    device.errands.wait(waiter, 0, 0)
    return await (await waiter).landing()


def has_room(device: "Device") -> bool:
    return not device.errands.waiters and device.errand_stream.has_room(device.horizon)


class _Waiter(asyncio.Future[Flight]):
    start: Callable[[Stream], Flight]

    def preferred_stream(self) -> None:
        return None

    def board(self, stream: Stream) -> None:
        if not self.done():
            self.set_result(self.start(stream))
