"""The page's choice among several models, and its images."""

import base64
import io
import json
import shutil

import pytest
from PIL import Image

from lucebox import machine
from support import several, vision
from support.page_proxy import CHAT
from support.serving import wait_until

pytestmark = pytest.mark.slow

# A driver cannot drag from the desktop, nor put a picture on Firefox's clipboard.
HAND_OVER = """const [type, name, data] = arguments;
    const transfer = new DataTransfer();
    const bytes = Uint8Array.from(atob(data), (character) => character.charCodeAt(0));
    transfer.items.add(new File([bytes], name, {type: "image/png"}));
    const event = new Event(type, {bubbles: true, cancelable: true});
    text.dispatchEvent(Object.assign(event, {clipboardData: transfer, dataTransfer: transfer}))"""


@pytest.fixture
def folder(tmp_path):
    return several.write_models(tmp_path / "models", ["alpha", "beta", "seer", "embedder"])


@pytest.fixture
def server(folder):
    with several.serving(folder, default_max_tokens=4) as running:
        yield running


def hand_over(page, event, name, data):
    page.run(HAND_OVER, event, name, base64.b64encode(data).decode())


def options(page):
    return page.run("return [...model.options].map(({text}) => text)")


def sent_images(proxy):
    urls = [part["image_url"]["url"] for part in proxy.bodies()[-1]["messages"][0]["content"][:-1]]
    return [base64.b64decode(url.partition(",")[2]) for url in urls]


def test_the_picker_lists_chat_models_and_only_a_message_loads_one(page, proxy, server):
    assert options(page) == ["alpha · loaded", "beta · not loaded", "seer · not loaded"]
    page.choose("#model", "beta")
    page.reload()
    page.expect("#facts", "beta")
    polls = len(proxy.bodies("/metrics"))
    wait_until(lambda: len(proxy.bodies("/metrics")) > polls)
    assert several.loaded(server) == {"alpha"}
    page.ask("one")
    page.expect(".usage", "beta · ")
    wait_until(lambda: "beta · loaded" in options(page))
    page.expect("#loaded", "beta")
    page.expect("#facts", "Engine")


def test_a_load_shows_its_progress(page, proxy, server):
    listing = server.get("/v1/models")
    progress = {"stage": "converting", "message": "Converting beta", "done": 1, "total": 4}
    listing["data"][1] |= {"status": "loading", "progress": progress}
    proxy.faults = {"/v1/models": (200, json.dumps(listing)), CHAT: "frozen"}
    page.choose("#model", "beta")
    page.send("one")
    page.expect("#loading", "Converting beta 25%")
    page.expect(".outcome", ["Loading beta…"])


def test_a_model_that_has_vanished_is_not_replaced_by_the_default(page, proxy, folder):
    page.choose("#model", "beta")
    page.expect("#facts", "beta")
    shutil.rmtree(folder / several.OWNER / "beta")
    page.expect("#model-note", "beta is no longer on this server")
    page.send("one")
    assert page.texts("#text") == ["one"] and "beta · gone" in options(page)
    page.choose("#model", "alpha")
    page.ask("")
    assert [body["model"] for body in proxy.bodies()] == ["alpha"]


def test_a_conversation_keeps_its_model_when_the_default_changes(page, proxy, folder):
    page.ask("one")
    with several.serving(folder, "beta", default_max_tokens=4) as proxy.upstream:
        page.wait_for_stored('"done"')
        page.reload()
        page.ask("two")
        page.click("#new-chat")
        page.ask("three")
    assert [body["model"] for body in proxy.bodies()] == ["alpha", "alpha", "beta"]


def test_a_model_that_is_chosen_in_mid_stream_answers_only_the_next_message(page, proxy):
    proxy.pause("")
    page.send("one")
    wait_until(proxy.bodies)
    page.choose("#model", "beta")
    proxy.resume()
    page.expect(".usage", "alpha")
    page.ask("two")
    assert [usage.split()[0] for usage in page.texts(".usage")] == ["alpha", "beta"]


def test_a_load_that_finds_no_room_is_explained_and_another_model_answers(page, monkeypatch):
    page.choose("#model", "beta")
    with monkeypatch.context() as patch:
        patch.setattr(machine, "available_memory", lambda: 1 << 20)
        page.ask("one")
    for words in ("beta cannot be loaded", "memory", "Choose another model"):
        page.expect(".outcome", words)
    page.choose("#model", "alpha")
    page.click(".retry")
    page.expect(".usage", "alpha")


def test_a_server_with_only_an_embedding_model_says_so(blank_page, proxy, folder):
    with several.serving(folder, "embedder", on_demand=False) as proxy.upstream:
        blank_page.open(proxy.url)
        blank_page.expect("#model-note", "POST /v1/embeddings")
        blank_page.expect("#facts", "embedder")
        assert not blank_page.visible("#effort")


def test_images_are_pasted_dropped_and_picked_and_survive_a_reload(page, proxy, tmp_path):
    files = [vision.image_file(seed=seed) for seed in range(4)]
    (tmp_path / "picked.png").write_bytes(files[2])
    page.choose("#model", "seer")
    hand_over(page, "paste", "pasted.png", files[0])
    page.find("img[alt='pasted.png']")
    hand_over(page, "drop", "dropped.png", files[1])
    page.find("img[alt='dropped.png']")
    page.driver.find_element("id", "files").send_keys(str(tmp_path / "picked.png"))
    page.find("img[alt='picked.png']")
    hand_over(page, "drop", "removed.png", files[3])
    page.wait_for_stored("removed.png")
    page.reload()
    page.click("[aria-label='Remove removed.png']")
    page.ask("What is this?")
    page.expect(".usage", "seer")
    assert sent_images(proxy) == files[:3] and len(page.visible(".question img")) == 3

    page.choose("#model", "alpha")
    page.expect("#model-note", "alpha cannot see images")
    page.ask("And now?")
    assert proxy.bodies()[-1]["messages"][0]["content"] == "What is this?"


def test_a_huge_photo_is_scaled_and_turned_upright(page, proxy):
    photo = io.BytesIO()
    exif = Image.Exif()
    exif[0x0112] = 6  # The camera was held upright.
    Image.new("RGB", (6000, 3000), "red").save(photo, "JPEG", exif=exif)
    page.choose("#model", "seer")
    hand_over(page, "drop", "photo.jpg", photo.getvalue())
    page.find("#attachments img")
    page.ask("What is this?")
    assert Image.open(io.BytesIO(sent_images(proxy)[0])).size == (1024, 2048)


def test_an_image_that_cannot_be_used_is_refused_in_words(page, proxy):
    hand_over(page, "paste", "a.png", vision.image_file())
    page.expect("#notices", "alpha cannot see images")
    page.choose("#model", "seer")
    hand_over(page, "drop", "notes.txt", b"no picture")
    page.expect("#notices", "Cannot read notes.txt")
    hand_over(page, "paste", "a.png", vision.image_file())
    page.find("#attachments img")
    page.choose("#model", "alpha")
    page.send("one")
    page.expect("#notices", "alpha cannot see images")
    assert page.texts("#text") == ["one"] and not proxy.bodies()
