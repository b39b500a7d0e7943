"""The AES-CTR and nearest-neighbour examples."""

import asyncio
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest

import aiogpu_client
from aiogpu.kernels.program import build
from costs import SHORT, fix_cost

EXAMPLES = Path(__file__).parents[1] / "examples"
SMALL = {"aes_ctr": ["--records", "100"], "nearest": ["--vectors", "3000", "--queries", "70"]}

# NIST SP 800-38A, F.5.1
KEY = bytes.fromhex("2b7e151628aed2a6abf7158809cf4f3c")
NONCE, COUNTER = 0xF0F1F2F3F4F5F6F7, 0xF8F9FAFBFCFDFEFF
PLAINTEXT = bytes.fromhex(
    "6bc1bee22e409f96e93d7e117393172a ae2d8a571e03ac9c9eb76fac45af8e51"
    "30c81c46a35ce411e5fbc1191a0a52ef f69f2445df4f9b17ad2b417be66c3710"
)
CIPHERTEXT = bytes.fromhex(
    "874d6191b620e3261bef6864990db6ce 9806f66b7970fdff8617187bb9fffdff"
    "5ae4df3edbd5d35e5b4f09020db03eab 1e031dda2fbe03d1792170a0f3009cee"
)


def load(name):
    if name == "aes_ctr":
        pytest.importorskip("cryptography")
    return SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


@pytest.fixture(scope="module")
def aes():
    return load("aes_ctr")


@pytest.fixture(scope="module")
def nearest():
    return load("nearest")


@pytest.fixture(params=["local", "remote"])
async def anywhere(request, scheduler, server):
    if request.param == "local":
        yield scheduler
    else:
        async with aiogpu_client.connect(server.url, server.token) as client:
            yield client


@pytest.mark.parametrize("is_remote", [False, True], ids=["local", "remote"])
@pytest.mark.parametrize("name", SMALL)
async def test_an_example_checks_itself(name, is_remote, server, monkeypatch, capsys):
    monkeypatch.setenv("AIOGPU_TOKEN", server.token)
    monkeypatch.setattr(sys, "argv", [name, *SMALL[name], *(["--url", server.url] if is_remote else [])])
    await load(name).main()
    assert "equal to" in capsys.readouterr().out


@pytest.mark.parametrize(
    ("name", "reference", "wrong"),
    [("aes_ctr", "encrypt_with_cryptography", b""), ("nearest", "search_with_numpy", np.zeros((70, 2)))],
    ids=list(SMALL),
)
async def test_an_example_fails_if_the_results_differ(name, reference, wrong, monkeypatch):
    main = load(name).main
    monkeypatch.setitem(main.__globals__, reference, lambda *_: wrong)
    monkeypatch.setattr(sys, "argv", [name, *SMALL[name]])
    with pytest.raises(SystemExit, match="differ"):
        await main()


@pytest.mark.parametrize("name", SMALL)
def test_a_kernel_compiles_for_a_gpu_and_can_share_a_launch(name):
    pytest.importorskip("cuda.bindings.nvrtc")
    from aiogpu.backends.cuda.nvrtc import Nvrtc

    for arch in ("sm_75", "sm_90"):
        assert build(load(name).KERNEL, Nvrtc(arch), batched=True).has_batched_entry


async def test_the_nist_vector_both_ways(aes, anywhere):
    tables = await anywhere.upload(aes.make_tables(KEY))
    ciphertext = await aes.encrypt(anywhere, tables, NONCE, np.frombuffer(PLAINTEXT, np.uint8), COUNTER)
    assert ciphertext.tobytes() == CIPHERTEXT
    assert (await aes.encrypt(anywhere, tables, NONCE, ciphertext, COUNTER)).tobytes() == PLAINTEXT


@pytest.mark.parametrize(
    ("nonce", "counter"),
    [(1, 0), (1, 2**32 - 1), (1, 2**64 - 1), (2**64 - 1, 2**64 - 1)],
    ids=["no carry", "past 32 bits", "into the nonce", "round to zero"],
)
async def test_edge_sizes_and_carries(aes, anywhere, nonce, counter):
    sizes = 0, 1, 15, 16, 17, 16 * aes.THREADS, 16 * aes.THREADS + 1, 300_001
    records = [np.random.default_rng(size).integers(256, size=size, dtype=np.uint8) for size in sizes]
    tables = await anywhere.upload(aes.make_tables(KEY))
    results = await asyncio.gather(*(aes.encrypt(anywhere, tables, nonce, each, counter) for each in records))
    for record, result in zip(records, results, strict=True):
        assert result.tobytes() == aes.encrypt_with_cryptography(KEY, nonce, record, counter)


async def test_records_of_mixed_sizes_share_launches(aes, scheduler):
    tables, records = await scheduler.upload(aes.make_tables(KEY)), aes.make_records(200)
    await fix_cost(scheduler, SHORT, aes.KERNEL)
    before = scheduler.stats()["launches"]
    await asyncio.gather(*(aes.encrypt(scheduler, tables, *each) for each in enumerate(records)))
    assert scheduler.stats()["launches"] - before < len(records) / 4


@pytest.mark.parametrize(("vector_count", "query_count"), [(1, 1), (255, 64), (256, 65), (16385, 3)])
async def test_nearest_at_the_edges_of_blocks_and_groups(nearest, scheduler, vector_count, query_count):
    vectors, queries = nearest.make_vectors(vector_count, 0), nearest.make_vectors(query_count, 1)
    queries[-1] = vectors[-1]
    distances = ((queries[:, None].astype(int) - vectors) ** 2).sum(axis=2)
    expected = np.stack([distances.argmin(axis=1), distances.min(axis=1)], axis=-1).tolist()
    assert (await nearest.search(scheduler, await scheduler.upload(vectors), queries)).tolist() == expected
    assert nearest.search_with_numpy(vectors, queries).tolist() == expected


@pytest.mark.parametrize("value", [0, 255])
async def test_the_first_of_equals_wins_even_at_the_greatest_distance(nearest, scheduler, value):
    vectors, queries = np.full((17000, 128), value, np.uint8), np.uint8([[value] * 128, [255 - value] * 128])
    expected = [[0, 0], [0, 128 * 255**2]]
    assert (await nearest.search(scheduler, await scheduler.upload(vectors), queries)).tolist() == expected
    assert nearest.search_with_numpy(vectors, queries).tolist() == expected
