"""Describes a model that is loaded, or one on the disk from its headers."""

import hashlib
import sys
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache
from weakref import WeakKeyDictionary

from lucebox.chat.cards import ModelCard, card_for
from lucebox.chat.engine import ChatEngine
from lucebox.chat.templates.format_detection import choose_call_format
from lucebox.chat.templates.loading import load_templates
from lucebox.chat.thinking import framing_of, markers_for
from lucebox.checkpoint import Checkpoint, Tokenizer
from lucebox.checkpoint.base import MTP_PREFIX
from lucebox.checkpoint.location import Location, files_of
from lucebox.engine import Tensor
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.inventory.description import Ability, Description
from lucebox.loader.find import find_towers
from lucebox.loader.graphs import graph_at
from lucebox.loader.hardware import CPU
from lucebox.loader.plan import AGENT_CONTEXT
from lucebox.loader.pooling_plan import plan_pooling
from lucebox.loader.precision import allowed_precisions, model_tensors
from lucebox.loader.tower_choice import with_tower
from lucebox.loader.weight_types import weight_types_of
from lucebox.models import ModelGraph
from lucebox.models.pooling import PoolingGraph, is_pooling_model, open_pooling_graph
from lucebox.models.vision import TOWERS
from lucebox.retrieval.engine import PoolingEngine
from lucebox.settings import Settings

# A description of a stored model depends on these, and on no other setting.
DESCRIBED_SETTINGS = (
    *("quant", "max_ctx", "cache_type_k", "cache_type_v", "draft_device", "mmproj"),
    *("image_max_tokens", "chat_template_file", "tool_format", "model_cards_dir"),
)
# Only some loads use an MTP head, and RoPE's tables are computed.
NOT_PARAMETERS = (MTP_PREFIX, "rope ")

_of_loaded: WeakKeyDictionary[ChatEngine | PoolingEngine, Description] = WeakKeyDictionary()


def abilities_of(served: ChatEngine | PoolingEngine) -> list[Ability]:
    if isinstance(served, PoolingEngine):
        return [_kind_of(served.model.pooling_graph)]
    prompt_builder = served.prompt_builder
    return _chat_abilities(
        served.model.tokenizer,
        has_tools=prompt_builder.has_template and prompt_builder.tool_calls_readable,
        thinks=prompt_builder.markers is not None,
        sees=served.model.vision is not None,
    )


def describe_loaded(served: ChatEngine | PoolingEngine) -> Description:
    """The model's files may have been removed."""
    if served not in _of_loaded:
        model = served.model
        if isinstance(served, PoolingEngine):
            width = _width_of(served.model.pooling_graph)
        else:
            width = served.model.config.hidden_size
        _of_loaded[served] = _description(
            abilities_of(served), model.context, width, model.checkpoint, model.plan.tensors
        )
    return _of_loaded[served]


def describe_stored(location: Location, settings: Settings) -> Description:
    """Assumes that memory is plentiful. A load may find room only for less."""
    if is_pooling_model(*location):
        pooling_graph = open_pooling_graph(*location)
        plan = plan_pooling(pooling_graph, settings, CPU, sys.maxsize)
        abilities = [_kind_of(pooling_graph)]
        width = _width_of(pooling_graph)
        checkpoint = pooling_graph.checkpoint
        return _description(abilities, plan.limits.context, width, checkpoint, plan.tensors)

    model_graph = graph_at(location, settings.model_copy(update={"draft": "none"}))
    checkpoint = model_graph.checkpoint
    load_tokenizer = cache(checkpoint.load_abridged_tokenizer or checkpoint.load_tokenizer)
    checkpoint = replace(checkpoint, load_tokenizer=load_tokenizer)
    model_graph = model_graph._replace(checkpoint=checkpoint)
    context = settings.max_ctx or min(model_graph.config.max_position_embeddings, AGENT_CONTEXT)
    quant = allowed_precisions(model_graph, settings, on_gpu=False)[0].quant
    abilities = _stored_abilities(model_graph, location, settings)
    width = model_graph.config.hidden_size
    return _description(abilities, context, width, checkpoint, model_tensors(model_graph, quant))


def _stored_abilities(
    model_graph: ModelGraph, location: Location, settings: Settings
) -> list[Ability]:
    """This makes the choices of a `PromptBuilder`, without its trials of the template."""
    tokenizer = model_graph.checkpoint.load_tokenizer()
    sidecar = card_for(model_graph.checkpoint, settings.model_cards_dir)
    card = sidecar.card if sidecar else ModelCard()
    templates = load_templates(tokenizer, settings.chat_template_file)
    markers = markers_for(templates.plain.source, card.thinking_marker)
    choice = choose_call_format(
        templates.with_tools, tokenizer.added_tokens, framing_of(markers), settings.tool_format
    )
    return _chat_abilities(
        tokenizer,
        has_tools=not templates.chat_error and choice.is_readable,
        thinks=markers is not None,
        sees=_has_tower(model_graph, location, settings),
    )


def _has_tower(model_graph: ModelGraph, location: Location, settings: Settings) -> bool:
    architecture = model_graph.checkpoint.architecture
    may_see = any(architecture in tower.text_architectures for tower in TOWERS)
    if settings.is_vision_off or not (may_see or settings.named_tower):
        return False
    try:
        return with_tower(model_graph, find_towers(settings, location), settings).tower is not None
    except LuceboxError:
        if settings.named_tower:
            raise
        return False


def _chat_abilities(
    tokenizer: Tokenizer, *, has_tools: bool, thinks: bool, sees: bool
) -> list[Ability]:
    has = {
        Ability.COMPLETION: True,
        Ability.TOOLS: has_tools,
        Ability.THINKING: thinks,
        Ability.VISION: sees,
        Ability.INFILL: tokenizer.fim_markers is not None,
    }
    return [ability for ability in has if has[ability]]


def _kind_of(pooling_graph: PoolingGraph) -> Ability:
    return Ability.RERANK if pooling_graph.is_reranker else Ability.EMBEDDING


def _width_of(pooling_graph: PoolingGraph) -> int:
    head = pooling_graph.head
    return head.hidden_size if pooling_graph.is_reranker else head.width


def _description(
    abilities: Sequence[Ability],
    context: int,
    width: int,
    checkpoint: Checkpoint,
    tensors: Iterable[Tensor],
) -> Description:
    own = [tensor for tensor in tensors if not tensor.name.startswith(NOT_PARAMETERS)]
    stats = []
    with suppress(OSError, CheckpointError):
        stats = [file.stat() for file in files_of(checkpoint.path)]
    facts = (checkpoint.name, [(stat.st_size, stat.st_mtime_ns) for stat in stats])
    return Description(
        abilities=tuple(abilities),
        context=context,
        width=width,
        architecture=checkpoint.architecture,
        format=checkpoint.format,
        weight_type=weight_types_of(own)[0],
        parameters=sum(tensor.rows * tensor.columns for tensor in own),
        size=sum(stat.st_size for stat in stats) or sum(tensor.nbytes for tensor in own),
        modified=max((stat.st_mtime for stat in stats), default=0),
        digest=hashlib.sha256(repr(facts).encode()).hexdigest(),
    )
