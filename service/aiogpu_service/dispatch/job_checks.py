"""The check of one job against the ids that exist and the limits, which also notes what its call reads and writes."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from aiogpu import ArgumentError
from aiogpu.protocol.arrays import to_layout
from aiogpu.protocol.bodies import Array, Job
from aiogpu_service.dispatch.ids import new_id
from aiogpu_service.dispatch.limits import at_most, run_time_limit
from aiogpu_service.dispatch.objects import check_object
from aiogpu_service.dispatch.records import Call, DataRecord, KernelRecord, find
from aiogpu_service.dispatch.registry import Registry
from aiogpu_service.dispatch.stored_data import StoredData, Use, check_whole, parts_of
from aiogpu_service.dispatch.supervisor import Supervisor
from aiogpu_service.settings import Settings
from aiogpu_service.transport.arena import WORTH_SHARING, Arena


@dataclasses.dataclass
class JobChecks:
    """The checks of one tenant's jobs, and of the steps of its graphs."""

    settings: Settings
    supervisor: Supervisor
    arena: Arena
    kernels: Registry[KernelRecord]
    stored: StoredData

    def share(self, call: Call, array: Array) -> None:
        """Moves the bytes of a large array to shared memory."""
        if array.bytes is not None and len(array.bytes) > WORTH_SHARING:
            block = self.arena.adopt(np.frombuffer(array.bytes, np.uint8))
            array.bytes, array.attachment, call.attachments = None, len(call.attachments), (*call.attachments, block)

    def check(self, call: Call, job: Job) -> Sequence[DataRecord]:
        """Notes in the call what a job needs and writes. Returns a record for each `out` that a kernel keeps."""
        parameters: Sequence[Any] = ()
        if job.function is None and type(job.kernel) is str:
            if not call.tenant.may_send_kernels:
                call.tenant.check_kernels()
            kernel = self.kernels.get(job.kernel) or find(self.kernels, job.kernel, "kernel")
            parameters = kernel.parameters
            call.needs += (kernel,)
            if kernel.variables is not None and kernel.variables not in call.variables:
                call.variables += (kernel.variables,)
        elif job.function is None or job.kernel is not None:
            raise ArgumentError("a job needs either a kernel or a function; over a WebSocket, a kernel's id")
        if job.timeout is not None:
            self.check_timeout(job.timeout, job.function)
        kept: tuple[DataRecord, ...] = ()
        outputs, has_views = 0, False
        for position, argument in enumerate((job.passed if job.kwargs or job.arrays else job.args) + job.uses):
            if type(argument) is not Array:
                continue
            parameter = parameters[position] if position < len(parameters) else None
            if argument.object is not None:
                check_object(job, argument)
            elif argument.out is not None:
                layout = to_layout(argument.out, argument.dtype or (parameter and parameter.dtype) or "u1")
                outputs += layout.nbytes
                argument.data = argument.start = None
                if job.keep and job.function is None:
                    if position >= len(job.args):
                        raise ArgumentError("a kernel takes an out only in args")
                    argument.data = argument.id or new_id()
                    kept += (DataRecord(argument.data, layout),)
                elif argument.id is not None:
                    raise ArgumentError("only the out of a kernel with keep takes an id")
            elif argument.data is not None:
                record = find(self.stored.records, argument.data, "data")
                call.needs += (record,)
                if argument.access != "write":
                    call.reads += (record,)
                if argument.start is not None:
                    has_views = True
                elif argument.shape is not None or argument.dtype is not None:
                    check_whole(record.layout, argument)
                if job.function is not None and argument.access is None and self._only_reads(job.function):
                    argument.access = "read"
                if argument.access != "read" and (argument.access or parameter is None or parameter.writes):
                    call.writes += (record,)
            else:
                self.share(call, argument)
        if has_views:
            call.parts = parts_of(self.data_uses(job))
        if job.keep:
            self.stored.check_room(outputs, "what is to be kept")
        elif outputs > self.settings.max_output:
            at_most(outputs, self.settings.max_output, "the output of a job")
        else:
            call.cost += outputs
        return kept

    def _only_reads(self, function: str) -> bool:
        declared = self.supervisor.hello.declared.get(function)
        return declared is not None and declared.only_reads

    def data_uses(self, job: Job) -> list[Use]:
        uses = job.data_uses(() if job.kernel is None else self.kernels[job.kernel].parameters)
        return [(self.stored.find(array.data), array, writes) for array, writes in uses if array.out is None]

    def check_timeout(self, timeout: float | None, function: str | None = None) -> None:
        limit = run_time_limit(self.supervisor.hello, function, self.settings.max_run_time)
        if timeout is not None and timeout > limit:
            raise ArgumentError(f"timeout is over the server's limit of {limit:g} s")
