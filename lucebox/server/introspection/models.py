"""/v1/models lists the one model, in the forms that the two vendors' SDKs and Codex read."""

import time
from datetime import UTC, datetime
from typing import Literal

from pydantic import NonNegativeInt
from typing_extensions import TypedDict

from lucebox.chat.engine import ChatEngine
from lucebox.chat.envelope import Envelope
from lucebox.server.served import Ability, ServedModel, abilities_of

START_TIME = int(time.time())  # This stands for the model's creation time.
# Codex is told to cut a tool's output to this, or to a quarter of a small context.
MAX_TOOL_OUTPUT_TOKENS = 10000

# Codex makes this its system prompt.
CODEX_INSTRUCTIONS = (
    "You are a coding agent working in the user's terminal. Use the tools to inspect and change "
    "the project, check your work by running it, and go on until the task is done. Be concise."
)


class ModelEntry(TypedDict):
    """An entry has OpenAI's keys and Anthropic's, so that both SDKs can read it."""

    id: str
    object: Literal["model"]
    created: NonNegativeInt
    owned_by: str
    context_length: NonNegativeInt
    max_model_len: NonNegativeInt
    abilities: list[Ability]
    type: Literal["model"]
    display_name: str
    created_at: str


class ModelList(TypedDict):
    object: Literal["list"]
    data: list[ModelEntry]
    has_more: bool
    first_id: str
    last_id: str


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


def model_entry(served: ServedModel) -> ModelEntry:
    context = served.model.context
    return {
        "id": served.name,
        "object": "model",
        "created": START_TIME,
        "owned_by": "lucebox",
        "context_length": context,
        "max_model_len": context,
        "abilities": abilities_of(served),
        "type": "model",
        "display_name": served.name,
        "created_at": datetime.fromtimestamp(START_TIME, UTC).isoformat(),
    }


def model_list(served: ServedModel) -> ModelList:
    return {
        "object": "list",
        "data": [model_entry(served)],
        "has_more": False,
        "first_id": served.name,
        "last_id": served.name,
    }


def codex_catalogue(served: ServedModel) -> CodexCatalogue:
    """Codex is offered only a model that it can chat with."""
    return {"models": [_codex_model(served)] if isinstance(served, ChatEngine) else []}


def _codex_model(chat_engine: ChatEngine) -> CodexModel:
    prompt_builder = chat_engine.prompt_builder
    context = chat_engine.model.context
    abilities = abilities_of(chat_engine)
    can_think = Ability.THINKING in abilities
    return {
        "slug": chat_engine.name,
        "display_name": chat_engine.name,
        "description": "Served by lucebox",
        "supported_reasoning_levels": _reasoning_levels(chat_engine.envelope) if can_think else [],
        "shell_type": "shell_command",
        "visibility": "list",
        "supported_in_api": True,
        "priority": 0,
        "base_instructions": CODEX_INSTRUCTIONS,
        "supports_reasoning_summaries": can_think,
        "support_verbosity": False,
        "truncation_policy": {"mode": "tokens", "limit": min(MAX_TOOL_OUTPUT_TOKENS, context // 4)},
        "supports_parallel_tool_calls": prompt_builder.call_format.parallel,
        "experimental_supported_tools": [],
        "context_window": context,
        "input_modalities": ["text", "image"] if Ability.VISION in abilities else ["text"],
        "abilities": abilities,
    }


def _reasoning_levels(envelope: Envelope) -> list[ReasoningLevel]:
    return [
        {"effort": tier.replace("-", ""), "description": f"Thinks for up to {tokens} tokens"}
        for tier, tokens in envelope.tiers.items()
        if tier != "max"  # Some releases of Codex cannot parse this effort.
    ]
