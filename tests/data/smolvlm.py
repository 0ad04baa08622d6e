"""Writes what transformers makes of images with SmolVLM. lucebox takes no part.

pip install torch transformers pillow gguf && PYTHONPATH=tests python tests/data/smolvlm.py

The argument `tiny` or `real` runs one part. Folders after `real` replace the two repositories.
"""

import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from PIL import Image, ImageDraw, ImageFont
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil

from support import tiny, vision

REAL = ("HuggingFaceTB/SmolVLM-256M-Instruct", "HuggingFaceTB/SmolVLM2-500M-Video-Instruct")
SHORTER_EDGES = (16, 32, 48)
STORED_COLUMNS = 8  # of each embedding of a real model
MESSAGES = [
    {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": vision.QUESTION}]}
]


def processor_of(source):
    """SmolVLM2's own processor needs torchvision for video, and treats images as this one does."""
    settings = transformers.Idefics3Processor.get_processor_dict(source)[0]
    return transformers.Idefics3Processor(
        Idefics3ImageProcessorPil.from_pretrained(source),
        transformers.AutoTokenizer.from_pretrained(source),
        image_seq_len=settings["image_seq_len"],
        chat_template=settings["chat_template"],
    )


def model_of(source):
    return transformers.AutoModelForImageTextToText.from_pretrained(source, dtype=torch.float32)


def inputs_for(processor, image, answer="", **options):
    text = processor.apply_chat_template(MESSAGES, add_generation_prompt=True) + answer
    return processor(text=text, images=[image], return_tensors="pt", **options)


def embeddings_in(output):
    return torch.cat(list(output.image_outputs.pooler_output)).flatten(0, -2)


def laid_out_tokens(processor):
    images = (vision.image(*size) for size in vision.LAID_OUT_SIZES)
    return np.concatenate([inputs_for(processor, image).input_ids[0] for image in images])


def tiny_outputs():
    found = {}
    for variant in vision.VARIANTS:
        with tempfile.TemporaryDirectory() as folder:
            vision.write_variant(Path(folder), variant)
            processor = processor_of(folder)
            model = model_of(folder)
        found[f"{variant} tokens"] = laid_out_tokens(processor)
        for size in vision.ENCODED_SIZES:
            output = model(**inputs_for(processor, vision.image(*size)))
            found[f"{variant} embeddings {size}"] = embeddings_in(output)
            found[f"{variant} logits {size}"] = output.logits[0, -1]
        for edge in SHORTER_EDGES if variant == "plain" else ():
            inputs = inputs_for(processor, vision.image(67, 131), size={"longest_edge": edge})
            found[f"edge {edge}"] = embeddings_in(model(**inputs))
    np.savez_compressed(tiny.DATA / "smolvlm_tiny.npz", **found)


def draw_screenshot():
    """It is stored, since fonts are not drawn alike everywhere. Its five tiles all differ."""
    image = Image.new("RGB", (640, 160), "white")
    draw = ImageDraw.Draw(image)
    draw.rectangle((0, 0, 640, 18), "steelblue")
    draw.text((320, 90), vision.WORD, "black", ImageFont.load_default(72), "mm")
    image.save(vision.SCREENSHOT, optimize=True)


def real_outputs(*sources):
    draw_screenshot()
    found = {}
    for source in sources or REAL:
        processor = processor_of(source)
        model = model_of(source)
        inputs = inputs_for(processor, Image.open(vision.SCREENSHOT), vision.ANSWER)
        output = model(**inputs)
        best = output.logits[0].log_softmax(-1).topk(5)
        name = Path(source).name
        found[f"{name} tokens"] = inputs.input_ids[0].int()
        found[f"{name} ids"] = best.indices.int()
        found[f"{name} logprobs"] = best.values
        found[f"{name} embeddings"] = embeddings_in(output)[:, :STORED_COLUMNS]
    found["laid out tokens"] = laid_out_tokens(processor)  # The two share their vocabulary.
    np.savez_compressed(tiny.DATA / "smolvlm_real.npz", **found)


if __name__ == "__main__":
    torch.set_grad_enabled(False)
    part, *folders = sys.argv[1:] or [None]
    if part != "real":
        tiny_outputs()
    if part != "tiny":
        real_outputs(*folders)
