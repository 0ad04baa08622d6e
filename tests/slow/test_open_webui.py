"""Open WebUI, set up as in deploy/open-webui/compose.yaml, against a daemon with real models."""

import json
import os
import socket
import subprocess
from contextlib import contextmanager, suppress

import httpx
import pytest
import yaml

from lucebox.checkpoint.locate import locate
from support.outside import require
from support.routers import DEPLOY
from support.serving import daemon, user, wait_until

pytestmark = pytest.mark.slow

COMPOSE = DEPLOY / "open-webui" / "compose.yaml"
KEY = "harbour"
CHAT_MODEL = "SmolLM2-135M-Instruct"
EMBEDDER = "all-MiniLM-L6-v2"
OPENAI_PREFIX = "openai"  # It tells the second connection's models from the first's.
START_SECONDS = 600
PARAGRAPHS = [
    "Sourdough needs flour, water, salt and a lively starter. " * 14,
    "The lighthouse keeper trims the lamp so that ships avoid the rocks. " * 12,
    "A compiler turns source code into machine instructions. " * 14,
]


def compose_variables(url):
    text = COMPOSE.read_text().replace("http://lucebox:8080", url)
    services = yaml.safe_load(text.replace("${LUCEBOX_API_KEY}", KEY))["services"]
    return services["open-webui"]["environment"]


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@contextmanager
def open_webui(url, folder):
    """Yields a client that is signed in as the admin."""
    own = {
        "PATH": os.environ["PATH"],
        "HOME": str(folder),
        "DATA_DIR": str(folder),
        "STATIC_DIR": str(folder / "static"),  # It would rewrite the one in its installation.
        "WEBUI_AUTH": "false",
        "ENABLE_OPENAI_API": "true",
        "OPENAI_API_CONFIGS": json.dumps({"0": {"prefix_id": OPENAI_PREFIX}}),
    }
    port = free_port()
    argv = ["open-webui", "serve", "--host", "127.0.0.1", "--port", str(port)]
    process = subprocess.Popen(argv, cwd=folder, env=compose_variables(url) | own)

    def is_up():
        assert process.poll() is None
        with suppress(httpx.TransportError):
            return client.get("/health").is_success

    try:
        with httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=300) as client:
            wait_until(is_up, START_SECONDS)
            token = post(client, "/api/v1/auths/signin", email="", password="")["token"]
            client.headers["authorization"] = f"Bearer {token}"
            yield client
    finally:
        process.terminate()
        process.wait(60)


def post(client, path, **body):
    response = client.post(path, json=body)
    assert response.is_success, response.text
    return response.json()


@pytest.fixture(scope="module")
def lucebox(smollm2, models):
    require("open-webui")
    locate(f"sentence-transformers/{EMBEDDER}", models).fetch()
    with daemon(smollm2, "--api-key", KEY, "--default-max-tokens", 48) as server:
        server.http.headers["authorization"] = f"Bearer {KEY}"
        yield server
        assert "Traceback" not in server.log()


@pytest.fixture(scope="module")
def webui(lucebox, tmp_path_factory):
    with open_webui(lucebox.url, tmp_path_factory.mktemp("webui")) as client:
        listed(client)  # It routes by the last list that it has fetched.
        yield client


def listed(webui):
    return {each["id"]: each for each in webui.get("/api/models?refresh=true").json()["data"]}


def loaded(lucebox):
    return {model["name"] for model in lucebox.get("/api/ps")["models"]}


def test_the_compose_file_is_valid_and_has_the_variables_of_these_tests():
    require("docker-compose")
    argv = ["docker-compose", "--file", COMPOSE, "config", "--format", "json"]
    variables = os.environ | {"LUCEBOX_MODEL": "owner/model", "LUCEBOX_API_KEY": KEY}
    services = json.loads(subprocess.check_output(argv, env=variables))["services"]
    (port,) = services["lucebox"]["ports"]
    url = f"http://lucebox:{port['target']}"
    assert services["open-webui"]["environment"] == compose_variables(url)
    assert {each["ports"][0]["host_ip"] for each in services.values()} == {"127.0.0.1"}


def test_both_connections_list_the_models(webui):
    models = listed(webui)
    for name in (CHAT_MODEL, EMBEDDER):
        assert models[name]["owned_by"] == "ollama"
        assert f"{OPENAI_PREFIX}.{name}" in models
    assert models[CHAT_MODEL]["ollama"]["details"]["parameter_size"] == "134.52M"
    assert webui.get("/ollama/api/version").json()["version"]
    assert "completion" in post(webui, "/ollama/api/show", model=CHAT_MODEL)["capabilities"]


@pytest.mark.parametrize("model", [CHAT_MODEL, f"{OPENAI_PREFIX}.{CHAT_MODEL}"])
def test_a_chat_streams_with_its_statistics(webui, lucebox, model):
    messages = user("What is the capital of France?")
    body = {"model": model, "messages": messages, "params": {"temperature": 0, "max_tokens": 16}}
    body |= {"stream": True, "stream_options": {"include_usage": True}}
    lines = webui.post("/api/chat/completions", json=body).text.splitlines()
    chunks = [json.loads(line.removeprefix("data: ")) for line in lines if "{" in line]
    pieces = [choice["delta"].get("content") for chunk in chunks for choice in chunk["choices"]]
    text = "".join(filter(None, pieces))

    direct = lucebox.chat(messages=messages, temperature=0, max_tokens=16)
    assert "Paris" in text and text == direct["choices"][0]["message"]["content"]
    usage = chunks[-1]["usage"]
    for count in ("prompt_tokens", "completion_tokens"):
        assert usage[count] == direct["usage"][count]
    if model == CHAT_MODEL:
        assert usage["response_token/s"] > 0 and usage["prompt_token/s"] > 0


@pytest.mark.parametrize("model", [CHAT_MODEL, f"{OPENAI_PREFIX}.{CHAT_MODEL}"])
def test_it_asks_for_a_title(webui, model):
    reply = post(webui, "/api/v1/tasks/title/completions", model=model, messages=user("Tides?"))
    assert reply["choices"][0]["message"]["content"]


def test_a_document_is_embedded_and_found_and_its_model_unloaded(webui, lucebox):
    files = {"file": ("notes.txt", "\n\n".join(PARAGRAPHS), "text/plain")}
    file = webui.post("/api/v1/files/?process_in_background=false", files=files).json()
    query = {"collection_name": f"file-{file['id']}", "query": "Who warns the sailors?", "k": 1}
    found = post(webui, "/api/v1/retrieval/query/doc", **query)
    assert "lighthouse" in found["documents"][0][0]
    assert "POST /api/embed 200" in lucebox.log()

    assert loaded(lucebox) == {CHAT_MODEL, EMBEDDER}
    post(webui, "/api/models/unload", model=EMBEDDER)
    assert loaded(lucebox) == {CHAT_MODEL}
    models = listed(webui)
    assert models[CHAT_MODEL]["loaded"] and not models[EMBEDDER]["loaded"]
