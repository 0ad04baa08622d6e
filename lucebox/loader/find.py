"""Finds the checkpoints that the settings name, on the disk or on the hub. It downloads nothing."""

from lucebox import machine
from lucebox.checkpoint.locate import Location, locate
from lucebox.checkpoint.locate_tower import Origin, lacking_files, locate_tower, towers_of
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.drafter_fallback import is_drafter_disabled
from lucebox.settings import Settings

# These lie within the models folder.
DRAFT_FOLDER = "draft"
SCORER_FOLDER = "scorer"

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
SMALL_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
DEFAULT_MODEL_BYTES = 4_000_000_000  # 4-bit weights and a useful context, with room to spare


def default_model(memory: int) -> str:
    return DEFAULT_MODEL if memory >= DEFAULT_MODEL_BYTES else SMALL_MODEL


def model_for(settings: Settings) -> str:
    return settings.model or default_model(machine.available_memory())


def find_model(settings: Settings) -> Location:
    return locate(model_for(settings), settings.models)


def find_draft(settings: Settings) -> Location | None:
    """Returns None if the settings name no draft model."""
    if is_drafter_disabled(settings) or not settings.draft:
        return None
    return locate(settings.draft, settings.models / DRAFT_FOLDER, for_draft=True)


def find_origin(settings: Settings, model: Location) -> Origin | None:
    return Origin.of(model_for(settings), model, settings.models)


def find_towers(settings: Settings, model: Location) -> list[Location]:
    """Returns where the tower may lie, best first. A model on the disk has its own there too."""
    if settings.named_tower:
        return locate_tower(settings.named_tower, model, settings.models)
    origin = find_origin(settings, model)
    if lacking := lacking_files(model, origin):
        advice = ": run `lucebox download-models` with this model" if origin else ""
        raise CheckpointError(f"its file {lacking[0]} is not on the disk{advice}")
    return towers_of(model, origin)


def find_scorer(settings: Settings) -> Location:
    if not settings.prefill_drafter:
        raise LuceboxError(
            "--prefill-compression needs a --prefill-drafter: a small model to score prompts with"
        )
    return locate(settings.prefill_drafter, settings.models / SCORER_FOLDER)
