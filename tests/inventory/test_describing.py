"""A model's description on the disk agrees with the loaded model, and is made only once."""

import gc
import json
import shutil
import weakref
from contextlib import closing

import pytest

from lucebox.checkpoint.locate import Location
from lucebox.errors import CheckpointError
from lucebox.inventory import describing, description_cache
from lucebox.inventory.describing import describe_loaded, describe_stored
from lucebox.models import open_checkpoint
from lucebox.server.served import load_served
from lucebox.settings import load_settings
from support import convert, families, gemma_vision, pooling, qwen_vision, several, tiny, vision
from support.hub import serving_hub
from support.serving import CHAT, user
from support.stores import LIBRARY, age, inventory_of, pull, put

FIM = ["<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"]
THINKS = "{# <think> </think> #}" + tiny.TEMPLATE
CODER = {"tokenizer": tiny.byte_tokenizer(added=FIM), "template": THINKS}


def qwen_with_projector(path):
    qwen_vision.write_mmproj(path.with_name("mmproj.gguf"))
    return qwen_vision.write_gguf(path.with_suffix(".gguf"))


def as_gguf(write, *arguments, **options):
    return lambda path: write(path.with_suffix(".gguf"), *arguments, **options)


# Each has its writer, its settings, and the abilities that it must and must not have.
CASES = {
    "coder": (lambda path: tiny.write_safetensors(path, **CODER), {}, "infill thinking -vision"),
    "coder gguf": (as_gguf(tiny.write_gguf, **CODER), {"max_ctx": 512}, "infill thinking"),
    "no template": (as_gguf(tiny.write_gguf, template=""), {}, "completion -tools -infill"),
    "mtp": (lambda path: families.write(path, "qwen35", mtp=True), {"quant": "q4_k"}, "tools"),
    "seer": (vision.write_smolvlm, {}, "vision"),
    "blind": (vision.write_smolvlm, {"mmproj": "none"}, "-vision"),
    "gemma": (gemma_vision.write, {}, "vision"),
    "projector": (qwen_with_projector, {}, "vision"),
    "tower within": (as_gguf(qwen_vision.write_ollama), {}, "vision"),
    "embedder": (lambda path: pooling.write(path, "bert-dense"), {}, "embedding"),
    "reranker": (lambda path: pooling.write(path, "bert-cross"), {"max_ctx": 32}, "rerank"),
}


def assert_described_as_loaded(path, **options):
    settings = load_settings(model=str(path), threads=1, **options)
    stored = describe_stored(Location(path), settings)
    with closing(load_served(settings)) as served:
        assert describe_loaded(served) == stored
    return stored


@pytest.mark.parametrize("case", CASES)
def test_a_stored_model_is_described_as_it_is_when_loaded(tmp_path, case):
    write, options, abilities = CASES[case]
    stored = assert_described_as_loaded(write(tmp_path / "model"), **options)
    for ability in abilities.split():
        assert (ability.lstrip("-") in stored.abilities) == (not ability.startswith("-"))


@pytest.mark.slow
@pytest.mark.parametrize("family", convert.MODELS)
def test_so_is_every_family(tmp_path, family):
    assert_described_as_loaded(families.write(tmp_path / "model", family))
    assert_described_as_loaded(convert.write_gguf(tmp_path / "model.gguf", family))


def test_the_parameters_are_the_weights_of_the_file(tiny_model):
    stored = describe_stored(Location(tiny_model), load_settings())
    assert stored.parameters == sum(each.size for each in tiny.weights(tiny.BASE).values())


def test_an_abridged_tokenizer_has_the_markers_and_few_other_tokens(tmp_path):
    folder = tiny.write_safetensors(tmp_path / "m", **CODER)
    for path in (folder, tiny.write_gguf(tmp_path / "m.gguf", **CODER)):
        checkpoint = open_checkpoint(path)
        whole = checkpoint.load_tokenizer()
        abridged = checkpoint.load_abridged_tokenizer()
        assert abridged.size < 20
        assert abridged.added_tokens.keys() == whole.added_tokens.keys()
        assert (abridged.templates, abridged.named_tokens) == (whole.templates, whole.named_tokens)


@pytest.fixture
def readings(monkeypatch):
    """Has the name of each model whose headers were read."""
    names = []

    def counted(location, settings):
        names.append(location.path.name)
        return describe_stored(location, settings)

    monkeypatch.setattr(description_cache, "describe_stored", counted)
    return names


def test_a_description_is_kept_until_what_it_is_made_of_changes(
    disk, tiny_model, readings, monkeypatch
):
    folder = put(tiny_model, disk.models / "a/kept")

    def describe(**flags):
        inventory = inventory_of(tiny_model, **flags)
        return inventory.describe(inventory.find("kept"))

    first = describe()
    assert (describe(), len(readings)) == (first, 1)
    (file,) = (disk.cache / "descriptions").iterdir()
    stored = json.loads(file.read_text())
    for damaged in (stored | {"format": 0}, stored | {"description": {"context": "x"}}, "[["):
        readings.clear()
        file.write_text(json.dumps(damaged))
        assert (describe(), len(readings)) == (first, 1)
    monkeypatch.setattr(description_cache, "_code_version", lambda: "next")
    assert (describe(), len(readings)) == (first, 2)

    disk.config.write_text("[models.kept]\nmax_ctx = 300")
    inventory = inventory_of(tiny_model)
    age(disk.models)
    assert inventory.describe(inventory.find("kept")).context == 300
    readings.clear()
    (folder / "training.log").write_text("step 1")
    assert inventory.describe(inventory.find("kept")) and not readings
    (folder / "tokenizer_config.json").write_text("{}")
    assert inventory.describe(inventory.find("kept")).abilities == ("completion",)


def test_a_failure_is_remembered_until_the_file_is_whole(
    disk, tiny_model, gguf, readings, monkeypatch
):
    path = put(gguf, disk.models / "copying.gguf")
    path.write_bytes(gguf.read_bytes()[:-100])
    inventory = inventory_of(tiny_model)
    for _ in range(2):
        with pytest.raises(CheckpointError, match="cut off"):
            inventory.describe(inventory.find("copying"))
    assert len(readings) == 1
    with monkeypatch.context() as patch:
        path.write_bytes(gguf.read_bytes()[:-50])
        patch.setattr("time.sleep", lambda _: path.write_bytes(gguf.read_bytes()[:-20]))
        with pytest.raises(CheckpointError, match="cut off"):
            inventory.describe(inventory.find("copying"))
        assert len(readings) == 1
    shutil.copy(gguf, path)
    assert inventory.describe(inventory.find("copying")).format == "gguf"


def test_describing_leaves_no_memory_and_keeps_its_warnings_for_the_load(
    disk, tiny_model, capsys, monkeypatch
):
    weights = tiny.write_gguf(disk.root / "m.gguf", template="").read_bytes()
    pull(disk.ollama, f"{LIBRARY}/muted/latest", model=weights, system=b"Be kind.")
    inventory = inventory_of(tiny_model)
    graphs = []

    def graph_at(*arguments, build=describing.graph_at):
        model_graph = build(*arguments)
        graphs.append(weakref.ref(model_graph.checkpoint))
        return model_graph

    monkeypatch.setattr(describing, "graph_at", graph_at)
    gc.disable()
    try:
        inventory.describe(inventory.find("muted"))
        assert graphs[0]() is None
    finally:
        gc.enable()
    assert not capsys.readouterr().err
    load_served(inventory.find("muted").settings).close()
    assert "system prompt of Ollama's muted:latest" in capsys.readouterr().err


def test_no_request_reaches_the_hub(disk, tiny_model, monkeypatch):
    several.write_models(disk.models, ["alpha", "beta"])
    remote = disk.root / "remote"
    for name in ("drafter", "partial", "absent"):
        put(tiny_model, remote / "far" / name)
    weights = put(tiny_model, disk.models / "far/partial") / "model.safetensors"
    weights.rename(f"{weights}.0.partial")
    (remote / "far/seer").mkdir()
    seer = qwen_with_projector(remote / "far/seer/seer")
    put(seer, disk.models / "far/seer/seer.gguf")
    (disk.models / "far/seer/.listing").write_text("seer.gguf\nmmproj.gguf")
    tables = {"beta": 'draft = "far/drafter"', "half": 'model = "far/partial"'}
    tables["named"] = 'model = "acme/beta"\nmmproj = "far/seer"'
    disk.config.write_text("".join(f"[models.{name}]\n{keys}\n" for name, keys in tables.items()))

    with serving_hub(remote, monkeypatch) as hub, several.serving(disk.models) as server:
        assert len(several.statuses(server)) == 3
        for name in ("beta", "far/seer", "far/partial", "far/absent", "hf.co/far/absent:Q8_0"):
            server.chat(model=name, max_tokens=1)
        for name in ("half", "named"):
            refusal = server.post(CHAT, 400, model=name, messages=user("hi"))
            assert "lucebox pull" in refusal["error"]["message"]
        assert not hub.requests

        shutil.rmtree(disk.models / "acme")
        assert several.loaded(server) >= {"alpha", "beta"}
