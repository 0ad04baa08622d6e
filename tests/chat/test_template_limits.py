"""A faulty template is refused by cause, and no template can take unbounded time or memory."""

import json
import tracemalloc

import pytest

from lucebox.chat.conversation import Message, Tool
from lucebox.chat.templates import meter
from lucebox.chat.templates.template import ChatTemplate
from lucebox.errors import LuceboxError, RequestError
from lucebox.timeshare import Job, Lane
from support import prompts, tiny, vendors
from support.serving import scripted, user

SHOW = "{{ messages[-1].content }}"
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
ENDLESS = LOOP.replace("BODY", "")
STEPS = "does not finish within"
SIZE = "builds a value of over"
NUMBER = "builds a number"


def repeated(start, step, result="''"):
    return (
        f"{{% set ns = namespace(x={start}) %}}{{% for _ in range(99) %}}"
        f"{{% set ns.x = {step} %}}{{% endfor %}}{{{{ {result} }}}}"
    )


RUNAWAYS = [
    (ENDLESS, STEPS),
    (LOOP.replace("BODY", "x"), STEPS),
    (LOOP.replace("BODY", "x" * 1000), SIZE),
    ("{% set s %}" + LOOP.replace("BODY", "x" * 1000) + "{% endset %}", STEPS),
    (
        "{% for a in range(9999) %}{% for b in range(9999) if false %}{% endfor %}{% endfor %}",
        STEPS,
    ),
    ("{% for a in range(9999) %}{{ range(99999) | max }}{% endfor %}", STEPS),
    ("{{ 'x' * 10**9 }}", SIZE),
    ("{{ 10**9 * [0] }}", SIZE),
    ("{{ ['x' * 10**6] * 1000 }}", SIZE),
    ("{{ 9 ** (9 ** 9) }}", NUMBER),
    ("{{ 'x' | center(1000000000) }}", SIZE),
    ("{{ 'x'.ljust(10**9) }}", SIZE),
    ("{{ '%1000000000d' % 1 }}", SIZE),
    ("{{ '{:>1000000000}'.format(1) }}", SIZE),
    ("{{ ('x' * 10**5).replace('x', 'x' * 10**4) }}", SIZE),
    ("{{ ('\\n' * 10**5) | indent(10**4, blank=true) }}", SIZE),
    ("{{ ('x' * 10**6).join(range(999) | map('string')) }}", SIZE),
    ("{{ range(9999) | join('x' * 10**5) }}", SIZE),
    ("{{ [1] | tojson(indent=10**9) }}", SIZE),
    (repeated("'x'", "ns.x + ns.x"), SIZE),
    (repeated("'x'", "ns.x ~ ns.x"), SIZE),
    (repeated("'x'", "[ns.x, ns.x] | join"), SIZE),
    (repeated("[0]", "ns.x + ns.x"), STEPS),
    (repeated("3", "ns.x * ns.x"), NUMBER),
    (repeated("[]", "[ns.x, ns.x]", "ns.x | tojson"), STEPS),
]


def ask(prompter, text):
    return prompter.text([Message("user", text)])


@pytest.mark.parametrize(("source", "cause"), RUNAWAYS, ids=range(len(RUNAWAYS)))
def test_a_runaway_is_stopped_before_it_takes_much_memory(source, cause, monkeypatch):
    monkeypatch.setattr(meter, "BASE_STEPS", 20_000)
    tracemalloc.start()
    try:
        with pytest.raises(RequestError, match=cause):
            ChatTemplate(source, {}).render(user("Hi"), [], {})
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 30_000_000


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("chatml\n", "has no Jinja in it"),
        ("~/templates/qwen3.jinja", "has no Jinja in it"),
        (json.dumps({"chat_template": SHOW}), "is JSON"),
        (json.dumps(tiny.TEMPLATE), "is JSON"),
        ("<|user|>{{ prompt }}<|assistant|>", "never shows the user's message"),
        ("{% for m in messages %}{{ m.role }}{{ m.text }}{% endfor %}", "never shows"),
        ("{% include 'chatml.jinja' %}", "includes another file"),
        (SHOW + r"{{ '\ud83d' if tools }}", "cannot be compiled.*surrogates"),
        ("{{ . }}", "is not valid Jinja at line 1"),
        ("{{ .Prompt }}", "is a Go template"),
        ("{{ " + "(" * 2000 + "1" + ")" * 2000 + " }}", "cannot be compiled"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}" + SHOW, "calls itself without end"),
        ("{% macro f(n) %}{{ f(n - 1) ~ f(n - 1) if n }}{% endmacro %}{{ f(50) }}", STEPS),
        (SHOW + ENDLESS, STEPS),
        (SHOW + "{{ 'x' * 10**9 }}", SIZE),
    ],
    ids=lambda value: value[:20],
)
def test_a_faulty_file_is_refused_at_start(source, cause, tiny_model, tmp_path):
    with pytest.raises(LuceboxError, match=rf"template\.jinja {cause}"):
        prompts.of_source(source, tiny_model, tmp_path)


@pytest.mark.parametrize("source", ["chatml", ENDLESS, "{% if %}"])
def test_a_checkpoints_own_faulty_template_costs_only_chat(source, tmp_path, capfd):
    with scripted(tiny.write_safetensors(tmp_path, template=source)) as server:
        assert "warning: this model's chat template" in capfd.readouterr().err
        server.model.says("abc")
        assert server.post("/v1/completions", prompt="Hi")["choices"][0]["text"] == "abc"
        assert "this model's chat template" in server.chat(status=400)["error"]["message"]


@pytest.mark.parametrize(
    ("source", "cause"),
    [("{% include 'chat_template.jinja' %}", "includes another file"), (None, "no chat template")],
)
def test_a_model_without_a_whole_template_is_shown_the_way_out(source, cause, tmp_path, capsys):
    model = tiny.write_safetensors(tmp_path / "model", template=source)
    assert not prompts.Prompter(model).builder.has_template
    warning = capsys.readouterr().err
    assert cause in warning and "--chat-template-file" in warning
    assert ask(prompts.of_source(SHOW, model, tmp_path), "Hi") == "Hi"
    assert not capsys.readouterr().err


def test_a_faulty_template_for_tools_yields_to_the_default_one(tmp_path, capsys):
    named = [{"name": "default", "template": SHOW}, {"name": "tool_use", "template": "chatml"}]
    prompter = prompts.Prompter(tiny.write_safetensors(tmp_path, template=named))
    assert "tool_use template has no Jinja" in capsys.readouterr().err
    assert prompter.text([Message("user", "Hi")], [Tool("f")]).endswith("Hi")


@pytest.mark.parametrize(
    "condition", ["messages[0].role == 'system'", "tools", "enable_thinking", "persona"]
)
def test_a_template_may_refuse_a_trial_for_a_reason_of_its_own(condition, tiny_model, tmp_path):
    source = f"{{{{ messages[-1].content if {condition} else raise_exception('no') }}}}"
    assert prompts.of_source(source, tiny_model, tmp_path).builder.has_template


def test_a_template_that_runs_away_on_one_request_refuses_only_that(tiny_model, tmp_path):
    source = SHOW + "{% if messages[-1].content == 'loop' %}" + ENDLESS + "{% endif %}"
    prompter = prompts.of_source(source, tiny_model, tmp_path)
    with pytest.raises(RequestError, match=STEPS) as caught:
        ask(prompter, "loop")
    assert caught.value.status == 400
    assert ask(prompter, "Hi") == "Hi"


def test_a_render_stops_when_its_request_is_cancelled():
    job = Job(Lane())
    job.cancel()
    with pytest.raises(RequestError, match="cancelled"):
        job.run(lambda: ChatTemplate(ENDLESS, {}).render(user("Hi"), [], {}))


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ("raise_exception('Roles must ' + 'alternate.')", "Roles must alternate."),
        ("raise_exception('Bad text: ' + text + '!')", "Bad text: ..."),
        ("raise_exception(messages)", "..."),
        ("{}[text].x", "'dict object' has no attribute ..."),
        ("[].index(text)", "..."),
        ("missing.x", "'missing' is undefined"),
        ("text + 1", 'can only concatenate str (not "int") to str'),
    ],
)
def test_a_refusal_never_quotes_the_prompt(fault, message):
    template = ChatTemplate(f"{{% set text = messages[0].content %}}{{{{ {fault} }}}}", {})
    with pytest.raises(RequestError) as caught:
        template.render(user('It\'s my "secret"\n' * 200), [], {})
    assert str(caught.value) == f"the model's chat template refused: {message}"


def test_a_prompt_of_40_million_characters_is_rendered():
    text = "x" * 40_000_000
    assert text in ChatTemplate(vendors.template("qwen3"), {}).render(user(text), [], {})
