"""What the server is doing: for the live page and `aiogpu status`, as a trace, and as Prometheus's metrics."""

import asyncio
from typing import Any

import msgspec

from aiogpu import ClosedError
from aiogpu.protocol.bodies import Body
from aiogpu.protocol.messages import Done, Stats
from aiogpu.tracing import Span, to_chrome
from aiogpu_service.front import metrics
from aiogpu_service.front.exchange import LONGEST_TRACE, Exchange
from aiogpu_service.front.meter import Mishap, Moment
from aiogpu_service.front.models import GraphModel
from aiogpu_service.front.records import Call
from aiogpu_service.front.replies import JSON, Response
from aiogpu_service.front.results import Ticket
from aiogpu_service.front.routes import route

_PATIENCE = 2.0  # with a worker that does not answer
_LINGER = 5.0  # The worker records for this long after a page has last asked.
_PAGE_SPANS = 600


class Status(Body):
    """`worker` is null while there is none that answers."""

    ready: bool
    restarts: int
    queued: int
    running: int
    jobs: dict[str, int]
    steps: int
    history: list[Moment]
    errors: list[Mishap]
    worker: dict[str, Any] | None


async def _ask_worker(exchange: Exchange, request: Stats, patience: float = _PATIENCE) -> dict[str, Any] | None:
    """It passes by the desk's limits, since a full server is the one that most needs looking at."""
    supervisor, ticket = exchange.desk.supervisor, Ticket(exchange.address)
    if exchange.desk.is_ready:
        supervisor.submit(call := Call(ticket, request, (), 0))
        await exchange.wait(ticket, patience)
        supervisor.cancel(call)
    return ticket.outcome.result if type(ticket.outcome) is Done else None


async def _status(exchange: Exchange, request: Stats) -> Status:
    worker, desk = await _ask_worker(exchange, request), exchange.desk
    supervisor, meter = desk.supervisor, desk.meter
    names = {model.resident: name for name, model in exchange.rest.models.items() if isinstance(model, GraphModel)}
    for resident in worker["residents"] if worker else ():
        resident["model"] = names.get(resident["id"])
    running = sum(len(post.flying) for post in supervisor.posts)
    return Status(
        ready=desk.is_ready,
        restarts=supervisor.restarts,
        queued=supervisor.pending - running,
        running=running,
        jobs=meter.jobs(),
        steps=meter.step_time.count,
        history=[*meter.history],
        errors=[*meter.errors],
        worker=worker,
    )


@route("GET /v1/status", {200: Status}, None, "seconds")
async def get_status(exchange: Exchange) -> Response:
    """Queues, streams, memory, residents and recent errors. Polled with `seconds`, also the latest spans of those."""
    seconds = exchange.number("seconds", 0, float, LONGEST_TRACE)
    return exchange.reply(200, await _status(exchange, Stats(0, True, seconds and _LINGER, seconds, _PAGE_SPANS)))


@route("GET /metrics", {200: None})
async def get_metrics(exchange: Exchange) -> Response:
    """In Prometheus's text format, or as OpenMetrics if `Accept` asks for that."""
    status = await _status(exchange, Stats(0, True))
    return metrics.expose(status, exchange.desk.meter, exchange.accept)


@route("GET /v1/trace", {200: dict}, None, "seconds")
async def get_trace(exchange: Exchange) -> Response:
    """Records for `seconds`, by default 1, and answers with Chrome trace JSON."""
    seconds = exchange.number("seconds", 1, float, LONGEST_TRACE)
    await exchange.ask(Stats(0, watch=seconds + _LINGER))
    await exchange.wait(Ticket(exchange.address), seconds)  # as a sleep, but it ends if the client leaves
    if (worker := await _ask_worker(exchange, Stats(0, True, past=seconds), LONGEST_TRACE)) is None:
        raise ClosedError("the worker was replaced while the trace was being recorded")
    streams = [[stream["name"] for stream in device["streams"]] for device in worker["devices"]]
    document = await asyncio.to_thread(to_chrome, streams, map(Span._make, worker["spans"]))
    return 200, msgspec.json.encode(document), [JSON]
