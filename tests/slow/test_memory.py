import re
from pathlib import Path

import pytest

from support.serving import daemon

pytestmark = pytest.mark.slow


def assert_lean(*arguments):
    with daemon(*arguments) as server:
        used = server.chat("Count the waves. " * 300, max_tokens=8)["usage"]["total_tokens"]
        status = Path(f"/proc/{server.process.pid}/status").read_text()
        weights, per_token = (
            float(re.search(rf"([\d.]+) {unit}", server.log())[1]) for unit in ("GB", "kB")
        )
    peak = int(re.search(r"VmHWM:\s+(\d+)", status)[1]) * 1024 / 1e6
    allowed = 1.1 * weights * 1e3 + used * per_token / 1e3 + 300
    print(f"{arguments}: peak {peak:.0f} MB, allowed {allowed:.0f} MB")
    assert peak <= allowed


@pytest.mark.parametrize("model", ["SmolLM2-135M-Instruct", "SmolLM2-360M-Instruct", "SmolLM3-3B"])
def test_peak_memory_while_quantising(model, tmp_path, monkeypatch):
    monkeypatch.setenv("LUCEBOX_HOME", str(tmp_path))
    assert_lean(f"HuggingFaceTB/{model}")


@pytest.mark.parametrize(
    ("size", "quant"), [("135M", "Q4_K_M"), ("1.7B", "Q4_K_M"), ("1.7B", "Q8_0")]
)
def test_peak_memory_from_gguf(gguf_of, size, quant):
    assert_lean(gguf_of(size, quant))
