"""A worker's side of a handover: it drains, saves its state, or restores that of its predecessor."""

import asyncio
import contextlib
import dataclasses
import logging
import os
from collections.abc import Coroutine, Iterator
from time import perf_counter as clock
from typing import Any

import numpy as np

from aiogpu import DataLostError, Error
from aiogpu.lowlevel import Control, MemoryReader, Monitor, Snapshot, restore_variables
from aiogpu.protocol.arrays import to_layout
from aiogpu_service.transport.control import Drained, Restore, Restored, Save, Saved
from aiogpu_service.worker.calls import Calls, Deferred
from aiogpu_service.worker.catalog import Catalog, layout_of
from aiogpu_service.worker.jobs import Jobs
from aiogpu_service.worker.modules import Modules
from aiogpu_service.worker.replays import Replays
from aiogpu_service.worker.residents import Residents
from aiogpu_service.worker.snapshot import Definition, SavedData, SnapshotReader, SnapshotWriter
from aiogpu_service.worker.watchdog import Watchdog

_INTERVAL = 0.01
_SETTLE_TIME = 5  # for which it waits, with no progress, for work that no time limit covers
_STALL_TIME = 10  # for which the snapshot may make no progress
_EXIT_TIME = 10  # for the last worker to give its memory back

_log = logging.getLogger("aiogpu")


@dataclasses.dataclass
class Handover:
    """The handler of `Drain`, `Save` and `Restore`.

    A kernel that never ends keeps running meanwhile, so nothing here loads, frees or launches on the old worker.
    """

    control: Control
    monitor: Monitor
    memory_reader: MemoryReader
    calls: Calls
    catalog: Catalog
    jobs: Jobs
    modules: Modules
    replays: Replays
    residents: Residents
    watchdog: Watchdog
    _drained: object = None  # the progress when it last sent `Drained`
    _step: asyncio.Task[None] | None = None

    def drain(self, *_: object) -> None:
        self.calls.defer()
        self._start(self._drain())

    def save(self, request: Save, _: object) -> None:
        self._start(self._save(request))

    def restore(self, request: Restore, _: object) -> None:
        self._start(self._restore(request))

    def _start(self, step: Coroutine[Any, Any, None]) -> None:
        async def guarded() -> None:
            try:
                await step
            except Exception as error:
                fault = self.control.error
                self.calls.give_up(fault or Error(f"the handover failed: {error!r}"), None if fault else [])

        self._step = asyncio.create_task(guarded())

    def _progress(self) -> object:
        """Returns a value that changes whenever a call is answered, or work on a device begins or ends."""
        residents = [each.control.progress() for each in self.residents.all()]
        return len(self.calls.tasks) + len(self.calls.answers), self.monitor.progress(), residents

    async def _drain(self) -> None:
        progress, since = None, clock()
        while True:
            for served in self.residents.all():
                served.control.pause(Deferred())
            earlier, progress = progress, self._progress()
            if progress != earlier or self._is_running():
                since = clock()
            elif not self._is_transferring() or clock() - since > _SETTLE_TIME:
                break
            await asyncio.sleep(_INTERVAL)
        self._drained = progress
        self.calls.send(Drained(0))

    def _is_running(self) -> bool:
        """Whether a client's work is under way, and within its time."""
        return self.monitor.is_running(self.watchdog.overdue()) or any(
            not each.control.is_still and each.stuck_for() <= self.monitor.limit for each in self.residents.all()
        )

    def _is_transferring(self) -> bool:
        return (
            self.monitor.is_transferring(self.watchdog.overdue())
            or self.calls.packing > 0
            or any(each.control.is_transferring for each in self.residents.all())
        )

    async def _save(self, request: Save) -> None:
        writer, begun = SnapshotWriter(self.memory_reader), self.monitor.begun()
        running = [kernel for each in self.residents.all() if not each.control.is_still for kernel in each.kernels]
        snapshot = Snapshot(self.control.scheduler, begun, running)
        writing, written = asyncio.create_task(self._write(request, snapshot, writer)), -1
        while not writing.done():
            if written == writer.written:
                raise TimeoutError(f"nothing could be copied from the device for {_STALL_TIME} s")
            written = writer.written
            await asyncio.wait([writing], timeout=_STALL_TIME)
        writing.result()
        if self._progress() != self._drained:  # Work has ended after all, and what stood behind it may be writing.
            return await self._drain()
        stopped = [each.call for task, each in self.watchdog.timed_out.items() if task in begun]
        suspects = [call for call, task in self.calls.tasks.items() if task in begun]
        self.jobs.fail_unanswered()
        return self.calls.end(Saved(0, stopped + self.watchdog.stopped_steps, suspects))

    async def _write(self, request: Save, snapshot: Snapshot, writer: SnapshotWriter) -> None:
        catalog, manifest = self.catalog, writer.manifest
        variables, lost = await snapshot.variables()
        for sources in variables:
            manifest.variables.append({})
            for module, values in sources.items():
                spans = {symbol: writer.add(np.frombuffer(value, np.uint8)) for symbol, value in values.items()}
                manifest.variables[-1][module] = spans
        for identifier in request.ids:
            if (data := catalog.data.get(identifier)) is not None and catalog.is_intact(identifier):
                with contextlib.suppress(DataLostError):
                    value = snapshot.data(data)
                    manifest.data[identifier] = SavedData(layout_of(data), None if value is None else writer.add(value))
            self.replays.save(identifier, snapshot, writer)
            self.residents.save(identifier, lost, writer)
        await asyncio.to_thread(writer.write, request.snapshot)  # Every helper thread may be blocked in the driver.

    async def _restore(self, request: Restore) -> None:
        scheduler, reader = self.control.scheduler, await self.control.run_in_thread(SnapshotReader, request.snapshot)
        manifest, ids = reader.manifest, list[str]()
        await _wait_for_exit(manifest.process)
        for device, sources in zip(scheduler.devices, manifest.variables, strict=True):
            for module, spans in sources.items():
                values = {symbol: reader[span].tobytes() for symbol, span in spans.items()}
                restore_variables(device, {module: values})
                self.modules.adopt(module, sum(map(len, values.values())))
        for identifier, saved in manifest.data.items():
            with self._restoring("data", identifier, ids):
                shape, dtype, _ = to_layout(saved.layout.shape, saved.layout.dtype)
                if saved.contents is None:
                    self.catalog.data[identifier] = scheduler.zeros(shape, dtype)
                else:
                    array = np.ndarray(shape, dtype, reader[saved.contents])
                    self.catalog.data[identifier] = await scheduler.upload(array)
        for identifier, replay in manifest.replays.items():
            with self._restoring("a graph", identifier, ids):
                await self._define_parts(replay.definition, self.catalog)
                await self.replays.restore(replay, reader)
        for identifier, resident in manifest.residents.items():
            with self._restoring("a graph", identifier, ids):
                # A resident has its own copies, and may have outlived the ids of its data and kernels.
                await self._define_parts(resident.definition, catalog := Catalog(self.catalog.functions))
                await self.residents.restore(resident, catalog, reader)
        self.residents.ended |= manifest.ended
        modules = [module for each in manifest.variables for module in each]
        self.calls.send(Restored(0, [*ids, *manifest.ended], modules))

    async def _define_parts(self, definition: Definition, catalog: Catalog) -> None:
        """Adds the kernels and data that a graph names, if the catalog lacks them. Such data is zeros."""
        for each in definition.kernels:
            await catalog.read_and_define(each)
        for name, layout in definition.data.items():
            catalog.data.setdefault(name, self.control.scheduler.zeros(*to_layout(layout.shape, layout.dtype)[:2]))

    @contextlib.contextmanager
    def _restoring(self, what: str, identifier: str, restored: list[str]) -> Iterator[None]:
        """Notes the id as restored, or else logs the failure, so that the others are kept. A fault still raises."""
        try:
            yield
            restored.append(identifier)
        except Exception as error:
            if self.control.error is not None:
                raise
            _log.warning("%s could not be restored, and is lost: %r", what, error)


async def _wait_for_exit(process: int) -> None:
    deadline = clock() + _EXIT_TIME
    with contextlib.suppress(OSError):
        while clock() < deadline:
            os.kill(process, 0)
            await asyncio.sleep(_INTERVAL)
