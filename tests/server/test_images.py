"""Images through real sockets, in each dialect. The tower is real, also beside a scripted model."""

import base64
import json
from itertools import count

import pytest

from lucebox import pictures
from lucebox.chat.compression.chunks import GAP
from lucebox.loader.model import load_model
from lucebox.server.dialects import images
from lucebox.server.dialects.responses import store
from lucebox.server.http import warnings
from lucebox.settings import load_settings
from support import gemma_vision, tiny, vendors, vision
from support.compression import FACT, QUESTION, compressing_server, document, kept_tokens
from support.pictures import (
    MESSAGES,
    PATHS,
    RESPONSES,
    TOOLS,
    answer,
    asking,
    body,
    count_decodes,
    data_url,
    image_part,
    parts,
    tool_turn,
    watch_tower,
)
from support.serving import CHAT, in_thread, scripted, user, wait_until

CONTEXT = 2048
FIELDS = {
    CHAT: "messages.0.content.1.image_url.url",
    MESSAGES: "messages.0.content.1.source",
    RESPONSES: "input.0.content.1.image_url",
}
SEEDS = count(100)


def new_file(width=40, height=10):
    """Returns a picture that this process has never seen."""
    return vision.image_file(width, height, next(SEEDS))


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return vision.write_smolvlm(tmp_path_factory.mktemp("models") / "smolvlm")


@pytest.fixture(scope="module")
def _shared(smolvlm):
    with scripted(smolvlm, max_ctx=CONTEXT) as running:
        yield running


@pytest.fixture
def seeing(_shared):
    _shared.model.says(" Noise.")
    return _shared


def outline(server):
    """Returns the last prompt as a list of texts and of its pictures' files."""
    request = server.requests[-1]
    tokens = request.sequence.tokens[: request.sequence.prompt_length]
    decode = server.chat_engine.model.tokenizer.decode
    pieces = []
    start = 0
    for image in request.images:
        # A tile's name lies between its frame and its keys.
        pieces += [decode(tokens[start : image.start - 2]), image.picture.data]
        start = image.end + 1
    return [*pieces, decode(tokens[start:])]


def files_seen(server):
    return outline(server)[1::2]


@pytest.fixture(autouse=True)
def _record_requests(_shared, monkeypatch):
    record_requests(_shared, monkeypatch)


def record_requests(server, monkeypatch):
    engine = server.chat_engine.instance.engine
    submit = engine.submit
    server.requests = []

    def submitted(requests, reservation=None):
        server.requests += requests
        submit(requests, reservation)

    monkeypatch.setattr(engine, "submit", submitted)


@pytest.mark.parametrize("path", PATHS)
def test_pictures_keep_their_places_in_turns_and_results(seeing, path):
    first, second, third = new_file(), new_file(), new_file()
    messages = [*asking(path, first, "A", second, "B"), *tool_turn(path, "C", third, first)]
    text, prompt_tokens = answer(seeing, path, messages, tools=TOOLS[path])
    assert (text, prompt_tokens) == ("Noise.", len(seeing.model.prompt_tokens))
    opening, *rest = outline(seeing)
    assert '"name": "shoot"' in opening and opening.endswith("User:")
    call = '<tool_call>\n{"name": "shoot", "arguments": {}}\n</tool_call>'
    middle = f"B<end_of_utterance>\nAssistant: {call}<end_of_utterance>\nTool: C"
    assert rest == [first, "A", second, middle, third, "", first, "<end_of_utterance>\nAssistant:"]


@pytest.mark.parametrize("path", PATHS)
def test_a_model_that_sees_a_picture_can_call_a_tool(seeing, path):
    seeing.model.says(' <tool_call>{"name": "shoot", "arguments": {}}</tool_call>')
    events = seeing.stream(path, **body(path, asking(path, new_file()), tools=TOOLS[path]))
    call_types = {CHAT: '"tool_calls"', MESSAGES: '"tool_use"', RESPONSES: '"function_call"'}
    assert call_types[path] in json.dumps(events) and "<tool_call>" not in json.dumps(events)


def test_thinking_and_calls_go_with_a_picture_that_the_template_would_drop(tmp_path, monkeypatch):
    folder = gemma_vision.write(tmp_path / "gemma", template=vendors.template("gemma-4-2026-04"))
    with scripted(folder) as server:
        record_requests(server, monkeypatch)
        server.model.says("<|channel>thought\nHm.<channel|><|tool_call>call:shoot{}<tool_call|>")
        file = new_file(30, 30)
        messages = [*user("Look"), *tool_turn(CHAT, file)]
        request = {"messages": messages, "tools": TOOLS[CHAT], "reasoning_effort": "low"}
        message = server.post(CHAT, **request)["choices"][0]["message"]
        assert message["reasoning_content"].strip() == "Hm." and len(message["tool_calls"]) == 1
        assert files_seen(server) == [file]
        shown = server.post("/apply-template", **request)["prompt"]
        assert f"<|turn>user\nImage 1:<|image>{'<|image|>' * 64}<image|><turn|>" in shown


def test_counting_needs_only_the_size_and_shows_no_key(seeing, monkeypatch):
    decoded = count_decodes(monkeypatch)
    file = new_file()
    counters = {
        CHAT: "/tokenize",
        MESSAGES: f"{MESSAGES}/count_tokens",
        RESPONSES: f"{RESPONSES}/input_tokens",
    }
    counts = [seeing.post(counters[path], **body(path, asking(path, file, "Hi"))) for path in PATHS]
    spelled = seeing.post("/apply-template", messages=asking(CHAT, file, "Hi"))["prompt"]
    assert not decoded
    seeing.post(CHAT, messages=asking(CHAT, file, "Hi"))
    prompt = seeing.model.prompt_tokens
    assert counts[0]["tokens"] == [vision.IMAGE_TOKEN if token < 0 else token for token in prompt]
    assert counts[1]["input_tokens"] == counts[2]["input_tokens"] == len(prompt)
    assert spelled.count("<image>") == sum(token < 0 for token in prompt) == 20


@pytest.mark.parametrize("path", PATHS)
def test_pictures_that_overflow_the_context_are_counted_and_not_decoded(seeing, path, monkeypatch):
    decoded = count_decodes(monkeypatch)
    response = seeing.post(path, 400, **body(path, asking(path, *[new_file()] * 70)))
    picture_tokens = 5 * (2 + vision.TOKENS_PER_TILE) + 3
    assert f"{70 * picture_tokens + 18} tokens" in response["error"]["message"] and not decoded


@pytest.mark.parametrize("path", PATHS)
@pytest.mark.parametrize(
    ("url", "fault"),
    [
        ("{server}/health", "fetches no URL and reads no file"),
        ("file://{file}", "fetches no URL and reads no file"),
        ("{file}", "fetches no URL and reads no file"),
        ("data:image/svg+xml,<svg/>", "must hold base64"),
        ("data:image/png;base64,@@@@", "not valid base64"),
        ("data:image/png;base64,AAAA", "no PNG, JPEG, WebP or GIF"),
        (data_url(vision.image_file()[:-100]), "damaged"),
    ],
    ids=range(7),
)
def test_a_fault_names_its_field_before_any_stream(seeing, server, path, url, fault):
    part = image_part(path, url.format(server=seeing.url, file=vision.SCREENSHOT))
    request = body(path, asking(path, "Hi", part))
    message = seeing.post(path, 400, **request, stream=True)["error"]["message"]
    assert message.startswith(FIELDS[path]) and fault in message

    server.model.says("Pardon?")
    blind = server.http.post(path, json=request)
    assert "Hi\n[image omitted: this model reads only text]<|im_end|>" in server.model.prompt
    assert "image content is replaced" in blind.headers["lucebox-warning"]


@pytest.mark.parametrize("path", PATHS)
def test_damage_that_only_the_tower_finds_fails_its_own_request(seeing, path, monkeypatch):
    monkeypatch.setattr(pictures, "MAX_WAITING_PICTURES", 0)
    file = new_file()[:-100]
    request = body(path, asking(path, new_file(), file))
    fault = f"the image of {len(file)} bytes is damaged"
    assert fault in seeing.post(path, 400, **request)["error"]["message"]
    assert fault in json.dumps(seeing.stream(path, **request)[-2:])
    assert answer(seeing, path, asking(path, new_file()))[0] == "Noise."


def test_only_the_log_says_why_a_model_has_no_vision(server, caplog):
    warnings._recently_logged.clear()
    server.model.says("Pardon?")
    response = server.http.post(CHAT, json={"messages": asking(CHAT, new_file())})
    warning = "image content is replaced by a placeholder: the model reads only text"
    assert response.headers["lucebox-warning"] == warning
    assert f"{warning} ({server.chat_engine.model.no_vision.reason})" in caplog.messages


def test_a_picture_in_reasoning_is_shown_with_its_reply(seeing):
    file = new_file()
    thought = {"type": "reasoning", "summary": [], "content": parts(RESPONSES, "Hm", file)}
    reply = {"role": "assistant", "content": "Yes"}
    seeing.post(RESPONSES, input=[*user("Hi"), thought, reply, *user("More")])
    before, shown, after = outline(seeing)
    assert before.endswith("Assistant:") and shown == file and after.startswith("Yes")


def test_a_hosted_tools_drawing_in_another_format_gets_a_placeholder(seeing):
    drawing = {"url": f"data:image/svg+xml;base64,{base64.b64encode(b'<svg/>').decode()}"}
    item = {"type": "code_interpreter_call", "id": "i", "outputs": [drawing]}
    response = seeing.http.post(RESPONSES, json={"input": [*user("Hi"), item]})
    assert "media in code_interpreter_call is replaced" in response.headers["lucebox-warning"]


def test_a_stored_response_keeps_no_pixels(smolvlm):
    with scripted(smolvlm, prefix_cache_budget=1 << 24) as server:
        file = new_file()
        server.post(RESPONSES, input=asking(RESPONSES, file))
        pictures._sound_files.clear()  # as after a restart, when the prefix comes from the disk
        server.post(RESPONSES, input=asking(RESPONSES, file))
        assert pictures.Picture.from_file(file) not in pictures._waiting_pixels


@pytest.mark.parametrize("history", [False, True])
def test_the_turn_after_a_reply_without_its_space_is_cached(smolvlm, history):
    text = "A reply that is longer than a page of the cache, as each byte is a token."
    with scripted(smolvlm, prefix_cache_budget=1 << 24, raw_frontier=history) as server:
        server.model.says(f" {text}")
        first = server.chat("Hi")
        reply = first["choices"][0]["message"]
        second = server.post(CHAT, messages=[*user("Hi"), reply, *user("More")])
        assert reply["content"] == text and f"Assistant: {text}<" in server.model.prompt
    cached = second["usage"]["prompt_tokens_details"]["cached_tokens"]
    assert cached >= first["usage"]["total_tokens"] - 1


def test_a_file_id_is_refused(seeing):
    for path, part in (
        (RESPONSES, {"type": "input_image", "file_id": "file-1"}),
        (MESSAGES, {"type": "image", "source": {"type": "file", "file_id": "file-1"}}),
    ):
        error = seeing.post(path, 400, **body(path, asking(path, part)))["error"]
        assert "reads no file" in error["message"]
    for reference in ({"file_id": "file-1"}, {"image_url": f"{seeing.url}/health"}):
        screenshot = {"type": "computer_screenshot", **reference}
        item = {"type": "computer_call_output", "call_id": "c", "output": screenshot}
        assert "reads no file" in seeing.post(RESPONSES, 400, input=[item])["error"]["message"]


def test_an_image_in_another_dialects_shape_is_refused(seeing):
    url = data_url(new_file())
    for path, other in ((CHAT, MESSAGES), (MESSAGES, CHAT), (MESSAGES, RESPONSES)):
        error = seeing.post(path, 400, **body(path, asking(path, image_part(other, url))))["error"]
        assert "this field has no image" in error["message"]


def test_base64_is_read_as_programs_write_it(seeing):
    file = new_file()
    file += b"\0" * (1 - len(file) % 3 + 3)  # This makes its base64 end in padding.
    plain = base64.b64encode(file).decode()
    for url in (
        f"data:image/jpeg;base64,{base64.encodebytes(file).decode()}",
        f"DATA:application/octet-stream;name=a.png;base64,{plain.rstrip('=')}",
        f"data:;base64,{base64.urlsafe_b64encode(file).decode()}",
        f"data:image/png;base64,{plain.replace('+', '%2B').replace('=', '%3d')}",
    ):
        seeing.post(CHAT, messages=user([{"type": "image_url", "image_url": url}]))
        assert files_seen(seeing) == [file]


def test_only_what_is_not_served_draws_a_warning(seeing):
    def warning(*pieces):
        response = seeing.http.post(RESPONSES, json={"input": asking(RESPONSES, *pieces)})
        return response.headers.get("lucebox-warning")

    part = image_part(RESPONSES, data_url(new_file()))
    assert warning(part | {"detail": "high"}) is None
    assert "detail is ignored" in warning(part | {"detail": "low"})
    assert warning({"type": "input_file"}).endswith("reads only text and images")
    assert "[file omitted: this model reads only text and images]" in seeing.model.prompt


def test_the_system_prompt_documents_and_hosted_tools_have_pictures_too(seeing):
    first, second, third = new_file(), new_file(), new_file()
    source = {"type": "content", "content": parts(MESSAGES, second)}
    messages = asking(MESSAGES, {"type": "document", "source": source})
    seeing.post(MESSAGES, system=parts(MESSAGES, first), messages=messages)
    assert files_seen(seeing) == [first, second]

    screenshot = {"type": "computer_screenshot", "image_url": data_url(first)}
    items = [
        {"type": "computer_call_output", "call_id": "c", "output": screenshot},
        {"type": "image_generation_call", "id": "g", "result": base64.b64encode(second).decode()},
        {"type": "code_interpreter_call", "id": "i", "outputs": [{"url": data_url(third)}]},
    ]
    response = seeing.post(RESPONSES, input=[*user("Hi"), *items])
    assert files_seen(seeing) == [first, second, third]
    seeing.post(RESPONSES, input="More", previous_response_id=response["id"])
    assert files_seen(seeing) == [first, second, third]


def test_stored_responses_keep_their_pictures(seeing):
    first, second = new_file(), new_file()
    items = [{"id": "shown", **asking(RESPONSES, first, {"type": "input_file"})[0]}]
    earlier = seeing.post(RESPONSES, input=items)
    prompt = seeing.model.prompt_tokens
    later = seeing.post(
        RESPONSES, input=tool_turn(RESPONSES, second), previous_response_id=earlier["id"]
    )
    assert files_seen(seeing) == [first, second]
    assert seeing.model.prompt_tokens[: len(prompt)] == prompt
    seeing.post(RESPONSES, input=[{"type": "item_reference", "id": "shown"}])
    assert files_seen(seeing) == [first]
    listed = list(seeing.openai.responses.input_items.list(later["id"], order="asc"))
    assert listed[0].content[0].image_url is None

    compacted = seeing.post(f"{RESPONSES}/compact", previous_response_id=later["id"])
    assert files_seen(seeing) == [first, second]
    assert compacted["output"][0]["content"][0]["image_url"] == data_url(first)
    for request in ({"input": compacted["output"]}, {"previous_response_id": compacted["id"]}):
        seeing.post(RESPONSES, **request)
        assert files_seen(seeing) == [first]


def test_the_store_counts_a_picture_once(seeing, monkeypatch):
    first, second = new_file(), new_file()
    monkeypatch.setattr(store, "MAX_IMAGE_BYTES", len(first) * 3 // 2)
    ids = [seeing.post(RESPONSES, input=asking(RESPONSES, first))["id"] for _ in range(3)]
    assert [seeing.http.get(f"{RESPONSES}/{each}").status_code for each in ids] == [200] * 3
    ids.append(seeing.post(RESPONSES, input=asking(RESPONSES, second))["id"])
    assert [seeing.http.get(f"{RESPONSES}/{each}").status_code for each in ids] == [404] * 3 + [200]


def test_truncation_drops_old_pictures_without_decoding_them(seeing, monkeypatch):
    files = [new_file(20, 20) for _ in range(20)]
    items = [item for file in files for item in asking(RESPONSES, file)]
    items[1:1] = [{"role": "assistant", "content": "Yes"}]
    decoded = count_decodes(monkeypatch)
    usage = seeing.post(RESPONSES, input=items, truncation="auto")["usage"]
    kept = files_seen(seeing)
    assert kept == files[-len(kept) :] and len(decoded) == len(kept) < len(files)
    assert CONTEXT * 5 // 8 < usage["input_tokens"] <= CONTEXT * 7 // 8


def test_the_count_and_the_memory_of_pictures_are_bounded(seeing, monkeypatch):
    file = new_file()
    monkeypatch.setattr(images, "MAX_IMAGES", 2)
    error = seeing.post(CHAT, 413, messages=asking(CHAT, file, file, file))["error"]
    assert "more than 2 images" in error["message"]

    monkeypatch.setattr(images, "_held_pictures", images._HeldPictures())
    monkeypatch.setattr(
        images, "MAX_HELD_BYTES", len(file) * 3 // 2 + images.PICTURE_OVERHEAD_BYTES
    )
    seeing.post(CHAT, 503, messages=asking(CHAT, new_file(), new_file()))
    for _ in range(3):
        seeing.post(CHAT, messages=asking(CHAT, *[new_file()] * 2))
        seeing.requests.clear()
        wait_until(lambda: not images._held_pictures._by_digest, 5)


def test_base64_is_no_part_of_the_character_limit(seeing):
    file = new_file() + bytes(7 << 20)
    seeing.post(CHAT, messages=asking(CHAT, file, "é"))
    assert files_seen(seeing) == [file]


@pytest.mark.parametrize("history", [False, True])
def test_compression_keeps_every_picture_in_its_place(smolvlm, tmp_path, monkeypatch, history):
    scorer = tiny.write_gguf(tmp_path / "scorer.gguf", tiny.BASE | {"max_position_embeddings": 512})
    files = [new_file() for _ in range(5)]
    pieces = [files[0], document(1200), files[1], files[2], document(1200, 1), files[3]]
    messages = asking(CHAT, *pieces, QUESTION, files[4])
    if history:
        messages += [{"role": "assistant", "content": "Hm"}, *user("Well?")] * 2
    settings = {"prefill_history": True, "prefill_history_threshold": 500} if history else {}
    with compressing_server(smolvlm, scorer, **settings) as server:
        record_requests(server, monkeypatch)
        scored = []
        score = server.chat_engine.model.scorer.score

        def watched(chunks, query, *rest):
            scored.append(bytes(token for chunk in [*chunks, query] for token in chunk))
            return score(chunks, query, *rest)

        monkeypatch.setattr(server.chat_engine.model.scorer, "score", watched)
        server.model.says("It is XYZZY, I believe.")
        response = server.post(CHAT, messages=messages)
    texts = outline(server)[::2]
    assert files_seen(server) == files and kept_tokens(response) < 1200
    assert GAP in texts[1] and texts[2] == "" and GAP in texts[3] and texts[4] == QUESTION
    assert FACT in texts[1] + texts[3]
    assert len(scored[0]) < len(pieces[1] + pieces[4] + QUESTION) + 10


def test_each_picture_is_decoded_and_encoded_once_and_has_caches_of_its_own(smolvlm, monkeypatch):
    settings = load_settings(model=str(smolvlm), quant="none", threads=1)
    seeds = [next(SEEDS) for _ in range(3)]
    first, twin, later = (vision.image_file(seed=seed) for seed in seeds)
    decoded = count_decodes(monkeypatch)

    def ask(server, messages):
        response = server.post(CHAT, messages=messages, max_tokens=3, temperature=0, logprobs=True)
        usage = response["usage"]
        return (
            response["choices"][0],
            usage["prompt_tokens"],
            usage["prompt_tokens_details"]["cached_tokens"],
        )

    with in_thread(load_model(settings), settings) as server:
        seen = watch_tower(server.chat_engine.model)
        opening = "A question that fills a page. " * 3
        reply, length, _ = ask(server, asking(CHAT, opening, first, opening))
        other, _, cached = ask(server, asking(CHAT, opening, twin, opening))
        assert other["logprobs"] != reply["logprobs"] and cached < len(opening) + 10
        history = [*asking(CHAT, opening, first, opening), reply["message"], *asking(CHAT, later)]
        assert ask(server, history)[2] >= length
        assert ask(server, asking(CHAT, opening, first, opening))[0] == reply
    assert len(decoded) == 3
    assert [image.tobytes() for image in seen] == [
        vision.image(seed=seed).tobytes() for seed in seeds
    ]
