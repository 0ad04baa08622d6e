"""Decides what is worth drafting and verifying: whatever gives the most tokens a second."""

import logging
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import accumulate
from typing import NamedTuple

from lucebox.engine import MAX_DRAFTS, Program, Weights
from lucebox.errors import EngineError, LuceboxError
from lucebox.models.drafters import PREFIX, DraftModel
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.costs import StepCostModel
from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode
from lucebox.runtime.speculation.drafters import Drafter, DraftTrees, drafter_for
from lucebox.runtime.speculation.ngram import NgramDrafter
from lucebox.settings import Settings

FORCED = "forced"  # the kind of a draft that a controller expects to force
FORCED_PRIOR = 0.9

# Choosing the drafts to verify. Costs are in steps of one row.
ROW_TOLL = 0.02  # an extra cost for each draft, so that in doubt a request decodes plainly
LEAST_SHARED_PROBABILITY = 0.35  # for a draft whose row other requests pay for, and gain nothing

# Running a draft model.
CHAIN_DAMPING = 0.02  # keeps the expected length of a chain finite as acceptance nears 1
PASS_COST_GAIN = 0.25  # of a new measurement, in the moving average
PASS_COST_CAP = 2  # times the average, so that one stall does not put a drafter out of use
PROBE_STEPS = 32  # a drafter that has not been worth its time for this long is tried again

# Resting the n-gram drafter, on a model so small that even looking costs something.
FUTILE_TIME_SHARE = 0.004  # of decoding, at the most, goes to looking in vain
MAX_REST_STEPS = 8

# Widening --fa-window for a request that attends to its whole prompt.
WINDOW_MARGIN = 256  # positions beyond the prompt
MAX_WIDENING = 2  # verifying under a window this many times the configured one no longer pays

log = logging.getLogger(__name__)


class _Candidate(NamedTuple):
    node: DraftNode
    request: Request


class _Choice(NamedTuple):
    tokens_per_cost: float
    draft_count: int


class Speculator:
    """No fault here fails a request, since drafts are optional. A failing drafter is dropped."""

    def __init__(
        self,
        program: Program,
        kv_cache: KVCacheManager,
        settings: Settings,
        vocab_size: int,
        draft_model: DraftModel | None = None,
        lazy_weights: Weights | None = None,
    ) -> None:
        """`lazy_weights` are the draft model's, if they are to be loaded only while in use."""
        self.costs = StepCostModel()
        self.rates = AcceptanceRates()
        self.ngram = NgramDrafter(self.rates)
        self.drafter = drafter_for(draft_model, program, self.rates, settings)
        self._kv_cache = kv_cache
        self._limits = program.limits
        self._vocab_size = vocab_size
        self._lazy_weights = lazy_weights
        # Some drafters' keys and values are computed in the target's pass, which needs weights.
        target_tensors = program.graph.subgraph([0]).tensors
        self._target_reads_weights = any(name.startswith(PREFIX) for name in target_tensors)
        self._budget = settings.ddtree_budget
        self._window = settings.fa_window
        self._pass_cost = 0.0  # of the draft model
        self._steps_unused = 0  # since the draft model last ran
        self._steps_to_rest = 0

    def load_weights(self) -> None:
        try:
            if self._lazy_weights and self.drafter:
                self._lazy_weights.load()
        except Exception as error:
            self._drop_drafter(error)
        if self._lazy_weights and not self.drafter and self._target_reads_weights:
            with suppress(EngineError):  # the step then fails, and the next one tries again
                self._lazy_weights.load_zeros()

    def unload_weights(self) -> None:
        if self._lazy_weights and self._lazy_weights.is_loaded:
            self._lazy_weights.unload()

    def sync_drafter(self, request: Request) -> None:
        try:
            if self.drafter:
                self.drafter.sync(request)
        except Exception as error:
            self._drop_drafter(error)

    def draft(self, requests: list[Request], may_draft: Callable[[Request], bool]) -> None:
        """Gives the requests of a step, which must be decoding, draft trees to verify."""
        if self._steps_to_rest:
            self._steps_to_rest -= 1
            return
        began = time.perf_counter()
        roots: DraftTrees = {}
        for request in filter(may_draft, requests):
            try:
                if root := self._draft_without_weights(request):
                    roots[request] = root
            except Exception:
                log.exception("drafting failed, so a request decodes plainly in this step")
        try:
            if self.drafter:
                self._draft_with_model(self.drafter, roots, len(requests))
        except Exception as error:
            self._drop_drafter(error)

        candidates = self._candidates(roots, len(requests))
        probabilities = [candidate.node.probability for candidate in candidates]
        count = self._best_choice(probabilities, len(requests), spent=0).draft_count
        for request, root in roots.items():
            request.draft_tree = root
        for node, request in candidates[:count]:
            request.drafts_to_verify.append(node)
            request.sequence.window = self._window_for(request)

        if not count and not self.drafter and self.costs.unit_seconds:
            wasted = (time.perf_counter() - began) / self.costs.unit_seconds
            self._steps_to_rest = min(MAX_REST_STEPS, int(wasted / FUTILE_TIME_SHARE))

    def learn(self, root: DraftNode, tokens: list[int]) -> None:
        """Updates the acceptance rates from the tokens that really followed a tree's root."""
        node = root
        for token in tokens:
            for child in node.children.values():
                for kind in child.kinds:
                    self.rates.learn(kind, child.token == token)
            if token not in node.children:
                return
            node = node.children[token]

    def reserve_depth(self, request: Request, wanted: int) -> int:
        """Gives a request pages for up to `wanted` drafts in a row, and returns for how many."""
        length = len(request.sequence.tokens)
        depth = min(wanted, self._limits.context - length)
        return depth if self._kv_cache.extend(request.sequence, length + depth) else 0

    def _drop_drafter(self, error: Exception) -> None:
        log.warning(
            "the draft model is left out from now on, which costs only speed: %s",
            error,
            exc_info=not isinstance(error, LuceboxError),
        )
        self.drafter = None

    def _window_for(self, request: Request) -> int:
        """Returns the positions that a verifying step may attend to, or 0 for all."""
        if self._window and request.attends_whole_prompt:
            return max(self._window, request.sequence.prompt_length + WINDOW_MARGIN)
        return self._window

    def _draft_without_weights(self, request: Request) -> DraftNode | None:
        if self._window_for(request) > MAX_WIDENING * self._window:
            return None
        depth = self.reserve_depth(request, self._budget)
        if not depth:
            return None
        root = DraftNode(request.sequence.tokens[-1])
        tip = root
        for token in request.controller.forced_tokens()[:depth]:
            tip = tip.add_child(token, self.rates.of(FORCED, FORCED_PRIOR), FORCED)
        self.ngram.draft(root, request.sequence.tokens, depth)
        return root

    def _draft_with_model(self, drafter: Drafter, roots: DraftTrees, plain_rows: int) -> None:
        """Runs the draft model for as long as one more pass is expected to pay."""
        depth = max(self._budget, drafter.tokens_per_pass)
        with_room = {r: root for r, root in roots.items() if self.reserve_depth(r, depth) == depth}
        if not with_room or self._ngram_suffices(drafter, with_room):
            return

        passes = drafter.grow(with_room)
        tips = list(with_room.values())
        spent = 0.0
        while tips and tips[0].depth < self._budget:
            if not self._pass_would_pay(drafter, tips, roots, plain_rows, spent):
                if tips[0].depth:
                    return
                self._steps_unused += 1
                if self._steps_unused < PROBE_STEPS:
                    return
            began = time.perf_counter()
            tips = next(passes, [])
            if tips:
                self._learn_pass_cost(time.perf_counter() - began)
                spent += self._pass_cost
                self._steps_unused = 0

    def _ngram_suffices(self, drafter: Drafter, roots: DraftTrees) -> bool:
        """Returns whether the trees promise more tokens than an endless drafted chain would."""
        promised = sum(node.probability for root in roots.values() for node in root.descendants())
        acceptance = drafter.top_choice_acceptance
        chain_length = acceptance / (1 + CHAIN_DAMPING - acceptance)  # a geometric series
        return promised > len(roots) * chain_length

    def _pass_would_pay(
        self,
        drafter: Drafter,
        tips: list[DraftNode],
        roots: DraftTrees,
        plain_rows: int,
        spent: float,
    ) -> bool:
        present = [candidate.node.probability for candidate in self._candidates(roots, plain_rows)]
        acceptance = drafter.top_choice_acceptance
        expected = [
            tip.probability * acceptance**depth
            for tip in tips
            for depth in range(1, drafter.tokens_per_pass + 1)
        ]
        merged = sorted(present + expected, reverse=True)
        with_pass = self._best_choice(merged, plain_rows, spent + self._pass_cost)
        without = self._best_choice(present, plain_rows, spent)
        return with_pass.tokens_per_cost > without.tokens_per_cost

    def _learn_pass_cost(self, seconds: float) -> None:
        if not self.costs.unit_seconds:
            return
        cost = seconds / self.costs.unit_seconds
        if self._pass_cost:
            cost = min(cost, PASS_COST_CAP * self._pass_cost)
        self._pass_cost += PASS_COST_GAIN * (cost - self._pass_cost)

    def _candidates(self, roots: DraftTrees, plain_rows: int) -> list[_Candidate]:
        """Lists the drafts that could be verified. Likeliest first puts parents before children."""
        least = LEAST_SHARED_PROBABILITY if plain_rows > 1 else 0
        candidates = []
        for request, root in roots.items():
            nodes = sorted(root.descendants(), key=lambda node: -node.probability)[: self._budget]
            # A draft model's vocabulary may be padded further than the target's.
            if all(node.token < self._vocab_size for node in nodes):
                candidates += [_Candidate(n, request) for n in nodes if n.probability >= least]
        candidates.sort(key=lambda candidate: -candidate.node.probability)
        return candidates[: min(MAX_DRAFTS, self._limits.outputs - plain_rows)]

    def _best_choice(self, probabilities: list[float], plain_rows: int, spent: float) -> _Choice:
        """Finds how many of the likeliest drafts give the most tokens for their cost."""
        best = _Choice(0.0, 0)
        for count, tokens in enumerate(accumulate(probabilities, initial=float(plain_rows))):
            rate = tokens / (self.costs.of(plain_rows + count) + ROW_TOLL * count + spent)
            if rate > best.tokens_per_cost:
                best = _Choice(rate, count)
        return best
