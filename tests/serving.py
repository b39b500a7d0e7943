"""A real `aiogpu serve` on loopback, for tests to talk to."""

import contextlib
import functools
import http.client
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.server_process import ServerProcess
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


class Server(ServerProcess):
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
        program = ["-m", "aiogpu_service"] if prelude is None else ["-c", f"{prelude}; import aiogpu_service.__main__"]
        super().__init__(arguments, defaults | settings, dict(environment), program, cwd=folder)
        self.token = self.environment.get("AIOGPU_TOKEN")

    def __exit__(self, *_):
        log = self.close()
        assert "Traceback" not in log, log
        assert TOKEN not in log

    def close(self):
        log = super().close()
        assert not self.had_to_be_killed, log
        return log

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
