"""CUDA events."""

import ctypes
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import call, is_done

libc = ctypes.CDLL(None)  # The driver prints through C's buffered stdout.


class CudaMarker:
    """A CUDA event, recorded in a stream. Create it with the stream's context current."""

    event: Any = None

    def __init__(self, stream: Any) -> None:
        self.event = _spare_event()
        call(cu.cuEventRecord, self.event[1], stream)

    def __del__(self) -> None:
        # Not destroyed: that would call the driver on whichever thread drops it, at any moment.
        if self.event is not None:
            self.event[0].append(self.event)

    def done(self) -> bool:
        return is_done(cu.cuEventQuery, self.event[1])

    def wait(self) -> None:
        call(cu.cuEventSynchronize, self.event[1])

    def flush(self) -> None:
        self.wait()
        libc.fflush(None)


_spare_events: dict[int, list[Any]] = {}  # by context; each event comes with the list that it returns to


def _spare_event() -> Any:
    spare = _spare_events.setdefault(int(call(cu.cuCtxGetCurrent)), [])
    try:
        return spare.pop()
    except IndexError:
        return spare, call(cu.cuEventCreate, cu.CUevent_flags.CU_EVENT_DISABLE_TIMING)
