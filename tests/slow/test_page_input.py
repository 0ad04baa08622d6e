"""What reaches the page from the clipboard and the keyboard."""

import base64

import pytest

from support import several, vision
from support.browsers import CONTROL, ESCAPE
from support.serving import wait_until

pytestmark = pytest.mark.slow

COPY = """const [picture, texts] = arguments;
    const bytes = Uint8Array.from(atob(picture), (character) => character.charCodeAt(0));
    const items = {"image/png": new Blob([bytes], {type: "image/png"}), ...texts};
    window.isCopied = false;
    const copy = () => navigator.clipboard.write([new ClipboardItem(items)]);
    state.onclick = () => copy().then(() => (window.isCopied = true))"""


@pytest.fixture
def server(tmp_path):
    models = several.write_models(tmp_path / "models", ["alpha", "seer"])
    with several.serving(models, "seer", default_max_tokens=4) as running:
        yield running


@pytest.fixture
def page(blank_page, server):
    """Only a secure context may put a picture on the clipboard, so there is no proxy."""
    blank_page.open(server.url)
    return blank_page


def paste_picture(page, texts=None, into="#text"):
    if page.driver.name == "firefox":
        pytest.skip("a headless Firefox's clipboard holds no pictures")
    page.run(COPY, base64.b64encode(vision.image_file()).decode(), texts or {})
    page.click("#state")
    wait_until(lambda: page.run("return window.isCopied"))
    page.type(f"{CONTROL}v", into)


def test_a_paste_keeps_both_its_picture_and_its_text(page):
    paste_picture(page, {"text/html": '<img src="a.png">'})
    page.expect("#attachments img", [""])
    paste_picture(page, {"text/plain": "A caption"})
    page.expect("#attachments img", ["", ""])
    page.expect("#text", ["A caption"])

    page.click("#new-chat")
    page.choose("#model", "alpha")
    paste_picture(page, {"text/plain": "Words"})
    page.expect("#notices", "alpha cannot see images")
    page.expect("#text", ["Words"])


def test_an_office_programs_picture_of_its_text_is_left_out(page):
    paste_picture(page, {"text/plain": "Cells", "text/html": "<b>Cells</b>"})
    page.expect("#text", ["Cells"])
    page.ask("")
    assert not page.visible("img")


def test_a_picture_that_is_pasted_into_an_edit_goes_with_it(page):
    page.ask("one")
    page.click(".edit")
    paste_picture(page, into=".editor textarea")
    page.find(".question img")
    page.click(".resend")
    page.expect(".editor", [])
    assert page.visible(".question img") and not page.visible("#attachments img")


def test_escape_closes_an_edit_unless_that_would_lose_something(page):
    page.ask("one")
    page.click(".edit")
    page.press(ESCAPE)
    page.expect(".bubble", ["one"])
    page.click(".edit")
    page.press(" more", ESCAPE)
    assert page.texts(".editor textarea") == ["one more"]


def test_the_enter_that_ends_a_composition_sends_nothing(page):
    if page.driver.name != "chrome":
        pytest.skip("only Chromium lets a driver act as an input method")
    command = page.driver.execute_cdp_cmd
    page.click("#text")
    for text in ("に", "にほん"):
        command("Input.imeSetComposition", {"text": text, "selectionStart": 1, "selectionEnd": 1})
        page.wait_for_stored(text)
    command("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    command("Input.insertText", {"text": "日本"})
    assert page.texts("#text") == ["日本"] and not page.visible(".bubble")
    page.press("\n")
    page.expect(".bubble", ["日本"])
