"""Small checkpoints of every family, laid out as transformers saves them.

data/families.json has the config and the tensors' names and shapes from `save_pretrained`, so the
same checkpoints can be made here with seeded weights and no PyTorch.
"""

import copy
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
EXPERTS_WITH_SHARED = EXPERTS | {"shared_expert_intermediate_size": 96}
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
        "full_attention": {
            **YARN,
            "rope_theta": 5e3,
            "partial_rotary_factor": 0.5,
            "beta_fast": 8.0,
        },
        "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
    },
}
# In some families the heads must together be as wide as the hidden state.
TWO_HEADS = {"head_dim": 32, "num_attention_heads": 2, "num_key_value_heads": 1}
GRANITE = TWO_HEADS | {
    "embedding_multiplier": 3.0,
    "attention_multiplier": 0.125,
    "residual_multiplier": 0.22,
    "logits_scaling": 1.5,
    "rms_norm_eps": 0.01,  # This is large enough to show whether it follows the multipliers.
}
QWEN3_NEXT = HYBRID | {
    **TWO_HEADS,
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
}
GEMMA_E = GEMMA | {
    **TWO_HEADS,
    "num_hidden_layers": 4,
    "layer_types": ["sliding_attention", "full_attention"] * 2,
    "attention_k_eq_v": False,
    "hidden_size_per_layer_input": 32,
    "vocab_size_per_layer_input": COMMON["vocab_size"],
    "num_kv_shared_layers": 2,
    "use_double_wide_mlp": True,
}
MINISTRAL = {"sliding_window": 40, "layer_types": ["full_attention", "sliding_attention"]}
MINISTRAL3_ROPE = YARN | {
    "rope_theta": 1e4,
    "mscale": 1.0,
    "mscale_all_dim": 0.5,
    "llama_4_scaling_beta": 0.3,
}
LFM2 = TWO_HEADS | {
    "layer_types": ["conv", "full_attention"],
    "norm_eps": 0.01,
    "tie_word_embeddings": True,
}
GPT_OSS = {
    "intermediate_size": 64,  # As in the real models, no shape shows a transposition.
    "num_local_experts": 6,
    "num_experts_per_tok": 2,
    "sliding_window": 40,
    "rope_parameters": YARN | {"rope_theta": 1e4, "truncate": False},
}
GLM = {
    "num_attention_heads": 3,
    "num_key_value_heads": 3,
    "q_lora_rank": 96,
    "kv_lora_rank": 64,
    "qk_nope_head_dim": 96,
    "qk_rope_head_dim": 32,
    "v_head_dim": 32,
    "n_routed_experts": 6,
    "n_shared_experts": 2,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 32,
}

# Each row has a model type of transformers and the arguments of its config. A new family adds one.
FAMILIES = {
    "qwen2": ("qwen2", TWO_HEADS),
    "qwen2moe": ("qwen2_moe", TWO_HEADS | EXPERTS_WITH_SHARED),
    "qwen3": ("qwen3", {"rope_parameters": YARN | {"rope_theta": 1e4}}),
    "qwen3moe": ("qwen3_moe", EXPERTS | {"norm_topk_prob": True}),
    "qwen35": ("qwen3_5_text", HYBRID),
    "qwen35moe": ("qwen3_5_moe_text", HYBRID | EXPERTS_WITH_SHARED),
    "gemma4": ("gemma4_text", GEMMA),
    "gemma4moe": ("gemma4_text", GEMMA | EXPERTS | {"enable_moe_block": True, "top_k_experts": 2}),
    "laguna": ("laguna", LAGUNA | EXPERTS_WITH_SHARED),
    "granitemoe": ("granitemoe", GRANITE | {"num_local_experts": 6, "tie_word_embeddings": True}),
    "qwen3next": ("qwen3_next", QWEN3_NEXT | EXPERTS_WITH_SHARED),
    "gemma4e": ("gemma4_text", GEMMA_E),
    "ministral3": ("ministral3", TWO_HEADS | {"rope_parameters": MINISTRAL3_ROPE}),
    "lfm2moe": ("lfm2_moe", LFM2 | EXPERTS | {"num_dense_layers": 1}),
    "gptoss": ("gpt_oss", GPT_OSS),
    "glm4moelite": ("glm4_moe_lite", GLM),
}
# These run no op that a row above does not, so only their logits are tested.
VARIANTS = {
    "granite": ("granite", GRANITE),
    "gemma4unified": ("gemma4_unified_text", GEMMA),
    "mistral": ("mistral", {"sliding_window": None}),
    "mistral-sliding": ("mistral", {"sliding_window": 40}),
    "ministral": ("ministral", MINISTRAL),
    "lfm2": ("lfm2", LFM2 | {"intermediate_size": 128, "block_multiple_of": 32}),
}
MODELS = FAMILIES | VARIANTS
# These have pages alone, recurrent states, and sliding windows, and go through every cache test.
CACHE_KINDS = ["llama", "qwen35", "gemma4"]
# These go through the broadest test of each cache. The sliding Mistral has no pages at all.
OTHER_CACHES = [
    "granitemoe",
    "qwen3next",
    "gemma4e",
    "ministral3",
    "mistral-sliding",
    "lfm2moe",
    "gptoss",
    "glm4moelite",
]
# These are the same text models inside their multimodal checkpoints.
NESTED = {
    f"{name}-nested": name
    for name in ("qwen35", "qwen35moe", "gemma4", "gemma4moe", "gemma4unified", "ministral3")
}


@cache
def manifest():
    return json.loads((tiny.DATA / "families.json").read_text())


def config(family):
    return copy.deepcopy(manifest()[family]["config"])


def seeded(name, shape, zero_centred=False):
    """Returns random values that are exact in 16 bits, even for a tensor that starts constant.

    With `zero_centred`, the model adds 1 to the weight of a norm.
    """
    rng = np.random.RandomState(zlib.crc32(name.replace("language_model.", "").encode()))
    if len(shape) > 1:
        return tiny.random_matrix(rng, shape, gain=1.2)
    values = tiny.random_vector(rng, shape)
    if name.endswith(("bias", "A_log")) or (zero_centred and "linear_attn" not in name):
        values -= 1
    if name.endswith(("q_norm.weight", "k_norm.weight")):
        values /= 2  # Gemma does not scale its attention scores, and relies on small weights here.
    return values


def weights(family, extra=None):
    shapes = manifest()[family]["shapes"] | (extra or {})
    zero_centred = family.startswith(("qwen35", "qwen3next"))
    tensors = {name: seeded(name, shape, zero_centred) for name, shape in shapes.items()}
    if family == "gptoss":  # Its activations must be large enough to be clamped.
        for name, value in tensors.items():
            value *= {"gate_up_proj": 4, "down_proj": 1 / 16}.get(name.rpartition(".")[2], 1)
    return tensors


def layer_shapes(family, index):
    """Returns the shapes of one layer's tensors, by their names within the layer."""
    prefix = f"model.layers.{index}."
    shapes = manifest()[family]["shapes"]
    return {n.removeprefix(prefix): shape for n, shape in shapes.items() if n.startswith(prefix)}


def mtp_shapes(family):
    """Returns the shapes of an MTP head, which transformers lacks. Its layer is like the last."""
    hidden_size = COMMON["hidden_size"]
    last_layer = layer_shapes(family, config(family)["num_hidden_layers"] - 1)
    shapes = {f"mtp.layers.0.{name}": shape for name, shape in last_layer.items()}
    for norm in ("norm", "pre_fc_norm_embedding", "pre_fc_norm_hidden"):
        shapes[f"mtp.{norm}.weight"] = [hidden_size]
    shapes["mtp.fc.weight"] = [hidden_size, 2 * hidden_size]
    return shapes


def write(folder, family, *, mtp=False, changes=None, tensors=None, **options):
    if family in tiny.FAMILIES:
        return tiny.write_safetensors(folder, tiny.FAMILIES[family], **options)
    tensors = tensors or weights(family, mtp_shapes(family) if mtp else None)
    return tiny.write_safetensors(
        folder, config(family) | (changes or {}), tensors=tensors, **options
    )
