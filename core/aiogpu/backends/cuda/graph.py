"""CUDA graphs, built node by node. Any other thread can invalidate a capture, so only functions are captured."""

import ctypes
import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver as cu

from aiogpu.backends.cuda import capture
from aiogpu.backends.cuda.capture_pool import CapturePool
from aiogpu.backends.cuda.driver import Context, call
from aiogpu.backends.cuda.green import GreenContext
from aiogpu.backends.cuda.module import CudaFunction
from aiogpu.backends.cuda.queue import private_stream
from aiogpu.backends.interface import Geometry

_CONDITIONAL = cu.CUgraphConditionalNodeType


class CudaExecutable:
    """An instantiated CUDA graph. The memory in `keeps` stays allocated until the graph is destroyed."""

    def __init__(self, context: Context, handle: Any, keeps: list[object]) -> None:
        self.handle = handle
        # Whichever thread drops it must not call the driver, so a later build destroys it.
        weakref.finalize(self, context.unused_graphs.append, (handle, keeps)).atexit = False


class CudaGraphBuilder:
    """The `GraphBuilder` of a new CUDA graph or, given `graph`, of the body of a conditional node.

    With `green`, its kernels run on that context's SMs. All the nodes of a conditional's body must share one context,
    so such a graph takes no conditional.
    """

    def __init__(
        self, context: Context, graph: Any = None, keeps: list[object] | None = None, green: GreenContext | None = None
    ) -> None:
        self._context = context
        self._add_kernel = functools.partial(call, cu.cuGraphAddKernelNode) if green is None else green.add_kernel_node
        self._keeps = [] if keeps is None else keeps
        self._graph = graph
        if graph is None:
            self._graph = context.call(cu.cuGraphCreate, 0)

    def launch(self, function: Any, geometry: Geometry, arguments: bytes, after: Sequence[Any]) -> Any:
        assert isinstance(function, CudaFunction)
        buffer, node = ctypes.create_string_buffer(arguments), cu.CUDA_KERNEL_NODE_PARAMS()
        with self._context:
            pointers = function.pointers_into(buffer)
            node.func, node.kernelParams = function.handle, ctypes.addressof(pointers)
            node.gridDimX, node.gridDimY, node.gridDimZ = geometry.grid
            node.blockDimX, node.blockDimY, node.blockDimZ = geometry.block
            node.sharedMemBytes = geometry.shared_mem
            added = self._add_kernel(self._graph, list(after) or None, len(after), node)
            if geometry.cooperative:
                value = cu.CUkernelNodeAttrValue()
                value.cooperative = 1
                call(
                    cu.cuGraphKernelNodeSetAttribute,
                    added,
                    cu.CUkernelNodeAttrID.CU_LAUNCH_ATTRIBUTE_COOPERATIVE,
                    value,
                )
        return added

    def copy(self, target: int, source: int, nbytes: int, after: Sequence[Any]) -> Any:
        copy = cu.CUDA_MEMCPY3D()
        copy.srcMemoryType = copy.dstMemoryType = cu.CUmemorytype.CU_MEMORYTYPE_UNIFIED
        copy.srcDevice, copy.dstDevice = source, target
        copy.WidthInBytes, copy.Height, copy.Depth = nbytes, 1, 1
        add, context = cu.cuGraphAddMemcpyNode, self._context
        return context.call(add, self._graph, list(after) or None, len(after), copy, context.handle)

    def join(self, after: Sequence[Any]) -> Any:
        return self._context.call(cu.cuGraphAddEmptyNode, self._graph, list(after) or None, len(after))

    def call(
        self, work: Callable[[Sequence[Any]], object], arrays: Sequence[Any], after: Sequence[Any], *, rehearse: bool
    ) -> Any:
        """Captures the work as a child graph, with a pool of its own, since steps may run side by side."""
        self._keeps.append(pool := CapturePool(self._context))
        with private_stream(ordinal := self._context.ordinal), pool.taking_fft_plans():
            if rehearse:
                capture.rehearse(ordinal, work, arrays, work)
            child = capture.capture(pool, work, arrays, work, is_warm=rehearse)
        try:
            return self._context.call(cu.cuGraphAddChildGraphNode, self._graph, list(after) or None, len(after), child)
        finally:
            cu.cuGraphDestroy(child)

    def condition(self) -> int:
        return int(self._context.call(cu.cuGraphConditionalHandleCreate, self._graph, self._context.handle, 0, 0))

    def conditional(self, condition: int, after: Sequence[Any], *, repeats: bool) -> "CudaGraphBuilder":
        node = cu.CUgraphNodeParams()
        node.type = cu.CUgraphNodeType.CU_GRAPH_NODE_TYPE_CONDITIONAL
        node.conditional.handle, node.conditional.size, node.conditional.ctx = condition, 1, self._context.handle
        node.conditional.type = _CONDITIONAL.CU_GRAPH_COND_TYPE_WHILE if repeats else _CONDITIONAL.CU_GRAPH_COND_TYPE_IF
        add = getattr(cu, "cuGraphAddNode_v2", cu.cuGraphAddNode)  # CUDA 13 gave it the shorter name.
        self._context.call(add, self._graph, list(after) or None, None, len(after), node)
        return CudaGraphBuilder(self._context, node.conditional.phGraph_out[0], self._keeps)

    def finish(self) -> CudaExecutable:
        return CudaExecutable(self._context, self._context.call(cu.cuGraphInstantiate, self._graph, 0), self._keeps)

    def close(self) -> None:
        cu.cuGraphDestroy(self._graph)
