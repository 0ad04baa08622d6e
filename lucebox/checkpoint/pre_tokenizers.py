"""The pre-tokenizers that GGUF files name, in the notation of tokenizer.json.

They belong to vocabularies and to no model family, since families borrow each other's.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lucebox.checkpoint.space_prefix import METASPACE, PREFIX_EACH_PART

Step = dict[str, Any]


class PreTokenizer(NamedTuple):
    """The part of a tokenizer that a GGUF file only names, in `tokenizer.ggml.pre`."""

    steps: list[Step]
    ignore_merges: bool = False  # A word that is in the vocabulary is taken whole.
    add_bos: bool = False  # This holds unless the file says otherwise.
    normalizer: Step | None = None
    is_byte_level: bool = True  # Otherwise tokens are text, with bytes as a fallback.


def _split(*alternatives: str, behavior: str = "Isolated") -> Step:
    pattern = {"Regex": "|".join(alternatives)}
    return {"type": "Split", "pattern": pattern, "behavior": behavior, "invert": False}


NFC: Step = {"type": "NFC"}
BYTES: Step = {
    "type": "ByteLevel",
    "add_prefix_space": False,
    "trim_offsets": True,
    "use_regex": False,
}
GPT2_WORDS_AS_BYTES = BYTES | {"use_regex": True}
SINGLE_DIGITS: Step = {"type": "Digits", "individual_digits": True}
ESCAPE_SPACES: Step = {"type": "Replace", "pattern": {"String": " "}, "content": METASPACE}

DIGIT = r"\p{N}"
UP_TO_3_DIGITS = r"\p{N}{1,3}"
CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
WORD_LEAD = r"[^\r\n\p{L}\p{N}]?"
WHITE_SPACE = r"\s*[\r\n]+|\s+(?!\S)|\s+"


def _gpt4(digits: str, letters: str = r"\p{L}", after_symbols: str = r"[\r\n]*") -> list[Step]:
    """Returns GPT-4's pattern, which many vocabularies use with small changes."""
    symbols = rf" ?[^\s{letters}\p{{N}}]+{after_symbols}"
    return [_split(CONTRACTION, f"{WORD_LEAD}[{letters}]+", digits, symbols, WHITE_SPACE), BYTES]


def _gpt4o(digits: str, word_end: str = f"{CONTRACTION}?") -> list[Step]:
    """Returns GPT-4o's pattern, which also starts a word where capitals follow small letters."""
    upper = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
    lower = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    word = f"{WORD_LEAD}{upper}*{lower}+{word_end}"
    capitals = f"{WORD_LEAD}{upper}+{lower}*{word_end}"
    return [_split(word, capitals, digits, r" ?[^\s\p{L}\p{N}]+[\r\n/]*", WHITE_SPACE), BYTES]


NEWLINE = _split(r"[\r\n]")
DEEPSEEK_CJK = _split(r"[\u0800-\u9fa5\uac00-\ud7ff]+")
# DeepSeek's first pattern lists the letters that have a case, but for these ranges.
DEEPSEEK_LETTER = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\u0560-\u0588\u10c7-\u10ff\u1c80-\u1c8a\u2d00-\u2d2d\ua790-\ua7fa"
    r"\uab30-\uab68\x{10570}-\x{105bc}\x{16e40}-\x{1df1e}]]"
)
DEEPSEEK_LLM = [
    NEWLINE,
    _split(rf"\s?{DEEPSEEK_LETTER}+"),
    _split(r"\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+"),
    _split(r"\s+$"),
    DEEPSEEK_CJK,
    _split(r"\p{N}+"),
    BYTES,
]
DEEPSEEK_CODER = [
    NEWLINE,
    _split(r"\s?\p{L}+"),
    _split(r"\s?\p{P}+"),
    DEEPSEEK_CJK,
    SINGLE_DIGITS,
    BYTES,
]
DEEPSEEK_V3 = [
    _split(UP_TO_3_DIGITS),
    _split(r"[\u4e00-\u9fa5\u3040-\u30ff]+"),
    _split(
        r"[!-/:-@\[-`{-~][A-Za-z]+",
        r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+",
        r" ?[\p{P}\p{S}]+[\r\n]*",
        WHITE_SPACE,
    ),
    BYTES,
]
FALCON = [_split(r"[\p{P}$+<=>^~|`]+"), GPT2_WORDS_AS_BYTES, _split("[0-9]{3}")]
LAGUNA = [_split(r"(?:\r?\n)+(?!\r?\n)", behavior="MergedWithNext"), *_gpt4(DIGIT)]

# SentencePiece splits nothing, and its merges may cross words.
SENTENCEPIECE = PreTokenizer([], add_bos=True, normalizer=ESCAPE_SPACES, is_byte_level=False)
PREFIXED_SENTENCEPIECE = SENTENCEPIECE._replace(
    normalizer={"type": "Sequence", "normalizers": [PREFIX_EACH_PART, ESCAPE_SPACES]}
)

_BY_NAMES = {
    "gpt-2 phi-2 mpt olmo exaone4 granite-docling roberta-bpe": PreTokenizer([GPT2_WORDS_AS_BYTES]),
    "starcoder refact smollm command-r exaone": PreTokenizer([SINGLE_DIGITS, GPT2_WORDS_AS_BYTES]),
    "llama-bpe llama3 llama-v3 falcon3 lfm2": PreTokenizer(
        _gpt4(UP_TO_3_DIGITS), ignore_merges=True, add_bos=True
    ),
    "smaug-bpe glm4 glm5": PreTokenizer(_gpt4(UP_TO_3_DIGITS), ignore_merges=True),
    "dbrx chatglm-bpe": PreTokenizer(_gpt4(UP_TO_3_DIGITS)),
    "qwen2 deepseek-r1-qwen": PreTokenizer(_gpt4(DIGIT), normalizer=NFC),
    "qwen35": PreTokenizer(_gpt4(DIGIT, letters=r"\p{L}\p{M}"), normalizer=NFC),
    "stablelm2 hunyuan": PreTokenizer(_gpt4(DIGIT)),
    "seed-coder": PreTokenizer(_gpt4(DIGIT, after_symbols="")),
    "laguna": PreTokenizer(LAGUNA),
    "gpt-4o llama4": PreTokenizer(_gpt4o(UP_TO_3_DIGITS), ignore_merges=True),
    "minimax-m2": PreTokenizer(_gpt4o(UP_TO_3_DIGITS)),
    "tekken pixtral": PreTokenizer(_gpt4o(DIGIT, word_end=""), ignore_merges=True, add_bos=True),
    "deepseek-llm": PreTokenizer(DEEPSEEK_LLM),
    "deepseek-coder": PreTokenizer(DEEPSEEK_CODER),
    "deepseek-v3 hunyuan-dense": PreTokenizer(DEEPSEEK_V3),
    "falcon": PreTokenizer(FALCON),
    "gemma4": SENTENCEPIECE,
}
PRE_TOKENIZERS = {name: pre for names, pre in _BY_NAMES.items() for name in names.split()}

# A vocabulary that has these tokens at these ids is the one that the pre-tokenizer was made for.
DEEPSEEK_BOS = "<\uff5cbegin\u2581of\u2581sentence\uff5c>"
LANDMARKS = {
    "llama-bpe": {100000: "IClient", 128000: "<|begin_of_text|>"},
    "qwen2": {151643: "<|endoftext|>", 151644: "<|im_start|>"},
    "gpt-4o": {199998: "<|startoftext|>", 199999: "<|endoftext|>"},
    "tekken": {3: "[INST]", 4: "[/INST]", 1010: "Ċ"},
    "lfm2": {1: "<|startoftext|>", 7: "<|im_end|>", 708: "Ċ"},
    "deepseek-coder": {32013: DEEPSEEK_BOS},
    "deepseek-llm": {100000: DEEPSEEK_BOS},
    "gpt-2": {50255: "Ġgazed", 50256: "<|endoftext|>"},
}
GRANITE_3_LANDMARKS = {0: "<|end_of_text|>", 49152: "<|start_of_role|>"}


def identify_pre_tokenizer(declared: str | None, tokens: Sequence[str]) -> str | None:
    """Returns the name of a vocabulary's pre-tokenizer, or None if it is undeclared and unknown."""

    def has(landmarks: dict[int, str]) -> bool:
        return all(at < len(tokens) and tokens[at] == text for at, text in landmarks.items())

    # Converters take Granite 3's for Refact's, but its tokenizer.json does not split digits off.
    if declared in (None, "refact") and has(GRANITE_3_LANDMARKS):
        return "gpt-2"
    return declared or next((name for name in LANDMARKS if has(LANDMARKS[name])), None)
