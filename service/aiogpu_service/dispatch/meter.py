"""Counts, times and logs the calls that end. A job costs it a lookup and two appends; sums are done once a second."""

import logging
import time
from array import array
from collections import Counter, defaultdict, deque
from time import perf_counter as clock
from typing import Any

import numpy as np
from numpy.typing import NDArray

from aiogpu.base.cache import BoundedCache
from aiogpu.protocol.bodies import Body
from aiogpu.protocol.errors import describe
from aiogpu.protocol.messages import Done, Drive, Failed, Fault, Replay, Submit
from aiogpu_service.dispatch.records import Call, GraphRecord, KernelRecord
from aiogpu_service.dispatch.tallies import HISTORY, Counts, NameSummary, RunTimes

OTHERS = "(others)"  # stands for the names and models past a tenant's bound

_MOST_MODELS = 128  # of a tenant, like the next two
_MOST_JOB_NAMES = 32  # Past these, a job goes by the name of its kernel or function,
_MOST_NAMES = 96  # and past these, by `OTHERS`.
_MOST_FAILURES = 20
_LONGEST_NAME = 100
_LONGEST_MESSAGE = 600

_log = logging.getLogger("aiogpu.jobs")


class TickSummary(Body):
    """The jobs, replays and steps that succeeded in one tick. Their times run from their arrival to their answer."""

    rate: float
    p50: float | None
    p99: float | None
    longest: float | None


class FailureRecord(Body):
    """A recent failure or refusal, which has happened `count` times. `time` and `id` are those of the latest."""

    time: float  # since the Unix epoch
    tenant: str
    id: str
    name: str
    type: str
    error: str
    count: int


class FailureLog:
    """The latest distinct failures. Repeats are counted, so that a flood of one does not push out the others."""

    def __init__(self) -> None:
        self._records = BoundedCache[tuple[str, ...], FailureRecord](_MOST_FAILURES)

    def add(self, tenant: str, identifier: str, name: str, kind: str, message: str) -> None:
        earlier = self._records.get(key := (tenant, name, kind, message := message[:_LONGEST_MESSAGE]))
        count = 1 if earlier is None else earlier.count + 1
        self._records[key] = FailureRecord(time.time(), tenant, identifier, name, kind, message, count)

    def latest(self) -> list[FailureRecord]:
        return [*self._records.values()]


class _Samples:
    """The times of one name's jobs since the last fold, and the sums that they go to."""

    __slots__ = ("counts", "run_times", "runs", "totals")

    def __init__(self, counts: Counts, run_times: RunTimes) -> None:
        self.counts, self.run_times = counts, run_times
        self.totals, self.runs = array("d"), array("d")


class Meter:
    """The server's counts and times by tenant, model and name, and its recent failures and refusals.

    A model is one of the operator's functions or a graph under `/v2`. All other work counts under the model "".
    """

    def __init__(self, is_on: bool = True) -> None:
        self.is_on = is_on
        self.history: deque[TickSummary] = deque(maxlen=HISTORY)
        self.errors, self.refusals = FailureLog(), FailureLog()
        self.refused_counts = Counter[tuple[str, str]]()  # by tenant and error type
        self._counts = defaultdict[str, dict[str, Counts]](dict)  # by tenant and model
        self._run_times = defaultdict[str, dict[str, RunTimes]](dict)  # by tenant and name
        self._samples: dict[tuple[Counts, RunTimes], _Samples] = {}
        self._shortcuts: dict[tuple[Any, ...], _Samples] = {}  # to those, by what a request says of its work
        self._steps = defaultdict[tuple[str, str], "array[float]"](lambda: array("d"))  # by tenant and model
        self._latencies: list[NDArray[Any]] = []  # of this tick
        self._ticked = clock()
        self._logs_all = _log.isEnabledFor(logging.DEBUG)

    def job_ended(self, call: Call, reply: Any) -> Any:
        """Records the outcome of a job or replay, and returns the reply. Like `step_ended`, it is a `Call.finish`."""
        if type(reply) is Failed:
            self._job_failed(call, reply)
            return reply
        if type(request := call.request) is Submit:
            job = request.job
            key = call.tenant, job.name, job.kernel, job.function
        else:
            key = call.tenant, request.name, request.graph, None
        samples = self._shortcuts.get(key) or self._add_shortcut(key, call)
        samples.totals.append(clock() - call.accepted)
        samples.runs.append((type(reply) is Done and reply.elapsed) or 0.0)
        if self._logs_all:
            _log.debug("job %s %r is done", _id_of(call), name_of(call))
        return reply

    def step_ended(self, call: Call, reply: Any) -> Any:
        if type(reply) is not Failed:
            self._steps[call.tenant.name, _model_of(call)].append(clock() - call.accepted)
        elif reply.type == "BusyError":
            self._refuse(call.tenant.name, reply.type, reply.error)
        else:
            self._note_failure(call, reply).failed_steps += 1
        return reply

    def call_failed(self, call: Call, reply: Failed) -> None:
        """Counts a client's failed call, such as a compile, as a refusal, unless it is a job or a step."""
        request = call.request
        is_step = type(request) is Drive and request.action in ("step", "data_ready")
        is_job = type(request) is Replay or (type(request) is Submit and not request.compiles)
        if not (is_step or is_job or call.caller.identity is None or reply.type == "CancelledError"):
            self._refuse(call.tenant.name, reply.type, reply.error)

    def refused(self, tenant: str, error: Exception) -> None:
        """Counts a request that was refused before it became a call. `tenant` is "" if its token named none."""
        self._refuse(tenant, *describe(error))

    def _refuse(self, tenant: str, kind: str, message: str) -> None:
        if self.is_on and kind != "CancelledError":  # That is for a client that has left.
            self.refused_counts[tenant, kind] += 1
            self.refusals.add(tenant, "", "", kind, message)

    def resident_lost(self, tenant: str, graph: GraphRecord, fault: Fault) -> None:
        """Records the loss of a resident, of which no call may ever hear."""
        if self.is_on:
            _log.info("resident %s %r was lost to %r", graph.id, name := _name_of_graph(graph), fault.type)
            cause = fault.error.partition("; ")[0]  # The rest is advice for those who have no supervisor.
            self.errors.add(tenant, graph.id, name, fault.type, f"the resident was lost with its worker: {cause}")

    def _job_failed(self, call: Call, reply: Failed) -> None:
        if reply.type == "CancelledError":
            self._counts_of(call.tenant.name, _model_of(call)).cancelled += 1
        else:
            self._note_failure(call, reply).failed += 1
            self._run_times_of(call).add_failure()

    def _note_failure(self, call: Call, reply: Failed) -> Counts:
        """Logs and records a failure. Its message may quote the job's data, so only the operator sees that."""
        _log.info("job %s %r failed with %r", identifier := _id_of(call), name := name_of(call), reply.type)
        self.errors.add(call.tenant.name, identifier, name, reply.type, reply.error)
        is_unknown = reply.type == "NotFoundError" and not reply.may_have_run  # A mistyped function is no model.
        return self._counts_of(call.tenant.name, "" if is_unknown else _model_of(call))

    def _add_shortcut(self, key: tuple[Any, ...], call: Call) -> _Samples:
        sums = self._counts_of(call.tenant.name, _model_of(call)), self._run_times_of(call)
        samples = self._shortcuts[key] = self._samples[sums] = self._samples.get(sums) or _Samples(*sums)
        return samples

    def _counts_of(self, tenant: str, model: str) -> Counts:
        known = self._counts[tenant]
        if model and model not in known and len(known) >= _MOST_MODELS:
            model = OTHERS
        return known.get(model) or known.setdefault(model, Counts())

    def _run_times_of(self, call: Call) -> RunTimes:
        known, name = self._run_times[call.tenant.name], name_of(call)
        if name not in known and len(known) >= _MOST_JOB_NAMES:
            name = _name_of_work(call)
        if name not in known and len(known) >= _MOST_NAMES:
            name = OTHERS
        return known.get(name) or known.setdefault(name, RunTimes())

    def counts(self) -> dict[tuple[str, str], Counts]:
        """Returns the counts so far, by tenant and model."""
        self._fold()
        return {(tenant, model): each for tenant, known in self._counts.items() for model, each in known.items()}

    def by_name(self) -> list[NameSummary]:
        """Returns the recent jobs of each tenant and name, starting with those that took the most time."""
        self._fold()
        summaries = (
            it.summary(tenant, name) for tenant, known in self._run_times.items() for name, it in known.items()
        )
        return sorted(summaries, key=lambda each: -each.total)

    def _fold(self) -> None:
        """Adds the times that have been noted to the sums."""
        for samples in self._samples.values():
            counts, totals, runs = samples.counts, np.frombuffer(samples.totals), np.frombuffer(samples.runs)
            # The jobs of a batch end one after another, and each reports the very same time.
            samples.run_times.add(runs, float(runs[0] + runs[1:][runs[1:] != runs[:-1]].sum()))
            counts.queue_time.add(np.maximum(totals - runs, 0))
            counts.run_time.add(runs)
            self._latencies.append(totals)
        for key, steps in self._steps.items():
            self._counts_of(*key).step_time.add(totals := np.frombuffer(steps))
            self._latencies.append(totals)
        for noted in (self._samples, self._shortcuts, self._steps):
            noted.clear()

    def tick(self) -> None:
        self._fold()
        now, latencies = clock(), np.concatenate([[], *self._latencies])
        quantiles = np.quantile(latencies, [0.5, 0.99, 1]).tolist() if len(latencies) else [None] * 3
        self.history.append(TickSummary(len(latencies) / (now - self._ticked), *quantiles))
        self._ticked, self._latencies = now, []
        for known in self._run_times.values():
            for name, run_times in list(known.items()):
                run_times.tick()
                if run_times.has_lapsed:
                    del known[name]


def _id_of(call: Call) -> str:
    """Over a WebSocket, a call's id is the client's number for it."""
    return getattr(call.caller, "id", f"#{call.caller_number}")


def name_of(call: Call) -> str:
    """Returns the name that a job, a replay or a step was given, or else that of its work."""
    request = call.request
    given = request.job.name if type(request) is Submit else getattr(request, "name", None)
    return given[:_LONGEST_NAME] if given else _name_of_work(call)


def _name_of_work(call: Call) -> str:
    """Returns the name of the call's function, kernel or resident. A replay goes by the kernels of its graph."""
    kernels = ", ".join(record.info.name for record in call.needs if type(record) is KernelRecord)
    if type(call.request) is Submit:
        return (call.request.job.function or kernels)[:_LONGEST_NAME]
    return f"graph of {kernels}"[:_LONGEST_NAME] if kernels else _name_of_graph(_graph_of(call))


def _name_of_graph(graph: GraphRecord) -> str:
    return graph.model or f"graph {graph.id[:8]}"


def _model_of(call: Call) -> str:
    return (call.request.job.function or "") if type(call.request) is Submit else _graph_of(call).model


def _graph_of(call: Call) -> GraphRecord:
    return next(record for record in call.needs if type(record) is GraphRecord)
