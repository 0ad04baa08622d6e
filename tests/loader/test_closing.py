"""A model gives back all that it took, when it is closed and when its load fails."""

from contextlib import suppress

import pytest

from lucebox.engine import Cpu, Weights
from lucebox.errors import EngineError, OutOfMemoryError
from lucebox.loader import assembly, devices
from lucebox.progress import Cancelled
from lucebox.runtime import scorer
from support.stepping import load


@pytest.fixture
def opened(monkeypatch):
    """Lists the devices and weights that loads create, and so keeps them from being collected."""
    resources = []

    def recording(create):
        def record(*arguments):
            resources.append(create(*arguments))
            return resources[-1]

        return record

    monkeypatch.setattr(devices, "Cpu", recording(Cpu))
    monkeypatch.setattr(assembly, "Weights", recording(Weights))
    monkeypatch.setattr(scorer, "Weights", recording(Weights))
    return resources


def still_open(resources):
    found = []
    for resource in resources:
        with suppress(EngineError):
            resource.handle.require_open()
            found.append(resource)
    return found


def fail_to_create_programs(monkeypatch, error, when=lambda weights: True):
    create = assembly.Program

    def failing(graph, weights, *arguments):
        if when(weights):
            raise error
        return create(graph, weights, *arguments)

    monkeypatch.setattr(assembly, "Program", failing)


def with_scorer(path):
    return {"prefill_compression": "auto", "prefill_drafter": str(path)}


def test_close_frees_the_model_its_drafter_and_its_scorer(opened, tiny_model):
    model = load(tiny_model, draft=str(tiny_model), **with_scorer(tiny_model))
    assert len(still_open(opened)) == 4
    for _ in range(2):
        model.close()
        assert still_open(opened) == []
    for program in (model.program, model.scorer.program):
        with pytest.raises(EngineError, match="closed"):
            program.step([], [])


@pytest.mark.parametrize("error", [OutOfMemoryError, Cancelled])
def test_a_load_that_fails_leaves_nothing_open(opened, tiny_model, monkeypatch, error):
    fail_to_create_programs(monkeypatch, error)
    with pytest.raises(error):
        load(tiny_model, draft=str(tiny_model), **with_scorer(tiny_model))
    assert len(opened) == 4 and still_open(opened) == []


def test_the_try_with_a_dropped_drafter_is_closed(host, opened, tiny_model, monkeypatch):
    host.write_config(f'draft = "{tiny_model}"')
    fail_to_create_programs(monkeypatch, EngineError, when=lambda weights: len(weights) == 2)
    model = load(tiny_model)
    assert len(opened) == 5 and still_open(opened) == [model.device, *model.program.weights]
