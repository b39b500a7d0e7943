"""Where a server leaves the token that it made, for clients of the same user on the same machine."""

import os
from pathlib import Path


def token_file(address: str, port: int) -> Path:
    """`address` is numeric."""
    root = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(root, "aiogpu", f"{address}-{port}.token")


def read_token(address: str, port: int) -> str | None:
    """Only while the server that wrote it lives, which holds a lock on it. Another may have taken its port since."""
    try:
        import fcntl

        with token_file(address, port).open() as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                return file.read().strip()
    except (ImportError, OSError):
        pass
    return None
