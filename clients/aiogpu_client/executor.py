"""The client's executor, and its handles to objects on the server."""

import asyncio
import inspect
import weakref
from collections.abc import Callable
from typing import Any

from websockets.uri import WebSocketURI

from aiogpu import ArgumentError, Kernel
from aiogpu.base.cache import BoundedCache
from aiogpu.base.values import show
from aiogpu.base.workers import notify
from aiogpu.engine.executor import Executor
from aiogpu.engine.internal_task import Waiting
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.engine.variable_order import VariableOrder
from aiogpu.kernels.signature import Signature
from aiogpu.protocol.bodies import KernelInfo
from aiogpu.protocol.errors import DisconnectedError, rebuild
from aiogpu.protocol.messages import Compile, Delete, Failed, Hello, Message
from aiogpu.protocol.sources import to_binary, to_source
from aiogpu.spec.launch_spec import LaunchSpec, device_index
from aiogpu_client.connection import Connection, open_connection

_MOST_KERNELS = 256  # kernels that stay cached on the server while nothing here uses them


class Handle:
    """A reference to an object on the server, which is deleted when the handle is dropped or the connection ends."""

    __slots__ = ("__weakref__", "connection", "id")

    def __init__(self, connection: Connection, identifier: str) -> None:
        self.connection = connection
        self.id = identifier
        weakref.finalize(self, notify, connection.flusher.loop, connection.send, Delete(0, identifier)).atexit = False


class Compiled(Handle):
    """A handle to a compiled kernel, with its signature."""

    __slots__ = ("is_stateful", "signature")

    def __init__(self, connection: Connection, info: KernelInfo) -> None:
        super().__init__(connection, info.id)
        self.signature: Signature = info.signature()
        self.is_stateful = info.stateful


class _ReplyFuture(asyncio.Future[Any]):
    """A future for the reply to one request, with its attachments."""

    def on_reply(self, reply: Any, attachments: Any) -> None:
        if self.done():
            return
        if type(reply) is Failed:
            self.set_exception(rebuild(reply.type, reply.error))
        else:
            self.set_result((reply, attachments))


class RemoteExecutor(Executor):
    """An executor that orders its tasks here, and sends each to the server.

    `create_factory` takes the executor, a launch spec and a group: calls that the server must keep on one worker.
    """

    takes_names = True

    def __init__(
        self, uri: WebSocketURI, token: str | None, create_factory: Callable[[Any, LaunchSpec, int], TaskFactory]
    ) -> None:
        super().__init__()
        self.connection: Connection | None = None
        self.kernels = BoundedCache[str, Compiled](_MOST_KERNELS)  # of that connection
        self.variables = VariableOrder(self.task_graph, self._look_up, self._is_stateful)
        self.last_unsent: dict[str, Any] = {}  # the latest such call of each function whose calls keep their order
        self._create_factory = create_factory
        self._latest: Connection | None = None
        self._uri = uri
        self._token = token
        self._connecting: asyncio.Task[Connection] | None = None
        self._compiling: dict[str, asyncio.Task[Compiled]] = {}
        self._planned_for: Hello | None = None

    @property
    def hello(self) -> Hello | None:
        return None if self._latest is None else self._latest.hello

    def connect(self) -> asyncio.Future[Connection]:
        """Returns a future for the connection. Concurrent callers share one attempt."""
        if self._connecting is None or (self._connecting.done() and self.connection is None):
            self._connecting = self.spawn(self._connect())
        return asyncio.shield(self._connecting)

    async def _connect(self) -> Connection:
        self.connection = self._latest = _live(await open_connection(self._uri, self._token, self._review))
        self.max_pending = int(self.connection.hello.limits["max_pending"])  # `map` keeps within it.
        self.kernels.limit = min(_MOST_KERNELS, max(int(self.connection.hello.limits["max_kernels"]) // 4, 1))
        return self.connection

    def _review(self) -> None:
        if self.connection is not None and self.connection.is_closed:
            self.connection = None
            self.kernels.clear()
            self.factories.clear()
        if self._planned_for is not self.hello:  # A reload may have changed what the functions declare.
            self._planned_for = self.hello
            self.factories.clear()
        if self.task_graph.ready:
            self.wake()

    def create_factory(self, spec: LaunchSpec, group: int = 0) -> TaskFactory:
        return self._create_factory(self, spec, group)

    def after_external(self, thing: Any) -> Waiting:
        wait: Any = getattr(thing, "synchronize", None) or getattr(thing, "sync", None)
        if not callable(wait):
            raise ArgumentError(f"expected a stream or an event of CuPy, PyTorch or cuda.core, got {show(thing)}")
        return wait if inspect.iscoroutinefunction(wait) else lambda: self.helpers.run(wait)

    def device_at(self, device: Any) -> int | None:
        """Checks a device's index, as far as the server's devices are known."""
        index, count = device_index(device), 0 if self.connection is None else len(self.connection.hello.devices)
        if index is not None and index >= count > 0:
            raise ArgumentError(f"there is no device {index}: the server has {count}")
        return index

    async def ask(self, request: Message, attachments: Any = (), connection: Connection | None = None) -> Any:
        """Sends a request at once, outside the order of jobs. Returns the reply and its attachments."""
        question = _ReplyFuture()
        _live(connection or self.connection or await self.connect()).ask(question, request, attachments)
        return await question

    def compile(self, kernel: Kernel) -> asyncio.Future[Compiled]:
        key = kernel.key
        if key not in self._compiling:
            self._compiling[key] = task = self.spawn(self._compile(kernel))
            task.add_done_callback(lambda _: self._compiling.pop(key))
        return self._compiling[key]

    def _look_up(self, kernel: Kernel) -> bool | None:
        compiled = self.kernels.get(kernel.key)
        return None if compiled is None else compiled.is_stateful

    async def _is_stateful(self, kernel: Kernel) -> bool:
        return (await asyncio.shield(self.compile(kernel))).is_stateful

    async def _compile(self, kernel: Kernel) -> Compiled:
        if (compiled := self.kernels.get(kernel.key)) is None:
            compiled = await self.send_source(kernel, afresh=False)
            if compiled.connection is self.connection:
                if len(self.kernels) == self.kernels.limit:
                    self.factories.clear()  # They hold the kernel that is about to be dropped.
                self.kernels[kernel.key] = compiled
        return compiled

    async def send_source(self, kernel: Kernel, *, afresh: bool) -> Compiled:
        connection = self.connection or await self.connect()
        if kernel.prebuilt is None:
            source = to_source(kernel)
        else:
            source = await self.helpers.run(to_binary, kernel, [each.arch for each in connection.hello.devices])
        reply, _ = await self.ask(Compile(0, source, afresh), (), connection)
        return Compiled(connection, reply.kernel)


def _live(connection: Connection) -> Connection:
    """Returns the connection, or raises if it has dropped since it opened, as a request would then get no reply."""
    if connection.is_closed:
        raise DisconnectedError("the connection to the server was lost before this call was sent")
    return connection
