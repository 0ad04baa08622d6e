"""Renders any conversation through a chat template, whatever the template can express itself."""

import logging
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from lucebox.chat.conversation import Message, Tool, ToolCall
from lucebox.chat.templates.history import fit_history
from lucebox.chat.templates.image_parts import restore_marks, with_image_parts
from lucebox.chat.templates.template import (
    ChatTemplate,
    TemplateRefusalError,
    message_dict,
    tool_dict,
)
from lucebox.chat.templates.template_caps import TWO_CALLS, USER, TemplateCaps, Trial, probe_caps
from lucebox.chat.templates.tool_adapter import ToolAdapter
from lucebox.chat.tools.call_format import ToolCallFormat
from lucebox.chat.tools.values import to_json

log = logging.getLogger(__name__)


class TemplateAdapter:
    """An adapter is for conversations with tools or without, as a template's rules may differ."""

    def __init__(
        self,
        template: ChatTemplate,
        call_format: ToolCallFormat,
        *,
        with_tools: bool,
        image_marker: str = "",
    ) -> None:
        self._template = template
        self._call_format = call_format
        self._image_marker = image_marker
        trial = Trial(template, with_tools=with_tools)
        self.caps = probe_caps(trial, image_marker)
        self._tool_adapter = ToolAdapter(template) if self.caps.tools else None
        # A reply's text can be put back only where an opener shows the place of each call.
        _, _, two_calls = trial.render(USER, TWO_CALLS).partition(USER.content)
        opens_each_call = two_calls.count(call_format.opener) == len(TWO_CALLS.calls)
        self._moves_text = self.caps.text_with_calls == "after" and opens_each_call

    def fit_tools(self, tools: Iterable[Tool]) -> list[dict[str, Any]]:
        """Returns the tools for `render`, in a form of which the template shows everything."""
        return list(map(self._tool_adapter.fit if self._tool_adapter else tool_dict, tools))

    def render(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        prompt = self._render_or_retry(messages, tools, variables)
        return self._tool_adapter.restore_names(prompt) if self._tool_adapter else prompt

    def _render_or_retry(
        self, messages: list[Message], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        try:
            return self._render_fitted(messages, tools, variables, self.caps)
        except TemplateRefusalError:
            # No trial foresees every rule of a template, but nearly all accept plain turns.
            with suppress(TemplateRefusalError):
                plainest = TemplateCaps(system=self.caps.system, tools=self.caps.tools)
                prompt = self._render_fitted(messages, tools, variables, plainest)
                log.info("the chat template refused a history, so it is rendered as plain turns")
                return prompt
            raise

    def _render_fitted(
        self,
        messages: list[Message],
        tools: list[dict[str, Any]],
        variables: dict[str, Any],
        caps: TemplateCaps,
    ) -> str:
        if tools and not caps.tools:
            messages = self._with_tool_list(messages, tools)
        messages = fit_history(messages, caps, self._call_format)
        as_dict = partial(message_dict, reasoning_as_part=caps.reasoning_as_part)
        dicts = list(map(message_dict if self._moves_text else as_dict, messages))
        render = self._render_text_before_calls if self._moves_text else self._template.render
        if not caps.image_roles:
            return render(dicts, tools, variables)
        prompt = render(list(map(with_image_parts, dicts)), tools, variables)
        return restore_marks(prompt, self._image_marker, messages)

    def _render_text_before_calls(
        self, messages: list[dict[str, Any]], tools: list[dict[str, Any]], variables: dict[str, Any]
    ) -> str:
        """Renders replies with calls without their text, and inserts it where the model wrote it.

        The template would put the text after the calls' results, and then end the turn that the
        model should go on with.
        """
        message_dicts = []
        text_before_call: list[str] = []
        for message in messages:
            if tool_calls := message.get("tool_calls"):
                text_before_call.append(message["content"])
                text_before_call += [""] * (len(tool_calls) - 1)
                message = message | {"content": ""}
            message_dicts.append(message)
        prompt = self._template.render(message_dicts, tools, variables)

        opener = self._call_format.opener
        head, *calls = prompt.rsplit(opener, len(text_before_call))
        parts = [text + opener + call for text, call in zip(text_before_call, calls, strict=False)]
        return head + "".join(parts)

    def _with_tool_list(
        self, messages: list[Message], tools: list[dict[str, Any]]
    ) -> list[Message]:
        """Adds a system message that lists the tools, after any opening system messages."""
        listing = "\n".join(to_json(tool["function"]) for tool in tools)
        example = self._call_format.write(ToolCall("tool_name", {"parameter": "value"}))
        text = f"You can use these tools:\n{listing}\n\nTo call one, write:\n{example}"
        index = 0
        while index < len(messages) and messages[index].role == "system":
            index += 1
        return [*messages[:index], Message("system", text), *messages[index:]]
