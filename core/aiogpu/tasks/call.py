"""What kernel jobs and function jobs share: getting their arrays to the device, and their results back."""

import asyncio
import itertools
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arguments import Access, Each, Out
from aiogpu.errors import ArgumentError, Error
from aiogpu.kernels.values import show
from aiogpu.memory.data import Data
from aiogpu.memory.foreign import GpuArray, adopt, is_tensor
from aiogpu.memory.operands import DeviceArray, HostArray, InPlace, Operand, Result
from aiogpu.memory.scratch import ALIGNMENT, JOB_SCRATCH, SMALL
from aiogpu.ordering import READ, READ_WRITE
from aiogpu.streams.flags import Mapped
from aiogpu.streams.flight import UNKNOWN, Flight
from aiogpu.streams.rotation import Rotation
from aiogpu.streams.stream import Stream
from aiogpu.tasks import placement
from aiogpu.tasks.routine import Wait
from aiogpu.tasks.task import Task
from aiogpu.workers import notify, release_frames

if TYPE_CHECKING:
    from aiogpu.streams.device import Device

_ANY_LOAD = 1000 * UNKNOWN


class Call(Task):
    __slots__ = ()

    arguments: list[Any]
    modes: list[int]

    def take(self) -> None:
        """Checks and orders its arguments."""
        raise NotImplementedError

    def take_in_full(self) -> None:
        """As `take`, with no short cut."""
        self.take()

    def arrange(self) -> None:
        """Called once it has them all."""
        raise NotImplementedError

    def capture(self, argument: Any, mode: int, *, hidden: bool = False) -> tuple[Any, int]:
        """What stands for an argument from now on, and how it is used. Anything but an array stands for itself."""
        wrapped = type(argument) is Access
        if wrapped:
            argument, mode = argument
        operand: Operand
        if isinstance(argument, np.ndarray):
            operand = self.capture_host(argument, mode, hidden)
        elif type(argument) is Out:
            operand = Result(argument)
        elif type(argument) is Data:
            argument._record(self, mode)
            if argument._lent_on is not None:
                self.tie_to(argument)
            if argument._keeper is None:
                self.operands = self.operands or []
            return argument, mode
        elif isinstance(argument, Mapped):
            return self.capture_flag(argument), READ
        elif type(argument) is Each:
            raise ArgumentError("each() is for map and imap")
        elif isinstance(array := adopt(argument), GpuArray):
            operand = DeviceArray(array, mode)
            self.tie_to(operand)
        elif array is not None:
            operand = self.capture_host(array, mode, hidden)
            operand.is_tensor = is_tensor(argument)
        elif hidden or (wrapped and not isinstance(argument, list | tuple | None)):
            raise ArgumentError(
                f"{'uses=' if hidden else 'read(), write() or rw()'} takes arrays, got {show(argument)}"
            )
        else:
            return argument, mode
        if wrapped and mode != READ and isinstance(operand, HostArray):
            operand.require_writable("an array in write() or rw()")
        self.hold(operand)
        return operand, operand.mode

    def try_capture(self, argument: Any, mode: int) -> tuple[Any, int]:
        """After a bad argument the rest are still taken, so that jobs which need them fail too."""
        try:
            return self.capture(argument, mode)
        except Error as error:
            self.dispatcher.ledger.doom(self, error)
            return None, mode

    def tie_to(self, argument: Data | DeviceArray) -> None:
        self.device = placement.only_choice(self.dispatcher, [argument, *self.arguments], self.device)

    def capture_host(self, array: NDArray[Any], mode: int, hidden: bool) -> HostArray:
        return InPlace(array, mode, self.dispatcher.pinned.pages_of(array)) if hidden else HostArray(array, mode)

    def capture_flag(self, flag: Mapped) -> object:
        return flag

    def take_with(self, uses: Any) -> None:
        if uses is None:
            return self.take()
        self.take_in_full()
        for used in uses if type(uses) in (list, tuple, set) else [uses]:
            argument, mode = self.capture(used, READ_WRITE, hidden=True)
            self.arguments.append(argument)
            self.modes = [*self.modes, mode]
        self.operands = self.operands or []
        return None

    def hold(self, operand: Operand) -> None:
        if self.operands is None:
            self.operands = [operand]
        else:
            self.operands.append(operand)
        operand.borrow(self)

    def alias(self, operands: Iterable[Operand]) -> None:
        """Arrays that are about to be copied apart may not overlap, unless they are one and the same."""
        for first, second in itertools.combinations(operands, 2):
            if first.mode == READ == second.mode or not (first.is_copied or second.is_copied):
                continue
            one, other = first.extent(), second.extent()
            if one is None or other is None or not one.overlaps(other):
                continue
            if first.is_copied != second.is_copied or first.lies_as() != second.lies_as():
                raise ArgumentError(
                    f"two arrays of {self.label} overlap without being the same, and it may write one; pass a copy"
                )
            leader, follower = (second, first) if second.mode != READ else (first, second)
            if follower.root() is not leader.root():
                follower.root().twin = leader.root()

    def data(self) -> list[Data]:
        return [argument for argument in self.arguments if type(argument) is Data]

    def own_operands(self) -> list[Operand]:
        return [operand for operand in self.operands or () if operand.twin is None]

    def lay_out(self, operands: list[Operand]) -> None:
        """Small arrays go through scratch, and the others get blocks."""
        for operand in operands:
            if operand.mode != READ and type(operand) is not Result and len(operands) > 1:
                self.alias(operands)
                break
        room, is_large = JOB_SCRATCH, any(data._keeper is None for data in self.data())
        for operand in operands:
            if operand.is_copied and operand.twin is None:
                if operand.nbytes <= SMALL and operand.nbytes < room and type(operand) is not DeviceArray:
                    operand.in_scratch = True
                    room -= operand.nbytes + ALIGNMENT
                else:
                    operand.needs_block = is_large = True
        if is_large:
            self.check_fit()

    def check_fit(self) -> None:
        sizes = [each.nbytes for each in self.own_operands() if each.needs_block]
        device = self.device or self.dispatcher.roomiest
        device.memory.check_fit(self.label, sizes + [each.nbytes for each in set(self.data())])

    def choose_device(self) -> "Device":
        self.device = device = self.dispatcher.only_device or placement.place(self)
        return device

    def prepare(self, device: "Device") -> None:
        """Takes it out of the way until its memory is ready. That may overlap with the kernels of its producers."""
        if all(data._is_on(device) for data in self.data()) or not self.outwait_producers():
            self.prepared = self.batch_key = None
            self.dispatcher.spawn(self._prepare(device)).add_done_callback(self._prepared)

    async def _prepare(self, device: "Device") -> None:
        data, operands = set(self.data()), self.own_operands()
        blocked = [operand for operand in operands if operand.needs_block]
        await device.open()
        await device.memory.admit(self)
        blocks = await device.memory.reserve(self, data, [operand.nbytes for operand in blocked])
        for operand in operands:
            if operand.pages is not None:
                await self.dispatcher.pinned.pin(operand.pages, device)
        for each in data:
            await each._bring(device, self)
        for operand, block in zip(blocked, blocks, strict=True):
            if self.error is None:
                operand.block = block
                await operand.fill(device, block, self)

    def _prepared(self, preparing: asyncio.Task[None]) -> None:
        self.prepared = True
        self.dispatcher.blame(self, preparing)
        self.dispatcher.ledger.resume(self)

    def chain(self, device: "Device", is_short: bool) -> bool:
        """Deals with a task whose producers are far from their end. Otherwise any stream will do, with events.

        Such a task may stand directly behind a producer. In any other stream it would hold up strangers.
        """
        anchor, ahead, longest = None, 0.0, 0.0
        for flight in self.producers_in_flight():
            stream = flight.stream
            if self.timeout is not None or stream.device.backend.kind != device.backend.kind:
                return self._wait_on_host(device)
            if stream.device is not device and not stream.has_milestone(flight):
                self.line = flight  # until the other device's thread has recorded the event
                stream.device.call(notify, self.dispatcher.loop, self._try_again, flight)
                return True
            remaining = stream.time_until(flight)
            longest = max(longest, remaining)
            if stream.device is device and remaining >= ahead:
                anchor, ahead = flight, remaining
        if longest < device.horizon:
            return False
        if anchor is not None:
            stream = anchor.stream
            is_next = anchor is stream.flights[-1] or (is_short and stream.load - ahead < device.horizon)
            if is_next and stream.has_room(_ANY_LOAD):
                self.board(stream)
                return True
        return self._wait_on_host(device)

    def _try_again(self, line: object) -> None:
        if self.line is line:
            self.dispatcher.ledger.resume(self)

    def _wait_on_host(self, device: "Device") -> bool:
        device.memory.make_way(self)
        return self.outwait_producers()

    def producers_in_flight(self) -> list[Flight]:
        return [
            flight
            for producer in self.producers or ()
            if not producer.ended and (flight := producer.flight) is not None and flight.elapsed is None
        ]

    def preferred_stream(self) -> Stream | None:
        for producer in reversed(self.producers or ()):
            if producer.flight is not None and producer.device is self.device:
                return producer.flight.stream
        return None

    def board(self, stream: Stream) -> None:
        raise NotImplementedError

    def let_followers_go(self) -> None:
        """It is in its stream, so they may join it there, unless it still has something to do or to fail at."""
        if self.timeout is None and not any(operand.writes_host for operand in self.operands or ()):
            self.chainable = True
            if self.followers is not None:
                self.dispatcher.ledger.release(self)

    def land(self) -> None:
        ledger, flight = self.dispatcher.ledger, self.flight
        assert flight is not None
        needs_time = flight.prints
        try:
            for operand in self.operands or ():
                if operand.mode != READ and self.error is None:
                    if operand.in_scratch:
                        operand.take_back(flight.stream.scratch.view)
                    needs_time = needs_time or operand.needs_block
        except Exception as error:
            ledger.fail(self, error)
        if needs_time and self.error is None:
            self.dispatcher.conclude(self, self._collect)
        else:
            ledger.end(self, None if self.error else self.results())

    async def _collect(self) -> Any:
        assert self.device is not None and self.flight is not None
        if self.flight.prints:
            await self.dispatcher.helpers.run(self.flight.stream.milestone(self.flight).marker.flush)
        for operand in self.own_operands():
            if operand.mode != READ and operand.block is not None:
                await operand.collect(self.device, operand.block)
        return self.results()

    def waits_for_loads(self, device: "Device") -> bool:
        """For one that may wait for the host: once it runs no kernel can be loaded, and the host may await one."""
        if not device.backend.stalls or device.gpu.may_wait_for_host():
            return False
        Wait(self.dispatcher, "a load", lambda: self.dispatcher.poller.until(device.gpu.may_wait_for_host)).hold(self)
        return True

    def run_on_worker(self, flight: Flight, work: Callable[[], object]) -> None:
        """For work that may block. It goes through the device's thread, to follow what that has yet to send."""
        flight.stream.device.gpu.hazards.add(flight)
        flight.stream.device.call(flight.stream.worker.post, self._work, flight, [work])

    def _work(self, flight: Flight, box: list[Callable[[], object]]) -> None:
        flight.stream.attempt(flight, box.pop(), ())  # What it holds is free by the time that its end is seen.
        release_frames(flight.error)
        flight.stream.write_ticket(flight)
        notify(self.dispatcher.loop, self._worked, flight)

    def _worked(self, flight: Flight) -> None:
        if not self.ended and flight.error is None:
            self.let_followers_go()
        self.dispatcher.wake()

    def wait_for_work(self, work: asyncio.Task[Any]) -> None:
        """For work that it shares with other tasks, such as a compile."""
        self.line = work
        work.add_done_callback(self._work_done)

    def _work_done(self, work: asyncio.Task[Any]) -> None:
        if self.line is work:
            self.dispatcher.ledger.resume(self)
            self.dispatcher.blame(self, work)

    def results(self) -> Any:
        arrays = [operand.array for operand in self.operands or () if type(operand) is Result]
        return arrays[0] if len(arrays) == 1 else tuple(arrays) or None

    def fetch(self, device: "Device") -> bool:
        """Whether all its `Data` is on the device, or on the way by errand. If not, it will advance again."""
        for data in self.arguments:
            if type(data) is not Data or data._home is device or data._is_on(device):
                continue
            if data._can_arrive() and not device.errand_stream.has_room(device.horizon):
                self.stand_in(device.errands, self._fetch_again)
                return False
            if not data._can_arrive() or not data._arrive(device):
                self.prepare(device)
                return False
        return True

    def _fetch_again(self, stream: Stream) -> None:
        if self.fetch(stream.device):
            self.dispatcher.ledger.resume(self)

    def stand_in(self, rotation: Rotation, board: Callable[[Stream], None]) -> None:
        self.line = place = _Place(self, rotation, board)
        rotation.wait(place, self.priority, self.number)


class _Place:
    """One task's place in a rotation. It is void once the task has been cancelled or promoted."""

    def __init__(self, call: Call, rotation: Rotation, board: Callable[[Stream], None]) -> None:
        self._call = call
        self._rotation = rotation
        self._board = board

    def preferred_stream(self) -> Stream | None:
        stream = self._call.preferred_stream()
        return stream if stream in self._rotation.streams else None

    def board(self, stream: Stream) -> None:
        call = self._call
        if call.line is self:
            call.line = None
            try:
                self._board(stream)
            except Exception as error:
                call.dispatcher.reject(call, error)
