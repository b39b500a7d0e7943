"""Calls to a device's driver: which thread may make one, so that the loop never waits for the driver's lock."""

import operator
from collections.abc import Callable
from typing import Any, Protocol, TypeVar

from aiogpu.backends.interface import Backend
from aiogpu.base import capture_gate
from aiogpu.base.errors import DeviceFaultError
from aiogpu.base.workers import Workers
from aiogpu.device.shared import Shared

T = TypeVar("T")


class Hazard:
    """A call that may hold the driver's lock for long, or, as a `Submission`, work that such a call would wait for."""

    __slots__ = ()
    signalled = False  # whether all its driver calls have been made
    open_ended = False  # whether it may be waiting for the host

    @property
    def is_running(self) -> bool:
        """Whether it is work on the device that has yet to end."""
        return False

    @property
    def may_block_driver(self) -> bool:
        """Whether it may hold the driver's lock now, or keep another thread's load from ever releasing it."""
        return True


class Gpu:
    """The state of the driver's one lock, shared by all devices of the process that name the same GPU.

    A module load waits for every running kernel while it holds that lock, and any thread may start one.
    """

    def __init__(self) -> None:
        self.hazards: set[Hazard] = set()
        self.stalls = 0  # how often work has been found overdue, perhaps behind a resident in a hardware queue
        self.loading: set[object] = set()  # kernels on their way to being loaded

    def long_submissions(self) -> list[Hazard]:
        return [each for each in list(self.hazards) if each.is_running]

    def long_kernels(self) -> list[Hazard]:
        """The long submissions whose driver calls have all been made, unlike those of a function that is running."""
        return [each for each in self.long_submissions() if each.signalled]

    def needs_gaps(self) -> bool:
        """Whether one of our calls may be waiting for every kernel to end."""
        return any(not each.signalled for each in list(self.hazards))

    def only_runs_kernels(self) -> bool:
        """Whether the hazards are merely long kernels, and no function of the user's may load or free beside them."""
        return not capture_gate.has_calls() and not any(each.may_block_driver for each in list(self.hazards))

    def may_wait_for_host(self) -> bool:
        """Whether a kernel that may wait for the host can start now.

        Such a kernel would block pending module loads, so it starts only if there are none, or another already blocks
        them.
        """
        return not self.loading or any(submission.open_ended for submission in self.long_submissions())


_gpus: dict[tuple[str, int], Gpu] = {}


class Persistent(Protocol):
    """A kernel that stays on a device: a resident's `PersistentLaunch`."""

    is_urgent: bool

    @property
    def is_gone(self) -> bool: ...

    @property
    def has_ended(self) -> bool: ...

    def watch_iteration(self) -> Callable[[], bool]: ...

    def fresh_error(self) -> Exception: ...

    def end(self, error: Exception) -> None: ...

    def close(self) -> None: ...


class DeviceDriver:
    """The base of `Device`, and all that its streams, memory and modules know of it: how to call its driver."""

    def __init__(self, shared: Shared, index: int, backend: Backend) -> None:
        self.shared, self.task_graph, self.reactor = shared, shared.task_graph, shared.reactor
        self.index = index
        self.backend = backend
        self.short_time = backend.short_time
        self.horizon = 10 * backend.short_time  # the most that a job waits behind unrelated jobs in a stream
        self.gpu = _gpus.setdefault((backend.kind, backend.ordinal), Gpu())
        self.persistent_launches: set[Persistent] = set()
        self.is_open = False
        # Whether urgent calls, graph builds and frees of idle memory avoid long kernels too, as loads always do.
        self.avoids_long_kernels = False
        self._thread = Workers(f"device {index}")

    async def open(self) -> None:
        if not self.is_open:
            await self.offload(self.open_now)

    def open_now(self) -> None:
        """Opens the device unless it is open. It blocks."""
        raise NotImplementedError

    @property
    def driver_is_free(self) -> bool:
        """Whether the loop may call the driver itself: no call can block for long, or overtake an earlier one."""
        return not self.gpu.hazards and not self._thread.backlog

    @property
    def may_call_urgently(self) -> bool:
        """Whether the loop may call the driver for urgent work. Beside a long kernel, a module load could block it."""
        return not self.gpu.hazards or (not self.avoids_long_kernels and self.gpu.only_runs_kernels())

    def call(self, function: Callable[..., object], *args: Any) -> None:
        """Calls the driver in order, now or on the device's thread. `function` raises nothing."""
        if self.gpu.hazards or self._thread.backlog:
            self._thread.post(self._call_and_wake, function, args)
        else:
            function(*args)

    def call_urgently(self, function: Callable[..., object], *args: Any) -> None:
        """As `call`, but on the loop wherever `may_call_urgently`: a thread would take longer than an urgent job."""
        if self._thread.backlog or not self.may_call_urgently:
            self._thread.post(self._call_and_wake, function, args)
        else:
            function(*args)

    def after_calls(self, function: Callable[..., object], *args: Any) -> None:
        """Runs a function that does not call the driver, after the driver calls made so far."""
        (self._thread.post if self._thread.backlog else operator.call)(function, *args)

    def _call_and_wake(self, function: Callable[..., object], args: tuple[Any, ...]) -> None:
        self.attempt(function, *args)
        if len(self._thread.backlog) == 1 or self.reactor.fault is not None:
            self.reactor.wake_from_thread()

    async def offload(self, function: Callable[..., T], *args: Any) -> T:
        """Runs a slow driver call on a helper thread. Meanwhile the loop does not call the driver itself."""
        return await self.offload_to(self.reactor.helpers, function, *args)

    async def offload_to(self, workers: Workers, function: Callable[..., T], *args: Any) -> T:
        self.gpu.hazards.add(hazard := Hazard())
        try:
            return await workers.run(function, *args)
        finally:
            self.gpu.hazards.discard(hazard)

    async def wait_until_idle(self) -> None:
        """Waits for a moment at which a load or an unpin would not shut other jobs out of the driver for long.

        That is when the long kernels and iterations of this moment have ended, and no kernel is waiting for the host.
        """
        if self.backend.stalls:
            earlier = set(self.gpu.long_kernels())
            iterations = [each.watch_iteration() for each in self.persistent_launches]

            def is_idle() -> bool:
                is_held = any(each in earlier or each.open_ended for each in self.gpu.long_submissions())
                return not is_held and all(has_ended() for has_ended in iterations)

            await self.reactor.until(is_idle, eager=False)

    def ask_for_fault(self) -> None:
        if self.is_open and not self._thread.backlog:
            self.call(self.look_for_fault)

    def look_for_fault(self) -> None:
        self.attempt(self.backend.check)

    def attempt(self, function: Callable[..., object], *args: Any) -> None:
        """Makes a driver call whose error would reach no waiter, and records any error as a device fault."""
        try:
            function(*args)
        except Exception as error:
            self.note_fault(error)

    def note_fault(self, error: Exception) -> None:
        """Records an error after which the streams' counters may never move. The loop then ends every await."""
        self.reactor.fault = error if isinstance(error, DeviceFaultError) else DeviceFaultError.caused_by(str(error))
