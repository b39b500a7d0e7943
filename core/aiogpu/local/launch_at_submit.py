"""Launch at submit: a lone job on medium NumPy arrays, or on GPU arrays, is sent before `submit` returns.

Such arrays must otherwise be guarded against a refill, which takes longer than a short job does. A job that has them
before the caller runs again needs no guard.
"""

import contextlib
from collections.abc import Iterator
from time import perf_counter as clock
from typing import Any

from numpy import ndarray

from aiogpu.arrays.guards import current
from aiogpu.arrays.interop import GpuArray, adopt, cuda_backend, extent_of, is_tensor
from aiogpu.backends.interface import Queue
from aiogpu.base.arguments import SMALL, Out
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ
from aiogpu.base.state import STARTED
from aiogpu.device.device import Device
from aiogpu.device.operands import DeviceArray
from aiogpu.device.pool import Block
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
    arguments, on_gpu = task.arguments, {}
    if not task.task_graph.is_idle or binder.polls or len(arguments) != len(binder.parameters):
        return False
    for position in binder.pointers:
        if type(arguments[position]) not in _PLAIN:
            try:
                array = adopt(arguments[position])
            except ArgumentError:  # The full binding reports it.
                return False
            if type(array) is not GpuArray:
                return False
            on_gpu[position] = array
    if not on_gpu:
        return _launch_with_copies(task, binder)
    return inline_launch.has_time(clock()) and _launch_in_place(task, binder, on_gpu)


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


def _launch_in_place(task: KernelTask, binder: Binder, on_gpu: dict[int, GpuArray]) -> bool:
    """Runs a short kernel on GPU arrays to its end, as an inline launch does. `on_gpu` has those by position."""
    task_graph, ordinal = task.task_graph, next(iter(on_gpu.values())).ordinal
    device = task.device or task.devices.only or task.devices.on(ordinal)
    if (loaded_kernel := task.plan.loaded_kernels[device.index]) is None or not device.backend.is_gpu:
        return False
    if not loaded_kernel.is_quiet or loaded_kernel.cost.seconds >= device.short_time:
        return False
    arguments: list[Any] = [*task.arguments]
    streams: dict[int, object] = {}
    blocks: dict[int, Block] = {}  # for the packed copies of strided arrays
    for position, array in on_gpu.items():
        if array.ordinal != device.backend.ordinal:
            return False
        streams |= array.streams
        if array.strides is not None:
            if (block := _block_to_pack(position, on_gpu, task.modes[position], device)) is None:
                return False
            blocks[position], array = block, array._replace(address=block.address, strides=None)
        arguments[position] = array
    row = binder.bind_row(arguments, task_graph, task, 0 if loaded_kernel.cost.mirrored_runs else SMALL, True)
    if row is None or task_graph.pending_failures or (stream := idle_stream(device, task.priority)) is None:
        return False
    for handle in streams:
        if cuda_backend().mark_external(handle, ordinal) is not None:  # The caller's stream has work to come first.
            return False

    values = [*row]
    for position in on_gpu:
        values[position] = row[position].address
    around = _packing(task, on_gpu, blocks, device, stream.queue) if blocks else None
    if (submission := send_inline(task, values, loaded_kernel, stream, around)) is None:
        return False
    task.device, task.arguments, submission.keeps = device, row, (on_gpu, blocks)
    if blocks:  # Its time says nothing about its kernel's.
        submission.cost = None
    for position, array in on_gpu.items():
        if task.modes[position] != READ and is_tensor(array.owner):
            current.guards.raise_version(array.owner, None)
    task_graph.enter_as_sent(task)
    if not complete_inline(task, submission, clock()):
        _guard_arrays(task, on_gpu, submission)
    return True


def _block_to_pack(position: int, on_gpu: dict[int, GpuArray], mode: int, device: Device) -> Block | None:
    """Returns a block for a strided array, if the loop can pack and unpack that, and no other argument overlaps it."""
    array, repacker = on_gpu[position], device.repacker
    if not repacker.is_brief(array, True) or (mode != READ and not repacker.is_brief(array, False)):
        return None
    if any(extent_of(other).overlaps(extent_of(array)) for place, other in on_gpu.items() if place != position):
        return None
    return device.memory.take_at_once(array.nbytes)


@contextlib.contextmanager
def _packing(
    task: KernelTask, on_gpu: dict[int, GpuArray], blocks: dict[int, Block], device: Device, queue: Queue
) -> Iterator[None]:
    """Packs strided arrays before a launch, and unpacks after it those that it may write."""
    try:
        for position, block in blocks.items():
            device.repacker.copy(queue, on_gpu[position], block, True)
        yield
    except Exception:
        queue.synchronize()  # The blocks are about to be dropped.
        raise
    for position, block in blocks.items():
        if task.modes[position] != READ:  # The kernel is sent, and must not be again if this fails.
            device.attempt(device.repacker.copy, queue, on_gpu[position], block, False)


def _guard_arrays(task: KernelTask, on_gpu: dict[int, GpuArray], submission: Submission) -> None:
    """Orders and guards the GPU arrays of a kernel that has outrun its estimate.

    A sample could not tell the caller's write from the kernel's. So if that writes, the caller's stream waits for it.
    """
    device, stream = task.device, submission.stream
    assert device is not None
    operands = [DeviceArray(array, task.modes[position], device) for position, array in on_gpu.items()]
    task.operands, task.batch_key, task.state = [*operands], None, STARTED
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
