"""The REST API. Each handler's docstring and types become its part of the OpenAPI document."""

import io
from collections.abc import Awaitable, Callable, Mapping
from time import monotonic
from typing import Any, NamedTuple

import numpy as np

from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import INLINE, Attachment, spell, to_dtype, unpack, unpack_result
from aiogpu.protocol.bodies import Array, DataInfo, Graph, GraphInfo, Job, KernelInfo, Source
from aiogpu.protocol.errors import NotFoundError, ProtocolError, TooLargeError
from aiogpu_service import npy
from aiogpu_service.front import negotiation, replies
from aiogpu_service.front.exchange import Exchange
from aiogpu_service.front.models import FunctionModel
from aiogpu_service.front.replies import STATUSES, UNPROCESSABLE, JobStatus, Response, spell_float
from aiogpu_service.front.results import Ticket

Handler = Callable[[Exchange], Awaitable[Response]]

_DEFAULT_WAIT = 30
_CANCEL_TIME = 0.25  # for the worker to say that a job had not started
_NO_CONTENT: Response = 204, b"", []


class Route(NamedTuple):
    method: str
    path: str
    handler: Handler
    replies: Mapping[int, type | None]
    body: type | None
    parameters: tuple[str, ...]
    is_hot: bool  # whether it is served beneath FastAPI, whose routing would take longer than the job


ROUTES: list[Route] = []


def route(
    line: str, replies: Mapping[int, type | None], body: type | None = None, *parameters: str, hot: bool = False
) -> Callable[[Handler], Handler]:
    def register(handler: Handler) -> Handler:
        method, path = line.split()
        ROUTES.append(Route(method, path, handler, replies, body, parameters, hot))
        return handler

    return register


@route("GET /healthz", {200: replies.Health}, hot=True)
async def health(exchange: Exchange) -> Response:
    """Whether the front is alive. It needs no token."""
    return exchange.reply(200, replies.Health(True))


@route("GET /readyz", {200: replies.Health, 503: replies.Health}, hot=True)
async def readiness(exchange: Exchange) -> Response:
    """Whether a worker is taking jobs, and the operator's models have loaded. It needs no token."""
    desk, models = exchange.desk, exchange.rest.models.values()
    is_ready = desk.is_ready and all(each.is_ready(desk) for each in models if isinstance(each, FunctionModel))
    return exchange.reply(200 if is_ready else 503, replies.Health(is_ready))


@route("GET /v1/devices", {200: replies.Devices})
async def list_devices(exchange: Exchange) -> Response:
    """The devices, the operator's functions and the limits."""
    hello = exchange.desk.supervisor.hello
    return exchange.reply(200, replies.Devices(hello.devices, hello.functions, hello.limits))


@route("POST /v1/barrier", {204: None})
async def barrier(exchange: Exchange) -> Response:
    """Answers when all earlier jobs have ended. Later jobs wait for that too."""
    await exchange.ask(wire.Barrier(0))
    return _NO_CONTENT


@route("POST /v1/kernels", {201: KernelInfo}, Source, "afresh")
async def create_kernel(exchange: Exchange) -> Response:
    """Compiles a kernel, and keeps it until it is deleted."""
    await exchange.read()
    request = wire.Compile(0, exchange.parse(Source), bool(exchange.number("afresh", 0, int, 1)))
    return exchange.created("kernels", (await exchange.ask(request)).outcome.kernel)


@route("GET /v1/kernels/{id}", {200: KernelInfo})
async def get_kernel(exchange: Exchange) -> Response:
    """Its name and parameters."""
    return exchange.reply(200, exchange.desk.find(exchange.desk.kernels, exchange.id, "kernel").info)


@route("DELETE /v1/kernels/{id}", {204: None})
async def delete_kernel(exchange: Exchange) -> Response:
    """Jobs that were accepted before still run."""
    return await _delete(exchange, exchange.desk.kernels, "kernel")


async def _delete(exchange: Exchange, records: Mapping[str, object], noun: str) -> Response:
    if exchange.id not in records:
        raise NotFoundError(f"there is no such {noun}")
    await exchange.ask(wire.Delete(0, exchange.id))
    return _NO_CONTENT


@route("POST /v1/jobs", {200: JobStatus, 202: JobStatus}, Job, "wait", "Idempotency-Key", hot=True)
async def submit_job(exchange: Exchange) -> Response:
    """Runs a job. If it has not ended within `wait`, 30 s by default, the answer is 202 with its `Location`."""
    await exchange.read()
    job, seconds = exchange.parse(Job), exchange.wait_time(_DEFAULT_WAIT)
    if type(job.kernel) is Source or exchange.has_key:
        (ticket,) = await _start_once(exchange, (job,))
    else:
        ticket = Ticket(exchange.address, exchange.rest.results)
        ticket.follow(exchange.desk.accept(ticket, wire.Submit(0, job), (), len(exchange.body)))
    await exchange.wait(ticket, seconds)
    return _job_reply(exchange, _part_with(exchange, ticket))


@route(
    "POST /v1/jobs/batch",
    {200: replies.BatchStatus, 202: replies.BatchStatus},
    replies.BATCH_OR_JOBS,
    "wait",
    "Idempotency-Key",
    hot=True,
)
async def submit_batch(exchange: Exchange) -> Response:
    """Accepts all of the jobs, in order, or none. Each then succeeds or fails by itself."""
    await exchange.read()
    batch, seconds = exchange.parse(replies.BATCH_OR_JOBS), exchange.wait_time(_DEFAULT_WAIT)
    jobs = batch.jobs if type(batch) is replies.Batch else batch
    tickets = await _start_once(exchange, jobs)
    deadline = monotonic() + seconds
    for ticket in reversed(tickets):
        await exchange.wait(ticket, deadline - monotonic())
    statuses = [_part_with(exchange, ticket) for ticket in tickets]
    return exchange.reply(200 if all(ticket.outcome for ticket in tickets) else 202, replies.BatchStatus(statuses))


async def _start_once(exchange: Exchange, jobs: tuple[Job, ...]) -> list[Ticket]:
    results, tickets = exchange.rest.results, list[Ticket]()

    async def start() -> list[str]:
        await exchange.compile(jobs)
        tickets.extend(Ticket(exchange.address, results) for _ in jobs)
        for ticket, call in zip(tickets, exchange.desk.accept_jobs(tickets, jobs, len(exchange.body)), strict=True):
            ticket.follow(call)
            results.promise(ticket, exchange.has_key)
        return [ticket.id for ticket in tickets]

    identifiers = await exchange.once(start, tickets)
    return tickets or [results.find(identifier) for identifier in identifiers]


def _part_with(exchange: Exchange, ticket: Ticket) -> JobStatus:
    """Its status, as its submit ends."""
    if exchange.has_left and not exchange.has_key:
        if ticket.call is not None:
            exchange.desk.supervisor.cancel(ticket.call)
        return JobStatus(ticket.id, "cancelled")  # No one reads it.
    status = _deliver(exchange, ticket)
    if ticket.attachments and status.error is None and not exchange.has_key:
        exchange.rest.results.drop(ticket.id)  # The next result would need fresh pages, which are slow.
    return status


def _deliver(exchange: Exchange, ticket: Ticket) -> JobStatus:
    """Its status. Unless that has the outcome and reaches the client, the client is expected back."""
    status = _status(exchange, ticket)
    is_owed = ticket.outcome is None or exchange.has_left or (status.state == "done" and status.error is not None)
    if is_owed != ticket.is_promised:
        exchange.rest.results.promise(ticket, is_owed)
    return status


def _status(exchange: Exchange, ticket: Ticket) -> JobStatus:
    outcome = ticket.outcome
    if type(outcome) is wire.Done:
        try:
            outputs, result = exchange.arrays(outcome.outputs, ticket.attachments), None
        except TooLargeError as error:  # The client needs the id to ask again.
            return JobStatus(ticket.id, "done", error=str(error), type=type(error).__name__)
        if outcome.result is not None:
            result, outputs = _returned(outcome.result, outputs, exchange.wants_msgpack)
        return JobStatus(ticket.id, "done", outputs, result, outcome.device, outcome.elapsed)
    if outcome is None:
        return JobStatus(ticket.id, "running" if ticket.call is not None and ticket.call.is_sent else "queued")
    is_cancelled = outcome.type == "CancelledError"
    return JobStatus(ticket.id, "cancelled" if is_cancelled else "failed", error=outcome.error, type=outcome.type)


def _returned(result: Any, outputs: list[Any], is_msgpack: bool) -> tuple[Any, list[Any]]:
    """What a function returned, and the outputs that are not part of that."""
    taken: list[int] = []

    def take(index: int) -> Any:
        taken.append(index)
        return outputs[index]

    result = unpack_result(result, take) if is_msgpack else unpack_result(result, take, spell_float)
    return result, outputs[: len(outputs) - len(taken)]


def _job_reply(exchange: Exchange, status: JobStatus) -> Response:
    if status.state in ("queued", "running"):
        return exchange.reply(202, status, f"/v1/jobs/{status.id}")
    return exchange.reply(200 if status.type is None else STATUSES.get(status.type, UNPROCESSABLE), status)


@route("GET /v1/jobs/{id}", {200: JobStatus, 202: JobStatus}, None, "wait", hot=True)
async def get_job(exchange: Exchange) -> Response:
    """Answers as the submit would have, after waiting up to `wait` for the job to end."""
    ticket = exchange.rest.results.find(exchange.id)
    await exchange.wait(ticket, exchange.wait_time(0))
    if (nbytes := exchange.rest.results.size_of(ticket)) > INLINE:
        # Each reply is another copy of it. Pending calls are left out, so that a full queue keeps no one from a result.
        desk = exchange.desk
        desk.make_room(min(nbytes, desk.settings.max_pending_bytes) - desk.supervisor.pending_bytes)
    return _job_reply(exchange, _deliver(exchange, ticket))


@route("DELETE /v1/jobs/{id}", {200: JobStatus})
async def cancel_job(exchange: Exchange) -> Response:
    """A job that has not started never will. One that has runs on, and its effects stand."""
    ticket = exchange.rest.results.find(exchange.id)
    exchange.rest.results.promise(ticket, False)
    if ticket.call is not None:
        exchange.desk.supervisor.cancel(ticket.call)
        await exchange.wait(ticket, _CANCEL_TIME)
    if type(ticket.outcome) is wire.Done:
        return exchange.reply(200, JobStatus(ticket.id, "done"))
    return exchange.reply(200, _status(exchange, ticket))


@route("POST /v1/data", {201: DataInfo}, Array, "npy", hot=True)
async def create_data(exchange: Exchange) -> Response:
    """Keeps an array on the server, until it is deleted. With only `shape` and `dtype`, it is zeros."""
    return exchange.created("data", await _store(exchange, None))


@route("PUT /v1/data/{id}", {200: DataInfo}, Array, "npy", hot=True)
async def set_data(exchange: Exchange) -> Response:
    """Replaces its values, in order with the jobs. That also mends data that was lost."""
    return exchange.reply(200, await _store(exchange, exchange.id))


async def _store(exchange: Exchange, identifier: str | None) -> DataInfo:
    body = await exchange.read()
    array, attachments = _from_npy(body) if body.startswith(npy.MAGIC) else (exchange.parse(Array), [])
    if attachments and (record := exchange.desk.data.get(identifier or "")):
        array.dtype = spell(npy.restore(to_dtype(array.dtype), record.layout.dtype))
    return (await exchange.ask(wire.Store(0, array, identifier), attachments)).outcome.data  # type: ignore[no-any-return]


def _from_npy(body: bytes) -> tuple[Array, list[Attachment]]:
    try:
        shape, is_transposed, dtype, start = npy.read_header(body)
    except ValueError as error:
        raise ProtocolError(f"the .npy file cannot be read: {error}") from None
    array = Array(spell(dtype), shape[::-1] if is_transposed else shape, attachment=0)
    contents = np.frombuffer(body, np.uint8)[start:]
    if is_transposed:
        contents, array.shape = np.frombuffer(unpack(array, [contents]).T.tobytes(), np.uint8), shape
    return array, [contents]


@route("GET /v1/data/{id}", {200: replies.DataValue}, None, "npy", hot=True)
async def get_data(exchange: Exchange) -> Response:
    """Its values, once earlier jobs have written them. With `Accept: application/x-npy`, as a .npy file."""
    ticket = await exchange.ask(wire.Fetch(0, exchange.id))
    (array,) = ticket.outcome.outputs
    if exchange.choose(negotiation.NPY) == negotiation.NPY:
        np.save(file := io.BytesIO(), unpack(array, ticket.attachments))
        return 200, file.getvalue(), [(b"content-type", b"application/x-npy")]
    (value,) = exchange.arrays([array], ticket.attachments)
    contents = {"bytes": value.bytes} if type(value) is Array else {"values": value}
    return exchange.reply(200, replies.DataValue(exchange.id, array.shape, array.dtype, **contents))


@route("DELETE /v1/data/{id}", {204: None})
async def delete_data(exchange: Exchange) -> Response:
    """Jobs that were accepted before still have it."""
    return await _delete(exchange, exchange.desk.data, "data")


@route("POST /v1/graphs", {201: GraphInfo}, Graph)
async def create_graph(exchange: Exchange) -> Response:
    """Makes a graph resident, until it is deleted or its `lifetime` ends."""
    await exchange.read()
    await exchange.compile((graph := exchange.parse(Graph)).all_steps)
    return exchange.created("graphs", (await exchange.ask(wire.Launch(0, graph))).outcome.graph)


@route("GET /v1/graphs/{id}", {200: GraphInfo})
async def get_graph(exchange: Exchange) -> Response:
    """Whether it is launched, and how it has done."""
    return exchange.reply(200, (await exchange.ask(wire.Drive(0, exchange.id, "status"))).outcome.graph)


@route("DELETE /v1/graphs/{id}", {204: None})
async def tear_down(exchange: Exchange) -> Response:
    """Answers once it has left the device."""
    return await _delete(exchange, exchange.desk.graphs, "graph")


@route("POST /v1/graphs/{id}/data_ready", {202: replies.Started}, replies.Inputs, "Idempotency-Key", hot=True)
async def data_ready(exchange: Exchange) -> Response:
    """Writes the inputs and starts an iteration. While the last one is unfinished, the answer is 409."""
    await exchange.read()
    request = wire.Drive(0, exchange.id, "data_ready", exchange.parse(replies.Inputs).inputs)

    async def start() -> replies.Started:
        return replies.Started((await exchange.ask(request)).outcome.iteration)

    return exchange.reply(202, await exchange.once(start))


def _about_iteration(exchange: Exchange, action: Any) -> wire.Drive:
    iteration: Any = exchange.number("iteration", None, int, 2**53)
    return wire.Drive(0, exchange.id, action, {}, iteration, exchange.wait_time(0))


@route("GET /v1/graphs/{id}/result_ready", {200: replies.Readiness}, None, "wait", "iteration", hot=True)
async def result_ready(exchange: Exchange) -> Response:
    """Whether the iteration has ended, after waiting up to `wait` for that."""
    outcome = (await exchange.ask(_about_iteration(exchange, "result_ready"))).outcome
    return exchange.reply(200, replies.Readiness(outcome.ready, outcome.iteration))


@route("GET /v1/graphs/{id}/result", {200: replies.Outputs}, None, "iteration", hot=True)
async def get_result(exchange: Exchange) -> Response:
    """The outputs of the iteration, when it has ended. Once a later one has overwritten them, the answer is 410."""
    return _outputs(exchange, await exchange.ask(_about_iteration(exchange, "result")))


@route("POST /v1/graphs/{id}/step", {200: replies.Outputs}, replies.Inputs, hot=True)
async def step(exchange: Exchange) -> Response:
    """One whole iteration. Callers queue, and each gets its own outputs."""
    await exchange.read()
    request = wire.Drive(0, exchange.id, "step", exchange.parse(replies.Inputs).inputs)
    return _outputs(exchange, await exchange.ask(request))


def _outputs(exchange: Exchange, ticket: Ticket) -> Response:
    outputs = ticket.outcome.outputs
    arrays = exchange.arrays([*outputs.values()], ticket.attachments)
    return exchange.reply(200, replies.Outputs(ticket.outcome.iteration, dict(zip(outputs, arrays, strict=True))))
