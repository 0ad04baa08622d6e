"""Model families. Each describes its forward pass once, and the engine knows none of them."""

from pathlib import Path
from typing import Any, NamedTuple

from lucebox.checkpoint import DISK, Checkpoint, Storage, read_checkpoint
from lucebox.engine import Graph
from lucebox.models.architectures import ARCHITECTURES, CONVENTIONS, family_of, network_for
from lucebox.models.config import DecoderConfig
from lucebox.models.drafters import PREFIX, DraftModel, SmallModel
from lucebox.models.drafters.mtp import has_layers
from lucebox.models.drafters.registry import drafter_kind_of
from lucebox.models.family import ChatDefaults, Family
from lucebox.models.network import Network
from lucebox.models.vision import Tower

__all__ = [
    "ARCHITECTURES",
    "ChatDefaults",
    "Family",
    "ModelGraph",
    "build_graph",
    "family_of",
    "open_checkpoint",
]


class ModelGraph(NamedTuple):
    """A model's graph, whose first pass is the model's own and whose others are for drafting."""

    checkpoint: Checkpoint
    config: DecoderConfig
    graph: Graph
    draft_model: DraftModel | None
    tower: Tower | None = None  # It has a graph of its own.
    draft: Checkpoint | None = None  # as it was given, so that the graph can be built again


def open_checkpoint(
    path: Path, name: str | None = None, storage: Storage = DISK, *, mtp: bool = False
) -> Checkpoint:
    """Opens a safetensors folder or a GGUF file. Only headers are read.

    Without `mtp`, a multi-token prediction head is treated as if it were not there, unless it has
    the checkpoint to itself.
    """
    checkpoint = read_checkpoint(path, name, storage, CONVENTIONS, mtp=mtp)
    if mtp or has_layers(checkpoint):
        return checkpoint
    return read_checkpoint(path, name, storage, CONVENTIONS, mtp=True)


def build_graph(
    checkpoint: Checkpoint,
    draft: Checkpoint | None = None,
    draft_window: int | None = None,
    tower: Tower | None = None,
) -> ModelGraph:
    """Builds the graph of a model and its draft model.

    Without `draft`, a checkpoint that was opened with its MTP head drafts with that head.
    """
    if kind := drafter_kind_of(checkpoint):
        raise checkpoint.error(
            f"this is {kind.description} and cannot run alone: "
            "give it as --draft, beside the model that it was made for"
        )
    network = network_for(checkpoint)
    if tower:
        _check_tower(tower, network)
        network.tower = tower
    draft_model = _draft_model_for(network, draft, draft_window)
    if draft_model:
        hidden = network.backbone(draft_model.after_layer)
        draft_model.after_backbone(hidden)
    else:
        hidden = network.backbone()
    network.graph.sample(network.logits(hidden))
    network.refuse_unused_tensors()
    if draft_model:
        draft_model.add_passes()
    return ModelGraph(checkpoint, network.config, network.graph, draft_model, tower, draft)


def _check_tower(tower: Tower, network: Network[Any]) -> None:
    model = network.checkpoint
    config = network.config
    if model.architecture not in tower.text_architectures:
        raise tower.checkpoint.error(
            f"this vision tower is for a {tower.text_architectures[0]} model, "
            f"but {model.name} is {model.architecture}"
        )
    if tower.hidden_size != config.hidden_size:
        raise tower.checkpoint.error(
            f"this vision tower is for a model with a hidden size of {tower.hidden_size}, "
            f"but {model.name} has {config.hidden_size}"
        )


def _draft_model_for(
    target: Network[Any], draft: Checkpoint | None, window: int | None
) -> DraftModel | None:
    if draft and (kind := drafter_kind_of(draft)):
        return kind.build(target, draft, window)
    if draft:
        return SmallModel(target, network_for(draft, target.graph, PREFIX))
    mtp_head = family_of(target.checkpoint).mtp_head
    return mtp_head(target) if mtp_head else None
