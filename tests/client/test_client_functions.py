"""The operator's functions through a client: keywords, nested values, text, batches and `compile`."""

import asyncio

import numpy as np
import pytest

import served_app
from aiogpu import ArgumentError, DependencyError, Graph, each, function, out, read
from aiogpu.protocol.values import MOST_DEPTH
from aiogpu_client import NotFoundError, TooLargeError
from support import inc, twice

VALUES = [
    ["a", "NaN", None],
    ["NaN"],
    b"\x00\xff",
    (),
    {},
    {"a": [(1, 2.5), {"$b": b"c", 3: True}], "$output": 0},
    "naïve",
]


def nest(depth):
    return [nest(depth - 1)] if depth else 1


async def test_values_arrive_and_return_as_they_are(scheduler):
    assert await scheduler.submit("echo", *VALUES) == tuple(VALUES)
    assert await scheduler.submit("keywords", 1, kwargs={"a": VALUES, "b": 2}) == ((1,), {"a": VALUES, "b": 2})
    assert await scheduler.submit("echo", nest(MOST_DEPTH - 1)) == (nest(MOST_DEPTH - 1),)


async def test_a_numpy_number_keeps_its_dtype(scheduler):
    numbers = np.int32(2), np.uint64(2**64 - 1), np.float16(0.5), np.float64("inf"), np.True_, 2, 0.5
    assert await scheduler.submit("type_names", *numbers) == [type(each).__name__ for each in numbers]
    assert await scheduler.submit("echo", [*numbers]) == ([*numbers],)


async def test_a_container_is_taken_as_it_is_at_submit(scheduler):
    given, opened = {"a": [1]}, asyncio.Future()
    job = scheduler.submit("echo", given, after=opened)
    given["a"].append(2)
    opened.set_result(None)
    assert await job == ({"a": [1]},)


async def test_values_over_a_limit_fail_alone(scheduler):
    (cycle := []).append(cycle)
    for value in (nest(MOST_DEPTH + 1), cycle, nest(MOST_DEPTH)):  # The last is too deep only in the result.
        with pytest.raises(ArgumentError, match=f"at most {MOST_DEPTH} deep"):
            await scheduler.submit("echo", value)
    with pytest.raises(ArgumentError, match="limit is 1,024"):
        await scheduler.submit("echo", [*np.ones((1024, 1))])
    with pytest.raises(TooLargeError):
        await scheduler.submit("echo", "a" * (17 << 20))
    for value in ("\ud800", 2**70):
        with pytest.raises(ArgumentError, match="cannot be sent"):
            await scheduler.submit("echo", value)
    assert await scheduler.submit("echo", 1) == (1,)


@pytest.mark.parametrize("n", [2, 100_000])
async def test_arrays_in_keywords_and_containers_are_ordered_and_written(scheduler, n):
    x, y, data = np.ones(n, "float32"), np.zeros(n, "float32"), scheduler.zeros((2, n), "float32")
    scheduler.submit(inc, x, n, threads=n)
    scheduler.submit("add_into", kwargs={"x": read(x), "to": y})
    scheduler.submit("add_into", 1, kwargs={"to": [y]})
    outs = scheduler.submit("add_into", read(y), kwargs={"to": [data[1], out(n, "float32")]})
    assert (await data.get())[:, -1].tolist() == [0, 3]
    assert (set(await outs), set(x), set(y)) == ({3}, {2}, {3})


async def test_a_failure_reaches_the_reader_of_a_nested_array(scheduler):
    data = await scheduler.upload(np.ones(2, "float32"))
    jobs = scheduler.submit("fail", {"x": [data]}), scheduler.submit("times_two", kwargs={"x": data})
    assert [*map(type, await asyncio.gather(*jobs, return_exceptions=True))] == [ValueError, DependencyError]


async def test_a_wrapped_container_is_only_read(scheduler):
    with pytest.raises(ValueError, match="read-only"):
        await scheduler.submit("add_into", 1, kwargs={"to": read([np.ones(2)])})


async def test_text_is_preprocessed_and_a_bad_one_fails_alone(scheduler):
    jobs = [scheduler.submit("count_spaces", text) for text in ("a b", b"a b c", ["a", "b", "c", "d"], "naïve")]
    jobs.append(scheduler.submit("count_spaces", "a", kwargs={"end": "    "}))
    first, second, third, bad, last = await asyncio.gather(*jobs, return_exceptions=True)
    assert [first, second, third, last] == [{"spaces": n} for n in (1, 2, 3, 4)]
    assert "UnicodeEncodeError" in str(bad)


@pytest.mark.parametrize("name", ["batched", "captured", "processed"])
async def test_data_and_views_go_in_and_arrays_come_back(scheduler, name):
    rows = np.arange(12, dtype="float32").reshape(6, 1, 2)
    data = await scheduler.upload(rows)
    assert np.array_equal(await scheduler.map(name, each(data)), 2 * rows)
    assert np.array_equal(await scheduler.submit(name, data), 2 * rows)


async def test_a_function_that_only_reads_fails_no_reader_of_its_arguments(scheduler):
    data = await scheduler.upload(np.ones(2, "float32"))
    bad = scheduler.submit("processed", data, 1, 2)
    assert (await scheduler.submit(twice, data, out(2, "float32"), 2, threads=2)).tolist() == [2, 2]
    with pytest.raises(TypeError):
        await bad


async def test_calls_of_one_function_keep_their_order(scheduler):
    first = scheduler.submit("times_two", 1, after=(opened := asyncio.Future()))
    calls = [scheduler.submit("remember", n, device=0) for n in (first, 3, 4, 5)]
    calls[2].cancel()
    await scheduler.submit("echo")
    opened.set_result(None)
    assert (await calls[-1])[-3:] == [2, 3, 5]


async def test_compile_takes_a_function_and_its_examples(scheduler):
    x = np.ones(3, "float32")
    assert await scheduler.compile("remember") == []
    await scheduler.compile(served_app.count_spaces, "a b")
    await scheduler.compile("captured", x)
    await scheduler.compile("captured", await scheduler.upload(x))
    assert (await scheduler.submit("captured", x)).tolist() == [2, 2, 2]
    for work in ("times_two", twice):
        with pytest.raises(ArgumentError, match="capture=True"):
            await scheduler.compile(work, x)
    with pytest.raises(NotFoundError, match="no function"):
        await scheduler.compile(function(lambda: None))
    with pytest.raises(ArgumentError, match="a name among"):
        await scheduler.compile("absent")


async def test_a_step_of_a_graph_takes_values_but_no_nested_array(scheduler):
    graph, refused = Graph(), Graph()
    graph.add(served_app.fill, {"values": (3, "a")}, graph.output("y", 1, "float32"))
    refused.add(served_app.keywords, [refused.buffer(1, "float32")])
    assert (await scheduler.replay(graph))["y"] == 3
    with pytest.raises(ArgumentError, match="inside a container"):
        await scheduler.replay(refused)
