"""Runs a model and its mmproj in llama.cpp, through its library for images."""

import ctypes
from contextlib import ExitStack, closing, contextmanager

import numpy as np
import pytest

llama_cpp = pytest.importorskip("llama_cpp")
mtmd = pytest.importorskip("llama_cpp.mtmd_cpp")

MARKER = mtmd.mtmd_default_marker().decode()


@contextmanager
def _tokenized(model_path, mmproj, prompt, images, token_limits):
    """Yields the model, the mmproj's context and the prompt's chunks of text and of images."""
    with ExitStack() as stack:
        model = llama_cpp.Llama(str(model_path), n_threads=1, n_threads_batch=1, verbose=False)
        stack.enter_context(closing(model))
        options = mtmd.mtmd_context_params_default()
        options.use_gpu = False
        options.warmup = False
        options.n_threads = 1
        options.image_min_tokens, options.image_max_tokens = token_limits
        context = mtmd.mtmd_init_from_file(bytes(mmproj), model.model, options)
        assert context
        stack.callback(mtmd.mtmd_free, context)

        bitmaps = (ctypes.c_void_p * len(images))()
        for index, image in enumerate(images):
            pixels = np.ctypeslib.as_ctypes(np.array(image).ravel())
            bitmaps[index] = mtmd.mtmd_bitmap_init(*image.size, pixels)
            stack.callback(mtmd.mtmd_bitmap_free, bitmaps[index])
        chunks = mtmd.mtmd_input_chunks_init()
        stack.callback(mtmd.mtmd_input_chunks_free, chunks)
        data = prompt.encode()
        text = mtmd.mtmd_input_text(text=data, text_len=len(data), parse_special=True)
        assert not mtmd.mtmd_tokenize(context, chunks, text, bitmaps, len(images))
        yield model, context, chunks


def embeddings(model_path, mmproj, image, token_limits):
    with _tokenized(model_path, mmproj, MARKER, [image], token_limits) as (model, context, chunks):
        chunk = mtmd.mtmd_input_chunks_get(chunks, 1)  # The image lies between two texts.
        assert not mtmd.mtmd_encode_chunk(context, chunk)
        shape = (mtmd.mtmd_input_chunk_get_n_tokens(chunk), model.n_embd())
        return np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(context), shape).copy()


def last_logits(model_path, mmproj, prompt, images, token_limits):
    """`prompt` has a `MARKER` for each image."""
    with _tokenized(model_path, mmproj, prompt, images, token_limits) as (model, context, chunks):
        end = ctypes.byref(llama_cpp.llama_pos())
        assert not mtmd.mtmd_helper_eval_chunks(
            context, model.ctx, chunks, 0, 0, model.n_batch, True, end
        )
        logits = llama_cpp.llama_get_logits_ith(model.ctx, -1)
        return np.ctypeslib.as_array(logits, (model.n_vocab(),)).copy()
