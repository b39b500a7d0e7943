"""Which of several workers a call should go to."""

from collections import Counter, OrderedDict
from collections.abc import Container, Hashable, Mapping
from typing import Any

from aiogpu import ArgumentError
from aiogpu.protocol import messages as wire
from aiogpu_service.front.post import Post
from aiogpu_service.front.records import DataRecord, GraphRecord, Record

NO_WORKER = "the server has no worker: no node of its cluster has a device for it"
VARIABLES = "variables"  # what a kernel that has `__device__` variables writes

_SLACK = 4  # calls that a worker may have beyond the least busy one, before its data is copied to that
_MOST_GROUPS = 4096


class Placement:
    def __init__(self, posts: list[Post], most_copied: int) -> None:
        self._posts = posts
        self._most_copied = most_copied
        self._homes: OrderedDict[int, Post] = OrderedDict()  # of groups, the least recently used first
        self._turn = 0

    def pin(self, request: Any) -> Post | None:
        """The post of the device that a request names. From then on it names the device as that worker does."""
        if type(device := getattr(part := _placed(request), "device", None)) is not int:
            return None
        for post in self._posts:
            if device - post.first_device < len(post.hello.devices):
                part.device -= post.first_device
                return post
        count = sum(len(post.hello.devices) for post in self._posts)
        raise ArgumentError(f"there is no device {device}: the server has {count}")

    def unpin(self, request: Any) -> None:
        _placed(request).device = None

    def choose(self, request: Any, uses: Mapping[Hashable, bool], conflicting: Post | None) -> Post:
        """`uses` says whether it writes each thing, and `conflicting` has unanswered calls that it must follow."""
        if not (group := getattr(request, "group", 0)):
            return self._required(uses) or conflicting or self._nearest(request, uses)
        home = self._homes.pop(group, None)
        home = home if home in self._posts else None
        post = self._required(uses) or home or conflicting or self._nearest(request, uses)
        self._homes[group] = home or post
        if len(self._homes) > _MOST_GROUPS:
            self._homes.popitem(last=False)
        return post

    def holders(self, record: Record) -> list[Post]:
        return [post for post in self._posts if post.term in record.holders]

    def least_busy(self, among: Container[Post] = ()) -> Post:
        """By default, of all. Equals take turns."""
        posts = self._posts[self._turn :] + self._posts[: self._turn]
        posts = [post for post in posts if post in among] if among else posts
        if len(posts) == 1:
            return posts[0]
        post = min(posts, key=_busyness)
        self._turn = self._posts.index(post) + 1
        return post

    def _required(self, uses: Mapping[Hashable, bool]) -> Post | None:
        """By what cannot move."""
        for key in uses:
            if type(key) is GraphRecord and (holders := self.holders(key)):
                return holders[0]
        for key in uses:
            if type(key) is DataRecord and key.layout.nbytes > self._most_copied and (holders := self.holders(key)):
                return holders[0]
        return self._posts[0] if VARIABLES in uses else None  # as in a scheduler

    def _nearest(self, request: Any, uses: Mapping[Hashable, bool]) -> Post:
        """To the most bytes. Data that a job only reads is copied to spare a worker that is backed up."""
        data = [(key, writes) for key, writes in uses.items() if type(key) is DataRecord]
        if not data:
            return self.least_busy()
        held, most = Counter[Post](), min(map(_busyness, self._posts)) + _SLACK
        for record, writes in data:
            stays = writes or type(request) is wire.Fetch
            held.update({post: record.layout.nbytes + 1 for post in self.holders(record) if stays or post.load <= most})
        best = max(held.values(), default=0)
        return self.least_busy({post for post, nbytes in held.items() if nbytes == best})


def _placed(request: Any) -> Any:
    """The part of a request that may name a device."""
    if type(request) is wire.Submit:
        return request.job
    return request.graph if type(request) is wire.Launch else request


def _busyness(post: Post) -> float:
    return float("inf") if not post.takes_calls else post.load
