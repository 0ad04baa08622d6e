"""Each architecture, in each format, against sentence-transformers and transformers."""

from contextlib import closing

import numpy as np
import pytest

from lucebox.models.pooling.head import ACTIVATIONS, normalized
from lucebox.retrieval.inputs import Limit
from support import pooling
from support.pooling import LONG, QUERY
from support.pooling_gguf import convert
from support.retrieving import cosines, load
from support.stepping import IS_SLOW

EXPECTED = np.load(pooling.STORED)
TEXTS = pooling.TEXTS[:2] if IS_SLOW else [*pooling.TEXTS, LONG]
TOLERANCE = 5e-3  # A GPU, and a GGUF file, have the KV cache in 16 bits.


def results(engine, texts=TEXTS, query=QUERY):
    model = engine.model.pooling_graph
    limit = Limit(engine.model.context, truncates=True, field="input")
    if model.is_reranker:
        logits = engine.submit(engine.inputs.for_pairs(query, texts, None, limit)).result()
        return ACTIVATIONS[model.score_activation](logits.ravel())
    inputs = engine.inputs.for_texts(texts, engine.inputs.prompt(None), limit)
    vectors = engine.submit(inputs).result()
    return normalized(vectors) if model.head.normalizes else vectors


def expected(name):
    return pytest.approx(EXPECTED[name][: len(TEXTS)], abs=TOLERANCE)


@pytest.mark.parametrize("name", pooling.MODELS)
def test_safetensors_agree_with_the_reference(name, folder_of):
    with closing(load(folder_of(name), quant="none")) as engine:
        assert results(engine) == expected(name)


@pytest.mark.parametrize("name", pooling.AS_GGUF)
def test_gguf_agrees_with_the_reference(name, folder_of, tmp_path):
    context = 512 if name == "qwen3-reranker" else 128
    with closing(load(convert(folder_of(name), tmp_path / "a.gguf"), max_ctx=context)) as engine:
        assert results(engine) == expected(name)


@pytest.mark.parametrize("name", ["bert-cross", "xlm-roberta-cross"])
def test_a_long_pair_is_cut_as_in_transformers(name, folder_of):
    with closing(load(folder_of(name), quant="none")) as engine:
        assert results(engine, query=LONG) == expected(f"{name} long query")


def test_eight_bits_are_close_and_are_cached(folder_of, tmp_path):
    runs = []
    for _ in range(2):
        with closing(load(folder_of("bert"), quant="q8_0", cache_dir=tmp_path)) as engine:
            assert engine.model.plan.quant == "q8_0"
            (entry,) = (tmp_path / "quantized").iterdir()
            runs.append((results(engine).tolist(), entry.stat().st_mtime_ns))
    assert runs[0] == runs[1]
    assert cosines(np.array(runs[0][0]), EXPECTED["bert"][: len(TEXTS)]).min() > 0.999


@pytest.mark.parametrize("name", ["bert", "bert-dense", "xlm-roberta-cross", "qwen3-last"])
def test_a_result_depends_on_neither_its_batch_nor_the_chunk(name, folder_of):
    with closing(load(folder_of(name))) as engine:
        together = results(engine)
        assert (np.concatenate([results(engine, [text]) for text in TEXTS]) == together).all()
        assert (results(engine, TEXTS[::-1]) == together[::-1]).all()
    with closing(load(folder_of(name), chunk=7, threads=2)) as engine:
        assert (results(engine) == together).all()


def test_a_causal_model_pools_over_all_its_chunks(tmp_path):
    folder = pooling.write(tmp_path, "qwen3-last")
    pooling.write_json(folder / "1_Pooling/config.json", {"pooling_mode": ["mean", "cls"]})
    with closing(load(folder)) as whole, closing(load(folder, chunk=9)) as chunked:
        assert (results(whole, TEXTS[:2]) == results(chunked, TEXTS[:2])).all()
