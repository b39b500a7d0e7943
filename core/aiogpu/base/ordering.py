"""Dependency analysis: finds a node's predecessors from its reads and writes, without knowing what nodes do."""

import math
from collections.abc import Callable, Iterator, Sequence
from itertools import chain, islice
from operator import attrgetter
from types import SimpleNamespace
from typing import Any, Final, NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray
from sortedcontainers import SortedKeyList

from aiogpu.base.state import ENDED

READ: Final = 1
WRITE: Final = 2
READ_WRITE: Final = READ | WRITE

_FEW_READERS = 16
_FEW_REGIONS = 8
_OVERLAP_EFFORT = 10_000  # The exact question is NP-complete. Past this much work, the answer is yes.


class Node(Protocol):
    """A unit of work that can be ordered, such as a task or a step of a graph."""

    @property
    def ended(self) -> bool:
        """An ended node must also have `failures`: those that left its outputs wrong, if any."""

    def follow(self, earlier: Any, needs_output: int) -> None:
        """Called for each predecessor, possibly more than once, and for a writer that has ended with `failures`."""


class Ended:
    """A placeholder for a writer that has ended, or for no writer at all."""

    __slots__ = ("failures",)
    state, ended, number, priority = ENDED, True, 0, 0

    def __init__(self, failures: Sequence[Any] | None = None) -> None:
        self.failures = failures


_NOBODY = Ended()


class History:
    """The last writer of one piece of data and its readers since: all that a new access can conflict with."""

    __slots__ = ("_prune_at", "overwritten", "readers", "writer")

    def __init__(self) -> None:
        self.writer: Any = _NOBODY
        self.readers: list[Any] = []
        # A node that only writes, and the writers that it has replaced. It needs them if it also turns out to read.
        self.overwritten: tuple[Any, list[Any]] | None = None
        self._prune_at = _FEW_READERS

    @property
    def parts(self) -> "Sequence[History]":
        """The histories that list its writers and readers: several, if parts of the data have had different ones."""
        return (self,)

    @property
    def latest(self) -> Any:
        return self.readers[-1] if self.readers else self.writer

    @property
    def is_being_written(self) -> bool:
        return not self.writer.ended

    @property
    def is_idle(self) -> bool:
        return not self.is_being_written and all(reader.ended for reader in reversed(self.readers))

    def precede(self, node: Node, mode: int) -> None:
        """Makes `node` follow the accesses that it conflicts with."""
        writer = self.writer
        if writer is node:
            for earlier in self.overwritten_by(node) if mode & READ else ():
                node.follow(earlier, READ)
        elif not writer.ended or (writer.failures and mode & READ):
            node.follow(writer, mode & READ)
        if mode != READ:
            for reader in self.readers:
                if not reader.ended and reader is not node:
                    node.follow(reader, False)

    def record(self, node: Node, mode: int) -> None:
        """As `precede`, and records the access so that later ones follow `node`."""
        writer, readers = self.writer, self.readers
        if mode == READ:
            if not writer.ended or writer.failures:
                self.precede(node, mode)
            readers.append(node)
            if len(readers) > self._prune_at:
                readers[:] = [reader for reader in readers if not reader.ended]
                self._prune_at = 2 * len(readers) + _FEW_READERS
        else:
            if readers or not writer.ended or writer.failures:
                self.precede(node, mode)
                readers.clear()
                if mode == WRITE and writer is not node:  # A node that has ended may hold a traceback.
                    self.overwritten = node, [Ended(writer.failures) if writer.ended else writer]
            self.writer = node

    def absorb(self, other: "History") -> None:
        """Adds what its last writer has overwritten in `other`, which this history is about to stand for."""
        if other.overwritten is not self.overwritten and (writers := other.overwritten_by(self.writer)):
            if self.overwritten is None or self.overwritten[0] is not self.writer:
                self.overwritten = self.writer, []
            self.overwritten[1].extend(writers)

    def overwritten_by(self, node: Node) -> list[Any]:
        """Returns the writers that `node` has replaced, and which have failed or may yet fail."""
        if self.overwritten is None or self.overwritten[0] is not node:
            return []
        return [writer for writer in self.overwritten[1] if not writer.ended or writer.failures]


class Extent(NamedTuple):
    """The bytes that an array covers. `layout` is None if they have no gaps."""

    start: int
    stop: int
    layout: tuple[int, tuple[int, ...], tuple[int, ...], int] | None = None  # address, shape, strides, item size

    @classmethod
    def of(cls, address: int, shape: tuple[int, ...], strides: tuple[int, ...], itemsize: int) -> "Extent":
        start, span, dense = address, itemsize, True
        for step, length, stride in sorted(zip(map(abs, strides), shape, strides, strict=True)):
            if length == 0:
                return cls(address, address)
            dense = dense and (length == 1 or step <= span)
            span += step * (length - 1)
            start += min(stride, 0) * (length - 1)
        return cls(start, start + span, None if dense else (address, shape, strides, itemsize))

    def overlaps(self, other: "Extent") -> bool:
        if max(self.start, other.start) >= min(self.stop, other.stop):
            return False
        if self.layout is None and other.layout is None:
            return True
        try:
            return np.shares_memory(self.outline(), other.outline(), _OVERLAP_EFFORT)  # type: ignore[arg-type]
        except np.exceptions.TooHardError:
            return True

    def covers(self, other: "Extent") -> bool:
        """Whether this includes every byte of `other`. An extent with gaps is only found to cover an equal one."""
        return self == other or (self.layout is None and self.start <= other.start and other.stop <= self.stop)

    def stride_pattern(self) -> tuple[int, int]:
        """Returns `(period, run)`: each byte lies within `run` bytes after `start` plus a multiple of `period`.

        The period is 0 if the extent has no gaps.
        """
        if self.layout is None:
            return 0, self.stop - self.start
        _, shape, strides, run = self.layout
        axes = sorted((abs(stride), length) for stride, length in zip(strides, shape, strict=True) if length > 1)
        while axes and axes[0][0] <= run:
            step, length = axes.pop(0)
            run += step * (length - 1)
        return math.gcd(*(step for step, _ in axes)), run

    def outline(self) -> NDArray[Any]:
        """Returns an array with this layout, for overlap tests. It must not be read: the memory may be a device's."""
        address, shape, strides, itemsize = self.layout or (self.start, (self.stop - self.start,), (1,), 1)
        interface = {"data": (address, True), "shape": shape, "strides": strides, "typestr": f"V{itemsize}"}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Region:
    """An extent of memory that is in use, with its access history and a count of its users."""

    __slots__ = ("bucket", "extent", "history", "is_shared", "start", "stop", "users", "written")

    bucket: tuple[int, int, int]

    def __init__(self, extent: Extent, history: History | None, written: bool) -> None:
        self.extent = extent
        self.start, self.stop, _ = extent
        self.history = history or History()
        self.is_shared = history is not None  # Others reach the history directly, so it must list every access.
        self.written = written
        self.users = 0


class _Bucket:
    """Regions of about one size, so that a search knows how far back to look.

    Columns of one matrix all lie within each other's bounds. With a `period`, they are sorted by their place in a row.
    """

    def __init__(self, bits: int, period: int, run: int) -> None:
        self._bits, self._period, self._run = bits, period, run
        self.regions = SortedKeyList(key=self._place if period else attrgetter("start"))

    def _place(self, region: Region) -> int:
        return (region.start >> self._bits) * self._period + region.start % self._period

    def near(self, extent: Extent) -> Iterator[Region]:
        """Returns every region that may overlap `extent`."""
        between: Callable[[int, int], Iterator[Region]] = self.regions.irange_key
        period = self._period
        first, last = extent.start - (1 << self._bits), extent.stop - 1
        if not period:
            return between(first, last)
        rows = range((first >> self._bits) * period, ((last >> self._bits) + 1) * period, period)
        own_period, run = extent.stride_pattern()
        if own_period % period or run + self._run > period or len(rows) > _FEW_REGIONS:
            return between(rows.start, rows.stop - 1)
        low, high = (extent.start - self._run + 1) % period, (extent.start + run - 1) % period
        spans = [(low, high)] if low <= high else [(0, high), (low, period - 1)]
        return chain.from_iterable(between(row + left, row + right) for row in rows for left, right in spans)


class _Index:
    """An index of regions by address. Most last only one job, so a few stay unsorted: a scan beats sorting them."""

    def __init__(self) -> None:
        self._loose: list[Region] = []
        self._buckets: dict[tuple[int, int, int], _Bucket] = {}

    def add(self, region: Region) -> None:
        if len(self._loose) < _FEW_REGIONS:
            self._loose.append(region)
            return
        bits, extent = (region.stop - region.start).bit_length(), region.extent
        key = bits, 0, 0
        # Every search visits every bucket, so a stride pattern gets its own only if many regions are near.
        if extent.layout and key in self._buckets and any(islice(self._buckets[key].near(extent), _FEW_REGIONS, None)):
            period, run = extent.stride_pattern()
            key = bits, period, 1 << (run - 1).bit_length()
        if key not in self._buckets:
            self._buckets[key] = _Bucket(*key)
        region.bucket = key
        self._buckets[key].regions.add(region)

    def remove(self, region: Region) -> None:
        if region in self._loose:
            self._loose.remove(region)
            return
        regions = self._buckets[region.bucket].regions
        regions.remove(region)
        if not regions:
            del self._buckets[region.bucket]

    def overlapping(self, extent: Extent) -> list[Region]:
        start, stop, _ = extent
        near = self._loose.copy()
        for bucket in self._buckets.values():
            near += bucket.near(extent)
        return [
            region
            for region in near
            if region.start < stop
            and start < region.stop
            and (region.extent == extent or region.extent.overlaps(extent))
        ]


class Regions:
    """The histories of arrays that are known by address, and so may overlap. A region lasts while it has users."""

    def __init__(self) -> None:
        self._exact: dict[Extent, Region] = {}
        self._read = _Index()
        self._written = _Index()
        self.any_written = 0
        self.kept: dict[Region, Callable[[], bool]] = {}  # each with a test that its array still owns the memory

    def writers(self, extent: Extent) -> list[Any]:
        """Returns the last writer of each part of `extent`, as far as they are remembered."""
        if self.kept:
            self._drop_freed(extent)
        return [region.history.writer for region in self._written.overlapping(extent)]

    def is_shared(self, extent: Extent) -> bool:
        return any(region.is_shared for region in self._written.overlapping(extent))

    def is_being_written(self, extent: Extent) -> bool:
        return any(region.history.is_being_written for region in self._written.overlapping(extent))

    def overlapping(self, extent: Extent) -> list[Region]:
        return self._written.overlapping(extent) + self._read.overlapping(extent)

    def record(self, node: Node, extent: Extent, mode: int) -> Region:
        """Makes `node` follow what it conflicts with. The caller must `leave` the region when the node has ended."""
        own = self.enter(extent, written=mode != READ)
        covered: list[History] = []
        if len(self._exact) > 1:
            for index in (self._written,) if mode == READ else (self._written, self._read):
                for region in index.overlapping(extent):
                    if region is own:
                        continue
                    if mode == WRITE and region.written and extent.covers(region.extent):
                        region.history.record(node, mode)  # Later readers need nothing of its last writer.
                        covered.append(region.history)
                        self.drop(region)
                    else:
                        (region.history.record if region.is_shared else region.history.precede)(node, mode)
        own.history.record(node, mode)
        if mode == WRITE:
            for history in covered:
                own.history.absorb(history)
            self.drop(own)
        return own

    def enter(self, extent: Extent, *, written: bool, history: History | None = None) -> Region:
        if self.kept:
            self._drop_freed(extent)
        region = self._exact.get(extent)
        if region is None:
            region = self._exact[extent] = Region(extent, history, written)
            (self._written if written else self._read).add(region)
            self.any_written += written
        elif written and not region.written:
            region.written = True
            self._read.remove(region)
            self._written.add(region)
            self.any_written += 1
        region.users += 1
        return region

    def leave(self, region: Region) -> None:
        region.users -= 1
        if not region.users:
            del self._exact[region.extent]
            self.any_written -= region.written
            (self._written if region.written else self._read).remove(region)
        elif region.users == 1 and region in self.kept:  # A node could keep the array from being freed.
            failures, region.history = region.history.writer.failures, History()
            region.history.writer = Ended(failures)
            if not failures:
                self.drop(region)

    def keep(self, region: Region, is_allocated: Callable[[], bool]) -> None:
        """Keeps a region after its last user, to remember its writer's `failures`, until it is overwritten or freed."""
        region.users += region not in self.kept
        self.kept[region] = is_allocated

    def drop(self, region: Region) -> None:
        """Undoes `keep`."""
        if self.kept.pop(region, None) is not None:
            self.leave(region)

    def drop_if_freed(self, region: Region) -> None:
        if region in self.kept and not self.kept[region]():
            self.drop(region)

    def _drop_freed(self, extent: Extent) -> None:
        for region in self._written.overlapping(extent):
            self.drop_if_freed(region)
