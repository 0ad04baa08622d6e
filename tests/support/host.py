"""A host whose system commands are stand-ins that record their words."""

import os
import shlex
import subprocess
from pathlib import Path

from support.serving import COMMAND

STAND_INS = ("docker", "systemctl", "loginctl", "journalctl", "nvidia-smi")
ROOT = Path(__file__).parents[2]
HAS_GPU = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


class Host:
    def __init__(self, folder, patch):
        self.folder = folder
        self.config = Path(os.environ["LUCEBOX_HOME"], "config.toml")
        self.models = Path(os.environ["LUCEBOX_MODELS"])
        self._patch = patch
        (folder / "bin").mkdir()
        (folder / "calls").touch()
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        for name in STAND_INS:
            self.has(name, "exit 1")

    def has(self, name, script=""):
        path = self.folder / "bin" / name
        path.write_text(f'#!/bin/bash\necho {name} "$*" >>"{self.folder}/calls"\n{script}\n')
        path.chmod(0o755)

    def has_gpus(self, *rows):
        """Each is a row of nvidia-smi's: name, capability, total and free MiB, driver."""
        uuids = shlex.join(f"GPU-{index}-uuid" for index in range(len(rows)))
        answer = f"case $* in *=uuid) set -- {uuids};; *) set -- {shlex.join(rows)};; esac"
        self.has("nvidia-smi", f'{answer}; printf "%s\\n" "$@"')

    def has_nvcc(self, version, architectures, trial=""):
        """The only one. It makes empty files, and runs `trial` when asked to preprocess."""
        self._patch.setenv("CUDA_HOME", str(self.folder))
        codes = " ".join(f"sm_{architecture}" for architecture in architectures)
        answers = f"--version) echo V{version};; --list-gpu-code) echo {codes};; -E) {trial};;"
        self.has("nvcc", f'case $1 in {answers} *) touch "${{@: -1}}";; esac')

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
