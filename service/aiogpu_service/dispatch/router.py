"""Keeps the order of calls across several workers.

A worker keeps the order of the calls that it is given. So a call follows the unanswered calls that it conflicts with,
if they are all with one worker that it can go to. Otherwise it is held here until they are answered.
An array is written in one worker at a time, so jobs on its views go to the same worker, which runs them side by side.
Every job reads its tenant, as if that were data, and a barrier writes it. So a barrier needs no worker.
With tenants, a call that nothing else holds back may still be held until its turn.
"""

import asyncio
from collections import deque
from collections.abc import Hashable, Sequence
from typing import Any

from aiogpu import ArgumentError, ClosedError, DataLostError, Error
from aiogpu.base.ordering import READ, WRITE, History
from aiogpu.protocol import messages as wire
from aiogpu.protocol.errors import CancelledError
from aiogpu_service.dispatch.internal_requests import FetchRequest, InternalRequest, StatsRequest, idle_stats
from aiogpu_service.dispatch.pending import PendingCalls
from aiogpu_service.dispatch.placement import NO_WORKER, VARIABLES, Placement
from aiogpu_service.dispatch.records import Call, DataRecord, KernelRecord, Record
from aiogpu_service.dispatch.shares import Shares
from aiogpu_service.dispatch.tenant import REMOVED, Tenant
from aiogpu_service.dispatch.tenant_workers import TenantWorkers
from aiogpu_service.dispatch.traffic import Entry, RoutingNode, Traffic
from aiogpu_service.dispatch.worker_slot import WorkerSlot
from aiogpu_service.transport.arena import Arena

_MOST_LOSSES = 2  # Else a job that takes a node down would take them all.


class Router:
    """The dispatcher of calls to worker slots, which holds a call back while it conflicts with calls elsewhere."""

    def __init__(
        self,
        pending: PendingCalls,
        slots: list[WorkerSlot],
        arena: Arena,
        most_copied: int,
        tenant_workers: TenantWorkers | None,
    ) -> None:
        self._pending, pending.on_settle = pending, self._on_reply
        self._slots = slots
        self._arena = arena
        self._tenant_workers = tenant_workers
        self._shares = None if tenant_workers is None else Shares[Entry](lambda entry: self._try(entry, entry.slot))
        anywhere = Placement(slots, most_copied)
        self._placement = (lambda _: anywhere) if tenant_workers is None else tenant_workers.placement
        self._loop = asyncio.get_running_loop()
        self._traffic: dict[Hashable, Traffic] = {}
        self._held: dict[Call, Entry] = {}
        self._routed: dict[Call, Entry] = {}
        self._due: deque[RoutingNode] = deque()

    def close(self) -> list[Call]:
        return list(self._take_held())

    def _take_held(self) -> dict[Call, Entry]:
        held, self._held = self._held, {}
        for entry in held.values():
            entry.ended = True
        return held

    def submit(self, call: Call) -> None:
        request = call.request
        if call.tenant.is_removed:
            return self._pending.fail(call, ClosedError(REMOVED))
        if not self._slots:
            if type(request) is wire.Delete:  # What it names has gone with the workers.
                return self._pending.settle(call, wire.Done(0), ())
            return self._pending.fail(call, ClosedError(NO_WORKER))
        if type(request) is wire.Stats:
            if slots := self._slots_to_ask(call.tenant):
                return StatsRequest(self._pending, call).start(slots)
            return self._pending.settle(call, wire.Done(0, result=idle_stats(self._slots)), ())
        if type(request) in (wire.Drive, wire.Delete, wire.Compile):  # These are not ordered with jobs.
            resident = request.graph if type(request) is wire.Drive else getattr(request, "id", "")
            home = next((slot for slot in self._slots_for(call.tenant) if resident in slot.residents), None)
            if home is not None and self._shares is not None:  # A step takes its turn, and nothing may overtake it.
                return self._hold(call, home, {(resident, call.tenant): True})
            return (home or self._placement(call).least_busy()).submit(call)
        try:
            pin = self._placement(call).pin(request)
        except ArgumentError as error:
            return self._pending.fail(call, error)
        return self._hold(call, pin, _uses(call))

    def _slots_for(self, tenant: Tenant) -> list[WorkerSlot]:
        return self._slots if self._tenant_workers is None else self._slots + self._tenant_workers.slots_of(tenant)

    def _slots_to_ask(self, tenant: Tenant) -> list[WorkerSlot]:
        """Returns the slots whose statistics a tenant may see. Those of a shared one would show others' work."""
        if self._tenant_workers is None or tenant.is_operator:
            return [*self._slots, *(each for each in self._tenant_workers or () if each.worker is not None)]
        return [each for each in self._tenant_workers.slots_of(tenant) if each.worker is not None]

    def cancel_all(self, tenant: Tenant) -> None:
        for call in [each for each in (*self._held, *self._routed) if each.tenant is tenant]:
            self._pending.cancel(call)

    def reroute(self, calls: list[Call], same_node: list[WorkerSlot]) -> None:
        """Routes the calls of a removed slot again, together with the held calls, in their order of arrival."""
        entries = self._take_held()
        uses = {call: entry.uses for call, entry in (entries | self._routed).items()}
        for traffic in self._traffic.values():
            traffic.held, traffic.waiting = History(), []
        for entry in entries.values():
            self._leave(entry)
        for call in calls:
            if (released := self._release(call)) is not None:
                entries[call] = released
            if not any(call.slot in slots for slots in call.losses):  # A node's slots are removed one by one.
                call.losses += (same_node,)
            call.slot = None
        self._due.clear()
        for call in sorted({*calls, *entries}, key=lambda each: each.request.call if each.request else 0):
            if call.request is None:
                continue
            if (error := _reason_to_drop(call)) is not None:
                self._pending.fail(call, error)
            elif call in entries:
                self._hold(call, entries[call].pin, uses[call])
            else:
                self.submit(call)

    def _hold(self, call: Call, pin: WorkerSlot | None, uses: dict[Hashable, bool]) -> None:
        self._held[call] = entry = self._enter(call, uses, pin)
        for key, writes in entry.uses.items():
            if call.parts is not None and isinstance(key, Record) and key in call.parts:
                self._traffic[key].hold_parts(entry, call.parts[key])
            else:
                self._traffic[key].held.record(entry, WRITE if writes else READ)
        return None if entry.predecessors else self._try(entry)

    def _on_reply(self, call: Call, reply: Any) -> None:
        """Releases what a settled call used, and renumbers the device in its reply.

        A call that is still held is skipped when its turn comes.
        """
        if (slot := call.slot) is None:
            if call in self._held and not self._held[call].predecessors:
                self._plan([self._held[call]])
            return
        if type(reply) is wire.Done and type(reply.device) is int:
            reply.device += slot.first_device
        elif type(reply) is wire.Status and "device" in reply.graph.stats:
            reply.graph.stats["device"] += slot.first_device
        self._release(call, reply)

    def _release(self, call: Call, reply: Any = None) -> Entry | None:
        if (entry := self._routed.pop(call, None)) is not None:
            slot = entry.slot
            if self._shares is not None:
                self._shares.note_ended(entry, call, reply)
            for key, writes in entry.uses.items():
                traffic = self._traffic[key]
                counts = traffic.writers if writes else traffic.readers
                counts[slot] -= 1
                if not counts[slot]:
                    del counts[slot]
                    self._wake(traffic)
            self._leave(entry)
        return entry

    def _enter(self, call: Call, uses: dict[Hashable, bool], pin: WorkerSlot | None = None) -> Entry:
        for key in uses:
            if (traffic := self._traffic.get(key)) is None:
                traffic = self._traffic[key] = Traffic()
            traffic.users += 1
        return Entry(call, uses, pin)

    def _leave(self, entry: Entry) -> None:
        for key in entry.uses:
            self._traffic[key].users -= 1
            if not self._traffic[key].users:
                del self._traffic[key]
        del entry.call, entry.uses  # A history may keep the entry, which must not keep data or a result alive.

    def _wake(self, traffic: Traffic) -> None:
        waiting, traffic.waiting = traffic.waiting, []
        self._plan(waiting)

    def _plan(self, entries: Sequence[RoutingNode]) -> None:
        """Tries these entries in the next turn of the loop, since a slot may be half way through its replies now."""
        if entries and not self._due:
            self._loop.call_soon(self._try_due)
        self._due.extend(entries)

    def _try_due(self) -> None:
        while self._due:
            if not isinstance(node := self._due[0], Entry):
                self._plan(node.end())
            elif not node.ended:
                self._try(node)
            self._due.popleft()

    def _try(self, entry: Entry, granted: WorkerSlot | None = None) -> None:
        """Routes a call, unless it must wait. `granted` is the slot at which its turn has come."""
        call, slot = entry.call, None
        try:
            if call.request is not None:
                if (error := call.broken_dependency()) is not None:
                    raise error
                conflicts = self._conflicts(entry)
                entry.slot = slot = granted or self._choose(entry, conflicts)
                if (obstacle := self._obstacle(call, slot, conflicts)) is not None:
                    return obstacle.waiting.append(entry)
                if granted is None and self._shares is not None and self._shares.holds(entry, call, slot):
                    return None
                if type(call.request) is wire.Barrier:
                    self._pending.settle(call, wire.Done(0), ())
        except Error as error:
            self._pending.fail(call, error)
        del self._held[call]
        self._plan(entry.end())
        if slot is None or call.request is None:
            return self._leave(entry)
        self._count(entry, slot)
        if self._shares is not None:
            self._shares.note_sent(entry, call, slot)
        return slot.submit(call)

    def _count(self, entry: Entry, slot: WorkerSlot) -> None:
        self._routed[entry.call], entry.slot = entry, slot
        for key, writes in entry.uses.items():
            traffic = self._traffic[key]
            counts = traffic.writers if writes else traffic.readers
            counts[slot] = counts.get(slot, 0) + 1
            if writes and isinstance(key, Record):  # The other copies are about to be stale.
                key.holders = (slot.generation,) if slot.generation in key.holders else ()

    def _conflicts(self, entry: Entry) -> list[tuple[Hashable, WorkerSlot]]:
        conflicts = []
        for key, writes in entry.uses.items():
            traffic = self._traffic[key]
            if writes or traffic.writers:
                conflicts += [(key, slot) for slot in (*traffic.writers, *(traffic.readers if writes else ()))]
        return conflicts

    def _choose(self, entry: Entry, conflicts: list[tuple[Hashable, WorkerSlot]]) -> WorkerSlot:
        if not self._slots:
            raise ClosedError(NO_WORKER)
        if entry.pin is not None and not entry.pin.is_stopped:
            return entry.pin
        call, placement = entry.call, self._placement(entry.call)
        if entry.pin is not None:
            placement.unpin(call.request)
        conflicting = (slot for key, slot in conflicts if key is not call.tenant and slot in placement.slots)
        return placement.choose(call, entry.uses, next(conflicting, None) if conflicts else None)

    def _obstacle(self, call: Call, slot: WorkerSlot, conflicts: list[tuple[Hashable, WorkerSlot]]) -> Traffic | None:
        """Returns the traffic that the call must wait for before it goes to `slot`, if any.

        Starts the copies it needs.
        """
        for key, other in conflicts:
            if other is not slot or key is call.tenant:
                return self._traffic[key]
        obstacle = None
        for record in call.needs:
            traffic = self._traffic.get(record)
            if (
                traffic is None
                or record.backup
                or traffic.writers
                or record.is_lost
                or slot.generation in record.holders
            ):
                continue
            if not isinstance(record, DataRecord):
                raise ArgumentError("this graph's buffers are on another device")
            if holders := [each for each in self._slots_for(call.tenant) if each.generation in record.holders]:
                obstacle = traffic
                if not traffic.is_copying:
                    self._copy(record, holders[0], call)
        return obstacle

    def _copy(self, record: DataRecord, holder: WorkerSlot, cause: Call) -> None:
        def on_end(error: Exception | None) -> None:
            traffic.is_copying = False
            self._wake(traffic)
            if error is not None and cause.slot is None:
                self._pending.fail(cause, error)

        traffic, call = self._traffic[record], FetchRequest(record, self._arena, on_end).make_call(cause.tenant)
        traffic.is_copying = True
        self._count(self._enter(call, {record: False}), holder)
        self._pending.add(call)
        holder.submit(call)


def _uses(call: Call) -> dict[Hashable, bool]:
    uses: dict[Hashable, bool] = {call.tenant: type(call.request) is wire.Barrier}
    for record in call.needs:
        if not isinstance(record, KernelRecord):
            uses[record] = False
        elif record.info.stateful:
            uses[VARIABLES, call.tenant] = True
    return uses | dict.fromkeys(filter(None, (*call.writes, call.makes)), True)


def _reason_to_drop(call: Call) -> Error | None:
    if isinstance(call.caller, InternalRequest):
        return DataLostError("the worker that was asked has gone")
    if call.is_cancelled:
        return CancelledError("the job was cancelled")
    if len(call.losses) > _MOST_LOSSES:
        return ClosedError(f"this call was with {len(call.losses)} workers in turn whose nodes were lost")
    return None
