"""DFlash and Qwen's MTP head in PyTorch, from their published designs. lucebox takes no part."""

import copy

import torch
from torch.nn import functional

from support import drafts

CONFIG = drafts.CONFIG


def rms_norm(x, weight):
    return x * torch.rsqrt(x.square().mean(-1, keepdim=True) + CONFIG["rms_norm_eps"]) * weight


def rope(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None] * CONFIG["rope_theta"] ** (-torch.arange(half) / half)
    cos = angles.cos()
    sin = angles.sin()
    x1, x2 = x.split(half, -1)
    return torch.cat([x1 * cos - x2 * sin, x1 * sin + x2 * cos], -1)


def project_heads(x, weight):
    """Returns a projection with the shape [heads, rows, head_dim]."""
    return (x @ weight.T).unflatten(-1, (-1, CONFIG["head_dim"])).transpose(0, 1)


def with_prefix(weights, prefix):
    return {name.removeprefix(prefix): w for name, w in weights.items() if name.startswith(prefix)}


def dflash(weights, target, hidden_states, tokens, roots):
    """Drafts a block from each position in `roots`, and returns the logits of its masks."""
    block_size = CONFIG["block_size"]
    # The first of transformers' hidden states is the embedding.
    features = [hidden_states[i + 1][0] for i in CONFIG["dflash_config"]["target_layer_ids"]]
    context = torch.cat(features, -1) @ weights["fc.weight"].T
    context = rms_norm(context, weights["hidden_norm.weight"])
    blocks = torch.full((len(roots), block_size), CONFIG["dflash_config"]["mask_token_id"])
    blocks[:, 0] = tokens[roots]
    x = target.get_input_embeddings()(blocks.ravel())

    # A row sees the context before its block's root, and its own block.
    context_positions = torch.arange(len(context))
    q_positions = (roots[:, None] + torch.arange(block_size)).ravel()
    k_positions = torch.cat([context_positions, q_positions])
    row_roots = roots.repeat_interleave(block_size)
    sees_context = context_positions < row_roots[:, None]
    sees_block = row_roots == row_roots[:, None]
    full_mask = torch.cat([sees_context, sees_block], 1)
    distances = q_positions[:, None] - k_positions
    sliding_mask = full_mask & (distances >= 0) & (distances < CONFIG["sliding_window"])

    for index, layer_type in enumerate(CONFIG["layer_types"]):
        layer = with_prefix(weights, f"layers.{index}.")
        h = rms_norm(x, layer["input_layernorm.weight"])
        kv_input = torch.cat([context, h])
        q = project_heads(h, layer["self_attn.q_proj.weight"])
        k = project_heads(kv_input, layer["self_attn.k_proj.weight"])
        v = project_heads(kv_input, layer["self_attn.v_proj.weight"])
        q = rope(rms_norm(q, layer["self_attn.q_norm.weight"]), q_positions)
        k = rope(rms_norm(k, layer["self_attn.k_norm.weight"]), k_positions)
        mask = sliding_mask if layer_type == "sliding_attention" else full_mask
        h = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        x = x + h.transpose(0, 1).flatten(1) @ layer["self_attn.o_proj.weight"].T

        h = rms_norm(x, layer["post_attention_layernorm.weight"])
        gate = functional.silu(h @ layer["mlp.gate_proj.weight"].T)
        up = h @ layer["mlp.up_proj.weight"].T
        x = x + (gate * up) @ layer["mlp.down_proj.weight"].T
    logits = target.lm_head(rms_norm(x, weights["norm.weight"]))
    return logits.unflatten(0, (-1, block_size))[:, 1:]


def mtp(weights, target, hidden, tokens):
    """Returns the head's output for each pair (hidden[i], tokens[i]), by transformers' layer."""

    def norm(x, name):
        weight = 1 + weights[f"mtp.{name}.weight"]
        return functional.rms_norm(x, x.shape[-1:], weight, target.config.rms_norm_eps)

    embedding = norm(target.get_input_embeddings()(tokens), "pre_fc_norm_embedding")
    x = torch.cat([embedding, norm(hidden, "pre_fc_norm_hidden")], -1)
    x = (x @ weights["mtp.fc.weight"].T)[None]
    positions = torch.arange(len(tokens)).expand(3, 1, -1)  # Qwen3.5's RoPE has three axes.
    position_embeddings = target.model.rotary_emb(x, positions)
    layer = copy.deepcopy(target.model.layers[-1])
    layer_weights = with_prefix(weights, "mtp.layers.0.")
    x = torch.func.functional_call(layer, layer_weights, (x, position_embeddings), strict=True)
    return norm(x[0], "norm")


def fit(weights, loss_function, steps):
    """Trains the weights in place, and returns them as float16 arrays."""
    optimizer = torch.optim.Adam([value.requires_grad_() for value in weights.values()], lr=0.01)
    for _ in range(steps):
        optimizer.zero_grad()
        loss = loss_function()
        loss.backward()
        optimizer.step()
    print(f"fitted to a loss of {loss.item():.2f}")
    return {name: value.detach().half().numpy() for name, value in weights.items()}
