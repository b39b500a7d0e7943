"""What is particular to a flow on a server. test_core_behaviour.py runs the rest."""

import numpy as np
import pytest

from aiogpu import ArgumentError, read, rw
from support import inc


@pytest.mark.parametrize("deferred", [False, True])
async def test_the_operators_functions_are_tasks(scheduler, deferred):
    xs = np.ones(4, "float32")
    async with scheduler.flow(deferred=deferred) as flow:
        x = flow.data(xs)
        flow.submit("triple", rw(x))
        flow.submit(inc, x, 4, threads=4)
        flow.submit("triple", rw(x), flow.token(), device="host")
        assert (await flow.submit("scale", read(x), 2))["scaled"].tolist() == [24] * 4
    assert xs.tolist() == [12] * 4
    assert 'label="triple"' in flow.dot()


async def test_the_callers_functions_are_refused(scheduler):
    async with scheduler.flow() as flow:
        flow.submit(print, flow.data(np.ones(4)))
        with pytest.raises(ArgumentError, match="operator's functions"):
            await flow.fence()
