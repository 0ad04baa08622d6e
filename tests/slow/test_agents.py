"""Starts real coding agents, from their makers' packages, through `lucebox launch`."""

import base64
import json
import re
from io import BytesIO
from itertools import pairwise

import pytest
from PIL import Image

from lucebox.checkpoint.locate import locate
from support import qwen_vision, vision
from support.agent_images import VIEWERS, digest_of
from support.agents import AGENTS, EDIT, FOLLOW_UP, SECRET
from support.outside import from_npm, from_pypi, node_bin, run_offline

pytestmark = pytest.mark.slow

# Each agent's installer, its package, and where that puts its program.
PACKAGES = {
    "claude": (
        from_npm,
        "@anthropic-ai/claude-code@2.1.358",
        "@anthropic-ai/claude-code-linux-x64/claude",
    ),
    "codex": (from_npm, "@openai/codex@0.177.3", ".bin/codex"),
    "opencode": (from_npm, "opencode-ai@1.19.5", "opencode-linux-x64/bin/opencode"),
    "aider": (from_pypi, "aider-chat==0.86.2", "aider"),
    "pi": (from_npm, "@earendil-works/pi-coding-agent@1.11.0", ".bin/pi"),
    "hermes": (from_pypi, "hermes-agent==0.19.0", "hermes"),
    "openclaw": (from_npm, "openclaw@2026.9.6", ".bin/openclaw"),
    "qwen-code": (from_npm, "@qwen-code/qwen-code@0.24.4", ".bin/qwen"),
}
# These put a status or the date near the end of a prompt, and leave it out of the history.
TRANSIENT_TOKENS = {"openclaw": 300, "qwen-code": 1000}
# These print notices of their own beside the answer.
TALKATIVE = ("hermes", "openclaw")

# What a user of another provider would have in their home. `launch` must outrank it, and keep it.
ELSEWHERE = "http://127.0.0.1:1/v1"
OWN_SETTINGS = {
    "aider": {
        ".aider.conf.yml": json.dumps({"model": "openai/theirs", "openai-api-key": "theirs"}),
        ".env": f"OPENAI_BASE_URL={ELSEWHERE}\nOPENAI_API_KEY=theirs\n",
    },
    "pi": {
        ".pi/agent/settings.json": json.dumps({"defaultProvider": "openai", "defaultModel": "o3"})
    },
    "hermes": {
        ".hermes/config.yaml": json.dumps({"model": {"provider": "custom", "base_url": ELSEWHERE}})
    },
    "openclaw": {
        ".openclaw/openclaw.json": json.dumps({"agents": {"defaults": {"model": "openai/o3"}}})
    },
    "qwen-code": {
        ".qwen/settings.json": json.dumps(
            {
                "$version": 4,
                "model": {"name": "theirs"},
                "memory": {"enableManagedAutoMemory": False},  # Its side requests offer tools.
                "modelProviders": {"openai": [{"id": "tiny", "baseUrl": ELSEWHERE}]},
            }
        )
    },
}


def converse(agent, folder, model, *extra_args, script="support.agents"):
    """Returns the report of two turns, which must succeed and leave the user's settings alone."""
    install, package, path = PACKAGES[agent]
    program = install(package) / path
    (folder / "bin").mkdir()
    (folder / "bin" / program.name).symlink_to(program)
    if install is from_npm:
        (folder / "bin/node").symlink_to(node_bin() / "node")
    own = {folder / "home" / name: text for name, text in OWN_SETTINGS.get(agent, {}).items()}
    for file, text in own.items():
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(text)
    report = run_offline(script, folder, agent, model, *extra_args)
    assert [turn["status"] for turn in report["turns"]] == [0, 0], report["turns"]
    assert {file: file.read_text() for file in own} == own
    return report


def assert_history_is_cached(agent, report):
    # An agent's side requests, such as for a title, offer no tools.
    main = [request for request in report["generations"] if "<tool_call>" in request["text"]]
    assert len(main) >= 3
    assert FOLLOW_UP in main[-1]["text"]
    for earlier, later in pairwise(main):
        assert later["cached"] >= earlier["prompt"] - TRANSIENT_TOKENS.get(agent, 0)


@pytest.mark.parametrize("agent", [name for name, agent in AGENTS.items() if agent.tool])
def test_with_a_scripted_model(agent, tmp_path, tiny_model):
    report = converse(agent, tmp_path, tiny_model)
    for turn, answer in zip(report["turns"], [f"It is {SECRET}.", SECRET.upper()], strict=True):
        assert answer in turn["out"].splitlines()
        assert agent in TALKATIVE or turn["out"] == f"{answer}\n"
    assert {body["model"] for body in report["bodies"]} == {"tiny"}
    assert_history_is_cached(agent, report)


def test_aider_edits_a_file_with_a_scripted_model(tmp_path, tiny_model):
    report = converse("aider", tmp_path, tiny_model)
    assert (tmp_path / "home/project/note.txt").read_text() == f"The password was {SECRET}.\n"
    assert SECRET.upper() in report["turns"][1]["out"]
    assert {body["model"] for body in report["bodies"]} == {"tiny"}
    first, second = report["generations"]
    assert f"The password is {SECRET}." in first["text"]
    assert EDIT in second["text"]


@pytest.mark.parametrize("agent", VIEWERS)
def test_the_pixels_of_an_image_file_reach_the_tower_once(agent, tmp_path):
    model = qwen_vision.write(tmp_path / "tiny")
    report = converse(agent, tmp_path, model, script="support.agent_images")
    assert [turn["out"] for turn in report["turns"]] == [f"It is {vision.WORD}.\n"] * 2
    file = vision.SCREENSHOT
    if agent == "qwen-code":  # It sends a JPEG of its own making.
        data = re.search(r'data:image/jpeg;base64,(.*?)"', json.dumps(report["bodies"]))[1]
        file = BytesIO(base64.b64decode(data))
    assert report["seen"] == [digest_of(Image.open(file))]


@pytest.mark.parametrize("agent", ["claude", "codex", "opencode"])
def test_with_smollm3(agent, tmp_path, models):
    model = locate("HuggingFaceTB/SmolLM3-3B", models).fetch()
    report = converse(agent, tmp_path, model, "real")
    assert SECRET in report["turns"][0]["out"]
    assert_history_is_cached(agent, report)
