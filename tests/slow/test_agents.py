"""Starts the current Claude Code, Codex and OpenCode from npm through `lucebox launch`."""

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
OFFLINE = ["unshare", "--net"]
if os.geteuid() != 0:
    OFFLINE.append("--map-root-user")


@pytest.fixture(scope="session")
def programs(pytestconfig):
    if not all(map(shutil.which, ("npm", "unshare", "ip"))) or platform.machine() != "x86_64":
        pytest.skip("needs npm, unshare and ip, on x86-64")
    folder = pytestconfig.cache.mkdir("agents")
    # Their install scripts would run them, outside the namespace.
    install = ["npm", "install", "--prefix", folder, "--ignore-scripts", "--no-audit", *PACKAGES]
    subprocess.run(install, check=True)
    return {name: folder / "node_modules" / path for name, path in PROGRAMS.items()}


def converse(agent, programs, folder, model, *extra_args):
    """Returns what the agent printed in two turns, each of which must reuse the prefix cache."""
    (folder / "bin").mkdir()
    (folder / "bin" / agent).symlink_to(programs[agent])
    (folder / "bin/node").symlink_to(shutil.which("node"))
    script = [
        sys.executable,
        "-m",
        "support.agents",
        agent,
        model,
        folder / "report.json",
        *extra_args,
    ]
    subprocess.run([*OFFLINE, *script], cwd=ROOT / "tests", check=True)
    report = json.loads((folder / "report.json").read_text())
    assert [turn["status"] for turn in report["turns"]] == [0, 0], report["turns"]
    # An agent's side requests, such as for a title, offer no tools.
    main = [request for request in report["generations"] if "<tool_call>" in request["text"]]
    assert len(main) >= 3
    assert FOLLOW_UP in main[-1]["text"]
    for earlier, later in pairwise(main):
        assert later["cached"] >= earlier["prompt"]
    return [turn["out"] for turn in report["turns"]]


def test_with_a_scripted_model(agent, programs, tmp_path, tiny_model):
    answers = converse(agent, programs, tmp_path, tiny_model)
    assert answers == [f"It is {SECRET}.\n", f"{SECRET.upper()}\n"]


def test_with_smollm3(agent, programs, tmp_path, models):
    model = locate("HuggingFaceTB/SmolLM3-3B", models).path
    assert SECRET in converse(agent, programs, tmp_path, model, "real")[0]
