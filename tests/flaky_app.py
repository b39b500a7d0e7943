"""An app whose worker can be made to fail at storing or at a handover, or to hang as it starts."""

import os
import time

import aiogpu
from aiogpu.local.data import _Access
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
