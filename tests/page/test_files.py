"""The page's files, and the policy that they are sent with."""

import re
import shutil

import pytest

from lucebox.errors import RequestError
from lucebox.server.page.files import FOLDER, PageFiles
from support.serving import scripted

ASSET = re.compile(r'"(page/assets/(\w+)/[\w.]+)"')
MARKUP_SINKS = re.compile(r"innerHTML|outerHTML|insertAdjacentHTML|document\.write|\beval\(")


def test_the_page_and_all_that_it_imports_need_no_key(tiny_model):
    with scripted(tiny_model, api_key="k") as server:
        page = server.http.get("/")
        waiting = [path for path, _ in ASSET.findall(page.text)]
        fetched = set()
        while waiting:
            folder, _, name = waiting.pop().rpartition("/")
            if name not in fetched:
                fetched.add(name)
                asset = server.http.get(f"/{folder}/{name}")
                assert asset.status_code == 200 and "immutable" in asset.headers["cache-control"]
                imports = re.findall(r'from "\./(.+)"', asset.text)
                waiting += [f"{folder}/{module}" for module in imports]
        assert fetched == {path.name for path in (FOLDER / "assets").iterdir()}
        assert page.headers["cache-control"] == "no-cache"
        assert server.http.post("/page/markdown", json={"text": "a"}).status_code == 401
        for name in ("absent.js", "..%2Ffiles.py", "%2E%2E"):
            assert server.http.get(f"/{folder}/{name}").status_code == 404


def test_the_policy_allows_nothing_inline_and_nothing_from_outside(server):
    policy = server.http.get("/").headers["content-security-policy"]
    sources = {name: rest for name, *rest in map(str.split, policy.split(";"))}
    assert sources["script-src"] == sources["style-src"] == sources["connect-src"] == ["'self'"]
    assert sources["default-src"] == sources["frame-ancestors"] == ["'none'"]
    assert sources["img-src"] == ["'self'", "data:"]


def test_no_script_parses_markup_and_every_file_is_readable():
    for path in [FOLDER / "page.html", *(FOLDER / "assets").iterdir()]:
        text = path.read_text()
        assert not MARKUP_SINKS.search(text), path
        assert max(map(len, text.splitlines())) <= 100, path


def test_an_upgrade_never_mixes_two_releases(tmp_path):
    folder = shutil.copytree(FOLDER, tmp_path / "page")
    old = PageFiles(folder)
    (folder / "assets/dom.js").write_text("// newer")
    new = PageFiles(folder)
    old_version, new_version = (ASSET.search(f.document().body.decode())[2] for f in (old, new))
    assert old.asset(old_version, "dom.js").body == (FOLDER / "assets/dom.js").read_bytes()
    assert new.asset(new_version, "dom.js").body == b"// newer"
    with pytest.raises(RequestError, match="reload the page"):
        new.asset(old_version, "main.js")
