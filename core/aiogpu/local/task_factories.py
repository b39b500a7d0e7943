"""Task factories, which turn the arguments of a `submit` into a task in the task graph."""

import functools
from collections.abc import Sequence
from typing import Any

from aiogpu.base.arguments import SMALL
from aiogpu.base.containers import is_container
from aiogpu.base.functions import Function, library_of
from aiogpu.base.libraries import imported
from aiogpu.base.pytorch import current_modes
from aiogpu.device.captures import key_as_given
from aiogpu.device.device_set import DeviceSet
from aiogpu.engine.job_arguments import has_jobs, resolve
from aiogpu.engine.options import ResolvedOptions
from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.local import kept
from aiogpu.local.batched_call import BatchedCall
from aiogpu.local.binding import LocalTask
from aiogpu.local.captured import CapturedTask
from aiogpu.local.dynamic_batching import DynamicBatcher, enqueue
from aiogpu.local.function import FunctionTask
from aiogpu.local.host import HostTask
from aiogpu.local.inline_launch import InlineJob, InlineLaunch
from aiogpu.local.kernel import KeptKernelTask, KernelTask
from aiogpu.local.launch_at_submit import launch_kernel
from aiogpu.local.map_batch import launch_map_batch
from aiogpu.local.plain_captured import submit_captured
from aiogpu.local.plain_eager import submit_eager
from aiogpu.local.plan import KernelPlanCache
from aiogpu.local.processing import ProcessedCall, as_part
from aiogpu.local.processors import Processors
from aiogpu.spec.launch_spec import LaunchSpec

_FUNCTION_KEPT = 0.5  # seconds; a function may hold a model, which must go once its caller drops it
_EAGER_KEPT = 0.05  # Any other callable may be made anew for each call, and is not kept at all.
_allocate, _initialize = object.__new__, Task.__init__


class _Factory(TaskFactory):
    """The base of the local factories, which binds arguments in full."""

    def __init__(self, spec: LaunchSpec, options: ResolvedOptions, devices: DeviceSet) -> None:
        self.device = None if spec.device == "host" else devices.at(spec.device)
        self._spec, self._options = spec, options
        self._devices, self._task_graph = devices, devices.shared.task_graph

    def _bind(self, task: LocalTask) -> None:
        task.device = self.device
        self._options.apply(task)
        if task.is_function:
            if has_jobs(task.arguments):
                task.arguments = resolve(task, task.arguments)
            if isinstance(task.plan, functools.partial):
                (task.plan,) = resolve(task, [task.plan])
            if self._spec.keep:
                kept.keep_result(task)
        task.bind()
        if self._spec.uses is not None:
            task.bind_uses(self._spec.uses)
        task.arrange()

    def _enter(self, task: LocalTask) -> Task:
        try:
            self._bind(task)
        except Exception as error:
            self._task_graph.fail_later(task, error)
        self._task_graph.enter(task)
        return task


class KernelFactory(_Factory):
    """The factory of one kernel's tasks, at one launch shape and with one set of options."""

    def __init__(
        self,
        spec: LaunchSpec,
        options: ResolvedOptions,
        devices: DeviceSet,
        plans: KernelPlanCache,
        inline_launch: InlineLaunch,
    ) -> None:
        super().__init__(spec, options, devices)
        self._inline_launch = inline_launch
        assert spec.kernel is not None and spec.request is not None
        self.plan = plans.find(spec.kernel, spec.request)
        # Whether nothing but a job's arguments and its kernel's variables can hold it up or set it apart.
        self._binds_rows = not (options.earlier or options.waits or spec.timeout or spec.uses is not None)
        self.is_plain = self._binds_rows and not spec.priority
        self._batch_key, self._priority = self.plan if self.is_plain else None, spec.priority
        self._name, self._keeps = spec.name, spec.keep
        self._kind: type[KernelTask] = KeptKernelTask if spec.keep else KernelTask

    @property
    def most_rows(self) -> int:
        loaded_kernels = filter(None, self.plan.loaded_kernels if self.is_plain and not self._keeps else ())
        return min((loaded_kernel.most_rows for loaded_kernel in loaded_kernels), default=1)

    def make(self, recipient: Recipient, arguments: Sequence[Any]) -> Task:
        task_graph, plan = self._task_graph, self.plan
        # Calling the class would re-enter the interpreter, at a tenth of a job's cost.
        task = _allocate(self._kind)
        _initialize(task, task_graph, recipient, plan, arguments, plan.modes, self.device, self._name, self._batch_key)
        task.devices, task.outs, task.unchecked = self._devices, (), None
        task.priority = self._priority
        try:
            if self._keeps:
                task.keep_outs()  # type: ignore[attr-defined]
            row, binder = None, plan.binder if self._binds_rows else None
            if binder is not None:
                row = binder.bind_row(task.arguments, task_graph, task, SMALL, not task_graph.regions.any_written)
                is_lone = row is None and type(recipient) is InlineJob and not self._keeps
                if is_lone and launch_kernel(task, binder, self._inline_launch):
                    return task
            if row is None and has_jobs(arguments):
                task.arguments = resolve(task, task.arguments)
                if binder is not None and not task.has_pending:
                    row = binder.bind_row(task.arguments, task_graph, task, SMALL, not task_graph.regions.any_written)
            if row is None:
                task.batch_key = None
                self._bind(task)
            else:
                task.arguments = row
        except Exception as error:
            task_graph.fail_later(task, error)
        task_graph.enter(task)
        return task

    def make_batch(self, recipient: Recipient, columns: list[Sequence[Any]], count: int) -> Task | None:
        if task := launch_map_batch(self._devices, self.device, self.plan, recipient, columns, count):
            task.name = self._name
        return task


class FunctionFactory(_Factory):
    """The factory of one function's tasks."""

    def __init__(
        self, spec: LaunchSpec, options: ResolvedOptions, devices: DeviceSet, batchers: dict[object, DynamicBatcher]
    ) -> None:
        super().__init__(spec, options, devices)
        self._enqueue = functools.partial(enqueue, batchers)
        self._is_batched = isinstance(spec.work, Function) and spec.work.max_batch > 0
        self._is_captured = isinstance(spec.work, Function) and spec.work.capture
        has_options = spec.after or spec.timeout or spec.uses is not None or spec.keep or spec.kwargs
        self._library, self._label = library_of(spec.work), spec.label
        body = spec.work.body if isinstance(spec.work, Function) else spec.work
        self._is_plain = not (has_options or spec.device == "host" or is_container(body))
        self._kind: Any = HostTask if spec.device == "host" else CapturedTask if self._is_captured else FunctionTask
        if self._is_batched:
            self._kind = BatchedCall
        is_quick = self._is_batched or self._is_captured
        self.keep_for = _FUNCTION_KEPT if is_quick else _EAGER_KEPT if isinstance(spec.work, Function) else 0

    def make(self, recipient: Recipient, arguments: Sequence[Any]) -> Task:
        spec = self._spec
        if self._is_batched:
            task = self._kind(self._devices, recipient, spec.work, [*arguments], spec.kwargs, self._enqueue)
            if self._is_plain and task.bind_plain():
                task.device, task.name, task.priority = self.device, self._label, spec.priority
                self._task_graph.enter(task)
                return task  # type: ignore[no-any-return]
            task.stays_on_device = spec.keep
        elif self._is_plain and (call := self._make_plain(recipient, arguments)):
            return call
        else:
            task = self._kind(self._devices, recipient, spec.work, [*arguments], spec.kwargs)
            if self._is_captured:
                task.keeps_result = spec.keep
        return self._enter(task)

    def _make_plain(self, recipient: Recipient, arguments: Sequence[Any]) -> Task | None:
        work, label, library = self._spec.work, self._label, self._library
        priority = self._spec.priority
        if self._is_captured:
            key = key_as_given(arguments, (), current_modes().autocast)
            return submit_captured(self._devices, self.device, work, key, recipient, arguments, label, priority)
        if library == "jax" or (library == "torch" and imported("torch") is None):
            return None
        return submit_eager(self._devices, self.device, work, library, recipient, arguments, label, priority)


class _PartFactory(FunctionFactory):
    """The factory of the calls that lie between a job's `preprocess` and its `postprocess`."""

    def __init__(
        self, spec: LaunchSpec, options: ResolvedOptions, devices: DeviceSet, batchers: dict[object, DynamicBatcher]
    ) -> None:
        is_late, is_postprocessed = spec.work.preprocess is not None, spec.work.postprocess is not None
        spec = spec.replace(keep=spec.keep and not is_postprocessed)
        if is_late:  # Its job has waited for `after=`, and `preprocess` has taken the keywords.
            spec = spec.replace(after=[], kwargs={})
            options = ResolvedOptions(spec, devices.shared.task_graph, lambda _: None)
        super().__init__(spec, options, devices, batchers)
        self._kind, self._is_plain = as_part(self._kind, is_late=is_late, is_postprocessed=is_postprocessed), False


class ProcessedFactory(_Factory):
    """The factory of the jobs of a function with `preprocess` or `postprocess`."""

    keep_for = _FUNCTION_KEPT

    def __init__(
        self,
        spec: LaunchSpec,
        options: ResolvedOptions,
        devices: DeviceSet,
        batchers: dict[object, DynamicBatcher],
        processors: Processors,
    ) -> None:
        super().__init__(spec, options, devices)
        self._parts, self._processors = _PartFactory(spec, options, devices, batchers), processors

    def make(self, recipient: Recipient, arguments: Sequence[Any]) -> Task:
        spec, processors = self._spec, self._processors
        if spec.work.preprocess is not None:
            task = ProcessedCall(
                self._devices, recipient, spec.work, [*arguments], spec.kwargs, processors, self._parts
            )
            self._enter(task)
            if spec.device != "host":
                task.take_turn()
            return task
        task = ProcessedCall(self._devices, recipient, spec.work, [], {}, processors, self._parts)
        task.name, task.priority, task.timeout = spec.label, spec.priority, spec.timeout
        if spec.keep:
            kept.keep_result(task)
        task.start_part([*arguments])
        self._task_graph.enter(task)
        return task
