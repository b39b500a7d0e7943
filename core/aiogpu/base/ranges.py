"""Dependency analysis for the byte ranges of one array, such as the views of a `Data`."""

from collections.abc import Callable, Iterable
from itertools import pairwise, takewhile
from typing import Any

from sortedcontainers import SortedDict

from aiogpu.base.ordering import READ, Ended, History, Node

_FEW_SEGMENTS = 1024
FAN_IN = 64  # Fewer predecessors than this are followed directly, since a join costs a wait on the host.

# Makes a join: an empty node that follows the given ones. If it needs their output, it may set `has_failed_input`.
AddJoin = Callable[[Iterable[Any], int], Any]


class _Segment(History):
    """The history of bytes that have all had the same accesses."""

    __slots__ = ("start", "stop")

    def __init__(self, start: int, stop: int, source: History) -> None:
        super().__init__()
        self.start, self.stop = start, stop
        self.writer, self.readers, self.overwritten = source.writer, source.readers.copy(), source.overwritten

    @property
    def open_writer(self) -> Any:
        """Its writer, if that can still hold up or fail a later access."""
        writer = self.writer
        if writer.ended and (not writer.failures or all(each.is_seen for each in writer.failures)):
            return None
        return writer

    def is_like(self, other: "_Segment") -> bool:
        if self.open_writer is not other.open_writer:
            return False
        return self.readers == other.readers or (self.is_idle and other.is_idle)


class _Group(_Segment):
    """The history of the reads that have covered a run of segments. Its writer is a join of theirs."""

    __slots__ = ("_last_accesses", "_writers")

    def __init__(self, segments: list[_Segment], add_join: AddJoin) -> None:
        super().__init__(segments[0].start, segments[-1].stop, History())
        self._last_accesses = [segment.latest for segment in segments]
        self._writers = [segment.writer for segment in segments if segment.is_being_written]
        if self._writers:
            self.writer = add_join(self._writers, READ)

    def refresh(self) -> bool:
        """Returns whether it is still of use: no writer has failed, and some access to a segment is pending."""
        if getattr(self.writer, "has_failed_input", False):
            return False
        if _any_pending(self._writers):
            return True
        self.writer = Ended()  # The join ends a little later, and a reader that finds no writer expects no wait.
        return _any_pending(self._last_accesses)

    def readers_only(self) -> _Segment:
        segment = _Segment(self.start, self.stop, History())
        segment.readers = self.readers
        return segment


def _any_pending(nodes: list[Any]) -> bool:
    """Whether a node has yet to end. It drops ended ones from the list, so that no call looks at them again."""
    while nodes and nodes[-1].ended:
        nodes.pop()
    return bool(nodes)


class Ranges:
    """The histories of an array's bytes, as segments that cover it.

    An access splits segments at its ends, and those that are alike again are merged. So their number follows that of
    the pending accesses, and not that of the array's rows.

    n accesses to rows and m to the whole would still make n * m edges. Given `add_join`, a read of many segments is
    recorded in groups of them, which last until the next write there, and a long list of readers becomes one join.
    """

    def __init__(self, nbytes: int, history: History | None = None, add_join: AddJoin | None = None) -> None:
        """`history` is that of the whole array so far."""
        history = history or History()
        self.latest: Any = history.latest
        self._nbytes = nbytes
        self._add_join = add_join
        self._segments = SortedDict({0: _Segment(0, nbytes, history)})
        self._groups = SortedDict()  # by their stop; none overlaps another
        self._merge_at = _FEW_SEGMENTS

    def overlapping(self, start: int, stop: int) -> list[_Segment]:
        """Returns histories with the writers and readers of this range. A reader may be a join, but no writer is."""
        segments = self._segments_in(start, stop)
        return [*segments, *map(_Group.readers_only, self._groups_in(start, stop))] if self._groups else segments

    def open_writers(self, start: int, stop: int) -> list[tuple[int, int, Any]]:
        """Returns each part of this range whose writer can still hold up or fail a later access, with that writer."""
        segments = self._merge(self._segments_in(start, stop))
        return [(max(it.start, start), min(it.stop, stop), it.writer) for it in segments if it.open_writer is not None]

    def record(self, node: Node, mode: int, start: int, stop: int) -> None:
        self.latest = node
        for group in self._groups_in(start, stop) if self._groups and mode != READ else ():
            self._ungroup(group, node)
        segment: _Segment | None = self._segments.get(start)
        if segment is not None and segment.stop == stop:
            segment.record(node, mode)
        elif mode == READ:
            for history in self.cover(node, start, stop):
                history.record(node, READ)
        else:
            self._write(node, mode, start, stop)

    def cover(self, reader: Node | None, start: int, stop: int) -> list[_Segment]:
        """Returns few histories that cover just this range, for a read: groups, and the segments between those."""
        self._forget_ended(reader)
        histories = list[_Segment]()
        for group in self._groups_in(start, stop) if self._groups else ():
            if not group.refresh():
                self._ungroup(group, reader)
            elif start <= group.start and group.stop <= stop:
                histories += *self._cut_and_group(reader, start, group.start), group
                start = group.stop
        return histories + self._cut_and_group(reader, start, stop)

    def replace_writer(self, old: Node, new: Node, start: int, stop: int) -> None:
        """Makes `new` the last writer of this range, wherever `old` is."""
        for segment in self._cut(new, start, stop):
            if segment.writer is old:
                segment.writer = new

    def _write(self, node: Node, mode: int, start: int, stop: int) -> None:
        self._forget_ended(node)
        segments = self._cut(node, start, stop)
        for segment in segments:
            segment.record(node, mode)
        for following in segments[1:]:
            self._extend(segments[0], following)

    def _cut_and_group(self, reader: Node | None, start: int, stop: int) -> list[_Segment]:
        """As `_cut`, with a new group in place of each run of segments that can have one."""
        segments = self._cut(reader, start, stop)
        if len(segments) < FAN_IN or self._add_join is None:
            return segments
        count, histories = len(segments) // FAN_IN, list[_Segment]()
        for first, last in pairwise(len(segments) * index // count for index in range(count + 1)):
            run = segments[first:last]
            writers = filter(None, (segment.open_writer for segment in run))
            if self._groups_in(run[0].start, run[-1].stop) or any(it is reader or it.failures for it in writers):
                histories += run
            else:
                self._groups[run[-1].stop] = group = _Group(run, self._add_join)
                histories.append(group)
        return histories

    def _ungroup(self, group: _Group, node: Node | None) -> None:
        """Removes a group, and adds its readers to each of its segments."""
        del self._groups[group.stop]
        self._join_readers(group, node, 1)
        for segment in self._cut(node, group.start, group.stop) if group.readers else ():
            segment.readers += group.readers

    def _join_readers(self, history: History, node: Node | None, most: int) -> None:
        """Shortens a list of readers that is about to be copied. `node` stays out of the join, which it may follow."""
        readers = history.readers
        readers[:] = [reader for reader in readers if not reader.ended]
        others = [reader for reader in readers if reader is not node]
        if len(others) > most and self._add_join is not None:
            readers[:] = [self._add_join(others, False), *[node] * (node in readers)]

    def _forget_ended(self, node: Node | None) -> None:
        if len(self._segments) > self._merge_at:
            self._merge_at = 2 * len(self._merge([*self._segments.values()])) + _FEW_SEGMENTS
            for group in [group for group in self._groups.values() if not group.refresh()]:
                self._ungroup(group, node)

    def _segments_in(self, start: int, stop: int) -> list[_Segment]:
        segments = self._segments
        if start == stop:
            return []
        if (segment := segments.get(start) or self._around(start)).stop >= stop:
            return [segment]
        return [segments[key] for key in segments.irange(segment.start, stop - 1)]

    def _groups_in(self, start: int, stop: int) -> list[_Group]:
        groups = map(self._groups.get, self._groups.irange(start + 1) if start < stop else ())
        return list(takewhile(lambda group: group.start < stop, groups))

    def _extend(self, segment: _Segment, following: _Segment) -> None:
        segment.stop = self._segments.pop(following.start).stop
        segment.absorb(following)

    def _around(self, offset: int) -> _Segment:
        segment: _Segment = self._segments[next(self._segments.irange(maximum=offset, reverse=True))]
        return segment

    def _cut(self, node: Node | None, start: int, stop: int) -> list[_Segment]:
        """Returns segments that cover just this range, for an access by `node`."""
        segments = self._segments
        if start == stop:
            return []
        for offset in (start, stop):
            if offset < self._nbytes and offset not in segments:
                if (before := self._around(offset)).readers:
                    self._join_readers(before, node, FAN_IN)
                segments[offset], before.stop = _Segment(offset, before.stop, before), offset
        return self._merge(self._segments_in(start, stop))

    def _merge(self, neighbours: list[_Segment]) -> list[_Segment]:
        merged = neighbours[:1]
        for segment in neighbours[1:]:
            if merged[-1].is_like(segment):
                self._extend(merged[-1], segment)
            else:
                merged.append(segment)
        return merged


class Span(History):
    """The history of one range of an array, which conflicts with those that overlap it."""

    __slots__ = ("_start", "_stop", "ranges")
    # Never empty, so that the shortcuts for data that has no readers are not taken. `parts` have the real ones.
    readers = (Ended(),)  # type: ignore[assignment]

    def __init__(self, ranges: Ranges, start: int, stop: int) -> None:
        self.ranges, self._start, self._stop = ranges, start, stop

    @property
    def parts(self) -> list[_Segment]:
        return self.ranges.overlapping(self._start, self._stop)

    @property
    def latest(self) -> Any:
        return self.ranges.latest

    @property
    def writer(self) -> Any:
        """The writer that matters most to a reader: one that is pending, or else one that has failed unseen."""
        chosen: Any = self.readers[0]
        for part in self.parts:
            if not (chosen := part.open_writer or chosen).ended:
                break
        return chosen

    @property
    def is_idle(self) -> bool:
        return all(part.is_idle for part in self.parts)

    def precede(self, node: Node, mode: int) -> None:
        for part in self.parts:
            part.precede(node, mode)

    def record(self, node: Node, mode: int) -> None:
        self.ranges.record(node, mode, self._start, self._stop)
