"""Downloads from a hub that misbehaves. Pauses are recorded, and not slept."""

import hashlib
import socket
import time
from types import SimpleNamespace

import pytest

from lucebox.checkpoint import download, retry
from lucebox.errors import CheckpointError
from support.hub import hub, point_at

DATA = bytes(range(251)) * 400
FILE = download.RemoteFile("m.gguf", len(DATA), "0", hashlib.sha256(DATA).hexdigest())
both_requests = pytest.mark.parametrize("kind", ["listing", "file"])


@pytest.fixture(autouse=True)
def pauses(monkeypatch):
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    pauses = []
    clock = SimpleNamespace(
        sleep=pauses.append, time=time.time, monotonic=lambda: time.monotonic() + sum(pauses)
    )
    monkeypatch.setattr(retry, "time", clock)
    return pauses


@pytest.fixture
def remote(tmp_path, monkeypatch):
    with hub(tmp_path / "hub") as server:
        server.generated["owner/x/m.gguf"] = (FILE.size, FILE.sha256, lambda start: [DATA[start:]])
        point_at(server.url, monkeypatch)
        yield server


def fetch(folder):
    download.download("owner/x", list(download.list_files("owner/x").values()), folder)
    return (folder / "m.gguf").read_bytes()


@both_requests
@pytest.mark.parametrize(
    ("headers", "seconds"),
    [
        ({"Retry-After": "7"}, 7),
        ({"Retry-After": "0"}, 1),
        ({"Retry-After": "Sun, 06 Nov 1994 08:49:37 GMT", "Date": "Sun Nov  6 08:49:07 1994"}, 30),
        ({"RateLimit": '"api";r=0;t=299'}, 300),
        ({"RateLimit": '"pages";r=3;t=200, "api";r=0;t=55', "Retry-After": "9"}, 56),
        ({"RateLimit": '"api";r=10;t=55', "Retry-After": "soon"}, 1),
    ],
)
def test_a_429_is_waited_out_as_it_says(remote, pauses, tmp_path, capsys, kind, headers, seconds):
    remote.refusals[kind] = [(429, headers)]
    assert fetch(tmp_path) == DATA
    assert pauses == [seconds]
    assert f"Waiting {seconds} s for the hub's rate limit" in capsys.readouterr().err


@both_requests
def test_bare_429s_back_off_and_use_up_no_attempts(remote, pauses, tmp_path, kind):
    remote.refusals[kind] = [(429, {})] * 8 + [(502, {})] * 5
    assert fetch(tmp_path) == DATA
    assert pauses == [1, 2, 4, 8, 16, 32, 60, 60, 1, 2, 4, 8, 16]


@both_requests
@pytest.mark.parametrize(("asked", "waits", "when"), [(300, 3, "5 min"), (7200, 0, "120 min")])
def test_the_wait_for_a_rate_limit_is_bounded(remote, pauses, tmp_path, kind, asked, waits, when):
    remote.refusals[kind] = [(429, {"Retry-After": asked})] * 10
    with pytest.raises(CheckpointError, match=f"limiting requests.*again in {when}"):
        fetch(tmp_path)
    assert pauses == [asked] * waits


@both_requests
def test_other_failures_back_off_and_then_give_up(remote, pauses, tmp_path, kind):
    remote.refusals[kind] = [(500, {}), (None, {}), (408, {}), (503, {"Retry-After": 20})] * 2
    with pytest.raises(CheckpointError, match="cannot download owner/x"):
        fetch(tmp_path)
    assert pauses == [1, 2, 4, 20, 16]


def test_progress_resets_the_count(remote, pauses, tmp_path):
    remote.send = lambda out, body: out.write(body[:40_000])
    remote.refusals["file"] = ([(503, {})] * 4 + [None]) * 3
    assert fetch(tmp_path) == DATA
    assert pauses == [1, 2, 4, 8] * 3
    ranges = [headers["Range"] for headers in remote.requests[1::5]]
    assert ranges == ["bytes=0-", "bytes=40000-", "bytes=80000-"]


def test_a_body_that_stays_short_backs_off(remote, pauses, tmp_path):
    remote.send = lambda out, body: None
    with pytest.raises(CheckpointError, match="cannot download owner/x"):
        fetch(tmp_path)
    assert pauses == [1, 2, 4, 8, 16]


def test_a_read_timeout_is_retried(remote, pauses, tmp_path, monkeypatch, capsys):
    def send(out, body):
        while len(remote.downloads) == 1:
            time.sleep(0.01)
        out.write(body)

    remote.send = send
    monkeypatch.setattr(download, "READ_TIMEOUT_SECONDS", 0.5)
    assert fetch(tmp_path) == DATA
    assert "again in 1 s (ReadTimeout)" in capsys.readouterr().err


@both_requests
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_final_and_says_what_to_do(remote, pauses, tmp_path, kind, status):
    remote.refusals[kind] = [(status, {})]
    with pytest.raises(CheckpointError, match="HF_TOKEN") as refusal:
        fetch(tmp_path)
    assert status == 404 or f"licence at {remote.url}/owner/x" in str(refusal.value)
    assert not pauses and remote.requests[-1]["Authorization"] == "Bearer hf_test"


def test_a_full_disk_is_final(remote, pauses, tmp_path):
    look_up = remote.file

    def fill_the_disk(name):
        # This runs before the headers go out, since the client then opens the file at once.
        FILE.partial_path(tmp_path).unlink()
        FILE.partial_path(tmp_path).symlink_to("/dev/full")
        return look_up(name)

    remote.file = fill_the_disk
    with pytest.raises(CheckpointError, match="No space left"):
        fetch(tmp_path)
    assert not pauses and len(remote.downloads) == 1


def test_a_hub_that_refuses_connections_is_given_up_early(pauses, monkeypatch):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        point_at(f"http://127.0.0.1:{closed.getsockname()[1]}", monkeypatch)
        with pytest.raises(CheckpointError, match=r"is out of reach .*refused"):
            download.list_files("owner/x")
    assert pauses and sum(pauses) < download.CONNECT_TIMEOUT_SECONDS


def test_a_hub_that_never_answers_is_given_up(monkeypatch):
    monkeypatch.setattr(download, "CONNECT_TIMEOUT_SECONDS", 0.2)
    with socket.create_server(("127.0.0.1", 0)) as silent:
        point_at(f"http://127.0.0.1:{silent.getsockname()[1]}", monkeypatch)
        with pytest.raises(CheckpointError, match=r"is out of reach \(it does not answer\)"):
            download.list_files("owner/x")


def test_a_listing_resumes_from_the_page_that_was_refused(remote):
    for name in ("a", "b"):
        remote.generated[f"owner/x/{name}"] = (0, None, lambda start: [])
    remote.page_size = 1
    remote.refusals["listing"] = [None, (429, {})]
    files = download.list_files("owner/x")
    assert list(files) == ["m.gguf", "a", "b"] and len(remote.requests) == 4
    assert files["m.gguf"] == FILE and files["a"].sha256 is None


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_a_partial_file_is_verified_and_completed(remote, tmp_path, capsys, supports_ranges):
    remote.supports_ranges = supports_ranges
    FILE.partial_path(tmp_path).write_bytes(DATA[:70_000])
    assert fetch(tmp_path) == DATA
    assert "Verifying the downloaded part of m.gguf" in capsys.readouterr().err


@pytest.mark.parametrize("part", [b"wrong", DATA + b"more"], ids=["changed", "too long"])
def test_a_damaged_partial_file_is_caught_and_dropped(remote, tmp_path, part):
    FILE.partial_path(tmp_path).write_bytes(part)
    with pytest.raises(CheckpointError, match="arrived damaged"):
        fetch(tmp_path)
    assert fetch(tmp_path) == DATA
