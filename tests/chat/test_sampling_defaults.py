"""What a request leaves out comes from the card, then the checkpoint, then the fallback."""

import json

import pytest

from lucebox.chat.cards import find_card
from lucebox.chat.sampling_defaults import resolve_sampling
from lucebox.engine import Sampling
from lucebox.models import open_checkpoint
from lucebox.server.introspection.banner import banner
from support import tiny
from support.serving import scripted


def folder_with(tmp_path, name="m", **generation_config):
    folder = tiny.write_safetensors(tmp_path / name)
    (folder / "generation_config.json").write_text(json.dumps(generation_config))
    return folder


def defaults_of(path, sidecar=None, weight_types=()):
    return resolve_sampling(sidecar, open_checkpoint(path), weight_types)


@pytest.mark.parametrize(
    ("config", "expected"),
    [
        ({"eos_token_id": 2, "top_p": None}, {}),
        ({"do_sample": True}, {"temperature": 1}),
        ({"temperature": 0.15}, {"temperature": 0.15}),
        ({"top_k": 20.0, "top_p": "0.8"}, {"temperature": 1, "top_k": 20, "top_p": 0.8}),
        ({"temperature": 0.7, "top_k": -1}, {"temperature": 0.7}),
        ({"repetition_penalty": 1.1}, {"repetition_penalty": 1.1}),
        ({"do_sample": False, "temperature": 0.6, "top_k": 5}, {"top_k": 5}),
    ],
)
def test_generation_config_gives_the_defaults(tmp_path, capfd, config, expected):
    assert defaults_of(folder_with(tmp_path, **config)).sampling == Sampling(**expected)
    assert not capfd.readouterr().err


def test_ggufs_keys_give_them_without_the_noise_of_float32(tmp_path):
    def edit(writer):
        writer.add_sampling_temp(0.7)
        writer.add_sampling_top_p(0.95)
        writer.add_sampling_top_k(64)
        writer.add_sampling_min_p(0.01)
        writer.add_sampling_penalty_repeat(1.05)

    sampling, sources = defaults_of(tiny.write_gguf(tmp_path / "m.gguf", edit=edit))
    assert sampling == Sampling(0.7, top_k=64, top_p=0.95, min_p=0.01, repetition_penalty=1.05)
    assert sources == dict.fromkeys(sources, "checkpoint") | {"presence_penalty": "fallback"}


@pytest.mark.parametrize(
    "bad",
    [{"top_p": 7}, {"top_k": 1.5}, {"min_p": [0]}, {"repetition_penalty": 0}, {"do_sample": "no"}],
)
def test_a_bad_value_draws_a_warning_and_the_rest_apply(tmp_path, capfd, bad):
    assert defaults_of(folder_with(tmp_path, temperature=0.5, **bad)).sampling == Sampling(0.5)
    assert f"generation_config.json's {next(iter(bad))} is ignored" in capfd.readouterr().err


def test_nvfp4_gets_a_penalty_unless_it_has_a_higher_one_or_the_users(tmp_path):
    def penalty(path, sidecar=None):
        sampling, sources = defaults_of(path, sidecar, ["nvfp4"])
        return sampling.repetition_penalty, sources["repetition_penalty"]

    path = folder_with(tmp_path, repetition_penalty=1.1)
    assert penalty(path) == (1.1, "checkpoint")
    assert penalty(path, find_card("Qwen3.6-27B", None)) == (1.05, "nvfp4")
    (tmp_path / "mine.json").write_text('{"sampling": {"repetition_penalty": 1}}')
    assert penalty(path, find_card("Mine", tmp_path)) == (1, "card")


def test_the_request_beats_the_card_which_beats_the_checkpoint(tmp_path):
    path = folder_with(tmp_path, "SmolLM2", temperature=0.9, top_k=7, min_p=0.1)
    with scripted(path) as server:
        server.chat(min_p=0.3)
        sampling = server.model.last.sampling
        assert (sampling.temperature, sampling.top_k, sampling.min_p) == (0.2, 7, 0.3)
        props = server.get("/props")
        line = "temperature 0.2 (card), top_p 0.9 (card), top_k 7 (model's files), min_p 0.1"
        assert line in banner(server.chat_engine, server.url)
    assert props["default_generation_settings"]["top_k"] == 7
    assert props["sampling"]["sources"] == {
        **dict.fromkeys(("temperature", "top_p"), "card"),
        **dict.fromkeys(("top_k", "min_p"), "checkpoint"),
        **dict.fromkeys(("presence_penalty", "repetition_penalty"), "fallback"),
    }
