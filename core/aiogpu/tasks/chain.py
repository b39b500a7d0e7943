"""Short kernels that each depend on an earlier one, as one task. They cost little more than their launches.

It is only a short cut: whatever is not plain, short and on the device already is submitted as a job of its own.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

from aiogpu.errors import Error
from aiogpu.job import Job
from aiogpu.kernels.library import Launcher
from aiogpu.memory.data import Data
from aiogpu.ordering import READ
from aiogpu.streams.stream import Stream
from aiogpu.tasks.call import Call
from aiogpu.tasks.departure import Departure

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher
    from aiogpu.streams.device import Device

Steps = Iterable[tuple[Any, list[Any], dict[str, Any]]]  # kernels, with their arguments and options


class _Link:
    __slots__ = ("launcher", "values")

    def __init__(self, launcher: Launcher, values: list[Any]) -> None:
        self.launcher = launcher
        self.values = values


class ChainTask(Call):
    __slots__ = ("jobs", "links")

    links: list[_Link]

    def advance(self) -> None:
        assert self.device is not None
        if self.fetch(self.device) and not self.chain(self.device, True):
            self.stand_in(self.device.computes, self.board)

    def board(self, stream: Stream) -> None:
        departure = Departure(stream)
        if not departure.accept(self):
            return
        addresses = dict(zip(self.arguments, departure.resolve(self, 0), strict=True))
        packed: dict[_Link, tuple[Any, ...]] = {}
        for link in set(self.links):
            launcher, values = link.launcher, [*link.values]
            for position in launcher.pointers:
                values[position] = addresses[values[position]]
            packed[link] = launcher.entries.plain, launcher.geometry, launcher.signature.pack(*values)
        launches = [packed[link] for link in self.links]
        expected = sum([link.launcher.cost.seconds for link in self.links])
        self.flight = flight = departure.board(None, expected / 2, False)  # Their launches overlap with their runs.
        flight.tasks.append(self)
        self.started = True
        self.dispatcher.launches += len(launches)
        stream.send(flight, _launch_all, stream, launches, depth=len(launches))
        stream.close(flight)
        if flight.error is None:
            self.let_followers_go()

    def forget(self) -> None:
        self.links = []

    def forget_cost(self) -> None:
        for link in self.links:
            link.launcher.cost.forget()


def _launch_all(stream: Stream, launches: list[tuple[Any, ...]]) -> None:
    launch = stream.queue.launch
    for function, geometry, arguments in launches:
        launch(function, geometry, arguments)


def submit_chain(dispatcher: "Dispatcher", steps: Steps) -> tuple[Job, int] | None:
    """One job for as many of the first steps as form a chain, and their number. None unless that is two or more."""
    if dispatcher.open_loop is None or dispatcher.max_pending is not None:
        return None
    links: list[_Link] = []
    known: dict[int, _Link] = {}  # by the id of their values, which only steps that are alike share
    modes: dict[Data, int] = {}
    device = launcher = last_work = last_options = None
    for work, values, options in steps:
        if (link := known.get(id(values))) is not None:
            links.append(link)
            continue
        device = device or next((value._home for value in values if type(value) is Data), None)
        if work is not last_work or options != last_options:
            launcher, last_work, last_options = device and _launcher(device, work, options), work, options
        if not launcher or device is None or not _joins(device, launcher, values, modes):
            break
        known[id(values)] = link = _Link(launcher, values)
        links.append(link)
    if len(links) < 2:
        return None
    job = Job()
    job._task = task = ChainTask(dispatcher, job, None, list(modes), list(modes.values()), device, "a chain of kernels")
    task.jobs, task.links, task.operands = len(links), links, []
    for data, mode in modes.items():
        data._history.record(task, mode)
    dispatcher.ledger.enter(task)
    dispatcher.wake()
    return job, len(links)


def _launcher(device: "Device", work: Any, options: dict[str, Any]) -> Launcher | None:
    others = {name: value for name, value in options.items() if name != "threads"}
    try:
        recipe = device.dispatcher.recipes.find(work, options.get("threads"), others)
    except (Error, TypeError):
        return None
    if not recipe.is_plain or recipe.plan is None or recipe.options.device not in (None, device):
        return None
    launcher = recipe.plan.launchers[device.index]
    return launcher if launcher and launcher.is_quiet and launcher.cost.seconds < device.short_time else None


def _joins(device: "Device", launcher: Launcher, values: list[Any], modes: dict[Data, int]) -> bool:
    """Adds to `modes` if the step is plain, depends on the chain, and would make it wait for nothing else."""
    parameters, depends, changes = launcher.signature.parameters, not modes, []
    if len(values) != len(parameters):
        return False
    for parameter in parameters:
        value = values[parameter.position]
        kind = type(value)
        if kind is Data:
            mode = modes.get(value)
            if value.dtype is not parameter.array_dtype:
                return False
            if mode is not None and (mode != READ or parameter.writes):
                depends = True
            if mode is None or (mode == READ and parameter.writes):
                history = value._history
                is_free = not modes or (history.is_idle if parameter.writes else history.writer.ended)
                if not is_free or value._home is not device or value._keeper is None:
                    return False
                changes.append((value, parameter.mode))
        elif not (
            parameter.low <= value <= parameter.high
            if kind is int
            else kind is float and abs(value) <= parameter.float_limit
        ):
            return False
    if depends:
        for data, mode in changes:
            modes[data] = modes.get(data, 0) | mode
    return depends
