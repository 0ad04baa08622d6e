"""/v1/models, in the shapes that OpenAI's and Anthropic's SDKs and Codex read."""

import time
from datetime import UTC, datetime

from lucebox.chat.assistant import Assistant
from lucebox.server.wire import Json

STARTED = int(time.time())

# Codex makes this its system prompt.
CODEX_INSTRUCTIONS = (
    "You are a coding agent working in the user's terminal. Use the tools to inspect and change "
    "the project, check your work by running it, and go on until the task is done. Be concise."
)


def model_entry(assistant: Assistant) -> Json:
    return {
        "id": assistant.name,
        "object": "model",
        "created": STARTED,
        "owned_by": "lucebox",
        "context_length": assistant.model.context,
        "max_model_len": assistant.model.context,
        "type": "model",
        "display_name": assistant.name,
        "created_at": datetime.fromtimestamp(STARTED, UTC).isoformat(),
    }


def model_list(assistant: Assistant) -> Json:
    ends = {"has_more": False, "first_id": assistant.name, "last_id": assistant.name}
    return {"object": "list", "data": [model_entry(assistant)], **ends}


def codex_catalogue(assistant: Assistant) -> Json:
    """Codex drops the whole list if one field is missing."""
    thinks = assistant.prompter.markers is not None
    levels = [
        {"effort": tier.replace("-", ""), "description": f"Thinks for up to {tokens} tokens"}
        for tier, tokens in assistant.envelope.tiers.items()
        if thinks and tier != "max"  # an effort that some releases cannot parse
    ]
    entry = {
        "slug": assistant.name,
        "display_name": assistant.name,
        "description": "Served by lucebox",
        "supported_reasoning_levels": levels,
        "shell_type": "shell_command",
        "visibility": "list",
        "supported_in_api": True,
        "priority": 0,
        "base_instructions": CODEX_INSTRUCTIONS,
        "supports_reasoning_summaries": thinks,
        "support_verbosity": False,
        "truncation_policy": {"mode": "tokens", "limit": min(10000, assistant.model.context // 4)},
        "supports_parallel_tool_calls": assistant.prompter.syntax.parallel,
        "experimental_supported_tools": [],
        "context_window": assistant.model.context,
    }
    return {"models": [entry]}
