"""CuPy and PyTorch are slow to import, so they are looked for only among what the caller has imported."""

import sys
from typing import Any


def imported(name: str) -> Any:
    """None until its import has ended. A function's setup may be halfway through that, on another thread."""
    module = sys.modules.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module


def torch_stream(ordinal: int) -> int:
    """The handle of PyTorch's current stream, as Triton asks for it. The public call takes ten times as long."""
    return sys.modules["torch"]._C._cuda_getCurrentRawStream(ordinal)  # type: ignore[no-any-return]
