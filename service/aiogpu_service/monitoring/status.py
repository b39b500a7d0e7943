"""The body of `/v1/status`, from which the metrics are made too."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from aiogpu.protocol.bodies import Body
from aiogpu.protocol.messages import Compile, Stats
from aiogpu_service.api.http_request import RestState
from aiogpu_service.api.models import ModelKind
from aiogpu_service.dispatch.meter import FailureRecord, TickSummary
from aiogpu_service.dispatch.supervisor import Supervisor
from aiogpu_service.dispatch.tallies import Counts, NameSummary

_MOST_NAMES = 50

AllCounts = Mapping[tuple[str, str], Counts]


class TenantStatus(Body):
    """What a tenant, or the operator, is using. `done` and `failed` count its jobs and steps."""

    name: str
    share: float
    pending: int
    stored_bytes: int
    gpu_time: float
    restarts: int
    done: int
    failed: int
    refused: int


class ModelStatus(Body):
    """A model under `/v2`. `tenant` has put it, or is null for the app's. `mean` is a request's time in the server."""

    name: str
    kind: ModelKind
    tenant: str | None
    is_ready: bool
    done: int
    failed: int
    mean: float | None


class Status(Body):
    """The server's queues, counts and recent errors. `worker` is null while no worker answers.

    `running` counts the jobs, steps and compiles that have begun, and `queued` all other unanswered calls.
    """

    ready: bool
    is_counting: bool
    restarts: int
    silent_workers: int
    queued: int
    running: int
    jobs: dict[str, int]
    steps: int
    refused: int
    history: list[TickSummary]
    names: list[NameSummary]
    tenants: list[TenantStatus]
    models: list[ModelStatus]
    errors: list[FailureRecord]
    refusals: list[FailureRecord]
    worker: dict[str, Any] | None


def read_status(rest: RestState, worker: dict[str, Any] | None) -> Status:
    """Joins what the front knows with `worker`, the stats of the workers that have answered."""
    supervisor, meter = rest.admission.supervisor, rest.admission.meter
    counts, (queued, running) = meter.counts(), _queued_and_running(supervisor, worker)
    for resident in worker["residents"] if worker else ():
        resident |= _owner_of(resident["id"], rest)
    return Status(
        ready=rest.admission.is_ready,
        is_counting=rest.admission.settings.metrics,
        restarts=supervisor.restarts,
        silent_workers=max(
            sum(it.worker is not None for it in supervisor.all_slots) - len((worker or {}).get("workers", ())), 0
        ),
        queued=queued,
        running=running,
        jobs={outcome: sum(each.outcomes[outcome] for each in counts.values()) for outcome in Counts().outcomes},
        steps=sum(each.step_time.count for each in counts.values()),
        refused=meter.refused_counts.total(),
        history=[*meter.history],
        names=meter.by_name()[:_MOST_NAMES],
        tenants=[_tenant(state, counts) for state in rest.peers.values()],
        models=[*_models(rest, counts)],
        errors=meter.errors.latest(),
        refusals=meter.refusals.latest(),
        worker=worker,
    )


def _queued_and_running(supervisor: Supervisor, worker: dict[str, Any] | None) -> tuple[int, int]:
    """Only a worker knows which of its jobs have begun. While none answers, all that were sent count as running."""
    sent = Counter(type(call.request) for slot in supervisor.all_slots for call in slot.in_flight.values())
    pending = supervisor.pending.count - sent.pop(Stats, 0)
    running = sent.total() if worker is None else min(worker["running"] + sent[Compile], sent.total())
    return pending - running, running


def _owner_of(resident: str, rest: RestState) -> dict[str, str | None]:
    for name, state in rest.peers.items():
        if resident in state.admission.graphs:
            return {"tenant": name, "model": state.admission.graphs[resident].model or None}
    return {"tenant": None, "model": None}  # It has been deleted, and is leaving.


def _tenant(state: RestState, counts: AllCounts) -> TenantStatus:
    admission, tenant = state.admission, state.admission.tenant
    own = [each for (name, _), each in counts.items() if name == tenant.name]
    return TenantStatus(
        name=tenant.name,
        share=tenant.share,
        pending=tenant.pending_calls,
        stored_bytes=admission.stored.nbytes,
        gpu_time=tenant.gpu_time,
        restarts=tenant.restarts,
        done=sum(each.successes for each in own),
        failed=sum(each.failures for each in own),
        refused=sum(count for (name, _), count in admission.meter.refused_counts.items() if name == tenant.name),
    )


def _models(rest: RestState, counts: AllCounts) -> Iterator[ModelStatus]:
    """Yields each model once, with the calls of all the tenants for which its name means that model."""
    for tenant, state in rest.peers.items():
        for name, model in state.models.items():
            if (is_put := name in state.models.graphs) or state is rest:
                callers = (each for each, peer in rest.peers.items() if peer.models.get(name) is model)
                own = [counts[key] for each in callers if (key := (each, name)) in counts]
                done, failed = sum(each.successes for each in own), sum(each.failures for each in own)
                mean = sum(each.time_in_server for each in own) / done if done else None
                is_ready = model.is_ready(state.admission)
                yield ModelStatus(name, model.kind, tenant if is_put else None, is_ready, done, failed, mean)
