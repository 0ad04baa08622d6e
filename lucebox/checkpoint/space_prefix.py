"""SentencePiece puts a space before a text, so that its first word is spelled like the others."""

from typing import Any

import orjson
import tokenizers

METASPACE = "\u2581"  # Vocabularies in SentencePiece's style write a space as this character.

# This normalizer puts the space before the text, and again after each added token.
PREFIX_EACH_PART = {"type": "Prepend", "prepend": METASPACE}
# This pre-tokenizer puts it before the text alone, and only if the text starts with none.
PREFIX_FIRST_PART = {
    "type": "Metaspace",
    "replacement": METASPACE,
    "prepend_scheme": "first",
    "split": False,
}


def without_prefix(tokenizer: tokenizers.Tokenizer) -> tokenizers.Tokenizer:
    """Returns a tokenizer that shares the vocabulary, adds no space and knows no added tokens."""
    steps = tokenizers.Tokenizer(tokenizers.models.BPE())
    steps.normalizer = tokenizer.normalizer
    steps.pre_tokenizer = tokenizer.pre_tokenizer
    definition = _switch_off(orjson.loads(steps.to_str()))
    result = tokenizers.Tokenizer.from_buffer(orjson.dumps(definition))
    result.model = tokenizer.model
    return result


def _switch_off(value: Any) -> Any:
    """Returns a part of a tokenizer.json with each of its ways to add a space switched off."""
    if isinstance(value, list):
        return [_switch_off(item) for item in value]
    if not isinstance(value, dict):
        return value
    off = {"prepend": "", "prepend_scheme": "never", "add_prefix_space": False}
    return {key: off[key] if key in off else _switch_off(member) for key, member in value.items()}
