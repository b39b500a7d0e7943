"""The kernels that one device has loaded, and the loading of new ones."""

import asyncio
import weakref
from collections import deque
from collections.abc import Mapping
from typing import Any

from aiogpu.backends.interface import Module
from aiogpu.base.cache import BoundedCache
from aiogpu.base.locks import lock_for
from aiogpu.device.driver import DeviceDriver
from aiogpu.device.tuner import tune
from aiogpu.kernels.autotuning import Untuned
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.loaded import LoadedProgram
from aiogpu.kernels.program import Program, build
from aiogpu.kernels.variables import SharedModules, Values

_KEPT = 1024  # kernels that stay loaded though no plan or job refers to them
_KEPT_SERIES = 256
_BLOCKED_TIME = 5  # seconds, after which a read of variables is taken to be waiting for a kernel that never ends


class ModuleCache:
    """The programs and modules that one device has loaded.

    Kernels with the same `module_key` are said to have the same source.
    """

    def __init__(self, device: DeviceDriver) -> None:
        self.series = BoundedCache[object, Any](_KEPT_SERIES)  # generated kernels, by the loaded ones that they run
        self._device = device
        self._loaded: weakref.WeakValueDictionary[str, LoadedProgram] = weakref.WeakValueDictionary()
        self._kept: deque[LoadedProgram] = deque(maxlen=_KEPT)
        self._compiling: dict[str, asyncio.Future[Program]] = {}
        self._loading: dict[str, asyncio.Task[LoadedProgram]] = {}
        self._sources: weakref.WeakValueDictionary[str, SharedModules] = weakref.WeakValueDictionary()
        self._stateful: dict[str, SharedModules] = {}  # These stay until `release`, or their variables would be lost.
        self._owned: list[tuple[weakref.ref[SharedModules], dict[str, Module]]] = []

    def find(self, kernel: Kernel) -> LoadedProgram | None:
        loaded = self._loaded.get(kernel.key)
        if loaded is not None and loaded.program.traits.has_mutable_globals:
            self._stateful[loaded.source] = loaded.shared  # It may have been released while a graph held it.
        return loaded

    async def compile(self, kernel: Kernel) -> Program:
        """Compiles a kernel, which needs no open device. Concurrent callers share one compile."""
        if (loaded := self._loaded.get(kernel.key)) is not None:
            return loaded.program
        return await asyncio.shield(self._start_compile(kernel))

    def _start_compile(self, kernel: Kernel) -> asyncio.Future[Program]:
        key, shared, toolchain = kernel.key, self._device.shared, self._device.backend.toolchain
        if (work := self._compiling.get(key)) is None or work.get_loop() is not shared.reactor.loop:
            if isinstance(kernel.prebuilt, Untuned):
                work = shared.reactor.spawn(tune(self._device, kernel.prebuilt, self.load))
            else:
                work = shared.compilers.run(lambda: build(kernel, toolchain, batched=shared.batching))
            self._compiling[key] = work
            work.add_done_callback(lambda _: self._compiling.pop(key, None))
        return work

    def load(self, kernel: Kernel) -> asyncio.Task[LoadedProgram]:
        """Returns the task that compiles and loads a kernel. Concurrent callers share it, so none may cancel it."""
        key, loading = kernel.key, self._device.gpu.loading
        if key not in self._loading or self._loading[key].done():
            self._loading[key] = task = self._device.reactor.spawn(self._load(kernel))
            loading.add(task)
            task.add_done_callback(loading.discard)
            task.add_done_callback(lambda _: self._loading.get(key) is task and self._loading.pop(key))
        return self._loading[key]

    async def _load(self, kernel: Kernel) -> LoadedProgram:
        if (loaded := self.find(kernel)) is not None:
            return loaded
        compiling = asyncio.shield(self._start_compile(kernel))
        try:
            await self._device.open()
        finally:
            program = await compiling
        return await self.install(kernel.key, kernel.label, program, kernel.module_key)

    async def install(self, key: str, label: str, program: Program, source: str = "") -> LoadedProgram:
        """Loads a compiled program on the device, which must be open.

        Programs of one source share their modules if they have variables.
        """
        if (loaded := self._loaded.get(key)) is None:
            await self._device.wait_until_idle()
            async with lock_for(self):
                if len(self._owned) > _KEPT:
                    await self._unload_unused()
                shared = self._shared(source if source and program.variables else key)
                entries = await self._device.offload(shared.load, label, program, self._device.backend)
                loaded = self._loaded[key] = LoadedProgram(label, program, entries, shared, source)
                if program.traits.has_mutable_globals:
                    self._stateful[loaded.source] = shared
            self._kept.append(loaded)
        return loaded

    def _shared(self, source: str) -> SharedModules:
        if (shared := self._sources.get(source)) is None:
            shared = self._sources[source] = SharedModules()
            self._owned.append((weakref.ref(shared), shared.modules))
        return shared

    async def save_variables(self) -> dict[str, Values | None]:
        """The mutable variables of each source, or None if one holds an address or the driver is blocked.

        It waits for no kernel, so the values are only meaningful if none of that source is running.
        """
        saved: dict[str, Values | None] = dict.fromkeys(sources := dict(self._stateful))
        for key, source in sources.items():
            saving = self._device.reactor.helpers.run(source.save)
            if not (await asyncio.wait([saving], timeout=_BLOCKED_TIME))[0]:
                break
            saved[key] = saving.result()
        return saved

    def restore_variables(self, saved: Mapping[str, Values]) -> None:
        """Keeps saved variables for sources that are not loaded yet. Each source gets its values when it is loaded."""
        for source, values in saved.items():
            self._stateful[source] = shared = self._shared(source)
            shared.restored.update(values)

    def release(self, source: str) -> None:
        """Stops keeping the kernels of a source, and its variables."""
        self._stateful.pop(source, None)
        self._kept = deque((each for each in self._kept if each.source != source), _KEPT)
        for key, series in list(self.series.items()):
            if series.has_source(source):
                del self.series[key]

    async def unload_unused(self) -> None:
        """Unloads the modules that nothing refers to."""
        if any(owner() is None for owner, _ in self._owned):
            await self._device.wait_until_idle()
            async with lock_for(self):
                await self._unload_unused()

    async def _unload_unused(self) -> None:
        if unused := [modules for owner, modules in self._owned if owner() is None]:
            await self._device.offload(lambda: list(map(_unload, unused)))
            self._owned = [(owner, modules) for owner, modules in self._owned if modules or owner() is not None]

    def close(self) -> None:
        self._kept.clear()
        while self._owned:
            _unload(self._owned.pop()[1])


def _unload(modules: dict[str, Module]) -> None:
    while modules:
        modules.popitem()[1].unload()
