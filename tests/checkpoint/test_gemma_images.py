"""Gemma 4's towers, and its language model on their embeddings, against transformers."""

import json
from functools import cache

import numpy as np
import pytest

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import ImageSpan, WeightType
from lucebox.errors import CheckpointError
from lucebox.loader.vision import tower_bytes
from lucebox.models import build_graph, open_checkpoint
from lucebox.models.vision import Grid, open_tower
from lucebox.pictures import Size
from lucebox.settings import load_settings
from support import gemma_vision, sparse, tiny, towers
from support.gemma_vision import BUDGET, CHEAP, PAD, SIZES, STORED_POSITIONS, VARIANTS, tower_config
from support.stepping import logits_at, program_for

# Keys and values are cached as F16, and attention's scores are not scaled down.
TOLERANCE = 0.01
EXPECTED = np.load(tiny.DATA / "gemma_images.npz")
ROWS = gemma_vision.STORED_ROWS


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    return cache(lambda name: gemma_vision.write(tmp_path_factory.mktemp(name), VARIANTS[name]))


def embeddings_of(tower, quant="none"):
    run = towers.runner(tower, quant=quant)
    return np.concatenate([tower.encode(gemma_vision.image(*size), run) for size in SIZES])


def logits_of(model, tower, embeddings):
    first, second = (tower.layout(Size(*size))[1] for size in SIZES)
    tokens = gemma_vision.prompt(first.cells, second.cells, PAD)
    starts = [i + 1 for i, token in enumerate(tokens) if token == gemma_vision.IMAGE_START]
    spans = tuple(
        ImageSpan(start, *grid, tower.is_bidirectional)
        for start, grid in zip(starts, (first, second), strict=True)
    )
    program = program_for(build_graph(open_checkpoint(model), tower=tower).graph)
    return towers.logits_with(program, tokens, spans, embeddings, STORED_POSITIONS)


def assert_as_in_transformers(name, model, tower):
    embeddings = embeddings_of(tower)
    np.testing.assert_allclose(embeddings[ROWS], EXPECTED[f"{name} embeddings"], atol=TOLERANCE)
    logits = logits_of(model, tower, embeddings)
    np.testing.assert_allclose(logits, EXPECTED[f"{name} logits"], atol=TOLERANCE)


def test_images_get_the_tokens_that_transformers_gives_them(folders):
    tower_for = cache(lambda budget: open_tower(folders("small"), budget))
    for budget, width, height, *grid in EXPECTED["layouts"].tolist():
        layout = tower_for(budget).layout(Size(width, height))
        assert layout == ["<|image>", Grid(*grid), "<image|>"], (budget, width, height)


@pytest.mark.parametrize("name", VARIANTS)
def test_safetensors(folders, name):
    tower = open_tower(folders(name))
    assert open_checkpoint(folders(name)).load_tokenizer().encode(tower.row_token) == [PAD]
    assert_as_in_transformers(name, folders(name), tower)


@pytest.mark.parametrize(
    ("name", "kind"), [("large", "BF16"), ("small", "F16"), ("unified", "F16")]
)
def test_gguf(tmp_path, name, kind):
    model = gemma_vision.write_gguf(tmp_path / "model.gguf", VARIANTS[name])
    mmproj = gemma_vision.write_mmproj(tmp_path / "mmproj.gguf", VARIANTS[name], kind)
    assert_as_in_transformers(name, model, open_tower(mmproj, BUDGET))


def test_ollamas_single_file(tmp_path):
    path = gemma_vision.write_as_ollama(tmp_path / "sha256-0", VARIANTS["large"])
    assert_as_in_transformers("large", path, open_tower(path, BUDGET))


@pytest.mark.parametrize("name", VARIANTS)
def test_eight_bits(tmp_path, name):
    """Such a file has F16 where a row is not whole blocks, which padding lets us quantise too."""
    path = gemma_vision.write_mmproj(tmp_path / "mmproj.gguf", VARIANTS[name], "Q8_0")
    tower = open_tower(path, BUDGET)
    tensors = quantized(tower.graph.tensors.values(), "q8_0")
    assert {tensor.type for tensor in tensors if not tensor.is_vector} == {WeightType.Q8_0}
    expected = EXPECTED[f"{name} embeddings"]
    error = embeddings_of(tower, "q8_0")[ROWS] - expected
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(expected)


@pytest.mark.parametrize("quant", ["none", "q8_0"])
def test_values_beyond_the_range_of_f16(tmp_path, quant):
    """Norms undo these factors. transformers warns that real pooled values are that large."""
    grown = (
        *("input_proj.weight", "position_embedding_table", "std_bias"),
        *("post_attention_layernorm.weight", "post_feedforward_layernorm.weight"),
        *(f"{name}_proj.linear.weight" for name in ("q", "k", "v", "up")),
    )
    tensors = gemma_vision.weights(CHEAP)
    plain = gemma_vision.write(tmp_path / "plain", tensors=tensors, dtype="BF16")
    for name in gemma_vision.vision_weights(CHEAP):
        tensors[name] *= 2**17 if name.endswith(grown) else 1
    large = gemma_vision.write(tmp_path / "large", tensors=tensors, dtype="BF16")
    expected, found = (embeddings_of(open_tower(folder), quant) for folder in (plain, large))
    np.testing.assert_allclose(found, expected, atol=0.05)


@pytest.mark.parametrize("name", ["large", "small"])
def test_a_tower_changes_no_bit_of_text(folders, name):
    def logits(tower):
        graph = build_graph(open_checkpoint(folders(name)), tower=tower).graph
        return logits_at(program_for(graph), tiny.PROMPT[:60], [0, 49, 50, 59], chunk=[50, 1, 9])

    assert (logits(open_tower(folders(name))) == logits(None)).all()


def test_a_limit_chooses_the_largest_budget_within_it(tmp_path):
    folder = gemma_vision.write(tmp_path)
    budgets = {None: 70, 1: 70, 70: 70, 279: 140, 280: 280, 1024: 560, 99999: 1120}
    assert {limit: open_tower(folder, limit).max_tokens for limit in budgets} == budgets
    (folder / "processor_config.json").unlink()
    assert open_tower(folder).max_tokens == 280


@pytest.mark.parametrize(
    ("name", "value", "is_bidirectional"),
    [
        ("small", "vision", True),
        ("small", ..., False),
        ("unified", ..., True),
        ("unified", None, False),
    ],
)
def test_the_config_says_whether_an_images_rows_see_each_other(
    tmp_path, name, value, is_bidirectional
):
    folder = gemma_vision.write(tmp_path, VARIANTS[name])
    config = gemma_vision.config(VARIANTS[name])
    config["text_config"]["use_bidirectional_attention"] = value
    if value is ...:
        del config["text_config"]["use_bidirectional_attention"]
    (folder / "config.json").write_text(json.dumps(config))
    assert open_tower(folder).is_bidirectional is is_bidirectional


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"hidden_activation": "relu"}, "vision_config.hidden_activation"),
        ({"rope_parameters": {"rope_type": "yarn"}}, "rope_parameters.rope_type"),
        ({"num_attention_heads": 16}, "a head of 2 values on two axes"),
        ({"pooling_kernel_size": 49}, "3360 positions, but an image of 70 tokens can need 3430"),
        ({"num_hidden_layers": 2}, "layers.1.input_layernorm.weight is missing"),
    ],
)
def test_a_config_that_does_not_fit(tmp_path, changes, message):
    variant = CHEAP._replace(vision_config=CHEAP.vision_config | changes)
    folder = gemma_vision.write(tmp_path, variant, tensors=gemma_vision.weights(CHEAP))
    with pytest.raises(CheckpointError, match=message):
        open_tower(folder)


@pytest.mark.parametrize(
    ("name", "lost"), [("large", "std_bias"), ("small", "output_max"), ("unified", "pos_embedding")]
)
def test_a_lost_tensor_is_named(tmp_path, name, lost):
    tensors = gemma_vision.vision_weights(VARIANTS[name])
    kept = {key: value for key, value in tensors.items() if not key.endswith(lost)}
    with pytest.raises(CheckpointError, match=f"{lost} is missing"):
        open_tower(gemma_vision.write(tmp_path, VARIANTS[name], tensors=kept))


@pytest.mark.parametrize(
    ("name", "vision_config", "text_width"),
    [
        ("large", tower_config(27, 16, 72, 4304, standardize=True), 5376),
        ("small", tower_config(16, 12, 64, 3072, use_clipped_linears=True), 2560),
        ("unified", gemma_vision.unified_config(3840), 3840),
    ],
    ids=["31B", "E4B", "12B"],
)
def test_both_back_ends_take_the_published_sizes(tmp_path, name, vision_config, text_width):
    variant = VARIANTS[name]._replace(vision_config=vision_config)
    shapes = gemma_vision.vision_shapes(vision_config, text_width)
    sparse.write_holes(tmp_path / "model.safetensors", {n: ("BF16", s) for n, s in shapes.items()})
    (tmp_path / "config.json").write_text(json.dumps(gemma_vision.config(variant)))
    tower = open_tower(tmp_path, 1120)
    assert tower.hidden_size == text_width
    assert not any("pos_embedding" in name or "_table" in name for name in tower.graph.tensors)
    for device in ("cpu", "cuda:0"):
        for quant in ("none", "q8_0"):
            assert tower_bytes(tower, load_settings(quant=quant), device) < 2.5e9
