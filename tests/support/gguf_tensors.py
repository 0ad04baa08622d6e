"""What llama.cpp's converter does to the tensors of each family, and how it names them."""

import re

import gguf
import numpy as np

from support import families

# The gguf package knows these tensors by other names.
RENAMES = {
    "dt_bias": "dt_proj.bias",
    "router.scale": "router.proj.scale",
    "router.per_expert_scale": "experts.down_proj.scale",
    "layer_scalar": "layer_scalar.weight",
    "self_attn.sinks": "self_attn.sinks.weight",
    "_proj_bias": "_proj.bias",
    "expert_bias": "expert_bias.bias",
    "gate.e_score_correction_bias": "gate.e_score_correction.bias",
}
# The gguf package's tables lack these names for some architectures.
UNMAPPED = {
    "self_attn.g_proj.weight": "attn_gate.weight",
    "mlp.experts.e_score_correction_bias": "exp_probs_b.bias",
    "linear_attn.in_proj_qkvz.weight": "ssm_in.weight",
    "self_attn.q_norm.weight": "attn_q_norm.weight",
    "self_attn.k_norm.weight": "attn_k_norm.weight",
    **{f"mlp.{x}_proj.weight": f"ffn_{x}.weight" for x in ("gate", "up", "down")},
    "fc.weight": "nextn.eh_proj.weight",
    "pre_fc_norm_embedding.weight": "nextn.enorm.weight",
    "pre_fc_norm_hidden.weight": "nextn.hnorm.weight",
    "norm.weight": "nextn.shared_head_norm.weight",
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
    name = re.sub(r"^model\.(?=.*feed_forward\.experts)", "", name)
    match = re.fullmatch(r"model\.layers\.(\d+)\.(.*)", name)
    if match and match[2] in UNMAPPED:
        return f"blk.{match[1]}.{UNMAPPED[match[2]]}"
    for old, new in RENAMES.items():
        name = name.replace(old, new)
    return names.get_name(name, (".weight", ".bias", ".scale"))


def _qwen35_tensors(tensors, config):
    return {name: _convert_qwen35_tensor(name, value, config) for name, value in tensors.items()}


def _gemma4_tensors(tensors, config):
    return tensors | {"rope_freqs.weight": _gemma4_freq_factors()}


def _llama_tensors(tensors, config):
    """Permutes the rows of Q and K, so that RoPE pairs neighbours."""
    for name in tensors:
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            halves = tensors[name].reshape(-1, 2, config["head_dim"] // 2, config["hidden_size"])
            tensors[name] = halves.swapaxes(1, 2).reshape(tensors[name].shape)
    return tensors


def _granite_moe_tensors(tensors, config):
    for layer in _modules(tensors, "block_sparse_moe.input_linear.weight"):
        fused = tensors.pop(f"{layer}block_sparse_moe.input_linear.weight")
        gate, up = np.split(fused, 2, axis=1)
        tensors |= {f"{layer}mlp.experts.gate_proj": gate, f"{layer}mlp.experts.up_proj": up}
    return _llama_tensors(tensors, config)


def _qwen3_next_tensors(tensors, config):
    """Adds 1 to norms, exponentiates the decay, and takes q, k, v and z out of their groups."""
    for name, value in tensors.items():
        if "norm" in name and "linear_attn" not in name:
            tensors[name] = value + 1
        elif "A_log" in name:
            tensors[name] = -np.exp(value)
    n_groups = config["linear_num_key_heads"]
    key_rows = config["linear_key_head_dim"]
    value_rows = config["linear_num_value_heads"] // n_groups * config["linear_value_head_dim"]
    width = config["hidden_size"]
    for module in _modules(tensors, "in_proj_qkvz.weight"):
        groups = tensors.pop(f"{module}in_proj_qkvz.weight").reshape(n_groups, -1, width)
        parts = np.split(groups, np.cumsum([key_rows, key_rows, value_rows]), axis=1)
        *qkv, z = (part.reshape(-1, width) for part in parts)
        tensors[f"{module}in_proj_qkv.weight"] = np.concatenate(qkv)
        tensors[f"{module}in_proj_z.weight"] = z
    return tensors


def _gpt_oss_tensors(tensors, config):
    """Transposes the experts' matrices, and parts the alternating gate and up rows."""
    for module in _modules(tensors, "gate_up_proj"):
        tensors[f"{module}down_proj"] = tensors[f"{module}down_proj"].swapaxes(1, 2)
        fused = tensors.pop(f"{module}gate_up_proj").swapaxes(1, 2)
        biases = tensors.pop(f"{module}gate_up_proj_bias")
        for start, name in enumerate(("gate_proj", "up_proj")):
            tensors[f"{module}{name}"] = fused[:, start::2]
            tensors[f"{module}{name}_bias"] = biases[:, start::2]
    return tensors


def _deepseek2_tensors(tensors, config):
    """Parts each head's key and value projections, and transposes the first."""
    for module in _modules(tensors, "kv_b_proj.weight"):
        shape = (config["num_attention_heads"], -1, config["kv_lora_rank"])
        heads = tensors.pop(f"{module}kv_b_proj.weight").reshape(shape)
        keys, values = np.split(heads, [config["qk_nope_head_dim"]], axis=1)
        tensors[f"{module}k_b_proj.weight"] = keys.swapaxes(1, 2)
        tensors[f"{module}v_b_proj.weight"] = values
    return tensors


def _modules(tensors, suffix):
    """Returns what precedes `suffix` in each name that ends in it."""
    return [name.removesuffix(suffix) for name in tensors if name.endswith(suffix)]


CONVERTERS = {
    "qwen35": _qwen35_tensors,
    "qwen35moe": _qwen35_tensors,
    "gemma4": _gemma4_tensors,
    "qwen3next": _qwen3_next_tensors,
    "llama": _llama_tensors,
    "mistral3": _llama_tensors,
    "gpt-oss": _gpt_oss_tensors,
    "deepseek2": _deepseek2_tensors,
    "granite": _llama_tensors,
    "granitemoe": _granite_moe_tensors,
}


def converted(architecture, config, tensors):
    """Returns the tensors as a GGUF file holds them, though still by names of transformers."""
    tensors = _stack_experts(tensors)
    if architecture in CONVERTERS:
        tensors = CONVERTERS[architecture](tensors, config)
    return {name: value.squeeze() if value.size > 1 else value for name, value in tensors.items()}
