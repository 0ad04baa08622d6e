"""llama.cpp reads the tests' Gemma 4 mmproj files, so a fault in them cannot hide ours."""

import ctypes
from contextlib import ExitStack, closing

import numpy as np
import pytest

from lucebox.models.vision import open_tower
from support import gemma_vision, towers
from support.gemma_vision import BUDGET, VARIANTS

pytestmark = pytest.mark.slow


def llama_cpp_embeddings(model_path, mmproj, image):
    llama_cpp = pytest.importorskip("llama_cpp")
    mtmd = pytest.importorskip("llama_cpp.mtmd_cpp")
    with ExitStack() as stack:
        model = stack.enter_context(closing(llama_cpp.Llama(str(model_path), verbose=False)))
        options = mtmd.mtmd_context_params_default()
        options.use_gpu = False
        options.warmup = False
        options.n_threads = 1
        options.image_min_tokens = options.image_max_tokens = BUDGET
        context = mtmd.mtmd_init_from_file(bytes(mmproj), model.model, options)
        assert context
        stack.callback(mtmd.mtmd_free, context)

        pixels = np.ctypeslib.as_ctypes(np.array(image).ravel())
        bitmap = mtmd.mtmd_bitmap_init(*image.size, pixels)
        stack.callback(mtmd.mtmd_bitmap_free, bitmap)
        chunks = mtmd.mtmd_input_chunks_init()
        stack.callback(mtmd.mtmd_input_chunks_free, chunks)
        marker = mtmd.mtmd_default_marker()
        text = mtmd.mtmd_input_text(text=marker, text_len=len(marker), parse_special=True)
        assert not mtmd.mtmd_tokenize(context, chunks, text, (ctypes.c_void_p * 1)(bitmap), 1)

        chunk = mtmd.mtmd_input_chunks_get(chunks, 1)  # The image lies between two texts.
        assert not mtmd.mtmd_encode_chunk(context, chunk)
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), model.n_embd())
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()


@pytest.mark.parametrize("name", VARIANTS)
def test_llama_cpp_finds_the_same_embeddings(tmp_path, name):
    model = gemma_vision.write_gguf(tmp_path / "model.gguf", VARIANTS[name])
    mmproj = gemma_vision.write_mmproj(tmp_path / "mmproj.gguf", VARIANTS[name])
    tower = open_tower(mmproj, BUDGET)
    side = tower.config.token_size
    image = gemma_vision.image(10 * side, 7 * side)  # Neither engine has to scale this.
    expected = llama_cpp_embeddings(model, mmproj, image)
    np.testing.assert_allclose(towers.embeddings_of(tower, image), expected, atol=0.005)
