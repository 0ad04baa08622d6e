"""llama.cpp runs the tests' Qwen files with images, so a fault in them cannot hide ours."""

import numpy as np
import pytest

from lucebox.models import build_graph, open_checkpoint
from lucebox.models.vision import open_tower
from lucebox.pictures import Size
from support import mtmd, qwen_vision, towers, vision
from support.stepping import log_softmax, program_for

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", qwen_vision.MODELS)
def test_llama_cpp_finds_the_same_logits_after_two_images(tmp_path, name):
    # Beyond an axis's section llama.cpp leaves a pair unrotated, so the dense models' are used.
    sections = [*qwen_vision.MODELS[name.removesuffix("moe")].mrope_section, 0]
    changes = {"rope.dimension_sections": sections}
    path = qwen_vision.write_gguf(tmp_path / "model.gguf", name, changes=changes)
    mmproj = qwen_vision.write_mmproj(tmp_path / "mmproj.gguf", name, kind="F32")
    images = [vision.image(40, 24), vision.image(16, 24)]  # Neither engine has to scale these.
    # With deepstack after the last layer, llama.cpp can only give logits for a chunk of one token.
    prompt = f"Is{mtmd.MARKER}like{mtmd.MARKER}"
    expected = mtmd.last_logits(path, mmproj, prompt, images, token_limits=(4, 64))

    checkpoint = open_checkpoint(path)
    tower = open_tower(mmproj)
    first, second = (tower.layout(Size(*image.size)) for image in images)
    layout = [*first, "like", *second]
    tokens, spans = towers.prompt_with(tower, checkpoint.load_tokenizer(), "Is", layout, "")
    embeddings = np.concatenate([towers.embeddings_of(tower, image) for image in images])
    program = program_for(build_graph(checkpoint, tower=tower).graph)
    (found,) = towers.logits_with(program, tokens, spans, embeddings, [len(tokens) - 1])
    assert np.abs(log_softmax(found) - log_softmax(expected)).max() < 0.04
