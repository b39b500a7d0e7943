"""The full binding of arguments at `submit`: each array gets an operand, and the job gets its predecessors."""

import itertools
from collections.abc import Iterable
from types import NoneType
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.data import BaseData
from aiogpu.arrays.guards import current
from aiogpu.arrays.interop import GpuArray, adopt, is_array, is_tensor, layout_key
from aiogpu.arrays.pages import Pages
from aiogpu.base.arguments import Access, Each, Out, holds_only_numbers, refuse_mask
from aiogpu.base.errors import ArgumentError, Error
from aiogpu.base.ordering import READ, READ_WRITE
from aiogpu.base.values import show
from aiogpu.engine.job_arguments import Pending
from aiogpu.engine.operands import Element, HostArray, InPlace, Operand, Result
from aiogpu.engine.task import Task
from aiogpu.engine.task_graph import TaskGraph


class OperandTask(Task):
    """The base of tasks that take the caller's arrays, which binds each to an operand."""

    __slots__ = ()
    task_graph: TaskGraph
    arguments: list[Any]
    modes: list[int]
    operands: list[Operand] | None

    @property
    def is_function(self) -> bool:
        return False

    @property
    def has_pending(self) -> bool:
        """Whether an argument is the result of a job that has yet to end."""
        return self in self.task_graph.awaited_results

    def bind_result(self, position: int, argument: Any) -> None:
        """Binds a job's result in place of the `Pending` at `position`."""
        raise ArgumentError(f"{self.label} cannot take a job that has not ended; await it, and pass its result")

    def rearrange(self) -> None:
        """Called once the last `Pending` has been replaced, and before the task advances."""

    def pages_of(self, array: NDArray[Any]) -> Pages | None:
        """The pages of an array that the task's devices can reach where it is."""
        return None

    def bind_gpu_array(self, array: GpuArray, mode: int) -> Operand:
        raise NotImplementedError

    def bind_argument(self, argument: Any, mode: int, *, hidden: bool = False) -> tuple[Any, int]:
        """Returns what replaces an argument in the task, and its access mode. `hidden` means an array of `uses=`.

        An array becomes an operand. `Data` becomes its state, and a plain value stays as it is.
        """
        wrapped = type(argument) is Access
        if wrapped:
            argument, mode = argument
        operand: Operand
        if isinstance(argument, np.ndarray):
            refuse_mask(argument, "given to a function" if self.is_function else "given to a kernel")
            operand = self.bind_host(argument, mode, hidden)
        elif type(argument) is Out:
            operand = Result(argument)
        elif isinstance(argument, BaseData):
            argument.state.check(self.task_graph)
            argument.state.record(self, mode)
            return argument.state, mode
        elif type(argument) is Pending:
            argument.mode, argument.is_declared = mode, wrapped
            return argument, mode
        elif type(argument) is Each:
            raise ArgumentError("each() is for map and imap, around a positional argument or a graph's input")
        elif isinstance(array := adopt(argument), GpuArray):
            operand = self.bind_gpu_array(array, mode)
        elif array is not None:
            operand = self.bind_host(array, mode, hidden)
        elif hidden or (wrapped and not isinstance(argument, NoneType if self.is_function else list | tuple | None)):
            raise ArgumentError(
                f"{'uses=' if hidden else 'read(), write() or rw()'} takes arrays, got {show(argument)}"
            )
        else:
            return argument if self.is_function else self.bind_elements(argument), mode
        if wrapped and mode != READ and isinstance(operand, HostArray):
            operand.require_writable("an array in write() or rw()")
        if type(argument) is not np.ndarray and is_tensor(argument):
            operand.tensor = argument
        self.hold_given(operand, argument, is_declared=wrapped)
        return operand, operand.mode

    def hold_given(self, operand: Operand, given: Any, *, is_declared: bool) -> None:
        """As `hold`, for an operand that stands for the caller's array `given`."""
        is_written = operand.writes_host or (operand.mode != READ and not operand.is_copied)
        if is_written:
            operand.given = given
            # Most functions only read a tensor that is not wrapped, so they raise its version when they do write.
            if operand.tensor is not None and (is_declared or not self.is_function):
                extent = operand.extent() if isinstance(operand, HostArray) else None
                current.guards.raise_version(operand.tensor, extent)
        self.hold(operand)

    def bind_elements(self, argument: Any) -> Any:
        """Returns a kernel's list argument, with an `Element` in place of each host array in it."""
        if not isinstance(argument, list | tuple) or holds_only_numbers(argument):
            return argument
        return (list if isinstance(argument, list) else tuple)(map(self._bind_element, argument))

    def _bind_element(self, item: Any) -> Any:
        array = (
            item
            if isinstance(item, np.ndarray)
            else adopt(item)
            if is_array(item) and not isinstance(item, BaseData)
            else None
        )
        if not isinstance(array, np.ndarray) or array.dtype.hasobject:
            return self.bind_elements(item)
        refuse_mask(array, "given to a kernel")
        self.hold(element := Element(array, READ))
        return element

    def try_bind_argument(self, argument: Any, mode: int) -> tuple[Any, int]:
        """As `bind_argument`, but a bad argument fails the task in the next turn.

        The other arguments are thus still bound, so that jobs which need them fail too.
        """
        try:
            return self.bind_argument(argument, mode)
        except Error as error:
            self.task_graph.fail_later(self, error)
            return None, mode

    def note_unwritten(self, array: Any, mode: int) -> None:
        """Binds an array that the task was to write, and has got only since it failed."""
        if isinstance(bound := self.bind_argument(array, mode)[0], Operand):
            bound.note_failure(self)

    def bind_host(self, array: NDArray[Any], mode: int, hidden: bool) -> HostArray:
        return InPlace(array, mode, self.pages_of(array)) if hidden else HostArray(array, mode)

    def merge_use(self, used: Any) -> bool:
        """If a host array in `uses=` is also an argument, rebinds that argument with both modes and returns True.

        Otherwise the job would write a copy, and be said to use the original.
        """
        given, mode = used if type(used) is Access else (used, READ_WRITE)
        copies = [each for each in self.operands or () if type(each) is HostArray]
        if not copies or not is_array(given) or isinstance(given, BaseData):
            return False
        if not isinstance(array := given if isinstance(given, np.ndarray) else adopt(given), np.ndarray):
            return False
        refuse_mask(array, "given to uses=")
        key = layout_key(array)
        copies = [each for each in copies if each.layout_key() == key]
        pages = self.pages_of(array)  # The device may reach those by a pointer that we cannot see.
        if not copies or (pages and (self.is_function or not array.flags.c_contiguous or array.ctypes.data % 16)):
            return False
        for copy in copies:
            if mode != READ:
                HostArray(copy.array, mode).require_writable("an array in uses=")
            copy.release()
            self.operands.remove(copy)  # type: ignore[union-attr]
        for copy in copies:
            operand, tensor = InPlace(copy.array, copy.mode | mode, pages) if pages else copy, copy.tensor
            if operand is copy:  # A container may list it, so it stays the same object.
                state = copy.array, copy.mode | mode
                vars(copy).clear()
                HostArray.__init__(copy, *state)
            operand.tensor = tensor
            self.hold_given(operand, given, is_declared=True)
            places = [each is copy for each in self.arguments]
            self.arguments = [operand if is_it else each for each, is_it in zip(self.arguments, places, strict=True)]
            self.modes = [operand.mode if is_it else each for each, is_it in zip(self.modes, places, strict=False)]
        return True

    def hold(self, operand: Operand) -> None:
        if self.operands is None:
            self.operands = [operand]
        else:
            self.operands.append(operand)
        operand.borrow(self)

    def alias(self, operands: Iterable[Operand]) -> None:
        """Makes operands of one array share one copy. Other overlaps raise, if one is copied and one may be written."""
        for first, second in itertools.combinations([each for each in operands if type(each) is not Element], 2):
            if first.mode == READ == second.mode or not (first.is_copied or second.is_copied):
                continue
            one, other = first.extent(), second.extent()
            if one is None or other is None or not one.overlaps(other):
                continue
            if first.is_copied != second.is_copied or first.layout_key() != second.layout_key():
                raise ArgumentError(
                    f"two arrays of {self.label} overlap without being the same, and it may write one; pass a copy"
                )
            leader, successor = (second, first) if second.mode != READ else (first, second)
            if successor.root() is not leader.root():
                successor.root().twin = leader.root()
