"""The kernels that one device has loaded, and the loading of new ones."""

import asyncio
import math
import weakref
from collections import defaultdict, deque
from typing import TYPE_CHECKING

from aiogpu.backends.interface import Geometry, Module
from aiogpu.kernels.geometry import Request
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.program import Entries, Program, build
from aiogpu.memory.locks import lock_for
from aiogpu.streams.flight import Cost

if TYPE_CHECKING:
    from aiogpu.streams.device import Device

_KEPT = 1024  # kernels that stay loaded though no plan or job refers to them
_MOST_ROWS = 256
_MOST_THREADS = 1 << 21  # in a batch; a larger one gains nothing, and its jobs would wait for each other
_MOST_ROW_BYTES = 512 << 10


class Loaded:
    def __init__(self, label: str, program: Program, entries: Entries) -> None:
        self.label = label
        self.program = program
        self.entries = entries
        self._costs: defaultdict[int, Cost] = defaultdict(Cost)  # by the magnitude of the thread count
        self._launchers: weakref.WeakValueDictionary[Geometry, Launcher] = weakref.WeakValueDictionary()

    def launcher(self, request: Request, device: "Device") -> "Launcher":
        synchronizes = self.program.traits.synchronizes
        geometry = request.resolve(self.label, self.entries.plain, synchronizes, device.backend.limits)
        if (launcher := self._launchers.get(geometry)) is None:
            threads = math.prod(geometry.grid + geometry.block)
            launcher = self._launchers[geometry] = Launcher(self, geometry, self._costs[threads.bit_length()])
        return launcher


class Launcher:
    """A kernel at one shape on one device. Jobs that share one can leave together."""

    __slots__ = (
        "__weakref__",
        "blocks",
        "cost",
        "entries",
        "geometry",
        "is_quiet",
        "loaded",
        "most_rows",
        "pointers",
        "prints",
        "signature",
    )

    def __init__(self, loaded: Loaded, geometry: Geometry, cost: Cost) -> None:
        self.loaded = loaded
        self.entries = loaded.entries
        self.geometry = geometry
        self.cost = cost
        self.signature = signature = loaded.program.signature
        self.pointers = tuple(each.position for each in signature.parameters if each.is_pointer)
        self.prints = loaded.program.traits.prints
        self.blocks, threads = math.prod(geometry.grid), math.prod(geometry.block)
        self.is_quiet = bool(self.blocks) and not self.prints  # whether a launch is all that it takes
        self.most_rows = 1
        batched = loaded.entries.batched
        if batched and threads <= batched.max_threads and self.blocks and geometry.grid[2] == 1:
            fitting = min(_MOST_ROWS, _MOST_THREADS // (self.blocks * threads), _MOST_ROW_BYTES // signature.row_size)
            self.most_rows = 1 if geometry.cooperative else max(fitting, 1)


class Library:
    def __init__(self, device: "Device") -> None:
        self._device = device
        self._loaded: weakref.WeakValueDictionary[str, Loaded] = weakref.WeakValueDictionary()
        self._kept: deque[Loaded] = deque(maxlen=_KEPT)
        self._loading: dict[str, asyncio.Task[Loaded]] = {}
        self._stateful: dict[str, Module] = {}  # These stay, since their variables would be lost.
        self._owned: list[tuple[weakref.ref[Loaded], dict[str, Module]]] = []

    def find(self, kernel: Kernel) -> Loaded | None:
        return self._loaded.get(kernel.key)

    def load(self, kernel: Kernel) -> asyncio.Task[Loaded]:
        """Everyone who asks meanwhile shares the task, so nobody may cancel it."""
        key, loading = kernel.key, self._device.gpu.loading
        if key not in self._loading or self._loading[key].done():
            self._loading[key] = task = self._device.dispatcher.spawn(self._load(kernel))
            loading.add(task)
            task.add_done_callback(loading.discard)
            task.add_done_callback(lambda _: self._loading.get(key) is task and self._loading.pop(key))
        return self._loading[key]

    async def _load(self, kernel: Kernel) -> Loaded:
        if (loaded := self.find(kernel)) is not None:
            return loaded
        device, dispatcher = self._device, self._device.dispatcher
        toolchain, batched = device.backend.toolchain, dispatcher.batching
        compiling = dispatcher.compilers.run(lambda: build(kernel, toolchain, batched=batched))
        try:
            await device.open()
        finally:
            program = await compiling
        is_stateful = kernel.stateful or program.traits.has_mutable_globals
        return await self.install(kernel.key, kernel.label, program, is_stateful=is_stateful)

    async def install(self, key: str, label: str, program: Program, *, is_stateful: bool = False) -> Loaded:
        """The device is open."""
        if (loaded := self._loaded.get(key)) is None:
            await self._device.lull()
            async with lock_for(self):
                loaded = self._loaded[key] = await self._device.offload(self._load_now, label, program, is_stateful)
            self._kept.append(loaded)
        return loaded

    def _load_now(self, label: str, program: Program, is_stateful: bool) -> Loaded:
        if len(self._owned) > _KEPT:
            owned, self._owned = self._owned, []
            for owner, modules in owned:
                if owner() is None:
                    _unload(modules)
                else:
                    self._owned.append((owner, modules))
        modules = self._stateful if is_stateful else {}
        loaded = Loaded(label, program, program.load(self._device.backend, modules))
        if modules is not self._stateful:
            self._owned.append((weakref.ref(loaded), modules))
        return loaded

    def close(self) -> None:
        self._kept.clear()
        while self._owned:
            _unload(self._owned.pop()[1])
        _unload(self._stateful)


def _unload(modules: dict[str, Module]) -> None:
    while modules:
        modules.popitem()[1].unload()
