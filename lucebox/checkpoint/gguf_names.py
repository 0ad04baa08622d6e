"""GGUF's names for settings and tensors, in those of transformers."""

from typing import Any

# Keys here follow the architecture's name.
CONFIG_KEYS = {
    "block_count": "num_hidden_layers",
    "nextn_predict_layers": "mtp_num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "embedding_length_per_layer_input": "hidden_size_per_layer_input",
    "feed_forward_length": "intermediate_size",
    "final_logit_softcapping": "final_logit_softcapping",
    "full_attention_interval": "full_attention_interval",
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
    "attention.shared_kv_layers": "num_kv_shared_layers",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
    "ssm.state_size": "linear_key_head_dim",
    "dflash.block_size": "block_size",
    "dflash.mask_token_id": "mask_token_id",
    "dflash.target_layer_ids": "target_layer_ids",
}
ROPE_KEYS = {
    "rope.freq_base": "rope_theta",
    "rope.dimension_count": "rotary_dim",
    "rope.scaling.type": "rope_type",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
}
SLIDING_ROPE_KEYS = {
    **dict.fromkeys(("rope.freq_base_swa", "rope.swa.freq_base"), "rope_theta"),
    **dict.fromkeys(("rope.dimension_count_swa", "rope.swa.dimension_count"), "rotary_dim"),
}

# A module, whose `.weight` or `.bias` carries over, or else a whole name.
OUTER_NAMES = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    **dict.fromkeys(("dflash.fc", "dflash_fc"), "model.fc"),
    **dict.fromkeys(("dflash.hidden_norm", "dflash_hidden_norm"), "model.hidden_norm"),
}
MTP_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_gate": "self_attn.g_proj",
    **dict.fromkeys(("ffn_norm", "post_attention_norm"), "post_attention_layernorm"),
    **{f"ffn_{x}": f"mlp.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_shexp": f"mlp.shared_expert.{x}_proj" for x in ("gate", "up", "down")},
    **{f"ffn_{x}_exps.weight": f"mlp.experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "exp_probs_b.bias": "mlp.experts.e_score_correction_bias",
}
QWEN35_NAMES = {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_a": "linear_attn.decay_slopes",  # -exp(A_log)
    **dict.fromkeys(("ssm_dt.bias", "ssm_dt"), "linear_attn.dt_bias"),
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
}
GEMMA4_NAMES = {
    "ffn_norm": "pre_feedforward_layernorm",
    "pre_ffw_norm_2": "pre_feedforward_layernorm_2",
    **{f"post_ffw_norm{x}": f"post_feedforward_layernorm{x}" for x in ("", "_1", "_2")},
    **{f"ffn_{x}_exps.weight": f"experts.{x}_proj" for x in ("gate", "up", "gate_up", "down")},
    "ffn_gate_inp.weight": "router.proj.weight",
    "ffn_gate_inp.scale": "router.scale",
    "ffn_down_exps.scale": "router.per_expert_scale",
    "layer_output_scale.weight": "layer_scalar",
}
OWN_NAMES = {"qwen35": QWEN35_NAMES, "qwen35moe": QWEN35_NAMES, "gemma4": GEMMA4_NAMES}


def config_of(metadata: dict[str, Any]) -> dict[str, Any]:
    architecture = str(metadata.get("general.architecture"))

    def get(key: str) -> Any:
        return metadata.get(f"{architecture}.{key}")

    def translate(keys: dict[str, str]) -> dict[str, Any]:
        return {ours: get(key) for key, ours in keys.items() if get(key) not in (None, "none")}

    config = {
        "model_type": architecture,
        "rope_parameters": translate(ROPE_KEYS),
        "sliding_rope": translate(SLIDING_ROPE_KEYS) or None,
        **translate(CONFIG_KEYS),
    }
    if get("attention.key_length_swa"):
        config["global_head_dim"] = config.get("head_dim")
        config["head_dim"] = get("attention.key_length_swa")
    if isinstance(pattern := get("attention.sliding_window_pattern"), list):
        config["layer_types"] = [f"{'sliding' if s else 'full'}_attention" for s in pattern]
    for key in ("num_attention_heads", "num_key_value_heads"):
        if isinstance(counts := config.get(key), list) and counts:
            config |= {key: max(counts), f"{key}_per_layer": counts}
    match config.get("num_hidden_layers"), config.get("mtp_num_hidden_layers"):
        case int(blocks), int(extra):
            config["num_hidden_layers"] = blocks - extra
    match get("ssm.inner_size"), get("ssm.time_step_rank"):
        case int(width), int(heads) if heads:
            config["linear_value_head_dim"] = width // heads
    return config


def tensor_name(name: str, config: dict[str, Any]) -> str:
    match name.split(".", 2):
        case ["blk", layer, rest]:
            names = LAYER_NAMES | OWN_NAMES.get(config["model_type"], {})
            if config.get("mtp_num_hidden_layers") and layer == str(
                config.get("num_hidden_layers")
            ):
                return _renamed(rest, MTP_NAMES) or f"mtp.layers.0.{_renamed(rest, names) or rest}"
            return f"model.layers.{layer}.{_renamed(rest, names) or rest}"
    return _renamed(name, OUTER_NAMES) or name


def _renamed(name: str, names: dict[str, str]) -> str | None:
    module, _, part = name.rpartition(".")
    return names.get(name) or (f"{names[module]}.{part}" if module in names else None)
