"""The vendors' real chat templates, which lie beside the checkout, and a conversation for them."""

import json
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import pytest

from support import tiny

FOLDER = Path(__file__).parents[3] / "shared" / "chat-templates"


class Vocabulary(NamedTuple):
    special: list[str]
    added: list[str]


QWEN = Vocabulary(tiny.SPECIAL, [*tiny.ADDED, "<tool_response>", "</tool_response>"])
GEMMA = Vocabulary(
    special=[
        "<bos>",
        "<|turn>",
        "<turn|>",
        "<|think|>",
        "<|channel>",
        "<channel|>",
        "<|tool>",
        "<tool|>",
        "<|tool_call>",
        "<tool_call|>",
        "<|tool_response>",
        "<tool_response|>",
        '<|"|>',
    ],
    added=[],
)
LFM = Vocabulary(
    special=[
        *tiny.SPECIAL,
        "<|tool_call_start|>",
        "<|tool_call_end|>",
        "<|tool_list_start|>",
        "<|tool_list_end|>",
        "<|tool_response_start|>",
        "<|tool_response_end|>",
    ],
    added=["<think>", "</think>"],
)
LLAMA = Vocabulary(
    special=[
        "<|begin_of_text|>",
        "<|start_header_id|>",
        "<|eot_id|>",
        "<|end_header_id|>",
        "<|python_tag|>",
    ],
    added=[],
)
LAGUNA = Vocabulary(["〈|EOS|〉", "<assistant>", "</assistant>"], tiny.ADDED)
GLM = Vocabulary(
    special=["[gMASK]", "<|system|>", "<|user|>", "<|assistant|>", "<|observation|>", "<sop>"],
    added=[*QWEN.added, "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"],
)
HARMONY = Vocabulary(
    special=[
        *("<|start|>", "<|message|>", "<|return|>", "<|end|>"),
        *("<|channel|>", "<|constrain|>", "<|call|>"),
    ],
    added=[],
)
MISTRAL = Vocabulary(
    special=[
        *("<s>", "[INST]", "</s>", "[/INST]", "[SYSTEM_PROMPT]", "[/SYSTEM_PROMPT]"),
        *("[AVAILABLE_TOOLS]", "[/AVAILABLE_TOOLS]", "[TOOL_RESULTS]", "[/TOOL_RESULTS]"),
        *("[TOOL_CALLS]", "[ARGS]", "[CALL_ID]", "[THINK]", "[/THINK]"),
    ],
    added=[],
)
GRANITE = Vocabulary(
    ["<|start_of_role|>", "<|end_of_role|>", "<|end_of_text|>", "<|tool_call|>"], []
)
DEEPSEEK = Vocabulary(["<s>", "<\uff5cUser\uff5c>", "</s>"], tiny.ADDED)

# Each template is listed with its vocabulary and the tool call format that it implies.
VENDORS = {
    "qwen3": (QWEN, "json"),
    "qwen3.5": (QWEN, "xml"),
    "qwen3.6": (QWEN, "xml"),
    "qwen3-coder": (QWEN, "xml"),
    "gemma-4": (GEMMA, "gemma"),
    "gemma-4-2026-04": (GEMMA, "gemma"),
    "llama-3.1": (LLAMA, "llama"),
    "lfm2": (LFM, "lfm"),
    "lfm2.5": (LFM, "lfm"),
    "laguna-xs.2": (LAGUNA, "laguna"),
    "glm-4.7-flash": (GLM, "glm"),
    "lfm2.5-instruct": (LFM, "lfm"),
    "gpt-oss": (HARMONY, "harmony"),
    "devstral-small": (MISTRAL, "mistral"),
    "ministral-3": (MISTRAL, "mistral"),
    "granite-3.3": (GRANITE, "granite"),
}

# These are all of the templates. A format of None means that none can read the template's calls.
ALL = VENDORS | {"r1-distill-qwen": (DEEPSEEK, None)}

FIRST_ADDED = 256
TURN_ENDS = ("<|call|>", "<|observation|>")  # Their vendors declare these beside the usual one.
DATE = datetime(2026, 1, 2)  # Some templates write today's date, so stored renderings have this.

TIDE = {
    "name": "tide",
    "description": "Tides for a <port> & its coast, en français",
    "parameters": {
        "type": "object",
        "properties": {
            "port": {"type": "string", "description": "A name"},
            "days": {"type": "integer"},
        },
        "required": ["port"],
    },
}
TOOLS = [{"type": "function", "function": TIDE}]
CALL = {
    "id": "c1",
    "type": "function",
    "function": {"name": "tide", "arguments": {"port": "Brest", "days": 2}},
}
CONVERSATION = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Hello"},
    {"role": "assistant", "content": "Hi."},
    {"role": "user", "content": "When is high tide in Brest? <b>é</b>"},
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c1", "content": '{"high": "06:12"}'},
]


def template(name):
    if not FOLDER.exists():
        pytest.skip("the vendors' templates are not beside the checkout")
    return (FOLDER / f"{name}.jinja").read_text()


def named_tokens(special):
    """The tiny model's config declares the first and the third added token."""
    return {"bos_token": special[0], "eos_token": special[2]}


def write_model(folder, name, source=None):
    """Writes a tiny model with a vendor's control tokens, and its template or else `source`."""
    (special, added), _ = ALL[name]
    tokenizer = tiny.byte_tokenizer(special, added)
    tiny.write_safetensors(folder, tokenizer=tokenizer, template=source or template(name))
    (folder / "special_tokens_map.json").write_text(json.dumps(named_tokens(special)))
    ends = [FIRST_ADDED + special.index(token) for token in TURN_ENDS if token in special]
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": ends}))
    return folder
