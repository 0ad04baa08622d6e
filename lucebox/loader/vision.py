"""A loaded model's sight: its tower, which is loaded when the first image comes."""

from collections.abc import Generator, Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import PIL

from lucebox import __version__
from lucebox.checkpoint import Tokenizer
from lucebox.checkpoint.quantize import quantized, through_cache
from lucebox.console import warn
from lucebox.engine import (
    Device,
    KvType,
    KvTypes,
    Limits,
    Tensor,
    Weights,
    WeightType,
    pages_for,
)
from lucebox.errors import LuceboxError, RequestError
from lucebox.files import file_versions, short_hash
from lucebox.loader.footprint import meta_device
from lucebox.models.vision import Tower
from lucebox.progress import Cancelled, Tracker
from lucebox.runtime.images import ImageTokens
from lucebox.runtime.tasks import EngineTasks, stopping_error
from lucebox.runtime.tower_program import TowerProgram
from lucebox.settings import Settings

FLOAT_TYPES = (WeightType.F32, WeightType.F16, WeightType.BF16)
# A task waits for the step in flight, so it takes many slices of weights along.
UPLOAD_BYTES = 32 << 20
QUANTISING_THREADS = 1  # The other cores are left to the streams.

_Slice = tuple[Tensor, range, bytes]


class TowerRecipe:
    """The types and limits that a tower runs with on such a device. No tensor is read."""

    def __init__(self, tower: Tower, settings: Settings, device: Device) -> None:
        is_original = settings.quant == "none"
        stored = list(tower.graph.tensors.values())
        converted = quantized(stored, "none" if is_original else "q8_0")
        self.tower = tower
        self.tensors = [
            new if old.type in FLOAT_TYPES else old
            for old, new in zip(stored, converted, strict=True)
        ]
        self.is_quantised = any(t.type != tower.graph.tensors[t.name].type for t in self.tensors)
        kv_type = KvType.F32 if is_original and device.backend == "cpu" else KvType.F16
        rows = tower.max_patches
        self.limits = Limits(rows, rows, rows, pages_for(rows), kv_types=KvTypes(kv_type, kv_type))
        self.memory_bytes = TowerProgram.planned_bytes(
            device, tower.graph, self.tensors, self.limits
        )


def tower_bytes(tower: Tower, settings: Settings, device_name: str) -> int:
    """Returns the memory that a plan keeps for the tower on a device, which need not be open."""
    with closing(meta_device(device_name, settings)) as device:
        return TowerRecipe(tower, settings, device).memory_bytes


class TowerLoader:
    """Brings a tower onto a device that is in use. What it loads is freed with the device."""

    def __init__(self, tower: Tower, settings: Settings, device: Device) -> None:
        self.recipe = TowerRecipe(tower, settings, device)
        self.device = device
        self.program: TowerProgram | None = None
        self._tower = tower
        self._cache_folder = settings.cache_dir / "quantized"
        self._versions = _versions_of(tower.checkpoint.files)
        self._weights: Weights | None = None
        self._tracker = Tracker()

    @property
    def identity(self) -> str:
        """This hashes all that a picture's embeddings depend on, apart from the picture."""
        tower = self._tower
        checkpoint = tower.checkpoint
        facts = (
            self._versions,
            dict(checkpoint.config) if checkpoint.format == "safetensors" else None,
            tower.max_tokens,
            [(tensor.name, tensor.type.name) for tensor in self.recipe.tensors],
            tower.graph.ops,
            self.recipe.limits.kv_types,
            self.device.identity,
            # These decode and resize the picture, and cut it into patches.
            (__version__, PIL.__version__, np.__version__),
        )
        return short_hash(facts)

    def load(self, tasks: EngineTasks) -> TowerProgram:
        """Reads on the calling thread, and leaves the device to the engine's."""
        try:
            with self._tracker.tracking():
                self.program = self._load(tasks)
        except Cancelled:
            raise stopping_error() from None
        except RequestError:
            raise  # The model is closing.
        except Exception as error:
            if self._weights:
                with suppress(RequestError):
                    tasks.call(self._weights.close)
            if not isinstance(error, LuceboxError):
                raise
            warn(f"cannot load the vision tower, and the next image will try again: {error}")
            raise type(error)(f"cannot load the vision tower: {error}") from None
        return self.program

    def cancel(self) -> None:
        """Ends a load in progress soon, and fails later ones. Any thread may call it."""
        self._tracker.cancel()

    def _load(self, tasks: EngineTasks) -> TowerProgram:
        checkpoint = self._tower.checkpoint
        if _versions_of(checkpoint.files) != self._versions:
            raise checkpoint.error("it has changed since the model was loaded: see `lucebox stop`")
        tensors = self.recipe.tensors
        if self.recipe.is_quantised:
            tensors = through_cache(checkpoint, tensors, self._cache_folder, QUANTISING_THREADS)
        self._weights = weights = tasks.call(partial(Weights, self.device, tensors, is_lazy=True))
        for slices in _read_in_batches(tensors):
            tasks.run(_write(weights, slices))
        weights.is_loaded = True
        return tasks.call(partial(TowerProgram, self._tower.graph, weights, self.recipe.limits))


@dataclass(frozen=True)
class Vision:
    tokens: ImageTokens
    row_token: int  # the id of the tower's
    loader: TowerLoader

    @classmethod
    def of(cls, tower: Tower, tokenizer: Tokenizer, settings: Settings, device: Device) -> "Vision":
        loader = TowerLoader(tower, settings, device)
        return cls(ImageTokens(tower, loader.identity), row_token_of(tower, tokenizer), loader)

    @property
    def tower(self) -> Tower:
        return self.tokens.tower


def row_token_of(tower: Tower, tokenizer: Tokenizer) -> int:
    """Raises for a model of the right family and width that was never trained on images."""
    tokens = tokenizer.encode_fragment(tower.row_token)
    if len(tokens) != 1:
        raise tower.checkpoint.error(
            f"this vision tower is for a model with the token {tower.row_token}"
        )
    return tokens[0]


def _versions_of(files: tuple[Path, ...]) -> list[tuple[int, int, int]]:
    """Returns nothing if a file is gone."""
    with suppress(OSError):
        return file_versions(files)
    return []


def _read_in_batches(tensors: list[Tensor]) -> Iterator[list[_Slice]]:
    batch: list[_Slice] = []
    size = 0
    for tensor in tensors:
        for rows in tensor.slices():
            if size >= UPLOAD_BYTES:
                yield batch
                batch = []
                size = 0
            batch.append((tensor, rows, tensor.read(rows)))
            size += len(rows) * tensor.row_bytes
    yield batch


def _write(weights: Weights, slices: list[_Slice]) -> Generator[None, None, None]:
    for tensor, rows, data in slices:
        weights.write(tensor, rows, data)
        yield
