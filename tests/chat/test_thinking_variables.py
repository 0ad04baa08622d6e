"""A template is told to think, and how hard, in the words that it takes."""

import pytest

from lucebox.chat.conversation import Conversation, Message
from lucebox.chat.thinking_policy import default_effort
from lucebox.models import ChatDefaults
from lucebox.settings import load_settings
from support import prompts

EFFORTS = ["low", "medium", "high", "x-high", "max"]
USER = "{{ messages[0].content }}{# </think> #}"


def checking(levels, default):
    return (
        f"{{% set level = reasoning_effort | default('{default}') %}}"
        f"{{% if level not in {levels} %}}{{{{ raise_exception('bad level') }}}}{{% endif %}}"
        "{{ level }}"
    )


ANY_WORD = "{{ reasoning_effort | default('medium') }}"
AS_QWEN_3_8 = (
    "{% if enable_thinking is undefined or enable_thinking %}"
    + checking(("xhigh", "medium", "low"), "xhigh")
    + "{% endif %}"
)
OFF_OR_HIGH = checking(("none", "high"), "none")
HIGH_OR_MAX = "{{ 'high' if reasoning_effort == 'high' else 'max' }}"


@pytest.fixture
def level_in(tiny_model, tmp_path):
    def for_source(source):
        prompter = prompts.of_source(source + USER, tiny_model, tmp_path)

        def level(thinking, effort=None, /, **variables):
            conversation = Conversation((Message("user"),), template_variables=variables)
            return prompter.builder.build(conversation, thinking=thinking, effort=effort).text

        return level

    return for_source


@pytest.mark.parametrize(
    ("source", "off", "unnamed", "levels"),
    [
        (ANY_WORD, "low", "medium", "low medium high high high"),
        (AS_QWEN_3_8, "", "xhigh", "low medium xhigh xhigh xhigh"),
        (OFF_OR_HIGH, "none", "high", "high high high high high"),
        (HIGH_OR_MAX, "high", "max", "high high high max max"),
    ],
)
def test_an_effort_becomes_the_nearest_level_of_the_template(
    level_in, source, off, unnamed, levels
):
    level = level_in(source)
    assert (level(False), level(True)) == (off, unnamed)
    assert [level(True, effort) for effort in EFFORTS] == levels.split()


def test_a_clients_own_level_wins(level_in):
    assert level_in(AS_QWEN_3_8)(True, "high", reasoning_effort="low") == "low"


def test_the_other_switch_says_what_the_request_came_to(level_in):
    switch = level_in("{{ 'on' if thinking else 'off' }}")
    assert (switch(True), switch(False, thinking=True)) == ("on", "off")


@pytest.mark.parametrize(
    ("options", "expected"),
    [({}, "medium"), ({"reasoning_default": "off"}, None), ({"reasoning_default": "low"}, "low")],
)
def test_a_familys_default_effort_yields_to_the_setting(options, expected):
    defaults = ChatDefaults(default_effort="medium")
    assert default_effort(load_settings(**options), defaults) == expected
