"""Finding a model on disk or on the hub, from what the user typed."""

import subprocess
from pathlib import Path

import pytest

from lucebox.checkpoint.download import RemoteFile, download
from lucebox.checkpoint.locate import locate
from lucebox.errors import CheckpointError
from support import drafts, hub, tiny
from support.serving import COMMAND, daemon, wait_until

NAMES = ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "m-BF16.gguf", "m.f16.gguf", "mmproj-Q8_0.gguf"]


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "Q8_0").mkdir()
    for name in (*NAMES, "Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"):
        (tmp_path / name).touch()
    return tmp_path


@pytest.mark.parametrize(
    ("suffix", "expected"),
    [
        ("", "m-Q4_K_M.gguf"),
        (":q4_k_m", "m-Q4_K_M.gguf"),
        (":UD-Q4_K_M", "m-UD-Q4_K_M.gguf"),
        (":F16", "m.f16.gguf"),
        (":Q8_0", "Q8_0/m-Q8_0-00001-of-00002.gguf"),
    ],
)
def test_the_quant_suffix_chooses_a_gguf(folder, suffix, expected):
    assert locate(f"{folder}{suffix}", folder).path == folder / expected


def test_what_cannot_be_found_is_named(folder):
    with pytest.raises(CheckpointError, match=r"has no Q4_K file; it has .*m-BF16\.gguf"):
        locate(f"{folder}:Q4_K", folder)
    for model in ("./absent", "models/absent.gguf"):
        with pytest.raises(CheckpointError, match="not a file, a folder or a Hugging Face id"):
            locate(model, folder)
    with pytest.raises(CheckpointError, match="no model or file here is named word"):
        locate("word", folder)


def test_a_safetensors_file_stands_for_its_folder(tiny_model):
    assert locate(str(tiny_model / "model.safetensors"), tiny_model).path == tiny_model


@pytest.fixture
def remote(tmp_path, monkeypatch, host):
    tiny.write_safetensors(tmp_path / "hub/owner/plain", shards=2)
    packed = tmp_path / "hub/owner/packed"
    packed.mkdir()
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


def test_an_unknown_repository_is_named(remote):
    result = subprocess.run(
        [*COMMAND, "serve", "owner/absent", "--port", "0"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr.startswith("lucebox: cannot download owner/absent: it does not exist")


def test_a_killed_download_resumes_where_it_stopped(remote, host):
    def stall(out, body):
        out.write(body[:30_000])
        out.flush()
        if len(body) > 30_000:
            wait_until(lambda: process.poll() is not None)

    remote.send = stall
    process = subprocess.Popen([*COMMAND, "download-models", "owner/packed:Q4_0"])
    wait_until(lambda: any(file.stat().st_size for file in host.models.rglob("*.partial")))
    process.kill()
    process.wait()
    assert host.run("models").stdout == ""

    remote.send = lambda out, body: out.write(body[:10_000])  # Every response breaks off.
    path = Path(host.run("download-models", "owner/packed:Q4_0").stdout.strip())
    assert path.read_bytes() == (host.folder / "hub/owner/packed/m-Q4_0.gguf").read_bytes()
    starts = [start for _, start in remote.downloads]
    assert starts == sorted(set(starts)) and len(starts) > 2
    assert not list(host.models.rglob("*.partial"))

    host.run("download-models", "owner/plain")
    names = [line.split()[0] for line in host.run("models").stdout.splitlines()]
    assert names == ["owner/packed/m-Q4_0.gguf", "owner/plain"]
    assert locate(names[0], host.models).path == path


def test_a_draft_model_is_downloaded_with_its_model_and_only_once(remote, host):
    drafts.write(host.folder / "hub/owner/drafter")
    host.run("download-models", "owner/plain", "--draft", "owner/drafter")
    assert "draft/owner/drafter" in host.run("models").stdout
    remote.shutdown()
    remote.socket.close()
    with daemon("owner/plain", "--draft", "owner/drafter") as server:
        assert server.get("/props")["speculative_mode"] == "dflash"


def test_a_corrupted_download_fails_its_checksum(remote, host):
    remote.send = lambda out, body: out.write(body[:-1] + bytes([body[-1] ^ 1]))
    assert "arrived damaged" in host.refusal("download-models", "owner/packed:Q4_0", lines=None)
    assert not list(host.models.rglob("*.gguf*"))


def test_free_space_is_checked_first(tmp_path):
    with pytest.raises(CheckpointError, match=r"needs 9000000\.0 GB of disk and .* has"):
        download("owner/huge", [RemoteFile("m.gguf", 9 * 10**15, "0", None)], tmp_path)
