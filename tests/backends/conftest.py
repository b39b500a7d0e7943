from collections.abc import Iterator

import pytest
from backend_rig import Rig, chosen_backend

from aiogpu.backends.interface import Backend


@pytest.fixture
def backend() -> Iterator[Backend]:
    backend = chosen_backend()
    backend.open()
    yield backend
    backend.close()


@pytest.fixture
def rig(backend: Backend) -> Iterator[Rig]:
    with Rig(backend) as rig:
        yield rig
