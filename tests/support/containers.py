"""Reads the `docker run` lines that the launcher makes."""

import csv
import os
from pathlib import Path

from support.host import ROOT

LAUNCHER = [ROOT / "lucebox.sh"]


def flag_values(argv, flag):
    return [argv[i + 1] for i, arg in enumerate(argv) if arg == flag]


class Container:
    """Models what a `docker run` line would let its process see."""

    def __init__(self, argv):
        self.argv = argv
        self.variables = {}
        for arg in flag_values(argv, "--env"):
            name, has_value, value = arg.partition("=")
            self.variables[name] = value if has_value else os.environ[name]
        mounts = [(*arg.split(":"), "rw")[:3] for arg in flag_values(argv, "--volume")]
        for row in csv.reader(flag_values(argv, "--mount")):
            fields = dict(field.partition("=")[::2] for field in row)
            access = "ro" if "readonly" in fields else "rw"
            mounts.append((fields["source"], fields["target"], access))
        self.mounts = {Path(target): (Path(source), access) for source, target, access in mounts}
        assert len(self.mounts) == len(mounts), "Docker refuses two mounts at one place"
        for target, (source, _) in self.mounts.items():
            assert source.exists() and self._resolve(target) == target

    def access(self, path):
        """Returns "rw" or "ro" if the path leads to the same file as on the host, or else None."""
        origin, access = self._origin(self._resolve(Path(path)))
        return access if origin and origin.exists() and origin.samefile(path) else None

    def _origin(self, path):
        for target in (path, *path.parents):
            if target in self.mounts:
                source, access = self.mounts[target]
                return source / path.relative_to(target), access
        return None, None

    def _resolve(self, path):
        found = Path("/")
        for part in path.parts[1:]:
            found = found.parent if part == ".." else found / part
            above, _ = self._origin(found.parent)
            if part != ".." and above and (above / part).is_symlink():
                found = self._resolve(found.parent / (above / part).readlink())
        return found


def touch(path):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch()
    return path
