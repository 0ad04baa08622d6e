"""Makes a tokenizer.json of the vocabularies that GGUF stores for BERT and XLM-RoBERTa."""

from base64 import b64encode
from typing import Annotated, Any

import orjson
from pydantic import AliasChoices, Field

from lucebox.checkpoint.space_prefix import METASPACE
from lucebox.checkpoint.vocabulary import SPECIAL_TYPES, TokenType, Vocabulary, added_tokens

CONTINUATION = "##"  # WordPiece marks the pieces within a word, and GGUF those that start one.
MAX_WORD_CHARACTERS = 100
# These hold for a file that names none.
BERT_TOKEN_IDS = {"unknown_token_id": 100, "bos_token_id": 101, "seperator_token_id": 102}
XLM_ROBERTA_TOKEN_IDS = {"unknown_token_id": 3, "bos_token_id": 0, "eos_token_id": 2}


class GgufVocabulary(Vocabulary):
    """These further keys matter only to encoders. GGUF itself misspells the separator."""

    cls_token_id: int | None = None
    separator_token_id: int | None = Field(
        None, validation_alias=AliasChoices("separator_token_id", "seperator_token_id")
    )
    lowercase: bool = Field(True, validation_alias="normalizer.lowercase")
    strip_accents: bool | None = Field(None, validation_alias="normalizer.strip_accents")
    remove_extra_whitespaces: bool = False
    # Old files hold these bytes as signed numbers.
    precompiled_charsmap: list[Annotated[int, Field(ge=-128, le=255)]] = []

    def processor(self, kind: str) -> dict[str, Any]:
        """Returns a post-processor that puts the encoder's markers around a text or a pair."""
        first = self.bos_token_id if self.cls_token_id is None else self.cls_token_id
        last = self.eos_token_id if self.separator_token_id is None else self.separator_token_id
        return {
            "type": kind,
            "cls": [self.text_of(first), first],
            "sep": [self.text_of(last), last],
        }

    def roberta_processor(self) -> dict[str, Any]:
        options = {"trim_offsets": False, "add_prefix_space": False}
        return self.processor("RobertaProcessing") | options


def wordpiece_json(vocabulary: GgufVocabulary) -> bytes:
    typed_tokens = zip(vocabulary.tokens, vocabulary.token_type, strict=False)
    pieces = [_word_piece(text, token_type) for text, token_type in typed_tokens]
    vocabulary = vocabulary.model_copy(update={"tokens": pieces})
    definition = {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": True,
            "strip_accents": vocabulary.strip_accents,
            "lowercase": vocabulary.lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": vocabulary.processor("BertProcessing"),
        "model": {
            "type": "WordPiece",
            "vocab": {piece: token for token, piece in enumerate(pieces)},
            "unk_token": vocabulary.text_of(vocabulary.unknown_token_id),
            "continuing_subword_prefix": CONTINUATION,
            "max_input_chars_per_word": MAX_WORD_CHARACTERS,
        },
    }
    return orjson.dumps(definition)


def unigram_json(vocabulary: GgufVocabulary) -> bytes:
    normalizers: list[dict[str, Any]] = []
    if vocabulary.precompiled_charsmap:
        table = b64encode(bytes(byte % 256 for byte in vocabulary.precompiled_charsmap))
        normalizers.append({"type": "Precompiled", "precompiled_charsmap": table.decode()})
    pre_tokenizers: list[dict[str, Any]] = []
    if vocabulary.remove_extra_whitespaces:
        pre_tokenizers.append({"type": "WhitespaceSplit"})
    scheme = "always" if vocabulary.add_space_prefix else "never"
    pre_tokenizers.append({"type": "Metaspace", "replacement": METASPACE, "prepend_scheme": scheme})
    # The converter gives padding a score so low that it would change the cost of unknown text.
    entries = zip(vocabulary.tokens, vocabulary.scores, vocabulary.token_type, strict=False)
    pieces = [(text, score if kind == TokenType.NORMAL else 0.0) for text, score, kind in entries]
    definition = {
        "added_tokens": added_tokens(vocabulary),
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": pre_tokenizers},
        "post_processor": vocabulary.roberta_processor(),
        "model": {"type": "Unigram", "vocab": pieces, "unk_id": vocabulary.unknown_token_id},
    }
    return orjson.dumps(definition)


def _word_piece(text: str, token_type: int) -> str:
    if token_type in SPECIAL_TYPES or (text.startswith("[") and text.endswith("]")):
        return text
    return text.removeprefix(METASPACE) if text.startswith(METASPACE) else CONTINUATION + text
