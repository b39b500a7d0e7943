"""From the words of `Flow.submit` to a task."""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from aiogpu.arguments import Access
from aiogpu.errors import ArgumentError
from aiogpu.flow.logical import FlowTask, Logical, Reduce, task_name
from aiogpu.flow.track import Track
from aiogpu.graphs.graph import Graph, Port
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.values import show
from aiogpu.ordering import READ, READ_WRITE, WRITE

if TYPE_CHECKING:
    from aiogpu.flow.flow import Flow

_INERT = (int, float, complex, str, bytes, np.number, np.bool_, type(None))


@functools.lru_cache(maxsize=1024)
def _modes(kernel: Kernel, count: int) -> tuple[int, ...]:
    return tuple(READ_WRITE if kernel.may_write(position) else READ for position in range(count))


def plain_task(track: Track, work: Any, args: tuple[Any, ...], options: dict[str, Any]) -> FlowTask | None:
    """The usual task, with few checks: a kernel on numbers, and on data that tasks have used in this way before."""
    if type(work) is not Kernel or "uses" in options or "after" in options:
        return None
    values, accesses, is_comparable = [], [], True
    for argument, usual in zip(args, _modes(work, len(args))):  # noqa: B905  # The keyword costs as much again.
        kind, mode = type(argument), usual
        if kind is Access:
            argument, mode = argument
            kind = type(argument)
        if kind is Logical:
            if argument._is_ready is not track or (mode != READ and (usual == READ or not argument._is_changed)):
                return None
            accesses.append((argument, mode))
            values.append(argument._value)
        elif kind is int or kind is float:
            values.append(argument)
            if not argument and kind is float:  # 0.0 equals -0.0.
                is_comparable = False
        else:
            return None
    task = FlowTask(track, work, values, options, accesses, True)
    if track.deferred and is_comparable:
        task.call = work, args, options
    return task


def make_task(
    flow: "Flow", work: Any, args: Sequence[Any], options: dict[str, Any], *, is_checked: bool = False
) -> FlowTask:
    track, name = flow._track, task_name(work, options)
    if not isinstance(work, Kernel) and not callable(work):
        raise ArgumentError(f"the work of a task must be a Kernel, a function or a Graph, got {show(work)}")
    hidden = options.get("uses", ())
    hidden = [*(hidden if type(hidden) in (list, tuple, set) else () if hidden is None else [hidden])]
    hidden += [argument for argument in args if _is_token(argument)]
    passed = [argument for argument in args if not _is_token(argument)]
    usual = _modes(work, len(passed)) if isinstance(work, Kernel) else (READ_WRITE,) * len(passed)
    uses = [*map(_use, passed, usual), *(_use(each, READ_WRITE) for each in hidden)]
    accesses = [(data, mode) for data, mode in uses if isinstance(data, Logical)]
    if not is_checked:
        reducing = [argument for argument in passed if type(argument) is Reduce and argument.init]
        for data, mode in accesses:
            data._admit(track, WRITE if any(each.target is data for each in reducing) else mode, name)
        for each in reducing:
            flow._initialize(each)
        for data, mode in accesses:
            data._note(mode)

    is_contained = all(each._is_own if isinstance(each, Logical) else isinstance(each, _INERT) for each, _ in uses)
    is_plain = is_contained and isinstance(work, Kernel) and not hidden and options.get("after") is None
    is_plain = is_plain and all(mode == READ or guess != READ for (_, mode), guess in zip(uses, usual, strict=True))
    values = [
        (given if not isinstance(data, Logical) else data._value if is_plain else Access(data._value, mode))
        for given, (data, mode) in zip((*passed, *hidden), uses, strict=True)
    ]
    options = {**options, "uses": values[len(passed) :]} if hidden else options
    if options.get("after") is not None:
        earlier = options["after"] if isinstance(options["after"], list | tuple | set) else [options["after"]]
        if not track.is_recording:
            track.flush()
        options = {**options, "after": [each.job if isinstance(each, FlowTask) else each for each in earlier]}
    task = FlowTask(track, work, values[: len(passed)], options, accesses, is_plain)
    task.is_contained = is_contained
    return task


def _is_token(argument: Any) -> bool:
    data = argument.target if type(argument) is Access else argument
    return isinstance(data, Logical) and data._is_token


def _use(argument: Any, usual: int) -> tuple[Any, int]:
    """With no wrapper, scratch that nothing has written is taken to be written."""
    if type(argument) is Reduce:
        return argument.target, READ_WRITE
    if type(argument) is Access:
        return argument.target, argument.mode
    if isinstance(argument, Logical) and usual != READ and not argument._is_written:
        return argument, WRITE
    return argument, usual


def inline(flow: "Flow", graph: Graph, args: tuple[Any, ...], given: dict[str, Any]) -> FlowTask:
    """Each step becomes a task. A buffer that is not given starts afresh."""
    options: dict[str, Any] = {
        name: given.pop(name) for name in ("device", "name") if name in given and name not in graph.ports
    }
    if args or not graph.steps or given.keys() - graph.ports.keys():
        raise ArgumentError(f"a graph as a task needs steps, and takes its ports by name: {', '.join(graph.ports)}")
    bound = {port: _bind(flow, port, given) for port in graph.ports.values()}

    def substitute(argument: Any) -> Any:
        if type(argument) is Access:
            return Access(substitute(argument.target), argument.mode)
        return bound.get(argument, argument) if isinstance(argument, Port) else argument

    for step in graph.steps:
        shape = {} if step.request is None else step.request._asdict()
        name = f"{options['name']}: {step.name}" if options.get("name") else step.name
        arguments = [substitute(argument) for argument in step.arguments]
        task = flow._track.add(make_task(flow, step.work, arguments, {**shape, **options, "name": name}))
    return task


def _bind(flow: "Flow", port: Port, given: dict[str, Any]) -> Any:
    if port.name not in given:
        if port.kind != "buffer":
            raise ArgumentError(f"the graph's {port!r} is missing")
        initial = np.zeros(port.shape, port.dtype) if port.init is None else port.init.copy()
        return flow._scope.adopt(initial, None, port.name, writes_back=False)
    data = given[port.name].target if type(given[port.name]) is Access else given[port.name]
    if not isinstance(data, Logical):
        return port.check(data)[()]
    if (data.shape, data.dtype) != (port.shape, port.dtype):
        raise port.refusal(repr(data))
    return data
