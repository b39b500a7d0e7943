import gc
import importlib
import os

import hypothesis
import numpy as np
import pytest

from aiogpu import Scheduler
from serving import Server
from support import DEVICE, ON_GPU

np.row_stack = np.vstack  # numba-cuda 0.30 compiles nothing under NumPy 2.5 without this.
# OpenBLAS's threads would spin for 0.1 s in each of the many processes that the tests start.
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "4")
hypothesis.settings.register_profile("seeded", derandomize=True, deadline=None, suppress_health_check=["too_slow"])
hypothesis.settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    absent = "host_only" if ON_GPU else "gpu_only"
    for item in items:
        if item.get_closest_marker(absent):
            item.add_marker(pytest.mark.skip(reason=absent))


@pytest.fixture(scope="module", autouse=True)
def _frozen_heap():
    """Many tests collect garbage. Each collection would otherwise walk all the tests, and PyTorch and Ray too."""
    gc.collect()
    gc.freeze()


@pytest.fixture
async def scheduler():
    async with Scheduler([DEVICE]) as scheduler:
        yield scheduler


@pytest.fixture
async def pair():
    """A scheduler with two devices."""
    async with Scheduler([DEVICE, DEVICE]) as scheduler:
        yield scheduler


@pytest.fixture(params=["cupy", "torch"])
def to_gpu(request):
    """Copies an array to the GPU in each library, and leaves that library's stream idle."""
    library = importlib.import_module(request.param)

    def copy(array):
        copied = library.asarray(array) if request.param == "cupy" else library.from_numpy(array).cuda()
        copied.tolist()
        return copied

    return copy


@pytest.fixture(scope="session")
def server():
    """For tests that leave it as they found it."""
    with Server(app="served_app") as server:
        yield server


@pytest.fixture(autouse=True)
def _a_server_for_the_docs(request, monkeypatch):
    page = getattr(request.node, "callspec", None) and request.node.callspec.params.get("page")
    if page and "aiogpu serve" in page.read_text(encoding="utf-8"):
        server = request.getfixturevalue("server")
        monkeypatch.setenv("AIOGPU_URL", server.url)
        monkeypatch.setenv("AIOGPU_TOKEN", server.token)
