"""The emulated suites are only worth having if a wrong kernel fails them."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from lucebox.errors import LuceboxError
from support import families
from support.host import ROOT
from support.stepping import IS_SLOW, load


@pytest.fixture
def plant(emulator, tmp_path, monkeypatch):
    """Builds a copy of the library with one change to one source, and uses that."""

    if not IS_SLOW:
        pytest.skip("needs the emulator under ASan, as make cuda-check runs it")

    def build(name, old, new):
        library = Path(os.environ["LUCEBOX_CUDA_LIBRARY"])
        sources = shutil.copytree(ROOT / "engine_c", tmp_path / "engine_c") / "cuda"
        built = shutil.copytree(library.parent, sources / "build")
        text = (sources / name).read_text()
        assert text.count(old) == 1
        (sources / name).write_text(text.replace(old, new))
        target = f"build/{library.name}"
        subprocess.run(["make", "-s", target], cwd=sources, env={"PATH": os.defpath}, check=True)
        monkeypatch.setenv("LUCEBOX_CUDA_LIBRARY", str(built / library.name))

    return build


def failure_output(suite, selection, gpu):
    argv = "-m", "pytest", "--capture=sys", "--gpu", gpu, f"tests/{suite}", "-k", selection
    result = subprocess.run([sys.executable, *argv], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode
    return result.stdout + result.stderr


def test_a_wrong_index_which_the_self_check_names_too(plant, gpu, tmp_path, capsys):
    plant("recurrent/scan.cu", "{{}, plan.rows[row].position,", "{{}, plan.rows[row].position + 1,")
    assert "1 failed" in failure_output(
        "engine/test_same_bits.py", "chunk_size and qwen35-none", gpu
    )
    path = families.write(tmp_path / "model", "qwen35")
    with pytest.raises(LuceboxError, match="failed its self-check: LB_CONV"):
        load(path)
    assert load(path, device="auto").device.name == "cpu"
    assert "RUNNING ON THE CPU" in capsys.readouterr().err


def test_a_missing_barrier(plant, gpu):
    """Shared memory is read before it is written, and the sanitizers find the poison."""
    plant("recurrent/delta_rule.cu", "__syncthreads();\n        stage_inputs(", "stage_inputs(")
    assert re.search(r"delta_rule.cu:\d+", failure_output("engine/test_ops.py", "delta_rule", gpu))


def test_an_expert_that_is_evicted_while_in_use(plant, gpu):
    """The next layer's experts are fetched ahead into slots that matmuls have yet to read."""
    plant("offload/placement.cu", " || forecast.busy.has(expert)", "")
    output = failure_output("cuda/test_expert_cache.py", "each_expert_once", gpu)
    assert "an expert was evicted while in use" in output
