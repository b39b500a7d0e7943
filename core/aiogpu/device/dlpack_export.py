"""DLPack export of `Data`. While the consumer's array lives, the data stays on its device and its jobs go there."""

import contextlib
import weakref
from typing import Any

from aiogpu.arrays.interop import cuda_backend
from aiogpu.base.errors import BusyError
from aiogpu.base.locks import is_locked
from aiogpu.base.ordering import WRITE, Extent, Region
from aiogpu.base.state import CHAINABLE
from aiogpu.base.workers import notify
from aiogpu.device.device import Device
from aiogpu.device.pool import Block
from aiogpu.device.residency import Residency
from aiogpu.device.stream import Submission
from aiogpu.device.stream_interop import follow_current_streams, follow_streams
from aiogpu.engine.internal_task import InternalTask
from aiogpu.engine.task import expand_joins

_DLPACK_HOST = (1, 0)
_NO_STREAM = -1
_RETURN = "the return of shared data"


class _ExportOwner:
    """The owner of an exported array. It keeps the block allocated, and its finalizer ends the export."""

    def __init__(self, block: Block) -> None:
        self.block = block


def export_device(data: Residency) -> Device:
    data.owner.reactor.flush()
    return data.exported_on or next(iter(data.holders()), None) or data.devices.all[0]


def export(data: Residency, stream: int | None, options: dict[str, Any]) -> Any:
    """Returns a DLPack capsule of the data. The protocol is synchronous, so any wait here blocks the loop."""
    device = export_device(data)
    submissions = _submissions_ahead(data)
    if data.whole is not data and data.devices.only is None:  # A job on another view could yet move the array.
        _submissions_ahead(data.whole)
    if not data.is_on(device):
        _bring_now(data.whole, device)
    keeps: list[object] = []
    block = data.use(device, True, submissions, keeps)
    markers = [submission.stream.marker_after(submission) for submission in submissions]
    if submissions:
        submissions[-1].keeps = (submissions[-1].keeps, keeps)
    array = device.backend.array(block.address, data.shape, data.dtype, None, _begin_export(data, device, block))
    # For a consumer on the host, CuPy makes a copy in whichever stream is current.
    if not device.backend.is_gpu or options.get("dl_device") == _DLPACK_HOST:
        for marker in markers:
            marker.wait()
        return array.__dlpack__(**options)
    if stream != _NO_STREAM:
        cuda_backend().hold_external(stream or 0, device.backend.ordinal, markers)
    return array.__dlpack__(stream=_NO_STREAM, **options)


def _submissions_ahead(data: Residency) -> list[Submission]:
    """The submissions that the consumer must follow. Readers count too, since the consumer may write."""
    submissions = []
    for task in (task for part in data.history.parts for task in (part.writer, *expand_joins(part.readers))):
        if task.ended or task.name is _RETURN:
            continue
        if task.state < CHAINABLE:
            raise BusyError(f"{data!r} cannot be shared yet: await {task.label}, which uses it")
        submissions.append(task.submission)
    return submissions


def _bring_now(data: Residency, device: Device) -> None:
    device.open_now()
    if is_locked(data) or data.outgoing is not None:
        raise BusyError(f"{data!r} cannot be shared while it is moving to the host")
    block = data.copies[device].block if data.has_place(device) else device.memory.take_now(data.nbytes)
    with contextlib.closing(device.backend.create_queue()) as queue:
        if (arrival := data.add_copy(device, block).arrival) is not None:
            arrival.stream.marker_after(arrival).wait()
        if data.host is None:
            queue.zero(block.address, data.nbytes)
        else:
            queue.copy(block.address, data.host.ctypes.data, data.nbytes)
        queue.synchronize()
    data.invalidate_others(device)


def _begin_export(data: Residency, device: Device, block: Block) -> _ExportOwner:
    task_graph, whole, export_owner = data.owner, data.whole, _ExportOwner(block)
    extent = Extent(block.address, block.address + data.nbytes)
    region = task_graph.regions.enter(extent, written=True, history=whole.span(data.start, data.nbytes))
    whole.exported_on, whole.plain_for = device, None
    whole.exports += 1
    streams = device.backend.current_streams()
    ending = weakref.finalize(
        export_owner, lambda: notify(task_graph.reactor.loop, _end_export, data, region, block, streams)
    )
    ending.atexit = False
    return export_owner


def _end_export(data: Residency, region: Region, block: Block, streams: dict[int, object]) -> None:
    """Ends an export whose array the consumer has dropped. Later jobs follow any work that it still has in flight."""
    task_graph, device = data.owner, data.exported_on
    assert device is not None
    task_graph.regions.leave(region)
    if task_graph.reactor.error is None:
        internal_task = InternalTask(task_graph, _RETURN)
        internal_task.arguments = [data, block]
        follow_current_streams(internal_task, device)
        follow_streams(internal_task, device, streams)
        if internal_task.waiting:
            data.history.record(internal_task, WRITE)
            internal_task.enter()
    whole = data.whole
    whole.exports -= 1
    if not whole.exports:
        whole.exported_on, whole.plain_for = None, None if whole.is_freed else task_graph
