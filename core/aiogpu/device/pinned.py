"""The scheduler's pinned host memory: the arrays of `pinned`, flags, staging buffers and large results."""

import asyncio
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.pages import Pages, keep_while
from aiogpu.base.arguments import SMALL, Layout
from aiogpu.base.errors import OutOfMemoryError
from aiogpu.base.locks import is_locked, lock_for
from aiogpu.device.driver import DeviceDriver
from aiogpu.device.pool import Block, Pool
from aiogpu.engine.internal_task import InternalTask

COPIED_AT_SUBMIT = 8 << 20  # the most bytes of a function's plain call, which the loop copies in under a millisecond
LARGEST_HEAP_COPY = 32 << 10  # Larger copies would often get fresh pages from the allocator, and fault on each.


class PinnedMemory:
    """A scheduler's pool of pinned host memory, within `pinned_limit`."""

    def __init__(self, devices: Sequence[DeviceDriver], limit: int) -> None:
        self.pool = Pool(limit)
        self._devices = devices
        self._retired: list[Pages] = []  # out of the pool, but still pinned
        self._recent_results: deque[int] = deque(maxlen=16)
        self._recent_copies: deque[int] = deque(maxlen=16)
        self._pinning: asyncio.Task[None] | None = None  # of a block for later copies

    def pages_of(self, array: NDArray[Any]) -> Pages | None:
        pages = Pages.under(array)
        return pages if pages is not None and pages.pinned_by is self else None

    def array(self, layout: Layout) -> NDArray[Any]:
        """Returns an array of zeros from the pool. Its pages may not be pinned yet."""
        size = self.pool.block_size(layout.nbytes)
        # Fresh pages are zeros already. To clear large used ones would hold up the loop.
        block = self.take(size, reuse=layout.nbytes <= 16 * SMALL)
        if block is None:
            raise OutOfMemoryError(
                f"{layout.nbytes:,} more bytes of pinned memory would pass pinned_limit: "
                f"{self.pool.used:,} of {self.pool.limit:,} are in use"
            )
        array = self.view(block, layout)
        if layout.nbytes <= 16 * SMALL:
            array.reshape(-1).view(np.uint8)[:] = 0
        return array

    async def pinned_array(self, layout: Layout, device: DeviceDriver) -> NDArray[Any]:
        array = self.array(layout)
        pages = self.pages_of(array)
        assert pages is not None
        await self.pin(pages, device)
        return array

    def reachable_array(self, layout: Layout) -> NDArray[Any]:
        """Returns an array of zeros that is pinned before any later job starts.

        A job may reach it through a pointer that we cannot see.
        """
        array, gpu = self.array(layout), next((each for each in self._devices if each.backend.is_gpu), None)
        pages = self.pages_of(array)
        if gpu is not None and pages is not None and not self.pin_at_once(pages, gpu):
            gpu.reactor.admit()
            pinning = InternalTask(gpu.task_graph, "pinning", lambda: self.pin(pages, gpu))
            pinning.enter()
            gpu.task_graph.gates = [pinning]  # It already follows the gates that it replaces.
        return array

    def result(self, layout: Layout) -> NDArray[Any]:
        """An array for a download to fill. For a size that recurs it is pinned, which spares the staging copy."""
        block = self._take_if_recurring(layout.nbytes, self._recent_results) if layout.nbytes > SMALL else None
        return np.empty(layout.shape, layout.dtype) if block is None else self.result_in(block, layout)

    def result_in(self, block: Block, layout: Layout) -> NDArray[Any]:
        """Returns a result array that lies in a pinned block, and keeps it."""
        return self.view(block, layout, is_result=True)

    def take_pinned(self, nbytes: int, device: DeviceDriver) -> Block | None:
        """Returns a block that is pinned already, if there is one. For a size that recurs, it pins one for later."""
        if self._pinning is not None and not self._pinning.done():  # Each copy of a burst would pin one more.
            return None
        block = self._take_if_recurring(nbytes, self._recent_copies)
        if block is None or device.backend.kind in block.slab.handle.pins:
            return block
        self._pinning = device.reactor.spawn(self._pin_under(block, device))
        return None

    def _take_if_recurring(self, nbytes: int, recent: deque[int]) -> Block | None:
        """Returns a free block, or for a size among the `recent` a new one: to pin it costs more than one copy."""
        size = self.pool.block_size(nbytes)
        if self.pool.used + size > self.pool.limit // 2:
            return None
        block = self.take(size) if size in recent else self.pool.take(size)
        recent.append(size)
        return block

    def copy_of(self, array: NDArray[Any], device: DeviceDriver | None, blocks: list[object]) -> NDArray[Any]:
        """Returns a C-ordered copy, which lasts as long as what this adds to `blocks`.

        A large copy is made in the pool if that has room. For a `device`, its pages are pinned in the background.
        """
        size = self.pool.block_size(array.nbytes) if array.nbytes > LARGEST_HEAP_COPY else 0
        if not size or self.pool.used + size > self.pool.limit // 2 or (block := self.take(size)) is None:
            return array.copy()
        blocks.append(block)
        pages: Pages = block.slab.handle
        if device is not None and device.backend.kind not in pages.pins:
            device.reactor.spawn(self._pin_under(block, device))
        copy: NDArray[Any] = np.ndarray(array.shape, array.dtype, pages, block.address - pages.address)
        copy[...] = array
        return copy

    async def _pin_under(self, block: Block, device: DeviceDriver) -> None:
        """Holds the block meanwhile, since the pool could otherwise drop its pages."""
        await self.pin(block.slab.handle, device)

    def take(self, size: int, *, reuse: bool = True) -> Block | None:
        pool = self.pool
        if reuse and (block := pool.take(size)) is not None:
            return block
        if pool.used + size > pool.limit:
            return None
        self._retired += (slab.handle for slab in pool.trim(down_to=pool.limit - pool.slab_size(size)))
        pages = Pages.allocate(pool.slab_size(size))
        pages.pinned_by = self
        self._devices[0].reactor.trim_later()
        return pool.take_from(pool.add(pages.address, size, pages))

    @staticmethod
    def view(block: Block, layout: Layout, *, is_result: bool = False) -> NDArray[Any]:
        keep_while(root := bytes_of(block, layout.nbytes), block, is_result=is_result)  # Every view keeps `root` alive.
        return root.view(layout.dtype).reshape(layout.shape)

    def pin_at_once(self, pages: Pages, device: DeviceDriver) -> bool:
        """Pins the pages on this thread if they are few and the driver is free. Returns whether they are pinned."""
        if len(pages) <= SMALL and device.is_open and device.driver_is_free and not is_locked(self):
            pages.pin(device.backend)
        return device.backend.kind in pages.pins

    async def pin(self, pages: Pages, device: DeviceDriver) -> None:
        if device.backend.kind not in pages.pins:
            await device.open()
            async with lock_for(self):
                if self._retired and not device.gpu.long_submissions():
                    await self._unpin_retired(device)
                await device.offload(pages.pin, device.backend)

    async def trim(self, idle_for: float) -> None:
        self._retired += (slab.handle for slab in self.pool.trim(idle_for=idle_for))
        self._retired = [pages for pages in self._retired if pages.pins]
        opened = [device for device in self._devices if device.is_open]
        if self._retired and not any(device.gpu.hazards for device in opened):
            await self._unpin_retired(opened[0])

    @property
    def is_empty(self) -> bool:
        return not self.pool.reserved and not self._retired

    async def _unpin_retired(self, device: DeviceDriver) -> None:
        while self._retired:
            await device.offload(self._retired.pop().unpin)

    def close(self) -> None:
        """Unpins all pages. Arrays that the caller still holds stay valid, as ordinary memory."""
        for pages in (*self._retired, *(slab.handle for slab in self.pool.slabs)):
            pages.unpin()
            pages.pinned_by = None
        self._retired, self.pool = [], Pool(self.pool.limit)


def bytes_of(block: Block, count: int) -> NDArray[np.uint8]:
    """A view of the first `count` bytes of a block of host memory."""
    pages: Pages = block.slab.handle
    return np.frombuffer(pages, np.uint8, count, block.address - pages.address)
