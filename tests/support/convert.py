"""Writes the families as GGUF, by the rules of llama.cpp's converter. The slow suite has llama.cpp
read these files, so that a fault here cannot hide one in lucebox's reader."""

import re

import gguf
import numpy as np

from support import families, tiny

RENAMES = {
    "dt_bias": "dt_proj.bias",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "layer_scalar": "layer_scalar.weight",
}
UNMAPPED = {  # in the gguf package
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


def settings(architecture, c):
    rope = c["rope_parameters"]
    full, size = rope.get("full_attention", rope), c["head_dim"]
    found = {
        "block_count": c["num_hidden_layers"],
        "context_length": c["max_position_embeddings"],
        "embedding_length": c["hidden_size"],
        "feed_forward_length": c.get("intermediate_size"),
        "attention.head_count": c.get("num_attention_heads_per_layer") or c["num_attention_heads"],
        "attention.head_count_kv": c["num_key_value_heads"],
        "attention.key_length": size,
        "attention.value_length": size,
        "attention.layer_norm_rms_epsilon": c["rms_norm_eps"],
        "rope.freq_base": full["rope_theta"],
        "rope.dimension_count": int(size * full.get("partial_rotary_factor", 1)),
        "expert_count": c.get("num_experts") or c.get("num_local_experts"),
        "expert_used_count": c.get("num_experts_per_tok"),
        "expert_feed_forward_length": c.get("moe_intermediate_size"),
        "expert_shared_feed_forward_length": c.get("shared_expert_intermediate_size"),
    }
    if full["rope_type"] == "yarn":
        found["rope.scaling.type"] = "yarn"
        found["rope.scaling.factor"] = full["factor"]
        found["rope.scaling.original_context_length"] = full["original_max_position_embeddings"]
        found["rope.scaling.yarn_beta_fast"] = full.get("beta_fast")
    if "sliding_attention" in rope:
        found["attention.sliding_window"] = c["sliding_window"]
        found["rope.freq_base_swa"] = rope["sliding_attention"]["rope_theta"]
        found["rope.dimension_count_swa"] = size
    if architecture.startswith("qwen35"):
        found["ssm.conv_kernel"] = c["linear_conv_kernel_dim"]
        found["ssm.state_size"] = c["linear_key_head_dim"]
        found["ssm.group_count"] = c["linear_num_key_heads"]
        found["ssm.time_step_rank"] = c["linear_num_value_heads"]
        found["ssm.inner_size"] = c["linear_num_value_heads"] * c["linear_value_head_dim"]
        found["full_attention_interval"] = 4
        found["rope.dimension_sections"] = [size // 16, size // 32, size // 32, 0]
    if architecture == "gemma4":
        own, slides = families.GEMMA, [kind == "sliding_attention" for kind in c["layer_types"]]
        keys = c["num_key_value_heads"], own["num_global_key_value_heads"]
        found["attention.head_count_kv"] = [keys[not sliding] for sliding in slides]
        found["attention.sliding_window_pattern"] = slides
        found["attention.shared_kv_layers"] = found["embedding_length_per_layer_input"] = 0
        found["final_logit_softcapping"] = c["final_logit_softcapping"]
        found["rope.dimension_count"] = own["global_head_dim"]
        for side in ("key", "value"):
            found[f"attention.{side}_length"] = own["global_head_dim"]
            found[f"attention.{side}_length_swa"] = size
    if architecture == "laguna":
        found["leading_dense_block_count"] = 1
        found["expert_weights_scale"] = c["moe_routed_scaling_factor"]
        found["expert_weights_norm"], found["expert_gating_func"] = True, 2
    return {key: value for key, value in found.items() if value is not None}


def _hybrid(name, value, c):
    keys, heads, size = (
        c[f"linear_{k}"] for k in ("num_key_heads", "num_value_heads", "value_head_dim")
    )
    order = np.arange(heads).reshape(keys, -1).T.ravel()
    channels = (order[:, None] * size + np.arange(size)).ravel()
    if "norm" in name and "linear_attn" not in name:
        return value + 1
    if "in_proj_qkv" in name or "conv1d" in name:
        value = value.reshape(len(value), -1)
        return np.concatenate([value[: -len(channels)], value[-len(channels) :][channels]])
    if "in_proj_z" in name or "out_proj" in name:
        return value.take(channels, int("out_proj" in name))
    if "A_log" in name:
        return -np.exp(value[order])
    return value[order] if re.search(r"in_proj_[ab]|dt_bias", name) else value


def _stacked(tensors):
    stacks = {}
    for name in sorted(tensors, key=lambda name: [int(n) for n in re.findall(r"\.(\d+)\.", name)]):
        stacks.setdefault(re.sub(r"experts\.\d+\.", "experts.", name), []).append(tensors[name])
    return {name: np.stack(parts) if len(parts) > 1 else parts[0] for name, parts in stacks.items()}


def gguf_name(architecture, name, layers):
    kinds = {text: kind for kind, text in gguf.MODEL_ARCH_NAMES.items()}
    names = gguf.get_tensor_name_map(kinds.get(architecture, gguf.MODEL_ARCH.QWEN2MOE), layers + 1)
    name = re.sub(r"^mtp\.(layers\.0\.)?", f"model.layers.{layers}.", name)
    name = re.sub(r"(experts\.\w+_proj)$", r"\1.weight", name)
    if (match := re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)) and match[2] in UNMAPPED:
        return f"blk.{match[1]}.{UNMAPPED[match[2]]}"
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    return names.get_name(name, (".weight", ".bias", ".scale"))


def write_settings(writer, found):
    adders = {bool: writer.add_bool, int: writer.add_uint32, float: writer.add_float32}
    for key, value in found.items():
        (adders | {str: writer.add_string, list: writer.add_array})[type(value)](
            f"{writer.arch}.{key}", value
        )


def open_writer(path, architecture, found, size):
    writer = gguf.GGUFWriter(path, architecture)
    write_settings(writer, found)
    tokenizer = tiny.byte_tokenizer()
    tokenizer.add_special_tokens(["ĀĀ"])
    tokenizer.add_special_tokens([f"<pad{i}>" for i in range(size - tokenizer.get_vocab_size())])
    tiny.write_vocabulary(writer, tokenizer, "qwen2")
    writer.add_token_merges(["Ā Ā"])  # llama.cpp insists on one
    writer.add_eos_token_id(258)
    writer.add_chat_template(tiny.TEMPLATE)
    return writer


def write_gguf(path, family, *, mtp=False, kind="F32"):
    c, architecture = families.config(family), family.replace("gemma4moe", "gemma4")
    found, layers = settings(architecture, c), c["num_hidden_layers"]
    if mtp:
        found |= {"block_count": layers + 1, "nextn_predict_layers": 1}
    writer = open_writer(path, architecture, found, c["vocab_size"])
    tensors = _stacked(families.weights(family, families.mtp_shapes(family) if mtp else None))
    if architecture == "gemma4":
        pairs = families.GEMMA["global_head_dim"] // 2
        writer.add_tensor(
            "rope_freqs.weight", np.float32([1] * (pairs // 4) + [1e30] * (pairs * 3 // 4))
        )
    for name, value in tensors.items():
        value = _hybrid(name, value, c) if architecture.startswith("qwen35") else value
        value = value.ravel() if "shared_expert_gate" in name else value
        stored = gguf.GGMLQuantizationType[kind if value.ndim > 1 and "_proj" in name else "F32"]
        data = gguf.quantize(np.ascontiguousarray(value), stored)
        writer.add_tensor(gguf_name(architecture, name, layers), data, raw_dtype=stored)
    tiny.finish(writer)
    return path
