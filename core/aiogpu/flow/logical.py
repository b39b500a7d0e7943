"""The data of a flow, and the tasks that use it."""

import asyncio
import contextlib
import math
from collections import defaultdict
from collections.abc import AsyncIterator, Generator
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from aiogpu.arguments import Layout
from aiogpu.errors import ArgumentError, BusyError, ClosedError
from aiogpu.functions import name_of
from aiogpu.kernels.values import show
from aiogpu.ordering import READ, READ_WRITE, WRITE, History

if TYPE_CHECKING:
    from aiogpu.flow.partition import Shards
    from aiogpu.flow.track import Track

OPERATORS = ("sum", "product", "min", "max", "and", "or", "xor")
_FREEZES = {"read": READ, "write": WRITE, "rw": READ_WRITE}


class Logical:
    """Made by `Flow.data` and `Flow.token`. The flow moves its value to wherever a task needs it."""

    __slots__ = (
        "_frozen",
        "_is_changed",
        "_is_own",
        "_is_ready",
        "_is_token",
        "_is_writable",
        "_is_written",
        "_shards",
        "_track",
        "_value",
        "dtype",
        "name",
        "nbytes",
        "shape",
    )

    def __init__(
        self, track: "Track", name: str, layout: Layout, value: Any, *, is_own: bool, is_written: bool
    ) -> None:
        self.name = name
        self.shape, self.dtype, self.nbytes = layout
        self._track = track
        self._value = value  # what jobs take for it; None once its flow has ended
        self._is_own = is_own  # whether nothing but the flow can reach `_value`
        self._is_written = is_written
        self._is_writable = True
        self._is_changed = self._is_token = False
        self._is_ready: Track | None = None  # its track, while any task may use it with no further check
        self._frozen: list[int] = []
        self._shards: Shards | None = None

    def __repr__(self) -> str:
        return f"<token {self.name}>" if self._is_token else f"<data {self.name}: {self.dtype} {self.shape}>"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    async def get(self) -> NDArray[Any]:
        """Its value after the tasks submitted so far."""
        self._admit(self._track, READ, "get()")
        array: NDArray[Any] = await self._fetch()
        return array

    @contextlib.asynccontextmanager
    async def frozen(self, mode: Any = "read", device: Any = "host") -> AsyncIterator[Any]:
        """Yields its value as a NumPy array, or with a device's index as that device's kind of array.

        Meanwhile tasks may only read it, and with the mode "write" or "rw" not even that. With those, the array's
        value at the end of the block becomes its own.
        """
        access = _FREEZES.get(str(getattr(mode, "__name__", mode)))
        if access is None:
            raise ArgumentError(f'the mode must be "read", "write" or "rw", got {show(mode)}')
        self._admit(self._track, access, "frozen()")
        self._frozen.append(access)
        self._changed_state()
        try:
            array = await self._fetch(device)
            if access == READ and isinstance(array, np.ndarray):
                array.flags.writeable = False
            yield array
            if access != READ:
                self._admit_ended("frozen()")
                await self._track.store(self, array)
        finally:
            self._frozen.remove(access)

    async def _fetch(self, device: Any = "host") -> Any:
        if self._shards is not None:
            self._shards.gather()
        return await self._track.fetch(self, device)

    def _admit(self, track: "Track", mode: int, user: str) -> None:
        """Checks an access, which is about to be made."""
        self._admit_ended(user)
        if track is not self._track:
            raise ArgumentError(f"{user} cannot use {self!r}, which belongs to another flow")
        if self._frozen and (mode != READ or self._frozen[0] != READ):
            raise BusyError(f"{user} cannot {'read' if mode == READ else 'write'} {self!r} while it is frozen")
        if mode & READ and not self._is_written:
            raise ArgumentError(f"{user} reads {self!r}, which is scratch that nothing has written")
        if mode != READ and not self._is_writable:
            raise ArgumentError(f"{user} may write {self!r}, which was made from a read-only array")

    def _admit_ended(self, user: str) -> None:
        if self._value is None:
            raise ClosedError(f"{user} cannot use {self!r}, whose flow has ended")

    def _note(self, mode: int) -> None:
        """Records an access to its whole value."""
        if self._shards is not None:
            self._shards.gather()
            if mode != READ:
                self._shards = None
        if mode != READ:
            self._is_written = self._is_changed = True
        is_plain = (
            self._is_own and self._is_written and not self._is_token and not self._frozen and self._shards is None
        )
        self._is_ready = self._track if is_plain else None

    def _changed_state(self) -> None:
        self._is_ready = None
        self._track.expect_nothing()


class Reduce(NamedTuple):
    target: Logical
    operator: str
    init: bool


def reduce(data: Logical, operator: str = "sum", *, init: bool = True) -> Reduce:
    """The task combines values into this data of one element. Without `init`, its old value is one of them."""
    if operator not in OPERATORS:
        raise ArgumentError(f"the operator must be one of {', '.join(OPERATORS)}, got {show(operator)}")
    if not isinstance(data, Logical) or data.size != 1 or data._is_token:
        raise ArgumentError(f"reduce() takes a flow's data of one element, got {show(data)}")
    if data.dtype.kind not in ("biu" if operator in OPERATORS[4:] else "biuf") or data.dtype == np.float16:
        raise ArgumentError(f"{data!r} cannot be reduced by {operator}")
    return Reduce(data, operator, init)


class FlowTask:
    """What a flow's calls return. To await it sends it, if it is deferred, and gives the result of its job."""

    __slots__ = ("accesses", "call", "is_contained", "is_plain", "job", "options", "track", "values", "work")

    def __init__(
        self,
        track: "Track",
        work: Any,
        values: list[Any],
        options: dict[str, Any],
        accesses: list[tuple[Logical, int]],
        is_plain: bool,
    ) -> None:
        self.track = track
        self.work = work
        self.values = values  # the arguments of its job
        self.options = options
        self.accesses = accesses
        self.is_plain = (
            is_plain  # whether it is a kernel on numbers and the flow's own data, and so could be in a graph
        )
        self.is_contained = True  # whether it takes nothing that the caller can reach, and so may be held back
        self.job: asyncio.Future[Any] | None = None
        self.call: object = None  # how it was asked for, if it may be asked for again

    def __repr__(self) -> str:
        return f"<task {self.name}>"

    def __await__(self) -> Generator[Any, None, Any]:
        self.track.flush()
        if self.job is None:
            raise ClosedError(f"{self!r} did not run")
        result = yield from asyncio.shield(self.job).__await__()
        return None if self.is_plain else result

    @property
    def name(self) -> str:
        return task_name(self.work, self.options)


def task_name(work: Any, options: dict[str, Any]) -> str:
    return str(options.get("name") or getattr(work, "label", None) or name_of(work))


def predecessors(tasks: list[FlowTask]) -> list[dict[int, list[Logical]]]:
    """For each task, the indices of those that it follows, each with the data that it needs from that one."""
    histories: defaultdict[Logical, History] = defaultdict(History)
    nodes = [_Node(index) for index in range(len(tasks))]
    for node, task in zip(nodes, tasks, strict=True):
        for node.subject, mode in task.accesses:
            histories[node.subject].record(node, mode)
    return [node.follows for node in nodes]


class _Node:
    ended = False
    subject: Logical

    def __init__(self, index: int) -> None:
        self.index = index
        self.follows: dict[int, list[Logical]] = {}

    def follow(self, earlier: "_Node", needs_output: int) -> None:
        self.follows.setdefault(earlier.index, []).extend([self.subject] if needs_output else [])
