"""A vision tower that cannot be run correctly is refused, by name."""

import copy
import json

import numpy as np
import pytest

from lucebox.errors import CheckpointError
from lucebox.models import build_graph, open_checkpoint
from lucebox.models.vision import open_tower
from lucebox.pictures import Size
from support import tiny, vision, vision_gguf

FC1 = "model.vision_model.encoder.layers.1.mlp.fc1"


@pytest.fixture
def folder(tmp_path):
    return vision.write_smolvlm(tmp_path / "model")


def rewrite(folder, key, value):
    """Writes the folder's settings with one value changed."""
    config = copy.deepcopy(vision.CONFIG | {"image_processor": vision.PREPROCESSOR})
    *parents, last = key.split(".")
    level = config
    for name in parents:
        level = level[name]
    level[last] = value
    (folder / "preprocessor_config.json").write_text(json.dumps(config.pop("image_processor")))
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("model_type", "llava", "a vision tower of the type 'llava' is not supported"),
        ("vision_config", [], "vision_config must be a JSON object"),
        ("vision_config.hidden_act", "relu", "vision_config.hidden_act: .*gelu_pytorch_tanh"),
        ("vision_config.hidden_size", "wide", "vision_config.hidden_size: .*integer"),
        ("vision_config.num_attention_heads", 3, "a width of 32 cannot have 3 heads"),
        ("vision_config.num_hidden_layers", 3, "layers.2.layer_norm1.bias is missing"),
        ("vision_config.num_hidden_layers", 1, "with the tensor vision_model.encoder.layers.1"),
        ("vision_config.intermediate_size", 64, r"fc1.weight is \[40, 32\], but .* \[64, 32\]"),
        ("scale_factor", 3, "4 patches along a tile cannot be joined by 3"),
        ("image_processor.max_image_size.longest_edge", 32, "cuts tiles of 32 pixels"),
        ("image_processor.max_image_size.longest_edge", 17, "must be even, not 17"),
        ("image_processor.size.longest_edge", 4000, "4000 is over 16 tiles"),
        ("image_processor.image_std", [1, 0, 1], "image_processor.image_std: .*greater than 0"),
        ("image_processor.do_resize", False, "image_processor.do_resize"),
        ("quantization_config", {"quant_method": "hqq"}, "hqq"),
    ],
)
def test_an_unsupported_or_wrong_config(folder, key, value, complaint):
    rewrite(folder, key, value)
    with pytest.raises(CheckpointError, match=complaint):
        open_tower(folder)


def test_no_value_in_a_config_causes_another_kind_of_error(folder):
    keys = [
        *vision.CONFIG,
        *(f"vision_config.{key}" for key in vision.VISION_CONFIG),
        *(f"image_processor.{key}" for key in [*vision.PREPROCESSOR, "resample"]),
    ]
    refused = 0
    for key in keys:
        for value in (None, 0, 1, 2**24, "x", [2, 2], {"longest_edge": 1}):
            rewrite(folder, key, value)
            try:
                assert open_tower(folder).layout(Size(30, 20))
            except CheckpointError:
                refused += 1
    assert refused > len(keys)


@pytest.mark.parametrize(
    ("key", "value", "complaint"),
    [
        ("clip.projector_type", "ldpv2", "a vision tower of the type 'ldpv2' is not supported"),
        ("clip.vision.attention.head_count", None, "the key clip.vision.attention.head_count is"),
        ("clip.vision.projection_dim", None, "clip.vision.projection_dim"),
        ("clip.vision.block_count", 0, "clip.vision.block_count: .*greater than 0"),
    ],
)
def test_a_wrong_or_missing_key_of_an_mmproj(folder, key, value, complaint):
    def edit(writer):
        if value is None:
            del writer.kv_data[0][key]
        else:
            writer.kv_data[0][key].value = value

    with pytest.raises(CheckpointError, match=complaint):
        open_tower(vision_gguf.write_mmproj(folder / "mmproj.gguf", folder, edit=edit))


def test_a_cut_off_mmproj(folder):
    path = vision_gguf.write_mmproj(folder / "mmproj.gguf", folder)
    path.write_bytes(path.read_bytes()[:-100])
    with pytest.raises(CheckpointError, match="cut off"):
        open_tower(path)


def test_a_tensor_of_an_unsupported_type(tmp_path):
    tensors = vision.weights()
    tensors[f"{FC1}.weight"] = tensors[f"{FC1}.weight"].astype(np.int8)
    with pytest.raises(CheckpointError, match=r"fc1\.weight has the type I8"):
        open_tower(vision.write_smolvlm(tmp_path, tensors=tensors, dtype=None))


def test_a_tower_for_another_model(folder, tmp_path):
    model = open_checkpoint(tiny.write_safetensors(tmp_path / "odd", tiny.FAMILIES["odd"]))
    with pytest.raises(CheckpointError, match="a hidden size of 64, but odd has 42"):
        build_graph(model, tower=open_tower(folder))


def test_a_model_without_a_tower_has_none(tiny_model, tmp_path):
    assert open_tower(tiny_model) is None
    assert open_tower(tiny.write_gguf(tmp_path / "model.gguf")) is None
