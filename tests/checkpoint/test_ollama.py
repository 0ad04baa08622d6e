"""Ollama's store, and the ways in which its converter's files differ from llama.cpp's."""

import re

import numpy as np
import pytest

from lucebox.errors import CheckpointError
from lucebox.models import build_graph, open_checkpoint
from support import convert, families, sparse, tiny, vision, vision_gguf
from support.serving import daemon
from support.stepping import load
from support.stores import LIBRARY, pull

PARAMS = {"temperature": 0.25, "top_k": 7, "repeat_penalty": 1.5, "stop": ["<|im_end|>"]}


@pytest.fixture
def store(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OLLAMA_MODELS")
    return tmp_path / ".ollama/models"


@pytest.fixture
def weights(tmp_path):
    return tiny.write_gguf(tmp_path / "m.gguf").read_bytes()


@pytest.mark.parametrize(
    ("manifest", "typed", "name"),
    [
        (f"{LIBRARY}/tiny/1b", "tiny:1b", "tiny:1b"),
        (f"{LIBRARY}/tiny/1b", "library/Tiny:1B", "tiny:1b"),
        (f"{LIBRARY}/tiny/latest", "tiny", "tiny:latest"),
        ("registry.ollama.ai/someone/tiny/q8", "someone/tiny:q8", "someone/tiny:q8"),
        ("hf.co/owner/tiny-GGUF/Q8_0", "hf.co/owner/tiny-GGUF:Q8_0", "hf.co/owner/tiny-GGUF:Q8_0"),
    ],
)
def test_a_model_is_found_by_its_name(store, weights, manifest, typed, name):
    blob = pull(store, manifest, model=weights, params=PARAMS)
    pull(store, f"{LIBRARY}/aaa/custom", model=weights, params={"temperature": 2})
    checkpoint = load(typed).checkpoint
    assert (checkpoint.path, checkpoint.name) == (blob, name)
    assert checkpoint.generation_config == {"temp": 0.25, "top_k": 7, "penalty_repeat": 1.5}


def test_a_projector_layer_is_the_models_tower(store, tmp_path):
    source = vision.write_smolvlm(tmp_path / "source")
    model = vision_gguf.write_language_model(tmp_path / "m.gguf", source)
    projector = vision_gguf.write_mmproj(tmp_path / "p.gguf", source).read_bytes()
    blob = pull(store, f"{LIBRARY}/tiny/1b", model=model.read_bytes(), projector=projector)
    for loaded in (load("tiny:1b"), load(blob), load(model, mmproj="tiny:1b")):
        assert loaded.vision.tower.checkpoint.path.read_bytes() == projector


def test_a_blob_gets_its_name_from_the_manifests_if_there_are_any(store, weights, tmp_path):
    pull(store, f"{LIBRARY}/tiny/latest", model=weights)
    blob = pull(store, f"{LIBRARY}/tiny/z1b", model=weights)
    (store / "manifests" / LIBRARY / "tiny/damaged").write_text("{}")
    assert load(blob).checkpoint.name == "tiny:z1b"
    assert load(blob.rename(tmp_path / blob.name)).checkpoint.name == "Tiny Model"


def test_the_server_takes_the_name_and_the_parameters(tmp_path, weights, monkeypatch):
    monkeypatch.setenv("OLLAMA_MODELS", str(tmp_path / "store"))
    pull(tmp_path / "store", f"{LIBRARY}/tiny/1b", model=weights, params=PARAMS, system=b"Be kind.")
    with daemon("tiny:1b") as server:
        assert server.chat(max_tokens=2)["model"] == "tiny:1b"
        defaults = server.get("/props")["default_generation_settings"]
        assert (defaults["temperature"], defaults["top_k"]) == (0.25, 7)
        assert server.log().count("system prompt of Ollama's tiny:1b is not used") == 1


@pytest.mark.parametrize(
    ("layers", "complaint"),
    [({"params": {}}, "has no GGUF file"), ({"model": b"", "adapter": b"x"}, "LoRA adapter")],
)
def test_what_cannot_be_served_is_named(store, layers, complaint):
    pull(store, f"{LIBRARY}/tiny/1b", **layers)
    with pytest.raises(CheckpointError, match=complaint):
        load("tiny:1b")
    with pytest.raises(CheckpointError, match="`ollama pull tiny:2b`"):
        load("tiny:2b")


def test_a_manifest_cannot_point_outside_the_store(store, weights):
    pull(store, f"{LIBRARY}/tiny/1b", model=weights)
    manifest = store / "manifests" / LIBRARY / "tiny/1b"
    manifest.write_text(re.sub("sha256:[0-9a-f]+", "../../../m.gguf", manifest.read_text()))
    with pytest.raises(CheckpointError, match="is damaged: run `ollama pull tiny:1b`"):
        load("tiny:1b")


def graph_tensors(path):
    return {tensor.name: tensor.to_array() for tensor in load(path).plan.tensors}


def assert_same_weights(first, second):
    expected = graph_tensors(first)
    found = graph_tensors(second)
    assert expected.keys() == found.keys()
    for name, value in expected.items():
        np.testing.assert_array_equal(found[name], value, name)


@pytest.mark.parametrize("family", ["qwen35", "gemma4", "laguna"])
def test_towers_and_ollamas_names_change_nothing(tmp_path, family):
    def as_ollama(tensors):
        for name in ("v.blk.0.attn_q.weight", "mm.0.weight", "a.conv1d.0.weight"):
            tensors[name] = np.ones((2, 3, 4, 5), np.float32)
        if family == "laguna":
            for name in [name for name in tensors if ".attn_gate." in name]:
                tensors[name.replace("attn_gate", "attn_g")] = tensors.pop(name)

    plain = convert.write_gguf(tmp_path / "plain.gguf", family)
    assert_same_weights(plain, convert.write_gguf(tmp_path / "sha256-0", family, edit=as_ollama))


@sparse.needs_real_files
def test_lagunas_rope_is_read_in_ollamas_spelling(tmp_path):
    layout = sparse.described("gguf-layouts/laguna-xs-2.1")
    ollamas = {
        re.sub(r"rope\.(\w+)_swa", r"rope.swa.\1", key).replace("yarn_", ""): value
        for key, value in layout["metadata"].items()
    }
    expected, found = (
        build_graph(open_checkpoint(sparse.write_gguf(tmp_path / "m", keys, layout["tensors"])))
        for keys in (layout["metadata"], ollamas)
    )
    assert found.config == expected.config and found.config.rope_parameters.beta_fast == 64


@pytest.mark.parametrize("family", ["qwen35", "qwen35moe"])
def test_an_mtp_head_in_ollamas_form_is_the_same_head(tmp_path, family):
    def add_head(tensors):
        for name, shape in families.mtp_shapes(family).items():
            in_layer = name.removeprefix("mtp.layers.0.")
            if in_layer != name and ".experts." not in name:
                renamed = convert.gguf_name(family, f"model.layers.0.{in_layer}", 4)
                name_in_file = renamed.replace("blk.", "mtp.layers.")
            else:
                name_in_file = name
            tensors[name_in_file] = families.seeded(name, shape, zero_centred=True)

    plain = convert.write_gguf(tmp_path / "plain.gguf", family, mtp=True)
    blob = convert.write_gguf(tmp_path / "sha256-0", family, edit=add_head)
    assert load(blob).draft_model.kind == "mtp"
    expected, found = (list(graph_tensors(path).values()) for path in (plain, blob))
    for ours, theirs in zip(found, expected, strict=True):
        np.testing.assert_array_equal(ours, theirs)
