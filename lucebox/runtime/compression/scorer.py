"""Runs the scorer: how much a query attends to each chunk of a text."""

import hashlib
import threading
from array import array
from collections import OrderedDict
from collections.abc import Callable, Generator
from concurrent.futures import CancelledError
from itertools import chain, pairwise

import numpy as np
from numpy.typing import NDArray

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import (
    NONE,
    Device,
    KvTypes,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Tensor,
    Weights,
)
from lucebox.errors import EngineError
from lucebox.models.scorer import ScorerDesign
from lucebox.runtime.chores import Chores
from lucebox.runtime.footprint import TOKEN_BYTES, pages_for

SLICE_ROWS = 256  # in a step; other requests wait for no longer than that takes
QUERY_TOKENS = 96  # at the most, from the end of the question
MEMO_ENTRIES = 256

Scores = NDArray[np.float32]
IsCancelled = Callable[[], bool]


def scorer_bytes(design: ScorerDesign) -> int:
    """Whatever the length of the prompt."""
    graph, tensors = design.graph, _tensors(design)
    buffers = {index: value for value, index in graph.assign_buffers().items()}.values()
    return (
        sum(tensor.nbytes for tensor in tensors)
        + design.context * sum(cache.token_bytes(KvTypes()) for cache in graph.caches)
        + sum(4 * v.width * (QUERY_TOKENS if v.selected else SLICE_ROWS) for v in buffers)
        + TOKEN_BYTES * tensors[0].rows
    )


def _tensors(design: ScorerDesign) -> list[Tensor]:
    quant = "q8_0" if design.checkpoint.format == "safetensors" else "none"
    return quantized(design.graph.tensors.values(), quant)


class Scorer:
    def __init__(self, design: ScorerDesign, device: Device) -> None:
        self.design = design
        self.tokenizer = design.checkpoint.load_tokenizer()
        self._opening = self.tokenizer.encode("", add_bos=True)
        self._break = self.tokenizer.encode_plain("\n\n")
        limits = Limits(SLICE_ROWS, QUERY_TOKENS, design.context, pages_for(design.context))
        self.program = Program(design.graph, [Weights(device, _tensors(design))], limits)
        self._memo: OrderedDict[bytes, Scores] = OrderedDict()
        self._lock = threading.Lock()

    def score(
        self, chunks: list[list[int]], query: list[int], chores: Chores, is_cancelled: IsCancelled
    ) -> Scores:
        """For any thread but the engine's. What was scored lately is not scored again."""
        query = query[-min(QUERY_TOKENS, self.design.context // 4) :]
        body, sizes = list(chain.from_iterable(chunks)), list(map(len, chunks))
        key = hashlib.sha256(array("i", [*body, NONE, *sizes, NONE, *query])).digest()
        with self._lock:
            if key in self._memo:
                self._memo.move_to_end(key)
                return self._memo[key]

        owners, scores = np.arange(len(chunks)).repeat(sizes), np.zeros(len(chunks), np.float32)
        # A chore for each window, so that a short prompt need not wait for all of a long one.
        for window in self._windows(len(body), len(query)):
            salience = chores.run(self.salience(body[window], query, is_cancelled))
            present, starts = np.unique(owners[window], return_index=True)
            # A fact is a few tokens, which a mean over the chunk would drown. The square lets one
            # word of the query that finds its match outweigh many that find nothing.
            peaks = np.square(np.maximum.reduceat(salience, starts, axis=1)).mean(axis=0)
            scores[present] = np.maximum(scores[present], peaks)
        if not np.isfinite(scores).all():
            raise EngineError("the scorer's output is not finite: its weights may be damaged")

        with self._lock:
            self._memo[key] = scores
            if len(self._memo) > MEMO_ENTRIES:
                self._memo.popitem(last=False)
        return scores

    def salience(
        self, window: list[int], query: list[int], is_cancelled: IsCancelled
    ) -> Generator[None, None, Scores]:
        """A chore, whose result is [token of the query][token of the window]."""
        tokens = self._opening + window + self._break + query
        sequence, first_query = Sequence(tokens, Sampling()), len(tokens) - len(query)
        sequence.pages.extend(range(pages_for(len(tokens))))
        found = []  # the query may straddle two steps
        for start in range(0, len(tokens), SLICE_ROWS):
            if is_cancelled():
                raise CancelledError
            rows = [
                Row(token, start + i, parent=i - 1 if i else NONE, output=start + i >= first_query)
                for i, token in enumerate(tokens[start : start + SLICE_ROWS])
            ]
            found += self.program.trace(rows, [sequence], self.design.graph.ops[-1])
            yield
        return np.concatenate(found)[:, len(self._opening) :][:, : len(window)]

    def _windows(self, length: int, query_length: int) -> list[slice]:
        """Parts that fit the scorer's context. They are equally long, so that the weights of one
        softmax compare with those of another."""
        room = self.design.context - len(self._opening) - len(self._break) - query_length
        count = -(-length // room)
        return [slice(*ends) for ends in pairwise(length * i // count for i in range(count + 1))]
