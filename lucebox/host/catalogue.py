"""The models that `configure` chooses among, best first, with the shapes to plan by."""

from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint.outline import Outline
from lucebox.models import Design, describe
from lucebox.runtime.plan import DEFAULT_MODEL, SMALL_MODEL


class Listing(NamedTuple):
    model: str
    config: dict[str, Any]
    stored_as: str | None = None  # of a GGUF file, the `--quant` that it is equal to
    needs_gpu: bool = False  # to be quick enough for an agent
    draft: str | None = None
    draft_config: dict[str, Any] = {}

    def design(self, with_draft: bool) -> Design:
        draft = (
            Outline.of(Path(self.draft), self.draft_config) if self.draft and with_draft else None
        )
        return describe(Outline.of(Path(self.model), self.config), draft)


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
        "unsloth/Qwen3.6-27B-GGUF:Q4_K_M",
        QWEN_27B,
        stored_as="q4_k",
        needs_gpu=True,
        draft="z-lab/Qwen3.6-27B-DFlash",
        draft_config=QWEN_27B_DRAFT,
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


def drafter_for(model: str) -> str | None:
    """Any quantisation of a model takes the same one."""
    repository = model.partition(":")[0].lower()
    return next(
        (x.draft for x in CATALOGUE if x.model.partition(":")[0].lower() == repository), None
    )
