"""TODO(rename): these have moved to fetch.py, graphs.py and volume.py."""

from lucebox.loader.fetch import DRAFT_FOLDER, SCORER_FOLDER, fetch_scorer
from lucebox.loader.fetch import fetch_model as fetch
from lucebox.loader.fetch import prefetch_draft as fetch_draft
from lucebox.loader.graphs import graph_for, scorer_graph_for
from lucebox.loader.volume import from_volume
from lucebox.models.scorer import ScorerGraph
from lucebox.settings import Settings
from lucebox.settings.needs import facts_of_settings, warn_of_ignored

__all__ = [
    "DRAFT_FOLDER",
    "SCORER_FOLDER",
    "fetch",
    "fetch_draft",
    "fetch_scorer",
    "from_volume",
    "graph_for",
    "scorer_for",
]


def scorer_for(settings: Settings) -> ScorerGraph | None:
    warn_of_ignored(settings, facts_of_settings(settings))
    return scorer_graph_for(settings)
