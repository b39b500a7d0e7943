"""The data that one flow has made: where each came from, and what becomes of it at the end."""

import asyncio
import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from aiogpu.arguments import Layout, ShapeLike, check_dtype, layout
from aiogpu.errors import ArgumentError
from aiogpu.flow.bodies import WORKSPACE
from aiogpu.flow.logical import Logical
from aiogpu.flow.track import Track
from aiogpu.kernels.values import show
from aiogpu.memory import borrowing
from aiogpu.memory.data import as_array
from aiogpu.memory.foreign import GpuArray
from aiogpu.memory.operands import DeviceArray, HostArray
from aiogpu.ordering import READ, WRITE, Region, Regions


class _Claim:
    """On the memory of an array. Two data with the same memory would each miss the other's changes."""

    data: Logical
    region: Region

    def __init__(self, name: str, lies_as: object) -> None:
        self.name = name
        self.lies_as = lies_as


class Scope:
    def __init__(self, track: Track, parent: "Scope | None") -> None:
        self._track = track
        self._root: Scope = parent._root if parent else self
        self._made: list[tuple[Logical, bool]] = []  # each with whether its value is ours to free
        self._lasting: dict[Logical, NDArray[Any] | None] = {}  # data that outlives the flow, with its host array
        self._claims: list[_Claim] = []
        self._given: dict[int, Logical] = parent._given if parent else {}  # by the id of their `Data`
        self._regions: Regions = parent._regions if parent else Regions()
        self._helpers: dict[object, Logical] = parent._helpers if parent else {}
        self._count = 0

    def scratch(self, shape: ShapeLike, dtype: DTypeLike, name: str | None, *, is_written: bool = False) -> Logical:
        form = layout(shape, dtype)
        return self._add(self._name(name), form, self._track.scheduler.zeros(form.shape, form.dtype), is_written, True)

    def token(self, name: str | None) -> Logical:
        token = self.scratch(1, "uint8", name, is_written=True)
        token._is_token = True
        return token

    def internal(self, name: str, shape: ShapeLike, dtype: DTypeLike) -> Logical:
        return self._root.scratch(shape, dtype, name, is_written=True)

    def helper(self, purpose: object, name: str, shape: ShapeLike, dtype: DTypeLike) -> Logical:
        if purpose not in self._helpers:
            self._helpers[purpose] = self.internal(name, shape, dtype)
        return self._helpers[purpose]

    def workspace(self, reduced: Logical) -> Logical:
        """Tasks that reduce into the same data never overlap, so they can share one."""
        return self.helper(reduced, f"{reduced.name}'s workspace", WORKSPACE, "uint64")

    def adopt(self, given: Any, dtype: DTypeLike | None, name: str | None, *, writes_back: bool = True) -> Logical:
        if isinstance(given, Logical):
            given._admit(self._track, 0, "flow.data")
            return given
        name = self._name(name)
        if hasattr(given, "free") and hasattr(given, "get"):  # `Data`, here or on a server
            return self._given.get(id(given)) or self._adopt_data(given, name)
        array = as_array(given, None if dtype is None else np.dtype(dtype))
        check_dtype(array.dtype)
        operand = DeviceArray(array, READ) if isinstance(array, GpuArray) else HostArray(array, READ)
        claim = _Claim(name, (operand.lies_as(), array.shape, array.dtype))
        if (twin := self._stake(claim, operand)) is not None:
            return twin
        form = Layout(array.shape, array.dtype, operand.nbytes)
        if isinstance(array, GpuArray):
            claim.data = data = self._add(name, form, given, True, False, is_own=False)
            self._lasting[data] = None
            return data
        claim.data = data = self._add(name, form, self._track.scheduler.zeros(form.shape, form.dtype), True, True)
        data._is_writable = borrowing.writable(array) is not None
        self._lasting[data] = array if writes_back and not isinstance(given, list | tuple) else None
        self._track.transfer(f"the upload of {name}", data, WRITE, data._value.set(array))
        return data

    def _adopt_data(self, given: Any, name: str) -> Logical:
        """Jobs outside an eager flow may use it too, so its tasks are never held back."""
        form = Layout(given.shape, given.dtype, math.prod(given.shape) * given.dtype.itemsize)
        self._given[id(given)] = data = self._add(name, form, given, True, False, is_own=self._track.deferred)
        self._lasting[data] = None
        return data

    def _stake(self, claim: _Claim, operand: HostArray | DeviceArray) -> Logical | None:
        """Returns the data that already stands for this very array."""
        if not operand.nbytes:
            return None
        for region in self._regions.overlapping(operand.extent()):
            rival: _Claim = region.history.writer
            if rival.lies_as != claim.lies_as:
                raise ArgumentError(f"the array for {claim.name} overlaps that of {rival.name}; pass a copy")
            return rival.data
        claim.region = self._regions.enter(operand.extent(), written=True)
        claim.region.history.writer = claim
        self._claims.append(claim)
        return None

    def _name(self, name: object) -> str:
        if name is not None and not isinstance(name, str):
            raise ArgumentError(f"name must be a string, got {show(name)}")
        self._root._count += 1
        return name or f"#{self._root._count}"

    def _add(
        self, name: str, form: Layout, value: Any, is_written: bool, frees: bool, *, is_own: bool = True
    ) -> Logical:
        data = Logical(self._track, name, form, value, is_own=is_own, is_written=is_written)
        self._made.append((data, frees))
        return data

    def gather_changes(self) -> dict[Logical, NDArray[Any]]:
        """Brings together what is spread over devices. Returns what must be written back."""
        for data in self._lasting:
            if data._shards is not None:
                data._shards.gather()
        return {data: array for data, array in self._lasting.items() if array is not None and data._is_changed}

    async def write_back(self, changed: dict[Logical, NDArray[Any]]) -> None:
        spoiled = self._track.spoiled()
        if fetches := [
            self._track.transfer(f"the write-back of {data.name}", data, READ, data._value.get(out=array))
            for data, array in changed.items()
            if data not in spoiled
        ]:
            await asyncio.wait(fetches)

    def close(self) -> None:
        for claim in self._claims:
            self._regions.leave(claim.region)
        self._track.expect_nothing()
        if self._root is self:
            self._track.close()
        for data, frees in self._made:
            if frees:
                data._value.free()
            self._given.pop(id(data._value), None)
            self._track.sharded.discard(data)
            data._value = data._is_ready = data._shards = None
        self._made, self._lasting, self._claims = [], {}, []
