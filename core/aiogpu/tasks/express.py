"""A short job that is awaited while nothing else is under way runs inside the `await`.

The two turns of the loop that it saves are much of such a job's time. The loop still gets a turn each millisecond,
and when that shows other jobs, the lane closes so that they can be batched.
"""

from collections.abc import Generator
from time import perf_counter as clock
from time import sleep
from typing import TYPE_CHECKING, Any

from aiogpu.arguments import Out
from aiogpu.job import Job
from aiogpu.kernels.library import Launcher
from aiogpu.memory.device_operands import DeviceArray, resample
from aiogpu.ordering import READ
from aiogpu.streams.flight import Flight
from aiogpu.streams.stream import Stream
from aiogpu.tasks.kernel import KernelTask

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher
    from aiogpu.streams.device import Device

_STREAK = 0.0005
_LONGEST = 3.5  # times `short_time`. To a longer job, the turns add less than a tenth.

_await = Job.__await__


class ExpressJob(Job):
    __slots__ = ()

    def __await__(self) -> Generator[Any, None, Any]:
        task = self._task
        task.dispatcher.express.run(task)
        return _await(self) if task.error is None or type(self) is ExpressJob else self.__await__()


class Express:
    __slots__ = ("_dispatcher", "_ledger", "_until")

    def __init__(self, dispatcher: "Dispatcher") -> None:
        self._dispatcher = dispatcher
        self._ledger = dispatcher.ledger
        self._until = 0.0

    def review(self) -> None:
        """At each turn."""
        self._until = 0.0
        if ready := len(self._ledger.ready):
            is_open = ready == 1 == len(self._ledger.live)
            self._dispatcher.new_job = ExpressJob if is_open else Job

    def run(self, task: Any) -> None:
        ledger, start = self._ledger, clock()
        if not self._until:
            self._until = start + _STREAK
        ready = ledger.ready
        if start > self._until or len(ledger.live) != 1 or len(ready) != 1 or ready[0] is not task or ledger.doomed:
            return
        if type(task) is not KernelTask or task.error is not None:
            return
        device = task.device or task.choose_device()
        launcher = task.plan.launchers[device.index]
        if launcher is None or not device.is_calm:
            return
        if launcher.cost.seconds >= device.short_time and not _is_nearly_short(task, launcher, device):
            return
        is_simple = task.unchecked is None and task.timeout is None and (task.operands is None or _is_at_hand(task))
        if is_simple and launcher.is_quiet and not launcher.cost.mirrored_runs:
            stream = next(device.computes.turns)
            if not stream.flights and self._send(task, launcher, stream, start):
                return
        self._dispatcher.hurry(linger=device.short_time)

    def _send(self, task: KernelTask, launcher: Launcher, stream: Stream, start: float) -> bool:
        scratch, queue, ticket = stream.scratch, stream.queue, stream.tickets + 1
        try:
            given = [*task.arguments] if task.operands is None else task.place_operands(stream, scratch.address)
            values = task.bind(given, launcher.pointers, stream, scratch.address)
            if values is not None:
                queue.launch(launcher.entries.plain, launcher.geometry, launcher.signature.pack(*values))
        except Exception:  # Nothing was sent. The usual way will meet the same error, and knows what to do.
            values = None
        if values is None:
            scratch.reset()
            return False
        stream.tickets = ticket
        task.flight = flight = Flight(stream, ticket, launcher.cost, True)
        stream.write_ticket(flight)

        # The device needs a few microseconds, so the rest of the bookkeeping is free.
        self._ledger.ready.pop()
        self._dispatcher.launches += 1
        task.started = True
        counter, limit = stream.counter, start + launcher.cost.seconds + stream.device.short_time
        while counter[0] < ticket:
            if clock() > limit:
                flight.sent, flight.expected, flight.reads_mapped = start, launcher.cost.seconds, scratch.used > 0
                flight.launches = flight.rows = 1
                flight.tasks.append(task)
                task.let_followers_go()
                stream.adopt(flight)
                return True
            if self._dispatcher.shares_the_gil:
                sleep(0)
        flight.elapsed = elapsed = clock() - start
        stream.busy_time += elapsed
        task.land()
        scratch.used = 0
        return True


def _is_nearly_short(task: KernelTask, launcher: Launcher, device: "Device") -> bool:
    """One that takes small arrays is not, since it should read them from a copy on the device."""
    has_arrays = task.operands is not None or any(type(each) in (bytes, Out) for each in task.arguments)
    return not has_arrays and launcher.cost.seconds < _LONGEST * device.short_time


def _is_at_hand(task: KernelTask) -> bool:
    """Whether each of its operands is a small array, or one that is on the device already."""
    for operand in task.operands or ():
        if operand.in_scratch:
            continue
        if type(operand) is not DeviceArray or operand.is_copied:
            return False
        if operand.mode != READ and operand.was_changed is not None:
            if resample(task, [operand]) or operand.was_changed():
                return False
            operand.unwatch()
    return len(task.arguments) == task.plan.count
