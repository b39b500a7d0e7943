"""The calls that run a job or a replay.

Each has a recipient in the place of a future, which would cost another turn of the loop.
"""

import asyncio
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from msgspec.structs import astuple, replace

from aiogpu import ArgumentError, Data, DataLostError, Function, JobTimeoutError, Parameter, SetupError
from aiogpu.lowlevel import BoundedCache, Control, Task, TaskFactory
from aiogpu.protocol import messages as wire
from aiogpu.protocol.arrays import INLINE, Attachment, pack, unpack
from aiogpu.protocol.bodies import Array, Job
from aiogpu.protocol.channel import encode
from aiogpu.protocol.errors import unloaded_error
from aiogpu.protocol.values import pack_result
from aiogpu_service.dispatch.ids import new_id
from aiogpu_service.worker.arguments import to_arguments, to_call
from aiogpu_service.worker.calls import Answer, Calls, Deferred
from aiogpu_service.worker.catalog import Catalog, layout_of
from aiogpu_service.worker.tracebacks import Tracebacks
from aiogpu_service.worker.watchdog import Watchdog

_MOST_PREPARED = 4096
_FIRST = {"$output": 0}  # the result of a function that returns one array

_Prepared = tuple[TaskFactory, tuple[Parameter, ...] | None]


class Jobs:
    """The handler of `Submit`, and the owner of every call that has a task."""

    def __init__(self, control: Control, calls: Calls, catalog: Catalog, watchdog: Watchdog, start_time: float) -> None:
        self.calls = calls
        self.prepared = BoundedCache[tuple[Any, ...], _Prepared](_MOST_PREPARED)
        self.catalog = catalog
        self.tracebacks = Tracebacks()
        self.unloaded = frozenset[str]()
        self._control, self._watchdog, self._start_time = control, watchdog, start_time

    def submit(self, request: wire.Submit, attachments: Sequence[Attachment]) -> None:
        job = request.job
        key = astuple(job)[2:-2]  # all but its arguments
        if request.needs:
            self.calls.check_needs(request.needs)
        if job.function in self.unloaded:
            raise unloaded_error(job.function)
        if request.compiles:
            return self._compile(request, attachments)
        factory, parameters = (not job.uses and self.prepared.get(key)) or self._prepare(job, key)
        is_nested = job.kwargs or job.arrays
        given = job.passed if is_nested else job.args
        values, outputs = to_arguments(given, parameters, attachments, self.catalog.find_data)
        if is_nested or (parameters is None and Array in map(type, values)):
            values, kwargs = to_call(job, values)
            factory = self._prepare(job, key, kwargs)[0] if kwargs else factory
        run = (_KeptRun if job.keep else _JobRun)(self, request.call, job, outputs, parameters is not None)
        self.calls.tasks[request.call] = run.task = factory.make(run, values)
        if type(run) is _KeptRun and run.is_kernel:
            run.promise()
        return None

    def _prepare(self, job: Job, key: tuple[Any, ...], kwargs: Mapping[str, Any] | None = None) -> _Prepared:
        if job.device == "host":  # The watchdog sees only streams.
            limit = self._watchdog.limit_of(self.catalog.functions.get(job.function or ""))
            job = replace(job, timeout=job.timeout or limit)
        spec, parameters = self.catalog.spec(job, kwargs)
        prepared = self._control.prepare(spec), parameters
        if not job.uses and not kwargs:
            self.prepared[key] = prepared
        return prepared

    def _compile(self, request: wire.Submit, attachments: Sequence[Attachment]) -> None:
        job, function = request.job, self.catalog.function(request.job.function)
        examples, kwargs = to_call(job, to_arguments(job.passed, None, attachments, self.catalog.find_data)[0])
        if kwargs:
            raise ArgumentError("the examples of a function take no kwargs")

        async def compiled() -> Answer:
            compiling = self._control.spawn(self._control.scheduler.compile(function, *examples))
            if not (await asyncio.wait([compiling], timeout=self._start_time))[0]:
                compiling.cancel()
                raise slow_setup(function, self._start_time)
            if (error := compiling.exception()) is not None:
                self.tracebacks.log(function.name, error)
                raise error
            return wire.Done(request.call)

        self.calls.answer_repeatably(request.call, compiled())

    def replay(self, request: wire.Replay, steps: Sequence[Job], start: Callable[[], Task]) -> None:
        """Calls `start` unless an earlier failure rules the replay out, and answers with the outcome of its task."""
        run = _ReplayRun(self, request, steps)
        self.calls.check_needs(request.needs)
        self.calls.tasks[request.call] = run.task = task = start()
        task.recipient = run
        if request.keep is not None and (promised := task.promised) is not None:
            kept = self.catalog.keep(map(request.keep.__getitem__, promised), promised.values())
            run.kept = dict(zip(promised, kept, strict=True))

    def store(self, request: wire.Store, attachments: Sequence[Attachment]) -> None:
        """Stores the value of a view. Like a job that writes it, this leaves the rest of the data as good as it was."""
        view = Array(shape=request.array.shape, data=request.data, start=request.start, access="write")
        job = self._control.store(self.catalog.find_data(view), unpack(request.array, attachments))
        self.calls.acknowledge(request.call, job)

    def fail_calls_of(self, function: Function, error: Callable[[], Exception]) -> None:
        for task in list(self.calls.tasks.values()):
            if isinstance(run := task.recipient, _JobRun) and run.steps[0].function == function.name:
                self._control.fail(task, error())

    def fail_unanswered(self) -> None:
        """Fails the jobs that have ended but whose results cannot be read, unless a second run would change nothing."""
        for answer, run in self.calls.answers.items():
            if run is not None and not answer.done():
                is_function = isinstance(run, _JobRun) and not run.is_kernel
                if not is_function or any(writes for _, writes in self.catalog.data_uses(run.uses())):
                    error = DataLostError("the job has run, but its result was lost when another had to be stopped")
                    self.calls.fail(run.call, error, may_have_run=True)

    def report_failure(self, run: "_Run", error: Exception) -> None:
        if isinstance(error, JobTimeoutError) and (run.task.started or run.task.is_active):
            self._watchdog.follow(run.call, run.task, error)
        elif isinstance(run, _JobRun) and (function := run.steps[0].function) and not isinstance(error, Deferred):
            self.tracebacks.log(function, error, has_started=run.task.started)
        self.calls.fail(run.call, self.catalog.explain(error, run.uses()), may_have_run=run.task.started)
        self.calls.tasks.pop(run.call, None)


def slow_setup(function: Function, limit: float) -> SetupError:
    return SetupError(f"the setup of {function.name} took more than {limit:g} s, which is AIOGPU_START_TIME")


class _Run:
    """The base of the recipients, which answers the call if its task fails."""

    __slots__ = ("call", "owner", "steps", "task")
    call: int
    owner: Jobs
    steps: Sequence[Job]
    task: Task

    def uses(self) -> Sequence[Job]:
        """Returns jobs that together use all the data that the call does."""
        return self.steps

    def done(self) -> bool:
        return False

    def set_exception(self, error: Exception) -> None:
        self.owner.report_failure(self, error)


class _JobRun(_Run):
    """The recipient of a job's task, which replies with the job's outputs."""

    __slots__ = ("is_kernel", "outputs")

    def __init__(self, owner: Jobs, call: int, job: Job, outputs: list[Any], is_kernel: bool) -> None:
        self.owner, self.call, self.steps = owner, call, (job,)
        self.outputs = outputs
        self.is_kernel = is_kernel

    def set_result(self, result: Any) -> None:
        """Replies at once if there is at most one small array, and otherwise from an asyncio task."""
        calls, task, outputs = self.owner.calls, self.task, self.outputs
        del calls.tasks[self.call]
        if self.is_kernel and len(outputs) <= 1:
            array, returned = outputs[0] if outputs and outputs[0] is not None else result, None
        elif type(result) is np.ndarray and not outputs and result.dtype.kind in "biuf":
            array, returned = result, _FIRST
        else:
            return self._answer_later(result)
        if array is not None and array.nbytes > INLINE:
            return self._answer_later(result)
        done = wire.Done(self.call, () if array is None else (pack(array, []),), task.place, task.elapsed, returned)
        return calls.send(done, (), not calls.tasks)

    def _answer_later(self, result: Any) -> None:
        self.owner.calls.answer(self.call, self._collect(result), self)

    async def _collect(self, result: Any) -> Answer:
        returned, arrays = self._split(result)
        packed, attachments = await self.owner.calls.pack(arrays, self.task)
        return wire.Done(self.call, tuple(packed), self.task.place, self.task.elapsed, returned), attachments

    def _split(self, result: Any) -> tuple[Any, list[Any]]:
        """Returns the wire form of what a function returned, and all the arrays of the reply."""
        count = sum(each is None for each in self.outputs)
        results = [result] if not count or type(result) is not tuple else [*result]
        returned = results.pop(0) if len(results) > count else None
        arrays = [results.pop(0) if each is None else each for each in self.outputs]
        return pack_result(returned, arrays), arrays


class _KeptRun(_JobRun):
    """The recipient of a job with `keep`, which replies with an id in the place of each array of the result."""

    __slots__ = ()

    def promise(self) -> None:
        """Stores a kernel's `out` arrays at once, under the ids that the front has put in their arguments."""
        if (promised := self.task.promised) is not None:
            ids = [each.data or "" for each in self.steps[0].args if type(each) is Array and each.out is not None]
            kept = iter(self.owner.catalog.keep(ids, promised if type(promised) is tuple else [promised]))
            self.outputs = [next(kept) if each is None else each for each in self.outputs]

    def set_result(self, result: Any) -> None:
        del self.owner.calls.tasks[self.call]
        self._answer_later(None if self.is_kernel else result)

    async def _collect(self, result: Any) -> Answer:
        returned, arrays = self._split(result)
        encode(returned)  # Only a reply that is sent tells the front of new data.
        new = {each: replace(layout_of(each), data=new_id()) for each in arrays if type(each) is Data}
        packed, attachments = await self.owner.calls.pack([new[it] if type(it) is Data else it for it in arrays])
        self.owner.catalog.keep((each.data or "" for each in new.values()), new)
        return wire.Done(self.call, tuple(packed), self.task.place, self.task.elapsed, returned), attachments


class _ReplayRun(_Run):
    """The recipient of a replay's task, which replies with the graph's outputs."""

    __slots__ = ("kept", "request")

    def __init__(self, owner: Jobs, request: wire.Replay, steps: Sequence[Job]) -> None:
        self.owner, self.call, self.steps, self.request = owner, request.call, steps, request
        self.kept: dict[str, Array] | None = None

    def uses(self) -> Sequence[Job]:
        inputs = [replace(each, access="read") for each in self.request.inputs.values() if type(each) is Array]
        kept = [Array(data=identifier) for identifier in (self.request.keep or {}).values()]
        return *self.steps, Job((*inputs, *kept))

    def set_result(self, result: Any) -> None:
        calls = self.owner.calls
        del calls.tasks[self.call]
        calls.answer(self.call, self._collect(self.kept or result), self)

    async def _collect(self, outputs: Mapping[str, Any]) -> Answer:
        """Returns a job's reply, which has the run time. Its result names the outputs, for the front's `Iteration`."""
        packed, attachments = await self.owner.calls.pack([*outputs.values()])
        return wire.Done(self.call, tuple(packed), self.task.place, self.task.elapsed, [*outputs]), attachments
