"""The part of a Python function's job that devices and the host share: waiting for an instance, and the call."""

import contextvars
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from aiogpu.arrays.conversion import as_library, jax_on
from aiogpu.arrays.data import BaseData
from aiogpu.arrays.guards import current
from aiogpu.arrays.interop import is_array, is_jax_array, is_tensor, to_host_in_current_stream
from aiogpu.base import pytorch
from aiogpu.base.containers import replaced
from aiogpu.base.errors import ArgumentError
from aiogpu.base.functions import Library, check_returned, name_of
from aiogpu.base.ordering import READ
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.instances import Instance, Instances
from aiogpu.device.operands import DeviceArray
from aiogpu.device.stream_interop import follow_streams
from aiogpu.engine.operands import HostArray, Result
from aiogpu.local import function_work
from aiogpu.local.function_arguments import FunctionArguments, Placeholder


class PythonCall(FunctionArguments):
    """The base of the tasks that call a function, on a device or on the host."""

    __slots__ = ("context", "instance", "instances", "returned", "torch_modes", "written_copies")
    copies_result = False  # whether its result's arrays are copied to the host before the next call can change them

    def __init__(
        self,
        devices: DeviceSet,
        recipient: Any,
        work: Any,
        arguments: list[Any],
        kwargs: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(devices, recipient, work, arguments, kwargs)
        self.name = name_of(work)
        self.context: contextvars.Context | None = contextvars.copy_context()
        self.torch_modes = pytorch.current_modes()
        self.returned: Any = None
        self.written_copies: list[HostArray] = []  # tensors that it has written through a copy or an alias
        self.instances: Instances | None = None
        self.instance: Instance | None = None

    def gradient_lost_to(self) -> str | None:
        if not self.torch_modes.grad:
            return None
        return "postprocess" if self.copies_result else "keep=True" if self in self.task_graph.conversions else None

    def follow_the_caller(self, device: Device) -> dict[int, object]:
        """Orders the task after the caller's current streams, and returns them.

        The function may reach GPU arrays that it was not given. Its work follows the default stream by itself.
        """
        streams = device.backend.current_streams()
        follow_streams(self, device, {handle: each for handle, each in streams.items() if handle})
        return streams

    def has_instance(self) -> bool:
        """Tries to acquire an instance, once the predecessors have ended. If False, the task will advance again."""
        assert self.instances is not None
        return self.instance is not None or (not self.wait_for_predecessors() and self.instances.acquire(self))

    def withdraw(self) -> None:
        if self.instances is not None and self.task_graph.reactor.error is None:
            self.instances.withdraw(self)

    def call(self, values: list[Any]) -> None:
        """Calls the function with `values`, on its instance's thread."""
        assert self.context is not None and self.instance is not None
        body, given = self.instance.bind(self.plan), self.fill(values)
        if self.passed > self.given:
            body = replaced(body, lambda leaf: filled(leaf, values))
        pairs = list(zip(values, self.arguments, strict=False))
        copies = [(value, each) for value, each in pairs if type(each) is HostArray and each.tensor is not None]
        versions = [pytorch.version(value) for value, _ in copies]
        self.begin()
        with pytorch.in_modes(self.torch_modes):
            returned = self.context.run(self.invoke, body, given)
        function_work.wait_for_jax(returned, may_read_ours=bool(self.operands or self.data()))
        check_returned(returned, self.label)
        for (copy, operand), version in zip(copies, versions, strict=True):
            if (version is None or pytorch.version(copy) != version) and operand.mode != READ:
                self._note_write(copy, operand)
        self.returned = None if any(returned is value and type(each) is Result for value, each in pairs) else returned
        if self.copies_result:
            self.returned = replaced(self.returned, _host_copy)

    def fill(self, values: list[Any]) -> list[Any]:
        """Returns the given arguments, from one value for each passed argument, with their placeholders replaced."""
        given = values[: self.given]
        return given if self.passed == self.given else replaced(given, lambda leaf: filled(leaf, values))

    def invoke(self, body: Callable[..., Any], given: list[Any]) -> Any:
        """Calls the user's function, in the caller's context and modes. `given` ends with the values of `keywords`."""
        count = len(given) - len(self.keywords)
        return body(*given[:count], **dict(zip(self.keywords, given[count:], strict=True)))

    def _note_write(self, copy: Any, operand: HostArray) -> None:
        """Records a write to a tensor's copy. Raises if it has a gradient, since only values go back to the caller."""
        self.written_copies.append(operand)
        if getattr(copy, "grad_fn", None) is not None:
            raise ArgumentError(
                f"{self.label} wrote to a tensor on the CPU, and the gradient of that would be lost; "
                "return the new values instead, or submit it under torch.no_grad()"
            )

    def present(self, array: Any, argument: Any, mode: int) -> Any:
        """As `presented`. A gradient flows from the function's copy of a tensor back to the caller's."""
        value = presented(array, argument, mode, self.library)
        tensor = argument.tensor if type(argument) is HostArray else None
        if tensor is not None and tensor.requires_grad and self.torch_modes.grad and is_tensor(value):
            with pytorch.in_modes(pytorch.DEFAULT_MODES):
                linked = tensor.to(value.device, copy=True)
            linked.data = value
            linked.retain_grad()
            return linked
        return value

    def present_in_place(self, argument: Any) -> Any:
        """Returns an argument that needs no copy: the caller's own object, or a view of it in `library`."""
        if type(argument) is DeviceArray:
            return as_library(argument.array.owner, self.library)
        if self.library == "jax" and is_jax_array(argument):
            backend = None if self.device is None else self.device.backend
            return jax_on(argument, backend.ordinal if backend is not None and backend.is_gpu else None)
        return argument

    def begin(self) -> None:
        """Starts the clock of the task's timeout."""

    def results(self) -> Any:
        """Returns the function's result, or its `out` arrays, or both in that order."""
        outs = [operand.array for operand in self.operands or () if type(operand) is Result]
        results = outs if outs and self.returned is None else [self.returned, *outs]
        return results[0] if len(results) == 1 else tuple(results)

    def forget(self) -> None:
        super().forget()
        while self.written_copies:
            operand = self.written_copies.pop()
            current.guards.raise_version(operand.tensor, operand.extent())
        instances, instance = self.instances, self.instance
        self.plan = self.context = self.returned = self.instances = self.instance = None
        if instances is not None and self.task_graph.reactor.error is None:
            instances.leave(instance)


def presented(array: Any, argument: Any, mode: int, library: Library | None = None) -> Any:
    """Returns `array` as the function gets it: in `library`, or else as a tensor if it was given as one.

    A NumPy array that the function only reads is read-only.
    """
    if library is None and isinstance(argument, HostArray) and argument.tensor is not None:
        library = "torch"
    array = as_library(array, library)
    if mode == READ and isinstance(array, np.ndarray):
        array = array.view()
        array.flags.writeable = False
    return array


def _host_copy(leaf: Any) -> Any:
    return to_host_in_current_stream(leaf).copy() if is_array(leaf) and not isinstance(leaf, BaseData) else leaf


def filled(leaf: Any, values: list[Any]) -> Any:
    """Returns the value of a placeholder, which may be a container that has placeholders of its own."""
    if type(leaf) is not Placeholder:
        return leaf
    return replaced(values[leaf.position], lambda inner: filled(inner, values))
