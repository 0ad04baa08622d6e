"""Pooling models, which answer an input with a vector or a score, and generate nothing."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from lucebox.checkpoint import (
    DISK,
    Checkpoint,
    Conventions,
    Layout,
    Storage,
    architecture_of,
    peek_architecture,
    peek_gguf_keys,
    read_checkpoint,
)
from lucebox.checkpoint.sentence_files import SentenceFiles, read_sentence_files
from lucebox.models.pooling import bert, qwen3
from lucebox.models.pooling.base import PoolingGraph

__all__ = ["PoolingGraph", "is_pooling_model", "open_pooling_graph"]


def is_pooling_model(path: Path, name: str | None = None, storage: Storage = DISK) -> bool:
    """Every start asks this, so it opens a checkpoint only if its architecture leaves it open."""
    architecture = peek_architecture(path, storage)
    if architecture != qwen3.ARCHITECTURE:
        return architecture in bert.ARCHITECTURES
    if not storage.is_folder(path) and not _may_gguf_pool(path, name, storage):
        return False
    return qwen3.task_of(*_open(path, name, storage)) is not None


def open_pooling_graph(
    path: Path, name: str | None = None, storage: Storage = DISK
) -> PoolingGraph:
    """Opens a checkpoint that `is_pooling_model` accepts. No weights are read."""
    checkpoint, files = _open(path, name, storage)
    family = qwen3 if checkpoint.architecture == qwen3.ARCHITECTURE else bert
    pooling_graph: PoolingGraph = family.build(checkpoint, files)
    return pooling_graph


def _may_gguf_pool(path: Path, name: str | None, storage: Storage) -> bool:
    """Opening the file would parse its vocabulary, which would slow a chat model's start."""
    keys = peek_gguf_keys(path, storage)
    names = f"{keys.get('general.name')}/{name}/{path}"
    return bool(keys.get(f"{qwen3.ARCHITECTURE}.pooling_type") or qwen3.POOLING_NAME.search(names))


def _open(path: Path, name: str | None, storage: Storage) -> tuple[Checkpoint, SentenceFiles]:
    checkpoint = read_checkpoint(path, name, storage, Conventions(_layout_for), mtp=False)
    files = read_sentence_files(path, storage) if storage.is_folder(path) else SentenceFiles()
    return checkpoint, files


def _layout_for(config: Mapping[str, Any]) -> Layout:
    return qwen3.LAYOUT if architecture_of(config) == qwen3.ARCHITECTURE else bert.LAYOUT
