"""The shapes of Qwen3.6-27B and Qwen3.6-35B-A3B, as transformers' configs."""

from typing import Any

Config = dict[str, Any]

_COMMON: Config = {
    "head_dim": 256,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": False,
    "linear_num_key_heads": 16,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "rope_parameters": {"rope_type": "default", "rope_theta": 1e7, "partial_rotary_factor": 0.25},
}
SHAPES: dict[str, Config] = {
    "27b": {
        **_COMMON,
        "model_type": "qwen3_5_text",
        "num_hidden_layers": 64,
        "hidden_size": 5120,
        "intermediate_size": 17408,
        "num_attention_heads": 24,
        "num_key_value_heads": 4,
        "linear_num_value_heads": 48,
    },
    "35b-a3b": {
        **_COMMON,
        "model_type": "qwen3_5_moe_text",
        "num_hidden_layers": 40,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "num_key_value_heads": 2,
        "linear_num_value_heads": 32,
        "num_experts": 256,
        "num_experts_per_tok": 8,
        "moe_intermediate_size": 512,
        "shared_expert_intermediate_size": 512,
    },
}
LAYER_PERIOD = 4  # Three Gated DeltaNet layers are followed by one of attention.
# With this many tokens, the LM head is about the same share of four layers as of the whole model.
SMALL_VOCABULARY = 30208

_NARROW: Config = {
    "num_hidden_layers": LAYER_PERIOD,
    "vocab_size": 320,
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "num_experts": 16,
    "moe_intermediate_size": 256,
    "shared_expert_intermediate_size": 256,
}


def four_layers(shape: Config) -> Config:
    """Returns a short model that still has every kind of layer at its full width."""
    return shape | {"num_hidden_layers": LAYER_PERIOD, "vocab_size": SMALL_VOCABULARY}


def shortened(shape: Config, layers: int) -> Config:
    """Returns a model with at most these layers, whose LM head keeps its share of the weights."""
    layers = min(layers, shape["num_hidden_layers"])
    vocab_size = shape["vocab_size"] * layers // shape["num_hidden_layers"]
    return shape | {"num_hidden_layers": layers, "vocab_size": vocab_size}


def narrow(shape: Config) -> Config:
    """Returns a model with the same ops and head sizes that is small enough for the emulator."""
    return {key: _NARROW.get(key, value) for key, value in shape.items()}
