"""The graphs that have been captured of a scheduler's functions, by signature, and their bounds."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiogpu.arrays.interop import is_array
from aiogpu.backends.interface import CapturedCall, Capturer
from aiogpu.base.arguments import ALIGNMENT, SCALARS, Access, Layout, Out, layout
from aiogpu.base.containers import replaced
from aiogpu.base.errors import OutOfMemoryError
from aiogpu.base.functions import Function, Library
from aiogpu.device.device import Device
from aiogpu.device.instances import Instance
from aiogpu.device.pinned import COPIED_AT_SUBMIT
from aiogpu.device.stream import Submission
from aiogpu.kernels.cost import UNKNOWN, Cost

MOST_SIGNATURES = 64  # of one function
_MEMORY_SHARE = 4  # Graphs may take a quarter of a device's memory, and their buffers a quarter of `pinned_limit`.
_READ_ONLY_AFTER = 8  # replays that leave an argument as it was


class ResultArray:
    """One array of a captured function's result, which stands for it in the result's structure."""

    __slots__ = ("index", "layout", "library")

    def __init__(self, index: int, layout: Layout, library: Library | None) -> None:
        self.index, self.layout, self.library = index, layout, library


class HostBuffer(NamedTuple):
    """Pinned memory for the arguments and results of one call, with the addresses that the graph needs for it."""

    arguments: list[NDArray[Any]]
    results: list[NDArray[Any]]
    addresses: list[int]


class Signature:
    """What is known of a function's calls that have the same shapes, dtypes and other arguments."""

    def __init__(self, arguments: Sequence[Layout], structure: Any, results: Sequence[ResultArray]) -> None:
        self.arguments, self.results = arguments, results
        self.bytes_in = sum(each.nbytes for each in arguments)
        self.bytes_out = sum(each.layout.nbytes for each in results)
        self.graphs: dict[Instance, CapturedCall] = {}
        self.cost = Cost()
        self.written: set[int] = set()  # the array arguments that a call has been seen to write
        self.replays = 0
        self.free_buffers: list[HostBuffer] = []
        self._structure = structure
        self._buffers = self._replays_at_trim = 0

    def only_reads(self, index: int) -> bool:
        return self.replays >= _READ_ONLY_AFTER and index not in self.written

    def launch(self, graph: CapturedCall, submission: Submission) -> None:
        stream = submission.stream
        if submission.expected >= UNKNOWN:  # A first launch can itself block, so the device's thread makes it.
            stream.device.gpu.hazards.add(submission)
        submission.rows, submission.keeps = 1, (submission.keeps, graph)
        stream.send(submission, stream.queue.run, graph)
        stream.close(submission)

    def note_replay(self, graph: CapturedCall) -> list[int]:
        """Returns the array arguments that a replay, which has ended, has changed."""
        self.replays += 1
        if changed := graph.changed_arguments():
            self.written.update(changed)
        return changed

    def result_of(self, arrays: Sequence[Any]) -> Any:
        if type(self._structure) is ResultArray:
            return arrays[0]
        return replaced(
            self._structure, lambda leaf: arrays[leaf.index] if type(leaf) is ResultArray else leaf, anew=True
        )

    def add_buffer_soon(self, device: Device, most: int) -> None:
        layouts = [*self.arguments, *(each.layout for each in self.results)]
        total = self.bytes_in + self.bytes_out
        has_room = self._buffers < most and device.pinned.pool.used + total <= device.pinned.pool.limit // _MEMORY_SHARE
        if has_room and max(self.bytes_in, self.bytes_out) <= COPIED_AT_SUBMIT:
            self._buffers += 1
            device.reactor.spawn(self._add_buffer(device, layouts))

    def trim(self) -> None:
        """Drops the free buffers, unless there has been a replay since the last trim."""
        if self._replays_at_trim == self.replays:
            self._buffers -= len(self.free_buffers)
            self.free_buffers.clear()
        self._replays_at_trim = self.replays

    async def _add_buffer(self, device: Device, layouts: list[Layout]) -> None:
        offsets = np.cumsum([0, *(each.nbytes + -each.nbytes % ALIGNMENT for each in layouts)]).tolist()
        try:
            memory = await device.pinned.pinned_array(layout(offsets[-1] + 1, "uint8"), device)
        except OutOfMemoryError:  # Calls then go through their stream's staging buffer.
            return
        views = [np.ndarray(each.shape, each.dtype, memory, at) for each, at in zip(layouts, offsets, strict=False)]
        addresses, count = [view.ctypes.data for view in views], len(self.arguments)
        table = [*addresses[:count], *[0] * count, *addresses[count:]]
        self.free_buffers.append(HostBuffer(views[:count], views[count:], table))


class FunctionGraphs:
    """The captures of one function. It holds no reference to the function, so that both can be dropped."""

    def __init__(self) -> None:
        self.signatures: dict[Hashable, Signature] = {}
        self.as_given: dict[Hashable, Signature] = {}  # the same, by a key that needs no bound arguments
        self.capturers: dict[Instance, tuple[Device, Capturer]] = {}


class Captures:
    """The captures of all a scheduler's functions."""

    def __init__(self) -> None:
        self.eager_calls = 0  # of captured functions, past a bound or on arguments that overlap
        self._functions: weakref.WeakKeyDictionary[Function, FunctionGraphs] = weakref.WeakKeyDictionary()

    def of(self, function: Function) -> FunctionGraphs:
        return self._functions.get(function) or self._functions.setdefault(function, FunctionGraphs())

    def has_room(self, device: Device) -> bool:
        return _MEMORY_SHARE * self._bytes_on(device) < device.memory_total

    def _bytes_on(self, device: Device | None) -> int:
        capturers = (pair for graphs in self._functions.values() for pair in graphs.capturers.values())
        return sum(capturer.nbytes for where, capturer in capturers if device is None or where.gpu is device.gpu)

    def statistics(self) -> dict[str, int]:
        graphs = sum(len(each.graphs) for known in self._functions.values() for each in known.signatures.values())
        return {"graphs": graphs, "bytes": self._bytes_on(None), "eager_calls": self.eager_calls}

    def trim(self) -> None:
        for graphs in self._functions.values():
            for signature in graphs.signatures.values():
                signature.trim()

    def close(self) -> None:
        for graphs in self._functions.values():
            for table in (graphs.signatures, graphs.as_given, graphs.capturers):
                table.clear()


def key_as_given(arguments: Sequence[Any], keywords: tuple[str, ...], autocast: Hashable) -> Hashable:
    """A quick key for a call's signature, or None unless all its arguments are arrays and scalars."""
    key: list[Any] = [keywords, autocast]
    for argument in arguments:
        if (kind := type(argument)) is Access:
            kind = type(argument := argument.target)
        if kind in SCALARS:
            key.append(repr(argument))
        elif kind is np.ndarray or kind is Out or is_array(argument):
            key.append((kind, argument.shape, argument.dtype))
        else:
            return None
    return tuple(key)
