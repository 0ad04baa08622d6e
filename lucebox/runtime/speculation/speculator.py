"""Runs the drafters for each step, as far as they are expected to pay for their time."""

import logging
import time
from collections.abc import Callable

from lucebox.engine import Program, Weights
from lucebox.engine.drafts import FORCED, ROOT, Drafting, DraftPass, DraftTree
from lucebox.errors import LuceboxError
from lucebox.models.drafters import DraftModel
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.costs import StepCostModel
from lucebox.runtime.speculation.drafters import Drafter, DraftTrees, drafter_for
from lucebox.settings import Settings

HISTORY_TOKENS = 200_000  # of earlier replies, that lookup searches
FORCED_PRIOR = 0.9

# Running a draft model.
PASS_COST_GAIN = 0.25  # of a new measurement, in the moving average
PASS_COST_CAP = 2  # times the average, so that one stall does not put a drafter out of use
PROBE_STEPS = 32  # a drafter that has not been worth its time for this long is tried again

# Resting lookup, on a model so small that even looking costs something.
FUTILE_TIME_SHARE = 0.004  # of decoding, at the most, goes to looking in vain
MAX_REST_STEPS = 8

# Widening --fa-window for a request that attends to its whole prompt.
WINDOW_MARGIN = 256  # positions beyond the prompt
MAX_WIDENING = 2  # verifying under a window this many times the configured one no longer pays

log = logging.getLogger(__name__)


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
        self.costs = StepCostModel(program.limits.outputs)
        budget = settings.ddtree_budget
        self.drafting = Drafting(self.costs.by_rows, budget, vocab_size, HISTORY_TOKENS)
        self.drafter = drafter_for(draft_model, program, settings)
        self._kv_cache = kv_cache
        self._limits = program.limits
        self._lazy_weights = lazy_weights
        self._budget = budget
        tokens_per_pass = self.drafter.tokens_per_pass if self.drafter else 0
        self._depth = max(budget, tokens_per_pass)  # the positions that drafting may use
        self._pass = DraftPass(self.drafting, tokens_per_pass, self._depth)
        self._window = settings.fa_window
        self._steps_unused = 0  # since the draft model last ran
        self._steps_to_rest = 0
        self._futile_seconds = 0.0  # that lookup has last taken to find nothing

    def load_weights(self) -> None:
        if not self._lazy_weights or not self.drafter:
            return
        try:
            self._lazy_weights.load()
        except Exception as error:
            self._drop_drafter(error)
            self._lazy_weights.unload()  # A part of them may have been read.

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
        if self.costs.takes_probe():
            return
        began = time.perf_counter()
        trees: DraftTrees = {}
        for request in requests:
            try:
                if may_draft(request) and (tree := self._draft_without_weights(request)):
                    trees[request] = tree
            except Exception:
                log.exception("drafting failed, so a request decodes plainly in this step")
        try:
            if self.drafter:
                self._draft_with_model(self.drafter, trees, len(requests))
        except Exception as error:
            self._drop_drafter(error)

        if self.drafting.choose(trees.values(), len(requests)):
            for request, tree in trees.items():
                if tree.chosen_count:
                    request.has_drafts = True
                    request.sequence.window = self._window_for(request)
        elif not self.drafter:
            self._futile_seconds = time.perf_counter() - began

    def learn(self, rows: int, seconds: float) -> None:
        """Takes note of a decoding step's time, and rests lookup if it was not worth its own."""
        self.costs.learn(rows, seconds)
        if self._futile_seconds and self.costs.unit_seconds:
            wasted = self._futile_seconds / self.costs.unit_seconds
            self._steps_to_rest = min(MAX_REST_STEPS, int(wasted / FUTILE_TIME_SHARE))
        self._futile_seconds = 0.0

    def remember(self, request: Request) -> None:
        """Adds the reply of a request that is over to the history that lookup searches."""
        sequence = request.sequence
        try:
            self.drafting.add_reply(sequence.tokens[sequence.prompt_length :])
        except Exception:
            log.exception("a reply is left out of the history that drafts are looked up in")

    def look_up(self, tree: DraftTree, request: Request, room: int) -> None:
        """Starts the request's tree for this step, with what followed its last tokens before."""
        tree.plant(request.sequence.tokens, room)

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

    def _draft_without_weights(self, request: Request) -> DraftTree | None:
        if self._window and self._window_for(request) > MAX_WIDENING * self._window:
            return None
        length = len(request.sequence.tokens)
        room = min(self._depth, self._limits.context - length)
        if not room or not self._kv_cache.extend(request.sequence, length + room):
            return None
        tree = request.draft_tree = request.draft_tree or DraftTree(self.drafting)
        self.look_up(tree, request, room)
        if forced := request.controller.forced_tokens():
            tip = ROOT
            for token in forced[: min(room, self._budget)]:
                tip = tree.add(tip, token, FORCED_PRIOR, FORCED)
        return tree

    def _draft_with_model(self, drafter: Drafter, trees: DraftTrees, plain_rows: int) -> None:
        """Runs the draft model for as long as it is expected to pay."""
        with_room = {request: tree for request, tree in trees.items() if tree.room == self._depth}
        if not with_room:
            return
        all_trees = list(trees.values())
        passes = self._pass.weigh(all_trees, plain_rows, 0, drafter.most_passes(len(with_room)))
        if self._pass.is_needless:
            return
        if not passes:
            self._steps_unused += 1
            if self._steps_unused < PROBE_STEPS:
                return
            passes = 1
        self._steps_unused = 0

        spent = 0.0
        began = time.perf_counter()
        for _ in drafter.grow(with_room, passes):
            self._learn_pass_cost((time.perf_counter() - began) / passes)
            spent += self._pass.cost
            if drafter.runs_once or not self._pass.weigh(all_trees, plain_rows, spent, 1):
                return
            began = time.perf_counter()

    def _learn_pass_cost(self, seconds: float) -> None:
        if not self.costs.unit_seconds:
            return
        cost = seconds / self.costs.unit_seconds
        if self._pass.cost:
            cost = min(cost, PASS_COST_CAP * self._pass.cost)
        self._pass.cost += PASS_COST_GAIN * (cost - self._pass.cost)
