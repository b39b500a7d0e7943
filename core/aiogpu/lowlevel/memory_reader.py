"""Reading a scheduler's memory beside a kernel that never ends."""

import concurrent.futures
import logging
from collections.abc import Iterator
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.pages import Pages
from aiogpu.backends.interface import Queue
from aiogpu.base.arguments import with_padding
from aiogpu.base.workers import Workers
from aiogpu.device.device import Device
from aiogpu.graphs.engines import DeviceRange
from aiogpu.scheduler import Scheduler

_CHUNK = 4 << 20
_BLOCKED_TIME = 1.0  # seconds, after which the copy of a chunk is taken to be waiting for the driver's lock

Region = NDArray[Any] | DeviceRange  # `nbytes` of memory on the host or on a device

_log = logging.getLogger("aiogpu")


class MemoryReader:
    """A reader of regions, which works even beside a kernel that never ends. Make one with `attach`.

    Its streams and pinned memory are made beforehand and used for nothing else, so a copy has nothing to wait for but
    the driver's lock. If a call holds that until the kernel ends, it reads through the backend's `read_while_locked`.
    """

    def __init__(self) -> None:
        self._routes: dict[Device, tuple[Queue, Pages, Workers]] = {}  # of the devices that are not blocked

    @classmethod
    async def attach(cls, scheduler: Scheduler) -> Self:
        reader = cls()
        for device in scheduler.devices:
            await device.open()
            await device.offload(reader._add, device)
        return reader

    def _add(self, device: Device) -> None:
        queue, pages, thread = device.backend.create_queue(), Pages.allocate(_CHUNK), Workers("reader")
        self._routes[device] = queue, pages, thread
        device.undo.extend((queue.close, pages.unpin, thread.stop))
        pages.pin(device.backend)
        _copy(queue, pages, device.small_copy_stream.staging.mirror, 64)  # A stream's first use can block.

    def chunks(self, region: Region) -> Iterator[memoryview]:
        """Yields a region's bytes in chunks, blocking for each. A chunk may overwrite the last."""
        if isinstance(region, DeviceRange):
            for start in range(0, region.nbytes, _CHUNK):
                yield self._read(region.device, region.address + start, min(_CHUNK, region.nbytes - start))
        else:
            raw = np.ascontiguousarray(with_padding(region)).reshape(-1).view(np.uint8).data
            yield from (raw[start : start + _CHUNK] for start in range(0, len(raw), _CHUNK))

    def _read(self, device: Device, address: int, nbytes: int) -> memoryview:
        if device in self._routes:
            (queue, pages, thread), copied = self._routes[device], concurrent.futures.Future[memoryview]()

            def copy() -> None:
                try:
                    copied.set_result(_copy(queue, pages, address, nbytes))
                except Exception as error:
                    copied.set_exception(error)

            thread.post(copy)
            if concurrent.futures.wait([copied], _BLOCKED_TIME).done:
                return copied.result()
            _log.warning("a call is blocked in the driver of device %d; reading in a second context", device.index)
            del self._routes[device]
        return device.backend.read_while_locked(address, nbytes)


def _copy(queue: Queue, pages: Pages, address: int, nbytes: int) -> memoryview:
    queue.copy(pages.address, address, nbytes)
    queue.synchronize()
    return memoryview(pages)[:nbytes]
