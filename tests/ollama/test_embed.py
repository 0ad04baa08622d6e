"""/api/embed and /api/embeddings give the vectors of /v1/embeddings."""

import numpy as np
import ollama
import pytest

from support.ollama_lines import warnings_of
from support.pooling import LONG, SIZE, TEXTS
from support.retrieving import vectors_of


def test_embed_gives_unit_vectors_and_counts(fleet):
    reply = fleet.ollama.embed("embedder", TEXTS)
    expected = vectors_of(fleet, TEXTS, model="embedder", normalize=True)
    assert np.array_equal(np.float32(reply.embeddings), expected)
    usage = fleet.post("/v1/embeddings", model="embedder", input=TEXTS)["usage"]
    assert (reply.model, reply.prompt_eval_count) == ("embedder", usage["prompt_tokens"])
    (cut,) = fleet.post("/api/embed", model="embedder", input="no", dimensions=8)["embeddings"]
    assert np.array_equal(
        np.float32([cut]), vectors_of(fleet, "no", model="embedder", dimensions=8)
    )


def test_the_older_route_does_not_normalise(fleet):
    vector = fleet.ollama.embeddings("embedder", "no").embedding
    expected = vectors_of(fleet, "no", model="embedder", normalize=False)
    assert np.array_equal(np.float32([vector]), expected)
    assert len(vector) == fleet.ollama.show("embedder").modelinfo["bert.embedding_length"]
    assert np.linalg.norm(vector) != pytest.approx(1)


def test_a_long_text_is_cut_unless_that_is_forbidden(fleet):
    context = fleet.ollama.show("embedder").modelinfo["bert.context_length"]
    assert fleet.ollama.embed("embedder", LONG * 9).prompt_eval_count == context
    with pytest.raises(ollama.ResponseError, match=f"length is {context} tokens"):
        fleet.ollama.embed("embedder", LONG * 9, truncate=False)


def test_no_input_gives_no_vector(fleet):
    for empty in ("", [], None):
        assert fleet.post("/api/embed", model="embedder", input=empty)["embeddings"] == []
    assert fleet.post("/api/embeddings", model="embedder") == {"embedding": []}


def test_the_other_routes_input_draws_a_warning(fleet):
    assert "prompt belongs to" in warnings_of(fleet, "/api/embed", model="embedder", prompt="x")
    assert "input belongs to" in warnings_of(fleet, "/api/embeddings", model="embedder", input="x")
    assert not warnings_of(fleet, "/api/embed", model="embedder", prompt="x", input="x")


@pytest.mark.parametrize(
    ("path", "body", "cause"),
    [
        ("/api/embed", {"model": "nomic-embed-text", "input": "x"}, "set `model` to embedder"),
        ("/api/embed", {"model": "embedder", "input": "x", "dimensions": 999}, f"have {SIZE}"),
        ("/api/embed", {"model": "embedder", "input": [1]}, "input.0"),
        ("/api/generate", {"model": "embedder", "prompt": "x"}, "is an embedding model"),
    ],
)
def test_bad_input_names_its_cause(fleet, path, body, cause):
    assert cause in fleet.post(path, 400, **body)["error"]
