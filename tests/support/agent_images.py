"""Has a real coding agent read an image file, and writes down what reached the vision tower.

It runs as `agents.py` does, with a scripted language model beside a real, tiny tower:

    agent_images.py FOLDER AGENT MODEL
"""

import hashlib
import json
import shutil
import sys
from dataclasses import replace
from pathlib import Path

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support.acting import API_KEY, Actor, Recorder
from support.agents import converse
from support.outside import bring_up_loopback
from support.pictures import watch_tower
from support.serving import in_thread
from support.vision import SCREENSHOT, WORD

# Each agent has a tool that opens an image, with a parameter for its path.
VIEWERS = {
    "claude": ("Read", "file_path"),
    "codex": ("view_image", "path"),
    "opencode": ("read", "filePath"),
    "pi": ("read", "path"),
    "qwen-code": ("read_file", "file_path"),
}


def digest_of(image):
    return hashlib.sha256(repr(image.size).encode() + image.convert("RGB").tobytes()).hexdigest()


def main(folder, agent, path):
    bring_up_loopback()
    file = folder / "home/project/screen.png"
    file.parent.mkdir(parents=True)
    shutil.copy(SCREENSHOT, file)
    tool, parameter = VIEWERS[agent]

    def line_for(prompt):
        if f'"name": "{tool}"' not in prompt:
            return "A note"
        if "<|vision_start|>" in prompt:
            return f"It is {WORD}."
        if "<tool_response>" in prompt:
            return "I see no image."
        call = {"name": tool, "arguments": {parameter: str(file)}}
        return f"<tool_call>{json.dumps(call)}</tool_call>"

    options = {"quant": "none", "speculation": "off", "max_ctx": 400_000}
    settings = load_settings(model=path, api_key=API_KEY, **options)
    model = load_model(settings)
    seen = watch_tower(model)
    actor = Actor(model, line_for, thinks=False)
    with in_thread(replace(model, program=actor), settings) as server:
        recorder = Recorder(server.chat_engine, model.tokenizer)
        turns = list(converse(agent, server.url, folder, file, []))
    report = {"turns": turns, "seen": list(map(digest_of, seen))} | recorder.report()
    (folder / "report.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
