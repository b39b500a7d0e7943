"""The factory of remote jobs, which turns the arguments of a `submit` into a task, and sends a plain one at once."""

from collections.abc import Sequence
from typing import Any

from aiogpu.engine.task import Recipient, Task
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.spec.launch_spec import LaunchSpec
from aiogpu_client.calls import RemoteCall, RemoteCompile
from aiogpu_client.executor import RemoteExecutor
from aiogpu_client.jobs import JobPlan, KeptRemoteKernel, RemoteKernel


class RemoteFactory(JobPlan, TaskFactory):
    """The factory of one launch spec's remote jobs. The server does the batching."""

    def __init__(self, executor: RemoteExecutor, spec: LaunchSpec, group: int) -> None:
        super().__init__(executor, spec, group)
        self._kind: Any = RemoteCall if spec.kernel is None else KeptRemoteKernel if spec.keep else RemoteKernel

    def make(self, recipient: Recipient, arguments: Sequence[Any]) -> Task:
        task_graph = self.executor.task_graph
        task = self._kind(task_graph, recipient, self, arguments, name=self.spec.label)
        task.plain, task.priority = None, self.spec.priority
        try:
            if self.is_simple:
                task.plain = task.bind_plain()
            if task.plain is None:
                self.options.apply(task)
                task.bind()
        except Exception as error:
            task_graph.fail_later(task, error)
        if self.is_serial:
            task.enqueue()
        # Unless something is ahead of it, it need not wait for the executor's turn.
        is_first = not (task.waiting or task_graph.ready or task_graph.pending_failures or task_graph.gates)
        if task.plain is not None and is_first and (connection := self.executor.connection):
            task_graph.enter(task, wake=False)
            task_graph.ready.pop()
            try:
                task.send(connection, task.plain, ())
            except Exception as error:  # Its text may be too long, or no Unicode.
                task_graph.reject(task, error)
        else:
            task_graph.enter(task)
        return task  # type: ignore[no-any-return]


class CompileFactory(RemoteFactory):
    """The factory of the tasks that compile a function on the worker that has the spec's device."""

    def __init__(self, executor: RemoteExecutor, spec: LaunchSpec) -> None:
        super().__init__(executor, spec, 0)
        self._kind, self.is_simple, self.is_serial = RemoteCompile, False, False
