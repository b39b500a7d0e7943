"""One caller's call of a batched function: the checks of its arguments, and which other calls it can go with."""

from collections.abc import Callable, Hashable, Mapping
from typing import Any

import numpy as np
from numpy import ndarray

from aiogpu.arrays.data import ArrayArgument
from aiogpu.base import pytorch
from aiogpu.base.arguments import SMALL, Access, Out
from aiogpu.base.errors import ArgumentError
from aiogpu.base.functions import Function
from aiogpu.base.immutable import is_immutable
from aiogpu.base.ordering import READ
from aiogpu.base.values import show
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.pinned import LARGEST_HEAP_COPY
from aiogpu.engine.job_arguments import Pending
from aiogpu.engine.operands import HostArray
from aiogpu.engine.task import Recipient, Task
from aiogpu.local import placement
from aiogpu.local.binding import LocalTask
from aiogpu.local.stacking import Column, padded_row

_PLAIN = (int, float, str, bytes, np.generic, type(None))


class BatchedCall(LocalTask):
    """The task of one call of a batched function. It is ordered like any other task, and a batch runs it.

    `form` has an item for each argument, which is equal for calls that can be stacked: the fields of its `Column` for
    an array, and its `repr` for any other.
    """

    __slots__ = ("_blocks", "_enqueue", "callers_streams", "form", "keywords", "rows", "stays_on_device", "torch_modes")
    is_function = True
    plan: Function

    def __init__(
        self,
        devices: DeviceSet,
        recipient: Recipient,
        work: Function,
        arguments: list[Any],
        kwargs: Mapping[str, Any],
        enqueue: Callable[["BatchedCall"], None],
    ) -> None:
        self.keywords = tuple(kwargs)
        if kwargs:
            arguments += kwargs.values()
        Task.__init__(self, devices.shared.task_graph, recipient, work, arguments, (), None, work.name)
        self.devices, self._enqueue = devices, enqueue
        self.form: list[Any] = [None] * len(arguments)
        self.rows = -1
        self._blocks: list[object] = []  # under its copies of arrays
        self.stays_on_device = False  # whether its result does
        self.torch_modes = pytorch.current_modes()

    @property
    def batch_form(self) -> Hashable:
        """All that the calls of one batch have in common."""
        options = self.device, self.priority, self.timeout, self.torch_modes, self.stays_on_device
        return self.plan, options, self.keywords, *self.form

    def columns(self) -> list[Column | None]:
        return [Column(*each) if type(each) is tuple else None for each in self.form]

    def bind_plain(self) -> bool:
        """The fast path of `bind` and `arrange`, for small NumPy arrays alone. It has no effect if it returns False."""
        copies: list[Any] = []
        form, function, rows = [], self.plan, 0
        for argument in self.arguments:
            if type(argument) is Access and argument.mode == READ:
                argument = argument.target
            if type(argument) is not ndarray or argument.nbytes > LARGEST_HEAP_COPY or not (shape := argument.shape):
                return False
            if (dtype := argument.dtype).hasobject or (copies and shape[0] != rows):
                return False
            rows = shape[0]
            copies.append(argument.copy())
            form.append((padded_row(shape, function.pad), dtype, False, True))
        if not 1 <= rows <= function.max_batch or self.task_graph.regions.any_written:
            return False
        self.arguments, self.form, self.rows = copies, form, rows
        return True

    def bind(self) -> None:
        for position, argument in enumerate(self.arguments):
            self.bind_result(position, argument)

    def bind_result(self, position: int, argument: Any) -> None:
        """Binds any argument, and not only a job's result."""
        if type(argument) is Access and argument.mode == READ:
            argument = argument.target
        is_tensor, is_on_host = False, True
        if type(argument) is ndarray and argument.nbytes <= SMALL and not self.task_graph.regions.any_written:
            if not is_immutable(argument):
                argument = self.devices.pinned.copy_of(argument, None, self._blocks)
                if self._blocks and self.operands is None:
                    self.operands = []  # so that `forget` is called
        elif isinstance(argument, _PLAIN):
            self.arguments[position] = argument
            self.form[position] = repr(argument)  # 1, 1.0 and True are equal, but not the same.
            return
        elif type(argument) is Pending:
            self.arguments[position] = self.bind_argument(argument, READ)[0]
            return
        else:
            argument = self._bind_array(position, argument)
            is_tensor, is_on_host = getattr(argument, "tensor", None) is not None, type(argument) is HostArray
            self.stays_on_device |= not is_on_host
        shape, dtype = argument.shape, argument.dtype
        if not shape or self.rows not in (-1, shape[0]) or dtype.hasobject:
            raise ArgumentError(
                f"the arrays of {self.label} must be of numbers, with the same count of rows; "
                f"{self._name_of(position)} is {dtype} with shape {shape}"
            )
        self.arguments[position], self.rows = argument, shape[0]
        self.form[position] = padded_row(shape, self.plan.pad), dtype, is_tensor, is_on_host

    def _bind_array(self, position: int, given: Any) -> Any:
        bound = None if type(given) in (Access, Out) else self.bind_argument(given, READ)[0]
        if not isinstance(bound, ArrayArgument):
            raise ArgumentError(
                f"{self.label} is batched, so {self._name_of(position)} must be a number, a string, "
                f"or an array that it only reads, got {show(given)}"
            )
        return bound

    def gradient_lost_to(self) -> str | None:
        return "max_batch" if self.torch_modes.grad else None

    def _name_of(self, position: int) -> str:
        keyword = position - len(self.arguments) + len(self.keywords)
        return f"argument {position if keyword < 0 else self.keywords[keyword]}"

    def bind_uses(self, uses: list[Any]) -> None:
        raise ArgumentError(f"{self.label} is batched, so it takes no uses=")

    def arrange(self) -> None:
        if not self.has_pending:
            self.rearrange()

    def rearrange(self) -> None:
        if not 1 <= self.rows <= self.plan.max_batch:
            raise ArgumentError(f"{self.label} takes 1 to {self.plan.max_batch} rows, got {max(self.rows, 0)}")
        if self.stays_on_device:
            self.callers_streams = {each: each.backend.current_streams() for each in self.devices.gpus}
            if self.device is None and self.devices.only is None and self.data():
                self.modes = [READ] * len(self.arguments)
                self.device = placement.place(self.devices, self)

    def advance(self) -> None:
        if self.predecessors is None or not self.wait_for_predecessors():
            self._enqueue(self)

    def forget(self) -> None:
        """Lets go of the function, and so of its model. Its batch calls this too, since it may have no operands."""
        self.plan = None  # type: ignore[assignment]
        if self.task_graph.reactor.error is None:  # or else a thread may still be reading them
            self._blocks.clear()
