"""The blocks that layers are composed from. Each names its tensors and their shapes."""

from dataclasses import replace
from typing import Any, NamedTuple

from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models.network import Network

Net = Network[Any]


class Heads(NamedTuple):
    queries: int
    keys: int
    size: int


def heads_of(net: Net, index: int) -> Heads:
    queries, keys = net.config.head_counts(index)
    return Heads(queries, keys, net.config.head_dim)


def qkv_weights(net: Net, at: str, heads: Heads) -> list[Tensor]:
    counts, width = {"q": heads.queries, "k": heads.keys, "v": heads.keys}, net.config.hidden_size
    return [net.weight(f"{at}.{x}_proj", n * heads.size, width) for x, n in counts.items()]


def turned(net: Net, x: Value, norm: str, angles: Value, head_dim: int) -> Value:
    """Queries or keys, with a norm on each head and then RoPE."""
    x = net.norm(x, norm, head_dim)
    net.graph.rope(x, angles, head_dim)
    return x


def attention(
    net: Net, q: Value, k: Value, v: Value, head_dim: int, window: int = 0, scale: float = 0
) -> Value:
    cache = net.graph.kv_cache(KvCacheSpec(k.width // head_dim, head_dim, window))
    net.graph.store_kv(cache, k, v)
    return net.graph.attention(cache, q, scale or head_dim**-0.5)


def mlp(
    net: Net,
    x: Value,
    at: str,
    inner: int,
    *,
    residual: Value | None = None,
    f: Activation = Activation.SILU,
) -> Value:
    gate, up = (net.weight(f"{at}.{name}_proj", inner, x.width) for name in ("gate", "up"))
    hidden = net.graph.glu(x, gate, up, f)
    if not residual:
        return net.linear(hidden, f"{at}.down_proj", x.width)
    net.add_linear(residual, hidden, f"{at}.down_proj")
    return residual


def exact_weight(net: Net, at: str, *shape: int) -> Tensor:
    """For a small matrix that makes decisions, which `--quant` leaves alone."""
    return replace(net.weight(at, *shape), keep_type=True)


def route(
    net: Net,
    x: Value,
    at: str,
    f: Activation = Activation.SOFTMAX,
    *,
    biases: Tensor | None = None,
    scales: Tensor | None = None,
    normalize: bool = True,
) -> Value:
    count, used = net.config.num_experts, net.config.num_experts_per_tok
    (logits,) = net.graph.matmul(x, exact_weight(net, at, count, x.width))
    biases, scales = biases or net.constant(0, count), scales or net.constant(1, count)
    return net.graph.route(logits, used, f, biases, scales, normalize)


def experts(
    net: Net,
    x: Value,
    chosen: Value,
    at: str,
    *,
    residual: Value | None = None,
    f: Activation = Activation.SILU,
) -> Value:
    inner = net.config.moe_intermediate_size
    shapes = {"gate": (inner, x.width), "up": (inner, x.width), "down": (x.width, inner)}
    matrices = [_stack(net, at, name, *shape) for name, shape in shapes.items()]
    return net.graph.experts(x, chosen, matrices, f, residual)


def _stack(net: Net, at: str, name: str, rows: int, columns: int) -> Tensor:
    """Experts come one by one, in a stack, or with gate and up rows fused."""
    count, has = net.config.num_experts, net.checkpoint.has
    if has(f"{at}.0.{name}_proj.weight"):
        singles = (net.weight(f"{at}.{e}.{name}_proj", rows, columns) for e in range(count))
        parts = [(tensor, range(rows)) for tensor in singles]
    elif name != "down" and has(f"{at}.gate_up_proj"):
        fused = net.tensor(f"{at}.gate_up_proj", count, 2 * rows, columns)
        starts = range(rows * (name == "up"), fused.rows, 2 * rows)
        parts = [(fused, range(start, start + rows)) for start in starts]
    else:
        parts = [(net.tensor(f"{at}.{name}_proj", count, rows, columns), range(count * rows))]
    if len({tensor.type for tensor, _ in parts}) > 1:
        raise net.checkpoint.error(f"experts of different types in {at} are not supported")
    return Tensor.gathered(f"{parts[0][0].name} as {name}_proj.weight", parts)
