"""The worker slot, which replaces its worker by a handover or after a fault, and runs unanswered calls again."""

import asyncio
import itertools
import logging
from collections.abc import Callable
from time import monotonic

from aiogpu import ClosedError, DeviceFaultError, Error, JobTimeoutError
from aiogpu.protocol.errors import describe
from aiogpu.protocol.messages import Failed, Fault, Hello, Stats, Submit
from aiogpu_service.dispatch.blame import find_cause, find_likely_cause
from aiogpu_service.dispatch.call_queue import CallQueue
from aiogpu_service.dispatch.handover import Handover
from aiogpu_service.dispatch.limits import run_time_limit
from aiogpu_service.dispatch.pending import PendingCalls
from aiogpu_service.dispatch.records import Call, WorkerGeneration
from aiogpu_service.dispatch.spares import Release, Spares, Standby, WorkerFactory
from aiogpu_service.settings import Settings
from aiogpu_service.transport import control
from aiogpu_service.transport.children import Worker

_RETRY_TIME = 1.0
_GRACE = 10.0
_MOST_ATTEMPTS = 3  # failed starts of a worker, after which waiting calls fail

_log = logging.getLogger("aiogpu")


class WorkerSlot(CallQueue):
    """The front's place for one worker at a time.

    A slot that `is_on_demand` keeps no spare, and its workers load no model ahead of its first call.
    """

    hello: Hello

    def __init__(
        self,
        pending: PendingCalls,
        launch: WorkerFactory,
        settings: Settings,
        spin: float,
        on_restart: Callable[[], None],
        *,
        is_on_demand: bool = False,
    ) -> None:
        super().__init__(pending, settings, spin)
        self.spares = Spares(launch, settings.start_time, wants_spare=settings.spare and not is_on_demand)
        self.loaded: set[str] = set()  # the models that its worker can run, and other functions that it has set up
        self.is_on_demand = is_on_demand
        self.is_suspended = False  # whether it has no worker, and starts none until a call comes
        self.is_stopped = False
        self.is_steady = asyncio.Event()  # cleared while a worker is being replaced, unless none will start
        self._on_restart = on_restart
        self._max_run_time = settings.max_run_time
        self._start_time = settings.start_time
        self._models: list[str] = []  # that its worker is to load
        self._replacing: asyncio.Task[None] | None = None
        self._wants_to_suspend = False
        self._is_held = False  # whether it is to stay suspended even if calls come

    async def start(self) -> None:
        self._attach(await self.spares.take())

    def start_suspended(self, hello: Hello) -> None:
        """Starts with no worker. `hello` stands in for that of the worker which the first call will start."""
        self.hello, self.is_suspended = hello, True
        self.is_steady.set()

    def stop(self) -> list[Call]:
        """Stops the slot for good, and returns its unanswered calls."""
        self.spares.pause()
        if self._replacing is not None:
            self._replacing.cancel()
        if self.worker is not None:
            self.worker.kill()
        self._discard_handover()
        self.worker, self._is_clear, self.is_suspended, self.is_stopped = None, False, False, True
        self.generation.end()
        self.is_steady.set()
        return self._take_calls()

    @property
    def has_started(self) -> bool:
        return hasattr(self, "hello")

    @property
    def node(self) -> str:
        return self.hello.devices[0].node

    def suspend(self) -> None:
        """Has the worker save its state and exit. The next call starts another, which restores that state.

        It does nothing while the worker is being replaced.
        """
        if self.takes_calls:
            self._wants_to_suspend = True
            self._retire_worker()

    def hold(self) -> None:
        """As `suspend`, whatever the slot is doing, but calls then wait for `resume` or `switch`."""
        self._is_held = True
        self._retire_worker()

    def resume(self) -> None:
        """Ends a `hold`, and starts a spare again if a reload has paused that."""
        if not self.is_stopped:
            self.spares.resume()
            self._end_hold()

    def switch(self, release: Release, successor: Standby | None = None) -> None:
        """Makes `release` run all calls from now on: in `successor`, if one is given, or else in a new worker."""
        if not self.is_stopped:
            self.spares.switch(release, successor)
            self._retire_worker()
            self._end_hold()
        elif successor is not None:
            successor.discard()

    def _end_hold(self) -> None:
        was_held, self._is_held = self._is_held, False
        if was_held and self.is_suspended:
            self._start_next_worker()

    def _retire_worker(self) -> None:
        """Makes sure that the present worker, or one that is being started, gets no further call."""
        if self.worker is None:
            if self._replacing is not None and self._replacing.cancel():
                self._start_next_worker()
        elif self._handover is None:
            self._hand_over(self.worker, is_planned=True)
        elif self._handover.is_restoring:
            self._handover.must_repeat = True

    def check_liveness(self) -> None:
        """Probes the worker, and replaces it if it stays silent or a restore takes too long.

        Called periodically. A worker that is stopped, or stuck in native code, would hold its calls for ever.
        """
        if self.worker is None or (self._has_replied and not self.in_flight and self._handover is None):
            self._silent_since = None
        elif self._handover is not None and self._handover.restore_time > self._start_time:
            self._recover(Fault(0, *describe(Error("the handover took longer than AIOGPU_START_TIME")), []))
        elif self._silent_since is None:
            self._silent_since = monotonic()
            self.worker.send(Stats(0))
        elif monotonic() - self._silent_since > self._longest_run_time() + _GRACE:
            self._recover(Fault(0, *describe(JobTimeoutError("the worker stopped answering while it ran")), []))

    def _longest_run_time(self) -> float:
        """The longest that the worker's jobs may run for. A function that holds the GIL silences it for as long."""
        functions = {call.request.job.function for call in self.in_flight.values() if type(call.request) is Submit}
        return max(run_time_limit(self.hello, each, self._max_run_time) for each in {None, *functions})

    def _advance(self) -> None:
        if self.is_suspended and self._queue and not self._is_held:
            self._start_next_worker()
        super()._advance()

    def _on_message(self, worker: Worker, message: object) -> None:
        match message, self._handover:
            case control.Loaded(functions=functions) as loaded, handover:
                self.loaded = set(functions)
                if handover is None:
                    self.spares.on_loaded(loaded, self._models)
            case control.Unused(module=module), None:
                if (variables := self.generation.variables.get(module)) is None or not variables.kernels:
                    if variables is not None:
                        variables.drop(self.generation)
                    worker.send(control.Unload(0, module))
            case control.Overran(), None:
                _log.warning(
                    "replacing the worker by a handover, to stop its work, with %d calls in flight", len(self.in_flight)
                )
                self._hand_over(worker, is_planned=False)
            case control.Overran(), Handover() as handover:  # A resident runs as soon as it has been restored.
                handover.must_repeat, handover.is_planned = handover.is_restoring, False
            case control.Drained(), Handover() as handover:
                worker.send(handover.save())
            case control.Saved(stopped=stopped, suspects=suspects), Handover() as handover:
                handover.on_saved()
                self._quarantine.record_timeouts(stopped)
                for number in self.in_flight.keys() & suspects:
                    self.in_flight[number].is_suspect = True
                if not handover.is_planned:
                    self._on_restart()
                self._requeue(self._end_worker())
                self._start_next_worker()
            case control.Restored() as restored, Handover() as handover:
                self.generation, self._handover = WorkerGeneration(self._forget_soon), None
                self.residents &= set(restored.ids)
                handover.complete(restored, self.generation)
                if handover.must_repeat:
                    self._hand_over(worker, is_planned=handover.is_planned)
                else:
                    self._serve(worker)

    def _hand_over(self, worker: Worker, *, is_planned: bool) -> None:
        """Replaces a healthy worker with one that has its state. Calls wait meanwhile."""
        self._handover, self._is_clear = Handover(self.generation, worker, is_planned=is_planned), False
        self.is_steady.clear()
        worker.send(control.Drain(0))

    def _discard_handover(self) -> None:
        if self._handover is not None:
            self._handover.discard()
            self._handover = None

    def lose(self, worker: Worker) -> None:
        if worker is self.worker:
            self._recover(Fault(0, *describe(DeviceFaultError("it killed the worker's process")), []))

    def _recover(self, fault: Fault) -> None:
        _log.warning(
            "replacing the worker, with %d calls in flight: %s: %r", len(self.in_flight), fault.type, fault.error
        )
        self._on_restart()
        calls, residents, self.residents = self._end_worker(), self.residents, set()
        self._discard_handover()
        self.generation.end(fault)
        self.generation = WorkerGeneration(self._forget_soon)
        proven = find_cause(calls, fault.suspects, residents)
        if (call := proven or find_likely_cause(calls, fault.suspects, residents)) is not None:
            self._quarantine.record_fault(call)
            cause = fault.error.partition("; ")[0]  # The rest is advice for those who have no supervisor.
            cause += "" if proven else ", in this job or in a later one of its client's"
            self._settle(call, Failed(0, fault.type, f"{cause}; the server has replaced its worker", True), ())
        self._requeue([call for call in calls if call.request is not None])
        self._start_next_worker()

    def _end_worker(self) -> list[Call]:
        """Kills the worker, and returns its unanswered calls."""
        assert self.worker is not None
        self.worker.kill()
        calls, self.in_flight, self.loaded = list(self.in_flight.values()), {}, set()
        self.worker, self._isolated_retry, self._is_clear, self._silent_since = None, None, False, None
        return calls

    def _start_next_worker(self) -> None:
        """Starts the next worker, unless the slot is to be suspended."""
        self.is_suspended = self._is_held or (self._wants_to_suspend and not self._queue)
        self._wants_to_suspend, self._replacing = False, None
        if self.is_suspended:
            return self.is_steady.set()
        self.is_steady.clear()
        if (spare := self.spares.take_started()) is not None:  # In this turn, so that the server never looks unready.
            return self._attach(spare)
        self._replacing = asyncio.create_task(self._replace())
        return None

    async def _replace(self) -> None:
        for attempt in itertools.count(1):
            try:
                standby = await self.spares.take()
            except Exception as error:
                _log.error("a new worker did not start: %s", error)
                if attempt >= _MOST_ATTEMPTS:
                    self.is_steady.set()
                    for call in self._take_calls():
                        self._fail(call, ClosedError(f"the server has no worker, since none starts: {error}"))
                await asyncio.sleep(_RETRY_TIME)
            else:
                self._replacing = None
                self._attach(standby)
                break

    def _attach(self, standby: Standby) -> None:
        worker = standby.worker
        assert worker is not None
        self.worker, self.hello, worker.listener = worker, worker.hello, self
        self.loaded, self._has_replied = set(standby.loaded), False
        self._models = [] if self.is_on_demand else standby.release.models(worker.hello)
        worker.send(Stats(0))
        if self._handover is None:
            self._serve(worker)
        else:
            worker.send(self._handover.restore())
        self._advance()

    def _serve(self, worker: Worker) -> None:
        worker.send(control.Serve(0, self._models, self.spares.release.unloaded))
        self.is_steady.set()
