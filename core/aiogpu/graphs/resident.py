"""A graph that stays on a device, and runs once for each data_ready."""

import asyncio
import weakref
from collections.abc import Awaitable, Callable, Coroutine, Generator, Iterable, Mapping, Sequence
from time import perf_counter as clock
from time import sleep
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import numpy as np
from numpy.typing import NDArray

from aiogpu.arguments import Layout
from aiogpu.errors import ArgumentError, BusyError, ClosedError
from aiogpu.graphs import signals
from aiogpu.graphs.blueprint import Blueprint
from aiogpu.graphs.buffers import Buffer, fetch
from aiogpu.graphs.engines import DeviceRange, Premises, Terms
from aiogpu.graphs.graph import Graph, check_inputs
from aiogpu.graphs.signals import DEVICE_READY, DONE, HOST_READY, LEFT, TEAR_DOWN, TIMES, TIMES_KEPT
from aiogpu.graphs.tenancy import Tenancy
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.signature import Address
from aiogpu.memory.data import Data
from aiogpu.memory.device_operands import DeviceArray
from aiogpu.memory.foreign import GpuArray
from aiogpu.memory.loan import Loan, refuse_unwritten
from aiogpu.memory.locks import lock_for
from aiogpu.memory.transfers import copy_on_host
from aiogpu.ordering import READ
from aiogpu.streams.flags import FlagUse
from aiogpu.tasks import placement
from aiogpu.tasks.routine import Routine

if TYPE_CHECKING:
    from aiogpu.dispatcher import Dispatcher

_NEVER = 2**64
_LONGEST_WATCHED_LEASE = 1
_LOOKS = (None,) * 32
_FAULT_CHECK_INTERVAL = 0.02
_STREAK = 0.0005  # the longest that steps run without a turn of the loop


class ResidentState(NamedTuple):
    """What lets a resident go on where one of the same graph, in another process, has left off."""

    memory: Sequence[NDArray[np.uint8]]
    counts: tuple[int, int, int]  # iterations that the host has asked for, that the device has, and that have ended
    lifetime: float | None  # that remains


class Resident:
    """`data_ready` and `result_ready` work from any one thread, with no turn of the loop."""

    _inputs: Mapping[str, NDArray[Any]]
    _targets: dict[str, NDArray[Any]]  # views of the inputs, which stay writable while those are borrowed
    _outputs: Mapping[str, NDArray[Any]]
    _engine: tuple[str, str]  # its name, and the reason for it

    def __init__(
        self, dispatcher: "Dispatcher", graph: Graph, handler: Graph | None, terms: Terms, device: Any
    ) -> None:
        self._dispatcher = dispatcher
        self._blueprint: Blueprint | None = Blueprint(dispatcher, graph, Graph() if handler is None else handler)
        self._graph, self._handler, self._terms = graph.copy(), handler and handler.copy(), terms
        self._device = None if device is None else dispatcher.device_at(device)
        self._ports: dict[str, Any] = {name: slot.source for name, slot in self._blueprint.ports.items()}
        self._starting: asyncio.Future[Any] | None = None
        self._tenancy: Tenancy | None = None
        self._premises: Callable[[], Premises | None] = lambda: None
        self._words = np.zeros(TIMES, np.uint64).data
        self._buffer_addresses: dict[str, Address] = {}
        self._raised = 0  # by the host
        self._awaited = _NEVER  # the iteration whose end makes the result ready, if the host alone raises them
        self._is_driven = handler is not None  # whether the device may raise iterations too
        self._is_stepping = self._is_dismissed = False
        self._free_at = _NEVER  # Once this iteration has ended, `data_ready` has nothing else to check.
        self._next_check, self._checked = 0.0, -1
        self._spin_until = self._streak_end = 0.0

    def __repr__(self) -> str:
        return f"<Resident {'launched' if self.is_launched else 'not launched'}, {self.iterations} iterations>"

    def __await__(self) -> Generator[Any, None, Self]:
        return self.__aenter__().__await__()

    async def __aenter__(self) -> Self:
        if self._is_dismissed:
            raise ClosedError("the resident has been torn down")
        try:
            self._starting = self._starting or self._start()
            await self._starting
        except BaseException:
            self._dismiss()
            raise
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.tear_down()

    @property
    def is_launched(self) -> bool:
        """True from its start to its tear-down, also while it is off the device between leases."""
        return self._tenancy is not None and not self._words[TEAR_DOWN]

    @property
    def iterations(self) -> int:
        return self._words[DONE]

    @property
    def inputs(self) -> Mapping[str, NDArray[Any]]:
        self._started()
        return self._inputs

    @property
    def outputs(self) -> Mapping[str, NDArray[Any]]:
        self._started()
        return self._outputs

    @property
    def buffers(self) -> Mapping[str, Buffer]:
        """Those that have a name."""
        return {
            name: Buffer(self._dispatcher, self._ports[name], at, self._in_turn)
            for name, at in self._buffer_addresses.items()
        }

    @property
    def handler(self) -> Graph | None:
        return self._handler and self._handler.copy()

    def workload_graph(self) -> Graph:
        return self._graph.copy()

    @property
    def data_ready_device_address(self) -> int:
        return self._give_address("data_ready")

    @property
    def result_ready_device_address(self) -> int:
        return self._give_address("result_ready")

    @property
    def tear_down_device_address(self) -> int:
        return self._give_address("tear_down")

    def data_ready(self, /, **inputs: Any) -> int:
        """Starts an iteration and returns its number. Give it every input, or none to use `inputs` as they are."""
        words = self._words
        if inputs or words[DONE] < self._free_at:
            return self._raise_with_care(inputs)
        words[HOST_READY] = raised = self._raised + 1
        self._raised = self._awaited = self._free_at = raised  # The device is at work, so the rest costs nothing.
        tenancy: Tenancy = self._tenancy  # type: ignore[assignment]
        if words[LEFT] >= tenancy.launches or words[TEAR_DOWN]:
            self._launched().launch()
        return raised

    def result_ready(self) -> bool:
        """Whether the last iteration that was asked for has ended. It looks for a microsecond or two."""
        words, awaited = self._words, self._awaited
        for _ in _LOOKS:
            if words[DONE] >= awaited:
                return True
        tenancy: Tenancy = self._tenancy  # type: ignore[assignment]
        if clock() < self._spin_until and awaited != _NEVER and words[LEFT] < tenancy.sent and not words[TEAR_DOWN]:
            return False
        return self._has_ended(self._asked_for() or 1)

    async def result(self) -> dict[str, NDArray[Any]]:
        """Waits for the last iteration that was asked for, or for the first, and returns copies of the outputs."""
        self._launched()
        if not self._asked_for():
            await self._until_ended(1)
        async with lock_for(self):
            self._check_unpaused()
            await self._until_ended(self._asked_for())
            return await self._copy_outputs()

    def step(self, /, **inputs: Any) -> Coroutine[Any, Any, dict[str, NDArray[Any]]]:
        """One iteration, from inputs as they are now to copies of the outputs. Callers take turns."""
        self._launched()
        return self._step(inputs.keys(), Loan(self._dispatcher, self._check(inputs).values()))

    async def _step(self, names: Iterable[str], loan: Loan) -> dict[str, NDArray[Any]]:
        self._launched()
        with loan:
            async with lock_for(self):
                arrays = await loan.read()
                while self._asked_for() > self._words[DONE]:
                    await self._until_ended(self._asked_for())
                self._check_unpaused()
                self._set_stepping(True)
                try:
                    for name, array in zip(names, arrays, strict=True):
                        await copy_on_host(self._dispatcher, self._targets[name], array)
                    loan.end_read()
                    await self._until_ended(self._raise())
                    return await self._copy_outputs()
                finally:
                    self._set_stepping(False)

    async def tear_down(self) -> None:
        """Returns once it has left the device. An iteration that is under way ends first."""
        self._dismiss()
        if self._tenancy is not None:
            await self._tenancy.vacate()

    def stats(self) -> dict[str, Any]:
        """`latency` is the device's, in seconds from seeing data_ready to raising result_ready."""
        tenancy = self._started()
        times = np.array(self._words[TIMES : TIMES + TIMES_KEPT]) / 1e9
        times = times[times > 0]
        quantiles = {"p50": 0.5, "p99": 0.99, "p99.9": 0.999, "max": 1}
        return {
            "engine": self._engine[0],
            "reason": self._engine[1],
            "device": tenancy.device.index,
            "iterations": self.iterations,
            "launches": tenancy.launches,
            "on_device": not tenancy.is_gone,
            "latency": {name: float(np.quantile(times, q)) if len(times) else None for name, q in quantiles.items()},
        }

    def _start(self, state: ResidentState | None = None) -> asyncio.Future[Any]:
        self._dispatcher.admit()
        blueprint, self._blueprint = self._blueprint, None
        if blueprint is None:
            raise ClosedError("the resident has been torn down")
        routine = Routine(self._dispatcher, "a resident", lambda: self._move_in(blueprint, routine, state))
        constants: list[Any] = [slot.source for slot in blueprint.slots if isinstance(slot.source, Data | GpuArray)]
        routine.operands = [DeviceArray(each, READ) for each in constants if isinstance(each, GpuArray)]
        routine.arguments = [each for each in constants if isinstance(each, Data)]
        routine.modes = [READ] * len(routine.arguments)
        tied = placement.only_choice(self._dispatcher, [*routine.operands, *routine.arguments], self._device)
        works = (each.step.work for program in blueprint.programs for each in program if each.step)
        routine.device, variables = tied, self._dispatcher.plans.variables
        held = [variables.record(routine, kernel) for kernel in {each for each in works if isinstance(each, Kernel)}]
        if not any(held):
            routine.device = routine.device or placement.in_turn(routine)
        routine.operands += [FlagUse(slot.flag) for slot in blueprint.slots if slot.flag is not None]
        for operand in routine.operands:
            operand.borrow(routine)
        for data in routine.arguments:
            data._order(routine, READ)
        return routine.enter_as_job()

    async def _move_in(self, blueprint: Blueprint, routine: Routine, state: ResidentState | None) -> None:
        routine.device = device = routine.device or placement.in_turn(routine)
        terms = self._terms
        if device.backend.has_watchdog and (terms.lease is None or terms.lease > _LONGEST_WATCHED_LEASE):
            raise ArgumentError(
                f"{device.name} has a watchdog that kills long kernels, so a resident there needs a lease of at most "
                f"{_LONGEST_WATCHED_LEASE} s, got {terms.lease}"
            )
        routine.prepared = True
        await blueprint.compile(device)
        premises = Premises(device, blueprint)
        await premises.furnish(routine)
        if state is not None:
            await premises.overwrite(state.memory, routine)
            premises.words[[HOST_READY, DEVICE_READY, DONE]], self._raised = state.counts, state.counts[0]
        self._premises = weakref.ref(premises)
        engine = await premises.choose_engine(terms.engine)
        self._engine = engine.name, engine.reason
        self._inputs, self._outputs = (
            MappingProxyType({name: premises.arrays[slot] for name, slot in blueprint.ports_of(kind).items()})
            for kind in ("input", "output")
        )
        self._targets = {name: array.view() for name, array in self._inputs.items()}
        queue = await device.offload(device.backend.create_queue)
        self._tenancy = tenancy = Tenancy(device, queue, premises.words, terms.lease, engine.start, premises)
        weakref.finalize(self, tenancy.abandon)
        for slot in blueprint.slots:
            if slot.flag is not None and slot.is_signalled:
                slot.flag._residents.append(tenancy)
        named = {name: slot for name, slot in blueprint.ports_of("buffer").items() if not name.startswith("#")}
        self._buffer_addresses = {
            name: Address(premises.address(slot), weakref.ref(premises)) for name, slot in named.items()
        }
        self._words = tenancy.words
        self._set_stepping(False)
        if self._is_dismissed:
            return tenancy.abandon()
        await device.offload(lambda: tenancy.move_in(stays=self._is_driven))
        if terms.lifetime is not None:
            tenancy.end_after(terms.lifetime, None if state is None else state.lifetime)
        if not isinstance(tenancy.error, ClosedError):  # A handler may already have ended it, which is no failure.
            raise tenancy.fresh_error()
        return None

    def _is_still(self) -> bool:
        """Whether it is between two iterations, with no handler running."""
        tenancy = self._started()
        return tenancy.is_off_device or (not self._is_driven and self._words[DONE] >= self._raised)

    def _memory(self) -> list[NDArray[Any] | DeviceRange]:
        if (premises := self._premises()) is None:
            raise ClosedError("the resident has been torn down")
        return premises.memory()

    def _check_unpaused(self) -> None:
        if self._started().is_paused:
            raise self._started().fresh_error()

    def _dismiss(self) -> None:
        self._is_dismissed, self._blueprint = True, None
        if self._tenancy is not None:
            self._tenancy.abandon()

    def _started(self) -> Tenancy:
        if self._tenancy is None:
            raise ClosedError("the resident has not started: use `async with`, or await it")
        return self._tenancy

    def _launched(self) -> Tenancy:
        tenancy = self._started()
        if self._words[TEAR_DOWN] or tenancy.is_paused:
            raise tenancy.fresh_error()
        return tenancy

    def _give_address(self, signal: str) -> int:
        tenancy = self._launched()
        self._is_driven, self._free_at, self._awaited = True, _NEVER, _NEVER
        tenancy.stay()
        words = self._words
        return Address(tenancy.address + 8 * signals.BY_NAME[signal], lambda: words)

    def _check(self, inputs: dict[str, Any]) -> dict[str, NDArray[Any]]:
        if inputs.keys() != self._inputs.keys():
            check_inputs(self._inputs, inputs)
        return {name: self._ports[name].check(values) for name, values in inputs.items()}

    def _set_stepping(self, is_stepping: bool) -> None:
        """While a coroutine is using the inputs or outputs, `data_ready` is refused."""
        self._is_stepping = is_stepping
        self._free_at = _NEVER if is_stepping or self._is_driven else self._raised

    def _asked_for(self) -> int:
        return self._raised + self._words[DEVICE_READY]

    def _raise_with_care(self, inputs: dict[str, Any]) -> int:
        self._launched()
        arrays = self._check(inputs) if inputs else {}
        if self._is_stepping or (self._asked_for() and not self._has_ended(self._asked_for())):
            raise BusyError("the last iteration has not ended: wait for result_ready, or use step")
        # From another thread, the jobs cannot be looked at.
        if self._dispatcher.regions.any_written and asyncio._get_running_loop() is self._dispatcher.loop:
            refuse_unwritten(self._dispatcher, arrays.values())
        for name, array in arrays.items():
            self._targets[name][...] = array
        return self._raise()

    def _raise(self) -> int:
        tenancy = self._launched()
        self._words[HOST_READY] = self._raised = self._raised + 1
        number = self._asked_for()
        self._awaited = _NEVER if self._is_driven else number
        self._set_stepping(self._is_stepping)
        if self._words[LEFT] >= tenancy.launches:
            tenancy.launch()
        return number

    def _has_ended(self, number: int) -> bool:
        """Launches the resident again if it has left with work to do, and raises if that work will never end."""
        words, tenancy = self._words, self._started()
        has_left = tenancy.is_gone  # Read first: once it has left, `DONE` is final.
        if (done := words[DONE]) >= number:
            return True
        if has_left and (words[TEAR_DOWN] or tenancy.is_paused):
            raise tenancy.fresh_error()
        if words[LEFT] >= tenancy.launches and self._asked_for() > done:
            tenancy.launch()
        if (now := clock()) > self._next_check:
            if self._checked == done:  # After a fault, no word ever moves.
                tenancy.look_for_fault()
            self._next_check, self._checked = now + _FAULT_CHECK_INTERVAL, done
            self._spin_until = 0 if self._dispatcher.shares_the_gil else self._next_check
        if tenancy.sent < tenancy.launches or self._dispatcher.shares_the_gil:
            sleep(0)  # A caller that spins would keep the GIL from the thread that it is waiting for.
        return False

    async def _until_ended(self, number: int) -> None:
        words, now = self._words, clock()
        if now > self._streak_end:
            await asyncio.sleep(0)
            self._streak_end = clock() + _STREAK
        limit = now + (0 if self._dispatcher.shares_the_gil else self._started().device.short_time)
        while words[DONE] < number:
            if clock() > limit:
                return await self._dispatcher.poller.until(lambda: self._has_ended(number))
        return None

    async def _copy_outputs(self) -> dict[str, NDArray[Any]]:
        pinned, asked, was_stepping = self._dispatcher.pinned, self._asked_for(), self._is_stepping
        is_still = asked == self._words[DONE]
        copies = {}
        self._set_stepping(True)
        try:
            for name, array in self._outputs.items():
                copies[name] = copy = pinned.result(Layout(array.shape, array.dtype, array.nbytes))
                await copy_on_host(self._dispatcher, copy, array)
        finally:
            self._set_stepping(was_stepping)
        if self._is_driven and not (is_still and asked == self._asked_for()):  # The device has moved on meanwhile.
            ports = {self._ports[name]: array.ctypes.data for name, array in self._outputs.items()}
            return dict(zip(self._outputs, await fetch(self._started(), ports), strict=True))
        return copies

    async def _in_turn(self, action: Callable[[Tenancy], Awaitable[Any]]) -> Any:
        tenancy = self._started()
        async with lock_for(self):
            if not self._is_driven and not self._words[TEAR_DOWN]:
                await self._until_ended(self._raised)
            self._check_unpaused()
            return await action(tenancy)
