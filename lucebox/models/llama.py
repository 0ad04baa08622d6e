"""Llama 2 and 3, and SmolLM2."""

from collections.abc import Callable

from lucebox.checkpoint import Checkpoint
from lucebox.models.blocks import Network
from lucebox.models.config import DecoderConfig

FIXED = {"hidden_act": "silu", "attention_bias": False, "mlp_bias": False, "num_experts": 0}


def describe(checkpoint: Checkpoint) -> Network:
    return decoder(checkpoint, DecoderConfig.read(checkpoint, **FIXED), lambda layer: True)


def decoder(
    checkpoint: Checkpoint, config: DecoderConfig, uses_rope: Callable[[int], bool]
) -> Network:
    net = Network(checkpoint, config)
    # For these families GGUF reorders the rows of Q and K, so that RoPE pairs neighbours.
    neighbours = checkpoint.format == "gguf"
    x = net.embed()
    angles = net.rope_angles()
    for index in range(config.num_hidden_layers):
        layer = f"model.layers.{index}"
        h = net.norm(x, f"{layer}.input_layernorm")
        h = net.attention(
            h, f"{layer}.self_attn", angles if uses_rope(index) else None, neighbours=neighbours
        )
        if index == config.num_hidden_layers - 1:
            # The last keys and values are stored: from here on, only rows with logits matter.
            x, h = net.graph.select(x), net.graph.select(h)
        net.add_projection(x, h, f"{layer}.self_attn.o_proj")
        h = net.gated_mlp(net.norm(x, f"{layer}.post_attention_layernorm"), f"{layer}.mlp")
        net.add_projection(x, h, f"{layer}.mlp.down_proj")
    net.sample(net.norm(x, "model.norm"))
    return net
