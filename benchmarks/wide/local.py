"""What only the library can do: arrays that are on the GPU, host functions, waits, and short jobs beside long ones."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Callable
from typing import Any

import numpy as np

from aiogpu import Scheduler, out, rw
from benchmarks.harness import Result, briefly, expect, latency, side_by_side
from benchmarks.jobs import SIZE, polled_event
from benchmarks.kernels import in_cupy, inc, spin, twice_in_cupy
from benchmarks.wide.cases import LARGE, SMALL, in_bytes, kernel_named, numbers

_LONG = 50_000_000  # nanoseconds


async def local(scheduler: Scheduler) -> AsyncIterator[Result]:
    for group in (on_the_gpu, on_the_host, all_at_once, beside_long_jobs):
        async for result in group(scheduler):
            yield result


async def _compare(
    label: str, ours: Callable[[], Any], theirs: Callable[[], Any], check: Callable[[Any], None], calls: int = 1
) -> Result:
    times = await briefly(latency(ours, calls, check), latency(theirs, calls, check), calls=calls)
    return Result(label, "us", *times, at_most=1)


def _counts_up(read_last: Callable[[], Any]) -> Callable[[Any], None]:
    """Both sides add one to the same array."""
    values = itertools.count(int(read_last()) + 1)
    return lambda _: expect(float(read_last()), next(values))


async def _polled() -> None:
    import cupy

    event = cupy.cuda.get_current_stream().record()
    while not event.done:
        await asyncio.sleep(0)


async def _inc_in_cupy(array: Any) -> None:
    import cupy

    packed = cupy.ascontiguousarray(array)
    in_cupy("inc")((-(-array.size // 256),), (256,), (packed, np.int32(array.size)))
    if packed is not array:
        array[...] = packed
    await _polled()


async def _add_one(array: Any) -> None:
    array += 1
    await _polled()


def _plus_one(array: Any) -> None:
    array += 1


async def on_the_gpu(scheduler: Scheduler) -> AsyncIterator[Result]:
    """The baseline polls an event, so it blocks the loop no more than we do."""
    import cupy
    import torch

    for n in (SMALL, LARGE):
        arrays = {"a CuPy array": cupy.zeros(n, "f4"), "a strided CuPy array": cupy.zeros(3 * n, "f4")[::3]}
        for label, x in (arrays | {"a CUDA tensor": torch.zeros(n, device="cuda")}).items():
            as_cupy = cupy.from_dlpack if torch.is_tensor(x) else lambda array: array
            yield await _compare(
                f"a kernel on {label}, {in_bytes(n)}",
                lambda x=x, n=n: scheduler.submit(inc, x, n, threads=n),
                lambda x=x, as_cupy=as_cupy: _inc_in_cupy(as_cupy(x)),
                _counts_up(lambda x=x: x[-1]),
                10,
            )
            if "strided" not in label:
                yield await _compare(
                    f"a function on {label}, {in_bytes(n)}",
                    lambda x=x: scheduler.submit(_plus_one, x),
                    lambda x=x: _add_one(x),
                    _counts_up(lambda x=x: x[-1]),
                    10,
                )

    x = cupy.zeros(SMALL, "f4")

    def awaited() -> Any:
        _plus_one(x)
        return scheduler.wait(cupy.cuda.get_current_stream())

    yield await _compare("a wait for CuPy's stream", awaited, lambda: _add_one(x), _counts_up(lambda: x[-1]), 10)


async def on_the_host(scheduler: Scheduler) -> AsyncIterator[Result]:
    import cupy
    import torch

    for n in (SMALL, LARGE):
        x, tensor = np.zeros(n, "f4"), torch.zeros(n)

        def in_place(array: Any) -> None:
            there = cupy.asarray(array)
            in_cupy("inc")((-(-array.size // 256),), (256,), (there, np.int32(array.size)))
            there.get(out=array)

        for label, ours, theirs in (("a NumPy array", x, x), ("a CPU tensor", tensor, tensor.numpy())):
            yield await _compare(
                f"in place on {label}, {in_bytes(n)}",
                lambda ours=ours, n=n: scheduler.submit(inc, ours, n, threads=n),
                lambda theirs=theirs: in_place(theirs),
                _counts_up(lambda theirs=theirs: theirs[-1]),
                10 if n == SMALL else 1,
            )

        values = numbers(n)
        data, array = await scheduler.upload(values), cupy.asarray(values + 1)
        await scheduler.submit(inc, data, n, threads=n)
        yield await _compare(
            f"a get from the GPU, {in_bytes(n)}",
            data.get,
            array.get,
            lambda got, values=values: expect(got[-99:], values[-99:] + 1),
            10 if n == SMALL else 1,
        )

    x = np.zeros(SMALL, "f4")
    yield await _compare(
        "a host function, against to_thread",
        lambda: scheduler.submit(_plus_one, rw(x), device="host"),
        lambda: asyncio.to_thread(_plus_one, x),
        _counts_up(lambda: x[-1]),
        10,
    )


async def all_at_once(scheduler: Scheduler) -> AsyncIterator[Result]:
    sizes = np.geomspace(1, 30_000, 500).astype(int).tolist()
    for label, arrays, names in (
        ("500 jobs of 4 B to 120 kB", [numbers(size) for size in sizes], ["twice"]),
        ("500 jobs of fifty kernels", [numbers(SMALL)] * 500, [f"twice_{n}" for n in range(50)]),
    ):
        pairs = list(zip(itertools.cycle(map(kernel_named, names)), arrays))
        yield await _compare(
            f"{label}, all at once",
            lambda pairs=pairs: asyncio.gather(
                *(scheduler.submit(kernel, x, out(x.size, "float32"), x.size, threads=x.size) for kernel, x in pairs)
            ),
            lambda arrays=arrays: [twice_in_cupy(x) for x in arrays],
            lambda results, arrays=arrays: expect(np.concatenate(results), 2 * np.concatenate(arrays)),
        )


async def beside_long_jobs(scheduler: Scheduler) -> AsyncIterator[Result]:
    """The baseline's author has put the long kernels on a stream of their own."""
    import cupy

    data, array, polled = scheduler.zeros(SIZE, "f4"), cupy.zeros(SIZE, "f4"), polled_event()
    took, stream, calls = scheduler.zeros(1, "i8"), cupy.cuda.Stream(non_blocking=True), 100
    arguments, rounds = (np.int64(_LONG), cupy.zeros(1, "i8")), itertools.count()

    async def ours() -> float:
        long = scheduler.submit(spin, _LONG, took, threads=1)
        median = await latency(lambda: scheduler.submit(inc, data, SIZE, threads=SIZE), calls)()
        await long
        expect(await data.get(), calls * (next(rounds) + 1))
        return median

    async def theirs() -> float:
        in_cupy("spin")((1,), (1,), arguments, stream=stream)
        median = await latency(lambda: polled(array), calls)()
        stream.synchronize()
        return median

    yield Result("a tiny job beside one of 50 ms", "us", *await side_by_side(ours, theirs, rounds=3), at_most=1)
