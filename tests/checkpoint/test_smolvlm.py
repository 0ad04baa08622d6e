"""SmolVLM with seeded weights against transformers, whose outputs are stored."""

import json

import numpy as np
import pytest

from lucebox.checkpoint.quantize import quantized
from lucebox.engine import KvType, WeightType
from lucebox.models import build_graph, open_checkpoint
from lucebox.models.vision import open_tower
from lucebox.pictures import Size
from support import tiny, towers, vision, vision_gguf
from support.stepping import IS_SLOW, load, log_softmax, program_for

EXPECTED = dict(np.load(tiny.DATA / "smolvlm_tiny.npz"))
SMALL = vision.ENCODED_SIZES[0]
SIZES = [SMALL] if IS_SLOW else vision.ENCODED_SIZES
TOLERANCE = 0.01  # Embeddings have a deviation of about 2, and keys and values are halves.


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    root = tmp_path_factory.mktemp("smolvlm")
    return {name: vision.write_variant(root / name, name) for name in vision.VARIANTS}


def prompt_for(tower, tokenizer, size):
    return towers.prompt_with(
        tower, tokenizer, vision.BEFORE, tower.layout(Size(*size)), vision.AFTER
    )


def assert_like_transformers(model_path, tower_path, variant, sizes):
    tower = open_tower(tower_path)
    checkpoint = open_checkpoint(model_path)
    tokenizer = checkpoint.load_tokenizer()
    program = program_for(build_graph(checkpoint, tower=tower).graph)
    run = towers.runner(tower)
    for size in sizes:
        embeddings = tower.encode(vision.image(*size), run)
        expected = EXPECTED[f"{variant} embeddings {size}"]
        np.testing.assert_allclose(embeddings, expected, atol=TOLERANCE)
        tokens, spans = prompt_for(tower, tokenizer, size)
        (logits,) = towers.logits_with(program, tokens, spans, embeddings, [len(tokens) - 1])
        expected = EXPECTED[f"{variant} logits {size}"]
        np.testing.assert_allclose(log_softmax(logits), log_softmax(expected), atol=TOLERANCE)


@pytest.mark.parametrize("variant", vision.VARIANTS)
def test_the_tokens_of_many_sizes(folders, variant):
    tower = open_tower(folders[variant])
    tokenizer = open_checkpoint(folders[variant]).load_tokenizer()
    prompts = [prompt_for(tower, tokenizer, size)[0] for size in vision.LAID_OUT_SIZES]
    assert np.concatenate(prompts).tolist() == EXPECTED[f"{variant} tokens"].tolist()
    assert max(prompt.count(vision.IMAGE_TOKEN) for prompt in prompts) == tower.max_tokens


@pytest.mark.parametrize("variant", vision.VARIANTS)
def test_embeddings_and_logits(folders, variant):
    assert_like_transformers(folders[variant], folders[variant], variant, SIZES)


@pytest.mark.parametrize(("kind", "swapped"), [("F32", False), ("F16", True), ("BF16", False)])
def test_an_mmproj_beside_a_llama_gguf(folders, tmp_path, kind, swapped):
    folder = folders["plain"]
    model = vision_gguf.write_language_model(tmp_path / "model.gguf", folder)
    mmproj = vision_gguf.write_mmproj(tmp_path / "mmproj.gguf", folder, kind=kind, swapped=swapped)
    assert_like_transformers(model, mmproj, "plain", [SMALL])


@pytest.mark.parametrize("kind", [None, "F16", "Q8_0"])
def test_each_form_runs_in_eight_bits_with_a_padded_mlp(folders, tmp_path, kind):
    path = folders["plain"]
    if kind:
        path = vision_gguf.write_mmproj(tmp_path / "mmproj.gguf", path, kind=kind)
    tower = open_tower(path)
    tensors = quantized(tower.graph.tensors.values(), "q8_0")
    in_layers = [tensor for tensor in tensors if ".layers." in tensor.name and not tensor.is_vector]
    assert {tensor.type for tensor in in_layers} == {WeightType.Q8_0}
    expected = EXPECTED[f"plain embeddings {SMALL}"]
    error = towers.embeddings_of(tower, vision.image(*SMALL), quant="q8_0") - expected
    assert np.linalg.norm(error) < 0.03 * np.linalg.norm(expected)


def test_files_that_do_not_give_the_longest_edge(folders, tmp_path):
    def as_in_old_files(writer):
        del writer.kv_data[0]["clip.vision.preproc_image_size"]

    mmproj = vision_gguf.write_mmproj(tmp_path / "old.gguf", folders["plain"], edit=as_in_old_files)
    folder = vision.write_smolvlm(tmp_path / "folder")
    (folder / "preprocessor_config.json").unlink()
    expected = open_tower(folders["plain"]).layout(Size(640, 480))
    assert open_tower(mmproj).layout(Size(640, 480)) == expected
    assert open_tower(folder).layout(Size(640, 480)) == expected


# The image is about twice as high as wide. It has 9, 7 or 3 tiles, or stays whole.
@pytest.mark.parametrize(("max_tokens", "edge"), [(35, 48), (27, 32), (11, 16), (1, 16)])
def test_max_tokens_acts_as_a_shorter_longest_edge(folders, max_tokens, edge):
    tower = open_tower(folders["plain"], max_tokens)
    embeddings = towers.embeddings_of(tower, vision.image(67, 131))
    np.testing.assert_allclose(embeddings, EXPECTED[f"edge {edge}"], atol=TOLERANCE)


@pytest.mark.parametrize("max_tokens", [1, 8, 12, 27, 40, 67, 68, 10**9])
def test_no_image_has_more_than_max_tokens(folders, max_tokens):
    tower = open_tower(folders["plain"], max_tokens)
    layouts = [tower.layout(Size(*size)) for size in vision.LAID_OUT_SIZES]
    counts = [sum(grid.cells for grid in layout[1::2]) for layout in layouts]
    assert max(counts) == tower.max_tokens <= max(max_tokens, vision.TOKENS_PER_TILE)


def test_equal_tiles_are_encoded_once(folders):
    tower = open_tower(folders["plain"])
    run = towers.runner(tower)
    passes = []

    def counted(pass_index, grid, inputs):
        passes.append(pass_index)
        return run(pass_index, grid, inputs)

    embeddings = tower.encode(vision.image(1, 1), counted)
    assert embeddings.shape == (17 * vision.TOKENS_PER_TILE, tower.hidden_size)
    assert passes == [0, 1]


@pytest.mark.parametrize(("quant", "kv_type"), [("none", KvType.F32), ("q8_0", KvType.F16)])
def test_only_the_original_weights_get_an_f32_cache(folders, quant, kv_type):
    model = load(folders["plain"], quant=quant, device="cpu")
    assert model.plan.limits.kv_types.keys == kv_type


def test_the_template_and_the_end_of_a_turn(folders):
    tokenizer = open_checkpoint(folders["plain"]).load_tokenizer()
    assert tokenizer.templates == {"default": vision.TEMPLATE}
    assert vision.END_OF_UTTERANCE in tokenizer.stop_tokens


def test_the_language_models_config_may_omit_llamas_defaults(tmp_path):
    text = vision.TEXT_CONFIG | {"num_attention_heads": 32, "head_dim": 2}
    folder = vision.write_smolvlm(tmp_path, vision.CONFIG | {"text_config": text})
    del text["num_attention_heads"]
    (folder / "config.json").write_text(json.dumps(vision.CONFIG | {"text_config": text}))
    assert build_graph(open_checkpoint(folder)).config.num_attention_heads == 32
