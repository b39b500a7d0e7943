"""A function's GPU work outside its job's stream, and the caller's work on its results."""

import contextlib
import sys
import weakref
from collections.abc import Iterator
from typing import TYPE_CHECKING

from aiogpu.containers import leaves
from aiogpu.libraries import imported
from aiogpu.memory.foreign import cuda_backend, current_streams, is_tensor
from aiogpu.pytorch import repair_graph_tables
from aiogpu.streams.foreign import PER_THREAD_STREAM, follow_streams
from aiogpu.tasks.routine import Wait
from aiogpu.workers import notify

if TYPE_CHECKING:
    from aiogpu.streams.device import Device
    from aiogpu.streams.stream import Stream

_guarded: dict[int, dict[int, object]] = {}  # the streams that may use an array, by its id


@contextlib.contextmanager
def calling(own: "Stream | None", *, uses_gpus: bool) -> Iterator[None]:
    """Around the user's code, on its thread. After it, its GPU work has ended or is ordered with the stream `own`."""
    repair_graph_tables()
    try:
        yield
    finally:
        repair_graph_tables()
        if uses_gpus:
            _wait_for_other_streams(own)


def _wait_for_other_streams(own: "Stream | None") -> None:
    """Waits for the default and current streams of every GPU in use.

    Its own stream needs no wait, and neither does the default stream of that GPU, with which it is ordered.
    """
    cuda = cuda_backend()
    for ordinal in cuda.started_ordinals():
        handles = {0, PER_THREAD_STREAM, *current_streams(ordinal)}
        if own is not None and own.device.backend.ordinal == ordinal:
            handles -= {0, own.queue.handle}
        for handle in handles:
            if (marker := cuda.mark_foreign(handle, ordinal)) is not None:
                marker.wait()


def wait_for_jax(returned: object, *, may_read_ours: bool) -> None:
    """JAX works on streams and threads of its own, and can wait only for arrays.

    If it may be reading memory of the job's, for a result that the function has kept, that is all the arrays there are.
    """
    if (jax := imported("jax")) is None:
        return
    jax.block_until_ready(list(leaves(returned)))
    if may_read_ours and sys.modules["jax._src.xla_bridge"].backends_are_initialized():  # Or this would start it.
        for array in jax.live_arrays():
            with contextlib.suppress(RuntimeError):  # It may be another thread's, which has failed or been donated.
                array.block_until_ready()


def guard_results(returned: object, device: "Device", streams: dict[int, object]) -> None:
    """CuPy and PyTorch give a dropped array's memory straight back to the stream that made it, for the next call.

    That stream waits for the default stream by itself. This keeps the memory until other streams are through with it.
    """
    cupy = imported("cupy")
    for array in leaves(returned):
        if cupy is not None and isinstance(array, cupy.ndarray):
            root = array if array.base is None else array.base
            guard(root, root.data, device, streams, default_too=False)
        elif is_tensor(array) and array.is_cuda and array.layout is sys.modules["torch"].strided:
            root = array if array._base is None else array._base
            guard(root, root.untyped_storage(), device, streams, default_too=False)


def guard(owner: object, memory: object, device: "Device", streams: dict[int, object], *, default_too: bool) -> None:
    """Keeps `memory` after `owner` is dropped, until `streams` and those that are current then have caught up."""
    if id(owner) not in _guarded:
        _guarded[id(owner)] = {}
        weakref.finalize(owner, _dropped, id(owner), memory, device, default_too).atexit = False
    _guarded[id(owner)] |= streams


def _dropped(key: int, memory: object, device: "Device", default_too: bool) -> None:
    """On whichever thread drops it."""
    streams = _guarded.pop(key) | current_streams(device.backend.ordinal)
    if not default_too:
        streams.pop(0, None)
    if streams:
        notify(device.dispatcher.loop, _keep, memory, device, streams)


def _keep(memory: object, device: "Device", streams: dict[int, object]) -> None:
    if device.dispatcher.error is None:
        keeper = Wait(device.dispatcher, "the release of a function's result")
        keeper.arguments = [memory]
        follow_streams(keeper, device, streams)
        if keeper.waiting:
            keeper.enter()
