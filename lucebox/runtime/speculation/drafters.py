"""The drafters with weights. Each runs its draft model's passes, and adds to requests' trees."""

import math
from abc import ABC, abstractmethod
from collections.abc import Hashable, Iterator
from dataclasses import replace
from itertools import count

import numpy as np

from lucebox.engine import MAX_DRAFTS, NONE, Program, Row, SampledToken, Sampling, Sequence
from lucebox.models.drafters import DFlash, DFlash2, DraftModel, Mtp, SmallModel
from lucebox.runtime.request import Request
from lucebox.runtime.speculation.ddtree import Block, DDTree, IndependentBlock, LinkedBlock
from lucebox.runtime.speculation.draft_tree import AcceptanceRates, DraftNode
from lucebox.settings import Settings

TOP_CHOICE = "top choice"  # the kind of every draft that is a draft model's likeliest token
TOP_CHOICE_PRIOR = 0.7
CONFIDENCE_BUCKETS = 10  # acceptance is also learned by the draft model's own confidence
BRANCH_RANKS = 8  # DDTree may branch to this many of a position's likeliest tokens
MAX_LAG = 8  # tokens that a small model may catch up on within a drafting pass

DraftTrees = dict[Request, DraftNode]


class Drafter(ABC):
    tokens_per_pass = 1  # along the likeliest path

    def __init__(self, program: Program, rates: AcceptanceRates) -> None:
        self._program = program
        self._rates = rates

    @property
    def top_choice_acceptance(self) -> float:
        return self._rates.of(TOP_CHOICE, TOP_CHOICE_PRIOR)

    @abstractmethod
    def grow(self, roots: DraftTrees) -> Iterator[list[DraftNode]]:
        """Runs one pass for each item that is taken, and yields the tips of the likeliest paths."""

    def sync(self, request: Request) -> None:  # noqa: B027 (only a small model can lag)
        """Brings the draft model's KV cache as far as the target's."""

    def _add_draft(
        self, parent: DraftNode, token: int, logprob: float, is_top: bool = True
    ) -> DraftNode:
        confidence = math.exp(logprob)
        # The root makes the buckets finer where confidence is low.
        kind = ("drafted", is_top, round(CONFIDENCE_BUCKETS * math.sqrt(confidence)))
        kinds: list[Hashable] = [kind]
        if is_top:
            self._rates.of(TOP_CHOICE, TOP_CHOICE_PRIOR)  # a kind must be known before it learns
            kinds.append(TOP_CHOICE)
        return parent.add_child(token, self._rates.of(kind, confidence), *kinds)

    def _extend(self, tips: list[DraftNode], outputs: list[SampledToken]) -> list[DraftNode]:
        return [
            self._add_draft(tip, sampled.token, sampled.logprob)
            for tip, sampled in zip(tips, outputs, strict=True)
        ]

    def _run(self, rows: list[Row], views: list[Sequence], pass_index: int) -> list[SampledToken]:
        """Where the logits are not finite, the draft is token 0 with no confidence."""
        outputs = self._program.step(rows, views, pass_index)
        return [SampledToken(0, -math.inf) if s.token == NONE else s for s in outputs]


def _view(request: Request, sampling: Sampling) -> Sequence:
    """Returns a sequence with the request's pages and state slot, but another sampler."""
    view = Sequence((), sampling)
    view.pages = request.sequence.pages
    view.slot = request.sequence.slot
    return view


def _view_like_target(request: Request) -> Sequence:
    """With the target's random numbers, a similar model more often samples the same token."""
    sampling = replace(
        request.sequence.sampling,
        repetition_penalty=1.0,
        presence_penalty=0.0,
        frequency_penalty=0.0,
        logit_bias={},
        logprobs=0,
    )
    return _view(request, sampling)


def _append_chain(
    rows: list[Row], sequence: int, start: int, tokens: list[int], drafts: list[int]
) -> None:
    """Appends plain rows for `tokens` from the position `start`, and then draft rows."""
    for index, token in enumerate(tokens + drafts):
        parent = len(rows) - 1 if index else NONE
        rows.append(Row(token, start + index, sequence, parent, draft=index >= len(tokens)))


class SmallModelDrafter(Drafter):
    """Its drafts are rows that are never committed, so its KV cache holds only real tokens."""

    def __init__(
        self, program: Program, rates: AcceptanceRates, model: SmallModel, chunk: int
    ) -> None:
        super().__init__(program, rates)
        self._pass_index = model.draft_pass
        self._last_token = model.network.config.vocab_size - 1
        self._chunk = chunk

    def sync(self, request: Request) -> None:
        while request.draft_computed_len < request.computed_len:
            start = request.draft_computed_len
            end = min(request.computed_len, start + self._chunk)
            rows: list[Row] = []
            _append_chain(rows, 0, start, self._tokens(request, start, end), [])
            self._program.step(rows, [_view(request, Sampling())], self._pass_index)
            request.draft_computed_len = end

    def grow(self, roots: DraftTrees) -> Iterator[list[DraftNode]]:
        rows_each = MAX_DRAFTS // len(roots)
        for request in roots:
            if request.computed_len - request.draft_computed_len > min(MAX_LAG, rows_each - 1):
                self.sync(request)

        views = [_view_like_target(request) for request in roots]
        tips = list(roots.values())
        chains: list[list[int]] = [[] for _ in roots]
        for _ in range(rows_each):
            rows: list[Row] = []
            for index, request in enumerate(roots):
                start = request.draft_computed_len
                end = request.computed_len + 1
                _append_chain(rows, index, start, self._tokens(request, start, end), chains[index])
                rows[-1] = rows[-1]._replace(output=True)
                request.draft_computed_len = end
            tips = self._extend(tips, self._run(rows, views, self._pass_index))
            for chain, tip in zip(chains, tips, strict=True):
                chain.append(tip.token)
            yield tips

    def _tokens(self, request: Request, start: int, end: int) -> list[int]:
        """Vocabularies are padded to different sizes, so the target may have tokens it lacks."""
        return [min(token, self._last_token) for token in request.sequence.tokens[start:end]]


class MtpDrafter(Drafter):
    def __init__(self, program: Program, rates: AcceptanceRates, model: Mtp) -> None:
        super().__init__(program, rates)
        self._model = model

    def grow(self, roots: DraftTrees) -> Iterator[list[DraftNode]]:
        views = [_view_like_target(request) for request in roots]
        tips = list(roots.values())
        for depth in count():
            rows = []
            for index, request in enumerate(roots):
                position = self._model.row_position(request.computed_len, depth)
                rows.append(Row(tips[index].token, position, index, output=True))
            pass_index = self._model.next_pass if depth else self._model.first_pass
            tips = self._extend(tips, self._run(rows, views, pass_index))
            yield tips


class DFlashDrafter(Drafter):
    """Drafts a whole block of positions in one pass, from mask tokens."""

    def __init__(
        self, program: Program, rates: AcceptanceRates, model: DFlash, budget: int, branches: bool
    ) -> None:
        super().__init__(program, rates)
        self.tokens_per_pass = model.config.block_size - 1
        self._model = model
        self._budget = budget
        self._branches = branches

    def grow(self, roots: DraftTrees) -> Iterator[list[DraftNode]]:
        requests = list(roots)
        group_size = MAX_DRAFTS // self._model.config.block_size
        tips = []
        for start in range(0, len(requests), group_size):
            group = requests[start : start + group_size]
            for request, block in zip(group, self._draft_blocks(group), strict=True):
                tree = DDTree(block, self._add_draft)
                tips.append(tree.add_chain(roots[request], self._budget))
                if self._branches:
                    tree.add_branches(self._budget - tips[-1].depth)
        yield tips

    def _draft_blocks(self, requests: list[Request]) -> list[Block]:
        size = self.tokens_per_pass
        views = [_view(request, Sampling(logprobs=BRANCH_RANKS)) for request in requests]
        outputs = self._run(self._block_rows(requests), views, self._model.draft_pass)
        return [
            IndependentBlock(outputs[start : start + size])
            for start in range(0, len(outputs), size)
        ]

    def _block_rows(self, requests: list[Request]) -> list[Row]:
        """Returns each request's root and masks, of which only the masks have outputs."""
        masks = [self._model.config.mask_token_id] * self.tokens_per_pass
        rows: list[Row] = []
        for index, request in enumerate(requests):
            block = [request.sequence.tokens[-1], *masks]
            _append_chain(rows, index, request.computed_len, [], block)
        return [row._replace(output=row.parent != NONE) for row in rows]


class DFlash2Drafter(DFlashDrafter):
    _model: DFlash2

    def _draft_blocks(self, requests: list[Request]) -> list[Block]:
        views = [_view(request, Sampling()) for request in requests]
        vectors = self._program.forward(self._block_rows(requests), views, self._model.draft_pass)
        k = self._model.config.selector_top_k
        return [LinkedBlock(block, k) for block in np.split(vectors, len(requests))]


def drafter_for(
    model: DraftModel | None, program: Program, rates: AcceptanceRates, settings: Settings
) -> Drafter | None:
    match model:
        case SmallModel():
            return SmallModelDrafter(program, rates, model, settings.chunk)
        case Mtp():
            return MtpDrafter(program, rates, model)
        case DFlash2():
            return DFlash2Drafter(program, rates, model, settings.ddtree_budget, settings.ddtree)
        case DFlash():
            return DFlashDrafter(program, rates, model, settings.ddtree_budget, settings.ddtree)
    return None
