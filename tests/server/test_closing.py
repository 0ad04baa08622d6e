"""Closing a model ends its threads and gives its memory back, with no garbage collector."""

import gc
import queue
import threading
import weakref

import psutil
import pytest

from lucebox.chat.conversation import Conversation, Decoding, Message
from lucebox.chat.engine import ChatEngine
from lucebox.chat.events import Finish
from lucebox.errors import EngineError, LuceboxError
from lucebox.settings import load_settings


@pytest.fixture(autouse=True)
def _no_collector():
    """The daemon freezes what it has loaded, so a cycle would keep that for ever."""
    gc.collect()
    gc.disable()
    yield
    gc.enable()


def answer(chat_engine, text):
    conversation = Conversation((Message("user", text),), decoding=Decoding(max_tokens=8))
    deliveries = queue.Queue()
    chat_engine.prepare(conversation).start(lambda _, delivery: deliveries.put(delivery))
    while not isinstance(deliveries.get(timeout=600)[-1], Finish):
        pass


def with_every_part(model, folder, **options):
    return load_settings(
        model=str(model),
        draft=str(model),
        kv_cache_dir=folder,
        prefill_compression="auto",
        prefill_threshold=600,
        prefill_drafter=str(model),
        threads=2,
        **options,
    )


def test_nothing_outlives_a_closed_model(tiny_model, tmp_path):
    threads_before = set(threading.enumerate())
    chat_engine = ChatEngine.load(with_every_part(tiny_model, tmp_path))
    answer(chat_engine, "Hello")
    answer(chat_engine, "The tide comes in. " * 60 + "\n\nWhat comes in?")
    program = chat_engine.model.program
    tokenizer = weakref.ref(chat_engine.model.tokenizer)

    chat_engine.close()
    chat_engine.close()
    assert set(threading.enumerate()) <= threads_before
    with pytest.raises(EngineError, match="closed"):
        program.step([], [])
    del chat_engine, program
    assert tokenizer() is None


def test_a_template_that_fails_its_probes_keeps_no_closed_model(tiny_model, tmp_path):
    template = tmp_path / "texts only.jinja"
    template.write_text("{% for m in messages %}{{ m.role + ': ' + m.content }}{% endfor %}AI:")
    chat_engine = ChatEngine.load(load_settings(model=str(tiny_model), chat_template_file=template))
    tokenizer = weakref.ref(chat_engine.model.tokenizer)
    chat_engine.close()
    del chat_engine
    assert tokenizer() is None


def test_a_start_that_fails_late_leaves_no_thread(tiny_model, tmp_path):
    threads_before = set(threading.enumerate())
    (tmp_path / "empty.jinja").write_text("")
    settings = load_settings(model=str(tiny_model), chat_template_file=tmp_path / "empty.jinja")
    with pytest.raises(LuceboxError, match="is empty"):
        ChatEngine.load(settings)
    assert set(threading.enumerate()) <= threads_before


@pytest.mark.slow
def test_ten_loads_take_no_more_memory_than_one(smollm2, tmp_path):
    process = psutil.Process()
    loaded = []
    closed = []
    for turn in range(10):
        chat_engine = ChatEngine.load(with_every_part(smollm2, tmp_path))
        answer(chat_engine, f"Tell me of tide {turn}. " * 50)
        answer(chat_engine, f"Tide {turn} comes in. " * 200 + "\n\nWhat comes in?")
        loaded.append(process.memory_info().rss / 1e6)
        chat_engine.close()
        del chat_engine
        closed.append(process.memory_info().rss / 1e6)
    print(f"MB loaded: {list(map(round, loaded))}; closed: {list(map(round, closed))}")
    assert max(closed) < closed[0] + 100
    assert loaded[-1] - closed[-1] > 2 * 135  # the two copies of the weights, at least
