"""Views of `Data`. A view is ordered by its own bytes, and moves between devices with the whole array."""

from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from aiogpu.base.arguments import Layout
from aiogpu.base.locks import lock_for
from aiogpu.device import transfers
from aiogpu.device.device import Device
from aiogpu.device.pool import Block
from aiogpu.device.residency import Residency
from aiogpu.device.stream import Submission
from aiogpu.engine.task import Task


class _Part:
    """A block from some offset on. It serves wherever a block is only held and asked for its address."""

    __slots__ = ("address", "block")

    def __init__(self, block: Block, offset: int) -> None:
        self.block, self.address = block, block.address + offset


class View(Residency):
    """The state of a view. It has what a launch needs; to reserve, move or evict it, use `whole`."""

    __slots__ = ("_is_freed", "start", "whole")
    whole: Residency

    def __init__(self, whole: Residency, start: int, layout: Layout) -> None:
        self.whole, self.start = whole, start
        self.shape, self.dtype, self.nbytes = layout
        self.owner, self.devices, self.copies = whole.owner, whole.devices, whole.copies
        self.history = whole.span(start, layout.nbytes)
        self._is_freed, self.fresh_for = False, None
        self._holds = 0

    @property
    def is_freed(self) -> bool:  # type: ignore[override]
        return self._is_freed or self.whole.is_freed

    @property
    def plain_for(self) -> Any:
        return None if self._is_freed else self.whole.plain_for

    @property
    def home(self) -> Any:
        return self.whole.home

    @property
    def address(self) -> Any:
        return self.whole.address + self.start

    @property
    def exported_on(self) -> Device | None:  # type: ignore[override]
        return self.whole.exported_on

    @property
    def is_held(self) -> bool:
        return self._holds > 0

    def hold(self) -> object:
        return super().hold(), self.whole.hold()

    def free(self) -> None:
        """Ends the use of this view alone."""
        self._is_freed = True

    def _drop_if_unwanted(self) -> None:
        """Does nothing: the memory is the whole array's."""

    def is_on(self, device: Device) -> bool:
        return self.whole.is_on(device)

    def use(self, device: Device, writes: bool, waits: list[Submission], keeps: list[object]) -> Block:
        block = self.whole.use(device, False, waits, keeps)
        if writes:
            self.whole.invalidate_others(device)
        return cast(Block, _Part(block, self.start))

    async def block_on(self, device: Device) -> Block:
        return cast(Block, _Part(await super().block_on(device), self.start))

    async def block_to_fill(self, device: Device) -> Block:
        """Returns its place on a device that has the value, for a copy that is made under the whole array's lock."""
        self.whole.invalidate_others(device)
        return await self.block_on(device)

    async def store(self, values: NDArray[Any], task: Task) -> None:
        """Writes its bytes wherever the whole array is."""
        whole = self.whole
        async with lock_for(whole):
            if holders := whole.holders():
                block = await self.block_to_fill(holders[0])
                await transfers.upload(holders[0], block.address, values, block, task)
            else:
                host = await whole.fetch_to_host(task)
                whole.replace(host := np.zeros(whole.shape, whole.dtype) if host is None else host)
                await transfers.copy_on_host(self.devices.shared, self.part_of(host), values)
