"""llama.cpp reads the tests' Gemma 4 mmproj files, so a fault in them cannot hide ours."""

import numpy as np
import pytest

from lucebox.models.vision import open_tower
from support import gemma_vision, mtmd, towers
from support.gemma_vision import BUDGET, VARIANTS

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_finds_the_same_embeddings(tmp_path, name):
    model = gemma_vision.write_gguf(tmp_path / "model.gguf", VARIANTS[name])
    mmproj = gemma_vision.write_mmproj(tmp_path / "mmproj.gguf", VARIANTS[name])
    tower = open_tower(mmproj, BUDGET)
    side = tower.config.token_size
    image = gemma_vision.image(10 * side, 7 * side)  # Neither engine has to scale this.
    expected = mtmd.embeddings(model, mmproj, image, token_limits=(BUDGET, BUDGET))
    np.testing.assert_allclose(towers.embeddings_of(tower, image), expected, atol=0.005)
