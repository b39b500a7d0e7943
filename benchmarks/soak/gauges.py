"""What is measured at each rest, and what counts as growth."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

Sample = dict[tuple[str, str], float]  # by holder and measure

# A median may rise by so much, beyond its noise. Heaps and pools, of threads too, follow the busiest moment so far.
SLACK = {"RSS MiB": 8, "shared MiB": 16, "threads": 8, "descriptors": 4, "used MiB": 1, "reserved MiB": 16}
# Heaps and the pages of pools fill for about three minutes, which only the warm-up of a full soak covers.
_FILLING = 24  # MiB of RSS
_FULL_SOAK = 1800  # seconds
WORKER = ("worker", "pinned", "device")  # These start afresh at a fault.


def of_process(holder: str, process: int) -> Sample:
    """Shared memory is counted apart, since it comes and goes in amounts that would hide a slow leak."""
    status = dict(line.split(":", 1) for line in Path(f"/proc/{process}/status").read_text().splitlines())
    resident, shared = (int(status.get(name, "0").split()[0]) / 1024 for name in ("VmRSS", "RssShmem"))
    return {
        (holder, "RSS MiB"): resident - shared,
        (holder, "shared MiB"): shared,
        (holder, "threads"): len(os.listdir(f"/proc/{process}/task")),
        (holder, "descriptors"): len(os.listdir(f"/proc/{process}/fd")),
    }


def of_pools(stats: dict[str, Any]) -> Sample:
    pools = {"pinned": [stats["pinned"]], "device": [device["memory"] for device in stats["devices"]]}
    return {
        (holder, f"{measure} MiB"): sum(pool[measure] for pool in pools[holder]) / 2**20
        for holder in pools
        for measure in ("used", "reserved")
    }


class Trend(NamedTuple):
    """The medians of the first and the last third of the samples."""

    holder: str
    measure: str
    early: float
    late: float
    peak: float
    allowed: float  # the slack, and the interquartile range of the first third

    @property
    def has_grown(self) -> bool:
        return self.late - self.early > self.allowed


def trends(warm: Sequence[Sample], of_one_worker: Sequence[Sample], seconds: float = _FULL_SOAK) -> list[Trend]:
    found, slack = [], {**SLACK, "RSS MiB": SLACK["RSS MiB"] + _FILLING * max(1 - seconds / _FULL_SOAK, 0)}
    for holder, measure in warm[0]:
        values = [sample[holder, measure] for sample in (of_one_worker if holder in WORKER else warm)]
        third = max(len(values) // 3, 1)
        (low, early, high), late = np.percentile(values[:third], [25, 50, 75]), float(np.median(values[-third:]))
        found.append(Trend(holder, measure, early, late, max(values), slack[measure] + high - low))
    return found
