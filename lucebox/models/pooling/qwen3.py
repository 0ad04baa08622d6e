"""Qwen3-Embedding and Qwen3-Reranker, which read the last token of Qwen3's own network."""

import re
from dataclasses import replace
from typing import Literal

import numpy as np
from pydantic import BaseModel, NonNegativeInt

from lucebox.checkpoint import Checkpoint, Layout
from lucebox.checkpoint.sentence_files import SentenceFiles
from lucebox.engine import Tensor, WeightType
from lucebox.models.pooling.base import (
    PoolingGraph,
    RerankPrompt,
    classifier_weight,
    score_activation,
)
from lucebox.models.pooling.head import Dense, Floats, Head, gguf_mode, stated_head
from lucebox.models.qwen import Qwen3

ARCHITECTURE = "qwen3"
# A chat model may well have either word in its name, or lie in a folder of that name.
POOLING_NAME = re.compile(r"qwen.?3[-_. ]*(embedding|reranker)", re.IGNORECASE)
SCORE = "score.weight"
END_TOKEN = "<|endoftext|>"
JUDGE = "Judge whether the Document meets the requirements based on the Query and the Instruct"
PROMPT = RerankPrompt(
    before=(
        f"<|im_start|>system\n{JUDGE} provided. "
        'Note that the answer can only be "yes" or "no".<|im_end|>\n<|im_start|>user\n'
    ),
    question="<Instruct>: {instruction}\n<Query>: {query}\n<Document>: ",
    after="<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n",
    instruction="Given a web search query, retrieve relevant passages that answer the query",
)

LAYOUT = Layout(
    safetensors_renames={r"^(?=embed_tokens\.)": "model."},
    gguf_config_keys={"pooling_type": "pooling_type", "classifier.output_labels": "labels"},
    gguf_global_names={"cls.output": "score"},
)


class _LogitScoreConfig(BaseModel):
    true_token_id: NonNegativeInt
    false_token_id: NonNegativeInt | None = None


class PoolingQwen3(Qwen3):
    def may_be_unused(self, name: str) -> bool:
        return name == SCORE or super().may_be_unused(name)


def task_of(checkpoint: Checkpoint, files: SentenceFiles) -> Literal["embed", "rerank"] | None:
    """Returns None for a model that generates. Only its name tells the original reranker apart."""
    if checkpoint.has(SCORE) or files.module("LogitScore"):
        return "rerank"
    if files.module("Pooling") or gguf_mode(checkpoint):
        return "embed"
    if match := POOLING_NAME.search(checkpoint.name):
        return "embed" if match[1].lower() == "embedding" else "rerank"
    return None


def build(checkpoint: Checkpoint, files: SentenceFiles) -> PoolingGraph:
    network = PoolingQwen3(checkpoint)
    size = network.config.hidden_size
    network.graph.output(network.backbone())
    network.refuse_unused_tensors()
    embedder = PoolingGraph(
        checkpoint=checkpoint,
        graph=network.graph,
        head=Head(size, ("lasttoken",), normalizes=True),
        settings=files.settings,
        layers=network.config.num_hidden_layers,
        vocab_size=network.config.vocab_size,
        max_positions=network.config.max_position_embeddings,
        # Early GGUF files do not ask for the token that the model pools.
        end_token=END_TOKEN if checkpoint.format == "gguf" else None,
    )
    if task_of(checkpoint, files) == "embed":
        return replace(embedder, head=stated_head(checkpoint, files, size) or embedder.head)
    return replace(
        embedder,
        head=Head(size, ("lasttoken",), (Dense(_score_weight(network, files)),)),
        score_activation=score_activation(checkpoint, files),
        rerank_prompt=PROMPT,
    )


def _score_weight(network: PoolingQwen3, files: SentenceFiles) -> Tensor:
    """Returns the row that gives the log-odds of "yes" against "no"."""
    checkpoint = network.checkpoint
    config = network.config
    tokenizer = checkpoint.load_tokenizer()
    for name, template in tokenizer.templates.items():
        if (name == "rerank" or '"query"' in template) and JUDGE not in template:
            raise checkpoint.error("a reranker with a prompt other than Qwen's is not supported")

    if checkpoint.config.get("labels") == ["yes", "no"]:
        return _row_difference(checkpoint.tensor(SCORE, 2, config.hidden_size), 0, 1)
    if checkpoint.has(SCORE):
        return classifier_weight(checkpoint, SCORE, config.hidden_size)
    if module := files.module("LogitScore"):
        answers = module.config(_LogitScoreConfig)
    else:
        yes, no = tokenizer.encode_plain("yes"), tokenizer.encode_plain("no")
        if len(yes) != 1 or len(no) != 1:
            raise checkpoint.error('a reranker needs one token for "yes" and one for "no"')
        answers = _LogitScoreConfig(true_token_id=yes[0], false_token_id=no[0])
    if max(answers.true_token_id, answers.false_token_id or 0) >= config.vocab_size:
        raise checkpoint.error('the tokens for "yes" and "no" are not in the vocabulary')
    lm_head = network.weight(network.lm_head_prefix(), config.vocab_size, config.hidden_size)
    return _row_difference(lm_head, answers.true_token_id, answers.false_token_id)


def _row_difference(matrix: Tensor, yes: int, no: int | None) -> Tensor:
    floats = matrix.converted(WeightType.F32)

    def row(index: int | None) -> Floats:
        if index is None:
            return np.zeros(matrix.columns, np.float32)
        return np.frombuffer(floats.read(range(index, index + 1)), np.float32)

    def read(_: range) -> bytes:
        return (row(yes) - row(no)).tobytes()

    return Tensor(SCORE, WeightType.F32, (1, matrix.columns), read)
