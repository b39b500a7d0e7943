"""Models load ahead of their calls, and new code takes over with nothing lost."""

import os
import signal
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from reload_kit import LOAD, App, await_ready, hang_up, repeating, under_load, version_of
from service_kit import refused
from tenant_kit import serve_tenants, start_gate, values, written

import aiogpu_client
from aiogpu_service.worker.memory import find_shortage
from serving import DEADLINE, Server, eventually
from support import DEVICE, ON_GPU, inc

WARM, COLD = "the spare worker has loaded the models", "the spare worker goes without the models"
ONE_COPY = "take_all_memory()"
GATE = """
@aiogpu.function
def gate(path):
    pathlib.Path(path).touch()
    while os.path.exists(path):
        time.sleep(0.005)
    return os.getpid()
"""
CAPTURED = """
def prepare(x):
    (NOTES / f"prepared-{x.shape[1]}").touch()
    return x

ROWS = (-1, 3), "int32"

@aiogpu.function(capture=True, max_batch=4, preprocess=prepare, inputs={"x": ROWS}, outputs={"y": ROWS})
def captured(x):
    (NOTES / "captured").touch()
    return x + 1
"""


@pytest.fixture
def app(tmp_path):
    return App(tmp_path)


def worker_of(server):
    return server.post("/v1/jobs", {"function": "pid"}).body["result"]


def crash(server):
    refused(server.post("/v1/jobs", {"function": "crash"}), 422, "DeviceFaultError")


def test_models_load_and_are_captured_before_the_server_is_ready(app):
    app.write(1, more=CAPTURED)
    with Server(**app.settings) as server:
        await_ready(server)
        assert [(app.notes / name).exists() for name in ("prepared-3", "captured")] == [True, ON_GPU]
        assert app.loaders(1) == {worker_of(server)}
        with app.holding(1):
            os.kill(worker_of(server), signal.SIGKILL)
            eventually(lambda: len(app.loaders(1)) == 2)
            assert [server.get(path).status for path in ("/healthz", "/readyz", "/v2/health/ready")] == [200, 503, 400]
        await_ready(server)


def test_a_fault_costs_no_loading_before_a_reload_or_after(app):
    with Server(**app.settings, spare=True) as server:
        for version in (1, 2):
            eventually(lambda version=version: server.log.count(WARM) == version)
            (spare,) = app.loaders(version) - {worker := worker_of(server)}
            with app.holding(version), repeating(lambda: server.get("/readyz").status) as (statuses,):
                os.kill(worker, signal.SIGKILL)
                assert (version_of(server), worker_of(server)) == (version, spare)
                eventually(lambda version=version: len(app.loaders(version)) == 3)
                if version == 1:
                    app.write(2)
                    hang_up(server)
            assert set(statuses) == {200}


def test_with_room_for_one_copy_the_spare_goes_without_and_a_reload_makes_calls_wait(app):
    app.write(1, ONE_COPY)
    with Server(**app.settings, spare=True) as server:
        eventually(lambda: COLD in server.log)
        assert "room for one copy" in server.log.partition(COLD)[2].splitlines()[0]
        assert server.get("/readyz").status == 200
        with under_load(server) as versions:
            app.write(2, f"{ONE_COPY}; 1 / 0")
            refused(server.post(LOAD), 422, "ReloadError", "ZeroDivisionError")
            assert version_of(server) == 1
            app.write(3, ONE_COPY)
            assert server.post(LOAD).status == 200
        assert set(versions) == {1, 3}
        assert "calls will wait while the new models load" in server.log


def test_a_spare_does_not_try_models_that_were_measured_as_too_large(app):
    shrinking = """
from aiogpu_service.worker import memory
memory._free_on_host = lambda: (1 if any(NOTES.glob("began-*")) else 9) << 30
"""
    app.write(1, more=shrinking)
    with Server(**app.settings, spare=True) as server:
        eventually(
            lambda: f"{COLD}, so a fault will cost their loading: a copy of the models takes 8,192" in server.log
        )
        worker, spare = server.children()
        assert app.loaders(1) == {worker}
        os.kill(worker, signal.SIGKILL)
        assert (version_of(server), worker_of(server)) == (1, spare)


def test_a_shortage_names_the_memory():
    assert find_shortage([1 << 20, 2 << 20], [2 << 20, 4 << 20]) is None
    assert "2 MiB of GPU memory, and 2 MiB is free" in find_shortage([0, 2 << 20], [0, 2 << 20])


@pytest.mark.parametrize("workers", [1, 2])
def test_reloads_under_load_lose_nothing(app, workers):
    with Server(**app.settings, devices=",".join([DEVICE] * workers), worker_per_device=True) as server:
        await_ready(server)
        with under_load(server) as versions, repeating(lambda: server.get("/readyz").status) as (statuses,):
            app.write(2)
            hang_up(server)
            assert version_of(server) == 2
            eventually(lambda: versions[-1] == 2)
            app.write(3)
            assert (server.post(LOAD).status, version_of(server)) == (200, 3)
        assert (set(versions), set(statuses), server.get("/v1/status").body["restarts"]) == ({1, 2, 3}, {200}, 0)
        eventually(lambda: len(server.children()) == workers)


async def test_a_connected_client_keeps_its_data_and_learns_of_new_functions(app):
    with Server(**app.settings) as server:
        async with aiogpu_client.connect(server.url, server.token) as client:
            await client.submit(inc, data := await client.upload(np.float32([1])), 1, threads=1)
            app.write(2, more=GATE)
            assert server.post(LOAD).status == 200
            assert (await data.get(), "gate" in client.functions) == (2, True)


async def test_a_connected_client_follows_what_a_function_declares(app):
    app.write(1, more="double = aiogpu.function(name='double', max_batch=2)(lambda x: 2 * x)")
    with Server(**app.settings) as server:
        async with aiogpu_client.connect(server.url, server.token) as client:
            x = np.ones(1)
            assert await client.submit("double", x) == 2
            app.write(2, more="@aiogpu.function\ndef double(x): x *= 2")
            assert server.post(LOAD).status == 200
            await client.stats()  # The server's news comes ahead of this reply.
            await client.submit("double", x)
            assert x == 2


def test_a_tenants_own_worker_keeps_its_data(app):
    with serve_tenants({"ann": {"kernels": True}}, **app.settings) as tenants:
        with under_load(tenants.ann) as versions:
            app.write(2)
            hang_up(tenants.operator)
        assert set(versions) == {1, 2}


def test_code_that_does_not_import_or_load_leaves_the_old_serving(app):
    mistakes = [
        ({"more": "def ("}, "SyntaxError"),
        ({"more": "import no_such_module"}, "No module named 'no_such_module'"),
        ({"more": "raise SystemExit('no licence')"}, "no licence"),
        ({"more": "os._exit(1)"}, "died as it started"),
        ({"setup": "open('no_weights')"}, "model did not load: the setup of model failed: FileNotFoundError"),
        ({"setup": "os._exit(1)"}, "died as it loaded"),
    ]
    with Server(**app.settings, spare=True) as server:
        worker = worker_of(server)
        with under_load(server) as versions:
            for mistake, words in mistakes:
                app.write(2, **mistake)
                refused(server.post(LOAD), 422, "ReloadError", words)
            before = server.log.count(WARM)
            hang_up(server, "the reload failed, and the old code goes on serving")
        assert (set(versions), worker_of(server)) == ({1}, worker)
        assert "open('no_weights')" in server.log
        eventually(lambda: server.log.count(WARM) > before and len(server.children()) == 2)
        crash(server)
        assert version_of(server) == 1


def test_reloads_that_are_asked_for_during_one_share_the_next(app):
    with Server(**app.settings) as server, ThreadPoolExecutor() as pool, under_load(server):
        app.write(2)
        with app.holding(2):
            first = pool.submit(server.post, LOAD)
            eventually(lambda: app.loaders(2))
            app.write(3)
            second = pool.submit(server.post, LOAD)
            for _ in range(3):
                server.process.send_signal(signal.SIGHUP)
                assert version_of(server) == 1
        assert [each.result(DEADLINE).status for each in (first, second)] == [200, 200]
        assert (version_of(server), len(app.loaders(3))) == (3, 1)


def test_a_fault_during_a_reload_and_a_reload_during_a_fault(app):
    with Server(**app.settings) as server, ThreadPoolExecutor() as pool:
        uploaded, kernel = server.create("data", {"values": [7], "dtype": "float32"}), server.kernel(inc)
        with repeating(lambda: version_of(server)) as (versions,):
            app.write(2)
            with app.holding(2):
                loading = pool.submit(server.post, LOAD)
                eventually(lambda: app.loaders(2))
                os.kill(worker_of(server), signal.SIGKILL)
                assert version_of(server) == 1
                data = written(server, kernel)
            assert (loading.result(DEADLINE).status, values(server, data)) == (200, [2, 3, 4])

            worker = worker_of(server)
            app.write(3)
            os.kill(worker, signal.SIGKILL)
            assert (server.post(LOAD).status, version_of(server)) == (200, 3)
        assert (versions, values(server, uploaded)) == (sorted(versions), [7])
        eventually(lambda: len(server.children()) == 1)


def test_a_running_job_ends_on_the_old_code_and_holds_up_no_other(app):
    app.write(1, more=GATE)
    with Server(**app.settings) as server, ThreadPoolExecutor() as pool:
        worker, job = worker_of(server), start_gate(server, latch := app.notes / "gate")
        eventually(latch.exists)
        app.write(2, more=GATE)
        loading = pool.submit(server.post, LOAD)
        eventually(lambda: app.loaders(2))
        assert {version_of(server) for _ in range(50)} == {1}
        latch.unlink()
        assert server.get(f"/v1/jobs/{job}?wait=30").body["result"] == worker
        assert (loading.result(DEADLINE).status, version_of(server)) == (200, 2)


def test_a_server_that_stops_abandons_its_reload(app):
    with app.holding(2), Server(**app.settings) as server, ThreadPoolExecutor() as pool:
        app.write(2)
        loading = pool.submit(server.post, LOAD)
        eventually(lambda: app.loaders(2))
        server.process.terminate()
        refused(loading.result(DEADLINE), 503, "ClosedError", "shutting down")
        assert server.process.wait(DEADLINE) == 0
