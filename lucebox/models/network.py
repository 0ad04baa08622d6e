"""What every decoder has: embeddings, a stack of layers and an LM head."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import ClassVar, Generic, TypeVar

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.base import MTP_PREFIX
from lucebox.checkpoint.quant_config import quant_config_of
from lucebox.engine import Graph, Tensor, Value
from lucebox.models.config import DecoderConfig, RopeConfig
from lucebox.models.modules import Modules
from lucebox.models.rope import FREQ_FACTORS, Rope, mrope_axes, rope_frequencies
from lucebox.models.vision import Tower

EMBEDDING = "model.embed_tokens"
LM_HEAD = "lm_head"

ConfigT = TypeVar("ConfigT", bound=DecoderConfig)


class Network(Modules, ABC, Generic[ConfigT]):
    """Adds a checkpoint's forward pass to a graph."""

    config_type: type[ConfigT]
    fixed: ClassVar[dict[str, object]] = {}  # Each of these config keys has one supported value.
    rope_offset: ClassVar[int] = 0  # RoPE rotates a row as if it stood so many positions later.
    # A family with M-RoPE has these sections, unless the config gives its own.
    default_mrope_section: ClassVar[tuple[int, ...]] = ()

    def __init__(
        self, checkpoint: Checkpoint, graph: Graph | None = None, namespace: str = ""
    ) -> None:
        super().__init__(checkpoint, graph, namespace)
        self.config = self.config_type.read(checkpoint, self.fixed)
        self.tower: Tower | None = None  # If this is set, rows may take its embeddings.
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
        if self.tower:
            self.graph.overlay_input(x)
        for index in range(self.config.num_hidden_layers):
            self.graph.start_layer()
            self.layer(x, index, f"model.layers.{index}")
            if self.tower and index < self.tower.deepstack_count:
                self.graph.add_input(x, (index + 1) * x.width)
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
                table, frequencies.attention_factor, self.rope_offset, self._axes(config, table)
            )
        return Rope(self.graph, self._rope_angles[key], head_dim, interleaved)

    def _axes(self, config: RopeConfig, frequencies: Tensor) -> Tensor | None:
        """Returns M-RoPE's axis for each frequency. Without images, it is plain RoPE."""
        if not (self.tower and self.default_mrope_section):
            return None
        sections = config.mrope_section or self.default_mrope_section
        axes = mrope_axes(self.checkpoint, sections, frequencies.columns)
        return Tensor.from_array(f"{frequencies.name} axes", axes)

    def split_columns(self, prefix: str, width: int, count: int) -> list[Tensor]:
        """Splits a matrix whose input is `count` concatenated values into one matrix for each."""
        matrix = self.weight(prefix, width, count * width)
        if width % matrix.type.block_size:
            raise self.checkpoint.error(
                f"{prefix} cannot be split in {count} as {matrix.type.name}"
            )
        return matrix.column_parts(count)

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
