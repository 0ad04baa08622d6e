"""A container serves what is in its models volume, and never chooses a download by itself."""

from lucebox.checkpoint.file_names import drafter_kind
from lucebox.checkpoint.locate import installed
from lucebox.checkpoint.stored import DRAFT_FOLDER, SCORER_FOLDER
from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.find import find_model
from lucebox.loader.graphs import graph_at
from lucebox.settings import Settings


def with_volume_draft(settings: Settings) -> Settings:
    """Fills in a draft model from the volume, if the settings name none."""
    if settings.draft or settings.speculation != "auto":
        return settings
    return settings.model_copy(update={"draft": _first_matching_draft(settings)})


def volume_model(settings: Settings) -> str:
    """Returns the model that the settings name, or else the only one in the volume."""
    if settings.model:
        return settings.model
    other_folders = (f"{DRAFT_FOLDER}/", f"{SCORER_FOLDER}/")
    names = [name for name in installed(settings.models) if not name.startswith(other_folders)]
    names = [name for name in names if not drafter_kind(name)]
    if len(names) != 1:
        found = ", ".join(names) or "none"
        raise LuceboxError(f"name a model, or set LUCEBOX_MODEL: {settings.models} holds {found}")
    return names[0]


def _first_matching_draft(settings: Settings) -> str | None:
    for name in installed(settings.models / DRAFT_FOLDER):
        try:
            graph_at(find_model(settings), settings.model_copy(update={"draft": name}))
        except CheckpointError as error:
            warn(f"the drafter {name} is left out: {error}")
        else:
            return name
    return None
