"""Triton's model repository, and what tenants see of the operator's models."""

import contextlib
import queue
import signal

import numpy as np
import pytest
from service_kit import doubling_graph, refused
from test_triton_clients import Client, Refused, grpc_target, inputs, over_grpc, over_http

from aiogpu_service.dispatch.tenants_file import add_tenant, remove_tenant
from serving import DEADLINE, Server, eventually
from support import twice

APP = """
import aiogpu
one = aiogpu.function(name="one", inputs={"x": str}, outputs={"y": str})(lambda x: x + VERSION)
other = aiogpu.function(name=OTHER, inputs={"x": str}, outputs={"y": str})(lambda x: x)
crash = aiogpu.function(name="crash")(lambda: __import__("os")._exit(1))
"""
X = {"x": np.array([1, 2, 3], "float32")}


def write_app(folder, version, other):
    (folder / "versions.py").write_text(f"VERSION, OTHER = {version!r}, {other!r}\n{APP}")


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    write_app(folder := tmp_path_factory.mktemp("repository"), "1", "old")
    return folder


@pytest.fixture(scope="module")
def tokens(folder):
    return {name: add_tenant(folder / "tenants.toml", name, kernels=name == "own") for name in ("plain", "own", "gone")}


@pytest.fixture(scope="module")
def server(folder, tokens):
    with Server(app="versions", folder=folder, grpc_port=0, tenants=folder / "tenants.toml") as server:
        yield server


@pytest.fixture
def connect(server, tokens):
    with contextlib.ExitStack() as clients:

        def connect(triton, tenant=None):
            client = Client(triton, server, tokens.get(tenant, server.token))
            clients.callback(client.inner.close)
            return client

        yield connect


def index(client):
    listed = client.json("get_model_repository_index")
    return {
        each["name"]: (each["state"], each.get("reason", ""))
        for each in (listed["models"] if client.is_grpc else listed)
    }


@pytest.mark.parametrize("triton", [over_http, over_grpc], ids=["http", "grpc"])
def test_load_and_unload(server, folder, connect, triton):
    operator, tenant, new = connect(triton), connect(triton, "plain"), triton.__name__
    write_app(folder, new, new)
    operator.load_model(new)
    assert index(tenant) == {"one": ("READY", ""), new: ("READY", "")}
    assert tenant.run("one", {"x": "v:"}).as_numpy("y").item().decode() == f"v:{new}"

    (folder / "versions.py").write_text("import no_such_module")
    with pytest.raises(Refused, match="no_such_module"):
        operator.load_model("one")
    operator.unload_model(new)
    assert index(tenant) == {"one": ("READY", ""), new: ("UNAVAILABLE", "unloaded")}
    assert [each["name"] for each in server.post("/v2/repository/index", {"ready": True}).body] == ["one"]
    assert (tenant.is_model_ready(new), tenant.is_server_ready(), server.get("/readyz").status) == (False, True, 200)
    with pytest.raises(Refused, match="has been unloaded"):
        tenant.run(new, {"x": ""})
    refused(server.post("/v1/jobs", {"function": new, "args": [""]}), 404, "NotFoundError", "has been unloaded")

    write_app(folder, "1", new)
    operator.load_model(new)
    assert tenant.run(new, {"x": "back"}).as_numpy("y").item() == b"back"
    for action in (tenant.load_model, tenant.unload_model):
        with pytest.raises(Refused, match=r"(403|PERMISSION_DENIED).*only the operator"):
            action("one")
    with pytest.raises(Refused, match="takes no parameters"):
        operator.load_model("one", config="{}")
    with pytest.raises(Refused, match="no model 'nothing'"):
        operator.unload_model("nothing")


def test_tenants_call_the_operators_graphs_unless_they_have_their_own(server, tokens, connect):
    plain, own = connect(over_grpc, "plain"), connect(over_http, "own")
    as_own = {"headers": {"Authorization": f"Bearer {tokens['own']}"}}
    assert server.call("PUT", "/v1/models/g", doubling_graph({"source": twice.source})).status == 201
    refused(server.call("DELETE", "/v1/models/g", **as_own), 403, "ForbiddenError", "operator's graphs")
    refused(server.post("/v2/repository/models/g/unload"), 422, "ArgumentError", "DELETE /v1/models/g")
    assert own.run("g", X).as_numpy("y").tolist() == [2, 4, 6]
    refused(server.post("/v1/jobs", {"function": "crash"}), 422, "DeviceFaultError")
    assert plain.run("g", X).as_numpy("y").tolist() == [2, 4, 6]
    seen = [each.json("get_inference_statistics", "g")["model_stats"][0] for each in (own, connect(over_http))]
    assert [each["inference_count"] for each in seen] == [1, 2]

    listed = [(each["name"], each["kind"], each["done"]) for each in server.get("/v1/status").body["models"]]
    assert ("g", "graph", 2) in listed

    zeros = doubling_graph(None) | {"steps": []}
    assert server.call("PUT", "/v1/models/g", zeros, **as_own).status == 201
    assert [each.run("g", X).as_numpy("y").tolist() for each in (own, plain)] == [[0, 0, 0], [2, 4, 6]]
    assert [server.call("DELETE", "/v1/models/g", **who).status for who in (as_own, {})] == [204, 204]


def test_a_stream_ends_when_its_token_is_revoked(server, folder, tokens):
    answers = queue.Queue()
    with over_grpc.InferenceServerClient(grpc_target(server)) as client:
        client.start_stream(
            lambda result, error: answers.put(error or result), None, {"authorization": f"Bearer {tokens['gone']}"}
        )
        client.async_stream_infer("one", inputs(over_grpc, {"x": "v"}))
        assert answers.get(timeout=DEADLINE).as_numpy("y").item() == b"v1"
        remove_tenant(folder / "tenants.toml", "gone")
        server.process.send_signal(signal.SIGHUP)
        assert "UNAUTHENTICATED" in str(answers.get(timeout=DEADLINE))
    eventually(lambda: server.log.rstrip().endswith("has been reloaded"))
