import threading
import time
from dataclasses import replace

import pytest

from lucebox.engine import Program, Sampling, Sequence
from lucebox.errors import RequestError
from lucebox.runtime.job import Job, Steering
from lucebox.runtime.scheduler import MAX_JOBS, Scheduler
from support import tiny
from support.serving import wait_until
from support.stepping import load


class Recorder:
    def __init__(self, count, log):
        self.count, self.log = count, log
        self.picks, self.scores, self.error = [], [], None
        self.done = threading.Event()

    def steer(self):
        return Steering()

    def take_prompt_score(self, pick):
        self.scores.append(pick)

    def take(self, pick):
        self.picks.append(pick)
        self.log.append(self)
        return len(self.picks) < self.count

    def finish(self, timings):
        self.done.set()

    def fail(self, error):
        self.error = error
        self.done.set()


class Bench:
    def __init__(self, model, chunk=64, **limits):
        program = model.program
        self.scheduler = Scheduler(
            Program(program.graph, program.weights, replace(program.limits, **limits)), chunk
        )
        self.log = []

    def job(self, prompt, count, score_prompt=False):
        sampling = Sampling(0.8, seed=len(prompt), presence_penalty=0.5, logprobs=3)
        return Job(Sequence(prompt, sampling), Recorder(count, self.log), score_prompt)

    def run(self, *jobs):
        self.scheduler.submit(list(jobs))
        assert all(job.listener.done.wait(60) for job in jobs)
        return [(job.listener.scores, job.listener.picks) for job in jobs]


@pytest.fixture
def bench(tiny_model):
    model, made = load(tiny_model), []
    yield lambda **options: made.append(Bench(model, **options)) or made[-1]
    for each in made:
        each.scheduler.close()
        assert each.scheduler.pages.free == each.scheduler.pages.count


@pytest.mark.parametrize(
    "options", [{"chunk": 1}, {"chunk": 37}, {"chunk": 512}, {"pages": 7}, {"outputs": 3}], ids=str
)
def test_results_do_not_depend_on_company_chunks_seats_or_preemption(bench, options):
    def jobs(on):
        return [on.job(tiny.PROMPT[: 5 + 30 * i], 130, score_prompt=i % 3 == 0) for i in range(10)]

    alone, together = bench(), bench(**options)
    wanted = [alone.run(job)[0] for job in jobs(alone)]
    assert [len(scores) for scores, _ in wanted[:4]] == [4, 0, 0, 94]
    assert together.run(*jobs(together)) == wanted


def test_a_short_request_passes_a_long_prefill_and_a_long_reply(bench):
    on = bench(chunk=16)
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
    survivor.listener.steer = lambda: setattr(doomed, "cancelled", True) or Steering()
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
