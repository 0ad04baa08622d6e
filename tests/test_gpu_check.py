"""Tests the GPU check's runner on made-up stages. The slow suite runs the real ones."""

import json
import re
import sys
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from gpu_check import __main__ as runner
from gpu_check import kit, stages
from gpu_check.running import SkippedError
from gpu_check.stages import Stage
from support.host import ROOT
from support.serving import wait_until


@pytest.fixture
def check(tmp_path, monkeypatch):
    """Gives a function that runs a table of stages, and returns the exit status and the report."""
    monkeypatch.setattr(runner, "WORK", tmp_path)
    monkeypatch.setattr(runner, "ROOT", tmp_path)

    def run(table, *argv):
        monkeypatch.setattr(runner, "STAGES", table)
        status = runner.main(list(argv))
        return status, json.loads((tmp_path / "report.json").read_text())

    return run


def shell(script, **options):
    return Stage(lambda _, run: run.command("bash", "-c", script), 1, **options)


def missing_tool(*_):
    raise SkippedError("no such tool")


def statuses(report):
    return {stage["name"]: stage["status"] for stage in report["stages"]}


def test_the_check_goes_on_after_each_kind_of_failure(check, tmp_path, capsys):
    table = {
        "fails": shell(f"echo trouble in {ROOT}/x.cu and {Path.home()}/y; exit 3"),
        "needs": shell("true", needs="fails"),
        "hangs": shell(f"sleep 600 & echo $! >{tmp_path}/child; wait"),
        "crashes": shell("kill -SEGV $$"),
        "faulty": Stage(lambda *_: 1 / 0, 1),
        "passes": shell("echo fine"),
    }
    status, report = check(table, "--limit=2")
    expected = ["failed", "blocked", "timed out", "failed", "failed", "passed"]
    assert (status, report["ok"], list(statuses(report).values())) == (1, False, expected)
    assert report["stages"][0]["summary"] == "trouble in ./x.cu and ~/y"
    assert "signal 11" in report["stages"][3]["summary"]
    assert str(ROOT) not in json.dumps(report)
    assert (tmp_path / "passes.log").read_text().endswith("fine\n")
    assert "hangs      timed out" in capsys.readouterr().out

    child = int((tmp_path / "child").read_text())
    with suppress(psutil.NoSuchProcess):  # The child may be reaped at any moment.
        wait_until(lambda: psutil.Process(child).status() == "zombie")


def test_named_stages_bring_what_they_need_and_a_skip_is_no_failure(check, capsys):
    table = {
        "first": shell("true"),
        "second": shell("true", needs="first"),
        "other": shell("false"),
        "third": Stage(missing_tool, 1, needs="second"),
    }
    status, report = check(table, "--stages=third")
    assert (status, report["ok"], report["format"]) == (0, True, 1)
    assert statuses(report) == {"first": "passed", "second": "passed", "third": "skipped"}
    with pytest.raises(SystemExit):
        check(table, "--stages=first,forth")
    assert "there is no stage forth: use first,second,other,third" in capsys.readouterr().err


def test_the_parts_of_a_stage_fail_independently(check):
    def work(_, run):
        for name in ("false", "true"):
            with run.part(name):
                run.command(name)
                run.results[name] = 1

    _, report = check({"parts": Stage(work, 1)})
    (stage,) = report["stages"]
    assert (stage["status"], stage["results"]) == ("failed", {"true": 1})


def test_an_interrupted_check_leaves_a_report(check):
    def interrupted(*_):
        raise KeyboardInterrupt

    status, report = check({"done": shell("true"), "cut": Stage(interrupted, 1)})
    assert (status, report["ok"], report["unfinished"]) == (1, False, ["cut"])
    assert statuses(report) == {"done": "passed"}


def test_a_kit_for_another_python_is_named_if_pip_finds_nothing(check, tmp_path, monkeypatch):
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    monkeypatch.setattr(stages, "WORK", tmp_path)
    monkeypatch.setattr(stages, "PYTHON", tmp_path / "venv/bin/python")
    monkeypatch.setattr(kit, "VERSION_FILE", tmp_path / "python-version")
    kit.VERSION_FILE.write_text("3.99")
    _, report = check({"setup": stages.STAGES["setup"]})
    (stage,) = report["stages"]
    assert f"is for Python 3.99, and this is 3.{sys.version_info.minor}" in stage["summary"]


@pytest.mark.parametrize("expression", stages.SANITIZED_TESTS)
def test_each_sanitized_selection_names_a_test(expression):
    """A renamed test would otherwise leave its kernel out of the sanitizer stage unnoticed."""
    source = "".join((ROOT / file).read_text() for file in stages.KERNEL_TESTS)
    name = expression.split()[0]
    assert any(name in test for test in re.findall(r"def (test_\w+)", source))


def test_no_stage_may_take_more_than_eight_minutes():
    assert max(stage.limit_minutes for stage in stages.STAGES.values()) <= 8
