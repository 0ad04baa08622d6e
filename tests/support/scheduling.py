"""A model instance that is driven with token ids, with no text around it."""

import random
import threading
from dataclasses import replace

from lucebox.engine import Program, Sampling
from lucebox.loader.instance import ModelInstance
from lucebox.loader.model import load_model
from lucebox.runtime.request import Request, TokenController
from lucebox.settings import load_settings
from support.serving import wait_until

TURN = 257  # the token that opens a turn
PLAIN = {"speculation": "off", "prefix_cache_budget": 0}
SEEDED = Sampling(0.8, seed=1, presence_penalty=0.5, logprobs=3)
GREEDY = Sampling(logprobs=3)


def make_rows_free(instance):
    """Keeps what is drafted from depending on this host's timing."""
    costs = instance.scheduler.speculator.costs
    costs.learn = lambda *_: None
    costs.by_rows[:] = 1


def replace_lookup(on, draft):
    """`draft` takes a tree that has only its root, the sequence's tokens, and a depth."""

    def look_up(tree, request, room):
        tree.plant(request.sequence.tokens, room, looks_up=False)
        draft(tree, request.sequence.tokens, room)

    on.scheduler.speculator.look_up = look_up


def eager(on, ngram=None):
    """Makes a rig or an instance verify every draft, with no lookup but a stand-in."""
    make_rows_free(on)
    replace_lookup(on, ngram or (lambda *_: None))
    return on


def fix_rates(drafting, value):
    """After so many trials, no outcome moves a rate."""
    for rate in drafting.native.rates:
        rate.value = value
        rate.trials = 2**30


def fix_acceptance(instance, rate):
    fix_rates(instance.scheduler.speculator.drafting, rate)


def drafting(on):
    """Makes a rig verify drafts whatever they cost on this host."""
    make_rows_free(on.instance)
    fix_acceptance(on.instance, 0.7)
    return on


def crowd(on, length=24):
    """Runs three clients at once. Their prompts repeat themselves, so lookup has drafts."""
    rng = random.Random(0)
    prompts = [2 * rng.choices(range(256), k=size) for size in (length, 5, 3)]
    samplings = GREEDY, SEEDED, GREEDY
    requests = [on.request(p, 5, s) for p, s in zip(prompts, samplings, strict=True)]
    return on.run(*requests), requests


class Recorder:
    """A sink that keeps all that it gets, and adds itself to `log` for each token."""

    def __init__(self, log):
        self.log = log
        self.tokens = []
        self.scores = []
        self.error = None
        self.done = threading.Event()

    def write(self, output):
        self.scores += output.prompt_scores
        self.tokens += output.tokens
        self.log += [self] * len(output.tokens)
        if output.is_last:
            self.done.set()
        return True

    def fail(self, error):
        self.error = error
        self.done.set()


class Rig:
    def __init__(self, path, limits=None, **options):
        defaults = {"model": str(path), "quant": "none", "threads": 2, "chunk": 64}
        settings = load_settings(**defaults | options)
        model = load_model(settings)
        if limits:
            old = model.program
            plan = replace(model.plan, limits=replace(old.limits, **limits))
            program = Program(old.graph, old.weights, plan.limits, old.split)
            model = replace(model, plan=plan, program=program)
        self.model = model
        self.instance = ModelInstance(model, settings)
        self.engine = self.instance.engine
        self.scheduler = self.instance.scheduler
        self.kv_cache = self.scheduler.kv_cache
        self.log = []
        self.rows = 0  # that the model has computed
        self.before_step = lambda batch: None
        submit = self.scheduler.submit

        def watched(batch):
            if batch.entries:
                self.rows += len(batch.rows)
                self.before_step(batch)
            submit(batch)

        self.scheduler.submit = watched

    def request(self, prompt, count, sampling=SEEDED, **options):
        controller = TokenController(count)
        turn_tokens = frozenset([TURN])
        return Request(
            prompt, sampling, controller, Recorder(self.log), turn_tokens=turn_tokens, **options
        )

    def run(self, *requests):
        """Returns, for each request, its error or its prompt's scores, and its tokens."""
        self.engine.submit(list(requests))
        assert all(request.sink.done.wait(120) for request in requests)
        wait_until(lambda: not any(request.sequence.pages for request in requests))
        return [(r.sink.error or r.sink.scores, r.sink.tokens) for r in requests]

    def ask(self, prompt, count=4, sampling=SEEDED, **options):
        """Returns the request once it has finished."""
        request = self.request(prompt, count, sampling, **options)
        self.run(request)
        assert not request.sink.error
        return request

    def close(self):
        self.instance.close()
        self.kv_cache.check_integrity()
