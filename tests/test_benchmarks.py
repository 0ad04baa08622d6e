"""Tests the comparison's arguments and published data. The slow suite runs every script."""

import json
import sys

import baselines
import pytest
import versus
from chart import chart

from support.host import ROOT


def test_the_published_chart_is_that_of_the_published_figures():
    results = json.loads((ROOT / "docs/speed.json").read_text())
    assert chart(results) == (ROOT / "docs/speed.svg").read_text()


@pytest.mark.parametrize("file", [path.name for path in ROOT.glob("docs/speed*.json")])
def test_the_published_figures_follow_from_their_medians(file):
    rows = json.loads((ROOT / "docs" / file).read_text())["rows"]
    assert rows
    for name, row in rows.items():
        assert versus.BENCHMARKS[name].evaluate(row["medians"]) == row["figures"]


@pytest.mark.parametrize(
    ("args", "message"),
    [
        (["--turns=0"], "must be at least 1"),
        (["--roofline=absent"], "there is no file absent"),
        (["--llama-bench=./absent"], "there is no program ./absent"),
        (["--llama-bench=true", "--peer-python=false"], "takes the place of"),
        (["--peer-python=false"], "llama-cpp-python is missing"),
    ],
)
def test_bad_arguments_are_refused_before_any_measuring(tmp_path, capsys, args, message):
    model = tmp_path / "model.gguf"
    model.touch()
    with pytest.raises(SystemExit):
        versus.main([str(model), f"--out={tmp_path / 'speed.json'}", *args])
    assert message in capsys.readouterr().err


def test_a_peer_script_of_the_users_own_gets_the_depth_and_the_threads(tmp_path):
    script = tmp_path / "peer.py"
    script.write_text(
        "import sys\n"
        "assert sys.argv[1:] == ['m.gguf', '--depth=64', '--threads=3', '--runs=1']\n"
        'print(\'{"prefill": 40, "decode": 10}\')\n'
    )
    rates = baselines.script_rates(sys.executable, script, "m.gguf", depth=64, threads=3)
    assert rates == {"peer prefill": 40, "peer decode": 10}
