"""A host whose system commands are stubs that record their arguments."""

import os
import shlex
import subprocess
from pathlib import Path

from support.serving import COMMAND

STUBBED_COMMANDS = ("docker", "systemctl", "loginctl", "journalctl", "nvidia-smi")
ROOT = Path(__file__).parents[2]
HAS_GPU = Path("/dev/nvidiactl").exists() or Path("/dev/dxg").exists()


def use_hub_cache(folder, patch):
    """The hub's library reads the variable as it is imported, so its copy is set too."""
    patch.setenv("HF_HUB_CACHE", str(folder))
    patch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(folder))


class Host:
    def __init__(self, folder, patch):
        self.folder = folder
        self.config = Path(os.environ["LUCEBOX_HOME"], "config.toml")
        self.models = Path(os.environ["LUCEBOX_MODELS"])
        self._patch = patch
        (folder / "bin").mkdir()
        (folder / "calls").touch()
        patch.setenv("PATH", str(folder / "bin"), prepend=os.pathsep)
        for name in STUBBED_COMMANDS:
            self.has(name, "exit 1")

    def has(self, name, script=""):
        """Puts a command on the PATH that records its call and runs this bash script."""
        path = self.folder / "bin" / name
        path.write_text(f'#!/bin/bash\necho {name} "$*" >>"{self.folder}/calls"\n{script}\n')
        path.chmod(0o755)

    def has_gpus(self, *rows):
        """Each row is as nvidia-smi prints it: name, capability, total and free MiB, driver."""
        uuids = shlex.join(f"GPU-{index}-uuid" for index in range(len(rows)))
        answer = f"case $* in *=uuid) set -- {uuids};; *) set -- {shlex.join(rows)};; esac"
        self.has("nvidia-smi", f'{answer}; printf "%s\\n" "$@"')

    def has_nvcc(self, version, architectures, on_preprocess=""):
        """Installs the only nvcc. It writes empty files, and runs `on_preprocess` for -E."""
        self._patch.setenv("CUDA_HOME", str(self.folder))
        codes = " ".join(f"sm_{architecture}" for architecture in architectures)
        answers = (
            f"--version) echo V{version};; --list-gpu-code) echo {codes};; -E) {on_preprocess};;"
        )
        self.has("nvcc", f'case $1 in {answers} *) touch "${{@: -1}}";; esac')

    @property
    def calls(self):
        return (self.folder / "calls").read_text().splitlines()

    def write_config(self, text):
        self.config.parent.mkdir(exist_ok=True)
        self.config.write_bytes(text if isinstance(text, bytes) else text.encode())

    def run(self, *args, status=0, command=COMMAND):
        argv = [str(arg) for arg in (*command, *args)]
        result = subprocess.run(argv, capture_output=True, text=True, timeout=900)
        assert result.returncode == status, result.stdout + result.stderr
        return result

    def refusal(self, *args, lines=1, **options):
        """Returns the error of a command that must fail cleanly, in this many lines."""
        error = self.run(*args, status=1, **options).stderr
        assert lines in (None, error.count("\n")) and "Traceback" not in error, error
        return error
