"""These tests cover stored responses: references, retrieval, deletion and compaction."""

import openai
import pytest
from openai.types.responses import CompactedResponse, ResponseItemList, ResponseStreamEvent
from pydantic import TypeAdapter

from lucebox.errors import RequestError
from lucebox.server.dialects.images import ImageReader
from lucebox.server.dialects.responses import store
from support.serving import check, user

PATH = "/v1/responses"
TOOLS = [{"type": "function", "name": "tide"}]
CALL = '<tool_call>{"name": "tide", "arguments": {"port": "Brest"}}</tool_call>'
THINKS = {"effort": "low", "summary": "auto"}


@pytest.mark.parametrize("form", [{"type": "item_reference"}, {"type": None}, {}])
def test_references_give_the_prompt_that_the_items_give(server, form):
    server.model.says(f"<think>hm</think>Voilà{CALL}")
    question = {"id": "msg_mine", "role": "user", "content": "hi"}
    output = server.post(PATH, input=[question], tools=TOOLS, reasoning=THINKS)["output"]
    assert [item["type"] for item in output] == ["reasoning", "message", "function_call"]
    references = [form | {"id": item["id"]} for item in [question, *output]]
    server.post(PATH, input=references, store=False)
    by_references = server.model.prompt
    server.post(PATH, input=[question, *output])
    assert server.model.prompt == by_references and CALL in by_references

    error = server.post(PATH, status=400, input=[form | {"id": "msg_gone"}])["error"]
    assert "'msg_gone' not found" in error["message"]


def test_an_id_that_a_client_uses_again_means_its_latest_item(server):
    server.model.says("ok")
    for text in ("first", "second"):
        server.post(PATH, input=[{"id": "mine", "role": "user", "content": text}])
    server.post(PATH, input=[{"id": "mine"}])
    assert "second" in server.model.prompt


def test_references_cannot_multiply_an_item_without_bound(server):
    server.model.says("ok")
    server.post(PATH, input=[*user("hi"), {"type": "other", "id": "big", "x": "x" * (1 << 20)}])
    server.post(PATH, status=413, input=[{"id": "big"}] * 65)


def test_a_previous_response_needs_no_input_and_keeps_its_withheld_reasoning(server):
    server.model.says("<think>hm</think>ok")
    first = server.post(PATH, input="hi", reasoning={"effort": "low"})
    server.post(PATH, previous_response_id=first["id"])
    assert "<think>hm</think>ok<|im_end|>" in server.model.prompt


def test_a_response_is_retrieved_until_it_is_deleted(server):
    server.model.says(f"ok{CALL}")
    responses = server.openai.responses
    created = responses.create(model="m", input="hi", tools=TOOLS)
    streamed = server.stream(PATH, input="hi")[-1]["response"]
    assert responses.retrieve(created.id) == created
    assert server.http.get(f"{PATH}/{streamed['id']}").json() == streamed
    with pytest.raises(openai.BadRequestError, match="cannot be streamed"):
        responses.retrieve(created.id, stream=True)

    deletion = responses.with_raw_response.delete(created.id).http_response
    check(PATH + "/{id}", "delete", deletion, [deletion.json()])
    assert deletion.json() == {"id": created.id, "object": "response", "deleted": True}
    unstored = responses.create(model="m", input="hi", store=False)
    for gone in (created, unstored):
        for method in (responses.retrieve, responses.delete, responses.input_items.list):
            with pytest.raises(openai.NotFoundError, match=gone.id):
                method(gone.id)
        server.post(PATH, status=400, input=[{"id": gone.output[0].id}])
        error = server.post(PATH, status=400, previous_response_id=gone.id)["error"]
        assert error["code"] == "previous_response_not_found"


def test_input_items_are_listed_in_pages_and_without_media(server):
    server.model.says(CALL)
    first = server.post(PATH, input="hi", tools=TOOLS)
    image = {"type": "input_image", "detail": "low", "image_url": "data:image/png;base64,AAAA"}
    items = [
        {"type": "function_call_output", "call_id": first["output"][0]["call_id"], "output": "a"},
        {"id": "same", "role": "assistant", "content": "b"},
        {"id": "same", "role": "user", "content": [image]},
    ]
    second = server.post(PATH, input=items, previous_response_id=first["id"])

    def listed(**options):
        return list(server.openai.responses.input_items.list(second["id"], **options))

    ascending = listed(order="asc", limit=2)
    assert [item.type for item in ascending[1:3]] == ["function_call", "function_call_output"]
    assert len({item.id for item in ascending}) == 5 and listed() == ascending[::-1]
    assert ascending[0].content[0].text == "hi" and ascending[4].content[0].image_url is None

    page = server.http.get(f"{PATH}/{second['id']}/input_items")
    check(PATH + "/{id}/input_items", "get", page, [page.json()])
    ResponseItemList.model_validate(page.json())
    for options in ({"limit": 0}, {"order": "up"}, {"after": "nothing"}):
        with pytest.raises(openai.BadRequestError, match=next(iter(options))):
            listed(**options)


def test_the_store_keeps_a_number_of_responses(server, monkeypatch):
    server.model.says("ok")
    monkeypatch.setattr(store, "MAX_RESPONSES", 2)
    oldest, _, newest = (server.post(PATH, input="hi")["id"] for _ in range(3))
    server.post(PATH, status=400, previous_response_id=oldest)
    assert server.post(PATH, previous_response_id=newest)["previous_response_id"] == newest


def test_the_store_evicts_by_size_what_was_not_continued(monkeypatch):
    response = store.StoredResponse(b"{}", (store.StoredItem("a", b"x" * 100),), ())
    monkeypatch.setattr(store, "MAX_BYTES", 2 * response.size())
    responses = store.ResponseStore()
    responses.put("first", response)
    responses.put("second", response)
    responses.history("first", [], ImageReader(None))
    responses.put("third", response)
    responses.put("huge", response._replace(json=b" " * store.MAX_BYTES))
    assert responses.get("first") == responses.get("third") == response
    for gone in ("second", "huge"):
        with pytest.raises(RequestError, match="not found"):
            responses.get(gone)


def test_input_tokens_counts_the_prompt_of_the_same_request(server):
    server.model.says("ok")
    request = {"model": "m", "input": "more", "instructions": "Be brief.", "tools": TOOLS}
    request["previous_response_id"] = server.post(PATH, input="hi")["id"]
    count = server.openai.responses.input_tokens.count(**request)
    server.post(PATH, **request)
    assert count.input_tokens == len(server.model.prompt_tokens)
    assert server.post(PATH + "/input_tokens", input="x" * 5000)["input_tokens"] > 5000


HISTORY = [
    {"role": "developer", "content": "RULE"},
    {"type": "additional_tools", "role": "developer", "tools": TOOLS},
    *user("OLD_QUESTION"),
    {"role": "assistant", "content": "OLD_ANSWER"},
    *user("LAST_QUESTION"),
]


def assert_is_compacted(prompt):
    assert all(text in prompt for text in ("RULE", "tide", "LAST_QUESTION", "THE_SUMMARY"))
    assert "OLD_" not in prompt


def test_a_compacted_history_can_be_sent_again(server):
    server.model.says("<think>hm</think>THE_SUMMARY")
    compacted = server.openai.responses.compact(model="m", input=HISTORY)
    assert "OLD_ANSWER" in server.model.prompt and "summarise" in server.model.prompt
    assert compacted.usage.input_tokens == len(server.model.prompt_tokens)
    assert compacted.output[-1].type == "compaction"
    server.post(PATH, input=compacted.to_dict(warnings=False)["output"])
    assert_is_compacted(server.model.prompt)

    reply = server.post(PATH + "/compact", input=[{"role": "assistant", "content": "a"}])
    CompactedResponse.model_validate(reply)


def test_a_trigger_compacts_within_a_stream(server):
    server.model.says("THE_SUMMARY")
    events = server.stream(PATH, input=[*HISTORY, {"type": "compaction_trigger"}])
    for event in events:
        TypeAdapter(ResponseStreamEvent).validate_python(event)
    (item,) = (event["item"] for event in events if event["type"].endswith("item.done"))
    assert item["type"] == "compaction" and events[-1]["response"]["output"] == [item]
    server.post(PATH, previous_response_id=events[-1]["response"]["id"])
    assert_is_compacted(server.model.prompt)


def test_a_missing_or_cut_summary_is_not_passed_off_as_whole(server):
    server.model.says("")
    error = server.post(PATH + "/compact", status=400, input=HISTORY)["error"]
    assert "no summary" in error["message"]
    server.model.says("abcdef")
    output = server.post(PATH + "/compact", input=HISTORY, max_output_tokens=3)["output"]
    server.post(PATH, input=output)
    assert "abc\n[The summary was cut off here.]" in server.model.prompt
