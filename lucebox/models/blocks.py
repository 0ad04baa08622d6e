"""The blocks that layers are composed of. Each names its tensors and states their shapes."""

from typing import Any

import numpy as np

from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models.config import AttentionShape
from lucebox.models.network import Network


def qkv_weights(net: Network[Any], prefix: str, shape: AttentionShape) -> list[Tensor]:
    q_proj = net.weight(f"{prefix}.q_proj", shape.n_heads * shape.head_dim, net.config.hidden_size)
    return [q_proj, *kv_weights(net, prefix, shape)]


def kv_weights(net: Network[Any], prefix: str, shape: AttentionShape) -> list[Tensor]:
    kv_dim = shape.n_kv_heads * shape.head_dim
    return [
        net.weight(f"{prefix}.k_proj", kv_dim, net.config.hidden_size),
        net.weight(f"{prefix}.v_proj", kv_dim, net.config.hidden_size),
    ]


def biased_qkv(net: Network[Any], x: Value, prefix: str, shape: AttentionShape) -> list[Value]:
    q, k, v = net.graph.matmul(x, *qkv_weights(net, prefix, shape))
    net.add_bias(q, f"{prefix}.q_proj")
    net.add_bias(k, f"{prefix}.k_proj")
    net.add_bias(v, f"{prefix}.v_proj")
    return [q, k, v]


def attention(
    net: Network[Any],
    q: Value,
    k: Value,
    v: Value,
    head_dim: int,
    *,
    window: int = 0,
    scale: float | None = None,
    sinks: Tensor | None = None,
) -> Value:
    """Stores `k` and `v` in a new KV cache, and attends to it. A `window` of 0 sees everything."""
    if scale is None:
        scale = head_dim**-0.5
    cache = net.graph.kv_cache(KvCacheSpec(k.width // head_dim, head_dim, window))
    net.graph.store_kv(cache, k, v)
    return net.graph.attention(cache, q, scale, sinks=sinks)


def qk_norm_attention(net: Network[Any], x: Value, index: int, prefix: str) -> Value:
    """Applies full attention whose queries and keys are normalised before RoPE, as Qwen3's are."""
    shape = net.config.attention_shape(index)
    rope = net.rope(net.config.rope_parameters, shape.head_dim)
    q, k, v = net.graph.matmul(x, *qkv_weights(net, prefix, shape))
    q = rope(net.norm(q, f"{prefix}.q_norm", shape.head_dim))
    k = rope(net.norm(k, f"{prefix}.k_norm", shape.head_dim))
    return attention(net, q, k, v, shape.head_dim)


def causal_conv(
    net: Network[Any],
    x: Value,
    prefix: str,
    kernel_size: int,
    activation: Activation = Activation.IDENTITY,
) -> Value:
    """Convolves each channel with its last positions, which a new recurrent state holds."""
    kernel = net.weight(prefix, x.width, kernel_size).mapped(np.transpose)
    return net.graph.conv(net.graph.state(kernel_size - 1, x.width), x, kernel, activation)


def mlp(
    net: Network[Any],
    x: Value,
    prefix: str,
    intermediate_size: int,
    *,
    residual: Value | None = None,
    activation: Activation = Activation.SILU,
) -> Value:
    """Applies a gated MLP. With `residual`, the output is added to that value in place."""
    gate_proj = net.weight(f"{prefix}.gate_proj", intermediate_size, x.width)
    up_proj = net.weight(f"{prefix}.up_proj", intermediate_size, x.width)
    hidden = net.graph.glu(x, gate_proj, up_proj, activation)
    if residual is None:
        return net.linear(hidden, f"{prefix}.down_proj", x.width)
    net.add_linear(residual, hidden, f"{prefix}.down_proj")
    return residual


def router(
    net: Network[Any],
    x: Value,
    prefix: str,
    activation: Activation = Activation.SOFTMAX,
    *,
    biases: Tensor | None = None,
    scales: Tensor | None = None,
    normalize: bool = True,
    has_bias: bool = False,
) -> Value:
    """Returns each row's top-k experts and their weights, for `experts`.

    `biases` sway only the choice. With `has_bias`, the router's own bias is part of its logits.
    """
    n_experts = net.config.num_experts
    top_k = net.config.num_experts_per_tok
    (logits,) = net.graph.matmul(x, net.unquantized_weight(prefix, n_experts, x.width))
    if has_bias:
        net.add_bias(logits, prefix)
    biases = biases or net.constant(0, n_experts)
    scales = scales or net.constant(1, n_experts)
    return net.graph.route(logits, top_k, activation, biases, scales, normalize)


def experts(
    net: Network[Any],
    x: Value,
    routing: Value,
    prefix: str,
    *,
    residual: Value | None = None,
    activation: Activation = Activation.SILU,
) -> Value:
    """Applies the routed experts. With `residual`, the output is added to that value in place."""
    intermediate_size = net.config.moe_intermediate_size
    matrices = [
        _stack_experts(net, prefix, "gate_proj", intermediate_size, x.width),
        _stack_experts(net, prefix, "up_proj", intermediate_size, x.width),
        _stack_experts(net, prefix, "down_proj", x.width, intermediate_size),
    ]
    return net.graph.experts(x, routing, matrices, activation, residual)


def _stack_experts(net: Network[Any], prefix: str, name: str, rows: int, columns: int) -> Tensor:
    """Returns one projection of all experts as a single matrix.

    A checkpoint holds experts one by one, stacked, or stacked with gate and up rows fused.
    """
    n_experts = net.config.num_experts
    if net.checkpoint.has(f"{prefix}.0.{name}.weight"):
        parts = [
            (net.weight(f"{prefix}.{expert}.{name}", rows, columns), range(rows))
            for expert in range(n_experts)
        ]
    elif name != "down_proj" and net.checkpoint.has(f"{prefix}.gate_up_proj"):
        fused = net.tensor(f"{prefix}.gate_up_proj", n_experts, 2 * rows, columns)
        first_row = rows if name == "up_proj" else 0
        starts = range(first_row, fused.rows, 2 * rows)
        parts = [(fused, range(start, start + rows)) for start in starts]
    else:
        stacked = net.tensor(f"{prefix}.{name}", n_experts, rows, columns)
        parts = [(stacked, range(n_experts * rows))]
    tensors = [tensor for tensor, _ in parts]
    if len({tensor.type for tensor in tensors}) > 1:
        raise net.checkpoint.error(f"experts of different types in {prefix} are not supported")
    return Tensor.gathered(f"{tensors[0].name} as {name}.weight", parts)
