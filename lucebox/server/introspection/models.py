"""/v1/models lists the models, in the forms that the two vendors' SDKs and Codex read."""

import time
from datetime import UTC, datetime
from typing import Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.chat.engine import ChatEngine
from lucebox.chat.envelope import EFFORTS
from lucebox.inventory.description import Ability
from lucebox.server.fleet.holder import Status
from lucebox.server.fleet.listing import Listing, Residence
from lucebox.server.introspection.health import LoadProgress, load_progress
from lucebox.settings import Effort

START_TIME = int(time.time())  # This stands for the models' creation time.
# Codex is told to cut a tool's output to this, or to a quarter of a small context.
MAX_TOOL_OUTPUT_TOKENS = 10000

# Codex makes this its system prompt.
CODEX_INSTRUCTIONS = (
    "You are a coding agent working in the user's terminal. Use the tools to inspect and change "
    "the project, check your work by running it, and go on until the task is done. Be concise."
)


class Loaded(TypedDict):
    device: str
    memory_bytes: NonNegativeInt
    gpu_bytes: NonNegativeInt
    requests: NonNegativeInt
    expires_at: NonNegativeInt | None


class ModelEntry(TypedDict):
    """An entry has OpenAI's keys and Anthropic's, so that both SDKs can read it."""

    id: str
    object: Literal["model"]
    created: NonNegativeInt
    owned_by: str
    context_length: NonNegativeInt
    max_model_len: NonNegativeInt
    abilities: list[Ability]
    default: bool
    status: Status
    progress: LoadProgress | None
    loaded: Loaded | None
    type: Literal["model"]
    display_name: str
    created_at: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]
    has_more: bool
    first_id: str | None
    last_id: str | None


class ReasoningLevel(TypedDict):
    effort: str
    description: str


class TruncationPolicy(TypedDict):
    mode: str
    limit: NonNegativeInt


class CodexModel(TypedDict):
    """Codex drops the whole catalogue if one of these keys is missing."""

    slug: str
    display_name: str
    description: str
    supported_reasoning_levels: list[ReasoningLevel]
    shell_type: str
    visibility: str
    supported_in_api: bool
    priority: NonNegativeInt
    base_instructions: str
    supports_reasoning_summaries: bool
    support_verbosity: bool
    truncation_policy: TruncationPolicy
    supports_parallel_tool_calls: bool
    experimental_supported_tools: list[str]
    context_window: NonNegativeInt
    input_modalities: list[Literal["text", "image"]]  # Without "image", Codex sends none.
    abilities: list[Ability]


class CodexCatalogue(TypedDict):
    models: list[CodexModel]


def model_entry(listing: Listing) -> ModelEntry:
    description = listing.description
    return {
        "id": listing.name,
        "object": "model",
        "created": START_TIME,
        "owned_by": "lucebox",
        "context_length": description.context,
        "max_model_len": description.context,
        "abilities": list(description.abilities),
        "default": listing.is_default,
        "status": listing.status,
        "progress": load_progress(listing.progress) if listing.progress else None,
        "loaded": _loaded(listing.residence) if listing.residence else None,
        "type": "model",
        "display_name": listing.name,
        "created_at": datetime.fromtimestamp(START_TIME, UTC).isoformat(),
    }


def _loaded(residence: Residence) -> Loaded:
    return {
        "device": residence.device,
        "memory_bytes": residence.memory_bytes,
        "gpu_bytes": residence.gpu_bytes,
        "requests": residence.requests,
        "expires_at": round(residence.expires_at) if residence.expires_at else None,
    }


def model_list(listings: list[Listing]) -> ModelList:
    return {
        "object": "list",
        "data": list(map(model_entry, listings)),
        "has_more": False,
        "first_id": listings[0].name if listings else None,
        "last_id": listings[-1].name if listings else None,
    }


def codex_catalogue(listings: list[Listing]) -> CodexCatalogue:
    """Codex is offered only the models that it can chat with, and starts with the first."""
    chat_models = [listing for listing in listings if listing.kind == Ability.COMPLETION]
    return {"models": [_codex_model(listing, rank) for rank, listing in enumerate(chat_models)]}


def _codex_model(listing: Listing, priority: int) -> CodexModel:
    context = listing.description.context
    abilities = listing.description.abilities
    can_think = Ability.THINKING in abilities
    engine = listing.model if isinstance(listing.model, ChatEngine) else None
    return {
        "slug": listing.name,
        "display_name": listing.name,
        "description": "Served by lucebox",
        "supported_reasoning_levels": _reasoning_levels(engine) if can_think else [],
        "shell_type": "shell_command",
        "visibility": "list",
        "supported_in_api": True,
        "priority": priority,
        "base_instructions": CODEX_INSTRUCTIONS,
        "supports_reasoning_summaries": can_think,
        "support_verbosity": False,
        "truncation_policy": {"mode": "tokens", "limit": min(MAX_TOOL_OUTPUT_TOKENS, context // 4)},
        "supports_parallel_tool_calls": not engine or engine.prompt_builder.call_format.parallel,
        "experimental_supported_tools": [],
        "context_window": context,
        "input_modalities": ["text", "image"] if Ability.VISION in abilities else ["text"],
        "abilities": list(abilities),
    }


def _reasoning_levels(engine: ChatEngine | None) -> list[ReasoningLevel]:
    """The budgets depend on the context, so they are known only once the model is loaded."""

    def describe(effort: Effort) -> str:
        if engine:
            return f"Thinks for up to {engine.envelope.tiers[effort]} tokens"
        return f"Thinks with {effort} effort"

    return [
        {"effort": effort.replace("-", ""), "description": describe(effort)}
        for effort in EFFORTS
        if effort != "max"  # Some releases of Codex cannot parse this effort.
    ]
