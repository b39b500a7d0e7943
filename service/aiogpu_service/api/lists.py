"""The REST routes that list what a client has on the server, a page at a time."""

import itertools
from collections.abc import Callable, Iterable
from time import monotonic
from typing import Generic, Literal, TypeVar

from aiogpu import ArgumentError
from aiogpu.base.values import show
from aiogpu.protocol.arrays import spell
from aiogpu.protocol.bodies import Body, DType, KernelInfo
from aiogpu_service.api.http_request import HttpRequest
from aiogpu_service.api.models import Model, ModelKind
from aiogpu_service.api.replies import Response
from aiogpu_service.api.rest import Routes
from aiogpu_service.api.results import JobState, RestCall
from aiogpu_service.dispatch.records import DataRecord, GraphRecord
from aiogpu_service.dispatch.registry import Registry

T = TypeVar("T")

DEFAULT_PAGE, LARGEST_PAGE = 100, 1000

ROUTES = Routes()
route = ROUTES.add


class Page(Body, Generic[T]):
    """A part of a list. Unless it is the last, `next` is the `cursor` for the following part."""

    items: list[T]
    next: str | None = None


class ListedJob(Body):
    """A job that can be fetched by its id. `name` is the one that it was given, or else that of its function."""

    id: str
    state: JobState
    name: str | None = None


class ListedData(Body):
    """Stored data. If it `is_lost`, it needs a new value before it can be used."""

    id: str
    shape: tuple[int, ...]
    dtype: DType
    is_lost: bool


class ListedGraph(Body):
    """A graph. A resident has `ended` once its lifetime is over."""

    id: str
    state: Literal["resident", "replayable", "ended", "lost"]


class ListedModel(Body):
    """A model, which is one of the operator's functions or a graph that a client has put."""

    name: str
    kind: ModelKind
    is_ready: bool


@route("GET /v1/jobs", {200: Page[ListedJob]}, None, "limit", "cursor")
async def list_jobs(http_request: HttpRequest) -> Response:
    """The jobs that are under way or whose results are kept, newest first."""
    return _newest_first(http_request, http_request.rest.results.rest_calls, _job)


def _job(rest_call: RestCall) -> ListedJob:
    return ListedJob(rest_call.id, rest_call.state, rest_call.name)


@route("GET /v1/data", {200: Page[ListedData]}, None, "limit", "cursor")
async def list_data(http_request: HttpRequest) -> Response:
    """The stored data, newest first."""
    return _newest_first(http_request, http_request.admission.data, _data)


def _data(record: DataRecord) -> ListedData:
    return ListedData(record.id, record.layout.shape, spell(record.layout.dtype), record.is_lost)


@route("GET /v1/kernels", {200: Page[KernelInfo]}, None, "limit", "cursor")
async def list_kernels(http_request: HttpRequest) -> Response:
    """The compiled kernels, newest first, with those whose source came inside a job."""
    return _newest_first(http_request, http_request.admission.kernels, lambda record: record.info)


@route("GET /v1/graphs", {200: Page[ListedGraph]}, None, "limit", "cursor")
async def list_graphs(http_request: HttpRequest) -> Response:
    """The residents and the graphs to replay, newest first."""
    return _newest_first(http_request, http_request.admission.graphs, _graph)


def _graph(record: GraphRecord) -> ListedGraph:
    if not record.expiry:
        return ListedGraph(record.id, "lost" if record.is_lost else "replayable")
    return ListedGraph(record.id, "ended" if record.expiry < monotonic() else "lost" if record.is_lost else "resident")


@route("GET /v1/models", {200: Page[ListedModel]}, None, "limit", "cursor")
async def list_models(http_request: HttpRequest) -> Response:
    """The models that the caller may use, by name."""

    def describe(model: Model) -> ListedModel:
        return ListedModel(model.name, model.kind, model.is_ready(http_request.admission))

    last = _cursor(http_request, lambda text: bytes.fromhex(text).decode()) or ""
    models = http_request.rest.models
    return _page(
        http_request, ((name.encode().hex(), models[name]) for name in sorted(models) if name > last), describe
    )


def _newest_first(http_request: HttpRequest, registry: Registry[T], describe: Callable[[T], Body]) -> Response:
    return _page(http_request, registry.newest_first(_cursor(http_request, int)), describe)


def _cursor(http_request: HttpRequest, decode: Callable[[str], T]) -> T | None:
    text = http_request.parameter("cursor")
    try:
        return decode(text) if text else None
    except ValueError:
        raise ArgumentError(f"cursor must be the `next` of an earlier page of this list, got {show(text)}") from None


def _page(http_request: HttpRequest, rest: Iterable[tuple[object, T]], describe: Callable[[T], Body]) -> Response:
    """Replies with the start of `rest`, which has each remaining item with its cursor."""
    if not (limit := int(http_request.number("limit", DEFAULT_PAGE, int, LARGEST_PAGE))):
        raise ArgumentError("limit must be at least 1")
    taken = list(itertools.islice(rest, limit + 1))
    cursor = str(taken[limit - 1][0]) if len(taken) > limit else None
    return http_request.reply(200, Page([describe(item) for _, item in taken[:limit]], cursor))
