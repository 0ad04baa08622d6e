"""A tower is loaded for the first image, in room that the plan has kept, or is left out."""

import json
import os
import threading
from contextlib import closing

import numpy as np
import pytest

from lucebox import machine
from lucebox.chat.engine import ChatEngine
from lucebox.engine import KvType, Tensor, Weights
from lucebox.errors import CheckpointError, LuceboxError, OutOfMemoryError, RequestError
from lucebox.loader import vision as vision_module
from lucebox.loader.footprint import PROCESS_BYTES
from lucebox.loader.pools import shrunk
from lucebox.models import open_checkpoint
from lucebox.pictures import Picture
from lucebox.runtime.image_encoder import embedding_bytes
from lucebox.server.introspection.banner import banner
from lucebox.server.introspection.props import props
from support import gemma_vision, qwen_vision, tiny, vision, vision_gguf
from support.stepping import load

LEFT_OUT = "the vision tower is left out"


@pytest.fixture(scope="module")
def smolvlm(tmp_path_factory):
    return vision.write_smolvlm(tmp_path_factory.mktemp("vision") / "smolvlm")


def start_encoding(on, seed=0):
    picture = Picture.from_file(vision.image_file(seed=seed))
    return on.instance.image_encoder.start(picture).embeddings


def embeddings(on, seed=0):
    return start_encoding(on, seed).result(120)


def distance(found, expected):
    return np.linalg.norm(found - expected) / np.linalg.norm(expected)


def identity(path, **settings):
    with closing(load(path, **settings)) as model:
        return model.vision.tokens.identity


def test_the_tower_takes_its_planned_room_at_the_first_image(rig, smolvlm):
    on = rig(smolvlm)
    loader = on.model.vision.loader
    on.ask([1, 2, 3])
    assert on.model.vision.row_token == vision.IMAGE_TOKEN and loader.program is None
    assert embeddings(on).shape == (20, vision.TEXT_CONFIG["hidden_size"])
    program = loader.program
    assert program.memory_bytes == loader.recipe.memory_bytes
    embeddings(on, seed=1)
    assert loader.program is program


def test_matrices_have_eight_bits_and_are_cached_unless_quant_is_none(rig, smolvlm, tmp_path):
    exact = rig(smolvlm, cache_dir=tmp_path)
    expected = embeddings(exact)
    assert not list(tmp_path.glob("quantized/*"))
    is_on_cpu = exact.model.device.backend == "cpu"
    assert (exact.model.vision.loader.program.limits.kv_types.keys == KvType.F32) == is_on_cpu

    first = rig(smolvlm, quant="q4_k", cache_dir=tmp_path)
    of_model = set(tmp_path.glob("quantized/*"))
    found = embeddings(first)
    assert {t.type.name for t in first.model.vision.loader.recipe.tensors} == {"F32", "Q8_0"}
    assert 0 < distance(found, expected) < 0.05
    (cached,) = set(tmp_path.glob("quantized/*")) - of_model
    written = cached.stat().st_mtime_ns
    assert (embeddings(rig(smolvlm, quant="q8_0", cache_dir=tmp_path)) == found).all()
    assert cached.stat().st_mtime_ns == written


def test_only_the_engines_thread_touches_the_device_and_it_reads_nothing(rig, smolvlm, monkeypatch):
    on = rig(smolvlm)
    threads = {"write": set(), "slices": set()}

    def watch(owner, name):
        method = getattr(owner, name)

        def watched(*arguments):
            threads[name].add(threading.current_thread().name.partition("_")[0])
            return method(*arguments)

        monkeypatch.setattr(owner, name, watched)

    watch(Weights, "write")
    watch(Tensor, "slices")
    monkeypatch.setattr(vision_module, "UPLOAD_BYTES", 10_000)
    found = embeddings(on)
    assert threads == {"write": {"engine"}, "slices": {"images"}}
    monkeypatch.undo()
    assert (found == embeddings(rig(smolvlm))).all()


def test_a_failed_load_frees_its_memory_and_the_next_image_tries_again(rig, smolvlm, monkeypatch):
    on = rig(smolvlm)
    taken = []

    def no_room(graph, weights, limits):
        taken.append(weights)
        raise OutOfMemoryError("out of memory")

    with monkeypatch.context() as patch:
        patch.setattr(vision_module, "TowerProgram", no_room)
        with pytest.raises(OutOfMemoryError, match="cannot load the vision tower: out of memory"):
            embeddings(on)
    with pytest.raises(LuceboxError, match="closed"):
        taken[0].handle.require_open()
    on.ask([1, 2, 3])
    assert len(embeddings(on)) == 20


def test_a_file_that_was_replaced_after_the_start_is_not_misread(rig, tmp_path):
    on = rig(vision.write_smolvlm(tmp_path))
    os.utime(tmp_path / "model.safetensors", ns=(0, 0))
    with pytest.raises(CheckpointError, match="changed since the model was loaded"):
        embeddings(on)


@pytest.mark.parametrize("quant", ["none", "q8_0"])
def test_closing_ends_a_load(rig, smolvlm, tmp_path, monkeypatch, quant):
    on = rig(smolvlm, quant=quant, cache_dir=tmp_path)
    files = set(tmp_path.glob("quantized/*"))
    loader = on.model.vision.loader
    is_reading = threading.Event()
    is_cancelled = threading.Event()
    slices = Tensor.slices
    read = []

    def slow_slices(tensor):
        is_reading.set()
        is_cancelled.wait(60)
        read.append(tensor)
        return slices(tensor)

    cancel = loader._tracker.cancel
    monkeypatch.setattr(loader._tracker, "cancel", lambda: (cancel(), is_cancelled.set()))
    monkeypatch.setattr(Tensor, "slices", slow_slices)
    monkeypatch.setattr(vision_module, "UPLOAD_BYTES", 1)
    encoding = start_encoding(on)
    assert is_reading.wait(60)
    on.instance.close()
    error = encoding.exception(0)
    assert isinstance(error, RequestError) and error.status == 503
    assert len(read) <= 2 and set(tmp_path.glob("quantized/*")) == files


def test_the_identity_is_stable_and_follows_all_that_embeddings_depend_on(tmp_path, monkeypatch):
    path = vision.write_smolvlm(tmp_path)
    first = identity(path)
    assert identity(path, threads=1, chunk=7) == first
    others = [identity(path, quant="q8_0"), identity(path, image_max_tokens=20)]
    others.append(identity(path, device="cpu", kernels="reference"))
    with monkeypatch.context() as patch:
        patch.setattr("PIL.__version__", "0")
        others.append(identity(path))
    changed = vision.PREPROCESSOR | {"image_mean": [0.1, 0.2, 0.3]}
    (path / "preprocessor_config.json").write_text(json.dumps(changed))
    others.append(identity(path))
    os.utime(path / "model.safetensors", ns=(0, 0))
    others.append(identity(path))
    assert len({first, *others}) == 1 + len(others)


def test_a_step_holds_a_whole_bidirectional_image_whatever_the_chunk(tmp_path):
    with closing(load(gemma_vision.write(tmp_path), chunk=4)) as model:
        limits = model.program.limits
        assert model.plan.chunk == 4
        assert limits.rows == gemma_vision.BUDGET + limits.outputs
        assert shrunk(model.plan).limits.rows == limits.rows


@pytest.mark.parametrize("name", ["m.gguf", "sha256-0"])
def test_a_tower_in_the_models_own_file_is_found(tmp_path, name):
    with closing(load(qwen_vision.write_ollama(tmp_path / name))) as model:
        assert model.vision.tower.checkpoint.path == tmp_path / name


def test_another_models_projector_does_not_hide_the_tower_in_the_models_own_file(smolvlm, tmp_path):
    vision_gguf.write_mmproj(tmp_path / "mmproj-F32.gguf", smolvlm)
    with closing(load(qwen_vision.write_ollama(tmp_path / "m.gguf"))) as model:
        assert model.vision.tower.checkpoint.path == tmp_path / "m.gguf"


def test_a_processors_template_outranks_the_tokenizers_only_for_smolvlm(tmp_path):
    def template(folder, of_tokenizer, of_processor):
        (folder / "chat_template.jinja").unlink(missing_ok=True)
        (folder / "tokenizer_config.json").write_text(json.dumps({"chat_template": of_tokenizer}))
        (folder / "chat_template.json").write_text(of_processor, "utf-8-sig")
        return open_checkpoint(folder).load_tokenizer().templates.get("default")

    processors = '{\r\n"chat_template": "images"\r\n}'
    qwen = qwen_vision.write(tmp_path / "qwen")
    assert template(qwen, "text", processors) == "text"
    assert template(qwen, None, processors) == "images"
    assert template(qwen, None, "version https://git-lfs") is None
    assert template(vision.write_smolvlm(tmp_path / "smol"), "text", processors) == "images"


def test_props_and_the_banner_tell_of_the_tower(rig, smolvlm):
    def shown(on):
        chat_engine = ChatEngine(on.instance)
        return props(chat_engine, []), banner(chat_engine, "")

    on = rig(smolvlm, image_max_tokens=20)
    before, text = shown(on)
    assert f"vision model in {smolvlm}, up to 20 tokens each (flag)" in text
    assert before["modalities"]["vision"] and not before["vision"]["loaded"]
    embeddings(on)
    assert shown(on)[0]["vision"] == before["vision"] | {"loaded": True}

    off, text = shown(rig(smolvlm, mmproj="none"))
    assert not off["modalities"]["vision"] and f"not seen: {off['vision']['reason']}" in text
    assert "images    not with this model\n" in shown(rig())[1]


def test_none_turns_vision_off_and_a_text_model_has_none(smolvlm, tiny_model, capsys):
    with closing(load(smolvlm, mmproj="None")) as off, closing(load(tiny_model)) as plain:
        assert not off.vision and off.no_vision.reason == "mmproj is set to none"
        assert not plain.vision and plain.no_vision.reason == "tiny has no vision tower"
    assert "warning" not in capsys.readouterr().err
    load(tiny_model, image_max_tokens=64).close()
    assert "--image-max-tokens has no effect without a vision tower" in capsys.readouterr().err
    load(smolvlm, image_max_tokens=3).close()
    assert "--image-max-tokens is raised to the least" in capsys.readouterr().err


def cut_off(folder, source):
    path = vision_gguf.write_mmproj(folder / "mmproj-F32.gguf", source)
    os.truncate(path, path.stat().st_size // 2)


def of_a_wider_model(folder, source):
    config = vision.CONFIG | {"text_config": vision.TEXT_CONFIG | {"hidden_size": 96}}
    wider = vision.write_smolvlm(folder / "wider", config)
    vision_gguf.write_mmproj(folder / "mmproj-F32.gguf", wider)


def beside_a_text_model(folder, source):
    tiny.write_gguf(folder / "m.gguf")
    vision_gguf.write_mmproj(folder / "mmproj-F32.gguf", source)


@pytest.mark.parametrize(
    ("spoil", "complaint"),
    [
        (cut_off, "is cut off or damaged"),
        (of_a_wider_model, "for a model with a hidden size of 96"),
        (beside_a_text_model, "for a model with the token <image>"),
    ],
)
def test_a_faulty_tower_is_left_out_unless_it_was_named(
    smolvlm, tmp_path, capsys, spoil, complaint
):
    path = vision_gguf.write_language_model(tmp_path / "m.gguf", smolvlm)
    spoil(tmp_path, smolvlm)
    with closing(load(path)) as model:
        assert not model.vision and complaint in model.no_vision.reason
    (warning,) = capsys.readouterr().err.splitlines()
    assert LEFT_OUT in warning and complaint in warning
    with pytest.raises(CheckpointError, match=complaint):
        load(path, mmproj=str(tmp_path / "mmproj-F32.gguf"))


def test_a_named_file_must_hold_a_tower(tiny_model):
    with pytest.raises(CheckpointError, match="holds no vision tower"):
        load(tiny_model, mmproj=str(tiny_model))
    with pytest.raises(CheckpointError, match=r"missing\.gguf is not a file"):
        load(tiny_model, mmproj="missing.gguf")


def test_the_plan_keeps_room_but_not_at_the_cost_of_the_context(smolvlm, monkeypatch, capsys):
    def load_in(memory, **settings):
        monkeypatch.setattr(machine, "available_memory", lambda: memory)
        return closing(load(smolvlm, device="cpu", **settings))

    with load_in(10**9) as roomy:
        kept = roomy.vision.loader.recipe.memory_bytes + embedding_bytes(roomy.vision.tower)
        assert roomy.plan.parts[0].memory == 10**9 - kept

    tight = PROCESS_BYTES + kept // 2
    with load_in(tight) as model, load_in(tight, mmproj="none") as plain:
        assert not model.vision and model.plan.limits == plain.plan.limits
    assert capsys.readouterr().err.count(LEFT_OUT) == 1
    with pytest.raises(LuceboxError, match=r"needs .* of memory"):
        load_in(tight, mmproj=str(smolvlm))
