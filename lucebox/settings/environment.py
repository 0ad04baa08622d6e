"""What the environment says."""

import os
from functools import cache
from pathlib import Path
from typing import Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError
from pydantic_settings import BaseSettings, SettingsConfigDict

from lucebox.console import warn
from lucebox.errors import LuceboxError, first_problem
from lucebox.settings.values import UserPath

# Other names for a setting. Its own LUCEBOX_ name wins.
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


def variable_for(setting: str) -> tuple[str, str] | None:
    """The name and value of the variable that sets it."""
    alias = ALIASES.get(setting, "")
    names = f"LUCEBOX_{setting.upper()}", alias, alias.replace("PFLASH_COMPRESS", "DFLASH_COMPRESS")
    found = next(((name, os.environ[name]) for name in names if os.getenv(name)), None)
    if found and found[0] not in names[:2]:
        _warn_once(f"{found[0]} is an old name: use {alias}")
    return found


def cuda_visible_devices() -> list[str] | None:
    """The entries of CUDA_VISIBLE_DEVICES. An empty one hides every GPU, unlike an unset one."""
    value = os.getenv("CUDA_VISIBLE_DEVICES")
    return None if value is None else [entry.strip() for entry in value.split(",")]


class StatedFacts(BaseModel):
    """LUCEBOX_HOST_ variables: facts that a launcher found for a container, or a user stated."""

    model_config = ConfigDict(alias_generator=str.upper, allow_inf_nan=False)

    @classmethod
    def read(cls, **probed: str) -> Self:
        """The variables beat what was `probed`."""
        prefix = "LUCEBOX_HOST_"
        stated = {
            name.removeprefix(prefix): value
            for name, value in os.environ.items()
            if name.startswith(prefix) and value
        }
        try:
            return cls(**probed | stated)
        except ValidationError as error:
            field, complaint = first_problem(error)
            raise LuceboxError(f"{prefix}{field}: {complaint}") from None


class Process(BaseSettings):
    """How this process was started. These are no flags, and never in config.toml."""

    model_config = SettingsConfigDict(env_prefix="LUCEBOX_", env_ignore_empty=True, frozen=True)

    home: UserPath = Path("~/.lucebox")
    data_home: UserPath = Field(Path("~/.local/share"), validation_alias="XDG_DATA_HOME")
    notify_socket: str | None = Field(None, validation_alias="NOTIFY_SOCKET")
    engine_library: Path | None = None  # such as a build with sanitizers
    cuda_library: Path | None = None  # in place of the one that is built on demand
    cuda_home: Path = Field(Path("/usr/local/cuda"), validation_alias="CUDA_HOME")
    launcher: Path | None = None  # lucebox.sh, if that was what the user ran
    in_image: bool = False
    published_on: str | None = None  # the host's address that a container's port is mapped to
