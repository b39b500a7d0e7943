"""Keeps stream captures apart from users' functions, which may synchronize the device.

CUDA fails such a call while any stream is being captured, and libraries make it unasked, as Triton does to tune a
kernel. Every wait here is bounded, so that a stuck function cannot hold up others for good. Each side announces itself
before it looks for the other, which needs no lock.
"""

import contextlib
from collections.abc import Iterator
from threading import get_ident
from time import monotonic, sleep

CALL_TIME = 0.1  # seconds from its start, for which a capture waits for a call
FIRST_CALL_TIME = 5.0  # the same for a call that is about to be captured, which may compile and tune
_LONGEST_PAUSE = 1.0  # of a call that waits for captures
_INTERVAL = 0.001

_calls: dict[int, float] = {}  # the time until which each thread's call is waited for
_captures: set[int] = set()  # of threads


def begin_call(seconds: float = CALL_TIME) -> None:
    """Waits for the captures that are under way, and holds later ones back until `end_call`, for `seconds` at most."""
    thread, start = get_ident(), monotonic()
    _calls[thread] = start + seconds
    while _captures and monotonic() < start + _LONGEST_PAUSE:
        del _calls[thread]
        sleep(_INTERVAL)
        _calls[thread] = monotonic() + seconds


def end_call() -> None:
    _calls.pop(get_ident(), None)


def has_calls() -> bool:
    """Whether a user's function is running on any thread."""
    return bool(_calls)


@contextlib.contextmanager
def capturing() -> Iterator[None]:
    """Ends this thread's call, and waits for the others. New calls go on while it waits for first calls."""
    end_call()
    _wait_for_calls(longer_than=CALL_TIME)
    _captures.add(get_ident())
    try:
        _wait_for_calls(longer_than=0)
        yield
    finally:
        _captures.discard(get_ident())


def _wait_for_calls(longer_than: float) -> None:
    deadline = monotonic() + FIRST_CALL_TIME
    while min(deadline, max(_calls.copy().values(), default=0) - longer_than) > monotonic():
        sleep(_INTERVAL)
