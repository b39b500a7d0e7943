"""One value, kept coherent between the host and any number of devices.

The order of tasks keeps a writer apart from every other user. Only readers and evictions overlap, under a lock.
Writers of views also overlap with users of other views, so an array that has views stops all launches while it moves.
"""

import contextlib
import itertools
import weakref
from collections.abc import AsyncIterator, Coroutine
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.data import DataState
from aiogpu.base.arguments import SMALL, Layout
from aiogpu.base.locks import is_locked, lock_for
from aiogpu.base.ordering import READ, WRITE
from aiogpu.base.ranges import Span
from aiogpu.base.workers import notify
from aiogpu.device import small_copies, transfers
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.pool import Block
from aiogpu.device.stream import Stream, Submission
from aiogpu.device.stream_interop import follow_current_streams
from aiogpu.engine.internal_task import InternalTask
from aiogpu.engine.task import Task

_BULKY = 16  # Data is bulky if so many would not fit on a device.


class Copy:
    """A value's block on one device, and whether that holds the current value."""

    __slots__ = ("arrival", "block", "valid")

    def __init__(self, block: Block) -> None:
        self.block = block
        self.valid = False
        self.arrival: Submission | None = None  # the submission that is still filling the block

    async def arrived(self) -> Block:
        if self.arrival is not None:
            await self.arrival.wait_complete()
        return self.block


class _Hold:
    """The token that `hold` returns. It is a class because a plain `object` cannot be weakly referenced."""


class Residency(DataState):
    """The state of a `Data`: its copies on the host and on devices. With no valid copy anywhere, the value is zeros.

    `home` is the device that has the only copy, if a launch needs to know no more than its `address`.
    """

    __slots__ = (
        "_holds",
        "_is_moving",
        "attracts_readers",
        "copies",
        "devices",
        "exported_on",
        "exports",
        "first_device",
        "fresh_for",
        "host",
        "needs_zeros",
        "outgoing",
    )

    def __init__(self, devices: DeviceSet, layout: Layout) -> None:
        super().__init__(devices.shared.task_graph, layout)
        self.devices = devices
        self.copies: dict[Device, Copy] = {}
        self.host: NDArray[Any] | None = None
        self.outgoing: tuple[Device, Copy] | None = None  # an evicted copy that has yet to reach the host
        self.exported_on: Device | None = None  # the device on which it is exported through DLPack
        self.attracts_readers = True  # whether placement should prefer its device for the next reader
        self.first_device: Device | None = None  # where the users of its views go while no device has it
        self.exports = self._holds = 0
        # The task whose result it is, until that is sent. To any other it is zeros, since that one may never run.
        self.fresh_for: Task | None = None
        self.needs_zeros = False  # whether that task is to fill it with zeros first
        self._is_moving = False
        if layout.nbytes > SMALL:
            devices.roomiest.memory.check_fit("this Data", [layout.nbytes])
            if _BULKY * layout.nbytes > min(device.memory.pool.limit for device in devices.all):
                self.plain_for = None  # A job that takes it is checked for whether it can ever fit.

    def record(self, task: Task, mode: int) -> None:
        self.history.record(task, mode)
        if self.exported_on is not None:  # The caller may have work of its own on it.
            follow_current_streams(task, self.exported_on)

    def hold(self) -> object:
        self.check(self.owner)
        token = _Hold()
        self._holds += 1
        weakref.finalize(token, lambda: notify(self.owner.reactor.loop, self._end_hold)).atexit = False
        return token

    def _end_hold(self) -> None:
        self._holds -= 1
        self._drop_if_unwanted()

    def free(self) -> None:
        if not self.is_freed:
            self.is_freed, self.plain_for = True, None
            self._drop_if_unwanted()

    def _drop_if_unwanted(self) -> None:
        if not self.is_freed or self._holds:
            return
        if self.history.is_idle and not is_locked(self):
            self.drop_all()
        elif self.owner.reactor.error is None:
            self.history.record(task := InternalTask(self.owner, "Data.free", self._drop_when_unlocked), WRITE)
            task.enter()

    async def _drop_when_unlocked(self) -> None:
        async with lock_for(self):
            self.drop_all()

    def has_place(self, device: Device) -> bool:
        return device in self.copies

    def is_on(self, device: Device) -> bool:
        return device in self.copies and self.copies[device].valid and not self._is_moving

    def holders(self) -> list[Device]:
        return [device for device, copy in self.copies.items() if copy.valid]

    def add_copy(self, device: Device, block: Block) -> Copy:
        self.home = None
        device.memory.residents.add(self)
        return self.copies.setdefault(device, Copy(block))

    def place_fresh(self, device: Device) -> bool:
        """Gives fresh data a block, valid only once its task is sent. False if no memory is available at once."""
        if device not in self.copies and (block := device.memory.take_at_once(self.nbytes)) is not None:
            self.add_copy(device, block)
        return device in self.copies

    def place_blank(self, device: Device) -> bool:
        """Gives data that is still zeros a block, which its writer is to fill. False if none is at hand."""
        if self.host is not None or self.source() is not None or is_locked(self):
            return False
        if device in self.copies:
            return True
        is_brief = self.nbytes <= SMALL or (self.nbytes <= transfers.MEDIUM and device.memory.admits_all)
        if (block := device.memory.take_at_once(self.nbytes) if is_brief else None) is not None:
            self.add_copy(device, block)
        return block is not None

    def is_one_small_copy(self) -> bool:
        """Whether one small copy can bring the value to a device."""
        elsewhere = self.host is None and (self.outgoing is not None or bool(self.holders()))
        return self.nbytes <= SMALL and not elsewhere and not is_locked(self)

    def send_small_copy(self, device: Device, stream: Stream) -> bool:
        """Sends that small copy. Returns False if no memory is available for it at once."""
        copy = self.copies.get(device)
        if copy is None:
            if (block := device.memory.take_at_once(self.nbytes)) is None:
                return False
            copy = self.add_copy(device, block)
        block = copy.block
        if self.host is None:
            copy.arrival = small_copies.zero(stream, block.address, self.nbytes, block)
        else:
            copy.arrival = small_copies.put(stream, block.address, self.host, block)
            device.shared.moved["host", device.index] += self.nbytes
        copy.arrival.note_initial_value(block.address, self.host)
        copy.valid, self.host = True, None
        return True

    def use(self, device: Device, writes: bool, waits: list[Submission], keeps: list[object]) -> Block:
        """Returns the block for work that is being sent.

        Adds to `waits` the submissions that the work must follow, and to `keeps` what it must keep alive.
        """
        copy = self.copies[device]
        if copy.arrival is not None and copy.arrival.elapsed is None:
            waits.append(copy.arrival)
        else:
            copy.arrival = None
        if writes:
            keeps += self.copies.values()  # Earlier readers may still be running on other devices.
            self.keep_only(device)
        elif copy.arrival is None and self.host is None and len(self.copies) == 1:
            self.home, self.address = device, copy.block.address
        return copy.block

    def keep_only(self, device: Device) -> None:
        """Makes the copy on `device` the only one.

        It is getting a new value, from work that all later users will follow.
        """
        for other in list(self.copies):
            if other is not device:
                self._drop(other)
        copy = self.copies[device]
        copy.valid, copy.arrival = True, None
        self.host, self.outgoing, self.home, self.address = None, None, device, copy.block.address

    def invalidate_others(self, device: Device) -> None:
        """Makes the copy on `device` the only valid one, since a view of it is getting a new value.

        Users of other views do not follow that work, so they keep their blocks, and must still wait for an arrival.
        """
        for other, copy in self.copies.items():
            copy.valid = other is device
        copy = self.copies[device]
        self.host, self.outgoing, self.address = None, None, copy.block.address
        self.home = device if copy.arrival is None else None

    @contextlib.asynccontextmanager
    async def _moving(self) -> AsyncIterator[None]:
        """Keeps the writers of views away from a copy of the whole value: it awaits those in flight, and stops more."""
        was_moving, self._is_moving, self.home = self._is_moving, type(self.history) is Span, None
        try:
            for submission in self._writes_in_flight() if self._is_moving else ():
                with contextlib.suppress(Exception):  # It belongs to that submission's jobs.
                    await submission.wait_complete()
            yield
        finally:
            self._is_moving = was_moving

    def _writes_in_flight(self) -> list[Submission]:
        return [
            submission
            for stream in self.devices.shared.busy_streams
            for submission in stream.submissions
            if any(
                isinstance(argument, Residency) and argument.whole is self and mode != READ
                for task in submission.tasks
                for argument, mode in itertools.zip_longest(task.arguments, task.modes)
            )
        ]

    async def bring(self, device: Device, task: "Task") -> None:
        """Copies the value into its reserved block on the device. Its last writer must have ended."""
        async with lock_for(self):
            if (copy := self.copies.get(device)) is None:  # Nothing orders an empty view, so the block may have gone.
                return
            if not copy.valid and self.fresh_for is not task:
                async with self._moving():
                    await self._fill(device, await copy.arrived(), task)
                copy.valid = True

    async def _fill(self, device: Device, block: Block, task: "Task") -> None:
        if (peer := next(filter(device.can_access, self.holders()), None)) is not None:
            await transfers.copy_between(peer, device, await self.copies[peer].arrived(), block, self.nbytes, task)
        elif (host := await self.fetch_to_host(task)) is not None:
            await transfers.upload(device, block.address, host, block, task)
        else:
            await transfers.zero(device, block, self.nbytes, task)

    async def block_on(self, device: Device) -> Block:
        """Returns its place on the device, once no copy is on its way there."""
        return await self.copies[device].arrived()

    async def fetch_to_host(self, task: Task | None = None) -> NDArray[Any] | None:
        """Returns the value on the host, or None for zeros. The caller holds the lock.

        The host copy is kept, unless the data is exported.
        """
        if self.host is None and self.source() is not None:
            host = np.empty(self.shape, self.dtype)
            async with self._moving():
                await self.download(host, task)
            if self.exported_on is not None:
                return host
            self.host, self.home, self.outgoing = host, None, None
        return self.host

    def source(self) -> tuple[Device, Copy] | None:
        return next(((device, self.copies[device]) for device in self.holders()), self.outgoing)

    async def download(self, array: NDArray[Any], task: Task | None) -> None:
        source = self.whole.source()
        assert source is not None
        block = await source[1].arrived()
        await transfers.download(source[0], block.address + self.start, array, block, task)

    async def read_into(self, array: NDArray[Any], task: Task | None) -> None:
        """Copies the value into an array, from wherever it is."""
        async with lock_for(whole := self.whole):
            if whole.host is None and whole.source() is not None:
                return await self.download(array, task)
            value = np.zeros((), self.dtype) if whole.host is None else self.part_of(whole.host)
            if self.nbytes <= SMALL:
                np.copyto(array, value)
            else:
                await self.owner.reactor.helpers.run(np.copyto, array, value)
        return None

    def part_of(self, host: NDArray[Any]) -> NDArray[Any]:
        """Its own part of the whole array's value on the host."""
        return host if self.whole is self else np.ndarray(self.shape, self.dtype, host, self.start)

    def replace(self, host: NDArray[Any] | None) -> None:
        """Makes `host` the value, which nothing else may be using. The device blocks are kept for the new value."""
        for copy in self.copies.values():
            copy.valid = False
        self.host, self.home, self.outgoing = host, None, None

    def eviction_rank(self, device: Device) -> tuple[bool, int]:
        """The sort key for eviction: copies that can simply be dropped go first, then the least recently used."""
        return self._is_only_copy(device), self.history.latest.number

    def _is_only_copy(self, device: Device) -> bool:
        return self.host is None and self.holders() == [device]

    def evict(self, device: Device) -> Coroutine[Any, Any, None] | None:
        """Starts to evict the copy on `device`, or returns None if it must stay.

        The memory is free once the returned coroutine has run.
        """
        if device not in self.copies or self.exported_on is device or is_locked(self):
            return None
        if self._is_only_copy(device):
            self.outgoing = device, self.copies[device]
        self._drop(device)
        return self._finish_eviction(lock_for(self))

    async def _finish_eviction(self, lock: Any) -> None:
        async with lock:
            if self.outgoing is not None:
                await self.fetch_to_host()

    def _drop(self, device: Device) -> None:
        self.home = None
        del self.copies[device]
        device.memory.residents.discard(self)

    def drop_all(self) -> None:
        for device in list(self.copies):
            self._drop(device)
        self.host = self.outgoing = None
