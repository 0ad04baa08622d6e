"""Points a coding agent at the daemon with variables and flags, so that no file of its changes."""

import json
import os
import shlex
from collections.abc import Callable
from typing import NamedTuple, NoReturn

from lucebox.errors import LuceboxError

# On a CPU, the first prompt of an agent can take longer than any of them waits by default.
PATIENCE_MS = 3_600_000
LONGEST_REPLY = 32_000  # tokens; what the agents ask for anyway


class Endpoint(NamedTuple):
    url: str
    key: str
    model: str
    context: int

    @property
    def reply_tokens(self) -> int:
        """Agents keep this much free, so all of a small context would leave them no history."""
        return min(LONGEST_REPLY, self.context // 4)


class Launch(NamedTuple):
    words: list[str]
    variables: dict[str, str]
    package: str  # in npm

    def as_shell(self) -> str:
        lines = [f"{name}={shlex.quote(value)}" for name, value in self.variables.items()]
        return " \\\n".join([*lines, shlex.join(self.words)])

    def start(self) -> NoReturn:
        program = self.words[0]
        try:
            os.execvpe(program, self.words, os.environ | self.variables)
        except FileNotFoundError:
            raise LuceboxError(
                f"{program} is not on the PATH: run `npm install -g {self.package}`"
            ) from None
        except OSError as error:
            raise LuceboxError(f"cannot run {program}: {error.strerror}") from None


def _claude(to: Endpoint) -> Launch:
    tiers = (f"ANTHROPIC_DEFAULT_{tier}_MODEL" for tier in ("OPUS", "SONNET", "HAIKU"))
    variables = {
        "ANTHROPIC_BASE_URL": to.url,
        "ANTHROPIC_AUTH_TOKEN": to.key,
        "ANTHROPIC_API_KEY": "",  # or the user's own would be sent along
        **dict.fromkeys(("ANTHROPIC_MODEL", *tiers, "CLAUDE_CODE_SUBAGENT_MODEL"), to.model),
        "CLAUDE_CODE_MAX_CONTEXT_TOKENS": str(to.context),
        "CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(to.reply_tokens),
        **dict.fromkeys(("API_TIMEOUT_MS", "CLAUDE_STREAM_IDLE_TIMEOUT_MS"), str(PATIENCE_MS)),
        "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    }
    return Launch(["claude"], variables, "@anthropic-ai/claude-code")


def _codex(to: Endpoint) -> Launch:
    provider = {
        "name": "lucebox",
        "base_url": f"{to.url}/v1",
        "model_catalog_url": f"{to.url}/v1/models",
        "wire_api": "responses",
        "env_key": "LUCEBOX_CLIENT_KEY",
        "stream_idle_timeout_ms": PATIENCE_MS,
    }
    config = {
        "model": to.model,
        "model_provider": "lucebox",
        "model_context_window": to.context,
        **{f"model_providers.lucebox.{key}": value for key, value in provider.items()},
    }
    # JSON's strings and numbers are also TOML's.
    pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in config.items())
    words = [word for pair in pairs for word in ("-c", pair)]
    return Launch(["codex", *words], {"LUCEBOX_CLIENT_KEY": to.key}, "@openai/codex")


def _opencode(to: Endpoint) -> Launch:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "name": "lucebox",
        "options": {"baseURL": f"{to.url}/v1", "apiKey": to.key, "timeout": PATIENCE_MS},
        "models": {to.model: {"limit": {"context": to.context, "output": to.reply_tokens}}},
    }
    models = dict.fromkeys(("model", "small_model"), f"lucebox/{to.model}")
    config = json.dumps(models | {"provider": {"lucebox": provider}})
    return Launch(["opencode"], {"OPENCODE_CONFIG_CONTENT": config}, "opencode-ai")


AGENTS: dict[str, Callable[[Endpoint], Launch]] = {
    "claude": _claude,
    "codex": _codex,
    "opencode": _opencode,
}
