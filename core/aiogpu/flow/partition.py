"""A `parallel_for` over several devices. Axis 0 is cut into tiles, which are dealt to the devices in turn.

Data stays in its shards from one such loop to the next, so that only halos travel.
"""

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from aiogpu.arguments import Access, integer, read, rw, write
from aiogpu.errors import ArgumentError
from aiogpu.flow import bodies
from aiogpu.flow.bodies import Argument, Box
from aiogpu.flow.logical import FlowTask, Logical, Reduce
from aiogpu.kernels.kernel import Kernel
from aiogpu.kernels.units import own_file
from aiogpu.kernels.values import show
from aiogpu.ordering import READ, WRITE

if TYPE_CHECKING:
    from aiogpu.flow.flow import Flow

_DEFAULT_TILE = 64
_MOST_MOVING_THREADS = 1 << 20


class Tiling(NamedTuple):
    devices: tuple[int, ...]
    rows: int
    tile: int
    halo: int

    @property
    def tiles(self) -> int:
        """On each device; the last may lie past the end."""
        return -(-self.rows // (self.tile * len(self.devices)))

    @property
    def pitch(self) -> int:
        return self.tile + 2 * self.halo


class Shards:
    """The rows of some data, spread over devices. Either they or the whole may be out of date."""

    def __init__(self, flow: "Flow", data: Logical, tiling: Tiling) -> None:
        self.tiling = tiling
        self.parts = [self._part(flow, data, f"on device {device}", tiling.pitch, tiling) for device in tiling.devices]
        self.is_whole_stale = self.are_halos_stale = False
        self._flow = flow
        self._data = data
        self._edges: list[list[Logical]] = []

    @staticmethod
    def _part(flow: "Flow", data: Logical, place: str, rows: int, tiling: Tiling) -> Logical:
        return flow._scope.internal(f"{data.name} {place}", (tiling.tiles * rows, *data.shape[1:]), data.dtype)

    def scatter(self) -> None:
        _, _, tile, halo = tiling = self.tiling
        for number, part in enumerate(self.parts):
            source = (number * tile - halo, len(self.parts) * tile)
            self._move("scatter", number, tiling.pitch, write(part), (0, tiling.pitch), self._data, source)

    def gather(self) -> None:
        if self.is_whole_stale:
            self.is_whole_stale = False
            _, _, tile, halo = tiling = self.tiling
            for number, part in enumerate(self.parts):
                target = (number * tile, len(self.parts) * tile)
                self._move("gather", 0, tile, rw(self._data), target, part, (halo, tiling.pitch))

    def exchange(self) -> None:
        """Each device packs the edges of its tiles, and its neighbours read those."""
        devices, _, tile, halo = tiling = self.tiling
        if not self.are_halos_stale or not halo:
            return
        self.are_halos_stale, count, pitch = False, len(devices), tiling.pitch
        self._edges = self._edges or [
            [self._part(self._flow, self._data, f"edge on device {device}", halo, tiling) for _ in range(2)]
            for device in devices
        ]
        for number, (part, (low, high)) in enumerate(zip(self.parts, self._edges, strict=True)):
            self._move("pack", number, halo, write(low), (0, halo), part, (halo, pitch))
            self._move("pack", number, halo, write(high), (0, halo), part, (tile, pitch))
        for number, part in enumerate(self.parts):
            below, above = self._edges[number - 1][1], self._edges[(number + 1) % count][0]
            self._move("halo", number, halo, rw(part), (0, pitch), below, (-halo * (number == 0), halo))
            self._move(
                "halo", number, halo, rw(part), (halo + tile, pitch), above, (halo * (number == count - 1), halo)
            )

    def _move(
        self,
        name: str,
        number: int,
        group: int,
        target: Access,
        to: tuple[int, int],
        source: Logical,
        at: tuple[int, int],
    ) -> None:
        rows, row_bytes = self.tiling.tiles * group, self._data.nbytes // self.tiling.rows
        extents = (row_bytes, rows, group, *to, target.target.shape[0], *at, source.shape[0])
        options = {
            "threads": min(max(rows * row_bytes // 4, 1), _MOST_MOVING_THREADS),
            "device": self.tiling.devices[number],
            "name": f"{name} {self._data.name}",
        }
        self._flow._add_unchecked(_move_rows(), (target, read(source), *extents), options)


@functools.cache
def _move_rows() -> Kernel:
    return Kernel(own_file("flow/cuda/move_rows.cu"))


def spread(
    flow: "Flow",
    name: str,
    body: str,
    box: Box,
    arguments: list[Argument],
    options: dict[str, Any],
    devices: Sequence[int],
    partition: Any,
    tile: Any,
    halo: Any,
) -> FlowTask:
    """What it writes is cut up. So is what it reads, if `halo` is given and the rows match; the rest is replicated."""
    written = [each.value for each in arguments if each.role.mode != READ and each.is_data and not each.role.operator]
    rows = written[0].shape[0] if written and written[0].shape else box[0][1]
    if not written and halo is not None:
        rows = next((each.value.shape[0] for each in arguments if each.role.rank and each.value.shape[0] >= rows), rows)
    for data in written:
        if data.shape[:1] != (rows,) or not 0 <= box[0][0] <= box[0][1] <= rows:
            raise ArgumentError(f"{name} cannot be partitioned: {data!r} does not have one row for each i of {box[0]}")
    tiling = _tiling(name, tuple(devices), rows, box, partition, tile, halo)
    cut = set(written) | {
        each.value for each in arguments if halo is not None and each.role.rank and each.value.shape[0] == rows
    }
    for argument in arguments:
        if argument.is_data and argument.value in cut:
            _cut_up(flow, argument.value, tiling)
    for argument in arguments:
        if argument.is_data and argument.value not in cut and not argument.role.operator:
            argument.value._note(READ)

    shares: dict[Argument, list[Logical]] = {each: [] for each in arguments if each.role.operator}
    for number, device in enumerate(devices):
        own = [_on_device(flow, each, number, device, cut, shares) for each in arguments]
        local_box = ((0, tiling.tiles * tiling.tile), *box[1:])
        kernel, shape = bodies.loop(body, own, local_box, is_tiled=True)
        meaning = f"{name} used a row outside its own tile and its halo of {tiling.halo}"
        strayed = flow._scope.helper((meaning, number), "a check", 1, "int32")
        flow._track.checks[strayed] = meaning
        extents = (*sum(local_box, ()), tiling.tile, tiling.halo, len(devices), number, *box[0], rw(strayed))
        given = (*bodies.values(own, flow._scope.workspace), *extents)
        task = flow._add_unchecked(kernel, given, {**options, **shape, "device": device})
    for data in written:
        assert data._shards is not None
        data._shards.is_whole_stale = data._shards.are_halos_stale = data._is_written = data._is_changed = True
    for (role, data, init), parts in shares.items():
        for number, part in enumerate(parts):
            reducing = Reduce(data, str(role.operator), init and not number)
            task = flow._loop(
                f"combine {data.name}", "total = part;", ((0, 1),), {"total": reducing, "part": read(part)}
            )
    return task


def _tiling(name: str, devices: tuple[int, ...], rows: int, box: Box, partition: Any, tile: Any, halo: Any) -> Tiling:
    sizes: dict[object, Callable[[], int]] = {
        "blocked": lambda: -(-rows // len(devices)),
        "cyclic": lambda: 1,
        "tiled": lambda: _DEFAULT_TILE if tile is None else integer("tile", tile, 1),
    }
    if not isinstance(partition, str) or partition not in sizes:
        raise ArgumentError(f'the partition of {name} must be "blocked", "cyclic" or "tiled", got {show(partition)}')
    if tile is not None and partition != "tiled":
        raise ArgumentError(f'{name} takes tile= only with partition="tiled"')
    if rows < len(devices) or box[0][0] < 0:
        raise ArgumentError(f"{name} cannot be partitioned: rows {box[0][0]} to {rows} over {len(devices)} devices")
    tiling = Tiling(devices, rows, min(sizes[partition](), rows), 0 if halo is None else integer("halo", halo))
    if tiling.halo > tiling.tile:
        raise ArgumentError(f"{name} cannot be partitioned: a halo of {halo} is wider than a tile of {tiling.tile}")
    return tiling


def _cut_up(flow: "Flow", data: Logical, tiling: Tiling) -> None:
    if data._shards is None or data._shards.tiling != tiling:
        data._note(READ)
        data._shards = Shards(flow, data, tiling)
        data._changed_state()
        flow._track.sharded.add(data)
        if data._is_written:
            data._shards.scatter()


def _on_device(
    flow: "Flow", argument: Argument, number: int, device: int, cut: set[Logical], shares: dict[Argument, list[Logical]]
) -> Argument:
    role, data, _ = argument
    if role.operator:
        share = flow._scope.helper((data, number), f"{data.name} on device {device}", (), data.dtype)
        shares[argument].append(share)
        return Argument(role._replace(mode=WRITE), share)
    if not argument.is_data or data not in cut:
        return argument
    if role.mode == READ:
        data._shards.exchange()
    return Argument(role._replace(is_tiled=True), data._shards.parts[number])
