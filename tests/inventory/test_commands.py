"""`pull`, `ls` and `rm`, judged by what lies on the disk before and after."""

import json
import os
import shutil
import socket
from pathlib import Path

import pytest
from typer.testing import CliRunner

from lucebox.cli import models as models_module
from lucebox.cli.app import app
from lucebox.errors import LuceboxError
from lucebox.files import locked
from support import several, tiny, vision, vision_gguf
from support.hub import serving_hub
from support.stepping import load
from support.stores import LIBRARY, cache_on_hub, pull, put


@pytest.fixture(autouse=True)
def _own_port(monkeypatch):
    """`rm` looks for a server at the configured port, where this socket does not listen."""
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        monkeypatch.setenv("LUCEBOX_PORT", str(reserved.getsockname()[1]))
        yield


def run(*arguments, status=0):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result


def listed():
    return {row["name"]: row for row in json.loads(run("ls", "--json").stdout)["models"]}


def files_in(folder):
    return {path: path.stat().st_size for path in folder.rglob("*") if path.is_file()}


def bytes_in(*folders):
    return sum(size for folder in folders for size in files_in(folder).values())


def convert(model):
    load(model, quant="q8_0").close()


@pytest.fixture(scope="module")
def seer_repository(tmp_path_factory):
    folder = tmp_path_factory.mktemp("seer")
    source = vision.write_smolvlm(tmp_path_factory.mktemp("source"))
    put(
        vision_gguf.write_language_model(folder / "seer-Q4_K_M.gguf", source),
        folder / "Q8_0/seer-Q8_0.gguf",
    )
    vision_gguf.write_mmproj(folder / "mmproj-F32.gguf", source)
    return folder


def test_quants_share_their_tower_until_the_last_is_removed(disk, seer_repository, monkeypatch):
    put(seer_repository, disk.root / "remote/far/seer-GGUF")
    with serving_hub(disk.root / "remote", monkeypatch):
        first = run("pull", "hf.co/far/seer-GGUF:latest").stdout.partition(" is ready")[0]
        assert list(listed()) == [first]
        assert "`lucebox run seer-Q8_0`" in run("pull", "hf.co/far/seer-GGUF:Q8_0").stdout
    folder = disk.models / "far/seer-GGUF"
    assert "vision" in listed()["seer-Q8_0"]["abilities"]
    with pytest.raises(LuceboxError, match="one of seer-Q4_K_M, seer-Q8_0"):
        run("rm", "far/seer-GGUF")
    with pytest.raises(LuceboxError, match="fits several models"):
        run("rm", folder)
    with pytest.raises(LuceboxError, match="there is no model"):
        run("rm", folder.parent)
    run("rm", "far/seer-GGUF:q8_0")
    assert {each.name for each in folder.iterdir()} == {
        ".listing",
        "mmproj-F32.gguf",
        "seer-Q4_K_M.gguf",
    }
    assert listed()[first]["bytes"] == bytes_in(folder)
    run("rm", first)
    assert not list(disk.models.iterdir()) and not files_in(disk.cache)


def test_pull_explains_ollamas_names_and_alone_means_the_image(disk, gguf, monkeypatch):
    with pytest.raises(LuceboxError, match=r"Hugging Face.*`ollama pull llama3\.2`"):
        run("pull", "llama3.2")
    pull(disk.ollama, f"{LIBRARY}/llama3.2/latest", model=gguf.read_bytes())
    assert run("pull", "llama3.2").stdout.startswith("llama3.2:latest is ready")

    def exec_host_command(argv):
        print(argv)
        raise SystemExit

    monkeypatch.setattr(models_module, "exec_host_command", exec_host_command)
    assert run("pull").stdout == "['pull']\n"


def test_ls_accounts_for_every_byte_and_rm_frees_them_all(disk, tiny_model, gguf):
    several.write_models(disk.models, ["alpha", "embedder"])
    for name in ("draft/acme/alpha", "acme/gone", "acme/half"):
        put(tiny_model, disk.models / name)
    convert("acme/alpha")
    convert("acme/gone")
    shutil.rmtree(disk.models / "acme/gone")
    weights = disk.models / "acme/half/model.safetensors"
    weights.rename(f"{weights}.0123456789ab.partial")
    put(gguf, disk.models / "acme/big/big-Q8_0-00001-of-00002.gguf")
    put(gguf, disk.models / "acme/big/big-Q8_0-00002-of-00002.gguf.0.partial")
    put(gguf, disk.models / "acme/tower/mmproj.gguf")
    (disk.models / "broken.gguf").write_bytes(b"junk")

    rows = listed()
    assert {name: (row["kind"], row["status"]) for name, row in rows.items()} == {
        "alpha": ("completion", "ready"),
        "embedder": ("embedding", "ready"),
        "broken": ("model", "refused"),
        "acme/half": ("model", "incomplete"),
        "acme/big/big-Q8_0-00001-of-00002.gguf": ("model", "incomplete"),
        "acme/tower/mmproj.gguf": ("tower", "ready"),
        "draft/acme/alpha": ("drafter", "ready"),
        "quantized/gone": ("converted", "unused"),
    }
    quantized = disk.cache / "quantized"
    assert sum(row["bytes"] for row in rows.values()) == bytes_in(disk.models, quantized)
    assert rows["alpha"]["converted_bytes"] * 2 == bytes_in(quantized)
    table = run("ls").stdout
    assert "chat, tools" in table and "broken.gguf is not a GGUF file" in table

    before = files_in(disk.root)
    with pytest.raises(LuceboxError, match="no model 'alhpa'; did you mean alpha"):
        run("rm", "embedder", "alhpa")
    assert files_in(disk.root) == before
    assert (
        f"freed {rows['alpha']['bytes'] / 1000:.1f} kB" in run("rm", "alpha", "acme/alpha").stdout
    )
    run("rm", "gone", "acme/big:Q8_0", "half")
    run("rm", *listed())
    assert not list(disk.models.iterdir()) and not files_in(disk.cache)


def test_rm_deletes_nothing_outside_our_folders(disk, tiny_model, gguf):
    outside = disk.root / "outside"
    for name in ("linked", "owner/beyond", "dotted"):
        put(tiny_model, outside / name)
    disk.models.mkdir()
    for name in ("linked", "owner", put(gguf, outside / "file.gguf").name):
        (disk.models / name).symlink_to(outside / name)
    pull(disk.ollama, f"{LIBRARY}/llama/latest", model=gguf.read_bytes())
    snapshot = cache_on_hub(disk.hub, "far/cached", tiny_model.iterdir())
    dotted = disk.models / "../outside/dotted"
    for model in ("linked", "beyond", "cached", dotted):
        convert(model)
    before = [files_in(folder) for folder in (outside, disk.ollama, disk.hub)]

    remainders = {
        "linked": outside / "linked",
        "file.gguf": outside / "file.gguf",
        "beyond": outside / "owner/beyond",
        "cached": snapshot.parent.parent,
        dotted: outside / "dotted",
    }
    for name, remainder in remainders.items():
        assert f"delete {remainder} to" in run("rm", name).stdout
    assert "`ollama rm llama:latest`" in run("rm", "llama", status=1).stdout
    for name in ("../outside/dotted", "", "acme/..", disk.root):
        with pytest.raises(LuceboxError, match="there is no model"):
            run("rm", name)
    assert [files_in(folder) for folder in (outside, disk.ollama, disk.hub)] == before
    assert [each.name for each in disk.models.iterdir()] == ["owner"]
    assert not files_in(disk.cache / "quantized")


def test_rm_keeps_the_users_files_and_a_links_target(disk, tiny_model, gguf):
    folder = put(tiny_model, disk.models / "acme/mine")
    (folder / "notes.txt").write_text("mine")
    put(gguf, folder / "mine-Q8_0.gguf")
    (disk.models / "alias").symlink_to(folder)
    before = files_in(folder)
    run("rm", "alias", "alias/mine-Q8_0.gguf", status=1)
    assert files_in(folder) == before and not (disk.models / "alias").is_symlink()
    run("rm", folder / "config.json")
    assert "this model's: notes.txt" in run("rm", "acme/mine").stdout
    assert list(files_in(disk.models)) == [folder / "notes.txt"]


def test_rm_refuses_a_download_in_progress_and_a_table(disk, tiny_model):
    folder = put(tiny_model, disk.models / "acme/busy")
    disk.config.write_text('[model]\nmodel = "busy"\n[models.fast]\nmodel = "acme/busy"')
    assert [(row["place"], row["configured"]) for row in listed().values()] == [
        ("models", True),
        ("config", False),
    ]
    with locked(folder), pytest.raises(LuceboxError, match="while a download runs"):
        run("rm", "busy")
    with pytest.raises(LuceboxError, match="remove its model, acme/busy"):
        run("rm", "fast")
    assert len(files_in(folder)) == len(files_in(tiny_model))
    warnings = run("rm", "busy").stderr
    assert "is the model in config.toml" in warnings and "[models.fast]" in warnings


def test_rm_unloads_the_model_and_never_a_default_of_the_same_name(disk, tiny_model):
    several.write_models(disk.models, ["alpha", "beta"])
    put(tiny_model, disk.models / "house")
    with several.serving(disk.models, model_name="house") as server:
        server.chat(model="beta", max_tokens=1)
        run("rm", "beta", "house", "--url", server.url)
        assert several.statuses(server) == {"house": "loaded"}
    assert [Path(row["path"]).name for row in listed().values()] == ["alpha"]


def test_other_programs_files_in_a_shared_folder_are_no_models(disk, tiny_model, gguf):
    theirs = [
        *("work/app/config.json", "work/torch/config.json", "work/torch/pytorch_model.bin"),
        *("comfy/models/loras/style.safetensors", "acme/tuned/adapter_model.safetensors"),
    ]
    folder = put(tiny_model, disk.models / "acme/tuned")
    for name in theirs:
        put(tiny_model / "config.json", disk.models / name)
    put(tiny_model / "tokenizer.json", disk.models / "acme/begun/tokenizer.json")
    put(gguf, disk.models / "lmstudio/owner/Text-GGUF/text-Q8_0.gguf")
    cache_on_hub(disk.hub, "far/cached", tiny_model.iterdir())
    assert {*listed()} == {"tuned", "acme/begun", "Tiny Model", "cached"}
    whole_disk = json.loads(run("ls", "--json", "--models", disk.hub).stdout)["models"]
    assert [row["place"] for row in whole_disk] == ["hub-cache"]

    put(gguf, disk.models / os.fsdecode(b"caf\xe9.gguf"))
    for name in (
        "owner",
        "draft",
        folder / "adapter_model.safetensors",
        f"{folder}/.",
        disk.models,
    ):
        with pytest.raises(LuceboxError, match="there is no model"):
            run("rm", name)
    run("rm", "tuned", "begun", "text-Q8_0", os.fsdecode(b"caf\xe9.gguf"))
    assert files_in(disk.models).keys() == {disk.models / name for name in theirs}


@pytest.mark.parametrize(
    ("tower", "neighbour", "is_named", "stays"),
    [
        ("mmproj-model-f16.gguf", None, False, False),
        ("mmproj-seer-F16.gguf", "other.gguf", False, False),
        ("mmproj-llava-F16.gguf", None, False, True),
        ("mmproj-F16.gguf", "other.gguf", False, True),
        ("mmproj-seer-F16.gguf", None, True, True),
    ],
)
def test_a_loose_tower_goes_only_if_it_is_surely_the_models(
    disk, gguf, seer_repository, tower, neighbour, is_named, stays
):
    folder = disk.models / "Downloads/files"
    put(seer_repository / "seer-Q4_K_M.gguf", folder / "seer-Q4_K_M.gguf")
    path = put(seer_repository / "mmproj-F32.gguf", folder / tower)
    if neighbour:
        put(gguf, folder / neighbour)
    if is_named:
        disk.config.write_text(f'[models.far]\nmodel = "{gguf}"\nmmproj = "{path}"')
    run("rm", "seer-Q4_K_M")
    assert path.exists() == stays


def test_rm_frees_a_download_that_was_cut_off_and_counts_no_hard_link(disk, gguf, monkeypatch):
    put(gguf, disk.root / "remote/far/cut-GGUF/cut-Q8_0.gguf")
    with serving_hub(disk.root / "remote", monkeypatch) as hub:

        def send_half(out, data):
            hub.refusals["file"].append((404, {}))
            out.write(data[: len(data) // 2])

        hub.send = send_half
        monkeypatch.setattr("time.sleep", lambda _: None)
        with pytest.raises(LuceboxError):
            run("pull", "far/cut-GGUF")
    assert [row["status"] for row in listed().values()] == ["incomplete"]
    run("rm", "far/cut-GGUF")
    assert not list(disk.models.iterdir())

    put(gguf, disk.root / "kept.gguf")
    (disk.models / "twice.gguf").hardlink_to(disk.root / "kept.gguf")
    assert "freed 0 bytes" in run("rm", "twice").stdout


def test_each_model_of_a_mixed_repository_goes_alone(disk, tiny_model, gguf, monkeypatch):
    folder = tiny.write_safetensors(disk.models / "acme/mix [1]*", shards=2)
    put(tiny_model, folder / "nested")
    put(gguf, folder / "mix-Q8_0.gguf")
    put(gguf, folder / "mix-Q8_0-long.gguf")
    tiny.write_gguf(folder / "mix-F32.gguf", split=12)
    (folder / "loop").symlink_to(disk.models)
    with monkeypatch.context() as patch, pytest.raises(LuceboxError, match="is read-only"):
        patch.setattr(os, "access", lambda path, _: path != folder)
        run("rm", "nested", "mix-Q8_0")
    owned = {
        "mix-Q8_0": "mix-Q8_0.gguf",
        next(folder.glob("*-00002-of-*.gguf")): "mix-F32-*",
        folder: "[ctm]o*",
        "mix-Q8_0-long": "*.gguf",
        "nested": "nested/*",
    }
    for name, pattern in owned.items():
        staying = files_in(folder).keys() - set(folder.glob(pattern))
        run("rm", name)
        assert files_in(folder).keys() == staying
    assert [each.name for each in folder.iterdir()] == ["loop"]


def test_check_of_a_name_does_not_ask_the_hub(disk, tiny_model, monkeypatch):
    put(tiny_model, disk.models / "acme/here")
    with serving_hub(disk.root / "remote", monkeypatch) as hub:
        assert run("check", "here").stdout.startswith("fits")
        assert not hub.requests
