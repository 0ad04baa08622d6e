import time

import pytest

from lucebox.errors import RequestError
from lucebox.runtime.request import TokenConstraint
from lucebox.runtime.scheduler import MAX_JOBS
from support import tiny
from support.scheduling import PLAIN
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
def test_results_do_not_depend_on_company_chunks_seats_or_preemption(bench, options):
    def jobs(on):
        return [on.job(tiny.PROMPT[: 5 + 30 * i], 130, score_prompt=i % 3 == 0) for i in range(10)]

    alone, together = bench(**PLAIN), bench(**options)
    wanted = [alone.run(job)[0] for job in jobs(alone)]
    assert [len(scores) for scores, _ in wanted[:4]] == [4, 0, 0, 94]
    assert together.run(*jobs(together)) == wanted


def test_a_short_request_passes_a_long_prefill_and_a_long_reply(bench):
    on = bench(chunk=16, **PLAIN)
    talker, reader, short = on.job([1], 2000), on.job(tiny.PROMPT * 10, 1), on.job([1, 2, 3], 5)
    on.run(talker, reader, short)
    finished = sorted({talker, reader, short}, key=lambda job: -on.log[::-1].index(job.listener))
    assert finished == [short, reader, talker]
    assert on.log.index(short.listener) <= 2


def test_cancelling_frees_only_that_job(bench):
    on = bench()
    wanted = on.run(on.job([4, 5], 300))
    doomed = on.job([1], 4000)
    on.scheduler.submit([doomed])
    survivor = on.job([4, 5], 300)
    survivor.listener.steer = lambda: setattr(doomed, "cancelled", True) or TokenConstraint()
    assert on.run(survivor) == wanted
    assert not doomed.sequence.pages and not doomed.listener.done.is_set()


@pytest.mark.parametrize("method", ["steer", "take"])
def test_a_failing_listener_ends_only_its_own_job(bench, method):
    on = bench()
    broken, sound = on.job([1], 9), on.job([2], 9)
    setattr(broken.listener, method, lambda *_: 1 / 0)
    on.run(broken, sound)
    assert isinstance(broken.listener.error, ZeroDivisionError)
    assert len(sound.listener.picks) == 9


def test_a_full_queue_is_busy_and_closing_tells_the_rest(bench):
    on = bench()
    jobs = [on.job([1], 4000) for _ in range(MAX_JOBS)]
    on.scheduler.submit(jobs)
    with pytest.raises(RequestError) as caught:
        on.scheduler.submit([on.job([1], 1)])
    assert caught.value.status == 503
    on.scheduler.close()
    assert "stopping" in str(jobs[-1].listener.error)


def test_idle_threads_go_to_sleep(bench):
    on = bench()
    on.run(on.job([1], 5))

    def is_idle():
        before = time.process_time()
        time.sleep(0.1)
        return time.process_time() - before < 0.01

    assert wait_until(is_idle)


def test_a_large_request_is_not_overtaken_for_ever(bench):
    on = bench(limits={"pages": 7, "outputs": 2}, **PLAIN)
    short = [on.job([i], 5 + i % 7) for i in range(100)]
    large = on.job((tiny.PROMPT * 2)[:390], 1)
    on.run(short[0], large, *short[1:])
    assert on.log.index(large.listener) < on.log.index(short[30].listener)


def test_a_fault_while_drafting_harms_no_job(bench):
    on = bench()
    jobs = on.job([1], 9), on.job([2], 9)
    jobs[0].listener.foresee = lambda: 1 / 0
    assert [len(picks) for _, picks in on.run(*jobs)] == [9, 9]
