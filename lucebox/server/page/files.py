"""Serves the page's files, under a policy that lets it load nothing else."""

import hashlib
from pathlib import Path

from starlette.responses import HTMLResponse, Response

from lucebox.errors import RequestError

FOLDER = Path(__file__).parent
MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
VERSION_DIGITS = 12
POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
    "img-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'"
)
HEADERS = {"content-security-policy": POLICY, "x-content-type-options": "nosniff"}


class PageFiles:
    """Reads all files at once, and puts their digest in each asset's URL.

    So no browser gets files of two releases, even if an upgrade comes while the daemon runs.
    """

    def __init__(self, folder: Path = FOLDER) -> None:
        paths = sorted(path for path in folder.glob("assets/*") if path.suffix in MEDIA_TYPES)
        self._assets = {path.name: path.read_bytes() for path in paths}
        html = (folder / "page.html").read_bytes()
        digest = hashlib.sha256(b"".join([html, *self._assets.values()]))
        self._version = digest.hexdigest()[:VERSION_DIGITS]
        self._html = html.replace(b"{version}", self._version.encode())

    def document(self) -> Response:
        return HTMLResponse(self._html, headers=HEADERS | {"cache-control": "no-cache"})

    def asset(self, version: str, name: str) -> Response:
        if version != self._version or name not in self._assets:
            raise RequestError("this release has no such file: reload the page", status=404)
        headers = HEADERS | {"cache-control": "max-age=31536000, immutable"}
        media_type = MEDIA_TYPES[Path(name).suffix]
        return Response(self._assets[name], headers=headers, media_type=media_type)
