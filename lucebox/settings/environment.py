"""Reads the environment: the variables of settings, facts of the host, and the process's own."""

import os
from functools import cache
from pathlib import Path
from typing import NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from lucebox.console import warn
from lucebox.errors import LuceboxError, first_problem
from lucebox.settings.values import UserPath

# These variables also set a setting, unless its own LUCEBOX_ variable does.
ALIASES = {
    "model": "DFLASH_TARGET",
    "max_ctx": "DFLASH_MAX_CTX",
    "draft": "DFLASH_DRAFT",
    "ddtree_budget": "DFLASH_BUDGET",
    "cache_type_k": "DFLASH_CACHE_TYPE_K",
    "cache_type_v": "DFLASH_CACHE_TYPE_V",
    "fa_window": "DFLASH_FA_WINDOW",
    "think_max_tokens": "DFLASH_THINK_MAX",
    "model_cards_dir": "DFLASH_MODEL_CARDS_DIR",
    "prefill_compression": "DFLASH_PREFILL_MODE",
    "prefill_drafter": "DFLASH_PREFILL_DRAFTER",
    "prefill_threshold": "DFLASH_PREFILL_THRESHOLD",
    "prefill_keep_ratio": "DFLASH_PREFILL_KEEP",
    "prefill_exit_layers": "PFLASH_DRAFTER_EARLY_EXIT_N",
    "prefill_score_layers": "PFLASH_DRAFTER_SCORE_LAYERS",
    "prefill_anchor_radius": "PFLASH_COMPRESS_ANCHOR_RADIUS",
    "prefill_anchor_hits": "PFLASH_COMPRESS_MAX_ANCHOR_HITS",
    "prefill_cascade": "PFLASH_COMPRESS_ANCHOR_TRANSITIVE",
    "prefill_router": "PFLASH_ROUTER_ENABLE",
    "prefill_guard_tokens": "PFLASH_GUARD_MIN_TOKENS",
    "prefill_hot_messages": "PFLASH_FREEZE_HOT_WINDOW",
}


_warn_once = cache(warn)


class Variable(NamedTuple):
    name: str
    value: str


def variable_for(setting: str) -> Variable | None:
    """Returns the variable that gives this setting a value. An empty variable counts as unset."""
    alias = ALIASES.get(setting, "")
    for name in (f"LUCEBOX_{setting.upper()}", alias):
        if value := os.getenv(name):
            return Variable(name, value)
    old_alias = alias.replace("PFLASH_COMPRESS", "DFLASH_COMPRESS")
    if value := os.getenv(old_alias):
        _warn_once(f"{old_alias} is an old name: use {alias}")
        return Variable(old_alias, value)
    return None


def cuda_visible_devices() -> list[str] | None:
    """Returns the entries of CUDA_VISIBLE_DEVICES, which hides every GPU if it is set but empty."""
    value = os.getenv("CUDA_VISIBLE_DEVICES")
    return None if value is None else [entry.strip() for entry in value.split(",")]


class StatedFacts(BaseModel):
    """The LUCEBOX_HOST_ variables hold facts that a user or a container's launcher has stated."""

    model_config = ConfigDict(alias_generator=str.upper, allow_inf_nan=False)

    @classmethod
    def read(cls, **probed: str) -> Self:
        """Reads the variables, which override the `probed` values."""
        prefix = "LUCEBOX_HOST_"
        stated = {
            name.removeprefix(prefix): value
            for name, value in os.environ.items()
            if name.startswith(prefix) and value
        }
        try:
            return cls(**probed | stated)
        except ValidationError as error:
            problem = first_problem(error)
            raise LuceboxError(f"{prefix}{problem.field}: {problem.message}") from None


class Environment(BaseSettings):
    """These variables say how the process was started. They have no flag and no key."""

    model_config = SettingsConfigDict(env_prefix="LUCEBOX_", env_ignore_empty=True, frozen=True)

    home: UserPath = Path("~/.lucebox")
    data_home: UserPath = Field(Path("~/.local/share"), validation_alias="XDG_DATA_HOME")
    notify_socket: str | None = Field(None, validation_alias="NOTIFY_SOCKET")
    engine_library: Path | None = None  # such as a build with sanitizers
    cuda_library: Path | None = None  # used in place of the one that is built on demand
    cuda_home: Path = Field(Path("/usr/local/cuda"), validation_alias="CUDA_HOME")
    qwen_system_settings: Path = Field(
        Path("/etc/qwen-code/settings.json"), validation_alias="QWEN_CODE_SYSTEM_SETTINGS_PATH"
    )
    ollama_models: UserPath = Field(Path("~/.ollama/models"), validation_alias="OLLAMA_MODELS")
    launcher: Path | None = None  # lucebox.sh, if that was what the user ran
    in_image: bool = False  # set by the Dockerfile
    published_on: str | None = None  # the host's address that a container's port is mapped to


def read_environment() -> Environment:
    """Returns what the environment holds now. Call it where a value is used, never at import."""
    try:
        return Environment()
    except ValidationError as error:
        problem = first_problem(error)
        field = problem.field
        variable = field if field.isupper() else f"LUCEBOX_{field.upper()}"
        raise LuceboxError(f"{variable}: {problem.message}") from None
