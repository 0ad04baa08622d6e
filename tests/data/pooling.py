"""Stores what sentence-transformers and transformers give for embedding and reranking models.

pip install sentence-transformers gguf && PYTHONPATH=tests python tests/data/pooling.py tiny real
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer

from support import passages, pooling

# This is the recipe in Qwen3-Reranker's model card.
PREFIX = (
    "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and "
    'the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
    "<|im_start|>user\n"
)
SUFFIX = "<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"


@torch.no_grad()
def qwen3_scores(folder, architecture, documents):
    model = getattr(transformers, architecture).from_pretrained(folder, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    prefix, suffix = tokenizer.encode(PREFIX), tokenizer.encode(SUFFIX)
    room = tokenizer.model_max_length - len(prefix) - len(suffix)
    scores = []
    for document in documents:
        text = f"<Instruct>: {INSTRUCTION}\n<Query>: {pooling.QUERY}\n<Document>: {document}"
        logits = model(torch.tensor([prefix + tokenizer.encode(text)[:room] + suffix])).logits[0]
        if architecture.endswith("CausalLM"):
            scores.append(logits[-1, tokenizer.convert_tokens_to_ids(["no", "yes"])].softmax(0)[1])
        else:
            scores.append(logits[0].sigmoid())
    return np.array(scores, np.float32)


def tiny():
    """The last text is too long, and so is cut."""
    texts = [*pooling.TEXTS, pooling.LONG]
    results = {}
    with tempfile.TemporaryDirectory() as parent:
        for name, model in pooling.MODELS.items():
            folder = str(pooling.write(Path(parent), name))
            if model.modes:
                results[name] = SentenceTransformer(folder).encode(texts)
            elif name.startswith("qwen3"):
                results[name] = qwen3_scores(folder, model.architecture, texts)
            else:
                encoder = CrossEncoder(folder)
                results[name] = encoder.predict([(pooling.QUERY, text) for text in texts])
                pairs = [(pooling.LONG, text) for text in texts]
                results[f"{name} long query"] = encoder.predict(pairs)
    np.savez_compressed(pooling.STORED, **results)


def real():
    texts = passages.QUERIES + passages.PASSAGES
    results = {name: SentenceTransformer(name).encode(texts) for name in passages.EMBEDDERS}
    pairs = [(query, passage) for query in passages.QUERIES for passage in passages.PASSAGES]
    scores = CrossEncoder(passages.RERANKER).predict(pairs)
    results[passages.RERANKER] = scores.reshape(len(passages.QUERIES), -1)
    np.savez_compressed(passages.STORED, **{name.split("/")[1]: results[name] for name in results})


if __name__ == "__main__":
    for function in sys.argv[1:]:
        {"tiny": tiny, "real": real}[function]()
