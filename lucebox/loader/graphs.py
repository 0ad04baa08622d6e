"""Opens the checkpoints that the settings name, and builds their graphs. No weights are read."""

from dataclasses import replace
from functools import cache

from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.locate import Location
from lucebox.checkpoint.retry import waiting_at_most
from lucebox.errors import CheckpointError
from lucebox.loader.drafter_fallback import (
    is_drafter_disabled,
    is_drafter_required,
    warn_of_dropped_drafter,
    with_next_drafter,
)
from lucebox.loader.find import find_draft, find_model, find_scorer
from lucebox.models import ModelGraph, build_graph, open_checkpoint
from lucebox.models.drafters import SmallModel
from lucebox.models.scorer import ScorerGraph, build_scorer_graph
from lucebox.settings import Settings

DRAFT_TIMEOUT_SECONDS = 30  # for the hub's rate limit; the next start tries again
MAX_VOCABULARY_MISMATCH_PERCENT = 1


def graph_for(settings: Settings, location: Location | None = None) -> ModelGraph:
    """Returns the model's graph, with the first drafter that can be opened."""
    location = location or find_model(settings)
    try:
        return graph_at(location, settings)
    except CheckpointError as error:
        if is_drafter_required(settings) or is_drafter_disabled(settings):
            raise
        model_graph = graph_for(with_next_drafter(settings), location)
        # Only now that the model has opened without it is the drafter known to be at fault.
        warn_of_dropped_drafter(settings, str(error))
        return model_graph


def graph_at(location: Location, settings: Settings) -> ModelGraph:
    """Returns the graph with exactly the drafter that the settings ask for, or raises."""
    wants_mtp = settings.speculation == "auto" and not settings.draft
    checkpoint = open_checkpoint(*location, mtp=wants_mtp)
    # The drafter and the vision tower are both checked against the tokenizer.
    checkpoint = replace(checkpoint, load_tokenizer=cache(checkpoint.load_tokenizer))
    if settings.rope_attention_factor:
        config = {**checkpoint.config, "rope_attention_factor": settings.rope_attention_factor}
        checkpoint = replace(checkpoint, config=config)
    model_graph = build_graph(checkpoint, _open_draft(settings), settings.draft_swa)
    if isinstance(model_graph.draft_model, SmallModel):
        _check_vocabulary(checkpoint, model_graph.draft_model.checkpoint)
    return model_graph


def scorer_graph_for(settings: Settings) -> ScorerGraph | None:
    """Returns None if prefill compression is off."""
    if settings.prefill_compression == "off":
        return None
    return build_scorer_graph(
        open_checkpoint(*find_scorer(settings)),
        settings.prefill_exit_layers,
        settings.prefill_score_layers,
        settings.prefill_sparse_alpha,
    )


def _open_draft(settings: Settings) -> Checkpoint | None:
    if is_drafter_required(settings):
        location = find_draft(settings)
    else:
        with waiting_at_most(DRAFT_TIMEOUT_SECONDS):
            location = find_draft(settings)
    return open_checkpoint(*location) if location else None


def _check_vocabulary(target: Checkpoint, draft: Checkpoint) -> None:
    """Models of one family differ in their last few tokens, which costs only drafts of those."""
    target_tokenizer = target.load_tokenizer()
    draft_tokenizer = draft.load_tokenizer()
    count = min(target_tokenizer.size, draft_tokenizer.size)
    pairs = zip(
        target_tokenizer.token_strings(count), draft_tokenizer.token_strings(count), strict=True
    )
    mismatches = sum(1 for ours, theirs in pairs if ours != theirs)
    if mismatches > count * MAX_VOCABULARY_MISMATCH_PERCENT // 100:
        raise draft.error(f"a drafter must have the vocabulary of {target.name}")
