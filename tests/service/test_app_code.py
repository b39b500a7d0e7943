"""The operator's code: which version a worker runs, when its models are ready, and what its children outlive."""

import os
import shutil
import signal
from pathlib import Path

import pytest
from service_kit import doubling, refused

from serving import Server, eventually
from support import twice

TENSORS = "inputs={'x': (1, 'float32')}, outputs={'y': (1, 'float32')}"
REQUEST = {"inputs": [{"name": "x", "shape": [1], "datatype": "FP32", "data": [1]}]}

VERSIONS = """
import importlib.resources, inspect, os, sys, aiogpu
from parts import early

sys.path.insert(0, os.path.join(os.path.dirname(__file__), "../vendor"))
import vendored

@aiogpu.function
def resource():
    return importlib.resources.files("parts.deep").joinpath("note.txt").read_text()

@aiogpu.function
def versions(name):
    import parts.deep.late, elsewhere, namesake.inner
    modules = early, parts.deep.late, elsewhere, vendored, namesake.inner, importlib.import_module(name)
    return ["old", *(each.VERSION for each in modules), inspect.getsource(early).split()[-1].strip("'")]
"""
SETUPS = f"""
import pathlib, time, aiogpu

@aiogpu.function(setup=lambda: float(pathlib.Path("weights").read_text()), {TENSORS})
def model(weight, x):
    return x * weight

@aiogpu.function(setup=lambda: time.sleep(60))
def stuck(_, array):
    array += 1
"""
PARENT = """
import os, subprocess, time, aiogpu

@aiogpu.function
def start():
    if not (forked := os.fork()):
        time.sleep(30)
        os._exit(0)
    return forked, subprocess.Popen(["sleep", "30"]).pid
"""


def write(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def replace_worker(server):
    os.kill(worker := server.children()[0], signal.SIGKILL)
    eventually(lambda: worker not in server.children() and server.get("/v1/status").body["restarts"])


def is_alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.mark.parametrize("change", ["edited", "removed"])
def test_every_worker_runs_the_code_that_the_server_started_with(tmp_path, change):
    modules = "app/parts/early.py", "app/parts/deep/late.py", "app/plugin.py", "library/elsewhere.py"
    modules += "vendor/vendored.py", "vendor/namesake/__init__.py", "vendor/namesake/inner.py"
    files = {"app/app.py": VERSIONS, "app/parts/__init__.py": "", **dict.fromkeys(modules, "VERSION = 'old'")}
    files |= dict.fromkeys(("app/namesake/__init__.py", "app/namesake/inner.py"), "VERSION = 'hidden'")
    files["app/parts/deep/note.txt"] = "a note"
    write(tmp_path, files)
    path = os.pathsep.join(filter(None, (str(tmp_path / "library"), os.environ.get("PYTHONPATH"))))
    with Server(app="app", folder=tmp_path / "app", environment={"PYTHONPATH": path}) as server:
        assert server.post("/v1/jobs", {"function": "resource"}).body["result"] == "a note"
        write(tmp_path, {name: text.replace("old", "newer") for name, text in files.items()})
        for folder in ("app", "library", "vendor") if change == "removed" else ():
            shutil.rmtree(tmp_path / folder)
        job = {"function": "versions", "args": ["plugin"]}
        assert server.post("/v1/jobs", job).body["result"] == ["old"] * 8
        replace_worker(server)
        assert server.post("/v1/jobs", job).body["result"] == ["old"] * 8


def test_a_model_is_ready_only_while_it_is_loaded(tmp_path):
    def readiness():
        return [server.get(path).status for path in ("/v2/models/model/ready", "/v2/health/ready", "/readyz")]

    write(tmp_path, {"app.py": SETUPS})
    with Server(app="app", folder=tmp_path) as server:
        refused(server.post("/v2/models/model/infer", REQUEST), 503, "SetupError", "weights")
        assert readiness() == [400, 400, 503]
        write(tmp_path, {"weights": "3"})
        eventually(lambda: readiness() == [200] * 3)  # with no call
        assert server.post("/v2/models/model/infer", REQUEST).body["outputs"][0]["data"] == [3]
        (tmp_path / "weights").unlink()
        replace_worker(server)
        refused(server.post("/v2/models/model/infer", REQUEST), 503, "SetupError", "weights")
        assert readiness() == [400, 400, 503]


def test_a_stuck_setup_holds_up_only_its_callers_and_not_for_ever(tmp_path):
    write(tmp_path, {"app.py": SETUPS, "weights": "1"})
    with Server(app="app", folder=tmp_path, start_time=5) as server:
        kernel = server.kernel(twice)
        calls = server.post("/v1/jobs/batch?wait=0", {"jobs": [{"function": "stuck", "args": [1]}] * 6}).body["jobs"]
        assert server.post("/v1/jobs", doubling(kernel)).status == 200
        assert server.get(f"/v1/jobs/{calls[0]['id']}").status == 202
        for call in calls:
            refused(server.get(f"/v1/jobs/{call['id']}?wait=30"), 503, "SetupError", "AIOGPU_START_TIME")
        assert server.post("/v1/barrier").status == 204


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGKILL])
def test_a_functions_children_end_with_their_worker_and_with_the_server(tmp_path, ending):
    write(tmp_path, {"app.py": PARENT})
    with Server(app="app", folder=tmp_path, environment={"TMPDIR": str(tmp_path)}) as server:
        for end in (replace_worker, lambda server: server.process.send_signal(ending)):
            children = server.post("/v1/jobs", {"function": "start"}).body["result"]
            assert all(map(is_alive, children))
            end(server)
            for child in children:
                eventually(lambda child=child: not is_alive(child), deadline=10)
