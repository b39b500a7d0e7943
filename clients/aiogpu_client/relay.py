"""Runs the iterators of a blocking `map` on the thread that called it, to which they may be tied."""

import asyncio
import queue
from collections.abc import AsyncIterable, Iterator
from concurrent.futures import Future
from typing import Any, Self

import numpy as np

from aiogpu.arguments import Access, Each

_END = object()

Requests = queue.SimpleQueue[tuple[Iterator[Any], Future[Any]] | None]


class Relay:
    def __init__(self) -> None:
        self._requests = Requests()

    def wrap(self, argument: Any) -> Any:
        if type(argument) is Access:
            return Access(self.wrap(argument.target), argument.mode)
        if type(argument) is Each and not isinstance(argument.items, list | tuple | range | np.ndarray | AsyncIterable):
            return Each(_Source(iter(argument.items), self._requests))
        return argument

    def serve_until(self, call: Future[Any]) -> None:
        call.add_done_callback(lambda _: self._requests.put(None))
        while (request := self._requests.get()) is not None:
            items, answer = request
            if answer.set_running_or_notify_cancel():
                try:
                    answer.set_result(next(items, _END))
                except Exception as error:
                    answer.set_exception(error)


class _Source:
    """The loop's end of an iterator."""

    def __init__(self, items: Iterator[Any], requests: Requests) -> None:
        self._items = items
        self._requests = requests

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        answer = Future[Any]()
        self._requests.put((self._items, answer))
        if (item := await asyncio.wrap_future(answer)) is _END:
            raise StopAsyncIteration
        return item
