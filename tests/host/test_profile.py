import json
import signal
import socket
import subprocess
import tomllib
from collections import namedtuple
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil
import pytest

from lucebox import machine
from lucebox.bench.connection import ServerError
from lucebox.bench.measure import Measurement
from lucebox.bench.snapshot import SuiteResult
from lucebox.bench.suites import SuiteConfig
from lucebox.host import gates, profile
from lucebox.host.knobs import SweepContext, knobs_for
from lucebox.host.trial import fresh_daemon
from lucebox.host.workloads import MAX_SAMPLES, agent_turns
from lucebox.inventory.tables import with_own_table
from lucebox.loader.use_counts import USE_COUNTS_FOLDER
from lucebox.settings import load_settings
from support.serving import COMMAND, wait_until

CURRENT = {"threads": 4, "chunk": 512, "max_ctx": 131072, "ddtree_budget": 22}
CURRENT |= {"prefix_cache_budget": 1000, "cache_type_k": "f16", "cache_type_v": "f16"}
CURRENT |= {"prefill_compression": "off", "target_device": "cpu", "target_sharding": False}
CURRENT |= {"expert_cache": 0}
OFFLOADED = {"target_device": "cuda:0", "expert_cache": 6000, "chunk": 2048}
KV_CACHE = 1600
LARGEST_EXPERT_CACHE = 6500

Tuned = namedtuple("Tuned", "report saved")


@pytest.fixture
def tune(host, monkeypatch):
    """Profiles a machine whose speed and gate results are given as functions of its settings."""
    host.write_config("# mine\n")
    monkeypatch.setattr(machine, "usable_cores", lambda: 4)

    @contextmanager
    def start_daemon(_settings, changes, _timeout):
        values = CURRENT | changes
        size = values["expert_cache"] = min(values["expert_cache"], LARGEST_EXPERT_CACHE)
        if values["chunk"] == 4096:  # Its buffers take the room of some of the context.
            values["max_ctx"] -= 4096
        props = {"runtime": values, "default_generation_settings": {"n_ctx": values["max_ctx"]}}
        props["speculative"] = {"enabled": True, "ddtree_budget": values["ddtree_budget"]}
        props["prefix_cache"] = {"capacity": 9, "budget_bytes": values["prefix_cache_budget"]}
        props["expert_cache"] = {"enabled": size > 0, "bytes": size}
        props["placement"] = {"devices": [{"kv_cache_bytes": KV_CACHE}]}
        props["pflash"] = {"mode": values["prefill_compression"]}
        values |= {"kv_cache_k": values["cache_type_k"], "kv_cache_v": values["cache_type_v"]}
        yield SimpleNamespace(props=props, **values)

    def run(speed, fails=lambda suite, daemon: False, level=1, seconds=60, **options):
        def time_workload(workload, daemon, _baseline):
            samples = [speed(daemon) + noise for noise in (-0.2, 0, 0.2, 0.1, -0.1)]
            return Measurement(metric=workload.__name__, case="", unit="tokens/s", samples=samples)

        def run_suite(name, setup):
            return SuiteResult(error="wrong" if fails(name, setup.client) else None)

        monkeypatch.setattr(profile, "time_workload", time_workload)
        monkeypatch.setattr(gates, "run_suite", run_suite)
        settings = with_own_table(load_settings())
        profiler = profile.Profiler(settings, level, seconds, start_daemon, **options)
        report = profiler.run()
        profiler.save()
        assert host.config.read_text().startswith("# mine\n")
        return Tuned(report, tomllib.loads(host.config.read_text()))

    return run


def faster(daemon):
    return 20 + {3: 5}.get(daemon.threads, 0) + {256: 2}.get(daemon.chunk, 0)


def test_improvements_add_up_and_are_saved(tune, host):
    _, saved = tune(faster)
    assert saved["engine"] == {"threads": 3, "chunk": 256}
    assert (saved["autotune"]["source"], saved["benchmark"]["mean_tps"]) == ("benchmark", 27)
    report = json.loads((host.models / ".lucebox/bench-report.json").read_text())
    assert {verdict["status"] for verdict in report["verdicts"]} == {"passed"}


def test_a_value_is_saved_where_it_counts(tune, host):
    host.write_config("# mine\nmodel = 'acme/a'\n[models.a]\nthreads = 4\n[models.b]\nchunk = 1\n")
    _, saved = tune(faster)
    assert saved["models"] == {"a": {"threads": 3}, "b": {"chunk": 1}}
    assert saved["engine"] == {"chunk": 256} and load_settings().is_fitted("chunk")


def test_an_improvement_within_the_noise_is_not_saved(tune):
    report, saved = tune(lambda daemon: 20.3 if daemon.threads == 3 else 20)
    assert not saved and not report.was_blocked


def test_an_improvement_that_was_only_drift_is_not_saved(tune):
    calls = iter(range(999))
    assert not tune(lambda _: 20 if next(calls) < 5 else 25).saved


def test_a_trial_that_fails_is_disqualified(tune):
    def speed(daemon):
        if daemon.threads == 3:
            raise ServerError("crashed")
        return faster(daemon)

    report, saved = tune(speed)
    assert saved["engine"] == {"chunk": 256} and report.cells[1].error == "crashed"


def test_a_failed_gate_falls_back_to_the_next_best(tune):
    _, saved = tune(faster, lambda suite, daemon: suite == "tools" and daemon.chunk == 256)
    assert saved["engine"] == {"threads": 3}


def test_if_none_passes_nothing_is_saved(tune):
    report, saved = tune(faster, lambda suite, daemon: suite == "quiz" and daemon.threads == 3)
    assert not saved and report.was_blocked


def test_a_gate_that_the_present_settings_fail_too_does_not_block(tune):
    report, saved = tune(faster, lambda suite, _: suite == "session")
    assert saved["engine"] == {"threads": 3, "chunk": 256}
    assert [v.gate for v in report.verdicts if v.status == "model limit"] == ["agentic-session"]


@pytest.mark.parametrize(("level", "expected"), [(1, None), (2, {"max_ctx": 65536})])
def test_the_largest_context_near_the_best_rate_wins(tune, level, expected):
    rates = {32768: 25, 65536: 23}
    assert (
        tune(lambda daemon: rates.get(daemon.max_ctx, 18), level=level).saved.get("engine")
        == expected
    )


def test_drafts_and_caches_are_tuned_too(tune):
    def speed(daemon):
        better = {"ddtree_budget": 8, "prefix_cache_budget": 4000, "cache_type_v": "q8_0"}
        changed = [name for name, value in better.items() if getattr(daemon, name) == value]
        return 20 + 2 * len(changed)

    saved = tune(speed, level=2).saved
    assert saved["speculation"] == {"ddtree_budget": 8}
    assert saved["cache"] == {"prefix_cache_budget": 4000, "cache_type_v": "q8_0"}


def swept(report):
    return {name for trial in report.cells for name in trial.changes}


def test_an_offloaded_model_is_timed_on_whole_turns_and_keeps_its_context(tune, monkeypatch):
    for name, value in OFFLOADED.items():
        monkeypatch.setitem(CURRENT, name, value)
    report, saved = tune(lambda daemon: daemon.expert_cache / 100 + daemon.chunk / 100)
    assert saved["engine"] == {"expert_cache": LARGEST_EXPERT_CACHE}
    assert load_settings().is_fitted("expert_cache")
    assert saved["benchmark"]["timed_on"] == "agent_turns" and "threads" not in swept(report)
    errors = {trial.changes["chunk"]: trial.error for trial in report.cells if trial.error}
    assert errors == {4096: "it changes max_ctx from 131072 to 126976"}


def test_a_trial_shares_the_slow_caches_but_not_the_use_counts(host, tiny_model):
    host.write_config(f'model = "{tiny_model}"')
    settings = load_settings()
    counts = settings.cache_dir / USE_COUNTS_FOLDER / "counts.json"
    counts.parent.mkdir(parents=True)
    counts.write_text("the user's")
    with fresh_daemon(settings, {"max_ctx": 2048}, 60) as client:
        (daemon,) = (each for each in psutil.Process().children() if "--port=0" in each.cmdline())
        flags = dict(word.split("=") for word in daemon.cmdline() if "=" in word)
        copy = Path(flags["--cache-dir"], USE_COUNTS_FOLDER, counts.name)
        assert copy.read_text() == "the user's" and not copy.samefile(counts)
        assert Path(flags["--cache-dir"], "quantized").samefile(settings.cache_dir / "quantized")

        context = SweepContext(client.props, cores=2, level=2)
        assert all(knob.value_in(client.props) is not None for knob in knobs_for(context))
        assert agent_turns(SuiteConfig(client), MAX_SAMPLES - 1) > 0


def test_a_latent_cache_has_no_values_to_tune(tune):
    names = swept(tune(lambda _: 20, level=2, has_latent_cache=True).report)
    assert "cache_type_k" in names and "cache_type_v" not in names


def test_an_f32_cache_is_left_alone(tune, monkeypatch):
    monkeypatch.setitem(CURRENT, "cache_type_k", "f32")
    names = swept(tune(lambda _: 20, level=2).report)
    assert "max_ctx" in names and not names & {"cache_type_k", "cache_type_v"}


@pytest.mark.parametrize(
    ("has_scorer", "level", "faster_modes", "finds_needles", "expected"),
    [
        (True, 2, ("auto", "always"), True, "auto"),
        (True, 2, ("always",), True, "always"),
        (True, 2, ("always",), False, None),  # The current settings miss the needles too.
        (True, 1, ("always",), True, None),
        (False, 2, ("always",), True, None),
    ],
)
def test_compression_is_saved_only_behind_the_long_context_gate(
    tune, monkeypatch, tiny_model, has_scorer, level, faster_modes, finds_needles, expected
):
    if has_scorer:
        monkeypatch.setenv("LUCEBOX_PREFILL_DRAFTER", str(tiny_model))
    _, saved = tune(
        lambda daemon: 120 if daemon.prefill_compression in faster_modes else 20,
        lambda suite, _: suite == "needles" and not finds_needles,
        level,
    )
    assert saved.get("compression", {}).get("prefill_compression") == expected


def test_the_time_budget_and_the_environment_limit_the_sweep(tune, monkeypatch):
    assert not tune(faster, seconds=0).report.cells
    monkeypatch.setenv("LUCEBOX_THREADS", "4")
    assert tune(faster).saved["engine"] == {"chunk": 256}


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGKILL])
def test_an_interruption_leaves_the_config_and_no_process(host, tiny_model, signal_number):
    text = f'model = "{tiny_model}"\nport = 0\n'
    host.write_config(text)
    # A shell's background job would pass on that it ignores SIGINT.
    restore_sigint = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(
        [*COMMAND, "profile"], stderr=subprocess.PIPE, text=True, preexec_fn=restore_sigint
    ) as process:
        assert "present settings" in process.stderr.readline()
        (child,) = wait_until(psutil.Process(process.pid).children)
        process.send_signal(signal_number)
        assert process.wait() and "Traceback" not in process.stderr.read()
    wait_until(lambda: not child.is_running() or child.status() == psutil.STATUS_ZOMBIE)
    assert host.config.read_text() == text


def test_a_running_server_is_not_timed_against(host):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        host.write_config(f"port = {taken.getsockname()[1]}")
        assert "would spoil the timing" in host.refusal("profile")
