"""Each kind of vocabulary gives its original's tokens, and knows where a turn ends."""

import json
import random
import shutil

import gguf
import pytest
import tokenizers

from lucebox.checkpoint import windows
from lucebox.checkpoint.folder_tokenizer import tokenizer_from_folder
from lucebox.checkpoint.gguf_tokenizer import tokenizer_from_gguf
from lucebox.checkpoint.pre_tokenizers import identify_pre_tokenizer
from lucebox.errors import CheckpointError
from lucebox.models import open_checkpoint
from support import tiny
from support.vocabularies import (
    from_fields,
    metadata_of,
    pairs_of,
    path_of,
    real_tokenizer,
    sentencepiece_fields,
)

BYTE_LETTERS = list(gguf.vocab.bytes_to_unicode().values())


def byte_level(extra=(), control=(), **fields):
    tokens = [*BYTE_LETTERS, *extra, *control]
    types = [gguf.TokenType.CONTROL if t in control else gguf.TokenType.NORMAL for t in tokens]
    return from_fields(
        **{"model": "gpt2", "pre": "gpt-2"} | fields, tokens=tokens, token_type=types
    )


def spelling(tokenizer, tokens):
    return b"".join(map(tokenizer.token_bytes, tokens)).decode()


def turn_ends(tokenizer):
    return {spelling(tokenizer, [token]) for token in tokenizer.stop_tokens}


@pytest.mark.parametrize("name", ["llama-spm", "gpt-2", "starcoder", "deepseek-coder"])
def test_a_real_vocabulary_passes_its_pairs_and_decodes_back(name):
    tokenizer = real_tokenizer(name)
    pairs = pairs_of(name)
    assert len(pairs) > 40
    for text, tokens in pairs:
        assert tokenizer.encode(text) == tokens, text
        assert tokenizer.decode(tokens) == text
        assert spelling(tokenizer, tokenizer.encode_fragment(text)) == text


def test_sentencepiece_puts_a_space_before_the_text_and_after_special_tokens():
    tokenizer = real_tokenizer("llama-spm")
    hello = 15043  # "▁Hello"
    assert tokenizer.encode("Hello</s>Hello", add_bos=True) == [1, hello, 2, hello]
    assert tokenizer.decode([1, hello, 2, hello, hello]) == "<s>Hello</s>Hello Hello"
    assert tokenizer.encode_fragment("Hello</s> Hello") == [10994, 2, hello]
    assert spelling(tokenizer, tokenizer.encode_fragment("</s>", plain=True)) == "</s>"
    assert 2 not in tokenizer.encode_fragment("</s>", plain=True) + tokenizer.encode_plain("</s>")


def test_sentencepiece_gives_a_long_text_the_same_tokens_in_windows(monkeypatch):
    tokenizer = real_tokenizer("llama-spm")
    texts = [text for text, _ in pairs_of("llama-spm")] + ["</s>", " " * 900, "🌊" * 700]
    text = "".join(random.Random(0).choices(texts, k=400))
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", len(text))
    whole = tokenizer.encode(text)
    monkeypatch.setattr(windows, "WINDOW_CHARACTERS", 2048)
    assert len(list(tokenizer.encode_lazily(text))) > 10
    assert tokenizer.encode(text) == whole
    assert tokenizer.decode(whole) == text


def test_a_file_may_switch_off_the_space_and_the_bos():
    fields = sentencepiece_fields(["▁a", "▁", "a"])
    tokenizer = from_fields(**fields, add_space_prefix=False, add_bos_token=False)
    assert tokenizer.encode("a a", add_bos=True) == [261, 259]
    assert from_fields(**fields).encode("a a", add_bos=True) == [1, 259, 259]


def test_ollamas_gemma_4_follows_its_merges_and_adds_no_space():
    # By the scores, "bc" would be joined first.
    fields = sentencepiece_fields(["bc", "ab", "a", "b", "c", "▁"]) | {"merges": ["a b", "b c"]}
    tokenizer = from_fields(**fields, pre="gemma4", bos_token_id=1, add_bos_token=False)
    tokens = tokenizer.encode("abc é", add_bos=True)
    entries = tokenizer.token_strings(tokenizer.size)
    assert [entries[token] for token in tokens] == ["<s>", "ab", "c", "▁", "<0xC3>", "<0xA9>"]


@pytest.mark.parametrize("pre", [None, "default"])
def test_a_known_vocabulary_needs_no_pre_tokenizers_name(capfd, pre):
    metadata = metadata_of("deepseek-coder") | {"tokenizer.ggml.pre": pre}
    tokenizer = tokenizer_from_gguf(path_of("deepseek-coder"), metadata)
    assert all(tokenizer.encode(text) == tokens for text, tokens in pairs_of("deepseek-coder"))
    assert not capfd.readouterr().err


def test_tekken_is_known_by_the_ids_in_llama_cpps_log_of_devstral():
    tokens = ["<unk>", "<s>", "</s>", "[INST]", "[/INST]", *["other"] * 1005, "Ċ"]
    assert identify_pre_tokenizer(None, tokens) == "tekken"
    assert identify_pre_tokenizer(None, tokens[:-1]) is None


def test_an_unknown_vocabulary_without_a_name_loads_with_one_warning(tmp_path, capfd):
    for folder in (tmp_path / "hub", tmp_path / "disk"):
        folder.mkdir()
        path = tiny.write_gguf(folder / "unnamed.gguf", pre="default")
        tokenizer = open_checkpoint(path).load_tokenizer()
    assert tokenizer.decode(tokenizer.encode("a b")) == "a b"
    assert capfd.readouterr().err.count("does not name its pre-tokenizer") == 1


def test_a_turn_end_of_the_ordinary_type_stops_and_is_never_shown():
    fields = sentencepiece_fields(["<eos>", *"<eos>"], control=["<turn|>", "<|tool_response>"])
    tokenizer = from_fields(**fields | {"model": "gemma4"}, eos_token_id=259)
    assert turn_ends(tokenizer) == {"<eos>", "<turn|>", "<|tool_response>"}
    eos = fields["tokens"].index("<eos>")
    assert eos in tokenizer.special_tokens
    assert tokenizer.encode("<eos>") == [eos] != tokenizer.encode_plain("<eos>")


def test_a_piece_of_ordinary_text_ends_no_turn():
    merges = ["< e", "<e o", "<eo s", "<eos >"]
    pieces = ["<e", "<eo", "<eos", "<eos>", *"<eos>"]
    fields = sentencepiece_fields(pieces) | {"model": "gemma4", "merges": merges}
    tokenizer = from_fields(**fields)
    assert not tokenizer.stop_tokens
    assert "<eos>" not in tokenizer.added_tokens


@pytest.mark.parametrize(
    ("control", "expected"),
    [
        (["<|channel|>", "<|end|>", "<|return|>", "<|call|>"], {"<|return|>", "<|call|>"}),
        (["[gMASK]", "<|user|>", "<|observation|>"], {"<|user|>", "<|observation|>"}),
        (["[/INST]", "</s>"], {"</s>"}),
        (["<|im_end|>", "<|user|>", "<|observation|>", "</s>", "<|call|>"], {"<|im_end|>"}),
    ],
)
def test_a_chat_formats_markers_end_turns_only_in_its_vocabulary(control, expected):
    assert turn_ends(byte_level(control=control)) == expected


def test_harmonys_end_of_a_message_ends_no_turn_though_a_file_declares_it():
    control = ["<|end|>", "<|channel|>", "<|return|>"]
    assert turn_ends(byte_level(control=control, eot_token_id=256)) == {"<|return|>"}
    assert turn_ends(byte_level(control=control[:1], eot_token_id=256)) == {"<|end|>"}


def test_every_declared_end_stops_and_an_ordinary_one_stays_text():
    newline = BYTE_LETTERS.index("Ċ")
    tokenizer = byte_level(control=["<a>", "<b>"], eos_token_id=newline, eos_token_ids=[257, -1])
    assert tokenizer.stop_tokens == {newline, 257, -1}
    assert tokenizer.token_bytes(newline) == b"\n"


def test_a_folder_with_only_mistrals_own_tokenizer_is_refused_with_advice(tmp_path):
    (tmp_path / "tekken.json").write_text("{}")
    with pytest.raises(CheckpointError, match=r"tekken\.json is not read, so use a GGUF"):
        tokenizer_from_folder(tmp_path, {})


@pytest.mark.parametrize("scores", [[0.0], "high"])
def test_damaged_scores_are_refused(scores):
    with pytest.raises(CheckpointError, match=r"tokenizer\.ggml\.scores"):
        from_fields(**sentencepiece_fields(["a"]) | {"scores": scores})


@pytest.fixture
def sentencepiece_folder(tmp_path):
    shutil.copy(tiny.DATA / "sentencepiece.model", tmp_path / "tokenizer.model")
    return tmp_path


@pytest.mark.parametrize("case", json.loads((tiny.DATA / "sentencepiece.json").read_text()))
def test_a_folder_with_only_a_sentencepiece_model(sentencepiece_folder, case):
    (sentencepiece_folder / "tokenizer_config.json").write_text(json.dumps(case["config"]))
    tokenizer = tokenizer_from_folder(sentencepiece_folder, {})
    for text, tokens in case["tokens"].items():
        assert tokenizer.encode(text, add_bos=True) == tokens, text
    assert "</s>" in turn_ends(tokenizer)


def test_a_space_for_the_first_part_only_is_not_put_after_a_token(sentencepiece_folder):
    (sentencepiece_folder / "added_tokens.json").write_text('{"<|im_end|>": 400}')
    tokenizer = tokenizer_from_folder(sentencepiece_folder, {})
    assert tokenizer.prefixes_text
    assert turn_ends(tokenizer) == {"</s>", "<|im_end|>"}
    (tokens,) = tokenizer.encode_plain_after_token("the work")
    assert [400, *tokens] == tokenizer.encode("<|im_end|>the work")
    assert tokenizer.decode(tokenizer.encode("a<|im_end|> b")) == "a<|im_end|> b"


def test_a_damaged_sentencepiece_model_is_refused(sentencepiece_folder):
    path = sentencepiece_folder / "tokenizer.model"
    data = path.read_bytes()
    for damaged in (b"", b"version https://git-lfs", b"IQ== 0\nIg== 1\n", data[:999], data[:-1]):
        path.write_bytes(damaged)
        with pytest.raises(CheckpointError, match="not a SentencePiece model"):
            tokenizer_from_folder(sentencepiece_folder, {})


def test_a_tokenizer_that_cannot_encode_is_refused(tmp_path):
    damaged = tokenizers.Tokenizer(tokenizers.models.BPE({"b": 0}, [], unk_token="<unk>"))
    damaged.save(str(tmp_path / "tokenizer.json"))
    with pytest.raises(CheckpointError, match="the tokenizer is damaged"):
        tokenizer_from_folder(tmp_path, {})
