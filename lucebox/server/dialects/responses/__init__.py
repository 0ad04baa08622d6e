"""This dialect is OpenAI's /v1/responses, with its stored responses, counter and compaction."""

from lucebox.server.dialects.responses.handlers import compact, count_tokens, respond
from lucebox.server.dialects.responses.request import ResponsesRequest
from lucebox.server.dialects.responses.retrieval import delete, list_input_items, retrieve
from lucebox.server.dialects.responses.store import ResponseStore

__all__ = [
    "ResponseStore",
    "ResponsesRequest",
    "compact",
    "count_tokens",
    "delete",
    "list_input_items",
    "respond",
    "retrieve",
]
