"""Graphs that are resident on a server."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable, Collection, Coroutine, Generator, Iterable, Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from aiogpu import ArgumentError, ClosedError, DataLostError, Graph, Job, Port
from aiogpu.arrays.data import BaseData
from aiogpu.engine.guarded_inputs import GuardedInputs
from aiogpu.engine.internal_task import InternalTask
from aiogpu.protocol.arrays import Attachment, pack
from aiogpu.protocol.errors import DisconnectedError, NotFoundError, TornDownError
from aiogpu.protocol.messages import Cancel, Delete, Drive
from aiogpu.spec.graph import check_inputs
from aiogpu.spec.resident_options import ResidentOptions
from aiogpu_client.executor import Handle, RemoteExecutor
from aiogpu_client.graphs import Description, outputs_of

_LONGEST_WAIT = 3600


class RemoteResident:
    """A resident on a server: like `aiogpu.Resident`, but every call is awaited. It ends with the connection."""

    def __init__(
        self, executor: RemoteExecutor, graph: Graph, handler: Graph | None, options: ResidentOptions, device: Any
    ) -> None:
        self.iterations = 0  # ended iterations that this client knows of
        self._description = Description(executor, graph, handler)
        self._options = {
            "lifetime": options.lifetime,
            "lease": options.lease,
            "engine": options.engine,
            "priority": options.priority,
            "device": executor.device_at(device),
        }
        self._inputs = graph.ports_of("input")
        self._starting: Job | None = None
        self._sending = asyncio.Lock()
        self._handle: Handle | None = None
        self._has_ended = False

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._has_ended and self._starting is None:
            raise ClosedError("the resident has been torn down")
        if self._starting is None:
            self._description.executor.admit()
            internal_task = InternalTask(self._description.executor.task_graph, "a resident", self._launch)
            self._description.order(internal_task)
            self._starting = internal_task.enter_as_job()
        await self._starting
        return self

    async def _launch(self) -> None:
        handle = await self._description.send(True, **self._options)
        if self._starting is not None and not self._starting.cancelled() and not self._has_ended:
            self._handle = handle

    async def __aexit__(self, *_: object) -> None:
        await self.tear_down()

    @property
    def is_launched(self) -> bool:
        """Whether the resident is running, as far as this client knows."""
        return not self._has_ended and self._handle is not None and not self._handle.connection.is_closed

    @property
    def buffers(self) -> Mapping[str, "RemoteBuffer"]:
        graph, handler = self._description.graph, self._description.handler
        ports = {**(handler.ports_of("buffer") if handler else {}), **graph.ports_of("buffer")}
        return {
            name: RemoteBuffer(port, self._drive, self._guard_inputs)
            for name, port in ports.items()
            if not name.startswith("#")
        }

    @property
    def handler(self) -> Graph | None:
        return self._description.handler and self._description.handler.copy()

    def workload_graph(self) -> Graph:
        return self._description.graph.copy()

    def step(self, /, **inputs: Any) -> Coroutine[Any, Any, dict[str, NDArray[Any]]]:
        """Runs one iteration on the inputs as they are now, and returns the outputs. Callers take turns."""
        return self._step(inputs, self._guard_inputs(self._check(inputs).values()))

    async def _step(self, names: Iterable[str], guarded_inputs: GuardedInputs) -> dict[str, NDArray[Any]]:
        return outputs_of(*await self._drive("step", names, guarded_inputs))

    def data_ready(self, /, **inputs: Any) -> Coroutine[Any, Any, int]:
        """Starts an iteration and returns its number."""
        return self._data_ready(inputs, self._guard_inputs(self._check(inputs).values() if inputs else ()))

    async def _data_ready(self, names: Iterable[str], guarded_inputs: GuardedInputs) -> int:
        reply, _ = await self._drive("data_ready", names, guarded_inputs)
        return int(reply.iteration)

    async def result_ready(self, wait: float = 0) -> bool:
        """Whether the last iteration that was asked for has ended, after waiting up to `wait` seconds for that."""
        reply, _ = await self._drive("result_ready", wait=wait)
        return bool(reply.ready)

    async def result(self) -> dict[str, NDArray[Any]]:
        return outputs_of(*await self._drive("result", wait=_LONGEST_WAIT))

    async def stats(self) -> dict[str, Any]:
        reply, _ = await self._drive("status")
        return dict(reply.graph.stats)

    async def tear_down(self) -> None:
        """Stops the resident, and returns once it has left the device."""
        handle, self._handle, self._starting, self._has_ended = self._handle, None, None, True
        if handle is not None and not handle.connection.is_closed:
            with contextlib.suppress(DisconnectedError, NotFoundError):
                await self._description.executor.ask(Delete(0, handle.id), (), handle.connection)

    def _check(self, inputs: dict[str, Any]) -> dict[str, NDArray[Any]]:
        if inputs.keys() != self._inputs.keys():
            check_inputs(self._inputs, inputs)
        for name in (name for name, values in inputs.items() if isinstance(values, BaseData)):
            raise ArgumentError(f"on a server, a resident's input {name!r} cannot be data; get it first, or use replay")
        return {name: self._inputs[name].check(values) for name, values in inputs.items()}

    def _guard_inputs(self, arrays: Collection[NDArray[Any]]) -> GuardedInputs:
        return GuardedInputs(self._description.executor.task_graph, arrays)

    async def _drive(
        self, action: Any, names: Iterable[str] = (), guarded_inputs: GuardedInputs | None = None, wait: float = 0
    ) -> Any:
        if (handle := self._handle) is None:
            raise ClosedError(
                "the resident has been torn down"
                if self._has_ended
                else "the resident has not started: use `async with`, or await it"
            )
        self._description.executor.admit()
        if handle.connection.is_closed:
            raise DataLostError("the resident was lost when the connection to the server ended")
        attachments: list[Attachment] = []
        with (guarded_inputs := guarded_inputs or self._guard_inputs(())):
            async with self._sending:  # No later call is sent while this one waits for a job.
                arrays = await guarded_inputs.read()
            guarded_inputs.check()
            values: dict[str, Any] = {name: pack(array, attachments) for name, array in zip(names, arrays, strict=True)}
            request = Drive(0, handle.id, action, values, None, wait)
            try:
                answer = await self._description.executor.ask(request, attachments, handle.connection)
            except (DataLostError, TornDownError):
                self._has_ended = True
                raise
            except asyncio.CancelledError:
                if wait:  # The server would go on waiting, and count the call against its limit.
                    handle.connection.send(Cancel(request.call))
                raise
        if getattr(answer[0], "ready", False):
            self.iterations = max(self.iterations, answer[0].iteration)  # Large replies may overtake each other.
        return answer


class RemoteBuffer:
    """A named buffer of a `RemoteResident`."""

    def __init__(self, port: Port, drive: Callable[..., Awaitable[Any]], guard: Callable[..., GuardedInputs]) -> None:
        self.shape, self.dtype = port.shape, port.dtype
        self._drive, self._guard_inputs = drive, guard
        self._port = port

    async def get(self) -> NDArray[Any]:
        name = self._port.name
        return outputs_of(*await self._drive("get", [name], self._guard_inputs([np.empty(0)])))[name]

    def set(self, values: Any) -> Coroutine[Any, Any, None]:
        """Overwrites the buffer with `values` as they are at the call, even if it is awaited later."""
        return self._set(self._guard_inputs([self._port.check(values)]))

    async def _set(self, guarded_inputs: GuardedInputs) -> None:
        await self._drive("set", [self._port.name], guarded_inputs)
