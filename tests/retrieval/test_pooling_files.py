"""Which checkpoints are pooling models, how they are fetched, and what is refused."""

import json
from contextlib import closing

import gguf
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file

from lucebox import machine
from lucebox.errors import CheckpointError, LuceboxError
from lucebox.host.facts import probe
from lucebox.host.model_check import check_model
from lucebox.loader.plan import ContextTooBigError, TooBigError
from lucebox.loader.pooling_plan import plan_pooling
from lucebox.models.pooling import is_pooling_model, open_pooling_graph
from lucebox.settings import load_settings
from support import pooling, tiny, vocabularies
from support.hub import serving_hub
from support.pooling_gguf import convert
from support.retrieving import load


def edit(path, **changes):
    pooling.write_json(path, json.loads(path.read_text()) | changes)


def module(kind, path):
    return {"type": f"sentence_transformers.models.{kind}", "path": path}


def chat_gguf(path):
    """Writes the header of a Qwen3 that states neither a name nor a pooling type."""
    writer = gguf.GGUFWriter(path, "qwen3")
    writer.add_block_count(1)
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(["a token"])
    tiny.finish(writer)
    return path


POOLING = module("Pooling", "1_Pooling")


def test_a_download_is_judged_and_brings_the_modules(tmp_path, monkeypatch):
    pooling.write(tmp_path / "hub/owner", "bert-dense")
    with serving_hub(tmp_path / "hub", monkeypatch):
        load("owner/bert-dense", models=tmp_path / "models").close()
    with closing(load("owner/bert-dense", models=tmp_path / "models")) as offline:
        assert offline.model.pooling_graph.head.width == 24


def test_check_gives_the_plan(folder_of):
    settings = load_settings(model=str(folder_of("bert")), device="cpu")
    (verdict,) = check_model(probe(settings.models), settings).verdicts
    assert (verdict.status, verdict.architecture) == ("fits", "bert")
    assert (verdict.fit.quant, verdict.fit.context) == ("none", 128)


def test_only_its_name_or_its_modules_make_a_causal_qwen3_a_reranker(tmp_path):
    folder = pooling.write(tmp_path, "qwen3-reranker").rename(tmp_path / "chat")
    assert not is_pooling_model(folder)
    by_name = open_pooling_graph(folder, "Qwen3-Reranker-0.6B").head.layers[0].weight

    pooling.write_json(folder / "modules.json", [module("LogitScore", "1_LogitScore")])
    answers = {"true_token_id": 257, "false_token_id": 258}
    pooling.write_json(folder / "1_LogitScore/config.json", answers)
    assert is_pooling_model(folder)
    by_module = open_pooling_graph(folder).head.layers[0].weight
    assert (by_module.to_array() == by_name.to_array()).all()

    edit(folder / "tokenizer_config.json", chat_template='{{ messages|selectattr("query") }}')
    with pytest.raises(CheckpointError, match="a prompt other than Qwen's"):
        open_pooling_graph(folder)


@pytest.mark.parametrize("name", ["embedding", "reranker", "Qwen3-8B-frozen-embedding"])
def test_a_chat_model_is_not_mistaken_for_a_word_in_its_path(name, tmp_path):
    folder = pooling.write(tmp_path, "qwen3-reranker").rename(tmp_path / name)
    assert not is_pooling_model(folder)
    assert not is_pooling_model(chat_gguf(folder / "model.gguf"))
    assert is_pooling_model(chat_gguf(folder / "Qwen3-Embedding-0.6B-Q8_0.gguf"))


def test_a_chat_models_vocabulary_is_not_read_to_learn_its_kind(tmp_path):
    path = chat_gguf(tmp_path / "a.gguf")
    path.write_bytes(path.read_bytes().partition(b"a token")[0])
    assert not is_pooling_model(path)


def test_roberta_does_not_count_a_text_that_spells_its_padding(folder_of):
    """The rows are those of `create_position_ids_from_input_ids` in transformers."""
    tables = open_pooling_graph(folder_of("xlm-roberta")).position_tables
    expected = tables.positions.to_array()[[2, 3, 1, 4, 5]] + tables.types.to_array()[0]
    assert (tables.vectors([0, 7, 1, 7, 2], None) == expected).all()


def test_an_old_pretraining_checkpoint_opens_with_a_warning(tmp_path, capsys):
    folder = pooling.write(tmp_path, "bert")
    tensors = {
        "bert." + name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): value
        for name, value in load_file(folder / "model.safetensors").items()
    }
    tensors["bert.embeddings.position_ids"] = np.arange(128)[None]
    tensors["cls.predictions.bias"] = np.zeros(300, np.float32)
    save_file(tensors, folder / "model.safetensors")
    (folder / "modules.json").unlink()
    load(folder).close()
    assert "do not say how to pool" in capsys.readouterr().err


def test_files_with_a_byte_order_mark_are_read(tmp_path):
    folder = pooling.write(tmp_path, "xlm-roberta")
    for name in ("modules.json", "1_Pooling/config.json"):
        (folder / name).write_text((folder / name).read_text(), "utf-8-sig")
    assert open_pooling_graph(folder).head.modes == ("cls",)


@pytest.mark.parametrize(
    ("file", "content", "message"),
    [
        ("config.json", {"position_embedding_type": "relative_key"}, "position_embedding_type"),
        ("config.json", {"num_hidden_layers": 1}, "layers.1.* is not supported"),
        ("config.json", {"num_attention_heads": 5}, "multiple of num_attention_heads"),
        ("1_Pooling/config.json", {"pooling_mode": "median"}, "1_Pooling.*pooling_mode"),
        ("1_Pooling/config.json", {"include_prompt": False}, "leaves out the prompt"),
        ("2_Dense/config.json", {"activation_function": "my.Swish"}, "'my.Swish' is not supported"),
        ("2_Dense/config.json", {"out_features": 25}, "2_Dense: linear.weight is"),
        ("2_Dense/model.safetensors", None, "pickled weights are never read"),
        ("sentence_bert_config.json", {"max_seq_length": "long"}, "max_seq_length"),
        ("modules.json", [POOLING, module("LSTM", "2_LSTM")], "modules.json has LSTM"),
        ("modules.json", [module("Dense", "2_Dense")], "where Pooling is expected"),
        ("modules.json", [module("Pooling", "../other")], "not the folder of a module"),
        ("modules.json", [1], "modules.json: Input should be an object"),
    ],
)
def test_what_cannot_be_run_faithfully_is_refused(file, content, message, tmp_path):
    folder = pooling.write(tmp_path, "bert-dense")
    if content is None:
        (folder / file).unlink()
    elif isinstance(content, dict):
        edit(folder / file, **content)
    else:
        pooling.write_json(folder / file, content)
    with pytest.raises(CheckpointError, match=message):
        open_pooling_graph(folder)


def test_a_classifier_of_several_labels_is_refused(tmp_path):
    file = pooling.write(tmp_path, "bert-cross") / "model.safetensors"
    save_file(load_file(file) | {"classifier.weight": np.zeros((3, 64), np.float32)}, file)
    with pytest.raises(CheckpointError, match="3 labels"):
        open_pooling_graph(file.parent)


def test_a_cross_encoder_that_lost_its_pooler_is_refused(folder_of, tmp_path):
    with pytest.raises(CheckpointError, match="left out the cross-encoder's pooler"):
        open_pooling_graph(convert(folder_of("bert-cross"), tmp_path / "a.gguf"))


def test_a_real_wordpiece_vocabulary_agrees_with_llama_cpp():
    tokenizer = vocabularies.real_tokenizer("bert-bge")
    for text, tokens in vocabularies.pairs_of("bert-bge"):
        assert tokenizer.encode(text) == tokens
    assert tokenizer.pair_frame == ([101], [102], [102], True)


def test_lack_of_memory_shortens_the_context_unless_it_was_asked_for(tmp_path, monkeypatch):
    folder = pooling.write(tmp_path, "qwen3-last")
    edit(folder / "config.json", max_position_embeddings=1 << 20)
    edit(folder / "sentence_bert_config.json", max_seq_length=1 << 20)
    model = open_pooling_graph(folder)
    room = plan_pooling(model, load_settings(max_ctx=1 << 18), "cpu", 1 << 40).memory_bytes
    assert plan_pooling(model, load_settings(), "cpu", room).limits.context == 1 << 18
    with pytest.raises(ContextTooBigError, match="262144 does"):
        plan_pooling(model, load_settings(max_ctx=1 << 19), "cpu", room)
    monkeypatch.setattr(machine, "available_memory", lambda: 1 << 20)
    with pytest.raises(TooBigError, match=r"needs .* GB on cpu"):
        load(folder, device="cpu")


def test_settings_without_effect_are_named(folder_of, capsys):
    flags = {"ddtree_budget": 4, "speculation": "off", "kv_cache_budget": "1GB", "max_ctx": 999}
    load(folder_of("bert"), **flags).close()
    warnings = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
    assert [line.removeprefix("lucebox: warning: ") for line in warnings] == [
        "--max-ctx is cut to the 128 positions that bert has",
        "--kv-cache-budget has no effect on an embedding or reranking model",
        "--ddtree-budget has no effect on an embedding or reranking model",
    ]


def test_gguf_is_not_quantised_again(folder_of, tmp_path):
    with pytest.raises(LuceboxError, match="GGUF runs as it is stored"):
        load(convert(folder_of("bert"), tmp_path / "a.gguf"), quant="q4_k")
