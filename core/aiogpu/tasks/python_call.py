"""What a Python function's job does wherever it runs: taking its arguments, and making the call."""

import contextlib
import contextvars
import sys
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu import pytorch
from aiogpu.arguments import Access, Out, refuse_mask
from aiogpu.containers import is_container, leaves, replaced
from aiogpu.errors import ArgumentError
from aiogpu.functions import Function, check_returned, name_of
from aiogpu.memory.data import Data
from aiogpu.memory.device_operands import DeviceArray
from aiogpu.memory.foreign import GpuArray, adopt, is_array, is_jax_array
from aiogpu.memory.guards import current
from aiogpu.memory.operands import Contained, HostArray, Result
from aiogpu.ordering import READ, READ_WRITE
from aiogpu.streams import function_work
from aiogpu.tasks.call import Call
from aiogpu.tasks.instances import Instance, Instances

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher


class _Hole:
    """Where a container held `Data`, an `out` or a wrapped array, which has become the argument at `position`."""

    def __init__(self, position: int) -> None:
        self.position = position


class PythonCall(Call):
    """Its arguments are those that it was given, then those of any holes, and then those of `uses=`."""

    __slots__ = ("context", "given", "instance", "instances", "passed", "returned", "torch_modes", "written_copies")
    is_function = True

    def __init__(self, dispatcher: "Dispatcher", recipient: Any, work: Any, arguments: list[Any]) -> None:
        super().__init__(dispatcher, recipient, work, arguments)
        self.name = name_of(work)
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.torch_modes = pytorch.current_modes()
        self.operands = []
        self.given = self.passed = len(arguments)  # without and with the holes
        self.returned: Any = None
        self.written_copies: list[HostArray] = []  # tensors that it has written through a copy or an alias
        self.instances: Instances | None = None
        self.instance: Instance | None = None

    def take(self) -> None:
        body = self.plan.body if isinstance(self.plan, Function) else self.plan
        contained = [*leaves([each for each in (body, *self.arguments) if is_container(each)])]
        if any(type(each) in (Access, Data, Out) for each in contained):
            self._make_holes()
        self.modes = []
        for position, argument in enumerate(self.arguments):
            self.arguments[position], mode = self._take_passed(argument)
            self.modes.append(mode)
        for array in {id(each): each for each in contained if _needs_order(each)}.values():
            self._take_contained(array)

    def _make_holes(self) -> None:
        def hole_for(leaf: Any) -> Any:
            if type(leaf) not in (Access, Data, Out):
                return leaf
            self.arguments.append(leaf)
            return _Hole(len(self.arguments) - 1)

        self.plan = replaced(self.plan, hole_for)
        for position in range(self.given):
            if is_container(self.arguments[position]):
                self.arguments[position] = replaced(self.arguments[position], hole_for)
        self.passed = len(self.arguments)

    def _take_passed(self, argument: Any) -> tuple[Any, int]:
        array, mode = argument if type(argument) is Access else (argument, READ)
        if not is_jax_array(array):
            return self.try_capture(argument, READ_WRITE)
        if mode != READ:
            self.dispatcher.ledger.doom(self, ArgumentError("a JAX array cannot be written; return a new one"))
        return array, READ  # Nothing can change it, and JAX orders its own work.

    def _take_contained(self, array: Any) -> None:
        """It stays where it is, so that the function gets the very container, as it may well add to it."""
        refuse_mask(array, "given to a function")
        try:
            adopted = array if isinstance(array, np.ndarray) else adopt(array)
        except ArgumentError:
            return  # It is of a kind that no other job can take either, such as a sparse tensor.
        if isinstance(adopted, GpuArray):
            operand = DeviceArray(adopted, READ_WRITE if adopted.is_writable else READ)
            self.hold_given(operand, array, is_declared=False)
            operand.watch(self)
            if self.device is None:
                with contextlib.suppress(ArgumentError):  # A container may hold arrays of several GPUs.
                    self.tie_to(operand)
        elif adopted is not None:
            self.hold_given(Contained(adopted, READ_WRITE), array, is_declared=False)

    def alias_copies(self) -> None:
        """Arrays that stay in place may overlap each other, and a container may hold thousands of them."""
        copied = [operand for operand in self.operands or () if operand.is_copied]
        self.alias(copied)
        for operand in self.operands or () if copied else ():
            if not operand.is_copied:
                self.alias([*copied, operand])

    def has_instance(self) -> bool:
        """If not, it will advance again."""
        assert self.instances is not None
        return self.instance is not None or (not self.outwait_producers() and self.instances.acquire(self))

    def check_unchanged(self) -> None:
        """Just before it starts. From then on, a change counts as its own."""
        for operand in self.operands or ():
            operand.check_unchanged(self.label)

    def call(self, values: list[Any]) -> None:
        """On its instance's thread."""
        assert self.context is not None and self.instance is not None
        body, given = self.instance.bind(self.plan), values[: self.given]
        if self.passed > self.given:
            body, given = replaced([body, given], lambda leaf: values[leaf.position] if type(leaf) is _Hole else leaf)
        pairs = list(zip(values, self.arguments, strict=False))
        copies = [(value, each) for value, each in pairs if type(each) is HostArray and each.tensor is not None]
        versions = [value._version for value, _ in copies]
        self.begin()
        with pytorch.in_modes(self.torch_modes):
            returned = self.context.run(body, *given)
        function_work.wait_for_jax(returned, may_read_ours=bool(self.operands or self.data()))
        check_returned(returned, self.label)
        for (copy, operand), version in zip(copies, versions, strict=True):
            if copy._version != version and operand.mode != READ:
                self._note_write(copy, operand)
        self.returned = None if any(returned is value and type(each) is Result for value, each in pairs) else returned

    def _note_write(self, copy: Any, operand: HostArray) -> None:
        """Only the values go back to the caller's tensor, and not how they were computed."""
        self.written_copies.append(operand)
        if copy.grad_fn is not None:
            raise ArgumentError(
                f"{self.label} wrote to a tensor on the CPU, and the gradient of that would be lost; "
                "return the new values instead, or submit it under torch.no_grad()"
            )

    def present(self, array: Any, argument: Any, mode: int) -> Any:
        """As `presented`. A gradient flows from the function's copy of a tensor back to the caller's."""
        value = presented(array, argument, mode)
        tensor = argument.tensor if type(argument) is HostArray else None
        if tensor is not None and tensor.requires_grad and self.torch_modes.grad:
            with pytorch.in_modes(pytorch.DEFAULT_MODES):
                linked = tensor.to(value.device, copy=True)
            linked.data = value
            return linked
        return value

    def begin(self) -> None:
        """Its timeout counts from now."""

    def results(self) -> Any:
        """What it returned, or its `out` arrays, or both in that order."""
        outs = [operand.array for operand in self.operands or () if type(operand) is Result]
        results = outs if outs and self.returned is None else [self.returned, *outs]
        return results[0] if len(results) == 1 else tuple(results)

    def forget(self) -> None:
        while self.written_copies:
            operand = self.written_copies.pop()
            current.guards.raise_version(operand.tensor, operand.extent())
        instances, instance = self.instances, self.instance
        self.plan = self.context = self.returned = self.instances = self.instance = None
        if instances is not None and instance is not None and self.dispatcher.error is None:
            instances.release(instance)


def presented(array: Any, argument: Any, mode: int) -> Any:
    """A tensor stays a tensor. What is only read is read-only, where the library can say so."""
    if isinstance(argument, HostArray) and argument.tensor is not None:
        torch = sys.modules["torch"]
        raw = torch.from_dlpack(array.view(f"i{array.itemsize}") if array.dtype.isbuiltin == 2 else array)
        return raw.view(getattr(torch, array.dtype.name))
    if mode == READ and isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def as_given(argument: Any) -> Any:
    """For an argument that the function gets no copy of."""
    return argument.array.owner if type(argument) is DeviceArray else argument


def _needs_order(leaf: Any) -> bool:
    if isinstance(leaf, np.ndarray):
        return not leaf.dtype.hasobject
    return is_array(leaf) and type(leaf) is not Data and not is_jax_array(leaf)
