"""Runs `profile` to its end, with real daemons, timings and gates."""

import json
import tomllib

import pytest

from lucebox.host.gates import GATES_BY_LEVEL
from lucebox.host.knobs import SweepContext, knobs_for
from lucebox.host.profile import ProfileReport
from lucebox.settings import load_settings

pytestmark = pytest.mark.slow


def test_profile_replaces_a_slow_setting(host, tiny_model, monkeypatch):
    """With one token in each prefill step, any chunk that is tried wins by a wide margin."""
    host.write_config(
        f'# mine\nmodel = "{tiny_model}"\nport = 0\n[engine]\nmax_ctx = 4096\nchunk = 1\n'
    )
    # A variable keeps a setting out of the sweep, and these two would differ only by noise.
    monkeypatch.setenv("LUCEBOX_THREADS", "1")
    monkeypatch.setenv("LUCEBOX_DDTREE_BUDGET", "8")
    result = host.run("profile")

    path = host.models / ".lucebox/bench-report.json"
    stored = json.loads(path.read_text())
    assert list(stored) == ["format", "level", "props", "cells", "verdicts", "winner"]
    report = ProfileReport.model_validate(stored)
    tried = [trial.changes.get("chunk") for trial in report.cells]
    assert tried[:6] == [None, 128, 256, 512, 1024, None], result.stderr
    assert not any(trial.error for trial in report.cells)
    assert [verdict.gate for verdict in report.verdicts] == list(GATES_BY_LEVEL[1])
    assert not any(verdict.outcome.error for verdict in report.verdicts)

    chunk = report.winner.changes["chunk"]
    assert f"Saved  chunk  {chunk}" in result.stdout
    assert load_settings().chunk == chunk
    text = host.config.read_text()
    assert text.startswith("# mine\n") and "# why: measured by `lucebox profile`" in text
    saved = tomllib.loads(text)
    assert saved["autotune"]["source"] == "benchmark"
    assert saved["benchmark"]["timed_on"] == "prefill"
    assert saved["benchmark"]["report_path"] == str(path)

    # The knobs of the higher levels must find their keys in the real /props too.
    context = SweepContext(report.props, cores=4, level=3, has_scorer=True)
    knobs = knobs_for(context)
    current = {knob.setting: knob.value_in(report.props) for knob in knobs}
    candidates = {knob.setting: knob.candidates(context) for knob in knobs}
    assert (current["chunk"], current["max_ctx"], current["cache_type_k"]) == (1, 4096, "f16")
    assert candidates["prefill_compression"] == ["auto", "always"]
