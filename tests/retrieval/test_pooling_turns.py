"""Clients take turns, and leave; steps fail; and the model closes. The tests let each step go."""

import json
import socket
import threading
from contextlib import closing

import pytest

from lucebox.errors import EngineError, RequestError
from lucebox.runtime import pooling_thread
from lucebox.runtime.pooling_steps import PoolingInput
from support.retrieving import load, serving, vectors_of
from support.serving import wait_until

CHUNK = 8
SHORT = PoolingInput([2, 9, 3])
FULL = PoolingInput([5] * CHUNK)


class Gate:
    """Holds each step of an engine until it is let go."""

    def __init__(self, engine):
        self.steps = 0
        self.fault = None
        self._permits = threading.Semaphore(0)
        self._forward = engine.model.program.forward
        engine.model.program.forward = self._held_forward

    def _held_forward(self, *args, **options):
        self.steps += 1
        assert self._permits.acquire(timeout=60)
        if fault := self.fault:
            self.fault = None
            raise fault
        return self._forward(*args, **options)

    def wait_for_step(self, count=1):
        wait_until(lambda: self.steps >= count)

    def let_go(self, steps=1000):
        self._permits.release(steps)


@pytest.fixture
def engine(folder_of):
    with closing(load(folder_of("qwen3-last"), chunk=CHUNK)) as loaded:
        yield loaded


@pytest.mark.parametrize(
    "batch", [[FULL] * 5, [PoolingInput([*range(5 * CHUNK)])]], ids=["many inputs", "a long one"]
)
def test_a_query_waits_only_for_the_step_in_flight(batch, engine):
    alone = [engine.submit(inputs).result() for inputs in (batch, [SHORT])]
    gate = Gate(engine)
    large = engine.submit(batch)
    gate.wait_for_step()
    query = engine.submit([SHORT])
    assert (engine.stats.running, engine.stats.waiting) == (1, 1)
    gate.let_go(2)
    assert (query.result(60) == alone[1]).all()
    assert not large.done()
    gate.let_go()
    assert (large.result(60) == alone[0]).all()


def test_long_inputs_of_two_clients_do_not_share_pages(engine):
    inputs = [PoolingInput([token] * 3 * CHUNK) for token in (7, 8)]
    alone = [engine.submit([each]).result().tolist() for each in inputs]
    gate = Gate(engine)
    futures = [engine.submit([each]) for each in inputs]
    gate.let_go()
    assert [future.result(60).tolist() for future in futures] == alone


def test_queries_of_several_clients_share_a_step(engine):
    gate = Gate(engine)
    engine.submit([FULL])
    gate.wait_for_step()
    queries = [engine.submit([SHORT]) for _ in range(2)]
    gate.let_go(2)
    assert [len(query.result(60)) for query in queries] == [1, 1]


def test_a_failed_step_costs_only_its_requests(engine):
    gate = Gate(engine)
    gate.fault = EngineError("bad step")
    failed, other = engine.submit([FULL] * 2), engine.submit([FULL])
    gate.let_go()
    assert str(failed.exception(60)) == "bad step"
    assert other.result(60).shape == (1, 64)


def test_a_full_queue_refuses_batches_but_not_a_query(engine, monkeypatch):
    monkeypatch.setattr(pooling_thread, "MAX_QUEUED_INPUTS", 3)
    gate = Gate(engine)
    engine.submit([FULL] * 3)
    with pytest.raises(RequestError, match="3 inputs are queued"):
        engine.submit([FULL] * 2)
    query = engine.submit([SHORT])
    gate.let_go()
    assert len(query.result(60)) == 1


def test_closing_fails_the_requests_in_flight_and_frees_the_device(engine):
    gate = Gate(engine)
    batch = engine.submit([FULL] * 5)
    gate.wait_for_step()
    closer = threading.Thread(target=engine.close)
    closer.start()
    wait_until(lambda: engine._thread._is_closing)
    gate.let_go()
    closer.join()
    assert (batch.exception().status, gate.steps, engine.is_alive) == (503, 1, False)
    with pytest.raises(EngineError, match="closed"):
        engine.model.device.handle.require_open()
    with pytest.raises(RequestError, match="stopping"):
        engine.submit([SHORT])


def test_a_client_that_leaves_stops_its_work(folder_of):
    with serving(folder_of("bert"), chunk=CHUNK) as server:
        gate = Gate(server.served)
        body = json.dumps({"input": ["a b c d e f"] * 50})
        head = f"POST /v1/embeddings HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as client:
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            gate.wait_for_step()
        wait_until(lambda: 'status="499"' in server.http.get("/metrics").text)
        gate.let_go()
        vectors_of(server, "a")
        assert gate.steps == 2
