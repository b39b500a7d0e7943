"""Kernel jobs leave for a stream, alone or as the rows of a batch."""

from collections import deque
from collections.abc import Sequence
from itertools import islice, starmap
from typing import TYPE_CHECKING, Any

from aiogpu.backends.interface import Geometry
from aiogpu.kernels.library import Launcher
from aiogpu.kernels.plan import Plan
from aiogpu.memory.data import Data
from aiogpu.streams.flight import UNKNOWN, Flight
from aiogpu.streams.stream import Stream
from aiogpu.tasks.departure import Departure

if TYPE_CHECKING:
    from aiogpu.streams.device import Device
    from aiogpu.tasks.kernel import KernelTask

_LONGEST_RUN = 256
_FEW = 8
_ROWS_A_RUN = 16  # so many rows take about as long again as one
_BLOCKS_ACROSS_THE_BUS = 512  # With more, a copy of the rows is faster than a read of the host's by each block.


class Line:
    """Jobs that wait for a compute stream and could share a launch. None of them depends on another."""

    __slots__ = ("_device", "_is_alone", "_key", "_launcher", "_priority", "_shares", "tasks")

    def __init__(self, device: "Device", key: object, launcher: Launcher, first: "KernelTask", is_alone: bool) -> None:
        self.tasks: deque[KernelTask] = deque()
        self._device = device
        self._key = key
        self._launcher = launcher
        self._priority = first.priority
        self._is_alone = is_alone
        # Jobs that came before their kernel was measured take every stream, however soon it proves to be short.
        self._shares = len(device.computes.streams) if launcher.cost.seconds >= UNKNOWN else 1
        device.lines[key] = self
        device.computes.wait(self, first.priority, first.number)

    def preferred_stream(self) -> Stream | None:
        return self.tasks[0].preferred_stream()

    def take_more(self, plan: Plan, ready: deque[Any]) -> None:
        """Plain jobs of one plan tend to come in runs, and would each find their way here."""
        device, tasks = self._device, self.tasks
        before = len(tasks)
        for task in islice(ready, _LONGEST_RUN):
            if task.batch_key is not plan:
                break
            task.device = device
            task.line = self
            tasks.append(task)
        _pop(ready, len(tasks) - before)

    def board(self, stream: Stream) -> None:
        device, launcher, tasks, most = self._device, self._launcher, self.tasks, 1
        if launcher.cost.seconds < device.short_time and not self._is_alone:
            most = launcher.most_rows
            if self._shares > 1:
                most = min(most, -(-len(tasks) // self._shares))
                self._shares -= 1
        if most < _FEW or len(tasks) < _FEW or not self._launch_by_column(stream, most):
            launch(launcher, stream, tasks, self, most)
        if tasks:
            device.computes.wait(self, self._priority, tasks[0].number)
        else:
            del device.lines[self._key]

    def _launch_by_column(self, stream: Stream, most: int) -> bool:
        """Twice as fast as `launch`, if they are all plain and take only `Data` that is here."""
        tasks, device = list(islice(self.tasks, most)), self._device
        rows = [task.arguments for task in tasks if task.batch_key is not None and task.line is self]
        if len(rows) < len(tasks) or self._launcher.prints:
            return False
        columns: list[Sequence[Any]] = list(zip(*rows, strict=True))
        for position in self._launcher.pointers:
            column = [data._address for data in columns[position] if type(data) is Data and data._home is device]
            if len(column) < len(tasks):
                return False
            columns[position] = column
        _pop(self.tasks, len(tasks))
        depart(self._launcher, stream, tasks, list(zip(*columns, strict=True)) if columns else rows)
        return True


def _pop(queue: deque[Any], count: int) -> None:
    if count == len(queue):
        queue.clear()
    else:
        for _ in range(count):
            queue.popleft()


def launch(launcher: Launcher, stream: Stream, queue: deque["KernelTask"], line: Line | None, most: int) -> None:
    """Sends up to `most` tasks from the front of the queue.

    Small arrays travel in the stream's scratch. A kernel reads them across the bus, or else from a mirror.
    """
    device, scratch, cost, pointers = stream.device, stream.scratch, launcher.cost, launcher.pointers
    is_mirrored = cost.seconds >= device.short_time or cost.mirrored_runs > 0
    base, start = scratch.mirror if is_mirrored else scratch.address, scratch.used
    tasks: list[KernelTask] = []
    rows: list[list[Any]] = []
    departure = None
    while queue and most:
        task = queue.popleft()
        if task.line is not line:
            continue
        task.line = values = None
        if task.operands is None and task.producers is None:
            values = task.bind([*task.arguments], pointers, stream, base)
        if values is None:
            departure = departure or Departure(stream)
            try:
                if not departure.accept(task):
                    continue
                values = task.bind(departure.resolve(task, base)[: task.plan.count], pointers, stream, base)
            except Exception as error:
                device.dispatcher.reject(task, error)
                continue
        tasks.append(task)
        rows.append(values)  # type: ignore[arg-type]
        most = most - 1 if scratch.has_room else 0
    if tasks:
        depart(launcher, stream, tasks, rows, departure, range(start, scratch.used), is_mirrored)


def depart(
    launcher: Launcher,
    stream: Stream,
    tasks: list[Any],
    rows: list[Any],
    departure: Departure | None = None,
    stowed: range = range(0),
    is_mirrored: bool = False,
) -> None:
    device, scratch, cost, first = stream.device, stream.scratch, launcher.cost, tasks[0]
    expected = cost.seconds
    short = expected < device.short_time and first.timeout is None
    if len(rows) > 1:
        expected += expected * len(rows) / _ROWS_A_RUN
    if first.operands and first.is_open_ended:
        flight = (departure or stream).board(None, UNKNOWN, False)
        flight.open_ended = True
    else:
        flight = (departure or stream).board(cost, expected, short)
    if flight.expected >= UNKNOWN:  # A first launch can itself block, so the device's thread makes it.
        device.gpu.hazards.add(flight)
    stream.departing = tasks
    if stowed and is_mirrored:
        cost.mirrored_runs = max(cost.mirrored_runs - 1, 0)
        host, mirror = scratch.address + stowed.start, scratch.mirror + stowed.start
        stream.send(flight, stream.queue.copy, mirror, host, len(stowed))
        send_rows(flight, launcher, rows)
        stream.send(flight, stream.queue.copy, host, mirror, len(stowed))
    else:
        if stowed:
            flight.reads_mapped = True
        send_rows(flight, launcher, rows)
    stream.departing = ()
    if launcher.prints:
        stream.milestone(flight)
        flight.prints = True
        for task in tasks:
            task.operands, task.batch_key = task.operands or [], None
    if not flight.short:
        stream.close(flight)
    flight.rows += len(rows)
    flight.tasks += tasks
    device.dispatcher.launches += 1
    is_simple = short and flight.error is None
    for task in tasks:
        task.flight = flight
        task.started = True
        task.line = None
        if is_simple and task.operands is None and task.followers is None:
            task.chainable = True
        elif flight.error is None:
            task.let_followers_go()


def send_rows(flight: Flight, launcher: Launcher, rows: list[Any]) -> None:
    stream, signature, geometry = flight.stream, launcher.signature, launcher.geometry
    if len(rows) == 1:
        if launcher.blocks:
            stream.send(flight, stream.queue.launch, launcher.entries.plain, geometry, signature.pack(*rows[0]))
        return
    scratch, table = stream.scratch, b"".join(starmap(signature.pack_row, rows))
    offset = scratch.put(table)
    address = scratch.address + offset
    if launcher.blocks * len(rows) > _BLOCKS_ACROSS_THE_BUS:
        stream.send(flight, stream.queue.copy, scratch.mirror + offset, address, len(table))
        address = scratch.mirror + offset
    geometry = Geometry((*geometry.grid[:2], len(rows)), geometry.block, geometry.shared_mem)
    stream.send(flight, stream.queue.launch, launcher.entries.batched, geometry, address.to_bytes(8, "little"))
