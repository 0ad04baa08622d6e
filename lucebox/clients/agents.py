"""Points each coding agent at the daemon, and leaves the user's own configuration alone.

An agent gets variables and flags. What those cannot set goes in a file in a folder of ours.
"""

import json
from collections.abc import Callable
from pathlib import Path

from lucebox.bench.connection import Connection
from lucebox.clients.command import AgentCommand, Endpoint
from lucebox.console import warn
from lucebox.errors import LuceboxError
from lucebox.settings import read_environment

# On a CPU, the first prompt of an agent can take longer than any of them waits by default.
TIMEOUT_SECONDS = 3600
TIMEOUT_MS = TIMEOUT_SECONDS * 1000
RECOMMENDED_CONTEXT = 32768  # An agent's instructions and tools take up to half of this.
HERMES_MIN_CONTEXT = 64_000  # Hermes refuses to start with less.
KEY_VARIABLE = "LUCEBOX_CLIENT_KEY"  # Files and flags name it, so that they never hold the key.
KEY_REFERENCE = "${" + KEY_VARIABLE + "}"


def _claude(endpoint: Endpoint, folder: Path) -> AgentCommand:
    variables = {
        "ANTHROPIC_BASE_URL": endpoint.url,
        "ANTHROPIC_AUTH_TOKEN": endpoint.api_key,
        "ANTHROPIC_API_KEY": "",  # Otherwise the user's own key would be sent too.
        "ANTHROPIC_MODEL": endpoint.model,
        "ANTHROPIC_DEFAULT_OPUS_MODEL": endpoint.model,
        "ANTHROPIC_DEFAULT_SONNET_MODEL": endpoint.model,
        "ANTHROPIC_DEFAULT_HAIKU_MODEL": endpoint.model,
        "CLAUDE_CODE_SUBAGENT_MODEL": endpoint.model,
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(endpoint.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(endpoint.reply_tokens),
        "API_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_STREAM_IDLE_TIMEOUT_MS": str(TIMEOUT_MS),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return AgentCommand(["claude"], variables, "npm install -g @anthropic-ai/claude-code")


def _codex(endpoint: Endpoint, folder: Path) -> AgentCommand:
    provider = {
        "name": "lucebox",
        "base_url": endpoint.openai_url,
        "model_catalog_url": f"{endpoint.openai_url}/models",
        "wire_api": "responses",
        "env_key": KEY_VARIABLE,
        "stream_idle_timeout_ms": TIMEOUT_MS,
    }
    config = {
        "model": endpoint.model,
        "model_provider": "lucebox",
        "model_context_window": endpoint.context,
        **{f"model_providers.lucebox.{key}": value for key, value in provider.items()},
    }
    argv = ["codex"]
    for key, value in config.items():
        # A JSON string or number is also valid TOML.
        argv += ["-c", f"{key}={json.dumps(value, ensure_ascii=False)}"]
    return AgentCommand(argv, {KEY_VARIABLE: endpoint.api_key}, "npm install -g @openai/codex")


def _opencode(endpoint: Endpoint, folder: Path) -> AgentCommand:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "lucebox",
        "options": {
            "baseURL": endpoint.openai_url,
            "apiKey": endpoint.api_key,
            "timeout": TIMEOUT_MS,
        },
        "models": {
            endpoint.model: {
                "limit": {"context": endpoint.context, "output": endpoint.reply_tokens},
                "attachment": endpoint.takes_images,
                "modalities": {"input": endpoint.modalities, "output": ["text"]},
            }
        },
    }
    model = f"lucebox/{endpoint.model}"
    config = json.dumps({"model": model, "small_model": model, "provider": {"lucebox": provider}})
    return AgentCommand(
        ["opencode"], {"OPENCODE_CONFIG_CONTENT": config}, "npm install -g opencode-ai"
    )


def _aider(endpoint: Endpoint, folder: Path) -> AgentCommand:
    model = f"openai/{endpoint.model}"
    metadata = {
        "litellm_provider": "openai",
        "mode": "chat",
        "max_input_tokens": endpoint.context,
        "max_output_tokens": endpoint.reply_tokens,
        "supports_vision": endpoint.takes_images,
    }
    path = folder / "model-metadata.json"
    argv = [
        "aider",
        f"--model={model}",
        f"--weak-model={model}",
        f"--editor-model={model}",
        f"--model-metadata-file={path}",
        f"--openai-api-base={endpoint.openai_url}",
        # LiteLLM prefers this variable to the flag above, and the project's .env may set it.
        f"--set-env=OPENAI_BASE_URL={endpoint.openai_url}",
        f"--timeout={TIMEOUT_SECONDS}",
        "--no-check-update",
        "--no-analytics",
    ]
    variables = {"AIDER_OPENAI_API_KEY": endpoint.api_key, "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
    files = {path: _as_json({model: metadata})}
    return AgentCommand(argv, variables, "pipx install aider-chat", files)


def _pi_provider(endpoint: Endpoint) -> dict[str, object]:
    """OpenClaw grew out of pi, and describes a provider in the same way."""
    model = {
        "id": endpoint.model,
        "name": endpoint.model,
        "reasoning": False,
        "input": endpoint.modalities,
        "cost": {"input": 0, "output": 0, "cacheRead": 0, "cacheWrite": 0},
        "contextWindow": endpoint.context,
        "maxTokens": endpoint.reply_tokens,
    }
    return {
        "api": "openai-completions",
        "baseUrl": endpoint.openai_url,
        "models": [model],
    }


def _pi(endpoint: Endpoint, folder: Path) -> AgentCommand:
    provider = _as_json(_pi_provider(endpoint) | {"apiKey": KEY_REFERENCE})
    extension = f'export default (pi) => pi.registerProvider("lucebox", {provider});'
    path = folder / "provider.js"
    argv = ["pi", "--extension", str(path), "--model", f"lucebox/{endpoint.model}"]
    variables = {KEY_VARIABLE: endpoint.api_key, "PI_OFFLINE": "1"}
    install = "npm install -g @earendil-works/pi-coding-agent"
    return AgentCommand(argv, variables, install, {path: extension})


def _hermes(endpoint: Endpoint, folder: Path) -> AgentCommand:
    """Hermes takes a server from the file in its home, so it gets a home of its own."""
    if endpoint.context < HERMES_MIN_CONTEXT:
        raise LuceboxError(
            f"hermes needs a context of {HERMES_MIN_CONTEXT} tokens, "
            f"and the server has {endpoint.context}: see --max-ctx"
        )
    config = {
        "model": {
            "provider": "custom",
            "default": endpoint.model,
            "base_url": endpoint.openai_url,
            "api_key": KEY_REFERENCE,
            "context_length": endpoint.context,
            "max_tokens": endpoint.reply_tokens,
            "supports_vision": endpoint.takes_images,
        },
        "model_catalog": {"enabled": False},
    }
    variables = {
        KEY_VARIABLE: endpoint.api_key,
        "HERMES_HOME": str(folder),
        "CUSTOM_BASE_URL": endpoint.openai_url,  # The user's own value would outrank the file.
        "HERMES_API_TIMEOUT": str(TIMEOUT_SECONDS),
        "HERMES_STREAM_STALE_TIMEOUT": str(TIMEOUT_SECONDS),
    }
    files = {folder / "config.yaml": _as_json(config)}  # JSON is also valid YAML.
    return AgentCommand(["hermes"], variables, "pipx install hermes-agent", files)


def _openclaw(endpoint: Endpoint, folder: Path) -> AgentCommand:
    """OpenClaw gets a state folder of its own, as the user's gateway holds a lock on theirs."""
    provider = _pi_provider(endpoint) | {
        # OpenClaw would copy the value of a KEY_REFERENCE to a file.
        "apiKey": {"source": "env", "provider": "default", "id": KEY_VARIABLE},
        "timeoutSeconds": TIMEOUT_SECONDS,
    }
    defaults = {
        "model": {"primary": f"lucebox/{endpoint.model}"},
        "workspace": str(folder / "workspace"),
    }
    config = {
        "agents": {"defaults": defaults},
        "models": {
            "mode": "replace",  # A merge would keep the address from an earlier launch.
            "providers": {"lucebox": provider},
            "catalogRefresh": {"enabled": False},
        },
        "memory": {"search": {"provider": "none"}},  # By default, OpenAI embeds the user's notes.
        "update": {"checkOnStart": False},
    }
    path = folder / "openclaw.json"
    variables = {
        KEY_VARIABLE: endpoint.api_key,
        "OPENCLAW_STATE_DIR": str(folder),
        "OPENCLAW_CONFIG_PATH": str(path),
        "OPENCLAW_OFFLINE": "1",
    }
    files = {path: _as_json(config)}
    install = "npm install -g openclaw"
    return AgentCommand(["openclaw"], variables, install, files, default_args=["chat"])


def _qwen_code(endpoint: Endpoint, folder: Path) -> AgentCommand:
    """Only the system's settings file outranks the user's, so ours stands in for it."""
    system_settings = read_environment().qwen_system_settings
    path = folder / "settings.json"
    if system_settings != path and system_settings.exists():
        raise LuceboxError(
            f"launching qwen-code would hide the administrator's settings in {system_settings}: "
            "add the server to its modelProviders instead"
        )
    model = {
        "id": endpoint.model,
        "baseUrl": endpoint.openai_url,
        "envKey": KEY_VARIABLE,
        "generationConfig": {
            "contextWindowSize": endpoint.context,
            "modalities": {"image": endpoint.takes_images},
            "samplingParams": {"max_tokens": endpoint.reply_tokens},
            "timeout": TIMEOUT_MS,
            "streamIdleTimeoutMs": TIMEOUT_MS,
        },
    }
    settings = {
        "modelProviders": {"openai": [model]},
        "security": {"auth": {"selectedType": "openai"}},
        "model": {"name": endpoint.model},
        "general": {"enableAutoUpdate": False},
        "privacy": {"usageStatisticsEnabled": False},
    }
    variables = {
        KEY_VARIABLE: endpoint.api_key,
        "QWEN_CODE_SYSTEM_SETTINGS_PATH": str(path),
        "QWEN_STREAM_MAX_LIFETIME_MS": str(TIMEOUT_MS),
    }
    argv = ["qwen", "--auth-type", "openai", "--model", endpoint.model]
    install = "npm install -g @qwen-code/qwen-code"
    return AgentCommand(argv, variables, install, {path: _as_json(settings)})


def _as_json(value: object) -> str:
    return json.dumps(value, indent=2, ensure_ascii=False)


AGENTS: dict[str, Callable[[Endpoint, Path], AgentCommand]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
    "aider": _aider,
    "pi": _pi,
    "hermes": _hermes,
    "openclaw": _openclaw,
    "qwen-code": _qwen_code,
}


def agent_command(agent: str, connection: Connection, extra_args: list[str]) -> AgentCommand:
    context = connection.context
    if not context:
        raise LuceboxError(f"{connection.url} does not say how long its context is: see --max-ctx")
    api_key = connection.api_key or "none"  # Agents need a key even where the server does not.
    takes_images = bool((connection.props or {}).get("modalities", {}).get("vision"))
    endpoint = Endpoint(connection.url, api_key, connection.model, context, takes_images)
    command = AGENTS[agent](endpoint, read_environment().home / "agents" / agent)
    command.argv.extend(extra_args or command.default_args)
    if context < RECOMMENDED_CONTEXT:
        warn(f"a context of {context} tokens is little for an agent: see --max-ctx")
    return command
