"""Serves embedding and reranking models from the test's own process."""

import numpy as np

from lucebox.server.served import load_served
from lucebox.settings import load_settings
from support.serving import around

EMBEDDINGS = "/v1/embeddings"
RERANK = "/v1/rerank"


def load(path, **options):
    return load_served(load_settings(model=str(path), **{"threads": 1} | options))


def serving(path, **options):
    served = load(path, **options)
    return around(served, served.settings)


def vectors_of(server, texts, **body):
    data = server.post(EMBEDDINGS, input=texts, **body)["data"]
    return np.array([each["embedding"] for each in data], np.float32)


def scores_of(server, query, documents, **body):
    """Returns the scores in the documents' order."""
    results = server.post(RERANK, query=query, documents=documents, **body)["results"]
    return np.array([each["relevance_score"] for each in sorted(results, key=lambda r: r["index"])])


def refusal(server, path, status=400, **body):
    return server.post(path, status, **body)["error"]["message"]


def cosines(first, second):
    norms = np.linalg.norm(first, axis=-1) * np.linalg.norm(second, axis=-1)
    return (first * second).sum(-1) / norms
