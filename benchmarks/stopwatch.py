"""Times steps as the daemon takes them, through the scheduler, at any depth of context."""

import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import replace
from itertools import pairwise

from lucebox.engine import NONE, PAGE_TOKENS, CacheUnit, Row, SampledToken, Sampling, Sequence
from lucebox.engine.program import Launch
from lucebox.loader.model import Model
from lucebox.runtime.cache.manager import KVCacheManager
from lucebox.runtime.engine_thread import EngineThread
from lucebox.runtime.request import (
    Request,
    RequestOutput,
    RequestStats,
    TokenConstraint,
    TokenController,
)
from lucebox.runtime.scheduler import Scheduler
from lucebox.runtime.speculation.draft_tree import DraftNode
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.settings import Settings

WARM_STEPS = 3  # that load kernels and capture graphs
ACCEPTED = 4  # drafts in each verifying step, which are then committed
LONGEST_CHAIN = 15  # of drafts, as DFlash drafts it; the others branch off it
RIGHT, WRONG = 0, 1  # tokens; a bias makes the model always sample the first
GREEDY = Sampling()


class _Clock(TokenController):
    """A request's controller and sink, which notes when each token comes."""

    def __init__(self, tokens: int, mask: bytes | None) -> None:
        super().__init__(tokens)
        self.times: list[float] = []
        self.stats: Future[RequestStats] = Future()
        self._mask = mask

    def constraint(self) -> TokenConstraint:
        return TokenConstraint(mask=self._mask)

    def accept(self, sampled: SampledToken) -> bool:
        self.times.append(time.perf_counter())
        return super().accept(sampled)

    def write(self, output: RequestOutput) -> bool:
        if output.is_last:
            self.stats.set_result(output.stats)
        return True

    def fail(self, error: Exception) -> None:
        self.stats.set_exception(error)


class _FixedTrees(Speculator):
    """Has a tree of `rows` verified in each step, whatever that costs."""

    rows = 1

    def draft(self, requests: list[Request]) -> None:
        if self.rows == 1:
            return
        for request in requests:
            chain = [DraftNode(request.sequence.tokens[-1])]
            for depth in range(self.reserve_depth(request, min(self.rows - 1, LONGEST_CHAIN))):
                chain.append(chain[-1].add_child(RIGHT if depth < ACCEPTED else WRONG, 1))
            for branch in range(self.rows - len(chain)):
                chain[branch % (len(chain) - 1)].add_child(WRONG + 1 + branch, 1)
            request.draft_tree = chain[0]
            request.drafts_to_verify = list(chain[0].descendants())


class Stopwatch:
    """Each figure is the median of its runs, in seconds. Depths are whole pages."""

    def __init__(self, model: Model, settings: Settings, steps: int) -> None:
        self._model = model
        self._chunk = settings.chunk
        self._steps = steps
        # This is no ModelInstance, because the model outlives it.
        self._kv_cache = KVCacheManager(model.program, model.plan.prefix_budget)
        self._trees = _FixedTrees(model.program, self._kv_cache, settings, model.config.vocab_size)
        scheduler = Scheduler(model.program, self._kv_cache, None, self._trees, settings.chunk)
        self._engine = EngineThread(scheduler, threading.Event(), model.require_healthy)
        self._rng = random.Random(0)
        self._context = self._random_tokens(model.context)
        self._generate(self._context[: self._chunk], 1)

    @staticmethod
    def context_for(depth: int, chunk: int, steps: int) -> int:
        """The context that timing at this depth needs."""
        return depth + chunk + (WARM_STEPS + steps) * (ACCEPTED + 1) + PAGE_TOKENS

    def close(self) -> None:
        self._engine.close()

    def prefill(self, depth: int, runs: int) -> float:
        """Of one chunk, from its first step to the first token."""
        runs_stats = [self._resume(depth, self._chunk, 1).stats.result() for _ in range(runs)]
        return statistics.median(stats.prefill_seconds for stats in runs_stats)

    def decode(self, depth: int, sampling: Sampling = GREEDY, mask: bytes | None = None) -> float:
        clock = self._resume(depth, 1, 1 + WARM_STEPS + self._steps, sampling, mask)
        return _median_gap(clock.times)

    def verify(self, depth: int, rows: int) -> float:
        """Of a step that verifies a tree of this many rows, and commits the right drafts."""
        steps = WARM_STEPS + self._steps
        gain = ACCEPTED + 1
        self._trees.rows = rows
        clock = self._resume(depth, 1, 1 + steps * gain, replace(GREEDY, logit_bias={RIGHT: 100}))
        self._trees.rows = 1
        stats = clock.stats.result()
        if (stats.drafted_tokens, stats.accepted_tokens) != (steps * (rows - 1), steps * ACCEPTED):
            raise RuntimeError(f"trees of {rows} rows were not verified as planned: {stats}")
        return _median_gap(clock.times[::gain])

    def launches(self, depth: int, rows: int, drafts: bool = False) -> list[Launch]:
        """Of one step on a GPU, each timed by the device."""
        tokens = self._random_tokens(rows)
        step = [
            Row(
                token, depth + i, 0, i - 1 if i else NONE, drafts or i == rows - 1, drafts and i > 0
            )
            for i, token in enumerate(tokens)
        ]
        found: list[Launch] = []

        def profile(sequence: Sequence) -> None:
            self._model.program.step(step, [sequence])  # which loads the kernels
            found.extend(self._model.program.profiled_step(step, [sequence]))

        self._at_depth(depth, tokens, profile)
        return found

    def _resume(
        self,
        depth: int,
        new_tokens: int,
        count: int,
        sampling: Sampling = GREEDY,
        mask: bytes | None = None,
    ) -> _Clock:
        self._at_depth(depth, [], lambda _: None)
        prompt = self._context[:depth] + self._random_tokens(new_tokens)
        clock = self._generate(prompt, count, sampling, mask)
        if (cached := clock.stats.result().cached_tokens) != depth:
            raise RuntimeError(f"a prompt resumed at {cached}, and not at {depth}")
        return clock

    def _generate(
        self, prompt: list[int], count: int, sampling: Sampling = GREEDY, mask: bytes | None = None
    ) -> _Clock:
        clock = _Clock(count, mask)
        self._engine.submit([Request(prompt, sampling, clock, clock)])
        clock.stats.result()
        return clock

    def _at_depth(self, depth: int, extra: list[int], use: Callable[[Sequence], None]) -> None:
        """Lends `use` a sequence of this depth, which the prefix cache then keeps.

        Computing 128K tokens would take minutes, so its pages repeat those of the first chunk.
        """
        kv_cache = self._kv_cache
        computed = self._chunk // PAGE_TOKENS

        def fill() -> None:
            sequence = Sequence(self._context[:depth] + extra, GREEDY)
            match = kv_cache.match(sequence.tokens[:depth].tobytes())
            if not kv_cache.has_room(sequence, match):
                raise RuntimeError(f"there is no room for a depth of {depth}")
            handle = kv_cache.allocate(sequence, match)
            pages = sequence.pages
            for index in range(
                max(computed, match.cached_len // PAGE_TOKENS), depth // PAGE_TOKENS
            ):
                self._model.program.copy(CacheUnit.PAGE, pages[index], pages[index % computed])
            use(sequence)
            kv_cache.free(handle, depth, has_state=True)

        self._engine.tasks.call(fill)

    def _random_tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._model.config.vocab_size), k=count)


def _median_gap(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(times[WARM_STEPS:]))
