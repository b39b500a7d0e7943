"""A second context on a GPU, for reading its memory while a call is blocked in the primary one."""

from typing import Any

import numpy as np
from cuda.bindings import driver as cu

from aiogpu.backends.cuda.driver import call


class SecondContext:
    """A context that only copies to the host. It takes about half a second to make, and 500 MiB.

    A module load or `cuMemFree` holds its context's lock until every kernel there has ended. Stream-ordered memory
    belongs to the GPU and not to a context, so this one can read it meanwhile. Any other memory, a module's variables
    for example, it cannot.
    """

    def __init__(self, device: Any) -> None:
        self._handle = call(getattr(cu, "cuCtxCreate_v4", cu.cuCtxCreate), None, 0, device)  # CUDA 13 drops the suffix.
        cu.cuCtxPopCurrent()

    def read(self, address: int, nbytes: int) -> memoryview:
        target = np.empty(nbytes, np.uint8)
        call(cu.cuCtxPushCurrent, self._handle)
        try:
            call(cu.cuMemcpyDtoH, target.ctypes.data, address, nbytes)
        finally:
            cu.cuCtxPopCurrent()
        return target.data

    def close(self) -> None:
        call(cu.cuCtxDestroy, self._handle)
