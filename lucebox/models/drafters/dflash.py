"""DFlash: a few Qwen3 layers that draft a whole block of masked tokens in one pass.

Their keys and values for the context come from the target's hidden states, and they borrow the
target's embeddings and LM head.
"""

from collections.abc import Mapping
from typing import Any, Self

from pydantic import Field, model_validator

from lucebox.checkpoint import Checkpoint, Layout, architecture_of
from lucebox.engine import MAX_DRAFTS, KvCacheSpec, Value
from lucebox.models import blocks
from lucebox.models.config import DecoderConfig, NonNegativeSize, PositiveSize
from lucebox.models.drafters.base import PREFIX, DraftModel
from lucebox.models.network import Network

LAYOUT = Layout(
    # Other architectures with "dflash" in their names have other keys and tensor names.
    gguf_architectures=("qwen35-dflash-draft", "dflash-draft"),
    gguf_config_keys={
        "dflash.block_size": "block_size",
        "dflash.mask_token_id": "mask_token_id",
        "dflash.target_layer_ids": "target_layer_ids",
    },
    gguf_global_names={
        "dflash.fc": "model.fc",
        "dflash_fc": "model.fc",
        "dflash.hidden_norm": "model.hidden_norm",
        "dflash_hidden_norm": "model.hidden_norm",
    },
    safetensors_renames={r"^(?=(fc|hidden_norm)\.)": "model."},
)


def is_dflash(config: Mapping[str, Any]) -> bool:
    """Tells whether a config is DFlash's. In config.json only `architectures` says so."""
    return "dflash" in f"{architecture_of(config)} {config.get('architectures')}".lower()


class DFlashConfig(DecoderConfig):
    vocab_size: NonNegativeSize = 0  # The target's vocabulary is used.
    block_size: int = Field(ge=2, le=MAX_DRAFTS)
    mask_token_id: NonNegativeSize
    target_layer_ids: tuple[NonNegativeSize, ...] = ()
    num_target_layers: PositiveSize | None = None
    sliding_window: NonNegativeSize = 0
    is_causal: bool = True  # This applies to sliding layers. Full layers see the whole block.

    def is_sliding(self, index: int) -> bool:
        if self.sliding_window and self.layer_types:
            return self.layer_types[index] == "sliding_attention"
        return index < self.num_hidden_layers - 1

    @model_validator(mode="before")
    @classmethod
    def _flatten(cls, config: dict[str, Any]) -> dict[str, Any]:
        nested = config.get("dflash_config")
        return config | nested if isinstance(nested, dict) else config

    @model_validator(mode="after")
    def _require_rope_theta(self) -> Self:
        """With a default that is wrong, the model would run and its drafts would be rejected."""
        if "rope_theta" not in self.rope_parameters.model_fields_set:
            raise ValueError("rope_theta is missing")
        return self


class DFlash(Network[DFlashConfig], DraftModel):
    kind = "dflash"
    config_type = DFlashConfig
    fixed = {"hidden_act": "silu", "attention_bias": False, "architectures": ["DFlashDraftModel"]}
    draft_pass: int

    def __init__(self, target: Network[Any], checkpoint: Checkpoint, window: int | None) -> None:
        """`window` applies to all layers but the last, if the checkpoint names no window."""
        super().__init__(checkpoint, target.graph, PREFIX)
        config = self.config
        self._target = target
        self._target_layers = self._find_target_layers()
        self._check_target()
        self._fc_parts = self.split_columns(
            "model.fc", config.hidden_size, len(self._target_layers)
        )
        self._context: Value | None = None
        self._caches = []
        window = config.sliding_window or window or 0
        for index in range(config.num_hidden_layers):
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
        x = self._target.embed()
        for index in range(self.config.num_hidden_layers):
            self.layer(x, index, f"model.layers.{index}")
        hidden = self.norm(x, "model.norm")
        self.draft_pass = self.graph.sample(self._target.logits(hidden))
        self.refuse_unused_tensors()

    def layer(self, x: Value, index: int, prefix: str) -> None:
        h = self.norm(x, f"{prefix}.input_layernorm")
        h = self.attention(h, self._caches[index], f"{prefix}.self_attn")
        self.add_linear(x, h, f"{prefix}.self_attn.o_proj")

        h = self.norm(x, f"{prefix}.post_attention_layernorm")
        blocks.mlp(self, h, f"{prefix}.mlp", self.config.intermediate_size, residual=x)

    def attention(self, x: Value, cache: int, prefix: str) -> Value:
        config = self.config
        self._store_kv(x, cache, prefix)
        q = self.linear(x, f"{prefix}.q_proj", config.num_attention_heads * config.head_dim)
        rope = self.rope(config.rope_parameters, config.head_dim)
        q = rope(self.norm(q, f"{prefix}.q_norm", config.head_dim))
        is_causal = config.is_causal and self.graph.caches[cache].window > 0
        return self.graph.attention(cache, q, config.head_dim**-0.5, non_causal=not is_causal)

    def _store_kv(self, x: Value, cache: int, prefix: str) -> None:
        shape = self.config.attention_shape(0)
        k, v = self.graph.matmul(x, *blocks.kv_weights(self, prefix, shape))
        rope = self.rope(self.config.rope_parameters, shape.head_dim)
        k = rope(self.norm(k, f"{prefix}.k_norm", shape.head_dim))
        self.graph.store_kv(cache, k, v)

    def _find_target_layers(self) -> tuple[int, ...]:
        """Returns the target's layers whose outputs this model reads.

        If the config lists none, the width of `fc` gives their number, and they are spread evenly
        from the target's second layer to its third from last.
        """
        if self.config.target_layer_ids:
            return self.config.target_layer_ids
        n_layers = self._target.config.num_hidden_layers
        fc = self.checkpoint.tensors.get("model.fc.weight")
        count = fc.columns // self.config.hidden_size if fc else 0
        if count <= 1:
            return (n_layers // 2,)
        first = 1
        last = n_layers - 3
        return tuple(round(first + i * (last - first) / (count - 1)) for i in range(count))

    def _check_target(self) -> None:
        config = self.config
        target = self._target.config
        if config.hidden_size != target.hidden_size:
            requirement = f"a hidden size of {config.hidden_size}"
        elif config.num_target_layers not in (None, target.num_hidden_layers):
            requirement = f"{config.num_target_layers} layers"
        elif not all(0 <= layer < target.num_hidden_layers for layer in self._target_layers):
            requirement = f"the layers {list(self._target_layers)}"
        elif config.mask_token_id >= target.vocab_size:
            requirement = f"the token {config.mask_token_id}"
        else:
            return
        raise self.checkpoint.error(f"this drafter is for a model with {requirement}")
