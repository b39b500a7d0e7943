from collections.abc import Iterator

import pytest
from backend_rig import Rig, chosen_backend, nvrtc

from aiogpu.backends.interface import Backend, Toolchain


@pytest.fixture
def backend() -> Iterator[Backend]:
    backend = chosen_backend()
    backend.open()
    yield backend
    backend.close()


@pytest.fixture
def rig(backend: Backend) -> Iterator[Rig]:
    """On the CPU device, it also compiles every kernel for a GPU."""
    with Rig(backend, nvrtc() if backend.kind == "cpu" else None) as rig:
        yield rig


@pytest.fixture
def gpu_toolchain() -> Toolchain:
    return nvrtc() or pytest.skip("needs NVRTC")


@pytest.fixture(params=["chosen", "nvrtc"])
def toolchain(request: pytest.FixtureRequest) -> Toolchain:
    return request.getfixturevalue("gpu_toolchain") if request.param == "nvrtc" else chosen_backend().toolchain
