"""Direct control of a scheduler's tasks and loaded kernels."""

from typing import Any

from numpy.typing import NDArray

from aiogpu.arrays.interop import adopt_on_gpu, to_host
from aiogpu.base.arguments import Layout
from aiogpu.base.functions import Function
from aiogpu.device import transfers
from aiogpu.device.device import Device
from aiogpu.device.tracing import Trace
from aiogpu.engine.job import Job
from aiogpu.engine.task import Task
from aiogpu.kernels.kernel import Kernel
from aiogpu.local.data import Data, store
from aiogpu.scheduler import Scheduler, internals_of


class Control:
    """The low-level handle of a started scheduler. Call it only in that scheduler's event loop."""

    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        self._executor = executor = internals_of(scheduler)[0]
        self.prepare = executor.create_factory
        self.cancel = executor.task_graph.cancel
        self.fail = executor.task_graph.fail
        self.spawn = executor.spawn
        self.run_in_thread = executor.helpers.run

    @property
    def error(self) -> Exception | None:
        """Why the scheduler has stopped for good, if it has."""
        return self._executor.error

    def limit_memory(self, share: float) -> None:
        """Sets each device's `memory_limit` to that part of its memory. Call it before the first job."""
        for device in self.scheduler.devices:
            device.memory.pool.limit = int(share * device.memory_total)

    def flush(self) -> None:
        """Sends the ready tasks without waiting for a turn of the loop. A lone short kernel may also end meanwhile."""
        executor = self._executor
        if len(ready := executor.task_graph.ready) == 1:
            executor.inline_launch.run(ready[0])
        elif ready:
            executor.flush()

    def fail_unstarted(self, error: type[Exception]) -> None:
        """Fails every task that has not started, each with a new error of this type."""
        for task in [each for each in self._executor.task_graph.live if not each.started]:
            if task.recipient is not None or not task.is_join:  # A join that no one awaits ends by itself.
                self.fail(task, error())
        self._executor.wake()

    def store(self, data: Data, array: NDArray[Any]) -> Job:
        """As `Data.set`, but it returns the job."""
        return store(data, array)

    async def to_host(self, array: Any, task: Task | None = None) -> NDArray[Any]:
        """Copies the result of an ended `task` from any library to NumPy, with that task's priority.

        A contiguous GPU array takes the device's own streams. To make a stream may wait for every running kernel.
        """
        if (found := adopt_on_gpu(array)) is None:
            return await self.run_in_thread(to_host, array)
        device = self._executor.devices.on(found.ordinal)
        is_ours = device.is_open and device.backend.is_gpu and device.backend.ordinal == found.ordinal
        if found.strides is not None or not is_ours:
            return await device.offload(to_host, array)
        result = device.pinned.result(Layout(found.shape, found.dtype, found.nbytes))
        await transfers.download(device, found.address, result, array, task)
        return result

    def is_set_up(self, function: Function) -> bool:
        """Whether the function's `setup` has run on any device."""
        return any(each.has_state for device in self.scheduler.devices for each in device.functions.of(function).all)

    def is_stateful(self, kernel: Kernel) -> bool | None:
        """Whether the kernel uses a variable that kernels write. None unless it is compiled or loaded."""
        return self._executor.variables.is_stateful(kernel)

    def variable_bytes(self, kernel: Kernel) -> int | None:
        """The size of a stateful kernel's variables. None if it is stateless, or is not loaded."""
        found = (device.module_cache.find(kernel) for device in self._executor.devices.all)
        programs = (each.program for each in found if each is not None and each.program.traits.has_mutable_globals)
        return max((sum(variable.size for variable in each.variables) for each in programs), default=None)

    async def unload(self, module_key: str) -> None:
        """Unloads the kernels of a source once their jobs have ended, and forgets its variables."""
        await self._executor.plans.unload(module_key)

    def trace(self, most: int) -> Trace:
        """As `Scheduler.trace`, but it keeps only the latest `most` spans."""
        return Trace(self._executor.devices, None, most)


def stream_stats(device: Device) -> list[dict[str, Any]]:
    """Returns the name, state, queued submissions and busy time of a device's streams: of urgent ones, once used."""
    urgent = (each for each in device.urgent_streams if each.last_fence_value)
    return [
        {"name": each.name, "state": each.state, "queued": len(each.submissions), "busy_time": each.elapsed}
        for each in (*device.compute_streams, *device.transfer_streams, device.small_copy_stream, *urgent)
    ]
