"""A host whose system commands are stand-ins that record their words."""

import os
import subprocess
from pathlib import Path

from support.serving import COMMAND

STAND_INS = ("docker", "systemctl", "loginctl", "journalctl", "nvidia-smi")
ROOT = Path(__file__).parents[2]


class Host:
    def __init__(self, folder, patch):
        self.folder = folder
        self.config = Path(os.environ["LUCEBOX_HOME"], "config.toml")
        self.models = Path(os.environ["LUCEBOX_MODELS"])
        (folder / "bin").mkdir()
        (folder / "calls").touch()
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        for name in STAND_INS:
            self.has(name, "exit 1")

    def has(self, name, script=""):
        path = self.folder / "bin" / name
        path.write_text(f'#!/bin/bash\necho {name} "$*" >>"{self.folder}/calls"\n{script}\n')
        path.chmod(0o755)

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def write_config(self, text):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_bytes(text if isinstance(text, bytes) else text.encode())

    def run(self, *words, status=0, command=COMMAND):
        words = list(map(str, (*command, *words)))
        result = subprocess.run(words, capture_output=True, text=True, timeout=900)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def refusal(self, *words, lines=1, **options):
        error = self.run(*words, status=1, **options).stderr
        assert lines in (None, error.count("\n")) and "Traceback" not in error, error
        return error
