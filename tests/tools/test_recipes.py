"""The recipes that are files, run as the page says."""

import asyncio
import os
import runpy
import socket
import subprocess
import sys

import numpy as np
import pytest
import uvicorn

import aiogpu_client
from serving import Server
from test_docs import ROOT, examples


@pytest.fixture
def folder(tmp_path):
    for mark, source in examples(ROOT / "docs" / "recipes.md"):
        if mark == "file":
            (tmp_path / source.split()[1]).write_text(source)
    return tmp_path


async def test_a_scheduler_in_a_fastapi_app(folder):
    aiohttp = pytest.importorskip("aiohttp")
    server = uvicorn.Server(uvicorn.Config(runpy.run_path(folder / "webapp.py")["app"], ws="none", log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url, serving = f"http://127.0.0.1:{listener.getsockname()[1]}", asyncio.create_task(server.serve([listener]))
        async with aiohttp.ClientSession(url) as http:
            replies = await asyncio.gather(*(http.post("/square", json=[n] * n) for n in range(4)))
            assert [await reply.json() for reply in replies] == [[], [1], [4, 4], [9, 9, 9]]
        server.should_exit = True
        await serving


async def test_a_pytorch_model_behind_a_kernel(folder):
    torch = pytest.importorskip("torch")
    (folder / "seeded.py").write_text("import torch\ntorch.manual_seed(0)\nfrom digits import classify\n")
    pixels = np.random.default_rng(0).integers(0, 256, (8, 28, 28), "uint8")
    torch.manual_seed(0)
    scores = torch.nn.Linear(28 * 28, 10)((torch.from_numpy(pixels).flatten(1) / 255 - 0.13) / 0.31)
    with Server(app="seeded", environment={"PYTHONPATH": os.pathsep.join([str(folder), *sys.path])}) as server:
        async with aiogpu_client.connect(server.url, server.token) as scheduler:
            digits = await runpy.run_path(folder / "read_digits.py")["read_digits"](scheduler, pixels)
    assert digits == scores.argmax(1).tolist()


@pytest.mark.host_only
def test_testing_kernels_on_the_cpu_device(folder):
    environment = {name: value for name, value in os.environ.items() if name != "AIOGPU_DEVICES"}
    result = subprocess.run([sys.executable, "-m", "pytest"], cwd=folder, env=environment, capture_output=True)
    assert b"3 passed" in result.stdout, result.stdout
