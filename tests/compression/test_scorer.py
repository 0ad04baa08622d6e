"""These tests hold the scorer to a forward pass in numpy, and try it on a real model."""

import numpy as np
import pytest

from lucebox.bench.dossier import QuestionKind, make_dossier
from lucebox.bench.prose import sentences
from lucebox.chat.compression.anchors import AnchorSettings
from lucebox.chat.compression.chunks import split_into_chunks
from lucebox.chat.compression.selection import select_chunks
from lucebox.checkpoint.tokenizer import TOKENIZER_BYTES_PER_TOKEN
from lucebox.engine import Cpu, MetaDevice, WeightType, weights_memory
from lucebox.errors import CheckpointError
from lucebox.loader.graphs import scorer_graph_for
from lucebox.runtime.scorer import STEP_ROWS, Scorer, scorer_bytes
from lucebox.settings import load_settings
from support import families, tiny

DEEP = tiny.BASE | {"num_hidden_layers": 5}
TOKENS = np.random.RandomState(0).randint(0, 256, 5000).tolist()
QUERY = TOKENS[-8:]
SEPARATOR = list(b"\n\n")


class InlineTasks:
    """Runs engine tasks in the caller's thread, and counts them."""

    def __init__(self):
        self.count = 0

    def run(self, task, is_cancelled=None):
        self.count += 1
        while True:
            try:
                next(task)
            except StopIteration as end:
                return end.value


def never_cancelled():
    return False


def graph_of(path, **settings):
    return scorer_graph_for(
        load_settings(prefill_compression="always", prefill_drafter=str(path), **settings)
    )


def salience(model_graph, window, threads=1):
    scorer = Scorer(model_graph, Cpu(threads))
    return InlineTasks().run(scorer.salience_task(window, QUERY))


def rms_norm(x, weight, eps):
    return x / np.sqrt((x * x).mean(-1, keepdims=True) + eps) * weight


def split_heads(x, head_dim, n_heads):
    """Returns [head][token][dim], with each KV head repeated for its query heads."""
    heads = x.reshape(len(x), -1, head_dim).swapaxes(0, 1)
    return heads.repeat(n_heads // len(heads), 0)


def rope(x, theta):
    _, length, head_dim = x.shape
    frequencies = theta ** (-np.arange(0, head_dim, 2) / head_dim)
    first, second = np.split(x, 2, axis=-1)
    rotated = (first + 1j * second) * np.exp(1j * np.outer(range(length), frequencies))
    return np.concatenate([rotated.real, rotated.imag], -1)


def attention_weights(q, k):
    weights = np.tril(np.exp(q @ k.swapaxes(1, 2) / q.shape[-1] ** 0.5))
    return weights / weights.sum(-1, keepdims=True)


def layer_weights(weights, layer):
    prefix = f"model.layers.{layer}."
    return {
        name.removeprefix(prefix).removesuffix(".weight"): value.astype(float)
        for name, value in weights.items()
        if name.startswith(prefix)
    }


def reference_salience(window, exit_layers, score_layers):
    """Returns DEEP's salience as [query token][window token]."""
    weights = tiny.weights(DEEP)
    n_heads = DEEP["num_attention_heads"]
    head_dim = DEEP["hidden_size"] // n_heads
    eps = DEEP["rms_norm_eps"]
    theta = DEEP["rope_theta"]

    x = weights["model.embed_tokens.weight"][window + SEPARATOR + QUERY].astype(float)
    by_layer = []
    for layer in range(exit_layers):
        w = layer_weights(weights, layer)
        h = rms_norm(x, w["input_layernorm"], eps)
        q, k, v = (split_heads(h @ w[f"self_attn.{n}_proj"].T, head_dim, n_heads) for n in "qkv")
        by_layer.append(attention_weights(q, k).max(0))
        attended = attention_weights(rope(q, theta), rope(k, theta)) @ v
        x = x + attended.swapaxes(0, 1).reshape(len(x), -1) @ w["self_attn.o_proj"].T
        h = rms_norm(x, w["post_attention_layernorm"], eps)
        gate = h @ w["mlp.gate_proj"].T
        up = h @ w["mlp.up_proj"].T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ w["mlp.down_proj"].T
    return np.max(by_layer[-score_layers:], 0)[-len(QUERY) :, : len(window)]


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("deep") / "deep.gguf", DEEP)


@pytest.mark.parametrize(("exit_layers", "score_layers"), [(1, 1), (3, 1), (3, 2), (3, 7), (9, 2)])
def test_the_score_layers_count_back_from_the_exit(deep, exit_layers, score_layers):
    window = TOKENS[:90]
    graph = graph_of(deep, prefill_exit_layers=exit_layers, prefill_score_layers=score_layers)
    wanted = reference_salience(window, min(exit_layers, DEEP["num_hidden_layers"]), score_layers)
    np.testing.assert_allclose(salience(graph, window), wanted, rtol=0.02)


@pytest.mark.parametrize("rows_in_second_step", [0, 1, 4, 7, 8])
def test_a_query_that_straddles_two_steps_is_gathered_from_both(deep, rows_in_second_step):
    window = TOKENS[: STEP_ROWS + rows_in_second_step - len(SEPARATOR) - len(QUERY)]
    found = salience(graph_of(deep, prefill_exit_layers=2), window)
    np.testing.assert_allclose(found, reference_salience(window, 2, 2), rtol=0.02)


def test_queries_and_keys_are_taken_after_their_norm(tmp_path):
    config = families.config("qwen3")
    weights = families.weights("qwen3")
    w = layer_weights(weights, 0)
    eps = config["rms_norm_eps"]
    window = TOKENS[:50]
    x = weights["model.embed_tokens.weight"][window + SEPARATOR + QUERY]
    h = rms_norm(x, w["input_layernorm"], eps)

    def normed_heads(name):
        projected = h @ w[f"self_attn.{name}_proj"].T
        heads = split_heads(projected, config["head_dim"], config["num_attention_heads"])
        return rms_norm(heads, w[f"self_attn.{name}_norm"], eps)

    wanted = attention_weights(normed_heads("q"), normed_heads("k")).max(0)
    found = salience(graph_of(families.write(tmp_path, "qwen3"), prefill_exit_layers=1), window)
    # The tolerance is wide because safetensors weights are quantised at load.
    np.testing.assert_allclose(found, wanted[-len(QUERY) :, : len(window)], rtol=0.1)


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_can_score(tmp_path, family):
    graph = graph_of(families.write(tmp_path, family), prefill_exit_layers=9)
    found = salience(graph, TOKENS[:300])
    assert found.shape == (len(QUERY), 300)
    assert (found > 0).all()
    assert (found.sum(1) > 0.5).all()
    assert (found == salience(graph, TOKENS[:300], threads=2)).all()


def test_a_latent_cache_stays_latent_since_a_gpu_takes_no_plain_head_so_wide(tmp_path):
    graph = graph_of(families.write(tmp_path, "glm4moelite"), prefill_exit_layers=2).graph
    assert [cache.latent_dim for cache in graph.caches] == [families.GLM["kv_lora_rank"]] * 3


def test_the_sparse_alpha_skips_blocks_only_past_the_dense_ones(deep):
    dense = graph_of(deep, prefill_sparse_alpha=0)
    lenient = graph_of(deep, prefill_sparse_alpha=1e-9)
    sparse = graph_of(deep, prefill_sparse_alpha=1)
    assert (salience(dense, TOKENS[:1000]) == salience(sparse, TOKENS[:1000])).all()
    exact = salience(dense, TOKENS[:1600])
    assert (salience(lenient, TOKENS[:1600]) == exact).all()
    assert (salience(sparse, TOKENS[:1600]) != exact).any()


def test_a_prompt_beyond_the_context_is_scored_in_equal_windows(tmp_path):
    path = tiny.write_gguf(tmp_path / "a.gguf", DEEP | {"max_position_embeddings": 200})
    scorer = Scorer(graph_of(path), Cpu(1))
    tasks = InlineTasks()
    window_chunks = [TOKENS[start : start + 30] for start in range(0, 150, 30)]
    scores = scorer.score(window_chunks * 4, QUERY, tasks, never_cancelled)
    assert tasks.count == 4
    peaks = reference_salience(TOKENS[:150], 3, 3).reshape(len(QUERY), 5, 30).max(2)
    np.testing.assert_allclose(scores, np.tile((peaks**2).mean(0), 4), rtol=0.03)


def test_scores_are_cached_by_the_chunks_and_the_query(deep):
    scorer = Scorer(graph_of(deep), Cpu(1))
    tasks = InlineTasks()
    for chunks, query, task_count in [
        ([[1, 2], [3]], QUERY, 1),
        ([[1, 2], [3]], QUERY, 1),
        ([[1], [2, 3]], QUERY, 2),
        ([[1, 2], [3]], QUERY[1:], 3),
    ]:
        scorer.score(chunks, query, tasks, never_cancelled)
        assert tasks.count == task_count


def test_the_cache_is_bounded_in_bytes(deep, monkeypatch):
    monkeypatch.setattr("lucebox.runtime.scorer.CACHE_BYTES", 700)
    scorer = Scorer(graph_of(deep), Cpu(1))
    tasks = InlineTasks()
    few, many = [[1], [2]], [[1]] * 100
    for chunks, task_count in [(few, 1), (many, 2), (many, 3), (few, 3)]:
        scorer.score(chunks, QUERY, tasks, never_cancelled)
        assert tasks.count == task_count


def test_only_the_first_layers_are_loaded_and_in_their_stored_types(tmp_path):
    path = tiny.write_gguf(tmp_path / "a.gguf", DEEP, kind="Q8_0")
    graph = graph_of(path, prefill_exit_layers=2).graph
    matrices = [tensor for tensor in graph.tensors.values() if not tensor.is_vector]
    assert {matrix.type for matrix in matrices} == {WeightType.Q8_0}
    assert len(matrices) == 1 + 7 + 3  # These are the embedding, a layer, and the next one's QKV.
    assert len(graph.caches) == 1 + 2  # One is read by attention, and two hold keys before RoPE.


def test_the_memory_estimate_is_what_the_scorer_reserves(deep):
    model_graph = graph_of(deep)
    device = Cpu(1)
    program = Scorer(model_graph, device).program
    reserved = program.memory.total(program.limits)
    reserved += weights_memory(device, program.weights[0].tensors)
    tokenizer_bytes = TOKENIZER_BYTES_PER_TOKEN * DEEP["vocab_size"]
    assert scorer_bytes(model_graph, device) == reserved + tokenizer_bytes
    assert scorer_bytes(model_graph, MetaDevice("cuda")) != scorer_bytes(model_graph, device)


def test_unfit_scorers_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"no full attention.*--prefill-exit-layers"):
        graph_of(families.write(tmp_path / "hybrid", "qwen35"))
    with pytest.raises(CheckpointError, match=r"no layer of full attention to score with$"):
        graph_of(families.write(tmp_path / "sliding", "mistral-sliding"))
    wrong = tiny.BASE | {"num_key_value_heads": 4}
    with pytest.raises(CheckpointError, match="k_proj"):
        graph_of(tiny.write_safetensors(tmp_path / "heads", wrong, tensors=tiny.weights(tiny.BASE)))
    with pytest.raises(CheckpointError, match="too short to score"):
        graph_of(tiny.write_gguf(tmp_path / "a.gguf", tiny.BASE | {"max_position_embeddings": 8}))


def test_smollm2_keeps_what_questions_need(smollm2):
    scorer = Scorer(graph_of(smollm2), Cpu(2))
    dossier = make_dossier(sentences(420, seed=3), seed=3)
    chunks = split_into_chunks(dossier.text, scorer.tokenizer.encode_plain)
    tokens = [chunk.tokens for chunk in chunks]
    answerable = [each for each in dossier.questions if each.kind is not QuestionKind.PARAPHRASE]
    for question in answerable[::7]:
        holders = {index for index, chunk in enumerate(chunks) if question.answer in chunk.text}
        query = scorer.tokenizer.encode_plain(question.text)
        scores = scorer.score(tokens, query, InlineTasks(), never_cancelled)
        kept = select_chunks(tokens, scores, query, 0.1, AnchorSettings.for_length(len(tokens)))
        assert holders & set(kept), question
        if question.kind is QuestionKind.NEEDLE:  # The scores alone must find a needle.
            assert holders & set(np.argsort(-scores)[:8]), question
