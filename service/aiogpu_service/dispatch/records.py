"""What the front remembers, so that a new worker can take over."""

import math
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from time import monotonic
from time import perf_counter as clock
from typing import Any, Protocol, TypeVar

from aiogpu import DataLostError, DependencyError
from aiogpu.base.arguments import Layout
from aiogpu.base.values import show
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.bodies import Array, KernelInfo, Source
from aiogpu.protocol.errors import NotFoundError
from aiogpu.protocol.messages import Define, Failed, Fault, Launch, Message
from aiogpu_service.dispatch.dependencies import CallNode, LastWriters
from aiogpu_service.dispatch.parts import WHOLE, Part, WriteLog
from aiogpu_service.dispatch.tenant import Tenant

R = TypeVar("R", bound="Record")

_DROPPED = "dropped some time after the last kernel of their source was deleted"
_CAUSES = "after a fault, the loss of a node, or a job that had to be stopped"

Backup = tuple[Message, Sequence[Attachment]]


class WorkerGeneration:
    """The lifetime of one worker process, and the records and variables that it holds."""

    def __init__(self, forget: Callable[["WorkerGeneration", str], None]) -> None:
        self.is_over = False
        self.forget = forget  # for a finalizer, which may run at any moment
        self.records: weakref.WeakValueDictionary[str, Record] = weakref.WeakValueDictionary()  # that it keeps
        self.variables: dict[str, Variables] = {}  # that it may have changed, by module
        self.graphs: weakref.WeakSet[GraphRecord] = weakref.WeakSet()

    def end(self, fault: Fault | None = None) -> None:
        """With the `fault` that has ended it, reports each resident that is lost."""
        self.is_over = True
        self.variables.clear()
        while self.graphs:
            graph = self.graphs.pop()
            if fault is not None and graph.on_loss is not None and graph.is_lost and graph.expiry > monotonic():
                graph.on_loss(graph, fault)


class Record:
    """The front's record of a kernel, data or graph that workers hold.

    They drop it when its id has been deleted and no call needs it.
    """

    __slots__ = (
        "__weakref__",
        "all_holders",
        "backup",
        "holders",
        "id",
        "log",
        "makers",
        "revisions",
        "since",
        "view_writes",
        "writers",
    )
    noun: str

    def __init__(self, identifier: str, elements: int = 1) -> None:
        self.id = identifier
        self.holders: tuple[WorkerGeneration, ...] = ()  # that have its current value
        self.all_holders: tuple[WorkerGeneration, ...] = ()  # those, and those whose copy is stale
        self.backup: Backup | None = None  # the message that recreates its current value in a worker
        self.since = 0  # the last call that changed it
        self.view_writes = 0  # answered writes that may have left `since` as it was
        self.revisions = 0  # calls that were accepted, and might change it
        self.makers = 0  # calls under way that will bring it to a worker
        self.writers = LastWriters(elements)
        self.log: WriteLog | None = None  # while calls on its views are unanswered

    def __del__(self) -> None:
        for generation in self.all_holders:
            generation.forget(generation, self.id)

    @property
    def is_lost(self) -> bool:
        if self.backup is not None or self.makers:
            return False
        return not self.holders or self.holders[-1].is_over  # With no backup, only one worker has it.

    def lost(self) -> DataLostError:
        return DataLostError(f"this {self.noun} was lost with its worker, {_CAUSES}")

    def replace(self, number: int, backup: Backup | None) -> None:
        """Notes that call `number` has changed it, and left the front with this copy of it."""
        if self.since < number:
            self.backup, self.since = backup, number
            if self.log is not None:
                self.log.add(number, WHOLE)

    def note_write(self, call: "Call") -> None:
        """Notes that a job has written it. Jobs on its views may be answered in any order."""
        number = call.request.call
        if self.log is None:
            return self.replace(number, None)
        if not self.is_changed_after(call):
            self.backup, self.since = None, max(self.since, number)
        self.view_writes += 1
        return self.log.add(number, call.parts_of(self))

    def is_changed_after(self, call: "Call") -> bool:
        """Whether a later call has changed what this one uses of it."""
        number: int = call.request.call
        if self.since <= number or self.log is None or number not in self.log.unanswered:
            return self.since > number
        return self.log.has_overtaken(number, call.parts_of(self))

    def arrive(self, generation: WorkerGeneration) -> None:
        self.holders = _ending_with(generation, self.holders)
        self.keep_in(generation)

    def keep_in(self, generation: WorkerGeneration) -> None:
        self.all_holders, generation.records[self.id] = _ending_with(generation, self.all_holders), self


def find(records: Mapping[Any, R], identifier: Any, noun: str) -> R:
    if (record := records.get(identifier)) is None:
        raise NotFoundError(f"there is no {noun} {show(identifier)}")
    if record.backup is None and record.is_lost:
        raise record.lost()
    return record


def _ending_with(
    generation: WorkerGeneration, generations: tuple[WorkerGeneration, ...]
) -> tuple[WorkerGeneration, ...]:
    return *(each for each in generations if each is not generation and not each.is_over), generation


class Variables:
    """The record of a source's `__device__` variables. It outlives their kernels, so that no loss is overlooked."""

    __slots__ = ("_generations", "_is_dropped", "_renewed", "kernels", "module", "name")

    def __init__(self, name: str, module: str) -> None:
        self.name = name  # of one of those kernels
        self.module = module
        self.kernels: weakref.WeakSet[KernelRecord] = weakref.WeakSet()
        self._is_dropped = False
        self._generations: set[WorkerGeneration] = set()  # in which they may have been written
        self._renewed = 0  # the last call that counted on values that were lost

    @property
    def are_lost(self) -> bool:
        return self._is_dropped or any(generation.is_over for generation in self._generations)

    def check(self, call: "Call") -> None:
        if self.are_lost or call.request.call <= self._renewed:
            fate = _DROPPED if self._is_dropped else f"lost with their worker, {_CAUSES}"
            raise DataLostError(
                f"the __device__ variables of {self.name} were {fate}; to go on from their first values, call "
                "compile(kernel, afresh=True), send the source to POST /v1/kernels?afresh=1, "
                "or give aiogpu run --afresh"
            )

    def on_reply(self, call: "Call", reply: Message, generation: WorkerGeneration) -> None:
        """Notes that the variables may have changed in this generation.

        Only an answered call counts: one that a fault cuts short leaves no trace in the next worker.
        """
        has_not_run = type(call.request) is Launch and call.request.graph.handler is None
        if not has_not_run and (type(reply) is not Failed or reply.may_have_run):
            self._generations.add(generation)
            generation.variables[self.module] = self

    def move(self, generation: WorkerGeneration, successor: WorkerGeneration) -> None:
        self._generations = self._generations - {generation} | {successor}
        successor.variables[self.module] = self

    def drop(self, generation: WorkerGeneration) -> None:
        """Marks the variables as lost, since that generation's worker is about to unload them."""
        self._generations.discard(generation)
        self._is_dropped = True
        del generation.variables[self.module]

    def renew(self, latest: int) -> None:
        if self.are_lost:
            self._generations, self._renewed = (
                {generation for generation in self._generations if not generation.is_over},
                latest,
            )
            self._is_dropped = False


class KernelRecord(Record):
    """The record of a compiled kernel. It keeps the source, so any worker can compile it again."""

    __slots__ = ("info", "parameters", "source_hash", "variables")
    noun = "kernel"

    def __init__(self, source: Source, info: KernelInfo, variables: Variables | None) -> None:
        super().__init__(info.id)
        self.variables = variables
        self.info = info
        self.parameters = info.parameters
        self.source_hash = hash(source.binary.code if source.binary else source.source)
        self.backup = Define(0, source, info), ()
        if variables is not None:
            variables.kernels.add(self)


class DataRecord(Record):
    """The record of a stored array."""

    __slots__ = ("layout",)
    noun = "data"

    def __init__(self, identifier: str, layout: Layout) -> None:
        super().__init__(identifier, math.prod(layout.shape))
        self.layout = layout


class GraphRecord(Record):
    """The record of a graph, which is either resident or kept for replays."""

    __slots__ = (
        "expiry",
        "has_buffers",
        "has_views",
        "model",
        "needs",
        "on_loss",
        "output_bytes",
        "outputs",
        "reads",
        "stored_bytes",
        "uses",
        "variables",
        "writes",
    )
    noun = "graph"

    def __init__(self, identifier: str) -> None:
        super().__init__(identifier)
        self.makers = 1
        self.expiry = 0.0  # until which it is resident; 0 if it is for replays
        self.has_buffers = self.has_views = False
        self.output_bytes = self.stored_bytes = 0
        self.variables: tuple[Variables, ...] = ()
        self.needs: tuple[Record, ...] = ()  # for a replay
        self.reads: tuple[Record, ...] = ()
        self.writes: tuple[Record, ...] = ()
        self.uses: Sequence[tuple[DataRecord, Array, bool]] = ()  # of data by its steps, with whether each writes
        self.outputs: Mapping[str, Layout] = {}
        self.model = ""  # its name under `/v2`
        self.on_loss: Callable[[GraphRecord, Fault], None] | None = None  # until it is deleted

    def arrive(self, generation: WorkerGeneration) -> None:
        super().arrive(generation)
        generation.graphs.add(self)


class Caller(Protocol):
    """The origin of a call, which gets its reply: a WebSocket, a REST call or the front itself."""

    @property
    def identity(self) -> Hashable:
        """The client, as the quarantine knows it when it counts faults."""

    def own(self, identifier: str) -> None:
        """Takes note of an id that one of this caller's calls has created."""

    def reply(self, call: "Call", reply: Message, attachments: Sequence[Attachment]) -> None: ...


class Slot(Protocol):
    """What can be asked of the worker slot that a call has gone to."""

    first_device: int
    tenant: str
    generation: WorkerGeneration
    in_flight: dict[int, "Call"]

    def cancel(self, call: "Call") -> None: ...

    def define(self, kernel: Record) -> None: ...


class Call:
    """A request, from when it is accepted until it is answered."""

    __slots__ = (
        "accepted",
        "attachments",
        "caller",
        "caller_number",
        "cost",
        "finish",
        "interruptions",
        "is_cancelled",
        "is_suspect",
        "losses",
        "makes",
        "needs",
        "node",
        "parts",
        "reads",
        "request",
        "slot",
        "tenant",
        "variables",
        "writes",
    )

    def __init__(
        self, tenant: Tenant, caller: Caller, request: Any, attachments: Sequence[Attachment], cost: int
    ) -> None:
        self.accepted = clock()
        self.tenant = tenant
        self.caller = caller
        self.request = request
        self.caller_number: int = request.call  # the caller's number for it; the request gets the supervisor's
        self.attachments = attachments
        self.cost = cost  # bytes, with its results
        self.needs: tuple[Record, ...] = ()  # that its worker must have
        self.reads: tuple[Record, ...] = ()  # those whose value it depends on
        self.writes: tuple[Record, ...] = ()
        self.node: CallNode | None = None  # if it writes any, or reads one that is yet to be written
        self.parts: dict[Record, list[Part]] | None = None  # of each data that it uses, if one of those is a view
        self.variables: tuple[Variables, ...] = ()  # of the kernels that it runs
        self.makes: Record | None = None  # what it brings to the worker
        self.finish: Callable[[Call, Any], Message] | None = None  # may put another reply in the place of the worker's
        self.slot: Slot | None = None  # once it has been routed
        self.interruptions = 0  # by faults
        self.losses: tuple[Sequence[Slot], ...] = ()  # for each node that was lost under it, the slots there
        self.is_suspect = self.is_cancelled = False

    @property
    def is_sent(self) -> bool:
        return self.slot is not None and self.request.call in self.slot.in_flight

    def parts_of(self, record: Record) -> Sequence[Part]:
        return WHOLE if self.parts is None else self.parts.get(record, WHOLE)

    def broken_dependency(self) -> DependencyError | None:
        """Returns an error if this call needs the output of one that has failed. A loss of data is reported first."""
        if self.node is None or self.node.dependency_error is None or any(record.is_lost for record in self.needs):
            return None
        return DependencyError(self.node.dependency_error)
