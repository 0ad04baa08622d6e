"""The real SmolVLMs against transformers, whose outputs are stored, and as GGUF."""

import subprocess

import numpy as np
import pytest
from PIL import Image

from lucebox.checkpoint.locate import locate
from lucebox.models import open_checkpoint
from lucebox.models.vision import open_tower
from lucebox.pictures import Size
from support import tiny, towers, vision, vision_gguf
from support.outside import require
from support.stepping import load, log_softmax

pytestmark = pytest.mark.slow
SMALLEST = "SmolVLM-256M-Instruct"
EXPECTED = dict(np.load(tiny.DATA / "smolvlm_real.npz"))


@pytest.fixture(scope="module")
def fetch(models):
    return lambda name: locate(f"HuggingFaceTB/{name}", models).fetch()


@pytest.fixture(scope="module")
def converted(fetch, tmp_path_factory):
    root = tmp_path_factory.mktemp("gguf")
    folder = fetch(SMALLEST)
    model = vision_gguf.write_language_model(root / "model.gguf", folder, kind="F16", pre="smollm")
    mmproj = vision_gguf.write_mmproj(root / "mmproj.gguf", folder, kind="Q8_0", swapped=True)
    yield model, mmproj
    model.unlink()
    mmproj.unlink()


def read_screenshot(name, path, tower_quant):
    """Checks that the model predicts the word, and returns its errors in log-probability."""
    model = load(path, max_ctx=1024)
    tower = model.vision.tower
    tokenizer = model.tokenizer
    image = Image.open(vision.SCREENSHOT)
    layout = tower.layout(Size(*image.size))
    after = vision.AFTER + vision.ANSWER
    tokens, spans = towers.prompt_with(tower, tokenizer, vision.BEFORE, layout, after)
    assert tokens == EXPECTED[f"{name} tokens"].tolist()

    embeddings = towers.embeddings_of(tower, image, quant=tower_quant)
    positions = range(spans[-1].end, len(tokens))
    found = log_softmax(towers.logits_with(model.program, tokens, spans, embeddings, positions, 16))
    predicted = found[-len(tokenizer.encode(vision.ANSWER)) :].argmax(1).tolist()
    assert vision.WORD in b"".join(map(tokenizer.token_bytes, predicted)).decode()

    best = np.take_along_axis(found, EXPECTED[f"{name} ids"][positions], 1)
    errors = np.abs(best - EXPECTED[f"{name} logprobs"][positions])
    stored = EXPECTED[f"{name} embeddings"]
    distance = np.linalg.norm(embeddings[:, : stored.shape[1]] - stored) / np.linalg.norm(stored)
    print(
        f"embeddings: {distance:.6f}; top five: mean {errors.mean():.5f}, most {errors.max():.5f}"
    )
    return errors


@pytest.mark.parametrize("name", [SMALLEST, "SmolVLM2-500M-Video-Instruct"])
def test_the_original_weights_agree_with_transformers(fetch, name):
    assert read_screenshot(name, fetch(name), "none").max() < 0.01


def test_a_tower_in_eight_bits_reads_the_word(fetch):
    assert read_screenshot(SMALLEST, fetch(SMALLEST), "q8_0").mean() < 0.1


def test_the_tokens_of_many_sizes(fetch):
    tower = open_tower(fetch(SMALLEST))
    tokenizer = open_checkpoint(fetch(SMALLEST)).load_tokenizer()
    tokens = []
    for size in vision.LAID_OUT_SIZES:
        layout = tower.layout(Size(*size))
        tokens += towers.prompt_with(tower, tokenizer, vision.BEFORE, layout, vision.AFTER)[0]
    assert tokens == EXPECTED["laid out tokens"].tolist()


def test_the_gguf_files_read_the_word(converted):
    model, _ = converted  # The mmproj is found beside it.
    assert read_screenshot(SMALLEST, model, "none").mean() < 0.1


def test_llama_cpp_reads_the_word_through_the_same_files(converted):
    require("llama-mtmd-cli")
    model, mmproj = converted
    files = ["--model", model, "--mmproj", mmproj, "--image", vision.SCREENSHOT]
    options = ["--prompt", vision.QUESTION, "--temp", "0", "--predict", "12", "--no-warmup"]
    result = subprocess.run(["llama-mtmd-cli", *files, *options], capture_output=True, text=True)
    assert vision.WORD in result.stdout, result.stderr
