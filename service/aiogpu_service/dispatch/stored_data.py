"""The front's registry of stored data: its limits, its views, and the stores and kept results that create it."""

import functools
import math
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from typing import Any

from aiogpu import ArgumentError, Error
from aiogpu.base.arguments import Layout
from aiogpu.base.values import show
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import Attachment, elements_of, pack, spell, to_layout, unpack
from aiogpu.protocol.bodies import Array, DataInfo
from aiogpu.protocol.errors import describe
from aiogpu_service.dispatch.ids import new_id
from aiogpu_service.dispatch.limits import at_most, below
from aiogpu_service.dispatch.parts import Part
from aiogpu_service.dispatch.records import Call, DataRecord, Record, find
from aiogpu_service.dispatch.registry import Registry
from aiogpu_service.settings import Settings
from aiogpu_service.transport.arena import Arena

Use = tuple[DataRecord, Array, bool]  # data, the argument that names it or a view of it, and whether that is written
Finish = Callable[[Call, Any], Any]


class StoredData:
    """The records of stored data by id. `nbytes` also counts the memory of graphs, which has the same limit.

    With tenants, `kept` has all their results by id. Clients choose those ids, and one worker may hold any two.
    """

    def __init__(self, settings: Settings, arena: Arena, kept: MutableMapping[str, DataRecord] | None) -> None:
        self._kept = kept
        self.records = Registry[DataRecord]()
        self.nbytes = 0
        self._settings, self._arena = settings, arena

    def find(self, identifier: str | None) -> DataRecord:
        return find(self.records, identifier, "data")

    def delete(self, identifier: str) -> bool:
        if (record := self.records.pop(identifier, None)) is not None:
            self.nbytes -= record.layout.nbytes
        return record is not None

    def check_room(self, nbytes: int, what: str, arrays: int = 0) -> None:
        settings = self._settings
        at_most(nbytes, settings.max_data_bytes, what)
        below(self.nbytes + nbytes - 1, settings.max_data_bytes, "bytes of data")
        below(len(self.records) + arrays - 1, settings.max_data, "data arrays")

    def _add(self, record: DataRecord) -> DataRecord:
        self.records[record.id] = record
        self.nbytes += record.layout.nbytes
        return record

    def check_store(self, call: Call, request: wire.Store) -> None:
        array, record = request.array, None
        if request.start is not None:
            return self._check_store_of_view(call, request)
        if request.data is not None:
            record = self.records.get(request.data) or self.find(request.data)
        attachments: list[Attachment] = []
        if record is None and array == Array(array.dtype, array.shape) and array.shape is not None:
            layout = to_layout(array.shape, array.dtype or "float64")
            array = Array(spell(layout.dtype), layout.shape)
        else:
            values = unpack(array, call.attachments, None if record is None else spell(record.layout.dtype))
            layout, array = Layout(values.shape, values.dtype, values.nbytes), pack(values, attachments)
        if record is None:
            self.check_room(layout.nbytes, "this data", 1)
        elif layout != record.layout:
            raise ArgumentError(
                f"this Data takes an array of {record.layout.dtype} with shape {record.layout.shape}, "
                f"got one of {layout.dtype} with shape {layout.shape}"
            )
        call.attachments = [self._arena.adopt(each) for each in attachments]
        call.finish = functools.partial(self._stored, record is None)
        record = record or self._add(DataRecord(new_id(), layout))
        record.makers += 1
        record.revisions += 1
        request.array, request.data, call.makes = array, record.id, record
        return None

    def _check_store_of_view(self, call: Call, request: wire.Store) -> None:
        """Such a store is ordered and recovered as a job that writes the view."""
        record, attachments = self.find(request.data), list[Attachment]()
        values = unpack(request.array, call.attachments, spell(record.layout.dtype))
        view = Array(spell(values.dtype), values.shape, start=request.start, access="write")
        call.parts, call.needs, call.writes = parts_of([(record, view, True)]), (record,), (record,)
        request.array, stored = pack(values, attachments), DataInfo(record.id, values.shape, spell(values.dtype))
        call.attachments = [self._arena.adopt(each) for each in attachments]
        call.finish = lambda _, reply: reply if type(reply) is wire.Failed else wire.Stored(0, stored)

    def _stored(self, is_new: bool, call: Call, reply: Any) -> Any:
        record, request = call.makes, call.request
        assert isinstance(record, DataRecord)
        record.makers -= 1
        if type(reply) is wire.Failed:
            if is_new:
                self.delete(record.id)
            elif reply.may_have_run:  # Its worker refuses it until the next store.
                record.replace(request.call, None)
            return reply
        record.replace(request.call, (wire.Store(0, request.array, record.id), call.attachments))
        if is_new:
            call.caller.own(record.id)
        return wire.Stored(0, DataInfo(record.id, record.layout.shape, request.array.dtype))

    def check_kept(self, kept: Collection[DataRecord]) -> None:
        """Raises unless these results of one request can all be stored."""
        self.check_room(sum(each.layout.nbytes for each in kept), "what is to be kept", len(kept))
        seen = set[str]()
        for record in kept:
            if record.id in self.records or record.id in seen or (self._kept is not None and record.id in self._kept):
                raise ArgumentError(f"the id {show(record.id)} is in use, so a result cannot be kept under it")
            seen.add(record.id)

    def promise(self, call: Call, kept: Sequence[DataRecord]) -> None:
        """Registers the results of a kernel or a replay before it runs, so that later calls can take them.

        Each is data of zeros that the call writes, which gives it the order and the recovery of any other.
        """
        for record in kept:
            layout = self._add(record).layout
            if self._kept is not None:
                self._kept[record.id] = record
            record.backup = wire.Store(0, Array(spell(layout.dtype), layout.shape), record.id), ()
        call.needs, call.writes = (*call.needs, *kept), (*call.writes, *kept)
        call.finish = functools.partial(self._promise_ended, [each.id for each in kept], call.finish)

    def _promise_ended(self, ids: list[str], then: Finish | None, call: Call, reply: Any) -> Any:
        for identifier in filter(self.records.__contains__, ids):
            (self.delete if type(reply) is wire.Failed else call.caller.own)(identifier)
        return reply if then is None else then(call, reply)

    def expect_kept(self, call: Call) -> None:
        """Has the results of a function registered when it ends, since only then are their shapes known."""
        call.finish = functools.partial(self._adopt_kept, call.finish)

    def _adopt_kept(self, then: Finish | None, call: Call, reply: Any) -> Any:
        if type(reply) is wire.Done and call.slot is not None:
            arrays = {each.data: each for each in reply.outputs if each.data is not None}
            kept = [DataRecord(name, to_layout(each.shape, each.dtype)) for name, each in arrays.items()]
            for record in kept:  # The worker is told to free one that is dropped.
                record.since = call.request.call
                record.arrive(call.slot.generation)
            try:
                self.check_kept(kept)
            except Error as error:
                reply = wire.Failed(0, *describe(error), True)
            else:
                for record in kept:
                    call.caller.own(self._add(record).id)
        return reply if then is None else then(call, reply)


def parts_of(uses: Iterable[Use]) -> dict[Record, list[Part]] | None:
    """Returns the parts of each data that a call uses, or None if it takes no view. Raises for a bad view."""
    parts: dict[Record, list[Part]] = {}
    has_views = False
    for record, array, writes in uses:
        start, stop = elements_of(array)
        if is_view := array.start is not None:
            _check_view(record.layout, array, stop)
        parts.setdefault(record, []).append(Part(start, stop, array.access != "write", writes))
        has_views |= is_view
    return parts if has_views else None


def check_whole(whole: Layout, array: Array) -> None:
    """Raises if an argument that takes all of some data gives it another shape or dtype, which would be ignored."""
    given = to_layout(whole.shape if array.shape is None else array.shape, array.dtype or spell(whole.dtype))
    if given != whole:
        raise ArgumentError(
            f"this data is an array of {whole.dtype} with shape {whole.shape}, got {given.dtype} and {given.shape}; "
            "a view also needs a start"
        )


def _check_view(whole: Layout, view: Array, stop: int) -> None:
    if stop > (size := math.prod(whole.shape)):
        raise ArgumentError(f"the view takes the elements from {view.start:,} to {stop:,}, and the data has {size:,}")
    if view.dtype is not None and to_layout(0, view.dtype).dtype != whole.dtype:
        raise ArgumentError(f"a view has the dtype of its data, which is {whole.dtype}, got {show(view.dtype)}")


def replay_results(outputs: Mapping[str, Layout], ids: Mapping[str, str]) -> list[DataRecord]:
    """Returns a record for each output that a replay is to keep."""
    if ids.keys() != outputs.keys():
        raise ArgumentError(f"keep must give an id for each output, {show([*outputs])}, got {show([*ids])}")
    return [DataRecord(ids[name], layout) for name, layout in outputs.items()]
