from functools import cache, partial

import pytest

from support import pooling


@pytest.fixture(scope="session")
def folder_of(tmp_path_factory):
    """Gives a function from the name of a tiny model to its folder, which tests must not change."""
    return cache(partial(pooling.write, tmp_path_factory.mktemp("pooling")))
