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

TOKENS = 160  # These span three pages, and are enough to reach the prefill kernels.
# This scales the logits of attention and of routing. Flat attention would average a fault away, and
# under flat routing a near tie for the last expert would move a token far.
SHARPNESS = 3


def random_model(config_fields: dict[str, Any]) -> Any:
    config = transformers.AutoConfig.for_model(**config_fields)
    with torch.device("meta"):  # This skips transformers' slow initialisation.
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    model.to_empty(device="cpu")
    # RoPE's frequencies are not parameters, so `to_empty` has left them undefined.
    model.model.rotary_emb = type(model.model.rotary_emb)(config)
    for name, weight in model.named_parameters():
        if "embed_tokens" in name:
            weight.normal_()
        elif name.endswith("mlp.gate.weight"):
            weight.normal_(std=SHARPNESS * weight.shape[-1] ** -0.5)
        elif weight.dim() > 1:
            weight.normal_(std=weight.shape[-1] ** -0.5)
        else:
            weight.normal_(mean=_vector_mean(name), std=0.2)
    return model.eval()


def _vector_mean(name: str) -> float:
    """Returns a vector's mean. Norm weights are stored minus 1, except in Gated DeltaNet."""
    if "q_norm" in name:
        return SHARPNESS - 1
    return 1 if "linear_attn.norm" in name else 0


def logits_in_float32(model: Any, tokens: Any) -> Any:
    """Converts one layer at a time, since all the experts at once would take 14 GB."""

    def to_float32(layer: Any, *_: object) -> None:
        layer.float()

    def release(layer: Any, *_: object) -> None:
        layer.to("meta")

    for layer in model.model.layers:
        layer.register_forward_pre_hook(to_float32)
        layer.register_forward_hook(release)
    for module in (model.model.embed_tokens, model.model.norm, model.lm_head):
        to_float32(module)
    return model(tokens[None], use_cache=False).logits[0]


if __name__ == "__main__":
    config_fields = json.loads(sys.argv[1])
    folder = Path(sys.argv[2])
    torch.manual_seed(0)
    torch.set_grad_enabled(False)
    model = random_model(config_fields)
    model.save_pretrained(folder, max_shard_size="2GB")
    tokens = torch.randint(config_fields["vocab_size"], (TOKENS,))
    logits = logits_in_float32(model, tokens)
    np.savez(folder / "oracle.npz", tokens=tokens.numpy(), logits=logits.numpy())
