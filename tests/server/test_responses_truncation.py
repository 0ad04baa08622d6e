"""With `truncation: "auto"`, the oldest turns make room. The context here is 4096 bytes."""

import re

from support.serving import user

PATH = "/v1/responses"
RULES = [{"role": "developer", "content": "RULE"}]
LIMIT = 4096 - 4096 // 8


def turn(number):
    return [*user(f"Q{number}." + "q" * 100), {"role": "assistant", "content": f"A{number}."}]


def tool_round(number):
    call_id = f"call_{number}"
    return [
        {"type": "function_call", "call_id": call_id, "name": f"F{number}."},
        {"type": "function_call_output", "call_id": call_id, "output": f"R{number}." + "r" * 200},
    ]


def kept(server, items, **fields):
    """Returns the labels that reach the model."""
    server.model.says("ok")
    request = {"input": items, "instructions": "INSTRUCTION", "truncation": "auto"} | fields
    response = server.post(PATH, **request)
    assert response["truncation"] == "auto" and response["usage"]["input_tokens"] <= LIMIT
    count = server.post(PATH + "/input_tokens", **request)["input_tokens"]
    assert count == response["usage"]["input_tokens"]
    return re.findall(r"INSTRUCTION|RULE|TASK|[QAFR]\d+(?=\.)", server.model.prompt)


def test_the_oldest_turns_go_and_the_rules_stay(server):
    turns = [item for number in range(60) for item in turn(number)]
    items = [*turns[:2], *RULES, *turns[2:], *user("TASK")]
    instruction, rule, *middle, task = kept(server, items)
    assert (instruction, rule, task) == ("INSTRUCTION", "RULE", "TASK")
    first = int(middle[0][1:])
    assert middle == [f"{role}{number}" for number in range(first, 60) for role in "QA"]
    assert len(server.model.prompt_tokens) > LIMIT * 2 // 3
    assert server.post(PATH, status=400, input=items)["error"]["code"] == "context_length_exceeded"


def test_a_prompt_that_fits_is_whole(server):
    assert kept(server, [*turn(0), *user("TASK")]) == ["INSTRUCTION", "Q0", "A0", "TASK"]


def test_the_cut_seldom_moves(server):
    items = [item for number in range(30) for item in turn(number)]
    firsts = set()
    for number in range(30, 54):
        items += turn(number)
        firsts.add(kept(server, items[:-1])[1])
    assert 2 <= len(firsts) <= 5


def test_one_long_turn_keeps_its_request_and_whole_rounds(server):
    items = [*turn(0), *user("TASK"), *(item for n in range(30) for item in tool_round(n))]
    _, task, *rounds = kept(server, items)
    first = int(rounds[0][1:])
    assert task == "TASK" and 0 < first < 29
    assert rounds == [f"{kind}{number}" for number in range(first, 30) for kind in "FR"]


def test_no_cut_parts_a_result_from_its_call(server):
    items = []
    for number in range(30):
        call, result = tool_round(number)
        items += [*user("go"), call, *user("wait" * 50), result]
    labels = kept(server, items)[1:]
    assert labels[::2] == [label.replace("R", "F") for label in labels[1::2]]


def test_a_last_turn_that_cannot_fit_is_refused(server):
    for items in (user("x" * 5000), [*turn(0), *user("x" * 5000)], [RULES[0]] * 2000):
        error = server.post(PATH, status=400, input=items, truncation="auto")["error"]
        assert error["code"] == "context_length_exceeded"
