"""The real SmolVLMs read a screenshot through the daemon, in each dialect."""

import hashlib
import json
import re

import pytest

from lucebox.checkpoint.locate import locate
from support import tiny, vision
from support.pictures import PATHS, TOOLS, answer, asking, parts, tool_turn
from support.serving import CHAT, daemon, scripted, user

pytestmark = pytest.mark.slow
EXPECTED = json.loads((tiny.DATA / "image_prompts.json").read_text())
SCREENSHOT = vision.SCREENSHOT.read_bytes()
TILE_TOKENS = 64


@pytest.fixture(scope="module", params=["SmolVLM-256M-Instruct", "SmolVLM2-500M-Video-Instruct"])
def folder(request, models):
    return locate(f"HuggingFaceTB/{request.param}", models).fetch()


@pytest.fixture(scope="module")
def reader(folder):
    with daemon(folder, "--image-max-tokens", TILE_TOKENS, "--max-ctx", 2048) as running:
        yield running


@pytest.mark.parametrize("path", PATHS)
def test_the_word_is_read_in_a_user_turn(reader, path):
    text, _ = answer(reader, path, asking(path, SCREENSHOT, vision.QUESTION))
    assert vision.WORD in text and text == text.lstrip()


@pytest.mark.parametrize("path", PATHS)
def test_the_word_is_read_from_a_tool_result(reader, path):
    messages = [*user("Take a screenshot."), *tool_turn(path, SCREENSHOT), *user(vision.QUESTION)]
    text, _ = answer(reader, path, messages, tools=TOOLS[path])
    assert vision.WORD in text


def test_a_call_can_be_required_beside_a_picture(reader):
    messages = asking(CHAT, SCREENSHOT, "Take another screenshot.")
    tool = {"name": "shoot", "parameters": {"type": "object", "additionalProperties": False}}
    tools = [{"type": "function", "function": tool}]
    options = {"tool_choice": "required", "parallel_tool_calls": False, "max_tokens": 60}
    (choice,) = reader.post(CHAT, messages=messages, tools=tools, **options)["choices"]
    assert [call["function"]["name"] for call in choice["message"]["tool_calls"]] == ["shoot"]


@pytest.mark.parametrize("takes_strings", [True, False])
def test_the_ids_are_those_of_transformers(folder, tmp_path, takes_strings):
    """Many GGUF files have the template's first version, which takes only lists of parts."""
    source = json.loads((folder / "chat_template.json").read_text())["chat_template"]
    if not takes_strings:
        string_branch = r"{% if message\['content'] is string %}.*?{% else %}"
        source = re.sub(string_branch, "{% if true %}", source)
    (tmp_path / "template.jinja").write_text(source)

    def content(pieces):
        return parts(CHAT, *(p if isinstance(p, str) else vision.image_file(*p) for p in pieces))

    messages = [{"role": role, "content": content(pieces)} for role, *pieces in EXPECTED["turns"]]
    with scripted(folder, chat_template_file=tmp_path / "template.jinja") as server:
        ids = server.post("/tokenize", messages=messages)["tokens"]
    assert hashlib.sha256(repr(ids).encode()).hexdigest()[:24] == EXPECTED["digests"][folder.name]
