"""The list of workers, and the devices that they have together."""

import asyncio
import functools
from collections.abc import Awaitable, Callable, Sequence
from typing import Protocol
from weakref import WeakValueDictionary

from msgspec.structs import replace

from aiogpu import ClosedError, Error
from aiogpu.protocol.bodies import DeviceInfo
from aiogpu.protocol.messages import Fault, Hello
from aiogpu_service.dispatch.meter import Meter
from aiogpu_service.dispatch.pending import PendingCalls
from aiogpu_service.dispatch.records import Call, DataRecord
from aiogpu_service.dispatch.reload import Reloader
from aiogpu_service.dispatch.router import Router
from aiogpu_service.dispatch.tenant import REMOVED, Tenant
from aiogpu_service.dispatch.tenant_workers import TenantWorkers
from aiogpu_service.dispatch.worker_slot import WorkerSlot
from aiogpu_service.settings import Settings
from aiogpu_service.transport.arena import Arena
from aiogpu_service.transport.children import AppVersion, Worker


class Launcher(Protocol):
    """The starter of workers on one set of devices."""

    def __call__(self, version: AppVersion, *, for_tenant: bool = False) -> Awaitable[Worker]: ...


class Supervisor:
    """The owner of the worker slots, which passes each call to one of them."""

    def __init__(self, settings: Settings, arena: Arena, *, is_routed: bool) -> None:
        has_tenants = settings.tenants is not None
        is_routed |= has_tenants
        self.meter = Meter(settings.metrics)
        self.pending = PendingCalls(self.meter)
        self.operator = Tenant()
        self.is_closing = False
        self.kept = WeakValueDictionary[str, DataRecord]() if has_tenants else None
        self.restarts = 0
        self.slots: list[WorkerSlot] = []  # that all tenants share
        self.hello = Hello(0, [], [], settings.limits(), is_routed=is_routed)  # with the devices of all workers
        self.watchers: list[Callable[[], None]] = []  # of `hello`
        self.reloader = Reloader()
        self.reloader.watchers.append(self._offer)
        self._settings = settings
        self._tenant_workers = own = TenantWorkers(self.slots, self.pending, settings, self.reloader)
        self._router: Router | None = None  # One worker keeps the order of calls by itself.
        if is_routed:
            self._router = Router(self.pending, self.slots, arena, settings.max_output, own if has_tenants else None)

    @property
    def all_slots(self) -> list[WorkerSlot]:
        """The shared slots, and then those of tenants, which may be suspended."""
        return [*self.slots, *self._tenant_workers]

    async def start(self, factories: Sequence[Launcher]) -> None:
        """Starts a worker from each factory. If one fails, it stops them all and raises."""
        slots = [self.new_slot(launch, self._settings.spin) for launch in factories]
        for outcome in await asyncio.gather(*(slot.start() for slot in slots), return_exceptions=True):
            if outcome is not None:
                for slot in slots:
                    slot.stop()
                raise outcome
        for slot in slots:
            self.admit(slot)

    def new_slot(self, launch: Launcher, spin: float = 0) -> WorkerSlot:
        """Returns a slot that has yet to be started and admitted."""
        self.reloader.add(slot := WorkerSlot(self.pending, launch, self._settings, spin, self._count_restart))
        self._tenant_workers.add_pool(slot, functools.partial(launch, for_tenant=True))
        return slot

    def _count_restart(self) -> None:
        self.restarts += 1

    def admit(self, slot: WorkerSlot) -> None:
        self.slots.append(slot)
        self._offer(slot.hello)

    def _offer(self, hello: Hello) -> None:
        """Offers clients what the app of a worker with this `hello` does."""
        self.hello = replace(self.hello, functions=hello.functions, declared=hello.declared)
        self._number_devices()

    def remove_slot(self, slot: WorkerSlot) -> None:
        """Stops a slot and the tenants' slots beside it, and routes their calls to the others.

        The last slot takes its place, so that the rest keep their devices' numbers.
        """
        calls: list[Call] = []
        for each in (slot, *self._tenant_workers.remove_pool(slot)):
            each.generation.end(Fault(0, "ClosedError", "its node has left the cluster", []))
            calls += each.stop()
        if self._router is not None and slot in self.slots:
            self.slots[self.slots.index(slot)] = self.slots[-1]
            self.slots.pop()
            self._number_devices()
            self._router.reroute(calls, [each for each in self.all_slots if each.node == slot.node])

    def _number_devices(self) -> None:
        devices: list[DeviceInfo] = []
        for slot in self.slots:
            slot.first_device = len(devices)
            devices += [replace(each, index=slot.first_device + each.index) for each in slot.hello.devices]
        self.hello = replace(self.hello, devices=devices)
        self._tenant_workers.follow_shared()
        for watcher in self.watchers:
            watcher()

    def close(self, error: Error) -> None:
        for call in self._router.close() if self._router else ():
            self.pending.fail(call, error)
        self._tenant_workers.maintain(may_be_needed=False)
        self._stop(self.all_slots, error)

    def remove_tenant(self, tenant: Tenant) -> None:
        """Cancels a tenant's calls and ends its workers. A call that has started in a shared worker runs to its end."""
        assert self._router is not None
        tenant.is_removed = True
        self._router.cancel_all(tenant)
        self._stop(self._tenant_workers.remove(tenant), ClosedError(REMOVED))

    def _stop(self, slots: list[WorkerSlot], error: Error) -> None:
        for slot in slots:
            for call in slot.stop():
                self.pending.fail(call, error)

    @property
    def has_worker(self) -> bool:
        return any(slot.worker is not None for slot in self.slots)

    def maintain(self, *, has_kernel_tenants: bool) -> None:
        """Checks that workers answer, and looks after those of tenants. Called periodically."""
        for slot in self.all_slots:
            slot.check_liveness()
        self._tenant_workers.maintain(may_be_needed=has_kernel_tenants)

    def submit(self, call: Call) -> None:
        self.pending.add(call)
        self.dispatch(call)

    def dispatch(self, call: Call) -> None:
        """Sends a pending call on its way, or fails it at once if it reads the output of one that is bound to fail."""
        if call.node is not None and (error := call.broken_dependency()) is not None:
            self.pending.fail(call, error)
        else:
            (self._router or self.slots[0]).submit(call)
