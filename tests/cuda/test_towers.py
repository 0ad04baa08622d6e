"""A vision tower on a GPU: its self-check, and its place in a split."""

from contextlib import closing
from pathlib import Path

import numpy as np
import pytest

from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.engine import Weights
from lucebox.errors import EngineError, LuceboxError
from lucebox.loader import devices
from lucebox.loader.vision import TowerRecipe
from lucebox.models.vision import Grid
from lucebox.models.vision.gemma_encoder import GemmaEncoderTower
from lucebox.models.vision.qwen import QwenTower
from lucebox.runtime.tower_program import TowerProgram
from lucebox.settings import load_settings
from support import gemma_vision, qwen_vision, vision
from support.image_prompts import FIRST, SECOND, TEXT, ask
from support.scheduling import PLAIN
from support.stepping import load

SMALL = {"max_ctx": 256, "cache_type_k": "f16", "cache_type_v": "f16"}
WRITERS = {
    "qwen3vl": lambda folder: qwen_vision.write(folder, "qwen3vlmoe"),
    "gemma": gemma_vision.write,
}


def embeddings(on):
    return on.instance.image_encoder.start(FIRST).embeddings.result(600)


def test_a_tower_is_checked_and_gives_what_the_cpu_does(rig, gpu, tmp_path, capsys):
    path = vision.write_smolvlm(tmp_path / "model")
    on = rig(path, cache_dir=tmp_path, image_max_tokens=4, **SMALL)
    assert capsys.readouterr().err.count("against the CPU") == 2
    assert on.model.vision.loader.device.name == gpu
    on_cpu = rig(path, device="cpu", image_max_tokens=4)
    np.testing.assert_allclose(embeddings(on), embeddings(on_cpu), atol=0.02)
    assert on.model.vision.tokens.identity != on_cpu.model.vision.tokens.identity


@pytest.mark.usefixtures("unchecked")
def test_a_tower_that_fails_its_self_check_costs_only_the_images(gpu, tmp_path, monkeypatch):
    def self_check(_, graph, *__):
        if any(name.startswith("vision_model") for name in graph.tensors):
            raise EngineError("it failed its self-check")

    monkeypatch.setattr(devices, "self_check", self_check)
    path = vision.write_smolvlm(tmp_path)
    with closing(load(path, **SMALL)) as model:
        assert model.device.name == gpu and "self-check" in model.no_vision.reason
    with pytest.raises(LuceboxError, match="failed its self-check"):
        load(path, mmproj=str(path), **SMALL)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tower_type", "model_type"), [(QwenTower, "qwen3_5"), (GemmaEncoderTower, "gemma4")]
)
def test_the_largest_image_keeps_to_the_limits_of_a_launch(dry_gpu, tower_type, model_type):
    sizes = {"hidden_size": 1152, "intermediate_size": 4304, "num_attention_heads": 16}
    layers = {"depth": 1, "num_hidden_layers": 1}
    config = {"model_type": model_type, "vision_config": sizes | layers}
    tower = tower_type(MetaCheckpoint.of(Path("unread"), config), 99999)
    recipe = TowerRecipe(tower, load_settings(), dry_gpu)
    with closing(Weights(dry_gpu, recipe.tensors, is_lazy=True)) as weights:
        weights.is_loaded = True
        program = TowerProgram(tower.graph, weights, recipe.limits)
        inputs = np.zeros((tower.max_patches, tower.config.patch_width + 1152), np.float32)
        assert len(program.run(0, Grid(1, len(inputs)), inputs)) == len(inputs)
        assert program.memory_bytes == recipe.memory_bytes


@pytest.mark.slow
@pytest.mark.usefixtures("unchecked")
@pytest.mark.parametrize("name", WRITERS)
def test_images_keep_their_bits_on_two_like_gpus(rig, emulator, monkeypatch, tmp_path, name):
    monkeypatch.setenv("EMULATED_GPUS", "86,86")
    path = WRITERS[name](tmp_path)

    def tokens(**settings):
        on = rig(path, **PLAIN, **settings)
        assert on.model.vision.loader.device.name == "cuda:0"
        return ask(on, TEXT * 4, FIRST, TEXT, SECOND, TEXT, count=3).sink.tokens

    assert tokens(device="cuda:0,cuda:1", chunk=None) == tokens(device="cuda:0", chunk=16)
    assert len(tokens(device="cpu,cuda:0")) == 3
