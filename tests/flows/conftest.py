import importlib.util

import pytest

from aiogpu.flow import bodies
from aiogpu.kernels.program import build
from support import ON_GPU


@pytest.fixture(scope="session")
def compile_for_a_gpu():
    """On the CPU device, where NVRTC is installed. Otherwise it does nothing."""
    if ON_GPU or not importlib.util.find_spec("cuda"):
        return lambda kernel: None
    from aiogpu.backends.cuda.nvrtc import Nvrtc

    nvrtc, programs = Nvrtc("sm_90"), {}
    return lambda kernel: programs.get(kernel) or programs.setdefault(kernel, build(kernel, nvrtc, batched=False))


@pytest.fixture(autouse=True)
def _bodies_compile_for_a_gpu_too(compile_for_a_gpu, monkeypatch):
    kernels, make = set(), bodies._kernel

    def record(*description):
        kernels.add(kernel := make(*description))
        return kernel

    monkeypatch.setattr(bodies, "_kernel", record)
    yield
    for kernel in kernels:
        if "undeclared" not in kernel.source:
            compile_for_a_gpu(kernel)
