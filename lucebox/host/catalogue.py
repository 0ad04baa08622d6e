"""The models that `configure` chooses among, best first, with the shapes to plan by."""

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


class Listing(NamedTuple):
    model: str
    config: dict[str, Any]
    stored_as: str | None = None  # of a GGUF file, the `--quant` that comes nearest
    file_bytes: int = 0  # of that file, as published
    has_mtp: bool = False
    needs_gpu: bool = False  # to be quick enough for an agent
    draft: str | None = None
    draft_config: dict[str, Any] = {}

    def model_graph(
        self, models: Path, *, with_draft: bool = False, with_mtp: bool = False
    ) -> ModelGraph:
        """Made of the GGUF file if that is in `models` already, and else of the model's shapes."""
        draft = None
        if self.draft and with_draft:
            draft = MetaCheckpoint.of(Path(self.draft), self.draft_config)
        with_mtp = with_mtp and self.has_mtp
        return build_graph(self._file(models, with_mtp) or self._outline(with_mtp), draft)

    def unplanned_bytes(self) -> int:
        """What the file holds beyond its shapes, as its maker kept some tensors finer than ours."""
        if not self.stored_as:
            return 0
        tensors = build_graph(self._outline(self.has_mtp)).graph.tensors.values()
        return max(0, self.file_bytes - weight_bytes(quantized(tensors, self.stored_as)))

    def _outline(self, mtp: bool) -> MetaCheckpoint:
        return MetaCheckpoint.of(Path(self.model), self.config, mtp)

    def _file(self, models: Path, mtp: bool) -> Checkpoint | None:
        repository, _, quant = self.model.partition(":")
        with suppress(CheckpointError):  # `serve` reports a damaged file
            if self.stored_as and (path := downloaded(repository, quant, models)):
                return open_checkpoint(path, mtp=mtp)
        return None


SIZES = (
    "num_hidden_layers",
    "hidden_size",
    "intermediate_size",
    "num_attention_heads",
    "num_key_value_heads",
)


def _shape(family: str, sizes: tuple[int, ...], **rest: Any) -> dict[str, Any]:
    return {
        "model_type": family,
        "tie_word_embeddings": True,
        **dict(zip(SIZES, sizes, strict=True)),
        **rest,
    }


QWEN_27B = _shape(
    "qwen35",
    (64, 5120, 17408, 24, 4),
    head_dim=256,
    vocab_size=248320,
    max_position_embeddings=262144,
    tie_word_embeddings=False,
    linear_num_key_heads=16,
    linear_num_value_heads=48,
    linear_key_head_dim=128,
    linear_value_head_dim=128,
)
QWEN_27B_DRAFT = _shape(
    "dflash",
    (5, 5120, 17408, 32, 8),
    head_dim=128,
    block_size=16,
    mask_token_id=248070,
    target_layer_ids=[1, 16, 31, 46, 61],
    sliding_window=2048,
    rope_theta=1e7,
)

CATALOGUE = [
    Listing(
        "unsloth/Qwen3.6-27B-MTP-GGUF:Q4_K_M",
        QWEN_27B,
        stored_as="q4_k",
        file_bytes=17_106_773_120,
        has_mtp=True,
        needs_gpu=True,
    ),
    Listing(
        DEFAULT_MODEL,
        _shape(
            "smollm3", (36, 2048, 11008, 16, 4), vocab_size=128256, max_position_embeddings=65536
        ),
    ),
    Listing(
        SMALL_MODEL,
        _shape("llama", (32, 960, 2560, 15, 5), vocab_size=49152, max_position_embeddings=8192),
    ),
]
# These are planned without a download too, but only when they are asked for.
ON_REQUEST = [
    Listing(
        "unsloth/Qwen3.6-27B-GGUF:Q4_K_M",
        QWEN_27B,
        stored_as="q4_k",
        file_bytes=16_817_244_384,
        needs_gpu=True,
        draft="z-lab/Qwen3.6-27B-DFlash",  # reported to be gated
        draft_config=QWEN_27B_DRAFT,
    ),
]
LISTINGS = CATALOGUE + ON_REQUEST


def catalogue_for(draft: str | None) -> list[Listing]:
    """A drafter that is asked for brings the file that it was made for, in place of the first."""
    for listing in ON_REQUEST:
        if draft and listing.draft == draft:
            return [listing, *CATALOGUE[1:]]
    return CATALOGUE


def drafter_for(model: str) -> str | None:
    """Any quantisation of a model takes the same one."""
    repository = model.partition(":")[0].lower()
    return next(
        (x.draft for x in LISTINGS if x.model.partition(":")[0].lower() == repository), None
    )
