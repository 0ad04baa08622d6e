"""Has HAProxy find a replica by DNS, as in compose and Kubernetes, and writes down what it saw.

It runs as a script, inside a network namespace that has only loopback:

    discovery.py FOLDER MODEL
"""

import json
import socket
import struct
import sys
import threading
from pathlib import Path

from support.outside import bring_up_loopback
from support.routers import haproxy_with
from support.serving import CHAT, scripted, user, wait_until

HEADER_BYTES = 12
TYPE_A = 1
FOUND = 0x8180
NO_SUCH_NAME = 0x8183
# It points back at the question's name, and has the type, class, lifetime and length of an address.
LOOPBACK_RECORD = struct.pack("!HHHIH", 0xC00C, TYPE_A, 1, 1, 4) + socket.inet_aton("127.0.0.1")


def answer_queries(channel, is_listed):
    while True:
        query, client = channel.recvfrom(512)
        question = query[HEADER_BYTES : query.index(b"\0", HEADER_BYTES) + 5]
        if is_listed.is_set():
            reply = struct.pack("!5H", FOUND, 1, 1, 0, 0) + question + LOOPBACK_RECORD
        else:
            reply = struct.pack("!5H", NO_SUCH_NAME, 1, 0, 0, 0) + question
        channel.sendto(query[:2] + reply, client)


def main(folder, model):
    bring_up_loopback()
    is_listed = threading.Event()
    is_listed.set()
    channel = socket.socket(type=socket.SOCK_DGRAM)
    channel.bind(("127.0.0.1", 53))
    threading.Thread(target=answer_queries, args=(channel, is_listed), daemon=True).start()
    resolv_conf = folder / "resolv.conf"
    resolv_conf.write_text("nameserver 127.0.0.1\n")
    bind = 'mount --bind "$0" /etc/resolv.conf && exec "$@"'
    with_own_resolver = ["unshare", "--mount", "sh", "-c", bind, resolv_conf]

    with scripted(model) as server:
        name = server.url.replace("http://127.0.0.1", "replicas")
        with haproxy_with({"REPLICAS_DNS": name}, with_own_resolver) as front:
            server.model.says("a" * 3000, delay=0.05)
            body = {"messages": user("hi"), "max_tokens": 3000, "stream": True}
            with front.http.stream("POST", CHAT, json=body) as stream:
                is_listed.clear()
                wait_until(lambda: front.http.get("/health").status_code == 503, 120)
                was_running = server.load == (1, 0)
                server.model.delay = 0
                has_ended = stream.read().endswith(b"[DONE]\n\n")
            is_listed.set()
            wait_until(lambda: front.http.get("/health").is_success)
    report = {"stream_outlived_the_name": was_running and has_ended}
    (folder / "report.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(Path(sys.argv[1]), sys.argv[2])
