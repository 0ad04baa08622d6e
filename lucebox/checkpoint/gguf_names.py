"""Translates GGUF's metadata keys and tensor names into those of transformers.

The tables here hold the names that architectures share. A family's `Layout` adds its own.
"""

from collections.abc import Mapping
from typing import Any

from lucebox.checkpoint.base import MTP_PREFIX
from lucebox.checkpoint.conventions import Layout

# In a file, each of these keys follows the architecture's name.
CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "leading_dense_block_count": "leading_dense_layers",
    "expert_count": "num_experts",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_weights_scale": "moe_routed_scaling_factor",
    "expert_weights_norm": "norm_topk_prob",
    "expert_gating_func": "expert_gating_func",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
}
ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "rope.dimension_sections": "mrope_section",
    "rope.mrope_section": "mrope_section",  # This is Ollama's spelling.
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.beta_fast": "beta_fast",  # Ollama spells these two without `yarn_`.
    "rope.scaling.beta_slow": "beta_slow",
}
SLIDING_ROPE_KEYS = {
    "rope.freq_base_swa": "rope_theta",
    "rope.swa.freq_base": "rope_theta",
    "rope.dimension_count_swa": "rotary_dim",
    "rope.swa.dimension_count": "rotary_dim",
}

# A key is either a whole name, or a module's name whose `.weight` or `.bias` carries over.
GLOBAL_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_exps.weight": "mlp.experts.gate_proj",
    "ffn_up_exps.weight": "mlp.experts.up_proj",
    "ffn_gate_up_exps.weight": "mlp.experts.gate_up_proj",
    "ffn_down_exps.weight": "mlp.experts.down_proj",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_shexp": "mlp.shared_expert.gate_proj",
    "ffn_up_shexp": "mlp.shared_expert.up_proj",
    "ffn_down_shexp": "mlp.shared_expert.down_proj",
}


def translate_config(
    architecture: str, metadata: Mapping[str, Any], layout: Layout
) -> dict[str, Any]:
    """Returns the config.json that a file's metadata stands for."""
    keys = keys_under(f"{architecture}.", metadata)
    config = {
        "model_type": architecture,
        "rope_parameters": _translate_keys(keys, {**ROPE_KEYS, **layout.gguf_rope_keys}),
        "sliding_rope": _translate_keys(keys, SLIDING_ROPE_KEYS) or None,
        "mask_token_id": metadata.get("tokenizer.ggml.mask_token_id"),
        **layout.gguf_implied_config,
        **_translate_keys(keys, {**CONFIG_KEYS, **layout.gguf_config_keys}),
    }
    pattern = keys.get("attention.sliding_window_pattern")
    if isinstance(pattern, list):
        config["layer_types"] = [
            "sliding_attention" if is_sliding else "full_attention" for is_sliding in pattern
        ]
    for key in ("num_attention_heads", "num_key_value_heads"):
        counts = config.get(key)
        if isinstance(counts, list) and counts:
            config[key] = max(counts)
            config[f"{key}_per_layer"] = counts
    # GGUF counts the layers of a multi-token prediction head among the blocks.
    match config.get("num_hidden_layers"), config.get("mtp_num_hidden_layers"):
        case int(n_blocks), int(n_mtp_layers):
            config["num_hidden_layers"] = n_blocks - n_mtp_layers
    if layout.derive_gguf_config:
        config |= layout.derive_gguf_config(keys)
    return config


def keys_under(prefix: str, metadata: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the entries whose keys start with `prefix`, which is taken off."""
    return {k.removeprefix(prefix): v for k, v in metadata.items() if k.startswith(prefix)}


def _translate_keys(keys: Mapping[str, Any], table: Mapping[str, str]) -> dict[str, Any]:
    return {new: keys[old] for old, new in table.items() if keys.get(old) not in (None, "none")}


class TensorNames:
    """Translates the tensor names of one checkpoint."""

    def __init__(self, config: Mapping[str, Any], layout: Layout) -> None:
        self._global_names = {**GLOBAL_NAMES, **layout.gguf_global_names}
        self._layer_names = {**LAYER_NAMES, **layout.gguf_layer_names}
        self._mtp_names = layout.gguf_mtp_names
        self._mtp_block: str | None = None
        if config.get("mtp_num_hidden_layers"):
            self._mtp_block = str(config.get("num_hidden_layers"))

    def translate(self, name: str) -> str:
        """Returns a tensor's name in transformers. A part that no table knows is kept."""
        match name.split(".", 2):
            case ["blk", block, suffix]:
                in_layer = _look_up(suffix, self._layer_names) or suffix
                if block == self._mtp_block:
                    return _look_up(suffix, self._mtp_names) or f"{MTP_PREFIX}layers.0.{in_layer}"
                return f"model.layers.{block}.{in_layer}"
        return _look_up(name, self._global_names) or name


def _look_up(name: str, table: Mapping[str, str]) -> str | None:
    if name in table:
        return table[name]
    module, _, parameter = name.rpartition(".")
    return f"{table[module]}.{parameter}" if module in table else None
