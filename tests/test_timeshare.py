"""Long jobs take turns. The clocks are ones that only `work` moves."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from types import SimpleNamespace

import pytest

from lucebox import timeshare
from lucebox.errors import RequestError
from lucebox.timeshare import Job, Lane, claim_memory, cooperate, stand_aside
from support.serving import wait_until


@pytest.fixture
def work(monkeypatch):
    clock = threading.local()

    def now():
        return getattr(clock, "seconds", 0.0)

    def work(seconds):
        clock.seconds = now() + seconds
        cooperate()

    work.pauses = []
    fake_time = SimpleNamespace(monotonic=now, thread_time=now, sleep=work.pauses.append)
    monkeypatch.setattr(timeshare, "time", fake_time)
    return work


@pytest.fixture
def start():
    """Runs a function as a job. All jobs share one lane, and are cancelled at the end."""
    lane = Lane()
    jobs = []
    with ThreadPoolExecutor(8) as threads:

        def start(function, is_long=True):
            jobs.append(Job(lane, is_long=is_long))
            return jobs[-1], threads.submit(jobs[-1].run, function)

        start.waiting = lambda: len(lane._waiting)
        yield start
        for job in jobs:
            job.cancel()


def hold_the_lane(start, then=lambda: None):
    entered = threading.Event()
    release = threading.Event()
    start(lambda: (entered.set(), release.wait(30), then()))
    assert entered.wait(30)
    return release


def test_the_job_that_has_had_least_goes_next(start, work):
    log = []

    def steps(name, seconds, count):
        for _ in range(count):
            log.append(name)
            work(seconds)

    release = hold_the_lane(start)
    _, slow = start(lambda: steps("slow", 3.5, 3))
    wait_until(lambda: start.waiting() == 1)
    _, quick = start(lambda: steps("quick", 1, 5))
    wait_until(lambda: start.waiting() == 2)
    release.set()
    slow.result(30)
    quick.result(30)
    assert log == ["slow", *["quick"] * 4, "slow", "quick", "slow"]


def test_a_short_job_never_waits_and_a_waiting_one_can_be_cancelled(start, work):
    release = hold_the_lane(start)
    assert start(lambda: work(0.001) or "done", is_long=False)[1].result(30) == "done"
    job, outcome = start(lambda: work(1), is_long=False)
    wait_until(start.waiting)
    job.cancel()
    assert "cancelled" in str(outcome.exception(30))
    release.set()


def test_a_job_that_waits_for_something_else_leaves_the_lane(start, work):
    done = threading.Event()
    _, waiter = start(lambda: stand_aside() or done.wait(30))
    start(done.set)
    assert waiter.result(30)


def test_a_long_job_pauses_for_a_short_request_but_not_for_itself(work):
    lane = Lane()
    short = Job(lane)
    lane.make_way_for(short)
    short.run(lambda: work(0.02))
    assert work.pauses == []
    Job(lane, is_long=True).run(lambda: work(1))
    assert work.pauses == [pytest.approx(timeshare.QUIET_SECONDS - 0.02)]


def test_no_handler_keeps_a_job_from_its_cpu_limit(start, work):
    def stubborn():
        while True:
            with suppress(Exception):
                work(1)

    with pytest.raises(RequestError, match="over 60 s of CPU"):
        start(stubborn)[1].result(30)


def test_one_job_at_a_time_holds_much_memory_and_none_holds_too_much(start, work):
    much = timeshare.FREE_BYTES + 1
    holding = threading.Event()
    release = threading.Event()
    start(lambda: (claim_memory(much), holding.set(), stand_aside(), release.wait(30)))
    assert holding.wait(30)
    _, second = start(lambda: claim_memory(much) or release.is_set())
    start(lambda: claim_memory(much - 1))[1].result(30)
    release.set()
    assert second.result(30)
    with pytest.raises(RequestError, match="unpacks to more than 160 MiB"):
        start(lambda: [claim_memory(much) for _ in range(20)])[1].result(30)
