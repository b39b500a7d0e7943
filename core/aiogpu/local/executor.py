"""The executor that runs jobs on this process's devices."""

import time
from collections.abc import Sequence
from time import perf_counter as clock
from typing import Any

from aiogpu.backends.interface import Backend
from aiogpu.base.functions import Function
from aiogpu.base.workers import Workers
from aiogpu.device import stream_interop
from aiogpu.device.device_set import DeviceSet, Settings
from aiogpu.device.poller import Poller
from aiogpu.engine.executor import SLICE, Executor
from aiogpu.engine.internal_task import Waiting
from aiogpu.engine.task_factory import TaskFactory
from aiogpu.local.dynamic_batching import DynamicBatcher
from aiogpu.local.inline_launch import InlineLaunch, UrgentFactory
from aiogpu.local.plan import KernelPlanCache
from aiogpu.local.processors import Processors
from aiogpu.local.task_factories import FunctionFactory, KernelFactory, ProcessedFactory
from aiogpu.spec.launch_spec import LaunchSpec

_SPIN_TIME = 25e-6


class LocalExecutor(Executor):
    """An executor whose turn completes the submissions that have ended, and sends ready tasks to streams.

    Both steps have a time limit, so that the loop stays responsive.
    """

    def __init__(self, backends: Sequence[Backend], settings: Settings) -> None:
        super().__init__(settings.max_pending)
        self.devices = devices = DeviceSet(self.task_graph, backends, settings)
        self.plans = KernelPlanCache(devices)
        self.variables = self.plans.variables
        self.inline_launch = InlineLaunch(devices, self.flush)
        self.batchers: dict[object, DynamicBatcher] = {}  # by what their calls must have in common
        self.processors = Processors(devices)
        self._shared = devices.shared
        self._poller = Poller(devices.shared, devices.all)
        self._stream_pools = [stream_pool for device in devices.all for stream_pool in device.stream_pools]
        self._in_turn = False

    def create_factory(self, spec: LaunchSpec) -> TaskFactory:
        factory = self._factory_of(spec)
        return UrgentFactory(factory) if spec.priority > 0 else factory

    def _factory_of(self, spec: LaunchSpec) -> TaskFactory:
        if isinstance(work := spec.work, Function) and work.is_processed:
            return ProcessedFactory(spec, self.resolve(spec), self.devices, self.batchers, self.processors)
        if spec.kernel is None:
            return FunctionFactory(spec, self.resolve(spec), self.devices, self.batchers)
        return KernelFactory(spec, self.resolve(spec), self.devices, self.plans, self.inline_launch)

    def after_external(self, thing: Any) -> Waiting | None:
        return stream_interop.after(self.devices, thing)

    def on_lone_await(self, task: Any) -> None:
        self.inline_launch.run(task)

    def flush(self, spin_time: float = 0) -> None:
        if self.error is None and self.awake and not self._in_turn and self.is_in_loop:
            self._send(clock() + SLICE)
            if spin_time and self._poller.spin_wait(spin_time):
                self._poller.poll(clock() + SLICE)

    def turn(self) -> float | None:
        task_graph, poller, shared = self.task_graph, self._poller, self._shared
        endings, self._in_turn = task_graph.endings, True
        try:
            if poller.streams or self.watches:
                poller.poll(clock() + SLICE)
            launches = shared.launches
            self.inline_launch.review()
            unfinished = self._send(clock() + SLICE)
            if shared.launches != launches and poller.spin_wait(_SPIN_TIME):
                poller.poll(clock() + SLICE)
                unfinished = bool(poller.streams or task_graph.ready) or self._send(clock() + SLICE)
            pause = 0 if unfinished else poller.pause()
            is_spinning = (
                pause == 0 and not unfinished and endings == task_graph.endings and shared.launches == launches
            )
            if is_spinning and (Workers.under_way or shared.shares_the_gil or self._may_delay_a_resident()):
                time.sleep(0)  # The loop would otherwise take the GIL back before a waiting thread has woken.
        finally:
            self._in_turn = False
        if self.fault is not None:
            self.abort(self.fault)
        return 0 if task_graph.ready or task_graph.pending_failures else pause

    def _may_delay_a_resident(self) -> bool:
        """Whether the loop is polling for jobs beside an urgent resident, which a thread may be stepping."""
        streams = self._poller.streams
        return any(each.is_urgent for stream in streams for each in stream.device.persistent_launches)

    def _send(self, deadline: float) -> bool:
        """Advances ready tasks and assigns streams to waiters. Returns whether the deadline cut that short."""
        task_graph, in_time = self.task_graph, True
        while in_time:
            if task_graph.ready or task_graph.pending_failures:
                task_graph.advance_ready(deadline)
            for stream_pool in self._stream_pools:
                while stream_pool.waiters and stream_pool.assign():
                    if clock() > deadline + SLICE:
                        in_time = False
                        break
            if not task_graph.ready and not task_graph.pending_failures:
                break
            in_time = in_time and clock() < deadline
        self._poller.signal()
        return not in_time

    async def trim(self) -> bool:
        return await self.devices.trim()

    def end_work(self, error: Exception) -> None:
        self._poller.abort(error)
        super().end_work(error)
        for device in self.devices.all:
            device.abort(error)
