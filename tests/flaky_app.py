"""An app whose worker can be made to fail at storing or at a handover, or to hang as it starts."""

import asyncio
import os
import time

import numpy as np

import aiogpu
from aiogpu.local.data import _Access
from aiogpu.lowlevel import Control
from aiogpu_service.worker import handover
from aiogpu_service.worker.snapshot import SnapshotWriter

if os.environ.get("FLAKY_APP_HANGS"):
    time.sleep(60)

if os.path.exists(_marker := os.environ.get("FLAKY_APP_OVERRUNS", "")):
    os.unlink(_marker)
    _restore = handover.Handover.restore

    def _restore_and_overrun(self, *arguments):
        """As when one resident runs past the limit while another is being restored."""
        _restore(self, *arguments)
        self.watchdog.stop()

    handover.Handover.restore = _restore_and_overrun


@aiogpu.function
def add_and_return(marker, *arrays):
    """While the file exists, a result is never read, as when the copy waits for the driver's lock."""
    if os.path.exists(marker):
        Control.to_host, handover._SETTLE_TIME = lambda *_: asyncio.Event().wait(), 0.1
    for x in arrays:
        x += 1
    return np.ones(1).view(np.recarray)


@aiogpu.function
def fail_next_store(method):
    """`set` fails as the store is made, and `_write` as it runs, as a store beside other jobs does."""
    original, at_once = getattr(_Access, method), _Access._set_at_once

    def fail(*_):
        setattr(_Access, method, original)
        _Access._set_at_once = at_once
        raise aiogpu.OutOfMemoryError("on purpose")

    setattr(_Access, method, fail)
    _Access._set_at_once = lambda *_: None


@aiogpu.function
def spoil_next_snapshot(mishap):
    """It goes wrong once its file is there."""
    write = SnapshotWriter.write

    def spoilt(*arguments):
        write(*arguments)
        {"fail": lambda: os.close(-1), "hang": lambda: time.sleep(60), "die": lambda: os._exit(1)}[mishap]()

    SnapshotWriter.write, handover._STALL_TIME = spoilt, 0.2
