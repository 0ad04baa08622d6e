"""Conversations in an agent's manner, streamed through the official SDKs with their retries off.

All share a system prompt. Each turn adds a tool's output to the history, with the model's reply.
"""

import random
import time
from dataclasses import dataclass
from itertools import cycle

import anthropic
import openai

from support.routers import API_KEY, MODEL

SYSTEM_PROMPT = (
    "You are a coding agent that works in the user's terminal. Read a file before you change it, "
    "keep each change small, and follow the style of the code around it. After each change, run "
    "the tests that cover it, and read their output to the end. If a test fails, find the cause "
    "before you try a fix, and never delete a test to make the suite pass. Do not touch files "
    "outside the project, and do not install anything without asking. When the task is done, say "
    "in one sentence what you changed and how you checked it. The user sends you the output of "
    "each command that you ask for. Answer with the next command, or with your summary."
)
NAMES = ["parse", "render", "cache", "queue", "login", "upload", "search", "export"]
REPLY_TOKENS = 8
TOOL_SECONDS = 2  # An agent's tool runs for up to this long.


@dataclass
class Turn:
    """One request, whose times are readings of `time.monotonic`."""

    sent_at: float
    has_begun: bool = False  # A daemon has taken it, and its stream is open.
    reply: str = ""
    prompt_tokens: int = 0  # This comes with the end of the stream.
    cached_tokens: int = 0
    error: Exception | None = None


class Conversation:
    def __init__(self, url, number, session_header=None):
        self.url = url
        self.turns = []
        self.messages = []
        self.headers = {session_header: f"session-{number}"} if session_header else {}
        self._rng = random.Random(number)
        self._add_output(f"Fix bug {number}.")

    def run_tool(self):
        time.sleep(self._rng.uniform(0, TOOL_SECONDS))

    def take_turn(self):
        """A turn that fails leaves the history as it was, so the next one repeats it."""
        turn = Turn(time.monotonic())
        try:
            self._stream(turn)
            assert turn.prompt_tokens, "the stream was cut short"
        except Exception as error:
            turn.error = error
        else:
            self.messages.append({"role": "assistant", "content": turn.reply})
            self._add_output("Go on.")
        self.turns.append(turn)

    def _add_output(self, request):
        rng = self._rng
        lines = [
            f"tests/test_{name}.py:{rng.randrange(99)} FAILED: expected {rng.randrange(99)}"
            for name in rng.sample(NAMES, 3)
        ]
        self.messages.append({"role": "user", "content": "\n".join([request, *lines])})


class OpenAIConversation(Conversation):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.client = openai.OpenAI(
            base_url=f"{self.url}/v1", api_key=API_KEY, max_retries=0, default_headers=self.headers
        )


class Chat(OpenAIConversation):
    def _stream(self, turn):
        stream = self.client.chat.completions.create(
            model=MODEL,
            messages=[{"role": "system", "content": SYSTEM_PROMPT}, *self.messages],
            max_tokens=REPLY_TOKENS,
            temperature=0,
            stream=True,
            stream_options={"include_usage": True},
        )
        turn.has_begun = True
        for chunk in stream:
            turn.reply += "".join(choice.delta.content or "" for choice in chunk.choices)
            if chunk.usage:
                turn.prompt_tokens = chunk.usage.prompt_tokens
                turn.cached_tokens = chunk.usage.prompt_tokens_details.cached_tokens


class Responses(OpenAIConversation):
    def _stream(self, turn):
        stream = self.client.responses.create(
            model=MODEL,
            instructions=SYSTEM_PROMPT,
            input=self.messages,
            max_output_tokens=REPLY_TOKENS,
            temperature=0,
            stream=True,
        )
        turn.has_begun = True
        for event in stream:
            if event.type in ("response.completed", "response.incomplete"):
                turn.reply = event.response.output_text
                turn.prompt_tokens = event.response.usage.input_tokens
                turn.cached_tokens = event.response.usage.input_tokens_details.cached_tokens


class Messages(Conversation):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.client = anthropic.Anthropic(
            base_url=self.url, auth_token=API_KEY, max_retries=0, default_headers=self.headers
        )

    def _stream(self, turn):
        with self.client.messages.stream(
            model=MODEL,
            system=SYSTEM_PROMPT,
            messages=self.messages,
            max_tokens=REPLY_TOKENS,
            extra_body={"temperature": 0},
        ) as stream:
            turn.has_begun = True
            message = stream.get_final_message()
        if message.stop_reason:
            turn.reply = "".join(block.text for block in message.content)
            turn.cached_tokens = message.usage.cache_read_input_tokens
            turn.prompt_tokens = message.usage.input_tokens + turn.cached_tokens


def conversations(url, count):
    """Half name their session as Claude Code, Codex and OpenCode do, and half send no header."""
    kinds = [
        (Messages, "x-claude-code-session-id"),
        (Responses, "session-id"),
        (Chat, "x-session-id"),
        (Messages, None),
        (Responses, None),
        (Chat, None),
    ]
    return [
        kind(url, number, header)
        for number, (kind, header) in zip(range(count), cycle(kinds), strict=False)
    ]
