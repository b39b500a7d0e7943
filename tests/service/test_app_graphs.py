"""The graphs that an app offers as models."""

import pytest
from reload_kit import LOAD, App, hang_up, repeating, version_of
from service_kit import doubling_graph, refused
from tenant_kit import serve_tenants

from serving import DEADLINE, Server

GRAPHS = """
import numpy as np

weigh = aiogpu.Kernel("__global__ void weigh(const int* x, const int* w, int* y) {{ *y = *x * w[99999]; }}")
_add = aiogpu.Kernel("__global__ void add(const int* x, int* total, int* y) {{ *y = total[99999] += *x; }}")

scale, total, _private = aiogpu.Graph(), aiogpu.Graph(), aiogpu.Graph()
weights = np.full(100_000, {weight}, "int32")
scale.add(weigh, scale.input("x", 1, "int32"), weights, scale.output("y", 1, "int32"), threads=1)
kept = total.buffer(100_000, "int32", init={start})
total.add(_add, total.input("x", 1, "int32"), kept, total.output("y", 1, "int32"), threads=1)
"""
REQUEST = {"inputs": [{"name": "x", "shape": [1], "datatype": "INT32", "data": [1]}]}


def graphs(weight=2, start=100):
    return GRAPHS.format(weight=weight, start=start)


def infer(server, name):
    reply = server.post(f"/v2/models/{name}/infer", REQUEST)
    assert reply.status == 200, reply.body
    return reply.body["outputs"][0]["data"][0]


def index(server):
    return {each["name"]: each["state"] for each in server.post("/v2/repository/index").body}


def count_residents(server):
    return len(server.get("/v1/graphs").body["items"])


def test_they_are_served_from_the_start_to_every_tenant(tmp_path):
    with serve_tenants({"cat": {}, "ann": {"kernels": True}}, **App(tmp_path, more=graphs()).settings) as tenants:
        operator = tenants.operator
        assert [infer(each, "scale") for each in (operator, tenants.cat, tenants.ann)] == [2] * 3
        assert [infer(each, "total") for each in (operator, tenants.cat)] == [101, 102]
        assert index(tenants.cat).keys() == {"model", "scale", "total"}
        refused(operator.delete("/v1/models/scale"), 422, "ArgumentError", "one of the app's graphs")
        refused(tenants.ann.delete("/v1/models/scale"), 403, "ForbiddenError")
        for each in (operator, tenants.ann):
            refused(each.call("PUT", "/v1/models/scale", doubling_graph(None, steps=[])), 422, "ArgumentError", "app's")


def test_a_reload_replaces_only_those_that_have_changed_or_been_lost(tmp_path):
    app = App(tmp_path, more=graphs())
    with Server(**app.settings) as server:
        with repeating(lambda: infer(server, "scale"), lambda: infer(server, "total")) as (scaled, totals):
            app.write(2, more=graphs(weight=3))
            hang_up(server)
        assert (scaled, {*scaled}, totals) == (sorted(scaled), {2, 3}, [*range(101, 101 + len(totals))])
        assert server.get("/v2/models/scale/stats").body["model_stats"][0]["inference_count"] == len(scaled)

        refused(server.post("/v1/jobs", {"function": "crash"}), 422, "DeviceFaultError")
        assert infer(server, "scale") == 3
        refused(server.post("/v2/models/total/infer", REQUEST), 410, "DataLostError", "load it again")
        assert server.post("/v2/repository/models/total/load").status == 200
        assert (infer(server, "total"), count_residents(server)) == (101, 2)
        kinds = {each["name"]: each["kind"] for each in server.get("/v1/status").body["models"]}
        assert kinds == {"model": "function", "scale": "graph", "total": "graph"}

        assert server.post("/v2/repository/models/total/unload").status == 200
        app.write(3, more=graphs(start=200) + "del scale")
        hang_up(server)
        assert (index(server), count_residents(server)) == ({"model": "READY", "total": "UNAVAILABLE"}, 0)
        assert server.post("/v2/repository/models/total/load").status == 200
        assert infer(server, "total") == 201


def test_one_that_cannot_be_served_leaves_all_of_the_old_serving(tmp_path):
    mistakes = {
        "bad = aiogpu.Kernel('__global__ void bad() { oops; }')": "oops",
        "bad = aiogpu.Kernel('__device__ int n; __global__ void bad() { ++n; }')": "__device__ variables",
        "total.add(weigh, kept, kept, total.output('z', 1, 'float32'), threads=1)": "the app's total did not load",
        "total.add(pid)": "cannot offer total: the steps of its graphs must all be kernels",
        "also = aiogpu.function(name='scale')(lambda: 0)": "cannot offer scale: a function has the same name",
    }
    app = App(tmp_path, more=graphs())
    with Server(**app.settings) as server:
        for mistake, words in mistakes.items():
            app.write(2, more=graphs(weight=3) + mistake)
            refused(server.post(LOAD), 422, "ReloadError", words)
            assert (version_of(server), infer(server, "scale"), count_residents(server)) == (1, 2, 2)


@pytest.mark.parametrize(
    ("code", "words"),
    [
        ("bad = aiogpu.Kernel('__global__ void bad() { oops; }')", "the app's bad did not load"),
        ("_hidden = aiogpu.Graph()", "must have one or more"),
    ],
)
def test_a_server_does_not_start_with_them(tmp_path, code, words):
    (tmp_path / "app.py").write_text(f"import aiogpu\n{code}")
    server = Server(app="app", folder=tmp_path)
    try:
        assert server.process.wait(DEADLINE) == 1
    finally:
        log = server.close()
    assert (words in log, "Traceback" in log, "serving" in log) == (True, False, False), log
