"""DFlash: a few Qwen3 layers that draft a whole block of masked tokens in one pass.

Their keys and values for the context come from the target's hidden states, and they borrow the
target's embeddings and LM head.
"""

import math
from typing import Any

from lucebox.checkpoint import Checkpoint
from lucebox.engine import KvCacheSpec, Tensor, Value
from lucebox.models import blocks
from lucebox.models.drafters.base import (
    HIDDEN_SIZE,
    LAYER_COUNT,
    PREFIX,
    VOCABULARY_SIZE,
    DraftModel,
)
from lucebox.models.drafters.dflash_config import DFlashConfig
from lucebox.models.network import EMBEDDING, LM_HEAD, Network

VOCABULARY_PADDING = 0.01  # Two sizes of one vocabulary differ by at most this share.


class DFlash(Network[DFlashConfig], DraftModel):
    kind = "dflash"
    config_type: type[DFlashConfig] = DFlashConfig
    fixed = {"hidden_act": "silu", "attention_bias": False, "architectures": ["DFlashDraftModel"]}
    draft_pass: int

    def __init__(self, target: Network[Any], checkpoint: Checkpoint, window: int | None) -> None:
        """`window` applies to all layers but the last, if the checkpoint names no window."""
        super().__init__(checkpoint, target.graph, PREFIX)
        config = self.config
        self.target = target
        self._target_layers = config.target_layers or self._default_target_layers()
        self._check_target()
        self._fc_parts = self.split_columns(
            "model.fc", config.hidden_size, len(self._target_layers)
        )
        self._context: Value | None = None
        self._caches = []
        window = config.sliding_window or window or 0
        for index in range(config.num_hidden_layers):
            # A damaged config may claim millions of layers, so each must show a tensor first.
            self.norm_weight(f"model.layers.{index}.input_layernorm", config.hidden_size)
            layer_window = window if config.is_sliding(index) else 0
            spec = KvCacheSpec(config.num_key_value_heads, config.head_dim, layer_window)
            self._caches.append(self.graph.kv_cache(spec))

    def after_layer(self, index: int, x: Value) -> None:
        """Sums `fc` over the target layers, and fills the KV caches after the last of them."""
        for target_layer, fc_part in zip(self._target_layers, self._fc_parts, strict=True):
            if target_layer != index:
                continue
            if self._context is None:
                (self._context,) = self.graph.matmul(x, fc_part)
            else:
                self.graph.add_matmul(self._context, x, fc_part)
        if self._context and index == max(self._target_layers):
            context = self.norm(self._context, "model.hidden_norm")
            for layer, cache in enumerate(self._caches):
                self._store_kv(context, cache, f"model.layers.{layer}.self_attn")

    def add_passes(self) -> None:
        self.draft_pass = self._end_pass(self.backbone())
        self.refuse_unused_tensors()

    def embed(self, prefix: str = EMBEDDING) -> Value:
        """Unless the drafter has a scale or a table of its own, it embeds as its target does."""
        scale = self.config.input_embedding_scale
        if not scale and not self.checkpoint.has(f"{prefix}.weight"):
            return self.target.embed()
        x = self.graph.embed(self._vocabulary_matrix(prefix, prefix))
        if scale:
            self.graph.scale(x, self.constant(scale))
        return x

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, index, f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        blocks.mlp(self, h, f"{prefix}.mlp", self.config.intermediate_size, residual=x)

    def attention(self, x: Value, index: int, prefix: str) -> Value:
        config = self.config
        cache = self._caches[index]
        self._store_kv(x, cache, prefix)
        q = self.linear(x, f"{prefix}.q_proj", config.num_attention_heads * config.head_dim)
        rope = self.rope(config.rope_parameters, config.head_dim)
        q = rope(self.norm(q, f"{prefix}.q_norm", config.head_dim))
        is_causal = config.is_causal
        if is_causal is None:
            is_causal = self.graph.caches[cache].window > 0
        return self.graph.attention(cache, q, config.head_dim**-0.5, non_causal=not is_causal)

    def logits(self, x: Value, prefix: str | None = None) -> Value:
        """The scale and the cap are the drafter's own, whatever the target does to its logits."""
        config = self.config
        target_head = self.target.lm_head_prefix()
        (logits,) = self.graph.matmul(x, self._vocabulary_matrix(prefix or LM_HEAD, target_head))
        if config.output_multiplier:
            self.graph.scale(logits, self.constant(config.output_multiplier))
        if config.final_logit_softcapping:
            self.graph.softcap(logits, config.final_logit_softcapping)
        return logits

    def _end_pass(self, hidden: Value) -> int:
        return self.graph.sample(self.logits(hidden))

    def _vocabulary_matrix(self, own_prefix: str, target_prefix: str) -> Tensor:
        """Returns the drafter's own embedding or LM head, or else the target's."""
        shape = (self.target.config.vocab_size, self.config.hidden_size)
        if self.checkpoint.has(f"{own_prefix}.weight"):
            return self.weight(own_prefix, *shape)
        return self.target.weight(target_prefix, *shape)

    def _store_kv(self, x: Value, cache: int, prefix: str) -> None:
        shape = self.config.attention_shape(0)
        k, v = self.graph.matmul(x, *blocks.kv_weights(self, prefix, shape))
        rope = self.rope(self.config.rope_parameters, shape.head_dim)
        k = rope(self.norm(k, f"{prefix}.k_norm", shape.head_dim))
        self.graph.store_kv(cache, k, v)

    def _default_target_layers(self) -> tuple[int, ...]:
        """Returns the target's layers whose outputs are read, for a config that lists none.

        The width of `fc` gives their number, and they are spread evenly from the target's second
        layer to its third from last.
        """
        n_layers = self.target.config.num_hidden_layers
        fc = self.checkpoint.tensors.get("model.fc.weight")
        count = fc.columns // self.config.hidden_size if fc else 0
        if count <= 1:
            return (n_layers // 2,)
        first = 1
        last = n_layers - 3
        return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))

    def _check_target(self) -> None:
        config = self.config
        target = self.target.config
        n_layers = target.num_hidden_layers
        self.require_same(HIDDEN_SIZE, config.hidden_size, target.hidden_size)
        self.require_same(LAYER_COUNT, config.num_target_layers or n_layers, n_layers)
        if not all(0 <= layer < n_layers for layer in self._target_layers):
            layers = f"the layers {list(self._target_layers)}"
            raise self.misfit(layers, LAYER_COUNT.format(n_layers))
        vocab_size = config.vocab_size or target.vocab_size
        if not math.isclose(vocab_size, target.vocab_size, rel_tol=VOCABULARY_PADDING):
            self.require_same(VOCABULARY_SIZE, vocab_size, target.vocab_size)
        if config.mask_token_id >= target.vocab_size:
            token = f"the token {config.mask_token_id}"
            raise self.misfit(token, VOCABULARY_SIZE.format(target.vocab_size))
