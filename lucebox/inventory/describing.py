"""Describes a model that is loaded, or one on the disk from its headers."""

import hashlib
from collections.abc import Sequence

from lucebox.chat.engine import ChatEngine
from lucebox.checkpoint import Checkpoint
from lucebox.checkpoint.locate import locate
from lucebox.engine import Tensor
from lucebox.inventory.description import Ability, Description
from lucebox.loader.judge import plain_graph
from lucebox.loader.plan import AGENT_CONTEXT
from lucebox.loader.weight_types import weight_types_of
from lucebox.models.pooling import is_pooling_model, open_pooling_graph
from lucebox.retrieval.engine import PoolingEngine
from lucebox.settings import Settings


def abilities_of(served: ChatEngine | PoolingEngine) -> list[Ability]:
    if isinstance(served, PoolingEngine):
        return [Ability.RERANK if served.model.pooling_graph.is_reranker else Ability.EMBEDDING]
    prompt_builder = served.prompt_builder
    has = {
        Ability.COMPLETION: True,
        Ability.TOOLS: prompt_builder.has_template and prompt_builder.tool_calls_readable,
        Ability.THINKING: prompt_builder.markers is not None,
        Ability.VISION: served.model.vision is not None,
        Ability.INFILL: served.model.tokenizer.fim_markers is not None,
    }
    return [ability for ability in has if has[ability]]


def describe_loaded(served: ChatEngine | PoolingEngine) -> Description:
    model = served.model
    return _description(abilities_of(served), model.context, model.checkpoint, model.plan.tensors)


def describe_stored(settings: Settings) -> Description:
    location = locate(settings.model or "", settings.models)
    if is_pooling_model(*location):
        pooling = open_pooling_graph(*location)
        kind = Ability.RERANK if pooling.is_reranker else Ability.EMBEDDING
        tensors = list(pooling.graph.tensors.values())
        return _description([kind], pooling.default_context, pooling.checkpoint, tensors)
    model_graph = plain_graph(location, settings)
    context = settings.max_ctx or min(model_graph.config.max_position_embeddings, AGENT_CONTEXT)
    tensors = list(model_graph.graph.tensors.values())
    return _description([Ability.COMPLETION], context, model_graph.checkpoint, tensors)


def _description(
    abilities: Sequence[Ability], context: int, checkpoint: Checkpoint, tensors: list[Tensor]
) -> Description:
    stats = [file.stat() for file in checkpoint.files]
    return Description(
        abilities=tuple(abilities),
        context=context,
        architecture=checkpoint.architecture,
        format=checkpoint.format,
        weight_type=weight_types_of(tensors)[0],
        parameters=sum(tensor.rows * tensor.columns for tensor in tensors),
        size=sum(stat.st_size for stat in stats),
        modified=max(stat.st_mtime for stat in stats),
        digest=hashlib.sha256(repr([(s.st_size, s.st_mtime) for s in stats]).encode()).hexdigest(),
    )
