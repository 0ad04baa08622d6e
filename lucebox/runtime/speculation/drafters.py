"""Runs the drafters' passes, and adds what they guess to each job's tree."""

import heapq
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from lucebox.engine import MAX_DRAFTS, NONE, Program, Row, SampledToken, Sampling, Sequence
from lucebox.models.drafters import DFlash, DraftModel, Mtp, SmallModel
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode
from lucebox.settings import Settings

RANKS = 8  # that a tree may branch to
Trees = dict[Request, DraftNode]


class Drafter(ABC):
    reach = 1  # tokens along the likeliest path that one pass guesses

    def __init__(self, program: Program, odds: AcceptanceRates, settings: Settings) -> None:
        self._program = program
        self._odds = odds
        self._settings = settings

    @property
    def usual_odds(self) -> float:
        """Of its first choice."""
        return self._odds.of("first choice", 0.7)

    @abstractmethod
    def grow(self, roots: Trees) -> Iterator[list[DraftNode]]:
        """Makes a pass each time that it is asked, and yields the ends of the likeliest paths."""

    def follow(self, job: Request) -> None:  # noqa: B027 (only some lag behind the target)
        """Brings its memory of the job as far as the target's."""

    def _guess(
        self, parent: DraftNode, token: int, logprob: float, is_first: bool = True
    ) -> DraftNode:
        confidence = math.exp(logprob)
        kind = "drafted", is_first, round(10 * confidence**0.5)
        kinds = (kind, "first choice") if is_first and self.usual_odds else (kind,)
        return parent.follow(token, self._odds.of(kind, confidence), *kinds)

    def _step(self, rows: list[Row], views: list[Sequence], number: int) -> list[SampledToken]:
        """A drafter that fails guesses token 0, with no confidence."""
        picks = self._program.step(rows, views, number)
        return [SampledToken(0, -math.inf) if pick.token == NONE else pick for pick in picks]


def _view(job: Request, sampling: Sampling) -> Sequence:
    """The job's pages and slot, under another sampler."""
    view = Sequence((), sampling)
    view.pages, view.slot = job.sequence.pages, job.sequence.slot
    return view


def _like_the_target(job: Request) -> Sequence:
    """With the same random numbers, a similar model more often samples the same token."""
    penalties = {"repetition_penalty": 1.0, "presence_penalty": 0.0, "frequency_penalty": 0.0}
    return _view(job, replace(job.sequence.sampling, logit_bias={}, logprobs=0, **penalties))  # type: ignore[arg-type]


def _chain(rows: list[Row], tokens: list[int], start: int, sequence: int, drafts: int) -> None:
    """Appends rows, of which the last `drafts` are drafts."""
    for index, token in enumerate(tokens):
        parent = len(rows) - 1 if index else NONE
        rows.append(
            Row(token, start + index, sequence, parent, draft=index >= len(tokens) - drafts)
        )


class ModelDrafter(Drafter):
    """Its guesses are draft rows that are never committed, so its memory holds only true tokens."""

    MOST_BEHIND = 8

    def __init__(
        self, program: Program, odds: AcceptanceRates, settings: Settings, draft_model: SmallModel
    ) -> None:
        super().__init__(program, odds, settings)
        self._number = draft_model.number
        self._last_token = draft_model.network.config.vocab_size - 1

    def follow(self, job: Request) -> None:
        while job.drafted < job.computed:
            end, rows = min(job.computed, job.drafted + self._settings.chunk), list[Row]()
            _chain(rows, self._known(job, end), job.drafted, 0, 0)
            self._program.step(rows, [_view(job, Sampling())], self._number)
            job.drafted = end

    def grow(self, roots: Trees) -> Iterator[list[DraftNode]]:
        for job in roots:
            if job.computed - job.drafted > min(self.MOST_BEHIND, MAX_DRAFTS // len(roots) - 1):
                self.follow(job)
        views, tips = list(map(_like_the_target, roots)), list(roots.values())
        guessed: list[list[int]] = [[] for _ in roots]
        for _ in range(MAX_DRAFTS // len(roots)):
            rows: list[Row] = []
            for index, (job, own) in enumerate(zip(roots, guessed, strict=True)):
                tokens = self._known(job, job.computed + 1) + own
                _chain(rows, tokens, job.drafted, index, len(own))
                rows[-1], job.drafted = rows[-1]._replace(output=True), job.computed + 1
            for index, pick in enumerate(self._step(rows, views, self._number)):
                tips[index] = self._guess(tips[index], pick.token, pick.logprob)
                guessed[index].append(pick.token)
            yield tips

    def _known(self, job: Request, end: int) -> list[int]:
        """Vocabularies are padded to different sizes."""
        return [min(token, self._last_token) for token in job.sequence.tokens[job.drafted : end]]


class MtpDrafter(Drafter):
    """It writes ahead in the job's own pages, where the target's pass then writes the truth."""

    def __init__(
        self, program: Program, odds: AcceptanceRates, settings: Settings, draft_model: Mtp
    ) -> None:
        super().__init__(program, odds, settings)
        self._rider = draft_model

    def grow(self, roots: Trees) -> Iterator[list[DraftNode]]:
        views, tips = list(map(_like_the_target, roots)), list(roots.values())
        for depth in count():
            rows = [
                Row(tip.token, job.computed + depth, index, output=True)
                for index, (job, tip) in enumerate(zip(roots, tips, strict=True))
            ]
            picks = self._step(rows, views, self._rider.later if depth else self._rider.first)
            tips = [self._guess(t, p.token, p.logprob) for t, p in zip(tips, picks, strict=True)]
            yield tips


class BlockDrafter(Drafter):
    def __init__(
        self, program: Program, odds: AcceptanceRates, settings: Settings, draft_model: DFlash
    ) -> None:
        super().__init__(program, odds, settings)
        self._rider = draft_model
        self.reach = draft_model.config.block_size - 1

    def grow(self, roots: Trees) -> Iterator[list[DraftNode]]:
        jobs, size, tips = list(roots), MAX_DRAFTS // (self.reach + 1), []
        for group in (jobs[start : start + size] for start in range(0, len(jobs), size)):
            rows: list[Row] = []
            for index, job in enumerate(group):
                block = [roots[job].token, *[self._rider.config.mask_token_id] * self.reach]
                _chain(rows, block, job.computed, index, len(block))
            rows = [row._replace(output=row.parent != NONE) for row in rows]
            views = [_view(job, Sampling(logprobs=RANKS)) for job in group]
            picks = self._step(rows, views, self._rider.number)
            for index, job in enumerate(group):
                tips.append(self._plant(roots[job], picks[index * self.reach :][: self.reach]))
        yield tips

    def _plant(self, root: DraftNode, picks: list[SampledToken]) -> DraftNode:
        """DDTree: the chain of first choices, and then the likeliest paths that leave it."""
        heap: list[tuple[float, int, float, DraftNode, int]] = []
        order = count()

        def offer(parent: DraftNode, weight: float, rank: int) -> None:
            if parent.depth < len(picks) and rank < len(top := picks[parent.depth].top):
                heapq.heappush(heap, (-weight - top[rank][1], next(order), weight, parent, rank))

        tip, weight = root, 0.0
        for pick in picks[: self._settings.ddtree_budget]:
            offer(tip, weight, 1)
            tip, weight = self._guess(tip, pick.token, pick.logprob), weight + pick.logprob
        for _ in range((self._settings.ddtree_budget - tip.depth) * self._settings.ddtree):
            if heap:
                negated, _, weight, parent, rank = heapq.heappop(heap)
                child = self._guess(parent, *picks[parent.depth].top[rank], is_first=not rank)
                offer(parent, weight, rank + 1)
                offer(child, -negated, 0)
        return tip


def drafter_for(
    draft_model: DraftModel | None, program: Program, odds: AcceptanceRates, settings: Settings
) -> Drafter | None:
    match draft_model:
        case SmallModel():
            return ModelDrafter(program, odds, settings, draft_model)
        case Mtp():
            return MtpDrafter(program, odds, settings, draft_model)
        case DFlash():
            return BlockDrafter(program, odds, settings, draft_model)
    return None
