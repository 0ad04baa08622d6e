"""Claude Code, Codex and OpenCode, as npm has them today, started by `lucebox launch`."""

import json
import os
import platform
import shutil
import subprocess
import sys
from itertools import pairwise

import pytest

from lucebox.checkpoint.locate import locate
from support.agents import AGENTS, FOLLOW_UP, SECRET
from support.host import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("agent", AGENTS)]

PACKAGES = ("@anthropic-ai/claude-code", "@openai/codex", "opencode-ai")
PROGRAMS = {
    "claude": "@anthropic-ai/claude-code-linux-x64/claude",
    "codex": ".bin/codex",
    "opencode": "opencode-linux-x64/bin/opencode",
}
CLOSED_NETWORK = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]


@pytest.fixture(scope="session")
def programs(pytestconfig):
    if not all(map(shutil.which, ("npm", "unshare", "ip"))) or platform.machine() != "x86_64":
        pytest.skip("needs npm, unshare and ip, on x86-64")
    folder = pytestconfig.cache.mkdir("agents")
    # Their install scripts would run them, outside the namespace.
    install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *PACKAGES]
    subprocess.run(install, check=True)
    return {name: folder / "node_modules" / path for name, path in PROGRAMS.items()}


def converse(agent, programs, folder, model, *real):
    """The two turns, and the generations of the main conversation."""
    (folder / "bin").mkdir()
    (folder / "bin" / agent).symlink_to(programs[agent])
    (folder / "bin/node").symlink_to(shutil.which("node"))
    script = [sys.executable, "-m", "support.agents", agent, model, folder / "report.json", *real]
    subprocess.run([*CLOSED_NETWORK, *script], cwd=ROOT / "tests", check=True)
    report = json.loads((folder / "report.json").read_text())
    assert [turn["status"] for turn in report["turns"]] == [0, 0], report["turns"]
    main = [g for g in report["generations"] if "<tool_call>" in g["text"]]
    assert len(main) >= 3 and FOLLOW_UP in main[-1]["text"]
    for earlier, later in pairwise(main):
        assert later["cached"] >= earlier["prompt"]
    return [turn["out"] for turn in report["turns"]]


def test_with_a_scripted_model(agent, programs, tmp_path, tiny_model):
    answers = converse(agent, programs, tmp_path, tiny_model)
    assert answers == [f"It is {SECRET}.\n", f"{SECRET.upper()}\n"]


def test_with_smollm3(agent, programs, tmp_path, models):
    model = locate("HuggingFaceTB/SmolLM3-3B", models).path
    assert SECRET in converse(agent, programs, tmp_path, model, "real")[0]
