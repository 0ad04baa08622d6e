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
from lucebox.checkpoint.tokenizer import TOKENIZER_BYTES_PER_TOKEN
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
    pages_for,
)
from lucebox.errors import EngineError
from lucebox.models.scorer import ScorerGraph
from lucebox.runtime.tasks import EngineTasks

SLICE_ROWS = 256  # in a step; other requests wait for no longer than that takes
QUERY_TOKENS = 96  # at the most, from the end of the question
MEMO_ENTRIES = 256

Scores = NDArray[np.float32]
IsCancelled = Callable[[], bool]


def scorer_bytes(model_graph: ScorerGraph) -> int:
    """Whatever the length of the prompt."""
    graph, tensors = model_graph.graph, _tensors(model_graph)
    buffers = {index: value for value, index in graph.assign_buffers().items()}.values()
    return (
        sum(tensor.nbytes for tensor in tensors)
        + model_graph.context * sum(cache.token_bytes(KvTypes()) for cache in graph.caches)
        + sum(4 * v.width * (QUERY_TOKENS if v.selected else SLICE_ROWS) for v in buffers)
        + TOKENIZER_BYTES_PER_TOKEN * tensors[0].rows
    )


def _tensors(model_graph: ScorerGraph) -> list[Tensor]:
    quant = "q8_0" if model_graph.checkpoint.format == "safetensors" else "none"
    return quantized(model_graph.graph.tensors.values(), quant)


class Scorer:
    def __init__(self, model_graph: ScorerGraph, device: Device) -> None:
        self.model_graph = model_graph
        self.tokenizer = model_graph.checkpoint.load_tokenizer()
        self._opening = self.tokenizer.encode("", add_bos=True)
        self._break = self.tokenizer.encode_plain("\n\n")
        limits = Limits(
            SLICE_ROWS, QUERY_TOKENS, model_graph.context, pages_for(model_graph.context)
        )
        self.program = Program(model_graph.graph, [Weights(device, _tensors(model_graph))], limits)
        self._memo: OrderedDict[bytes, Scores] = OrderedDict()
        self._lock = threading.Lock()

    def score(
        self,
        chunks: list[list[int]],
        query: list[int],
        tasks: EngineTasks,
        is_cancelled: IsCancelled,
    ) -> Scores:
        """For any thread but the engine's. What was scored lately is not scored again."""
        query = query[-min(QUERY_TOKENS, self.model_graph.context // 4) :]
        body, sizes = list(chain.from_iterable(chunks)), list(map(len, chunks))
        key = hashlib.sha256(array("i", [*body, NONE, *sizes, NONE, *query])).digest()
        with self._lock:
            if key in self._memo:
                self._memo.move_to_end(key)
                return self._memo[key]

        owners, scores = np.arange(len(chunks)).repeat(sizes), np.zeros(len(chunks), np.float32)
        # A chore for each window, so that a short prompt need not wait for all of a long one.
        for window in self._windows(len(body), len(query)):
            salience = tasks.run(self.salience(body[window], query, is_cancelled))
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
            found += self.program.trace(rows, [sequence], self.model_graph.graph.ops[-1])
            yield
        return np.concatenate(found)[:, len(self._opening) :][:, : len(window)]

    def _windows(self, length: int, query_length: int) -> list[slice]:
        """Parts that fit the scorer's context. They are equally long, so that the weights of one
        softmax compare with those of another."""
        room = self.model_graph.context - len(self._opening) - len(self._break) - query_length
        count = -(-length // room)
        return [slice(*ends) for ends in pairwise(length * i // count for i in range(count + 1))]
