"""Reads SentencePiece's tokenizer.model, a protocol buffer, as transformers would convert it."""

import struct
from collections.abc import Iterator, Mapping
from io import BytesIO
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel, NonNegativeInt, TypeAdapter, ValidationError

from lucebox.checkpoint.pre_tokenizers import PREFIXED_SENTENCEPIECE, SENTENCEPIECE, PreTokenizer
from lucebox.checkpoint.space_prefix import PREFIX_FIRST_PART
from lucebox.checkpoint.vocabulary import TokenType, Vocabulary, tokenizer_json
from lucebox.errors import CheckpointError, first_problem

# These are the field numbers of each message in sentencepiece_model.proto.
MODEL_FIELDS = {1: "piece", 2: "trainer", 3: "normalizer"}
PIECE_FIELDS = {1: "text", 2: "score", 3: "type"}
TRAINER_FIELDS = {3: "model_type", 40: "unk_id", 41: "bos_id", 42: "eos_id"}
NORMALIZER_FIELDS = {2: "charsmap", 3: "add_dummy_prefix", 4: "remove_extra_whitespaces"}
BPE_MODEL_TYPE = 2

VARINT_WIRE_TYPE = 0
BYTES_WIRE_TYPE = 2
FIXED_WIRE_SIZES = {1: 8, 5: 4}


class ConvertedModel(NamedTuple):
    definition: bytes  # This is the content of a tokenizer.json.
    named_tokens: dict[str, str]


class _AddedToken(BaseModel):
    content: str
    special: bool = True


class _TokenizerConfig(BaseModel):
    added_tokens_decoder: dict[NonNegativeInt, _AddedToken] = {}
    add_bos_token: bool | None = None
    add_prefix_space: bool | None = None
    legacy: bool | None = None  # With this, a space also follows each added token.


def convert_sentencepiece(
    path: Path, data: bytes, tokenizer_config: dict[str, Any], added_tokens: dict[str, Any]
) -> ConvertedModel:
    """The last two are the contents of tokenizer_config.json and added_tokens.json."""
    try:
        config = _TokenizerConfig.model_validate(tokenizer_config)
        added_ids = TypeAdapter(dict[str, NonNegativeInt]).validate_python(added_tokens)
    except ValidationError as error:
        key, complaint = first_problem(error)
        raise CheckpointError(f"{path.parent}: the tokenizer's {key}: {complaint}") from None
    try:
        vocabulary = _read_model(path, data)
    except (ValueError, LookupError, TypeError, struct.error):
        raise CheckpointError(f"{path} is cut off, or is not a SentencePiece model") from None

    added = {token: _AddedToken(content=text) for text, token in added_ids.items()}
    _add_tokens(path, vocabulary, added | config.added_tokens_decoder)
    vocabulary.add_bos_token = config.add_bos_token
    definition = tokenizer_json(vocabulary, _pre_tokenizer(vocabulary, config))
    return ConvertedModel(definition, vocabulary.named_tokens)


def _pre_tokenizer(vocabulary: Vocabulary, config: _TokenizerConfig) -> PreTokenizer:
    if not vocabulary.add_space_prefix or config.add_prefix_space is False:
        return SENTENCEPIECE
    if config.legacy:
        return PREFIXED_SENTENCEPIECE
    return SENTENCEPIECE._replace(steps=[PREFIX_FIRST_PART])


def _add_tokens(path: Path, vocabulary: Vocabulary, added: dict[int, _AddedToken]) -> None:
    for token, entry in sorted(added.items()):
        if token > len(vocabulary.tokens):
            raise CheckpointError(f"{path}: the ids before the added token {token} have no token")
        token_type = TokenType.CONTROL if entry.special else TokenType.USER_DEFINED
        vocabulary.tokens[token : token + 1] = [entry.content]
        vocabulary.token_type[token : token + 1] = [token_type]


def _read_model(path: Path, data: bytes) -> Vocabulary:
    parts = list(_fields(data, MODEL_FIELDS))
    pieces = [dict(_fields(value, PIECE_FIELDS)) for name, value in parts if name == "piece"]
    trainer = dict(_fields(dict(parts)["trainer"], TRAINER_FIELDS))
    normalizer = dict(_fields(dict(parts)["normalizer"], NORMALIZER_FIELDS))
    rewrites_text = normalizer.get("charsmap") or normalizer.get("remove_extra_whitespaces", True)
    if trainer.get("model_type") != BPE_MODEL_TYPE or rewrites_text:
        raise CheckpointError(
            f"{path} is read only if it is BPE and normalises nothing: add a tokenizer.json"
        )
    return Vocabulary(
        tokens=[piece["text"] for piece in pieces],
        scores=[struct.unpack("<f", piece.get("score", bytes(4)))[0] for piece in pieces],
        token_type=[piece.get("type", TokenType.NORMAL) for piece in pieces],
        add_space_prefix=normalizer.get("add_dummy_prefix", True),
        unknown_token_id=trainer.get("unk_id", 0),
        bos_token_id=trainer.get("bos_id", 1),
        eos_token_id=trainer.get("eos_id", 2),
    )


def _fields(message: bytes, names: Mapping[int, str]) -> Iterator[tuple[str, Any]]:
    """Yields a message's named fields, each as a number or as bytes."""
    stream = BytesIO(message)
    while stream.tell() < len(message):
        number, wire_type = divmod(_read_varint(stream), 8)
        value: int | bytes
        if wire_type == VARINT_WIRE_TYPE:
            value = _read_varint(stream)
        else:
            is_sized = wire_type == BYTES_WIRE_TYPE
            size = _read_varint(stream) if is_sized else FIXED_WIRE_SIZES[wire_type]
            if size > len(message) - stream.tell():
                raise ValueError("a field runs past the end of its message")
            value = stream.read(size)
        if number in names:
            yield names[number], value


def _read_varint(stream: BytesIO) -> int:
    value = 0
    for shift in range(0, 64, 7):
        (byte,) = stream.read(1)
        value |= (byte & 0x7F) << shift
        if byte < 0x80:
            return value
    raise ValueError("a number has more than 64 bits")
