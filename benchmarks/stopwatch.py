"""Times steps as the daemon takes them, through the scheduler, at any depth of context."""

import random
import statistics
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from itertools import pairwise
from typing import NamedTuple

from lucebox.engine import (
    MAX_DRAFTS,
    NONE,
    PAGE_TOKENS,
    CacheUnit,
    Row,
    SampledToken,
    Sampling,
    Sequence,
)
from lucebox.engine.drafts import ROOT, DraftTree
from lucebox.engine.stage import KernelLaunch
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
from lucebox.runtime.speculation.speculator import Speculator
from lucebox.runtime.tasks import EngineTasks
from lucebox.settings import Settings

WARM_STEPS = 3  # These load the kernels and capture the CUDA graphs, and are not timed.
ACCEPTED = 4  # Each verifying step accepts and commits this many draft tokens.
MAX_CHAIN = 15  # A DFlash block has this many draft tokens. The others branch off that chain.
FLAT_COST = 1e9  # If every step costs this, every draft is verified.
ACCEPTED_TOKEN = 0
REJECTED_TOKEN = 1
GREEDY = Sampling()
ALWAYS_ACCEPTED = Sampling(logit_bias={ACCEPTED_TOKEN: 100})


class Reply(NamedTuple):
    tokens: list[SampledToken]
    prefill_seconds: float
    token_seconds: float  # This is the mean, since steps differ in the experts that they miss.


class _Clock(TokenController):
    """Serves as a request's controller and sink, and records when each token is sampled."""

    def __init__(self, tokens: int, mask: bytes | None) -> None:
        super().__init__(tokens)
        self.times: list[float] = []
        self.sampled: list[SampledToken] = []
        self.stats: Future[RequestStats] = Future()
        self._mask = mask

    def constraint(self) -> TokenConstraint:
        return TokenConstraint(mask=self._mask)

    def accept(self, sampled: SampledToken) -> bool:
        self.times.append(time.perf_counter())
        self.sampled.append(sampled)
        return super().accept(sampled)

    def write(self, output: RequestOutput) -> bool:
        if output.is_last:
            self.stats.set_result(output.stats)
        return True

    def fail(self, error: Exception) -> None:
        self.stats.set_exception(error)


class _FixedTrees(Speculator):
    """Drafts a tree of `rows` rows for each step, whatever that costs."""

    rows = 1

    def __init__(self, model: Model, kv_cache: KVCacheManager, settings: Settings) -> None:
        roomy = settings.model_copy(update={"ddtree_budget": MAX_DRAFTS - 1})
        super().__init__(model.program, kv_cache, roomy, model.config.vocab_size)

    def draft(self, requests: list[Request], may_draft: Callable[[Request], bool]) -> None:
        if self.rows > 1:
            self.costs.by_rows[:] = FLAT_COST
            super().draft(requests, may_draft)

    def learn(self, rows: int, seconds: float) -> None:
        """Learning would bring steps without drafts, which measure what drafts add."""

    def look_up(self, tree: DraftTree, request: Request, room: int) -> None:
        tree.plant(request.sequence.tokens, room, looks_up=False)
        chain = [ROOT]
        chain_length = min(self.rows - 1, MAX_CHAIN, room)
        for depth in range(chain_length):
            token = ACCEPTED_TOKEN if depth < ACCEPTED else REJECTED_TOKEN
            chain.append(tree.add(chain[-1], token, 1))
        for branch in range(self.rows - len(chain)):
            tree.add(chain[branch % chain_length], REJECTED_TOKEN + 1 + branch, 1)


class Stopwatch:
    """Each timing is the median of its runs, in seconds. A depth must be whole pages."""

    def __init__(self, model: Model, settings: Settings, steps: int) -> None:
        self._model = model
        self._chunk = settings.chunk
        self._steps = steps
        # A ModelInstance would build its own speculator, and would close the model with itself.
        self._kv_cache = KVCacheManager(model.program, model.plan.prefix_budget)
        self._trees = _FixedTrees(model, self._kv_cache, settings)
        scheduler = Scheduler(model.program, self._kv_cache, None, self._trees, settings.chunk)
        wakeup = threading.Event()
        self._engine = EngineThread(scheduler, EngineTasks(wakeup), wakeup, model.require_healthy)
        self._rng = random.Random(0)
        self._context = self._random_tokens(model.context)
        self._generate(self._context[: self._chunk], 1)

    @staticmethod
    def context_for(depth: int, chunk: int, steps: int) -> int:
        """Returns the context length that timing at this depth needs."""
        return depth + chunk + (WARM_STEPS + steps) * (ACCEPTED + 1) + PAGE_TOKENS

    def close(self) -> None:
        self._engine.close()

    def prefill(self, depth: int, runs: int) -> float:
        """Times one chunk, from its first step to the first token."""
        all_stats = [self._resume(depth, self._chunk, 1).stats.result() for _ in range(runs)]
        return statistics.median(stats.prefill_seconds for stats in all_stats)

    def decode(self, depth: int, sampling: Sampling = GREEDY, mask: bytes | None = None) -> float:
        clock = self._resume(depth, 1, 1 + WARM_STEPS + self._steps, sampling, mask)
        return _median_gap(clock.times)

    def reply(self, prompt: list[int], count: int, sampling: Sampling) -> Reply:
        """Computes all of a request, with no copied pages, so that its bits can be compared."""
        clock = self._generate(prompt, count, sampling)
        token_seconds = (clock.times[-1] - clock.times[0]) / max(1, count - 1)
        return Reply(clock.sampled, clock.stats.result().prefill_seconds, token_seconds)

    def verify(self, depth: int, rows: int) -> float:
        """Times a step that verifies a tree of this many rows, and commits the accepted ones."""
        steps = WARM_STEPS + self._steps
        tokens_per_step = ACCEPTED + 1
        self._trees.rows = rows
        clock = self._resume(depth, 1, 1 + steps * tokens_per_step, ALWAYS_ACCEPTED)
        self._trees.rows = 1
        stats = clock.stats.result()
        if stats.drafted_tokens != steps * (rows - 1) or stats.accepted_tokens != steps * ACCEPTED:
            raise RuntimeError(f"trees of {rows} rows were not verified as planned: {stats}")
        return _median_gap(clock.times[::tokens_per_step])

    def launches(self, depth: int, rows: int, drafts: bool = False) -> list[KernelLaunch]:
        """Returns the kernel launches of one step on a GPU, each timed by the device."""
        tokens = self._random_tokens(rows)
        batch = []
        for index, token in enumerate(tokens):
            parent = index - 1 if index else NONE
            has_output = drafts or index == rows - 1
            is_draft = drafts and index > 0
            batch.append(Row(token, depth + index, 0, parent, has_output, is_draft))
        launches: list[KernelLaunch] = []

        def profile(sequence: Sequence) -> None:
            self._model.program.step(batch, [sequence])  # This loads the kernels.
            launches.extend(self._model.program.profiled_step(batch, [sequence]))

        self._at_depth(depth, tokens, profile)
        return launches

    def _resume(
        self,
        depth: int,
        new_tokens: int,
        count: int,
        sampling: Sampling = GREEDY,
        mask: bytes | None = None,
    ) -> _Clock:
        """Generates `count` tokens after `depth` cached prompt tokens and `new_tokens` others."""
        self._at_depth(depth, [], lambda _: None)
        prompt = self._context[:depth] + self._random_tokens(new_tokens)
        clock = self._generate(prompt, count, sampling, mask)
        cached = clock.stats.result().cached_tokens
        if cached != depth:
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
        """Calls `use` with a sequence of this depth, which the prefix cache then keeps.

        Computing 128K tokens would take minutes, so its pages repeat those of the first chunk.
        """
        kv_cache = self._kv_cache
        computed_pages = self._chunk // PAGE_TOKENS

        def fill() -> None:
            sequence = Sequence(self._context[:depth] + extra, GREEDY)
            match = kv_cache.match(sequence.tokens[:depth].tobytes())
            if not kv_cache.has_room(sequence, match):
                raise RuntimeError(f"there is no room for a depth of {depth}")
            handle = kv_cache.allocate(sequence, match)
            pages = sequence.pages
            first_empty = max(computed_pages, match.cached_len // PAGE_TOKENS)
            for index in range(first_empty, depth // PAGE_TOKENS):
                source = pages[index % computed_pages]
                self._model.program.copy(CacheUnit.PAGE, pages[index], source)
            use(sequence)
            kv_cache.free(handle, depth, has_state=True)

        self._engine.tasks.call(fill)

    def _random_tokens(self, count: int) -> list[int]:
        return self._rng.choices(range(self._model.config.vocab_size), k=count)


def _median_gap(times: list[float]) -> float:
    return statistics.median(later - earlier for earlier, later in pairwise(times[WARM_STEPS:]))
