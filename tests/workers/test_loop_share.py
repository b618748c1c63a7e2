"""Many jobs that are each within their budget must not add up to a long pause."""

import time

import pytest

from gateway.protocol.budget import OverBudget
from gateway.workers.in_flight import Owner
from gateway.workers.loop_share import LoopShare

HEAVY, COLLEAGUE, STRANGER = Owner("acme", "heavy"), Owner("acme", "colleague"), Owner("globex", "stranger")


class Clocks:
    def __init__(self):
        self.wall, self.processor = 1000.0, 0.0

    def work(self, seconds):
        self.wall += seconds
        self.processor += seconds

    def wait(self, seconds):
        self.wall += seconds


@pytest.fixture
def clocks(monkeypatch):
    clocks = Clocks()
    monkeypatch.setattr(time, "monotonic", lambda: clocks.wall)
    monkeypatch.setattr(time, "thread_time", lambda: clocks.processor)
    return clocks


def jobs_run_on_the_loop(share, caller, job, seconds):
    """Of 64 that are ready together."""
    for count in range(64):
        try:
            share.run(caller, job, (seconds,))
        except OverBudget:
            return count
    return 64


def test_a_burst_of_middling_jobs_moves_to_the_workers_and_nobody_else_does(clocks):
    share = LoopShare()
    assert 1 < jobs_run_on_the_loop(share, HEAVY, clocks.work, 0.002) <= 7
    assert jobs_run_on_the_loop(share, COLLEAGUE, clocks.work, 0.000001) == 64
    assert jobs_run_on_the_loop(share, HEAVY, clocks.work, 0.002) <= 1
    assert jobs_run_on_the_loop(share, STRANGER, clocks.work, 0.002) > 1
    clocks.wait(0.02)
    assert jobs_run_on_the_loop(share, HEAVY, clocks.work, 0.002) > 1


def test_more_users_give_a_tenant_only_one_more_job_each(clocks):
    share = LoopShare()
    jobs_run_on_the_loop(share, HEAVY, clocks.work, 0.0005)
    assert jobs_run_on_the_loop(share, COLLEAGUE, clocks.work, 0.0005) <= 3


def test_a_busy_host_sends_nobody_to_the_workers(clocks):
    assert jobs_run_on_the_loop(LoopShare(), HEAVY, clocks.wait, 0.003) == 64
