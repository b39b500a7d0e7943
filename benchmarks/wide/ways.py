"""How each interface does a case. A way makes ready what it needs, and gives the call to time, or None."""

import asyncio
import contextlib
import inspect
import itertools
from collections.abc import Awaitable, Callable
from typing import TYPE_CHECKING, Any

import msgspec
import numpy as np

from aiogpu import each, out, read, write
from benchmarks.graphs import doubling
from benchmarks.kernels import call_in_cupy, source_of, twice
from benchmarks.remote import _servers
from benchmarks.wide.cases import Case, double, kernel_named

if TYPE_CHECKING:
    import aiohttp

    from benchmarks.remote_servers import Service

Call = Callable[[], Any]
Way = Callable[[Case, contextlib.AsyncExitStack], Awaitable[Call | None]]


async def _ended(outcome: Any) -> Any:
    """The blocking client's calls have ended already."""
    return await outcome if inspect.isawaitable(outcome) else outcome


async def in_cupy(case: Case, _: object) -> Call:
    names, weights, steps = itertools.cycle(case.kernels), case.weights, case.steps
    if case.feature == "map":
        return lambda: [call_in_cupy("twice", [row]) for row in case.arrays[0]]
    return lambda: call_in_cupy(next(names), case.arrays, weights, steps)


async def in_fastapi(http: "aiohttp.ClientSession", case: Case, _: object) -> Call:
    paths = itertools.cycle(f"/call/{name}/{len(case.arrays)}/{case.steps}" for name in case.kernels)

    async def call(*arrays: Any) -> Any:
        async with http.post(next(paths), **_servers().body_of(*map(np.ascontiguousarray, arrays))) as response:
            return np.frombuffer(await response.read(), np.float32)

    return (lambda: asyncio.gather(*map(call, case.arrays[0]))) if case.feature == "map" else lambda: call(*case.arrays)


async def in_python(scheduler: Any, case: Case, stack: contextlib.AsyncExitStack) -> Call | None:
    """For a scheduler, and for either client."""
    x, n, others = case.arrays[0], case.size, (*case.arrays[1:], *case.weights)
    kernels = itertools.cycle(map(kernel_named, case.kernels))
    await asyncio.gather(*(_ended(scheduler.compile(kernel_named(name))) for name in case.kernels))
    match case.feature:
        case "job":
            return lambda: scheduler.submit(next(kernels), x, *others, out(n, "float32"), n, threads=n)
        case "map":
            return lambda: scheduler.map(twice, each(x), out(n, "float32"), n, threads=n)
        case "function":
            return lambda: _on_host(scheduler.submit(double, read(x)))
        case "data":
            return lambda: _upload_and_get(scheduler, x)
        case "replay":
            graph = doubling(case.steps, n)
            return lambda: _output(scheduler.replay(graph, x=x))
        case "resident":
            resident = await _ended(scheduler.resident(doubling(case.steps, n)))
            stack.push_async_callback(lambda: _ended(resident.tear_down()))
            return lambda: _output(resident.step(x=x))
    flow = _flow if hasattr(scheduler, "__aenter__") else _blocking_flow
    return lambda: flow(scheduler, x, case.steps)


async def _on_host(job: Any) -> Any:
    result = await _ended(job)
    return result.get() if hasattr(result, "get") else result


async def _output(job: Any) -> Any:
    return (await _ended(job))["y"]


async def _upload_and_get(scheduler: Any, x: Any) -> Any:
    return await _ended((await _ended(scheduler.upload(x))).get())


async def _flow(scheduler: Any, x: Any, steps: int) -> Any:
    async with scheduler.flow() as flow:
        return await _doubled(flow, x, steps).get()


def _blocking_flow(client: Any, x: Any, steps: int) -> Any:
    with client.flow() as flow:
        return _doubled(flow, x, steps).get()


def _doubled(flow: Any, x: Any, steps: int) -> Any:
    last = flow.data(x)
    for _ in range(steps):
        source, last = last, flow.data(shape=x.shape, dtype=x.dtype)
        flow.submit(twice, read(source), write(last), x.size, threads=x.size)
    return last


def _sent(array: Any) -> dict[str, Any]:
    return {"bytes": np.ascontiguousarray(array).data.cast("B"), "dtype": "float32"}


class _Reply(msgspec.Struct):
    """Any reply, or an array in one. As in the baseline's client, its bytes stay where they arrived."""

    id: str = ""
    bytes: memoryview | None = None
    result: "_Reply | None" = None
    outputs: "list[_Reply] | dict[str, _Reply]" = []
    jobs: "list[_Reply]" = []


_encode_into, _decode = msgspec.msgpack.Encoder().encode_into, msgspec.msgpack.Decoder(_Reply).decode


def _received(array: Any) -> Any:
    return np.frombuffer(array.bytes, np.float32)


async def _kernel_ids(service: "Service", case: Case) -> list[str]:
    posts = (service.post("/v1/kernels", {"source": source_of(name), "name": name}) for name in case.kernels)
    return [kernel["id"] for kernel in await asyncio.gather(*posts)]


def _graph(case: Case, kernel: str) -> dict[str, Any]:
    port, inputs, between = (
        {"shape": case.size, "dtype": "float32"},
        "abcde"[: len(case.arrays)],
        "pqrs"[: case.steps - 1],
    )
    others = [*({"port": name} for name in inputs[1:]), *case.weights]
    steps = [
        {"kernel": kernel, "args": [{"port": source}, *others, {"port": target}, case.size], "threads": case.size}
        for source, target in itertools.pairwise(f"a{between}y")
    ]
    ports = {"inputs": inputs, "buffers": between, "outputs": "y"}
    return {kind: dict.fromkeys(names, port) for kind, names in ports.items()} | {"steps": steps}


async def in_rest(service: "Service", case: Case, stack: contextlib.AsyncExitStack) -> Call | None:
    x, n, kernels = case.arrays[0], case.size, itertools.cycle(await _kernel_ids(service, case))

    buffer = bytearray()  # The baseline's client allocates none either.

    async def post(path: str, body: object, method: str = "POST") -> Any:
        _encode_into(body, buffer)
        return await service.send(method, path, _decode, **_servers().body_of(buffer))

    def body(*arrays: Any) -> dict[str, Any]:
        return {"kernel": next(kernels), "args": [*map(_sent, arrays), *case.weights, {"out": n}, n], "threads": n}

    async def job() -> Any:
        return _received((await post("/v1/jobs", body(*case.arrays))).outputs[0])

    async def batch() -> Any:
        jobs = (await post("/v1/jobs/batch", [body(row) for row in x])).jobs
        return [_received(each.outputs[0]) for each in jobs]

    async def function() -> Any:
        reply = await post("/v1/jobs", {"function": "double", "args": [_sent(x) | {"access": "read"}]})
        return _received(reply.result)

    async def data() -> Any:
        path = "/v1/data/" + (await post("/v1/data", _sent(x))).id
        stack.push_async_callback(service.post, path, None, "DELETE")
        return _received(await service.send("GET", path, _decode))

    async def step() -> Any:
        return _received((await post(f"{graph}/step", {"inputs": {"a": _sent(x)}})).outputs["y"])

    if case.feature == "resident":
        graph = "/v1/graphs/" + (await service.post("/v1/graphs", _graph(case, next(kernels))))["id"]
        stack.push_async_callback(service.post, graph, None, "DELETE")
    return {"job": job, "map": batch, "function": function, "data": data, "resident": step}.get(case.feature)


async def in_v2(service: "Service", case: Case, stack: contextlib.AsyncExitStack) -> Call | None:
    if case.feature not in ("job", "map", "function", "resident") or len(case.kernels) > 1:
        return None
    model = "double" if case.feature == "function" else "wide"
    if model == "wide":
        await service.post("/v1/models/wide", _graph(case, *await _kernel_ids(service, case)), "PUT")
        stack.push_async_callback(service.post, "/v1/models/wide", None, "DELETE")
    call = service.infer(model, (case.size,), "abcde"[: len(case.arrays)])
    return (lambda: asyncio.gather(*map(call, case.arrays[0]))) if case.feature == "map" else lambda: call(*case.arrays)


async def in_json(service: "Service", rival: "aiohttp.ClientSession", case: Case) -> tuple[Call, Call]:
    """Ours and FastAPI's."""
    x, n, (kernel,) = case.arrays[0], case.size, await _kernel_ids(service, case)

    async def post(http: "aiohttp.ClientSession", path: str, body: object) -> Any:
        async with http.post(
            path, data=msgspec.json.encode(body), headers={"Content-Type": "application/json"}
        ) as reply:
            return msgspec.json.decode(await reply.read())

    async def ours() -> Any:
        job = {"kernel": kernel, "args": [x.tolist(), {"out": n}, n], "threads": n}
        return (await post(service.http, "/v1/jobs", job))["outputs"][0]

    return ours, lambda: post(rival, "/json", x.tolist())
