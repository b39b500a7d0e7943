"""Jobs as arguments, each of which stands for its result.

A result that exists, or is promised, is bound at `submit`. For any other, a `Pending` holds its place while the rest of
the arguments are bound, and it is bound the moment that its job ends. So the consumers of one result take it in the
order of their submission.
"""

import asyncio
import contextlib
import functools
from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import numpy as np

from aiogpu.arrays.data import BaseData
from aiogpu.arrays.interop import adopt, extent_of, is_array
from aiogpu.base.arguments import Access, Out
from aiogpu.base.containers import is_container, leaves, replaced
from aiogpu.base.errors import ArgumentError, Error
from aiogpu.base.ordering import READ, READ_WRITE, History
from aiogpu.engine.failures import cancel_error, dependency_error
from aiogpu.engine.internal_task import Wait
from aiogpu.engine.job import Job, JobPart, peek, select
from aiogpu.engine.task import Task, expand_joins
from aiogpu.engine.task_graph import TaskGraph

REFERENCES = (Job, JobPart)
_PLAIN = frozenset({int, float, str, np.ndarray, Out})  # the usual arguments, which are quickly passed over


class Consumer(Protocol):
    """An `OperandTask`, as far as the results that it awaits are concerned."""

    task_graph: TaskGraph
    arguments: list[Any]
    number: int
    error: Exception | None

    @property
    def label(self) -> str: ...

    @property
    def ended(self) -> bool: ...

    def follow(self, earlier: Any, needs_output: int) -> None: ...

    def bind_result(self, position: int, argument: Any) -> None: ...

    def rearrange(self) -> None: ...

    def note_unwritten(self, array: Any, mode: int) -> None: ...


class Pending:
    """The argument of a task for a result that is not known yet."""

    __slots__ = ("is_declared", "keys", "label", "mode", "producer")

    def __init__(self, producer: Task, keys: tuple[Any, ...]) -> None:
        self.producer, self.label, self.keys = producer, producer.label, keys
        self.mode, self.is_declared = READ_WRITE, False  # Binding sets these.

    def __repr__(self) -> str:
        return f"<the result of {self.label}>"


def has_jobs(arguments: Iterable[Any]) -> bool:
    for argument in arguments:
        if type(argument) in _PLAIN:
            continue
        if type(argument) is Access:
            argument = argument.target
        if isinstance(argument, REFERENCES) or (is_container(argument) and has_jobs(leaves(argument))):
            return True
    return False


def resolve(task: Consumer, arguments: Sequence[Any]) -> list[Any]:
    """Returns the arguments with a result or a `Pending` for each job, and orders the task after those jobs."""
    return [argument if type(argument) in _PLAIN else _resolve(task, argument) for argument in arguments]


def _resolve(task: Consumer, argument: Any) -> Any:
    if isinstance(argument, REFERENCES):
        try:
            return _stand_in(task, *_job_and_keys(argument))
        except Error as error:  # The other arguments are still bound, so that jobs which need them fail too.
            task.task_graph.fail_later(task, error)  # type: ignore[arg-type]
            return None
    if type(argument) is Access:
        return Access(_resolve(task, argument.target), argument.mode)
    if is_container(argument) and has_jobs(leaves(argument)):
        return replaced(argument, functools.partial(_resolve, task))
    return argument


def _job_and_keys(reference: Job | JobPart) -> tuple[Job, tuple[Any, ...]]:
    return (reference.job, reference.keys) if isinstance(reference, JobPart) else (reference, ())


def _stand_in(task: Consumer, job: Job, keys: tuple[Any, ...]) -> Any:
    producer = job.task
    if job.done():
        return _result(job, keys)
    if producer.task_graph is not task.task_graph:
        raise ArgumentError(f"{job.name} is a job of another scheduler; await it, and pass its result")
    task.follow(producer, True)
    if (promised := producer.promised) is not None:
        job.pass_on()
        return select(promised, keys, producer) if keys else promised
    results = task.task_graph.awaited_results.get(task) or _AwaitedResults(task)
    return results.add(job, keys)


def _result(job: Job, keys: tuple[Any, ...]) -> Any:
    if job.cancelled():
        raise cancel_error(job.task.task_graph, job.task)
    if peek(job) is not None:
        raise dependency_error(job.task)
    return select(job.result(), keys, job.task)


def known_result(argument: Any) -> Any:
    """Returns the result that a job has or promises, for a kernel that is specialized on it, and any other as it is."""
    if not isinstance(argument, REFERENCES):
        return argument
    job, keys = _job_and_keys(argument)
    if job.done():
        return _result(job, keys)
    if (promised := job.task.promised) is None:
        raise ArgumentError(
            f"a Numba or Triton kernel is compiled for its arguments' types, and that of the result of {job.name} is "
            "not known yet; await the job, or give a kernel keep=True"
        )
    return select(promised, keys, job.task)


async def result_of(reference: Job | JobPart) -> Any:
    """Waits for a result as a consumer does: it never cancels the job, and raises `DependencyError` if that fails."""
    job, keys = _job_and_keys(reference)
    job.pass_on()
    if not job.done():
        await asyncio.wait([job])
    return _result(job, keys)


class _AwaitedResults(Wait):
    """The task that holds a consumer until the jobs of all its `Pending` arguments have ended."""

    __slots__ = ("_consumer", "_positions")

    def __init__(self, consumer: Consumer) -> None:
        super().__init__(consumer.task_graph, "the wait for a result")
        self._consumer: Any = consumer
        self._positions: dict[Pending, int | None] = {}  # of the argument that is or holds each
        self.task_graph.awaited_results[consumer] = self

    def add(self, job: Job, keys: tuple[Any, ...]) -> Pending:
        self._positions[pending := Pending(job.task, keys)] = None
        job.pass_on(functools.partial(self._deliver, self._consumer, pending))
        self.follow(job.task, False)
        if len(self._positions) == 1:
            self._consumer.follow(self, False)
            self.enter()
        return pending

    def _deliver(self, consumer: Any, pending: Pending, result: Any) -> None:
        has_failed = self._consumer is None or consumer.error is not None
        try:
            if has_failed or (position := self._take_position(pending)) is None:  # It has none if binding has failed.
                _note_unwritten(consumer, result, pending)
                return
            value = select(result, pending.keys, pending.producer)
            _refuse_later_users(consumer, value, pending)
            if consumer.arguments[position] is not pending:  # It is in a kernel's list.
                value = replaced(consumer.arguments[position], lambda leaf: value if leaf is pending else leaf)
            elif pending.is_declared and (is_array(value) or isinstance(value, BaseData) or is_container(value)):
                value = Access(value, pending.mode)
            consumer.bind_result(position, value)
        except Exception as error:
            self.task_graph.fail_later(consumer, error)

    def _take_position(self, pending: Pending) -> int | None:
        if self._positions[pending] is None:
            for position, argument in enumerate(self._consumer.arguments):
                self._positions |= {leaf: position for leaf in leaves(argument) if type(leaf) is Pending}
        return self._positions.pop(pending)

    def advance(self) -> None:
        if self.ended or self.waiting or self.wait_for_predecessors():
            return
        consumer, task_graph = self._consumer, self.task_graph
        del task_graph.awaited_results[consumer]
        if consumer.error is None:
            try:
                for pending in self._positions:  # Its job ran on after it was cancelled.
                    raise cancel_error(task_graph, pending.producer)
                consumer.rearrange()
            except Exception as error:
                task_graph.fail(consumer, error)
        task_graph.end(self, None)

    def forget(self) -> None:
        self.task_graph.awaited_results.pop(self._consumer, None)
        self._consumer = None


def _note_unwritten(consumer: Consumer, result: Any, pending: Pending) -> None:
    """Makes a consumer that has failed the writer of a result, so that later readers of that fail too."""
    if pending.mode != READ and not consumer.ended:
        with contextlib.suppress(Error):
            for leaf in leaves(select(result, pending.keys, pending.producer)):
                if is_array(leaf) or isinstance(leaf, BaseData):
                    consumer.note_unwritten(leaf, pending.mode)


def _refuse_later_users(consumer: Consumer, result: Any, pending: Pending) -> None:
    """Raises if a result is an array that a conflicting job has taken since the consumer was submitted.

    Nothing told that job to wait for the consumer, which would thus see the array out of order.
    """
    for leaf in filter(is_array, leaves(result)):
        for history in _histories(consumer.task_graph, leaf):
            users = (history.writer, *(() if pending.mode == READ else expand_joins(history.readers)))
            others = (user for user in users if user is not pending.producer.part)
            if later := next((user for user in others if user.number > consumer.number), None):
                raise ArgumentError(
                    f"{pending.label} returned an array that {later.label} also takes, so {consumer.label} cannot "
                    "have it in order; return a copy, or pass the array itself"
                )


def _histories(task_graph: TaskGraph, leaf: Any) -> Sequence[History]:
    if isinstance(leaf, BaseData):
        return leaf.state.history.parts
    try:
        array = leaf if isinstance(leaf, np.ndarray) else adopt(leaf)
    except ArgumentError:  # No job can have taken it.
        return ()
    regions = () if array is None else task_graph.regions.overlapping(extent_of(array))
    return [part for region in regions for part in region.history.parts]
