"""A reverse proxy before a daemon, which records the page's requests and can fail on demand."""

import json
import threading
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import count
from typing import NamedTuple

from support.browsers import LAN_HOST

CHAT = "/v1/chat/completions"
FORWARDED_HEADERS = ("x-api-key", "content-type")
# This script runs before the page's own, and reports what the page throws or its policy blocks.
PROBE = """
const report = (text) => navigator.sendBeacon("probe-error", JSON.stringify(String(text)));
addEventListener("error", (event) => report(event.error?.stack + event.message));
addEventListener("unhandledrejection", (event) => report(event.reason?.stack + event.reason));
addEventListener("securitypolicyviolation", (event) => report(event.violatedDirective));
"""

_prefixes = (f"/llm-{number}" for number in count())  # The page's storage goes by its path.


class Seen(NamedTuple):
    path: str
    body: object


class Proxy(ThreadingHTTPServer):
    def __init__(self, server):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.upstream = server
        self.prefix = next(_prefixes)
        self.url = f"http://{LAN_HOST}:{self.server_port}{self.prefix}/"
        self.requests = []
        self.errors = []
        self.probe = PROBE
        # By the start of a path: "down", "frozen", or the status and the body of an answer.
        self.faults = {}
        self.pause_after = None
        self.is_cutting = False
        self.resumed = threading.Event()

    def bodies(self, path=CHAT):
        return [request.body for request in self.requests if request.path == path]

    def pause(self, text):
        """Holds a stream back, once the reply has said this, until `resume` or `cut`."""
        earlier = self.resumed
        self.resumed = threading.Event()
        self.pause_after = text
        earlier.set()

    def resume(self):
        self.faults = {}
        self.pause(None)

    def cut(self):
        self.is_cutting = True
        self.resume()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        proxy = self.server
        path = self.path.removeprefix(proxy.prefix)
        body = self.rfile.read(int(self.headers.get("content-length", 0)))
        proxy.requests.append(Seen(path, json.loads(body) if body else None))
        fault = next((f for start, f in proxy.faults.items() if path.startswith(start)), None)
        with suppress(OSError):
            if path == self.path or path == "/probe-error":
                proxy.errors.append(body.decode() or f"{path} lacks the prefix")
                self._answer(404, "")
            elif path == "/probe.js":
                self._answer(200, proxy.probe, "text/javascript")
            elif fault == "frozen":
                proxy.resumed.wait()
            elif isinstance(fault, tuple):
                self._answer(*fault)
            elif fault != "down":
                self._forward(path, body)

    do_POST = do_GET

    def _answer(self, status, text, media_type="text/html"):
        self.send_response(status)
        self.send_header("content-type", media_type)
        self.end_headers()
        self.wfile.write(text.encode())

    def _forward(self, path, body):
        headers = {name: self.headers[name] for name in FORWARDED_HEADERS if name in self.headers}
        with closing(HTTPConnection(self.server.upstream.url.removeprefix("http://"))) as upstream:
            upstream.request(self.command, path, body, headers)
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in ("content-length", "transfer-encoding"):
                    self.send_header(name, value)
            self.end_headers()
            if path == CHAT:
                self._stream(response)
            elif path == "/":
                probe = b'<script src="probe.js"></script><title>'
                self.wfile.write(response.read().replace(b"<title>", probe))
            else:
                self.wfile.write(response.read())

    def _stream(self, response):
        proxy = self.server
        said = ""
        for line in response:
            self.wfile.write(line)
            if line.startswith(b"data: {"):
                for choice in json.loads(line.removeprefix(b"data: ")).get("choices", []):
                    delta = choice["delta"]
                    said += delta.get("reasoning_content", "") + delta.get("content", "")
            resumed = proxy.resumed
            if proxy.pause_after is not None and proxy.pause_after in said:
                resumed.wait()
                if proxy.is_cutting:
                    proxy.is_cutting = False
                    return

    def log_message(self, *_):
        pass


@contextmanager
def proxy_before(server):
    with Proxy(server) as proxy:
        thread = threading.Thread(target=proxy.serve_forever, args=[0.05])
        thread.start()
        try:
            yield proxy
        finally:
            proxy.resume()
            proxy.shutdown()
            thread.join()
