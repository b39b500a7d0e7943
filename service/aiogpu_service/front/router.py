"""Chooses among several workers, and keeps the order of calls across them.

A worker keeps the order of the calls that it is given. So a call follows the unanswered calls that it conflicts with,
if they are all with one worker that it can go to. Otherwise it is held here until they are answered.
"""

import asyncio
from collections import Counter, deque
from collections.abc import Hashable, Iterator
from typing import TYPE_CHECKING, Any

from aiogpu import ArgumentError, Error
from aiogpu.protocol import messages as wire
from aiogpu_service.arena import Arena
from aiogpu_service.front.errands import Copying, Survey
from aiogpu_service.front.post import Post
from aiogpu_service.front.records import Call, DataRecord, GraphRecord, KernelRecord, Record

if TYPE_CHECKING:
    from aiogpu_service.front.supervisor import Supervisor

_SLACK = 4  # calls that a worker may have beyond the least busy one, before its data is copied to that
# Every job reads the first, and a barrier writes it. A kernel that has `__device__` variables writes the second.
_ORDER, _VARIABLES = "order", "variables"


class _Traffic:
    """The unanswered calls that use one thing."""

    __slots__ = ("held_readers", "held_writer", "is_copying", "readers", "users", "waiting", "writers")

    def __init__(self) -> None:
        self.users = 0
        self.readers: Counter[Post] = Counter()  # that have been routed
        self.writers: Counter[Post] = Counter()
        self.held_writer: _Entry | None = None  # the last that has not
        self.held_readers: set[_Entry] = set()  # since then
        self.waiting: list[_Entry] = []  # for a worker to be through with it, or for its copy
        self.is_copying = False


class _Entry:
    __slots__ = ("ahead", "behind", "call", "uses")

    def __init__(self, call: Call, uses: dict[Hashable, bool]) -> None:
        self.call = call
        self.uses = uses  # whether it writes each
        self.ahead = 0  # held calls that it must not overtake
        self.behind: list[_Entry] = []


class Router:
    def __init__(self, supervisor: "Supervisor", arena: Arena, most_copied: int) -> None:
        self._supervisor = supervisor
        self._posts = supervisor.posts
        self._arena = arena
        self._most_copied = most_copied
        self._loop = asyncio.get_running_loop()
        self._traffic: dict[Hashable, _Traffic] = {}
        self._held: dict[Call, _Entry] = {}
        self._routed: dict[Call, _Entry] = {}
        self._due: deque[_Entry] = deque()
        self._turn = 0

    def close(self) -> list[Call]:
        held, self._held = self._held, {}
        return list(held)

    def submit(self, call: Call) -> None:
        request = call.request
        if type(request) is wire.Stats:
            return Survey(self._supervisor, call).start()
        if type(request) in (wire.Drive, wire.Delete, wire.Compile):  # These are not ordered with jobs.
            resident = request.graph if type(request) is wire.Drive else getattr(request, "id", "")
            home = next((post for post in self._posts if resident in post.residents), None)
            return (home or self._least_busy(self._posts)).submit(call)
        self._held[call] = entry = self._enter(call, _uses(call))
        for key, writes in entry.uses.items():
            traffic = self._traffic[key]
            for earlier in (traffic.held_writer, *(traffic.held_readers if writes else ())):
                if earlier is not None:
                    earlier.behind.append(entry)
                    entry.ahead += 1
            if writes:
                traffic.held_writer, traffic.held_readers = entry, set()
            else:
                traffic.held_readers.add(entry)
        return None if entry.ahead else self._try(entry)

    def hear(self, call: Call, reply: Any) -> None:
        """A call is being settled. If it is held, it is skipped when its turn comes."""
        if (post := call.post) is None:
            if call in self._held and not self._held[call].ahead:
                self._plan([self._held[call]])
            return
        if type(reply) is wire.Done and type(reply.device) is int:
            reply.device += post.first_device
        elif type(reply) is wire.Status and "device" in reply.graph.stats:
            reply.graph.stats["device"] += post.first_device
        if (entry := self._routed.pop(call, None)) is not None:
            for key, writes in entry.uses.items():
                traffic = self._traffic[key]
                counts = traffic.writers if writes else traffic.readers
                counts[post] -= 1
                if not counts[post]:
                    del counts[post]
                    self._wake(traffic)
            self._leave(entry)

    def _enter(self, call: Call, uses: dict[Hashable, bool]) -> _Entry:
        for key in uses:
            if (traffic := self._traffic.get(key)) is None:
                traffic = self._traffic[key] = _Traffic()
            traffic.users += 1
        return _Entry(call, uses)

    def _leave(self, entry: _Entry) -> None:
        for key in entry.uses:
            self._traffic[key].users -= 1
            if not self._traffic[key].users:
                del self._traffic[key]

    def _wake(self, traffic: _Traffic) -> None:
        waiting, traffic.waiting = traffic.waiting, []
        self._plan(waiting)

    def _plan(self, entries: list[_Entry]) -> None:
        """Not at once, since a post may be half way through its replies."""
        if entries and not self._due:
            self._loop.call_soon(self._try_due)
        self._due.extend(entries)

    def _try_due(self) -> None:
        while self._due:
            if self._due[0].call in self._held:
                self._try(self._due[0])
            self._due.popleft()

    def _try(self, entry: _Entry) -> None:
        call, post = entry.call, None
        try:
            if call.request is not None:
                if (error := call.broken_dependency()) is not None:
                    raise error
                post = self._choose(entry)
                if (obstacle := self._obstacle(entry, post)) is not None:
                    return obstacle.waiting.append(entry)
        except Error as error:
            self._supervisor.fail(call, error)
        del self._held[call]
        for key in entry.uses:
            traffic = self._traffic[key]
            traffic.held_readers.discard(entry)
            if traffic.held_writer is entry:
                traffic.held_writer = None
        for later in entry.behind:
            later.ahead -= 1
            self._plan([] if later.ahead else [later])
        entry.behind.clear()
        if post is None or call.request is None:
            return self._leave(entry)
        if type(getattr(part := _placed(call.request), "device", None)) is int:
            part.device -= post.first_device
        self._count(entry, post)
        return post.submit(call)

    def _count(self, entry: _Entry, post: Post) -> None:
        self._routed[entry.call] = entry
        for key, writes in entry.uses.items():
            traffic = self._traffic[key]
            (traffic.writers if writes else traffic.readers)[post] += 1
            if writes and isinstance(key, Record):  # The other copies are about to be stale.
                key.holders = (post.term,) if post.term in key.holders else ()

    def _conflicts(self, entry: _Entry) -> Iterator[tuple[Hashable, Post]]:
        for key, writes in entry.uses.items():
            traffic = self._traffic[key]
            yield from ((key, post) for post in (*traffic.writers, *(traffic.readers if writes else ())))

    def _holders(self, record: Record) -> list[Post]:
        return [post for post in self._posts if post.term in record.holders]

    def _choose(self, entry: _Entry) -> Post:
        request, count = entry.call.request, len(self._supervisor.hello.devices)
        if type(device := getattr(_placed(request), "device", None)) is int:
            if device >= count:
                raise ArgumentError(f"there is no device {device}: the server has {count}")
            return next(post for post in reversed(self._posts) if post.first_device <= device)
        for key in entry.uses:
            if type(key) is GraphRecord and (holders := self._holders(key)):
                return holders[0]
        if _VARIABLES in entry.uses:  # as in a scheduler
            return self._posts[0]
        for key, post in self._conflicts(entry):
            if key is not _ORDER:
                return post
        # It goes to the most bytes. Data that a job only reads is copied to spare a worker that is backed up.
        held, most = Counter[Post](), min(map(_busyness, self._posts)) + _SLACK
        for key, writes in entry.uses.items():
            if type(key) is DataRecord:
                stays = writes or type(request) is wire.Fetch or key.layout.nbytes > self._most_copied
                held.update({post: key.layout.nbytes + 1 for post in self._holders(key) if stays or post.load <= most})
        best = max(held.values(), default=0)
        return self._least_busy([post for post in self._posts if held[post] == best])

    def _least_busy(self, posts: list[Post]) -> Post:
        """Equals take turns."""
        post = min(posts, key=lambda each: (_busyness(each), (self._posts.index(each) - self._turn) % len(self._posts)))
        if len(posts) > 1:
            self._turn = self._posts.index(post) + 1
        return post

    def _obstacle(self, entry: _Entry, post: Post) -> _Traffic | None:
        """What it must wait for before it goes there."""
        for key, other in self._conflicts(entry):
            if other is not post or key is _ORDER:
                return self._traffic[key]
        call, obstacle = entry.call, None
        for record in call.needs:
            traffic = self._traffic.get(record)
            if traffic is None or record.reminder or traffic.writers or record.is_lost or post.term in record.holders:
                continue
            if not isinstance(record, DataRecord):
                raise ArgumentError("this graph's buffers are on another device")
            if holders := self._holders(record):
                obstacle = traffic
                if not traffic.is_copying:
                    self._copy(record, holders[0], call)
        return obstacle

    def _copy(self, record: DataRecord, holder: Post, cause: Call) -> None:
        def on_end(error: Exception | None) -> None:
            traffic.is_copying = False
            self._wake(traffic)
            if error is not None and cause.post is None:
                self._supervisor.fail(cause, error)

        traffic, call = self._traffic[record], Copying(record, self._arena, on_end).make_call()
        traffic.is_copying = True
        self._count(self._enter(call, {record: False}), holder)
        self._supervisor.submit(call, holder)


def _uses(call: Call) -> dict[Hashable, bool]:
    uses: dict[Hashable, bool] = {_ORDER: type(call.request) is wire.Barrier}
    for record in call.needs:
        if not isinstance(record, KernelRecord):
            uses[record] = False
        elif record.info.stateful:
            uses[_VARIABLES] = True
    return uses | dict.fromkeys(filter(None, (*call.writes, call.makes)), True)


def _placed(request: Any) -> Any:
    """The part of a request that may name a device."""
    if type(request) is wire.Submit:
        return request.job
    return request.graph if type(request) is wire.Launch else request


def _busyness(post: Post) -> float:
    return float("inf") if post.worker is None else post.load
