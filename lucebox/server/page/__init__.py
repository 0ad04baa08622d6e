"""The page at / is three files sent as one, with a policy that lets it load nothing else."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from starlette.responses import HTMLResponse


def page_response() -> HTMLResponse:
    style = _read("page.css")
    script = _read("page.js")
    html = _read("page.html")
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash_source(style)}; script-src {_hash_source(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return HTMLResponse(html, headers={"content-security-policy": policy})


@cache
def _read(name: str) -> str:
    return Path(__file__).with_name(name).read_text("utf-8")


def _hash_source(text: str) -> str:
    """Returns what a Content-Security-Policy must list to allow exactly this inline text."""
    digest = hashlib.sha256(text.encode()).digest()
    return f"'sha256-{base64.b64encode(digest).decode()}'"
