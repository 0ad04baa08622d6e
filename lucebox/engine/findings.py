"""Keeps what a first start has found out about a GPU, in a small JSON file for each finding."""

import json
from collections.abc import Hashable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lucebox.engine.device import Gpu
from lucebox.engine.ops import KvTypes
from lucebox.files import atomic_write, short_hash


def finding_path(
    cache: Path, kind: str, gpu: Gpu, op_signatures: Iterable[Hashable], types: KvTypes
) -> Path:
    """The name changes with the build, the GPU, the driver and the model's shapes."""
    key = short_hash((gpu.identity, sorted(map(repr, op_signatures)), types))
    return cache / f"{kind}-{key}.json"


def load_finding(path: Path, format_version: int) -> dict[str, Any]:
    """Returns the stored fields, or none if the file is missing, damaged or of another format."""
    with suppress(OSError, ValueError, RecursionError):
        stored = json.loads(path.read_bytes())
        if isinstance(stored, dict) and stored.get("format") == format_version:
            return stored
    return {}


def save_finding(path: Path, format_version: int, fields: dict[str, Any]) -> None:
    """If the file cannot be written, the next start only finds it out again."""
    with suppress(OSError), atomic_write(path) as file:
        file.write(json.dumps({"format": format_version, **fields}).encode())
