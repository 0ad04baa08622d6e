"""Multi-token prediction (MTP): a head that drafts a chain of tokens, one in each pass.

The head reads a token together with the hidden state that predicted it. It predicts the next
token, and gives a hidden state of its own to go with that one.
"""

from abc import abstractmethod
from dataclasses import replace
from typing import Any

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.base import MTP_PREFIX
from lucebox.engine import Activation, KvCacheSpec, Tensor, Value
from lucebox.models.drafters.base import (
    HIDDEN_SIZE,
    LAYER_COUNT,
    PREFIX,
    VOCABULARY_SIZE,
    DraftModel,
)
from lucebox.models.network import ConfigT, Network

LAYER = "mtp.layers.0"
GGUF_NAMES = {
    "nextn.eh_proj": "mtp.fc",
    "nextn.enorm": "mtp.pre_fc_norm_embedding",
    "nextn.hnorm": "mtp.pre_fc_norm_hidden",
    "nextn.shared_head_norm": "mtp.norm",
    "nextn.embed_tokens": "mtp.embed_tokens",
    "nextn.shared_head_head": "mtp.lm_head",
}


class Mtp(DraftModel):
    """What all MTP heads share: the hidden states that pass from the target and between drafts."""

    kind = "mtp"
    first_pass: int  # This pass drafts the first token, from the target's hidden state.
    next_pass: int  # This pass drafts each later token, from the head's own last output.
    stride: int  # Each later draft's row stands this many positions further on.

    def __init__(self, target: Network[Any], checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.target = target
        self._graph = target.graph
        self._target_hidden_state = self._graph.state(1, target.config.hidden_size)
        self._draft_hidden_state = self._graph.state(1, target.config.hidden_size)

    @abstractmethod
    def row_position(self, root_position: int, depth: int) -> int:
        """Returns where the row stands that reads the token `depth` drafts below the root."""

    @abstractmethod
    def _predict(self, hidden: Value) -> Value:
        """Returns the next token's logits, and keeps its hidden state with `_pass_on`."""

    def after_backbone(self, hidden: Value) -> None:
        self._shift(self._target_hidden_state, hidden)

    def add_passes(self) -> None:
        self.first_pass = self._add_pass(self._target_hidden_state)
        self.next_pass = self._add_pass(self._draft_hidden_state)

    def _add_pass(self, hidden_state: int) -> int:
        return self._graph.sample(self._predict(self._graph.read_state(hidden_state)))

    def _pass_on(self, hidden: Value) -> None:
        self._shift(self._draft_hidden_state, hidden)

    def _shift(self, state: int, x: Value) -> Value:
        """Stores `x` in `state`, and returns its value one position earlier.

        The shift is a convolution with the kernel [1, 0].
        """
        kernel = Tensor.from_array("mtp.delay", [1] * x.width + [0] * x.width)
        return self._graph.conv(state, x, kernel, Activation.IDENTITY)


class MtpTarget(Network[ConfigT]):
    """A network that can build the layer of its own MTP head."""

    @abstractmethod
    def store_kv(self, x: Value, cache: int, prefix: str) -> None:
        """Computes an attention module's keys and values from `x`, and stores them in `cache`."""

    @abstractmethod
    def mtp_layer(self, x: Value, h: Value, cache: int, prefix: str) -> None:
        """Updates the residual stream `x`, whose input norm is `h`, by the head's layer."""


class MtpLayer(Mtp):
    """A head that is one more attention layer of its target's kind, with a KV cache of its own."""

    stride = 1

    def __init__(self, target: Network[Any], head: MtpTarget[Any]) -> None:
        """`head` has the `mtp.*` tensors. It is the target, unless they came in their own file."""
        super().__init__(target, head.checkpoint)
        config = head.config
        self.require_same(HIDDEN_SIZE, config.hidden_size, target.config.hidden_size)
        self.require_same(LAYER_COUNT, config.num_hidden_layers, target.config.num_hidden_layers)
        self.require_same(VOCABULARY_SIZE, config.vocab_size, target.config.vocab_size)
        head.tower = target.tower  # Its rotary positions follow the images too.
        self._head = head
        self._embedding_with_images: Value | None = None
        # The cache starts at position 1, since no hidden state predicted the first token.
        spec = KvCacheSpec(config.num_key_value_heads, config.head_dim, first=1)
        self._cache = self._graph.kv_cache(spec)

    def row_position(self, root_position: int, depth: int) -> int:
        """It writes ahead in the sequence's own pages, which the target's pass then overwrites."""
        return root_position + depth

    def after_layer(self, index: int, x: Value) -> None:
        """Takes the images' embeddings early, since only the first stage of a split has them."""
        if index == 0 and self.target.tower:
            self._embedding_with_images = self._embed()
            self._graph.overlay_input(self._embedding_with_images)

    def after_backbone(self, hidden: Value) -> None:
        """Makes the target's pass fill the head's KV cache, from the target's hidden states."""
        previous = self._shift(self._target_hidden_state, hidden)
        x = self._layer_input(self._embedding_with_images or self._embed(), previous)
        h = self._head.norm(x, f"{LAYER}.input_layernorm")
        self._head.store_kv(h, self._cache, f"{LAYER}.self_attn")

    def _predict(self, hidden: Value) -> Value:
        head = self._head
        x = self._layer_input(self._embed(), hidden)
        head.mtp_layer(x, head.norm(x, f"{LAYER}.input_layernorm"), self._cache, LAYER)
        if self._has("mtp.norm"):
            hidden = head.norm(x, "mtp.norm")
        else:
            hidden = self.target.norm(x, "model.norm")
        self._pass_on(hidden)
        if self._has("mtp.lm_head"):
            return head.logits(hidden, "mtp.lm_head")
        return self.target.logits(hidden)

    def _embed(self) -> Value:
        if self._has("mtp.embed_tokens"):
            return self._head.embed("mtp.embed_tokens")
        return self.target.embed()

    def _layer_input(self, embedding: Value, hidden: Value) -> Value:
        """Computes `fc(concat(norm(embedding), norm(hidden)))`, as the sum of two products."""
        head = self._head
        embedding = head.norm(embedding, "mtp.pre_fc_norm_embedding")
        fc_embedding, fc_hidden = head.split_columns("mtp.fc", hidden.width, 2)
        (x,) = self._graph.matmul(embedding, fc_embedding)
        self._graph.add_matmul(x, head.norm(hidden, "mtp.pre_fc_norm_hidden"), fc_hidden)
        return x

    def _has(self, prefix: str) -> bool:
        """Tells whether the head has a module of its own, and so does not share the target's."""
        return self.checkpoint.has(f"{prefix}.weight")


def find_head(target: MtpTarget[Any]) -> MtpLayer | None:
    """Returns the target's MTP head, or None if its checkpoint was opened without one."""
    return MtpLayer(target, target) if target.checkpoint.has("mtp.fc.weight") else None


def has_layers(checkpoint: Checkpoint) -> bool:
    names = (*checkpoint.tensors, *checkpoint.unsupported)
    return any(name.startswith("model.layers.") for name in names)


def is_head_alone(checkpoint: Checkpoint) -> bool:
    """Tells whether a checkpoint holds an MTP head without the model that it belongs to."""
    has_head = any(name.startswith(MTP_PREFIX) for name in checkpoint.tensors)
    return has_head and not has_layers(checkpoint)


def head_from_file(target: Network[Any], checkpoint: Checkpoint) -> MtpLayer:
    """Such a file may hold copies of the model's embedding and LM head, which stay unread."""
    config: dict[str, Any] = {"vocab_size": target.config.vocab_size, **checkpoint.config}
    if not checkpoint.config:  # These are bare safetensors, so no converter has changed the norms.
        config = {**target.checkpoint.config, "norm_offset_folded": False}
    checkpoint = replace(checkpoint, config=config)
    name = target.checkpoint.name
    architecture = target.checkpoint.architecture
    if not isinstance(target, MtpTarget):
        raise checkpoint.error(f"{name} is a {architecture} model, which takes no such MTP head")
    if checkpoint.architecture != architecture:
        raise checkpoint.error(
            f"this MTP head is for a {checkpoint.architecture} model, but {name} is {architecture}"
        )
    return MtpLayer(target, type(target)(checkpoint, target.graph, PREFIX))
