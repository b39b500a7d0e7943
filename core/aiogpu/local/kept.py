"""`keep=True`: the arrays of a job's result as `Data`."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.interop import GpuArray, adopt, is_array
from aiogpu.base.arguments import Layout, refuse_mask
from aiogpu.base.containers import leaves, replaced
from aiogpu.base.ordering import READ
from aiogpu.device import transfers
from aiogpu.device.operands import DeviceArray
from aiogpu.device.residency import Residency
from aiogpu.engine.operands import Result
from aiogpu.local import placement
from aiogpu.local.binding import LocalTask
from aiogpu.local.data import Data


def fresh(task: LocalTask, layout: Layout, *, zeroed: bool = False) -> Data:
    """Returns new `Data` whose first writer is `task`, which must have its state among its arguments.

    It gets a block when the task is sent, with no copy or fill in another stream. Unless it is `zeroed`, which happens
    in the task's own stream, the task must write all of it.
    """
    state = _written_by(task, layout)
    state.fresh_for, state.needs_zeros = task, zeroed
    return Data(state)


def _written_by(task: LocalTask, layout: Layout) -> Residency:
    """Returns the state of new data. A `get` of it has the priority of its writer."""
    state = Residency(task.devices, layout)
    state.history.writer = task
    return state


def keep_result(task: LocalTask) -> None:
    """Has the arrays that a function returns turned into `Data`, as the last step of its task.

    They are copied, since the function may use their memory again in its next call.
    """
    task.task_graph.conversions[task] = functools.partial(_start_conversion, task)


def adopt_outs(task: LocalTask) -> None:
    """Turns the blocks of a function's `out` arrays into `Data`, in place of their download."""
    assert task.device is not None
    for operand in task.operands or ():
        if type(operand) is Result and operand.block is not None:
            state = _written_by(task, Layout(operand.shape, operand.dtype, operand.nbytes))
            state.add_copy(task.device, operand.block)
            state.keep_only(task.device)
            operand.array, operand.mode = Data(state), READ  # type: ignore[assignment]


def _start_conversion(task: LocalTask, result: Any) -> bool:
    arrays = {id(leaf): leaf for leaf in leaves(result) if is_array(leaf) and type(leaf) is not Data}
    if arrays:
        task.task_graph.conclude(task, functools.partial(_convert, task, result, arrays))
    return bool(arrays)


async def _convert(task: LocalTask, result: Any, arrays: dict[int, Any]) -> Any:
    kept: dict[int, Data] = {}
    for key, given in arrays.items():
        refuse_mask(given, "kept as data")
        array = given if isinstance(given, np.ndarray) else adopt(given)
        if array is not None and not array.dtype.hasobject and array.dtype.itemsize:
            state = _written_by(task, Layout(array.shape, array.dtype, array.nbytes))
            await (_copy_on_gpu(task, array, state) if isinstance(array, GpuArray) else _copy_on_host(array, state))
            kept[key] = Data(state)
    return replaced(result, lambda leaf: kept.get(id(leaf), leaf))


async def _copy_on_host(array: NDArray[Any], state: Residency) -> None:
    state.host = np.empty(state.shape, state.dtype)
    await transfers.copy_on_host(state.devices.shared, state.host, np.asarray(array))


async def _copy_on_gpu(task: LocalTask, array: GpuArray, state: Residency) -> None:
    devices, device = task.devices, task.device
    if device is None or not device.backend.is_gpu or device.backend.ordinal != array.ordinal:
        device = placement.only_choice(devices, [DeviceArray(array, READ, devices.on(array.ordinal))])
        assert device is not None
    if task.memory is not None:  # A task that waits for memory must hold none that others wait for.
        task.memory.release_task(task)
    await device.open()
    await device.memory.reserve(task, [state], ())
    await transfers.repack(device, array, state.copies[device].block, task, gather=True)
    state.keep_only(device)
