"""Runs the compression scorer, which measures how much a query attends to each chunk of a text."""

import hashlib
import math
import threading
from array import array
from collections.abc import Callable, Generator
from itertools import chain, pairwise

import numpy as np
from cachetools import LRUCache
from numpy.typing import NDArray

from lucebox.checkpoint.quantize import quantized
from lucebox.checkpoint.tokenizer import TOKENIZER_BYTES_PER_TOKEN
from lucebox.engine import (
    NONE,
    Device,
    Limits,
    Program,
    Row,
    Sampling,
    Sequence,
    Tensor,
    Weights,
    pages_for,
    program_memory,
    weights_memory,
)
from lucebox.errors import EngineError
from lucebox.models.scorer import ScorerGraph
from lucebox.runtime.tasks import EngineTasks

STEP_ROWS = 256  # Other requests wait for one step of the scorer at a time, so steps are short.
MAX_QUERY_TOKENS = 96  # A longer query is cut to its last tokens.
QUERY_CONTEXT_DIVISOR = 4  # A query also takes at most a quarter of the scorer's context.
CACHE_BYTES = 8 << 20
ENTRY_OVERHEAD_BYTES = 512  # Python's objects for one cached scoring take less than this.

Scores = NDArray[np.float32]
IsCancelled = Callable[[], bool]


def scorer_bytes(model_graph: ScorerGraph, device: Device) -> int:
    """Returns the most memory that a scorer takes, whatever the prompt. No tensor is read."""
    tensors = _tensors_of(model_graph)
    limits = _limits_of(model_graph)
    program_bytes = program_memory(device, model_graph.graph, tensors, limits).total(limits)
    tokenizer_bytes = TOKENIZER_BYTES_PER_TOKEN * model_graph.vocab_size
    return weights_memory(device, tensors) + program_bytes + tokenizer_bytes


class Scorer:
    """Owns the scorer's weights and program, which are closed with their device."""

    def __init__(self, model_graph: ScorerGraph, device: Device) -> None:
        self.model_graph = model_graph
        self.memory_bytes = scorer_bytes(model_graph, device)
        self.tokenizer = model_graph.checkpoint.load_tokenizer()
        weights = Weights(device, _tensors_of(model_graph))
        self.program = Program(model_graph.graph, [weights], _limits_of(model_graph))
        self._bos = self.tokenizer.encode("", add_bos=True)
        self._separator = self.tokenizer.encode_plain("\n\n")
        self._cache: LRUCache[bytes, Scores] = LRUCache(CACHE_BYTES, getsizeof=_entry_bytes)
        self._cache_lock = threading.Lock()

    def score(
        self,
        chunks: list[list[int]],
        query: list[int],
        tasks: EngineTasks,
        is_cancelled: IsCancelled,
    ) -> Scores:
        """Returns a score for each chunk. The engine's thread computes, so must not call this."""
        query = query[-min(MAX_QUERY_TOKENS, self.model_graph.context // QUERY_CONTEXT_DIVISOR) :]
        key = _cache_key(chunks, query)
        with self._cache_lock:
            scores = self._cache.get(key)
        if scores is None:
            scores = self._compute_scores(chunks, query, tasks, is_cancelled)
            if _entry_bytes(scores) <= self._cache.maxsize:
                with self._cache_lock:
                    self._cache[key] = scores
        return scores

    def salience_task(
        self, window: list[int], query: list[int]
    ) -> Generator[None, None, NDArray[np.float32]]:
        """Returns an engine task, whose result is the attention [query token][window token]."""
        tokens = self._bos + window + self._separator + query
        query_start = len(tokens) - len(query)
        sequence = Sequence(tokens, Sampling())
        sequence.pages.extend(range(pages_for(len(tokens))))
        outputs = []  # The query's rows may fall in two steps.
        for start in range(0, len(tokens), STEP_ROWS):
            rows = []
            for index, token in enumerate(tokens[start : start + STEP_ROWS]):
                position = start + index
                parent = index - 1 if index else NONE
                rows.append(Row(token, position, parent=parent, output=position >= query_start))
            outputs.append(self.program.forward(rows, [sequence]))
            yield
        window_start = len(self._bos)
        return np.concatenate(outputs)[:, window_start : window_start + len(window)]

    def _compute_scores(
        self,
        chunks: list[list[int]],
        query: list[int],
        tasks: EngineTasks,
        is_cancelled: IsCancelled,
    ) -> Scores:
        tokens = list(chain.from_iterable(chunks))
        chunk_of_token = np.arange(len(chunks)).repeat([len(chunk) for chunk in chunks])
        scores = np.zeros(len(chunks), np.float32)
        # Each window is a task of its own, so a short prompt need not wait for all of a long one.
        for window in self._windows(len(tokens), len(query)):
            salience = tasks.run(self.salience_task(tokens[window], query), is_cancelled)
            indices, starts = np.unique(chunk_of_token[window], return_index=True)
            # A fact is a few tokens, which a mean over the chunk would drown.
            peaks = np.maximum.reduceat(salience, starts, axis=1)
            # The square lets one query token that finds its match outweigh many that find none.
            window_scores = np.square(peaks).mean(axis=0)
            scores[indices] = np.maximum(scores[indices], window_scores)
        if not np.isfinite(scores).all():
            raise EngineError("the scorer's output is not finite: its weights may be damaged")
        return scores

    def _windows(self, length: int, query_length: int) -> list[slice]:
        """Splits a text to fit the context. Windows are equal, so that their softmaxes compare."""
        room = self.model_graph.context - len(self._bos) - len(self._separator) - query_length
        count = math.ceil(length / room)
        borders = [length * index // count for index in range(count + 1)]
        return [slice(start, end) for start, end in pairwise(borders)]


def _tensors_of(model_graph: ScorerGraph) -> list[Tensor]:
    """Returns the weights to load. A GGUF file's keep their types, and others are quantised."""
    quant = "q8_0" if model_graph.checkpoint.format == "safetensors" else "none"
    return quantized(model_graph.graph.tensors.values(), quant)


def _limits_of(model_graph: ScorerGraph) -> Limits:
    context = model_graph.context
    return Limits(STEP_ROWS, MAX_QUERY_TOKENS, context, pages_for(context))


def _entry_bytes(scores: Scores) -> int:
    return scores.nbytes + ENTRY_OVERHEAD_BYTES


def _cache_key(chunks: list[list[int]], query: list[int]) -> bytes:
    digest = hashlib.sha256()
    for tokens in (*chunks, query):
        digest.update(array("i", [len(tokens), *tokens]))
    return digest.digest()
