"""Each family's own way to think and to call, through the official SDKs and a scripted model."""

import json
import shutil
from contextlib import ExitStack
from typing import NamedTuple

import pytest

from support import families, serving, vendors
from support.serving import user
from support.vendors import TIDE, TOOLS

ARGUMENTS = {"port": "Brest", "days": 2}
JSON = json.dumps(ARGUMENTS)
NEXT = "<|start|>assistant<|channel|>"
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}, "required": ["a"]}
RESPONSE_FORMAT = {"type": "json_schema", "json_schema": {"name": "x", "schema": SCHEMA}}


class Manner(NamedTuple):
    """This is what a model writes after its prompt, with its vendor's end tokens."""

    thought: str
    answer: str
    call: str


MANNERS = {
    "gpt-oss": Manner(
        "<|channel|>analysis<|message|>{}<|end|>",
        NEXT + "final<|message|>{}<|return|>",
        f"{NEXT}commentary to=functions.tide <|constrain|>json<|message|>{JSON}<|call|>",
    ),
    "ministral-3": Manner("{}[/THINK]", "{}</s>", f"[TOOL_CALLS]tide[ARGS]{JSON}</s>"),
    "granite-3.3": Manner(
        "{}</think>",
        "<response>{}</response><|end_of_text|>",
        f'<|tool_call|>[{{"name": "tide", "arguments": {JSON}}}]<|end_of_text|>',
    ),
    "glm-4.7-flash": Manner(
        "{}</think>",
        "{}<|user|>",
        "<tool_call>tide<arg_key>port</arg_key><arg_value>Brest</arg_value>"
        "<arg_key>days</arg_key><arg_value>2</arg_value></tool_call><|observation|>",
    ),
    "lfm2.5": Manner(
        "<think>{}</think>",
        "{}<|im_end|>",
        '<|tool_call_start|>[tide(port="Brest", days=2)]<|tool_call_end|><|im_end|>',
    ),
}


@pytest.fixture(scope="module")
def server_of(tmp_path_factory):
    servers = {}
    with ExitStack() as stack:

        def get(name):
            if name not in servers:
                folder = vendors.write_model(tmp_path_factory.mktemp("vendor"), name)
                servers[name] = stack.enter_context(serving.scripted(folder, raw_frontier=True))
            return servers[name]

        yield get


class Actor:
    def __init__(self, server, manner):
        self.server = server
        self.manner = manner

    def calls(self):
        self.server.model.says(self.manner.thought.format("Hm.") + self.manner.call + "junk")

    def answers(self, text="At six."):
        manner = self.manner
        self.server.model.says(manner.thought.format("So.") + manner.answer.format(text) + "junk")

    def chat(self, messages=None, **options):
        options = {"model": "m", "messages": messages or user("hi")} | options
        return self.server.openai.chat.completions.create(**options).choices[0]

    def sequence(self):
        """Returns the last request's prompt and reply, without the end token."""
        return self.server.model.prompt_tokens + self.server.model.script[: -len("junk") - 1]


@pytest.fixture(params=MANNERS)
def actor(request, server_of):
    return Actor(server_of(request.param), MANNERS[request.param])


def test_a_chat_agents_turns_go_on_from_the_ids_before(actor):
    options = {"tools": TOOLS, "reasoning_effort": "medium"}
    messages = user("When?")
    actor.calls()
    choice = actor.chat(messages, **options)
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content) == ("tool_calls", None)
    assert (call.function.name, json.loads(call.function.arguments)) == ("tide", ARGUMENTS)
    assert choice.message.reasoning_content == "Hm."

    for following in ({"role": "tool", "tool_call_id": call.id, "content": "06:12"}, *user("Why?")):
        before = actor.sequence()
        messages += [choice.message, following]
        actor.answers()
        choice = actor.chat(messages, **options)
        assert (choice.finish_reason, choice.message.content) == ("stop", "At six.")
        assert actor.server.model.prompt_tokens[: len(before)] == before
        assert actor.server.model.prompt.count(following["content"]) == 1


def test_messages_streams_a_calls_arguments_and_takes_its_result(actor):
    tool = {"name": "tide", "input_schema": TIDE["parameters"], "eager_input_streaming": True}
    options = {"model": "m", "max_tokens": 900, "tools": [tool], "thinking": {"type": "adaptive"}}
    client = actor.server.anthropic
    actor.calls()
    with client.messages.stream(messages=user("Tide?"), **options) as stream:
        pieces = [event.partial_json for event in stream if event.type == "input_json"]
        thought, call = stream.get_final_message().content
    assert (thought.thinking, call.input, "".join(pieces)) == ("Hm.", ARGUMENTS, JSON)
    assert len(pieces) > 2

    result = {"type": "tool_result", "tool_use_id": call.id, "content": "06:12"}
    history = [*user("Other?"), {"role": "assistant", "content": [thought, call]}, *user([result])]
    actor.answers()
    assert client.messages.create(messages=history, **options).content[-1].text == "At six."
    prompt = actor.server.model.prompt
    assert prompt.index("Other?") < prompt.index("Brest") < prompt.index("06:12")
    assert ("Hm." in prompt) == (actor.manner is not MANNERS["granite-3.3"])


def test_responses_takes_a_call_and_its_output(actor):
    options = {
        "model": "m",
        "tools": [{"type": "function", **TIDE}],
        "reasoning": {"effort": "low"},
    }
    client = actor.server.openai
    actor.calls()
    first = client.responses.create(input="Tide now?", **options)
    call = first.output[-1]
    assert (call.name, json.loads(call.arguments)) == ("tide", ARGUMENTS)
    before = actor.sequence()
    actor.answers()
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "06:12"}
    second = client.responses.create(input=[result], previous_response_id=first.id, **options)
    assert second.output_text == "At six."
    assert actor.server.model.prompt_tokens[: len(before)] == before


def test_a_spent_budget_closes_the_thought(actor):
    encode = actor.server.model.tokenizer.encode
    opener, _, closer = actor.manner.thought.partition("{}")
    budget = len(encode(opener)) + 3
    # The script goes on from where the forced close interrupts it.
    actor.server.model.says(opener + "abc" + actor.manner.answer.format("Yes."))
    choice = actor.chat(extra_body={"thinking": {"type": "enabled", "budget_tokens": budget}})
    assert (choice.message.reasoning_content, choice.message.content) == ("abc", "Yes.")
    assert choice.finish_details["close_kind"] == "hard"
    assert choice.finish_details["thinking_tokens"] == budget + len(encode(closer))


def test_thinking_can_be_off(actor):
    actor.server.model.says(
        actor.manner.answer.format("Yes.").replace("<response>Yes.</response>", "Yes.")
    )
    choice = actor.chat(reasoning_effort="none")
    assert choice.message.content == "Yes."
    assert not getattr(choice.message, "reasoning_content", None)


@pytest.mark.parametrize("effort", ["none", "low"])
def test_a_grammar_starts_after_thinking(actor, effort):
    _, _, closer = actor.manner.thought.partition("{}")
    thought = f"Hm.{closer}" if effort == "low" else ""
    answer = actor.manner.answer.format('{"a": 1}')
    actor.server.model.says(thought + answer)
    choice = actor.chat(response_format=RESPONSE_FORMAT, reasoning_effort=effort)
    assert (choice.message.content, choice.finish_reason) == ('{"a": 1}', "stop")

    strict = [{"type": "function", "function": TIDE | {"strict": True}}]
    for options in ({"tools": TOOLS, "tool_choice": "required"}, {"tools": strict}):
        actor.server.model.says(thought + actor.manner.call)
        message = actor.chat(reasoning_effort=effort, **options).message
        assert (message.content, message.tool_calls[0].function.arguments) == (None, JSON)
        assert getattr(message, "reasoning_content", None) == ("Hm." if thought else None)


class TestHarmony:
    @pytest.fixture
    def actor(self, server_of):
        return Actor(server_of("gpt-oss"), MANNERS["gpt-oss"])

    def generated(self, actor):
        sequence = actor.server.model.last
        tokens = sequence.tokens[sequence.prompt_length :]
        return b"".join(map(actor.server.model.tokenizer.token_bytes, tokens)).decode()

    @pytest.mark.parametrize("strict", [False, True])
    def test_a_preamble_is_the_text_before_a_call(self, actor, strict):
        actor.server.model.says(f"{NEXT}commentary<|message|>Looking.<|end|>{actor.manner.call}")
        tools = [{"type": "function", "function": TIDE | {"strict": strict}}]
        message = actor.chat(tools=tools, reasoning_effort="none").message
        assert (message.content, message.tool_calls[0].function.arguments) == ("Looking.", JSON)

    def test_a_closed_thought_cannot_be_opened_again(self, actor):
        actor.server.model.says(f"<|channel|>analysis<|message|>Hm.<|end|>{NEXT}afinal<|message|>B")
        assert actor.chat(reasoning_effort="low").message.content == "B"
        assert f"{NEXT}final" in self.generated(actor)

    def test_a_model_that_may_call_nothing_cannot_name_a_recipient(self, actor):
        actor.server.model.says(" <|channel|>cfinal<|message|>B")
        choice = actor.chat(tools=TOOLS, tool_choice="none", reasoning_effort="low")
        assert choice.message.content == "B"
        assert self.generated(actor).startswith("<|channel|>final")

    def test_a_reply_that_the_client_began_goes_on_in_the_final_channel(self, actor):
        actor.server.model.says(" six.<|return|>")
        messages = [*user("When?"), {"role": "assistant", "content": "At"}]
        reply = actor.server.anthropic.messages.create(model="m", max_tokens=99, messages=messages)
        assert reply.content[0].text == " six."
        assert actor.server.model.prompt.endswith(f"<|end|>{NEXT}final<|message|>At")

    def test_a_clients_own_grammar_is_for_the_answer(self, actor):
        actor.server.model.says(actor.manner.answer.format("no"))
        choice = actor.chat(reasoning_effort="none", extra_body={"guided_choice": ["yes", "no"]})
        assert choice.message.content == "no"

    @pytest.mark.parametrize(
        ("path", "fields", "level"),
        [
            (serving.CHAT, {"reasoning_effort": "high"}, "high"),
            (serving.CHAT, {"reasoning_effort": "minimal"}, "low"),
            (serving.CHAT, {"reasoning_effort": "none"}, "low"),
            (serving.CHAT, {"chat_template_kwargs": {"enable_thinking": True}}, "medium"),
            (
                serving.CHAT,
                {"reasoning_effort": "low", "chat_template_kwargs": {"reasoning_effort": "max"}},
                "max",
            ),
            ("/v1/responses", {"reasoning": {"effort": "xhigh"}}, "high"),
            (
                "/v1/messages",
                {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}},
                "high",
            ),
        ],
    )
    def test_every_dialects_effort_reaches_the_template(self, actor, path, fields, level):
        actor.answers()
        key = "input" if "responses" in path else "messages"
        actor.server.post(path, **{key: user("hi")}, **fields)
        assert f"Reasoning: {level}\n" in actor.server.model.prompt


@pytest.mark.parametrize(
    "fields", [{"reasoning_effort": "low"}, {"chat_template_kwargs": {"thinking": True}}]
)
def test_granites_switch_follows_the_request(server_of, fields):
    server = server_of("granite-3.3")
    server.model.says("Hm.</think>\n<response>Close it with </response> then.</response>\n")
    message = server.chat(**fields)["choices"][0]["message"]
    assert message["content"] == "Close it with </response> then."
    assert "Write your thoughts" in server.model.prompt
    server.chat()
    assert "think" not in server.model.prompt


@pytest.mark.parametrize("variables", [{"thinking": True}, {"reasoning_effort": "high"}])
def test_a_template_variable_switches_thinking_on_unless_a_field_says_no(server_of, variables):
    server = server_of("glm-4.7-flash")
    server.chat(chat_template_kwargs=variables, max_tokens=900)
    assert server.model.prompt.endswith("<think>")
    for fields in ({"reasoning_effort": "none"}, {"thinking": {"type": "disabled"}}):
        server.chat(chat_template_kwargs=variables, **fields)
        assert server.model.prompt.endswith("</think>")


def test_a_glm_reply_before_a_system_message_is_not_repeated(server_of):
    server = server_of("glm-4.7-flash")
    server.model.says("REPLY<|user|>")
    reply = server.chat("WHY")["choices"][0]["message"]
    server.chat(messages=[*user("WHY"), reply, {"role": "system", "content": "RULE"}, *user("b")])
    assert [server.model.prompt.count(text) for text in ("WHY", "REPLY", "RULE")] == [1, 1, 1]


def test_gpt_oss_thinks_unless_it_is_told_not_to(tmp_path):
    folder = vendors.write_model(tmp_path / "model", "gpt-oss")
    weights = families.write(tmp_path / "weights", "gptoss")
    for name in ("config.json", "model.safetensors"):
        shutil.copy(weights / name, folder)
    with serving.scripted(folder) as server:
        actor = Actor(server, MANNERS["gpt-oss"])
        actor.answers()
        message = actor.chat().message
        assert (message.reasoning_content, message.content) == ("So.", "At six.")
        assert server.get("/props")["reasoning"]["default"] == "medium"
