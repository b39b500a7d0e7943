"""The division of GPU time, on a simulated device and clock, so that no result depends on this machine's load."""

import asyncio
import collections

import pytest

from aiogpu_service.dispatch import fair_queue
from aiogpu_service.dispatch.fair_queue import FairQueue, Work
from aiogpu_service.dispatch.tenant import Tenant

ROUND_TRIP = 1e-4


class Team:
    """Callers that each submit another job of `seconds` as soon as their last has ended, from `start` to `stop`."""

    def __init__(self, share, seconds, callers=200, start=0.0, stop=float("inf"), pause=0.0):
        self.tenant, self.seconds, self.stop, self.pause = Tenant("team", share=share), seconds, stop, pause
        self.due, self.running = collections.deque([start] * callers), collections.deque()
        self.used, self.waits, self.work = 0.0, [], Work("kernel", 1, 4)


class Job:
    ended = False

    def __init__(self, team, now):
        self.team, self.left, self.submitted, self.started = team, team.seconds, now, None
        self.work = team.work


class Device:
    """Each team has a process, and those that have work get equal slices, as on a GPU."""

    def __init__(self, monkeypatch, *teams):
        self.teams, self.now = teams, 1.0
        self.queue = FairQueue(self.send)
        monkeypatch.setattr(fair_queue, "clock", lambda: self.now)

    def send(self, job):
        self.queue.note_sent(job, job.team.tenant, job.work)
        job.arrival = self.now + ROUND_TRIP
        job.team.running.append(job)

    async def run(self, seconds):
        """Returns each team's part of that time."""
        end, before = self.now + seconds, [team.used for team in self.teams]
        while self.now < end:
            for team in self.teams:
                while team.due and team.due[0] <= self.now < team.stop:
                    team.due.popleft()
                    if not self.queue.holds(job := Job(team, self.now), team.tenant, job.work, 0):
                        self.send(job)
            self.queue._plan()  # in the place of its timer
            await asyncio.sleep(0)
            self.step(seconds / 100)
        return [(team.used - used) / seconds for team, used in zip(self.teams, before, strict=True)]

    def step(self, longest):
        heads = [team.running[0] for team in self.teams if team.running]
        jobs = [job for job in heads if job.arrival <= self.now]
        events = [job.arrival for job in heads] + [team.due[0] for team in self.teams if team.due]
        step = min(
            [longest, *(job.left * len(jobs) for job in jobs), *(at - self.now for at in events if at > self.now)]
        )
        for job in jobs:
            job.started, job.left = job.started or self.now, job.left - step / len(jobs)
            job.team.used += step / len(jobs)
        self.now += step
        for job in jobs:
            if job.left < 1e-9:
                job.team.running.popleft()
                job.team.waits.append(self.now - job.submitted)
                job.team.due.append(self.now + ROUND_TRIP + job.team.pause)
                self.queue.note_ended(job, job.team.tenant, True, self.now - job.started + 1e-9 * len(job.team.waits))


@pytest.mark.parametrize(
    ("first", "second", "callers"), [(3e-4, 3e-4, 200), (0.01, 0.01, 8), (0.1, 1e-3, 50), (1e-3, 0.1, 50), (2, 2, 3)]
)
async def test_saturating_tenants_get_their_shares_whatever_their_jobs(monkeypatch, first, second, callers):
    device = Device(monkeypatch, Team(1, first, callers), Team(3, second, callers))
    one, three = await device.run(
        max(2, 200 * max(first, second) if min(first, second) > 0.005 else 100 * max(first, second))
    )
    assert three / one == pytest.approx(3, rel=0.15)
    assert one + three > 0.95


async def test_three_tenants(monkeypatch):
    device = Device(monkeypatch, *(Team(share, 0.002) for share in (1, 2, 5)))
    assert await device.run(5) == pytest.approx([1 / 8, 2 / 8, 5 / 8], rel=0.15)


async def test_an_idle_share_goes_to_the_busy_and_is_not_saved_up(monkeypatch):
    device = Device(monkeypatch, Team(1, 0.002), Team(3, 0.002, start=4))
    assert await device.run(2.9) == pytest.approx([1, 0], abs=0.01)
    await device.run(0.1)
    assert await device.run(2) == pytest.approx([0.25, 0.75], abs=0.04)


async def test_a_light_tenant_never_waits_for_a_turn(monkeypatch):
    device = Device(monkeypatch, Team(100, 0.05), Team(100, 0.05), light := Team(1, 1e-4, 1, start=2, pause=0.1))
    await device.run(5)
    assert len(light.waits) > 30
    assert max(light.waits) < 1e-3


@pytest.mark.parametrize(("seconds", "in_all"), [(0.05, 10), (0.3, 30)])
async def test_one_long_job_after_another_takes_no_more_than_its_share(monkeypatch, seconds, in_all):
    device = Device(monkeypatch, Team(1, seconds, 1), Team(9, 0.002))
    assert (await device.run(in_all))[0] < 0.12


@pytest.mark.parametrize(("share", "longest"), [(1, 0.1), (3, 1.1)])
async def test_a_long_job_does_not_lock_its_tenant_out(monkeypatch, share, longest):
    device = Device(monkeypatch, light := Team(1, 5, 1, start=2), Team(share, 0.002))
    await device.run(2)
    light.seconds, light.work = 1e-4, Work("another")
    while len(light.waits) < 3:
        await device.run(1)
    assert light.waits[0] > 5
    assert light.waits[1] < longest
    assert light.waits[2] < 0.1


async def test_an_endless_job_holds_up_the_next_turn_only_briefly(monkeypatch):
    device = Device(monkeypatch, stuck := Team(1, 0.002), Team(1, 0.002))
    await device.run(1)
    stuck.seconds = 1000
    await device.run(3)
    assert (await device.run(2))[1] > 0.45
