"""The scan of a body's bytes counts what parsing would find, wherever its chunks are cut."""

import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from lucebox.errors import RequestError
from lucebox.server.http import json_body
from lucebox.server.http.json_body import parse_json

STRINGS = st.text('"\\[]{},: ud8é🌊\n', max_size=8)
DOCUMENTS = st.recursive(
    st.none() | st.integers(-9, 9) | STRINGS,
    lambda inner: st.lists(inner, max_size=4) | st.dictionaries(STRINGS, inner, max_size=4),
    max_leaves=20,
)


def true_counts(value):
    if not isinstance(value, dict | list):
        return {"MAX_VALUES": 0, "MAX_CONTAINERS_AND_KEYS": 0, "MAX_DEPTH": 0}
    keys = len(value) if isinstance(value, dict) else 0
    members = [true_counts(each) for each in (value.values() if keys else value)]
    return {
        "MAX_VALUES": len(value) + sum(each["MAX_VALUES"] for each in members),
        "MAX_CONTAINERS_AND_KEYS": 1 + keys + sum(m["MAX_CONTAINERS_AND_KEYS"] for m in members),
        "MAX_DEPTH": 1 + max((each["MAX_DEPTH"] for each in members), default=0),
    }


@given(DOCUMENTS, st.integers(1, 40), st.booleans(), st.sampled_from([None, 1]))
def test_each_limit_admits_a_body_at_it_and_refuses_one_past_it(value, chunk, as_ascii, indent):
    document = [value]
    data = json.dumps(document, ensure_ascii=as_ascii, indent=indent).encode()
    for name, count in true_counts(document).items():
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(json_body, "CHUNK_BYTES", chunk)
            patch.setattr(json_body, name, count)
            assert parse_json(bytearray(data)) == document
            patch.setattr(json_body, name, count - 1)
            with pytest.raises(RequestError, match=f"more than {count - 1} "):
                parse_json(bytearray(data))


@given(st.lists(st.sampled_from(["\ud83c", "\udf0a", "🌊", "\\", "ud83c", "한", "a" * 300])))
def test_only_lone_surrogates_are_replaced(pieces):
    text = "".join(pieces) * 30
    wanted = text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    assert parse_json(bytearray(json.dumps([text]).encode())) == [wanted]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32"])
def test_a_body_that_was_saved_in_another_encoding_is_read(encoding):
    document = {"text": '嬢∀"🌊'}
    data = json.dumps(document, ensure_ascii=False).encode(encoding)
    assert parse_json(bytearray(data)) == document


@pytest.mark.parametrize("as_ascii", [False, True])
@pytest.mark.parametrize("strings", [1, 100])
def test_text_is_measured_in_characters_and_base64_is_not(monkeypatch, as_ascii, strings):
    monkeypatch.setattr(json_body, "MAX_CHARACTERS", 1000)
    monkeypatch.setattr(json_body, "CHUNK_BYTES", 500)

    def parse(characters):
        document = ["A" * 9000, *["猫" + "x" * (characters // strings - 1)] * strings]
        return parse_json(bytearray(json.dumps(document, ensure_ascii=as_ascii).encode()))

    assert parse(2000)
    with pytest.raises(RequestError, match="characters"):
        parse(2100)


@pytest.mark.parametrize("chunk", [1, 7, 500])
def test_base64_with_escaped_signs_is_no_text(monkeypatch, chunk):
    monkeypatch.setattr(json_body, "MAX_CHARACTERS", 10)
    monkeypatch.setattr(json_body, "CHUNK_BYTES", chunk)
    data = b'["%b"]' % (rb"AA\u002B\u003d\/" * 100)
    assert parse_json(bytearray(data)) == ["AA+=/" * 100]
