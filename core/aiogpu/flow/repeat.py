"""Tasks that are recorded once and run many times, as one graph where they can be."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from aiogpu.errors import ArgumentError
from aiogpu.flow.logical import FlowTask, Logical
from aiogpu.flow.track import Track

_TASKS_AHEAD = 1024


class Loop:
    """What `Flow.repeat` yields. After the block, `rounds` says how many there were."""

    rounds = 0


@contextlib.asynccontextmanager
async def repeating(track: Track, times: int | None, until: Logical | None, every: int) -> AsyncIterator[Loop]:
    _unshard(track)
    track.flush()
    loop, track.is_holding, track.is_recording = Loop(), True, True
    try:
        yield loop
        _unshard(track)
        body = track.pending
    finally:
        track.pending, track.is_holding, track.is_recording = [], track.deferred, False
        track.expect_nothing()
    most = math.inf if times is None else times
    if until is not None and not body and times is None:
        raise ArgumentError(f"the body of the repeat has no task that could change {until!r}")
    while loop.rounds < most:
        rounds = int(most if until is None else min(every, most - loop.rounds))
        checks = dict(track.checks)
        await _run(track, body, rounds)
        loop.rounds += rounds
        if until is not None and (await until.get()).any():
            break
        track.checks |= checks
        if track.has_failed:
            break


async def _run(track: Track, body: list[FlowTask], rounds: int) -> None:
    if not body or track.replay(body, rounds, will_repeat=True):
        return
    for _ in range(rounds):
        track.send(body)
        await (track.settle() if len(track.running) > _TASKS_AHEAD else asyncio.sleep(0))
        if track.has_failed:
            return


def _unshard(track: Track) -> None:
    """Each round must find the data as the first did."""
    for data in list(track.sharded):
        if data._shards is not None:
            data._shards.gather()
        data._shards = None
    track.sharded.clear()
