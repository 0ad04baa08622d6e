"""What every decoder has: embeddings, a stack of layers, an LM head, and access to weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

import numpy as np

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.base import MTP_PREFIX
from lucebox.checkpoint.quant_config import quant_config_of
from lucebox.engine import Graph, Tensor, Value
from lucebox.models.config import DecoderConfig, RopeConfig
from lucebox.models.rope import FREQ_FACTORS, Rope, rope_frequencies

EMBEDDING = "model.embed_tokens"
LM_HEAD = "lm_head"

ConfigT = TypeVar("ConfigT", bound=DecoderConfig)


class Network(ABC, Generic[ConfigT]):
    """Adds a checkpoint's forward pass to a graph.

    Throughout this package, `prefix` is a module's name in transformers, such as `model.norm`.
    """

    config_type: type[ConfigT]
    fixed: ClassVar[dict[str, object]] = {}  # Each of these config keys has one supported value.
    rope_offset: ClassVar[int] = 0  # RoPE rotates a row as if it stood so many positions later.

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph | None = None, namespace: str = ""
    ) -> None:
        """`namespace` keeps the tensors apart from those of another network in the same graph."""
        self.checkpoint = checkpoint
        self.config = self.config_type.read(checkpoint, self.fixed)
        self.graph = graph or Graph()
        self._namespace = namespace
        self._used_tensors: set[str] = set()
        self._rope_angles: dict[tuple[int, str], Value] = {}

    @abstractmethod
    def layer(self, x: Value, index: int, prefix: str) -> None:
        """Adds one decoder layer, which updates the residual stream `x` in place."""

    def embed(self, prefix: str = EMBEDDING) -> Value:
        table = self.weight(prefix, self.config.vocab_size, self.config.hidden_size)
        return self.graph.embed(table)

    def backbone(self, after_layer: Callable[[int, Value], None] | None = None) -> Value:
        """Adds the embedding, every layer and the final norm, and returns the hidden state."""
        x = self.embed()
        for index in range(self.config.num_hidden_layers):
            self.graph.start_layer()
            self.layer(x, index, f"model.layers.{index}")
            if after_layer:
                after_layer(index, x)
        return self.norm(x, "model.norm")

    def logits(self, x: Value, prefix: str | None = None) -> Value:
        return self.linear(x, prefix or self.lm_head_prefix(), self.config.vocab_size)

    def lm_head_prefix(self) -> str:
        return EMBEDDING if self.config.tie_word_embeddings else LM_HEAD

    def norm(self, x: Value, prefix: str, head_dim: int | None = None) -> Value:
        """Applies RMSNorm to the whole row or, with `head_dim`, to each head."""
        weight = self.norm_weight(prefix, head_dim or x.width)
        return self.graph.rms_norm(x, weight, self.config.rms_norm_eps)

    def norm_weight(self, prefix: str, width: int) -> Tensor:
        return self.weight(prefix, width)

    def linear(self, x: Value, prefix: str, width: int) -> Value:
        (y,) = self.graph.matmul(x, self.weight(prefix, width, x.width))
        return y

    def add_linear(self, residual: Value, x: Value, prefix: str) -> None:
        """Computes `residual += linear(x)` in one op."""
        self.graph.add_matmul(residual, x, self.weight(prefix, residual.width, x.width))

    def add_bias(self, x: Value, prefix: str) -> None:
        self.graph.bias(x, self.tensor(f"{prefix}.bias", x.width))

    def rope(
        self,
        config: RopeConfig,
        head_dim: int,
        *,
        interleaved: bool = False,
        use_freq_factors: bool = True,
    ) -> Rope:
        """Returns a function that applies RoPE. Its angles are computed once in each pass."""
        name = f"rope {head_dim} {config}"
        key = (len(self.graph.passes), name)
        if key not in self._rope_angles:
            frequencies = rope_frequencies(self.checkpoint, config, head_dim, use_freq_factors)
            table = Tensor.from_array(self._namespace + name, frequencies.inv_freq)
            self._rope_angles[key] = self.graph.rope_angles(
                table, frequencies.attention_factor, self.rope_offset
            )
        return Rope(self.graph, self._rope_angles[key], head_dim, interleaved)

    def split_columns(self, prefix: str, width: int, count: int) -> list[Tensor]:
        """Splits a matrix whose input is `count` concatenated values into one matrix for each."""
        matrix = self.weight(prefix, width, count * width)
        if width % matrix.type.block_size:
            raise self.checkpoint.error(
                f"{prefix} cannot be split in {count} as {matrix.type.name}"
            )
        return matrix.column_parts(count)

    def constant(self, value: float, width: int = 1) -> Tensor:
        name = f"{self._namespace}constant {width} times {value}"
        return Tensor.from_array(name, np.full(width, value))

    def weight(self, prefix: str, *shape: int) -> Tensor:
        return self.tensor(f"{prefix}.weight", *shape)

    def unquantized_weight(self, prefix: str, *shape: int) -> Tensor:
        """Returns a weight that `--quant` leaves alone, for small matrices such as routers."""
        return replace(self.weight(prefix, *shape), keep_type=True)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._used_tensors.add(name)
        return replace(self.checkpoint.tensor(name, *shape), name=self._namespace + name)

    def refuse_unused_tensors(self) -> None:
        """Raises if no op reads some tensor, since such a variant would run, but wrongly."""
        for name in (*self.checkpoint.tensors, *self.checkpoint.unsupported):
            if name not in self._used_tensors and not self.may_be_unused(name):
                raise self.checkpoint.error(
                    f"a {self.config.model_type} model with the tensor {name} is not supported"
                )

    def may_be_unused(self, name: str) -> bool:
        """Tells whether a tensor can be a tied LM head, a table of RoPE's, or an MTP head's."""
        if name.endswith("_proj.bias") and not name.startswith(MTP_PREFIX):
            # AutoGPTQ saves zeros where a model has no bias.
            return quant_config_of(self.checkpoint.config).quant_method == "gptq"
        return (
            name in (f"{LM_HEAD}.weight", FREQ_FACTORS)
            or name.endswith(".inv_freq")
            or name.startswith(MTP_PREFIX)
        )
