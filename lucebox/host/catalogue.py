"""The models that `configure` chooses among, best first, with their shapes for planning."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint.locate import downloaded
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quantize import quantized
from lucebox.engine import Tensor, WeightType
from lucebox.errors import CheckpointError
from lucebox.loader.find import DEFAULT_MODEL, SMALL_MODEL
from lucebox.loader.footprint import weight_bytes
from lucebox.loader.plan import AGENT_CONTEXT, USEFUL_CONTEXT
from lucebox.models import ModelGraph, build_graph, open_checkpoint
from lucebox.models.vision import Tower
from lucebox.models.vision.qwen import QwenTower

BELOW_SIX_BITS = (WeightType.Q4_K, WeightType.Q5_K)

Mix = Callable[[Iterable[Tensor]], list[Tensor]]  # This gives tensors the types of a GGUF file.


class KnownModel(NamedTuple):
    model: str
    config: dict[str, Any]
    min_context: int = 0  # If less fits, the next model is the better one.
    mix: Mix | None = None  # A safetensors checkpoint has none.
    file_bytes: int = 0  # the published size of the GGUF file
    has_mtp: bool = False
    needs_gpu: bool = False  # With any layer on a CPU, the model is too slow for an agent.
    draft: str | None = None
    draft_config: dict[str, Any] = {}
    has_tower: bool = False  # Its repository has an mmproj, which is Qwen's usual tower.

    def __hash__(self) -> int:
        return hash(self.model)  # Its configs have no hash.

    @property
    def repository(self) -> Path:
        return Path(self.model.partition(":")[0])

    @property
    def name(self) -> str:
        return self.repository.name

    def model_graph(
        self,
        models: Path,
        *,
        with_draft: bool = False,
        with_mtp: bool = False,
        tower: Tower | None = None,
    ) -> ModelGraph:
        """Builds the graph from the GGUF file if it is in `models`, or else from the shapes."""
        draft = None
        if self.draft and with_draft:
            draft = MetaCheckpoint.of(Path(self.draft), self.draft_config)
        with_mtp = with_mtp and self.has_mtp
        if self.mix and (path := self._downloaded(models)):
            with suppress(CheckpointError):  # `serve` reports a damaged file.
                return build_graph(open_checkpoint(path, mtp=with_mtp), draft, tower=tower)
        model_graph = build_graph(self.meta_checkpoint(with_mtp), draft, tower=tower)
        if not self.mix:
            return model_graph
        tensors = model_graph.graph.tensors
        tensors.update({t.name: t for t in _stored_tensors(self) if t.name in tensors})
        return model_graph._replace(checkpoint=replace(model_graph.checkpoint, format="gguf"))

    def tower(self, max_tokens: int | None) -> Tower | None:
        """Builds its vision tower from the shapes."""
        if not self.has_tower:
            return None
        config = self.config | {"vision_config": {"out_hidden_size": self.config["hidden_size"]}}
        return QwenTower(MetaCheckpoint.of(self.repository, config), max_tokens)

    def download_bytes(self, models: Path) -> int:
        """Returns the disk space that the model has yet to take."""
        if self._downloaded(models):
            return 0
        repository, _, tag = self.model.partition(":")
        begun = [path for path in (models / repository).rglob("*") if tag in path.name]
        size = self.file_bytes or weight_bytes(_stored_tensors(self))
        return max(0, size - sum(path.stat().st_size for path in begun if path.is_file()))

    def expert_bytes(self) -> int:
        """Returns the RAM that its experts take if all of them are offloaded."""
        return weight_bytes([tensor for tensor in _stored_tensors(self) if _is_expert(tensor)])

    def meta_checkpoint(self, mtp: bool) -> MetaCheckpoint:
        return MetaCheckpoint.of(Path(self.model), self.config, mtp)

    def _downloaded(self, models: Path) -> Path | None:
        repository, _, tag = self.model.partition(":")
        return downloaded(repository, tag or None, models)


@cache
def _stored_tensors(known: KnownModel) -> list[Tensor]:
    """Estimates the file's tensors. Down projections get six bits until its size is reached."""
    tensors = list(build_graph(known.meta_checkpoint(known.has_mtp)).graph.tensors.values())
    if not known.mix:
        return tensors
    tensors = known.mix(tensors)
    missing = known.file_bytes - weight_bytes(tensors)
    for index, tensor in enumerate(tensors):
        if missing > 0 and "down_proj" in tensor.name and tensor.type in BELOW_SIX_BITS:
            tensors[index] = tensor.converted(WeightType.Q6_K)
            missing -= tensors[index].nbytes - tensor.nbytes
    return tensors


def _is_expert(tensor: Tensor) -> bool:
    return ".experts." in tensor.name


def _q4_k_m(tensors: Iterable[Tensor]) -> list[Tensor]:
    return quantized(tensors, "q4_k")


def _dynamic_q4_k_m(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Unsloth's mix for a mixture of experts has eight bits for all that a GPU must hold."""

    def stored(tensor: Tensor) -> Tensor:
        if _is_expert(tensor):
            is_down = "down_proj" in tensor.name
            return tensor.converted(WeightType.Q5_K if is_down else WeightType.Q4_K)
        return tensor.converted(WeightType.Q6_K) if tensor.name == "lm_head.weight" else tensor

    return [stored(tensor) for tensor in quantized(tensors, "q8_0")]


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
QWEN_35B_A3B: dict[str, Any] = {
    "model_type": "qwen35moe",
    "num_hidden_layers": 40,
    "hidden_size": 2048,
    "num_attention_heads": 16,
    "num_key_value_heads": 2,
    "head_dim": 256,
    "vocab_size": 248320,
    "max_position_embeddings": 262144,
    "tie_word_embeddings": False,
    "linear_num_key_heads": 16,
    "linear_num_value_heads": 32,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
    "num_experts": 256,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 512,
    "shared_expert_intermediate_size": 512,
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

MIXTURE = KnownModel(
    "unsloth/Qwen3.6-35B-A3B-MTP-GGUF:UD-Q4_K_M",
    QWEN_35B_A3B,
    min_context=AGENT_CONTEXT,
    mix=_dynamic_q4_k_m,
    file_bytes=22_663_387_424,
    has_tower=True,
    has_mtp=True,
)
CATALOGUE = [
    KnownModel(
        "unsloth/Qwen3.6-27B-MTP-GGUF:Q4_K_M",
        QWEN_27B,
        min_context=AGENT_CONTEXT,
        mix=_q4_k_m,
        file_bytes=17_106_773_120,
        has_tower=True,
        has_mtp=True,
        needs_gpu=True,
    ),
    MIXTURE,
    KnownModel(DEFAULT_MODEL, SMOLLM3_3B, min_context=USEFUL_CONTEXT),
    KnownModel(SMALL_MODEL, SMOLLM2_360M),
]
# These are planned without a download too, but are chosen only when the user asks for them.
ON_REQUEST = [
    KnownModel(
        "unsloth/Qwen3.6-27B-GGUF:Q4_K_M",
        QWEN_27B,
        min_context=AGENT_CONTEXT,
        mix=_q4_k_m,
        file_bytes=16_817_244_384,
        has_tower=True,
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
