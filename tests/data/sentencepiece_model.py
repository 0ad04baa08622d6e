"""Trains a small tokenizer.model, and records its tokens. It needs sentencepiece and transformers.

With `legacy`, the tokens are SentencePiece's own. The others are those of transformers.
"""

import io
import json
import tempfile
from pathlib import Path

import sentencepiece
import transformers

DATA = Path(__file__).parent
TEXTS = ["the Work", " any  other\n\n\tLicense      1234", "é 潮汐 🌊", ""]
MARKED_TEXTS = ["<s>the</s> Work<|im_end|>or <think>x"]
ADDED = {
    "400": {"content": "<|im_end|>", "special": True, "normalized": False},
    "401": {"content": "<think>", "special": False, "normalized": False},
}


def train():
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter((DATA.parent.parent / "LICENSE").read_text().splitlines()),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    return model.getvalue()


def by_transformers(model, config):
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "tokenizer.model").write_bytes(model)
        Path(folder, "tokenizer_config.json").write_text(json.dumps(config))
        tokenizer = transformers.LlamaTokenizer.from_pretrained(folder)
    return {"config": config, "tokens": {t: tokenizer.encode(t) for t in TEXTS + MARKED_TEXTS}}


if __name__ == "__main__":
    model = train()
    original = sentencepiece.SentencePieceProcessor(model_proto=model, add_bos=True)
    config = {"added_tokens_decoder": ADDED, "legacy": False}
    cases = [
        {"config": {"legacy": True}, "tokens": {text: original.encode(text) for text in TEXTS}},
        by_transformers(model, config | {"add_bos_token": True}),
        by_transformers(model, config | {"add_bos_token": False, "add_prefix_space": False}),
    ]
    (DATA / "sentencepiece.model").write_bytes(model)
    lines = ",\n".join(json.dumps(case) for case in cases)
    (DATA / "sentencepiece.json").write_text(f"[\n{lines}\n]\n")
