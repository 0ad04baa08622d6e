"""Quantises float weights at load, and keeps the result on disk for the next start."""

import hashlib
import re
import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from errno import ENOSPC
from pathlib import Path

from lucebox.checkpoint.base import Checkpoint, Stored
from lucebox.checkpoint.safetensors_file import header_for_bytes
from lucebox.console import warn
from lucebox.engine import Tensor, WeightType
from lucebox.files import atomic_write
from lucebox.progress import task

CACHE_FORMAT = "1"

# In order of preference: the first whose blocks divide a row is used.
EIGHT_BITS = (WeightType.Q8_0,)
SIX_BITS = (WeightType.Q6_K, WeightType.Q8_0)
FOUR_BITS = (WeightType.Q4_K, WeightType.Q5_0)


def quantized(tensors: Iterable[Tensor], quant: str) -> list[Tensor]:
    """The tensors as `quant` wants them. Nothing is converted until it is read."""
    tensors = list(tensors)
    layers = 1 + max(map(_layer, tensors), default=0)
    result = []
    for tensor in tensors:
        if quant == "none" or tensor.is_vector or tensor.keep_type:
            kinds: tuple[WeightType, ...] = ()
        elif quant == "q8_0":
            kinds = EIGHT_BITS
        else:
            kinds = SIX_BITS if _is_sensitive(tensor, layers) else FOUR_BITS
        fitting = (kind for kind in kinds if tensor.columns % kind.block == 0)
        result.append(tensor.converted(next(fitting, tensor.type)))
    return result


def _layer(tensor: Tensor) -> int:
    match = re.search(r"layers\.(\d+)\.", tensor.name)
    return int(match[1]) if match else -1


def _is_sensitive(tensor: Tensor, layers: int) -> bool:
    """The mix known as Q4_K_M: the vocabulary, and half the value and down projections."""
    layer, edge = _layer(tensor), layers // 8
    favoured = layer < edge or layer >= 7 * layers // 8 or (layer - edge) % 3 == 2
    return layer < 0 or (favoured and tensor.name.endswith(("v_proj.weight", "down_proj.weight")))


def through_cache(
    checkpoint: Checkpoint, tensors: list[Tensor], folder: Path, threads: int
) -> list[Tensor]:
    """The same tensors, read from a cache file that is written first if need be."""
    matrices = [tensor for tensor in tensors if not tensor.is_vector and not tensor.keep_type]
    recipe = _digest([(tensor.name, tensor.type.name) for tensor in matrices])
    stats = [file.stat() for file in checkpoint.files]
    source = _digest([(stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns) for stat in stats])
    header = header_for_bytes(
        matrices, {"lucebox_format": CACHE_FORMAT, "source": source, "recipe": recipe}
    )
    size = len(header) + sum(tensor.nbytes for tensor in matrices)
    # Named by place and not by content, so that a changed checkpoint replaces its old entry.
    label = re.sub(r"[^\w.-]", "_", checkpoint.name)[:80]
    path = folder / f"{label}-{_digest((str(checkpoint.path), recipe))}.safetensors"

    if not _holds(path, header, size):
        try:
            _write(path, header, size, matrices, threads)
        except OSError as error:
            warn(f"cannot write {path} ({error.strerror}), so every start will quantise again")
            return tensors

    stored, offset = {}, len(header)
    for t in matrices:
        stored[t.name] = Stored(path, offset, size, t.shape).tensor(t.name, t.type)
        offset += t.nbytes
    return [stored.get(tensor.name, tensor) for tensor in tensors]


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:16]


def _holds(path: Path, header: bytes, size: int) -> bool:
    with suppress(OSError), path.open("rb") as file:
        return path.stat().st_size == size and file.read(len(header)) == header
    return False


def _write(path: Path, header: bytes, size: int, tensors: list[Tensor], threads: int) -> None:
    with atomic_write(path) as file:
        if shutil.disk_usage(path.parent).free < size:
            raise OSError(ENOSPC, f"it needs {size / 1e9:.1f} GB of free disk")
        file.write(header)
        with (
            ThreadPoolExecutor(threads) as workers,
            task("quantising", "Quantising the weights", size, done=len(header)) as advance,
        ):
            for tensor in tensors:
                slices = list(tensor.slices())
                # In rounds, so that a slow disk does not let converted rows pile up in memory.
                for start in range(0, len(slices), 8 * threads):
                    for data in workers.map(tensor.read, slices[start : start + 8 * threads]):
                        advance(file.write(data))
