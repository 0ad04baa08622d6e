"""Quantises float weights at load, and keeps the result on disk for the next start."""

import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from errno import ENOSPC
from pathlib import Path
from typing import NamedTuple

from lucebox.checkpoint.base import Checkpoint, FileArray
from lucebox.checkpoint.safetensors_file import header_for_bytes
from lucebox.console import warn
from lucebox.engine import Tensor, WeightType
from lucebox.files import atomic_write, short_hash
from lucebox.progress import task

CACHE_FORMAT = "1"
QUANTIZED_FOLDER = "quantized"  # within cache_dir

# Workers convert this many slices each before any is written, so that a slow disk does not let
# converted rows pile up in memory.
SLICES_PER_THREAD = 8
MAX_LABEL_LENGTH = 80

# A tensor takes the first type of its list whose block size divides its rows.
EIGHT_BITS = (WeightType.Q8_0,)
SIX_BITS = (WeightType.Q6_K, WeightType.Q8_0)
FOUR_BITS = (WeightType.Q4_K, WeightType.Q5_0)


def quantized(tensors: Iterable[Tensor], quant: str) -> list[Tensor]:
    """Returns the tensors in the types that `quant` asks for. They are converted when read."""
    tensors = list(tensors)
    layers = [layer for layer in map(_layer_of, tensors) if layer is not None]
    n_layers = max(layers, default=0) + 1
    return [tensor.converted(_choose_type(tensor, quant, n_layers)) for tensor in tensors]


def _choose_type(tensor: Tensor, quant: str, n_layers: int) -> WeightType:
    if quant == "none" or not _is_quantizable(tensor):
        return tensor.type
    candidates: tuple[WeightType, ...]
    if quant == "q8_0":
        candidates = EIGHT_BITS
    elif _needs_more_bits(tensor, n_layers):
        candidates = SIX_BITS
    else:
        candidates = FOUR_BITS
    fitting = (kind for kind in candidates if tensor.columns % kind.block_size == 0)
    return next(fitting, tensor.type)


def _is_quantizable(tensor: Tensor) -> bool:
    return not tensor.is_vector and not tensor.keep_type


def _layer_of(tensor: Tensor) -> int | None:
    match = re.search(r"layers\.(\d+)\.", tensor.name)
    return int(match[1]) if match else None


def _needs_more_bits(tensor: Tensor, n_layers: int) -> bool:
    """Says whether the mix known as Q4_K_M gives this matrix six bits.

    It does so outside the layers, and for the value and down projections of the first eighth of
    the layers, the last eighth, and every third layer between.
    """
    layer = _layer_of(tensor)
    if layer is None:
        return True
    if not tensor.name.endswith(("v_proj.weight", "down_proj.weight")):
        return False
    eighth = n_layers // 8
    return layer < eighth or layer >= 7 * n_layers // 8 or (layer - eighth) % 3 == 2


class _CacheFile(NamedTuple):
    path: Path
    header: bytes
    matrices: list[Tensor]

    @property
    def size(self) -> int:
        return len(self.header) + sum(matrix.nbytes for matrix in self.matrices)

    @property
    def is_current(self) -> bool:
        with suppress(OSError), self.path.open("rb") as file:
            has_size = self.path.stat().st_size == self.size
            return has_size and file.read(len(self.header)) == self.header
        return False


def is_cached(checkpoint: Checkpoint, tensors: list[Tensor], folder: Path) -> bool:
    """Tells whether `through_cache` would have nothing to convert."""
    return _cache_file(checkpoint, tensors, folder).is_current


def through_cache(
    checkpoint: Checkpoint, tensors: list[Tensor], folder: Path, threads: int
) -> list[Tensor]:
    """Returns the same tensors, read from a cache file that is written first if need be."""
    cache_file = _cache_file(checkpoint, tensors, folder)
    path, header, matrices = cache_file
    size = cache_file.size
    if not cache_file.is_current:
        try:
            _write(path, header, size, matrices, threads)
        except OSError as error:
            warn(f"cannot write {path} ({error.strerror}), so every start will quantise again")
            return tensors

    stored = {}
    offset = len(header)
    for matrix in matrices:
        location = FileArray(path, offset, size, matrix.shape)
        stored[matrix.name] = location.tensor(matrix.name, matrix.type)
        offset += matrix.nbytes
    return [stored.get(tensor.name, tensor) for tensor in tensors]


def cache_key(checkpoint: Path, recipe: str) -> str:
    return short_hash((str(checkpoint), recipe))


def _cache_file(checkpoint: Checkpoint, tensors: list[Tensor], folder: Path) -> _CacheFile:
    matrices = [tensor for tensor in tensors if _is_quantizable(tensor)]
    recipe = short_hash([(tensor.name, tensor.type.name) for tensor in matrices])
    stats = [file.stat() for file in checkpoint.files]
    sources: list[object] = [(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats]
    if quantization := checkpoint.config.get("quantization_config"):
        sources.append(quantization)  # It says how the stored codes are decoded.
    source = short_hash(sources)
    header = header_for_bytes(
        matrices, {"lucebox_format": CACHE_FORMAT, "source": source, "recipe": recipe}
    )
    # The name follows the checkpoint's path, so that changed weights replace their old entry.
    label = re.sub(r"[^\w.-]", "_", checkpoint.name)[:MAX_LABEL_LENGTH]
    path = folder / f"{label}-{cache_key(checkpoint.path, recipe)}.safetensors"
    return _CacheFile(path, header, matrices)


def _write(path: Path, header: bytes, size: int, tensors: list[Tensor], threads: int) -> None:
    with atomic_write(path) as file:
        if shutil.disk_usage(path.parent).free < size:
            raise OSError(ENOSPC, f"it needs {size / 1e9:.1f} GB of free disk")
        file.write(header)
        round_size = SLICES_PER_THREAD * threads
        with (
            ThreadPoolExecutor(threads) as workers,
            task("quantising", "Quantising the weights", size, done=len(header)) as advance,
        ):
            for tensor in tensors:
                slices = list(tensor.slices())
                for start in range(0, len(slices), round_size):
                    for data in workers.map(tensor.read, slices[start : start + round_size]):
                        advance(file.write(data))
