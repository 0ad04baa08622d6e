import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from lucebox.engine import CacheUnit, ExpertStats
from lucebox.errors import EngineError, RequestError
from lucebox.runtime import tasks
from lucebox.runtime.engine_thread import MAX_REQUESTS
from lucebox.runtime.prefill_budget import PrefillBudget
from lucebox.runtime.request import UNCONSTRAINED, TokenConstraint
from support import tiny
from support.scheduling import PLAIN, replace_lookup
from support.serving import wait_until


@pytest.mark.parametrize(
    "options",
    [
        {"chunk": 1},
        {"chunk": 37},
        {"chunk": 512},
        {"limits": {"pages": 7}},
        {"limits": {"pages": 7}, **PLAIN},
        {"limits": {"outputs": 3}},
    ],
    ids=str,
)
def test_results_do_not_depend_on_company_chunks_batch_size_or_preemption(rig, options):
    def requests(on):
        return [
            on.request(tiny.PROMPT[: 5 + 30 * i], 130, score_prompt=i % 3 == 0) for i in range(10)
        ]

    alone = rig(**PLAIN)
    together = rig(**options)
    wanted = [alone.run(request)[0] for request in requests(alone)]
    assert [len(scores) for scores, _ in wanted[:4]] == [4, 0, 0, 94]
    assert together.run(*requests(together)) == wanted


def test_a_short_request_passes_a_long_prefill_and_a_long_reply(rig):
    on = rig(chunk=16, **PLAIN)
    talker = on.request([1], 2000)
    reader = on.request(tiny.PROMPT * 10, 1)
    short = on.request([1, 2, 3], 5)
    on.run(talker, reader, short)
    finished = sorted(
        {talker, reader, short}, key=lambda request: -on.log[::-1].index(request.sink)
    )
    assert finished == [short, reader, talker]
    assert on.log.index(short.sink) <= 2


@pytest.mark.parametrize(("capacity", "rows"), [(100, 800), (99, 800), (25, 1536)])
def test_a_prefill_makes_way_for_streams_as_far_as_its_experts_are_cached(rig, capacity, rows):
    on = rig()
    talker, reader = on.request([1], 1), on.request([1] * 3000, 1)
    budget = PrefillBudget(2048, ExpertStats(100, capacity).missing_share)
    budget.learn(2000, seconds=1)
    assert budget.divide([talker, reader]) == {talker: 1, reader: rows}


def test_cancelling_frees_only_that_request(rig):
    on = rig()
    wanted = on.run(on.request([4, 5], 300))
    doomed = on.request([1], 4000)
    on.engine.submit([doomed])
    survivor = on.request([4, 5], 300)
    survivor.controller.constraint = lambda: doomed.cancel() or TokenConstraint()
    assert on.run(survivor) == wanted
    assert not doomed.sequence.pages and not doomed.sink.done.is_set()


@pytest.mark.parametrize(
    ("part", "method"), [("controller", "constraint"), ("controller", "accept"), ("sink", "write")]
)
def test_a_failing_controller_or_sink_ends_only_its_own_request(rig, part, method):
    on = rig()
    broken = on.request([1], 9)
    healthy = on.request([2], 9)
    setattr(getattr(broken, part), method, lambda *_: 1 / 0)
    on.run(broken, healthy)
    assert isinstance(broken.sink.error, ZeroDivisionError)
    assert len(healthy.sink.tokens) == 9


def test_an_error_in_admission_fails_only_that_request(rig):
    on = rig()
    on.ask(tiny.PROMPT[:40])
    on.model.program.copy = lambda *_: 1 / 0  # only a prompt that resumes inside a page copies one
    requests = [on.request(prompt, 9) for prompt in ([1], tiny.PROMPT[:50], [2])]
    on.run(*requests)
    assert [len(request.sink.tokens) for request in requests] == [9, 0, 9]
    assert isinstance(requests[1].sink.error, ZeroDivisionError)


def test_tokens_become_text_between_the_submission_of_a_step_and_the_wait_for_it(rig):
    on = rig(**PLAIN)
    request = on.request([1], 4)
    submit = on.model.program.submit

    def logged_submit(*arguments):
        on.log.append("submit")
        pending = submit(*arguments)
        return SimpleNamespace(
            wait_in_place=lambda: on.log.append("wait") or pending.wait_in_place()
        )

    on.model.program.submit = logged_submit
    on.run(request)
    text = request.sink
    # The first token and the last are delivered at once.
    first_steps = ["submit", "wait", text, "submit", "wait"]
    assert on.log == [*first_steps, "submit", text, "wait", "submit", text, "wait", text]


def at_step(on, number, action):
    """Calls `action` as the step with this number is awaited. Returns a list of all steps' rows."""
    steps = []
    submit = on.model.program.submit

    def counted_submit(rows, *rest):
        steps.append(list(rows))
        pending = submit(rows, *rest)

        def wait():
            outputs = pending.wait_in_place()
            if len(steps) == number:
                action()
            return outputs

        return SimpleNamespace(wait_in_place=wait)

    on.model.program.submit = counted_submit
    return steps


def test_steady_decoding_is_scheduled_once_and_takes_no_step_in_vain(rig):
    on = rig(**PLAIN)
    schedule = on.scheduler.schedule
    batches = []
    on.scheduler.schedule = lambda: batches.append(schedule()) or batches[-1]
    on.run(on.request([1], 150), on.request([2], 100))
    assert [len(batch.entries) for batch in batches if batch.entries] == [2, 2, 1]
    assert on.rows == 250


def test_a_controller_that_fails_in_steady_decoding_ends_only_its_own_request(rig):
    on = rig(**PLAIN)
    wanted = on.ask([2], 9).sink.tokens
    doomed = on.request([1], 9)
    doomed.controller.constraint = lambda: 1 / (doomed.controller.generated - 4) and UNCONSTRAINED
    (error, tokens), other = on.run(doomed, on.request([2], 9))
    assert isinstance(error, ZeroDivisionError) and len(tokens) == 4 and other == ([], wanted)


def test_a_newcomer_joins_the_very_next_step(rig):
    on = rig(**PLAIN)
    newcomer = on.request([7, 8], 1)
    steps = at_step(on, 5, lambda: on.engine.submit([newcomer]))
    on.ask([1], 8)
    assert [len(rows) for rows in steps] == [1] * 5 + [3, 1, 1]


def test_a_request_that_is_cancelled_during_a_step_takes_no_other(rig):
    on = rig(**PLAIN)
    request = on.request([1], 50)
    steps = at_step(on, 5, request.cancel)
    on.engine.submit([request])
    wait_until(lambda: request.is_over and not request.sequence.pages)
    assert len(steps) == 5 and len(request.sink.tokens) == 4


def test_engine_tasks_find_the_program_idle_while_a_request_decodes(rig):
    on = rig(**PLAIN)
    request = on.request([1], 4000)
    on.engine.submit([request])
    for _ in range(20):
        assert on.engine.tasks.call(lambda: on.model.program.read(CacheUnit.PAGE, 0))
    request.cancel()


@pytest.mark.parametrize("fails_in", ["submit", "wait"])
def test_a_failed_step_ends_its_requests_after_their_earlier_tokens(rig, fails_in):
    on = rig()
    wanted = on.ask([1], 9).sink.tokens
    replace_lookup(on, lambda *_: None)
    submit = on.model.program.submit

    def fail():
        if fails_in == "wait":
            raise EngineError("the wait failed")
        on.model.program.submit = lambda *_: 1 / 0

    at_step(on, 5, fail)
    request = on.request([1], 9)
    on.run(request)
    assert request.sink.error and request.sink.tokens == wanted[: 4 if fails_in == "wait" else 5]
    on.model.program.submit = submit
    assert on.ask([1], 9).sink.tokens == wanted


@pytest.mark.parametrize("fails", [False, True])
def test_closing_finishes_the_step_in_flight_and_caches_it_unless_it_fails(rig, fails):
    on = rig(speculation="off")
    request = on.request([1], 50)

    def begin_to_close(batch):
        if batch.rows[0].position == 5:
            on.engine._is_closing = True  # as `close` does, too late to hold this step back

    on.before_step = begin_to_close
    if fails:
        at_step(on, 6, lambda: 1 / 0)
    on.run(request)
    on.engine.stopped.result(120)
    cached = on.kv_cache.match(request.sequence.tokens.tobytes()).cached_len
    outcome = type(request.sink.error), len(request.sink.tokens), cached
    assert outcome == ((ZeroDivisionError, 5, 0) if fails else (RequestError, 6, 6))


def test_a_sink_can_stop_its_request_and_what_it_computed_stays_right(rig):
    wanted = rig(**PLAIN).ask(tiny.PROMPT, 12).sink.tokens
    on = rig(speculation="off")
    request = on.request(tiny.PROMPT, 100)
    write = request.sink.write
    request.sink.write = lambda output: write(output) and len(request.sink.tokens) < 5
    on.engine.submit([request])
    wait_until(lambda: request.is_over and not request.sequence.pages)
    assert request.sink.tokens == wanted[:5]
    assert on.ask(tiny.PROMPT, 12).sink.tokens == wanted


def test_requests_that_are_being_prepared_count_against_the_queue(rig):
    on = rig()
    reservation = on.engine.reserve(MAX_REQUESTS)
    assert on.engine.stats.waiting == MAX_REQUESTS
    with pytest.raises(RequestError, match="queued already"):
        on.engine.submit([on.request([1], 1)])
    request = on.request([1], 1)
    on.engine.submit([request], reservation)
    assert request.sink.done.wait(120) and on.engine.stats.waiting == 0


def test_steps_and_engine_tasks_share_the_time_equally(monkeypatch):
    clock = SimpleNamespace(now=0.0)
    monkeypatch.setattr(tasks, "time", SimpleNamespace(perf_counter=lambda: clock.now))

    def slices():
        while True:
            clock.now += 0.25
            yield

    for step_seconds in (0.01, 3.0):
        queue = tasks.EngineTasks(threading.Event())
        clock.now = 0.0
        with ThreadPoolExecutor() as threads:
            threads.submit(queue.run, slices())
            wait_until(queue.__bool__)
            for _ in range(round(30 / step_seconds)):
                if queue.earn(step_seconds):
                    queue.work()
            queue.close()
        assert clock.now == pytest.approx(30, abs=0.3)


def test_a_full_queue_is_busy_and_closing_tells_the_rest(rig):
    on = rig()
    requests = [on.request([1], 4000) for _ in range(MAX_REQUESTS)]
    on.engine.submit(requests)
    with pytest.raises(RequestError) as caught:
        on.engine.submit([on.request([1], 1)])
    assert caught.value.status == 503
    on.close()
    assert "stopping" in str(requests[-1].sink.error)


def test_idle_threads_go_to_sleep(rig):
    on = rig()
    on.run(on.request([1], 5))

    def is_idle():
        before = time.process_time()
        time.sleep(0.1)
        return time.process_time() - before < 0.01

    assert wait_until(is_idle)


def test_a_large_request_is_not_overtaken_for_ever(rig):
    on = rig(limits={"pages": 7, "outputs": 2}, **PLAIN)
    short = [on.request([i], 5 + i % 7) for i in range(100)]
    large = on.request((tiny.PROMPT * 2)[:390], 1)
    on.run(short[0], large, *short[1:])
    assert on.log.index(large.sink) < on.log.index(short[30].sink)


def test_a_fault_while_drafting_harms_no_request(rig):
    on = rig()
    requests = on.request([1], 9), on.request([2], 9)
    requests[0].controller.forced_tokens = lambda: 1 / 0
    assert [len(tokens) for _, tokens in on.run(*requests)] == [9, 9]
