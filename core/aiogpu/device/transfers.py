"""Copies between the host and devices. Each holds `keep` until the device has finished with the memory."""

import asyncio
import math
from collections import deque
from collections.abc import Callable, Iterator
from operator import attrgetter
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.interop import GpuArray
from aiogpu.backends.interface import Queue
from aiogpu.base.arguments import SMALL
from aiogpu.device import small_copies
from aiogpu.device.device import Device
from aiogpu.device.lane import Lane
from aiogpu.device.pinned import bytes_of
from aiogpu.device.pool import Block
from aiogpu.device.shared import COPY_THREADS, Shared
from aiogpu.device.stream import Stream, Submission
from aiogpu.device.stream_pool import Claim, StreamPool
from aiogpu.engine.task import Task
from aiogpu.kernels.cost import UNKNOWN

MEDIUM = _CHUNK = 4 << 20  # the largest contiguous array that the loop copies itself
_SMALLEST_CHUNK = 512 << 10
_PACED_CHUNK = 16 << 20
_THREADS_BESIDE_URGENT = 2
_BUS_SPEED = 20e9  # bytes a second, for an estimate
_TRANSFERS, _SMALL_COPIES = attrgetter("transfers"), attrgetter("small_copies")

_Piece = tuple[int, NDArray[Any]]  # a part of a host array, and its address on the device


async def upload(device: Device, address: int, array: NDArray[Any], keep: object, task: Task | None) -> None:
    await _transfer(device, address, array, keep, task, upward=True)


async def download(device: Device, address: int, array: NDArray[Any], keep: object, task: Task | None) -> None:
    await _transfer(device, address, array, keep, task, upward=False)


async def zero(device: Device, block: Block, nbytes: int, task: Task) -> None:
    await _small(device, task, small_copies.zero, block.address, nbytes, block)


def start_pinned(
    device: Device, address: int, array: NDArray[Any], keep: object, priority: int, *, upward: bool
) -> Submission | None:
    """Starts a copy with no await. Returns None unless the array is large and pinned, and a transfer stream is free."""
    pages = device.pinned.pages_of(array) if array.nbytes > SMALL and array.flags.c_contiguous else None
    if (
        pages is None
        or device.backend.kind not in pages.pins
        or _is_paced(device, array, priority)
        or (submission := device.lane(priority).transfers.start_now(_begin, priority)) is None
    ):
        return None
    _send(_as_copy(submission, (keep, array)), address, array, upward)
    submission.stream.signal(submission)
    _count(device, array, upward)
    return submission


def start_staged(device: Device, address: int, array: NDArray[Any], keep: object, priority: int) -> Submission | None:
    """Starts a medium upload with no await. Returns None unless pinned memory and a transfer stream are free."""
    if (
        not is_medium(array.nbytes)
        or not array.flags.c_contiguous
        or (pinned := device.pinned.take_pinned(array.nbytes, device)) is None
        or (submission := device.lane(priority).transfers.start_now(_begin, priority)) is None
    ):
        return None
    staged, contents = bytes_of(pinned, array.nbytes).data, array.reshape(-1).view(np.uint8).data
    stage_and_upload(_as_copy(submission, (keep, pinned)), staged, pinned.address, address, contents)
    submission.stream.signal(submission)
    submission.stream.expect(submission, array.nbytes / _BUS_SPEED)
    return submission


def stage_and_upload(
    submission: Submission, staged: memoryview, staged_at: int, address: int, contents: bytes | memoryview
) -> None:
    """Uploads bytes by way of the pinned memory `staged`. One piece crosses the bus while the next is copied there."""
    stream, source = submission.stream, memoryview(contents)
    for start in range(0, len(source), _SMALLEST_CHUNK):
        piece = source[start : start + _SMALLEST_CHUNK]
        staged[start : start + len(piece)] = piece
        stream.send(submission, stream.queue.copy, address + start, staged_at + start, len(piece))
    stream.bytes_in += len(source)


def is_medium(nbytes: int) -> bool:
    """Whether an array is too large for the stream of small copies, but small enough for the loop to stage."""
    return SMALL < nbytes <= MEDIUM


def start_small(device: Device, address: int, array: NDArray[Any], keep: object, priority: int) -> Submission | None:
    """Starts a small download with no await. Returns None unless the stream for small copies has room."""
    pool = device.lane(priority).small_copies
    if submission := pool.start_now(lambda stream: small_copies.fetch(stream, address, array, keep)):
        _count(device, array, upward=False)
    return submission


async def copy_on_host(shared: Shared, target: NDArray[Any], source: NDArray[Any]) -> None:
    """Copies between host arrays, on threads if that is slow. Both have one shape, and `target` is contiguous."""
    if _is_brief(source):
        target[...] = source
        return
    pieces = _pieces(0, source, max(-(-source.nbytes // COPY_THREADS), _SMALLEST_CHUNK))
    pairs = [(np.ndarray(piece.shape, piece.dtype, target, offset), piece) for offset, piece in pieces]
    await asyncio.gather(*(shared.copiers.run(np.copyto, *pair) for pair in pairs))


async def copy_between(source: Device, target: Device, origin: Block, copy: Block, nbytes: int, task: Task) -> None:
    submission = await _claim(target, task, (origin, copy), goes_first=True)
    submission.stream.send(submission, submission.stream.queue.copy, copy.address, origin.address, nbytes)
    await _finish(submission)
    target.shared.moved[source.index, target.index] += nbytes


async def repack(device: Device, array: GpuArray, block: Block, task: Task | None, *, gather: bool) -> None:
    """Copies an array of any strides into a block, or back."""
    submission, repacker = await _claim(device, task, (array, block), goes_first=not gather), device.repacker
    if repacker.is_brief(array, gather):
        submission.stream.send(submission, repacker.copy, submission.stream.queue, array, block, gather)
        await _finish(submission)
    else:
        device.gpu.hazards.add(submission)
        await _on_threads(submission, 1, repacker.copy, submission.stream.queue, array, block, gather)


async def _transfer(
    device: Device, address: int, array: NDArray[Any], keep: object, task: Task | None, *, upward: bool
) -> None:
    pinned = device.pinned
    if array.nbytes <= SMALL:
        await _by_small_copies(device, address, array, keep, task, upward)
    elif array.flags.c_contiguous and (pages := pinned.pages_of(array)) is not None:
        await pinned.pin(pages, device)
        submission = await _claim(device, task, (keep, array), goes_first=not upward)
        if _is_paced(device, array, _priority(task)):
            await _on_threads(submission, 1, _copy_paced, submission.stream.queue, address, array, upward)
        else:
            await _directly(submission, address, array, upward)
    elif not await _staged(device, address, array, keep, task, upward):
        await _by_small_copies(device, address, array, keep, task, upward)
    _count(device, array, upward)


def _is_paced(device: Device, array: NDArray[Any], priority: int) -> bool:
    """Whether a copy is to be made piece by piece, so that an urgent one can get the copy engine between two.

    That is a little slower, so it is done only once the device has had urgent work.
    """
    return array.nbytes > _PACED_CHUNK and priority <= 0 and device.has_had_urgent_work


def _copy_paced(queue: Queue, address: int, pinned: NDArray[Any], upward: bool) -> None:
    for start, piece in _pieces(address, pinned, _PACED_CHUNK):
        queue.copy(*_ends(start, piece.ctypes.data, upward), piece.nbytes)
        queue.mark().wait()


def _ends(on_device: int, on_host: int, upward: bool) -> tuple[int, int]:
    """The target and the source of a copy."""
    return (on_device, on_host) if upward else (on_host, on_device)


def _count(device: Device, array: NDArray[Any], upward: bool) -> None:
    device.shared.moved[("host", device.index) if upward else (device.index, "host")] += array.nbytes


def _is_brief(array: NDArray[Any]) -> bool:
    """Whether the loop can copy the array in less time than a round trip to a thread takes."""
    is_one_piece = array.flags.c_contiguous and array.dtype.names is None  # Structs are copied field by field.
    return array.nbytes <= (MEDIUM if is_one_piece else 2 * SMALL)


def _staged_in(block: Block, like: NDArray[Any]) -> NDArray[Any]:
    return bytes_of(block, like.nbytes).view(like.dtype).reshape(like.shape)


async def _directly(submission: Submission, address: int, pinned: NDArray[Any], upward: bool) -> None:
    _send(submission, address, pinned, upward)
    await _finish(submission)


def _send(submission: Submission, address: int, pinned: NDArray[Any], upward: bool) -> None:
    ends = _ends(address, pinned.ctypes.data, upward)
    submission.stream.send(submission, submission.stream.queue.copy, *ends, pinned.nbytes)


async def _by_small_copies(
    device: Device, address: int, array: NDArray[Any], keep: object, task: Task | None, upward: bool
) -> None:
    for start, piece in _pieces(address, array, SMALL):
        await _small(device, task, small_copies.put if upward else small_copies.fetch, start, piece, keep)


async def _small(device: Device, task: Task | None, send: Callable[..., Submission], *args: Any) -> None:
    await (await _start(device, _SMALL_COPIES, lambda stream: send(stream, *args), task, False)).wait_complete()


async def _staged(
    device: Device, address: int, array: NDArray[Any], keep: object, task: Task | None, upward: bool
) -> bool:
    """Copies through pinned chunks. Returns False if `pinned_limit` leaves no room for even one."""
    pinned = device.pinned
    size = pinned.pool.block_size(min(_CHUNK, pinned.pool.limit // 32))
    is_brief = _is_brief(array) and array.nbytes <= size
    chunk = size if is_brief else min(max(-(-array.nbytes // COPY_THREADS), _SMALLEST_CHUNK), size)
    submission = await _claim(device, task, keep, goes_first=not upward)
    try:
        wanted = min(-(-array.nbytes // chunk), _most_threads(device, task)) if size >= SMALL else 0
        blocks = [block for _ in range(wanted) if (block := pinned.take(size)) is not None]
        for block in blocks:
            await pinned.pin(block.slab.handle, device)
    except BaseException:
        submission.stream.signal(submission)
        raise
    if is_brief and blocks:
        staged, submission.keeps = _staged_in(blocks[0], array), (keep, blocks)
        if upward:
            staged[...] = array
        await _directly(submission, address, staged, upward)
        if not upward:
            array[...] = staged
    else:
        pieces = deque(_pieces(address, array, chunk))
        await _on_threads(submission, len(blocks), _copy_pieces, submission.stream.queue, pieces, deque(blocks), upward)
    return bool(blocks)


def _most_threads(device: Device, task: Task | None) -> int:
    """The most threads for one copy. Many would keep the GIL from a thread that steps an urgent resident."""
    is_limited = _priority(task) <= 0 and any(
        each.is_urgent and not each.is_gone for each in device.persistent_launches
    )
    return min(_THREADS_BESIDE_URGENT, COPY_THREADS) if is_limited else COPY_THREADS


def _copy_pieces(queue: Queue, pieces: deque[_Piece], blocks: deque[Block], upward: bool) -> None:
    block = blocks.pop()
    while True:
        try:
            address, piece = pieces.popleft()
        except IndexError:
            return
        staged = _staged_in(block, piece)
        if upward:
            staged[...] = piece
        queue.copy(*_ends(address, block.address, upward), piece.nbytes)
        queue.mark().wait()
        if not upward:
            piece[...] = staged


def _pieces(address: int, array: NDArray[Any], limit: int) -> Iterator[_Piece]:
    """Views of at most `limit` bytes that cover the array in C order."""
    if array.flags.c_contiguous:
        array = array.reshape(-1).view(np.uint8)
    elif array.itemsize > limit:
        array = array[..., None].view(np.uint8)
    if array.size:
        row = array.nbytes // len(array)
        rows = limit // row
        for index in range(0, len(array), rows or 1):
            if rows:
                yield address + index * row, array[index : index + rows]
            else:
                yield from _pieces(address + index * row, array[index], limit)


async def _claim(device: Device, task: Task | None, keep: object, *, goes_first: bool) -> Submission:
    """Waits for a transfer stream. A copy that ends a job, and so frees its memory, `goes_first` in its lane."""
    return _as_copy(await _start(device, _TRANSFERS, _begin, task, goes_first or task is None), keep)


async def _start(
    device: Device,
    pool_in: Callable[[Lane], StreamPool],
    start: Callable[[Stream], Submission],
    task: Task | None,
    goes_first: bool,
) -> Submission:
    """Waits for a stream of the task's lane, and calls `start` with it."""
    device.reactor.check()
    device.reactor.wake()
    if (submission := pool_in(device.lane(_priority(task))).start_now(start, _priority(task))) is not None:
        return submission
    claim = Claim(start)

    def join_queue() -> None:
        priority = _priority(task)
        rank = math.inf if goes_first and priority <= 0 else priority
        pool_in(device.lane(priority)).waiters.push(claim, rank, 0 if goes_first or task is None else task.number)

    with device.task_graph.by_priority(task, join_queue):
        return await claim.submission()


def _priority(task: Task | None) -> int:
    return 0 if task is None else task.priority


def _begin(stream: Stream) -> Submission:
    """Begins a submission that has the stream to itself until it is signalled."""
    return stream.begin(None, UNKNOWN, False)


def _as_copy(submission: Submission, keep: object) -> Submission:
    submission.is_copy, submission.keeps = True, keep
    return submission


async def _on_threads(submission: Submission, count: int, function: Callable[..., object], *args: Any) -> None:
    stream = submission.stream
    copiers = stream.shared.urgent_copiers if stream.is_urgent else stream.shared.copiers
    calls = [copiers.run(stream.attempt, submission, function, args) for _ in range(count)]
    try:
        for call in calls:
            await call
    except BaseException:
        await asyncio.gather(*calls)  # The threads are still using the arrays.
        stream.signal(submission)
        raise
    await _finish(submission)


async def _finish(submission: Submission) -> None:
    submission.stream.signal(submission)
    submission.stream.device.reactor.wake()
    await submission.wait_complete()
