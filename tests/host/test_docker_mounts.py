"""Tests which of the host's paths a container sees, and which it may write."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

from lucebox.cli.app import app
from lucebox.loader.find import DRAFT_FOLDER, SCORER_FOLDER
from lucebox.settings import Settings, load_settings
from lucebox.settings.environment import ALIASES
from lucebox.settings.load import is_path
from support.containers import flag_values, touch

WRITABLE = ("models", "cache_dir", "kv_cache_dir")
CHECKPOINTS = ("model", "mmproj", "draft", "prefill_drafter")
READ_ONLY = (*CHECKPOINTS, "model_cards_dir", "chat_template_file")
SUBFOLDERS = {"draft": DRAFT_FOLDER, "prefill_drafter": SCORER_FOLDER}


def link(path, target):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.symlink_to(target)
    return path


def snapshot(cache, *names):
    """Writes a repository into the cache as the hub's client lays it out."""
    repository = cache / "models--owner--name"
    for number, name in enumerate(names):
        touch(repository / f"blobs/{number}")
        link(repository / "snapshots/abc" / name, f"../../blobs/{number}")
    return repository / "snapshots/abc"


def test_a_model_in_an_inline_table_is_mounted(host, user, container):
    model = touch(user / "a.gguf")
    host.write_config(f'runtime = "docker"\nmodel = {{model = "{model}"}}')
    assert container("serve").access(load_settings().model) == "ro"


def test_paths_that_settings_or_arguments_name_are_mounted(host, docker, tiny_model, monkeypatch):
    host.write_config('runtime = "docker"\nkv-cache-dir = "kv"')
    monkeypatch.chdir(tiny_model.parent)
    argv = shlex.split(docker("print-run", "./tiny").stdout)
    kv = host.config.parent / "kv"
    assert {f"{kv}:{kv}", f"{tiny_model}:{tiny_model}:ro"} <= set(flag_values(argv, "--volume"))
    assert argv[-1] == str(tiny_model)


def test_no_path_setting_is_forgotten():
    """A new setting that takes text must be named here, and a path in share/host/paths.sh too."""
    no_paths = {"device", "target_device", "draft_device", "kernels", "prefill_curve", "host"}
    no_paths |= {"model_name", "api_key", "image", "container"}
    no_paths |= {"prefix_cache_budget", "kv_cache_budget", "expert_cache"}
    properties = Settings.model_json_schema()["properties"]
    texts = {
        name
        for name, schema in properties.items()
        for kind in schema.get("anyOf", [schema])
        if kind.get("type") == "string" and "enum" not in kind
    }
    assert texts - no_paths == {*WRITABLE, *READ_ONLY}
    assert set(filter(is_path, properties)) == {*WRITABLE, *READ_ONLY} - set(CHECKPOINTS)


@pytest.mark.parametrize("way", ["config", "variable", "alias", "flag", "flag="])
@pytest.mark.parametrize("spelling", ["absolute", "relative", "tilde"])
def test_every_path_setting_is_mounted(host, user, container, monkeypatch, way, spelling):
    monkeypatch.delenv("LUCEBOX_MODELS")
    monkeypatch.chdir(touch(user / "work/file").parent)
    paths = {name: user / f"my {name}" for name in (*WRITABLE, *READ_ONLY)}
    for name in READ_ONLY:
        touch(paths[name] if name.endswith("_file") else paths[name] / "config.json")

    keys = ['runtime = "docker"']
    flags = []
    for name, path in paths.items():
        start = Path.cwd()
        if way == "config":
            start = paths["models"] / SUBFOLDERS.get(name, "")
            start = start if name in CHECKPOINTS else host.config.parent
            start.mkdir(parents=True, exist_ok=True)
        spellings = {"relative": os.path.relpath(path, start), "tilde": f"~/{path.name}"}
        value = spellings.get(spelling, str(path))
        flag = f"--{name.replace('_', '-')}"
        if way == "config":
            keys.append(f'{name} = "{value}"')
        elif way == "alias" and name in ALIASES:
            monkeypatch.setenv(ALIASES[name], value)
        elif way in ("variable", "alias"):
            monkeypatch.setenv(f"LUCEBOX_{name.upper()}", value)
        elif name == "model":
            flags.append(value)
        else:
            flags += [flag, value] if way == "flag" else [f"{flag}={value}"]
    host.write_config("\n".join(keys))

    inside = container("serve", *flags)
    expected = dict.fromkeys(WRITABLE, "rw") | dict.fromkeys(READ_ONLY, "ro")
    assert {name: inside.access(path) for name, path in paths.items()} == expected

    # Python must find the same paths from these arguments and variables, in another folder.
    argv = inside.argv[inside.argv.index("serve") + 1 :]
    given = typer.main.get_command(app).commands["serve"].make_context("serve", argv).params
    monkeypatch.chdir("/")
    for name, value in inside.variables.items():
        monkeypatch.setenv(name, value)
    settings = load_settings(**{name: given[name] for name in paths})
    for name, path in paths.items():
        start = settings.models / SUBFOLDERS.get(name, "")
        found = start / Path(getattr(settings, name)).expanduser()
        assert found.resolve() == path and inside.access(found) == expected[name]


@pytest.mark.parametrize("command", ["serve", "configure", "download-models", "bench"])
def test_the_model_is_told_from_the_values_of_flags(user, container, command):
    model = touch(user / "tiny/config.json").parent
    argv = []
    for option in typer.main.get_command(app).commands[command].params:
        if getattr(option, "is_flag", False):
            for flag in (*option.opts, *option.secondary_opts):
                argv += [flag, "tiny"]
    inside = container(command, "--model-name", "tiny", *argv, "tiny")
    anchored = [str(model) if arg == "tiny" else arg for arg in (*argv, "tiny")]
    assert inside.argv[-len(anchored) - 2 :] == ["--model-name", "tiny", *anchored]


def test_a_checkpoint_comes_with_all_its_files(user, container):
    parts = [touch(user / f"split/a [b]-0000{n}-of-00002.gguf") for n in (1, 2)]
    neighbour = touch(user / "split/private.txt")
    shard = touch(user / "st/model.safetensors")
    config = touch(user / "st/config.json")
    quant = touch(user / "quants/Q8_0/a-Q8_0.gguf")
    inside = container("serve", parts[1], "--draft", shard, "--prefill-drafter", "quants:Q8_0")
    assert {inside.access(path) for path in (*parts, shard, config, quant)} == {"ro"}
    assert inside.access(neighbour) is None
    assert inside.argv[-1] == f"{user}/quants:Q8_0"


def test_a_gguf_file_comes_with_the_projectors_near_it(user, container):
    model = touch(user / "my gguf/Q8_0/a-Q8_0.gguf")
    names = ("Q8_0/a.MMPROJ-f16.gguf", "mmproj-F16.gguf", "mmproj/F32.gguf")
    projectors = [touch(user / "my gguf" / name) for name in names]
    others = [touch(user / "my gguf" / name) for name in ("b.gguf", "b/mmproj.gguf")]
    touch(user / "auto")
    inside = container("serve", model, "--mmproj", "auto")
    assert {inside.access(path) for path in projectors} == {"ro"}
    assert not any(map(inside.access, others)) and inside.argv[-1] == "auto"


@pytest.mark.parametrize("way", ["default", "variable", "blob"])
def test_ollamas_store_is_found_inside_but_not_its_key(user, container, monkeypatch, way):
    store = user / (".ollama/models" if way == "default" else "elsewhere/models")
    key = touch(store.parent / "id_ed25519")
    manifest = touch(store / "manifests/registry.ollama.ai/library/tiny/1b")
    weights, params = (touch(store / f"blobs/sha256-{digit}") for digit in "01")
    if way == "variable":
        monkeypatch.setenv("OLLAMA_MODELS", "elsewhere/models")
    inside = container("serve", weights if way == "blob" else "tiny:1b")
    assert all(inside.access(path) == "ro" for path in (manifest, weights, params))
    assert not inside.access(key)
    assert inside.variables.get("OLLAMA_MODELS") == (str(store) if way == "variable" else None)


def test_check_gets_its_model(host, container):
    config = touch(host.folder / "elsewhere/config.json")
    modelopt = touch(config.with_name("hf_quant_config.json"))
    inside = container("check", "--json", "../elsewhere/config.json")
    assert inside.access(inside.argv[-1]) == inside.access(modelopt) == "ro"


def test_ids_and_names_in_the_models_folder_stay_as_they_are(host, user, container):
    file = touch(host.models / "owner/name/a.gguf")
    touch(user / "none")
    argv = ["owner/name:Q8_0", "--draft", "none", "--prefill-drafter=small.gguf"]
    inside = container("serve", *argv)
    assert inside.argv[-4:] == argv and inside.access(file) == "rw"


def test_the_configured_model_keeps_its_spelling(host, user, container, monkeypatch):
    """With another spelling, the context and drafter that were fitted to it would not apply."""
    model = touch(user / "a.gguf")
    host.write_config('runtime = "docker"\nmodel = "~/a.gguf"')
    monkeypatch.setenv("LUCEBOX_MODEL", "~/a.gguf")
    inside = container("serve")
    assert inside.variables["LUCEBOX_MODEL"] == "~/a.gguf" and inside.access(model) == "ro"


@pytest.mark.parametrize("cache", [".cache/huggingface/hub", "another cache"])
@pytest.mark.parametrize("way", ["folder", "file", "link", "link in models", "file in models"])
def test_the_links_of_a_snapshot_lead_somewhere(host, user, container, cache, way):
    names = ["a-00001-of-00002.gguf", "a-00002-of-00002.gguf"]
    folder = snapshot(user / cache, *names)
    if way == "link":
        folder = link(user / "deep/down/model", folder)
    elif way == "link in models":
        folder = link(host.models / "owner/name", folder)
    elif way == "file in models":
        for name in names:
            link(host.models / name, folder / name)
        folder = host.models
    model = folder / names[0] if way.startswith("file") else folder
    inside = container("serve", "owner/name" if way == "link in models" else model)
    assert [inside.access(folder / name) for name in names] == ["ro", "ro"]


def test_nested_paths_keep_their_own_access(host, user, container):
    model = touch(host.models / "tiny/config.json").parent
    cards = touch(user / "cards/card.json").parent
    kv = link(cards / "kv", touch(user / "disk/file").parent) / "new"
    flags = "--cache-dir", model / "cache", "--model-cards-dir", cards, "--kv-cache-dir", kv
    inside = container("serve", model, *flags)
    paths = host.models, model, model / "cache", cards, kv
    assert list(map(inside.access, paths)) == ["rw", "ro", "rw", "ro", "rw"]
    assert container("serve", host.models).access(host.models) == "rw"


def test_a_path_may_hold_a_colon(user, container):
    model = touch(user / 'a:b,"c".gguf')
    kv = user / "12:30"
    inside = container("serve", model, "--kv-cache-dir", kv)
    assert (inside.access(model), inside.access(kv)) == ("ro", "rw")


def test_only_the_writable_folders_in_force_are_made(user, container, monkeypatch):
    monkeypatch.setenv("LUCEBOX_KV_CACHE_DIR", "beaten")
    container("serve", "--kv-cache-dir", "kv", "--model-cards-dir", "typo", "./typo.gguf")
    assert [path.name for path in user.iterdir()] == ["kv"]


def test_a_folder_that_cannot_be_made_is_named_and_can_be_mended(host, user, docker):
    folder = touch(user / "file") / "kv"
    host.write_config(f'runtime = "docker"\nkv_cache_dir = "{folder}"')
    error = docker("serve", status=1).stderr
    assert f"cannot make the folder {folder} for kv_cache_dir: Not a directory" in error
    docker("config", "set", "kv_cache_dir", "")


def test_other_commands_get_their_paths_too(host, user, container):
    model = touch(host.folder / "elsewhere/a.gguf")
    inside = container("download-models", "../elsewhere/a.gguf", "--models=../big disk")
    assert inside.argv[-2:] == [str(model), f"--models={host.folder}/big disk"]
    paths = model, host.folder / "big disk", host.config, user
    assert list(map(inside.access, paths)) == ["ro", "rw", "rw", "rw"]
    inside = container("config", "set", "model", "../elsewhere/a.gguf")
    assert inside.argv[-1] == str(model) and inside.access(model) == "ro"


def test_a_linked_config_is_read_and_rewritten(host, container):
    dotfiles = host.folder / "dotfiles"
    dotfiles.mkdir()
    link(host.config, host.config.rename(dotfiles / "lucebox.toml"))
    assert container("serve").access(host.config) == "ro"
    inside = container("config", "set", "port", "9000")
    assert (inside.access(host.config), inside.access(dotfiles)) == ("rw", "rw")


@pytest.mark.parametrize("command", ["serve", "download-models"])
@pytest.mark.parametrize(
    "variables",
    [
        {},
        {"XDG_CACHE_HOME": "${HOME}/my cache"},
        {"HF_HOME": "~/hub home", "XDG_CACHE_HOME": "unused"},
        {"HUGGINGFACE_HUB_CACHE": "old", "HF_TOKEN_PATH": "$HOME/secrets/hub"},
        {"HF_HUB_CACHE": "new", "HUGGINGFACE_HUB_CACHE": "unused"},
    ],
)
def test_the_hubs_cache_and_login_are_found_inside(container, monkeypatch, command, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    ask = "from huggingface_hub.constants import *; print(HF_HUB_CACHE, HF_TOKEN_PATH, sep='\\n')"
    answer = subprocess.check_output([sys.executable, "-c", ask], text=True)
    cache, token = (Path(line).absolute() for line in answer.splitlines())
    file = snapshot(cache, "a.gguf") / "a.gguf"
    touch(token).write_text("hf_sesame")

    inside = container(command)
    assert inside.variables["HF_HUB_CACHE"] == str(cache) and inside.access(file) == "ro"
    assert inside.variables["HF_TOKEN_PATH"] == str(token) and inside.access(token) == "ro"
    assert "HF_HOME" not in inside.variables and "sesame" not in str(inside.argv)


def test_the_paths_of_a_models_own_table_are_mounted(host, user, container):
    model = touch(user / "a.gguf")
    template = touch(host.config.parent / "a.jinja")
    table = f'model = "{model}"\nchat_template_file = "a.jinja"\nkv_cache_dir = "~/kv"'
    host.write_config(f'runtime = "docker"\n[models.mine]\n{table}')
    inside = container("serve")
    assert [inside.access(path) for path in (model, template, user / "kv")] == ["ro", "ro", "rw"]
    assert container("config", "set", "model", "a.gguf", "--model", "mine").argv[-3] == str(model)
