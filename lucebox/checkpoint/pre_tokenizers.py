"""Parts for describing a pre-tokenizer, in the notation of tokenizer.json."""

from typing import Any, NamedTuple

Step = dict[str, Any]

NFC: Step = {"type": "NFC"}
_BYTE_LEVEL: Step = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True}
GPT2_SPLIT: Step = _BYTE_LEVEL | {"use_regex": True}


class PreTokenizer(NamedTuple):
    """The part of a tokenizer that a GGUF file only names, in `tokenizer.ggml.pre`."""

    steps: list[Step]  # With no steps, tokens are text with a byte fallback, and not byte-level.
    ignore_merges: bool = False  # A word that is in the vocabulary is taken whole.
    add_bos: bool = False  # This holds unless the file says otherwise.
    normalizer: Step | None = None


def regex_split(pattern: str, behavior: str = "Isolated") -> Step:
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": behavior, "invert": False}


def gpt4_split(max_digits: int = 1, letters: str = r"\p{L}") -> list[Step]:
    """Returns the steps of GPT-4's word pattern, which many vocabularies use with small changes.

    `max_digits` is the longest run of digits in a word, and `letters` is a character class.
    """
    digits = r"\p{N}" if max_digits == 1 else rf"\p{{N}}{{1,{max_digits}}}"
    alternatives = (
        r"(?i:'s|'t|'re|'ve|'m|'ll|'d)",
        rf"[^\r\n\p{{L}}\p{{N}}]?[{letters}]+",
        digits,
        rf" ?[^\s{letters}\p{{N}}]+[\r\n]*",
        r"\s*[\r\n]+",
        r"\s+(?!\S)",
        r"\s+",
    )
    return [regex_split("|".join(alternatives)), _BYTE_LEVEL | {"use_regex": False}]
