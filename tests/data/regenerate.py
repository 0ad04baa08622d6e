"""Writes the expected values in this folder, from transformers. lucebox takes no part.

pip install torch transformers gguf pytest && PYTHONPATH=tests python tests/data/regenerate.py

Arguments name the functions to run, such as `family_manifest family_logits`. The default is all.
"""

import copy
import json
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
import transformers
from safetensors.numpy import load_file

from support import families, full_size, tiny

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
TEXT = (
    "The lighthouse keeper counted 1,204 waves before dawn, then wrote: def tide(t): return t % 12"
)
WRAPPERS = {"ministral3": "mistral3"}  # Any other multimodal type is its text type without `_text`.
VISION_CONFIG = {
    "depth": 1,
    "num_hidden_layers": 1,
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_heads": 1,
    "out_hidden_size": 64,
    "patch_size": 2,
    "num_position_embeddings": 4,
    "position_embedding_size": 4,
    "head_dim": 8,
}
UNIFIED_VISION_CONFIG = {"mm_embed_dim": 16, "output_proj_dims": 16, "mm_posemb_size": 4}


def logits(source, tokens):
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    with torch.no_grad():
        return model(torch.tensor([tokens])).logits[0]


def tiny_logits():
    found = {}
    for family, config in tiny.FAMILIES.items():
        with tempfile.TemporaryDirectory() as folder:
            tiny.write_safetensors(Path(folder), config)
            found[family] = logits(folder, tiny.PROMPT)[tiny.STORED_POSITIONS].numpy()
    np.savez_compressed(tiny.DATA / "tiny_logits.npz", **found)


def new_model(family):
    model_type, arguments = families.MODELS[families.NESTED.get(family, family)]
    arguments = copy.deepcopy(families.COMMON | arguments)
    text_config = transformers.AutoConfig.for_model(model_type, **arguments)
    if family not in families.NESTED:
        return transformers.AutoModelForCausalLM.from_config(text_config)
    config = transformers.AutoConfig.for_model(
        WRAPPERS.get(model_type, model_type.removesuffix("_text")),
        text_config=text_config,
        vision_config=VISION_CONFIG | (UNIFIED_VISION_CONFIG if "unified" in family else {}),
        tie_word_embeddings=text_config.tie_word_embeddings,
    )
    return transformers.AutoModelForImageTextToText.from_config(config)


def family_manifest():
    """Records the config and the tensor shapes that transformers saves for each family."""
    lines = []
    for family in (*families.MODELS, *families.NESTED):
        with tempfile.TemporaryDirectory() as folder:
            new_model(family).save_pretrained(folder)
            saved = load_file(f"{folder}/model.safetensors")
            config = json.loads(Path(folder, "config.json").read_text())
        entry = {"config": config, "shapes": {name: value.shape for name, value in saved.items()}}
        lines.append(f"{json.dumps(family)}: {json.dumps(entry)}")
    (tiny.DATA / "families.json").write_text("{\n" + ",\n".join(lines) + "\n}\n")


def family_logits():
    found = {}
    for family in (*families.MODELS, *families.NESTED):
        with tempfile.TemporaryDirectory() as folder:
            model = type(new_model(family)).from_pretrained(families.write(Path(folder), family))
            # transformers must save the very tensors that the tests write.
            model.save_pretrained(f"{folder}/again")
            saved = load_file(f"{folder}/again/model.safetensors")
            np.testing.assert_equal(saved, families.weights(family))
            with torch.no_grad():
                output = model(torch.tensor([tiny.PROMPT]))
            found[family] = output.logits[0, tiny.STORED_POSITIONS].numpy()
    for nested, plain in families.NESTED.items():
        np.testing.assert_allclose(found.pop(nested), found[plain], atol=1e-4)
    np.savez_compressed(tiny.DATA / "family_logits.npz", **found)


def parameter_counts():
    """Counts the values that transformers holds for each full-sized config."""
    counts = {}
    for name, config in full_size.CONFIGS.items():
        config = transformers.AutoConfig.for_model(**copy.deepcopy(config))
        with torch.device("meta"):
            model = transformers.AutoModelForCausalLM.from_config(config)
        tensors = {
            id(t): t for t in model.state_dict(keep_vars=True).values()
        }  # Tied ones count once.
        counts[name] = sum(tensor.numel() for tensor in tensors.values())
    (tiny.DATA / "parameter_counts.json").write_text(json.dumps(counts, indent=2) + "\n")


def real_logprobs(repository, file_name):
    tokens = transformers.AutoTokenizer.from_pretrained(repository)(TEXT * 10).input_ids
    best = logits(repository, tokens).log_softmax(-1).topk(5)
    np.savez_compressed(
        tiny.DATA / file_name, tokens=tokens, ids=best.indices.int(), logprobs=best.values
    )


def smollm2_logits():
    real_logprobs(SMOLLM2, "smollm2_logprobs.npz")


def granite_logits():
    real_logprobs(GRANITE, "granite_logprobs.npz")


STEPS = (
    tiny_logits,
    family_manifest,
    family_logits,
    parameter_counts,
    smollm2_logits,
    granite_logits,
)

if __name__ == "__main__":
    steps = {step.__name__: step for step in STEPS}
    for name in sys.argv[1:] or steps:
        steps[name]()
