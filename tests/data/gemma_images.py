"""Stores what transformers computes for the Gemma 4 models of support/gemma_vision.py.

It needs what regenerate.py does, and Pillow: PYTHONPATH=tests python tests/data/gemma_images.py
"""

import random
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file
from transformers.models.gemma4 import image_processing_pil_gemma4 as processing

from support import gemma_vision, tiny

BUDGETS = (70, 140, 280, 560, 1120)


def layouts():
    """Returns rows of a budget, an image's width and height, and its rows and columns of tokens."""
    rng = random.Random(0)
    sizes = [(1, 1), (1920, 1080), (640, 480), (960, 672), (20000, 1), (3, 9000)]
    sizes += [tuple(round(2 ** rng.uniform(0, 13)) for _ in "wh") for _ in range(100)]
    found = []
    for budget in BUDGETS:
        # At these ratios a side comes to a whole number of tokens, so rounding decides.
        exact = [(budget * n, rows**2 * n) for n in range(1, 20) for rows in (1, 2, 5, 7)]
        for width, height in sizes + exact + [size[::-1] for size in exact]:
            pixels = processing.get_aspect_ratio_preserving_size(height, width, 16, 9 * budget, 3)
            found.append([budget, width, height, *(side // 48 for side in pixels)])
    return np.array(found, np.int32)


def processor_for(variant):
    """The 12B's own processor needs torchvision. It joins the patches that the others pool."""
    patch_size = variant.vision_config["patch_size"]
    pooling = variant.vision_config["pooling_kernel_size"]
    if variant.is_unified:
        patch_size *= pooling
        pooling = 1
    return processing.Gemma4ImageProcessorPil(
        patch_size=patch_size, pooling_kernel_size=pooling, max_soft_tokens=gemma_vision.BUDGET
    )


def load(variant):
    with tempfile.TemporaryDirectory() as folder:
        gemma_vision.write(Path(folder), variant)
        model = transformers.AutoModelForImageTextToText.from_pretrained(folder)
        # transformers must save the very tensors that the tests write.
        model.save_pretrained(f"{folder}/again")
        saved = load_file(f"{folder}/again/model.safetensors")
        np.testing.assert_equal(saved, gemma_vision.weights(variant))
    return model


def outputs(variant):
    model = load(variant)
    images = [gemma_vision.image(*size) for size in gemma_vision.SIZES]
    inputs = processor_for(variant)(images, return_tensors="pt")
    counts = inputs.pop("num_soft_tokens_per_image").tolist()
    tokens = torch.tensor([gemma_vision.prompt(*counts, gemma_vision.IMAGE)])
    # These are the masks of `generate`. The 12B's `forward` would make its own, in which the
    # layers with full attention are not causal as they are in Google's code.
    masks = model.create_masks_for_generate(
        model.config,
        model.get_input_embeddings()(tokens),
        attention_mask=None,
        cache=None,
        position_ids=None,
        mm_token_type_ids=(tokens == gemma_vision.IMAGE).long(),
    )
    logits = model(tokens, attention_mask=masks, **inputs).logits[0]
    embeddings = torch.cat(model.model.get_image_features(**inputs).pooler_output)
    return {
        "embeddings": embeddings[gemma_vision.STORED_ROWS].numpy(),
        "logits": logits[gemma_vision.STORED_POSITIONS].numpy(),
    }


if __name__ == "__main__":
    found = {"layouts": layouts()}
    with torch.no_grad():
        for name, variant in gemma_vision.VARIANTS.items():
            found |= {f"{name} {kind}": value for kind, value in outputs(variant).items()}
    np.savez_compressed(tiny.DATA / "gemma_images.npz", **found)
