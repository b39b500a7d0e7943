"""The fast path of a captured function: a call on small NumPy arrays that it only reads.

The arrays are copied straight into pinned memory at `submit`, and need no operands.
"""

from collections.abc import Hashable, Sequence
from typing import Any

from numpy import ndarray

from aiogpu.base.arguments import SCALARS, Access
from aiogpu.base.functions import Function
from aiogpu.base.ordering import READ
from aiogpu.device.captures import HostBuffer, Signature
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.instances import Instance, Instances
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_graph import TaskGraph
from aiogpu.local.capturing import written_error


class PlainCapturedCall(Task):
    """The task of a call whose arguments and results lie in one `HostBuffer`."""

    __slots__ = ("buffer", "instance", "instances")
    task_graph: TaskGraph
    plan: Signature
    device: Device
    buffer: HostBuffer
    instance: Instance | None
    instances: Instances

    def take_turn(self) -> None:
        self.instances.order(self)

    def advance(self) -> None:
        if (self.predecessors and self.wait_for_predecessors()) or not (self.instance or self.instances.acquire(self)):
            return
        assert self.instance is not None and self.instance.stream is not None
        stream, graph, cost = self.instance.stream, self.plan.graphs[self.instance], self.plan.cost
        if not stream.is_open:
            self.task_graph.suspend(self, self.device.reactor.spawn(self.device.open_stream(stream)))
            return
        graph.set_addresses(self.buffer.addresses)
        submission = stream.begin(cost, cost.seconds, False, (self,))
        submission.keeps = self.buffer
        self.plan.launch(graph, submission)
        stream.commit(submission, (self,), release=False)
        stream.bytes_in += self.plan.bytes_in
        stream.bytes_out += self.plan.bytes_out

    def complete(self) -> None:
        assert self.instance is not None
        signature = self.plan
        for index in signature.note_replay(signature.graphs[self.instance]):
            self.task_graph.fail(self, written_error(self.label, index))
        self.task_graph.end(self, signature.result_of([*map(ndarray.copy, self.buffer.results)]))

    def withdraw(self) -> None:
        if self.task_graph.reactor.error is None:
            self.instances.withdraw(self)

    def forget(self) -> None:
        if self.task_graph.reactor.error is None:  # or else the device may still be using the buffer
            self.plan.free_buffers.append(self.buffer)
            self.instances.leave(self.instance)
        del self.plan, self.buffer, self.instance, self.instances


class PlainBatchCall(PlainCapturedCall):
    """The call of a small batch. Its jobs have passed their barriers, and an older task may be waiting for one."""

    __slots__ = ()
    jobs = 0
    obeys_barriers = False

    def take_turn(self) -> None:
        """Does nothing: it waits only for an instance."""


def submit_captured(
    devices: DeviceSet,
    device: Device | None,
    function: Function,
    key: Hashable,
    recipient: Recipient,
    arguments: Sequence[Any],
    name: str,
    priority: int,
    kind: type[PlainCapturedCall] = PlainCapturedCall,
) -> PlainCapturedCall | None:
    """Enters a plain call, or returns None with no effect. `key` is that of `key_as_given`."""
    task_graph, signature = devices.shared.task_graph, devices.captures.of(function).as_given.get(key)
    if signature is None or task_graph.regions.any_written or (arrays := _inputs(signature, arguments)) is None:
        return None
    device = device or devices.only or min(devices.all, key=lambda each: each.functions.of(function).calls)
    instances, graphs = device.functions.of(function), signature.graphs
    can_wait = graphs.keys() >= {*instances.all}  # Otherwise it could get an instance that has yet to capture.
    if not can_wait and (task_graph.gates or instances.next_free not in graphs):
        return None
    if any(device.backend.current_streams()):  # The call would have to wait for that stream of the caller's.
        return None
    if not signature.free_buffers:
        signature.add_buffer_soon(device, 2 * function.instances * len(devices.all) + 2)
        return None
    task = kind(task_graph, recipient, signature, (), (), device, name)
    task.operands, task.instance, task.instances = (), None, instances.enter()
    task.priority = priority
    task.buffer = buffer = signature.free_buffers.pop()
    for target, array in zip(buffer.arguments, arrays, strict=False):
        target[...] = array
    task.take_turn()
    if not can_wait:
        instances.acquire(task)
    task_graph.enter(task)
    return task


def _inputs(signature: Signature, arguments: Sequence[Any]) -> list[Any] | None:
    arrays: list[Any] = []
    for argument in arguments:
        if (kind := type(argument)) is ndarray and signature.only_reads(len(arrays)):
            arrays.append(argument)
        elif kind is Access and argument.mode == READ and type(argument.target) is ndarray:
            arrays.append(argument.target)
        elif kind not in SCALARS:
            return None
    return arrays
