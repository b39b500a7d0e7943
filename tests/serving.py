"""A real `aiogpu serve` on loopback, for tests to talk to."""

import contextlib
import functools
import http.client
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from support import DEVICE

TOKEN = "a-token-for-the-tests"
DEADLINE = 60
HERE = Path(__file__).parent


class Reply(NamedTuple):
    status: int
    body: Any
    headers: Any


@functools.cache
def has_sandbox():
    probe = f"from aiogpu_service.worker.sandbox import find_means; find_means(runs_programs={DEVICE == 'cpu'})"
    with tempfile.TemporaryDirectory() as folder:
        environment = {**os.environ, "OPENBLAS_NUM_THREADS": "1", "TMPDIR": folder}
        return not subprocess.run([sys.executable, "-c", probe], env=environment, capture_output=True).returncode


def eventually(condition, deadline=DEADLINE):
    end = time.monotonic() + deadline
    while not (outcome := condition()):
        assert time.monotonic() < end, "the condition never held"
        time.sleep(0.01)
    return outcome


class Server:
    """Settings are given by name, and None unsets one. `prelude` is code for the front to run first."""

    def __init__(self, *arguments, environment=(), folder=HERE, prelude=None, **settings):
        defaults = {
            "token": TOKEN,
            "port": 0,
            "devices": DEVICE,
            "sandbox": has_sandbox(),
            "spare": False,
            "drain_time": 1,
        }
        variables = {f"AIOGPU_{name.upper()}": value for name, value in (defaults | settings).items()}
        variables = {**os.environ, **variables, **dict(environment)}
        if path := variables.get("PYTHONPATH"):  # It has a working directory of its own.
            variables["PYTHONPATH"] = os.pathsep.join(map(os.path.abspath, path.split(os.pathsep)))
        self.token = variables["AIOGPU_TOKEN"]
        self.environment = {name: str(value) for name, value in variables.items() if value is not None}
        program = ["-m", "aiogpu_service"] if prelude is None else ["-c", f"{prelude}; import aiogpu_service.__main__"]
        self._log = tempfile.NamedTemporaryFile("r")  # noqa: SIM115
        with open(self._log.name, "a") as log:
            self.process = subprocess.Popen(
                [sys.executable, *program, "serve", *arguments],
                env=self.environment,
                cwd=folder,
                stdout=log,
                stderr=log,
            )

    @property
    def log(self):
        self._log.seek(0)
        return self._log.read()

    def __enter__(self):
        try:
            eventually(lambda: "serving" in self.log or self.process.poll() is not None)
            assert self.process.poll() is None, self.log
        except BaseException:
            self.close()
            raise
        self.port = int(re.search(r"serving .*:(\d+)", self.log)[1])
        self.url = f"http://127.0.0.1:{self.port}"
        return self

    def __exit__(self, *_):
        log = self.close()
        assert "Traceback" not in log, log
        assert TOKEN not in log

    def close(self):
        self.process.terminate()
        try:
            self.process.wait(DEADLINE)
            return self.log
        finally:
            self.process.kill()
            self._log.close()

    def connection(self):
        return contextlib.closing(http.client.HTTPConnection("127.0.0.1", self.port, timeout=DEADLINE))

    def call(self, method, path, body=None, headers=()):
        headers = {"Authorization": f"Bearer {self.token}", **dict(headers)}
        with self.connection() as connection:
            content = json.dumps(body).encode() if isinstance(body, dict) else body
            connection.request(method, path, content, {name: value for name, value in headers.items() if value})
            response = connection.getresponse()
            content = response.read()
        is_json = content and response.headers["content-type"] == "application/json"
        return Reply(response.status, json.loads(content) if is_json else content, response.headers)

    def get(self, path, **options):
        return self.call("GET", path, **options)

    def post(self, path, body=None, **options):
        return self.call("POST", path, body, **options)

    def delete(self, path):
        return self.call("DELETE", path)

    def create(self, things, body):
        reply = self.post(f"/v1/{things}", body)
        assert reply.status == 201, reply.body
        return reply.body["id"]

    def kernel(self, kernel):
        return self.create("kernels", {"source": kernel.source})

    def children(self):
        """Its workers, oldest first."""
        return children_of(self.process.pid)


def _status(process):
    with contextlib.suppress(OSError):
        return Path(f"/proc/{process}/stat").read_text().rpartition(")")[2].split()
    return ["X", "0"]


def is_alive(process):
    return _status(process)[0] not in "XZ"


def children_of(parent):
    processes = sorted(int(name) for name in os.listdir("/proc") if name.isdigit())
    return [each for each in processes if _status(each)[1] == str(parent) and is_alive(each)]


def descendants_of(parent):
    return [each for child in children_of(parent) for each in (child, *descendants_of(child))]
