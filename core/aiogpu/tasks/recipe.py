"""From the words of a call to a task in the ledger."""

import inspect
from typing import TYPE_CHECKING, Any

from aiogpu.errors import ArgumentError
from aiogpu.functions import Function, name_of
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.plan import Plan
from aiogpu.kernels.values import show
from aiogpu.tasks.call import Call
from aiogpu.tasks.function import FunctionTask, PythonCall
from aiogpu.tasks.host import HostTask
from aiogpu.tasks.kernel import KernelTask
from aiogpu.tasks.options import Options
from aiogpu.tasks.task import Recipient, Task

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher

NO_SHAPE = (None, None, None, 0, False)  # threads, grid, block, shared_mem, cooperative


class Recipe:
    """Everything about a job but its arguments."""

    __slots__ = ("_dispatcher", "_kind", "_work", "options", "plan", "uses")

    def __init__(
        self,
        dispatcher: "Dispatcher",
        work: Any,
        shape: tuple[Any, ...],
        device: Any = None,
        after: Any = None,
        uses: Any = None,
        priority: Any = 0,
        timeout: Any = None,
        name: Any = None,
    ) -> None:
        on_host = isinstance(device, str) and device == "host"
        self._dispatcher = dispatcher
        self._work = work
        self._kind: type[PythonCall] = HostTask if on_host else FunctionTask
        self.plan: Plan | None = None
        self.uses = uses
        if isinstance(work, Kernel):
            if on_host:
                raise ArgumentError(f'{work.label} is a kernel, and only a function can run with device="host"')
            self.plan = dispatcher.plans.find(work, shape)
        elif not callable(work):
            raise ArgumentError(f"the work of a job must be a Kernel or a function, got {show(work)}")
        elif inspect.iscoroutinefunction(work.body if isinstance(work, Function) else work):
            raise ArgumentError(f"{name_of(work)} is a coroutine function; a job must be a plain function")
        elif shape != NO_SHAPE:
            raise ArgumentError(f"{name_of(work)} is a function, so it takes no threads, grid, block or shared_mem")
        self.options = Options.of(dispatcher, None if on_host else device, after, priority, timeout, name)

    @property
    def is_plain(self) -> bool:
        """Whether it is a kernel that nothing but its arguments can hold up or set apart."""
        _, earlier, waits, priority, timeout, _ = self.options
        extras = earlier or waits or priority or timeout or self.uses is not None
        return self.plan is not None and self.plan.globals is None and not extras

    @property
    def most_rows(self) -> int:
        launchers = filter(None, () if self.plan is None else self.plan.launchers)
        return min((launcher.most_rows for launcher in launchers), default=1)

    def make(self, recipient: Recipient, arguments: list[Any]) -> Task:
        task: Call
        if self.plan is None:
            task = self._kind(self._dispatcher, recipient, self._work, arguments)
        else:
            task = KernelTask(self._dispatcher, recipient, self.plan, arguments, self.plan.modes)
        self.options.apply(task)
        return enter(task, self.uses)


def enter(task: Call, uses: Any) -> Task:
    dispatcher = task.dispatcher
    try:
        if uses is None:
            task.take()
        else:
            task.take_with(uses)
        if task.operands is not None or task.plan.globals is not None:
            task.arrange()
    except Exception as error:
        dispatcher.ledger.doom(task, error)
    dispatcher.ledger.enter(task)
    if not dispatcher.awake:
        dispatcher.wake()
    return task
