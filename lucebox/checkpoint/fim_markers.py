"""The tokens with which a model was trained to fill in the middle (FIM) of a file.

Like turn ends, they follow the vocabulary and not the model family.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lucebox.checkpoint.vocabulary import Vocabulary

# Each of GGUF's keys under `tokenizer.ggml` gives a marker's id. A later key outranks an earlier.
GGUF_KEYS = {
    "prefix_token_id": "prefix",
    "suffix_token_id": "suffix",
    "middle_token_id": "middle",
    "fim_pre_token_id": "prefix",
    "fim_suf_token_id": "suffix",
    "fim_mid_token_id": "middle",
    "fim_pad_token_id": "pad",
    "fim_rep_token_id": "repository",
    "fim_sep_token_id": "file",
}

FindToken = Callable[[str], int | None]


class FimMarkers(NamedTuple):
    prefix: int
    suffix: int
    middle: int | None  # Without it, the middle follows the prefix directly.
    is_suffix_first: bool
    repository: int | None  # The repository's name follows it.
    file: int | None  # A file's name follows it.
    tokens: frozenset[int]  # These are all of the markers, with those that only end a middle.


class _Format(NamedTuple):
    prefix: str
    suffix: str
    middle: str | None
    is_suffix_first: bool = False
    # A vocabulary of this format may lack those that follow.
    repository: str = ""
    file: str = ""
    ends: tuple[str, ...] = ()


FORMATS = (
    _Format(  # Qwen and Granite 4
        *("<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"),
        repository="<|repo_name|>",
        file="<|file_sep|>",
        ends=("<|fim_pad|>", "<|file_separator|>"),
    ),
    _Format(  # StarCoder and Granite 3
        *("<fim_prefix>", "<fim_suffix>", "<fim_middle>"),
        repository="<reponame>",
        ends=("<fim_pad>", "<file_sep>"),
    ),
    _Format("<fim-prefix>", "<fim-suffix>", "<fim-middle>", ends=("<fim-pad>",)),  # SantaCoder
    _Format(  # DeepSeek
        *("<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"),  # noqa: RUF001
        ends=("<|EOT|>",),
    ),
    _Format("<|code_prefix|>", "<|code_suffix|>", "<|code_middle|>"),  # GLM
    _Format("<|fim_pre|>", "<|fim_suf|>", "<|fim_mid|>"),  # LFM2
    _Format("〈|FIM_START|〉", "〈|FIM_SUFFIX|〉", "〈|FIM_MIDDLE|〉"),  # Laguna
    _Format("▁<PRE>", "▁<SUF>", "▁<MID>", ends=("▁<EOT>",)),  # Code Llama
    _Format("<PRE>", "<SUF>", "<MID>", ends=("<EOT>",)),  # Some conversions of it
    _Format("[PREFIX]", "[SUFFIX]", None, is_suffix_first=True, ends=("[MIDDLE]",)),  # Codestral
    _Format("<[fim-prefix]>", "<[fim-suffix]>", "<[fim-middle]>", is_suffix_first=True),  # Seed
)
UNKNOWN_FORMAT = _Format("", "", "")  # A file must declare all three of its markers.


def declared_in_gguf(fields: Mapping[str, Any], vocabulary: Vocabulary) -> dict[str, str]:
    """Returns the text of each marker that a GGUF file declares. A bad key costs only itself."""
    ids = {role: fields[key] for key, role in GGUF_KEYS.items() if isinstance(fields.get(key), int)}
    return {role: vocabulary.text_of(token) for role, token in ids.items()}


def find_fim_markers(
    declared: Mapping[str, str], token_id: FindToken, marker_id: FindToken
) -> FimMarkers | None:
    """Returns None for a vocabulary that has no such markers.

    Unlike `token_id`, `marker_id` finds no piece of ordinary words. A declared marker that is such
    a piece can only be another vocabulary's id, and is passed over.
    """
    texts = {role: text for role, text in declared.items() if text and marker_id(text) is not None}
    pad = texts.pop("pad", "")
    for known in (*FORMATS, UNKNOWN_FORMAT):
        if known is UNKNOWN_FORMAT or texts.get("prefix", known.prefix) == known.prefix:
            names: dict[str, Any] = {**known._asdict(), **texts, "ends": (*known.ends, pad)}
            if known.middle is None:
                names["middle"] = None  # Such a vocabulary has the marker, but no prompt has.
            if markers := _look_up(_Format(**names), token_id):
                return markers
    return None


def _look_up(names: _Format, token_id: FindToken) -> FimMarkers | None:
    def find(text: str | None) -> int | None:
        return token_id(text) if text else None

    prefix = find(names.prefix)
    suffix = find(names.suffix)
    middle = find(names.middle)
    if prefix is None or suffix is None or (middle is None and names.middle is not None):
        return None
    repository = find(names.repository)
    file = find(names.file)
    ids = (prefix, suffix, middle, repository, file, *map(find, names.ends))
    tokens = frozenset(token for token in ids if token is not None)
    return FimMarkers(prefix, suffix, middle, names.is_suffix_first, repository, file, tokens)
