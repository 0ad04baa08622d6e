"""Schemathesis makes valid and invalid requests from the OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

from support import pooling
from support.serving import daemon

pytestmark = pytest.mark.slow

# The checks that expect a refusal of all that the schema forbids are left out, because the server
# takes nulls as absent.
CHECKS = (
    "not_a_server_error",
    "status_code_conformance",
    "content_type_conformance",
    "response_schema_conformance",
)


def fuzz(server, folder, *options):
    pytest.importorskip("schemathesis")
    program = Path(sys.executable).with_name("schemathesis")
    argv = [program, "run", f"{server.url}/openapi.json"]
    argv += ["--checks", ",".join(CHECKS), "--max-examples", "30", "--seed", "1", *options]
    result = subprocess.run(argv, cwd=folder)
    assert result.returncode == 0 and "Traceback" not in server.log()


def test_no_request_gives_a_5xx_or_an_undocumented_answer(tiny_model, tmp_path):
    with daemon(tiny_model, "--max-ctx", 200, "--threads", 1) as server:
        fuzz(server, tmp_path)
        assert server.log().count("POST /v1/") > 500
        assert "POST /api/chat 200" in server.log()


@pytest.mark.parametrize(
    ("name", "route"),
    [
        ("bert", "/v1/embeddings"),
        ("bert", "/api/embed"),
        ("bert", "/api/embeddings"),
        ("qwen3-reranker", "/v1/rerank"),
    ],
)
def test_nor_does_one_to_an_embedding_or_reranking_model(name, route, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")  # Token ids must not lead to a download.
    with daemon(pooling.write(tmp_path, name), "--threads", 1) as server:
        fuzz(server, tmp_path, "--include-path", route)
        assert f"POST {route} 200" in server.log()
