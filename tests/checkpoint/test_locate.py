import subprocess

import pytest

from lucebox.checkpoint.locate import locate
from lucebox.errors import CheckpointError
from support import hub, tiny
from support.serving import COMMAND, daemon

NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-Q8_0.gguf"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    for name in (*NAMES, "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("suffix", "wanted"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":F16", "m.f16.gguf"),
        (":Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_choosing_a_gguf(folder, suffix, wanted):
    assert locate(f"{folder}{suffix}").path == folder / wanted


def test_what_cannot_be_found_is_named(folder):
    with pytest.raises(CheckpointError, match=r"has no Q4_K file; it has .*m-BF16\.gguf"):
        locate(f"{folder}:Q4_K")
    for model in ("./absent", "models/absent.gguf", "word"):
        with pytest.raises(CheckpointError, match="not a file, a folder or a Hugging Face id"):
            locate(model)


def test_a_safetensors_file_stands_for_its_folder(tiny_model):
    assert locate(str(tiny_model / "model.safetensors")).path == tiny_model


@pytest.fixture
def remote(tmp_path, monkeypatch):
    tiny.write_safetensors(tmp_path / "hub/owner/plain", shards=2)
    (packed := tmp_path / "hub/owner/packed").mkdir()
    tiny.write_gguf(packed / "m-Q8_0.gguf", kind="Q8_0", split=12)
    tiny.write_gguf(packed / "m-Q4_0.gguf", kind="Q4_0")
    with hub.hub(tmp_path / "hub") as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
        monkeypatch.delenv("HF_HUB_CACHE", raising=False)
        yield server


@pytest.mark.parametrize(
    ("model", "name", "files"),
    [("owner/plain", "plain", 6), ("owner/packed:Q8_0", "Tiny Model", 2)],
)
def test_downloads_only_what_it_needs_and_only_once(remote, model, name, files):
    for _ in range(2):
        with daemon(model) as server:
            assert server.chat(max_tokens=2)["model"] == name
        assert len(remote.downloads) == files
        remote.shutdown()
        remote.socket.close()


def test_an_unknown_repository(remote):
    result = subprocess.run(
        [*COMMAND, "serve", "owner/absent", "--port", "0"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("lucebox: cannot download owner/absent: it does not exist")
