"""Clients share the seats and the steps. The clock is one that only the tests' own costs move."""

from types import SimpleNamespace

import pytest

from lucebox.engine import Sampling
from lucebox.errors import RequestError
from lucebox.runtime import scheduler
from lucebox.runtime.engine_thread import MAX_REQUESTS
from lucebox.runtime.request import RequestGroup, TokenConstraint
from support import tiny
from support.scheduling import PLAIN
from support.serving import wait_until


@pytest.fixture
def clocked(rig, monkeypatch):
    """Starts a rig whose steps take a second, and `row_cost` more for each row."""
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(scheduler, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def start(row_cost, **options):
        on = rig(**options)
        on.clock = clock
        on.steps = []  # Each is the requests that took part.
        submit = on.model.program.submit

        def timed_submit(rows, *rest):
            clock.now += 1 + row_cost * len(rows)
            return submit(rows, *rest)

        on.model.program.submit = timed_submit
        on.before_step = lambda batch: on.steps.append([entry.request for entry in batch.entries])
        return on

    return start


def choices(on, count, tokens, prompt=(1, 2, 3)):
    group = RequestGroup()
    return [
        on.request(prompt, tokens, Sampling(0.8, seed=seed, logprobs=1), group=group)
        for seed in range(count)
    ]


@pytest.mark.parametrize(("row_cost", "least", "most"), [(0, 64, 64), (0.1, 11, 13), (10, 2, 3)])
def test_a_group_is_as_wide_as_doubles_the_time_of_a_step(clocked, row_cost, least, most):
    on = clocked(row_cost, **PLAIN)
    on.engine.submit(choices(on, 64, 1000))
    wait_until(lambda: len(on.steps) > 200)
    widths = sorted(map(len, on.steps[100:200]))
    assert least <= widths[50] <= widths[-1] <= most


def test_a_group_narrows_beside_a_single_request_and_widens_after_it(clocked):
    on = clocked(0.1, **PLAIN)
    on.engine.submit(choices(on, 64, 4000))
    wait_until(lambda: len(on.steps) > 100)
    single = on.request([7], 20)
    on.run(single)
    end = len(on.steps)
    wait_until(lambda: len(on.steps) > end + 5)
    assert max(len(step) for step in on.steps if single in step) == 3 + 1
    assert max(map(len, on.steps[end : end + 5])) >= 11


@pytest.mark.parametrize("limits", [{"outputs": 8}, {"pages": 8}], ids=str)
def test_a_newcomer_takes_the_place_of_a_further_choice(clocked, limits):
    on = clocked(0, limits=limits, **PLAIN)
    short = on.request([7], 3)
    arrivals = []
    count_step = on.before_step

    def arrive_once_full(batch):
        count_step(batch)
        if len(batch.entries) == 8 and not arrivals:
            arrivals.append(len(on.steps))
            on.engine.submit([short])

    on.before_step = arrive_once_full
    on.run(*choices(on, 8, 60))
    (arrival,) = arrivals
    assert [short in step for step in on.steps[arrival : arrival + 4]] == [True] * 3 + [False]


def test_two_groups_get_as_many_seats_each(clocked):
    on = clocked(0, limits={"outputs": 8}, **PLAIN)
    first = choices(on, 20, 4000)
    on.engine.submit(first)
    wait_until(lambda: any(len(step) == 8 for step in on.steps))
    second = choices(on, 20, 4000)
    on.engine.submit(second)
    wait_until(lambda: {*first[:4], *second[:4]} in map(set, on.steps[-10:]))


@pytest.mark.parametrize("row_cost", [0, 0.5])
@pytest.mark.parametrize("options", [{}, PLAIN, {"limits": {"pages": 7}}], ids=str)
def test_taking_turns_changes_no_choice(clocked, row_cost, options):
    alone = clocked(0, **PLAIN)
    wanted = [alone.run(choice)[0] for choice in choices(alone, 9, 70, tiny.PROMPT[:100])]
    on = clocked(row_cost, **options)
    assert on.run(*choices(on, 9, 70, tiny.PROMPT[:100]), on.request([4], 200))[:9] == wanted


def test_a_slow_grammar_gets_half_of_the_time(clocked):
    on = clocked(0, **PLAIN)
    slow = on.request([1], 20)
    quick = on.request([2], 100)

    def slow_constraint():
        on.clock.now += 10
        return TokenConstraint()

    slow.controller.constraint = slow_constraint
    on.run(slow, quick)
    assert sum(slow in step for step in on.steps if quick in step) == 10
    assert len(slow.sink.tokens) == 20


def test_groups_leave_room_in_the_queue(rig):
    on = rig()
    for _ in range(MAX_REQUESTS // 64 - 1):
        on.engine.reserve(64)
    with pytest.raises(RequestError, match="queued already"):
        on.engine.submit(choices(on, 64, 1))
    assert on.ask([1]).sink.tokens
