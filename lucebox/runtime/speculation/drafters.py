"""The drafters with weights. Each runs its draft model's passes, and adds to requests' trees."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from itertools import count

from lucebox.engine import MAX_DRAFTS, NONE, Chain, Program, Row, Sampling, Sequence
from lucebox.engine.batch import Rows, SampledTokens
from lucebox.engine.drafts import DraftTree
from lucebox.models.drafters import DFlash, DFlash2, DraftModel, Mtp, SmallModel
from lucebox.runtime.request import Request
from lucebox.settings import Settings

BRANCH_RANKS = 8  # DDTree may branch to this many of a position's likeliest tokens
MAX_LAG = 8  # tokens that a small model may catch up on within a drafting pass

DraftTrees = dict[Request, DraftTree]


class Drafter(ABC):
    tokens_per_pass = 1  # along the likeliest path
    runs_once = False  # it drafts all that it will for a step with one wait for its device

    def __init__(self, program: Program) -> None:
        self._program = program
        self._rows = Rows(max(MAX_DRAFTS, program.limits.outputs))

    def most_passes(self, request_count: int) -> int:
        """Returns how many passes it can run with one wait."""
        return 1

    @abstractmethod
    def grow(self, trees: DraftTrees, passes: int) -> Iterator[None]:
        """Runs this many passes for each item that is taken, and adds their drafts to the trees."""

    def sync(self, request: Request) -> None:  # noqa: B027 (only a small model can lag)
        """Brings the draft model's KV cache as far as the target's."""

    def _sampling_for(self, request: Request) -> Sampling:
        """With the target's random numbers, a similar model more often samples the same token."""
        return replace(
            request.sequence.sampling,
            repetition_penalty=1.0,
            presence_penalty=0.0,
            frequency_penalty=0.0,
            logit_bias={},
            logprobs=0,
        )

    def _view(self, request: Request) -> Sequence:
        """Returns a sequence with the request's pages and state slot, but the drafter's sampler."""
        view = request.draft_sequence
        if view is None:
            view = request.draft_sequence = Sequence((), self._sampling_for(request))
            view.pages = request.sequence.pages
            view.images = request.sequence.images
        view.slot = request.sequence.slot
        return view


def _add_chains(trees: DraftTrees, sampled: SampledTokens, passes: int) -> None:
    """Each pass has sampled one token for each tree."""
    for index, tree in enumerate(trees.values()):
        tree.add_chain(sampled, range(index, passes * len(trees), len(trees)))


def _append_chain(
    rows: list[Row], sequence: int, start: int, tokens: list[int], drafts: list[int]
) -> None:
    """Appends plain rows for `tokens` from the position `start`, and then draft rows."""
    for index, token in enumerate(tokens + drafts):
        parent = len(rows) - 1 if index else NONE
        rows.append(Row(token, start + index, sequence, parent, draft=index >= len(tokens)))


class SmallModelDrafter(Drafter):
    """Its drafts are rows that are never committed, so its KV cache holds only real tokens."""

    def __init__(self, program: Program, model: SmallModel, chunk: int) -> None:
        super().__init__(program)
        self._pass_index = model.draft_pass
        self._last_token = model.network.config.vocab_size - 1
        self._chunk = chunk

    def sync(self, request: Request) -> None:
        while request.draft_computed_len < request.computed_len:
            start = request.draft_computed_len
            end = min(request.computed_len, start + self._chunk)
            rows: list[Row] = []
            _append_chain(rows, 0, start, self._tokens(request, start, end), [])
            self._program.step(rows, [self._view(request)], self._pass_index)
            request.draft_computed_len = end

    def grow(self, trees: DraftTrees, passes: int) -> Iterator[None]:
        rows_each = MAX_DRAFTS // len(trees)
        for request in trees:
            if request.computed_len - request.draft_computed_len > min(MAX_LAG, rows_each - 1):
                self.sync(request)

        views = [self._view(request) for request in trees]
        chains: list[list[int]] = [[] for _ in trees]
        for _ in range(rows_each):
            rows: list[Row] = []
            for index, request in enumerate(trees):
                start = request.draft_computed_len
                end = request.computed_len + 1
                _append_chain(rows, index, start, self._tokens(request, start, end), chains[index])
                rows[-1] = rows[-1]._replace(output=True)
                request.draft_computed_len = end
            pending = self._program.submit(rows, views, self._pass_index)
            _add_chains(trees, pending.wait_in_place(), passes=1)
            for chain, tree in zip(chains, trees.values(), strict=True):
                chain.append(tree.tip_token)
            yield

    def _tokens(self, request: Request, start: int, end: int) -> list[int]:
        """The target may have tokens that it lacks: an image's, or a vocabulary's padding."""
        last = self._last_token
        return [
            token if 0 <= token < last else last for token in request.sequence.tokens[start:end]
        ]


class MtpDrafter(Drafter):
    """A GPU drafts a whole chain with one wait, so its length is chosen beforehand.

    A CPU loses nothing by a wait for each token, and so can stop where the head grows unsure.
    """

    def __init__(self, program: Program, model: Mtp) -> None:
        super().__init__(program)
        self.runs_once = program.runs_ahead(model.first_pass)
        self._model = model

    def most_passes(self, request_count: int) -> int:
        return self._program.limits.outputs // request_count if self.runs_once else 1

    def grow(self, trees: DraftTrees, passes: int) -> Iterator[None]:
        model = self._model
        views = [self._view(request) for request in trees]
        chain = Chain(passes - 1, model.next_pass, model.stride)
        for depth in count(step=passes):
            self._rows.clear()
            for index, (request, tree) in enumerate(trees.items()):
                position = model.row_position(request.computed_len, depth)
                self._rows.add_output(tree.tip_token, position, index)
            pass_index = model.next_pass if depth else model.first_pass
            pending = self._program.submit(self._rows, views, pass_index, None, chain)
            _add_chains(trees, pending.wait_in_place(), passes)
            yield


class DFlashDrafter(Drafter):
    """Drafts a whole block of positions in one pass, from mask tokens."""

    runs_once = True

    def __init__(self, program: Program, model: DFlash, branches: bool) -> None:
        super().__init__(program)
        self.tokens_per_pass = model.config.block_size - 1
        self._model = model
        self._branches = branches

    def grow(self, trees: DraftTrees, passes: int) -> Iterator[None]:
        config = self._model.config
        pairs = list(trees.items())
        group_size = MAX_DRAFTS // config.block_size
        for start in range(0, len(pairs), group_size):
            self._rows.clear()
            views = []
            group = []
            for index, (request, tree) in enumerate(pairs[start : start + group_size]):
                root = request.sequence.tokens[-1]
                masks = self.tokens_per_pass
                self._rows.add_block(root, config.mask_token_id, masks, request.computed_len, index)
                views.append(self._view(request))
                group.append(tree)
            self._add_blocks(group, views)
        yield

    def _sampling_for(self, request: Request) -> Sampling:
        return Sampling(logprobs=BRANCH_RANKS)

    def _add_blocks(self, trees: list[DraftTree], views: list[Sequence]) -> None:
        size = self.tokens_per_pass
        sampled = self._program.submit(self._rows, views, self._model.draft_pass).wait_in_place()
        for index, tree in enumerate(trees):
            tree.add_block(sampled, range(index * size, (index + 1) * size), self._branches)


class DFlash2Drafter(DFlashDrafter):
    _model: DFlash2

    def _add_blocks(self, trees: list[DraftTree], views: list[Sequence]) -> None:
        size = self.tokens_per_pass
        k = self._model.config.selector_top_k
        vectors = self._program.forward(self._rows, views, self._model.draft_pass)
        for index, tree in enumerate(trees):
            tree.add_linked_block(vectors[index * size : (index + 1) * size], k, self._branches)


def drafter_for(model: DraftModel | None, program: Program, settings: Settings) -> Drafter | None:
    match model:
        case SmallModel():
            return SmallModelDrafter(program, model, settings.chunk)
        case Mtp():
            return MtpDrafter(program, model)
        case DFlash2():
            return DFlash2Drafter(program, model, settings.ddtree)
        case DFlash():
            return DFlashDrafter(program, model, settings.ddtree)
    return None
