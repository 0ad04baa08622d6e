"""A multi-token prediction (MTP) head: one more attention layer, shipped inside the model.

The head reads a token together with the hidden state that predicted it, and predicts the next
token. Its row for that pair stands at the token's position.
"""

from abc import abstractmethod
from typing import Any

from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models.drafters.base import DraftModel
from lucebox.models.network import EMBEDDING, ConfigT, Network

LAYER = "mtp.layers.0"
GGUF_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}


class MtpTarget(Network[ConfigT]):
    """A network that can build the layer of its own MTP head."""

    @abstractmethod
    def store_kv(self, x: Value, cache: int, prefix: str) -> None:
        """Computes an attention module's keys and values from `x`, and stores them in `cache`."""

    @abstractmethod
    def mtp_layer(self, x: Value, h: Value, cache: int, prefix: str) -> None:
        """Updates the residual stream `x`, whose input norm is `h`, by the head's layer."""


class Mtp(DraftModel):
    kind = "mtp"
    first_pass: int  # This pass drafts the first token, from the target's hidden state.
    next_pass: int  # This pass drafts each later token, from the head's own last output.

    def __init__(self, target: MtpTarget[Any]) -> None:
        config = target.config
        self.checkpoint = target.checkpoint
        self._target = target
        self._graph = target.graph
        # The cache starts at position 1, since no hidden state predicted the first token.
        spec = KvCacheSpec(config.num_key_value_heads, config.head_dim, first=1)
        self._cache = self._graph.kv_cache(spec)
        self._target_hidden_state = self._graph.state(1, config.hidden_size)
        self._draft_hidden_state = self._graph.state(1, config.hidden_size)

    def after_backbone(self, hidden: Value) -> None:
        """Makes the target's pass fill the head's KV cache, from the target's hidden states."""
        x = self._layer_input(self._shift(self._target_hidden_state, hidden))
        h = self._target.norm(x, f"{LAYER}.input_layernorm")
        self._target.store_kv(h, self._cache, f"{LAYER}.self_attn")

    def add_passes(self) -> None:
        self.first_pass = self._add_pass(self._target_hidden_state)
        self.next_pass = self._add_pass(self._draft_hidden_state)

    def _add_pass(self, hidden_state: int) -> int:
        target = self._target
        x = self._layer_input(self._graph.read_state(hidden_state))
        h = target.norm(x, f"{LAYER}.input_layernorm")
        target.mtp_layer(x, h, self._cache, LAYER)
        hidden = target.norm(x, self._own_module("mtp.norm") or "model.norm")
        self._shift(self._draft_hidden_state, hidden)
        return self._graph.sample(target.logits(hidden, self._own_module("mtp.lm_head")))

    def _layer_input(self, hidden: Value) -> Value:
        """Computes `fc(concat(norm(embedding), norm(hidden)))`, as the sum of two products."""
        target = self._target
        embedding = target.embed(self._own_module("mtp.embed_tokens") or EMBEDDING)
        embedding = target.norm(embedding, "mtp.pre_fc_norm_embedding")
        fc_embedding, fc_hidden = target.split_columns("mtp.fc", hidden.width, 2)
        (x,) = self._graph.matmul(embedding, fc_embedding)
        self._graph.add_matmul(x, target.norm(hidden, "mtp.pre_fc_norm_hidden"), fc_hidden)
        return x

    def _shift(self, state: int, x: Value) -> Value:
        """Stores `x` in `state`, and returns its value one position earlier.

        The shift is a convolution with the kernel [1, 0].
        """
        kernel = Tensor.from_array("mtp.delay", [1] * x.width + [0] * x.width)
        return self._graph.conv(state, x, kernel, Activation.IDENTITY)

    def _own_module(self, prefix: str) -> str | None:
        """Returns `prefix` if the head has that module, and None if it shares the target's."""
        return prefix if self.checkpoint.has(f"{prefix}.weight") else None


def find_head(target: MtpTarget[Any]) -> Mtp | None:
    """Returns the target's MTP head, or None if its checkpoint was opened without one."""
    return Mtp(target) if target.checkpoint.has("mtp.fc.weight") else None
