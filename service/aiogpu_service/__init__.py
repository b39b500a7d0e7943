"""aiogpu over HTTP and WebSocket: a front that never touches CUDA, and a worker that it replaces after a fault."""


def installed_version() -> str:
    import importlib.metadata  # It is slow to load, and `--help` does without.

    return next((each.version for each in importlib.metadata.distributions(name="aiogpu")), "unknown")
