"""Qwen3.5's multi-token prediction head: one more attention layer, which reads a token beside the
hidden state that predicted it. Its row for that pair stands at the token's position."""

from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models import qwen
from lucebox.models.drafters.base import DraftModel
from lucebox.models.network import EMBEDDING
from lucebox.models.qwen35 import Qwen35

LAYER = "mtp.layers.0"


class Mtp(DraftModel):
    kind = "mtp"

    def __init__(self, target: Qwen35) -> None:
        config, graph = target.config, target.graph
        self.checkpoint = target.checkpoint
        self._net = target
        # No hidden state predicted the first token.
        self._cache = graph.kv_cache(
            KvCacheSpec(config.num_key_value_heads, config.head_dim, first=1)
        )
        self._true, self._guessed = (graph.state(1, config.hidden_size) for _ in range(2))

    def after_backbone(self, h: Value) -> None:
        """The target's pass writes the head's keys and values, from true hidden states."""
        _, x = self._input(self._delayed(self._true, h))
        self._net.graph.store_kv(self._cache, *self._net.keys_and_values(x, f"{LAYER}.self_attn"))

    def add_passes(self) -> None:
        self.first, self.later = self._add_pass(self._true), self._add_pass(self._guessed)

    def _add_pass(self, state: int) -> int:
        net, graph = self._net, self._net.graph
        x, h = self._input(graph.read_state(state))
        net.add_attention(x, h, f"{LAYER}.self_attn", self._cache)
        qwen.feed_forward(net, x, 0, LAYER)
        z = net.norm(x, self._own_or("mtp.norm", "model.norm"))
        self._delayed(self._guessed, z)
        return graph.sample(net.logits(z, self._own_or("mtp.lm_head", "")))

    def _input(self, hidden: Value) -> tuple[Value, Value]:
        """The layer's residual stream, and its norm."""
        net, width = self._net, hidden.width
        token = net.norm(
            net.embed(self._own_or("mtp.embed_tokens", EMBEDDING)), "mtp.pre_fc_norm_embedding"
        )
        for_token, for_hidden = net.column_parts("mtp.fc", width, 2)
        (x,) = net.graph.matmul(token, for_token)
        net.graph.add_matmul(x, net.norm(hidden, "mtp.pre_fc_norm_hidden"), for_hidden)
        return x, net.norm(x, f"{LAYER}.input_layernorm")

    def _delayed(self, state: int, x: Value) -> Value:
        """The value one position earlier: a convolution with the taps 1 and 0."""
        taps = Tensor.from_array("mtp.delay", [1] * x.width + [0] * x.width)
        return self._net.graph.conv(state, x, taps, Activation.IDENTITY)

    def _own_or(self, own: str, shared: str) -> str:
        return own if self.checkpoint.has(f"{own}.weight") else shared
