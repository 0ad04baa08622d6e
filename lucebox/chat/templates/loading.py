"""Loads a model's chat templates, and finds at start-up those that can serve no conversation."""

import json
import re
from collections.abc import Mapping
from itertools import product
from pathlib import Path
from typing import NamedTuple

from lucebox.chat.conversation import Message
from lucebox.chat.templates.meter import TemplateLimitError
from lucebox.chat.templates.template import (
    ChatTemplate,
    TemplateRefusalError,
    UnusableTemplateError,
    message_dict,
    tool_dict,
)
from lucebox.chat.templates.template_caps import REPLY, SYSTEM, TRIAL_TOOL
from lucebox.checkpoint import Tokenizer
from lucebox.console import warn
from lucebox.errors import LuceboxError

QUESTION = Message("user", "73906125")  # Digits pass through JSON, repr and case filters unchanged.
TRIAL_HISTORIES = ([QUESTION], [SYSTEM, QUESTION], [QUESTION, REPLY, QUESTION])
WITHOUT_CHAT = (
    "only /v1/completions works. To chat, start with --chat-template-file and the "
    "chat_template.jinja from the model's original repository"
)
GO_TEMPLATE = re.compile(r"\{\{-?\s*((if|range|with)\s+[.$(]|\.(Prompt|System|Messages)\b)")


class ChatTemplates(NamedTuple):
    plain: ChatTemplate
    with_tools: ChatTemplate
    chat_error: str = ""  # This says why the model cannot chat. Both templates are then empty.


class _Outcome(NamedTuple):
    shows_question: bool
    refusal: TemplateRefusalError | None  # the first


def load_templates(tokenizer: Tokenizer, path: Path | None) -> ChatTemplates:
    """A file's fault stops the start. A checkpoint's own template costs only what depends on it."""
    if not path:
        return _own_templates(tokenizer)
    try:
        template = _checked(_read_source(path), tokenizer.named_tokens)
    except UnusableTemplateError as fault:
        raise LuceboxError(f"the chat template {path} {fault}") from None
    return ChatTemplates(template, template)


def _own_templates(tokenizer: Tokenizer) -> ChatTemplates:
    source = tokenizer.templates.get("default", "")
    if not source:
        return _without_chat("this model has no chat template")
    try:
        plain = _checked(source, tokenizer.named_tokens)
    except UnusableTemplateError as fault:
        return _without_chat(f"this model's chat template {fault}")

    tools_source = tokenizer.templates.get("tool_use", source)
    if tools_source != source:
        try:
            return ChatTemplates(plain, _checked(tools_source, tokenizer.named_tokens))
        except UnusableTemplateError as fault:
            warn(f"this model's tool_use template {fault}; its default template is used instead")
    return ChatTemplates(plain, plain)


def _without_chat(reason: str) -> ChatTemplates:
    message = f"{reason}; {WITHOUT_CHAT}"
    warn(message)
    empty = ChatTemplate("", {})
    return ChatTemplates(empty, empty, message)


def _read_source(path: Path) -> str:
    try:
        source = path.read_text("utf-8-sig")
    except (OSError, ValueError) as error:
        raise LuceboxError(f"cannot read the chat template: {error}") from None
    if not source.strip():
        raise UnusableTemplateError("is empty")
    if _is_template_in_json(source):
        raise UnusableTemplateError("is JSON: the file must hold only the template's Jinja text")
    return source


def _is_template_in_json(source: str) -> bool:
    """Such a file may even render, with the JSON and its escapes in every prompt."""
    try:
        value = json.loads(source)
    except (ValueError, RecursionError):
        return False
    return "chat_template" in value if isinstance(value, dict) else isinstance(value, str | list)


def _checked(source: str, named_tokens: Mapping[str, str]) -> ChatTemplate:
    """Returns the template, unless trials show that it runs away or drops what the user says."""
    try:
        template = ChatTemplate(source, named_tokens)
    except UnusableTemplateError:
        if GO_TEMPLATE.search(source):
            raise UnusableTemplateError(
                "is a Go template, as Ollama's are, and not Jinja"
            ) from None
        raise
    shows_question, refusal = _try_out(template)
    if shows_question:
        return template
    with_parts = ChatTemplate(source, named_tokens, needs_parts=True)
    if _try_out(with_parts).shows_question:
        return with_parts

    if refusal and template.reads_files:
        raise UnusableTemplateError("includes another file: it must hold all of its own text")
    if refusal:  # It may want something that only a request gives, such as a variable.
        warn(f"in a trial, {refusal}")
        return template
    if "{{" not in source and "{%" not in source:
        raise UnusableTemplateError("has no Jinja in it: a name or a path is not a template")
    raise UnusableTemplateError("never shows the user's message")


def _try_out(template: ChatTemplate) -> _Outcome:
    refusal = None
    for tools, thinking, history in product(
        ([], [tool_dict(TRIAL_TOOL)]), (False, True), TRIAL_HISTORIES
    ):
        messages = list(map(message_dict, history))
        try:
            if QUESTION.content in template.render(messages, tools, {"enable_thinking": thinking}):
                return _Outcome(shows_question=True, refusal=None)
        except TemplateLimitError as error:
            raise UnusableTemplateError(error.fault) from None
        except TemplateRefusalError as error:
            if error.is_recursion:
                raise UnusableTemplateError("calls itself without end") from None
            refusal = refusal or error
    return _Outcome(shows_question=False, refusal=refusal)
