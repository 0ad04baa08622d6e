"""A checkpoint that cannot be run correctly is refused, by name."""

import json
import random

import gguf
import numpy as np
import pytest

from lucebox.checkpoint.gguf_tensors import TYPE_NAMES
from lucebox.errors import CheckpointError, LuceboxError
from support import tiny
from support.stepping import load


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        ({"model_type": "mamba"}, "architecture 'mamba' is not supported"),
        ({"hidden_act": "gelu"}, "hidden_act = 'gelu' is not supported"),
        ({"attention_bias": True}, "attention_bias"),
        ({"quantization_config": {"quant_method": "hqq"}}, "hqq"),
        ({"rope_scaling": {"rope_type": "longrope"}}, "'longrope' is not supported"),
        ({"partial_rotary_factor": 0.5}, "part of a head"),
        ({"model_type": "smollm3", "use_sliding_window": True}, "use_sliding_window"),
        ({"hidden_size": "wide"}, "hidden_size"),
        ({"num_attention_heads": 0}, "num_attention_heads"),
        ({"num_key_value_heads": 3}, "multiple of num_key_value_heads"),
        (
            {"intermediate_size": 128},
            r"gate_proj.weight is \[96, 64\], but the config implies \[128, 64\]",
        ),
        ({"num_hidden_layers": 3}, "layers.2.input_layernorm.weight is missing"),
        ({"num_hidden_layers": 1}, "with the tensor model.layers.1"),
        ({"tie_word_embeddings": False}, "lm_head.weight is missing"),
    ],
)
def test_an_unsupported_or_wrong_config(tmp_path, change, complaint):
    folder = tiny.write_safetensors(tmp_path, tiny.BASE | change, tensors=tiny.weights(tiny.BASE))
    with pytest.raises(CheckpointError, match=complaint):
        load(folder)


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("config.json", "{", "config.json is not valid JSON"),
        ("config.json", None, "cannot read .*config.json"),
        ("tokenizer.json", "{}", "the tokenizer is damaged"),
        ("tokenizer.json", None, "cannot read .*tokenizer.json"),
        ("model-00002-of-00002.safetensors", None, "cannot read .*00002.safetensors"),
        ("model-00002-of-00002.safetensors", "version https://git-lfs", "only a Git LFS pointer"),
        ("model.safetensors.index.json", json.dumps({"weight_map": {"a": "../a"}}), "own folder"),
        ("model.safetensors.index.json", None, "no model.safetensors"),
    ],
)
def test_a_missing_or_damaged_file(tmp_path, name, content, complaint):
    path = tiny.write_safetensors(tmp_path, shards=2) / name
    if content is None:
        path.unlink()
    else:
        path.write_text(content)
    with pytest.raises(CheckpointError, match=complaint):
        load(tmp_path)


def test_a_chat_template_that_is_not_utf8(tmp_path):
    (tiny.write_safetensors(tmp_path) / "chat_template.jinja").write_text(tiny.TEMPLATE, "utf-16")
    with pytest.raises(CheckpointError, match=r"chat_template\.jinja is not UTF-8"):
        load(tmp_path)


def test_gguf_types_have_the_names_that_the_gguf_package_gives_them():
    # A later release of the package may add types at the end.
    known = {t.value: t.name for t in gguf.GGMLQuantizationType if t.value <= max(TYPE_NAMES)}
    assert known.items() <= TYPE_NAMES.items()


def add_lm_head(type_name):
    ggml_type = gguf.GGMLQuantizationType[type_name]
    _, block_bytes = gguf.GGML_QUANT_SIZES[ggml_type]
    data = np.zeros((tiny.BASE["vocab_size"], block_bytes), np.uint8)
    return lambda writer: writer.add_tensor("output.weight", data, raw_dtype=ggml_type)


@pytest.mark.parametrize(
    ("edit", "complaint"),
    [
        (add_lm_head("TQ2_0"), "lm_head.weight has the type TQ2_0"),
        (lambda w: w.add_tensor("blk.0.attn_q.bias", np.ones(64, np.float32)), "q_proj.bias"),
        (lambda w: w.add_expert_count(8), "num_experts = 8"),
        (lambda w: w.add_tokenizer_pre("chameleon"), "pre-tokenizer 'chameleon'"),
        (lambda w: w.add_tokenizer_model("bert"), "tokenizer model 'bert'"),
    ],
)
def test_an_unsupported_gguf(tmp_path, edit, complaint):
    with pytest.raises(CheckpointError, match=complaint):
        load(tiny.write_gguf(tmp_path / "m.gguf", edit=edit))


def test_a_missing_or_renamed_part(tmp_path):
    first = tiny.write_gguf(tmp_path / "m.gguf", split=8)
    (tmp_path / "m-00003-of-00003.gguf").unlink()
    with pytest.raises(CheckpointError, match=r"cannot read .*m-00003-of-00003\.gguf"):
        load(first)
    with pytest.raises(CheckpointError, match="one of 3 parts"):
        load(first.rename(tmp_path / "m.gguf"))


@pytest.fixture(params=["gguf", "safetensors"])
def model_and_file(request, tmp_path):
    if request.param == "gguf":
        path = tiny.write_gguf(tmp_path / "m.gguf")
        return path, path
    return tiny.write_safetensors(tmp_path), tmp_path / "model.safetensors"


def test_a_file_cut_off_anywhere(model_and_file):
    model, file = model_and_file
    data = file.read_bytes()
    for size in (0, 3, 8, 30, 500, 3000, 7000, len(data) // 2, len(data) - 1):
        file.write_bytes(data[:size])
        with pytest.raises(CheckpointError, match=r"cut off|not a GGUF"):
            load(model)


def test_a_damaged_header_never_crashes(model_and_file):
    model, file = model_and_file
    data = file.read_bytes()
    rng = random.Random(0)
    refused = 0
    header_end = data.index(b"blk.1.ffn_down") if file.suffix == ".gguf" else data.index(b"}}")
    for _ in range(250):
        damaged = bytearray(data)
        damaged[rng.randrange(header_end)] = rng.choice([0, 1, 48, 57, 127, 255])
        file.write_bytes(damaged)
        try:
            load(model, max_ctx=64)
        except LuceboxError as error:
            refused += 1
            assert str(error)
    assert refused > 50
