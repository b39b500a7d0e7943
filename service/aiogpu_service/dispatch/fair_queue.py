"""Weighted fair queueing of tenants' calls for one worker's devices.

Two rules hold calls back. A tenant has only a window of calls of each kernel or function in flight, so that another's
call finds little ahead of it. And tenants that saturate the devices take turns, in the order of their virtual time,
which is the GPU time that they have had over their share. Turns are exclusive: while two processes run, the GPU slices
time equally between them, and each one's timings include the other's.
"""

import asyncio
import heapq
import itertools
import math
from collections.abc import Callable, Hashable
from time import perf_counter as clock
from typing import Any, Generic, NamedTuple, Protocol, TypeVar
from weakref import WeakKeyDictionary

from aiogpu.base.cache import BoundedCache
from aiogpu_service.dispatch.tenant import Tenant

_WINDOW_TIME = 0.005  # of calls in flight, beyond those that can run at once
_SATURATING_TIME = 0.001  # of GPU work in a tenant's windows, beyond one job or batch
_TURN_TIME = 0.02  # by which a tenant may get ahead. Each change of turn leaves the GPU idle for a round trip.
_PATIENCE = 1.0  # after which a call that is overdue no longer holds up the next turn
_LONGEST_PAUSE = 1.0  # of the short calls of a tenant that does not saturate
_LARGEST_WINDOW = 4096
_MOST_IDLE_QUEUES = 1024  # of a tenant, which are kept for their timings


class Work(NamedTuple):
    """A kernel, function or graph, with how many of its calls share a batch, and how many can run at once."""

    key: Hashable
    batch: int = 1
    parallel: int = 1


class Waiter(Protocol):
    """A call that the queue may hold. One that has `ended` meanwhile is skipped."""

    ended: bool


W = TypeVar("W", bound=Waiter)


class _WorkQueue:
    """One tenant's calls of one `Work`, with running means of what a call takes."""

    __slots__ = ("answered", "count", "duration", "gpu_time", "in_flight", "interval", "waiting", "work")

    def __init__(self, work: Work) -> None:
        self.work = work
        self.waiting: list[tuple[int, int, Any]] = []  # a heap, by priority and age
        self.in_flight = self.count = 0
        self.interval = math.inf  # between replies
        self.gpu_time = self.duration = self.answered = 0.0

    @property
    def window(self) -> int:
        return self.work.parallel + int(_WINDOW_TIME / max(self.interval, _WINDOW_TIME / _LARGEST_WINDOW))

    def note_reply(self, sent: float, now: float, gpu_time: float) -> None:
        self.count += 1
        weight = 1 / min(self.count, 4 * max(self.in_flight, self.work.batch))
        interval = now - max(sent, self.answered)
        self.interval = interval if self.count == 1 else self.interval + weight * (interval - self.interval)
        self.gpu_time += weight * (gpu_time - self.gpu_time)
        self.duration, self.answered = now - sent, now


class _Backlog:
    """One tenant's calls that wait or are in flight, and its virtual time."""

    def __init__(self) -> None:
        self.queues: dict[Hashable, _WorkQueue] = {}  # that have calls
        self.idle_queues = BoundedCache[Hashable, _WorkQueue](_MOST_IDLE_QUEUES)
        self.in_flight: dict[Waiter, tuple[_WorkQueue, float]] = {}  # each with the time that it was sent
        self.virtual_time = self.charged_until = self.overdue_at = 0.0
        self.caught_up = 0.0  # what `catch_up` has added to its virtual time during the calls in flight
        self.pause_ends = math.inf  # when its excess virtual time may be dropped, if `pause_if_past` has paused it
        self.last_elapsed: float | None = None
        self.is_paused = False

    def queue(self, work: Work) -> _WorkQueue:
        if (queue := self.queues.get(work.key)) is None:
            queue = self.queues[work.key] = self.idle_queues.pop(work.key, _WorkQueue(work))
            queue.work = work  # A reload may have changed it.
        return queue

    def is_saturating(self, now: float) -> bool:
        if self.in_flight and now >= self.overdue_at:
            return False
        total = largest = 0.0
        for queue in self.queues.values():
            calls = min(queue.in_flight + len(queue.waiting), queue.window + queue.work.batch)
            total += calls * queue.gpu_time
            largest = max(largest, min(calls, queue.work.batch) * queue.gpu_time)
        return total - largest >= _SATURATING_TIME

    def catch_up(self, virtual_time: float) -> None:
        """Raises its virtual time. A call in flight is charged only at its end, and must not pay for this again."""
        if virtual_time > self.virtual_time:
            self.caught_up += virtual_time - self.virtual_time if self.in_flight else 0
            self.virtual_time = virtual_time

    def pause_if_past(self, limit: float, now: float) -> None:
        """Pauses it while it is far ahead. Short calls wait only briefly, or one long job would lock them out."""
        if now >= self.pause_ends and any(it.waiting and it.gpu_time < _TURN_TIME for it in self.queues.values()):
            self.virtual_time = min(self.virtual_time, limit)
        self.is_paused = self.virtual_time > limit
        self.pause_ends = min(self.pause_ends, now + _LONGEST_PAUSE) if self.is_paused else math.inf

    def charge(self, sent: float, now: float, elapsed: float | None) -> float:
        """Returns the GPU time of a call that has ended. Time in which several of the tenant's ran counts once."""
        if elapsed is not None and elapsed == self.last_elapsed:  # They shared a launch or a batch.
            return 0.0
        start = max(sent, self.charged_until)
        self.last_elapsed, self.charged_until = elapsed, now if elapsed is None else min(start + elapsed, now)
        return self.charged_until - start


class FairQueue(Generic[W]):
    """The tenants' calls that wait for their turn. `release` gets each when that comes, and reports if it is sent."""

    def __init__(self, release: Callable[[W], None]) -> None:
        self._release = release
        self._loop = asyncio.get_running_loop()
        self._backlogs = WeakKeyDictionary[Tenant, _Backlog]()
        self._active: dict[Tenant, _Backlog] = {}
        self._holder: _Backlog | None = None  # of the turn
        self._virtual_time = 0.0
        self._arrivals = itertools.count()
        self._is_planned = False
        self._timer: asyncio.TimerHandle | None = None

    def holds(self, waiter: W, tenant: Tenant, work: Work, priority: int) -> bool:
        """Queues a call, unless it may be sent now."""
        queue = (backlog := self._backlog(tenant)).queue(work)
        self._plan()
        if not backlog.is_paused and not queue.waiting and queue.in_flight < queue.window:
            return False
        heapq.heappush(queue.waiting, (-priority, next(self._arrivals), waiter))
        return True

    def note_sent(self, waiter: W, tenant: Tenant, work: Work) -> None:
        queue, now = (backlog := self._backlog(tenant)).queue(work), clock()
        queue.in_flight += 1
        backlog.overdue_at = max(backlog.overdue_at if backlog.in_flight else 0, now + _PATIENCE + 2 * queue.duration)
        backlog.in_flight[waiter] = queue, now

    def note_ended(self, waiter: W, tenant: Tenant, has_run: bool, elapsed: float | None) -> None:
        """Charges a call that was sent. If its GPU time is not known, all the time since then counts."""
        backlog, now = self._active[tenant], clock()
        queue, sent = backlog.in_flight.pop(waiter)
        if has_run:
            queue.note_reply(sent, now, used := backlog.charge(sent, now, elapsed))
            tenant.gpu_time += used
            backlog.virtual_time += max(used / tenant.share - backlog.caught_up, 0)
        if has_run or not backlog.in_flight:
            backlog.caught_up = 0
        queue.in_flight -= 1
        self._plan()

    def _backlog(self, tenant: Tenant) -> _Backlog:
        if (backlog := self._active.get(tenant)) is None:
            backlog = self._active[tenant] = self._backlogs.get(tenant) or self._backlogs.setdefault(tenant, _Backlog())
            self._choose_turn()
        return backlog

    def _plan(self) -> None:
        if not self._is_planned:
            self._is_planned = True
            self._loop.call_soon(self._advance)

    def _advance(self) -> None:
        self._is_planned = False
        self._choose_turn()
        for tenant, backlog in list(self._active.items()):
            for key, queue in list(backlog.queues.items()):
                while queue.waiting and (
                    queue.waiting[0][-1].ended or (not backlog.is_paused and queue.in_flight < queue.window)
                ):
                    if not (waiter := heapq.heappop(queue.waiting)[-1]).ended:
                        self._release(waiter)
                if not queue.waiting and not queue.in_flight:
                    backlog.idle_queues[key] = backlog.queues.pop(key)
            if not backlog.queues:
                del self._active[tenant]
        if self._timer is None and any(each.is_paused for each in self._active.values()):
            self._timer = self._loop.call_later(_TURN_TIME, self._look_again)

    def _look_again(self) -> None:
        """Advances with no reply as its cause: the holder's calls may have been cancelled, or become overdue."""
        self._timer = None
        self._plan()

    def _choose_turn(self) -> None:
        """Decides which tenants are paused. One that does not saturate is paused only if it is far ahead."""
        now, backlogs = clock(), self._active.values()
        saturating = [each for each in backlogs if each.is_saturating(now)]
        times = [each.virtual_time for each in saturating or backlogs]
        self._virtual_time = max(self._virtual_time, (min if saturating else max)(times, default=0))
        for each in backlogs:  # Time that a tenant did not want is not saved up.
            each.catch_up(self._virtual_time - 2 * _TURN_TIME)
        behind = min(saturating, key=lambda each: each.virtual_time, default=None)
        limit = math.inf if behind is None else behind.virtual_time + _TURN_TIME
        if self._holder is None or self._holder not in saturating or self._holder.virtual_time > limit:
            self._holder = behind
        is_draining = any(each.in_flight for each in saturating if each is not self._holder)
        for each in backlogs:
            if each in saturating:
                each.is_paused, each.pause_ends = is_draining or each is not self._holder, math.inf
            else:
                each.pause_if_past(limit + 2 * _TURN_TIME, now)
