"""A draft model only adds speed, so one that fails is dropped, unless a flag asked for it."""

from lucebox.console import warn
from lucebox.settings import Settings


def is_drafter_required(settings: Settings) -> bool:
    return settings.source("draft") == "flag"


def is_drafter_disabled(settings: Settings) -> bool:
    return settings.speculation == "off" or (settings.draft or "").lower() == "none"


def with_next_drafter(settings: Settings) -> Settings:
    """Falls back from a named draft model to the model's own MTP head, and from that to none."""
    return settings.model_copy(update={"draft": None if settings.draft else "none"})


def warn_of_dropped_drafter(settings: Settings, problem: str) -> None:
    drafter = f"the drafter {settings.draft}" if settings.draft else "the model's MTP head"
    warn(f"{drafter} is left out, which costs only speed: {problem}")
