"""The scheduler with no text around it."""

import threading
from dataclasses import replace

from lucebox.engine import Program, Sampling, Sequence
from lucebox.loader.model import load_model
from lucebox.runtime.request import Request, TokenConstraint
from lucebox.runtime.scheduler import Scheduler
from lucebox.settings import load_settings
from support.serving import wait_until

MARK = 257  # the token that opens a turn
PLAIN = {"speculation": "off", "prefix_cache_budget": 0}
SEEDED = Sampling(0.8, seed=1, presence_penalty=0.5, logprobs=3)
GREEDY = Sampling(logprobs=3)


def make_rows_free(scheduler):
    """So that what is drafted does not depend on this host's timing."""
    scheduler.speculator.costs.learn = lambda *_: None
    scheduler.speculator.costs.of = lambda rows: 1


class Recorder:
    def __init__(self, count, log):
        self.count, self.log = count, log
        self.picks, self.scores, self.error = [], [], None
        self.done = threading.Event()

    def steer(self):
        return TokenConstraint()

    def foresee(self):
        return []

    def take_prompt_score(self, pick):
        self.scores.append(pick)

    def take(self, pick):
        self.picks.append(pick)
        self.log.append(self)
        return len(self.picks) < self.count

    def finish(self, work):
        self.done.set()

    def fail(self, error):
        self.error = error
        self.done.set()


class Bench:
    def __init__(self, path, limits=None, **options):
        defaults = {"model": str(path), "quant": "none", "threads": 2, "chunk": 64}
        settings = load_settings(**defaults | options)
        model = load_model(settings)
        if limits:
            old = model.program
            plan = replace(model.plan, limits=replace(old.limits, **limits))
            model = replace(model, plan=plan, program=Program(old.graph, old.weights, plan.limits))
        self.model, self.log, self.rows = model, [], 0
        self.scheduler = Scheduler(model, settings, frozenset([MARK]))
        self.memory, step = self.scheduler.memory, model.program.step

        def counted(rows, sequences, number=0):
            self.rows += len(rows) * (number == 0)
            return step(rows, sequences, number)

        model.program.step = counted

    def job(self, prompt, count, sampling=SEEDED, score_prompt=False):
        return Request(Sequence(prompt, sampling), Recorder(count, self.log), score_prompt)

    def run(self, *jobs):
        self.scheduler.submit(list(jobs))
        assert all(job.listener.done.wait(120) for job in jobs)
        wait_until(lambda: not any(job.sequence.pages for job in jobs))
        return [(job.listener.error or job.listener.scores, job.listener.picks) for job in jobs]

    def ask(self, prompt, count=4, sampling=SEEDED):
        """The job, once it is done."""
        self.run(job := self.job(prompt, count, sampling))
        assert not job.listener.error
        return job

    def close(self):
        """Every page and slot is free, or in the cache once."""
        self.scheduler.close()
        memory, tree = self.memory, self.memory.tree
        assert memory.spare_pages == memory.pages.count
        assert len({node.page for node in tree.nodes}) == len(tree.nodes)
        assert tree.leaves == {node for node in tree.nodes if not node.children}
        if memory.slots:
            assert memory.slots.free + len({s.slot for s in tree.snapshots}) == memory.slots.count
