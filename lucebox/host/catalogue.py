"""The models that `configure` chooses among, best first, with the shapes to plan by."""

from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint.outline import Outline
from lucebox.models import Network, describe
from lucebox.runtime.plan import DEFAULT_MODEL, SMALL_MODEL


class Listing(NamedTuple):
    model: str
    config: dict[str, Any]
    stored_as: str | None = None  # of a GGUF file, the `--quant` that it is equal to
    needs_gpu: bool = False  # to be quick enough for an agent

    def network(self) -> Network:
        return describe(Outline.of(Path(self.model), self.config))


def _shape(
    family: str, layers: int, hidden: int, inner: int, heads: int, kv_heads: int, **rest: Any
) -> dict[str, Any]:
    return {
        "model_type": family,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "intermediate_size": inner,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "tie_word_embeddings": True,
        **rest,
    }


CATALOGUE = [
    Listing(
        DEFAULT_MODEL,
        _shape("smollm3", 36, 2048, 11008, 16, 4, vocab_size=128256, max_position_embeddings=65536),
    ),
    Listing(
        SMALL_MODEL,
        _shape("llama", 32, 960, 2560, 15, 5, vocab_size=49152, max_position_embeddings=8192),
    ),
]
