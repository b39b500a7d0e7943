"""A short job that is awaited alone is launched by its await, with no turn of the loop."""

import pytest
from scheduler_kit import double, eventually, ones

from aiogpu.tasks import express
from costs import LONG, SHORT, fix_cost
from support import twice


@pytest.mark.parametrize(("seconds", "expected"), [(SHORT, [True]), (LONG, [])], ids=["short", "long"])
async def test_only_a_short_job_is_launched_inline(scheduler, monkeypatch, seconds, expected):
    sent, send = [], express.Express._send

    def record(*arguments):
        sent.append(send(*arguments))
        return sent[-1]

    await fix_cost(scheduler, seconds, twice)
    monkeypatch.setattr(express, "_STREAK", 60)
    await double(scheduler, ones())  # It shows that jobs come one at a time.
    await eventually(lambda: scheduler.devices[0].is_calm)
    monkeypatch.setattr(express.Express, "_send", record)
    assert set(await double(scheduler, 3 * ones())) == {6}
    assert sent == expected
