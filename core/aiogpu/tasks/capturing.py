"""How a job takes its arguments at `submit`: what stands for each array, and whom it makes the job follow."""

import itertools
from collections.abc import Iterable
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arguments import Access, Each, Out, refuse_mask
from aiogpu.errors import ArgumentError, Error
from aiogpu.kernels.values import show
from aiogpu.memory.data import Data
from aiogpu.memory.device_operands import DeviceArray
from aiogpu.memory.foreign import GpuArray, adopt, is_tensor
from aiogpu.memory.operands import HostArray, InPlace, Operand, Result
from aiogpu.memory.scratch import ALIGNMENT, JOB_SCRATCH, SMALL
from aiogpu.ordering import READ, READ_WRITE
from aiogpu.streams.flags import Mapped
from aiogpu.tasks import placement
from aiogpu.tasks.task import Task


class Capturing(Task):
    __slots__ = ()

    arguments: list[Any]
    modes: list[int]

    @property
    def is_function(self) -> bool:
        return False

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
            if self.is_function:
                refuse_mask(argument, "given to a function")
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
            operand.tensor = argument if is_tensor(argument) else None
        elif hidden or (wrapped and not isinstance(argument, NoneType if self.is_function else list | tuple | None)):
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

    def fits_scratch(self) -> bool:
        room = JOB_SCRATCH
        for operand in self.operands or ():
            if operand.is_copied and operand.twin is None:
                room -= operand.nbytes + ALIGNMENT if operand.suits_scratch else JOB_SCRATCH + 1
        return room >= 0

    def lay_out(self, operands: list[Operand]) -> None:
        """Small arrays go through scratch, and the others too if all fit there. The rest get blocks."""
        for operand in operands:
            if operand.mode != READ and type(operand) is not Result and len(operands) > 1:
                self.alias(operands)
                break
        room, is_large = JOB_SCRATCH, any(data._keeper is None for data in self.data())
        for operand in operands:
            if operand.is_copied and operand.twin is None:
                if operand.nbytes < room and operand.suits_scratch and (operand.nbytes <= SMALL or self.fits_scratch()):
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
