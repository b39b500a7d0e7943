"""What needs no running cluster."""

import asyncio
import concurrent.futures
import gc
import os
import random
import weakref
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

from aiogpu import Error
from aiogpu.protocol.messages import Done
from aiogpu_service.api.results import RestCall, Results
from aiogpu_service.ray import archives
from aiogpu_service.ray.actor_client import ActorClient
from aiogpu_service.ray.payloads import Sequencer


def test_a_folder_with_the_name_of_the_app_does_not_hide_it(tmp_path, monkeypatch):
    (tmp_path / "here" / "some_models").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "here")
    assert archives.locate("some_models.app") == [tmp_path / "here"]
    (app := tmp_path / "some_models.py").touch()
    monkeypatch.syspath_prepend(tmp_path)
    assert archives.locate("some_models") == [app]


@pytest.mark.parametrize(
    ("app", "folder", "sent"),
    [
        ("plain", ".", {"plain.py", "package/inner.py", "package/run.sh", "elsewhere"}),
        ("plain", "elsewhere", {"plain.py"}),
        ("package.inner", "elsewhere", {"package/inner.py", "package/run.sh"}),
    ],
)
def test_what_is_sent_to_the_nodes(tmp_path, monkeypatch, app, folder, sent):
    pytest.importorskip("ray")
    for name in ("code/package", "code/elsewhere", "code/venv"):
        (tmp_path / name).mkdir(parents=True)
    for name in ("plain.py", "package/inner.py", "package/run.sh", "package/.key", "large.bin", "venv/python"):
        (tmp_path / "code" / name).touch(0o755)
    (tmp_path / "code/.gitignore").write_text("*.bin")
    monkeypatch.syspath_prepend(tmp_path / "code")
    monkeypatch.chdir(tmp_path / "code" / folder)
    there = Path(archives.unpack(archives.pack(app), str(tmp_path)))
    assert {str(each.relative_to(there)) for each in there.rglob("*")} - {"package"} == sent
    assert all(os.access(there / name, os.X_OK) for name in sent)
    monkeypatch.setattr(archives, "_MOST_BYTES", 10)
    with pytest.raises(Error, match="rayignore"):
        archives.pack(app)


@pytest.mark.parametrize("seed", range(5))
def test_parcels_keep_their_order_however_loads_arrive(seed):
    draw, sender, receiver, sent, loads = random.Random(seed), Sequencer(), Sequencer(), [], []
    for number in range(300):
        attachments = [np.uint8([number % 256, n]) for n in range(draw.choice([0] * 9 + [2]))]
        sent.append((number, draw.randbytes(draw.choice([0, 9, 5000, 40_000, 120_000])), attachments))
        sender.outbox.append(sent[-1])
        loads += [sender.pack_next() for _ in range(draw.choice([0, 0, 0, 1, 2]))]
    loads.append(sender.pack_next())
    draw.shuffle(loads)
    np.testing.assert_equal([envelope for load in loads for envelope in receiver.unpack_in_order(load)], sent)


def actor_with(loads, future):
    """An actor that notes each payload in `loads`, and answers through `future()`."""
    return SimpleNamespace(
        round_trip=SimpleNamespace(remote=lambda load: loads.append(load) or SimpleNamespace(future=future))
    )


async def test_small_jobs_share_a_call():
    actor_client = ActorClient(actor_with(loads := [], concurrent.futures.Future))
    for _ in range(32):
        actor_client.enqueue((0, bytes(4200), ()))
    await asyncio.sleep(0)
    assert [len(load) // 4200 for load in loads] == [32]


async def test_a_reply_is_freed_without_the_collector():
    futures, arrived = [concurrent.futures.Future()], []
    kept = weakref.ref(futures[0])
    actor_client = ActorClient(actor_with([], lambda: futures[0]))
    actor_client._on_payload = arrived.append
    actor_client._round_trip(b"")
    gc.disable()
    try:
        futures.pop().set_result(b"reply")
        await asyncio.sleep(0)
        assert (kept(), arrived) == (None, [b"reply"])
    finally:
        gc.enable()


async def test_a_worker_that_is_starting_fails_with_its_actor():
    (actor_client := ActorClient(None)).end(Error("its node has died"))
    with pytest.raises(Error, match="its node has died"):
        await actor_client.start_worker(0)


async def test_an_actor_client_that_has_ended_holds_no_array():
    actor_client, arrays = ActorClient(None), [np.zeros(1, "uint8") for _ in range(2)]
    kept = [*map(weakref.ref, arrays)]
    actor_client.enqueue((0, b"", [arrays.pop()]))
    actor_client.end(Error("its node has died"))
    await asyncio.sleep(0)
    actor_client.enqueue((0, b"", [arrays.pop()]))
    assert [each() for each in kept] == [None, None]


def test_a_result_that_is_kept_lets_go_of_what_it_came_with():
    rest_call, load = RestCall("", results := Results(60, 1 << 20, bool, copies=True)), np.arange(100, dtype="uint8")
    rest_call.reply(None, Done(0), [load[7:9]])
    load = weakref.ref(load)
    results.tidy()
    assert (load(), results.find(rest_call.id).attachments[0].tolist()) == (None, [7, 8])


async def test_an_actor_that_is_stuck_is_given_up():
    pytest.importorskip("ray")
    from aiogpu_service.ray.actor_pool import _in_time

    with pytest.raises(Error, match="stopped answering"):
        await _in_time(asyncio.Event().wait(), 0.01)
