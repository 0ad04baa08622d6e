"""Lists of devices, splits and sizes of the expert cache, as people write them."""

import pytest

from lucebox.errors import LuceboxError
from lucebox.settings import load_settings


@pytest.mark.parametrize(
    "value", ['"cuda:1,cpu"', '" CUDA:01 , Cpu,"', '"cuda:1 cpu"', '["CUDA:1", " cpu"]']
)
def test_a_list_of_devices_has_one_spelling(host, value):
    host.write_config(f"device = {value}")
    settings = load_settings()
    assert (settings.device, settings.devices) == ("cuda:1,cpu", ("cuda:1", "cpu"))


@pytest.mark.parametrize("value", ['"40,24"', '"40, 24"', "[40, 24]", '["40", "24"]'])
def test_so_has_a_split(host, value):
    host.write_config(f"split = {value}")
    assert load_settings().split == (40, 24)


@pytest.mark.parametrize(
    ("value", "wanted"),
    [('" Auto"', "auto"), ("0", 0), ('"4 gb"', 4e9), ('"4G"', 4e9), ('"1.5GiB"', 3 << 29)],
)
def test_the_expert_cache_is_a_size_or_auto(host, value, wanted):
    host.write_config(f"expert_cache = {value}")
    assert load_settings().expert_cache == wanted


def test_variables_and_the_target_device(host, monkeypatch):
    monkeypatch.setenv("LUCEBOX_TARGET_DEVICE", "cuda:0, cuda:1")
    monkeypatch.setenv("LUCEBOX_SPLIT", "1 2")
    settings = load_settings(device="cpu")
    assert (settings.devices, settings.split) == (("cuda:0", "cuda:1"), (1, 2))
    assert load_settings(target_device="auto:0").devices == ()


@pytest.mark.parametrize(
    ("name", "value", "problem"),
    [
        ("device", "cuda:0,cuda:00", "cuda:0 is listed twice"),
        ("device", "cpu,cpu", "cpu is listed twice"),
        *(("device", v, "or a list such as") for v in ("auto,cpu", "0,1", "cuda:0,1", ",", "cuda")),
        ("draft_device", "cuda:0,cuda:1", "should match"),
        ("split", "3,0", "greater than or equal to 1"),
        ("split", "0.5,0.5", "valid integer"),
        ("prefix_cache_budget", "1,5GB", "a size such as"),
        ("split", ",", "at least 1 item"),
        *(("expert_cache", v, "auto, or a size") for v in ("off", "-1", "40%", True)),
    ],
)
def test_a_bad_value_is_refused_by_name(host, name, value, problem):
    with pytest.raises(LuceboxError, match=f"^--{name.replace('_', '-')}: .*{problem}"):
        load_settings(**{name: value})


def test_the_files_split_is_for_its_own_devices_and_model(host):
    host.write_config('model = "a"\ndevice = "cuda:0,cpu"\nsplit = [3, 4]\nexpert_cache = 0')
    assert load_settings(device="CUDA:0, cpu").split == (3, 4)
    assert load_settings(device="cuda:0,cuda:1").split is None
    other = load_settings(model="b")
    assert (other.split, other.expert_cache) == (None, "auto")


def test_config_takes_and_prints_a_split(host):
    host.run("config", "set", "split", "40, 24")
    assert host.run("config", "get", "split").stdout == "40,24\n"
