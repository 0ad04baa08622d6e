"""Which models exist, and the names that find them in a request and on the command line."""

import json
import os
import shutil
import time
from types import SimpleNamespace

import pytest

from lucebox.checkpoint.locate import locate, offline
from lucebox.errors import CheckpointError, RequestError
from lucebox.inventory import inventory as inventory_module
from lucebox.inventory.tables import with_own_table
from lucebox.loader.find import find_draft, find_model, find_towers
from lucebox.settings import load_settings
from support import pooling, vision, vision_gguf
from support.hub import serving_hub
from support.stores import LIBRARY, age, cache_on_hub, ids, inventory_of, pull, put

Q4 = "acme/tiny-GGUF/tiny-Q4_K_M.gguf"
Q8 = "acme/tiny-GGUF/tiny-Q8_0.gguf"


@pytest.fixture
def full(disk, tiny_model, gguf):
    for name in ("acme/alpha", "acme/twin", "other/twin", "loose"):
        put(tiny_model, disk.models / name)
    for name in (Q4, Q8):
        put(gguf, disk.models / name)
    for manifest in ("llama/latest", "qwen/8b"):
        pull(disk.ollama, f"{LIBRARY}/{manifest}", model=gguf.read_bytes())
    cache_on_hub(disk.hub, "far/cached", tiny_model.iterdir())
    return disk


def test_each_id_is_short_and_means_the_same_model_on_the_command_line(full):
    inventory = inventory_of("acme/alpha")
    assert ids(inventory) == [
        *("alpha", "acme/twin", "cached", "llama:latest", "loose", "other/twin", "qwen:8b"),
        *("tiny-Q4_K_M", "tiny-Q8_0"),
    ]
    for entry in inventory.entries():
        assert inventory.find(entry.name) == entry
        assert locate(entry.name, full.models) == find_model(entry.settings)


def test_a_model_has_many_spellings(full):
    inventory = inventory_of("acme/alpha")
    spellings = {
        "alpha": ["ALPHA", "alpha:latest", "acme/alpha", "hf.co/Acme/Alpha:latest"],
        "tiny-Q8_0": [Q8, "acme/tiny-GGUF:q8_0", "hf.co/acme/tiny-GGUF:Q8_0", "Tiny Model:Q8_0"],
        "tiny-Q4_K_M": ["acme/tiny-GGUF", "tiny-gguf", "Tiny Model"],
        "llama:latest": ["llama", "Library/Llama", f"{LIBRARY}/llama:latest"],
        "cached": ["far/cached", "https://huggingface.co/far/cached/tree/main"],
    }
    for name, others in spellings.items():
        assert [inventory.find(other).name for other in others] == [name] * len(others)


def test_a_clients_name_is_no_path(full, tiny_model, monkeypatch):
    monkeypatch.chdir(tiny_model.parent)
    inventory = inventory_of("acme/alpha")
    paths = [str(tiny_model), "tiny", "./tiny", "acme/../loose", str(full.models / "loose")]
    for name in [*paths, "", "\0", ":latest", "qwen", "acme/tiny-GGUF:Q2_K", "claude-sonnet-4"]:
        assert inventory.find(name) is None


def test_an_ambiguous_name_is_the_default_or_an_error(full):
    assert inventory_of("other/twin", model_name="x").find("twin").name == "x"
    assert inventory_of("acme/tiny-GGUF:Q8_0").find("acme/tiny-GGUF").name == "Tiny Model"
    with pytest.raises(RequestError, match="one of acme/twin, other/twin"):
        inventory_of("alpha").find("twin")
    with pytest.raises(CheckpointError, match="one of acme/twin, other/twin"):
        locate("twin", full.models)


def test_the_default_is_listed_once_however_it_was_named(full):
    count = len(ids(inventory_of("acme/alpha")))
    (full.root / "link").symlink_to(full.models / "loose")
    blob = next((full.ollama / "blobs").iterdir())
    for model in ("alpha", full.models / Q8, full.root / "link", "llama", blob, "far/cached"):
        assert len(ids(inventory_of(model))) == count
    renamed = inventory_of("acme/alpha", model_name="loose")
    assert ids(renamed)[0] == "loose" and len(set(ids(renamed))) == count
    assert renamed.find("alpha") is renamed.default
    assert all(renamed.find(entry.name) == entry for entry in renamed.entries())
    alone = inventory_of("acme/alpha", on_demand=False)
    assert (ids(alone), alone.find("loose")) == (["alpha"], None)


def test_only_whole_models_count_and_links_are_followed(disk, tiny_model, gguf):
    models = disk.models
    for name in ("draft/a/b", "scorer/a/b", ".hidden/model", "a/partial", "a/whisper"):
        put(tiny_model, models / name)
    (models / "a/partial/model.safetensors").rename(
        models / "a/partial/model.safetensors.0.partial"
    )
    for name in ("mmproj-F16", "mtp-tiny", "._tiny", "split-00001-of-00002"):
        put(gguf, models / f"a/files/{name}.gguf")
    put(tiny_model / "model.safetensors", models / "a/head/model_mtp.safetensors")
    (models / "a/whisper/config.json").write_text(json.dumps({"model_type": "whisper"}))
    cache_on_hub(disk.hub, "far/whisper", (models / "a/whisper").iterdir())
    shutil.rmtree(models / "a/whisper")
    dense = pooling.write(models / "a", "bert-dense")
    put(tiny_model, disk.root / "elsewhere/owner/linked")
    links = {"owner": "../elsewhere/owner", "file.gguf": gguf, "same": dense}
    links |= {"a/loop": "..", "self": "self", "dangling.gguf": "gone"}
    for name, target in links.items():
        (models / name).symlink_to(target)
    os.mkfifo(models / "pipe.gguf")
    put(tiny_model, models / os.fsdecode(b"caf\xe9"))
    inventory = inventory_of(tiny_model)
    assert ids(inventory) == ["tiny", "bert-dense", r"caf\xe9", "linked", "Tiny Model"]
    assert inventory.find("same").name == "bert-dense"


def test_the_disk_is_read_again_only_after_a_change(full, gguf, monkeypatch):
    inventory = inventory_of("acme/alpha")
    scans = []
    scan = inventory_module.Roster
    monkeypatch.setattr(inventory_module, "Roster", lambda *a: scans.append(a) or scan(*a))
    assert inventory.find("alpha") and not scans
    changes = {
        "tiny-F16": lambda: put(gguf, full.models / "acme/tiny-GGUF/F16/tiny-F16.gguf"),
        "qwen:1b": lambda: pull(full.ollama, f"{LIBRARY}/qwen/1b", model=b"new"),
        "far/new": lambda: cache_on_hub(full.hub, "far/new", [gguf]),
    }
    for name, change in changes.items():
        age(full.root)
        scans.clear()
        assert (inventory.find(name), inventory.find(name), len(scans)) == (None, None, 1)
        change()
        assert inventory.find(name)
    age(full.root)
    key = inventory.find("tiny-Q8_0").key
    (full.models / Q4).unlink()
    assert inventory.find("tiny-Q4_K_M") is None
    assert inventory.find("tiny-Q8_0").key == key


def test_a_growing_file_or_a_large_folder_is_not_read_for_each_request(full, gguf, monkeypatch):
    inventory = inventory_of("acme/alpha")
    age(full.root)
    entry = inventory.find("tiny-Q8_0")
    with (full.models / Q4).open("ab") as file:
        file.write(b"more")
    assert inventory.find("tiny-Q8_0") is entry

    now = time.monotonic()
    monkeypatch.setattr(inventory_module, "MANY_FILES", 5)
    monkeypatch.setattr(inventory_module, "time", SimpleNamespace(monotonic=lambda: now))
    inventory.find("new")
    put(gguf, full.models / "new.gguf")
    assert not inventory.find("new")
    now += 3600
    assert inventory.find("new")


TABLES = """
[model]
model = "acme/alpha"
quant = "q4_k"
[models."acme/tiny-GGUF"]
max_ctx = 1000
[models."hf.co/acme/tiny-GGUF:Q8_0"]
max_ctx = 2000
[models.ALPHA]
max_ctx = 3000
[models.short]
model = "alpha"
max_ctx = 4000
[models.loose]
model = "loose"
max_ctx = 5000
[models.qwen8b]
max_ctx = 6000
"""


def test_each_table_reaches_its_model(full, capsys):
    full.config.write_text(TABLES)
    expected = {"tiny-Q4_K_M": 1000, "tiny-Q8_0": 2000, "alpha": 3000, "short": 4000, "loose": 5000}
    for default in (None, "Short", full.models / "loose", "llama", full.models / "acme/alpha"):
        entries = inventory_of(default).entries()
        assert len(entries) == 10
        assert {e.name: e.settings.max_ctx for e in entries if e.settings.max_ctx} == expected
        assert [e.name for e in entries if e.settings.quant == "q4_k"] == ["alpha"]
    (warning,) = capsys.readouterr().err.splitlines()
    assert "[models.qwen8b] in config.toml is not used" in warning and "mean qwen:8b" in warning


def test_a_table_reaches_a_default_that_lies_elsewhere_or_on_the_hub(disk, gguf):
    disk.config.write_text('[models."tiny model"]\nmax_ctx = 900\n[models.far]\nmax_ctx = 800')
    assert with_own_table(load_settings(model=str(gguf))).max_ctx == 900
    assert with_own_table(load_settings(model="hf.co/owner/far:Q8_0")).max_ctx == 800


@pytest.mark.parametrize("name", ["Tiny Model", "tiny-Q4_K_M", "tiny-GGUF:q4_k_m", Q4])
def test_a_table_counts_before_the_first_download_as_after_it(disk, gguf, monkeypatch, name):
    for file in (Q4, Q8):
        put(gguf, disk.root / "remote" / file)
    disk.config.write_text(f'[models."{name}"]\nmax_ctx = 900')
    settings = load_settings(model="acme/tiny-GGUF")
    with serving_hub(disk.root / "remote", monkeypatch):
        assert with_own_table(settings, may_ask_hub=True).max_ctx == 900
    put(gguf, disk.models / Q4)
    assert with_own_table(settings).max_ctx == 900


def test_a_quants_table_beats_its_repositorys_even_if_it_is_the_only_quant(full):
    full.config.write_text(TABLES)
    (full.models / Q4).unlink()
    assert with_own_table(load_settings(model="acme/tiny-GGUF")).max_ctx == 2000


def test_an_id_in_another_case_starts_no_download(full):
    with offline():
        assert locate("ACME/Tiny-gguf:q8_0", full.models).path == full.models / Q8
        assert locate("hf.co/Far/Cached", full.models).name == "cached"


def test_another_default_does_not_take_the_configured_models_own_name(full):
    for name, expected in {"alpha": None, "house": "house"}.items():
        full.config.write_text(f'[model]\nmodel = "acme/alpha"\n[server]\nmodel_name = "{name}"')
        assert with_own_table(load_settings(model="loose")).model_name == expected
        assert inventory_of("loose").find("alpha").settings.model == "acme/alpha"


def test_the_configured_name_stands_for_the_configured_model(full):
    full.config.write_text('[model]\nmodel = "other/twin"\n[server]\nmodel_name = "house"')
    assert with_own_table(load_settings(model="house")).model == "other/twin"


def test_a_name_serves_for_a_drafter_and_keeps_its_tower(full, tiny_model, tmp_path):
    put(tiny_model, full.models / "draft/acme/small")
    for name, path in {"small": "draft/acme/small", "alpha": "acme/alpha"}.items():
        assert find_draft(load_settings(draft=name)).path == full.models / path
    source = vision.write_smolvlm(tmp_path / "source")
    model = vision_gguf.write_language_model(tmp_path / "seer-F32.gguf", source)
    cache_on_hub(full.hub, "far/seer", [model])
    tower = full.models / "far/seer/mmproj.gguf"
    put(vision_gguf.write_mmproj(tmp_path / "p.gguf", source), tower)
    for settings in (load_settings(model="seer"), load_settings(model="alpha", mmproj="seer")):
        assert [each.path for each in find_towers(settings, find_model(settings))] == [tower]


def test_a_path_beats_a_name_and_a_typo_gets_a_suggestion(full, tiny_model, monkeypatch):
    with pytest.raises(CheckpointError, match=r"did you mean alpha\?"):
        locate("alhpa", full.models)
    with pytest.raises(CheckpointError, match="did you mean tiny-Q"):
        locate("tinu-q", full.models)
    with pytest.raises(CheckpointError, match="named as on Hugging Face"):
        locate("mistral:7b", full.models)
    monkeypatch.chdir(put(tiny_model, full.root / "here/alpha").parent)
    assert locate("alpha", full.models).path == full.root / "here/alpha"
    (full.root / "here/cached").mkdir()
    with pytest.raises(CheckpointError, match="holds no model"):
        locate("cached", full.models)
