"""Saves a random checkpoint, and the logits that transformers computes from it in float32.

    python -m gpu_check.oracle CONFIG-AS-JSON FOLDER

It runs in the host's own Python, and lucebox takes no part. The GPU is hidden from it, so that
transformers keeps to its plain reference kernels.
"""

import json
import sys
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

TOKENS = 160  # which cross two pages, and are enough for the prefill kernels
# Of attention and routing. Flat attention would average a fault away, and under flat routing a
# near tie for the last expert would move a token far.
SHARPNESS = 3


def random_model(settings: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**settings)
    with torch.device("meta"):  # which skips transformers' own, slow, initialisation
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    model.model.rotary_emb = type(model.model.rotary_emb)(config)  # its table is no weight
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight.normal_()
        elif name.endswith("mlp.gate.weight"):
            weight.normal_(std=SHARPNESS * weight.shape[-1] ** -0.5)
        elif weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.normal_(mean=_usual_value(name), std=0.2)
    return model.eval()


def _usual_value(name: str) -> float:
    """Of a vector. Only the delta rule's gain is not stored as its distance from 1."""
    if "q_norm" in name:
        return SHARPNESS - 1
    return 1 if "linear_attn.norm" in name else 0


def logits_in_float32(model: Any, tokens: Any) -> Any:
    """One layer at a time is widened, since all the experts at once would take 14 GB."""

    def widen(layer: Any, *_: object) -> None:
        layer.float()

    def release(layer: Any, *_: object) -> None:
        layer.to("meta")

    for layer in model.model.layers:
        layer.register_forward_pre_hook(widen)
        layer.register_forward_hook(release)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        widen(module)
    return model(tokens[None], use_cache=False).logits[0]


if __name__ == "__main__":
    settings, folder = json.loads(sys.argv[1]), Path(sys.argv[2])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = random_model(settings)
    model.save_pretrained(folder, max_shard_size="2GB")
    tokens = torch.randint(settings["vocab_size"], (TOKENS,))
    logits = logits_in_float32(model, tokens)
    np.savez(folder / "oracle.npz", tokens=tokens.numpy(), logits=logits.numpy())
