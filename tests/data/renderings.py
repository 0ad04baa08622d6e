"""Stores how transformers renders each vendor's template. It needs transformers, but no PyTorch.

Only digests are kept, since the prompts' text belongs to the vendors.

PYTHONPATH=tests python tests/data/renderings.py
"""

import hashlib
import json
from types import SimpleNamespace

import transformers
from transformers.utils import chat_template_utils

from support import tiny, vendors

LFM_CALL = "<|tool_call_start|>[tide(port='Brest', days=2)]<|tool_call_end|>"
GRANITE_CALL = '<|tool_call|>[{"name": "tide", "arguments": {"port": "Brest", "days": 2}}]'
# These templates ignore `tool_calls`, so the call goes in the content.
CALLS_AS_TEXT = {"lfm2": LFM_CALL, "lfm2.5-instruct": LFM_CALL, "granite-3.3": GRANITE_CALL}


def rendering(name, thinking):
    (special, added), _ = vendors.VENDORS[name]
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tiny.byte_tokenizer(special, added), **vendors.named_tokens(special)
    )
    conversation = [dict(message) for message in vendors.CONVERSATION]
    if name in CALLS_AS_TEXT:
        conversation[4] = {"role": "assistant", "content": CALLS_AS_TEXT[name]}
    variables = {"enable_thinking": thinking}
    ending = ""
    if name == "gpt-oss" and not thinking:  # Its template has no switch.
        variables["reasoning_effort"] = "low"
        ending = "<|channel|>analysis<|message|><|end|>"
    tokens = tokenizer.apply_chat_template(
        conversation,
        vendors.TOOLS,
        chat_template=vendors.template(name),
        add_generation_prompt=True,
        return_dict=False,
        **variables,
    )
    return tokens + tokenizer.encode(ending)


if __name__ == "__main__":
    chat_template_utils.datetime = SimpleNamespace(now=lambda: vendors.DATE)
    digests = {
        f"{name} {thinking}": hashlib.sha256(repr(rendering(name, thinking)).encode()).hexdigest()[
            :24
        ]
        for name in vendors.VENDORS
        for thinking in (False, True)
    }
    (tiny.DATA / "renderings.json").write_text(json.dumps(digests, indent=2) + "\n")
