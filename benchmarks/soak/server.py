"""The server under test: its processes, its log, and REST."""

import contextlib
import os
import re
import secrets
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, Self

import aiohttp
import msgspec

from aiogpu.protocol.errors import rebuild

_SETTINGS = {
    "host": "127.0.0.1",
    "port": 0,
    "log_level": "info",
    "spare": True,
    "worker_per_device": False,
    "max_graphs": 32,
    # Results are kept briefly, so that they have reached their bounds by the end of the warm-up.
    "result_time": 20,
    "result_bytes": "16MiB",
}
_START_TIME = 300
_STOP_TIME = 30
_STATUSES = {"CancelledError": 409, "DataLostError": 410, "DeviceFaultError": 422, "DependencyError": 424}


class Server:
    def __init__(self, devices: str | None) -> None:
        self.token = secrets.token_urlsafe()
        self.complaints: list[str] = []  # about its log and its end
        self._settings = {**_SETTINGS, "token": self.token}
        self._options = ["--devices", devices] if devices else []

    def __enter__(self) -> Self:
        self._log = tempfile.NamedTemporaryFile("a", prefix="soak-", suffix=".log")
        self.process = subprocess.Popen(
            [sys.executable, "-m", "aiogpu_service", "serve", *self._options],
            env=os.environ | {f"AIOGPU_{name.upper()}": str(value) for name, value in self._settings.items()},
            stdout=self._log,
            stderr=self._log,
            start_new_session=True,
        )
        try:
            deadline = time.monotonic() + _START_TIME
            while not (serving := re.search(r"serving (.*) at (http\S+)\n", self.log)):
                if self.process.poll() is not None or time.monotonic() > deadline:
                    raise SystemExit(f"The server did not start:\n{self.log}")
                time.sleep(0.05)
        except BaseException:
            self.__exit__()
            raise
        self.devices, self.url = serving.groups()
        return self

    def __exit__(self, *_: object) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.wait(_STOP_TIME)
        self.process.kill()
        if status := self.process.wait():
            self.complaints.append(f"the server ended with status {status}")
        if alarm := re.search(r"^(ERROR|Traceback|Exception|\S+ \w+Warning).*(\n.*){0,30}", self.log, re.MULTILINE):
            self.complaints.append(f"the server logged: {alarm[0]}")
        self._log.close()

    @property
    def log(self) -> str:
        return Path(self._log.name).read_text(errors="replace")

    def workers(self) -> list[int]:
        """The one in service, and then the spare."""
        children = []
        for path in Path("/proc").glob("[0-9]*/stat"):
            with contextlib.suppress(OSError):
                state, parent, *rest = path.read_text().rpartition(")")[2].split()
                if int(parent) == self.process.pid and state not in "XZ":
                    children.append((int(rest[17]), int(path.parent.name)))  # by the time of its start
        return [process for _, process in sorted(children)]

    def kill_worker(self) -> None:
        os.kill(self.workers()[0], signal.SIGKILL)


class Rest:
    def __init__(self, url: str, token: str) -> None:
        self._http = aiohttp.ClientSession(
            url, headers={"Authorization": f"Bearer {token}"}, connector=aiohttp.TCPConnector(limit=4)
        )

    async def aclose(self) -> None:
        await self._http.close()

    async def __call__(self, line: str, body: Any = None, *, binary: bool = False, key: str | None = None) -> Any:
        """Takes a line such as "GET /v1/status". Returns the reply's body, or raises the error that it names."""
        headers = {"Content-Type": f"application/{'msgpack' if binary else 'json'}"}
        headers |= {"Accept": headers["Content-Type"]} | ({"Idempotency-Key": key} if key else {})
        content = None if body is None else (msgspec.msgpack if binary else msgspec.json).encode(body)
        async with self._http.request(*line.split(), data=content, headers=headers) as response:
            content = await response.read()
        codec = msgspec.msgpack if "msgpack" in response.content_type else msgspec.json
        reply: Any = codec.decode(content) if content else None
        if response.status < 400:
            return reply
        if response.status != _STATUSES.get(reply["type"]):
            raise AssertionError(f"{line} answered {response.status}: {reply}")
        raise rebuild(reply["type"], reply["error"])
