"""Launch at submit: a lone job on medium NumPy arrays, or on GPU arrays, is sent before `submit` returns.

Such arrays must otherwise be guarded against a refill, which takes longer than a short job does. A job that has them
before the caller runs again needs no guard.
"""

from collections.abc import Sequence
from time import perf_counter as clock
from typing import Any

from numpy import ndarray

from aiogpu.arrays.guards import current
from aiogpu.arrays.interop import GpuArray, adopt, cuda_backend, is_tensor
from aiogpu.base.arguments import Out
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ
from aiogpu.device.device import Device
from aiogpu.device.operands import DeviceArray
from aiogpu.device.staged_copies import StagedCopies, can_stage
from aiogpu.device.staging import STAGING_SIZE
from aiogpu.device.stream import Stream
from aiogpu.kernels.loaded import LoadedKernel
from aiogpu.local.data import Data
from aiogpu.local.kernel import KernelTask
from aiogpu.spec.binder import Binder

_PLAIN = ndarray, Out, Data


def idle_stream(device: Device, priority: int) -> Stream | None:
    """Returns a stream that has nothing in it, if the loop may call the driver itself."""
    stream = device.lane(priority).computes.choose(None, priority) if device.driver_is_free else None
    return None if stream is None or stream.submissions else stream


def launch_kernel(task: KernelTask, binder: Binder) -> bool:
    """Sends and enters a task that is bound no further than its `Data`. Returns False if it is to be bound in full."""
    if not task.task_graph.is_idle or binder.polls or (arguments := _with_gpu_arrays(task.arguments, binder)) is None:
        return False
    on_gpu = [position for position in binder.pointers if type(arguments[position]) is GpuArray]
    device = task.device or task.devices.only or (task.devices.on(arguments[on_gpu[0]].ordinal) if on_gpu else None)
    if device is None or (loaded_kernel := task.plan.loaded_kernels[device.index]) is None:
        return False
    if not loaded_kernel.is_quiet or loaded_kernel.cost.seconds >= (device.short_time if on_gpu else device.horizon):
        return False
    row = binder.bind_row(arguments, task.task_graph, task, STAGING_SIZE, True, copies_inputs=False)
    if row is None or not task.task_graph.is_idle or (stream := idle_stream(device, task.priority)) is None:
        return False
    if not all(_is_ready(row[position], device) for position in binder.pointers):
        return False
    task.device, task.arguments = device, row
    _send(task, loaded_kernel, stream)
    if on_gpu:
        _protect(task, on_gpu)
    return True


def _with_gpu_arrays(given: Sequence[Any], binder: Binder) -> list[Any] | None:
    """Returns the arguments with a `GpuArray` for each array on a GPU. None if a pointer takes anything unusual."""
    if len(arguments := [*given]) != len(binder.parameters):
        return None
    for position in binder.pointers:
        if type(arguments[position]) not in _PLAIN:
            try:
                arguments[position] = array = adopt(arguments[position])
            except ArgumentError:  # The full binding reports it.
                return None
            if type(array) is not GpuArray:
                return None
    return arguments


def _is_ready(argument: Any, device: Device) -> bool:
    """Whether a kernel on the device could use a pointer argument with no wait for other work."""
    if (kind := type(argument)) is GpuArray:
        if not device.backend.is_gpu or device.backend.ordinal != argument.ordinal:
            return False
        return cuda_backend().are_idle(argument.streams, argument.ordinal)  # type: ignore[no-any-return]
    return can_stage(argument) if kind is ndarray else kind is Out or argument.home is device


def _send(task: KernelTask, loaded_kernel: LoadedKernel, stream: Stream) -> None:
    submission = stream.begin(loaded_kernel.cost, loaded_kernel.cost.seconds, True, (task,))
    copies, values, outs = StagedCopies(submission, task.devices.pinned, task.arguments), [*task.arguments], []
    for position in loaded_kernel.pointers:
        if (kind := type(argument := values[position])) is ndarray:
            values[position] = copies.upload(argument)
        elif kind is Out:
            values[position] = address = copies.zeros(argument.nbytes)
            outs.append((argument, address))
        else:
            values[position] = argument.address
    packed = loaded_kernel.signature.pack(*values)
    stream.send(submission, stream.queue.launch, loaded_kernel.entries.plain, loaded_kernel.geometry, packed)
    if outs:
        task.operands, task.batch_key = [copies.download(*each) for each in outs], None
    copies.finish(task)


def _protect(task: KernelTask, positions: list[int]) -> None:
    """Keeps later work off a sent task's GPU arrays until its kernel has ended. Most often it just waits for that."""
    submission, device = task.submission, task.device
    assert submission is not None and device is not None
    for position in positions:
        if task.modes[position] != READ and is_tensor(tensor := task.arguments[position].owner):
            current.guards.raise_version(tensor, None)
    stream, limit = submission.stream, clock() + submission.expected + device.short_time
    while not submission.has_ended and clock() < limit:
        pass
    if submission.has_ended and submission.error is None:
        return
    task.operands, task.batch_key = task.operands or [], None
    for position in positions:
        array: GpuArray = task.arguments[position]
        task.operands.append(operand := DeviceArray(array, task.modes[position], device))
        operand.given = array.owner
        operand.order(task, operand.mode)
        for handle in array.streams:
            stream.send(submission, _hold, handle, array.ordinal, stream)


def _hold(handle: int, ordinal: int, stream: Stream) -> None:
    cuda_backend().hold_external(handle, ordinal, [stream.queue.mark()])
