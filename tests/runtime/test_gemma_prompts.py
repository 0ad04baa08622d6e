"""Gemma 4 with images, from its files to its tokens: the loader and the scheduler take part."""

from io import BytesIO

import numpy as np
import pytest

from lucebox.pictures import Picture
from support import drafts, gemma_vision, tiny
from support.gemma_vision import SIZES, VARIANTS
from support.scheduling import GREEDY, PLAIN, drafting
from support.stepping import log_softmax


def picture(size):
    file = BytesIO()
    gemma_vision.image(*size).save(file, "PNG", compress_level=0)
    return Picture.from_file(file.getvalue())


def ask(on, count):
    """Asks for what follows the prompt whose logits transformers gave."""
    tokens = on.model.vision.tokens
    pictures = [picture(size) for size in SIZES]
    keys = [tokens.pieces(each)[1] for each in pictures]
    rows = iter([*keys[0], *keys[1]])
    marked = gemma_vision.prompt(*map(len, keys), row_token=None)
    prompt = [next(rows) if token is None else token for token in marked]
    return on.ask(prompt, count, GREEDY, images=tokens.locate(prompt, pictures))


def write_pair(path, variant):
    gemma_vision.write_mmproj(path.with_name("mmproj-F16.gguf"), variant, "F16")
    return gemma_vision.write_gguf(path, variant)


@pytest.mark.parametrize(
    ("name", "write", "file_name"),
    [
        ("large", write_pair, "gemma.gguf"),
        ("small", gemma_vision.write_as_ollama, "sha256-0"),
        ("unified", gemma_vision.write, "folder"),
    ],
)
def test_chunks_that_are_smaller_than_an_image(rig, tmp_path, name, write, file_name):
    path = write(tmp_path / file_name, VARIANTS[name])
    on = rig(path, chunk=16, image_max_tokens=gemma_vision.BUDGET, **PLAIN)
    (sampled,) = ask(on, 1).sink.tokens
    expected = log_softmax(np.load(tiny.DATA / "gemma_images.npz")[f"{name} logits"][-1])
    tokens, logprobs = zip(*sampled.top, strict=True)
    assert sampled.token == expected.argmax()
    np.testing.assert_allclose(logprobs, expected[list(tokens)], atol=0.01)


def test_the_assistant_drafts_after_images(rig, tmp_path):
    model = gemma_vision.write(tmp_path / "model")
    draft = drafts.write(tmp_path / "draft", kind="assistant")
    plain = rig(model, **PLAIN)
    drafted = drafting(rig(model, draft=str(draft)))
    assert ask(drafted, 8).sink.tokens == ask(plain, 8).sink.tokens
    assert drafted.rows > plain.rows
