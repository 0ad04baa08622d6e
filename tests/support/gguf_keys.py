"""The metadata that llama.cpp's converter writes for each family."""

import gguf

from support import families


def settings(architecture, config):
    """Returns a model's GGUF keys, without the architecture's name that precedes them."""
    rope = config["rope_parameters"]
    full_rope = rope.get("full_attention", rope)
    head_dim = config.get("head_dim") or config["qk_rope_head_dim"]
    keys = {
        "block_count": config["num_hidden_layers"],
        "context_length": config["max_position_embeddings"],
        "embedding_length": config["hidden_size"],
        "feed_forward_length": config.get("intermediate_size"),
        "attention.head_count": config.get("num_attention_heads_per_layer")
        or config["num_attention_heads"],
        "attention.head_count_kv": config["num_key_value_heads"],
        "attention.key_length": head_dim,
        "attention.value_length": head_dim,
        "attention.layer_norm_rms_epsilon": config["rms_norm_eps"],
        "rope.freq_base": full_rope["rope_theta"],
        "rope.dimension_count": int(head_dim * full_rope.get("partial_rotary_factor", 1)),
        "expert_count": config.get("num_experts") or config.get("num_local_experts"),
        "expert_used_count": config.get("num_experts_per_tok"),
        "expert_feed_forward_length": config.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": config.get("shared_expert_intermediate_size"),
    }
    if full_rope["rope_type"] == "yarn":
        keys["rope.scaling.type"] = "yarn"
        keys["rope.scaling.factor"] = full_rope["factor"]
        keys["rope.scaling.original_context_length"] = full_rope["original_max_position_embeddings"]
        keys["rope.scaling.yarn_beta_fast"] = full_rope.get("beta_fast")
    if "sliding_attention" in rope:
        keys["attention.sliding_window"] = config["sliding_window"]
        keys["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        keys["rope.dimension_count_swa"] = head_dim
    if architecture in OWN_KEYS:
        keys |= OWN_KEYS[architecture](config)
    return {key: value for key, value in keys.items() if value is not None}


def _delta_net_keys(config):
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "full_attention_interval": config["layer_types"].index("full_attention") + 1,
    }


def _qwen35_keys(config):
    head_dim = config["head_dim"]
    sections = [head_dim // 16, head_dim // 32, head_dim // 32, 0]
    return _delta_net_keys(config) | {"rope.dimension_sections": sections}


def _gemma4_keys(config):
    global_head_dim = families.GEMMA["global_head_dim"]
    global_kv_heads = config["num_key_value_heads"]
    if config["attention_k_eq_v"]:
        global_kv_heads = families.GEMMA["num_global_key_value_heads"]
    pattern = [layer_type == "sliding_attention" for layer_type in config["layer_types"]]
    n_shared = config["num_kv_shared_layers"]
    mlp_size = config["intermediate_size"]
    if config["use_double_wide_mlp"]:
        mlp_size = [mlp_size] * (len(pattern) - n_shared) + [2 * mlp_size] * n_shared
    return {
        "feed_forward_length": mlp_size,
        "attention.head_count_kv": [
            config["num_key_value_heads"] if is_sliding else global_kv_heads
            for is_sliding in pattern
        ],
        "attention.sliding_window_pattern": pattern,
        "attention.shared_kv_layers": n_shared,
        "embedding_length_per_layer_input": config.get("hidden_size_per_layer_input", 0),
        "final_logit_softcapping": config["final_logit_softcapping"],
        "rope.dimension_count": global_head_dim,
        "attention.key_length": global_head_dim,
        "attention.key_length_swa": config["head_dim"],
        "attention.value_length": global_head_dim,
        "attention.value_length_swa": config["head_dim"],
    }


def _laguna_keys(config):
    return {
        "leading_dense_block_count": 1,
        "expert_weights_scale": config["moe_routed_scaling_factor"],
        "expert_weights_norm": True,
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }


def _granite_keys(config):
    return {
        "attention.key_length": None,
        "attention.value_length": None,
        "attention.scale": config["attention_multiplier"],
        "embedding_scale": config["embedding_multiplier"],
        "residual_scale": config["residual_multiplier"],
        "logit_scale": config["logits_scaling"],
    }


def _mistral3_keys(config):
    rope = config["rope_parameters"]
    return {
        "rope.scaling.yarn_log_multiplier": rope["mscale_all_dim"],
        "attention.temperature_scale": rope["llama_4_scaling_beta"],
    }


def _lfm2_keys(config):
    return {
        "attention.head_count_kv": [
            0 if layer_type == "conv" else config["num_key_value_heads"]
            for layer_type in config["layer_types"]
        ],
        "attention.layer_norm_rms_epsilon": config["norm_eps"],
        "shortconv.l_cache": config["conv_L_cache"],
        "feed_forward_length": families.layer_shapes("lfm2", 0)["feed_forward.w1.weight"][0],
    }


def _lfm2_moe_keys(config):
    return _lfm2_keys(config) | {
        "feed_forward_length": config["intermediate_size"],
        "leading_dense_block_count": config["num_dense_layers"],
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }


def _gpt_oss_keys(config):
    return {
        "attention.sliding_window": config["sliding_window"],
        "expert_feed_forward_length": config["intermediate_size"],
    }


def _deepseek2_keys(config):
    """Latent attention is described as one key head, whose first part is also the value."""
    rope_dim = config["qk_rope_head_dim"]
    return {
        "attention.head_count_kv": 1,
        "attention.q_lora_rank": config["q_lora_rank"],
        "attention.kv_lora_rank": config["kv_lora_rank"],
        "attention.key_length": config["kv_lora_rank"] + rope_dim,
        "attention.value_length": config["kv_lora_rank"],
        "attention.key_length_mla": config["qk_nope_head_dim"] + rope_dim,
        "attention.value_length_mla": config["v_head_dim"],
        "leading_dense_block_count": 1,
        "expert_count": config["n_routed_experts"],
        "expert_shared_count": config["n_shared_experts"],
        "expert_group_count": config["n_group"],
        "expert_group_used_count": config["topk_group"],
        "expert_weights_scale": config["routed_scaling_factor"],
        "expert_weights_norm": config["norm_topk_prob"],
        "expert_gating_func": int(gguf.ExpertGatingFuncType.SIGMOID),
    }


OWN_KEYS = {
    "qwen3next": _delta_net_keys,
    "mistral3": _mistral3_keys,
    "lfm2": _lfm2_keys,
    "lfm2moe": _lfm2_moe_keys,
    "gpt-oss": _gpt_oss_keys,
    "deepseek2": _deepseek2_keys,
    "qwen35": _qwen35_keys,
    "qwen35moe": _qwen35_keys,
    "gemma4": _gemma4_keys,
    "laguna": _laguna_keys,
    "granite": _granite_keys,
    "granitemoe": _granite_keys,
}
