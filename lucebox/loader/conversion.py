"""Reads safetensors through the cache of quantised weights, which a first load has to fill."""

from functools import partial
from pathlib import Path

from lucebox import machine
from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.quantize import QUANTIZED_FOLDER, is_cached, through_cache
from lucebox.engine import Tensor
from lucebox.loader.sharing import Conversion, Sharing, UnconvertedError
from lucebox.settings import Settings


def converted_tensors(
    checkpoint: Checkpoint, tensors: list[Tensor], settings: Settings
) -> list[Tensor]:
    if not _is_converted_at_load(checkpoint, settings):
        return tensors
    threads = settings.threads or machine.usable_cores()
    return through_cache(checkpoint, tensors, _folder(settings), threads)


def require_converted(
    checkpoint: Checkpoint, tensors: list[Tensor], settings: Settings, sharing: Sharing | None
) -> None:
    """Among other models, the caller is asked to fill the cache first. That may take minutes."""
    if not sharing or checkpoint.path in sharing.converted:
        return
    folder = _folder(settings)
    if _is_converted_at_load(checkpoint, settings) and not is_cached(checkpoint, tensors, folder):
        convert = partial(converted_tensors, checkpoint, tensors, settings)
        raise UnconvertedError(Conversion(checkpoint.path, convert))


def _is_converted_at_load(checkpoint: Checkpoint, settings: Settings) -> bool:
    return checkpoint.format == "safetensors" and settings.quant != "none"


def _folder(settings: Settings) -> Path:
    return settings.cache_dir / QUANTIZED_FOLDER
