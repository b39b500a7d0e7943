"""A real Ray cluster whose nodes are all on loopback. It lives in a process of its own, which obeys its input."""

import json
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, Self


class RayNodes:
    """The head is node 0. Options are those of `ray.cluster_utils.Cluster.add_node`."""

    def __init__(self, **head: Any) -> None:
        self._home = tempfile.TemporaryDirectory(prefix="ray", dir="/tmp", ignore_cleanup_errors=True)  # for sockets
        home = Path(self._home.name)
        # Without this file and these variables, a head queries cloud metadata addresses and sends a report.
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        self.environment = {  # A driver needs it too, for the token under that home.
            "HOME": str(home),
            "RAY_TMPDIR": str(home),
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_USAGE_STATS_REPORT_URL": "disabled:",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_AUTH_MODE": "token",
            "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
        }
        self._process = subprocess.Popen(
            [sys.executable, "-P", __file__],
            env=os.environ | self.environment,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        quick_to_notice = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 200}
        self.address: str = self._ask("add", {"include_dashboard": False, "_system_config": quick_to_notice, **head})[1]

    def add(self, **options: Any) -> str:
        """Returns the node's id."""
        return self._ask("add", options)[0]

    def kill(self, node: str) -> None:
        self._ask("kill", node)

    def kill_head(self) -> None:
        """Only the process that makes node 0 the head. The nodes take a minute to give it up."""
        self._ask("kill head", None)

    def _ask(self, *command: object) -> Any:
        assert self._process.stdout is not None
        print(json.dumps(command), file=self._process.stdin, flush=True)
        return json.loads(self._process.stdout.readline())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        with self._home:
            self._process.communicate()


def _obey() -> None:
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # Ray prints.
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(), {}
    for verb, argument in map(json.loads, sys.stdin):
        answer = None
        if verb == "add":
            # With no CPUs, it starts no idle Python workers. In a shared folder, nodes delete each other's files.
            folder = tempfile.mkdtemp("", "", Path.home()) if nodes else None
            node = cluster.add_node(node_ip_address="127.0.0.1", num_cpus=0, temp_dir=folder, **argument)
            nodes[node.node_id], answer = node, [node.node_id, cluster.address]
        elif verb == "kill head":
            cluster.head_node.kill_gcs_server()
        else:
            cluster.remove_node(nodes.pop(argument), allow_graceful=False)
        print(json.dumps(answer), file=answers, flush=True)
    for node in reversed(nodes.values()):
        cluster.remove_node(node, allow_graceful=False)
    os.killpg(os.getpid(), signal.SIGKILL)  # The nodes' agents would wait minutes for a head that has gone.


if __name__ == "__main__":
    _obey()
