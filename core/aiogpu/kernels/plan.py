"""All that jobs of one kernel and shape have in common, worked out once."""

import asyncio
import re
import weakref
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from aiogpu.kernels.geometry import Request
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.library import Launcher
from aiogpu.kernels.signature import Parameter, Signature
from aiogpu.ordering import History

if TYPE_CHECKING:
    from aiogpu.streams.device import Device


_POLLS = re.compile(r"(?<!asm )volatile|_system\b|\bwhile\s*\([^;{]*atomic")


class Plan:
    __slots__ = (
        "__weakref__",
        "count",
        "globals",
        "kernel",
        "launchers",
        "modes",
        "parameters",
        "polls",
        "request",
        "signature",
    )

    def __init__(self, kernel: Kernel, request: Request, devices: int, globals: History | None) -> None:
        self.kernel = kernel
        self.request = request
        # Whether it may watch a pinned array change, or the host watch it write one.
        self.polls = any(map(_POLLS.search, (kernel.source, *kernel.headers.values())))
        self.globals = globals  # of the variables in its module, if it has any
        self.launchers: list[Launcher | None] = [None] * devices
        # The rest is known once it has been compiled.
        self.signature: Signature | None = None
        self.parameters: Sequence[Parameter] = ()
        self.modes: Sequence[int] = ()
        self.count = -1

    def learn(self, signature: Signature) -> None:
        self.signature, self.parameters, self.count = signature, signature.parameters, len(signature.parameters)
        self.modes = tuple(each.mode for each in self.parameters)

    def launcher(self, device: "Device") -> Launcher | None:
        """None if the device has yet to load the kernel."""
        if self.launchers[device.index] is None and (loaded := device.library.find(self.kernel)) is not None:
            self.learn(loaded.program.signature)
            self.launchers[device.index] = loaded.launcher(self.request, device)
        return self.launchers[device.index]


class Plans:
    def __init__(self, devices: Sequence["Device"]) -> None:
        self._devices = devices
        self._plans: weakref.WeakValueDictionary[tuple[str, Request], Plan] = weakref.WeakValueDictionary()
        self._globals: dict[str, History] = {}

    def globals_of(self, kernel: Kernel) -> History | None:
        return self._globals.setdefault(kernel.module_key, History()) if kernel.stateful else None

    async def unload(self, module_key: str) -> None:
        """Unloads the kernels of a source once their jobs have ended, and forgets its variables.

        What a graph still uses stays until a later call. Cancel this if the source is wanted again meanwhile.
        """
        dispatcher = self._devices[0].dispatcher
        while True:
            plans = {plan for plan in self._plans.values() if plan.kernel.module_key == module_key}
            jobs = [task for task in dispatcher.ledger.live if type(task.plan) is Plan and task.plan in plans]
            if not jobs:
                break
            await dispatcher.join(jobs)
        for plan in plans:  # Recipes and ended tasks may hold it for long.
            plan.launchers[:] = [None] * len(self._devices)
        for device in self._devices:
            device.library.release(module_key)
        await asyncio.shield(dispatcher.spawn(self._unload_unused()))

    async def _unload_unused(self) -> None:
        for device in self._devices:
            await device.library.unload_unused()

    def find(self, kernel: Kernel, shape: tuple[Any, ...]) -> Plan:
        request = Request.of(*shape)
        plan = self._plans.get((kernel.key, request))
        if plan is None:
            shared = self.globals_of(kernel)
            plan = self._plans[kernel.key, request] = Plan(kernel, request, len(self._devices), shared)
            if loaded := next(filter(None, (device.library.find(kernel) for device in self._devices)), None):
                plan.learn(loaded.program.signature)
        return plan
