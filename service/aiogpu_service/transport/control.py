"""The messages that only the front and its workers exchange, beside the clients' requests and their replies."""

from pathlib import Path

from aiogpu.protocol.messages import Define, Fault, Heard, Message, Reply, Request


class Serve(Message):
    """From the front: this worker takes calls now. It is to load these models, and retry any that fail."""

    models: list[str]
    unloaded: frozenset[str]  # whose calls it is to refuse, since one would load the model again


class Loaded(Message):
    """From a serving worker: the models that it can run now, and the other functions whose setup has run."""

    functions: list[str]
    footprint: list[int] | None  # None until it has tried each model once


class Warm(Message):
    """From the front: a worker that takes no calls yet is to load these functions, if there is room.

    A footprint is the bytes that loading takes: of the host's memory, and then of each GPU's.
    """

    functions: list[str]
    footprint: list[int]  # as another worker has measured it
    patience: float  # seconds to wait for room, since a process that has been killed frees its memory slowly
    must_try: bool = False  # whether to go on after that wait, even with too little room


class Warmed(Message):
    """The answer to `Warm`. `error` says what did not load, and why."""

    footprint: list[int]
    error: str | None = None
    lacks_memory: bool = False


class Unused(Message):
    """From a worker: a request to drop the variables of a source that has no kernel left."""

    module: str


class Unload(Message):
    """From the front: permission to drop the variables that `Unused` named."""

    module: str


class Overran(Message):
    """From a worker: it has work that only the end of its process can stop."""


class Drain(Message):
    """From the front: a handover begins. The worker starts nothing more, and finishes what it can."""


class Drained(Message):
    """From a worker: it has answered all that it will. It says so again if `Save` finds that this was not true."""


class Save(Message):
    """From the front: the worker is to write these data and graphs, and all its variables, to a snapshot."""

    snapshot: str
    ids: list[str]


class Saved(Message):
    """From a worker: the snapshot is complete. Calls that are unanswered and not `suspects` have had no effect."""

    stopped: list[int]  # calls that were answered with a timeout, and whose work still runs
    suspects: list[int]  # calls that have run in part


class Restore(Message):
    """From the front, to the next worker on the same machine."""

    snapshot: str


class Restored(Message):
    """From that worker: the data, graphs and sources' variables that it now has."""

    ids: list[str]
    modules: list[str]


def snapshot_path(folder: str, snapshot: str) -> Path:
    """Returns a snapshot's path, given the temporary folder that all the workers of one front or actor share."""
    return Path(folder, f"snapshot-{snapshot}")


ToWorker = Request | Define | Heard | Serve | Warm | Unload | Drain | Save | Restore
FromWorker = Reply | Fault | Loaded | Warmed | Unused | Overran | Drained | Saved | Restored
