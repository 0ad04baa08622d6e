"""Takes real agent SDKs, with their default settings, through a tool call and a second turn."""

import json
import shutil
from itertools import pairwise

import pytest

from support.acting import THOUGHT
from support.host import ROOT
from support.outside import from_npm, from_pypi, node_bin, run_offline
from support.sdks import ARGUMENTS, CALL, QUESTIONS, REPLIES, RESULT

pytestmark = pytest.mark.slow

PROGRAMS = ROOT / "tests/support/sdk_programs"
# For each API, a field that tells its requests from those of the others.
OWN_FIELD = {"responses": "input", "chat": "messages", "messages": "max_tokens"}


def vercel_ai(folder):
    modules = from_npm(
        "ai@7.1.5",
        "@ai-sdk/openai@4.0.133",
        "@ai-sdk/anthropic@4.0.119",
        "@ai-sdk/openai-compatible@3.0.103",
        "zod@4.6.7",
    )
    # Node.js looks for modules beside the program.
    (folder / "node_modules").symlink_to(modules)
    return [node_bin() / "node", shutil.copy(PROGRAMS / "with_vercel_ai.mjs", folder)]


def openai_agents(folder):
    return [from_pypi("openai-agents==0.30.0") / "python", PROGRAMS / "with_openai_agents.py"]


def pydantic_ai(folder):
    python = from_pypi("pydantic-ai-slim[openai,anthropic]==2.85.0") / "python"
    return [python, PROGRAMS / "with_pydantic_ai.py"]


@pytest.mark.parametrize("thinking", [False, True], ids=["plain", "thinking"])
@pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])
@pytest.mark.parametrize(
    ("sdk", "api"),
    [
        (vercel_ai, "responses"),
        (vercel_ai, "chat"),
        (vercel_ai, "messages"),
        (openai_agents, "responses"),
        (openai_agents, "chat"),
        (pydantic_ai, "responses"),
        (pydantic_ai, "chat"),
        (pydantic_ai, "messages"),
    ],
)
def test_a_tool_call_and_a_second_turn(
    sdk, api, streamed, thinking, tmp_path, tiny_model, monkeypatch
):
    if thinking:
        monkeypatch.setenv("LUCEBOX_REASONING_DEFAULT", "low")
    job = json.dumps({"api": api, "streamed": streamed, "model": "tiny"})
    report = run_offline("support.sdks", tmp_path, tiny_model, job, *sdk(tmp_path))
    assert report["calls"] == [ARGUMENTS]
    assert report["replies"] == REPLIES
    # Three requests mean that none was retried.
    assert [bool(body.get("stream")) for body in report["bodies"]] == [streamed] * 3
    assert all(OWN_FIELD[api] in body for body in report["bodies"])
    _, after_call, second_turn = (generation["text"] for generation in report["generations"])
    assert CALL in after_call and RESULT in after_call
    assert (THOUGHT in after_call) == thinking
    history = [QUESTIONS[0], CALL, RESULT, REPLIES[0], QUESTIONS[1]]
    assert sorted(history, key=second_turn.index) == history
    for earlier, later in pairwise(report["generations"]):
        assert later["cached"] >= earlier["prompt"]
