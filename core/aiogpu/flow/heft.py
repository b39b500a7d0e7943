"""Heterogeneous Earliest Finish Time (Topcuoglu, Hariri and Wu, 2002) as pure functions, without insertion into gaps.

A task may only follow earlier ones. `follows[n]` maps each predecessor of task n to the seconds that moving its output
between devices takes, and `costs[n][d]` is its run time on device d, infinite where it may not run.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

Costs = Sequence[Sequence[float]]
Follows = Sequence[Mapping[int, float]]


class Schedule(NamedTuple):
    """An order of tasks, a device for each, and the predicted time until the last one ends."""

    order: list[int]
    devices: list[int]  # by task
    makespan: float


def heft(costs: Costs, follows: Follows) -> Schedule:
    ranks, tails = [0.0] * len(costs), [0.0] * len(costs)
    for task in reversed(range(len(costs))):
        possible = [cost for cost in costs[task] if cost < math.inf]
        ranks[task] = sum(possible) / len(possible) + tails[task]
        for earlier, transfer in follows[task].items():
            tails[earlier] = max(tails[earlier], ranks[task] + (transfer if len(costs[task]) > 1 else 0))
    order = sorted(range(len(costs)), key=lambda task: -ranks[task])  # Equal ranks keep their order.
    return simulate(costs, follows, order)


def simulate(costs: Costs, follows: Follows, order: list[int], fixed: Sequence[int] | None = None) -> Schedule:
    """Gives each task in turn the device on which it ends first, or else its `fixed` one."""
    free = [0.0] * len(costs[0]) if costs else [0.0]
    ends, devices = [0.0] * len(costs), [0] * len(costs)

    def end_on(task: int, device: int) -> float:
        arrivals = (ends[each] + (devices[each] != device) * transfer for each, transfer in follows[task].items())
        return max(free[device], max(arrivals, default=0)) + costs[task][device]

    for task in order:
        choices = range(len(free)) if fixed is None else [fixed[task]]
        ends[task], devices[task] = min((end_on(task, device), device) for device in choices)
        free[devices[task]] = ends[task]
    return Schedule(order, devices, max(free))
