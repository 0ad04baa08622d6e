"""Schemathesis makes valid and invalid requests from the OpenAPI document."""

import subprocess
import sys
from pathlib import Path

import pytest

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


def test_no_request_gives_a_5xx_or_an_undocumented_answer(tiny_model, tmp_path):
    pytest.importorskip("schemathesis")
    with daemon(tiny_model, "--max-ctx", 200, "--threads", 1) as server:
        program = Path(sys.executable).with_name("schemathesis")
        argv = [program, "run", f"{server.url}/openapi.json", "--checks", ",".join(CHECKS)]
        argv += ["--max-examples", "30", "--seed", "1"]
        result = subprocess.run(argv, cwd=tmp_path)
        assert result.returncode == 0 and "Traceback" not in server.log()
        assert server.log().count("POST /v1/") > 500
