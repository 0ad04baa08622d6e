"""The layouts in which people save safetensors all give the same model."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from lucebox.checkpoint.locate import installed, locate
from lucebox.errors import CheckpointError
from lucebox.models import open_checkpoint
from support import families
from support.hub import serving_hub

MODEL = families.weights("qwen35")
HEAD = {name: families.seeded(name, shape) for name, shape in families.mtp_shapes("qwen35").items()}
FIRST = dict(list(MODEL.items())[::2])
SECOND = dict(list(MODEL.items())[1::2])
ONES = np.ones((3, 5), np.float32)
VISION = {"model.visual.patch_embed.weight": ONES}
INDEX = "model.safetensors.index.json"

# Each has the files that the index names, the other files, and those that are not to be fetched.
LAYOUTS = {
    "shards of any name": ({"a.safetensors": FIRST, "parts/b.safetensors": SECOND | HEAD}, {}, []),
    "an index beside model.safetensors": (
        {
            "model.safetensors": MODEL,
            "model_mtp.safetensors": HEAD,
            "model_visual.safetensors": VISION,
        },
        {},
        ["model_visual.safetensors"],
    ),
    "a head that no index names": ({}, {"model.safetensors": MODEL, "mtp.safetensors": HEAD}, []),
    "a head that repeats a tensor": (
        {"model-1.safetensors": MODEL},
        {"model_mtp.safetensors": HEAD | {"model.norm.weight": ONES}},
        [],
    ),
    "Mistral's duplicate": (
        {"model-1.safetensors": FIRST, "model-2.safetensors": SECOND | HEAD},
        {"consolidated.safetensors": MODEL},
        ["consolidated.safetensors"],
    ),
    "an index left over from a merge": (
        {"model-1.safetensors": VISION | FIRST},
        {"model.safetensors": MODEL | HEAD},
        ["model-1.safetensors"],
    ),
    "one file of another name": ({}, {"gptq_model-4bit-128g.safetensors": MODEL | HEAD}, []),
}


def write(folder, indexed, others):
    families.write(folder, "qwen35")
    (folder / "model.safetensors").unlink()
    for name, tensors in (indexed | others).items():
        (folder / name).parent.mkdir(exist_ok=True)
        save_file(tensors, folder / name)
    if indexed:
        weight_map = {tensor: name for name, tensors in indexed.items() for tensor in tensors}
        (folder / INDEX).write_text(json.dumps({"weight_map": weight_map}))
    return folder


def assert_holds(checkpoint, expected):
    assert checkpoint.tensors.keys() == expected.keys()
    for name, tensor in checkpoint.tensors.items():
        np.testing.assert_array_equal(tensor.to_array(), expected[name], name)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_is_fetched_without_waste_and_opens_whole(tmp_path, monkeypatch, layout):
    indexed, others, unwanted = LAYOUTS[layout]
    write(tmp_path / "hub/owner/m", indexed, others)
    models = tmp_path / "models"
    with serving_hub(tmp_path / "hub", monkeypatch):
        folder = locate("owner/m", models).fetch()
    fetched = {str(path.relative_to(folder)) for path in folder.rglob("*.safetensors")}
    assert fetched == {*indexed, *others} - set(unwanted)
    assert installed(models) == ["owner/m"] and locate("owner/m", models).path == folder
    assert_holds(open_checkpoint(folder, mtp=True), MODEL | HEAD)
    assert_holds(open_checkpoint(folder), MODEL)


@pytest.mark.parametrize(
    "tower",
    [
        "model.language_model.visual.blocks.0.attn.qkv.weight",
        "vision_tower.transformer.layers.0.attention.q_proj.weight",
        "multi_modal_projector.patch_merger.merging_layer.weight",
        "model.multi_modal_projector.linear_1.weight",
        "model.vision_embedder.patch_dense.weight",
        "model.embed_audio.embedding_projection.weight",
        "model.audio_tower.layers.0.norm_out.weight",
    ],
)
def test_a_tower_is_skipped(tmp_path, tower):
    folder = write(tmp_path, {}, {"model.safetensors": MODEL | {tower: ONES}})
    assert_holds(open_checkpoint(folder), MODEL)


def test_a_head_is_a_checkpoint_of_its_own(tmp_path):
    folder = write(tmp_path / "m", {}, {"model.safetensors": MODEL, "model_mtp.safetensors": HEAD})
    file = folder / "model_mtp.safetensors"
    assert_holds(open_checkpoint(*locate(str(file), tmp_path), mtp=True), HEAD)
    (tmp_path / "head").mkdir()
    file.rename(tmp_path / "head/mtp.safetensors")
    assert_holds(open_checkpoint(*locate("head", tmp_path), mtp=True), HEAD)


@pytest.mark.parametrize("name", ["consolidated.safetensors", "model-00001-of-00002.safetensors"])
def test_weights_that_are_not_a_whole_model_in_transformers_form_are_named(tmp_path, name):
    with pytest.raises(CheckpointError, match=f"no {INDEX} for {name}"):
        open_checkpoint(write(tmp_path, {}, {name: MODEL}))
