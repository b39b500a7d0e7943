"""What a graph accepts and refuses, as a replay and as a resident alike."""

import gc

import numpy as np
import pytest
from graph_kit import N, agree, doubler, equal, flip, frame, summer

import aiogpu
from aiogpu import ArgumentError, CompileError, Graph, Kernel, each, out, read, write
from support import ON_GPU, held, inc, saxpy, twice


@pytest.fixture(params=["replay", "resident"])
def once(request, scheduler):
    async def run(graph, **inputs):
        if request.param == "replay":
            return await scheduler.replay(graph, **inputs)
        async with scheduler.resident(graph, engine="while") as resident:
            return await resident.step(**inputs)

    return run


def ported():
    graph = Graph()
    return graph, graph.input("x", N, "float32"), graph.output("y", N, "float32")


def double_into(x, y):
    y[...] = 2 * x


async def later(x):
    x += 1


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda graph: graph.output("x", N, "float32"), "already has.*'x'"),
        (lambda graph: graph.input("", N, "float32"), "name"),
        (lambda graph: graph.input(3, N, "float32"), "name"),
        (lambda graph: graph.input("z", -1, "float32"), "shape"),
        (lambda graph: graph.input("z", N, object), "object"),
        (lambda graph: graph.buffer(3, "float32", init=[1, 2], name="z"), "'z'"),
        (lambda graph: graph.buffer(3, "int32", init=0.5, name="z"), "'z'"),
        (lambda graph: graph.buffer(1, [("a", "int32"), ("b", "float32")], init=[0], name="z"), "'z'.*struct"),
        (lambda graph: graph.add("twice"), "Kernel or a function"),
        (lambda graph: graph.add(twice), "threads"),
        (lambda graph: graph.add(double_into, threads=1), "function"),
        (lambda graph: graph.add(later, graph.ports["y"]), "coroutine"),
        (lambda graph: graph.add(inc, out(N, "float32"), N, threads=N), "out"),
        (lambda graph: graph.add(inc, each([frame(0)]), N, threads=N), "each"),
    ],
)
def test_a_mistake_is_refused_at_once_and_changes_nothing(mistake, message):
    graph = doubler()
    with pytest.raises(ArgumentError, match=message):
        mistake(graph)
    assert (list(graph.ports), len(graph.steps)) == (["x", "y"], 1)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (lambda graph, x, y: (x, y), "3 arguments"),
        (lambda graph, x, y: (graph.buffer(N, "float64"), y, N), "float32.*float64"),
        (lambda graph, x, y: (x, y, 2.5), "int n"),
        (lambda graph, x, y: (x, y, x), "int n"),
        (lambda graph, x, y: (x, y, graph.buffer((), "int64")), "int32.*int64"),
        (lambda graph, x, y: (x, frame(0), N), "constant"),
        (lambda graph, x, y: (doubler().ports["x"], y, N), "another graph"),
    ],
)
async def test_a_step_that_does_not_fit_is_named(once, arguments, message):
    graph, x, y = ported()
    graph.add(twice, *arguments(graph, x, y), threads=N, name="the guilty one")
    with pytest.raises(ArgumentError, match=f"the guilty one.*{message}"):
        await once(graph, x=frame(0))
    assert equal((await once(doubler(), x=frame(0)))["y"], 2 * frame(0))


async def test_a_step_that_does_not_compile_is_named(once):
    graph = Graph()
    graph.add(Kernel("__global__ void broken() { undeclared = 1; }"), threads=1)
    with pytest.raises(CompileError, match=r"(?s)broken.*undeclared"):
        await once(graph)


async def test_only_a_graph_is_taken(once):
    with pytest.raises(ArgumentError, match="Graph"):
        await once(twice)


async def test_a_graph_may_have_no_steps_and_empty_ports(once):
    assert await once(Graph()) == {}
    assert (await once(doubler(0), x=frame(0, 0)))["y"].shape == (0,)


@pytest.mark.parametrize("init", [None, 3, list(range(N)), frame(0.5), frame(0, 2 * N)[::2]])
async def test_a_buffer_starts_as_its_init(once, init):
    outputs = await once(summer(init=init), x=frame(1))
    assert equal(outputs["y"], 2 * (frame(1) + (0 if init is None else init)))


async def test_what_no_step_writes_is_zero(once):
    graph, x, y = ported()
    graph.output("unused", (2, 3), "int16")
    graph.add(twice, x, y, 2, threads=N)
    outputs = await once(graph, x=frame(1))
    assert outputs["y"].tolist() == [2, 4] + [0] * (N - 2)
    assert (outputs["unused"].dtype, outputs["unused"].tolist()) == (np.int16, [[0] * 3] * 2)


@pytest.mark.parametrize("kind", ["array", "strided", "list", "the large result of a job"])
async def test_a_constant_has_the_value_that_it_had_when_added(scheduler, once, kind):
    constant = {"array": frame(1), "strided": frame(1, 2 * N)[::-2], "list": frame(1).tolist()}.get(kind)
    for _ in range(0 if constant is not None else 2):  # A size that recurs comes back in pinned memory.
        constant = await scheduler.submit(twice, frame(1), out(1 << 20, "float32"), N, threads=N)
    expected, graph = 2 * np.array(constant[:N]), Graph()
    graph.add(twice, constant, graph.output("y", N, "float32"), N, threads=N)
    constant[0] = -1
    assert equal((await once(graph))["y"], expected)


@pytest.mark.parametrize("ending", ["freed", "dropped"])
async def test_data_that_a_graph_uses_may_go(scheduler, once, ending):
    graph, weights = Graph(), await scheduler.upload(frame(5))
    graph.add(twice, weights, graph.output("y", N, "float32"), N, threads=N)
    for _ in range(2):
        if ending == "freed" and weights is not None:
            weights.free()
        weights = None
        gc.collect()
        others = [await scheduler.upload(frame(-9)) for _ in range(4)]  # They would take its place.
        await scheduler.map(inc, each(others), N, threads=N)
        assert equal((await once(graph))["y"], 2 * frame(5))


async def test_data_that_is_already_freed_is_refused(scheduler):
    graph, weights = Graph(), await scheduler.upload(frame(5))
    weights.free()
    with pytest.raises(aiogpu.DataLostError):
        graph.add(twice, weights, graph.output("y", N, "float32"), N, threads=N)


async def test_data_of_another_scheduler_is_refused(pair, once):
    graph = Graph()
    graph.add(twice, await pair.upload(frame(5)), graph.output("y", N, "float32"), N, threads=N)
    with pytest.raises(ArgumentError, match="another scheduler"):
        await once(graph)


async def test_a_pinned_array_is_used_where_it_is(scheduler, once):
    graph, live = Graph(), scheduler.pinned(N, "float32")
    graph.add(twice, live, graph.output("y", N, "float32"), N, threads=N)
    live[:] = frame(7)
    assert equal((await once(graph))["y"], 2 * frame(7))


async def test_a_pinned_array_orders_steps(scheduler, engine):
    size, graph = 4096, Graph()
    between = scheduler.pinned(size, "float32")
    graph.add(twice, graph.input("x", size, "float32"), between, size, threads=size)
    graph.add(flip, between, graph.output("y", size, "float32"), size, threads=size)
    async with scheduler.resident(graph, engine=engine) as resident:
        for value in range(10):
            assert equal((await resident.step(x=frame(value, size)))["y"], 2 * frame(value, size)[::-1])


async def test_a_step_may_write_an_input_and_the_callers_array_keeps_its_values(once):
    graph, x, y = ported()
    graph.add(inc, x, N, threads=N)
    graph.add(twice, x, y, N, threads=N)
    given = frame(0)
    assert equal((await once(graph, x=given))["y"], 2 * frame(1))
    assert equal(given, frame(0))


async def test_a_copy_grows_on_its_own(once):
    graph = doubler()
    longer = graph.copy()
    longer.add(inc, longer.ports["y"], N, threads=N)
    assert equal((await once(longer, x=frame(0)))["y"], 2 * frame(0) + 1)
    assert equal((await once(graph, x=frame(0)))["y"], 2 * frame(0))


async def test_functions_are_steps_among_kernels(scheduler):
    def blend(x, gain, state, y):
        state += gain * (x + 1)  # with temporaries
        y[...] = state[::-1]

    graph, x, y = ported()
    doubled, state = graph.buffer(N, "float32"), graph.buffer(N, "float32", init=1)
    graph.add(twice, x, doubled, N, threads=N)
    graph.add(blend, read(doubled), graph.input("gain", (), "float32"), state, write(y))
    graph.add(saxpy, 2, x, y, N, threads=N)
    _, stats = await agree(scheduler, graph, [{"x": frame(n), "gain": n} for n in range(3)], "while")
    assert "blend is a function" in stats["reason"]


async def test_a_function_with_a_setup_is_a_step(once):
    @aiogpu.function(setup=lambda: 3)
    def scale(factor, x, y):
        y[...] = factor * x

    graph, x, y = ported()
    graph.add(scale, read(x), y)
    assert equal((await once(graph, x=frame(1)))["y"], 3 * frame(1))


@pytest.mark.parametrize("kind", ["array", "Data"])
async def test_a_function_cannot_change_a_constant(scheduler, kind):
    """The CPU device refuses it, and on a GPU it changes a copy."""

    def spoil(constant, y):
        y[...] = constant
        constant += 1

    constant = frame(1) if kind == "array" else await scheduler.upload(frame(1))
    graph, _, y = ported()
    graph.add(spoil, constant, y)
    if not ON_GPU:
        with pytest.raises(ArgumentError, match=r"spoil.*read-only"):
            await scheduler.replay(graph, x=frame(0))
        return
    assert equal((await scheduler.replay(graph, x=frame(0), times=3))["y"], frame(1))
    async with scheduler.resident(graph) as resident:
        assert equal([(await resident.step(x=frame(0)))["y"] for _ in range(3)], [frame(1)] * 3)


async def test_a_function_reads_its_constants(scheduler):
    def weigh(x, copied, in_place, y):
        y[...] = x * copied + in_place

    graph, x, y = ported()
    graph.add(weigh, x, await scheduler.upload(frame(2)), read(frame(3)), y)
    expected, _ = await agree(scheduler, graph, [{"x": frame(n)} for n in range(2)], "while")
    assert equal(expected[1]["y"], frame(1) * frame(2) + frame(3))


async def test_a_function_that_raises_is_refused_with_the_reason(once):
    graph, x, _ = ported()
    graph.add(lambda x: x.reshape(7, 7), x, name="reshaping")
    with pytest.raises(ArgumentError, match=r"reshaping.*ValueError") as refusal:
        await once(graph, x=frame(0))
    assert isinstance(refusal.value.__cause__, ValueError)


@pytest.mark.gpu_only
@pytest.mark.parametrize("kind", ["download", "branch", "mask", "synchronize"])
async def test_what_cuda_cannot_capture_is_refused_with_the_reason(once, kind):
    import cupy

    functions = {
        "download": lambda x: x.get(),
        "branch": lambda x: x[0] > 0 or x.fill(1),
        "mask": lambda x: x[x > 0],
        "synchronize": lambda x: cupy.cuda.get_current_stream().synchronize(),
    }
    graph, x, _ = ported()
    graph.add(functions[kind], x, name=kind)
    with pytest.raises(ArgumentError, match=rf"{kind}.*cannot be captured.*: \w+"):
        await once(graph, x=frame(0))
    graph, x, y = ported()
    graph.add(double_into, x, y)
    assert equal((await once(graph, x=frame(0)))["y"], 2 * frame(0))


@pytest.mark.gpu_only
async def test_a_function_is_called_only_at_the_build_and_keeps_its_temporaries(scheduler):
    import cupy

    def polynomial(x, y):
        calls.append(1)
        y[...] = (x + 1) * (x + 2)

    calls, (graph, x, y) = [], ported()
    graph.add(polynomial, x, y)
    async with scheduler.resident(graph) as resident:
        bystanders = [cupy.full(N, 7, "float32") for _ in range(8)]
        for value in range(3):
            assert equal((await resident.step(x=frame(value)))["y"], frame(value + 1) * frame(value + 2))
    assert calls == [1, 1]  # The second call looks for work that escapes.
    assert equal([array.get() for array in bystanders], 7)


@pytest.mark.gpu_only
async def test_a_cupy_array_is_a_constant(once):
    import cupy

    graph = Graph()
    graph.add(twice, cupy.asarray(frame(3)), graph.output("y", N, "float32"), N, threads=N)
    assert equal((await once(graph))["y"], 2 * frame(3))


async def test_an_array_or_a_tuple_of_lists_is_a_constant_as_it_was_at_add(once):
    spread = Kernel("__global__ void spread(float2 v, const float* x, float* y) { *y = v.x + v.y + x[0]; }")
    graph, vector, row = Graph(), np.float32([1, 2]), [4]
    graph.add(spread, vector, (row,), graph.output("y", 1, "float32"), threads=1)
    vector[0] = row[0] = 100
    assert (await once(graph))["y"] == 7


async def test_a_pinned_array_from_before_a_close_is_refused(scheduler, once):
    graph = Graph()
    graph.add(twice, scheduler.pinned(N, "float32"), graph.output("y", N, "float32"), N, threads=N)
    await scheduler.aclose()
    await scheduler.start()
    with pytest.raises(ArgumentError, match="before it was closed"):
        await once(graph)


async def test_no_graph_is_destroyed_beside_a_long_kernel(scheduler, monkeypatch):
    """That holds the driver's lock until the kernel ends, so nothing could be launched or saved meanwhile."""
    backend, destroy_calls, x = scheduler.devices[0].backend, [], np.ones(N, "float32")
    destroy = backend.destroy_unused_graphs
    monkeypatch.setattr(backend, "destroy_unused_graphs", lambda: destroy_calls.append(destroy()))
    await scheduler.replay(doubler(), x=x)
    gc.collect()
    async with held(scheduler):
        equal((await scheduler.replay(doubler(), x=x))["y"], 2 * x)
        assert len(destroy_calls) == 1
    await scheduler.replay(doubler(), x=x)
    assert len(destroy_calls) == 2


async def test_a_build_with_a_function_step_destroys_dropped_graphs_beside_a_resident(scheduler, monkeypatch):
    """Each such graph keeps a memory pool of its own."""
    backend, destroy_calls, (graph, x, y) = scheduler.devices[0].backend, [], ported()
    graph.add(double_into, read(x), write(y))
    async with scheduler.resident(doubler()):
        destroy = backend.destroy_unused_graphs
        monkeypatch.setattr(backend, "destroy_unused_graphs", lambda: destroy_calls.append(destroy()))
        equal((await scheduler.replay(graph, x=np.ones(N, "float32")))["y"], np.full(N, 2, "float32"))
    assert len(destroy_calls) == 1
