"""keep_alive, as people and Ollama's clients write it."""

import pytest

from lucebox.errors import LuceboxError
from lucebox.settings import load_settings


@pytest.mark.parametrize(
    ("written", "seconds", "shown"),
    [
        ((300, "300", 300.0, "5m", "5M", " 5 min ", "5 minutes", "+5m", "5m0s"), 300, "5m"),
        (("1h30m", "1.5h", "1h 30m", "90m"), 5400, "1h30m"),
        (("1d", "24 hours"), 86400, "24h"),
        (("500ms", ".5s", 0.5, "500000µs"), 0.5, "0.5s"),
        (("70s",), 70, "1m10s"),
        ((0, "0", "0s", "-0", "-0m"), 0, "0s"),
        ((-1, "-1", "-1m", -0.5, "Forever", float("inf"), 10**400, "9999999h"), -1, "forever"),
    ],
)
def test_a_duration_is_read_and_shown(host, written, seconds, shown):
    for value in (*written, shown):
        settings = load_settings(keep_alive=value)
        assert (settings.keep_alive, settings.plain("keep_alive")) == (
            pytest.approx(seconds),
            shown,
        )


@pytest.mark.parametrize(
    "value",
    [True, False, float("nan"), "nan", "", "-", "m", "1h30", "5 weeks", "1,5h", "--5m", [5]],
)
def test_what_is_no_duration_is_refused(host, value):
    with pytest.raises(LuceboxError, match=r"--keep-alive: .*a time such as 5m"):
        load_settings(keep_alive=value)
