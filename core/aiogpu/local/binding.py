"""Argument binding on this process's devices: flags, GPU arrays, and where each of a job's arrays is to lie."""

from typing import Any

from numpy.typing import NDArray

from aiogpu.arrays.interop import GpuArray
from aiogpu.arrays.pages import Pages
from aiogpu.base.arguments import ALIGNMENT, SMALL, Access
from aiogpu.base.errors import ArgumentError
from aiogpu.base.ordering import READ, READ_WRITE
from aiogpu.device.device import Device
from aiogpu.device.device_set import DeviceSet
from aiogpu.device.flags import FlagUse, Mapped
from aiogpu.device.operands import DeviceArray
from aiogpu.device.residency import Residency
from aiogpu.device.staging import JOB_STAGING
from aiogpu.device.stream import Submission
from aiogpu.engine.operand_task import OperandTask
from aiogpu.engine.operands import Operand, Result
from aiogpu.engine.task import Recipient
from aiogpu.kernels.signature import Address
from aiogpu.local import placement


class LocalTask(OperandTask):
    """The base of the tasks of local jobs, which binds their arguments and plans how those reach the device."""

    __slots__ = ("devices",)
    device: Device | None
    submission: Submission | None

    def __init__(self, devices: DeviceSet, recipient: Recipient | None, plan: Any, arguments: list[Any]) -> None:
        super().__init__(devices.shared.task_graph, recipient, plan, arguments)
        self.devices = devices

    @property
    def talks_to_the_host(self) -> bool:
        return any(type(operand) is FlagUse for operand in self.operands or ())

    def bind(self) -> None:
        """Checks the task's arguments, and orders it after the earlier tasks that they conflict with."""
        raise NotImplementedError

    def bind_uses(self, uses: list[Any]) -> None:
        for used in uses:
            if not self.merge_use(used):
                argument, mode = self.bind_argument(used, READ_WRITE, hidden=True)
                self.arguments.append(argument)
                self.modes = [*self.modes, mode]
        self.operands = self.operands or []

    def arrange(self) -> None:
        """Finishes the task's setup, once all its arguments are bound."""
        raise NotImplementedError

    def bind_argument(self, argument: Any, mode: int, *, hidden: bool = False) -> tuple[Any, int]:
        if isinstance(flag := argument.target if type(argument) is Access else argument, Mapped):
            self.hold(FlagUse(flag))
            return self.bind_flag(flag), READ
        if type(argument) is Address and not hidden:
            self.tie_to(argument)
            return argument, mode
        bound, mode = super().bind_argument(argument, mode, hidden=hidden)
        if isinstance(bound, Residency) and bound.plain_for is None:
            self.tie_to(bound)
            self.operands = self.operands or []
        elif type(bound) is DeviceArray and not hidden:
            bound.watch(self)
        tensor = getattr(bound, "tensor", None) if self.is_function else None
        if tensor is not None and tensor.requires_grad and (option := self.gradient_lost_to()):
            raise ArgumentError(
                f"{self.label} has {option}, so the gradient of its argument would be lost; "
                "detach that, or submit it under torch.no_grad()"
            )
        return bound, mode

    def gradient_lost_to(self) -> str | None:
        """The option of a function's job through which no gradient flows, if its caller records gradients."""
        return None

    def bind_flag(self, flag: Mapped) -> object:
        return flag

    def bind_gpu_array(self, array: GpuArray, mode: int) -> Operand:
        self.tie_to(operand := DeviceArray(array, mode, self.devices.on(array.ordinal)))
        return operand

    def tie_to(self, argument: Any) -> None:
        self.device = placement.only_choice(self.devices, [argument, *self.arguments], self.device)

    def pages_of(self, array: NDArray[Any]) -> Pages | None:
        return self.devices.pinned.pages_of(array)

    def data(self) -> list[Residency]:
        """The whole array of each `Data` among its arguments."""
        return [argument.whole for argument in self.arguments if isinstance(argument, Residency)]

    def own_operands(self) -> list[Operand]:
        return [operand for operand in self.operands or () if operand.twin is None]

    def fits_staging(self) -> bool:
        room = JOB_STAGING
        for operand in self.operands or ():
            if operand.is_copied and operand.twin is None:
                room -= operand.nbytes + ALIGNMENT if operand.suits_staging else JOB_STAGING + 1
        return room >= 0

    def lay_out(self, operands: list[Operand]) -> None:
        """Stages the small arrays, and the others too if all fit the staging buffer. The rest get device blocks."""
        for operand in operands:
            if operand.mode != READ and type(operand) is not Result and len(operands) > 1:
                self.alias(operands)
                break
        room, is_large = JOB_STAGING, any(data.plain_for is None for data in self.data())
        for operand in operands:
            if operand.is_copied and operand.twin is None:
                if operand.nbytes < room and operand.suits_staging and (operand.nbytes <= SMALL or self.fits_staging()):
                    operand.in_staging = True
                    room -= operand.nbytes + ALIGNMENT
                else:
                    operand.needs_block = is_large = True
        if is_large:
            self.check_fit()

    def check_fit(self) -> None:
        sizes = [each.nbytes for each in self.own_operands() if each.needs_block]
        device = self.device or self.devices.roomiest
        device.memory.check_fit(self.label, sizes + [each.nbytes for each in set(self.data())])
