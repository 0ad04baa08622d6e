"""Finds the checkpoints that the settings name, and makes a design of them."""

from contextlib import nullcontext
from dataclasses import replace

from lucebox import machine
from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.locate import Location, installed, locate
from lucebox.checkpoint.retry import waiting_at_most
from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.plan import default_model
from lucebox.models import ModelGraph, build_graph, open_checkpoint
from lucebox.models.drafters import SmallModel
from lucebox.models.scorer import ScorerGraph, build_scorer_graph
from lucebox.settings import Settings
from lucebox.settings.schema import SECTIONS

DRAFT_FOLDER, SCORER_FOLDER = "draft", "scorer"  # among the models
DRAFT_WAIT_SECONDS = 30  # for the hub's rate limit; the next start tries again


def fetch(settings: Settings) -> Location:
    return locate(settings.model or default_model(machine.available_memory()), settings.models)


def fetch_draft(settings: Settings) -> Location | None:
    """Ahead of a start. A drafter that the server can do without is only warned of."""
    try:
        return _locate_draft(settings)
    except CheckpointError as error:
        if needs_its_drafter(settings):
            raise
        warn_of_drafter(settings.draft, str(error))
        return None


def needs_its_drafter(settings: Settings) -> bool:
    """A drafter only adds speed, so it is left out if it fails, unless a flag asked for it."""
    return settings.source("draft") == "flag"


def warn_of_drafter(name: str | None, problem: str) -> None:
    drafter = f"the drafter {name}" if name else "the model's MTP head"
    warn(f"{drafter} is left out, which costs only speed: {problem}")


def graph_for(settings: Settings) -> ModelGraph:
    """A drafter that fails gives way to the model's own MTP head, and that to none."""
    location = fetch(settings)
    try:
        return _design(location, settings)
    except CheckpointError as error:
        if needs_its_drafter(settings) or _has_no_drafter(settings):
            raise
        model_graph = graph_for(
            settings.model_copy(update={"draft": None if settings.draft else "none"})
        )
        warn_of_drafter(settings.draft, str(error))  # the model opens, so it was to blame
        return model_graph


def _has_no_drafter(settings: Settings) -> bool:
    return settings.speculation == "off" or (settings.draft or "").lower() == "none"


def _locate_draft(settings: Settings) -> Location | None:
    if _has_no_drafter(settings) or not settings.draft:
        return None
    return locate(settings.draft, settings.models / DRAFT_FOLDER)


def _design(location: Location, settings: Settings) -> ModelGraph:
    wants_mtp = settings.speculation == "auto" and not settings.draft
    checkpoint = open_checkpoint(*location, mtp=wants_mtp)
    if factor := settings.rope_attention_factor:
        checkpoint = replace(
            checkpoint, config={**checkpoint.config, "rope_attention_factor": factor}
        )
    with nullcontext() if needs_its_drafter(settings) else waiting_at_most(DRAFT_WAIT_SECONDS):
        draft = _locate_draft(settings)
    model_graph = build_graph(
        checkpoint, open_checkpoint(*draft) if draft else None, settings.draft_swa
    )
    if isinstance(model_graph.draft_model, SmallModel):
        _check_vocabulary(checkpoint, model_graph.draft_model.checkpoint)
    if factor and model_graph.config.rope_parameters.rope_type != "yarn":
        warn("--rope-attention-factor has no effect on a model without YaRN")
    if settings.draft_swa and (
        not model_graph.draft_model or model_graph.draft_model.kind != "dflash"
    ):
        warn("--draft-swa has no effect without a DFlash drafter")
    return model_graph


def fetch_scorer(settings: Settings) -> Location:
    if not settings.prefill_drafter:
        raise LuceboxError(
            "--prefill-compression needs a --prefill-drafter: a small model to score prompts with"
        )
    return locate(settings.prefill_drafter, settings.models / SCORER_FOLDER)


def scorer_for(settings: Settings) -> ScorerGraph | None:
    _warn_of_idle_settings(settings)
    if settings.prefill_compression == "off":
        return None
    layers = settings.prefill_exit_layers, settings.prefill_score_layers
    checkpoint = open_checkpoint(*fetch_scorer(settings))
    return build_scorer_graph(checkpoint, *layers, settings.prefill_sparse_alpha)


def from_volume(settings: Settings) -> Settings:
    """A container serves what is in its volume, and never picks a download by itself."""
    if not settings.model:
        helpers = f"{DRAFT_FOLDER}/", f"{SCORER_FOLDER}/"
        found = [name for name in installed(settings.models) if not name.startswith(helpers)]
        if len(found) != 1:
            names = ", ".join(found) or "none"
            raise LuceboxError(
                f"name a model, or set LUCEBOX_MODEL: {settings.models} holds {names}"
            )
        settings = settings.model_copy(update={"model": found[0]})
    if not settings.draft and settings.speculation == "auto":
        for name in installed(settings.models / DRAFT_FOLDER):
            try:
                with_draft = settings.model_copy(update={"draft": name})
                _design(fetch(settings), with_draft)
                return with_draft
            except CheckpointError as error:
                warn(f"the drafter {name} is left out: {error}")
    return settings


def _warn_of_idle_settings(settings: Settings) -> None:
    """config.toml may hold them in readiness."""
    given = [n for n in SECTIONS if settings.source(n) in ("flag", "environment")]
    for name in (name for name in given if SECTIONS[name] == "compression"):
        needs_history = name in ("prefill_history_threshold", "prefill_hot_messages")
        reasons = {
            "without --prefill-compression": settings.prefill_compression == "off",
            "without --prefill-history": needs_history and not settings.prefill_history,
            "beside --prefill-curve": name == "prefill_keep_ratio" and settings.prefill_curve,
            "unless the mode is auto, without --prefill-history": name == "prefill_threshold"
            and (settings.prefill_compression == "always" or settings.prefill_history),
        }
        reason = next((reason for reason, holds in reasons.items() if holds), None)
        if reason and name != "prefill_compression":
            warn(f"--{name.replace('_', '-')} has no effect {reason}")


def _check_vocabulary(target: Checkpoint, draft: Checkpoint) -> None:
    """Models of one family differ in their last few tokens, which costs only those guesses."""
    tokenizers = target.load_tokenizer(), draft.load_tokenizer()
    count = min(tokenizer.size for tokenizer in tokenizers)
    ours, theirs = (tokenizer.spellings(count) for tokenizer in tokenizers)
    if sum(a != b for a, b in zip(ours, theirs, strict=True)) > count // 100:
        raise draft.error(f"a drafter must have the vocabulary of {target.name}")
