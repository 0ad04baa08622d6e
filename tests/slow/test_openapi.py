"""Requests that schemathesis makes from the OpenAPI document, sound and not."""

import subprocess
import sys
from pathlib import Path

import pytest

from support.serving import daemon

pytestmark = pytest.mark.slow

# Not those that want a refusal of all that the schema forbids: nulls count as absent here.
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance"


def test_no_request_gives_a_5xx_or_an_undocumented_answer(tiny_model, tmp_path):
    pytest.importorskip("schemathesis")
    with daemon(tiny_model, "--max-ctx", 200, "--threads", 1) as server:
        words = [
            Path(sys.executable).with_name("schemathesis"),
            "run",
            f"{server.url}/openapi.json",
        ]
        words += ["--checks", f"{CHECKS},response_schema_conformance", "--max-examples", "30"]
        result = subprocess.run([*words, "--seed", "1"], cwd=tmp_path)
        assert result.returncode == 0 and "Traceback" not in server.log()
        assert server.log().count("POST /v1/") > 500
