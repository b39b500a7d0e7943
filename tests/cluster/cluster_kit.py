"""A server over real Ray nodes on loopback. On a GPU, each node takes the one GPU for its own."""

import importlib.util

import pytest

from benchmarks.ray_nodes import RayNodes
from serving import Server, eventually

WITH_A_DEVICE = {"num_gpus": 1}  # With no GPU, such a node's worker takes the CPU device.


def start_nodes(**head):
    if importlib.util.find_spec("ray") is None:
        pytest.skip("Ray is not installed")
    return RayNodes(**head)


def serve(nodes, *arguments, environment=(), **settings):
    settings = {"app": "served_app", "devices": None} | settings
    return Server("--ray", nodes.address, *arguments, environment=nodes.environment | dict(environment), **settings)


def nodes_of(server):
    """The start of the id of each device's node."""
    return [each["node"].rpartition("/")[2] for each in server.get("/v1/devices").body["devices"]]


def await_nodes(server, *nodes):
    eventually(lambda: sorted(nodes_of(server)) == sorted(node[:8] for node in nodes))
