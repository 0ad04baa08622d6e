"""Real vocabularies from llama.cpp's tests, and small ones made for a purpose."""

from functools import cache
from pathlib import Path

import pytest
from gguf import TokenType

from lucebox.checkpoint.gguf_file import read_gguf
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.checkpoint.storage import DISK

FOLDER = Path(__file__).parents[3] / "shared" / "real-files" / "vocab"
BYTE_TOKENS = [f"<0x{byte:02X}>" for byte in range(256)]


def path_of(name):
    path = FOLDER / f"ggml-vocab-{name}.gguf"
    if not path.exists():
        pytest.skip(f"needs {path}")
    return path


@cache
def metadata_of(name):
    return read_gguf(path_of(name), DISK).metadata


@cache
def real_tokenizer(name):
    return tokenizer_from_gguf(path_of(name), metadata_of(name))


def pairs_of(name):
    """Returns llama.cpp's test texts, each with the ids that the original tokenizer gave."""
    path = path_of(name)
    texts = Path(f"{path}.inp").read_bytes().decode().split("\n__ggml_vocab_test__\n")[:-1]
    lines = Path(f"{path}.out").read_text().splitlines()
    return [(text, list(map(int, line.split()))) for text, line in zip(texts, lines, strict=True)]


def from_fields(**fields):
    """Loads a tokenizer from GGUF's keys, which are given without `tokenizer.ggml.`."""
    metadata = {f"tokenizer.ggml.{key}": value for key, value in fields.items()}
    return tokenizer_from_gguf(Path("m.gguf"), metadata)


def sentencepiece_fields(pieces, control=()):
    """Returns the keys of a vocabulary whose pieces score higher the earlier they come."""
    typed = {"<unk>": TokenType.UNKNOWN} | dict.fromkeys(("<s>", "</s>"), TokenType.CONTROL)
    typed |= dict.fromkeys(BYTE_TOKENS, TokenType.BYTE) | dict.fromkeys(control, TokenType.CONTROL)
    typed |= dict.fromkeys(pieces, TokenType.NORMAL)
    return {
        "model": "llama",
        "tokens": list(typed),
        "token_type": [int(token_type) for token_type in typed.values()],
        "scores": [-float(token) for token in range(len(typed))],
    }
