"""The GPU arrays, streams and events of CuPy, PyTorch and cuda.core."""

import asyncio
import contextlib
import ctypes
import importlib
import threading
from types import SimpleNamespace

import numpy as np
import pytest
from argument_samples import all_sizes, both_paths, ramp, same

from aiogpu import ArgumentError, DependencyError, Scheduler, each, out, read
from aiogpu.local.plain_eager import PlainEagerCall
from support import held, inc, latch, twice

pytestmark = pytest.mark.gpu_only

LIBRARIES = ["cupy", "torch", "cuda.core"]


@pytest.fixture
def cupy():
    return importlib.import_module("cupy")


@both_paths
async def compiled(scheduler, request):
    if request.param:
        await asyncio.gather(*map(scheduler.compile, (inc, twice)))


@pytest.fixture(params=LIBRARIES[:2])
def library(request, cupy):
    """One face for them all. `stream` is a new one, which does not wait for the default stream."""
    if request.param == "cupy":
        stream = cupy.cuda.Stream(non_blocking=True)
        return SimpleNamespace(
            array=cupy.asarray, stream=stream, handle=stream.ptr, current=lambda: stream, record=stream.record
        )
    if request.param == "torch":
        torch = cuda_torch()
        stream = torch.cuda.Stream()
        return SimpleNamespace(
            array=lambda x: torch.from_numpy(x).cuda(),
            stream=stream,
            handle=stream.cuda_stream,
            current=lambda: torch.cuda.stream(stream),
            record=stream.record_event,
        )
    device = importlib.import_module("cuda.core").Device(0)
    device.set_current()
    stream = device.create_stream()
    return SimpleNamespace(stream=stream, handle=int(stream.handle), record=stream.record)


@pytest.fixture
async def busy(scheduler, cupy):
    """Holds a stream of the caller's until the block ends, and then adds 1 to the first element of `target`."""
    kernel = cupy.RawModule(code=latch.source, name_expressions=["latch"]).get_function("latch")
    words = cupy.cuda.alloc_pinned_memory(16)
    started_and_gate = np.frombuffer(words, np.uint64, 2)

    def launch(handle, address):
        stream = cupy.cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, handle)))
        kernel((1,), (1,), (np.uint64(words.ptr), np.uint64(words.ptr + 8), np.uint64(address)), stream=stream)
        return stream

    @contextlib.contextmanager
    def hold(handle, target=None):
        cupy.cuda.Device().synchronize()
        started_and_gate[:] = 0
        stream = launch(handle, 0 if target is None else target.__cuda_array_interface__["data"][0])
        try:
            yield
        finally:
            started_and_gate[1] = 1
            stream.synchronize()

    # While a stream is held nothing can be loaded, so all that the tests use meanwhile runs once now.
    started_and_gate[:] = 1
    launch(cupy.cuda.Stream.null.ptr, 0).synchronize()
    await asyncio.gather(doubled(scheduler, ramp(4)), doubled(scheduler, cupy.zeros(8, "float32")[::2]))
    return hold


def cuda_torch():
    torch = pytest.importorskip("torch")
    if not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    return torch


def doubled(scheduler, x, **options):
    return scheduler.submit(twice, x, out(4, "float32"), 4, threads=4, **options)


async def is_held_up(scheduler, future):
    """It is still pending after a job that was submitted later has come and gone."""
    same(await doubled(scheduler, ramp(4)), 2 * ramp(4))
    await asyncio.wait([future], timeout=0.02)
    return not future.done()


class Interface:
    """An array that offers nothing but the CUDA array interface."""

    def __init__(self, array, stream=None):
        self._array = array
        self.__cuda_array_interface__ = {**array.__cuda_array_interface__, "version": 3, "stream": stream}


@all_sizes
@pytest.mark.usefixtures("compiled")
async def test_a_gpu_array_and_its_views_are_updated_in_order(scheduler, library, n):
    x = library.array(ramp(2 * n))
    *_, result = await asyncio.gather(
        scheduler.submit(inc, x, 2 * n, threads=2 * n),
        scheduler.submit(inc, x[::2], n, threads=n),
        scheduler.submit(twice, x[n:], x[n:], n, threads=n),
        scheduler.submit(twice, x[1::2], x[1::2], n, threads=n),
        scheduler.submit(twice, x.reshape(2, n).T, out((n, 2), "float32"), 2 * n, threads=2 * n),
    )
    expected = ramp(2 * n) + 1
    expected[::2] += 1
    expected[n:] *= 2
    expected[1::2] *= 2
    assert x.tolist() == expected.tolist()
    same(result, 2 * expected.reshape(2, n).T)


async def test_a_contiguous_gpu_array_is_not_copied(scheduler, library):
    x = library.array(ramp(8))
    await scheduler.submit(twice, x[:4], x[4:], 4, threads=4)
    assert x.tolist() == [0, 1, 2, 3, 0, 2, 4, 6]
    assert not any(scheduler.stats()["bytes_moved"].values())


async def test_reversed_broadcast_and_empty_cupy_arrays(scheduler, cupy):
    x = cupy.asarray(ramp(4))
    await scheduler.submit(twice, ramp(4), x[::-1], 4, threads=4)
    assert x.tolist() == [6, 4, 2, 0]
    assert (await doubled(scheduler, cupy.broadcast_to(x[:2], (2, 2)))).tolist() == [12, 8, 12, 8]
    assert await scheduler.submit(inc, cupy.zeros(0, "float32"), 0, threads=1) is None


@pytest.mark.usefixtures("compiled")
async def test_a_gpu_array_of_the_wrong_type_or_with_a_strided_overlap_is_refused(scheduler, library):
    x = library.array(ramp(8))
    with pytest.raises(ArgumentError, match=r"float32.*float64"):
        await doubled(scheduler, library.array(np.zeros(4)))
    with pytest.raises(ArgumentError, match="overlap"):
        await scheduler.submit(twice, x, x[::2], 4, threads=4)


async def test_a_strided_form_that_recurs_needs_no_thread(scheduler, library, monkeypatch):
    x = library.array(ramp(12))
    await scheduler.submit(inc, x[::3], 4, threads=4)
    monkeypatch.setattr(type(scheduler.devices[0].shared.copiers), "run", None)
    await asyncio.gather(*(scheduler.submit(inc, x[::3], 4, threads=4) for _ in range(5)))
    monkeypatch.undo()
    assert x.tolist() == (ramp(12) + 6 * (np.arange(12) % 3 == 0)).tolist()


def triple(x, fails=False):
    x *= 3
    if fails:
        raise ValueError("on purpose")


async def test_a_plain_call_follows_the_default_stream_and_jobs_follow_it(scheduler, library, busy):
    x = library.array(ramp(4))
    await scheduler.submit(triple, x)
    with busy(0, x):
        call, later = scheduler.submit(triple, x), doubled(scheduler, x)
        assert type(call.task) is PlainEagerCall
        assert await is_held_up(scheduler, call)
    assert (await later).tolist() == [6, 18, 36, 54]


async def test_a_plain_call_that_fails_taints_its_gpu_array(scheduler, library):
    x = library.array(ramp(4))
    jobs = scheduler.submit(triple, x, True), doubled(scheduler, x)
    assert [*map(type, await asyncio.gather(*jobs, return_exceptions=True))] == [ValueError, DependencyError]


async def test_the_cpu_device_refuses_a_gpu_array(library):
    async with Scheduler(["cpu"]) as scheduler:
        with pytest.raises(ArgumentError, match="an array on cuda:0"):
            await scheduler.submit(len, library.array(ramp(4)))


async def test_a_dropped_gpu_array_lasts_until_its_job_ends(scheduler, library):
    gate = asyncio.Future()
    jobs = [doubled(scheduler, library.array(ramp(4) + k), after=gate) for k in range(20)]
    gate.set_result(None)
    for k, job in enumerate(jobs):
        same(await job, 2 * (ramp(4) + k))


async def test_map_over_the_rows_of_a_gpu_array(scheduler, library):
    x = library.array(ramp(1200).reshape(300, 4))
    for _ in range(3):
        await scheduler.map(inc, each(x), 4, threads=4)
    assert x.reshape(-1).tolist() == (ramp(1200) + 3).tolist()


@all_sizes
async def test_upload_and_set_take_gpu_arrays(scheduler, library, n):
    x = library.array(ramp(2 * n))
    data = await scheduler.upload(x[:n])
    same(await data.get(), ramp(n))
    await data.set(x[::2])
    await scheduler.submit(inc, x, n, threads=n)
    same(await data.get(), 2 * ramp(n))


@pytest.mark.parametrize("device", [None, "host"])
async def test_a_function_gets_a_gpu_array_as_it_is(scheduler, library, device):
    x = library.array(ramp(8))[::2]
    assert await scheduler.submit(lambda given: given is x, x, device=device)


@pytest.mark.parametrize("step", [1, 2], ids=["contiguous", "strided"])
async def test_a_gpu_array_is_ordered_after_the_stream_that_was_current(scheduler, library, busy, step):
    x = library.array(ramp(4 * step))
    with busy(library.handle, x):
        with library.current():
            job = doubled(scheduler, x[::step])
        assert await is_held_up(scheduler, job)
    assert (await job).tolist() == [2, 2 * step, 4 * step, 6 * step]


async def test_a_function_is_ordered_after_the_stream_that_was_current(scheduler, library, busy):
    x = library.array(ramp(4))
    with busy(library.handle, x):
        with library.current():
            job = scheduler.submit(lambda: x.tolist())
        assert await is_held_up(scheduler, job)
    assert await job == [1, 1, 2, 3]


async def test_the_cuda_array_interface(scheduler, cupy):
    x = cupy.asarray(ramp(8))
    await asyncio.gather(*(scheduler.submit(inc, Interface(view), 4, threads=4) for view in (x[:4], x[::2])))
    assert x.tolist() == [2, 2, 4, 4, 5, 5, 7, 7]


def read_only_interface(array):
    interface = Interface(array)
    interface.__cuda_array_interface__["data"] = (array.data.ptr, True)
    return interface


class ReadOnlyExporter:
    def __init__(self, array):
        self._array = array
        self.__dlpack_device__ = array.__dlpack_device__

    def __dlpack__(self, **options):
        capsule = self._array.__dlpack__(**options)
        tensor = ctypes.PYFUNCTYPE(ctypes.POINTER(ctypes.c_uint64), ctypes.py_object, ctypes.c_char_p)(
            ("PyCapsule_GetPointer", ctypes.pythonapi)
        )(capsule, b"dltensor_versioned")
        tensor[3] |= 1
        return capsule


@pytest.mark.usefixtures("compiled")
@pytest.mark.parametrize("read_only", [read_only_interface, ReadOnlyExporter])
async def test_a_read_only_gpu_array_is_read_and_never_written(scheduler, cupy, read_only):
    x = cupy.asarray(ramp(4))
    with pytest.raises(ArgumentError, match="read-only"):
        await scheduler.submit(inc, read_only(x), 4, threads=4)
    same(await doubled(scheduler, read_only(x)), 2 * ramp(4))


async def test_the_stream_of_the_cuda_array_interface_is_awaited_without_blocking(scheduler, cupy, busy):
    x, stream = cupy.asarray(ramp(4)), cupy.cuda.Stream(non_blocking=True)
    with busy(stream.ptr, x):
        job = doubled(scheduler, Interface(x, stream.ptr))
        assert await is_held_up(scheduler, job)
    assert (await job).tolist() == [2, 2, 4, 6]


@pytest.mark.parametrize("library", LIBRARIES, indirect=True)
@pytest.mark.parametrize("kind", ["stream", "event"])
async def test_wait_and_after(scheduler, library, busy, kind):
    with busy(library.handle):
        thing = library.stream if kind == "stream" else library.record()
        waiting, job = asyncio.ensure_future(scheduler.wait(thing)), doubled(scheduler, ramp(4), after=thing)
        assert await is_held_up(scheduler, waiting)
        assert await is_held_up(scheduler, job)
    assert await waiting is None
    same(await job, 2 * ramp(4))
    assert await scheduler.wait(thing) is None


async def test_wait_on_the_default_stream(scheduler, cupy, busy):
    with busy(cupy.cuda.Stream.null.ptr):
        waiting = asyncio.ensure_future(scheduler.wait(cupy.cuda.Stream.null))
        assert await is_held_up(scheduler, waiting)
    await waiting


async def test_wait_ignores_what_joins_the_stream_later(scheduler, library, busy):
    waiting = asyncio.ensure_future(scheduler.wait(library.stream))
    with busy(library.handle):
        assert await asyncio.wait_for(waiting, 2) is None


async def test_a_function_has_the_stream_of_its_job_current_in_cupy(scheduler, cupy):
    job = scheduler.submit(lambda: cupy.cuda.get_current_stream().ptr)
    assert (0, await job) == job.stream.__cuda_stream__()


async def test_a_function_has_the_stream_of_its_job_current_in_pytorch(scheduler):
    torch = cuda_torch()
    job = scheduler.submit(lambda: torch.cuda.current_stream().cuda_stream)
    assert (0, await job) == job.stream.__cuda_stream__()


async def test_a_function_ends_only_when_its_gpu_work_has(scheduler, cupy):
    def work(x):
        for _ in range(200):
            x = x + 1
        return x, cupy.cuda.get_current_stream().record()

    result, event = await scheduler.submit(work, read(scheduler.zeros(1 << 24, "float32")))
    assert event.done
    assert (result == 200).all()


async def test_synchronize_covers_the_work_of_the_caller_in_a_stream_of_the_scheduler(scheduler, cupy, busy):
    stream = scheduler.devices[0].transfer_streams[-1]
    handle = cupy.cuda.Stream.from_external(stream).ptr
    with busy(handle):
        waiting = asyncio.ensure_future(stream.synchronize())
        assert await is_held_up(scheduler, waiting)
    await waiting


async def test_an_export_orders_the_stream_of_the_consumer_without_blocking(scheduler, cupy):
    data, stream = await scheduler.upload(ramp(4)), cupy.cuda.Stream(non_blocking=True)
    with stream:
        copy = cupy.zeros(4, "float32")
    stream.synchronize()
    async with held(scheduler, data) as job:
        with stream:
            shared = cupy.from_dlpack(data)
            copy.data.copy_from_device_async(shared.data, 16, stream)
        assert not stream.done
        assert not job.done()
    await scheduler.wait(stream)
    assert copy.tolist() == [1, 1, 2, 3]


async def test_an_export_to_the_host_waits_whichever_stream_is_current(scheduler, cupy):
    data, started, gate = await scheduler.upload(ramp(4)), scheduler.flag(), scheduler.flag()
    job = scheduler.submit(latch, started, gate, data, threads=1)
    await started.wait()
    threading.Timer(0.1, setattr, (gate, "value", 1)).start()
    with cupy.cuda.Stream(non_blocking=True):
        assert np.from_dlpack(data, device="cpu").tolist() == [1, 1, 2, 3]
    await job


async def test_a_flow_holds_the_per_thread_stream_of_its_caller(scheduler, cupy):
    await scheduler.compile(latch)
    started, gate, stream = scheduler.flag(), scheduler.flag(), cupy.cuda.Stream.ptds
    try:
        async with scheduler.flow(stream=stream) as flow:
            flow.submit(latch, started, gate, None, threads=1)
        assert not stream.done
    finally:
        gate.value = 1
