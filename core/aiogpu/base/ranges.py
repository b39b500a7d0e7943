"""Dependency analysis for the byte ranges of one array, such as the views of a `Data`."""

from typing import Any

from sortedcontainers import SortedDict

from aiogpu.base.ordering import READ, Ended, History, Node

_FEW_SEGMENTS = 1024


class _Segment(History):
    """The history of bytes that have all had the same accesses."""

    __slots__ = ("start", "stop")

    def __init__(self, start: int, stop: int, source: History) -> None:
        super().__init__()
        self.start, self.stop = start, stop
        source.readers[:] = [reader for reader in source.readers if not reader.ended]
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


class Ranges:
    """The histories of an array's bytes, as segments that cover it.

    An access splits segments at its ends, and those that are alike again are merged. So their number follows that of
    the pending accesses, and not that of the array's rows.
    """

    def __init__(self, nbytes: int, history: History | None = None) -> None:
        """`history` is that of the whole array so far."""
        history = history or History()
        self.latest: Any = history.latest
        self._nbytes = nbytes
        self._segments = SortedDict({0: _Segment(0, nbytes, history)})
        self._merge_at = _FEW_SEGMENTS

    def overlapping(self, start: int, stop: int) -> list[_Segment]:
        segments = self._segments
        if start == stop:
            return []
        if (segment := segments.get(start) or self._around(start)).stop >= stop:
            return [segment]
        return [segments[key] for key in segments.irange(segment.start, stop - 1)]

    def open_writers(self, start: int, stop: int) -> list[tuple[int, int, Any]]:
        """Returns each part of this range whose writer can still hold up or fail a later access, with that writer."""
        segments = self._merge(self.overlapping(start, stop))
        return [(max(it.start, start), min(it.stop, stop), it.writer) for it in segments if it.open_writer is not None]

    def record(self, node: Node, mode: int, start: int, stop: int) -> None:
        self.latest = node
        segment = self._segments.get(start)
        if segment is None or segment.stop != stop:
            if start == stop:
                return
            segment, *others = self._cut(start, stop)
            for other in others:
                other.record(node, mode)
            segment.record(node, mode)
            for other in others if mode != READ else ():
                self._join(segment, other)
        else:
            segment.record(node, mode)

    def replace_writer(self, old: Node, new: Node, start: int, stop: int) -> None:
        """Makes `new` the last writer of this range, wherever `old` is."""
        for segment in self._cut(start, stop):
            if segment.writer is old:
                segment.writer = new

    def _join(self, segment: _Segment, following: _Segment) -> None:
        segment.stop = self._segments.pop(following.start).stop
        segment.absorb(following)

    def _around(self, offset: int) -> _Segment:
        segment: _Segment = self._segments[next(self._segments.irange(maximum=offset, reverse=True))]
        return segment

    def _cut(self, start: int, stop: int) -> list[_Segment]:
        """Returns segments that cover just this range."""
        segments = self._segments
        if len(segments) > self._merge_at:
            self._merge_at = 2 * len(self._merge([*segments.values()])) + _FEW_SEGMENTS
        for offset in (start, stop):
            if offset < self._nbytes and offset not in segments:
                before = self._around(offset)
                segments[offset], before.stop = _Segment(offset, before.stop, before), offset
        return self._merge(self.overlapping(start, stop))

    def _merge(self, neighbours: list[_Segment]) -> list[_Segment]:
        merged = neighbours[:1]
        for segment in neighbours[1:]:
            if merged[-1].is_like(segment):
                self._join(merged[-1], segment)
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
