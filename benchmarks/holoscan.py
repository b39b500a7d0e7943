"""The baseline for residents: a WHILE + IF graph on the bare driver, with no sleep and no checks."""

import contextlib
import itertools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.kernels import in_cupy

READY, DONE, STOP = 0, 16, 32


@contextlib.contextmanager
def running(kernels: int, size: int) -> Iterator[tuple[Any, Any, Any]]:
    """Yields its mapped words, input and output. Each kernel doubles the array, in one block."""
    import cupy
    import cupyx
    from cuda.bindings import driver as cu

    def ask(function: Any, *arguments: object) -> Any:
        status, *answer = function(*arguments)
        if status:
            raise RuntimeError(f"{function.__name__}: {status!r}")
        return answer[0] if answer else None

    def add_kernel(graph: Any, after: list[Any], kernel: Any, threads: int, *values: int) -> list[Any]:
        slots, node = np.array(values, np.uint64), cu.CUDA_KERNEL_NODE_PARAMS()
        pointers = slots.ctypes.data + 8 * np.arange(len(slots), dtype=np.uint64)
        node.func, node.kernelParams, node.blockDimX = cu.CUfunction(kernel.ptr), pointers.ctypes.data, threads
        node.gridDimX = node.gridDimY = node.gridDimZ = node.blockDimY = node.blockDimZ = 1
        return [ask(cu.cuGraphAddKernelNode, graph, after or None, len(after), node)]

    def add_conditional(graph: Any, after: list[Any], handle: Any, kind: str) -> Any:
        node = cu.CUgraphNodeParams()
        node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.ctx, node.conditional.size = handle, context, 1
        node.conditional.type = getattr(cu.CUgraphConditionalNodeType, f"CU_GRAPH_COND_TYPE_{kind}")
        ask(cu.cuGraphAddNode, graph, after or None, None, len(after), node)
        return node.conditional.phGraph_out[0]

    module, twice = cupy.RawModule(code=Path(__file__).with_suffix(".cu").read_text()), in_cupy("twice")
    words, x, y = cupyx.zeros_pinned(64, "uint64"), *(cupyx.zeros_pinned(size, "float32") for _ in range(2))
    done, between = cupy.zeros(1, "uint64"), cupy.zeros((kernels, size), "float32")
    stream, context = cupy.cuda.Stream(non_blocking=True), ask(cu.cuCtxGetCurrent)
    state = words.ctypes.data, done.data.ptr

    graph = ask(cu.cuGraphCreate, 0)
    loop = ask(cu.cuGraphConditionalHandleCreate, graph, context, 1, 1)
    body = add_conditional(graph, [], loop, "WHILE")
    branch = ask(cu.cuGraphConditionalHandleCreate, body, context, 0, 1)
    polled = add_kernel(body, [], module.get_function("await_data").kernel, 1, *state, int(loop), int(branch))
    workload, last = add_conditional(body, polled, branch, "IF"), []
    for source, target in itertools.pairwise([x.ctypes.data, *(row.data.ptr for row in between[1:]), y.ctypes.data]):
        last = add_kernel(workload, last, twice.kernel, size, source, target, size)
    add_kernel(workload, last, module.get_function("report").kernel, 1, *state)

    executable = ask(cu.cuGraphInstantiate, graph, 0)
    cupy.cuda.Device().synchronize()
    ask(cu.cuGraphLaunch, executable, stream.ptr)
    try:
        yield words.data, x, y
    finally:
        words[STOP] = 1
        stream.synchronize()
        ask(cu.cuGraphExecDestroy, executable)
        ask(cu.cuGraphDestroy, graph)
