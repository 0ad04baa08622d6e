"""Qwen3-VL and Qwen3.5 with images, against what data/qwen_vision.py stored from transformers."""

import json
from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import (
    ImageSpan,
    MetaDevice,
    Row,
    WeightType,
    program_memory,
    weights_memory,
)
from lucebox.errors import CheckpointError, RequestError
from lucebox.loader.vision import TowerRecipe
from lucebox.models import build_graph, open_checkpoint
from lucebox.models.vision import open_tower
from lucebox.pictures import Size
from lucebox.settings import load_settings
from support import drafts, quantizers, qwen_vision, sparse, tiny, towers
from support.qwen_vision import MODELS, STORED_POSITIONS, VISION_START
from support.splitting import split_program
from support.stepping import LIMITS, device_for, log_softmax, logits_at, program_for, sequence_of

EXPECTED = np.load(tiny.DATA / "qwen_vision.npz")
TOLERANCE = 0.01
LOGIT_TOLERANCE = 0.02  # Plain RoPE in place of M-RoPE is off by 0.13 or more.
SPANS = (ImageSpan(6, 3, 5), ImageSpan(27, 3, 2))
REAL_TOWER = qwen_vision.TOWER | {
    "depth": 27,
    "hidden_size": 1152,
    "intermediate_size": 4304,
    "num_heads": 16,
    "patch_size": 16,
    "out_hidden_size": 2048,
    "num_position_embeddings": 2304,
    "deepstack_visual_indexes": [8, 16, 24],
}
REAL_TEXT = {
    "model_type": "qwen3_vl_moe",
    "hidden_size": 2048,
    "num_hidden_layers": 48,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "head_dim": 128,
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "vocab_size": 151936,
    "rope_theta": 5000000,
    "rope_scaling": {"mrope_section": [24, 20, 20], "rope_type": "default"},
}


def write(folder, name, form):
    """Returns the paths of a model and of its tower."""
    if form == "gguf":
        mmproj = qwen_vision.write_mmproj(folder / "mmproj.gguf", name)
        return qwen_vision.write_gguf(folder / "model.gguf", name), mmproj
    if form == "ollama":
        return (qwen_vision.write_ollama(folder / "model.gguf", name),) * 2
    return (qwen_vision.write(folder, name),) * 2


def embeddings(tower, kernels=None, quant="none"):
    run = towers.runner(tower, kernels, quant)
    return np.concatenate([tower.encode(picture, run) for picture in qwen_vision.pictures()])


def graph_of(path, tower_path=None):
    return build_graph(open_checkpoint(path), tower=open_tower(tower_path or path)).graph


def logits(program, name, vectors=None, chunk=None):
    """Without `vectors`, the images have the embeddings of transformers."""
    tokens = EXPECTED[f"{name} tokens"].tolist()
    vectors = EXPECTED[f"{name} embeddings"] if vectors is None else vectors
    return towers.logits_with(program, tokens, SPANS, vectors, STORED_POSITIONS, chunk)


def distance(actual, expected):
    return np.abs(log_softmax(actual) - log_softmax(expected)).max()


@pytest.fixture(scope="module")
def real_size(tmp_path_factory):
    """A folder with the tower of Qwen3-VL-30B-A3B, whose weights are holes."""
    folder = tmp_path_factory.mktemp("real")
    shapes = qwen_vision.tower_shapes(REAL_TOWER)
    arrays = {f"model.visual.{name}": ("BF16", shape) for name, shape in shapes.items()}
    sparse.write_holes(folder / "model.safetensors", arrays)
    config = {"model_type": "qwen3_vl_moe", "vision_config": REAL_TOWER}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("form", ["safetensors", "gguf", "ollama"])
@pytest.mark.parametrize("name", MODELS)
def test_two_images_and_text_after_them(tmp_path, name, form):
    path, tower_path = write(tmp_path, name, form)
    tower = open_tower(tower_path)
    vectors = embeddings(tower)
    assert np.abs(vectors - EXPECTED[f"{name} embeddings"]).max() < TOLERANCE
    program = program_for(build_graph(open_checkpoint(path), tower=tower).graph)
    assert distance(logits(program, name, vectors), EXPECTED[f"{name} logits"]) < LOGIT_TOLERANCE


def test_heads_of_the_real_width_on_every_kernel_set(tmp_path, kernels):
    vectors = embeddings(open_tower(qwen_vision.write(tmp_path, "qwen3vl")), kernels)
    assert np.abs(vectors - EXPECTED["qwen3vl embeddings"]).max() < TOLERANCE


@pytest.mark.parametrize(
    ("kind", "quant", "tolerance"),
    [("BF16", "none", TOLERANCE), ("Q8_0", "none", 0.2), ("F16", "q8_0", 0.2)],
)
def test_the_types_of_an_mmproj(tmp_path, kind, quant, tolerance):
    tower = open_tower(qwen_vision.write_mmproj(tmp_path / "mmproj.gguf", "qwen3vlmoe", kind=kind))
    vectors = embeddings(tower, quant=quant)
    assert np.abs(vectors - EXPECTED["qwen3vlmoe embeddings"]).max() < tolerance


@pytest.mark.parametrize("name", MODELS)
def test_chunks_that_cut_the_images_give_the_same_bits(tmp_path, name):
    program = program_for(graph_of(qwen_vision.write(tmp_path, name)))
    assert np.array_equal(logits(program, name, chunk=7), logits(program, name))


@pytest.mark.parametrize("name", ["qwen3vlmoe", "qwen35"])
def test_a_split_gives_the_same_bits(tmp_path, name):
    path = qwen_vision.write(tmp_path, name, mtp=name == "qwen35")
    graph = build_graph(open_checkpoint(path, mtp=True), tower=open_tower(path)).graph
    split = split_program(graph, [device_for(), device_for()], [1])
    assert np.array_equal(logits(split, name, chunk=30), logits(program_for(graph), name))


@pytest.mark.parametrize("name", ["qwen3vl", "qwen35"])
def test_text_has_the_same_bits_with_a_tower_and_without(tmp_path, name, kernels):
    path = qwen_vision.write(tmp_path, name)
    seeing = program_for(graph_of(path), kernels)
    blind = program_for(build_graph(open_checkpoint(path)).graph, kernels)
    text = (tiny.PROMPT[:20], range(20))
    assert np.array_equal(logits_at(seeing, *text), logits_at(blind, *text))


@pytest.mark.parametrize("place", ["checkpoint", "own file"])
def test_the_mtp_head_follows_the_images(tmp_path, place):
    path = qwen_vision.write(tmp_path / "model", "qwen35", mtp=place == "checkpoint")
    draft = None
    if place == "own file":
        draft = open_checkpoint(drafts.write_mtp_gguf(tmp_path / "mtp.gguf"))
    model = build_graph(open_checkpoint(path, mtp=True), draft, tower=open_tower(path))
    program = program_for(model.graph)
    *tokens, root = EXPECTED["qwen35 tokens"].tolist()
    towers.logits_with(program, tokens, SPANS, EXPECTED["qwen35 embeddings"], [0])

    sequence = sequence_of([*tokens, root])
    sequence.images = SPANS
    before_sampling = model.graph.ops[model.graph.passes[model.draft_model.first_pass][-2]]
    (found,) = program.trace([Row(root, len(tokens), output=True)], [sequence], before_sampling)
    assert distance(found[0], EXPECTED["draft logits"]) < LOGIT_TOLERANCE


def test_experts_as_transformers_5_saves_them(tmp_path):
    tensors = qwen_vision.weights("qwen3vlmoe", by_inputs=False)
    program = program_for(graph_of(qwen_vision.write(tmp_path, "qwen3vlmoe", tensors=tensors)))
    assert distance(logits(program, "qwen3vlmoe"), EXPECTED["qwen3vlmoe logits"]) < LOGIT_TOLERANCE


def test_transposed_experts_in_fp8(tmp_path):
    packed = qwen_vision.weights("qwen3vlmoe")
    name = "model.language_model.layers.0.mlp.experts.down_proj"
    experts = [quantizers.fp8(matrix) for matrix in packed[name]]
    packed[name] = np.stack([arrays["weight"] for arrays, _ in experts])
    packed[f"{name}_scale_inv"] = np.stack([arrays["weight_scale"] for arrays, _ in experts])
    changes = {"quantization_config": {"quant_method": "fp8"}}
    path = qwen_vision.write(tmp_path, "qwen3vlmoe", tensors=packed, changes=changes, dtype=None)
    tensors = graph_of(path).tensors.values()
    (stack,) = (tensor for tensor in tensors if tensor.type is WeightType.Q8_0)
    expected = np.concatenate([decoded.T for _, decoded in experts])
    np.testing.assert_allclose(stack.to_array(), expected, atol=np.abs(expected).max() / 200)


@pytest.mark.parametrize("max_tokens", [None, 16384, 100_000])
def test_grids_are_those_of_the_published_processor(real_size, max_tokens, monkeypatch):
    assert open_tower(real_size, max_tokens).max_patches < 1 << 16  # as a GPU demands
    monkeypatch.setattr("lucebox.models.vision.qwen.MAX_PATCHES", 1 << 20)
    tower = open_tower(real_size, max_tokens)
    assert tower.max_tokens == (16384 if max_tokens else 1024)
    grids = [list(tower.layout(Size(*size))[1]) for size in qwen_vision.SIZES]
    assert grids == EXPECTED[f"grids {tower.max_tokens}"].tolist()


@pytest.mark.parametrize("max_tokens", [1, 7, 64, 70, 150])
def test_no_size_passes_a_low_limit(real_size, max_tokens):
    tower = open_tower(real_size, max_tokens)
    assert all(0 < tower.layout(Size(*size))[1].cells <= max_tokens for size in qwen_vision.SIZES)


def test_the_layout_is_what_the_processor_writes(tmp_path):
    path = qwen_vision.write(tmp_path)
    tower = open_tower(path)
    layout = tower.layout(Size(*qwen_vision.PICTURE_SIZES[0]))
    tokens, _ = towers.prompt_with(tower, open_checkpoint(path).load_tokenizer(), "", layout, "")
    expected = EXPECTED["qwen35 tokens"].tolist()
    assert tokens == expected[expected.index(VISION_START) :][: len(tokens)]


def test_where_the_limits_come_from(tmp_path):
    path = qwen_vision.write(tmp_path)
    assert open_tower(path, 5000).max_tokens == 64
    processor = qwen_vision.PROCESSOR | {"min_pixels": 9 * 64, "max_pixels": 20 * 64}
    (path / "preprocessor_config.json").write_text(json.dumps(processor))
    assert open_tower(path).max_tokens == 20
    assert open_tower(path).layout(Size(1, 1))[1] == (3, 3)

    no_limits = {"vision.image_min_pixels": None, "vision.image_max_pixels": None}
    tower = open_tower(qwen_vision.write_mmproj(tmp_path / "mmproj.gguf", changes=no_limits))
    assert tower.max_tokens == 1024
    assert tower.layout(Size(1, 1))[1] == (8, 8)


@pytest.mark.parametrize("size", [(201, 1), (10, 2001)])
def test_an_extreme_ratio_is_refused(real_size, size):
    with pytest.raises(RequestError, match=f"{size[0]}x{size[1]} .* at most 200 times the other"):
        open_tower(real_size).layout(Size(*size))


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"deepstack_visual_indexes": [2]}, r"must rise and stay below 2, but are \[2\]"),
        ({"deepstack_visual_indexes": []}, "with the tensor visual.deepstack_merger_list.0"),
        ({"deepstack_visual_indexes": [0, 1]}, "deepstack_merger_list.1.norm.* is missing"),
        ({"num_position_embeddings": 24}, "24 position embeddings are no square"),
        ({"num_heads": 16}, "cannot share a head of 2"),
        ({"hidden_act": "silu"}, "vision_config.hidden_act"),
        ({"temporal_patch_size": 1}, "patch_embed.proj.weight is .* but the config implies"),
    ],
)
def test_a_tower_that_would_run_wrongly_is_refused(tmp_path, changes, complaint):
    changes = {"vision_config": MODELS["qwen3vlmoe"].tower | changes}
    with pytest.raises(CheckpointError, match=complaint):
        open_tower(qwen_vision.write(tmp_path, "qwen3vlmoe", changes=changes))


def test_the_other_familys_mmproj_is_refused(tmp_path):
    model = qwen_vision.write_gguf(tmp_path / "model.gguf", "qwen35")
    with pytest.raises(CheckpointError, match=r"is for a qwen3vl model, but .* is qwen35"):
        graph_of(model, qwen_vision.write_mmproj(tmp_path / "mmproj.gguf", "qwen3vlmoe"))


def test_too_few_sections_are_refused(tmp_path):
    model = qwen_vision.write_gguf(tmp_path / "m.gguf", changes={"rope.dimension_sections": [4]})
    with pytest.raises(CheckpointError, match=r"mrope_section needs 3 numbers, but is \[4\]"):
        graph_of(model, qwen_vision.write_mmproj(tmp_path / "mmproj.gguf"))


@pytest.mark.parametrize("device_name", ["cpu", "cuda"])
def test_the_engine_accepts_the_real_sizes(real_size, device_name):
    tower = open_tower(real_size)
    text = build_graph(MetaCheckpoint.of(Path("model"), REAL_TEXT), tower=tower).graph
    with closing(MetaDevice(device_name)) as device:
        recipe = TowerRecipe(tower, load_settings(), device)
        assert recipe.memory_bytes - weights_memory(device, recipe.tensors) < 0.4e9
        tensors = quantized(text.tensors.values(), "q8_0")
        assert program_memory(device, text, tensors, LIMITS).working > 0
    assert all(
        t.type is WeightType.Q8_0 for t in recipe.tensors if not (t.is_vector or t.keep_type)
    )
