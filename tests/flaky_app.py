"""An app whose worker can be made to fail at storing, or to hang as it starts."""

import os
import time

import aiogpu
from aiogpu.memory.data import Data

if os.environ.get("FLAKY_APP_HANGS"):
    time.sleep(60)


@aiogpu.function
def fail_next_store(method):
    """`_set` fails as the store is made, and `_write` as it runs."""
    original = getattr(Data, method)

    def fail(*_):
        setattr(Data, method, original)
        raise aiogpu.OutOfMemoryError("on purpose")

    setattr(Data, method, fail)
