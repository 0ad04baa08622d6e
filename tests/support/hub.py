"""A model hub on loopback that serves a folder of repositories to the real client."""

import hashlib
import json
import re
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40


@contextmanager
def hub(root):
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            path, body, status, headers = unquote(urlsplit(self.path).path), None, 200, {}
            if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/\w+", path):
                folder = root / match[1]
                files = [
                    {
                        "type": "file",
                        "path": str(f.relative_to(folder)),
                        "size": f.stat().st_size,
                        "oid": "0",
                        "lfs": {
                            "oid": hashlib.sha256(f.read_bytes()).hexdigest(),
                            "size": 0,
                            "pointerSize": 0,
                        },
                    }
                    for f in folder.rglob("*.*")
                ]
                body = json.dumps(files).encode() if files else None
            elif match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path):
                body = (root / match[1] / match[2]).read_bytes()
                headers["ETag"] = hashlib.sha256(body).hexdigest()
                if self.command == "GET":
                    start = int(re.search(r"\d+", self.headers.get("Range", "0"))[0])
                    if start:
                        status, headers["Content-Range"] = (
                            206,
                            f"bytes {start}-{len(body) - 1}/{len(body)}",
                        )
                    body = body[start:]
                    server.downloads.append((match[2], start))
            self.send_response(404 if body is None else status)
            for name, value in {
                "X-Repo-Commit": COMMIT,
                "Content-Length": len(body or ""),
                **headers,
            }.items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET" and "ETag" in headers:
                server.send(self.wfile, body)
            elif self.command == "GET":
                self.wfile.write(body or b"")

        do_HEAD = do_GET

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.downloads = []
        server.send = lambda out, body: out.write(body)
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield server
        server.shutdown()
