"""The page at /: three files sent as one, with a policy that lets it load nothing else."""

import base64
import hashlib
from functools import cache
from pathlib import Path

from starlette.responses import HTMLResponse


def page() -> HTMLResponse:
    html, policy = _assembled()
    return HTMLResponse(html, headers={"content-security-policy": policy})


@cache
def _assembled() -> tuple[str, str]:
    html, style, script = (
        Path(__file__).with_name(f"page.{suffix}").read_text("utf-8")
        for suffix in ("html", "css", "js")
    )
    html = html.replace("<style></style>", f"<style>{style}</style>")
    html = html.replace("<script></script>", f"<script>{script}</script>")
    policy = (
        f"default-src 'none'; style-src {_hash(style)}; script-src {_hash(script)}; "
        "connect-src 'self'; img-src data:; base-uri 'none'; frame-ancestors 'none'"
    )
    return html, policy


def _hash(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"
