"""Models give way to each other under `ulimit -v`, where memory counts once it is mapped."""

import resource
from functools import partial

import pytest

from support import several
from support.serving import daemon

pytestmark = pytest.mark.slow

LIMIT_BYTES = 2 * 10**9
CONTEXT = 1_000_000  # A tiny model maps over a quarter of the limit for this, and touches little.


def test_an_untouched_cache_is_room_that_another_model_can_have(host):
    several.write_models(host.models, ["alpha", "beta"])
    no_coarser = {"quant": "none", "cache_type_k": "f16", "cache_type_v": "f16"}
    host.write_config(several.tables(["beta"], max_ctx=CONTEXT, **no_coarser))
    limited = partial(resource.setrlimit, resource.RLIMIT_AS, (LIMIT_BYTES, LIMIT_BYTES))
    with daemon("acme/alpha", "--threads", 1, "--max-ctx", CONTEXT, preexec_fn=limited) as server:
        server.chat(model="beta", max_tokens=1)
        assert several.loaded(server) == {"beta"}
