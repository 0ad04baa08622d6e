"""Finds the checkpoints that the settings name, and downloads those that are not here yet."""

from lucebox import machine
from lucebox.checkpoint.locate import Location, locate
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.drafter_fallback import (
    is_drafter_disabled,
    is_drafter_required,
    warn_of_dropped_drafter,
)
from lucebox.loader.plan import default_model
from lucebox.settings import Settings

# These lie within the models folder.
DRAFT_FOLDER = "draft"
SCORER_FOLDER = "scorer"


def fetch_model(settings: Settings) -> Location:
    return locate(settings.model or default_model(machine.available_memory()), settings.models)


def fetch_draft(settings: Settings) -> Location | None:
    """Returns None if the settings name no draft model."""
    if is_drafter_disabled(settings) or not settings.draft:
        return None
    return locate(settings.draft, settings.models / DRAFT_FOLDER)


def prefetch_draft(settings: Settings) -> Location | None:
    """Fetches the draft model ahead of a start, and only warns if an optional one is missing."""
    try:
        return fetch_draft(settings)
    except CheckpointError as error:
        if is_drafter_required(settings):
            raise
        warn_of_dropped_drafter(settings, str(error))
        return None


def fetch_scorer(settings: Settings) -> Location:
    if not settings.prefill_drafter:
        raise LuceboxError(
            "--prefill-compression needs a --prefill-drafter: a small model to score prompts with"
        )
    return locate(settings.prefill_drafter, settings.models / SCORER_FOLDER)
