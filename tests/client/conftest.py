import pytest

import aiogpu_client
from serving import TOKEN


@pytest.fixture
async def scheduler(server):
    async with aiogpu_client.connect(server.url, TOKEN) as scheduler:
        yield scheduler


@pytest.fixture(params=["fused", "while"])
def engine(request):
    return request.param
