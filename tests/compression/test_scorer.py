"""The scorer, against a forward pass in numpy and on a real model."""

import numpy as np
import pytest

from lucebox.bench.dossier import dossier
from lucebox.bench.prose import sentences
from lucebox.chat.compression.anchors import Reach
from lucebox.chat.compression.chunks import chunks_of
from lucebox.chat.compression.selection import select
from lucebox.checkpoint.locate import locate
from lucebox.engine import CacheUnit, Device, WeightType
from lucebox.errors import CheckpointError
from lucebox.models import open_checkpoint
from lucebox.models.scorer import build_scorer_graph
from lucebox.runtime.scorer import SLICE_ROWS, Scorer, scorer_bytes
from support import families, tiny

DEEP = tiny.BASE | {"num_hidden_layers": 5}
TOKENS = np.random.RandomState(0).randint(0, 256, 5000).tolist()
QUERY = TOKENS[-8:]


class AtOnce:
    """Stands in for the engine's thread."""

    def __init__(self):
        self.tasks = 0

    def run(self, slices):
        self.tasks += 1
        while True:
            try:
                next(slices)
            except StopIteration as end:
                return end.value


def design_of(path, layers=3, scored=7, alpha=0):
    return build_scorer_graph(
        open_checkpoint(*locate(str(path), path.parent)), layers, scored, alpha
    )


def salience(model_graph, window, threads=1):
    steps = Scorer(model_graph, Device(threads)).salience(window, QUERY, lambda: False)
    return AtOnce().run(steps)


def by_numpy(config, tokens, layers, scored):
    weights, heads = tiny.weights(config), config["num_attention_heads"]
    size, count = config["hidden_size"] // heads, len(tokens)
    turns = np.exp(1j * np.outer(range(count), 1e4 ** (-np.arange(0, size, 2) / size)))

    def weight(name):
        return weights[f"model.layers.{layer}.{name}.weight"].astype(float)

    def norm(x, name):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight(name)

    def project(x, name):
        out = (x @ weight(f"self_attn.{name}_proj").T).reshape(count, -1, size).swapaxes(0, 1)
        return out.repeat(heads // len(out), 0)

    def rope(x):
        turned = (x[..., : size // 2] + 1j * x[..., size // 2 :]) * turns
        return np.concatenate([turned.real, turned.imag], -1)

    def attention(q, k):
        shares = np.tril(np.exp(q @ k.swapaxes(1, 2) / size**0.5))
        return shares / shares.sum(-1, keepdims=True)

    x, found = weights["model.embed_tokens.weight"][tokens].astype(float), []
    for layer in range(layers):  # noqa: B007 (`weight` reads it)
        q, k, v = (project(norm(x, "input_layernorm"), name) for name in "qkv")
        found.append(attention(q, k).max(0))
        mixed = (attention(rope(q), rope(k)) @ v).swapaxes(0, 1).reshape(count, -1)
        x = x + mixed @ weight("self_attn.o_proj").T
        h = norm(x, "post_attention_layernorm")
        gate, up = h @ weight("mlp.gate_proj").T, h @ weight("mlp.up_proj").T
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weight("mlp.down_proj").T
    return np.max(found[-scored:], 0)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    return tiny.write_gguf(tmp_path_factory.mktemp("deep") / "deep.gguf", DEEP)


@pytest.mark.parametrize(("layers", "scored"), [(1, 1), (3, 1), (3, 2), (3, 7), (9, 2)])
def test_the_scored_layers_count_back_from_the_exit(deep, layers, scored):
    window = TOKENS[:90]
    wanted = by_numpy(DEEP, [*window, *b"\n\n", *QUERY], min(layers, 5), scored)[-8:, :90]
    np.testing.assert_allclose(salience(design_of(deep, layers, scored), window), wanted, rtol=0.02)


@pytest.mark.parametrize("beyond", [0, 1, 4, 7, 8])
def test_a_query_that_straddles_two_steps_is_gathered_from_both(deep, beyond):
    window = TOKENS[: SLICE_ROWS + beyond - 10]
    wanted = by_numpy(DEEP, [*window, *b"\n\n", *QUERY], 2, 2)[-8:, : len(window)]
    np.testing.assert_allclose(salience(design_of(deep, 2), window), wanted, rtol=0.02)


def test_keys_are_taken_after_their_norm(tmp_path):
    config, weights = families.config("qwen3"), families.weights("qwen3")
    tokens, size = [*TOKENS[:50], *b"\n\n", *QUERY], config["head_dim"]

    def norm(x, name):
        gains = weights[f"model.layers.0.{name}.weight"]
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + config["rms_norm_eps"]) * gains

    def heads(name):
        h = norm(weights["model.embed_tokens.weight"][tokens], "input_layernorm")
        x = h @ weights[f"model.layers.0.self_attn.{name}_proj.weight"].T
        return norm(x.reshape(len(tokens), -1, size), f"self_attn.{name}_norm").swapaxes(0, 1)

    q, k = heads("q"), heads("k")
    shares = np.tril(np.exp(q @ k.repeat(len(q) // len(k), 0).swapaxes(1, 2) / size**0.5))
    wanted = (shares / shares.sum(-1, keepdims=True)).max(0)[-8:, :50]
    found = salience(design_of(families.write(tmp_path, "qwen3"), 1), TOKENS[:50])
    np.testing.assert_allclose(found, wanted, rtol=0.1)  # its weights are quantised at load


@pytest.mark.parametrize("family", families.FAMILIES)
def test_every_family_can_score(tmp_path, family):
    model_graph = design_of(families.write(tmp_path, family), 9, alpha=0.7)
    found = salience(model_graph, TOKENS[:300])
    assert found.shape == (8, 300) and (found > 0).all() and (found.sum(1) > 0.5).all()
    assert (found == salience(model_graph, TOKENS[:300], threads=2)).all()


def test_sparse_attention_begins_past_the_dense_blocks(deep):
    dense, lenient, sparse = (design_of(deep, alpha=alpha) for alpha in (0, 1e-9, 1))
    assert (salience(dense, TOKENS[:1000]) == salience(sparse, TOKENS[:1000])).all()
    exact, same, rough = (
        salience(model_graph, TOKENS[:1600]) for model_graph in (dense, lenient, sparse)
    )
    assert (exact == same).all() and (exact != rough).any()


def test_a_prompt_beyond_the_context_is_scored_in_equal_windows(tmp_path):
    model_graph = design_of(
        tiny.write_gguf(tmp_path / "a.gguf", DEEP | {"max_position_embeddings": 200})
    )
    scorer, engine = Scorer(model_graph, Device(1)), AtOnce()
    chunks = [TOKENS[i : i + 30] for i in range(0, 150, 30)] * 4
    scores = scorer.score(chunks, QUERY, engine, lambda: False)
    assert engine.tasks == 4
    wanted = by_numpy(DEEP, [*TOKENS[:150], *b"\n\n", *QUERY], 3, 3)[-8:, :150]
    wanted = (wanted.reshape(8, 5, 30).max(2) ** 2).mean(0)
    np.testing.assert_allclose(scores, np.tile(wanted, 4), rtol=0.03)

    scorer.score(chunks, QUERY, engine, lambda: False)
    assert engine.tasks == 4
    scorer.score(chunks, QUERY[1:], engine, lambda: False)
    assert engine.tasks == 8


def test_only_the_first_layers_are_loaded_and_in_their_stored_types(tmp_path):
    model_graph = design_of(tiny.write_gguf(tmp_path / "a.gguf", DEEP, kind="Q8_0"), 2)
    matrices = {name: t.type for name, t in model_graph.graph.tensors.items() if not t.is_vector}
    assert set(matrices.values()) == {WeightType.Q8_0} and len(matrices) == 1 + 7 + 3
    program = Scorer(model_graph, Device(1)).program
    assert len(model_graph.graph.caches) == 3
    assert program.limits.pages * program.unit_bytes(CacheUnit.PAGE) <= 2 * scorer_bytes(
        model_graph
    )


def test_unfit_scorers_are_refused(tmp_path):
    with pytest.raises(CheckpointError, match=r"no full attention.*--prefill-exit-layers"):
        design_of(families.write(tmp_path / "hybrid", "qwen35"), 3)
    wrong = tiny.BASE | {"num_key_value_heads": 4}
    with pytest.raises(CheckpointError, match="k_proj"):
        design_of(
            tiny.write_safetensors(tmp_path / "heads", wrong, tensors=tiny.weights(tiny.BASE))
        )
    with pytest.raises(CheckpointError, match="too short to score"):
        design_of(tiny.write_gguf(tmp_path / "a.gguf", tiny.BASE | {"max_position_embeddings": 8}))


def test_a_real_scorer_keeps_what_questions_need(smollm2):
    scorer = Scorer(design_of(smollm2, alpha=0.7), Device(2))
    text, questions = dossier(sentences(420, 3), 3)
    chunks = chunks_of(text, scorer.tokenizer.encode_plain)
    ids = [chunk.tokens for chunk in chunks]
    for kind, question, answer in [q for q in questions if q.kind != "no shared wording"][::7]:
        query = scorer.tokenizer.encode_plain(question)
        scores = scorer.score(ids, query, AtOnce(), lambda: False)
        kept = select(ids, scores, query, 0.1, Reach.usual(len(ids)))
        assert any(answer in chunks[index].text for index in kept), question
        if kind == "needles":  # with no help from anchors
            assert any(answer in chunks[index].text for index in np.argsort(-scores)[:8]), question
