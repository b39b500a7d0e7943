"""How the service's child processes start and end."""

import ctypes
import os
import signal
import sys

_PR_SET_PDEATHSIG = 1


def command(module: str, *arguments: object) -> list[str]:
    """The working directory is kept off the path, so that it cannot hide one of our modules."""
    return [sys.executable, "-P", "-m", module, *map(str, arguments)]


def die_with_parent() -> None:
    """To be exact, with the thread that started this process."""
    parent = os.getppid()
    ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, int(signal.SIGKILL), 0, 0, 0)
    if os.getppid() != parent:
        os._exit(1)
