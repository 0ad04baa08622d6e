"""[models.NAME] is read as people type it, and rewritten without harm."""

import subprocess
import tomllib

import pytest

from lucebox.errors import LuceboxError
from lucebox.settings import load_settings
from lucebox.settings.config_editor import ConfigEditor
from lucebox.settings.config_file import ConfigFile
from lucebox.settings.per_model import model_tables
from support.host import ROOT
from support.tiny import DATA

NAME = "Qwen3.5-9B"
PLAIN = """[engine]
max_ctx = 100

# for long files
[models."Qwen3.5-9B"]
max_ctx = 8192  # my note
quant = "q8_0"
"""
FORMS = [
    PLAIN,
    "\ufeff" + PLAIN.replace("\n", "\r\n"),
    PLAIN.replace('"Qwen3.5-9B"', NAME),
    PLAIN.replace('[models."Qwen3.5-9B"]', "  [ Models . 'Qwen3.5-9B' ]"),
    PLAIN.replace("max_ctx = 8192", 'MAX-CTX = "8k"').rstrip(),
    "[models.Qwen3.5-9B.engine]\nmax_ctx = 8192  # my note\n[engine]\nmax_ctx = 100\n"
    "[models.Qwen3.5-9B.model]\nquant = 'q8_0'",
    "max_ctx = 100\n[models]\n'Qwen3.5-9B' = {max_ctx = 8192, quant = 'q8_0'}  # my note",
    "max_ctx = 100\n[models]\nQwen3.5-9B.max_ctx = 8192  # my note\nQwen3.5-9B.quant = 'q8_0'",
    "models = {'Qwen3.5-9B' = {max_ctx = 8192, quant = 'q8_0'}}  # my note\nmax_ctx = 100",
    "models.Qwen3.5-9B.max_ctx = 8192  # my note\nmodels.Qwen3.5-9B.quant = 'q8_0'\nmax_ctx = 100",
    "model = 'a'  # mine\n" + PLAIN,
]
OWN = {"max_ctx": 8192, "quant": "q8_0"}


def tables():
    return {name: table.values for name, table in model_tables(load_settings()).items()}


def edit(host, method, *args):
    editor = ConfigEditor(ConfigFile(host.config))
    getattr(editor, method)(*args)
    editor.save()


@pytest.mark.parametrize("text", FORMS)
def test_each_form_is_read_and_edited(host, text):
    host.write_config(text)
    assert tables() == {NAME: OWN} and load_settings().max_ctx == 100

    edit(host, "set_for_model", NAME.lower(), "max_ctx", 4096)
    edit(host, "set_for_model", NAME, "threads", 1)
    edit(host, "set_for_model", NAME, "quant", None)
    edit(host, "set_for_model", "acme/b:Q4_K_M", "chunk", 8)
    edit(host, "set", "chunk", 7)
    edit(host, "set", "models", "/srv/models")
    assert tables() == {
        NAME: {"max_ctx": 4096, "threads": 1},
        "acme/b:Q4_K_M": {"chunk": 8},
    }
    values = {name: raw.value for name, raw in ConfigFile(host.config).values().items()}
    assert values.items() >= {"max_ctx": 100, "chunk": 7, "models": "/srv/models"}.items()
    comments = [part.partition("\n")[0].strip() for part in text.split("#")[1:]]
    assert all(comment in host.config.read_text() for comment in comments)


@pytest.mark.parametrize("text", FORMS)
def test_a_fresh_file_keeps_the_tables(host, text):
    host.write_config(text)
    editor = ConfigEditor.afresh(host.config)
    editor.set("model", "b")
    editor.set("threads", 2)
    editor.save()
    assert tables() == {NAME: OWN} and "my note" in host.config.read_text()
    assert ConfigFile(host.config).values().keys() == {"model", "threads"}


@pytest.mark.parametrize("text", FORMS)
def test_bash_tells_a_table_from_the_sections(host, text):
    host.write_config(text)
    script = "set -euo pipefail; . $0; config_value max_ctx; config_value quant; table_values quant"
    output = subprocess.check_output(["bash", "-c", script, ROOT / "share/host/settings.sh"])
    assert output.split() == [b"100", b"q8_0"]


def test_a_first_table_moves_the_models_folder_out_of_its_way(host):
    host.write_config("model = 'a'\nmodels = '/srv'  # big disk\nport = 1\n")
    edit(host, "set_for_model", "b", "chunk", 8)
    assert tomllib.loads(host.config.read_text()) == {
        "port": 1,
        "model": {"model": "a", "models": "/srv"},
        "models": {"b": {"chunk": 8}},
    }
    assert "# big disk" in host.config.read_text()


def test_a_name_may_be_the_start_of_an_unquoted_one(host):
    host.write_config(PLAIN.replace('"Qwen3.5-9B"', NAME))
    edit(host, "set_for_model", "Qwen3", "chunk", 9)
    assert tables() == {NAME: OWN, "Qwen3": {"chunk": 9}}


def test_an_edit_that_toml_has_no_place_for_changes_nothing(host):
    host.write_config("[models]\nQwen3 = 1")
    with pytest.raises(LuceboxError, match="add it in an editor"):
        edit(host, "set_for_model", "Qwen3", "chunk", 9)
    assert host.config.read_text() == "[models]\nQwen3 = 1"


def test_the_tables_of_format_1_still_open(host):
    host.write_config((DATA / "config-1-models.toml").read_text())
    assert tables() == {
        "Qwen3.5-9B": {"max_ctx": 32768, "keep_alive": 3600},
        "acme/coder-GGUF:Q4_K_M": {"reasoning_default": "low"},
        "quick": {"model": "/srv/quick.gguf", "max_ctx": 4096},
    }


def test_a_path_starts_from_the_file(host):
    host.write_config("[models.a]\nchat_template_file = 'a.jinja'\nsplit = [\n1,\n2]\nquant = ''")
    assert tables() == {
        "a": {"chat_template_file": host.config.parent / "a.jinja", "split": (1, 2)}
    }


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (PLAIN.replace("8192", "'lots'"), "line 6: max_ctx: Input should be a valid integer"),
        (PLAIN + "[models.b]\nsplit = [\n1]\nquant = 'q4'", "line 11: quant: Input should be"),
        (PLAIN + "keep_alive = nan", "line 8: keep_alive: Input should be seconds"),
        (PLAIN + "chunk =\u00a01", "line 8.*non-breaking space"),
        (PLAIN + "maxctx = 1", "line 8: there is no setting .*did you mean 'max_ctx'"),
        (PLAIN + "engine.max_ctx = 5", "line 8: max_ctx is set twice"),
        (PLAIN + "port = 1", r"line 8: port applies to the whole server.*under \[server\]"),
        (PLAIN + "server.api_key = 'k'", "line 8: api_key applies to the whole server"),
        (PLAIN + "model_name = 'b'", "line 8: .*give its table the new name"),
        (PLAIN + "[models.qwen3.5-9b]", "line 8: qwen3.5-9b has a table already"),
        (PLAIN + "[models.Qwen3.5-9B]", "line 8: Qwen3.5-9B has a table already"),
        (PLAIN + "[models.qwen3:8b]", "line 8.*a name needs quotes"),
        (PLAIN + "[models.acme/b]", "line 8.*a name needs quotes"),
        ("models = '/srv'\n" + PLAIN, r"line 6.*move it.*under \[model\]"),
        (PLAIN.replace("[models.", "[model."), r'line 5: .*write \[models."Qwen3.5-9B"\]'),
        ("model = 'a'\n[model.b]", r"line 2.*go under \[models.NAME\]"),
        ("[models]\nmax_ctx = 5", r"line 2: .*go under \[models.NAME\]"),
        ("[[models]]\nname = 'a'", r"line 1: .*go under \[models.NAME\]"),
        ("[[models.a]]\nchunk = 1", r"line 1: .*go under \[models.NAME\]"),
        ("[models.a]\nmodel = 'B'\n[models.b]\nmodel = 'c'", "line 2: .*name its model, c"),
    ],
)
def test_an_error_names_its_line_and_the_remedy(host, text, message):
    host.write_config(text)
    with pytest.raises(LuceboxError, match=rf"config\.toml.*{message}"):
        load_settings()
