"""DFlash: a few Qwen3 layers that fill a whole block of masks at once. Their keys and values for
the context come from the target's hidden states, and they borrow its embeddings and head."""

from typing import Any, Self

from pydantic import Field, model_validator

from lucebox.checkpoint import Checkpoint
from lucebox.engine import MAX_DRAFTS, KvCacheSpec, Value
from lucebox.models import blocks
from lucebox.models.config import Count, DecoderConfig, Size
from lucebox.models.drafters.base import PREFIX, DraftModel
from lucebox.models.network import Network

GGUF_ARCHITECTURES = ("qwen35-dflash-draft", "dflash-draft")


def is_dflash(checkpoint: Checkpoint) -> bool:
    names = checkpoint.architecture, checkpoint.config.get("architectures")
    return "dflash" in str(names).lower()


class Config(DecoderConfig):
    vocab_size: Count = 0  # the target's
    block_size: int = Field(ge=2, le=MAX_DRAFTS)
    mask_token_id: Count
    target_layer_ids: tuple[Count, ...] = ()
    num_target_layers: Size | None = None
    sliding_window: Count = 0
    is_causal: bool = True  # of sliding layers

    @model_validator(mode="before")
    @classmethod
    def _unnest(cls, config: dict[str, Any]) -> dict[str, Any]:
        own = config.get("dflash_config")
        return config | own if isinstance(own, dict) else config

    @model_validator(mode="after")
    def _never_guess_the_base(self) -> Self:
        if "rope_theta" not in self.rope_parameters.model_fields_set:
            raise ValueError("rope_theta is missing")
        return self


class DFlash(Network[Config], DraftModel):
    kind = "dflash"
    config_type = Config
    fixed = {"hidden_act": "silu", "attention_bias": False, "architectures": ["DFlashDraftModel"]}

    def __init__(self, target: Network[Any], checkpoint: Checkpoint, window: int | None) -> None:
        """`window` is for all layers but the last, in a file that names none."""
        super().__init__(checkpoint, target.graph, PREFIX)
        config, self._target = self.config, target
        if checkpoint.format == "gguf" and checkpoint.architecture not in GGUF_ARCHITECTURES:
            raise checkpoint.error(f"the drafter '{checkpoint.architecture}' is not supported")
        self._captured = self._captures()
        self._parts = self.column_parts("model.fc", config.hidden_size, len(self._captured))
        self._context: Value | None = None
        layers, size = config.num_hidden_layers, config.sliding_window or window or 0
        kinds = config.layer_types if config.sliding_window else ()
        slides = [k == "sliding_attention" for k in kinds] or [
            i < layers - 1 for i in range(layers)
        ]
        shape = config.num_key_value_heads, config.head_dim
        self._caches = [self.graph.kv_cache(KvCacheSpec(*shape, size * s)) for s in slides[:layers]]

    def after_layer(self, index: int, x: Value) -> None:
        for captured, part in zip(self._captured, self._parts, strict=True):
            if captured == index and self._context:
                self.graph.add_matmul(self._context, x, part)
            elif captured == index:
                (self._context,) = self.graph.matmul(x, part)
        if self._context and index == max(self._captured):
            context = self.norm(self._context, "model.hidden_norm")
            for layer, cache in enumerate(self._caches):
                self._store(context, cache, f"model.layers.{layer}.self_attn")

    def add_passes(self) -> None:
        x = self._target.embed()
        for index in range(self.config.num_hidden_layers):
            self.layer(x, index, f"model.layers.{index}")
        self.number = self.graph.sample(self._target.logits(self.norm(x, "model.norm")))
        self.refuse_unused_tensors()

    def layer(self, x: Value, index: int, at: str) -> None:
        config, cache, size = self.config, self._caches[index], self.config.head_dim
        h = self.norm(x, f"{at}.input_layernorm")
        self._store(h, cache, f"{at}.self_attn")
        q = self.linear(h, f"{at}.self_attn.q_proj", config.num_attention_heads * size)
        q = blocks.turned(self, q, f"{at}.self_attn.q_norm", self._turns(), size)
        is_causal = self.graph.caches[cache].window and config.is_causal
        h = self.graph.attention(cache, q, size**-0.5, non_causal=not is_causal)
        self.add_linear(x, h, f"{at}.self_attn.o_proj")
        h = self.norm(x, f"{at}.post_attention_layernorm")
        blocks.mlp(self, h, f"{at}.mlp", config.intermediate_size, residual=x)

    def _store(self, x: Value, cache: int, at: str) -> None:
        k, v = self.graph.matmul(x, *blocks.qkv_weights(self, at, blocks.heads_of(self, 0))[1:])
        k = blocks.turned(self, k, f"{at}.k_norm", self._turns(), self.config.head_dim)
        self.graph.store_kv(cache, k, v)

    def _turns(self) -> Value:
        return self.angles(self.config.rope_parameters, self.config.head_dim)

    def _captures(self) -> tuple[int, ...]:
        config, target = self.config, self._target.config
        layers, fc = target.num_hidden_layers, self.checkpoint.tensors.get("model.fc.weight")
        count = max(1, fc.columns // config.hidden_size) if fc else len(config.target_layer_ids)
        spread = [round(1 + i * (layers - 4) / (count - 1 or 1)) for i in range(count)]
        captured = config.target_layer_ids or tuple(spread if count > 1 else [layers // 2])
        demands = {
            f"a hidden size of {config.hidden_size}": config.hidden_size == target.hidden_size,
            f"{config.num_target_layers} layers": config.num_target_layers in (None, layers),
            f"the layers {list(captured)}": 0 <= min(captured) <= max(captured) < layers,
            f"the token {config.mask_token_id}": config.mask_token_id < target.vocab_size,
        }
        if unmet := [demand for demand, is_met in demands.items() if not is_met]:
            raise self.checkpoint.error(f"this drafter is for a model with {unmet[0]}")
        return captured
