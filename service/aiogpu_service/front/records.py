"""What the front remembers, so that a new worker can take over."""

from collections.abc import Callable, Hashable, Sequence
from time import perf_counter as clock
from typing import Any, Protocol

from aiogpu import DependencyError
from aiogpu.arguments import Layout
from aiogpu.protocol.arrays import Attachment
from aiogpu.protocol.bodies import KernelInfo, Source
from aiogpu.protocol.messages import Define, Message

NOWHERE = -1

Reminder = tuple[Message, Sequence[Attachment]]


class Record:
    """A thing that lives in the worker. The worker drops it when its id has been deleted and no call needs it."""

    __slots__ = ("_forget", "epoch", "id", "makers", "reminder", "since", "spoilt", "stored")
    noun: str

    def __init__(self, identifier: str, forget: Callable[[str, int], None]) -> None:
        self.id = identifier
        self.epoch = NOWHERE  # of the worker that has it
        self.reminder: Reminder | None = None  # what would bring it to another worker, as it now is
        self.since = 0  # the last call that changed it
        self.makers = 0  # calls under way that will bring it to the worker
        self.stored = 0  # the last call that is to replace its whole value
        self.spoilt = range(0)  # the calls that were queued behind one that failed to write it
        self._forget = forget

    def __del__(self) -> None:
        self._forget(self.id, self.epoch)


class KernelRecord(Record):
    __slots__ = ("info", "parameters", "source_hash")
    noun = "kernel"

    def __init__(self, source: Source, info: KernelInfo, forget: Callable[[str, int], None]) -> None:
        super().__init__(info.id, forget)
        self.info = info
        self.parameters = info.parameters
        self.source_hash = hash(source.source)
        self.reminder = Define(0, source, info), ()


class DataRecord(Record):
    __slots__ = ("layout",)
    noun = "data"

    def __init__(self, identifier: str, layout: Layout, forget: Callable[[str, int], None]) -> None:
        super().__init__(identifier, forget)
        self.layout = layout


class GraphRecord(Record):
    __slots__ = ("expiry", "has_buffers", "needs", "output_bytes", "stored_bytes", "writes")
    noun = "graph"

    def __init__(self, identifier: str, forget: Callable[[str, int], None]) -> None:
        super().__init__(identifier, forget)
        self.makers = 1
        self.expiry = 0.0  # until which it is resident; 0 if it is for replays
        self.has_buffers = False
        self.output_bytes = self.stored_bytes = 0
        self.needs: tuple[Record, ...] = ()  # for a replay
        self.writes: tuple[Record, ...] = ()


class Caller(Protocol):
    @property
    def identity(self) -> Hashable:
        """Who is held to account for a fault."""

    def own(self, identifier: str) -> None:
        """One of its calls has made something."""

    def reply(self, call: "Call", reply: Message, attachments: Sequence[Attachment]) -> None: ...


class Call:
    """A request, from when it is accepted until it is answered."""

    __slots__ = (
        "accepted",
        "attachments",
        "caller",
        "cost",
        "finish",
        "interruptions",
        "is_cancelled",
        "is_suspect",
        "makes",
        "needs",
        "request",
        "ticket",
        "writes",
    )

    def __init__(self, caller: Caller, request: Any, attachments: Sequence[Attachment], cost: int) -> None:
        self.accepted = clock()
        self.caller = caller
        self.request = request
        self.ticket: int = request.call  # the caller's number for it; the request gets the supervisor's
        self.attachments = attachments
        self.cost = cost  # bytes, with its results
        self.needs: tuple[Record, ...] = ()
        self.writes: tuple[Record, ...] = ()
        self.makes: Record | None = None  # what it brings to the worker
        self.finish: Callable[[Call, Any], Message] | None = None  # may put another reply in the place of the worker's
        self.interruptions = 0
        self.is_suspect = self.is_cancelled = False

    def spoil(self, latest: int) -> None:
        """It has failed, and so must the calls up to `latest` that need what it would have written."""
        first = self.request.call + 1
        for record in self.writes:
            record.spoilt = range(min(first, record.spoilt.start) if record.spoilt.stop >= first else first, latest + 1)

    def broken_dependency(self) -> DependencyError | None:
        """For a call that has waited in the front. A worker sees to those that it has."""
        number = self.request.call
        for record in self.needs:
            if number in record.spoilt and not record.spoilt.start <= record.stored < number and record.reminder:
                self.spoil(record.spoilt.stop - 1)  # and no later ones, or a steady stream would fail for ever
                self.writes = ()
                return DependencyError(f"it needs {record.noun} from an earlier job that failed or was cancelled")
        return None
