"""Two real daemons on one `--kv-cache-dir`."""

import fcntl
import random
import signal
import string
from concurrent.futures import ThreadPoolExecutor

import pytest

from lucebox.runtime.cache.disk_journal import FILE_NAME
from lucebox.runtime.cache.disk_store import HISTORY_FOLDER
from support import tiny
from support.serving import daemon

pytestmark = pytest.mark.slow

BUDGET = 2_000_000
DEEPER = tiny.BASE | {"num_hidden_layers": 3}
CHATS = 25  # They leave several times the budget in pages.


def sharing(model, folder, budget=BUDGET):
    return daemon(model, "--threads", 1, "--kv-cache-dir", folder, "--kv-cache-budget", budget)


def fill(server, seed):
    rng = random.Random(seed)
    for _ in range(CHATS):
        server.chat("".join(rng.choices(string.ascii_letters, k=2000)), max_tokens=4)


def used_bytes(folder):
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("is_same_model", [True, False])
@pytest.mark.parametrize("other_budget", [BUDGET, BUDGET // 2])
def test_the_folder_stays_within_the_budget(tiny_model, tmp_path, is_same_model, other_budget):
    other_model = tiny_model
    if not is_same_model:
        other_model = tiny.write_safetensors(tmp_path / "other", DEEPER)
    folder = tmp_path / "cache"
    with (
        sharing(tiny_model, folder) as first,
        sharing(other_model, folder, other_budget) as second,
        ThreadPoolExecutor(2) as clients,
    ):
        list(clients.map(fill, [first, second], range(2)))
    assert list((folder / HISTORY_FOLDER).glob("*.ids"))
    assert other_budget / 2 < used_bytes(folder) <= BUDGET


def test_a_daemon_that_is_killed_leaves_the_other_within_the_budget(tiny_model, tmp_path):
    with sharing(tiny_model, tmp_path) as survivor:
        with sharing(tiny_model, tmp_path) as killed:
            fill(killed, 0)
            killed.process.kill()
        fill(survivor, 1)
    assert BUDGET / 2 < used_bytes(tmp_path) <= BUDGET


def test_a_lock_that_is_never_given_up_stops_no_start_request_or_exit(tiny_model, tmp_path):
    (tmp_path / HISTORY_FOLDER).mkdir()
    with (
        (tmp_path / FILE_NAME).open("w") as journal,
        (tmp_path / HISTORY_FOLDER / FILE_NAME).open("w") as history_journal,
    ):
        fcntl.flock(journal, fcntl.LOCK_EX)
        fcntl.flock(history_journal, fcntl.LOCK_EX)
        with sharing(tiny_model, tmp_path) as server:
            fill(server, 0)
            server.process.send_signal(signal.SIGINT)
            assert server.process.wait(30) == 0
    assert used_bytes(tmp_path) == 0
