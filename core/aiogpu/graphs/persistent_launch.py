"""The lifecycle of a resident on a device: its launches, its lease and its end. Any thread may call this module.

A module load or a free waits for every kernel in the process, so each launch exits when its lease expires.
"""

import contextlib
import threading
from collections.abc import Callable, Iterator, Sequence
from time import monotonic
from time import perf_counter as clock
from typing import Any

from numpy.typing import NDArray

from aiogpu.backends.interface import Queue
from aiogpu.base.errors import ClosedError, DeviceFaultError, Error
from aiogpu.base.workers import notify
from aiogpu.device.device import Device
from aiogpu.graphs.signals import BEGUN, COPIED, DEVICE_READY, DONE, HOST_READY, LEASE, LEAVE, LEFT, TEAR_DOWN
from aiogpu.spec.resident_options import DEFAULT_LEASE, ResidentOptions

_FOR_EVER = 2**63
_SHORTEST_SLEEP = 0.0005
_IDLE_AFTER = 1.0  # seconds with no iteration, after which an urgent resident leaves the device


class PersistentLaunch:
    """The successive launches of one resident on its own stream, controlled through the words of `signals`."""

    def __init__(
        self,
        device: Device,
        queue: Queue,
        words: NDArray[Any],
        options: ResidentOptions,
        start: Callable[[Queue], None],
        keeps: object,
    ) -> None:
        self.device, lease = device, options.lease
        self.is_urgent = options.priority > 0
        self._call = device.call_urgently if self.is_urgent else device.call
        self.words = words.data
        self.address: int = words.ctypes.data
        self.launches = self.sent = 0  # launches requested, and launches passed to the driver
        self.error: Exception = ClosedError("the resident has been torn down")
        self._queue = queue
        self._start = start
        self._keeps: list[object] = [keeps]
        self._lease = _FOR_EVER if lease is None else min(int(lease * 1e9), _FOR_EVER)
        self._launches_ahead = int(lease is None)  # launches kept in the stream even while the resident is idle
        self._copies = 0
        self.is_paused = self._is_broken = self._is_closed = False
        self._lock = threading.RLock()
        self._ended = threading.Event()
        self._lease_thread: threading.Thread | None = None
        self.words[LEASE] = self._lease
        device.persistent_launches.add(self)

    @property
    def is_gone(self) -> bool:
        """Whether every requested launch and copy has finished, or a device error has stopped them."""
        return self._is_broken or (self.words[LEFT] >= self.launches and self.words[COPIED] >= self._copies)

    @property
    def has_ended(self) -> bool:
        return bool(self.words[TEAR_DOWN]) and self.is_gone

    @property
    def is_off_device(self) -> bool:
        """Whether no launch is running. One may be waiting for room on the device."""
        return self.words[BEGUN] <= self.words[LEFT]

    @property
    def is_still(self) -> bool:
        """Whether the resident is between two iterations, and only the host can start the next."""
        return self.is_off_device or (self._launches_ahead < 2 and self.words[DONE] >= self.words[HOST_READY])

    def watch_iteration(self) -> Callable[[], bool]:
        """Returns a predicate that is true once the iteration that is running now, if any, has ended."""
        words = self.words
        awaited = min(words[HOST_READY] + words[DEVICE_READY], words[DONE] + 1)
        return lambda: words[DONE] >= awaited or self.is_off_device or self._is_broken

    def pause(self, error: Exception) -> None:
        """Makes the kernel exit after the current iteration, and prevents further launches. The memory is kept."""
        with self._lock:
            self.words[LEAVE] = self.launches
            if not self.words[TEAR_DOWN]:
                self.is_paused, self.error = True, error

    def start(self, *, stays: bool) -> None:
        """Makes the first launch, which can block. With `stays`, also calls `keep_running`."""
        with self._lock:
            if self.words[TEAR_DOWN]:  # The loop may have closed its queue already.
                return
            self.launches = 1
        self._launch_now(1)
        if stays:
            self.keep_running()
        elif self._lease > DEFAULT_LEASE * 1e9 or self.is_urgent:
            self._start_lease_thread()

    def keep_running(self) -> None:
        """Renews the lease from now on. The next launch always waits in the stream, so that there is no gap."""
        self._launches_ahead = 2
        self._start_lease_thread()
        self.launch(up_to=2)

    def launch(self, up_to: int = 1) -> None:
        """Requests launches until `up_to` are running or queued. Does nothing after a pause or a tear-down."""
        with self._lock:
            while self.launches - self.words[LEFT] < up_to and not self.words[TEAR_DOWN] and not self.is_paused:
                self.launches += 1
                self._call(self._launch_now, self.launches)

    def _launch_now(self, number: int) -> None:
        with self._attempt():
            self._start(self._queue)
            self._queue.signal(self.address + 8 * LEFT, number)
        self.sent = number

    async def copy(self, copies: Sequence[tuple[int, int, int]], keep: object) -> None:
        """Runs copies between two iterations: the kernel exits, and its next launch is queued behind them."""
        with self._lock:
            if self._is_closed or self._ended.is_set():
                raise self.fresh_error()
            self._keeps[1:] = [*self._keeps[1:], keep] if self.words[COPIED] < self._copies else [keep]
            self.words[LEAVE] = self.launches
            self._copies = fence_value = self._copies + 1
            self._call(self._copy_now, copies, fence_value)
        await self._until(lambda: self.words[COPIED] >= fence_value or self._is_broken)
        if self._is_broken:
            raise self.fresh_error()
        if self.words[COPIED] == self._copies:
            del self._keeps[1:]
        self.launch(up_to=self._launches_ahead)

    async def _until(self, condition: Callable[[], bool]) -> None:
        while not condition():
            overdue = clock() + 2 * DEFAULT_LEASE
            await self.device.reactor.until(lambda at=overdue: condition() or clock() > at)  # type: ignore[misc]
            self.device.gpu.stalls += not condition()

    def _copy_now(self, copies: Sequence[tuple[int, int, int]], fence_value: int) -> None:
        with self._attempt():
            for copy in copies:
                self._queue.copy(*copy)
            self._queue.signal(self.address + 8 * COPIED, fence_value)

    @contextlib.contextmanager
    def _attempt(self) -> Iterator[None]:
        try:
            yield
        except Error as error:
            self._is_broken = True
            self.end(error)
            if isinstance(error, DeviceFaultError):
                self.device.reactor.fault = error
                self.device.reactor.wake_from_thread()

    def look_for_fault(self) -> None:
        """Checks for a device fault when an iteration is overdue, as the caller may be polling without the loop."""
        self.device.gpu.stalls += 1
        self.device.ask_for_fault()
        if self.device.reactor.fault is not None:
            self._is_broken = True
            self.end(self.device.reactor.fault)
            self.device.reactor.wake_from_thread()

    def _start_lease_thread(self) -> None:
        with self._lock:
            if self._lease_thread is None:
                self._lease_thread = threading.Thread(target=self._watch_lease, name="aiogpu resident", daemon=True)
                self._lease_thread.start()

    def _watch_lease(self) -> None:
        """Runs the lease thread, which renews launches and cuts the lease short when other work needs the GPU.

        Streams share a few hardware queues, so overdue work may be queued behind this resident. An urgent resident
        that is in use has its next launch queued, so that no iteration waits for the host to make one.
        """
        short, gpu = min(self._lease, int(DEFAULT_LEASE * 1e9)), self.device.gpu
        stalls, done, idle_at = gpu.stalls, self.words[DONE], monotonic() + _IDLE_AFTER
        while not self._ended.wait(max(short / 3e9, _SHORTEST_SLEEP)) and not self.words[TEAR_DOWN]:
            self.words[LEASE] = short if gpu.needs_gaps() else self._lease
            if stalls != gpu.stalls and self._lease > short:
                with self._lock:
                    stalls, self.words[LEAVE] = gpu.stalls, self.launches
            if done != self.words[DONE]:
                done, idle_at = self.words[DONE], monotonic() + _IDLE_AFTER
            is_in_use = self.is_urgent and monotonic() < idle_at
            self.launch(up_to=2 if is_in_use else self._launches_ahead)

    def fresh_error(self) -> Exception:
        return type(self.error)(*self.error.args)

    def end(self, error: Exception | None = None) -> None:
        """Signals tear-down without waiting. An iteration that has already been requested still runs."""
        if isinstance(error, DeviceFaultError):
            self.error, self._is_broken = error, True
        elif error is not None and not self.words[TEAR_DOWN] and not self.is_paused:
            self.error = error
        self.words[TEAR_DOWN] = 1
        self._ended.set()

    def end_at(self, expiry: float, error: Exception) -> None:
        """Ends the resident when its lifetime is over. The timer is a thread, as the caller may keep the loop busy."""

        def expire() -> None:
            if not self._ended.wait(min(expiry - monotonic(), threading.TIMEOUT_MAX)):
                self.end(error)
                self.abandon()

        threading.Thread(target=expire, name="aiogpu lifetime", daemon=True).start()

    def abandon(self) -> None:
        """Ends the resident, and schedules its cleanup on the loop."""
        self.end()
        notify(self.device.reactor.loop, self._stop_later)

    def _stop_later(self) -> None:
        if self.device.reactor.error is None and not self._is_closed:
            self.device.reactor.spawn(self.stop())

    async def stop(self) -> None:
        self.end()
        with self._lock:  # A launch that another thread has begun is counted.
            pass
        with contextlib.suppress(Error):  # A scheduler that has stopped cleans up by itself.
            await self._until(lambda: self.is_gone)
            if not self._is_broken:
                self._release()

    def close(self) -> None:
        """Ends the resident, blocks until its stream is idle, and releases its resources."""
        self.end()
        with self._lock:
            if not self._is_closed:
                self._queue.synchronize()
                self._release()

    def _release(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._queue.close()
            self._keeps = []
            self._start = lambda _: None
            self.device.persistent_launches.discard(self)
