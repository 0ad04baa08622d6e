"""Turns the hidden states of one input into its result: a vector, or a score.

This runs on the host. It uses no BLAS, whose order of summation may differ between calls.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import BaseModel, ConfigDict, PositiveInt

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.sentence_files import Module, SentenceFiles
from lucebox.engine import Tensor
from lucebox.engine.batch import ALL_ROWS

Floats = NDArray[np.float32]
Mode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MIN_NORM = 1e-12  # PyTorch divides by no less.
FIRST_ROW = slice(0, 1)
LAST_ROW = slice(-1, None)

# Older files have a flag for each mode. Their results are joined in this order.
MODE_FLAGS: dict[str, Mode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
GGUF_MODES: dict[int, Mode] = {1: "mean", 2: "cls", 3: "lasttoken"}


def _weighted_mean(states: Floats) -> Floats:
    weights = np.arange(1, len(states) + 1, dtype=np.float32)[:, None]
    return np.asarray((states * weights).sum(0) / weights.sum())


POOLERS: dict[Mode, Callable[[Floats], Floats]] = {
    "cls": lambda states: states[0],
    "max": lambda states: states.max(0),
    "mean": lambda states: states.mean(0),
    "mean_sqrt_len_tokens": lambda states: states.sum(0) / len(states) ** 0.5,
    "weightedmean": _weighted_mean,
    "lasttoken": lambda states: states[-1],
}


def sigmoid(x: Floats) -> Floats:
    return np.exp(-np.logaddexp(0, -x, dtype=np.float32))


# The keys are the names of PyTorch's classes.
ACTIVATIONS: dict[str, Callable[[Floats], Floats]] = {
    "Identity": lambda x: x,
    "Tanh": np.tanh,
    "Sigmoid": sigmoid,
    "ReLU": lambda x: np.maximum(x, 0),
}


def activation_named(checkpoint: Checkpoint, path: object) -> str:
    """Returns the key in ACTIVATIONS of a class such as `torch.nn.modules.activation.Tanh`."""
    name = str(path).rpartition(".")[2]
    if name not in ACTIVATIONS:
        known = ", ".join(ACTIVATIONS)
        raise checkpoint.error(f"the activation '{path!s:.80}' is not supported ({known} are)")
    return name


def normalized(vectors: Floats) -> Floats:
    norms = np.sqrt(np.square(vectors).sum(-1, keepdims=True))
    return np.asarray(vectors / np.maximum(norms, MIN_NORM))


@dataclass(frozen=True)
class Dense:
    """Its weights are read when it is first called."""

    weight: Tensor
    bias: Tensor | None = None
    activation: str = "Identity"

    def __call__(self, x: Floats) -> Floats:
        matrix, bias = self._arrays
        return ACTIVATIONS[self.activation]((matrix * x).sum(1) + bias)

    @cached_property
    def _arrays(self) -> tuple[Floats, Floats]:
        bias = self.bias.to_array() if self.bias else np.zeros(self.weight.rows, np.float32)
        return self.weight.to_array().reshape(self.weight.rows, -1), bias


@dataclass(frozen=True)
class Head:
    hidden_size: int
    modes: tuple[Mode, ...]
    layers: tuple[Dense, ...] = ()
    # The head leaves normalising to its caller, who may first cut the vector.
    normalizes: bool = False

    @property
    def width(self) -> int:
        return self.layers[-1].weight.rows if self.layers else len(self.modes) * self.hidden_size

    @property
    def rows(self) -> slice:
        """These are the tokens whose states it needs. The last layer skips the others."""
        if self.modes == ("cls",):
            return FIRST_ROW
        return LAST_ROW if self.modes == ("lasttoken",) else ALL_ROWS

    def __call__(self, states: Floats) -> Floats:
        x = np.concatenate([POOLERS[mode](states) for mode in self.modes])
        for layer in self.layers:
            x = layer(x)
        return x


class _PoolingConfig(BaseModel):
    model_config = ConfigDict(extra="allow")

    pooling_mode: Mode | tuple[Mode, ...] = ()
    include_prompt: bool = True

    @property
    def modes(self) -> tuple[Mode, ...]:
        if isinstance(self.pooling_mode, str):
            return (self.pooling_mode,)
        flagged = tuple(mode for flag, mode in MODE_FLAGS.items() if getattr(self, flag, False))
        return self.pooling_mode or flagged or ("mean",)


class _DenseConfig(BaseModel):
    out_features: PositiveInt
    bias: bool = True
    activation_function: str = "Tanh"
    use_residual: Literal[False] = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


def gguf_mode(checkpoint: Checkpoint) -> Mode | None:
    pooling_type = checkpoint.config.get("pooling_type")
    return GGUF_MODES.get(pooling_type) if isinstance(pooling_type, int) else None


def stated_head(checkpoint: Checkpoint, files: SentenceFiles, hidden_size: int) -> Head | None:
    """Returns the head of an embedding model, or None if its files do not state one."""
    if mode := gguf_mode(checkpoint):
        return Head(hidden_size, (mode,), normalizes=True)
    if not files.modules:
        return None
    pooling, *rest = files.modules
    if pooling.kind != "Pooling":
        raise checkpoint.error(f"modules.json has {pooling.kind} where Pooling is expected")
    config = pooling.config(_PoolingConfig)
    if not config.include_prompt and any(files.settings.prompts.values()):
        raise checkpoint.error("pooling that leaves out the prompt is not supported")

    head = Head(hidden_size, config.modes)
    for module in rest:
        layers = head.layers
        if module.kind == "Dense" and not head.normalizes:
            layers += (_dense(checkpoint, module, head.width),)
        elif module.kind != "Normalize":
            raise checkpoint.error(
                f"modules.json has {module.kind}; only Pooling, Dense and Normalize are supported, "
                "in that order"
            )
        head = Head(hidden_size, head.modes, layers, normalizes=module.kind == "Normalize")
    return head


def _dense(checkpoint: Checkpoint, module: Module, in_features: int) -> Dense:
    config = module.config(_DenseConfig)
    own = replace(checkpoint, path=module.folder, tensors=module.tensors(), unsupported={})
    weight = own.tensor("linear.weight", config.out_features, in_features)
    bias = own.tensor("linear.bias", config.out_features) if config.bias else None
    return Dense(weight, bias, activation_named(own, config.activation_function))
