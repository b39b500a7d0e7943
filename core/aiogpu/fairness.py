"""Keeps a loop of awaits that each finish at once from starving other tasks and timeouts."""

import asyncio
from time import perf_counter as clock

_STREAK = 0.0005
_due = 0.0


async def give_turn() -> None:
    """Lets the event loop turn, unless this has just done so."""
    global _due
    if clock() > _due:
        await asyncio.sleep(0)
        _due = clock() + _STREAK
