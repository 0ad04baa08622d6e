"""Fetches files from the Hugging Face hub.

The hub's own client starts a file over after an interruption, and retries a listing on its own
terms and with no timeout. So only its session, address and token are used here.
"""

import hashlib
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from glob import escape
from http import HTTPStatus
from pathlib import Path
from typing import Any, NamedTuple

import huggingface_hub as hub
from huggingface_hub import constants

from lucebox.checkpoint.file_names import PARTIAL_SUFFIX
from lucebox.checkpoint.retry import (
    HubError,
    NoAnswerError,
    Retries,
    UnreachableError,
    require_time,
    status_of,
    summarize,
    timeout_or,
)
from lucebox.errors import CheckpointError
from lucebox.files import locked
from lucebox.progress import Advance, task

CONNECT_TIMEOUT_SECONDS = 15  # It is short, since a start may be able to do without the download.
READ_TIMEOUT_SECONDS = 60
HASH_CHUNK_BYTES = 1 << 20


class ShortBodyError(Exception):
    """A response ended before it brought any new byte."""


class RemoteFile(NamedTuple):
    name: str
    size: int
    version: str
    sha256: str | None  # The hub knows the checksum of large files only.

    def partial_path(self, folder: Path) -> Path:
        """Returns where an unfinished download lies.

        The name includes the version, so that parts of two versions are never joined.
        """
        return folder / f"{self.name}.{self.version[:12]}{PARTIAL_SUFFIX}"

    def missing_bytes(self, folder: Path) -> int:
        path = self.partial_path(folder)
        return self.size - path.stat().st_size if path.exists() else self.size


def list_files(repository: str) -> dict[str, RemoteFile]:
    files = {}
    with _as_checkpoint_error(repository):
        for entry in _tree_entries(repository):
            name = entry["path"]
            if entry["type"] == "file" and _stays_in_folder(name):
                sha256 = entry["lfs"]["oid"] if entry.get("lfs") else None
                files[name] = RemoteFile(name, entry["size"], entry["oid"], sha256)
    return files


def _stays_in_folder(name: str) -> bool:
    return all(part not in ("", "..") for part in name.split("/"))


def _tree_entries(repository: str) -> Iterator[dict[str, Any]]:
    retries = Retries(repository, timeout_or(CONNECT_TIMEOUT_SECONDS))
    url: str | None = f"{constants.ENDPOINT}/api/models/{repository}/tree/main?recursive=true"
    while url:
        response = retries.call(partial(_get, url))
        yield from response.json()
        url = response.links.get("next", {}).get("url")


def _get(url: str) -> Any:
    response = hub.get_session().get(
        url, headers=_authorization(), timeout=READ_TIMEOUT_SECONDS, follow_redirects=True
    )
    return response.raise_for_status()


def read_range(repository: str, name: str, wanted: range) -> bytes:
    """Reads a part of a file. The range must lie within the file."""

    def read() -> bytes:
        data = bytearray()
        with _open(repository, name, wanted.start, wanted.stop) as chunks:
            for chunk in chunks:
                data += chunk
                if len(data) >= len(wanted):
                    return bytes(data[: len(wanted)])
        raise ShortBodyError("the server sent too little")

    with _as_checkpoint_error(repository):
        return Retries(repository).call(read)


@contextmanager
def _open(
    repository: str, name: str, start: int, stop: int | None = None
) -> Iterator[Iterator[bytes]]:
    """Yields a file's bytes from `start` on. A mirror may send more than those before `stop`."""
    require_time()
    # The hub's CDN refuses to send a very large file without a range, so even 0 gets one.
    last = "" if stop is None else stop - 1
    headers = {"range": f"bytes={start}-{last}", "accept-encoding": "identity"}
    with hub.get_session().stream(
        "GET",
        hub.hf_hub_url(repository, name),
        headers=headers | _authorization(),
        timeout=timeout_or(READ_TIMEOUT_SECONDS),
        follow_redirects=True,
    ) as response:
        response.raise_for_status()
        # A mirror that ignores the range sends the file from its beginning.
        to_skip = 0 if response.status_code == HTTPStatus.PARTIAL_CONTENT else start
        yield _skipping(response.iter_bytes(), to_skip)


def _skipping(chunks: Iterator[bytes], to_skip: int) -> Iterator[bytes]:
    for chunk in chunks:
        yield chunk[to_skip:]
        to_skip = max(0, to_skip - len(chunk))
        require_time()


def download(repository: str, files: list[RemoteFile], folder: Path) -> None:
    """Fetches the files in order. Each appears whole, and a later call resumes an earlier one."""
    with _as_checkpoint_error(repository), locked(folder):
        files = [file for file in files if not (folder / file.name).exists()]
        needed = sum(file.missing_bytes(folder) for file in files)
        free = shutil.disk_usage(folder).free
        if needed > free:
            raise CheckpointError(
                f"{repository} needs {needed / 1e9:.1f} GB of disk and {folder} has "
                f"{free / 1e9:.1f} GB: free some, or see --models"
            )
        file_downloads = [FileDownload(repository, file, folder) for file in files]
        for file_download in file_downloads:
            file_download.resume()
        size = sum(file.size for file in files)
        message = f"Downloading {repository} ({size / 1e9:.2f} GB)"
        with task("downloading", message, size, done=size - needed) as advance:
            for file_download in file_downloads:
                file_download.finish(advance)


class FileDownload:
    """The download of one file. It hashes the bytes as they come, which spares a second pass."""

    def __init__(self, repository: str, file: RemoteFile, folder: Path) -> None:
        self._repository = repository
        self._file = file
        self._path = folder / file.name
        self._partial = file.partial_path(folder)
        self._digest = hashlib.sha256()
        self._received = 0

    def resume(self) -> None:
        """Takes over an earlier run's partial file, and deletes those of other versions."""
        for leftover in self._path.parent.glob(f"{escape(self._path.name)}.*{PARTIAL_SUFFIX}"):
            if leftover != self._partial:
                leftover.unlink()
        if not self._partial.exists():
            return
        self._received = self._partial.stat().st_size
        message = f"Verifying the downloaded part of {self._file.name}"
        with task("verifying", message, self._received) as advance, self._partial.open("rb") as old:
            while chunk := old.read(HASH_CHUNK_BYTES):
                self._digest.update(chunk)
                advance(len(chunk))

    def finish(self, advance: Advance) -> None:
        file = self._file
        self._path.parent.mkdir(parents=True, exist_ok=True)
        self._partial.touch()
        while self._received < file.size:
            Retries(self._repository).call(partial(self._fetch_some, advance))
        if self._received != file.size or file.sha256 not in (None, self._digest.hexdigest()):
            self._partial.unlink()
            raise CheckpointError(f"{file.name} of {self._repository} arrived damaged: try again")
        self._partial.replace(self._path)

    def _fetch_some(self, advance: Advance) -> None:
        """Makes one request. It succeeds if any byte arrives, so progress resets the retries."""
        start = self._received
        try:
            self._append(advance)
        except Exception as error:
            if isinstance(error, OSError) or self._received == start:
                raise
        if self._received == start:
            raise ShortBodyError("the server sent too little")

    def _append(self, advance: Advance) -> None:
        request = _open(self._repository, self._file.name, self._received)
        with request as chunks, self._partial.open("ab") as out:
            for chunk in chunks:
                out.write(chunk)
                self._digest.update(chunk)
                self._received += len(chunk)
                if self._received > self._file.size:
                    return
                advance(len(chunk))


def _authorization() -> dict[str, str]:
    token = hub.get_token()
    return {"authorization": f"Bearer {token}"} if token else {}


@contextmanager
def _as_checkpoint_error(repository: str) -> Iterator[None]:
    try:
        yield
    except CheckpointError:
        raise
    except Exception as error:  # The hub's client and its HTTP library share no base class.
        reason = _explain(repository, error)
        kind = HubError if status_of(error) else NoAnswerError
        raise kind(f"cannot download {repository}: {reason}") from None


def _explain(repository: str, error: Exception) -> str:
    if isinstance(error, UnreachableError):
        return f"the hub at {constants.ENDPOINT} is out of reach ({error})"
    status = status_of(error)
    # Without a token, the hub answers 401 also for a repository that does not exist.
    if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
        return (
            f"it does not exist, or is gated or private (HTTP {status}). Accept its licence at "
            f"{constants.ENDPOINT}/{repository}, and set HF_TOKEN to a token of that account"
        )
    if status == HTTPStatus.NOT_FOUND:
        return f"it does not exist, or HF_TOKEN gives no access to it (HTTP {status})"
    return f"the hub answered HTTP {status}" if status else summarize(error)
