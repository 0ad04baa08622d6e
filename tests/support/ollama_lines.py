"""Reads the replies of Ollama's routes as strictly as its strictest clients do."""

import json

from lucebox.server.http.warnings import WARNING_HEADER
from support.serving import check


def lines_of(server, path, **body):
    """Returns a stream's lines. None may be blank, and each must fit the OpenAPI document."""
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    assert response.headers["content-type"] == "application/x-ndjson"
    *lines, rest = response.text.split("\n")
    assert not rest
    documents = list(map(json.loads, lines))
    check(path, "post", response, documents)
    return documents


def warnings_of(server, path, **body):
    response = server.http.post(path, json=body)
    assert response.status_code == 200, response.text
    return response.headers.get(WARNING_HEADER, "")
