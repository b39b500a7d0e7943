"""Tasks that are recorded once and run many times, as one graph where they can be."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from aiogpu.errors import ArgumentError, DependencyError
from aiogpu.flow.logical import Logical
from aiogpu.flow.task import FlowTask
from aiogpu.flow.track import Track
from aiogpu.graphs.graph import MOST_STEPS
from aiogpu.ordering import READ

_JOBS_AHEAD = 1024


class Loop:
    """What `Flow.repeat` yields. After the block, `rounds` says how many there were."""

    rounds = 0


@contextlib.asynccontextmanager
async def repeating(track: Track, times: int | None, until: Logical | None, every: int) -> AsyncIterator[Loop]:
    is_inner = track.is_recording
    if is_inner and until is not None:
        raise ArgumentError("a repeat inside another takes only a count")
    _unshard(track)
    if not is_inner:
        await track.drain()
    loop, written = Loop(), len(track.first_written)
    try:
        with track.recording() as body:
            yield loop
            _unshard(track)
        if until is not None and times is None and not _writes(body, until):
            raise ArgumentError(f"the body of the repeat has no task that could change {until!r}")
        if is_inner:
            _unroll(track, body, loop, times or 0)
        else:
            await _iterate(track, body, loop, math.inf if times is None else times, until, every)
    finally:
        if not loop.rounds:
            _undo(track, written)
        if not is_inner:
            track.first_written.clear()


def _writes(body: list[FlowTask], target: Logical) -> bool:
    return any(data is target and mode != READ for task in body for data, mode in task.accesses)


def _unroll(track: Track, body: list[FlowTask], loop: Loop, times: int) -> None:
    if len(body) * times > MOST_STEPS:
        raise ArgumentError(f"a repeat inside another is unrolled, so it can run at most {MOST_STEPS:,} tasks")
    track.pending += body * times
    loop.rounds = times


async def _iterate(
    track: Track, body: list[FlowTask], loop: Loop, most: float, until: Logical | None, every: int
) -> None:
    tasks = set(body)
    try:
        while loop.rounds < most:
            rounds = int(most if until is None else min(every, most - loop.rounds))
            if not body or track.sender.send_loop(body, rounds):
                loop.rounds += rounds
            else:
                await _run_by_rounds(track, body, loop, rounds)
            is_over = until is not None and (await until.get()).any()
            if track.journal.has_failure_among(tasks):
                return _abandon(track, body)
            if is_over:
                break
    except Exception:
        _abandon(track, body)
        raise
    return None


async def _run_by_rounds(track: Track, body: list[FlowTask], loop: Loop, rounds: int) -> None:
    tasks = set(body)
    for _ in range(rounds):
        track.sender.send(body)
        loop.rounds += 1
        await track.sender.drain()
        await asyncio.sleep(0)
        while len(track.journal.running) > _JOBS_AHEAD:
            await asyncio.wait([next(iter(track.journal.running))])
        if track.journal.has_failure_among(tasks):
            return


def _abandon(track: Track, body: list[FlowTask]) -> None:
    """Rounds are missing, so all that the body writes is wrong, even where no task has failed."""
    accesses = dict.fromkeys(access for task in body for access in task.accesses)
    job: asyncio.Future[None] = asyncio.get_running_loop().create_future()
    job.set_exception(DependencyError("a repeat stopped early, because a task had failed"))
    track.account_for("the rest of a repeat", [*accesses], job)


def _unshard(track: Track) -> None:
    """Each round must find the data as the first did."""
    for data in list(track.sharded):
        data._make_whole()


def _undo(track: Track, written: int) -> None:
    """The body never ran, so what recording it has noted is not true."""
    for data in track.sharded:
        data._shards = None
    track.sharded.clear()
    for data in track.first_written[written:]:
        data._is_written, data._is_ready = False, None
