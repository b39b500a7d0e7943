"""CuPy and PyTorch are slow to import, so they are looked for only among what the caller has imported."""

import sys
from typing import Any


def imported(name: str) -> Any:
    """None until its import has ended. A function's setup may be halfway through that, on another thread."""
    module = sys.modules.get(name)
    return None if module is None or getattr(module.__spec__, "_initializing", False) else module
