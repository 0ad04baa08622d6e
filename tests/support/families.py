"""Small checkpoints of every family, laid out as transformers saves them.

data/families.json has the config and the tensors' names and shapes from `save_pretrained`, so the
same checkpoints can be made here with seeded weights and no PyTorch.
"""

import json
import zlib
from functools import cache

import numpy as np

from support import tiny

COMMON = {
    **{key: value for key, value in tiny.BASE.items() if key not in ("model_type", "rope_theta")},
    "num_attention_heads": 4,
    "head_dim": 32,
    "vocab_size": 320,
    "tie_word_embeddings": False,
}
EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
HYBRID = {
    "num_hidden_layers": 4,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 6,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 16,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.25},
}
GEMMA = {
    "num_hidden_layers": 3,
    "layer_types": ["sliding_attention", "sliding_attention", "full_attention"],
    "sliding_window": 40,
    "global_head_dim": 64,
    "num_global_key_value_heads": 1,
    "attention_k_eq_v": True,
    "hidden_size_per_layer_input": 0,
    "final_logit_softcapping": 5.0,
    "tie_word_embeddings": True,
}
YARN = {"rope_type": "yarn", "factor": 32.0, "original_max_position_embeddings": 128}
LAGUNA = {
    "num_hidden_layers": 3,
    "layer_types": ["full_attention", "sliding_attention", "sliding_attention"],
    "num_attention_heads_per_layer": [4, 6, 6],
    "sliding_window": 100,
    "moe_routed_scaling_factor": 2.5,
    "rope_parameters": {
        "full_attention": YARN
        | {"rope_theta": 5e3, "partial_rotary_factor": 0.5, "beta_fast": 8.0},
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
WHOLE_HEADS = {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}

# The model type in transformers, and what is given to its config. A new family adds a row.
FAMILIES = {
    "qwen2": ("qwen2", WHOLE_HEADS),
    "qwen2moe": ("qwen2_moe", WHOLE_HEADS | SHARED),
    "qwen3": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID | SHARED),
    "gemma4": ("gemma4_text", GEMMA),
    "gemma4moe": ("gemma4_text", GEMMA | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "laguna": ("laguna", LAGUNA | SHARED),
}
# The same text models inside their multimodal ones.
NESTED = {f"{name}-nested": name for name in ("qwen35", "qwen35moe", "gemma4", "gemma4moe")}


@cache
def manifest():
    return json.loads((tiny.DATA / "families.json").read_text())


def config(family):
    return json.loads(json.dumps(manifest()[family]["config"]))


def seeded(name, shape, zero_centred=False):
    """Random, whatever a tensor usually starts as, and exact in 16 bits."""
    random = np.random.RandomState(zlib.crc32(name.replace("language_model.", "").encode()))
    if len(shape) > 1:
        step = 2.0 ** np.round(np.log2(1.2 / 74 / shape[-1] ** 0.5))
        return (random.randint(-127, 128, shape) * step).astype(np.float32)
    is_offset = name.endswith(("bias", "A_log")) or (zero_centred and "linear_attn" not in name)
    values = random.randint(64, 192, shape) / 128 - is_offset
    # Gemma does not scale its scores, and relies on small gains.
    return np.float32(values / 2 if name.endswith(("q_norm.weight", "k_norm.weight")) else values)


def weights(family, extra=None):
    shapes = manifest()[family]["shapes"] | (extra or {})
    return {
        name: seeded(name, shape, family.startswith("qwen35")) for name, shape in shapes.items()
    }


def mtp_shapes(family):
    """transformers has no MTP head. It is an attention layer like the last, between norms."""
    shapes, width = manifest()[family]["shapes"], COMMON["hidden_size"]
    layer = {
        "mtp.layers.0." + n.split(".", 3)[3]: s for n, s in shapes.items() if ".layers.3." in n
    }
    norms = {
        f"mtp.{n}.weight": [width] for n in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden")
    }
    return layer | norms | {"mtp.fc.weight": [width, 2 * width]}


def write(folder, family, *, mtp=False, changes=None, tensors=None, **options):
    if family in tiny.FAMILIES:
        return tiny.write_safetensors(folder, tiny.FAMILIES[family], **options)
    tensors = tensors or weights(family, mtp_shapes(family) if mtp else None)
    return tiny.write_safetensors(
        folder, config(family) | (changes or {}), tensors=tensors, **options
    )
