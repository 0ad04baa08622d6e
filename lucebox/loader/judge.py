"""Judges checkpoints by their headers, with the readers and the graph builder of a real load.

On the hub that takes a few ranged reads, so a refusal comes before the download.
"""

from collections.abc import Callable

from lucebox.checkpoint.base import WeightTypeError
from lucebox.checkpoint.locate import Location, alternatives
from lucebox.checkpoint.meta import MetaCheckpoint
from lucebox.checkpoint.quant_config import refuse_unsupported_quantization
from lucebox.checkpoint.retry import HubError
from lucebox.checkpoint.shards import CONFIG_FILE
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.loader.devices import most_memory, require_room
from lucebox.loader.graphs import graph_at, scorer_graph_for
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import ContextTooBigError, TooBigError
from lucebox.loader.pooling_plan import plan_pooling
from lucebox.loader.tower_choice import with_tower
from lucebox.models import ModelGraph, family_of
from lucebox.models.pooling import is_pooling_model, open_pooling_graph
from lucebox.progress import task
from lucebox.settings import Settings

# A fault that is not in a file's types or size is mostly in all of a repository's files.
MAX_OTHER_FAULTS = 2


def plain_graph(location: Location, settings: Settings) -> ModelGraph:
    """Returns the graph with no drafter, or raises the error that a load would."""
    if location.is_remote and location.storage.is_folder(location.path):
        # The config alone may spare a request for each of a hundred shards.
        by_config = MetaCheckpoint.read(location.path / CONFIG_FILE, location.storage)
        family_of(by_config)
        refuse_unsupported_quantization(by_config)
    model_graph = graph_at(location, settings.model_copy(update={"draft": "none"}))
    model_graph.checkpoint.load_tokenizer()
    return model_graph


def judge_model(location: Location, settings: Settings, *, must_fit: bool = False) -> None:
    def judge(candidate: Location) -> None:
        if is_pooling_model(*candidate):
            _judge_pooling(candidate, settings, must_fit)
            return
        model_graph = plain_graph(candidate, settings)
        if must_fit:
            require_room(model_graph, settings)

    _judge(location, judge, max_bytes=most_memory(settings) if must_fit else None)


def judge_draft(location: Location, model: Location, settings: Settings) -> None:
    """The model must have been judged, since any fault is put down to the draft model."""

    def judge(candidate: Location) -> None:
        draft = settings.draft if candidate == location else str(candidate.path)
        graph_at(model, settings.model_copy(update={"draft": draft}))

    _judge(location, judge, for_draft=True)


def judge_scorer(location: Location, settings: Settings) -> None:
    def judge(candidate: Location) -> None:
        scorer = settings.prefill_drafter if candidate == location else str(candidate.path)
        scorer_graph = scorer_graph_for(settings.model_copy(update={"prefill_drafter": scorer}))
        if scorer_graph:
            scorer_graph.checkpoint.load_tokenizer()

    _judge(location, judge)


def judge_tower(towers: list[Location], model: Location, settings: Settings) -> Location | None:
    """Returns the first of the towers that suits the model, or None if none of them is one."""
    with task("judging", "Reading the headers of the vision tower", quiet=True):
        tower = with_tower(plain_graph(model, settings), towers, settings).tower
    return next(each for each in towers if each.path == tower.checkpoint.path) if tower else None


def _judge_pooling(location: Location, settings: Settings, must_fit: bool) -> None:
    pooling_graph = open_pooling_graph(*location)
    pooling_graph.checkpoint.load_tokenizer()
    if must_fit and (memory := most_memory(settings)):
        plan_pooling(pooling_graph, settings, CPU, memory)


def _judge(
    location: Location,
    judge: Callable[[Location], None],
    *,
    for_draft: bool = False,
    max_bytes: int | None = None,
) -> None:
    """Adds to a remote checkpoint's refusal another of its repository that `judge` accepts."""
    if not location.is_remote:
        judge(location)
        return
    with task("judging", f"Reading the headers of {location.name}", quiet=True):
        try:
            judge(location)
        except (HubError, ContextTooBigError):
            raise
        except (CheckpointError, TooBigError) as error:
            if label := _working_alternative(location, judge, for_draft, max_bytes):
                raise type(error)(f"{error}. {label} would work") from None
            raise


def _working_alternative(
    refused: Location, judge: Callable[[Location], None], for_draft: bool, max_bytes: int | None
) -> str | None:
    """Tries the nearest in size first, since the user chose a size that suits the machine."""
    others = alternatives(refused, for_draft=for_draft)
    sizes = {label: other.size() for label, other in others.items()}
    refused_size = refused.size()
    n_faults = 0
    for label in sorted(sizes, key=lambda label: abs(sizes[label] - refused_size)):
        other = others[label]
        # Safetensors can be quantised at load, so their size tells too little.
        if max_bytes and sizes[label] > max_bytes and other.path.suffix == ".gguf":
            continue
        try:
            judge(other)
        except (WeightTypeError, TooBigError):
            continue
        except LuceboxError as error:
            n_faults += 1
            if isinstance(error, HubError) or n_faults > MAX_OTHER_FAULTS:
                return None
        else:
            return label
    return None
