"""One stream of a device: the flights in it, and the counter that says which of them have ended."""

import enum
from collections import deque
from collections.abc import Callable, Sequence
from time import perf_counter as clock
from typing import TYPE_CHECKING, Any

from aiogpu.backends.interface import Queue
from aiogpu.errors import ArgumentError
from aiogpu.memory.scratch import Scratch
from aiogpu.streams.flight import NOT_YET, UNKNOWN, Cost, Flight, Milestone
from aiogpu.workers import Workers, deliverable

if TYPE_CHECKING:
    from aiogpu.streams.device import Device
    from aiogpu.tasks.task import Task

_MAX_DEPTH = 128  # driver calls in flight; near 1,000 the next one would block
_LAUNCHES_A_FLIGHT = 32
_PATIENCE = 0.02
_COPY_TIME = 5e-6  # what a device copy of small arrays adds to a launch


class StreamState(enum.StrEnum):
    READY = "READY"
    WAIT_KERNEL = "WAIT_KERNEL"
    WAIT_COPY = "WAIT_COPY"


class Stream:
    """`state`, `elapsed`, `done` and `synchronize` are public."""

    READY, WAIT_KERNEL, WAIT_COPY = StreamState

    queue: Queue  # These three are there once the device is open.
    scratch: Scratch
    counter_address: int

    def __init__(self, device: "Device", name: str) -> None:
        self.device = device
        self.name = name
        self.counter: Sequence[int] = (0,)
        self.flights: deque[Flight] = deque()
        self.boarding: Flight | None = None  # the last flight, while short launches may still join it
        self.load = 0.0  # the seconds that its flights are expected to take
        self.depth = 0
        self.seen_busy = 0.0  # when the poller last found the first flight unfinished
        self.last_landing = 0.0
        self.stalls_at = _PATIENCE  # the age at which the first flight may be stuck
        self.worker = Workers(name)  # for calls that may block, such as a function's
        self.departing: Sequence[Task] = ()  # whose launch is being sent
        self.launches_a_flight = _LAUNCHES_A_FLIGHT  # short launches that may share one ticket
        self.on_new_flight: Callable[[Flight], None] | None = None  # may send work ahead of the flight's own
        self.tickets = 0
        self.bytes_in = self.bytes_out = 0  # of the small arrays of jobs
        self.busy_time = 0.0
        self._earliest_start = 0.0

    def __repr__(self) -> str:
        return f"<Stream {self.name}>"

    def __cuda_stream__(self) -> tuple[int, int]:
        self.device.open_now()
        if self.queue.handle is None:
            raise ArgumentError(f"{self.name} is not a CUDA stream")
        return 0, self.queue.handle

    @property
    def state(self) -> StreamState:
        for flight in self.flights:
            if not flight.has_ended:
                return StreamState.WAIT_COPY if flight.is_copy else StreamState.WAIT_KERNEL
        return StreamState.READY

    @property
    def elapsed(self) -> float:
        """The seconds that it has been busy in all."""
        return self.busy_time + (max(self.age(clock()), 0) if self.flights else 0)

    def done(self) -> bool:
        """Whether the jobs and copies that were sent to it have ended. It never blocks."""
        return not self.flights or self.flights[-1].has_ended

    async def synchronize(self) -> None:
        """Waits for all that is in the stream, whoever put it there."""
        self.device.dispatcher.admit()
        await self.device.synchronize_streams([self])

    def age(self, now: float) -> float:
        """How long the first flight has run, at least."""
        return now - max(self.flights[0].begun, self.last_landing)

    def has_room(self, load: float) -> bool:
        return self.load < load and self.depth < _MAX_DEPTH and self.scratch.has_room

    def time_until(self, flight: Flight) -> float:
        """The seconds that are expected to pass before it ends."""
        seconds = self.load
        for later in reversed(self.flights):
            if later is flight:
                break
            seconds -= later.expected
        return seconds

    def has_milestone(self, flight: Flight) -> bool:
        """Asks for one, and says whether it is made, so that the thread of another device can use it."""
        return self.milestone(flight).is_made

    def board(self, cost: Cost | None, expected: float, short: bool) -> Flight:
        """The flight for one more launch. The poller signals a short one; any other is for the caller to `signal`."""
        flight = self.boarding
        if flight is not None and short and flight.launches < self.launches_a_flight:
            if flight.cost is not cost:
                flight.cost = None
        else:
            if not self.flights:
                self.device.dispatcher.poller.streams.append(self)
            elif not short:
                self.milestone(self.flights[-1])  # Whatever joins those later must not wait for this too.
            elif flight is not None:
                self.signal(flight)
            self.tickets += 1
            flight = Flight(self, self.tickets, cost, short)
            self.flights.append(flight)
            if self.on_new_flight is not None:
                self.on_new_flight(flight)
            if short:
                self.boarding = flight
        flight.launches += 1
        flight.expected += expected
        self.load += expected
        return flight

    def adopt(self, flight: Flight) -> None:
        """Takes a flight that was sent to it, idle, without boarding."""
        self.device.dispatcher.poller.streams.append(self)
        self.flights.append(flight)
        self.load = flight.expected

    def expect(self, flight: Flight, expected: float) -> None:
        self.load += expected - flight.expected
        flight.expected = expected

    def send(self, flight: Flight, function: Callable[..., object], *args: Any, depth: int = 1) -> None:
        """Has the driver called for a flight, which takes the blame if that fails."""
        flight.depth += depth
        self.depth += depth
        self.device.call(self.attempt, flight, function, args)

    def attempt(self, flight: Flight, function: Callable[..., object], args: tuple[Any, ...]) -> Any:
        if flight.sent == NOT_YET:
            flight.sent = clock()
        try:
            return function(*args)
        except BaseException as error:
            flight.error = flight.error or deliverable(error)
            return None

    def signal(self, flight: Flight) -> None:
        """Ends a flight with the write of its ticket."""
        self.boarding = None
        self.device.call(self.write_ticket, flight)

    def close(self, flight: Flight) -> None:
        """As `signal`, for kernels that are not short. Beside a long one, any call to the driver may block."""
        self.signal(flight)
        if flight.expected > self.device.horizon:
            self.device.gpu.hazards.add(flight)

    def write_ticket(self, flight: Flight) -> None:
        try:
            self.queue.signal(self.counter_address, flight.ticket)
        except Exception as error:  # Without its counter the stream is of no more use.
            self.device.note_fault(error)
        if flight.begun == NOT_YET:
            flight.begun = clock()
        flight.signalled = True

    def milestone(self, flight: Flight) -> Milestone:
        """A point that is past `flight`, and past nothing long that came later."""
        if flight.milestone is None:
            if self.boarding is not None:
                self.signal(self.boarding)
            milestone = Milestone()
            self.send(self.flights[-1], milestone.record, self.queue)
            for earlier in reversed(self.flights):
                if earlier.milestone is not None:
                    break
                earlier.milestone = milestone
        assert flight.milestone is not None
        return flight.milestone

    def distrust(self) -> None:
        """The first flight has outrun its estimate, so nothing in the stream counts as short any more."""
        if self.boarding is not None:
            self.signal(self.boarding)
        self.expect(self.flights[0], UNKNOWN)
        for flight in self.flights:
            flight.short = False

    def land(self, now: float) -> None:
        """Takes off the first flight, which has ended."""
        flight = self.flights.popleft()
        seen_busy, last_landing = self.seen_busy, self.last_landing
        at_least = seen_busy - max(flight.begun, last_landing)
        flight.elapsed = max(now - max(flight.sent, last_landing), 0.0)
        if flight.rows and flight.error is None:
            self._measure(flight, max(at_least, 0.0), now - max(flight.sent, self._earliest_start))
        self.busy_time += flight.elapsed
        self._earliest_start, self.last_landing = seen_busy, now
        self.load = self.load - flight.expected if self.flights else 0.0
        self.depth -= flight.depth
        self.stalls_at = _PATIENCE
        self.device.gpu.hazards.discard(flight)

        tasks, flight.tasks = flight.tasks, []
        if traces := self.device.dispatcher.traces:
            for trace in traces:
                trace.record(flight, tasks, now)
        if flight.error is not None:
            for task in tasks:
                self.device.dispatcher.ledger.fail(task, flight.error)
        if flight.callbacks is not None:
            flight.call_back()
        self.device.dispatcher.ledger.land(tasks)
        flight.keeps = None
        if not self.flights:
            self.scratch.reset()

    def _measure(self, flight: Flight, at_least: float, at_most: float) -> None:
        short_time = self.device.short_time
        if flight.cost is not None:
            flight.cost.observe(at_least / flight.rows, at_most / flight.launches)
            if flight.reads_mapped and at_least > short_time * flight.launches:
                # It may be rereading its arrays across the bus. Copy them, until that has cost as much as this did.
                flight.cost.mirrored_runs = int(at_least / _COPY_TIME)
        elif at_least > self.device.horizon:  # One of several kernels was slow, so each must be measured alone.
            for task in flight.tasks:
                task.forget_cost()
