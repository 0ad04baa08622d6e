"""Stores digests of the ids that transformers' processors give for a conversation with pictures.

PYTHONPATH=tests python tests/data/image_prompts.py FOLDER_OF_EACH_SMOLVLM...
"""

import hashlib
import json
import sys
from pathlib import Path

from smolvlm import processor_of

from support import tiny, vision


def part(piece):
    if isinstance(piece, str):
        return {"type": "text", "text": piece}
    return {"type": "image", "image": vision.image(*piece)}


def digest(folder, turns):
    messages = [{"role": role, "content": list(map(part, pieces))} for role, *pieces in turns]
    processor = processor_of(folder)
    (ids,) = processor.apply_chat_template(messages, add_generation_prompt=True, tokenize=True)
    return hashlib.sha256(repr(list(ids)).encode()).hexdigest()[:24]


if __name__ == "__main__":
    # A turn is a role, and then texts and the sizes of pictures.
    turns = [
        ["system", "Be brief."],
        ["user", [64, 16], "What is this?"],
        ["assistant", "Noise."],
        ["user", "Compare\n", [9, 40], [40, 30], "\n\nwith ", [64, 16], " please", [1, 1]],
    ]
    digests = {Path(folder).name: digest(folder, turns) for folder in sys.argv[1:]}
    stored = {"turns": turns, "digests": digests}
    (tiny.DATA / "image_prompts.json").write_text(json.dumps(stored) + "\n")
