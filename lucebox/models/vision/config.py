"""The settings that vision towers share, from transformers' JSON files or from GGUF's metadata."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Self, TypeVar

import numpy as np
from numpy.typing import NDArray
from PIL import Image
from pydantic import (
    BaseModel,
    BeforeValidator,
    ConfigDict,
    PositiveFloat,
    ValidationError,
    model_validator,
)

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.quant_config import refuse_unsupported_quantization
from lucebox.errors import first_problem
from lucebox.models.config import MAX_HEAD_DIM, PositiveSize

CHANNELS = 3

T = TypeVar("T")
PerChannel = Annotated[
    tuple[T, T, T],
    BeforeValidator(lambda value: (value,) * CHANNELS if isinstance(value, int | float) else value),
]


class PatchConfig(BaseModel):
    """How pixels become patches. A subclass adds fields and keys, and transformers' defaults."""

    model_config = ConfigDict(allow_inf_nan=False)

    # These say where a field lies, if not under its own name in `vision_config`. Dots part levels.
    json_keys: ClassVar[dict[str, str]] = {
        "text_hidden_size": "text_config.hidden_size",
        "resample": "image_processor.resample",
        "do_rescale": "image_processor.do_rescale",
        "rescale_factor": "image_processor.rescale_factor",
        "do_normalize": "image_processor.do_normalize",
        "image_mean": "image_processor.image_mean",
        "image_std": "image_processor.image_std",
    }
    gguf_keys: ClassVar[dict[str, str]] = {
        "hidden_size": "clip.vision.embedding_length",
        "patch_size": "clip.vision.patch_size",
        "layer_norm_eps": "clip.vision.attention.layer_norm_epsilon",
        "text_hidden_size": "clip.vision.projection_dim",
        "image_mean": "clip.vision.image_mean",
        "image_std": "clip.vision.image_std",
    }
    # The defaults of these hold only for config.json, which omits a value that equals its default.
    required_in_gguf: ClassVar[tuple[str, ...]] = ("hidden_size", "patch_size")

    hidden_size: PositiveSize
    patch_size: PositiveSize
    layer_norm_eps: PositiveFloat = 1e-6
    text_hidden_size: PositiveSize

    resample: Image.Resampling = Image.Resampling.BICUBIC
    do_rescale: bool = True
    rescale_factor: PositiveFloat = 1 / 255
    do_normalize: bool = True
    image_mean: PerChannel[float] = (0.5, 0.5, 0.5)
    image_std: PerChannel[PositiveFloat] = (0.5, 0.5, 0.5)

    @property
    def patch_width(self) -> int:
        """This is how many values a patch has."""
        return CHANNELS * self.patch_size**2

    def normalized(self, image: Image.Image) -> NDArray[np.float32]:
        """Returns an RGB image's values by row, column and channel."""
        pixels = np.asarray(image, np.float32)
        if self.do_rescale:
            pixels *= self.rescale_factor
        if self.do_normalize:
            pixels -= np.array(self.image_mean, np.float32)
            pixels /= np.array(self.image_std, np.float32)
        return pixels

    @classmethod
    def read(cls, checkpoint: Checkpoint) -> Self:
        """Validates a tower's settings. An error names the key as the file has it."""
        refuse_unsupported_quantization(checkpoint)
        if checkpoint.format == "gguf":
            keys = cls.gguf_keys
            values = {field: checkpoint.config.get(key) for field, key in keys.items()}
            for field in cls.required_in_gguf:
                if values[field] is None:
                    raise checkpoint.error(f"the key {keys[field]} is missing")
        else:
            keys = {field: f"vision_config.{field}" for field in cls.model_fields} | cls.json_keys
            values = {field: _nested(checkpoint, key) for field, key in keys.items()}
        try:
            return cls.model_validate({k: v for k, v in values.items() if v is not None})
        except ValidationError as error:
            place, complaint = first_problem(error)
            key = keys.get(place.partition(".")[0], place) or "the vision tower's config"
            raise checkpoint.error(f"{key}: {complaint}") from None


class TowerConfig(PatchConfig):
    """The settings of a tower that has layers of attention."""

    gguf_keys = PatchConfig.gguf_keys | {
        "intermediate_size": "clip.vision.feed_forward_length",
        "num_hidden_layers": "clip.vision.block_count",
        "num_attention_heads": "clip.vision.attention.head_count",
    }
    required_in_gguf = (*PatchConfig.required_in_gguf, "num_hidden_layers", "num_attention_heads")

    intermediate_size: PositiveSize
    num_hidden_layers: PositiveSize
    num_attention_heads: PositiveSize

    @property
    def head_dim(self) -> int:
        return self.hidden_size // self.num_attention_heads

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        if self.hidden_size % self.num_attention_heads:
            raise ValueError(
                f"a width of {self.hidden_size} cannot have {self.num_attention_heads} heads"
            )
        if self.head_dim % 2 or self.head_dim > MAX_HEAD_DIM:
            raise ValueError(
                f"a head's width must be even and at most {MAX_HEAD_DIM}, not {self.head_dim}"
            )
        return self


def _nested(checkpoint: Checkpoint, key: str) -> Any:
    value: Any = checkpoint.config
    names = key.split(".")
    for depth, name in enumerate(names):
        if not isinstance(value, Mapping):
            raise checkpoint.error(f"{'.'.join(names[:depth])} must be a JSON object")
        value = value.get(name)
        if value is None:
            break
    return value
