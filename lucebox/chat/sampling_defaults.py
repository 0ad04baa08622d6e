"""Decides how to sample where a request does not say: by the card, the checkpoint, or greedily."""

from collections.abc import Collection
from typing import Any, NamedTuple

from pydantic import ValidationError

from lucebox.chat.cards import CardSampling, Sidecar
from lucebox.checkpoint import Checkpoint
from lucebox.console import warn
from lucebox.engine import Sampling
from lucebox.errors import first_problem

FALLBACK = "fallback"
GGUF_NAMES = {"temp": "temperature", "penalty_repeat": "repetition_penalty"}
FLOAT32_DIGITS = 6  # GGUF stores 0.95 as 0.949999988, and any number of this many digits survives.
TRUNCATIONS = {"top_k", "top_p", "min_p"}
NVFP4_REPETITION_PENALTY = 1.05  # Models of this weight type loop without one.


class SamplingDefaults(NamedTuple):
    sampling: Sampling
    sources: dict[str, str]  # By parameter, this is "card", "checkpoint", "nvfp4" or FALLBACK.


def resolve_sampling(
    sidecar: Sidecar | None, checkpoint: Checkpoint, weight_types: Collection[str]
) -> SamplingDefaults:
    in_checkpoint = _checkpoint_values(checkpoint)
    in_card = sidecar.card.sampling.model_dump(exclude_none=True) if sidecar else {}
    values = in_checkpoint | in_card
    sources = dict.fromkeys(CardSampling.model_fields, FALLBACK)
    sources |= dict.fromkeys(in_checkpoint, "checkpoint") | dict.fromkeys(in_card, "card")

    # A bundled card cannot know the weights' type, but the user's own card can.
    has_users_penalty = sidecar and sidecar.is_users_own and "repetition_penalty" in in_card
    has_penalty = values.get("repetition_penalty", 1) >= NVFP4_REPETITION_PENALTY
    if "nvfp4" in weight_types and not has_penalty and not has_users_penalty:
        values["repetition_penalty"] = NVFP4_REPETITION_PENALTY
        sources["repetition_penalty"] = "nvfp4"
    return SamplingDefaults(Sampling(**values), sources)


def _checkpoint_values(checkpoint: Checkpoint) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for key, value in checkpoint.generation_config.items():
        name = GGUF_NAMES.get(key, key)
        if name not in CardSampling.model_fields or value is None:
            continue
        if isinstance(value, float) and checkpoint.format == "gguf":
            value = float(f"{value:.{FLOAT32_DIGITS}g}")
        if name == "top_k" and value == -1:  # vLLM and llama.cpp write this for no limit.
            value = 0
        try:
            values[name] = getattr(CardSampling.model_validate({name: value}), name)
        except ValidationError as error:
            _warn_of(checkpoint, key, first_problem(error)[1])

    do_sample = checkpoint.generation_config.get("do_sample")
    if not isinstance(do_sample, bool | None):
        _warn_of(checkpoint, "do_sample", "it must be true or false")
    if do_sample is False:
        values["temperature"] = 0.0
    elif do_sample is True or TRUNCATIONS & values.keys():
        values.setdefault("temperature", 1.0)  # transformers leaves its own default out of a file.
    return values


def _warn_of(checkpoint: Checkpoint, key: str, complaint: str) -> None:
    prefix = "general.sampling." if checkpoint.format == "gguf" else "generation_config.json's "
    warn(f"{checkpoint.path}: {prefix}{key} is ignored: {complaint}")
