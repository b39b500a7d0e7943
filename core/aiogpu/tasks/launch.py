"""Kernel jobs leave for a stream, alone or as the rows of a batch."""

from collections import deque
from itertools import starmap
from typing import TYPE_CHECKING, Any

from aiogpu.backends.interface import Geometry
from aiogpu.kernels.library import Launcher
from aiogpu.memory.data import Data
from aiogpu.memory.operands import Operand
from aiogpu.ordering import READ
from aiogpu.streams.flight import UNKNOWN, Flight
from aiogpu.streams.stream import Stream
from aiogpu.tasks.departure import Departure

if TYPE_CHECKING:
    from aiogpu.streams.device import Device
    from aiogpu.tasks.kernel import KernelTask

_SMALLEST_SHARE = 64  # A shorter line is not worth splitting over streams.
_ROWS_A_RUN = 16  # so many rows take about as long again as one
_BLOCKS_ACROSS_THE_BUS = 512  # With more, a copy of the rows is faster than a read of the host's by each block.


class Line:
    """Jobs that wait for a compute stream and could share a launch. None of them depends on another."""

    __slots__ = ("_device", "_is_alone", "_key", "_launcher", "_priority", "tasks")

    def __init__(self, device: "Device", key: object, launcher: Launcher, first: "KernelTask", is_alone: bool) -> None:
        self.tasks: deque[KernelTask] = deque()
        self._device = device
        self._key = key
        self._launcher = launcher
        self._priority = first.priority
        self._is_alone = is_alone
        device.lines[key] = self
        device.computes.wait(self, first.priority, first.number)

    def preferred_stream(self) -> Stream | None:
        return self.tasks[0].preferred_stream()

    def board(self, stream: Stream) -> None:
        device, launcher, tasks, most = self._device, self._launcher, self.tasks, 1
        if launcher.cost.seconds < device.short_time and not self._is_alone:
            most = min(launcher.most_rows, max(len(tasks) // len(device.compute_streams), _SMALLEST_SHARE))
        launch(launcher, stream, tasks, self, most)
        if tasks:
            device.computes.wait(self, self._priority, tasks[0].number)
        else:
            del device.lines[self._key]


class Cargo(Departure):
    """Small arrays travel in the stream's scratch. A kernel reads them across the bus, or else from a mirror."""

    __slots__ = ("base", "is_mirrored", "open_ended", "start", "written_from")

    def __init__(self, stream: Stream, launcher: Launcher) -> None:
        super().__init__(stream)
        cost, scratch = launcher.cost, stream.scratch
        self.is_mirrored = cost.seconds >= self.device.short_time or cost.mirrored_runs > 0
        self.base = scratch.mirror if self.is_mirrored else scratch.address
        self.start = scratch.used
        self.written_from: int | None = None
        self.open_ended = False

    def load(self, task: "KernelTask") -> list[Any] | None:
        """The values of its parameters."""
        if not self.accept(task):
            return None
        for operand in task.operands or ():
            if operand.in_scratch:
                operand.offset = offset = self.stream.scratch.put(operand.contents())
                operand.address = self.base + offset
                if self.written_from is None and operand.mode != READ:
                    self.written_from = offset
            elif operand.block is not None:
                operand.address = operand.block.address
            elif operand.pages is not None:
                self.open_ended = True
        values = task.arguments.copy()
        for position, argument in enumerate(values):
            if type(argument) is Data:
                values[position] = self.block_of(argument, task.modes[position]).address
            elif isinstance(argument, Operand):
                values[position] = (argument if argument.twin is None else argument.root()).address
        del values[task.plan.count :]
        return values

    def send(self, flight: Flight, launcher: Launcher, rows: list[Any]) -> None:
        stream, scratch, stop = self.stream, self.stream.scratch, self.stream.scratch.used
        if stop == self.start or not self.is_mirrored:
            flight.reads_mapped = flight.reads_mapped or stop > self.start
            return send_rows(flight, launcher, rows)
        launcher.cost.mirrored_runs = max(launcher.cost.mirrored_runs - 1, 0)
        start = self.start
        stream.send(flight, stream.queue.copy, scratch.mirror + start, scratch.address + start, stop - start)
        send_rows(flight, launcher, rows)
        if self.written_from is not None and (start := self.written_from) < stop:
            stream.send(flight, stream.queue.copy, scratch.address + start, scratch.mirror + start, stop - start)
        return None


def launch(launcher: Launcher, stream: Stream, queue: deque["KernelTask"], line: Line | None, most: int) -> None:
    """Sends up to `most` tasks from the front of the queue."""
    device, pointers = stream.device, launcher.pointers
    tasks: list[KernelTask] = []
    rows: list[Any] = []
    cargo = None
    while queue and most:
        task = queue.popleft()
        if task.line is not line:
            continue
        task.line = None
        values: list[Any] | None = None
        if task.operands is None and task.producers is None:
            values = task.arguments.copy()
            for position in pointers:
                data = values[position]
                if data._home is not device:
                    values = None
                    break
                values[position] = data._address
        if values is None:
            cargo = cargo or Cargo(stream, launcher)
            try:
                values = cargo.load(task)
            except Exception as error:
                device.dispatcher.reject(task, error)
            if not stream.scratch.has_room:
                most = 1
            if values is None:
                continue
        tasks.append(task)
        rows.append(values)
        most -= 1
    if tasks:
        depart(launcher, stream, tasks, rows, cargo)


def depart(launcher: Launcher, stream: Stream, tasks: list[Any], rows: list[Any], cargo: Cargo | None) -> None:
    device, cost = stream.device, launcher.cost
    expected = cost.seconds
    short = expected < device.short_time and tasks[0].timeout is None
    if len(rows) > 1:
        expected += expected * len(rows) / _ROWS_A_RUN
    if cargo is None:
        flight = stream.board(cost, expected, short)
    elif cargo.open_ended:
        flight = cargo.board(None, UNKNOWN, False)
        flight.open_ended = True
    else:
        flight = cargo.board(cost, expected, short)
    if flight.expected >= UNKNOWN:  # A first launch can itself block, so the device's thread makes it.
        device.gpu.hazards.add(flight)
    if cargo is None:
        send_rows(flight, launcher, rows)
    else:
        cargo.send(flight, launcher, rows)
    if launcher.prints:
        stream.milestone(flight)
    if not flight.short:
        stream.signal(flight)
        if flight.expected > device.horizon:
            device.gpu.hazards.add(flight)
    flight.rows += len(rows)
    flight.tasks += tasks
    device.dispatcher.launches += 1
    for task in tasks:
        task.flight = flight
        task.started = True
        if launcher.prints and task.operands is None:
            task.operands = []
        if task.operands is None and task.followers is None and short:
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
