"""DFlash and Qwen's MTP head in PyTorch, from their published designs. lucebox takes no part."""

import copy

import torch
from torch.nn import functional

from support import drafts


def rms(x, gains):
    return (
        x * torch.rsqrt(x.square().mean(-1, keepdim=True) + drafts.CONFIG["rms_norm_eps"]) * gains
    )


def turned(x, positions):
    half = x.shape[-1] // 2
    angles = positions[:, None] * drafts.CONFIG["rope_theta"] ** (-torch.arange(half) / half)
    a, b, cos, sin = x[..., :half], x[..., half:], angles.cos(), angles.sin()
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1)


def dflash(w, target, states, tokens, roots):
    """The logits of a block at each position in `roots`, but for its first row."""
    c, size = drafts.CONFIG, drafts.CONFIG["block_size"]
    captured = torch.cat([states[i + 1][0] for i in c["dflash_config"]["target_layer_ids"]], -1)
    context = rms(captured @ w["fc.weight"].T, w["hidden_norm.weight"])
    blocks = torch.full((len(roots), size), c["dflash_config"]["mask_token_id"])
    blocks[:, 0] = tokens[roots]
    h = target.get_input_embeddings()(blocks.ravel())
    own, starts = (roots[:, None] + torch.arange(size)).ravel(), roots.repeat_interleave(size)
    positions = torch.cat([torch.arange(len(context)), own])
    seen = torch.cat([positions[: len(context)] < starts[:, None], starts == starts[:, None]], 1)
    ages = own[:, None] - positions

    for index, kind in enumerate(c["layer_types"]):
        layer = {
            name.split(".", 2)[-1][:-7]: v for name, v in w.items() if f"layers.{index}." in name
        }
        x = rms(h, layer["input_layernorm"])
        both = torch.cat([context, x])
        q, k, v = (
            (rows @ layer[f"self_attn.{name}_proj"].T)
            .unflatten(-1, (-1, c["head_dim"]))
            .transpose(0, 1)
            for name, rows in (("q", x), ("k", both), ("v", both))
        )
        q, k = (
            turned(rms(q, layer["self_attn.q_norm"]), own),
            turned(rms(k, layer["self_attn.k_norm"]), positions),
        )
        mask = (
            seen & (ages >= 0) & (ages < c["sliding_window"])
            if kind == "sliding_attention"
            else seen
        )
        mixed = functional.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)
        h = h + mixed.transpose(0, 1).flatten(1) @ layer["self_attn.o_proj"].T
        x = rms(h, layer["post_attention_layernorm"])
        h = (
            h
            + (functional.silu(x @ layer["mlp.gate_proj"].T) * (x @ layer["mlp.up_proj"].T))
            @ layer["mlp.down_proj"].T
        )
    return target.lm_head(rms(h, w["norm.weight"])).unflatten(0, (-1, size))[:, 1:]


def mtp(w, target, hidden, tokens):
    """The head's outputs for the pairs (hidden[i], tokens[i]), through transformers' own layer."""

    def norm(x, name):
        return functional.rms_norm(
            x, x.shape[-1:], 1 + w[f"mtp.{name}.weight"], target.config.rms_norm_eps
        )

    embedded = norm(target.get_input_embeddings()(tokens), "pre_fc_norm_embedding")
    x = (torch.cat([embedded, norm(hidden, "pre_fc_norm_hidden")], -1) @ w["mtp.fc.weight"].T)[None]
    turns = target.model.rotary_emb(x, torch.arange(len(tokens)).expand(3, 1, -1))
    own = {name.removeprefix("mtp.layers.0."): v for name, v in w.items() if ".layers." in name}
    layer = copy.deepcopy(target.model.layers[3])
    return norm(torch.func.functional_call(layer, own, (x, turns), strict=True)[0], "norm")


def fit(w, loss, steps):
    optimiser = torch.optim.Adam([value.requires_grad_() for value in w.values()], 0.01)
    for _ in range(steps):
        optimiser.zero_grad()
        (last := loss()).backward()
        optimiser.step()
    print(f"fitted to a loss of {last.item():.2f}")
    return {name: value.detach().half().numpy() for name, value in w.items()}
