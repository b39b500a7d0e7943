"""The setups of the operator's functions: models are loaded ahead of their calls, and no setup is awaited for ever."""

import asyncio
import dataclasses
import functools
import itertools
import logging
from collections.abc import Mapping, Sequence
from time import monotonic

from aiogpu import Function
from aiogpu.lowlevel import Control, Monitor, Task
from aiogpu_service.transport.control import Loaded, Serve, Warm, Warmed
from aiogpu_service.worker import memory
from aiogpu_service.worker.calls import Deferred
from aiogpu_service.worker.examples import examples_for
from aiogpu_service.worker.jobs import Jobs, slow_setup
from aiogpu_service.worker.watchdog import Watchdog

_FIRST_PAUSE, _LONGEST_PAUSE = 1, 30  # before a model that failed to load is tried again
_INTERVAL = 0.25

_log = logging.getLogger("aiogpu")


@dataclasses.dataclass
class Setups:
    """The handler of `Serve` and `Warm`, which loads models and tells the front when each is ready.

    A model is a function that declares its tensors. To load it is to run its setups, and to capture it.
    """

    control: Control
    monitor: Monitor
    jobs: Jobs
    watchdog: Watchdog
    functions: Mapping[str, Function]
    limit: float
    _loads: dict[str, asyncio.Task[None]] = dataclasses.field(default_factory=dict)  # the latest try of each
    _loaded: set[str] = dataclasses.field(default_factory=set)
    _footprint: list[int] | None = None
    _is_serving = False

    def warm(self, request: Warm, _: object) -> None:
        self.control.spawn(self._warm(request))

    async def _warm(self, request: Warm) -> None:
        shortage, deadline = None, monotonic() + request.patience
        while request.functions and (shortage := memory.find_shortage(request.footprint, await self._free_memory())):
            if monotonic() > deadline:
                break
            await asyncio.sleep(_INTERVAL)
        if shortage and not request.must_try:
            return self.jobs.calls.send(Warmed(0, [], shortage, lacks_memory=True))
        footprint: list[int] = []
        while True:
            taken, errors = await self._load_all(request.functions)
            footprint = [*map(sum, itertools.zip_longest(footprint, taken, fillvalue=0))]
            lacks_memory = bool(errors) and all(map(memory.is_out_of_memory, errors.values()))
            if not (lacks_memory and request.must_try) or monotonic() > deadline:
                break
            await asyncio.sleep(_FIRST_PAUSE)  # The footprint may be unknown, and the old worker still exiting.
        reasons = "; ".join(f"{name} did not load: {error}" for name, error in errors.items())
        return self.jobs.calls.send(Warmed(0, footprint, reasons or None, lacks_memory))

    def serve(self, request: Serve, _: object) -> None:
        self._is_serving, self.jobs.unloaded = True, request.unloaded
        self._loaded.update(name for name in request.models if _has_nothing_to_load(self.functions[name]))
        self._report()
        self.control.spawn(self._keep_loading(request.models))
        if any(each.setup is not None for each in self.functions.values()):
            self.control.spawn(self._watch())

    async def _keep_loading(self, models: Sequence[str]) -> None:
        pause = _FIRST_PAUSE
        while self.control.error is None:
            footprint, errors = await self._load_all(models)
            self._footprint = footprint or self._footprint or []
            self._report()
            if not errors:
                return
            await asyncio.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE)

    async def _load_all(self, names: Sequence[str]) -> tuple[list[int], dict[str, BaseException]]:
        """Tries each function that is not loaded. Returns the memory that this took, and the errors by name."""
        if not (missing := [name for name in names if name not in self._loaded]):
            return [], {}
        before = await self._free_memory()
        for name in missing:
            if name not in self._loads or self._loads[name].done():
                self._loads[name] = self.control.spawn(self._load(self.functions[name]))
        loads = {name: self._loads[name] for name in missing}
        await asyncio.wait(loads.values(), timeout=self.limit)
        errors = {
            name: load.exception() if load.done() else slow_setup(self.functions[name], self.limit)
            for name, load in loads.items()
        }
        failed = {name: error for name, error in errors.items() if error is not None}
        for name, error in failed.items():
            if self.control.error is None and not isinstance(error, Deferred):
                _log.error("the model %s is not ready: %s", name, error)
                self.jobs.tracebacks.log(name, error)
        return [max(was - left, 0) for was, left in zip(before, await self._free_memory(), strict=True)], failed

    async def _load(self, function: Function) -> None:
        await self.control.scheduler.compile(function)
        if examples := examples_for(function):
            try:
                await self.control.scheduler.compile(function, *examples)
            except Exception as error:
                if function.preprocess is None or memory.is_out_of_memory(error):
                    raise
                # Its preprocess may rightly refuse what was made up.
                _log.warning("%s is left to be captured by its first calls: %r", function.name, error)
        self._loaded.add(function.name)
        self._report()

    async def _free_memory(self) -> list[int]:
        backends = (device.backend for device in self.control.scheduler.devices)
        return await self.control.run_in_thread(memory.free_memory, [it.ordinal for it in backends if it.is_gpu])

    def _report(self) -> None:
        if self._is_serving:
            self.jobs.calls.send(Loaded(0, sorted(self._loaded), self._footprint))

    async def _watch(self) -> None:
        """Reports the setups that calls have run. Fails the calls of one that runs too long, and asks for a handover.

        The call that has started holds its data until its thread ends, which only a handover can force.
        """
        since: dict[Task, float] = {}
        others = [each for each in self.functions.values() if each.setup is not None and not each.inputs]
        while True:
            await asyncio.sleep(_INTERVAL)
            if new := {it.name for it in others if it.name not in self._loaded and self.control.is_set_up(it)}:
                self._loaded |= new
                self._report()
            setups = self.monitor.in_setup()
            since = {task: since.get(task, monotonic()) for task in setups}
            for function in (setups[task] for task in since if monotonic() - since[task] > self.limit):
                self.watchdog.stop()
                self.jobs.fail_calls_of(function, functools.partial(slow_setup, function, self.limit))


def _has_nothing_to_load(model: Function) -> bool:
    return model.setup is None and not model.capture
