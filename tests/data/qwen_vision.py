"""Writes qwen_vision.npz: what transformers gives for the small Qwen models that see.

pip install torch transformers pillow gguf && PYTHONPATH=tests python tests/data/qwen_vision.py
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from drafters import mtp_layer
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as processing

from support import qwen_vision, tiny

PUBLISHED_MIN_PIXELS = 65536
TOKEN_SIDE = 32


def grids(max_tokens):
    """Returns the rows and columns of tokens that the published processor gives each size."""
    limits = (TOKEN_SIDE, PUBLISHED_MIN_PIXELS, max_tokens * TOKEN_SIDE**2)
    sizes = [processing.smart_resize(height, width, *limits) for width, height in qwen_vision.SIZES]
    return np.array(sizes, np.int16) // TOKEN_SIDE


def outputs(name, folder):
    model, loading = transformers.AutoModelForImageTextToText.from_pretrained(
        folder, dtype=torch.float32, output_loading_info=True
    )
    assert not any(loading.values()), loading
    processor = processing.Qwen2VLImageProcessorPil.from_pretrained(folder)
    images = processor(qwen_vision.pictures(), return_tensors="pt")

    first, *later = qwen_vision.TEXTS
    tokens = list(first)
    for grid, text in zip(images.image_grid_thw, later, strict=True):
        pads = [qwen_vision.IMAGE_PAD] * int(grid.prod() // processor.merge_size**2)
        tokens += [qwen_vision.VISION_START, *pads, qwen_vision.VISION_END, *text]
    tokens = torch.tensor([tokens])
    is_image = (tokens == qwen_vision.IMAGE_PAD).int()
    calls = []
    text_model = model.model.language_model
    text_model.register_forward_hook(lambda *call: calls.append(call), with_kwargs=True)
    logits = model(tokens, mm_token_type_ids=is_image, **images).logits[0]
    seen = model.model.visual(images.pixel_values, images.image_grid_thw)
    deepstack = getattr(seen, "deepstack_features", [])
    found = {
        f"{name} tokens": tokens[0].int().numpy(),
        f"{name} embeddings": torch.hstack([seen.pooler_output, *deepstack]).numpy(),
        f"{name} logits": logits[qwen_vision.STORED_POSITIONS].numpy(),
    }
    if name == "qwen35":
        ((_, _, inputs, output),) = calls
        found["draft logits"] = draft_logits(model, inputs, output.last_hidden_state[0])
    return found


def draft_logits(model, inputs, hidden):
    """Returns the MTP head's logits after the last token, from the language model's inputs."""
    weights = qwen_vision.weights("qwen35", mtp=True)
    weights = {name: torch.from_numpy(value) for name, value in weights.items()}
    embeddings = inputs["inputs_embeds"][0, 1:]
    positions = inputs["position_ids"][-3:, :, 1:]
    output = mtp_layer(weights, model.model.language_model, hidden[:-1], embeddings, positions)
    return model.lm_head(output[-1]).numpy()


def main():
    found = {f"grids {max_tokens}": grids(max_tokens) for max_tokens in (1024, 16384)}
    for name in qwen_vision.MODELS:
        # transformers takes a square stack of experts to be by outputs, whatever the other is.
        tensors = qwen_vision.weights(name, by_inputs=False)
        with tempfile.TemporaryDirectory() as folder, torch.no_grad():
            found |= outputs(name, qwen_vision.write(Path(folder), name, tensors=tensors))
    np.savez_compressed(tiny.DATA / "qwen_vision.npz", **found)


if __name__ == "__main__":
    main()
