"""Short kernels that each depend on an earlier one, as one task. They cost little more than their launches, or less.

It is only a short cut: whatever is not plain, short and on the device already is submitted as a job of its own.
"""

from collections import deque
from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from aiogpu.errors import Error
from aiogpu.graphs.series import SHORTEST, STATE_BYTES, Launch, Series, series_of
from aiogpu.job import Job
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.library import Launcher
from aiogpu.kernels.signature import Parameter
from aiogpu.memory.data import Data
from aiogpu.ordering import READ
from aiogpu.streams.stream import Stream
from aiogpu.tasks.call import Call
from aiogpu.tasks.departure import Departure

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher
    from aiogpu.streams.device import Device

# Kernels, with their arguments and options. Steps may share the dict of options only if just their numbers differ.
Steps = Iterable[tuple[Any, list[Any], dict[str, Any]]]

_MOST_ANCESTORS = 64  # that are searched


class ChainTask(Call):
    __slots__ = ("jobs", "launchers", "rows", "series")

    launchers: list[Launcher]
    rows: list[list[Any]]  # the arguments for each
    series: Series | None

    def advance(self) -> None:
        assert self.device is not None
        if self.fetch(self.device) and not self.chain(self.device, True):
            self.stand_in(self.device.computes, self.board)

    def board(self, stream: Stream) -> None:
        departure, series = Departure(stream), self.series
        if not departure.accept(self):
            return
        arguments, state = self._pack(dict(zip(self.arguments, departure.resolve(self, 0), strict=True))), 0
        if series is None or not series.is_usable(stream.device):
            pairs = zip(self.launchers, arguments, strict=True)
            launches = [(launcher.entries.plain, launcher.geometry, packed) for launcher, packed in pairs]
        else:
            if series.geometry.cooperative:
                state = stream.scratch.mirror + stream.scratch.put(bytes(STATE_BYTES))
            launches = list(series.launches(self.launchers, arguments, state))
            departure.keeps.append(series)
        expected = sum([launcher.cost.seconds for launcher in self.launchers])
        self.flight = flight = departure.board(None, expected / 2, False)  # Their launches overlap with their runs.
        flight.tasks.append(self)
        self.started = True
        self.dispatcher.launches += len(launches)
        if state:
            stream.send(flight, stream.queue.zero, state, STATE_BYTES)
        stream.send(flight, _launch_all, stream, launches, depth=len(launches))
        stream.close(flight)
        if flight.error is None:
            self.let_followers_go()

    def _pack(self, addresses: dict[Data, int]) -> list[bytes]:
        packed = []
        for launcher, row in zip(self.launchers, self.rows, strict=True):
            for position in launcher.pointers:
                row[position] = addresses[row[position]]
            packed.append(launcher.signature.pack(*row))
        return packed

    def forget(self) -> None:
        self.launchers, self.rows, self.series = [], [], None

    def forget_cost(self) -> None:
        for launcher in self.launchers:
            launcher.cost.forget()


def _launch_all(stream: Stream, launches: list[Launch]) -> None:
    launch = stream.queue.launch
    for function, geometry, arguments in launches:
        launch(function, geometry, arguments)


def submit_chain(dispatcher: "Dispatcher", steps: Steps) -> tuple[Job, int] | None:
    """One job for as many of the first steps as form a chain, and their number. None unless that is two or more."""
    if dispatcher.open_loop is None or dispatcher.max_pending is not None:
        return None
    draft = _Draft()
    draft.extend(steps)
    device, modes, count = draft.device, draft.modes, len(draft.rows)
    if device is None or count < 2:
        return None
    job = Job()
    job._task = task = ChainTask(dispatcher, job, None, list(modes), list(modes.values()), device, "a chain of kernels")
    task.jobs, task.launchers, task.rows, task.operands = count, draft.launchers, draft.rows, []
    task.series = series_of(device, draft.kernels) if count >= SHORTEST else None
    if task.series is not None:
        task.series.note(device, count)
    for data, mode in modes.items():
        data._history.record(task, mode)
    dispatcher.ledger.enter(task)
    dispatcher.wake()
    return job, count


class _Draft:
    """A chain while it grows. A step joins if it is plain, depends on the chain, and makes it wait for nothing more."""

    ended = False

    def __init__(self) -> None:
        self.device: Device | None = None
        self.launchers: list[Launcher] = []
        self.rows: list[list[Any]] = []
        self.kernels: dict[Launcher, Kernel] = {}
        self.modes: dict[Data, int] = {}
        self._ancestors: set[Any] = set()  # tasks that its first step comes after
        self._unvisited: deque[Any] = deque()
        self._waits_longer = False

    def extend(self, steps: Steps) -> None:
        known: dict[int, tuple[Launcher, list[Parameter]]] = {}  # with its scalars, by the id of a step's options
        for work, values, options in steps:
            if is_new := (form := known.get(id(options))) is None:
                launcher = self._launcher(work, values, options)
                if launcher is None or len(values) != len(launcher.signature.parameters):
                    return
                form = known[id(options)] = launcher, [p for p in launcher.signature.parameters if not p.is_pointer]
            assert form is not None
            launcher, scalars = form
            row = [*values]
            for scalar in scalars:
                value = row[scalar.position]
                kind = type(value)
                is_usual = (
                    scalar.low <= value <= scalar.high
                    if kind is int
                    else kind is float and abs(value) <= scalar.float_limit
                )
                if not is_usual and not _convert(scalar, row):
                    return
            if is_new and not self._join(work, launcher, values):
                return
            self.launchers.append(launcher)
            self.rows.append(row)

    def _launcher(self, work: Any, values: list[Any], options: dict[str, Any]) -> Launcher | None:
        self.device = device = self.device or next((value._home for value in values if type(value) is Data), None)
        if device is None:
            return None
        recipes, others = device.dispatcher.recipes, dict(options)
        threads = others.pop("threads", None)
        try:
            recipe = recipes.get((work, threads, *others.items())) or recipes.find(work, threads, others)
        except (Error, TypeError):
            return None
        if not recipe.is_plain or recipe.plan is None or recipe.options.device not in (None, device):
            return None
        launcher = recipe.plan.launchers[device.index] if recipe.plan.plain_count >= 0 else None
        return launcher if launcher and launcher.is_quiet and launcher.cost.seconds < device.short_time else None

    def _join(self, work: Kernel, launcher: Launcher, values: list[Any]) -> bool:
        modes, depends, changes = self.modes, not self.rows, []
        if not depends and modes.keys().isdisjoint(each for each in values if type(each) is Data):
            return False  # before any search of its ancestors
        for position in launcher.pointers:
            data, parameter = values[position], launcher.signature.parameters[position]
            if type(data) is not Data or data.dtype is not parameter.array_dtype:
                return False
            mode = modes.get(data)
            if mode is not None and (mode != READ or parameter.writes):
                depends = True
            if mode is None or (mode == READ and parameter.writes):
                data._history.precede(self, parameter.mode)
                if self._waits_longer or data._home is not self.device or data._keeper is None:
                    return False
                changes.append((data, parameter.mode))
        if depends:
            self.kernels[launcher] = work
            for data, mode in changes:
                modes[data] = modes.get(data, 0) | mode
        return depends

    def follow(self, earlier: Any, needs_output: int) -> None:
        ancestors, unvisited = self._ancestors, self._unvisited
        if needs_output and any(not failure.is_seen for failure in earlier.failures or ()):
            self._waits_longer = True  # As a job of its own, it will fail alone.
        if earlier.ended:
            return
        if not self.rows:
            ancestors.add(earlier)
            unvisited.append(earlier)
        while earlier not in ancestors and unvisited and len(ancestors) < _MOST_ANCESTORS:
            fresh = {each for each in unvisited.popleft().producers or () if not each.ended} - ancestors
            ancestors |= fresh
            unvisited += fresh
        self._waits_longer |= earlier not in ancestors


def _convert(scalar: Parameter, row: list[Any]) -> bool:
    try:
        row[scalar.position] = scalar.convert(row[scalar.position])
    except Error:  # As a job of its own, it will fail alone.
        return False
    return True
