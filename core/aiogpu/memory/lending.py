"""DLPack export of `Data`. While the consumer's array lives, the data stays on its device and its jobs go there."""

import contextlib
import weakref
from typing import TYPE_CHECKING, Any

from aiogpu.errors import BusyError
from aiogpu.memory.foreign import cuda_backend, current_streams
from aiogpu.memory.locks import is_locked
from aiogpu.memory.pool import Block
from aiogpu.ordering import WRITE, Extent, Region
from aiogpu.streams.flight import Flight
from aiogpu.streams.foreign import follow_current_streams, follow_streams
from aiogpu.tasks.routine import Routine
from aiogpu.workers import notify

if TYPE_CHECKING:
    from aiogpu.memory.data import Data
    from aiogpu.streams.device import Device

_DLPACK_CPU, _DLPACK_CUDA = 1, 2
_NO_STREAM = -1
_RETURN = "the return of shared data"


class _Loan:
    """The owner of the exported array."""

    def __init__(self, block: Block) -> None:
        self.block = block


def lender(data: "Data") -> "Device":
    data._dispatcher.hurry()
    return data._lent_on or next(iter(data._holders()), None) or data._dispatcher.devices[0]


def dlpack_device(device: "Device") -> tuple[int, int]:
    return (_DLPACK_CUDA, device.backend.ordinal) if device.backend.kind == "cuda" else (_DLPACK_CPU, 0)


def export(data: "Data", stream: int | None, options: dict[str, Any]) -> Any:
    """The protocol has no await, so whatever this has to wait for blocks the loop."""
    device = lender(data)
    flights = _flights_ahead(data)
    if not data._is_on(device):
        _bring_now(data, device)
    keeps: list[object] = []
    block = data._use(device, True, flights, keeps)
    markers = [device.marker_after(flight) for flight in flights]
    if flights:
        flights[-1].keeps = (flights[-1].keeps, keeps)
    array = device.backend.array(block.address, data.shape, data.dtype, None, _lend(data, device, block))
    # For a consumer on the host, CuPy makes a copy in whichever stream is current.
    if device.backend.kind == "cpu" or options.get("dl_device") == (_DLPACK_CPU, 0):
        for marker in markers:
            marker.wait()
        return array.__dlpack__(**options)
    if stream != _NO_STREAM:
        cuda_backend().hold_foreign(stream or 0, device.backend.ordinal, markers)
    return array.__dlpack__(stream=_NO_STREAM, **options)


def _flights_ahead(data: "Data") -> list[Flight]:
    """Readers too, since the consumer may write."""
    flights = []
    for task in (data._history.writer, *data._history.readers):
        if task.ended or task.name is _RETURN:
            continue
        if not task.chainable:
            raise BusyError(f"{data!r} cannot be shared yet: await {task.label}, which uses it")
        flights.append(task.flight)
    return flights


def _bring_now(data: "Data", device: "Device") -> None:
    device.open_now()
    if is_locked(data) or data._outgoing is not None:
        raise BusyError(f"{data!r} cannot be shared while it is moving to the host")
    block = data._copies[device].block if data._has_place(device) else device.memory.take_now(data.nbytes)
    with contextlib.closing(device.backend.create_queue()) as queue:
        if (arrival := data._add_copy(device, block).arrival) is not None:
            device.marker_after(arrival).wait()
        if data._host is None:
            queue.zero(block.address, data.nbytes)
        else:
            queue.copy(block.address, data._host.ctypes.data, data.nbytes)
        queue.synchronize()
    data._keep_only(device)


def _lend(data: "Data", device: "Device", block: Block) -> _Loan:
    dispatcher, loan = data._dispatcher, _Loan(block)
    extent = Extent(block.address, block.address + data.nbytes)
    region = dispatcher.regions.enter(extent, written=True, history=data._history)
    data._lent_on, data._keeper = device, None
    data._loans += 1
    streams = current_streams(device.backend.ordinal) if device.backend.kind == "cuda" else {}
    ending = weakref.finalize(loan, lambda: notify(dispatcher.loop, _take_back, data, region, block, streams))
    ending.atexit = False
    return loan


def _take_back(data: "Data", region: Region, block: Block, streams: dict[int, object]) -> None:
    """The consumer has dropped its array, but may still have work on it in flight."""
    dispatcher, device = data._dispatcher, data._lent_on
    assert device is not None
    dispatcher.regions.leave(region)
    if dispatcher.error is None:
        routine = Routine(dispatcher, _RETURN)
        routine.arguments = [data, block]
        follow_current_streams(routine, device)
        follow_streams(routine, device, streams)
        if routine.waiting:
            data._history.record(routine, WRITE)
            routine.enter()
    data._loans -= 1
    if not data._loans:
        data._lent_on, data._keeper = None, None if data._freed else dispatcher
