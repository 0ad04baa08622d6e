"""What every decoder has: embeddings, a stack of layers and a head, and a way to name weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Generic, TypeVar

import numpy as np

from lucebox.checkpoint import Checkpoint
from lucebox.engine import Graph, Tensor, Value
from lucebox.models import rope
from lucebox.models.config import DecoderConfig, RopeConfig

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"

C = TypeVar("C", bound=DecoderConfig)


class Network(ABC, Generic[C]):
    """Describes a checkpoint in a graph. `at` is always a module's name in transformers."""

    config_type: type[C]
    fixed: ClassVar[dict[str, object]] = {}  # settings of which only one value is supported

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph | None = None, prefix: str = ""
    ) -> None:
        """`prefix` keeps the tensors apart from those of another network in the same graph."""
        self.checkpoint = checkpoint
        self.config = self.config_type.read(checkpoint, **self.fixed)
        self.graph = graph or Graph()
        self._prefix = prefix
        self._used: set[str] = set()
        self._angles: dict[tuple[int, str], Value] = {}

    @abstractmethod
    def layer(self, x: Value, index: int, at: str) -> None:
        """Updates the residual stream `x`."""

    def embed(self, at: str = EMBEDDING) -> Value:
        return self.graph.embed(self.weight(at, self.config.vocab_size, self.config.hidden_size))

    def backbone(self, after_layer: Callable[[int, Value], None] = lambda *_: None) -> Value:
        x = self.embed()
        for index in range(self.config.num_hidden_layers):
            self.layer(x, index, f"model.layers.{index}")
            after_layer(index, x)
        return self.norm(x, "model.norm")

    def logits(self, x: Value, at: str | None = None) -> Value:
        at = at or (EMBEDDING if self.config.tie_word_embeddings else HEAD)
        return self.linear(x, at, self.config.vocab_size)

    def norm(self, x: Value, at: str, width: int | None = None) -> Value:
        return self.graph.rms_norm(x, self.gains(at, width or x.width), self.config.rms_norm_eps)

    def gains(self, at: str, width: int) -> Tensor:
        return self.weight(at, width)

    def linear(self, x: Value, at: str, width: int) -> Value:
        return self.graph.matmul(x, self.weight(at, width, x.width))[0]

    def add_linear(self, total: Value, x: Value, at: str) -> None:
        self.graph.add_matmul(total, x, self.weight(at, total.width, x.width))

    def angles(self, settings: RopeConfig, head_dim: int, divisors: bool = True) -> Value:
        """Computed once in each pass."""
        name = f"rope {head_dim} {settings}"
        if (key := (len(self.graph.passes), name)) not in self._angles:
            values, scale = rope.frequencies(self.checkpoint, settings, head_dim, divisors)
            table = Tensor.from_array(self._prefix + name, values)
            self._angles[key] = self.graph.rope_angles(table, scale)
        return self._angles[key]

    def column_parts(self, at: str, width: int, count: int) -> list[Tensor]:
        """Of a matrix whose input is `count` values side by side."""
        matrix = self.weight(at, width, count * width)
        if width % matrix.type.block:
            raise self.checkpoint.error(f"{at} cannot be split in {count} as {matrix.type.name}")
        return matrix.column_parts(count)

    def constant(self, value: float, width: int = 1) -> Tensor:
        return Tensor.from_array(f"{self._prefix}{width} times {value}", np.full(width, value))

    def weight(self, at: str, *shape: int) -> Tensor:
        return self.tensor(f"{at}.weight", *shape)

    def tensor(self, name: str, *shape: int) -> Tensor:
        self._used.add(name)
        return replace(self.checkpoint.tensor(name, *shape), name=self._prefix + name)

    def refuse_unused_tensors(self) -> None:
        """A tensor that no op reads means a variant that would run, but wrongly."""
        for name in (*self.checkpoint.tensors, *self.checkpoint.unreadable):
            is_derived = name in (f"{HEAD}.weight", rope.DIVISORS) or name.endswith(".inv_freq")
            if not is_derived and name not in self._used and not name.startswith("mtp."):
                raise self.checkpoint.error(
                    f"a {self.config.model_type} model with the tensor {name} is not supported"
                )
