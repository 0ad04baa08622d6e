"""A tower is downloaded with its model, or for a download that was made without it."""

import json
import shutil
import socket
import threading
from contextlib import closing

import pytest
from huggingface_hub import constants

from lucebox.checkpoint import retry
from lucebox.checkpoint.download import FileDownload
from lucebox.checkpoint.shards import INDEX_FILE
from lucebox.errors import CheckpointError
from lucebox.host.downloads import download
from lucebox.host.model_check import check_model
from lucebox.loader import fetch_tower
from lucebox.settings import load_settings
from support import tiny, vision, vision_gguf
from support.hub import point_at, serving_hub
from support.loading import free_port
from support.machines import MACHINES
from support.stepping import load

MODEL = "m-Q4_K_M.gguf"
TOWER_SHARD = "vision.safetensors"
SMALL_FILES = {"preprocessor_config.json", "processor_config.json"}


def write_with_tower_apart(folder):
    tensors = vision.weights()
    parts = {
        "text.safetensors": [n for n in tensors if "text_model" in n or n.startswith("lm_head")],
        TOWER_SHARD: [n for n in tensors if "vision_model" in n or "connector" in n],
    }
    for shard, names in parts.items():
        vision.write_smolvlm(folder, tensors={name: tensors[name] for name in names})
        (folder / "model.safetensors").rename(folder / shard)
    weight_map = {name: shard for shard, names in parts.items() for name in names}
    weight_map["model.audio_tower.weight"] = "audio.safetensors"
    (folder / "audio.safetensors").write_text("never read")
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


@pytest.fixture(scope="module")
def repositories(tmp_path_factory):
    root = tmp_path_factory.mktemp("hub")
    source = vision.write_smolvlm(root / "owner/whole")
    write_with_tower_apart(root / "owner/apart")
    for name in ("gguf", "bare", "text", "foreign"):
        (root / "owner" / name).mkdir()
        vision_gguf.write_language_model(root / "owner" / name / MODEL, source)
    tiny.write_gguf(root / "owner/text" / MODEL)
    for kind in ("F32", "F16"):
        vision_gguf.write_mmproj(root / f"owner/gguf/mmproj-{kind}.gguf", source, kind=kind)
    vision_gguf.write_mmproj(
        root / "owner/foreign/mmproj-F16.gguf",
        source,
        edit=lambda writer: writer.add_string("clip.vision.projector_type", "pixtral"),
    )
    return root


@pytest.fixture
def remote(host, repositories, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(host.folder / "hf"))
    monkeypatch.setattr(retry, "HURRIED_TIMEOUT_SECONDS", 60)
    monkeypatch.setattr(retry, "HURRIED_TOTAL_SECONDS", 600)
    with serving_hub(repositories, monkeypatch) as server:
        yield server


def tower_path(model, **settings):
    with closing(load(model, **settings)) as loaded:
        return loaded.vision and loaded.vision.tower.checkpoint.path


def downloads(remote):
    return {name for name, _ in remote.downloads}


def as_an_earlier_release_left_it(host, remote, repository):
    """It fetched no tower, no file of the image processor, and kept no listing."""
    skipped = shutil.ignore_patterns("mmproj*", TOWER_SHARD, "audio*", *SMALL_FILES)
    return shutil.copytree(remote.root / repository, host.models / repository, ignore=skipped)


def test_safetensors_come_with_their_tower_but_not_with_the_one_for_sound(remote, host):
    assert tower_path("owner/apart") == host.models / "owner/apart"
    assert downloads(remote) >= {TOWER_SHARD, *SMALL_FILES}
    assert "audio.safetensors" not in downloads(remote)
    remote.requests.clear()
    assert tower_path("owner/apart") and not remote.requests


@pytest.mark.parametrize("typed", ["owner/gguf", "owner/gguf:Q4_K_M", f"owner/gguf/{MODEL}"])
def test_a_gguf_file_comes_with_one_projector(remote, host, typed):
    folder = host.models / "owner/gguf"
    assert download(load_settings(model=typed)) == [folder / MODEL, folder / "mmproj-F16.gguf"]
    assert downloads(remote) == {MODEL, "mmproj-F16.gguf"}
    remote.requests.clear()
    assert tower_path(typed) == folder / "mmproj-F16.gguf" and not remote.requests


def test_no_tower_is_fetched_with_none_nor_for_a_drafter_or_a_scorer(remote):
    scoring = {"prefill_compression": "auto", "prefill_drafter": "owner/gguf"}
    assert not tower_path("owner/gguf", mmproj="none", draft="owner/apart", **scoring)
    assert not downloads(remote) & {TOWER_SHARD, "mmproj-F16.gguf"}
    assert tower_path("owner/gguf")


@pytest.mark.parametrize(
    ("typed", "path", "fetched"),
    [
        ("owner/gguf", "owner/gguf/mmproj-F16.gguf", "mmproj-F16.gguf"),
        ("owner/gguf:f32", "owner/gguf/mmproj-F32.gguf", "mmproj-F32.gguf"),
        ("owner/gguf/mmproj-F32.gguf", "owner/gguf/mmproj-F32.gguf", "mmproj-F32.gguf"),
        ("owner/apart", "owner/apart", TOWER_SHARD),
    ],
)
def test_a_tower_is_named_as_a_model_is(remote, host, typed, path, fetched):
    assert tower_path("owner/bare", mmproj=typed) == host.models / path
    weights = [name for name, _ in remote.downloads if name.endswith((".gguf", ".safetensors"))]
    assert weights == [MODEL, fetched]
    remote.requests.clear()
    assert tower_path("owner/bare", mmproj=typed) and not remote.requests


def test_a_named_tower_that_does_not_suit_is_refused_before_any_download(remote):
    with pytest.raises(CheckpointError, match="for a model with the token <image>"):
        load("owner/text", mmproj="owner/gguf")
    with pytest.raises(CheckpointError, match="owner/bare holds no vision tower"):
        load("owner/gguf", mmproj="owner/bare")
    assert not remote.downloads


def test_an_unsupported_projector_is_not_fetched_and_the_warning_says_why(remote, capsys):
    for _ in range(2):
        remote.requests.clear()
        assert not tower_path("owner/foreign")
        (warning,) = [line for line in capsys.readouterr().err.splitlines() if "warning" in line]
        assert "'pixtral' is not supported" in warning
    assert downloads(remote) == {MODEL} and not remote.requests


@pytest.mark.parametrize("repository", ["owner/apart", "owner/gguf"])
def test_an_earlier_download_opens_offline_and_gets_its_tower_later(
    remote, host, monkeypatch, repository
):
    as_an_earlier_release_left_it(host, remote, repository)
    with monkeypatch.context() as offline:
        offline.setattr(fetch_tower, "CHEAP_TRY_SECONDS", 60)
        offline.setattr(retry.Retries, "_back_off", lambda *_: pytest.fail("the start waits"))
        point_at(f"http://127.0.0.1:{free_port()}", offline)
        assert not tower_path(repository)
    assert tower_path(repository)
    assert downloads(remote) in ({"mmproj-F16.gguf"}, {TOWER_SHARD, *SMALL_FILES})


def test_an_earlier_download_gets_the_processors_files_and_nothing_that_changes_text(remote, host):
    folder = as_an_earlier_release_left_it(host, remote, "owner/whole")
    (folder / "chat_template.json").unlink()
    assert tower_path("owner/whole") and downloads(remote) == SMALL_FILES


def test_a_tower_leaves_a_tag_to_the_model_that_is_here(remote, host):
    folder = as_an_earlier_release_left_it(host, remote, "owner/gguf")
    (folder / MODEL).rename(folder / "m-UD-Q4_K_M.gguf")
    model = remote.root / "owner/gguf" / MODEL
    remote.generated["owner/gguf/m-UD-Q4_K_M.gguf"] = (model.stat().st_size, None, None)
    assert tower_path("owner/gguf:Q4_K_M") and tower_path("owner/gguf:Q4_K_M")
    assert downloads(remote) == {"mmproj-F16.gguf"}


def test_shards_that_the_hub_has_cut_anew_are_not_fetched(remote, host):
    index = as_an_earlier_release_left_it(host, remote, "owner/apart") / INDEX_FILE
    index.write_text(index.read_text().replace(TOWER_SHARD, "old.safetensors"))
    assert not tower_path("owner/apart") and not tower_path("owner/apart")
    assert len(remote.requests) == 1


def test_a_read_only_folder_asks_no_hub(remote, host, monkeypatch, capsys):
    folder = as_an_earlier_release_left_it(host, remote, "owner/apart")
    monkeypatch.setattr(fetch_tower.os, "access", lambda path, _: path != folder)
    assert not tower_path("owner/apart") and not remote.requests
    assert "is read-only" in capsys.readouterr().err


@pytest.mark.parametrize("fault", ["slow", "silent", "failing"])
def test_a_start_gives_up_on_a_download_and_download_models_ends_it(
    remote, host, monkeypatch, capsys, fault
):
    folder = as_an_earlier_release_left_it(host, remote, "owner/gguf")
    has_started = threading.Event()

    def send(out, body):
        if fault == "slow":
            out.write(body[:1000])
        if fault != "failing":
            has_started.wait(60)

    def run_out_of_time(self, advance):
        monkeypatch.setattr(retry, "HURRIED_TIMEOUT_SECONDS", 60 if fault != "silent" else 0.05)
        if fault != "slow":
            return finish(self, advance)
        return finish(self, lambda _: retry._hurried_until.set(-1))

    finish = FileDownload.finish
    remote.send = send
    with monkeypatch.context() as patch:
        patch.setattr(FileDownload, "finish", run_out_of_time)
        patch.setattr(retry.Retries, "_back_off", lambda *_: pytest.fail("the start waits"))
        assert not tower_path("owner/gguf")
    has_started.set()
    assert "`lucebox download-models` tries again" in capsys.readouterr().err
    remote.send = None
    download(load_settings(model="owner/gguf"))
    assert remote.downloads[1:] == [("mmproj-F16.gguf", 1000 if fault == "slow" else 0)]
    assert tower_path("owner/gguf") == folder / "mmproj-F16.gguf"


def test_a_hub_that_does_not_answer_delays_only_one_start(remote, host, monkeypatch, capsys):
    as_an_earlier_release_left_it(host, remote, "owner/apart")
    monkeypatch.setattr(fetch_tower, "CHEAP_TRY_SECONDS", 0)
    with socket.create_server(("127.0.0.1", 0)) as silent, monkeypatch.context() as patch:
        patch.setattr(retry, "HURRIED_TIMEOUT_SECONDS", 0.05)
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}", patch)
        assert not tower_path("owner/apart")
    assert "does not answer" in capsys.readouterr().err
    assert not tower_path("owner/apart") and not remote.requests
    download(load_settings(model="owner/apart"))
    assert tower_path("owner/apart")


@pytest.mark.parametrize(("repository", "n_requests"), [("owner/text", 0), ("owner/bare", 1)])
def test_a_model_without_a_tower_does_not_keep_asking(remote, host, capsys, repository, n_requests):
    as_an_earlier_release_left_it(host, remote, repository)
    assert not tower_path(repository) and not tower_path(repository)
    assert len(remote.requests) == n_requests and "warning" not in capsys.readouterr().err


def test_a_model_that_is_named_by_its_path_asks_no_hub(remote, host):
    folder = as_an_earlier_release_left_it(host, remote, "owner/gguf")
    assert not tower_path(folder / MODEL) and not remote.requests


@pytest.mark.parametrize("has_projector", [True, False])
def test_the_hubs_cache_is_read_and_never_written(remote, host, has_projector):
    cache = host.folder / "hf/models--owner--gguf"
    snapshot = cache / "snapshots/abc"
    snapshot.mkdir(parents=True)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text("abc")
    names = [MODEL, "mmproj-F32.gguf"] if has_projector else [MODEL]
    for name in names:
        (snapshot / name).symlink_to(remote.root / "owner/gguf" / name)
    fetched = host.models / "owner/gguf/mmproj-F16.gguf"
    assert tower_path("owner/gguf") == (snapshot / names[1] if has_projector else fetched)
    assert downloads(remote) == (set() if has_projector else {fetched.name})
    assert sorted(path.name for path in snapshot.iterdir()) == names


def test_the_next_projector_stands_in_for_a_damaged_one(remote, tmp_path):
    folder = shutil.copytree(remote.root / "owner/gguf", tmp_path / "lm studio")
    (folder / "mmproj-F16.gguf").write_text("version https://git-lfs")
    (folder / "Q4_K_M").mkdir()
    model = (folder / MODEL).rename(folder / "Q4_K_M" / MODEL)
    assert tower_path(model) == tower_path(folder) == folder / "mmproj-F32.gguf"


def test_check_counts_the_tower_without_a_download(remote):
    def fit_of(model):
        (verdict,) = check_model(MACHINES["none"], load_settings(model=model)).verdicts
        return verdict.fit

    for model in ("owner/gguf", "owner/apart"):
        assert fit_of(model).vision_bytes and "images in 0.0 GB more" in str(fit_of(model))
    assert "images" not in str(fit_of("owner/bare"))
    assert "no images (" in str(fit_of("owner/foreign")) and not remote.downloads
