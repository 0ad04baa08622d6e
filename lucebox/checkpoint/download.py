"""Fetches files from the Hugging Face hub. Its own client starts over after an interruption."""

import hashlib
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from glob import escape
from pathlib import Path
from typing import NamedTuple

import huggingface_hub as hub

from lucebox.console import progress_bar
from lucebox.errors import CheckpointError
from lucebox.files import locked

ATTEMPTS = 4  # in a row that bring no byte
PATIENCE_SECONDS = 60


class RemoteFile(NamedTuple):
    name: str
    size: int
    version: str
    sha256: str | None  # the hub knows it of large files

    def partial(self, folder: Path) -> Path:
        """Named by version, so that a file that changed meanwhile is not spliced."""
        return folder / f"{self.name}.{self.version[:12]}.partial"

    def missing_bytes(self, folder: Path) -> int:
        partial = self.partial(folder)
        return self.size - (partial.stat().st_size if partial.exists() else 0)


def list_files(repository: str) -> dict[str, RemoteFile]:
    with _failures(repository):
        return {
            f.path: RemoteFile(f.path, f.size, f.blob_id, f.lfs.sha256 if f.lfs else None)
            for f in hub.list_repo_tree(repository, recursive=True)
            if isinstance(f, hub.RepoFile) and not {"", ".."} & set(f.path.split("/"))
        }


def download(repository: str, files: list[RemoteFile], folder: Path) -> None:
    """In order. Each file appears whole, and a later call goes on from any interruption."""
    with _failures(repository), locked(folder):
        files = [file for file in files if not (folder / file.name).exists()]
        needed = sum(file.missing_bytes(folder) for file in files)
        if needed > (free := shutil.disk_usage(folder).free):
            raise CheckpointError(
                f"{repository} needs {needed / 1e9:.1f} GB of disk and {folder} has "
                f"{free / 1e9:.1f} GB: free some, or see --models"
            )
        with progress_bar(f"Downloading {repository}, {needed / 1e9:.2f} GB", needed) as advance:
            for file in files:
                _fetch(repository, file, folder, advance)


def _fetch(repository: str, file: RemoteFile, folder: Path, advance: Callable[[int], None]) -> None:
    path, partial = folder / file.name, file.partial(folder)
    path.parent.mkdir(parents=True, exist_ok=True)
    for stale in set(path.parent.glob(f"{escape(path.name)}.*.partial")) - {partial}:
        stale.unlink()
    partial.touch()
    failures = 0
    while (missing := file.missing_bytes(folder)) > 0:
        try:
            _append(hub.hf_hub_url(repository, file.name), partial, advance)
            problem = Exception("the server sent too little")
        except Exception as error:
            if _status(error) in (401, 403, 404) or getattr(error, "errno", None):
                raise
            problem = error
        failures = failures + 1 if file.missing_bytes(folder) >= missing else 0
        if failures == ATTEMPTS:
            raise problem
    with partial.open("rb") as data:
        is_sound = not file.sha256 or hashlib.file_digest(data, "sha256").hexdigest() == file.sha256
    if missing or not is_sound:
        partial.unlink()
        raise CheckpointError(f"{file.name} of {repository} arrived damaged: try again")
    partial.replace(path)


def _append(url: str, partial: Path, advance: Callable[[int], None]) -> None:
    start = partial.stat().st_size
    headers = {"accept-encoding": "identity"}
    headers |= {"authorization": f"Bearer {token}"} if (token := hub.get_token()) else {}
    headers |= {"range": f"bytes={start}-"} if start else {}
    with hub.get_session().stream(
        "GET", url, headers=headers, timeout=PATIENCE_SECONDS, follow_redirects=True
    ) as response:
        response.raise_for_status()
        with partial.open("ab" if response.status_code == 206 else "wb") as out:
            for chunk in response.iter_bytes():
                advance(out.write(chunk))


def _status(error: Exception) -> int | None:
    return getattr(getattr(error, "response", None), "status_code", None)


@contextmanager
def _failures(repository: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # the hub's client and its HTTP library share no base class
        reason = next(iter(str(error).strip().splitlines()), type(error).__name__)
        if (status := _status(error)) in (401, 403, 404):
            reason = f"it does not exist, or needs `hf auth login` and its licence (HTTP {status})"
        raise CheckpointError(f"cannot download {repository}: {reason}") from None
