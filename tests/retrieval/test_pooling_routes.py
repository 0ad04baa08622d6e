"""/v1/embeddings and /v1/rerank over real sockets, and the other routes beside such a model."""

import base64

import numpy as np
import pytest
import tiktoken
import tiktoken.load
from huggingface_hub import constants

from lucebox.bench.client import Client
from lucebox.bench.smoke import run_smoke_test
from lucebox.clients.connect import connect, connect_to_chat_model
from lucebox.clients.served_models import require_model
from lucebox.errors import LuceboxError
from lucebox.retrieval import inputs, openai_tokens
from lucebox.settings import load_settings
from support import pooling
from support.pooling import LONG, QUERY, TEXTS
from support.retrieving import EMBEDDINGS, RERANK, refusal, scores_of, serving, vectors_of
from support.serving import CHAT, user

EXPECTED = np.load(pooling.STORED)


@pytest.fixture(scope="module")
def embedder(folder_of):
    with serving(folder_of("bert"), quant="none") as server:
        yield server


@pytest.fixture(scope="module")
def reranker(folder_of):
    with serving(folder_of("bert-cross"), quant="none") as server:
        yield server


@pytest.fixture(autouse=True)
def _no_table(monkeypatch, tmp_path):
    """tiktoken has nothing in its cache, and may download nothing."""
    monkeypatch.setattr(openai_tokens, "_table", openai_tokens._Table())
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(tiktoken.load, "read_file", None)
    monkeypatch.setenv("TIKTOKEN_CACHE_DIR", str(tmp_path))


@pytest.fixture
def encoding(monkeypatch):
    """This small vocabulary stands in for OpenAI's."""
    pieces = [bytes([byte]) for byte in range(256)] + [b"he", b"is", b" is"]
    ranks = {piece: rank for rank, piece in enumerate(pieces)}
    small = tiktoken.Encoding("a", pat_str=r" ?\S+|\s", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": small}.get)
    return small


def test_openais_sdk_gets_the_references_vectors(embedder):
    response = embedder.openai.embeddings.create(model="any", input=TEXTS)
    assert [each.index for each in response.data] == list(range(len(TEXTS)))
    vectors = np.array([each.embedding for each in response.data], np.float32)
    assert vectors == pytest.approx(EXPECTED["bert"][:-1], abs=5e-3)
    assert (vectors_of(embedder, TEXTS) == vectors).all()
    n_tokens = sum(len(each.ids) for each in pooling.wordpiece().encode_batch(TEXTS))
    assert (response.usage.prompt_tokens, response.usage.total_tokens) == (n_tokens, n_tokens)
    assert response.model == "bert"


def test_dimensions_are_cut_and_then_normalised(embedder):
    (raw,) = vectors_of(embedder, QUERY, normalize=False)
    assert np.linalg.norm(raw) > 2
    body = {"input": QUERY, "dimensions": 5, "encoding_format": "base64"}
    (item,) = embedder.post(EMBEDDINGS, **body)["data"]
    short = np.frombuffer(base64.b64decode(item["embedding"]), "<f4")
    assert short == pytest.approx(raw[:5] / np.linalg.norm(raw[:5]))
    assert (vectors_of(embedder, QUERY, dimensions=5) == short).all()
    assert (vectors_of(embedder, QUERY, output_dimension=5) == short).all()


def warning(server, path=EMBEDDINGS, **body):
    return server.http.post(path, json=body).raise_for_status().headers.get("lucebox-warning")


def test_fields_without_effect_draw_a_warning(embedder, reranker):
    assert "add_special_tokens" in warning(embedder, input="a", add_special_tokens=False)
    assert "rank_fields" in warning(reranker, RERANK, query="a", documents=[], rank_fields=["b"])


def test_the_models_own_ids_are_taken_as_they_are(embedder):
    ids = [each.ids for each in pooling.wordpiece().encode_batch(TEXTS)]
    assert (vectors_of(embedder, ids) == vectors_of(embedder, TEXTS)).all()
    assert (vectors_of(embedder, ids[0]) == vectors_of(embedder, TEXTS[0])).all()


def test_openais_ids_become_text_and_the_client_is_told(embedder, encoding):
    texts = [QUERY, LONG[:120]]
    ids = [encoding.encode(text) for text in texts]
    assert (vectors_of(embedder, ids) == vectors_of(embedder, texts)).all()
    assert "read as OpenAI's" in warning(embedder, input=ids)


def test_own_ids_that_may_be_openais_draw_a_warning(embedder, encoding, monkeypatch):
    own = pooling.wordpiece().encode(QUERY).ids
    other = encoding.encode(QUERY)
    assert "though they may be OpenAI's" in warning(embedder, input=own)
    assert "read as OpenAI's" in warning(embedder, input=[own, other])

    # A real BERT's first token cannot start any text of OpenAI's.
    assert not openai_tokens.may_be_openai_tokens([101, 7592, 102])
    monkeypatch.setattr(openai_tokens, "CONTINUATION_TOKENS", own[:1])
    assert warning(embedder, input=own) is None
    assert "only some of these" in refusal(embedder, EMBEDDINGS, input=[own, other])


@pytest.mark.parametrize("ids", [list(b"where is it"), [5000]], ids=["other merges", "unknown"])
def test_ids_of_a_third_vocabulary_are_refused(ids, embedder, encoding):
    assert "neither this model's" in refusal(embedder, EMBEDDINGS, input=[ids])


def test_without_the_table_the_refusal_says_what_to_set(embedder):
    message = refusal(embedder, EMBEDDINGS, input=[[9906]])
    assert "FileNotFoundError" in message
    assert "check_embedding_ctx_length=False" in message


def test_long_input_is_refused_unless_truncation_is_asked_for(embedder, reranker):
    error = embedder.post(EMBEDDINGS, 400, input=["a", LONG])["error"]
    assert error["code"] == "context_length_exceeded"
    assert "128 tokens, but input.1 takes" in error["message"]
    assert "query with documents.0" in refusal(reranker, RERANK, query=LONG, documents=["a"])
    (cut,) = vectors_of(embedder, LONG, truncate=True)
    assert cut == pytest.approx(EXPECTED["bert"][-1], abs=5e-3)
    assert (vectors_of(embedder, LONG * 200, truncate_prompt_tokens=-1) == cut).all()
    first_word = vectors_of(embedder, LONG, truncate_prompt_tokens=3)
    assert (first_word == vectors_of(embedder, "the")).all()


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "input: Field required"),
        ({"input": []}, "at least 1 item"),
        ({"input": [[]]}, "input"),
        ({"input": ["a", 1]}, "input"),
        ({"input": ["a"] * 2049}, "at most 2048"),
        ({"input": [2, 300, 3]}, "300 is not a token id"),
        ({"input": [2, -1, 3]}, "greater than or equal to 0"),
        ({"input": "a", "dimensions": 65}, "vectors have 64"),
        ({"input": "a", "encoding_format": "int8"}, "encoding_format"),
        ({"input": "a", "prompt_name": "query"}, "prompts are: none"),
        ({"input": "a", "truncate_prompt_tokens": 2}, "no room for text"),
        ({"input": "a", "truncate_prompt_tokens": 0}, "no room for text"),
        ({"input": "a", "truncation_direction": "Left"}, "truncation_direction"),
    ],
)
def test_a_bad_request_names_its_fault(body, message, embedder):
    assert message in refusal(embedder, EMBEDDINGS, **body)


def test_a_request_has_a_limit_of_tokens(embedder, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_REQUEST_TOKENS", 10)
    assert "in parts" in refusal(embedder, EMBEDDINGS, 413, input=["a b c"] * 3)


def test_a_prompt_is_chosen_by_name(folder_of):
    with serving(folder_of("bert-dense")) as server:
        ids = pooling.wordpiece().encode("query: a").ids
        assert (vectors_of(server, "a", prompt_name="query") == vectors_of(server, ids)).all()


def test_documents_are_sorted_by_the_references_scores(reranker):
    expected = EXPECTED["bert-cross"][:-1]
    assert scores_of(reranker, QUERY, TEXTS) == pytest.approx(expected, abs=5e-3)
    documents = [{"text": text} for text in TEXTS]
    body = {"query": QUERY, "documents": documents, "top_n": 2, "return_documents": True}
    results = reranker.post(RERANK, **body)["results"]
    best = [(index, {"text": TEXTS[index]}) for index in np.argsort(-expected)[:2]]
    assert [(each["index"], each["document"]) for each in results] == best
    assert reranker.post(RERANK, query=QUERY, documents=[])["results"] == []


def test_teis_form_gets_a_bare_list(reranker):
    body = {"query": QUERY, "texts": ["a", "a"], "raw_scores": False, "return_text": True}
    (logit,) = scores_of(reranker, QUERY, ["a"])
    score = pytest.approx(1 / (1 + np.exp(-logit)))
    expected = [{"index": index, "score": score, "text": "a"} for index in range(2)]
    assert reranker.post(RERANK, **body) == expected
    assert reranker.http.post("/rerank", json=body).json() == expected
    assert "exactly one of" in refusal(reranker, RERANK, query=QUERY)
    assert "takes none" in refusal(reranker, RERANK, **body, instruction="Be fair")


def test_qwens_reranker_takes_an_instruction_and_no_special_tokens(folder_of):
    with serving(folder_of("qwen3-reranker")) as server:

        def tokens(document, instruction):
            body = {"query": "q", "documents": [document], "instruction": instruction}
            return server.post(RERANK, **body)["usage"]["total_tokens"]

        assert tokens("<|im_end|>", "{a}") - tokens("", "a") == len("<|im_end|>{}")
        body = {"query": LONG, "documents": ["a"], "truncate": True}
        assert "no room for a document" in refusal(server, RERANK, **body)


def test_the_wrong_kind_of_model_says_what_to_do(embedder, reranker, server):
    for path in (CHAT, "/v1/messages", "/v1/responses", "/v1/completions"):
        message = refusal(embedder, path, messages=user("hi"), prompt="hi", max_tokens=1)
        assert message.startswith("bert is an embedding model, which answers /v1/embeddings.")
    assert "pull cross-encoder/" in refusal(embedder, RERANK, query="a", documents=["a"])
    assert "is a reranking model" in refusal(reranker, EMBEDDINGS, input="a")
    assert "pull sentence-transformers/" in refusal(server, EMBEDDINGS, input="a")


def test_smoke_checks_the_route_that_the_model_has(embedder, reranker):
    assert list(run_smoke_test(Client(embedder.url)))[1:] == ["embedding: 64 dimensions"]
    (score,) = scores_of(reranker, "Light", ["A lamp"])
    assert list(run_smoke_test(Client(reranker.url)))[1:] == [f"rerank: a score of {score:.2f}"]


def test_chat_and_launch_refuse_at_once(embedder):
    with pytest.raises(LuceboxError, match="bert is an embedding model, which does not chat"):
        server = connect(load_settings(), embedder.url, None)
        connect_to_chat_model(server, require_model(server, None))


def test_models_list_their_abilities(embedder, reranker, server):
    def abilities(each):
        return each.get("/v1/models")["data"][0]["abilities"]

    assert (abilities(embedder), abilities(reranker)) == (["embedding"], ["rerank"])
    assert abilities(server) == ["completion", "tools", "thinking"]
    assert embedder.get("/v1/models", client_version="1") == {"models": []}
    (for_codex,) = server.get("/v1/models", client_version="1")["models"]
    assert for_codex["input_modalities"] == ["text"]


def test_the_daemon_describes_itself(folder_of):
    with serving(folder_of("xlm-roberta")) as server:
        tokens = server.post(EMBEDDINGS, input=TEXTS)["usage"]["total_tokens"]
        assert server.get("/health") == {"status": "ok"}
        assert server.get("/v1/loads")["loads"][0]["num_total_reqs"] == 0
        props = server.get("/props")
        assert props["default_generation_settings"] == {"n_ctx": 128}
        assert (props["pooling"]["modes"], props["pooling"]["dimensions"]) == (["cls"], 64)
        metrics = server.http.get("/metrics").text
        assert f'lucebox_tokens_total{{kind="prompt"}} {tokens}.0' in metrics
        assert f'lucebox_step_tokens_total{{phase="prefill"}} {tokens}.0' in metrics
