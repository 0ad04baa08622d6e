"""Decides what is worth guessing and verifying: whatever gives the most tokens a second."""

import time
from itertools import accumulate

from lucebox.engine import MAX_DRAFTS, NONE
from lucebox.loader.model import Model
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.costs import StepCostModel
from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode
from lucebox.runtime.speculation.drafters import Drafter, Trees, drafter_for
from lucebox.runtime.speculation.ngram import NgramDrafter
from lucebox.settings import Settings

PROBE_EVERY = 32  # steps in which a drafter was not worth its time
LEAST_IN_COMPANY = 0.35  # a guess's chance, where others pay for its row and gain nothing
FUTILE_SHARE = 0.004  # of the time, at the most, goes to looking for guesses in vain
LONGEST_REST = 8  # steps
ROW_TOLL = 0.02  # of a step, for each verified guess: in doubt, decode plainly


def may_speculate(override: int, window: int) -> bool:
    """A compressed prompt overrides the window, so that no kept token is hidden. Verifying under
    a far wider window than the configured one is slower than plain decoding."""
    return override <= 2 * (window or 2048)


class Speculator:
    def __init__(self, model: Model, memory: KVCacheManager, settings: Settings) -> None:
        self.costs = StepCostModel()
        self.odds = AcceptanceRates()
        self.lookup = NgramDrafter(self.odds)
        self.drafter = drafter_for(model.draft_model, model.program, self.odds, settings)
        self._memory = memory
        self._limits = model.plan.limits
        self._vocabulary = model.config.vocab_size
        self._budget = settings.ddtree_budget
        self._window = settings.fa_window
        self._pass_cost = 0.0  # of the drafter, in steps of one row
        self._unused_steps = 0
        self._rest = 0  # steps

    def draft(self, jobs: list[Request]) -> None:
        """Gives each job, which must be decoding, its guesses and the ones to verify."""
        if self._rest:
            self._rest -= 1
            return
        began, roots = time.perf_counter(), Trees()
        for job in jobs:
            if may_speculate(job.uncut_window, self._window) and (depth := self._depth(job)):
                root = roots[job] = tip = DraftNode(job.sequence.tokens[-1])
                for token in job.listener.foresee()[:depth]:
                    tip = tip.follow(token, self.odds.of("foreseen", 0.9), "foreseen")
                self.lookup.guess(root, job.sequence.tokens, depth)
        if self.drafter:
            needed = max(self._budget, self.drafter.reach)
            if roomy := {job: roots[job] for job in roots if self._depth(job, needed) == needed}:
                self._consult(self.drafter, roomy, roots, len(jobs))

        ranked = self._ranked(roots, len(jobs))
        _, count = self._best([guess.chance for guess, _ in ranked], len(jobs), 0)
        if not count and not self.drafter and self.costs.unit:
            share = (time.perf_counter() - began) / self.costs.unit
            self._rest = min(LONGEST_REST, int(share / FUTILE_SHARE))
        for job, root in roots.items():
            job.guesses = root
            job.to_verify = [guess for guess, owner in ranked[:count] if owner is job]
            if job.to_verify and self._window:
                job.sequence.window = max(self._window, job.uncut_window)

    def learn(self, root: DraftNode, tokens: list[int]) -> None:
        """From the tokens that really followed the root."""
        guess = root
        for token in tokens:
            for child in guess.children.values():
                for kind in child.kinds:
                    self.odds.learn(kind, child.token == token)
            guess = guess.children.get(token) or DraftNode(NONE)

    def _depth(self, job: Request, wanted: int = 0) -> int:
        """How far there is room to guess."""
        length = len(job.sequence.tokens)
        depth = min(wanted or self._budget, self._limits.context - length)
        return depth if self._memory.cover(job.sequence, length + depth) else 0

    def _consult(self, drafter: Drafter, own: Trees, roots: Trees, plain: int) -> None:
        """Runs the drafter for as long as one more pass is expected to pay."""
        odds, spent, tips = drafter.usual_odds, 0.0, list(own.values())
        looked_up = sum(guess.chance for root in tips for guess in root.descendants())
        if looked_up > len(own) * odds / (1.02 - odds):
            return
        passes = drafter.grow(own)
        while tips[0].depth < self._budget:
            chances = [guess.chance for guess, _ in self._ranked(roots, plain)]
            hopes = [tip.chance * odds ** (n + 1) for tip in tips for n in range(drafter.reach)]
            hoped = self._best(
                sorted(chances + hopes, reverse=True), plain, spent + self._pass_cost
            )
            if hoped[0] <= self._best(chances, plain, spent)[0]:
                self._unused_steps += not spent
                if spent or self._unused_steps < PROBE_EVERY:
                    return
            began = time.perf_counter()
            if not (tips := next(passes, [])):
                return
            cost = (time.perf_counter() - began) / (self.costs.unit or float("inf"))
            self._pass_cost += (min(cost, 2 * self._pass_cost or cost) - self._pass_cost) / 4
            spent, self._unused_steps = spent + (self._pass_cost or 1e-9), 0

    def _ranked(self, roots: Trees, plain: int) -> list[tuple[DraftNode, Request]]:
        """Likeliest first, which puts parents before their children."""
        ranked = []
        for job, root in roots.items():
            own = sorted(root.descendants(), key=lambda guess: -guess.chance)[: self._budget]
            if all(guess.token < self._vocabulary for guess in own):
                ranked += [(g, job) for g in own if plain == 1 or g.chance >= LEAST_IN_COMPANY]
        room = min(MAX_DRAFTS, self._limits.outputs - plain)
        return sorted(ranked, key=lambda pair: -pair[0].chance)[:room]

    def _best(self, chances: list[float], plain: int, spent: float) -> tuple[float, int]:
        """The highest expected rate, and how many of the guesses give it."""
        rate, fewer = max(
            (tokens / (self.costs.of(plain + n) + ROW_TOLL * n + spent), -n)
            for n, tokens in enumerate(accumulate(chances, initial=plain))
        )
        return rate, -fewer
