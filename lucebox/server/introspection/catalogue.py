"""/v1/models, in the shapes that OpenAI's and Anthropic's SDKs and Codex read."""

import time
from datetime import UTC, datetime

from lucebox.chat.engine import ChatEngine
from lucebox.server.dialects.writer import Json

STARTED = int(time.time())

# Codex makes this its system prompt.
CODEX_INSTRUCTIONS = (
    "You are a coding agent working in the user's terminal. Use the tools to inspect and change "
    "the project, check your work by running it, and go on until the task is done. Be concise."
)


def model_entry(chat_engine: ChatEngine) -> Json:
    return {
        "id": chat_engine.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "lucebox",
        "context_length": chat_engine.model.context,
        "max_model_len": chat_engine.model.context,
        "type": "model",
        "display_name": chat_engine.name,
        "created_at": datetime.fromtimestamp(STARTED, UTC).isoformat(),
    }


def model_list(chat_engine: ChatEngine) -> Json:
    ends = {"has_more": False, "first_id": chat_engine.name, "last_id": chat_engine.name}
    return {"object": "list", "data": [model_entry(chat_engine)], **ends}


def codex_catalogue(chat_engine: ChatEngine) -> Json:
    """Codex drops the whole list if one field is missing."""
    thinks = chat_engine.prompt_builder.markers is not None
    levels = [
        {"effort": tier.replace("-", ""), "description": f"Thinks for up to {tokens} tokens"}
        for tier, tokens in chat_engine.envelope.tiers.items()
        if thinks and tier != "max"  # an effort that some releases cannot parse
    ]
    entry = {
        "slug": chat_engine.name,
        "display_name": chat_engine.name,
        "description": "Served by lucebox",
        "supported_reasoning_levels": levels,
        "shell_type": "shell_command",
        "visibility": "list",
        "supported_in_api": True,
        "priority": 0,
        "base_instructions": CODEX_INSTRUCTIONS,
        "supports_reasoning_summaries": thinks,
        "support_verbosity": False,
        "truncation_policy": {
            "mode": "tokens",
            "limit": min(10000, chat_engine.model.context // 4),
        },
        "supports_parallel_tool_calls": chat_engine.prompt_builder.call_format.parallel,
        "experimental_supported_tools": [],
        "context_window": chat_engine.model.context,
    }
    return {"models": [entry]}
