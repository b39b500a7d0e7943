"""Launch at submit: a lone job on medium NumPy arrays, or on GPU arrays, is sent before `submit` returns.

Such arrays must otherwise be guarded against a refill, which takes longer than a short job does. A job that has them
before the caller runs again needs no guard.
"""

from time import perf_counter as clock
from typing import Any

from numpy import ndarray

from aiogpu.arrays.guards import current
from aiogpu.arrays.interop import GpuArray, adopt, cuda_backend, is_tensor
from aiogpu.base.arguments import SMALL, Out
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ
from aiogpu.base.state import STARTED
from aiogpu.device.device import Device
from aiogpu.device.operands import DeviceArray
from aiogpu.device.staged_copies import StagedCopies, can_stage
from aiogpu.device.staging import STAGING_SIZE
from aiogpu.device.stream import Stream, Submission
from aiogpu.local.data import Data
from aiogpu.local.inline_launch import InlineLaunch, complete_inline, send_inline
from aiogpu.local.kernel import KernelTask
from aiogpu.spec.binder import Binder

_PLAIN = ndarray, Out, Data


def idle_stream(device: Device, priority: int) -> Stream | None:
    """Returns a stream that has nothing in it, if the loop may call the driver itself."""
    stream = device.lanes[priority > 0].computes.choose(None, priority) if device.driver_is_free else None
    return None if stream is None or stream.submissions else stream


def launch_kernel(task: KernelTask, binder: Binder, inline_launch: InlineLaunch) -> bool:
    """Sends and enters a task that is bound no further than its `Data`. Returns False if it is to be bound in full."""
    arguments, on_gpu = [*task.arguments], []
    if not task.task_graph.is_idle or binder.polls or len(arguments) != len(binder.parameters):
        return False
    for position in binder.pointers:
        if type(arguments[position]) not in _PLAIN:
            try:
                arguments[position] = array = adopt(arguments[position])
            except ArgumentError:  # The full binding reports it.
                return False
            if type(array) is not GpuArray:
                return False
            on_gpu.append(position)
    if not on_gpu:
        return _launch_with_copies(task, binder)
    return inline_launch.has_time(start := clock()) and _launch_in_place(task, binder, arguments, on_gpu, start)


def _launch_with_copies(task: KernelTask, binder: Binder) -> bool:
    device, task_graph = task.device or task.devices.only, task.task_graph
    if device is None or (loaded_kernel := task.plan.loaded_kernels[device.index]) is None:
        return False
    if not loaded_kernel.is_quiet or loaded_kernel.cost.seconds >= device.horizon:
        return False
    row = binder.bind_row(task.arguments, task_graph, task, STAGING_SIZE, True, copies_inputs=False)
    if row is None or not task_graph.is_idle or (stream := idle_stream(device, task.priority)) is None:
        return False
    for position in binder.pointers:
        kind = type(argument := row[position])
        if not (can_stage(argument) if kind is ndarray else kind is Out or argument.home is device):
            return False

    task.device, task.arguments = device, row
    submission = stream.begin(loaded_kernel.cost, loaded_kernel.cost.seconds, True, (task,))
    copies, values, outs = StagedCopies(submission, task.devices.pinned, row), [*row], []
    for position in binder.pointers:
        if (kind := type(argument := row[position])) is ndarray:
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
    return True


def _launch_in_place(task: KernelTask, binder: Binder, arguments: list[Any], on_gpu: list[int], start: float) -> bool:
    """Runs a short kernel on GPU arrays to its end, as an inline launch does."""
    task_graph, ordinal = task.task_graph, arguments[on_gpu[0]].ordinal
    device = task.device or task.devices.only or task.devices.on(ordinal)
    if (loaded_kernel := task.plan.loaded_kernels[device.index]) is None or not device.backend.is_gpu:
        return False
    if not loaded_kernel.is_quiet or loaded_kernel.cost.seconds >= device.short_time:
        return False
    row = binder.bind_row(arguments, task_graph, task, 0 if loaded_kernel.cost.mirrored_runs else SMALL, True)
    if row is None or task_graph.pending_failures or (stream := idle_stream(device, task.priority)) is None:
        return False
    values = [*row]
    streams: dict[int, object] = {}
    for position in on_gpu:
        array: GpuArray = row[position]
        if array.ordinal != device.backend.ordinal:
            return False
        values[position] = array.address
        streams |= array.streams
    if not cuda_backend().are_idle(streams, ordinal):
        return False
    if (submission := send_inline(task, values, loaded_kernel, stream)) is None:
        return False

    task.device, task.arguments = device, row
    for position in on_gpu:
        if task.modes[position] != READ and is_tensor(row[position].owner):
            current.guards.raise_version(row[position].owner, None)
    task_graph.enter_as_sent(task)
    if not complete_inline(task, submission, start):
        _guard_arrays(task, on_gpu, submission)
    return True


def _guard_arrays(task: KernelTask, positions: list[int], submission: Submission) -> None:
    """Orders and guards the GPU arrays of a kernel that has outrun its estimate.

    A sample could not tell the caller's write from the kernel's. So if that writes, the caller's stream waits for it.
    """
    device, stream = task.device, submission.stream
    assert device is not None
    operands = [DeviceArray(task.arguments[position], task.modes[position], device) for position in positions]
    task.operands, task.batch_key, task.state, submission.keeps = [*operands], None, STARTED, task.arguments
    for operand in operands:
        operand.given = operand.array.owner
        operand.order(task, operand.mode)
        if operand.mode == READ:
            operand.watch(task)
    for handle in {handle for each in operands if each.mode != READ for handle in each.array.streams}:
        stream.send(submission, _make_wait, handle, stream)
    task.release_successors()


def _make_wait(handle: int, stream: Stream) -> None:
    cuda_backend().hold_external(handle, stream.device.backend.ordinal, [stream.queue.mark()])
