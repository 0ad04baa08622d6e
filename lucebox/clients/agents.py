"""Points a coding agent at the daemon with variables and flags, and leaves its own files alone."""

import json
import os
import shlex
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from lucebox.bench.connection import Connection
from lucebox.console import warn
from lucebox.errors import LuceboxError

# On a CPU, the first prompt of an agent can take longer than any of them waits by default.
TIMEOUT_MS = 3_600_000
MAX_REPLY_TOKENS = 32_000  # The agents ask for this many by default.
RECOMMENDED_CONTEXT = 32768  # An agent's instructions and tools take up to half of this.


class Endpoint(NamedTuple):
    url: str
    api_key: str
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        """Agents reserve this much of the context, so the cap leaves room for their history."""
        return min(MAX_REPLY_TOKENS, self.context // 4)


class AgentCommand(NamedTuple):
    argv: list[str]
    variables: dict[str, str]
    npm_package: str

    def as_shell(self) -> str:
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " \\\n".join([*lines, shlex.join(self.argv)])

    def exec(self) -> NoReturn:
        program = self.argv[0]
        try:
            os.execvpe(program, self.argv, os.environ | self.variables)
        except FileNotFoundError:
            raise LuceboxError(
                f"{program} is not on the PATH: run `npm install -g {self.npm_package}`"
            ) from None
        except OSError as error:
            raise LuceboxError(f"cannot run {program}: {error.strerror}") from None


def _claude(endpoint: Endpoint) -> AgentCommand:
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
    return AgentCommand(["claude"], variables, "@anthropic-ai/claude-code")


def _codex(endpoint: Endpoint) -> AgentCommand:
    provider = {
        "name": "lucebox",
        "base_url": f"{endpoint.url}/v1",
        "model_catalog_url": f"{endpoint.url}/v1/models",
        "wire_api": "responses",
        "env_key": "LUCEBOX_CLIENT_KEY",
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
    return AgentCommand(argv, {"LUCEBOX_CLIENT_KEY": endpoint.api_key}, "@openai/codex")


def _opencode(endpoint: Endpoint) -> AgentCommand:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "lucebox",
        "options": {
            "baseURL": f"{endpoint.url}/v1",
            "apiKey": endpoint.api_key,
            "timeout": TIMEOUT_MS,
        },
        "models": {
            endpoint.model: {
                "limit": {"context": endpoint.context, "output": endpoint.reply_tokens}
            }
        },
    }
    model = f"lucebox/{endpoint.model}"
    config = json.dumps({"model": model, "small_model": model, "provider": {"lucebox": provider}})
    return AgentCommand(["opencode"], {"OPENCODE_CONFIG_CONTENT": config}, "opencode-ai")


AGENTS: dict[str, Callable[[Endpoint], AgentCommand]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
}


def agent_command(agent: str, connection: Connection, extra_args: list[str]) -> AgentCommand:
    context = connection.context
    if not context:
        raise LuceboxError(f"{connection.url} does not say how long its context is")
    if context < RECOMMENDED_CONTEXT:
        warn(f"a context of {context} tokens is little for an agent: see --max-ctx")
    api_key = connection.api_key or "none"  # Agents need a key even where the server does not.
    command = AGENTS[agent](Endpoint(connection.url, api_key, connection.model, context))
    command.argv.extend(extra_args)
    return command
