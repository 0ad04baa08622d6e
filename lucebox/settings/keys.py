"""The keys of config.toml as people spell them: in any case, and with dashes."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from lucebox.errors import LuceboxError
from lucebox.settings.schema import SECTIONS


def setting_named(text: str) -> str:
    """Returns the setting that `max_ctx`, `engine.max_ctx` or `--max-ctx` means."""
    section, _, name = normalized(text.lstrip("-")).rpartition(".")
    if name not in SECTIONS:
        close = get_close_matches(name, list(SECTIONS), n=1, cutoff=0.5)
        suggestion = f": did you mean '{close[0]}'?" if close else ""
        raise LuceboxError(f"there is no setting '{text}'{suggestion}")
    if section not in ("", SECTIONS[name]):
        raise LuceboxError(f"{name} belongs under [{SECTIONS[name]}]")
    return name


def normalized(key: str) -> str:
    return key.strip().lower().replace("-", "_")


def spelling(table: Mapping[str, Any], name: str) -> str:
    """Returns the key as the table spells it."""
    return next((key for key in table if normalized(key) == name), name)
