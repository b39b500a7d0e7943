"""What needs no running cluster."""

import asyncio
import weakref
from types import SimpleNamespace

import numpy as np
import pytest

from aiogpu import Error
from aiogpu_service.cluster.connection import _environment_for
from aiogpu_service.cluster.ferry import Ferry


def test_a_folder_with_the_name_of_the_app_does_not_hide_it(tmp_path, monkeypatch):
    (tmp_path / "here" / "some_models").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert "working_dir" in _environment_for("some_models.app")
    (app := tmp_path / "some_models.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert _environment_for("some_models")["py_modules"] == [str(app)]


async def test_a_ferry_that_has_ended_holds_no_array():
    ferry, arrays = Ferry(None), [np.zeros(1, "uint8") for _ in range(2)]
    kept = [*map(weakref.ref, arrays)]
    ferry.post((0, b"", [arrays.pop()]))
    ferry.end(Error("its node has died"))
    await asyncio.sleep(0)
    ferry.post((0, b"", [arrays.pop()]))
    assert [each() for each in kept] == [None, None]


async def test_an_actor_that_is_stuck_is_given_up():
    pytest.importorskip("ray")
    from aiogpu_service.cluster.staff import _start_worker

    with pytest.raises(Error, match="stopped answering"):
        await _start_worker(SimpleNamespace(start_worker=asyncio.Event().wait), 0.01)
