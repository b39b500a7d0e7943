"""`preprocess` and `postprocess`: host functions that run before and after a call, as parts of the same job."""

import asyncio
import contextvars
import functools
from collections.abc import Mapping
from typing import Any, Literal

import numpy as np

from aiogpu.arrays.data import BaseData
from aiogpu.arrays.interop import is_array, is_tensor, to_host
from aiogpu.base import pytorch
from aiogpu.base.arguments import Access, Out
from aiogpu.base.containers import replaced
from aiogpu.base.errors import ArgumentError
from aiogpu.base.functions import Function, check_returned, identity
from aiogpu.base.ordering import READ
from aiogpu.base.state import ENDED, PREPARING, STARTED, WAITING
from aiogpu.base.values import show
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.instances import Instances
from aiogpu.device.operands import DeviceArray, resample_inputs
from aiogpu.device.residency import Residency
from aiogpu.engine.job_arguments import Pending
from aiogpu.engine.operands import HostArray
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.engine.wait_queue import WaitList
from aiogpu.local import host_data, placement
from aiogpu.local.function_arguments import Placeholder
from aiogpu.local.processors import Call, Processors
from aiogpu.local.python_call import filled, presented

_IMMUTABLE = frozenset({str, bytes, int, float, bool, type(None)})


@functools.cache
def as_part(kind: type[Task], *, is_late: bool, is_postprocessed: bool) -> Any:
    """The subclass of a function's task for a call that is part of a `ProcessedCall`, and so no job of its own.

    One that `is_late` begins after `preprocess`. Its job has passed its barriers, and a later one waits for that job.
    """

    class Part(kind):  # type: ignore[misc, valid-type]
        __slots__ = ()
        jobs, callers, obeys_barriers, copies_result = 0, 1, not is_late, is_postprocessed

        def arrange(self) -> None:
            self.device: Any = self.device or self.recipient.device  # type: ignore[misc]
            super().arrange()

        def take_turn(self) -> None:
            if not self.recipient.has_turn:
                super().take_turn()

    return Part


class _Turn(Task):
    """The place of a preprocessed call among its callable's calls on a device, which it takes at `submit`.

    The call's own task is made too late to take it: a later call would overtake it, or wait for it for ever.
    """

    __slots__ = ("_call", "_instances")

    def __init__(self, call: Task, instances: Instances) -> None:
        super().__init__(call.task_graph, None)
        self._call: Task | None = call
        self._instances, self.priority = instances.enter(), call.priority
        instances.order(self)

    @property
    def is_due(self) -> bool:
        return not self.waiting and not self.wait_for_predecessors()

    def advance(self) -> None:
        if self._call is not None and self.is_due and self._call.wait_list is not None:
            self.task_graph.resume(self._call)

    def end(self) -> None:
        self._instances.withdraw(self)
        self._instances.leave(None)
        self.state, self._call, self.predecessors = ENDED, None, None
        self.task_graph.release(self)


class ProcessedCall(Call):
    """The task of a job whose function has `preprocess` or `postprocess`. The call itself is a task that it follows.

    It is the recipient of that `part`. Its own arguments are the arrays among those that `preprocess` is to get.
    """

    __slots__ = (
        "_arrays",
        "_given",
        "_order",
        "_parts",
        "_preprocessed",
        "_processors",
        "_returned",
        "_turn",
        "keywords",
        "part",
    )
    is_function = True
    plan: Function

    def __init__(
        self,
        devices: DeviceSet,
        recipient: Recipient,
        work: Function,
        arguments: list[Any],
        kwargs: Mapping[str, Any],
        processors: Processors,
        parts: TaskFactory,
    ) -> None:
        self.keywords = tuple(kwargs)
        if kwargs:
            arguments += kwargs.values()
        Task.__init__(self, devices.shared.task_graph, recipient, work, arguments, (), None, work.name)
        self.devices, self.operands, self._processors, self._parts = devices, [], processors, parts
        self.context, self.torch_modes = contextvars.copy_context(), pytorch.current_modes()
        self.part: Task | None = None
        self.outcome = None
        self._arrays: dict[object, Any] | None = None  # for its `Data` and GPU arrays
        self._order: int | None = None  # the key of the calls that are preprocessed in order
        self._turn: _Turn | None = None
        self._preprocessed: list[Any] | None = None  # the function's arguments, until its turn
        self._returned: Any = None

    @property
    def started(self) -> bool:
        return super().started or (self.part is not None and self.part.started)

    @property
    def is_active(self) -> bool:
        return super().is_active or (self.part is not None and self.part.is_active)

    @property
    def place(self) -> int | Literal["host"] | None:
        return None if self.part is None else self.part.place

    @property
    def elapsed(self) -> float | None:
        return None if self.part is None else self.part.elapsed

    def stop(self) -> bool:
        if self.part is None:
            return super().stop()
        if is_stopped := self.part.stop():
            self.part.recipient = None
            self.task_graph.cancel(self.part)
        return is_stopped

    def see_failure(self, *, with_dependents: bool = False) -> None:
        super().see_failure(with_dependents=with_dependents)
        if self.part is not None:
            self.part.see_failure(with_dependents=with_dependents)

    def bind(self) -> None:
        self._given, self.arguments, self.modes = self.arguments, [], []
        if not _IMMUTABLE.issuperset(map(type, self._given)):
            self._given = self._copied(self._given)

    def bind_result(self, position: int, argument: Any) -> None:
        self.arguments[position] = self._copied(argument)

    def _copied(self, value: Any) -> Any:
        """Returns a value as it is now: with copies of its containers, and placeholders for its arrays."""
        return replaced(value, self._bind_leaf, anew=True)

    def _bind_leaf(self, leaf: Any) -> Any:
        if type(leaf) in _IMMUTABLE:
            return leaf
        if type(leaf) is Access and leaf.mode == READ:
            return self._copied(leaf.target)
        if isinstance(leaf, bytearray | set) or (isinstance(leaf, np.ndarray) and leaf.dtype.hasobject):
            return leaf.copy()
        if type(leaf) is memoryview:
            return memoryview(leaf.tobytes())
        if type(leaf) in (Access, Out):
            raise self._refusal(show(leaf))
        if not is_array(leaf) and not isinstance(leaf, BaseData | Pending):
            return leaf
        self.arguments.append(self.bind_argument(leaf, READ)[0])
        self.modes.append(READ)
        return Placeholder(len(self.arguments) - 1)

    def gradient_lost_to(self) -> str | None:
        return "preprocess" if self.torch_modes.grad else None

    def bind_uses(self, uses: list[Any]) -> None:
        raise self._refusal("uses=")

    def _refusal(self, what: str) -> ArgumentError:
        return ArgumentError(f"the preprocess of {self.label} only reads on the host, so it cannot take {what}")

    def tie_to(self, argument: object) -> None:
        """Does nothing: only its part has a device."""

    def arrange(self) -> None:
        if not self.plan.max_batch and self.plan.instances == 1:
            self._order = id(identity(self.plan))
            self._processors.enqueue(self, self._order)

    def take_turn(self) -> None:
        """Chooses a device and takes a place there, if its calls run in order with those of other work."""
        if self._order not in (None, id(self.plan)):
            devices = self.devices
            self.device = self.device or devices.only or placement.in_turn(devices, self, load=self._calls_on)
            self._turn = _Turn(self, self.device.functions.of(self.plan))

    @property
    def has_turn(self) -> bool:
        return self._turn is not None

    def _calls_on(self, device: Device) -> int:
        return device.functions.of(self.plan).calls

    def _end_turn(self) -> None:
        turn, self._turn = self._turn, None
        if turn is not None and self.task_graph.reactor.error is None:
            turn.end()

    def withdraw(self) -> None:
        if self._order is not None and self.task_graph.reactor.error is None:
            self._processors.withdraw(self, self._order)
            self._end_turn()

    def advance(self) -> None:
        if self.outcome is not None:
            self._take_outcome(*self.outcome)
        elif self.wait_for_predecessors():
            return
        elif self.part is not None:
            self._postprocess()
        elif self._preprocessed is not None:
            self._start_in_turn(self._preprocessed)
        elif self._arrays is None and any(isinstance(each, Residency | DeviceArray) for each in self.arguments):
            self.state = PREPARING
            self.task_graph.reactor.spawn(self._fetch()).add_done_callback(self._fetched)
        elif self._order is None:
            self.preprocess()
        else:
            self._processors.unblock(self, self._order)

    async def _fetch(self) -> dict[object, Any]:
        """Returns a NumPy array for each of its `Data` and GPU arrays."""
        arrays = await host_data.fetch([(each, READ) for each in self.arguments])
        for operand in self.operands or ():
            if type(operand) is DeviceArray:
                arrays[operand] = await operand.device.offload(to_host, operand.array.owner)
        if waiting := resample_inputs(self, has_run=True):
            await waiting()
        return arrays

    def _fetched(self, fetching: asyncio.Task[dict[object, Any]]) -> None:
        if not self.ended:
            self.state = WAITING
            self.task_graph.blame(self, fetching)
            if self.error is None:
                self._arrays = fetching.result()
            else:
                self.withdraw()
            self.task_graph.resume(self)

    def preprocess(self) -> None:
        assert self.plan.preprocess is not None
        self.state = PREPARING
        self._processors.post(self, self.plan.preprocess, self._preprocess_now)

    def _preprocess_now(self) -> list[Any]:
        """Returns the function's arguments. They are copies, since `preprocess` may use its buffers again."""
        assert self.plan.preprocess is not None
        given = self._given
        if self.arguments:
            values = [*map(self._value_of, self.arguments)]
            given = replaced(given, lambda leaf: filled(leaf, values))
        count = len(given) - len(self.keywords)
        returned = self.plan.preprocess(*given[:count], **dict(zip(self.keywords, given[count:], strict=True)))
        check_returned(returned, f"the preprocess of {self.label}")
        arguments = returned if isinstance(returned, tuple) else (returned,)
        return [each.copy() if type(each) is np.ndarray else replaced(each, _own) for each in arguments]

    def _value_of(self, argument: Any) -> Any:
        if type(argument) is HostArray:
            return presented(argument.source(), argument, READ)
        if isinstance(argument, Residency | DeviceArray) and self._arrays is not None:
            return presented(self._arrays[argument], None, READ)
        return argument

    def _take_outcome(self, value: Any, error: Exception | None) -> None:
        self.outcome = None
        if error is not None:  # Even a `DeviceFaultError` is its own, and no fault of this scheduler's devices.
            self.task_graph.fail(self, error)
        if error is not None or self.part is not None:
            self.task_graph.end(self, value)
            return
        self.state = WAITING
        for operand in self.operands or ():
            operand.check_unchanged(self.label)
        self._start_in_turn(value)

    def _start_in_turn(self, arguments: list[Any]) -> None:
        if self._turn is not None and not self._turn.is_due:
            self._preprocessed = arguments
            self.wait_list = WaitList()
            return
        self._preprocessed = None
        with pytorch.in_modes(self.torch_modes):
            self.context.run(self.start_part, arguments)

    def start_part(self, arguments: list[Any]) -> None:
        self.part = self._parts.make(self, arguments)
        self.follow(self.part, False)

    def _postprocess(self) -> None:
        assert self.part is not None
        self.state, self.submission = STARTED, self.part.submission
        self._end_turn()
        if self.plan.postprocess is None:
            self.task_graph.end(self, self._returned)
        else:
            self._processors.post(self, self.plan.postprocess, self._postprocess_now)

    def _postprocess_now(self) -> Any:
        assert self.plan.postprocess is not None
        returned = self.plan.postprocess(replaced(self._returned, _on_host))
        check_returned(returned, f"the postprocess of {self.label}")
        return returned

    @property
    def holds_errors(self) -> bool:
        return self.recipient is None or getattr(self.recipient, "holds_errors", False)

    def done(self) -> bool:
        return self.error is not None

    def set_result(self, result: Any) -> None:
        self._returned = result

    def set_exception(self, error: Exception) -> None:
        self.task_graph.fail(self, error)

    def forget(self) -> None:
        self._end_turn()
        self.plan = self.context = self._parts = self._preprocessed = None  # type: ignore[assignment]
        self._given, self._arrays, self._returned, self.outcome = [], None, None, None


def _own(leaf: Any) -> Any:
    return leaf.clone() if is_tensor(leaf) else leaf.copy() if isinstance(leaf, np.ndarray) else leaf


def _on_host(leaf: Any) -> Any:
    return to_host(leaf) if is_array(leaf) and not isinstance(leaf, np.ndarray | BaseData) else leaf
