"""Downloads models, and lists those in the models folder."""

from pathlib import Path

from lucebox.checkpoint.locate import files_of, installed
from lucebox.host.catalogue import draft_model_for
from lucebox.loader.fetch import fetch_model, prefetch_draft
from lucebox.settings import Settings


def download(settings: Settings) -> list[Path]:
    """A model that is named on the command line comes with its known draft model, if it has one."""
    if settings.model and settings.source("model") == "flag" and not settings.draft:
        settings = settings.model_copy(update={"draft": draft_model_for(settings.model)})
    locations = fetch_model(settings), prefetch_draft(settings)
    return [location.path for location in locations if location]


def downloaded_sizes(folder: Path) -> dict[str, int]:
    """Returns the bytes of each model in the folder, by its name."""
    sizes = {}
    for name in installed(folder):
        sizes[name] = sum(file.stat().st_size for file in files_of(folder / name))
    return sizes
