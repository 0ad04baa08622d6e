"""What the owner of a 24 GB card does first, in a fresh clone, with a full-size Qwen3.6-27B."""

import hashlib
import os
import shutil
import socket
import subprocess
import time
from pathlib import Path

import httpx
import pytest

from lucebox import machine
from lucebox.engine import kernel_sets
from support import hub, published
from support.host import HAS_GPU, ROOT

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not published.LAYOUTS.exists(), reason="needs the published layouts"),
]
FILE = "unsloth/Qwen3.6-27B-MTP-GGUF/Qwen3.6-27B-Q4_K_M.gguf"


@pytest.fixture
def bare_host(host, monkeypatch):
    """This host has a driver and a C++ compiler, but no nvcc, make or CMake."""
    if not HAS_GPU and machine.available_memory() < 21e9:
        pytest.skip("needs 21 GB of free memory")
    tools = host.folder / "tools"
    tools.mkdir()
    for folder in map(Path, os.get_exec_path()):
        for program in folder.glob("*"):
            is_hidden = program.name in ("nvcc", "make", "gmake", "cmake", "ninja")
            if not is_hidden and not (tools / program.name).is_symlink():
                (tools / program.name).symlink_to(program)
    monkeypatch.setenv("PATH", str(tools))
    monkeypatch.setenv("CUDA_HOME", str(host.folder / "no toolkit"))
    monkeypatch.setenv("HF_HOME", str(host.folder / "hub cache"))
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    monkeypatch.setenv("LUCEBOX_HOST_VRAM_GB", "24")
    if not HAS_GPU:
        monkeypatch.setenv("LUCEBOX_HOST_GPU_SM", "86")
    yield host
    shutil.rmtree(host.models, ignore_errors=True)


def test_configure_download_and_serve(bare_host, tmp_path, monkeypatch):
    checkout = tmp_path / "my checkout"
    subprocess.run(["git", "clone", "--quiet", ROOT, checkout], check=True)
    launcher = [checkout / "lucebox.sh"]
    with socket.create_server(("127.0.0.1", 0)) as spare:
        port = spare.getsockname()[1]

    configured = bare_host.run("configure", "--port", port, command=launcher)
    assert "installing NVIDIA's compiler" in configured.stderr and "cuda:0" in configured.stdout

    size, chunks = published.streamed("qwen3.6-27b-mtp", tmp_path / "header")
    digest = hashlib.sha256()
    for chunk in chunks(0):
        digest.update(chunk)
    with hub.hub(tmp_path / "nothing stored") as remote:
        remote.generated[FILE] = size, digest.hexdigest(), chunks
        monkeypatch.setenv("HF_ENDPOINT", remote.url)
        path = Path(bare_host.run("download-models", command=launcher).stdout.strip())
    assert path.stat().st_size == size > 17e9

    log = tmp_path / "log"
    url = f"http://127.0.0.1:{port}"
    stages = set()
    with log.open("w") as out, subprocess.Popen([*launcher, "serve"], stderr=out) as server:
        try:
            while "Listening on" not in log.read_text():
                assert server.poll() is None, log.read_text()
                if url in log.read_text() and (health := httpx.get(f"{url}/health")).is_error:
                    stages.add(health.json()["progress"]["stage"])
                time.sleep(0.5)
            body = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 12}
            reply = httpx.post(f"{url}/v1/chat/completions", json=body, timeout=600).json()
            props = httpx.get(f"{url}/props").json()
        finally:
            server.terminate()
    print(configured.stdout, log.read_text(), reply, sep="\n")
    assert {"building", "reading"} <= stages
    assert reply["usage"]["completion_tokens"] == 12 and reply["choices"][0]["message"]["content"]
    assert props["speculative_mode"] == "mtp"
    if HAS_GPU:
        assert props["runtime"]["backend"] == "cuda"
    else:
        assert props["runtime"]["kernels"] == kernel_sets()[0]
        assert "RUNNING ON THE CPU" in log.read_text()
