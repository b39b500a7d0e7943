"""Construction of a task from a step whose arguments may be a flow's data."""

from collections.abc import Generator
from typing import Any

from aiogpu.base.arguments import Access
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ, READ_WRITE, WRITE
from aiogpu.base.pytorch import current_modes
from aiogpu.flow.failure_tracker import FailureTracker
from aiogpu.flow.state import LogicalState, Reduce
from aiogpu.flow.task import IMMUTABLE, FlowTask, Task
from aiogpu.flow.task_buffer import TaskBuffer
from aiogpu.kernels.kernel import Kernel
from aiogpu.spec.launch_spec import Step


def default_modes(kernel: Kernel, count: int) -> tuple[int, ...]:
    """Returns the modes of a kernel's arguments where they have no wrappers."""
    return tuple(READ_WRITE if kernel.may_write(position) else READ for position in range(count))


class TaskBuilder:
    """A task that has yet to be added. Callers run `check` before `add`, so that a refused task changes nothing.

    With an `error`, the task fails with that when it is sent.
    """

    def __init__(self, task_buffer: TaskBuffer, step: Step, error: Exception | None = None) -> None:
        spec, arguments = step
        self._task_buffer, self.spec, self._error = task_buffer, spec, error
        self._passed = [argument for argument in arguments if not is_token(argument)]
        self._hidden = [*(spec.uses or ()), *filter(is_token, arguments)]
        count = len(self._passed)
        self._defaults = (READ_WRITE,) * count if spec.kernel is None else default_modes(spec.kernel, count)
        self.uses = [*map(_use, self._passed, self._defaults), *(_use(each, READ_WRITE) for each in self._hidden)]
        self.accesses = [(data, mode) for data, mode in self.uses if type(data) is LogicalState]

    @property
    def resets(self) -> list[Reduce]:
        """The reductions whose data must first be set to their identity."""
        return [each for each in (*self._passed, *self._hidden) if type(each) is Reduce and each.init]

    def check(self) -> None:
        reset, name = {each.target for each in self.resets}, self.spec.label
        for data, mode in self.accesses:
            data.check_access(self._task_buffer, WRITE if data in reset else mode, name)
        if self._task_buffer.is_recording and any(type(each) is Task and each.job is None for each in self._after()):
            raise ArgumentError(f"{name} cannot come after= a task of the same repeat; give both a token")

    def add(self) -> Task:
        spec, is_plain, count = self.spec, self._is_plain(), len(self._passed)
        values = [
            given if type(data) is not LogicalState else data.value if is_plain else Access(data.value, mode)
            for given, (data, mode) in zip((*self._passed, *self._hidden), self.uses, strict=True)
        ]
        if self._hidden:
            spec = spec.replace(uses=values[count:])
        if spec.after:
            spec = spec.replace(after=[*map(_job_of, self._after())])
        task = Task(self._task_buffer, spec, values[:count], self.accesses, is_plain)
        if not is_plain:
            task.error = self._error
        if spec.kernel is None:
            task.modes = current_modes()
        else:
            self._task_buffer.defer(spec.kernel)
        (self._task_buffer.add if self._may_be_held() else self._task_buffer.add_at_once)(task)
        return task

    def _after(self) -> list[Any]:
        return [part for each in self.spec.after for part in (each.parts if type(each) is Compound else [each])]

    def _is_plain(self) -> bool:
        if self.spec.kernel is None or self._hidden or self.spec.after or self._error is not None:
            return False
        return all(
            each.is_stored and (mode == READ or default != READ)
            if type(each) is LogicalState
            else isinstance(each, IMMUTABLE)
            for (each, mode), default in zip(self.uses, self._defaults, strict=True)
        )

    def _may_be_held(self) -> bool:
        """Whether the task may be sent later: only if nothing outside the flow can change its arguments."""
        return all(
            each.is_private if type(each) is LogicalState else isinstance(each, IMMUTABLE) for each, _ in self.uses
        )


class Compound(FlowTask):
    """The task of a call that made several tasks: a graph, or a loop over several devices."""

    __slots__ = ("_failure_tracker", "parts")

    def __init__(self, failure_tracker: FailureTracker, name: str, parts: list[Task]) -> None:
        self._failure_tracker, self.name, self.parts, self.job = failure_tracker, name, parts, None

    def __await__(self) -> Generator[Any, None, Any]:
        return self._result().__await__()

    async def _result(self) -> Any:
        results, failure_tracker = [await part for part in self.parts], self._failure_tracker
        if any(data in failure_tracker.error_flags for part in self.parts for data, _ in part.accesses):
            await failure_tracker.check_error_flags()
        for part in self.parts:
            if part.place in failure_tracker.failures:
                raise failure_tracker.failures[part.place]
        return results[-1]


def _job_of(earlier: Any) -> Any:
    if type(earlier) is not Task:
        return earlier
    earlier.holder.drain_now()
    return earlier.job


def is_token(argument: Any) -> bool:
    data = argument.target if type(argument) is Access else argument
    return type(data) is LogicalState and data.is_token


def _use(argument: Any, default: int) -> tuple[Any, int]:
    if type(argument) is Reduce:
        return argument.target, READ_WRITE
    if type(argument) is Access:
        return argument.target, argument.mode
    if type(argument) is LogicalState and default != READ and not argument.is_written:
        return argument, WRITE  # With no wrapper, scratch that nothing has written is taken to be written.
    return argument, default
