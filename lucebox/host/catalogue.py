"""The models that `configure` chooses among, best first, with their shapes for planning."""

from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.locate import downloaded
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.errors import CheckpointError
from lucebox.loader.footprint import weight_bytes
from lucebox.loader.plan import DEFAULT_MODEL, SMALL_MODEL
from lucebox.models import ModelGraph, build_graph, open_checkpoint


class KnownModel(NamedTuple):
    model: str
    config: dict[str, Any]
    nearest_quant: str | None = None  # For a GGUF file, this is the `--quant` closest to its types.
    file_bytes: int = 0  # the published size of that file
    has_mtp: bool = False
    needs_gpu: bool = False  # On a CPU the model is too slow for an agent.
    draft: str | None = None
    draft_config: dict[str, Any] = {}

    def model_graph(
        self, models: Path, *, with_draft: bool = False, with_mtp: bool = False
    ) -> ModelGraph:
        """Builds the graph from the GGUF file if it is in `models`, or else from the shapes."""
        draft = None
        if self.draft and with_draft:
            draft = MetaCheckpoint.of(Path(self.draft), self.draft_config)
        with_mtp = with_mtp and self.has_mtp
        checkpoint = self._open_downloaded(models, with_mtp) or self._meta_checkpoint(with_mtp)
        return build_graph(checkpoint, draft)

    def unplanned_bytes(self) -> int:
        """Returns by how much the file exceeds the estimate, as some tensors have finer types."""
        if not self.nearest_quant:
            return 0
        tensors = build_graph(self._meta_checkpoint(self.has_mtp)).graph.tensors.values()
        return max(0, self.file_bytes - weight_bytes(quantized(tensors, self.nearest_quant)))

    def _meta_checkpoint(self, mtp: bool) -> MetaCheckpoint:
        return MetaCheckpoint.of(Path(self.model), self.config, mtp)

    def _open_downloaded(self, models: Path, mtp: bool) -> Checkpoint | None:
        if not self.nearest_quant:
            return None
        repository, _, quant = self.model.partition(":")
        with suppress(CheckpointError):  # `serve` reports a damaged file.
            if path := downloaded(repository, quant, models):
                return open_checkpoint(path, mtp=mtp)
        return None


QWEN_27B: dict[str, Any] = {
    "model_type": "qwen35",
    "num_hidden_layers": 64,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 24,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": False,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 48,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
QWEN_27B_DRAFT = {
    "model_type": "dflash",
    "num_hidden_layers": 5,
    "hidden_size": 5120,
    "intermediate_size": 17408,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
    "tie_word_embeddings": True,
    "block_size": 16,
    "mask_token_id": 248070,
    "target_layer_ids": [1, 16, 31, 46, 61],
    "sliding_window": 2048,
    "rope_theta": 1e7,
}
SMOLLM3_3B = {
    "model_type": "smollm3",
    "num_hidden_layers": 36,
    "hidden_size": 2048,
    "intermediate_size": 11008,
    "num_attention_heads": 16,
    "num_key_value_heads": 4,
    "vocab_size": 128256,
    "max_position_embeddings": 65536,
    "tie_word_embeddings": True,
}
SMOLLM2_360M = {
    "model_type": "llama",
    "num_hidden_layers": 32,
    "hidden_size": 960,
    "intermediate_size": 2560,
    "num_attention_heads": 15,
    "num_key_value_heads": 5,
    "vocab_size": 49152,
    "max_position_embeddings": 8192,
    "tie_word_embeddings": True,
}

CATALOGUE = [
    KnownModel(
        "unsloth/Qwen3.6-27B-MTP-GGUF:Q4_K_M",
        QWEN_27B,
        nearest_quant="q4_k",
        file_bytes=17_106_773_120,
        has_mtp=True,
        needs_gpu=True,
    ),
    KnownModel(DEFAULT_MODEL, SMOLLM3_3B),
    KnownModel(SMALL_MODEL, SMOLLM2_360M),
]
# These are planned without a download too, but are chosen only when the user asks for them.
ON_REQUEST = [
    KnownModel(
        "unsloth/Qwen3.6-27B-GGUF:Q4_K_M",
        QWEN_27B,
        nearest_quant="q4_k",
        file_bytes=16_817_244_384,
        needs_gpu=True,
        draft="z-lab/Qwen3.6-27B-DFlash",  # This repository is reported to be gated.
        draft_config=QWEN_27B_DRAFT,
    ),
]
KNOWN_MODELS = CATALOGUE + ON_REQUEST


def find_known_model(model: str) -> KnownModel | None:
    return next((known for known in KNOWN_MODELS if known.model == model), None)


def catalogue_for(draft: str | None) -> list[KnownModel]:
    """A requested draft model puts the model that it was trained for in place of the first."""
    for known in ON_REQUEST:
        if draft and known.draft == draft:
            return [known, *CATALOGUE[1:]]
    return CATALOGUE


def draft_model_for(model: str) -> str | None:
    """Every quantisation of a model takes the same draft model."""
    for known in KNOWN_MODELS:
        if _repository(known.model) == _repository(model):
            return known.draft
    return None


def _repository(model: str) -> str:
    return model.partition(":")[0].lower()
