"""Tests the commands and the files that `launch` makes. The agents are stubs."""

import json
import subprocess
import tomllib
from pathlib import Path
from typing import get_args

import pytest
import yaml

from lucebox.cli.clients import Agent
from lucebox.clients.agents import AGENTS
from lucebox.clients.command import Endpoint
from support.serving import scripted
from support.vision import write_smolvlm

MODEL = "Qwen/Größe-3B:q4_k"
CONTEXT = 65536
KEY = "open-sesame"
PRINT_ARGV_AND_ENVIRONMENT = 'printf "%s\\0" "$@" --- ; env -0'


@pytest.fixture(scope="module")
def roomy(tiny_model):
    """A server whose context is long enough for every agent."""
    with scripted(tiny_model, max_ctx=CONTEXT, model_name=MODEL) as running:
        yield running


def launched(host, server, agent, *args):
    """Returns the arguments and the variables that the agent got."""
    host.has(agent.removesuffix("-code"), PRINT_ARGV_AND_ENVIRONMENT)
    output = host.run("launch", agent, "--url", server.url, *args).stdout
    given, _, variables = output.partition("---\0")
    assignments = [line.split("=", 1) for line in variables.split("\0") if line]
    return given.split("\0")[:-1], dict(assignments)


def test_claude_gets_the_model_for_every_role_and_not_the_users_key(host, server, monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", "the user's own")
    argv, variables = launched(host, server, "claude", "--api-key", "k", "--", "--print", "hi")
    assert argv == ["--print", "hi"]
    assert variables["ANTHROPIC_BASE_URL"] == server.url
    assert (variables["ANTHROPIC_AUTH_TOKEN"], variables["ANTHROPIC_API_KEY"]) == ("k", "")
    assert variables["ANTHROPIC_MODEL"] == variables["ANTHROPIC_DEFAULT_HAIKU_MODEL"] == "tiny"
    assert variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"] == "4096"


def test_the_context_can_be_named_for_a_router_that_hides_it(host, server):
    argv, variables = launched(host, server, "claude", "--max-ctx", "32k")
    assert (argv, variables["CLAUDE_CODE_MAX_CONTEXT_TOKENS"]) == ([], "32768")
    assert "--max-ctx" in host.refusal("launch", "claude", "--max-ctx", "long")


def test_codex_gets_toml_and_keeps_the_key_out_of_the_process_list(host, server):
    argv, variables = launched(host, server, "codex", "--api-key", "sesame", "exec", "--json")
    config = tomllib.loads("\n".join(argv[1:-2:2]))
    provider = config["model_providers"][config["model_provider"]]
    assert (config["model"], config["model_context_window"]) == ("tiny", 4096)
    assert provider["base_url"] == f"{server.url}/v1" and argv[-2:] == ["exec", "--json"]
    assert variables[provider["env_key"]] == "sesame" and "sesame" not in str(argv)


def test_what_is_printed_runs_in_a_shell(host, server):
    host.has("opencode", 'echo "$OPENCODE_CONFIG_CONTENT"')
    printed = host.run("launch", "opencode", "--print", "--url", server.url)
    assert not host.calls and "little for an agent" in printed.stderr
    config = json.loads(subprocess.check_output(["bash", "-c", printed.stdout]))
    assert config["model"] == config["small_model"] == "lucebox/tiny"
    limit = config["provider"]["lucebox"]["models"]["tiny"]["limit"]
    assert limit == {"context": 4096, "output": 1024}


def test_aider_gets_the_model_for_every_role_and_its_limits(host, roomy):
    argv, variables = launched(host, roomy, "aider", "--api-key", KEY, "--", "main.py")
    flags = dict(flag.split("=", 1) for flag in argv if "=" in flag)
    assert flags["--model"] == flags["--weak-model"] == flags["--editor-model"] == f"openai/{MODEL}"
    assert flags["--openai-api-base"] == f"{roomy.url}/v1"
    assert flags["--set-env"] == f"OPENAI_BASE_URL={roomy.url}/v1"
    assert variables["AIDER_OPENAI_API_KEY"] == KEY and argv[-1] == "main.py"
    metadata = json.loads(Path(flags["--model-metadata-file"]).read_text())[flags["--model"]]
    assert (metadata["max_input_tokens"], metadata["max_output_tokens"]) == (CONTEXT, 16384)


def expanded(reference, variables):
    return variables[reference.removeprefix("${").removesuffix("}")]


def assert_describes(provider, server):
    assert provider["baseUrl"] == f"{server.url}/v1"
    [model] = provider["models"]
    assert (model["id"], model["contextWindow"], model["maxTokens"]) == (MODEL, CONTEXT, 16384)


def test_pi_gets_an_extension_that_registers_the_server(host, roomy):
    argv, variables = launched(host, roomy, "pi", "--api-key", KEY)
    flags = dict(zip(argv[::2], argv[1::2], strict=True))
    assert flags["--model"] == f"lucebox/{MODEL}"
    _, _, arguments = Path(flags["--extension"]).read_text().partition("registerProvider(")
    name, provider = json.loads(f"[{arguments.removesuffix(');')}]")
    assert name == "lucebox" and expanded(provider["apiKey"], variables) == KEY
    assert_describes(provider, roomy)


def test_hermes_gets_a_home_of_its_own(host, roomy, monkeypatch):
    monkeypatch.setenv("HERMES_HOME", str(host.folder / "theirs"))
    _, variables = launched(host, roomy, "hermes", "--api-key", KEY)
    assert not (host.folder / "theirs").exists()
    model = yaml.safe_load(Path(variables["HERMES_HOME"], "config.yaml").read_text())["model"]
    assert (model["default"], model["context_length"]) == (MODEL, CONTEXT)
    assert model["base_url"] == variables["CUSTOM_BASE_URL"] == f"{roomy.url}/v1"
    assert expanded(model["api_key"], variables) == KEY


def test_hermes_is_not_started_with_a_context_that_it_refuses(host, server):
    error = host.refusal("launch", "hermes", "--url", server.url)
    assert "64000" in error and "4096" in error and "--max-ctx" in error


def test_openclaw_gets_a_state_folder_of_its_own_and_opens_its_chat(host, roomy):
    argv, variables = launched(host, roomy, "openclaw", "--api-key", KEY)
    assert argv == ["chat"]
    path = Path(variables["OPENCLAW_CONFIG_PATH"])
    assert path.parent == Path(variables["OPENCLAW_STATE_DIR"])
    config = json.loads(path.read_text())
    assert config["agents"]["defaults"]["model"] == {"primary": f"lucebox/{MODEL}"}
    assert config["memory"]["search"]["provider"] == "none"
    provider = config["models"]["providers"]["lucebox"]
    assert variables[provider["apiKey"]["id"]] == KEY
    assert_describes(provider, roomy)
    assert launched(host, roomy, "openclaw", "agent", "--local")[0] == ["agent", "--local"]


def test_qwen_code_gets_settings_that_outrank_the_users(host, roomy):
    argv, variables = launched(host, roomy, "qwen-code", "--api-key", KEY)
    assert argv == ["--auth-type", "openai", "--model", MODEL]
    settings = json.loads(Path(variables["QWEN_CODE_SYSTEM_SETTINGS_PATH"]).read_text())
    [model] = settings["modelProviders"]["openai"]
    assert (model["id"], model["baseUrl"]) == (MODEL, f"{roomy.url}/v1")
    assert model["generationConfig"]["contextWindowSize"] == CONTEXT
    assert variables[model["envKey"]] == KEY


def test_an_administrators_settings_for_qwen_code_are_not_hidden(host, roomy, monkeypatch):
    (policy := host.folder / "policy.json").write_text("{}")
    monkeypatch.setenv("QWEN_CODE_SYSTEM_SETTINGS_PATH", str(policy))
    assert str(policy) in host.refusal("launch", "qwen-code", "--url", roomy.url)


@pytest.mark.parametrize("agent", ["aider", "pi", "hermes", "openclaw", "qwen-code"])
def test_the_key_is_in_no_file_or_argument_and_the_users_home_is_left_alone(
    agent, host, roomy, monkeypatch
):
    monkeypatch.setenv("HOME", str(host.folder / "user"))
    argv, _ = launched(host, roomy, agent, "--api-key", KEY)
    [file] = (host.config.parent / "agents" / agent).iterdir()
    assert KEY not in file.read_text() + str(argv)
    assert not (host.folder / "user").exists()


def test_a_printed_command_finds_its_file_with_the_last_servers_figures(host, server, roomy):
    host.has("qwen", 'cat "$QWEN_CODE_SYSTEM_SETTINGS_PATH"')
    host.run("launch", "qwen-code", "--print", "--url", server.url)
    printed = host.run("launch", "qwen-code", "--print", "--url", roomy.url).stdout
    assert json.loads(subprocess.check_output(["bash", "-c", printed]))["model"]["name"] == MODEL


def test_a_file_that_cannot_be_written_is_named(host, roomy):
    host.config.parent.mkdir()
    (host.config.parent / "agents").touch()
    assert "agents/pi/provider.js" in host.refusal("launch", "pi", "--url", roomy.url)


@pytest.mark.parametrize(
    ("agent", "advice"),
    [("codex", "npm install -g @openai/codex"), ("aider", "pipx install aider-chat")],
)
def test_a_missing_agent_is_explained(agent, advice, host, roomy, monkeypatch):
    monkeypatch.setenv("PATH", str(host.folder))
    assert advice in host.refusal("launch", agent, "--url", roomy.url)


def test_the_command_line_offers_every_agent():
    assert get_args(Agent) == tuple(AGENTS)


@pytest.mark.parametrize("takes_images", [False, True])
def test_each_agent_that_needs_it_is_told_of_images(takes_images, tmp_path):
    """Claude Code and Codex send images unless they are told otherwise."""
    endpoint = Endpoint("http://server", KEY, MODEL, CONTEXT, takes_images)
    listed = '"input":["text","image"]'
    flags = {
        "opencode": listed,
        "pi": listed,
        "openclaw": listed,
        "aider": '"supports_vision":true',
        "hermes": '"supports_vision":true',
        "qwen-code": '"modalities":{"image":true}',
    }
    for agent, flag in flags.items():
        command = AGENTS[agent](endpoint, tmp_path)
        told = "".join([*command.variables.values(), *command.files.values()])
        assert (flag in "".join(told.split())) == takes_images, agent


def test_the_server_says_whether_its_model_takes_images(host, server, tmp_path):
    def modalities(running):
        config = json.loads(launched(host, running, "opencode")[1]["OPENCODE_CONFIG_CONTENT"])
        return config["provider"]["lucebox"]["models"]["tiny"]["modalities"]["input"]

    with scripted(write_smolvlm(tmp_path / "tiny")) as seeing:
        assert (modalities(seeing), modalities(server)) == (["text", "image"], ["text"])
