"""Takes a program written with an SDK through a tool call and a second turn.

It runs as a script, inside a network namespace that has only loopback:

    sdks.py FOLDER MODEL JOB COMMAND...

The command gets the JOB, a JSON object, with the server and the questions added. FOLDER gets
`report.json`.
"""

import json
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

from lucebox.loader.model import load_model
from lucebox.settings import load_settings
from support.acting import API_KEY, Actor, Recorder
from support.outside import bring_up_loopback
from support.serving import in_thread

QUESTIONS = ["What will the weather be?", "What should I take?"]
ARGUMENTS = {"city": 'Zürich "West"', "days": 3}
CALL = json.dumps({"name": "forecast", "arguments": ARGUMENTS}, ensure_ascii=False)
RESULT = "sleet, then fog"
REPLIES = ["It will be wet.", "An umbrella."]


def line_for(prompt):
    if RESULT not in prompt:
        return f"<tool_call>\n{CALL}\n</tool_call>"  # A strict tool's grammar needs the newlines.
    return REPLIES[1] if QUESTIONS[1] in prompt else REPLIES[0]


def main(folder, path, job, *command):
    bring_up_loopback()
    settings = load_settings(model=path, api_key=API_KEY, quant="none", speculation="off")
    model = load_model(settings)
    with in_thread(replace(model, program=Actor(model, line_for)), settings) as server:
        recorder = Recorder(server.chat_engine, model.tokenizer)
        given = {"url": server.url, "key": API_KEY, "questions": QUESTIONS, "result": RESULT}
        result = subprocess.run(
            [*command, json.dumps(json.loads(job) | given)],
            env={"HOME": str(folder)},
            cwd=folder,
            stdout=subprocess.PIPE,
            check=True,
            timeout=600,
        )
    report = json.loads(result.stdout) | recorder.report()
    (folder / "report.json").write_text(json.dumps(report, indent=1))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
