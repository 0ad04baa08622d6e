"""A draft model only adds speed, so one that fails is dropped, unless a flag asked for it."""

from lucebox.console import warn
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.plan import MemoryPlan
from lucebox.models import ModelGraph
from lucebox.models.drafters import SmallModel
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


def require_drafter_beside_head(
    model_graph: ModelGraph, settings: Settings, plan: MemoryPlan
) -> None:
    requested = settings.draft_device or "auto"
    draft_model = model_graph.draft_model
    head = plan.parts[-1].device
    if not draft_model or isinstance(draft_model, SmallModel):
        return
    if requested.startswith("auto") or requested == head:
        return
    problem = (
        f"a {draft_model.kind} drafter reads the model's hidden states, "
        f"so it must be on {head} too: leave out --draft-device"
    )
    if settings.source("draft_device") == "flag":
        raise LuceboxError(problem)
    # A setting in config.toml may be out of date. This error costs only the drafter.
    raise CheckpointError(problem)
