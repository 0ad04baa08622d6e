"""Writes the families as GGUF, by the rules of llama.cpp's converter.

The slow suite has llama.cpp read these files, so that a fault here cannot hide one in our reader.
"""

import re

import gguf
import numpy as np

from support import families, tiny

# The gguf package knows these tensors by other names.
RENAMES = {
    "dt_bias": "dt_proj.bias",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "layer_scalar": "layer_scalar.weight",
}
# The gguf package's tables lack these names for some architectures.
UNMAPPED = {
    "self_attn.g_proj.weight": "attn_gate.weight",
    "mlp.experts.e_score_correction_bias": "exp_probs_b.bias",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in ("gate", "up", "down")},
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
}


def settings(architecture, config):
    """Returns a model's GGUF keys, without the architecture's name that precedes them."""
    rope = config["rope_parameters"]
    full_rope = rope.get("full_attention", rope)
    head_dim = config["head_dim"]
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
    if architecture.startswith("qwen35"):
        keys |= _qwen35_keys(config)
    if architecture == "gemma4":
        keys |= _gemma4_keys(config)
    if architecture == "laguna":
        keys |= _laguna_keys(config)
    return {key: value for key, value in keys.items() if value is not None}


def _qwen35_keys(config):
    head_dim = config["head_dim"]
    return {
        "ssm.conv_kernel": config["linear_conv_kernel_dim"],
        "ssm.state_size": config["linear_key_head_dim"],
        "ssm.group_count": config["linear_num_key_heads"],
        "ssm.time_step_rank": config["linear_num_value_heads"],
        "ssm.inner_size": config["linear_num_value_heads"] * config["linear_value_head_dim"],
        "full_attention_interval": 4,
        "rope.dimension_sections": [head_dim // 16, head_dim // 32, head_dim // 32, 0],
    }


def _gemma4_keys(config):
    global_head_dim = families.GEMMA["global_head_dim"]
    global_kv_heads = families.GEMMA["num_global_key_value_heads"]
    pattern = [layer_type == "sliding_attention" for layer_type in config["layer_types"]]
    return {
        "attention.head_count_kv": [
            config["num_key_value_heads"] if is_sliding else global_kv_heads
            for is_sliding in pattern
        ],
        "attention.sliding_window_pattern": pattern,
        "attention.shared_kv_layers": 0,
        "embedding_length_per_layer_input": 0,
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


def _convert_qwen35_tensor(name, value, config):
    """Adds 1 to norms, exponentiates the decay, and tiles the value heads over the key heads."""
    head_dim = config["linear_value_head_dim"]
    heads = np.arange(config["linear_num_value_heads"])
    head_order = heads.reshape(config["linear_num_key_heads"], -1).T.ravel()
    channel_order = (head_order[:, None] * head_dim + np.arange(head_dim)).ravel()
    if "norm" in name and "linear_attn" not in name:
        return value + 1
    if "in_proj_qkv" in name or "conv1d" in name:
        qk, v = np.split(value.reshape(len(value), -1), [-len(channel_order)])
        return np.concatenate([qk, v[channel_order]])
    if "in_proj_z" in name:
        return value[channel_order]
    if "out_proj" in name:
        return value[:, channel_order]
    if "A_log" in name:
        return -np.exp(value[head_order])
    if re.search(r"in_proj_[ab]|dt_bias", name):
        return value[head_order]
    return value


def _gemma4_freq_factors():
    """A full layer rotates a quarter of its pairs, and a huge divisor stops the others."""
    n_pairs = families.GEMMA["global_head_dim"] // 2
    factors = np.full(n_pairs, 1e30, np.float32)
    factors[: n_pairs // 4] = 1
    return factors


def _stack_experts(tensors):
    def indices(name):
        return [int(index) for index in re.findall(r"\.(\d+)\.", name)]

    stacks = {}
    for name in sorted(tensors, key=indices):
        stack_name = re.sub(r"experts\.\d+\.", "experts.", name)
        stacks.setdefault(stack_name, []).append(tensors[name])
    return {name: np.stack(parts) if len(parts) > 1 else parts[0] for name, parts in stacks.items()}


def gguf_name(architecture, name, layers):
    """Returns a tensor's GGUF name. An MTP head becomes the block after the last layer."""
    known = {text: model_arch for model_arch, text in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(known.get(architecture, gguf.MODEL_ARCH.QWEN2MOE), layers + 1)
    name = re.sub(r"^mtp\.(layers\.0\.)?", f"model.layers.{layers}.", name)
    name = re.sub(r"(experts\.\w+_proj)$", r"\1.weight", name)
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
    if match and match[2] in UNMAPPED:
        return f"blk.{match[1]}.{UNMAPPED[match[2]]}"
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    return names.get_name(name, (".weight", ".bias", ".scale"))


def write_settings(writer, keys):
    adders = {
        bool: writer.add_bool,
        int: writer.add_uint32,
        float: writer.add_float32,
        str: writer.add_string,
        list: writer.add_array,
    }
    for key, value in keys.items():
        adders[type(value)](f"{writer.arch}.{key}", value)


def open_writer(path, architecture, keys, vocab_size):
    writer = gguf.GGUFWriter(path, architecture)
    write_settings(writer, keys)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(["ĀĀ"])
    n_padding = vocab_size - tokenizer.get_vocab_size()
    tokenizer.add_special_tokens([f"<pad{i}>" for i in range(n_padding)])
    tiny.write_vocabulary(writer, tokenizer, "qwen2")
    writer.add_token_merges(["Ā Ā"])  # llama.cpp insists on at least one merge.
    writer.add_eos_token_id(258)
    writer.add_chat_template(tiny.TEMPLATE)
    return writer


def write_gguf(path, family, *, mtp=False, kind="F32"):
    config = families.config(family)
    architecture = family.replace("gemma4moe", "gemma4")
    keys = settings(architecture, config)
    n_layers = config["num_hidden_layers"]
    if mtp:
        keys |= {"block_count": n_layers + 1, "nextn_predict_layers": 1}
    writer = open_writer(path, architecture, keys, config["vocab_size"])
    if architecture == "gemma4":
        writer.add_tensor("rope_freqs.weight", _gemma4_freq_factors())
    tensors = families.weights(family, families.mtp_shapes(family) if mtp else None)
    for name, value in _stack_experts(tensors).items():
        if architecture.startswith("qwen35"):
            value = _convert_qwen35_tensor(name, value, config)
        if "shared_expert_gate" in name:
            value = value.ravel()
        type_name = kind if value.ndim > 1 and "_proj" in name else "F32"
        tiny.add_tensor(writer, gguf_name(architecture, name, n_layers), value, type_name)
    tiny.finish(writer)
    return path
