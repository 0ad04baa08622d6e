"""Gemma 4's "assistant": an MTP head of a few narrow Gemma layers that have only queries.

Each layer attends to the target's last KV cache of its own kind, sliding or full. Nothing is
stored, so every draft of a chain asks from the root's position, and sees what precedes the root.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from lucebox.checkpoint import Checkpoint, architecture_of
from lucebox.engine import Value
from lucebox.models.drafters.base import HIDDEN_SIZE, PREFIX, VOCABULARY_SIZE
from lucebox.models.drafters.mtp import Mtp
from lucebox.models.gemma4 import GEMMA4, Gemma4
from lucebox.models.network import Network

ARCHITECTURES = ("gemma4assistant", "gemma4unifiedassistant", "gemma4-assistant")
CLUSTERS = "masked_embedding."  # These tensors group the vocabulary, for a cheaper LM head.

LAYOUT = replace(
    GEMMA4.layout,
    # GGUF calls every layer an MTP layer, which in a model's file would set it apart.
    gguf_config_keys={
        **GEMMA4.layout.gguf_config_keys,
        "nextn_predict_layers": "num_kv_shared_layers",
    },
    gguf_global_names={
        "nextn.pre_projection": "pre_projection",
        "nextn.post_projection": "post_projection",
        "masked_embd_centroids": f"{CLUSTERS}centroids",
        "masked_embd_ordering": f"{CLUSTERS}token_ordering",
    },
)


def is_assistant(config: Mapping[str, Any]) -> bool:
    return architecture_of(config) in ARCHITECTURES


class _AssistantLayers(Gemma4):
    rope_offset = 1  # A row stands just before the root, at the last position that it may see.
    cache_for: Callable[[int], int]  # This gives the target's KV cache that a layer attends to.

    def queries_and_cache(self, x: Value, index: int, prefix: str) -> tuple[Value, int]:
        cache = self.cache_for(index)
        return self.queries(x, index, prefix), cache

    def logits(self, x: Value, prefix: str | None = None) -> Value:
        """Unlike Gemma's own, these have no cap."""
        return Network.logits(self, x, prefix)

    def may_be_unused(self, name: str) -> bool:
        """As in llama.cpp, every token is scored, and not just those of the best clusters."""
        return name.startswith(CLUSTERS) or super().may_be_unused(name)


class Assistant(Mtp):
    stride = 0

    def __init__(self, target: Network[Any], checkpoint: Checkpoint) -> None:
        super().__init__(target, checkpoint)
        if not isinstance(target, Gemma4):
            raise self.wrong_architecture("gemma4")
        self._layers = _AssistantLayers(checkpoint, target.graph, PREFIX)
        self._layers.cache_for = self._cache_for
        if post_projection := checkpoint.tensors.get("post_projection.weight"):
            self.require_same(HIDDEN_SIZE, post_projection.rows, target.config.hidden_size)
        self.require_same(VOCABULARY_SIZE, self._layers.config.vocab_size, target.config.vocab_size)

    def row_position(self, root_position: int, depth: int) -> int:
        return root_position - 1

    def add_passes(self) -> None:
        super().add_passes()
        self._layers.refuse_unused_tensors()

    def _predict(self, hidden: Value) -> Value:
        layers = self._layers
        inputs = self._graph.concat(self.target.embed(), hidden)
        x = layers.linear(inputs, "pre_projection", layers.config.hidden_size)
        for index in range(layers.config.num_hidden_layers):
            layers.layer(x, index, f"model.layers.{index}")
        x = layers.norm(x, "model.norm")
        self._pass_on(layers.linear(x, "post_projection", hidden.width))
        return layers.logits(x)

    def _cache_for(self, index: int) -> int:
        config = self._layers.config
        is_sliding = config.is_sliding(index)
        kind = "sliding" if is_sliding else "full"
        caches = self._graph.caches
        of_kind = [cache for cache, spec in enumerate(caches) if bool(spec.window) == is_sliding]
        if not of_kind:
            raise self.misfit(f"{kind} attention", "none")
        _, n_kv_heads, head_dim = config.attention_shape(index)
        spec = caches[of_kind[-1]]
        self.require_same(
            f"{{}} KV heads in its {kind} layers",
            f"{n_kv_heads} x {head_dim}",
            f"{spec.n_kv_heads} x {spec.head_dim}",
        )
        return of_kind[-1]
