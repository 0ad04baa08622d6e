"""Downloads models, and lists those in the models folder."""

from pathlib import Path

from lucebox.checkpoint.locate import Location, installed, spelled_out
from lucebox.host.catalogue import draft_model_for
from lucebox.loader.fetch import fetch
from lucebox.settings import Settings


def download(settings: Settings) -> list[Path]:
    """A model that is named on the command line comes with its known draft model, if it has one."""
    if settings.model and settings.source("model") == "flag" and not settings.draft:
        draft = draft_model_for(spelled_out(settings.model, settings.models))
        settings = settings.model_copy(update={"draft": draft})
    return fetch(settings)


def downloaded_sizes(folder: Path) -> dict[str, int]:
    """Returns the bytes of each model in the folder, by its name."""
    return {name: Location(folder / name).size() for name in installed(folder)}
