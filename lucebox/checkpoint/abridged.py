"""Cuts a vocabulary down to its markers, for a tokenizer that loads at once but cannot encode.

Such a tokenizer has the whole one's templates, and knows the same markers under other ids. That is
all it takes to say what a model can do.
"""

import re
from contextlib import suppress
from typing import Any

import orjson

from lucebox.checkpoint.gguf_tokenizer import FALLBACK_NAME, KEY_PREFIX
from lucebox.checkpoint.tokenizer import PROBE
from lucebox.checkpoint.vocabulary import TokenType

MARKER_ENDS = (">", "]", "〉")  # Some files give their markers the type of an ordinary token.
NAMED_IDS = ("bos_token_id", "eos_token_id", "unknown_token_id")
LISTS_BY_TOKEN = ("tokens", "token_type", "scores")
MERGES_KEY = re.compile(rb'"merges":\s*\[')


def abridged_metadata(metadata: dict[str, Any]) -> dict[str, Any]:
    """Takes a GGUF file's keys. Damaged ones are returned whole, for their reader to refuse."""
    with suppress(LookupError, TypeError, AttributeError):
        kept = _kept_ids(metadata)
        new_ids = {old: new for new, old in enumerate(kept)}
        abridged: dict[str, Any] = {}
        for key, value in metadata.items():
            field = key.removeprefix(KEY_PREFIX)
            if field in LISTS_BY_TOKEN:
                abridged[key] = [value[old] for old in kept if old < len(value)]
            elif field != key and field.endswith("_token_id"):
                abridged[key] = new_ids.get(value)
            elif field not in ("merges", "eos_token_ids"):
                abridged[key] = value
        if abridged.get(f"{KEY_PREFIX}pre") in (None, "", "default"):
            abridged[f"{KEY_PREFIX}pre"] = FALLBACK_NAME  # Only a whole vocabulary would tell.
        return abridged
    return metadata


def abridged_definition(definition: bytes) -> bytes:
    """Does the same for a tokenizer.json."""
    with suppress(ValueError, LookupError, TypeError, AttributeError):
        document = _without_merges(definition)
        model = document["model"]
        if "merges" in model:
            wanted = (PROBE, model.get("unk_token"))
            kept = [text for text in model["vocab"] if text.endswith(MARKER_ENDS) or text in wanted]
            model["vocab"] = {text: token for token, text in enumerate(kept)}
            model["merges"] = []
            return orjson.dumps(document)
    return definition


def _without_merges(definition: bytes) -> Any:
    """The merges are most of the file. The library writes them last, so they need no parsing."""
    if merges := MERGES_KEY.search(definition):
        with suppress(ValueError, LookupError):
            document = orjson.loads(definition[: merges.end()] + b"]}}")
            if document["model"]["vocab"] and "added_tokens" in document:
                return document
    return orjson.loads(definition)


def _kept_ids(metadata: dict[str, Any]) -> list[int]:
    tokens = metadata[f"{KEY_PREFIX}tokens"]
    types = metadata.get(f"{KEY_PREFIX}token_type", [])
    normal = int(TokenType.NORMAL)
    kept = {token for token, text in enumerate(tokens) if text.endswith(MARKER_ENDS)}
    kept.update(token for token, token_type in enumerate(types) if token_type != normal)
    kept.update(metadata.get(f"{KEY_PREFIX}{name}", 0) for name in NAMED_IDS)
    return sorted(token for token in kept if 0 <= token < len(tokens))
