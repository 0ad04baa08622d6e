"""A model hub on loopback that serves a folder of repositories, and files that are generated.

A test steers it through the attributes of the server that `hub` yields:

- `generated["owner/repo/name"] = (size, sha256 or None, chunks)`, where `chunks(start)` yields the
  bytes from that offset on, adds a file that is stored nowhere.
- `refusals["listing"]` and `refusals["file"]` hold a `(status, headers)` for each of the next such
  requests. The status None drops the connection, and the entry None lets a request through.
- `send(out, body)` writes a file's body. It gets all of it at once, so it suits small files only.
- `downloads` has the name and the offset of each download, `reads` the name and the range of each
  bounded read, which `send` does not see, and `requests` the headers of every request.
"""

import hashlib
import json
import re
import threading
from contextlib import contextmanager, suppress
from functools import partial
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

from huggingface_hub import constants

CHUNK_BYTES = 1 << 20


def read_from(path, start):
    with path.open("rb") as file:
        file.seek(start)
        while chunk := file.read(CHUNK_BYTES):
            yield chunk


def first_bytes(chunks, count):
    data = bytearray()
    for chunk in chunks:
        data += chunk
        if len(data) >= count:
            break
    return data[:count]


def sha256_of(path):
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def listing_entry(name, size, sha256):
    entry = {"type": "file", "path": name, "size": size, "oid": "0"}
    if sha256:
        entry["lfs"] = {"oid": sha256, "size": size, "pointerSize": 0}
    return entry


class Hub(ThreadingHTTPServer):
    def __init__(self, root):
        super().__init__(("127.0.0.1", 0), Handler)
        self.root = root
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.generated = {}
        self.refusals = {"listing": [], "file": []}
        self.send = None
        self.page_size = 1000
        self.supports_ranges = True
        self.downloads = []
        self.reads = []
        self.requests = []

    def listing(self, repository):
        folder = self.root / repository
        entries = [
            listing_entry(str(path.relative_to(folder)), path.stat().st_size, sha256_of(path))
            for path in sorted(folder.rglob("*"))
            if path.is_file()
        ]
        for name, (size, sha256, _) in self.generated.items():
            if name.startswith(f"{repository}/"):
                entries.append(listing_entry(name.removeprefix(f"{repository}/"), size, sha256))
        return entries

    def file(self, name):
        """Returns the size and the `chunks` function of a file, or None if there is none."""
        if name in self.generated:
            size, _, chunks = self.generated[name]
            return size, chunks
        path = self.root / name
        return (path.stat().st_size, partial(read_from, path)) if path.is_file() else None


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self.headers)
        path = unquote(urlsplit(self.path).path)
        with suppress(ConnectionError):  # Some tests kill their clients.
            if match := re.fullmatch(r"/api/models/([^/]+/[^/]+)/tree/\w+", path):
                if not self.refuse("listing"):
                    self.send_listing(match[1])
            elif match := re.fullmatch(r"/([^/]+/[^/]+)/resolve/\w+/(.+)", path):
                if not self.refuse("file"):
                    self.send_file(match[1], match[2])
            else:
                self.send_head(404)

    def refuse(self, kind):
        refusals = self.server.refusals[kind]
        refusal = refusals.pop(0) if refusals else None
        if not refusal:
            return False
        status, headers = refusal
        if status:
            self.send_head(status, headers=headers)
        return True

    def send_listing(self, repository):
        entries = self.server.listing(repository)
        if not entries:
            self.send_head(404)
            return
        url = urlsplit(self.path)
        start = int(parse_qs(url.query).get("cursor", ["0"])[0])
        end = start + self.server.page_size
        headers = {}
        if end < len(entries):
            headers["Link"] = f'<{self.server.url}{url.path}?cursor={end}>; rel="next"'
        body = json.dumps(entries[start:end]).encode()
        self.send_head(200, len(body), headers)
        self.wfile.write(body)

    def send_file(self, repository, name):
        file = self.server.file(f"{repository}/{name}")
        if not file:
            self.send_head(404)
            return
        size, chunks = file
        range_header = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if range_header and range_header[2] and self.server.supports_ranges:
            wanted = range(int(range_header[1]), min(int(range_header[2]) + 1, size))
            self.server.reads.append((name, wanted))
            self.send_head(
                206, len(wanted), {"Content-Range": f"bytes {wanted[0]}-{wanted[-1]}/{size}"}
            )
            self.wfile.write(first_bytes(chunks(wanted.start), len(wanted)))
            return
        start = 0
        status = 200
        headers = {}
        if range_header and self.server.supports_ranges:
            start = int(range_header[1])
            status = 206
            headers["Content-Range"] = f"bytes {start}-{size - 1}/{size}"
        self.server.downloads.append((name, start))
        self.send_head(status, size - start, headers)
        if self.server.send:
            self.server.send(self.wfile, b"".join(chunks(start)))
        else:
            self.wfile.writelines(chunks(start))

    def send_head(self, status, length=0, headers=None):
        self.send_response_only(status)
        defaults = {"Date": self.date_time_string(), "Content-Length": length}
        for name, value in (defaults | (headers or {})).items():
            self.send_header(name, value)
        self.end_headers()

    def log_message(self, *_):
        pass


@contextmanager
def hub(root):
    with Hub(root) as server:
        threading.Thread(target=server.serve_forever, args=[0.05], daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def point_at(url, patch):
    """The hub's client has read HF_ENDPOINT already, if it runs in the test's own process."""
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, url)
    patch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    patch.setattr(constants, "ENDPOINT", url)


@contextmanager
def serving_hub(root, patch):
    """Runs a hub for the test's own process."""
    with hub(root) as server:
        point_at(server.url, patch)
        yield server
