"""The file in which a server stores the token that it made, for clients of the same user on the same machine."""

import os
from pathlib import Path


def token_file(address: str, port: int) -> Path:
    """Returns the path of a server's token file. `address` must be numeric."""
    root = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(root, "aiogpu", f"{address}-{port}.token")


def read_token(address: str, port: int) -> str | None:
    """Returns a local server's token, or None if no live server holds the lock on the file.

    After that server has exited, another process may have taken its port.
    """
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
